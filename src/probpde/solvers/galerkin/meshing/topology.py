"""Construction and connectivity of base meshes."""

import itertools
from functools import cache

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from probpde.errors import SolveError
from probpde.model.geometry.domain import Domain
from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.simplex import evaluate_lagrange_basis, get_exponents, get_lattice
from probpde.solvers.galerkin.base_mesh import BaseMesh

GEOMETRY_ORDER = 5
"""The degree of curved cells. It follows a 45° arc to about 1e-6 of its length."""
# A cell is affine if its nodes are within this fraction of its smallest extent, plus rounding, of the affine map.
_AFFINE_TOLERANCE = 1e-10
# Periodic copies of a vertex coincide within this multiple of the domain's tolerance.
_PERIODIC_TOLERANCE_FACTOR = 10


def build_mesh(cells: Indices, nodes: Floats) -> BaseMesh:
    """Return the mesh with these cells, of which only those with a non-affine map are stored as curved.

    Args:
        cells: Vertex indices in any order, with shape (cells, d + 1). They need not be contiguous.
        nodes: The images of `get_lattice(d, order)` for that vertex order, with shape (cells, nodes, d).
    """
    dimension = nodes.shape[2]
    order = next(order for order in itertools.count(1) if len(get_exponents(dimension, order)) == nodes.shape[1])
    exponents = get_exponents(dimension, order)
    permutations = np.argsort(cells, axis=1)
    sorted_cells = np.unique(np.take_along_axis(cells, permutations, axis=1), return_inverse=True)[1]
    # Entry k of a sorted cell's multi-index is entry `permutations[k]` of the original's.
    powers = (order + 1) ** np.arange(dimension + 1)
    rows_by_key = np.zeros((order + 1) ** (dimension + 1), dtype=int)
    rows_by_key[exponents @ powers] = np.arange(len(exponents))
    nodes = np.take_along_axis(nodes, rows_by_key[powers[permutations] @ exponents.T][:, :, None], axis=1)
    corner_rows = rows_by_key[order * powers]
    corners = nodes[:, corner_rows]
    deviations = np.abs(nodes - get_lattice(dimension, order) @ corners).max(axis=(1, 2))
    tolerances = _AFFINE_TOLERANCE * np.ptp(corners, axis=1).min(axis=1) + 64 * np.spacing(np.abs(corners).max())
    curved_cells = np.flatnonzero(deviations > tolerances)
    if not len(curved_cells):
        return BaseMesh(sorted_cells, corners)
    return BaseMesh(sorted_cells, corners, curved_cells, nodes[curved_cells], order)


def get_inner_lattice(dimension: int, order: int, margin: float) -> Floats:
    """Return the centroid and then `get_lattice`, shrunk so that no barycentric coordinate is below `margin`."""
    lattice = margin + (1 - (dimension + 1) * margin) * get_lattice(dimension, order)
    return np.vstack([np.full(dimension + 1, 1 / (dimension + 1)), lattice])


def map_reference_points(mesh: BaseMesh, barycentric: Floats) -> Floats:
    """Return the images of `barycentric`, of shape (points, d + 1), in every cell: shape (cells, points, d)."""
    points = barycentric @ mesh.corners
    if len(mesh.curved_cells):
        points[mesh.curved_cells] = evaluate_lagrange_basis(barycentric, mesh.geometry_order) @ mesh.curved_nodes
    return points


def get_nodes(mesh: BaseMesh, order: int | None = None) -> Floats:
    """Return the images of the lattice of `order`, by default the mesh's own, with shape (cells, nodes, d)."""
    return map_reference_points(mesh, get_lattice(mesh.dimension, order or mesh.geometry_order))


@cache
def get_local_entities(dimension: int, vertex_count: int) -> Indices:
    """Return the local vertices of each edge or face of a cell, with shape (entities, vertex_count)."""
    return np.array(list(itertools.combinations(range(dimension + 1), vertex_count)))


