"""Multifrontal Cholesky and LU factorisations: sparse elimination as a tree of dense LAPACK calls.

SuperLU has no Cholesky factorisation and does not use level-3 BLAS, so it is many times slower on 3-D meshes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.linalg import blas, lapack

from probpde.errors import SolveError
from probpde.linalg.assembly_tree import AssemblyTree, Front, FrontEntries
from probpde.linalg.sparse_lu import SINGULAR_MESSAGE
from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.solver_progress import StepProgress

# The index array of this many rows of a Schur complement fits in the processor's cache.
_ROWS_PER_CHUNK = 64
# A pivot block is eliminated only if no entry of F₁₁⁻¹F₁₂ is larger. That bounds the digits lost to about six.
_MAX_MULTIPLIER = 1e6


class NotPositiveDefiniteError(ArithmeticError):
    """The Cholesky factorisation met a pivot that is not positive."""


class MultifrontalCholesky:
    """The factor of a symmetric positive definite matrix."""

    def __init__(self, matrix: scipy.sparse.csr_array, tree: AssemblyTree) -> None:
        self._order = tree.order
        self._panels: list[tuple[slice, Indices, Floats, Floats]] = []
        """For each front: its pivots, its boundary, L₁₁ and L₂₁."""
        local_indices = np.empty(len(tree.order), dtype=np.intp)
        updates: dict[int, Floats] = {}
        for index, front, entries in _iterate_fronts(tree):
            pivot_count, boundary_size = front.pivot_count, len(front.boundary)
            size = pivot_count + boundary_size
            local_indices[front.pivots] = np.arange(pivot_count)
            local_indices[front.boundary] = np.arange(pivot_count, size)
            # The buffer holds the pivot rows and then the boundary block, so that BLAS updates the latter in place.
            panel_size = pivot_count * size
            buffer = np.zeros(panel_size + boundary_size**2)
            row_offsets = np.arange(size) * size
            row_offsets[pivot_count:] = np.arange(boundary_size) * boundary_size + (panel_size - pivot_count)
            buffer[row_offsets.take(entries.rows) + entries.columns] = matrix.data.take(entries.sources)
            for child in front.children:
                columns = local_indices[tree.fronts[child].boundary]
                _add_upper_triangle(buffer, row_offsets[columns], columns, updates.pop(child))

            # LAPACK is column-major, so the transposed views are lower triangles that it takes without reordering.
            panel = buffer[:panel_size].reshape(pivot_count, size).T
            diagonal, info = lapack.dpotrf(panel[:pivot_count], lower=True)
            if info:
                raise NotPositiveDefiniteError
            below = np.empty((0, pivot_count))
            if boundary_size:
                below = blas.dtrsm(1.0, diagonal, panel[pivot_count:], side=1, lower=True, trans_a=1)
                update = buffer[panel_size:].reshape(boundary_size, boundary_size).T
                updates[index] = blas.dsyrk(-1.0, below, 1.0, update, lower=True, overwrite_c=True).T
            self._panels.append((front.pivots, front.boundary, diagonal, below))

    def solve(self, rhs: Floats, trans: str = "N") -> Floats:
        """Solve for `rhs`, of shape (size,) or (size, columns). The matrix is symmetric, so `trans` has no effect."""
        values = rhs[self._order]
        for pivots, boundary, diagonal, below in self._panels:
            values[pivots] = eliminated = _solve_lower_triangular(diagonal, values[pivots], 0)
            values[boundary] -= below @ eliminated
        for pivots, boundary, diagonal, below in reversed(self._panels):
            values[pivots] = _solve_lower_triangular(diagonal, values[pivots] - below.T @ values[boundary], 1)
        solution = np.empty_like(values)
        solution[self._order] = values
        return solution


@dataclass(frozen=True)
class _LuPanel:
    """One block elimination: the LU factors of F₁₁, F₂₁ as `below`, and F₁₁⁻¹F₁₂ as `multipliers`."""

    pivots: Indices
    boundary: Indices
    diagonal: Floats
    row_swaps: Indices
    below: Floats
    multipliers: Floats

    def solve_pivot_block(self, rhs: Floats, *, is_transposed: bool) -> Floats:
        return lapack.dgetrs(self.diagonal, self.row_swaps, rhs, int(is_transposed))[0]


class MultifrontalLu:
    """The factors of an equilibrated matrix with a symmetric pattern and sorted indices.

    Rows are exchanged within each pivot block. A block that is nearly singular, as in a saddle-point problem or at a
    subdomain's resonance, is delayed: its unknowns become pivots of the parent front.
    """

    def __init__(self, matrix: scipy.sparse.csr_array, tree: AssemblyTree) -> None:
        self._order = tree.order
        self._panels: list[_LuPanel] = []
        transposed_data = matrix.tocsc().data
        local_indices = np.empty(len(tree.order), dtype=np.intp)
        updates: dict[int, tuple[Indices, Floats]] = {}
        for index, front, entries in _iterate_fronts(tree):
            child_updates = [updates.pop(child) for child in front.children]
            delayed = [unknowns[unknowns < front.pivots.start] for unknowns, _ in child_updates]
            unknowns = np.concatenate([*delayed, np.arange(front.pivots.start, front.pivots.stop), front.boundary])
            size = len(unknowns)
            pivot_count = size - len(front.boundary)
            local_indices[unknowns] = np.arange(size)
            buffer = np.zeros(size * size)
            offset = (pivot_count - front.pivot_count) * (size + 1)
            rows, columns = entries.rows.astype(np.intp), entries.columns.astype(np.intp)
            buffer[offset + columns * size + rows] = transposed_data.take(entries.sources)
            buffer[offset + rows * size + columns] = matrix.data.take(entries.sources)
            while child_updates:
                child_unknowns, update = child_updates.pop()
                columns = local_indices[child_unknowns]
                _add_block(buffer, columns * size, columns, update)
            updates[index] = self._eliminate_pivots(buffer.reshape(size, size), unknowns, pivot_count)

    def _eliminate_pivots(self, dense: Floats, unknowns: Indices, pivot_count: int) -> tuple[Indices, Floats]:
        """Store the panel of the front `dense`, and return the unknowns that remain and their matrix."""
        pivots, boundary = unknowns[:pivot_count], unknowns[pivot_count:]
        diagonal, row_swaps, info = lapack.dgetrf(dense[:pivot_count, :pivot_count])
        multipliers = np.empty((pivot_count, 0))
        remainder = np.empty((0, 0))
        below = dense[pivot_count:, :pivot_count].copy()
        if len(boundary):
            multipliers, _ = lapack.dgetrs(diagonal, row_swaps, dense[:pivot_count, pivot_count:])
            # The negated comparison also rejects NaN.
            if info or not max(multipliers.max(), -multipliers.min()) < _MAX_MULTIPLIER:
                return unknowns, dense
            remainder = dense[pivot_count:, pivot_count:].copy()
            remainder = blas.dgemm(-1.0, multipliers, below.T, 1.0, remainder.T, trans_a=1, overwrite_c=True).T
        elif info:
            raise SolveError(SINGULAR_MESSAGE)
        self._panels.append(_LuPanel(pivots, boundary, diagonal, row_swaps, below, multipliers))
        return boundary, remainder

    def solve(self, rhs: Floats, trans: str = "N") -> Floats:
        """Solve for `rhs`, of shape (size,) or (size, columns). `trans` is "N", or "T" for the transpose."""
        values = rhs[self._order]
        if trans == "N":
            for panel in self._panels:
                values[panel.pivots] = eliminated = panel.solve_pivot_block(values[panel.pivots], is_transposed=False)
                values[panel.boundary] -= panel.below @ eliminated
            for panel in reversed(self._panels):
                values[panel.pivots] -= panel.multipliers @ values[panel.boundary]
        else:
            for panel in self._panels:
                values[panel.boundary] -= panel.multipliers.T @ values[panel.pivots]
            for panel in reversed(self._panels):
                reduced_rhs = values[panel.pivots] - panel.below.T @ values[panel.boundary]
                values[panel.pivots] = panel.solve_pivot_block(reduced_rhs, is_transposed=True)
        solution = np.empty_like(values)
        solution[self._order] = values
        return solution


def _iterate_fronts(tree: AssemblyTree) -> Iterator[tuple[int, Front, FrontEntries]]:
    """Yield each front with its index and its entries, and report the fraction of the factors that is complete."""
    progress = StepProgress("Factorising", len(tree.order))
    entry_count = 0
    for index, (front, entries) in enumerate(zip(tree.fronts, tree.entries, strict=True)):
        progress.report_fraction(entry_count / tree.entry_count)
        yield index, front, entries
        entry_count += front.pivot_count * (front.pivot_count + len(front.boundary))


def _add_block(buffer: Floats, row_offsets: Indices, columns: Indices, block: Floats) -> None:
    """Add `block[i, j]` to `buffer[row_offsets[i] + columns[j]]`. `add.at` is five times as fast as `ix_` indexing."""
    for start in range(0, len(row_offsets), _ROWS_PER_CHUNK):
        rows = slice(start, start + _ROWS_PER_CHUNK)
        np.add.at(buffer, (row_offsets[rows, None] + columns).ravel(), block[rows].ravel())


def _add_upper_triangle(buffer: Floats, row_offsets: Indices, columns: Indices, block: Floats) -> None:
    """As `_add_block`, for a `block` whose lower triangle is zero. Some of those zeros are added to other entries."""
    for start in range(0, len(row_offsets), _ROWS_PER_CHUNK):
        rows = slice(start, start + _ROWS_PER_CHUNK)
        np.add.at(buffer, (row_offsets[rows, None] + columns[start:]).ravel(), block[rows, start:].ravel())


def _solve_lower_triangular(lower: Floats, rhs: Floats, trans: int) -> Floats:
    if rhs.ndim == 1:
        return blas.dtrsv(lower, rhs, lower=1, trans=trans)
    # As Xᵀ Lᵀ = Bᵀ, the row-major right-hand sides need no reordering, and the BLAS kernel is faster.
    return blas.dtrsm(1.0, lower, rhs.T, side=1, lower=1, trans_a=1 - trans).T
