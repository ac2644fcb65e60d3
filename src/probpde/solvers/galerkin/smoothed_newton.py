"""Newton's method on ever narrower smoothings of the nonsmooth terms.

Where the elements undershoot zero, a root has no slope, so the next iterate overshoots and the method cycles. Each
root is therefore continued linearly below zero. That makes it concave, and full steps then converge monotonically.
This *restoring* part does not act on a solution that is nowhere negative. Any other is sought without it.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy.sparse

from probpde.errors import SolveError
from probpde.linalg.banded_lu import BandStructure
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values
from probpde.solvers.discrete_equations import NOT_CONVERGED
from probpde.solvers.galerkin.bound_operator import BoundOperator, SparsityPattern
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.smoothing import get_smoothed_form

# The last width, relative to its argument, as a fraction of the solver's tolerance, or of the second if less.
_FINAL_WIDTH_FRACTION = 1e-3
_MAX_TOLERANCE = 1e-3
# A front moves by about the width's own layer in each step, so a distant start needs wide smoothings first.
_INITIAL_WIDTH = 0.1
_WIDTH_RATIO = 50.0
# The most steps at one width: from a start that may be near the solution, and from any other.
_MAX_NEARBY_STEP_COUNT = 12
_MAX_STEP_COUNT = 40
# As fractions of a width: a step after which the next width can start, and one that ends the last.
_INTERMEDIATE_STEP_FRACTION = 0.3
_FINAL_STEP_FRACTION = 1e-2
_MIN_DAMPING = 1e-6
# A solution is negative, and does not merely undershoot, if it changes by this fraction without the restoring part.
_MAX_RESTORING_EFFECT = 0.01
# A field is exhausted where it is below this fraction of its largest magnitude.
_MAX_DEAD_FRACTION = 1e-3


def get_final_width(pde_system: PdeSystem) -> float:
    return _FINAL_WIDTH_FRACTION * min(pde_system.solver_settings.tolerance, _MAX_TOLERANCE)


class _Iterate(NamedTuple):
    state: Floats
    jacobian_entries: Floats


class _JacobianLayout:
    """The pattern of a discretisation's Jacobians, and their factorisation."""

    def __init__(self, discretisation: Discretisation) -> None:
        self.pattern = SparsityPattern(discretisation)
        self._discretisation = discretisation
        matrix = self.pattern.matrix
        self._row_indices, self._column_indices = self.pattern.band_ordering
        rows = np.repeat(self._row_indices, np.diff(matrix.indptr))
        self._band = BandStructure(rows, self._column_indices[matrix.indices], discretisation.size)

    def to_matrix(self, entries: Floats) -> scipy.sparse.csr_array:
        matrix = self.pattern.matrix
        return scipy.sparse.csr_array((entries, matrix.indices, matrix.indptr), shape=matrix.shape)

    def factorise_entries(self, entries: Floats) -> Callable[[Floats], Floats]:
        if self._discretisation.mesh.dimension > 1:
            return self._discretisation.factorise_matrix(self.to_matrix(entries)).precondition_vector
        solve = self._band.factorise_entries(entries)
        row_order = np.argsort(self._row_indices)
        return lambda rhs: solve(rhs[row_order])[self._column_indices]


@lru_cache(3)
def _get_jacobian_layout(discretisation: Discretisation) -> _JacobianLayout:
    return _JacobianLayout(discretisation)


