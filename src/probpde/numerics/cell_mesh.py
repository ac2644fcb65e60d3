"""A solver's mesh as plots and output files see it, and simplices within its curved cells."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from probpde.numerics.arrays import Floats, Indices, Mask

# Barycentric coordinates that agree to this many bits identify one node.
_KEY_BITS = 30
# For a simplex whose vertices are sorted by a function, and by the number of them at which it is negative: the pieces
# of the function's zero set, each as the edges on which its vertices lie.
_CUT_EDGES: dict[int, dict[int, list[list[tuple[int, int]]]]] = {
    2: {1: [[(0, 1), (0, 2)]], 2: [[(0, 2), (1, 2)]]},
    3: {
        1: [[(0, 1), (0, 2), (0, 3)]],
        2: [[(0, 2), (0, 3), (1, 3)], [(0, 2), (1, 3), (1, 2)]],
        3: [[(0, 3), (1, 3), (2, 3)]],
    },
}


@dataclass(frozen=True, eq=False)
class CellMesh:
    """Conforming segments, triangles or tetrahedra, of either orientation.

    Attributes:
        cells: The vertex indices, with shape (cells, d + 1). The two ends of a periodic axis have different vertices.
        materials: The index of each cell's material, from 0.
        order: A polynomial degree that represents both the map and the solution in a cell.
        map_points: Maps n cell indices, and barycentric coordinates of shape (n, points, d + 1), to coordinates of
            shape (n, points, d).
    """

    cells: Indices
    materials: Indices
    order: int
    map_points: Callable[[Indices, Floats], Floats]

    @property
    def dimension(self) -> int:
        return self.cells.shape[1] - 1

    def compute_node_keys(self, cell_indices: Indices, barycentric: Floats) -> Indices:
        """Return a hash of each point that all the cells which share it agree on. See `map_points` for the shapes."""
        weights = np.rint(barycentric * 2**_KEY_BITS).astype(np.uint64)
        vertex_keys = self._vertex_keys[self.cells[cell_indices]]
        return np.einsum("npk,nk->np", weights, vertex_keys)

    def merge_nodes(self, cell_indices: Indices, barycentric: Floats) -> tuple[Floats, Indices]:
        """Return the distinct points, of shape (nodes, d), and each point's index, of shape (n, points)."""
        keys = self.compute_node_keys(cell_indices, barycentric)
        _, first_entries, node_indices = np.unique(keys, return_index=True, return_inverse=True)
        rows, columns = np.divmod(first_entries, keys.shape[1])
        nodes = self.map_points(cell_indices[rows], barycentric[rows, columns, None])
        return nodes[:, 0], node_indices.reshape(keys.shape)

    @cached_property
    def _vertex_keys(self) -> Indices:
        return np.random.default_rng(0).integers(2**64, size=int(self.cells.max()) + 1, dtype=np.uint64)


