"""GMRES with a multigrid preconditioner, for matrices that are too large for sparse LU to be efficient."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from probpde.errors import SolveError
from probpde.linalg.sparse_lu import Factors
from probpde.numerics.arrays import Floats, Indices, compute_rms

_log = logging.getLogger(__name__)

_RESTART_LENGTH = 30
_MAX_RESTARTS = 4
# Iterative refinement reduces the residual by a few digits per step: these bound the tolerance of one GMRES solve.
_MIN_GMRES_TOLERANCE = 1e-5
_MAX_GMRES_TOLERANCE = 0.03
_MAX_REFINEMENT_STEPS = 6
# Residuals are relative to the solution, in rows whose largest entry is 1.
# The target is a few times the rounding error.
_TARGET_RESIDUAL = 3e-15
# A residual that has stagnated, by staying above this fraction of the previous one, is accepted below the maximum.
_STAGNATION_RATIO = 0.3
_MAX_STAGNATED_RESIDUAL = 1e-13
# The last correction serves as an error estimate, so only its magnitude matters.
_LAST_CORRECTION_TOLERANCE = 0.1


class ConvergenceError(ArithmeticError):
    """The iteration does not converge."""


@dataclass(frozen=True)
class InteriorLayout:
    """The rows and columns of a matrix that belong to interior nodes.

    Attributes:
        rows: Row indices, of shape (equations, nodes).
        columns: Column indices, of shape (fields, nodes).
        weights: Each node's volume divided by the scale factor of its row, of shape (equations, nodes).
        border: The indices of the rows, and of equally many columns, that may be dense.
        dimension: The number of spatial dimensions.
    """

    rows: Indices
    columns: Indices
    weights: Floats
    border: tuple[Indices, Indices]
    dimension: int


class GmresSolver:
    """Solves with one matrix (`trans="N"`) or its transpose (`"T"`). Every method may raise `ConvergenceError`."""

    def __init__(
        self,
        matrix: scipy.sparse.csr_array,
        layout: InteriorLayout,
        max_off_diagonal_ratio: float,
        check_lu_size: Callable[[int], None],
    ) -> None:
        """Build the preconditioner. The last two arguments are those of `MultigridBuilder`."""
        from probpde.linalg.multigrid import MultigridBuilder

        self._matrix = matrix
        size = matrix.shape[0]
        interior_rows, interior_weights = _match_equations_to_fields(matrix, layout)
        border_rows, border_columns = layout.border
        self._row_order = _order_interior_first(interior_rows, border_rows, size)
        self._column_order = _order_interior_first(layout.columns, border_columns, size)
        self._row_weights = np.pad(interior_weights.ravel(), (0, size - interior_weights.size), constant_values=1)

        permuted = matrix[self._row_order]
        permuted.data *= np.repeat(self._row_weights, np.diff(permuted.indptr))
        new_column_indices = np.argsort(self._column_order).astype(permuted.indices.dtype)
        permuted.indices = new_column_indices[permuted.indices]
        permuted.has_sorted_indices = False

        field_count, node_count = interior_rows.shape
        field_indices = np.repeat(np.arange(field_count, dtype=np.int8), node_count)
        builder = MultigridBuilder(len(border_rows), layout.dimension, max_off_diagonal_ratio, check_lu_size)
        try:
            self._preconditioner: Factors = builder.build_cycle(permuted, field_indices)
        except SolveError as error:
            raise ConvergenceError from error

    def solve_approximately(self, rhs: Floats, tolerance: float, trans: str = "N") -> Floats:
        """Solve until the preconditioned residual, which estimates the error, is `tolerance` times the solution."""
        return self._run_gmres(self._apply_preconditioner(rhs, trans), tolerance, trans)

    def solve_with_refinement(
        self, rhs: Floats, trans: str = "N", initial_guess: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Solve by iterative refinement, to a residual as small as that of LU.

        Args:
            rhs: Shape (size,).
            trans: "N", or "T" for the transpose.
            initial_guess: Shape (size,). The default is zero.

        Returns:
            The solution, and its last correction, which estimates its error. Both have shape (size,).
        """
        matrix = self._matrix if trans == "N" else self._matrix.T
        solution = np.zeros(len(rhs)) if initial_guess is None else initial_guess.copy()
        previous_norm = np.inf
        for _ in range(_MAX_REFINEMENT_STEPS):
            residual = rhs - matrix @ solution
            relative_norm = compute_rms(residual) / (compute_rms(solution) + compute_rms(rhs) + 1e-300)
            has_stagnated = _STAGNATION_RATIO * previous_norm < relative_norm < _MAX_STAGNATED_RESIDUAL
            if relative_norm < _TARGET_RESIDUAL or has_stagnated:
                correction = self.solve_approximately(residual, _LAST_CORRECTION_TOLERANCE, trans)
                return solution + correction, correction
            tolerance = np.clip(0.1 * _TARGET_RESIDUAL / relative_norm, _MIN_GMRES_TOLERANCE, _MAX_GMRES_TOLERANCE)
            solution += self.solve_approximately(residual, float(tolerance), trans)
            previous_norm = relative_norm
        raise ConvergenceError

    def solve_random_rhs(self, rhs_columns: Floats, relative_error: float) -> Floats:
        """Solve for right-hand sides that are drawn from one distribution.

        GMRES's error estimate can be inaccurate, so its tolerance is calibrated on an exact solve of the first column.

        Args:
            rhs_columns: Shape (size, columns).
            relative_error: The target RMS error, relative to the solution.

        Returns:
            The solutions, of shape (size, columns).
        """
        solutions = np.empty(rhs_columns.shape, order="F")
        first_rhs = rhs_columns[:, 0]
        reference, _ = self.solve_with_refinement(first_rhs)
        solutions[:, 0] = reference
        tolerance = relative_error
        while compute_rms(self.solve_approximately(first_rhs, tolerance) - reference) > relative_error * compute_rms(
            reference
        ):
            tolerance /= 4
            if tolerance < _MIN_GMRES_TOLERANCE:
                raise ConvergenceError
        for column in range(1, rhs_columns.shape[1]):
            solutions[:, column] = self.solve_approximately(rhs_columns[:, column], tolerance)
        return solutions

    @np.errstate(all="ignore")
    def _apply_preconditioner(self, rhs: Floats, trans: str) -> Floats:
        solution = np.empty(len(rhs))
        if trans == "N":
            solution[self._column_order] = self._preconditioner.solve(rhs[self._row_order] * self._row_weights)
        else:
            solution[self._row_order] = self._preconditioner.solve(rhs[self._column_order], trans) * self._row_weights
        return solution

    def _run_gmres(self, preconditioned_rhs: Floats, tolerance: float, trans: str) -> Floats:
        """Preconditioning is on the left, so the residual that GMRES minimises approximates the error."""
        matrix = self._matrix if trans == "N" else self._matrix.T
        operator = scipy.sparse.linalg.LinearOperator(
            matrix.shape, lambda vector: self._apply_preconditioner(matrix @ vector, trans), dtype=float
        )
        residual_norms: list[float] = []
        with np.errstate(all="ignore"):
            solution, exit_code = scipy.sparse.linalg.gmres(
                operator,
                preconditioned_rhs,
                rtol=tolerance,
                restart=_RESTART_LENGTH,
                maxiter=_MAX_RESTARTS,
                callback=residual_norms.append,
                callback_type="pr_norm",
            )
        _log.debug("GMRES %s on %d unknowns: %d steps for %.0e", trans, len(solution), len(residual_norms), tolerance)
        if exit_code or not np.isfinite(solution).all():
            raise ConvergenceError
        return solution


