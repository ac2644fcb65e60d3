"""The method of lines: on the local engine's nodes, the problem is the DAE M(y, t) y' + F(y, t) = 0.

Rows without a time derivative, such as most boundary conditions, are algebraic constraints. The state y holds the local
engine's unknowns and then the strength of each point source. Each field and scalar is measured from a constant offset,
so that a large offset costs no digits.

Forms are evaluated at *evaluation points*, each of which contributes to one row: the collocation's points, and then one
for each point source. Every matrix is given by *weights* of shape (layers, evaluation points). There is a *layer* for
each term (a derivative of a field), and then one for each field's leave-one-out residual.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from scipy.spatial import cKDTree

from probpde.linalg.sparse_lu import Factoriser, RowScaledLu
from probpde.model.formulas.evaluation import Inputs
from probpde.model.formulas.forms import bind_coordinates
from probpde.model.pde.point_sources import SingularPart
from probpde.model.pde.time_dependence import DaeForm, TimeDependence
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.functionals import Functionals, Term
from probpde.solvers.local_engine.system import LocalSystem

# Up to this many entries, a dense matrix-vector product is faster than a sparse one.
_MAX_DENSE_ENTRIES = 25_000


@dataclass(frozen=True)
class FormGroup:
    """One form, with all the evaluation points at which it is used."""

    form: DaeForm
    point_indices: Indices
    inputs: Inputs
    """The coordinates and normals at those points."""
    term_layers: list[int]
    """The layers of the terms that the form uses."""
    rate_layers: list[int]
    """The layers of the terms whose time derivatives it uses."""

    @cached_property
    def arguments(self) -> list[tuple[bool, int]]:
        """For each argument of the form: whether it is a time derivative, and its layer."""
        return [(False, layer) for layer in self.term_layers] + [(True, layer) for layer in self.rate_layers]


class Semidiscretisation:
    """The part of the DAE that depends only on the nodes.

    Attributes:
        size: The length of the state, and the number of rows.
        variable_count: The number of fields and scalars.
        points: The coordinates of the evaluation points, apart from those of the point sources.
        point_rows: The row that each evaluation point contributes to.
        point_weights: Its weight in that row.
        state_variables: The field or scalar of each entry of the state. Source strengths count as one more variable.
        interior_indices: Shape (equations, interior nodes): the evaluation points of the PDEs at the interior nodes.
        near_boundary_indices: The same for the points just inside the boundary and the interfaces.
        nearest_interior_nodes: The interior node nearest to each of those points.
        term_matrix: Maps the state to each term at each evaluation point, one term after another.
        pattern: A matrix with the sparsity pattern that all others share.
        last_forcing: The key and the result of the last fit by `fit_forcing`.
    """

    def __init__(self, system: LocalSystem, values: Values) -> None:
        pde_system = system.pde_system
        collocation = system.collocation
        assert pde_system.time is not None
        source_count = len(pde_system.point_sources)
        self.system = system
        self.pde_system = pde_system
        self.time_dependence: TimeDependence = pde_system.time
        self.factoriser = Factoriser(system.dense_border)
        self.field_count = len(pde_system.fields)
        self.variable_count = len(pde_system.variables)
        self.size = len(collocation) + source_count
        self.terms = collocation.terms
        self.points = collocation.evaluation_points
        self.point_rows: Indices = np.r_[collocation.sums.indices, np.arange(len(collocation), self.size)].astype(int)
        self.point_weights: Floats = np.r_[collocation.sums.data, np.ones(source_count)]
        self.point_count = len(self.point_rows)
        self.groups = self._group_forms()
        self.state_variables: Indices = np.r_[system.operator.field, np.full(source_count, self.variable_count)]

        interior_start = len(self.points) - self.field_count * len(system.nodes.interior)
        self.interior_indices = np.arange(interior_start, len(self.points)).reshape(self.field_count, -1)
        surface_count = len(collocation.blocks[collocation.near_boundary_blocks[0]].points)
        near_boundary = np.arange(interior_start - self.field_count * surface_count, interior_start)
        self.near_boundary_indices = near_boundary.reshape(self.field_count, surface_count)
        interior_search = cKDTree(system.tree.to_uniform_coordinates(system.nodes.interior))
        near_boundary_points = system.tree.to_uniform_coordinates(self.points[self.near_boundary_indices[0]])
        self.nearest_interior_nodes: Indices = interior_search.query(near_boundary_points)[1]

        self.term_matrix = self._build_term_matrix(values)
        self.last_forcing: tuple[object, Any] | None = None
        self._column_indices, self._row_starts, self._assembly_matrix = self._build_sparsity_pattern()
        self.pattern = self.assemble_matrix(self.create_zero_weights() + 1)

    def create_zero_weights(self) -> Floats:
        return np.zeros((len(self.terms) + self.field_count, self.point_count))

    def assemble_matrix(self, weights: Floats) -> scipy.sparse.csr_array:
        return self.to_sparse_matrix(self.assemble_entries(weights))

    def assemble_entries(self, weights: Floats) -> Floats:
        """Return the stored entries of the matrix with these `weights`. All matrices share one sparsity pattern."""
        return self._assembly_matrix @ weights.ravel()

    def to_sparse_matrix(self, entries: Floats) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array((entries, self._column_indices, self._row_starts), shape=(self.size, self.size))

    def factorise_matrix(self, matrix: scipy.sparse.csr_array) -> RowScaledLu:
        return RowScaledLu(self.factoriser, matrix)

    def assemble_residual_matrix(self, stiffness: Floats, mass: Floats) -> Any:
        """Return the matrix that gives, in one product with [y, y'], all that a residual evaluation needs.

        Its first `size` rows have the weights `stiffness` and `mass`. The others give the arguments of the forms that
        are nonlinear or have time-dependent coefficients. It is dense if it is small.
        """
        arguments = self._argument_matrix
        if isinstance(arguments, np.ndarray):
            linear_part = np.zeros((self.size, 2, self.size))
            entry_rows = np.repeat(np.arange(self.size), np.diff(self._row_starts))
            entries = np.column_stack([self.assemble_entries(stiffness), self.assemble_entries(mass)])
            linear_part[entry_rows, :, self._column_indices] = entries
            return np.vstack([linear_part.reshape(self.size, -1), arguments])
        sparse_part = scipy.sparse.hstack([self.assemble_matrix(stiffness), self.assemble_matrix(mass)])
        matrix = scipy.sparse.vstack([sparse_part, arguments], format="csr")
        matrix.eliminate_zeros()
        return matrix

    def compute_row_maxima(self, matrix: scipy.sparse.csr_array) -> Floats:
        """Return the largest magnitude in each row of a `matrix` with the shared sparsity pattern."""
        return np.maximum.reduceat(np.abs(matrix.data), self._row_starts[:-1])

    @cached_property
    def value_indices(self) -> list[Indices]:
        """For each field and scalar and then the source strengths, the state's entries that are not derivatives."""
        operator = self.system.operator
        is_value = np.r_[operator.is_value, np.ones(self.size - operator.unknown_count, dtype=bool)]
        return [np.flatnonzero(is_value & (self.state_variables == index)) for index in range(self.variable_count + 1)]

    def sum_into_rows(self, point_values: Floats) -> Floats:
        return np.bincount(self.point_rows, self.point_weights * point_values, self.size).astype(float, copy=False)

    def to_functionals(self, weights: Floats) -> Functionals:
        """Return the rows with these `weights`. The rows of the point sources are empty."""
        count = len(self.points)
        coordinates = self.point_rows[:count], np.arange(count)
        sums = scipy.sparse.csr_array((self.point_weights[:count], coordinates), shape=(self.size, count))
        return Functionals(self.points, self.terms, weights[: len(self.terms), :count].T, sums)

    def build_evaluation_matrix(self, functionals: Functionals, values: Values) -> scipy.sparse.csr_array:
        """Return the matrix that maps the state to the pointwise `functionals`, apart from the offsets."""
        pde_system = self.pde_system
        matrix = self.system.operator.build_matrix(functionals)
        if not pde_system.point_sources:
            return matrix
        inputs = self.time_dependence.build_steady_inputs(values, self.time_dependence.start)
        singular_part = SingularPart(pde_system.point_sources, pde_system.domain, inputs)
        source_columns = scipy.sparse.csr_array(singular_part.evaluate_unit_sources(functionals))
        return scipy.sparse.hstack([matrix, source_columns], format="csr")

    def build_leave_one_out_matrix(self, field_index: int) -> scipy.sparse.csr_array:
        """Return the matrix that maps the unknowns to one field's leave-one-out residual at each of `points`."""
        field_values = self.system.collocation.build_term_functionals(Term(field_index, self.terms[0].orders))
        return self.system.operator.build_leave_one_out_matrix(field_index, field_values)

    @cached_property
    def _argument_matrix(self) -> Any:
        """Maps [y, y'] to the arguments of the forms that are nonlinear or have time-dependent coefficients."""
        blocks = [scipy.sparse.csr_array((0, 2 * self.size))]
        for group in self.groups:
            if group.form.is_linear_time_invariant:
                continue
            for is_rate, layer in group.arguments:
                selection = scipy.sparse.eye_array(self.size, 2 * self.size, k=self.size if is_rate else 0)
                blocks.append(self.term_matrix[layer * self.point_count + group.point_indices] @ selection)
        matrix = scipy.sparse.vstack(blocks, format="csr")
        residual_entry_count = (self.size + matrix.shape[0]) * matrix.shape[1]
        return matrix.toarray() if residual_entry_count < _MAX_DENSE_ENTRIES else matrix

    def _group_forms(self) -> list[FormGroup]:
        dae_forms = self.time_dependence.dae_forms
        uses: dict[DaeForm, list[tuple[Indices, Inputs]]] = {}
        start = 0
        for evaluation in self.system.collocation.evaluations:
            indices = start + np.arange(len(evaluation.points))
            start += len(indices)
            inputs = {**evaluation.inputs, **bind_coordinates(evaluation.form.coordinates, evaluation.points)}
            uses.setdefault(dae_forms[evaluation.form], []).append((indices, inputs))
        for source_index, source_form in enumerate(self.time_dependence.source_forms):
            uses[dae_forms[source_form]] = [(np.array([start + source_index]), {})]
        groups = []
        for form, form_uses in uses.items():
            index_arrays, input_maps = zip(*form_uses, strict=True)
            joined_inputs = {name: np.concatenate([part[name] for part in input_maps]) for name in input_maps[0]}
            term_layers = [self.terms.index(term) for term in form.terms]
            rate_layers = [self.terms.index(term) for term in form.rates]
            groups.append(FormGroup(form, np.concatenate(index_arrays), joined_inputs, term_layers, rate_layers))
        return groups

    def _build_term_matrix(self, values: Values) -> scipy.sparse.csr_array:
        source_count = len(self.time_dependence.source_forms)
        blocks = []
        for layer, term in enumerate(self.terms):
            functionals = self.system.collocation.build_term_functionals(term)
            if term.field >= self.field_count:
                # A scalar is evaluated only where it is used, or its column would be dense.
                weights = np.zeros_like(functionals.weights)
                for group in self.groups:
                    if layer in group.term_layers + group.rate_layers:
                        weights[group.point_indices] = 1
                functionals = Functionals(functionals.points, functionals.terms, weights, functionals.sums)
            blocks.append(self.build_evaluation_matrix(functionals, values))
            if source_count:
                # At a source's evaluation point, the first layer holds its strength.
                strengths = scipy.sparse.eye_array(source_count, self.size, k=self.size - source_count)
                blocks.append(strengths * (layer == 0))
        return scipy.sparse.vstack(blocks, format="csr")

    def _build_hyperviscosity_layer(self, field_index: int) -> scipy.sparse.csr_array:
        """Near a boundary it is the boundary value that needs damping, and its residual has the opposite sign."""
        system = self.system
        matrix = self.build_leave_one_out_matrix(field_index)
        first_nodes = system.operator.node[matrix.indices[matrix.indptr[:-1]]]
        is_interior = first_nodes >= len(system.stencil_nodes) - len(system.nodes.interior)
        signs = np.ones(len(self.points))
        signs[self.near_boundary_indices] = np.where(is_interior[self.near_boundary_indices], -1, 1)
        matrix.data *= np.repeat(signs, np.diff(matrix.indptr))
        matrix.resize((self.point_count, self.size))
        return matrix

    def _build_sparsity_pattern(self) -> tuple[Indices, Indices, scipy.sparse.csr_array]:
        """Return the shared CSR column indices and row starts, and the matrix from weights to stored entries."""
        hyperviscosity_layers = [self._build_hyperviscosity_layer(index) for index in range(self.field_count)]
        layers = scipy.sparse.vstack([self.term_matrix, *hyperviscosity_layers], format="coo")
        entry_points = layers.row % self.point_count
        entry_keys = self.point_rows[entry_points] * self.size + layers.col
        keys, entry_indices = np.unique(entry_keys, return_inverse=True)
        row_starts = np.searchsorted(keys, self.size * np.arange(self.size + 1))
        data = layers.data * self.point_weights[entry_points]
        assembly = scipy.sparse.csr_array((data, (entry_indices, layers.row)), shape=(len(keys), layers.shape[0]))
        return keys % self.size, row_starts, assembly
