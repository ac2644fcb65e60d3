"""LU factorisation of sparse RBF-FD matrices, by whichever of LAPACK's banded routine and SuperLU is faster."""

import contextlib
from typing import Any, Protocol

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from scipy.linalg import get_lapack_funcs

from probpde.errors import SolveError
from probpde.linalg.orderings import MIN_PIVOT, find_band_ordering, find_pivot_rows
from probpde.numerics.arrays import Floats, Indices

SINGULAR_MESSAGE = "the equations are singular, so the solution is not unique"

# Up to this many entries in the band, LAPACK is faster than SuperLU with a symmetric ordering.
_MAX_SMALL_BAND_ENTRIES = 1_500_000
# Up to this many, LAPACK is faster than SuperLU without a symmetric ordering.
_MAX_BAND_ENTRIES = 3_000_000
# A longer mean row implies three dimensions, where sparse factors have as much fill-in as the band.
_MAX_2D_ROW_LENGTH = 42
# If the band is this narrow with the border included, eliminating the border gains nothing.
_MAX_BORDERED_BANDWIDTH = 60
# With fewer entries, eliminating singleton rows costs more than it saves.
_MIN_ENTRIES_FOR_SINGLETON_ELIMINATION = 100_000
# Block elimination loses all digits if the core is singular, which shows as a larger relative residual in a test solve.
_MAX_BLOCK_ELIMINATION_RESIDUAL = 1e-12
# Scaling the border rows down delays their use as pivots, which would fill in the factors.
_BORDER_ROW_SCALE = 1e-6


class Factors(Protocol):
    def solve(self, rhs: Any, /, trans: str = "N") -> Any:
        """Solve for `rhs`, of shape (size,) or (size, columns). `trans` is "N", or "T" for the transpose."""


