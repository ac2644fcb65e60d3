"""A balanced binary tree, quadtree or octree: no cell is adjacent to one less than half its size."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from probpde.model.geometry.cells import Cells, build_tensor_points
from probpde.model.geometry.domain import Domain
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.solvers.collocation.coordinate_maps import CoordinateMap, create_ungraded_maps
from probpde.solvers.collocation.nodes import Grid
from probpde.solvers.symmetry import Symmetry


@dataclass(frozen=True)
class CellTree(Grid):
    """The leaves of the tree. In *grid coordinates*, each root cell is a unit cube."""

    coordinate_maps: tuple[CoordinateMap, ...]
    periodic: Mask
    root_counts: Indices
    """The number of root cells along each axis."""
    depth: Indices
    """Shape (cells,): how many times each cell's root was split."""
    position: Indices
    """Shape (cells, dimension): each cell's index in the uniform grid of its depth."""

    @classmethod
    def from_domain(cls, domain: Domain, root_counts: tuple[int, ...]) -> CellTree:
        axes = [np.arange(count, dtype=float) for count in root_counts]
        position = build_tensor_points(axes).astype(int)
        depth = np.zeros(len(position), dtype=int)
        return cls(create_ungraded_maps(domain), np.array(domain.periodic), np.array(root_counts), depth, position)

    def __len__(self) -> int:
        return len(self.depth)

    @property
    def dimension(self) -> int:
        return len(self.root_counts)

    @cached_property
    def cells(self) -> Cells:
        grid_shapes = self._compute_grid_shapes(self.depth)
        lower = self._map_to_domain(self.position / grid_shapes)
        upper = self._map_to_domain((self.position + 1) / grid_shapes)
        return Cells(lower, upper, np.arange(len(self)))

    @property
    def sizes(self) -> Floats:
        """The cells' widths in grid coordinates."""
        return 0.5**self.depth

    @property
    def relative_volumes(self) -> Floats:
        """The cells' volumes in grid coordinates."""
        return self.sizes**self.dimension

    @property
    def depth_limit(self) -> int:
        """The greatest depth at which a key fits one integer and nodes stay clear of an interface's two sides."""
        return min(62 // self.dimension - 1, 25) - int(self.root_counts.max()).bit_length()

    def to_uniform_coordinates(self, points: Floats) -> Floats:
        """Return `points`, of shape (points, dimension), in grid coordinates."""
        columns = [transform(column) for transform, column in zip(self.coordinate_maps, points.T, strict=True)]
        return np.column_stack(columns) * self.root_counts

    def split_cells(self, indices: Indices) -> CellTree:
        """Return the tree with the cells at `indices` split, and with any others that balance requires."""
        dimension = self.dimension
        is_split = np.zeros(len(self), dtype=bool)
        keys = self._compute_keys(self.depth, self.position)
        key_order = np.argsort(keys)
        # Stencils span two cells or more, and are more accurate if sizes change slowly; in 3-D that costs too much.
        radius = 1 if dimension > 2 else 2
        offsets = np.array(list(itertools.product(range(-radius, radius + 1), repeat=dimension)))
        pending = np.unique(indices[self.depth[indices] < self.depth_limit])
        while len(pending):
            is_split[pending] = True
            pending = pending[self.depth[pending] > 0]
            depth = np.repeat(self.depth[pending], len(offsets))
            grid_shapes = self._compute_grid_shapes(depth)
            neighbours = (self.position[pending, None] + offsets).reshape(-1, dimension)
            neighbours = np.where(self.periodic, neighbours % grid_shapes, np.clip(neighbours, 0, grid_shapes - 1))
            parent_keys = self._compute_keys(depth - 1, neighbours >> 1)
            parents, is_leaf = _look_up_keys(keys, key_order, parent_keys)
            pending = np.unique(parents[is_leaf & ~is_split[parents]])
        corners = np.array(list(itertools.product((0, 1), repeat=dimension)))
        child_positions = (2 * self.position[is_split, None] + corners).reshape(-1, dimension)
        child_depths = np.repeat(self.depth[is_split] + 1, len(corners))
        return replace(
            self,
            depth=np.r_[self.depth[~is_split], child_depths],
            position=np.vstack([self.position[~is_split], child_positions]),
        )

    def truncate_depth(self, max_depth: int) -> CellTree:
        """Return the tree with each cell deeper than `max_depth` merged into its ancestor at that depth."""
        depth = np.minimum(self.depth, max_depth)
        position = self.position >> (self.depth - depth)[:, None]
        _, first = np.unique(self._compute_keys(depth, position), return_index=True)
        return replace(self, depth=depth[first], position=position[first])

    def find_children(self, coarser_tree: CellTree, parents: Indices) -> Indices:
        """Return the indices of this tree's cells that are children of the cells `parents` of `coarser_tree`."""
        candidates = np.flatnonzero(self.depth > 0)
        candidate_parent_keys = self._compute_keys(self.depth[candidates] - 1, self.position[candidates] >> 1)
        parent_keys = self._compute_keys(coarser_tree.depth[parents], coarser_tree.position[parents])
        return candidates[np.isin(candidate_parent_keys, parent_keys)]

    def compute_orbits(self, symmetries: Sequence[Symmetry]) -> Indices:
        """Return, for each cell, the smallest index among itself and its images under `symmetries`."""
        keys = self._compute_keys(self.depth, self.position)
        key_order = np.argsort(keys)
        last_positions = self._compute_grid_shapes(self.depth) - 1
        orbits = np.arange(len(self))
        for symmetry in symmetries:
            if np.array_equal(self.root_counts[symmetry.axes], self.root_counts):
                image_keys = self._compute_keys(self.depth, symmetry(self.position, last_positions))
                images, is_leaf = _look_up_keys(keys, key_order, image_keys)
                orbits = np.where(is_leaf, np.minimum(orbits, images), orbits)
        return orbits

    def _compute_grid_shapes(self, depth: Indices) -> Indices:
        """Return the number of cells along each axis in the uniform grid of each `depth`."""
        return self.root_counts << depth[:, None]

    def _compute_keys(self, depth: Indices, position: Indices) -> Indices:
        """Return each cell's centre, on the finest scale, encoded as one integer."""
        centres = (2 * position + 1) << (self.depth_limit - depth)[:, None]
        finest_shape = self.root_counts << (self.depth_limit + 1)
        return np.ravel_multi_index(tuple(centres.T), tuple(finest_shape.tolist()))

    def _map_to_domain(self, unit_coordinates: Floats) -> Floats:
        pairs = zip(self.coordinate_maps, unit_coordinates.T, strict=True)
        return np.column_stack([coordinate_map.apply_inverse(column) for coordinate_map, column in pairs])


def _look_up_keys(keys: Indices, key_order: Indices, queries: Indices) -> tuple[Indices, Mask]:
    """Return an index into `keys` for each of `queries`, and whether the key at that index equals the query."""
    ranks = np.searchsorted(keys, queries, sorter=key_order)
    indices = key_order[np.minimum(ranks, len(keys) - 1)]
    return indices, keys[indices] == queries
