"""Direct solution of a batch of band matrices with a few dense rows and columns, in one LAPACK call."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import lapack

from probpde.numerics.arrays import Floats, Indices


class BorderedBandSolver:
    """Systems of one sparsity pattern. Each is packed into a vector that starts with its right-hand side.

    Attributes:
        packed_size: The length of that vector.
    """

    def __init__(self, size: int, band_size: int, rows: Indices, columns: Indices) -> None:
        """The unknowns after the first `band_size` are the border. `rows` and `columns` are the pattern."""
        self._size = size
        self._band_size = band_size
        self._border_size = border_size = size - band_size
        offsets = (columns - rows)[np.maximum(rows, columns) < band_size]
        self._upper_width = int(offsets.max(initial=1))
        self._lower_width = int(-offsets.min(initial=-1))
        self._is_tridiagonal = self._upper_width == self._lower_width == 1
        # Each row is contiguous, after room for the fill-in. That is LAPACK's storage of the transpose.
        self._diagonal_index = self._lower_width + (0 if self._is_tridiagonal else self._upper_width)
        self._row_length = self._diagonal_index + self._upper_width + 1
        self._columns_start = size + band_size * self._row_length
        self._rows_start = self._columns_start + border_size * band_size
        self.packed_size = self._rows_start + border_size * size

    def find_entry_indices(self, rows: Indices, columns: Indices) -> Indices:
        """Return the index in the packed vector of some entries of the pattern."""
        size, band_size = self._size, self._band_size
        return np.select(
            [rows >= band_size, columns >= band_size],
            [
                self._rows_start + (rows - band_size) * size + columns,
                self._columns_start + (columns - band_size) * band_size + rows,
            ],
            size + rows * self._row_length + self._diagonal_index + columns - rows,
        )

    def prepare_scales(self, magnitudes: Floats) -> tuple[Floats, Floats]:
        """Return the scaling that makes pivoting independent of units, given the `magnitudes` of the unknowns."""
        magnitudes = magnitudes[: self._band_size]
        padded = np.pad(magnitudes, (self._diagonal_index, self._upper_width), constant_values=1)
        return magnitudes, sliding_window_view(padded, self._row_length).copy()

    def solve_packed(self, packed: Floats, scales: tuple[Floats, Floats]) -> Floats:
        """Return the solutions, or NaN if a matrix is singular.

        Args:
            packed: Shape (..., packed_size).
            scales: From `prepare_scales`.

        Returns:
            Shape (..., size).
        """
        size, band_size, border_size = self._size, self._band_size, self._border_size
        batch_shape = packed.shape[:-1]
        band = packed[..., size : self._columns_start].reshape(*batch_shape, band_size, self._row_length)
        if not border_size:
            return self._solve_band(band, packed[..., :size], scales)
        rhs = np.empty((1 + border_size, *batch_shape, band_size))
        rhs[0] = packed[..., :band_size]
        border_columns = packed[..., self._columns_start : self._rows_start]
        rhs[1:] = border_columns.reshape(*batch_shape, border_size, band_size).swapaxes(0, -2)
        solutions = self._solve_band(band, rhs, scales).swapaxes(0, -2)
        border_rows = packed[..., self._rows_start :].reshape(*batch_shape, border_size, size)
        products = border_rows[..., :band_size] @ solutions.mT
        schur_complement = border_rows[..., band_size:] - products[..., 1:]
        border_rhs = packed[..., band_size:size] - products[..., 0]
        if border_size == 1:
            border = border_rhs / schur_complement[..., 0]
        else:
            row_maxima = np.abs(schur_complement).max(axis=-1, keepdims=True)
            try:
                border = np.linalg.solve(schur_complement / row_maxima, border_rhs[..., None] / row_maxima)[..., 0]
            except np.linalg.LinAlgError:
                border = np.nan * border_rhs
        return np.concatenate([solutions[..., 0, :] - np.vecmat(border, solutions[..., 1:, :]), border], axis=-1)

    def _solve_band(self, band: Floats, rhs: Floats, scales: tuple[Floats, Floats]) -> Floats:
        """The matrices of a batch are the diagonal blocks of one. `rhs` may have a further leading axis."""
        row_count = band.size // self._row_length
        columns = rhs.reshape(-1, row_count).T
        if self._is_tridiagonal:
            rows = band.reshape(row_count, 3)
            *_, solution, status = lapack.dgtsv(rows[1:, 0], rows[:, 1], rows[:-1, 2], columns)
            solution = solution.T.reshape(rhs.shape)
        else:
            # Row pivoting of the transpose does not depend on the units of the equations.
            transposed = (band * scales[1]).reshape(row_count, -1).T
            factors, pivots, status = lapack.dgbtrf(transposed, self._upper_width, self._lower_width, overwrite_ab=True)
            solution, _ = lapack.dgbtrs(factors, self._upper_width, self._lower_width, columns, pivots, trans=1)
            solution = solution.T.reshape(rhs.shape) * scales[0]
        return np.full(rhs.shape, np.nan) if status else solution
