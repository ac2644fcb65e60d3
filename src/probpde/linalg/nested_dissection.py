"""Geometric nested dissection of finite-element matrices.

Only the graph of the mesh vertices is bisected, which is p^d times smaller than that of the matrix at order p. The
unknowns follow their cells, so a separator is a surface of faces and not a layer of cells.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from probpde.linalg.unknown_layout import UnknownLayout
from probpde.numerics.arrays import Floats, Indices, split_into_slices

# Up to this many unknowns, one dense factorisation is faster than finding an order.
_MAX_DENSE_SIZE = 500
# A subdomain with fewer unknowns is one dense block: dividing it would save less than the interpreter's overhead.
_MAX_LEAF_SIZE = 96
# The bounds of the fraction of a subdomain's vertices on the first side of a cut.
_CUT_FRACTION_BOUNDS = (0.25, 0.7)
# A path through the bisection tree has one bit per level, and `frexp` needs it to be exact as a float.
_MAX_DEPTH = 52
_ROWS_PER_CHUNK = 20_000


@dataclass(frozen=True)
class Dissection:
    """An elimination order in blocks. Each separator follows the blocks that it separates, and the scalars are last.

    Attributes:
        order: The unknowns in the order of elimination, of shape (unknowns,).
        block_starts: The index in `order` at which each block starts, and the final end, of shape (blocks + 1,).
    """

    order: Indices
    block_starts: Indices


def dissect_matrix(matrix: scipy.sparse.csr_array, layout: UnknownLayout) -> Dissection:
    """Order the unknowns of a matrix that has no empty row. Any order is valid, so a poor `layout` only costs time."""
    size = matrix.shape[0]
    if size <= _MAX_DENSE_SIZE or not (layout.degrees == 1).any():
        return Dissection(np.arange(size), np.array([0, size]))
    is_scalar = layout.degrees == 0
    vertex_unknowns, vertex_paths = _find_vertex_paths(matrix, layout)

    # A cell belongs to the first leaf among those of its vertices, and an unknown to the first among its cells.
    undefined = 1 << _MAX_DEPTH
    paths = np.full(size, undefined)
    paths[vertex_unknowns] = vertex_paths
    paths = np.minimum(paths, _reduce_over_neighbours(np.minimum, matrix, paths))
    is_isolated = (paths == undefined) & ~is_scalar
    if is_isolated.any():
        from scipy.spatial import KDTree

        _, nearest = KDTree(layout.points[vertex_unknowns]).query(layout.points[is_isolated])
        paths[is_isolated] = vertex_paths[nearest]

    # An unknown that is coupled to a later leaf lies on the separator of the two: their lowest common ancestor.
    paths[is_scalar] = 0
    last_paths = np.maximum(paths, _reduce_over_neighbours(np.maximum, matrix, paths))
    heights = np.frexp(paths ^ last_paths)[1].astype(np.int64)
    heights[is_scalar] = _MAX_DEPTH + 1
    heights = _collapse_small_subtrees(paths, heights)
    keys = _get_postorder_keys(paths, heights)
    order = np.argsort(keys, kind="stable")
    return Dissection(order, np.r_[0, np.flatnonzero(np.diff(keys[order])) + 1, size])


def _get_postorder_keys(paths: Indices, heights: Indices) -> Indices:
    """Return integers that sort the tree's nodes by their last leaf, and then by their height."""
    return (paths | ((1 << heights) - 1)) * 64 + heights


def _collapse_small_subtrees(paths: Indices, heights: Indices) -> Indices:
    """Return the heights after each subtree of at most `_MAX_LEAF_SIZE` unknowns has been merged into its root."""
    keys, first_indices, node_indices, sizes = np.unique(
        _get_postorder_keys(paths, heights), return_index=True, return_inverse=True, return_counts=True
    )
    node_paths, node_heights = paths[first_indices], heights[first_indices]
    cumulative_sizes = np.r_[0, np.cumsum(sizes)]
    for height in range(1, int(paths.max()).bit_length() + 1):
        first_leaves = node_paths >> height << height
        starts = np.searchsorted(keys, first_leaves * 64)
        stops = np.searchsorted(keys, _get_postorder_keys(first_leaves, np.array(height)), side="right")
        is_merged = (cumulative_sizes[stops] - cumulative_sizes[starts] <= _MAX_LEAF_SIZE) & (node_heights < height)
        node_heights[is_merged] = height
    return node_heights[node_indices]