class SmoothedNewton:
    """The iteration on one discretisation at one set of parameter values."""

    def __init__(self, discretisation: Discretisation, values: Values) -> None:
        self._discretisation = discretisation
        self._values = values
        self._form = get_smoothed_form(discretisation.weak_form)
        self._facet_conditions = discretisation.weak_form.facet_conditions
        self._layout = _get_jacobian_layout(discretisation)
        self._final_width = get_final_width(discretisation.pde_system)

    @np.errstate(all="ignore")
    def find_solution(self, start: Floats) -> tuple[Floats, scipy.sparse.csr_array]:
        """Return the solution at the final width and its Jacobian, or raise `SolveError`."""
        solution = self._iterate_at_width(start, self._final_width, _MAX_NEARBY_STEP_COUNT, is_restoring=True)
        solution = solution or self._narrow_widths(start, is_restoring=True)
        if solution is None or self.estimate_restoring_effect(solution.state) > _MAX_RESTORING_EFFECT:
            solution = self._narrow_widths(solution.state if solution else start, is_restoring=False) or solution
        if solution is None:
            raise SolveError(NOT_CONVERGED)
        return solution.state, self._layout.to_matrix(solution.jacobian_entries)

    @np.errstate(all="ignore")
    def estimate_restoring_effect(self, state: Floats) -> float:
        """Return the relative size of a Newton step without the restoring part, or 0 if it only limits undershoots."""
        compute_residual, compute_entries = self._bind_operators(state, self._final_width, is_restoring=False)
        if not self._has_source_in_dead_core(state, compute_residual):
            return 0.0
        step = self._layout.factorise_entries(compute_entries(state))(compute_residual(state))
        changes = np.abs(step) * self._compute_weights(state, state)
        # A flux out of an exhausted boundary acts across the domain, but in one step only as far as the next cell.
        mesh = self._discretisation.mesh
        is_on_boundary = (mesh.root_facets >= 0) & (self._facet_conditions[mesh.roots[:, None], mesh.root_facets] >= 0)
        cells = np.flatnonzero(is_on_boundary.any(axis=1))
        factors = (self._discretisation.pde_system.domain.widths / np.ptp(mesh.geometry.corners[cells], axis=1)).max(
            axis=1
        )
        for start, space in zip(self._discretisation.starts, self._discretisation.spaces, strict=False):
            vertices = start + space.cell_dofs[cells, : mesh.dimension + 1]
            changes[vertices] *= np.where(state[vertices] < 0, factors[:, None], 1)
        return float(np.nan_to_num(changes.max(), nan=1.0, posinf=1.0))

    def _has_source_in_dead_core(self, state: Floats, compute_residual: Callable[[Floats], Floats]) -> bool:
        """Whether zero fails to solve a field's equation where that field is about zero or negative."""
        discretisation = self._discretisation
        cells = discretisation.mesh.cells
        relative_state = state * self._compute_weights(state, state)
        for field, start in enumerate(discretisation.starts[: len(discretisation.spaces)]):
            is_dead = np.ones(cells.max() + 1, dtype=bool)
            is_dead[cells[(relative_state[start + cells] > _MAX_DEAD_FRACTION).any(axis=1)]] = False
            residual = compute_residual(np.where(discretisation.state_variables == field, 0, state))
            if residual[start + np.flatnonzero(is_dead)].any():
                return True
        return False

    def _narrow_widths(self, state: Floats, *, is_restoring: bool) -> _Iterate | None:
        # Without the restoring part, the first width must be as large as the solution, and the steps between smaller.
        width, ratio = (_INITIAL_WIDTH, _WIDTH_RATIO) if is_restoring else (1.0, _WIDTH_RATIO**0.5)
        while True:
            solution = self._iterate_at_width(state, width, _MAX_STEP_COUNT, is_restoring=is_restoring)
            if solution is None or width == self._final_width:
                return solution
            state = solution.state
            width = max(width / ratio, self._final_width)

    def _iterate_at_width(
        self, state: Floats, width: float, max_step_count: int, *, is_restoring: bool
    ) -> _Iterate | None:
        """Return the limit at one relative `width`, or None. Only the steps without the restoring part are damped."""
        compute_residual, compute_entries = self._bind_operators(state, width, is_restoring=is_restoring)
        max_last_step = width * (_FINAL_STEP_FRACTION if width == self._final_width else _INTERMEDIATE_STEP_FRACTION)
        residual = compute_residual(state)
        for _ in range(max_step_count):
            entries = compute_entries(state)
            solve = self._layout.factorise_entries(entries)
            step = -solve(residual)
            weights = self._compute_weights(state, state + step)
            step_size = np.abs(weights * step).max()
            if not step_size >= max_last_step:
                return _Iterate(state + step, entries) if np.isfinite(step_size) else None
            damping = 1.0
            residual = compute_residual(state + step)
            while not (is_restoring or np.abs(weights * solve(residual)).max() < step_size):
                damping /= 3
                if damping < _MIN_DAMPING:
                    return None
                residual = compute_residual(state + damping * step)
            state = state + damping * step
        return None

    def _bind_operators(
        self, reference: Floats, width: float, *, is_restoring: bool
    ) -> tuple[Callable[[Floats], Floats], Callable[[Floats], Floats]]:
        """Return the maps from a state to its residual and its Jacobian's entries, with the ranges of `reference`."""
        discretisation = self._discretisation
        pattern = self._layout.pattern
        ranges = self._form.measure_arguments(discretisation, self._values, [reference])
        inputs = {**self._values, **self._form.build_inputs(ranges, width, is_restoring=is_restoring)}
        residual = BoundOperator(discretisation, self._form.residual, inputs)
        stiffness = BoundOperator(discretisation, self._form.stiffness, inputs)

        def compute_residual(state: Floats) -> Floats:
            vector = np.zeros(len(state))
            residual.add_to_vector(vector, 0, state, state)
            return vector

        def compute_entries(state: Floats) -> Floats:
            entries = np.zeros(pattern.matrix.nnz)
            stiffness.add_to_matrix(entries, pattern, 0, state, state)
            return entries

        return compute_residual, compute_entries

    def _compute_weights(self, first: Floats, second: Floats) -> Floats:
        """Return for each unknown the reciprocal of its variable's size in two states."""
        discretisation = self._discretisation
        sizes = np.maximum.reduceat(np.maximum(np.abs(first), np.abs(second)), discretisation.starts[:-1])
        return 1 / (sizes + 1e-12 * sizes.max() + 1e-300)[discretisation.state_variables]
