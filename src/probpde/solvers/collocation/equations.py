"""The collocation engines' discrete equations. A state holds the `Collocation.state_terms` at the evaluation points."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import cKDTree

from probpde.errors import CheckFailure, SolveError
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.collocation.rows import Collocation
from probpde.solvers.discrete_equations import (
    NOT_CONVERGED,
    AbstractDiscreteEquations,
    AbstractLinearisation,
    NewtonSolution,
    SourceResponse,
    StoredSolution,
    check_step_contraction,
)
from probpde.solvers.protocols import NEAR_FOLD, AbstractField

FactorisedSolve = Callable[[Floats, Values], AbstractField]
"""Maps a right-hand side to the solution. The parameter values locate any point sources."""


@dataclass(frozen=True)
class CollocationEquations(AbstractDiscreteEquations):
    """The equations on one set of nodes, at one set of parameter values."""

    collocation: Collocation
    values: Values
    factorise: Callable[[Functionals], FactorisedSolve]
    relinearisation_tolerance: float
    rhs_offset: Floats | float = 0.0
    """Added to the right-hand side."""

    @property
    def pde_system(self) -> PdeSystem:
        return self.collocation.pde_system

    @property
    def sample_points(self) -> Floats:
        return self.collocation.evaluation_points

    @property
    def state_variables(self) -> Indices:
        return np.array([term.field for term in self.collocation.state_terms])

    def assemble_rows(self, linearisation_state: Mean | Floats | None) -> tuple[Functionals, Floats]:
        """Return the linearised rows and their right-hand side."""
        rows, rhs = self.collocation.assemble_rows(self.values, linearisation_state)
        return rows, rhs + self.rhs_offset

    def project_function(self, function: Mean) -> Floats:
        return self.collocation.evaluate_state(function)

    def sample_state(self, state: Floats) -> Floats:
        return state[:, : len(self.pde_system.variables)]

    def transfer_state(self, solution: StoredSolution) -> Floats:
        points = self.sample_points
        if points is solution.sample_points:
            return solution.state
        materials = self.pde_system.materials
        widths = self.collocation.domain.widths
        state = self.project_function(solution.mean)
        # Where an interface has passed, the derivatives are the other material's, however short the step. They are
        # replaced by those at the nearest old point of the right material.
        derivatives = slice(len(self.pde_system.variables), None)
        new_labels = materials.label_points(points, self.values)
        old_labels = materials.label_points(points, solution.values)
        source_labels = materials.label_points(solution.sample_points, solution.values)
        for label in np.intersect1d(new_labels[new_labels != old_labels], source_labels):
            is_swept = (new_labels == label) & (old_labels != label)
            is_source = source_labels == label
            nearest = cKDTree(solution.sample_points[is_source] / widths).query(points[is_swept] / widths)[1]
            state[is_swept, derivatives] = solution.state[is_source, derivatives][nearest]
        return state

    def validate_state(self, state: Floats) -> None:
        self.assemble_rows(state)

    def linearise(self, state: Floats) -> AbstractLinearisation:
        return _CollocationLinearisation(self, state)

    def build_homotopy(self, state: Floats, *, drop_reactions: bool) -> Callable[[float], AbstractDiscreteEquations]:
        rows, rhs = self.assemble_rows(state)
        if drop_reactions:
            orders = np.array([form.order for form in self.pde_system.equations] + [0])
            is_diffusive_row = orders[self.collocation.row_equation] > 1
            is_diffusive_point = np.r_[np.zeros(len(rows.points) - len(rows), dtype=bool), is_diffusive_row]
            is_value_term = np.array([not any(term.orders) for term in rows.terms])
            rows = replace(rows, weights=rows.weights * ~(is_diffusive_point[:, None] & is_value_term))
            rhs = rhs * ~is_diffusive_row
        return lambda fraction: _HomotopyEquations(**vars(self), linear_problem=(rows, rhs), fraction=fraction)


@dataclass(frozen=True)
class _HomotopyEquations(CollocationEquations):
    """`fraction` times the nonlinear equations, plus 1 − `fraction` times `linear_problem`."""

    linear_problem: tuple[Functionals, Floats] | None = None
    fraction: float = 0.0

    def assemble_rows(self, linearisation_state: Mean | Floats | None) -> tuple[Functionals, Floats]:
        assert self.linear_problem is not None
        if not self.fraction:
            return self.linear_problem
        rows, rhs = super().assemble_rows(linearisation_state)
        linear_rows, linear_rhs = self.linear_problem
        weights = self.fraction * rows.weights + (1 - self.fraction) * linear_rows.weights
        return replace(rows, weights=weights), self.fraction * rhs + (1 - self.fraction) * linear_rhs


class _CollocationLinearisation(AbstractLinearisation):
    equations: CollocationEquations

    def __init__(self, equations: CollocationEquations, state: Floats) -> None:
        self.equations = equations
        self.state = state
        self._rows, self._rhs = equations.assemble_rows(state)
        with np.errstate(all="ignore"):
            self._solve_factorised = equations.factorise(self._rows)
        self.target = self._solve_rhs(self._rhs)

    def take_chord_step(self, state: Floats) -> NewtonSolution:
        with np.errstate(all="ignore"):
            rhs = _compute_chord_rhs(self._rows, self.equations.assemble_rows(state), self.equations.collocation, state)
            return self._solve_rhs(rhs)

    def build_source_response(self, scales: Floats) -> SourceResponse:
        collocation = self.equations.collocation
        rows = np.flatnonzero(collocation.row_equation >= 0)
        row_fields = collocation.row_equation[rows]
        row_sizes = self._estimate_row_sizes(scales)[rows]

        def apply_source(unit_source: Floats) -> tuple[Floats, Floats]:
            source = np.zeros(len(collocation))
            source[rows] = unit_source * row_sizes
            # The source is scaled to the size of the right-hand side, so that it is not lost to rounding.
            scale = (np.abs(self._rhs[source != 0]).max() or 1.0) / np.abs(source).max()
            response = (self._solve_rhs(self._rhs + scale * source).state - self.target.state) / scale
            # The field equations are the last rows, and each has one evaluation point.
            return response, response[-len(rows) :][np.arange(len(rows)), row_fields]

        return SourceResponse(collocation.points[rows], row_fields, apply_source)

    def _estimate_row_sizes(self, scales: Floats) -> Floats:
        """Return, for each row, the size of its equation's highest terms on fields that vary by `scales`."""
        collocation = self.equations.collocation
        rows = self._rows
        orders = np.array([sum(term.orders) for term in rows.terms])
        term_sizes = [scales[term.field] / np.prod(collocation.domain.widths**term.orders) for term in rows.terms]
        row_sizes = np.abs(rows.apply_sums(np.abs(rows.weights) @ (term_sizes * 10.0**orders)))
        row_equation = collocation.row_equation
        equation_sizes = [np.median(row_sizes[row_equation == index]) for index in range(row_equation.max() + 1)]
        return np.array(equation_sizes)[row_equation]

    def _solve_rhs(self, rhs: Floats) -> NewtonSolution:
        with np.errstate(all="ignore"):
            field = self._solve_factorised(rhs, self.equations.values)
            state = self.equations.project_function(field.evaluate_mean)
        if not np.isfinite(state).all():
            raise SolveError(NOT_CONVERGED)
        return NewtonSolution(field, state)