def number_entities(cells: Indices, vertex_count: int) -> tuple[Indices, Indices]:
    """Return the vertices of each distinct edge or face, and the index among them of each local entity of each cell."""
    entities = cells[:, get_local_entities(cells.shape[1] - 1, vertex_count)].reshape(-1, vertex_count)
    keys = entities @ (int(cells.max()) + 1) ** np.arange(vertex_count, dtype=np.int64)
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return entities[first_rows], inverse.reshape(len(cells), -1)


def split_edges(mesh: BaseMesh, edges: Indices, fractions: Floats) -> tuple[BaseMesh, Indices, Floats]:
    """Split the `edges`, whose vertices ascend, at `fractions`.

    Every cell splits its edges in the given order, so neighbours divide their common facet alike.

    Returns:
        The new mesh, the parent of each cell, and its vertices in the parent's barycentric coordinates.
    """
    vertex_count = int(mesh.cells.max()) + 1
    ranks_by_key = {(start, end): rank for rank, (start, end) in enumerate(edges.tolist())}
    local_edges = get_local_entities(mesh.dimension, 2).tolist()
    cells, parents, corners = [], [], []
    pending = [(cell, parent, np.eye(len(cell))) for parent, cell in enumerate(mesh.cells.tolist())][::-1]
    while pending:
        cell, parent, barycentric = pending.pop()
        splits = [(ranks_by_key[key], i, j) for i, j in local_edges if (key := (cell[i], cell[j])) in ranks_by_key]
        if not splits:
            cells.append(sorted(cell))
            parents.append(parent)
            corners.append(barycentric[np.argsort(cell)])
            continue
        rank, start, end = min(splits)
        for replaced in (start, end):
            child_barycentric = barycentric.copy()
            child_barycentric[replaced] = barycentric[start] + fractions[rank] * (barycentric[end] - barycentric[start])
            pending.append(([*cell[:replaced], vertex_count + rank, *cell[replaced + 1 :]], parent, child_barycentric))
    lattice = get_lattice(mesh.dimension, mesh.geometry_order)
    parent_indices, parent_corners = np.array(parents), np.array(corners)
    nodes = mesh.map_points(parent_indices, lattice @ parent_corners)
    return build_mesh(np.array(cells), nodes), parent_indices, parent_corners


def identify_periodic_vertices(mesh: BaseMesh, domain: Domain) -> BaseMesh:
    """Return `mesh` with one index for the copies of each vertex on opposite periodic faces."""
    if not any(domain.periodic):
        return mesh
    vertices = np.empty((mesh.cells.max() + 1, mesh.dimension))
    vertices[mesh.cells] = mesh.corners
    tolerance = _PERIODIC_TOLERANCE_FACTOR * domain.tolerance
    is_upper = np.logical_and(domain.periodic, vertices > domain.upper - tolerance)
    wrapped = (np.where(is_upper, domain.lower, vertices) - domain.lower) / tolerance
    pairs = KDTree(wrapped).query_pairs(1, p=np.inf, output_type="ndarray")
    pairs = pairs[(is_upper[pairs[:, 0]] != is_upper[pairs[:, 1]]).any(axis=1)]
    graph = scipy.sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(vertices), len(vertices)))
    indices = connected_components(graph, directed=False)[1]
    identified = build_mesh(indices[mesh.cells], get_nodes(mesh))

    edges, edge_indices = number_entities(identified.cells, 2)
    starts, ends = get_local_entities(mesh.dimension, 2).T
    local_vectors = identified.corners[:, ends] - identified.corners[:, starts]
    vectors = np.empty((len(edges), mesh.dimension))
    vectors[edge_indices] = local_vectors
    if (edges[:, 0] == edges[:, 1]).any() or (np.abs(vectors[edge_indices] - local_vectors) > 2 * tolerance).any():
        raise SolveError(f"the mesh has fewer than 3 cells along a periodic axis of the domain ({domain})")
    return identified