class Factoriser:
    """Factorises matrices of similar sparsity patterns, reusing the orderings found for the first."""

    def __init__(self, dense_border: tuple[Indices, Indices] | None = None) -> None:
        """`dense_border` holds the indices of a few rows, and of equally many columns, that may be dense."""
        self._dense_border = dense_border if dense_border and len(dense_border[0]) else None
        self._core_factoriser = Factoriser() if self._dense_border else None
        self._is_bordered_band_narrow = True
        self._band_ordering: tuple[Indices, Indices] | None = None
        self._pivot_rows: Indices | None = None
        self._singleton_elimination: tuple[Indices, Factoriser] | None = None
        """The latest singleton rows, and the factoriser of the matrix that remains without them."""

    def get_band_ordering(self, matrix: scipy.sparse.csr_array) -> tuple[Indices, Indices]:
        """Return the index of each row and of each column in the banded matrix, as found on the first call."""
        if self._band_ordering is None:
            self._band_ordering = find_band_ordering(matrix)
        return self._band_ordering

    def __call__(self, matrix: scipy.sparse.csr_array) -> Factors:
        """Factorise a square `matrix` whose rows have a largest entry of about 1, or raise `SolveError`."""
        size = matrix.shape[0]
        row_lengths = np.diff(matrix.indptr)
        column_lengths = np.bincount(matrix.indices, minlength=size)
        # SuperLU would print diagnostics for such a matrix before it failed.
        if not (np.isfinite(matrix.data).all() and row_lengths.all() and column_lengths.all()):
            raise SolveError(SINGULAR_MESSAGE)
        if self._dense_border is not None:
            return self._factorise_bordered(matrix, self._dense_border)
        if matrix.nnz > _MIN_ENTRIES_FOR_SINGLETON_ELIMINATION:
            singleton_rows = np.flatnonzero(row_lengths == 1)
            if len(singleton_rows):
                return self._eliminate_singleton_rows(matrix, singleton_rows)
        is_three_dimensional = matrix.nnz > _MAX_2D_ROW_LENGTH * size
        max_band_entries = 10 * _MAX_BAND_ENTRIES if is_three_dimensional else _MAX_BAND_ENTRIES
        return (
            self._try_banded(matrix, _MAX_SMALL_BAND_ENTRIES)
            or self._try_symmetric_ordering(matrix)
            or self._try_banded(matrix, max_band_entries)
            or factorise_with_superlu(matrix)
        )

    def _eliminate_singleton_rows(self, matrix: scipy.sparse.csr_array, rows: Indices) -> Factors:
        if self._singleton_elimination is None or not np.array_equal(rows, self._singleton_elimination[0]):
            self._singleton_elimination = rows, Factoriser()
        return _SingletonEliminatedLu(matrix, *self._singleton_elimination)

    def _factorise_bordered(self, matrix: scipy.sparse.csr_array, dense_border: tuple[Indices, Indices]) -> Factors:
        """Try banded LU, then block elimination, then SuperLU. A method that fails is skipped for later matrices."""
        size = matrix.shape[0]
        border_rows, border_columns = dense_border
        if self._is_bordered_band_narrow and np.diff(matrix.indptr).max() < _MAX_BORDERED_BANDWIDTH:
            factors = self._try_banded(matrix, _MAX_BORDERED_BANDWIDTH * size)
            if factors:
                return factors
        self._is_bordered_band_narrow = False
        if self._core_factoriser:
            with contextlib.suppress(SolveError), np.errstate(all="ignore"):
                return _BorderedLu(matrix, border_rows, border_columns, self._core_factoriser)
        # The core is singular without the border, as with a Lagrange multiplier.
        self._core_factoriser = None
        row_scales = np.ones(size)
        row_scales[border_rows] = _BORDER_ROW_SCALE
        scaled = scipy.sparse.diags_array(row_scales) @ matrix
        return _UnscaledLu(factorise_with_superlu(scaled), row_scales)

    def _try_banded(self, matrix: scipy.sparse.csr_array, max_entries: int) -> Factors | None:
        """Return banded factors, or None if their storage would exceed `max_entries`."""
        if matrix.nnz > max_entries:
            return None
        size = matrix.shape[0]
        new_row_indices, new_column_indices = self.get_band_ordering(matrix)
        rows = np.repeat(new_row_indices, np.diff(matrix.indptr))
        columns = new_column_indices[matrix.indices]
        offsets = rows - columns
        lower_bandwidth = int(offsets.max(initial=0))
        upper_bandwidth = -int(offsets.min(initial=0))
        diagonal_count = 2 * lower_bandwidth + upper_bandwidth + 1
        if size * diagonal_count > max_entries:
            return None
        band = np.zeros((diagonal_count, size), dtype=matrix.dtype, order="F")
        band[lower_bandwidth + upper_bandwidth + offsets, columns] = matrix.data
        return _BandedLu(band, (lower_bandwidth, upper_bandwidth), new_row_indices, new_column_indices)

    def _try_symmetric_ordering(self, matrix: scipy.sparse.csr_array) -> Factors | None:
        """Return factors in a symmetric ordering, or None if some diagonal pivot would be too small.

        That ordering is four times as fast while the pivots stay on the diagonal, and causes heavy fill-in otherwise.
        """
        if self._pivot_rows is None:
            self._pivot_rows = find_pivot_rows(matrix)
        if not len(self._pivot_rows):
            return None
        permuted = matrix[self._pivot_rows]
        if np.abs(permuted.diagonal()).min() < MIN_PIVOT:
            return None
        factors = factorise_with_superlu(permuted, "MMD_AT_PLUS_A", MIN_PIVOT, SymmetricMode=True)
        return _RowPermutedLu(factors, self._pivot_rows)


def factorise_with_superlu(
    matrix: scipy.sparse.csr_array, ordering: str = "COLAMD", pivot_threshold: float = 0.1, **options: bool
) -> Factors:
    try:
        return scipy.sparse.linalg.splu(matrix.tocsc(), ordering, diag_pivot_thresh=pivot_threshold, options=options)
    except RuntimeError:
        raise SolveError(SINGULAR_MESSAGE) from None
    except MemoryError:
        raise SolveError(f"there is not enough memory for the LU factors of {matrix.shape[0]:,} unknowns") from None