@dataclass(frozen=True, eq=False)
class Patches:
    """Simplices of dimension k that are straight in the barycentric coordinates of a cell, and so curve with it.

    Attributes:
        mesh: The mesh, of dimension d.
        cell_indices: The cell of each patch.
        corners: The barycentric coordinates of its vertices, with shape (patches, k + 1, d + 1).
    """

    mesh: CellMesh
    cell_indices: Indices
    corners: Floats

    @classmethod
    def from_cells(cls, mesh: CellMesh) -> Patches:
        """Return the whole cells, positively oriented."""
        cell_indices = np.arange(len(mesh.cells))
        corners = np.tile(np.eye(mesh.dimension + 1), (len(cell_indices), 1, 1))
        # The corners of a thin curved cell can have the opposite orientation to its map.
        points = mesh.map_points(cell_indices, 0.01 * corners + 0.99 / (mesh.dimension + 1))
        return cls(mesh, cell_indices, _swap_first_vertices(corners, _is_negatively_oriented(points)))

    @classmethod
    def concatenate(cls, parts: Sequence[Patches]) -> Patches:
        cell_indices = np.concatenate([part.cell_indices for part in parts])
        return cls(parts[0].mesh, cell_indices, np.concatenate([part.corners for part in parts]))

    def __len__(self) -> int:
        return len(self.cell_indices)

    def __getitem__(self, rows: Indices | Mask) -> Patches:
        return Patches(self.mesh, self.cell_indices[rows], self.corners[rows])

    @property
    def dimension(self) -> int:
        return self.corners.shape[1] - 1

    @property
    def materials(self) -> Indices:
        return self.mesh.materials[self.cell_indices]

    @cached_property
    def points(self) -> Floats:
        """The coordinates of the vertices, with shape (patches, k + 1, d)."""
        return self.mesh.map_points(self.cell_indices, self.corners)

    @cached_property
    def facets(self) -> Patches:
        """Row (k + 1)·i + j is the facet of patch i opposite vertex j, oriented as part of the patch's boundary."""
        vertex_count = self.dimension + 1
        vertices: Indices = np.array([np.delete(np.arange(vertex_count), opposite) for opposite in range(vertex_count)])
        vertices = _swap_first_vertices(vertices, np.arange(vertex_count) % 2 == 1)
        corners = self.corners[:, vertices].reshape(-1, self.dimension, self.corners.shape[2])
        return Patches(self.mesh, np.repeat(self.cell_indices, vertex_count), corners)

    def find_twins(self, groups: Indices | int = 0) -> Indices:
        """Return for each patch the row of another with the same vertices and the same value of `groups`, or -1."""
        keys = self.mesh.compute_node_keys(self.cell_indices, self.corners).sum(axis=1)
        keys += np.asarray(groups, dtype=np.uint64)
        order = np.argsort(keys)
        is_pair = np.diff(keys[order]) == 0
        first = order[:-1][is_pair]
        second = order[1:][is_pair]
        twins = np.full(len(self), -1)
        twins[first] = second
        twins[second] = first
        return twins

    def subdivide(self, max_length: float, max_deviation: float) -> Patches:
        """Split each patch uniformly, until its edges are short enough and deviate little from their chords."""
        if not len(self):
            return self
        first, second = np.triu_indices(self.dimension + 1, 1)
        starts = self.points[:, first]
        stops = self.points[:, second]
        midpoints = self.mesh.map_points(self.cell_indices, (self.corners[:, first] + self.corners[:, second]) / 2)
        lengths = np.linalg.norm(stops - starts, axis=2).max(axis=1)
        deviations = np.linalg.norm(midpoints - (starts + stops) / 2, axis=2).max(axis=1)
        length_ratios = lengths / max_length
        deviation_ratios = np.sqrt(deviations / max_deviation)
        counts = np.maximum(length_ratios, deviation_ratios).astype(int) + 1
        parts = []
        for count in np.unique(counts).tolist():
            parents = self[counts == count]
            children = _get_subdivision(self.dimension, count)
            corners = children.reshape(-1, self.dimension + 1) @ parents.corners
            cell_indices = np.repeat(parents.cell_indices, len(children))
            parts.append(Patches(self.mesh, cell_indices, corners.reshape(-1, *self.corners.shape[1:])))
        return Patches.concatenate(parts)

    def cut(self, values: Floats) -> Patches:
        """Return the zero set of the piecewise linear function with `values`, of shape (patches, k + 1)."""
        order = np.argsort(values, axis=1)
        sorted_values = np.take_along_axis(values, order, axis=1)
        sorted_corners = np.take_along_axis(self.corners, order[..., None], axis=1)
        negative_counts = (values < 0).sum(axis=1)
        parts = []
        for negative_count, pieces in _CUT_EDGES[self.dimension].items():
            rows = np.flatnonzero(negative_counts == negative_count)[:, None]
            for first, second in map(np.transpose, pieces):
                negative = sorted_values[rows, first, None]
                positive = sorted_values[rows, second, None]
                fractions = negative / (negative - positive)
                corners = (1 - fractions) * sorted_corners[rows, first]
                corners += fractions * sorted_corners[rows, second]
                parts.append(Patches(self.mesh, self.cell_indices[rows[:, 0]], corners))
        zero_set = Patches.concatenate(parts)
        # A piece collapses where the function is zero at a vertex.
        has_equal_corners = (zero_set.corners == np.roll(zero_set.corners, 1, axis=1)).all(axis=2).any(axis=1)
        return zero_set[~has_equal_corners]

    def merge_nodes(self) -> tuple[Floats, Indices]:
        """Return the distinct vertices, of shape (nodes, d), and their indices, of shape (patches, k + 1)."""
        return self.mesh.merge_nodes(self.cell_indices, self.corners)


def build_unit_cube_mesh() -> CellMesh:
    """Return six tetrahedra around the diagonal of [0, 1]³."""
    corners = _list_cube_simplices(3)
    cells = corners @ np.array([1, 2, 4])
    return CellMesh(cells, np.zeros(len(cells), dtype=int), 1, lambda rows, barycentric: barycentric @ corners[rows])


def _list_cube_simplices(dimension: int) -> Indices:
    """Return Kuhn's triangulation of the unit cube, with shape (d!, d + 1, d)."""
    staircase = np.tri(dimension + 1, dimension, -1, dtype=int)
    simplices = [staircase[:, permutation] for permutation in itertools.permutations(range(dimension))]
    return np.array(simplices)


@cache
def _get_subdivision(dimension: int, count: int) -> Floats:
    """Return the barycentric vertices of Freudenthal's `count`ᵏ children, with shape (children, k + 1, k + 1).

    They are the simplices of a grid of cubes within count ≥ x₁ ≥ … ≥ xₖ ≥ 0, and have their parent's orientation.
    """
    origins = np.indices([count] * dimension).reshape(dimension, -1).T
    simplices = (origins[:, None, None] + _list_cube_simplices(dimension)).reshape(-1, dimension + 1, dimension)
    barycentric = -np.diff(simplices, axis=2, prepend=count, append=0) / count
    children = barycentric[(barycentric >= 0).all(axis=(1, 2))]
    return _swap_first_vertices(children, np.linalg.det(children) < 0)


def _is_negatively_oriented(points: Floats) -> Mask:
    return np.linalg.det(points[:, 1:] - points[:, :1]) < 0


def _swap_first_vertices[Array: (Floats, Indices)](simplices: Array, is_swapped: Mask) -> Array:
    """Reverse the orientation of the selected simplices, in place."""
    simplices[is_swapped, :2] = simplices[is_swapped, 1::-1]
    return simplices