def _reduce_over_neighbours(operation: np.ufunc, matrix: scipy.sparse.csr_array, values: Indices) -> Indices:
    """Reduce `values` over the stored columns of each row. No row may be empty."""
    reduced = np.empty_like(values)
    for rows in split_into_slices(len(values), _ROWS_PER_CHUNK):
        indptr = matrix.indptr[rows.start : rows.stop + 1]
        neighbour_values = values.take(matrix.indices[indptr[0] : indptr[-1]])
        reduced[rows] = operation.reduceat(neighbour_values, indptr[:-1] - indptr[0])
    return reduced


def _find_vertex_paths(matrix: scipy.sparse.csr_array, layout: UnknownLayout) -> tuple[Indices, Indices]:
    """Return the unknowns of degree 1, and the path to the leaf of each. All fields at one vertex share a leaf."""
    vertex_unknowns, vertex_indices, vertex_count = layout.find_vertices()
    vertices = np.empty((vertex_count, layout.points.shape[1]))
    vertices[vertex_indices] = layout.points[vertex_unknowns]
    coupling = matrix[vertex_unknowns][:, vertex_unknowns].tocoo()
    rows = np.r_[vertex_indices[coupling.row], np.arange(vertex_count)]
    columns = np.r_[vertex_indices[coupling.col], np.arange(vertex_count)]
    graph = scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(vertex_count, vertex_count))
    max_leaf_vertex_count = max(1, _MAX_LEAF_SIZE * vertex_count // matrix.shape[0])
    return vertex_unknowns, _bisect_recursively(graph, vertices, max_leaf_vertex_count)[vertex_indices]


def _bisect_recursively(graph: scipy.sparse.csr_array, vertices: Floats, max_leaf_size: int) -> Indices:
    """Cut all subdomains of a level at once, each by the plane that has the smallest separator for its balance.

    Args:
        graph: The adjacency of the vertices, with its diagonal.
        vertices: Shape (vertices, dimension).
        max_leaf_size: A subdomain with at most this many vertices is not cut.

    Returns:
        The paths, of shape (vertices,). The highest bit is the side of the first cut.
    """
    count = len(vertices)
    sorted_by_direction = np.argsort(_get_cut_directions(vertices) @ vertices.T, axis=1, kind="stable")
    rows = np.repeat(np.arange(count), np.diff(graph.indptr))
    columns = graph.indices.astype(np.intp)
    indices = np.arange(count)
    paths = np.zeros(count, dtype=np.int64)
    for _ in range(_MAX_DEPTH):
        _, starts, sizes = np.unique(np.sort(paths), return_index=True, return_counts=True)
        if sizes.max() <= max_leaf_size:
            break
        # Entry i of these arrays describes the cut before the i-th vertex, in the order by subdomain and direction.
        group_sizes = np.repeat(sizes, sizes)
        left_sizes = indices - np.repeat(starts, sizes)
        min_left_sizes = np.maximum(1, np.floor(_CUT_FRACTION_BOUNDS[0] * group_sizes))
        is_allowed = (left_sizes >= min_left_sizes) & (left_sizes <= _CUT_FRACTION_BOUNDS[1] * group_sizes)
        is_allowed &= group_sizes > max_leaf_size
        is_internal = paths[rows] == paths[columns]
        rows, columns = rows[is_internal], columns[is_internal]
        row_starts = np.searchsorted(rows, indices)

        best_costs = np.full(len(sizes), np.inf)
        is_right = np.zeros(count, dtype=bool)
        for order in sorted_by_direction:
            order[:] = order[np.argsort(paths[order], kind="stable")]
            ranks = np.empty(count, dtype=np.intp)
            ranks[order] = indices
            # The separator consists of the vertices after the cut that have a neighbour before it.
            first_neighbours = np.minimum.reduceat(ranks[columns], row_starts)
            touched_counts = np.bincount(first_neighbours + 1, minlength=count + 1).cumsum()
            separator_sizes = touched_counts[:-1] - indices
            balances = (left_sizes + separator_sizes / 2) * (group_sizes - left_sizes - separator_sizes / 2)
            costs = np.where(is_allowed, (separator_sizes + 1) / np.maximum(balances, 0.1), np.inf)
            min_costs = np.minimum.reduceat(costs, starts)
            cuts = np.minimum.reduceat(np.where(costs == np.repeat(min_costs, sizes), indices, count), starts)
            is_improved = np.repeat(min_costs < best_costs, sizes)
            is_right[order[is_improved]] = (indices >= np.repeat(cuts, sizes))[is_improved]
            best_costs = np.minimum(best_costs, min_costs)
        paths = 2 * paths + is_right
    return paths


def _get_cut_directions(vertices: Floats) -> Floats:
    """Return the normals of the candidate planes, of shape (directions, dimension): the axes and the face diagonals."""
    axes = np.eye(vertices.shape[1])
    diagonals = [first + sign * second for first, second in itertools.combinations(axes, 2) for sign in (1, -1)]
    return np.array([*axes, *diagonals])
