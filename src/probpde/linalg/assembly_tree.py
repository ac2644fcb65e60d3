"""The symbolic phase of the multifrontal method: which unknowns each dense front eliminates, and which it updates."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.sparse

from probpde.linalg.nested_dissection import Dissection
from probpde.numerics.arrays import Indices

# The cost model, in floating-point operations of dense BLAS that take the same time.
_FLOPS_PER_FRONT = 4e6
_FLOPS_PER_UPDATE_ENTRY = 70
# An entry of the factors is allocated and then read from memory twice in each of several solves.
_FLOPS_PER_FACTOR_ENTRY = 300


@dataclass(frozen=True)
class Front:
    """A dense matrix over its pivots and then its boundary. Indices refer to the elimination order.

    Attributes:
        pivots: The range of unknowns that it eliminates.
        boundary: The later unknowns that its Schur complement updates, in ascending order.
        children: The fronts whose Schur complements are added to it.
    """

    pivots: slice
    boundary: Indices
    children: list[int]

    @property
    def pivot_count(self) -> int:
        return self.pivots.stop - self.pivots.start


@dataclass(frozen=True)
class FrontEntries:
    """The matrix entries in a front's pivot rows: their indices in the CSR data, and their indices in the front."""

    sources: Indices
    rows: Indices
    columns: Indices


@dataclass
class _Block:
    """A front during amalgamation. `ranges` are those of its pivots in the order of the dissection."""

    ranges: list[Indices]
    pivot_count: int
    boundary: Indices
    children: list[_Block] = field(default_factory=list)


class AssemblyTree:
    """The fronts of all matrices that have one symmetric sparsity pattern.

    Attributes:
        order: The unknowns in the order of elimination.
        fronts: In postorder.
        entry_count: The entries of a Cholesky factor. LU factors have at most twice as many.
        cost: The time of a Cholesky factorisation, in floating-point operations. LU takes twice as long.
    """

    def __init__(self, matrix: scipy.sparse.csr_array, dissection: Dissection) -> None:
        self._indptr, self._indices = matrix.indptr, matrix.indices
        blocks = _list_in_postorder(_build_blocks(matrix, dissection))
        reordering = np.concatenate([pivots for block in blocks for pivots in block.ranges])
        self.order = dissection.order[reordering]
        new_indices = _invert_permutation(reordering)
        front_indices = {id(block): index for index, block in enumerate(blocks)}
        self.fronts: list[Front] = []
        start = 0
        for block in blocks:
            children = [front_indices[id(child)] for child in block.children]
            boundary = np.sort(new_indices.take(block.boundary))
            self.fronts.append(Front(slice(start, start + block.pivot_count), boundary, children))
            start += block.pivot_count
        self.entry_count = sum(block.pivot_count * (block.pivot_count + len(block.boundary)) for block in blocks)
        self.cost = sum(_estimate_front_cost(block.pivot_count, len(block.boundary)) for block in blocks)

    def has_pattern_of(self, matrix: scipy.sparse.csr_array) -> bool:
        return np.array_equal(matrix.indptr, self._indptr) and np.array_equal(matrix.indices, self._indices)

    def estimate_peak_entry_count(self) -> int:
        """Bound the entries that a Cholesky factorisation holds at once: its factor, and a few large fronts."""
        return self.entry_count + 3 * max(front.pivot_count + len(front.boundary) for front in self.fronts) ** 2

    @cached_property
    def entries(self) -> list[FrontEntries]:
        """For each front, the entries of its pivot rows that no earlier front has."""
        size = len(self.order)
        new_indices = _invert_permutation(self.order)
        all_sources = np.arange(len(self._indices), dtype=self._indptr.dtype)
        permuted = scipy.sparse.csr_array((all_sources, self._indices, self._indptr), shape=(size, size))[self.order]
        row_lengths = np.diff(permuted.indptr)
        local_indices = np.empty(size, dtype=np.int32)
        counter = np.arange(size, dtype=np.int32)
        entries = []
        for front in self.fronts:
            pivot_count = front.pivot_count
            local_indices[front.pivots] = counter[:pivot_count]
            local_indices[front.boundary] = counter[pivot_count : pivot_count + len(front.boundary)]
            stored = slice(permuted.indptr[front.pivots.start], permuted.indptr[front.pivots.stop])
            columns = new_indices.take(permuted.indices[stored])
            is_owned = columns >= front.pivots.start
            rows = np.repeat(counter[:pivot_count], row_lengths[front.pivots])
            entries.append(
                FrontEntries(permuted.data[stored][is_owned], rows[is_owned], local_indices.take(columns[is_owned]))
            )
        return entries


