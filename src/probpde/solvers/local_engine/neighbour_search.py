"""Selection of each stencil's neighbours: the nearest unknowns that are in the same material and visible."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import cKDTree

from probpde.errors import SolveError
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Mask, Values, split_into_slices
from probpde.solvers.local_engine.cell_tree import CellTree
from probpde.solvers.local_engine.stencil_nodes import FieldUnknowns, StencilNodes

POINT_CHUNK_SIZE = 4000
# A stencil with fewer valid neighbours is refused: the nodes do not resolve the material that it is in.
_MIN_NEIGHBOUR_COUNT = 4
# This many of the nearest candidates are exempt from the visibility test.
_ALWAYS_VISIBLE_COUNT = 6


class NeighbourSearch:
    """k-d trees over the unknowns, with the material as an extra coordinate."""

    def __init__(
        self,
        pde_system: PdeSystem,
        tree: CellTree,
        nodes: StencilNodes,
        field_unknowns: Sequence[FieldUnknowns],
        values: Values,
        stencil_size: int,
    ) -> None:
        self.values = values
        """The parameter values for which the nodes were placed."""
        self._pde_system = pde_system
        self._tree = tree
        self._nodes = nodes
        self._field_unknowns = field_unknowns
        self._stencil_size = stencil_size
        labels = pde_system.materials.label_points(nodes.points, values)
        self._material_labels, material_indices = np.unique(labels, return_inverse=True)
        self._uses_ranks = pde_system.time is not None and tree.dimension == 1
        diameter = len(tree) if self._uses_ranks else float(np.linalg.norm(tree.root_counts))
        # Large enough that a search finds another material's node only when its own material has no more.
        self._material_separation = 4.0 * diameter
        self._search_points = np.column_stack(
            [self._to_search_coordinates(nodes.grid_points), material_indices * self._material_separation]
        )
        self._inward_offsets = -0.2 * nodes.grid_normals * tree.cells.widths[nodes.cell]
        self._kd_trees: dict[int, cKDTree] = {}

    def find_neighbours(self, field_index: int, points: Floats, values: Values) -> tuple[Indices, Mask]:
        """Return the stencil of each point, nearest first.

        Args:
            field_index: The field whose unknowns are searched.
            points: Shape (points, dimension).
            values: The parameter values that decide which material each point is in.

        Returns:
            Indices into the field's unknowns, and a mask that is false for padding. Both have shape
            (points, stencil size).
        """
        chunks = [
            self._search_chunk(field_index, points[rows], values)
            for rows in split_into_slices(len(points), POINT_CHUNK_SIZE)
        ]
        return np.vstack([columns for columns, _ in chunks]), np.vstack([is_valid for _, is_valid in chunks])

    def _search_chunk(self, field_index: int, points: Floats, values: Values) -> tuple[Indices, Mask]:
        pde_system = self._pde_system
        unknown_nodes = self._field_unknowns[field_index].node
        material_indices = pde_system.materials.find_material_indices(points, values, self._material_labels)
        search_points = self._to_search_coordinates(self._tree.to_uniform_coordinates(points))
        # A small constant shift breaks ties between neighbours the same way everywhere, so that stencils repeat.
        tie_breaker = 1e-9 * np.sqrt(np.arange(2, points.shape[1] + 2))
        queries = np.column_stack([search_points + tie_breaker, material_indices * self._material_separation])

        stencil_size = min(self._stencil_size, len(unknown_nodes))
        candidate_count = round(1.6 * stencil_size) if self._has_obstacles else stencil_size
        ranks = np.arange(1, min(candidate_count + 1, len(unknown_nodes)) + 1)
        distances, columns = self._get_kd_tree(field_index).query(queries, k=ranks)
        is_valid = distances < self._material_separation / 2
        if self._has_obstacles:
            is_valid &= self._is_visible(points, self._material_labels[material_indices], unknown_nodes[columns])
        is_valid[:, candidate_count:] = False

        blocked_rows = np.flatnonzero(~is_valid[:, :candidate_count].all(axis=1))
        valid_first = np.argsort(~is_valid[blocked_rows], axis=1, kind="stable")
        for array in (columns, is_valid, distances):
            array[blocked_rows] = np.take_along_axis(array[blocked_rows], valid_first, axis=1)
        if (pde_system.time or not pde_system.is_linear) and len(unknown_nodes) > stencil_size:
            # Taking only some of several equidistant neighbours would break the symmetry that an unstable solution
            # needs, and in a transient problem would make waves grow.
            is_valid &= np.abs(distances - distances[:, [stencil_size]]) > 1e-8 + 1e-7 * distances

        is_valid = is_valid[:, :stencil_size]
        neighbour_counts = is_valid.sum(axis=1)
        if neighbour_counts.min() < _MIN_NEIGHBOUR_COUNT:
            location = pde_system.domain.format_point(points[neighbour_counts.argmin()])
            raise SolveError(
                f"a layer or an inclusion is too thin for the node spacing: the stencil at {location} has "
                f"{neighbour_counts.min()} neighbours, and needs {_MIN_NEIGHBOUR_COUNT}"
            )
        return columns[:, :stencil_size].astype(np.int32), is_valid

    @property
    def _has_obstacles(self) -> bool:
        return bool(self._pde_system.domain.shapes or self._pde_system.materials.level_sets)

    def _get_kd_tree(self, field_index: int) -> cKDTree:
        if field_index not in self._kd_trees:
            node, derivative_order = self._field_unknowns[field_index]
            # A derivative counts as slightly farther away than its node's value.
            spacing = 1 if self._uses_ranks else self._nodes.cell_sizes[node]
            offsets = 1e-3 * (derivative_order * spacing)[:, None] * self._nodes.grid_normals[node]
            offsets = np.column_stack([offsets, np.zeros(len(node))])
            self._kd_trees[field_index] = cKDTree(self._search_points[node] + offsets)
        return self._kd_trees[field_index]

    def _to_search_coordinates(self, grid_points: Floats) -> Floats:
        """In a transient 1-D problem, distance is counted in cells: the nearest nodes could all lie downwind."""
        if not self._uses_ranks:
            return grid_points
        tree = self._tree
        edges = np.r_[np.sort(tree.position[:, 0] * tree.sizes), tree.root_counts[0]]
        return np.interp(grid_points, edges, np.arange(len(edges)))

    def _is_visible(self, points: Floats, labels: Indices, candidates: Indices) -> Mask:
        """Across a notch or a slit the solution has no smooth continuation, so nodes there are not neighbours.

        Args:
            points: Shape (points, dimension).
            labels: The material label of each point.
            candidates: Node indices, shape (points, candidates).

        Returns:
            The shape of `candidates`: whether the midpoint of each chord is in the domain and in the same material.
        """
        domain = self._pde_system.domain
        rows = np.flatnonzero(self._nodes.is_on_surface[candidates].any(axis=1))
        tested = candidates[rows]
        midpoints = (points[rows, None] + self._nodes.points[tested]) / 2
        # The chord between two nodes on a curved boundary leaves the domain slightly, so it is displaced inwards.
        midpoints = midpoints + self._inward_offsets[tested] + self._inward_offsets[tested[:, :1]]
        midpoints = np.clip(midpoints, domain.lower, domain.upper).reshape(-1, domain.dimension)
        expected_labels = np.repeat(labels[rows], candidates.shape[1])
        is_in_material = self._pde_system.materials.label_points(midpoints, self.values) == expected_labels
        is_visible = np.ones(candidates.shape, dtype=bool)
        is_visible[rows] = (domain.contains_exactly(midpoints) & is_in_material).reshape(tested.shape)
        is_visible[:, :_ALWAYS_VISIBLE_COUNT] = True
        return is_visible
