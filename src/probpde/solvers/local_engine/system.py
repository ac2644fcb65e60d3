"""The local engine's sparse system D u = f: its rows and unknowns on one set of nodes, and its factorisation."""

import itertools
from collections.abc import Sequence

import numpy as np
import scipy.sparse

from probpde.errors import UndefinedError, format_names
from probpde.gp.stencils import StencilSolver
from probpde.linalg.gmres import InteriorLayout
from probpde.linalg.sparse_lu import Factoriser
from probpde.model.pde.integration_regions import QuadratureMesh, QuadratureRule
from probpde.model.pde.point_sources import SingularPart
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.functionals import Functionals, Mean, Term
from probpde.solvers.collocation.nodes import Nodes, build_cell_finder
from probpde.solvers.collocation.residual_averaging import DenseResidual
from probpde.solvers.collocation.rows import Collocation
from probpde.solvers.function_gradients import create_spline_cache
from probpde.solvers.local_engine.cell_tree import CellTree
from probpde.solvers.local_engine.flux_quadrature import FluxQuadratureBuilder
from probpde.solvers.local_engine.linear_solver import LinearSolver, compute_equilibration, scale_matrix
from probpde.solvers.local_engine.posterior import LocalField
from probpde.solvers.local_engine.stencil_nodes import StencilNodes
from probpde.solvers.local_engine.stencil_operator import StencilOperator

# Variances come from this many draws of the error, which puts the sd within about 7%; or within 11% with the
# iterative solver, where each draw is expensive.
_DRAW_COUNT = 100
_ITERATIVE_DRAW_COUNT = 40
_DRAW_ACCURACY = 0.1
# If the equilibrated rows respond less than this to some combination of constants, the solution is not unique.
_MIN_CONSTANT_RESPONSE = 1e-11


class LocalSystem:
    """One set of nodes, with everything about it that does not depend on the coefficients.

    Attributes:
        dense_border: The scalars' rows and their columns.
        row_equation: The PDE of each row, or -1 for a condition or a scalar's equation.
        row_cell: The cell of each row, or -1 for a point condition or a scalar's equation.
        point_constrained_fields: The fields whose additive constant is fixed by a condition at one point.
        spline_matrices: For adjoints, the matrices that evaluate an unknown function at the collocation points.
    """

    def __init__(
        self,
        pde_system: PdeSystem,
        tree: CellTree,
        nodes: Nodes,
        values: Values,
        stencil_solver: StencilSolver,
        original: LocalSystem | None = None,
    ) -> None:
        """If `nodes` are those of `original` after a move, every stencil keeps the neighbours that it had there."""
        self.pde_system = pde_system
        self.tree = tree
        self.nodes = nodes
        self.stencil_nodes = StencilNodes.from_nodes(pde_system, tree, nodes, values)
        self.operator: StencilOperator = StencilOperator(pde_system, tree, self.stencil_nodes, values, stencil_solver)
        self.collocation: Collocation = self._build_collocation(values, original)
        scalar_count = len(pde_system.scalars)
        unknown_count = self.operator.unknown_count
        self.dense_border = np.arange(scalar_count), np.arange(unknown_count - scalar_count, unknown_count)
        self.factoriser = Factoriser(self.dense_border)
        self.row_equation: Indices = self.collocation.row_equation
        point_condition_cells = np.full(len(pde_system.conditions.at_points), -1)
        node_cells = np.r_[
            nodes.boundary.cell_indices, nodes.interfaces.cell_indices, point_condition_cells, nodes.cell_indices
        ]
        row_nodes = np.concatenate([block.nodes for block in self.collocation.blocks])
        self.row_cell: Indices = np.r_[np.full(scalar_count, -1), node_cells[row_nodes]]
        self.point_constrained_fields = pde_system.conditions.point_constrained_fields
        self.spline_matrices = create_spline_cache()
        self.needs_constant_check = bool(scalar_count and pde_system.is_linear)

    def compute_averaging_correction(self, values: Values, linearisation_state: Mean | None) -> Floats:
        """Return the change in each right-hand side if a narrow feature is averaged over its cell, keeping its mass."""
        residual = DenseResidual(self.pde_system, self.collocation, self.tree, values)
        if residual.dense is self.collocation:
            return np.zeros(len(self.collocation))
        _, dense_rhs = residual.dense.assemble_rows(values, linearisation_state)
        _, nodal_rhs = self.collocation.assemble_rows(values, linearisation_state)
        return np.where(residual.is_split[self.row_cell], residual.averaging @ dense_rhs - nodal_rhs, 0)

    def compute_unknown_volumes(self) -> Floats:
        """Return the relative volume of each unknown's cell."""
        return self.tree.relative_volumes[self.stencil_nodes.cell[self.operator.node]]

    def compute_norm_weights(self, field_index: int) -> Floats:
        """Return the weight of each squared unknown in the squared L2 norm of one field."""
        return self.compute_unknown_volumes() * self.operator.is_field_value(field_index)

    def _build_collocation(self, values: Values, original: LocalSystem | None) -> Collocation:
        pde_system = self.pde_system

        def create_collocation(rules: Sequence[QuadratureRule], weight_corrections: Floats | None) -> Collocation:
            collocation = Collocation(pde_system, self.nodes, rules, weight_corrections)
            if original:
                original_points = original.collocation.evaluation_points[original.collocation.quadrature_point_count :]
                self.operator.reuse_neighbours(original.operator, collocation.evaluation_points, original_points)
            return collocation

        if not pde_system.integral_terms:
            return create_collocation((), None)
        domain = pde_system.domain
        widths = self.tree.cells.widths
        find_cells = build_cell_finder(self.tree)
        singularities = [(source.compute_location(domain, values), source.axes) for source in pde_system.point_sources]
        mesh = QuadratureMesh(domain, self.tree.cells, lambda points: widths[find_cells(points)], singularities)
        builder = FluxQuadratureBuilder(pde_system, self.nodes.boundary, mesh, values)
        return builder.build_collocation(create_collocation, self.operator)


