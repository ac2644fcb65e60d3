"""Nested refinements of a base mesh, by conforming splits of edges: bisection of the longest, or layers.

Edges are measured in units in which diffusion is isotropic, so flat cells stay flat until they are as short as they are
thick. Every cell is a simplex in the barycentric coordinates of its *root* in the base mesh. It therefore inherits the
root's curved map and its labels, and follows it when the base mesh moves.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.simplex import get_lattice
from probpde.solvers.galerkin.base_mesh import BaseMesh

_MIN_RELATIVE_EXTENT = 1e-13


@dataclass(frozen=True, eq=False)
class _BisectionTree:
    """The history of all bisections. The first nodes are the roots, and the second child follows the first."""

    first_children: Indices
    """For each node; -1 for a leaf."""
    planes: Floats
    """For each node, the linear function of the root's barycentric coordinates that is positive in the second child."""
    leaves: Indices
    """The node of each cell."""


@dataclass(frozen=True, eq=False)
class Mesh:
    """A refinement of `base`.

    Attributes:
        base: The coarsest mesh.
        axis_scales: The length along each axis that counts as 1 when edges are compared.
        cells: The vertex indices in ascending order, with shape (cells, d + 1).
        roots: The base cell that contains each cell.
        root_corners: The vertices in the root's barycentric coordinates, with shape (cells, d + 1, d + 1).
        tree: The history of the splits, which locates points.
    """

    base: BaseMesh
    axis_scales: Floats
    cells: Indices
    roots: Indices
    root_corners: Floats
    tree: _BisectionTree

    @classmethod
    def from_base(cls, base: BaseMesh, axis_scales: Floats) -> Mesh:
        roots = np.arange(len(base))
        corners = np.tile(np.eye(base.dimension + 1), (len(base), 1, 1))
        tree = _BisectionTree(np.full(len(base), -1), np.zeros(base.cells.shape), roots)
        return cls(base, axis_scales, base.cells, roots, corners, tree)

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def dimension(self) -> int:
        return self.base.dimension

    @cached_property
    def geometry(self) -> BaseMesh:
        """The map of each cell from the reference simplex."""
        base = self.base
        corners = base.map_points(self.roots, self.root_corners)
        curved_cells = np.flatnonzero(base.curved_rows[self.roots] >= 0)
        lattice = get_lattice(self.dimension, base.geometry_order)
        nodes = base.map_points(self.roots[curved_cells], lattice @ self.root_corners[curved_cells])
        return BaseMesh(self.cells, corners, curved_cells, nodes, base.geometry_order)

    @cached_property
    def root_facets(self) -> Indices:
        """For each facet of each cell, the root's facet that contains it, or -1. The shape is (cells, d + 1)."""
        # A coordinate that is zero at both ends of a split edge is exactly zero at the new vertex.
        is_nonzero = self.root_corners != 0
        is_only_nonzero = is_nonzero & (is_nonzero.sum(axis=1, keepdims=True) == 1)
        return np.where(is_only_nonzero.any(axis=2), is_only_nonzero.argmax(axis=2), -1)

    @cached_property
    def volumes(self) -> Floats:
        """Those of the straight-sided cells, times d!."""
        corners = self.geometry.corners
        return np.abs(np.linalg.det(corners[:, :-1] - corners[:, -1:]))

    @property
    def is_at_rounding_limit(self) -> bool:
        """Whether a cell is so small beside its coordinates that further bisections could leave it without volume."""
        corners = self.geometry.corners
        return bool((np.ptp(corners, axis=1) < _MIN_RELATIVE_EXTENT * np.abs(corners).max(axis=1)).all(axis=1).any())

    def with_base(self, base: BaseMesh) -> Mesh:
        """Return the same refinement of a moved `base`."""
        return replace(self, base=base)

    def find_descendants(self, roots: Indices, root_barycentric: Floats) -> tuple[Indices, Floats]:
        """Convert points in base cells to cells of this mesh and barycentric coordinates in them."""
        tree = self.tree
        nodes = roots.copy()
        pending = np.flatnonzero(tree.first_children[nodes] >= 0)
        while len(pending):
            parents = nodes[pending]
            is_second = np.vecdot(tree.planes[parents], root_barycentric[pending]) > 0
            nodes[pending] = tree.first_children[parents] + is_second
            pending = pending[tree.first_children[nodes[pending]] >= 0]
        cells = self._cells_by_node[nodes]
        barycentric = np.linalg.solve(self.root_corners[cells].mT, root_barycentric[..., None])
        return cells, barycentric[..., 0]

    def refine(self, bisection_counts: Indices) -> Mesh:
        """Return a conforming mesh in which each cell has been bisected at least `bisection_counts` times."""
        mesh = self
        while (bisection_counts > 0).any():
            edges = mesh._select_edges(bisection_counts > 0)
            mesh, bisection_counts = mesh._split_in_order(edges, np.full(len(edges), 0.5), bisection_counts)
        return mesh

    def split_edges(self, fractions: Floats) -> Mesh:
        """Return a conforming mesh in which only the edges with a positive fraction in some cell are split.

        Args:
            fractions: For each edge of each cell, in the order of `get_vertex_pairs`, the new vertex's position from
                the edge's first vertex to its second.
        """
        if not fractions.any():
            return self
        edges, cell_edges = self._rank_edges()
        edge_fractions = np.zeros(len(edges))
        edge_fractions[cell_edges[fractions > 0]] = fractions[fractions > 0]
        is_split = edge_fractions > 0
        mesh, _ = self._split_in_order(edges[is_split], edge_fractions[is_split], np.zeros(len(self), dtype=int))
        return mesh

    @cached_property
    def _cells_by_node(self) -> Indices:
        cells = np.full(len(self.tree.first_children), -1)
        cells[self.tree.leaves] = np.arange(len(self))
        return cells

    def _split_in_order(self, edges: Indices, fractions: Floats, bisection_counts: Indices) -> tuple[Mesh, Indices]:
        """Split `edges` at `fractions` of their lengths. Also return the children's remaining counts."""
        first_vertex = int(self.cells.max()) + 1
        edge_keys = edges[:, 0].astype(np.int64) << 32 | edges[:, 1]
        key_order = np.argsort(edge_keys)
        pairs = get_vertex_pairs(self.dimension)
        first_children = self.tree.first_children
        planes = self.tree.planes
        pending = [self.cells, self.roots, self.root_corners, self.tree.leaves, bisection_counts]
        finished = []
        while len(pending[0]):
            ends = pending[0][:, pairs].astype(np.int64)
            keys = ends[..., 0] << 32 | ends[..., 1]
            candidates = key_order[np.searchsorted(edge_keys, keys, sorter=key_order) % len(edges)]
            # Neighbours split their common facet alike, since every cell splits its edges in one global order.
            is_listed = edge_keys[candidates] == keys
            ranks = np.where(is_listed, candidates, len(edges))
            is_split = ranks.min(axis=1) < len(edges)
            finished.append([array[~is_split] for array in pending])
            cells, roots, corners, nodes, counts = (array[is_split] for array in pending)
            split_pairs = pairs[ranks[is_split].argmin(axis=1)]
            child_nodes = len(first_children) + np.arange(2 * len(cells))
            first_children = np.r_[first_children, np.full(len(child_nodes), -1)]
            first_children[nodes] = child_nodes[::2]
            planes = np.pad(planes, ((0, len(child_nodes)), (0, 0)))
            split_ranks = ranks[is_split].min(axis=1)
            planes[nodes] = _compute_planes(corners, split_pairs, fractions[split_ranks])
            child_cells, child_corners = _split_cells(
                cells, corners, split_pairs, first_vertex + split_ranks, fractions[split_ranks]
            )
            pending = [child_cells, np.repeat(roots, 2), child_corners, child_nodes, np.repeat(counts - 1, 2)]
        cells, roots, corners, nodes, counts = map(np.concatenate, zip(*finished, strict=True))
        tree = _BisectionTree(first_children, planes, nodes)
        return replace(self, cells=cells, roots=roots, root_corners=corners, tree=tree), counts

    def _rank_edges(self) -> tuple[Indices, Indices]:
        """Return the vertices of each edge, longest first, and the indices of each cell's edges among them."""
        pairs = get_vertex_pairs(self.dimension)
        all_edges = self.cells[:, pairs].reshape(-1, 2)
        keys = all_edges[:, 0].astype(np.int64) << 32 | all_edges[:, 1]
        _, first_rows, cell_edges = np.unique(keys, return_index=True, return_inverse=True)
        corners = self.base.map_points(self.roots, self.root_corners) / self.axis_scales
        cell_indices, pair_indices = np.divmod(first_rows, len(pairs))
        vectors = corners[cell_indices, pairs[pair_indices, 0]] - corners[cell_indices, pairs[pair_indices, 1]]
        # Rounding makes ties exact, so that they are broken by the vertex indices and the same way on every machine.
        order = np.argsort(-np.log(np.vecdot(vectors, vectors)).round(7), kind="stable")
        return all_edges[first_rows[order]], np.argsort(order)[cell_edges].reshape(len(self), -1)

    def _select_edges(self, is_marked: Mask) -> Indices:
        """Return the edges to split, longest first. A cell that has one of them has its longest edge among them."""
        edges, ranks = self._rank_edges()
        longest = ranks.min(axis=1)
        is_split = np.zeros(len(edges), dtype=bool)
        added = longest[is_marked]
        while len(added):
            is_split[added] = True
            added = longest[is_split[ranks].any(axis=1) & ~is_split[longest]]
        return edges[is_split]