def _compute_chord_rhs(
    factorised_rows: Functionals, linearisation: tuple[Functionals, Floats], collocation: Collocation, state: Floats
) -> Floats:
    """Return the right-hand side for a Newton step from `state` that reuses an earlier Jacobian (the chord method).

    Args:
        factorised_rows: The earlier Jacobian.
        linearisation: The rows and right-hand side linearised at `state`.
        collocation: The collocation that gave both.
        state: Shape (evaluation points, state terms).
    """
    rows, rhs = linearisation
    columns = [rows.terms.index(term) for term in collocation.state_terms]
    weight_change = factorised_rows.weights[:, columns] - rows.weights[:, columns]
    return rhs + rows.apply_sums((weight_change * state).sum(axis=1))


def check_newton_contraction(
    collocation: Collocation, values: Values, state: Floats, step: Floats, solve_rhs: Callable[[Floats], Mean]
) -> CheckFailure | None:
    """Take the second Newton step of a finer solve, and return the result of `check_step_contraction`.

    Args:
        collocation: The finer points.
        values: The parameter values.
        state: The coarse solution, with shape (evaluation points, state terms).
        step: The first Newton step from `state`, with the same shape.
        solve_rhs: Applies the inverse of the Jacobian at `state` to a right-hand side.
    """
    rows, rhs = collocation.assemble_rows(values, state)
    next_state = state + step
    try:
        residual = (
            _compute_chord_rhs(rows, collocation.assemble_rows(values, next_state), collocation, next_state) - rhs
        )
    except SolveError:
        return NEAR_FOLD
    variables = slice(len(collocation.pde_system.variables))
    second_step = collocation.evaluate_state(solve_rhs(residual))[:, variables]
    return check_step_contraction(state[:, variables], step[:, variables], second_step)