def _estimate_front_cost(pivot_count: int, boundary_size: int) -> float:
    size = pivot_count + boundary_size
    return (
        _FLOPS_PER_FRONT
        + (size**3 - boundary_size**3) / 3
        + _FLOPS_PER_UPDATE_ENTRY * boundary_size**2
        + _FLOPS_PER_FACTOR_ENTRY * pivot_count * size
    )


def _build_blocks(matrix: scipy.sparse.csr_array, dissection: Dissection) -> list[_Block]:
    """Eliminate the blocks symbolically, merging each child into its parent where that is cheaper. Return the roots."""
    new_indices = _invert_permutation(dissection.order).astype(np.int32)
    pattern = scipy.sparse.csr_array((np.ones(matrix.nnz, dtype=bool), matrix.indices, matrix.indptr), matrix.shape)
    pattern = pattern[dissection.order]
    block_indices = np.repeat(np.arange(len(dissection.block_starts) - 1), np.diff(dissection.block_starts))
    children_by_block: dict[int, list[_Block]] = {}
    roots = []
    for index, (start, stop) in enumerate(itertools.pairwise(dissection.block_starts.tolist())):
        children = children_by_block.pop(index, [])
        columns = new_indices.take(pattern.indices[pattern.indptr[start] : pattern.indptr[stop]])
        coupled = np.concatenate([columns, *(child.boundary for child in children)])
        boundary = _sort_unique(coupled[coupled >= stop])
        block = _Block([np.arange(start, stop)], stop - start, boundary)
        _adopt_children(block, children)
        if len(boundary):
            children_by_block.setdefault(int(block_indices[boundary[0]]), []).append(block)
        else:
            roots.append(block)
    return roots


def _adopt_children(parent: _Block, children: list[_Block]) -> None:
    boundary_size = len(parent.boundary)
    for child in sorted(children, key=lambda block: block.pivot_count):
        separate_cost = _estimate_front_cost(child.pivot_count, len(child.boundary))
        separate_cost += _estimate_front_cost(parent.pivot_count, boundary_size)
        if _estimate_front_cost(parent.pivot_count + child.pivot_count, boundary_size) < separate_cost:
            parent.ranges = child.ranges + parent.ranges
            parent.pivot_count += child.pivot_count
            parent.children += child.children
        else:
            parent.children.append(child)


def _list_in_postorder(roots: list[_Block]) -> list[_Block]:
    """The traversal is iterative because the tree of a poor ordering can be as deep as it has blocks."""
    pending, blocks = list(roots), []
    while pending:
        blocks.append(pending.pop())
        pending += blocks[-1].children
    return blocks[::-1]


def _sort_unique(values: Indices) -> Indices:
    """As `np.unique`, whose hash table is several times slower on short arrays. It overwrites `values`."""
    values.sort()
    is_first = np.ones(len(values), dtype=bool)
    np.not_equal(values[1:], values[:-1], out=is_first[1:])
    return values[is_first]


def _invert_permutation(permutation: Indices) -> Indices:
    inverse = np.empty(len(permutation), dtype=np.intp)
    inverse[permutation] = np.arange(len(permutation))
    return inverse
