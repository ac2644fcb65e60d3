"""One V-cycle of smoothed-aggregation multigrid: a cheap approximate inverse of the local engine's matrix.

Multigrid needs rows that are dominated by their diagonal entry, as diffusion rows at interior nodes are. These are the
*smoothable* rows. The others are *direct* rows: boundary conditions, equations near boundaries and interfaces, scalar
equations, and rows in which advection or waves dominate diffusion on that level. Direct rows pass to the coarser
levels unchanged, and each level solves them and their neighbours by LU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
from pyamg.aggregation import standard_aggregation
from pyamg.relaxation.relaxation import gauss_seidel

from probpde.linalg.sparse_lu import Factoriser, Factors, RowScaledLu
from probpde.numerics.arrays import Floats, Indices, Mask, split_into_slices

type Matrix = scipy.sparse.csr_array

# The next four are relative to the row's diagonal entry.
# The absolute row sum of a Laplacian is 3 or 4. Smoothing fails on a row with a much larger one.
_MAX_ABSOLUTE_ROW_SUM = 6.0
# The row sum of a Laplacian is 0. A coarser level cannot resolve a wave whose row sum is more negative than this.
_MIN_ROW_SUM = -0.02
# A row that is coupled more strongly to the unknowns of direct rows is solved with them.
_MAX_DIRECT_COUPLING = 0.1
# The smoother drops smaller entries.
_DROP_TOLERANCE = 0.02

# Interpolation follows the strong connections: entries that are at least this fraction of the row's largest.
_STRENGTH_THRESHOLD = 0.4
_JACOBI_DAMPING = 0.75
# The Gauss-Seidel sweeps on the transposed equations that correct the row weights, and the bounds of the correction.
_ROW_WEIGHT_SWEEP_COUNT = 3
_ROW_WEIGHT_BOUNDS = (0.05, 5.0)
# A level is solved by LU if its smoothable rows have fewer entries, or if coarsening retains this fraction of unknowns.
_MIN_ENTRIES_TO_COARSEN = 200_000
_MAX_COARSE_FRACTION = 0.7
_ROWS_PER_CHUNK = 50_000


@dataclass(frozen=True)
class MultigridBuilder:
    """The settings that all levels of a cycle share.

    Attributes:
        border_size: How many of the last rows and columns may be dense. Only the coarsest level solves them.
        dimension: The number of spatial dimensions.
        max_off_diagonal_ratio: A row is direct if one neighbour's weight exceeds this fraction of its diagonal
            entry, as it does under strong advection.
        check_lu_size: Called with the number of interior unknowns before each LU factorisation. It may raise.
    """

    border_size: int
    dimension: int
    max_off_diagonal_ratio: float
    check_lu_size: Callable[[int], None]

    def build_cycle(self, matrix: Matrix, field_indices: Indices, *, is_finest: bool = True) -> Factors:
        """Build this level and, recursively, all coarser levels.

        Args:
            matrix: The interior rows come first, each with its dominant unknown on the diagonal. They are weighted
                so that their block is nearly symmetric, with a positive diagonal.
            field_indices: The field of each interior row, with shape (interior rows,).
            is_finest: False in the recursive calls.

        Returns:
            An approximate inverse of `matrix`.
        """
        interior_count = len(field_indices)
        is_smoothable = _find_smoothable_rows(matrix, field_indices, self.border_size, self.max_off_diagonal_ratio)
        if np.diff(matrix.indptr)[is_smoothable].sum() < _MIN_ENTRIES_TO_COARSEN:
            return self._factorise_coarsest_level(matrix, interior_count)
        # A second Jacobi step is worth its cost in 2-D. In 3-D it makes the coarse rows too long.
        jacobi_step_count = 4 - self.dimension
        interpolation, coarse_fields = _build_interpolation(matrix, field_indices, is_smoothable, jacobi_step_count)
        if len(coarse_fields) >= _MAX_COARSE_FRACTION * interior_count:
            return self._factorise_coarsest_level(matrix, interior_count)

        self.check_lu_size(interior_count - int(is_smoothable.sum()))
        smoother = _Smoother(matrix, field_indices, is_smoothable, self.border_size, sweep_count=1 if is_finest else 2)
        row_weights = smoother.compute_row_weights(matrix) if is_finest else np.ones(len(is_smoothable))
        restriction = (scipy.sparse.diags_array(row_weights) @ interpolation).T.tocsr()
        coarse_matrix = _map_row_chunks(restriction, lambda _, chunk: chunk @ matrix @ interpolation)
        coarse_cycle = self.build_cycle(coarse_matrix, coarse_fields, is_finest=False)
        return _Level(smoother, interpolation, row_weights, coarse_cycle)

    def _factorise_coarsest_level(self, matrix: Matrix, interior_count: int) -> Factors:
        self.check_lu_size(interior_count)
        size = matrix.shape[0]
        border = np.arange(size - self.border_size, size)
        return RowScaledLu(Factoriser((border, border)), matrix)


class _Smoother:
    """Gauss-Seidel on the smoothable rows, and LU on the direct rows and their strongly coupled neighbours."""

    def __init__(
        self, matrix: Matrix, field_indices: Indices, is_smoothable: Mask, border_size: int, sweep_count: int
    ) -> None:
        self._is_smoothable = is_smoothable
        self._sweep_count = sweep_count
        sparse_size = len(is_smoothable) - border_size
        direct_columns = np.flatnonzero(~is_smoothable[:sparse_size])
        direct_coupling = abs(matrix[:, direct_columns]).sum(axis=1)
        is_lu_row = ~is_smoothable | (direct_coupling > _MAX_DIRECT_COUPLING * matrix.diagonal())
        lu_rows = np.flatnonzero(is_lu_row[:sparse_size])
        sparsified = _map_row_chunks(
            matrix, lambda rows, chunk: _drop_small_entries(chunk, rows, field_indices, is_lu_row)
        )
        self._lu_rows = lu_rows
        self._lu_equations = {"N": sparsified[lu_rows], "T": sparsified[:, lu_rows].T.tocsr()}
        self._factors = RowScaledLu(Factoriser(), self._lu_equations["N"][:, lu_rows]) if len(lu_rows) else None
        self._matrix = _zero_diagonal_entries(sparsified, ~is_smoothable)

    def apply_presmoothing(self, rhs: Floats, trans: str) -> tuple[Floats, Floats]:
        """Return a solution whose error is smooth in the smoothable rows, and its residual."""
        matrix = self._matrix if trans == "N" else self._transposed
        solution = np.zeros(len(rhs))
        gauss_seidel(matrix, solution, rhs, self._sweep_count, "forward")
        residual = rhs - matrix @ solution
        residual[self._lu_rows] = self._compute_lu_residual(solution, rhs, trans)
        return solution, residual

    def apply_postsmoothing(self, solution: Floats, rhs: Floats, trans: str) -> None:
        """Update `solution` in place."""
        self._solve_lu_rows(solution, rhs, trans)
        matrix = self._matrix if trans == "N" else self._transposed
        gauss_seidel(matrix, solution, rhs, self._sweep_count, "backward")

    def compute_row_weights(self, matrix: Matrix) -> Floats:
        """Return the weights, of shape (rows,), with which the fluxes of the rows cancel.

        Cell volumes achieve that only away from boundaries and from changes of cell size. Elsewhere they would turn
        a high-frequency error into a source on the coarser levels, which triples the iteration count.
        """
        transposed = _zero_diagonal_entries(matrix.T.tocsr(), ~self._is_smoothable)
        zeros = np.zeros(len(self._is_smoothable))
        weights = self._is_smoothable.astype(float)
        for _ in range(_ROW_WEIGHT_SWEEP_COUNT):
            self._solve_lu_rows(weights, zeros, "T")
            gauss_seidel(transposed, weights, zeros, 1, "symmetric")
        weights = np.clip(np.nan_to_num(weights), *_ROW_WEIGHT_BOUNDS)
        return np.where(self._is_smoothable, weights, 1)

    def _compute_lu_residual(self, solution: Floats, rhs: Floats, trans: str) -> Floats:
        return rhs[self._lu_rows] - self._lu_equations[trans] @ solution

    def _solve_lu_rows(self, solution: Floats, rhs: Floats, trans: str) -> None:
        if self._factors:
            residual = self._compute_lu_residual(solution, rhs, trans)
            solution[self._lu_rows] += self._factors.solve(residual, trans)

    @cached_property
    def _transposed(self) -> Matrix:
        return _to_int32_indices(self._matrix.T.tocsr())


@dataclass(frozen=True)
class _Level:
    """One level of the cycle: presmoothing, a coarse-grid correction, and postsmoothing."""

    smoother: _Smoother
    interpolation: Matrix
    row_weights: Floats
    coarse_cycle: Factors

    def solve(self, rhs: Floats, trans: str = "N") -> Floats:
        residual_weights = self.row_weights if trans == "N" else 1.0
        correction_weights = 1.0 if trans == "N" else self.row_weights
        solution, residual = self.smoother.apply_presmoothing(rhs, trans)
        coarse_residual = self.interpolation.T @ (residual_weights * residual)
        coarse_correction = self.coarse_cycle.solve(coarse_residual, trans)
        solution += correction_weights * (self.interpolation @ coarse_correction)
        self.smoother.apply_postsmoothing(solution, rhs, trans)
        return solution


def _find_smoothable_rows(
    matrix: Matrix, field_indices: Indices, border_size: int, max_off_diagonal_ratio: float
) -> Mask:
    """Return a mask, of shape (rows,), of the interior rows whose entries for their own field resemble diffusion."""
    size = matrix.shape[0]
    fields = _pad_field_indices(field_indices, size)
    diagonal = matrix.diagonal()
    is_smoothable = np.zeros(size, dtype=bool)
    interior_rows = np.arange(len(field_indices))
    for chunk_slice in split_into_slices(len(interior_rows), _ROWS_PER_CHUNK):
        rows = interior_rows[chunk_slice]
        chunk = matrix[rows]
        column_fields = fields[chunk.indices]
        same_field = _select_entries(chunk, column_fields == _repeat_per_entry(chunk, fields[rows]))
        is_surface_entry = (column_fields < 0) & (chunk.indices < size - border_size)
        is_near_surface = np.diff(_select_entries(chunk, is_surface_entry).indptr) > 0
        is_smoothable[rows] = (
            (-_compute_row_minima(same_field) < max_off_diagonal_ratio * diagonal[rows])
            & (abs(same_field).sum(axis=1) < _MAX_ABSOLUTE_ROW_SUM * diagonal[rows])
            & (is_near_surface | (same_field.sum(axis=1) > _MIN_ROW_SUM * diagonal[rows]))
        )
    return is_smoothable


def _drop_small_entries(chunk: Matrix, rows: Indices, field_indices: Indices, is_lu_row: Mask) -> Matrix:
    """Lump the small entries for each row's own field into its diagonal, except in rows that LU solves."""
    fields = _pad_field_indices(field_indices, chunk.shape[1])
    thresholds = _DROP_TOLERANCE * np.abs(chunk.diagonal(rows[0])) * ~is_lu_row[rows]
    is_dropped = np.abs(chunk.data) < _repeat_per_entry(chunk, thresholds)
    is_dropped &= fields[chunk.indices] == _repeat_per_entry(chunk, fields[rows])
    retained = _select_entries(chunk, ~is_dropped)
    dropped_sums = chunk.sum(axis=1) - retained.sum(axis=1)
    return retained + scipy.sparse.diags_array(dropped_sums, offsets=rows[0], shape=chunk.shape)