def get_vertex_pairs(dimension: int) -> Indices:
    """Return the two vertices of each edge of a simplex, with shape (edges, 2)."""
    return np.array(list(itertools.combinations(range(dimension + 1), 2)))


def _compute_planes(corners: Floats, split_pairs: Indices, fractions: Floats) -> Floats:
    """Return the linear function of the root's barycentric coordinates that is zero between each cell's children."""
    units = np.eye(corners.shape[1])
    start_units, stop_units = units[split_pairs.T]
    differences = (1 - fractions[:, None]) * stop_units - fractions[:, None] * start_units
    return np.linalg.solve(corners, differences[..., None])[..., 0]


def _split_cells(
    cells: Indices, corners: Floats, split_pairs: Indices, new_vertices: Indices, fractions: Floats
) -> tuple[Indices, Floats]:
    """Return both children of each cell. The new vertex has the highest index, so it comes last."""
    vertex_count = cells.shape[1]
    rows = np.repeat(np.arange(len(cells)), 2)[:, None]
    dropped = split_pairs[:, ::-1].reshape(-1, 1)
    kept = np.arange(vertex_count - 1) + (np.arange(vertex_count - 1) >= dropped)
    weights = np.column_stack([1 - fractions, fractions])[rows]
    new_corners = weights @ corners[rows, np.repeat(split_pairs, 2, axis=0)]
    child_cells = np.hstack([cells[rows, kept], new_vertices[rows]])
    return child_cells, np.concatenate([corners[rows, kept], new_corners], axis=1)