class Factorisation:
    """The matrix D for given `rows`, equilibrated and ready to solve.

    A condition at a single point is one row too many, so it gets an extra unknown: a uniform source in its field's
    equation. That source is zero if the rest of the problem is consistent.
    """

    def __init__(self, system: LocalSystem, rows: Functionals) -> None:
        self._system = system
        self._rows = rows
        pde_system = system.pde_system
        if system.needs_constant_check:
            _reject_free_constants(pde_system, rows)
            system.needs_constant_check = False
        matrix = system.operator.build_matrix(rows) + _build_pressure_stabilisation(system, rows)
        source_columns = [
            scipy.sparse.csr_array((system.row_equation == field_index)[:, None].astype(float))
            for field_index in system.point_constrained_fields
        ]
        if source_columns:
            matrix = scipy.sparse.hstack([matrix, *source_columns], format="csr")
        column_fields = np.r_[system.operator.field, len(pde_system.variables) + np.arange(len(source_columns))]
        self._row_scale, self._column_scale = compute_equilibration(
            matrix, column_fields, system.row_equation, system.dense_border[1]
        )
        scale_matrix(matrix, self._row_scale, self._column_scale)
        node_count = len(system.nodes.interior)
        self._solver = LinearSolver(pde_system, node_count, matrix, system.factoriser, self._build_layout)

    def __call__(self, rhs: Floats, values: Values) -> LocalField:
        """Return the posterior for `rhs`. `values` give the locations and strengths of any point sources."""
        pde_system = self._system.pde_system
        singular_part = SingularPart(pde_system.point_sources, pde_system.domain, values)
        return LocalField(self._system, self, self._rows, rhs - singular_part(self._rows), singular_part)

    def solve(self, rhs: Floats, accuracy: float | None = None) -> Floats:
        """Return D⁻¹ `rhs`. With a relative `accuracy`, iteration may stop early."""
        scaled_solution = self._solver.solve((rhs.T * self._row_scale).T, "N", accuracy)
        return (scaled_solution.T * self._column_scale).T

    def solve_with_refinement(self, rhs: Floats, initial_guess: Floats | None = None) -> tuple[Floats, Floats]:
        """Return D⁻¹ `rhs`, and an estimate of the linear solver's remaining error."""
        scaled_guess = None if initial_guess is None else initial_guess / self._column_scale
        solution, error = self._solver.solve_with_refinement(rhs * self._row_scale, scaled_guess)
        return solution * self._column_scale, error * self._column_scale

    def solve_adjoint(self, rhs: Floats, accuracy: float | None = None) -> Floats:
        """Return D⁻ᵀ `rhs`, of shape (rows, columns), for `rhs` of shape (unknowns, columns)."""
        padded = np.pad(rhs, ((0, len(self._column_scale) - len(rhs)), (0, 0)))
        return self._solver.solve(padded * self._column_scale[:, None], "T", accuracy) * self._row_scale[:, None]

    def draw_errors(self, row_sd: Floats) -> Floats:
        """Return the responses, of shape (unknowns, draws), to independent row errors with sd `row_sd`."""
        draw_count = _ITERATIVE_DRAW_COUNT if self._solver.is_iterative else _DRAW_COUNT
        errors = np.random.default_rng(0).choice([-1.0, 1.0], (len(row_sd), draw_count))
        errors *= (row_sd * self._row_scale)[:, None]
        responses = self._solver.solve_random_rhs(errors, _DRAW_ACCURACY)
        return np.multiply(responses, self._column_scale[:, None], out=errors)

    def _build_layout(self) -> InteriorLayout:
        """Gauss-Seidel and aggregation both work best with the nodes in lexicographic order."""
        system = self._system
        nodes = system.nodes
        operator = system.operator
        field_count = len(system.pde_system.fields)
        size = len(self._row_scale)
        order = np.lexsort(nodes.interior.T)
        interior_rows = np.arange(size - field_count * len(order), size).reshape(field_count, -1)[:, order]
        is_interior = (operator.node >= len(system.stencil_nodes) - len(order)) & (operator.field < field_count)
        interior_columns = np.flatnonzero(is_interior).reshape(field_count, -1)[:, order]
        row_weights = system.tree.cells.volumes[nodes.cell_indices[order]] / self._row_scale[interior_rows]
        # The scalars' equations and the point conditions are the rows without a cell.
        border_rows = np.flatnonzero(system.row_cell < 0)
        source_columns = np.arange(size - len(system.point_constrained_fields), size)
        border_columns = np.r_[system.dense_border[1], source_columns]
        return InteriorLayout(
            interior_rows, interior_columns, row_weights, (border_rows, border_columns), system.tree.dimension
        )


