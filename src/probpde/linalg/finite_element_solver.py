"""Solves with the matrices of high-order finite elements by the cheapest method, and checks every residual."""

import contextlib
import logging

import numpy as np
import scipy.sparse

from probpde.errors import SolveError
from probpde.linalg.direct_methods import (
    DirectMethod,
    NullVectorError,
    estimate_factor_bytes,
    factorise_directly,
    get_assembly_tree,
    list_direct_methods,
)
from probpde.linalg.equilibration import equilibrate_matrix
from probpde.linalg.gmres import ConvergenceError
from probpde.linalg.sparse_lu import SINGULAR_MESSAGE, Factors
from probpde.linalg.two_level_solver import RESTART_LENGTH, TwoLevelSolver, find_coarse_unknowns
from probpde.linalg.unknown_layout import UnknownLayout
from probpde.linalg.vertex_patches import PatchSmoother, find_vertex_patches
from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.memory import has_available_bytes, require_bytes
from probpde.numerics.solver_progress import StepProgress

__all__ = ["LinearSolver", "UnknownLayout", "factorise_matrix"]

_log = logging.getLogger(__name__)

# These three are relative to the size of the terms of a field's equations. The first is a few rounding errors.
_ROUNDING_RESIDUAL = 2e-15
# A residual that a correction has not halved is accepted below this.
_MAX_STAGNATED_RESIDUAL = 1e-12
# The same for the whole right-hand side. It ends the refinement of a field whose exact solution is zero.
_NEGLIGIBLE_RESIDUAL = 1e-28
_MAX_CORRECTION_COUNT = 12
# An outer Krylov method needs a preconditioner that is nearly linear.
_PRECONDITIONER_TOLERANCE = 1e-5
_GMRES_TOLERANCE_BOUNDS = (1e-12, 0.05)

# The cost model, in the unit of `AssemblyTree.cost`: operations of dense BLAS that take the same time.
_FLOPS_PER_STREAMED_ENTRY = 30
_FLOPS_PER_PATCH = 2e6
_FLOPS_PER_CUBED_PATCH_SIZE = 4
_EXPECTED_DIGIT_COUNT = 10
_EXPECTED_ITERATIONS_PER_DIGIT = 3
# Flat cells and waves slow the iteration. It is abandoned when factorising is cheaper, but only within these bounds.
_MAX_ITERATIONS_PER_DIGIT_BOUNDS = (8.0, 60.0)
# A lower bound on the setup of the iteration, which often rules it out before the patches are found.
_MIN_SETUP_FLOPS_PER_ENTRY = 5000
# Below this cost, about a second, a direct method is preferred because it cannot fail to converge.
_MIN_ITERATIVE_FLOPS = 4e10
_MAX_COARSE_FRACTION = 0.5
# By dimension. Up to this size a multifrontal solve is mostly call overhead, so SuperLU is faster for many of them.
_MAX_SUPERLU_SIZES = {1: 50_000, 2: 5000, 3: 1500}
_MIN_SUPERLU_SOLVE_COUNT = 20
# The iteration is preferred if the factors would leave too little memory for the caller's other matrices.
_MEMORY_MARGIN = 2