def _build_interpolation(
    matrix: Matrix, field_indices: Indices, is_smoothable: Mask, jacobi_step_count: int
) -> tuple[Matrix, Indices]:
    """Aggregate the smoothable unknowns, and smooth the piecewise constant interpolation with damped Jacobi steps.

    Returns:
        The interpolation matrix, of shape (unknowns, coarse unknowns), and the field of each interior coarse unknown.
        The coarse unknowns are the aggregates, followed by the unknowns of the direct rows.
    """
    fields = np.where(is_smoothable, _pad_field_indices(field_indices, len(is_smoothable)), -1)

    def select_strong_connections(rows: Indices, chunk: Matrix) -> Matrix:
        is_same_field = fields[chunk.indices] == _repeat_per_entry(chunk, fields[rows])
        negative = _select_entries(chunk, (chunk.data < 0) & is_same_field)
        row_minima = _repeat_per_entry(negative, _compute_row_minima(negative))
        return _select_entries(negative, negative.data <= _STRENGTH_THRESHOLD * row_minima)

    smoothable_rows = np.flatnonzero(is_smoothable)
    direct_rows = np.flatnonzero(~is_smoothable)
    connections = _map_row_chunks(matrix, select_strong_connections, len(field_indices))
    connections = connections[smoothable_rows][:, smoothable_rows]
    aggregates, root_nodes = standard_aggregation(_to_int32_indices(connections + connections.T))

    row_sums = connections.sum(axis=1)
    row_scales = np.divide(_JACOBI_DAMPING, row_sums, out=np.zeros(len(smoothable_rows)), where=row_sums < 0)
    jacobi = scipy.sparse.diags_array(row_scales) @ connections + scipy.sparse.diags_array(1 - row_scales * row_sums)
    smoothed = aggregates[:, : len(root_nodes)]
    for _ in range(jacobi_step_count):
        smoothed = jacobi @ smoothed

    blocks = scipy.sparse.block_diag([smoothed, scipy.sparse.eye_array(len(direct_rows))], "csr")
    original_order = np.argsort(np.r_[smoothable_rows, direct_rows])
    interior_coarse_rows = np.r_[smoothable_rows[root_nodes], direct_rows[direct_rows < len(field_indices)]]
    return _to_int32_indices(blocks[original_order]), field_indices[interior_coarse_rows]