def _reject_free_constants(pde_system: PdeSystem, rows: Functionals) -> None:
    """Raise `UndefinedError` if adding constants to some fields and scalars together leaves `rows` unchanged."""
    variable_count = len(pde_system.variables)
    responses = rows.apply_to_constants(variable_count)
    absolute_rows = Functionals(rows.points, rows.terms, np.abs(rows.weights), abs(rows.sums))
    magnitudes = absolute_rows.apply_to_constants(variable_count)
    for _ in range(4):
        for axis in (1, 0):
            maxima = magnitudes.max(axis=axis, keepdims=True) + 1e-300
            responses = responses / maxima
            magnitudes = magnitudes / maxima
    _, singular_values, directions = np.linalg.svd(np.linalg.qr(responses, mode="r"))
    if singular_values[-1] < _MIN_CONSTANT_RESPONSE:
        components = zip(pde_system.variables, directions[-1], strict=True)
        names = format_names(name for name, component in components if abs(component) > 1e-6)
        raise UndefinedError(
            f"equations: the solution is not unique, since the additive constant of {names} is free; "
            "replace one equation by one that fixes it, as an electrical ground does"
        )


def _build_pressure_stabilisation(system: LocalSystem, rows: Functionals) -> scipy.sparse.csr_array:
    """Return the term, of shape (rows, unknowns), that suppresses checkerboard modes of a pressure.

    A pressure enters only through its gradient, which is blind to those modes. So the continuity equation (div u = 0)
    gets a multiple of the pressure's leave-one-out residual, which vanishes to high order if the pressure is smooth.
    """
    equations = system.pde_system.equations
    other_axes = (0,) * (system.tree.dimension - 1)
    first_derivative = (1, *other_axes)
    second_derivative = (2, *other_axes)

    def get_coefficients(equation_index: int, term: Term) -> Floats:
        equation_rows = rows[np.flatnonzero(system.row_equation == equation_index)]
        return equation_rows.weights[:, rows.terms.index(term)]

    def is_pressure(field_index: int) -> bool:
        return all(sum(term.orders) < 2 for form in equations for term in form.terms if term.field == field_index)

    stabilisation = scipy.sparse.csr_array((len(rows), system.operator.unknown_count))
    for (momentum_index, momentum), (continuity_index, continuity) in itertools.permutations(enumerate(equations), 2):
        velocities = [
            term.field
            for term in momentum.terms
            if term.orders == second_derivative and Term(term.field, first_derivative) in continuity.terms
        ]
        if not velocities or continuity.order != 1:
            continue
        for gradient in momentum.terms:
            if gradient.orders != first_derivative or not is_pressure(gradient.field):
                continue
            coefficients = (
                -get_coefficients(continuity_index, Term(velocities[0], first_derivative))
                * get_coefficients(momentum_index, gradient)
                / get_coefficients(momentum_index, Term(velocities[0], second_derivative))
            )
            continuity_rows = np.flatnonzero(system.row_equation == continuity_index)
            point_count = len(continuity_rows)
            scatter = scipy.sparse.csr_array(
                (coefficients, (continuity_rows, np.arange(point_count))), shape=(len(rows), point_count)
            )
            pressures = Functionals.from_points(rows[continuity_rows].points, gradient.field)
            stabilisation += scatter @ system.operator.build_leave_one_out_matrix(gradient.field, pressures)
    return stabilisation
