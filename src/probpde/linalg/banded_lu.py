"""LU factorisation of many banded matrices that have the same stored entries, with little overhead for each.

A few dense rows and columns, as of a scalar that integrates a field, make the band too wide. SuperLU is used then.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse.linalg
from numpy.typing import NDArray
from scipy.linalg import lapack

from probpde.numerics.arrays import Floats, Indices

# A band with more than this many times the stored entries is mostly zeros, even after its factorisation.
_MAX_BAND_TO_ENTRY_RATIO = 20
# A dense row that became a pivot early would fill the factors.
_PIVOT_THRESHOLD = 0.01

type Solver = Callable[[NDArray[Any]], NDArray[Any]]
"""Maps a right-hand side of shape (size,) to the solution, which is not finite if the matrix is singular."""


class BandStructure:
    """The row and the column of each stored entry of a square matrix."""

    def __init__(self, rows: Indices, columns: Indices, size: int) -> None:
        self.lower_bandwidth = int(np.max(rows - columns, initial=0))
        self.upper_bandwidth = int(np.max(columns - rows, initial=0))
        self._rows = rows
        self._columns = columns
        # Row exchanges fill `lower_bandwidth` more diagonals. LAPACK stores each column's band contiguously.
        self._storage_shape = size, 2 * self.lower_bandwidth + self.upper_bandwidth + 1
        diagonals = self.lower_bandwidth + self.upper_bandwidth + rows - columns
        self._storage_indices = columns * self._storage_shape[1] + diagonals

    def factorise_entries(self, entries: NDArray[Any]) -> Solver:
        """`entries` may be real or complex. The rows are equilibrated first."""
        size, band_size = self._storage_shape
        row_scales = 1 / (np.bincount(self._rows, np.abs(entries), size) + 1e-300)
        entries = entries * row_scales[self._rows]
        if size * band_size > _MAX_BAND_TO_ENTRY_RATIO * len(entries):
            return self._factorise_sparse(entries, row_scales)
        storage = np.zeros(self._storage_shape, entries.dtype)
        storage.ravel()[self._storage_indices] = entries
        is_complex = entries.dtype.kind == "c"
        factorise, solve = (lapack.zgbtrf, lapack.zgbtrs) if is_complex else (lapack.dgbtrf, lapack.dgbtrs)
        bandwidths = self.lower_bandwidth, self.upper_bandwidth
        factors, pivots, _ = factorise(storage.T, *bandwidths, overwrite_ab=True)
        return lambda rhs: solve(factors, *bandwidths, rhs * row_scales, pivots)[0]

    def _factorise_sparse(self, entries: NDArray[Any], row_scales: Floats) -> Solver:
        size = len(row_scales)
        matrix = scipy.sparse.csc_array((entries, (self._rows, self._columns)), shape=(size, size))
        try:
            factors = scipy.sparse.linalg.splu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=_PIVOT_THRESHOLD)
        except RuntimeError:
            return lambda rhs: np.full_like(rhs, np.nan)
        return lambda rhs: factors.solve(rhs * row_scales)