class LinearSolver:
    """Solves with one matrix or its transpose. A method that misses the tolerance is replaced by a more stable one."""

    @np.errstate(all="ignore")
    def __init__(self, matrix: scipy.sparse.csr_array, layout: UnknownLayout, solve_count: int) -> None:
        StepProgress("Ordering", matrix.shape[0])
        self._system = equilibrate_matrix(matrix, layout)
        self._layout = layout
        self._remaining_methods = list_direct_methods(self._system.matrix)
        self._method: TwoLevelSolver | Factors | None = None
        is_small = matrix.shape[0] <= _MAX_SUPERLU_SIZES[layout.points.shape[1]]
        if is_small and solve_count >= _MIN_SUPERLU_SOLVE_COUNT:
            self._remaining_methods = [DirectMethod.THRESHOLD_LU, DirectMethod.PIVOTED_LU]
        else:
            self._method = self._try_two_level_solver(max(solve_count, 1))
        if self._method is None:
            self._factorise_with_next_method()

    @property
    def is_iterative(self) -> bool:
        """Whether each right-hand side costs tens of matrix-vector products, and a looser tolerance saves some."""
        return isinstance(self._method, TwoLevelSolver)

    def solve(self, rhs: Floats, tolerance: float = 1e-10) -> Floats:
        """Solve for `rhs`, of shape (unknowns,) or (unknowns, columns).

        The equilibrated residual of each column is at most `tolerance` relative to the right-hand side, and that of
        each field relative to the terms of its own equations, unless rounding error is larger.

        Raises:
            SolveError: If `rhs` is not finite, or if no method reaches the tolerance.
        """
        return self._solve_unscaled(rhs, tolerance, "N")

    def solve_transposed(self, rhs: Floats, tolerance: float = 1e-10) -> Floats:
        """Solve with the transposed matrix, as in `solve`."""
        return self._solve_unscaled(rhs, tolerance, "T")

    def precondition_vector(self, rhs: Floats) -> Floats:
        """Solve for one vector without a check of the residual, for an outer iteration that has its own.

        If `rhs` is not finite, neither is the result.
        """
        if self._method is not None and not isinstance(self._method, TwoLevelSolver):
            return self._method.solve(rhs * self._system.row_scales) * self._system.column_scales
        return self.solve(rhs, _PRECONDITIONER_TOLERANCE) if np.isfinite(rhs).all() else np.full(len(rhs), np.nan)

    def precondition(self, rhs: Floats, tolerance: float) -> Floats:
        """Solve for the columns of `rhs` without checking a direct method's residual, for a caller that has its own."""
        if self._method is None or isinstance(self._method, TwoLevelSolver):
            return self.solve(rhs, tolerance)
        scaled_rhs = rhs * self._system.row_scales[:, None]
        return self._compute_correction(scaled_rhs, np.zeros(rhs.shape[1]), "N") * self._system.column_scales[:, None]

    @np.errstate(all="ignore")
    def _solve_unscaled(self, rhs: Floats, tolerance: float, trans: str) -> Floats:
        scales = self._system.row_scales, self._system.column_scales
        rhs_scales, solution_scales = scales if trans == "N" else scales[::-1]
        columns = (rhs[:, None] if rhs.ndim == 1 else rhs) * rhs_scales[:, None]
        # With a largest entry of 1 in each column, the squares in the norms stay within the floating-point range.
        magnitudes = np.abs(columns).max(axis=0)
        if not np.isfinite(magnitudes).all():
            raise SolveError("the right-hand side of the discretised equations is not finite")
        columns /= np.where(magnitudes > 0, magnitudes, 1)
        while True:
            with contextlib.suppress(ConvergenceError):
                solution = self._solve_with_refinement(columns, tolerance, trans)
                return (solution * solution_scales[:, None] * magnitudes).reshape(rhs.shape)
            _log.debug("%s missed the tolerance on %d unknowns", type(self._method).__name__, len(rhs))
            self._factorise_with_next_method()

    def _solve_with_refinement(self, rhs: Floats, tolerance: float, trans: str) -> Floats:
        """Correct each column of `rhs` until it meets the tolerance, or raise `ConvergenceError`."""
        system = self._system
        matrix = system.matrix if trans == "N" else system.matrix.T
        block_norms = system.block_norms if trans == "N" else system.block_norms.T

        def compute_group_norms(columns: Floats) -> Floats:
            return np.sqrt(system.groups @ np.square(columns))

        rhs_norms = compute_group_norms(rhs)
        total_rhs_norms = np.linalg.norm(rhs_norms, axis=0)
        solution = self._compute_correction(rhs, np.full(rhs.shape[1], tolerance / 2), trans)
        previous_norms = np.full(rhs_norms.shape, np.inf)
        for _ in range(_MAX_CORRECTION_COUNT):
            residual = rhs - matrix @ solution
            norms = compute_group_norms(residual)
            term_norms = rhs_norms + block_norms @ compute_group_norms(solution)
            if not np.isfinite(term_norms).all():
                break
            floors = np.where(norms > previous_norms / 2, _MAX_STAGNATED_RESIDUAL, _ROUNDING_RESIDUAL) * term_norms
            targets = np.maximum(tolerance * np.minimum(term_norms, total_rhs_norms), floors)
            is_unconverged = norms > targets + _NEGLIGIBLE_RESIDUAL * total_rhs_norms
            if not is_unconverged.any():
                return solution
            # The residuals of the converged fields are left out, since they could hide that of a much smaller field.
            columns = np.flatnonzero(is_unconverged.any(axis=0))
            residual = residual[:, columns] * (system.groups.T @ is_unconverged[:, columns])
            reductions = np.min(targets / norms, axis=0, where=is_unconverged, initial=1)
            solution[:, columns] += self._compute_correction(residual, reductions[columns] / 2, trans)
            previous_norms = norms
        raise ConvergenceError

    def _compute_correction(self, residual: Floats, tolerances: Floats, trans: str) -> Floats:
        """Solve approximately for `residual`, of shape (unknowns, columns), with a relative tolerance per column."""
        if self._method is None:
            raise ConvergenceError
        if not isinstance(self._method, TwoLevelSolver):
            return self._method.solve(residual[:, 0] if len(tolerances) == 1 else residual, trans).reshape(
                residual.shape
            )
        correction = np.zeros(residual.shape)
        for column in np.flatnonzero(residual.any(axis=0)):
            tolerance = float(np.clip(tolerances[column], *_GMRES_TOLERANCE_BOUNDS))
            correction[:, column] = self._method.reduce_residual(residual[:, column], tolerance, trans)
        return correction

    def _factorise_with_next_method(self) -> None:
        # The memory of the previous method is released first.
        self._method = None
        self._method = factorise_directly(self._system.matrix, self._layout, self._remaining_methods)

    def _try_two_level_solver(self, solve_count: int) -> TwoLevelSolver | None:
        """Return None if a direct method is cheaper and fits in memory, or if the coarse problem is singular."""
        matrix, size = self._system.matrix, self._system.matrix.shape[0]
        direct_cost = _estimate_direct_cost(matrix, self._layout, self._remaining_methods[0], solve_count)
        iteration_count = solve_count * _EXPECTED_DIGIT_COUNT * _EXPECTED_ITERATIONS_PER_DIGIT
        matrix_cost = (_MIN_SETUP_FLOPS_PER_ENTRY + iteration_count * _FLOPS_PER_STREAMED_ENTRY) * matrix.nnz
        if direct_cost < max(matrix_cost, _MIN_ITERATIVE_FLOPS):
            return None
        coarse_unknowns = find_coarse_unknowns(self._layout)
        if len(coarse_unknowns) > _MAX_COARSE_FRACTION * size:
            return None
        patches = find_vertex_patches(matrix, self._layout)
        patch_sizes = np.diff(patches.indptr).astype(float)
        inverse_entry_count = np.sum(patch_sizes**2)
        setup_cost = np.sum(_FLOPS_PER_PATCH + _FLOPS_PER_CUBED_PATCH_SIZE * patch_sizes**3)
        # An entry of an inverse has a third of the bytes of one of the matrix.
        solve_cost = iteration_count * _FLOPS_PER_STREAMED_ENTRY * (1.5 * matrix.nnz + inverse_entry_count / 3)
        if direct_cost < setup_cost + solve_cost:
            return None
        require_bytes(4 * inverse_entry_count + 16 * RESTART_LENGTH * size, f"solving for {size:,} unknowns")
        coarse_factors = self._factorise_coarse_matrix(coarse_unknowns)
        if coarse_factors is None:
            return None
        break_even = _EXPECTED_ITERATIONS_PER_DIGIT * direct_cost / solve_cost
        max_iterations = float(np.clip(break_even, *_MAX_ITERATIONS_PER_DIGIT_BOUNDS))
        return TwoLevelSolver(matrix, PatchSmoother(matrix, patches), coarse_unknowns, coarse_factors, max_iterations)

    def _factorise_coarse_matrix(self, coarse_unknowns: Indices) -> Factors | None:
        """Return None if only the coarse matrix is singular, as it is with several point conditions in one cell."""
        matrix = self._system.matrix
        coarse_matrix = matrix[coarse_unknowns][:, coarse_unknowns]
        coarse_layout = self._layout.select_unknowns(coarse_unknowns)
        try:
            return factorise_directly(coarse_matrix, coarse_layout, list_direct_methods(coarse_matrix))
        except NullVectorError as error:
            if np.linalg.norm(matrix[:, coarse_unknowns] @ error.vector) < _MAX_STAGNATED_RESIDUAL:
                raise SolveError(SINGULAR_MESSAGE) from None
        except SolveError:
            pass
        return None


def _estimate_direct_cost(
    matrix: scipy.sparse.csr_array, layout: UnknownLayout, method: DirectMethod, solve_count: int
) -> float:
    """Return the cost of the factorisation and the solves, which is infinite if memory is short."""
    tree = get_assembly_tree(matrix, layout)
    if not has_available_bytes(_MEMORY_MARGIN * estimate_factor_bytes(tree, method)):
        return np.inf
    return method.relative_size * tree.cost + solve_count * 2 * _FLOPS_PER_STREAMED_ENTRY * tree.entry_count


def factorise_matrix(matrix: scipy.sparse.csr_array, layout: UnknownLayout, *, solve_count: int = 1) -> LinearSolver:
    """Prepare to solve with a square `matrix`, which is copied.

    Args:
        matrix: Its zero entries should be stored wherever two basis functions share a cell, which gives better
            orderings and patches.
        layout: Its unknowns.
        solve_count: The expected number of right-hand sides, which decides between factorising and iterating.

    Raises:
        SolveError: If the matrix is singular, or if no method fits in memory.
    """
    return LinearSolver(matrix, layout, solve_count)