class RowScaledLu:
    """The factors of a matrix whose rows differ in magnitude. Each row is scaled to a largest entry of 1 first."""

    def __init__(self, factoriser: Factoriser, matrix: scipy.sparse.csr_array) -> None:
        row_lengths = np.diff(matrix.indptr)
        if not row_lengths.all():
            raise SolveError(SINGULAR_MESSAGE)
        if matrix.nnz <= _MAX_SMALL_BAND_ENTRIES or not matrix.data.all():
            # Fix the ordering on the full sparsity pattern, before the explicit zeros are removed.
            factoriser.get_band_ordering(matrix)
        with np.errstate(all="ignore"):
            row_scales = 1 / np.maximum.reduceat(np.abs(matrix.data), matrix.indptr[:-1])
            scaled = matrix.copy()
            scaled.data *= np.repeat(row_scales, row_lengths)
        scaled.data[np.abs(scaled.data) < 1e-200] = 0
        scaled.eliminate_zeros()
        self._factors = _UnscaledLu(factoriser(scaled), row_scales)

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        return self._factors.solve(rhs, trans)

    def solve_transposed(self, rhs: Any) -> Any:
        return self._factors.solve(rhs, trans="T")


class _UnscaledLu:
    """The factors of A, given those of diag(row_scales) · A."""

    def __init__(self, scaled_factors: Factors, row_scales: Floats) -> None:
        self._scaled_factors = scaled_factors
        self._row_scales = row_scales

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        if trans == "N":
            return self._scaled_factors.solve((rhs.T * self._row_scales).T)
        return (self._scaled_factors.solve(rhs, trans="T").T * self._row_scales).T


class _RowPermutedLu:
    """The factors of A, given those of A[row_order]."""

    def __init__(self, permuted_factors: Factors, row_order: Indices) -> None:
        self._permuted_factors = permuted_factors
        self._row_order = row_order
        self._inverse_order = np.argsort(row_order)

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        if trans == "N":
            return self._permuted_factors.solve(rhs[self._row_order])
        return self._permuted_factors.solve(rhs, trans)[self._inverse_order]


class _BandedLu:
    """LAPACK's factors of a matrix that is permuted to banded form."""

    def __init__(
        self, band: Any, bandwidths: tuple[int, int], new_row_indices: Indices, new_column_indices: Indices
    ) -> None:
        """`band` is in the storage format of `gbtrf`, and is overwritten. `bandwidths` is (lower, upper)."""
        gbtrf, self._gbtrs = get_lapack_funcs(("gbtrf", "gbtrs"), (band,))
        self._band, self._pivots, info = gbtrf(band, *bandwidths, overwrite_ab=True)
        if info:
            raise SolveError(SINGULAR_MESSAGE)
        self._bandwidths = bandwidths
        self._new_row_indices = new_row_indices
        self._new_column_indices = new_column_indices

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        is_transposed = trans != "N"
        rhs_indices = self._new_column_indices if is_transposed else self._new_row_indices
        solution_indices = self._new_row_indices if is_transposed else self._new_column_indices
        permuted_rhs = np.empty(rhs.shape, dtype=self._band.dtype, order="F")
        permuted_rhs[rhs_indices] = rhs
        permuted_solution, _ = self._gbtrs(
            self._band, *self._bandwidths, permuted_rhs, self._pivots, trans=int(is_transposed), overwrite_b=True
        )
        return permuted_solution[solution_indices]


