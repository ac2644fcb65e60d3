"""The equations and conditions evaluated at a set of nodes: the functionals L and the right-hand side f of L u = f."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse

from probpde.errors import NON_FINITE_HINT, SolveError, UndefinedError
from probpde.model.formulas.evaluation import Inputs
from probpde.model.formulas.forms import Form, bind_coordinates, bind_normals, compute_axis_order
from probpde.model.geometry.cells import BOX_SURFACE
from probpde.model.pde.integration_regions import QuadratureRule
from probpde.model.pde.interfaces import get_far_side_name
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.functionals import Functionals, Mean, Term
from probpde.solvers.collocation.nodes import Nodes, get_interface_sides, list_surface_points
from probpde.solvers.discrete_equations import require_definite_signs


@dataclass(frozen=True)
class Block:
    """The rows of one equation or condition."""

    form: Form
    points: Floats
    inputs: Inputs
    nodes: Indices
    """The node of each row, numbered through the boundary, the interfaces, the point conditions and the interior."""
    subtracted_points: Floats | None = None
    """For an interface condition: the rows are the form at `points` minus the form at these points."""


class FormEvaluation(NamedTuple):
    """One form at some points, each of which is added with a weight to one row."""

    form: Form
    points: Floats
    inputs: Inputs
    rows: Indices
    weights: Floats


class Collocation:
    """One row for each scalar's equation, and then blocks of rows.

    Two collocations of one system list their blocks in the same order, with the interior equations last. Nonlinear
    rows are linearised about a *state*: an array that holds some function's `state_terms` at the `evaluation_points`.
    """

    def __init__(
        self,
        pde_system: PdeSystem,
        nodes: Nodes,
        rules: Sequence[QuadratureRule] = (),
        derivative_divisors: Floats | None = None,
    ) -> None:
        """Lay out the rows.

        Args:
            pde_system: A steady or spatial system.
            nodes: Where its equations and conditions are imposed.
            rules: A quadrature rule for each term of the scalars' equations.
            derivative_divisors: Shape (n, fields). At the first n `evaluation_points`, each field's derivatives are
                divided by its column.
        """
        self._derivative_divisors = derivative_divisors
        self.pde_system = pde_system
        self.domain = pde_system.domain
        self.nodes = nodes
        self.rules = rules
        self.quadrature_point_count = sum(len(rule.points) for rule in rules)
        """How many of the `evaluation_points` belong to `rules`. They come first."""
        first_point_node = len(nodes.boundary) + len(nodes.interfaces)
        self.first_interior_node = first_point_node + len(pde_system.conditions.at_points)

        self.blocks = [*self._iterate_boundary_blocks(), *self._iterate_interface_blocks()]
        for node, condition in enumerate(pde_system.conditions.at_points, start=first_point_node):
            self.blocks += [Block(form, condition.point[None], {}, np.array([node])) for form in condition.forms]
        self.near_boundary_blocks = range(len(self.blocks), len(self.blocks) + len(pde_system.equations))
        """The indices of the blocks that impose the equations just inside the boundary and the interfaces."""
        self.blocks += self._iterate_near_boundary_blocks()
        interior_nodes = self.first_interior_node + np.arange(len(nodes.interior))
        self.blocks += [Block(form, nodes.interior, {}, interior_nodes) for form in pde_system.equations]

    def _iterate_boundary_blocks(self) -> Iterator[Block]:
        boundary = self.nodes.boundary
        condition_indices = self.pde_system.conditions.find_condition_indices(boundary)
        for index, condition in enumerate(self.pde_system.conditions.on_boundary):
            selected = np.flatnonzero(condition_indices == index)
            for form in condition.forms:
                inputs = bind_normals(self.domain.coordinates, boundary.normals[selected])
                yield Block(form, boundary.points[selected], inputs, selected)

    def _iterate_interface_blocks(self) -> Iterator[Block]:
        if not self.pde_system.interface_forms:
            return
        interfaces = self.nodes.interfaces
        names = self.domain.coordinates
        far_side_names = [get_far_side_name(name) for name in names]
        near_points, far_points = get_interface_sides(interfaces, self.domain)
        condition_counts = count_interface_conditions(self.pde_system, self.nodes)
        for index, form in enumerate(self.pde_system.interface_forms):
            selected = np.flatnonzero(condition_counts > index)
            inputs = bind_normals(names, interfaces.normals[selected]) | bind_coordinates(
                far_side_names, far_points[selected]
            )
            yield Block(form, far_points[selected], inputs, len(self.nodes.boundary) + selected, near_points[selected])

    def _iterate_near_boundary_blocks(self) -> Iterator[Block]:
        nodes = self.nodes
        interface_nodes = len(nodes.boundary) + np.arange(len(nodes.interfaces))
        surface_nodes = np.r_[np.arange(len(nodes.boundary)), np.tile(interface_nodes, 2)]
        points = list_surface_points(nodes, self.domain).points + (np.nan if nodes.insets is None else nodes.insets)
        selected = np.flatnonzero(~np.isnan(points[:, 0]))
        for form in self.pde_system.equations:
            yield Block(form, points[selected], {}, surface_nodes[selected])

    def __len__(self) -> int:
        return len(self.pde_system.scalars) + sum(len(block.points) for block in self.blocks)

    @property
    def points(self) -> Floats:
        """One for each row. That of a scalar's equation is arbitrary."""
        placeholders = np.repeat(self.nodes.interior[:1], len(self.pde_system.scalars), axis=0)
        return np.vstack([placeholders, *(block.points for block in self.blocks)])

    @cached_property
    def evaluations(self) -> list[FormEvaluation]:
        evaluations = []
        for integral, (points, weights, normals) in zip(self.pde_system.integral_terms, self.rules, strict=True):
            inputs = bind_normals(self.domain.coordinates, normals)
            evaluations.append(
                FormEvaluation(integral.form, points, inputs, np.full(len(points), integral.row), weights)
            )
        first_row = len(self.pde_system.scalars)
        for block in self.blocks:
            rows = first_row + np.arange(len(block.points))
            first_row += len(rows)
            evaluations.append(FormEvaluation(block.form, block.points, block.inputs, rows, np.full(len(rows), 1.0)))
            if block.subtracted_points is not None:
                evaluations.append(
                    FormEvaluation(block.form, block.subtracted_points, block.inputs, rows, np.full(len(rows), -1.0))
                )
        return [evaluation for evaluation in evaluations if len(evaluation.points)]

    @cached_property
    def evaluation_points(self) -> Floats:
        """The points of the assembled functionals. An interface row has two, and a scalar's row has many."""
        return np.vstack([evaluation.points for evaluation in self.evaluations])

    @cached_property
    def sums(self) -> scipy.sparse.csc_array:
        """The matrix, of shape (rows, evaluation points), that adds each point's value to its row with a weight."""
        rows = np.concatenate([evaluation.rows for evaluation in self.evaluations])
        weights = np.concatenate([evaluation.weights for evaluation in self.evaluations])
        return scipy.sparse.csc_array((weights, rows, np.arange(len(rows) + 1)), shape=(len(self), len(rows)))

    @cached_property
    def _sums_by_row(self) -> scipy.sparse.csr_array | None:
        return self.sums.tocsr() if self.rules or len(self.evaluation_points) > len(self) else None

    @cached_property
    def row_equation(self) -> Indices:
        """The index of each row's field equation, or -1 for a condition or a scalar's equation."""
        equations = self.pde_system.equations
        block_equations = [equations.index(block.form) if block.form in equations else -1 for block in self.blocks]
        row_counts = [len(block.points) for block in self.blocks]
        return np.repeat([-1, *block_equations], [len(self.pde_system.scalars), *row_counts])

    @cached_property
    def state_terms(self) -> list[Term]:
        """The values of the fields and the scalars, then the derivatives that enter nonlinearly."""
        value_terms = [Term(field, (0,) * self.domain.dimension) for field in range(len(self.pde_system.variables))]
        nonlinear_terms = {term for evaluation in self.evaluations for term in evaluation.form.nonlinear_terms}
        return [*value_terms, *sorted(nonlinear_terms.difference(value_terms))]

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        return tuple(sorted({term for evaluation in self.evaluations for term in evaluation.form.terms}))

    def build_term_functionals(self, term: Term) -> Functionals:
        """Return one term at the `evaluation_points`, scaled as the forms take it."""
        return self._scale_functionals(self._build_unscaled_functionals(term))

    def _scale_functionals(self, functionals: Functionals) -> Functionals:
        if self._derivative_divisors is None:
            return functionals
        return replace(functionals, weights=self._scale_derivatives(functionals.weights, functionals.terms))

    def _scale_derivatives(self, columns: Floats, terms: Sequence[Term]) -> Floats:
        divisors = self._derivative_divisors
        if divisors is None:
            return columns
        columns = columns.copy()
        for index, term in enumerate(terms):
            if any(term.orders):
                columns[: len(divisors), index] /= divisors[:, term.field]
        return columns

    def _build_unscaled_functionals(self, selected_term: Term) -> Functionals:
        """The result lists all the terms, so that the local engine reuses the stencils of the rows."""
        field_count = len(self.pde_system.fields)
        if selected_term.field >= field_count:
            return Functionals.from_term(selected_term, self.evaluation_points)
        # With a tiny weight on the other terms, a node on a point source is evaluated just off it, as its row is.
        other_weight = 1e-300 if self.pde_system.point_sources else 0.0
        terms = tuple(term for term in self.terms if term.field < field_count)
        weights = [1.0 if term == selected_term else other_weight for term in terms]
        return Functionals(self.evaluation_points, terms, np.tile(weights, (len(self.evaluation_points), 1)))

    @cached_property
    def _state_functionals(self) -> list[Functionals]:
        return [self._build_unscaled_functionals(term) for term in self.state_terms]

    def evaluate_state(self, function: Mean) -> Floats:
        """Return the state of `function`, with shape (evaluation points, state terms)."""
        return np.column_stack([function(functionals) for functionals in self._state_functionals])

    def assemble_rows(
        self, values: Values, linearisation_state: Mean | Floats | None = None
    ) -> tuple[Functionals, Floats]:
        """Return the rows and their right-hand side.

        Args:
            values: The parameter values.
            linearisation_state: For a nonlinear system: the function about which to linearise, or its state.

        Raises:
            SolveError: If a form is not finite, or the state crosses a singularity of the equations.
        """
        state = self.evaluate_state(linearisation_state) if callable(linearisation_state) else linearisation_state
        scaled_state = None if state is None else self._scale_derivatives(state, self.state_terms)
        parts = list(self._linearise_forms(values, scaled_state))
        pointwise = self._scale_functionals(Functionals.from_blocks([part for part, _ in parts]))
        functionals = replace(pointwise, sums=self._sums_by_row)
        rhs = -np.concatenate([constant for _, constant in parts])
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(functionals.weights.sum(axis=1) + rhs)
        if not is_finite.all():
            location = self.domain.format_point(self.evaluation_points[is_finite.argmin()])
            # With a state, the fault may lie in that and not in the formulas.
            error_type = UndefinedError if state is None else SolveError
            raise error_type(f"an equation or condition has no finite value at {location}; {NON_FINITE_HINT}")
        if state is not None:
            self._require_definite_signs(values, state)
        return functionals, functionals.apply_sums(rhs)

    def _require_definite_signs(self, values: Values, state: Floats) -> None:
        formula = self.pde_system.sign_definite_formula
        if not formula.names:
            return
        names = {
            term: name
            for form in self.pde_system.equations
            for term, name in zip(form.terms, form.term_names, strict=True)
        }
        terms = {names[term]: column for term, column in zip(self.state_terms, state.T, strict=True) if term in names}
        inputs = {**values, **bind_coordinates(self.domain.coordinates, self.evaluation_points), **terms}
        require_definite_signs(formula.evaluate_columns(inputs, (len(state),)))

    def _linearise_forms(self, values: Values, state: Floats | None) -> Iterator[tuple[Functionals, Floats]]:
        """Yield the pointwise rows and the constant term of each of the `evaluations`."""
        start = 0
        for evaluation in self.evaluations:
            stop = start + len(evaluation.points)
            term_values = {} if state is None else dict(zip(self.state_terms, state[start:stop].T, strict=False))
            yield evaluation.form.linearise(evaluation.points, {**values, **evaluation.inputs}, term_values)
            start = stop


def count_interface_conditions(pde_system: PdeSystem, nodes: Nodes) -> Indices:
    """Return how many interface conditions hold at each interface node."""
    orders = np.array([compute_axis_order(pde_system.equations, axis) for axis in range(pde_system.domain.dimension)])
    normal_axes = np.abs(nodes.interfaces.normals).argmax(axis=1)
    return np.where(nodes.interfaces.surface_indices == BOX_SURFACE, orders[normal_axes], orders.max())