def _zero_diagonal_entries(matrix: Matrix, is_selected: Mask) -> Matrix:
    """Zero the diagonal of the selected rows in place, which makes Gauss-Seidel skip them."""
    rows = np.flatnonzero(is_selected & (matrix.diagonal() != 0))
    matrix[rows, rows] = 0
    return _to_int32_indices(matrix)


def _map_row_chunks(
    matrix: Matrix, transform: Callable[[Indices, Matrix], Matrix], row_count: int | None = None
) -> Matrix:
    """Stack `transform(rows, matrix[rows])` over chunks of the first `row_count` rows, to keep temporaries small."""
    all_rows = np.arange(matrix.shape[0])[:row_count]
    row_chunks = (all_rows[chunk_slice] for chunk_slice in split_into_slices(len(all_rows), _ROWS_PER_CHUNK))
    blocks = [_to_int32_indices(transform(rows, matrix[rows])) for rows in row_chunks]
    return scipy.sparse.vstack(blocks, format="csr")


def _select_entries(matrix: Matrix, is_selected: Mask) -> Matrix:
    """Retain the stored entries for which `is_selected`, of shape (nnz,), is true."""
    selected_counts = np.r_[0, np.cumsum(is_selected, dtype=np.int32)]
    indptr = selected_counts[matrix.indptr].astype(np.int32)
    return scipy.sparse.csr_array((matrix.data[is_selected], matrix.indices[is_selected], indptr), shape=matrix.shape)


def _repeat_per_entry(matrix: Matrix, row_values: Floats | Indices | Mask) -> Floats:
    """Expand `row_values` from shape (rows,) to shape (nnz,)."""
    return np.repeat(row_values, np.diff(matrix.indptr))


def _compute_row_minima(matrix: Matrix) -> Floats:
    return matrix.min(axis=1).toarray().ravel()


def _pad_field_indices(field_indices: Indices, size: int) -> Indices:
    """Extend `field_indices` to `size` with -1, which marks an unknown that is not at an interior node."""
    return np.pad(field_indices, (0, size - len(field_indices)), constant_values=-1)


def _to_int32_indices(matrix: Matrix) -> Matrix:
    """PyAMG accepts only 32-bit indices."""
    matrix = scipy.sparse.csr_array(matrix)
    matrix.indices, matrix.indptr = scipy.sparse.safely_cast_index_arrays(matrix)
    return matrix