class _SingletonEliminatedLu:
    """A row with one entry, such as a Dirichlet condition, gives its unknown directly. Only the core is factorised."""

    def __init__(self, matrix: scipy.sparse.csr_array, singleton_rows: Indices, core_factoriser: Factoriser) -> None:
        singleton_entries = matrix.indptr[singleton_rows]
        singleton_columns = matrix.indices[singleton_entries]
        if len(np.unique(singleton_columns)) < len(singleton_columns):
            raise SolveError(SINGULAR_MESSAGE)
        all_indices = np.arange(matrix.shape[0])
        self._singleton_rows = singleton_rows
        self._singleton_columns = singleton_columns
        self._core_rows = np.delete(all_indices, singleton_rows)
        self._core_columns = np.delete(all_indices, singleton_columns)
        self._pivots = matrix.data[singleton_entries]
        core_equations = matrix[self._core_rows]
        self._coupling = core_equations[:, singleton_columns]
        self._core_factors = RowScaledLu(core_factoriser, core_equations[:, self._core_columns])

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        solution = np.empty(rhs.shape, dtype=np.result_type(rhs, self._pivots))
        if trans == "N":
            singleton_solution = (rhs[self._singleton_rows].T / self._pivots).T
            core_rhs = rhs[self._core_rows] - self._coupling @ singleton_solution
            solution[self._singleton_columns] = singleton_solution
            solution[self._core_columns] = self._core_factors.solve(core_rhs)
        else:
            core_solution = self._core_factors.solve(rhs[self._core_columns], trans)
            singleton_rhs = rhs[self._singleton_columns] - self._coupling.T @ core_solution
            solution[self._core_rows] = core_solution
            solution[self._singleton_rows] = (singleton_rhs.T / self._pivots).T
        return solution


class _BorderedLu:
    """Block elimination of [[A, B], [C, D]], with a sparse core A and a small dense border B, C and D.

    It stores the factors of A, A⁻¹B, C, and the inverse of the Schur complement D − CA⁻¹B.
    """

    def __init__(
        self, matrix: scipy.sparse.csr_array, border_rows: Indices, border_columns: Indices, core_factoriser: Factoriser
    ) -> None:
        all_indices = np.arange(matrix.shape[0])
        self._border_rows = border_rows
        self._border_columns = border_columns
        self._core_rows = np.delete(all_indices, border_rows)
        self._core_columns = np.delete(all_indices, border_columns)
        core_equations = matrix[self._core_rows]
        border_equations = matrix[border_rows].toarray()
        self._core_factors = core_factoriser(core_equations[:, self._core_columns])
        self._solved_columns = self._core_factors.solve(core_equations[:, border_columns].toarray())
        self._coupling = border_equations[:, self._core_columns]
        schur_complement = border_equations[:, border_columns] - self._coupling @ self._solved_columns
        try:
            self._schur_inverse = np.linalg.inv(schur_complement)
        except np.linalg.LinAlgError:
            raise SolveError(SINGULAR_MESSAGE) from None

        test_rhs = 1 + np.cos(all_indices)
        test_solution = self.solve(test_rhs)
        residual = np.abs(matrix @ test_solution - test_rhs).max()
        # The negated comparison also rejects NaN.
        if not residual < _MAX_BLOCK_ELIMINATION_RESIDUAL * np.abs(test_solution).max():
            raise SolveError(SINGULAR_MESSAGE)

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        solution = np.empty(rhs.shape, dtype=np.result_type(rhs, self._schur_inverse))
        if trans == "N":
            uncoupled_solution = self._core_factors.solve(rhs[self._core_rows])
            border_solution = self._schur_inverse @ (rhs[self._border_rows] - self._coupling @ uncoupled_solution)
            solution[self._border_columns] = border_solution
            solution[self._core_columns] = uncoupled_solution - self._solved_columns @ border_solution
        else:
            core_rhs = rhs[self._core_columns]
            border_solution = self._schur_inverse.T @ (rhs[self._border_columns] - self._solved_columns.T @ core_rhs)
            coupled_rhs = core_rhs - self._coupling.T @ border_solution
            solution[self._border_rows] = border_solution
            solution[self._core_rows] = self._core_factors.solve(coupled_rhs, trans="T")
        return solution