def _order_interior_first(interior: Indices, border: Indices, size: int) -> Indices:
    """Return the permutation of `range(size)` that starts with `interior` and ends with `border`."""
    others = np.delete(np.arange(size), np.r_[interior.ravel(), border])
    return np.r_[interior.ravel(), others, border]


def _match_equations_to_fields(matrix: scipy.sparse.csr_array, layout: InteriorLayout) -> tuple[Indices, Floats]:
    """Order the equations so that each is dominated by the field of the same index.

    Returns:
        The reordered `layout.rows`, and row weights whose signs make the diagonal positive.
        Both have shape (equations, nodes).
    """
    from scipy.optimize import linear_sum_assignment

    sampled_nodes = slice(None, None, 1 + layout.rows.shape[1] // 200)

    def estimate_coupling(rows: Indices, columns: Indices) -> float:
        diagonal = matrix[rows[sampled_nodes], columns[sampled_nodes]]
        return float(np.median(np.abs(diagonal)))

    couplings = np.array([[estimate_coupling(rows, columns) for rows in layout.rows] for columns in layout.columns])
    _, equation_order = linear_sum_assignment(-np.log(couplings + 1e-30))
    rows = layout.rows[equation_order]
    diagonal = matrix[rows.ravel(), layout.columns.ravel()]
    signs = np.where(diagonal < 0, -1, 1).reshape(rows.shape)
    weights = layout.weights[equation_order]
    return rows, signs * weights / np.median(weights, axis=1, keepdims=True)
