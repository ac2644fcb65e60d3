"""Axis-aligned cells with adaptive subdivision, and sample points on the boundary of a domain."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.bisection import bisect_segments

BOX_SURFACE = -1
"""The surface index of the domain's bounding box."""

_MAX_SUBDIVISION_DEPTH = 24
_BISECTION_COUNT = 34


@dataclass(frozen=True)
class BoundarySamples:
    """Quadrature points on the boundary of a domain.

    Attributes:
        points: Shape (samples, dimension).
        normals: Outward unit normals, with shape (samples, dimension).
        areas: The quadrature weights, with shape (samples,).
        surface_indices: The index in `Domain.shapes` of each point's shape, or `BOX_SURFACE`.
        cell_indices: The index of the cell in which each point was found, or -1 if no cells were searched.
    """

    points: Floats
    normals: Floats
    areas: Floats
    surface_indices: Indices
    cell_indices: Indices

    @classmethod
    def from_surface(
        cls, surface_index: int, points: Floats, normals: Floats, areas: Floats, cell_indices: Indices | None = None
    ) -> BoundarySamples:
        if cell_indices is None:
            cell_indices = np.full(len(points), -1)
        return cls(points, normals, areas, np.full(len(points), surface_index), cell_indices)

    @classmethod
    def concatenate(cls, parts: Sequence[BoundarySamples], dimension: int) -> BoundarySamples:
        empty = cls.from_surface(BOX_SURFACE, np.empty((0, dimension)), np.empty((0, dimension)), np.empty(0))
        return cls(*_concatenate_fields([empty, *parts]))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Mask | Indices) -> BoundarySamples:
        return BoundarySamples(
            self.points[rows], self.normals[rows], self.areas[rows], self.surface_indices[rows], self.cell_indices[rows]
        )


@dataclass(frozen=True)
class Cells:
    """Axis-aligned boxes.

    Attributes:
        lower: The lower corners, with shape (cells, dimension).
        upper: The upper corners, with shape (cells, dimension).
        root_indices: The index of the initial cell that each cell was subdivided from, with shape (cells,).
    """

    lower: Floats
    upper: Floats
    root_indices: Indices

    @classmethod
    def from_grid(cls, grid_coordinates: Sequence[Floats]) -> Cells:
        """Return the cells of the tensor grid with the given coordinates along each axis."""
        lower = build_tensor_points([edges[:-1] for edges in grid_coordinates])
        upper = build_tensor_points([edges[1:] for edges in grid_coordinates])
        return cls(lower, upper, np.arange(len(lower)))

    @classmethod
    def concatenate(cls, parts: Sequence[Cells]) -> Cells:
        return cls(*_concatenate_fields(parts))

    def __len__(self) -> int:
        return len(self.lower)

    def __getitem__(self, rows: Mask | Indices) -> Cells:
        return Cells(self.lower[rows], self.upper[rows], self.root_indices[rows])

    @property
    def dimension(self) -> int:
        return self.lower.shape[1]

    @property
    def centres(self) -> Floats:
        return (self.lower + self.upper) / 2

    @property
    def widths(self) -> Floats:
        return self.upper - self.lower

    @property
    def volumes(self) -> Floats:
        return np.asarray(self.widths.prod(axis=1))

    def compute_face_areas(self, axis: int) -> Floats:
        """Return the area of each cell's faces that are normal to `axis`."""
        return np.asarray(np.delete(self.widths, axis, axis=1).prod(axis=1))

    def find_crossings(
        self, predicate: Callable[[Floats], Mask], lower: Floats, upper: Floats
    ) -> tuple[Floats, Indices, Floats]:
        """Find where `predicate` changes on the segments from each cell's centre to the centres of its faces.

        Args:
            predicate: Maps points of shape (points, dimension) to the side of a surface that each is on.
            lower: The lower corner of the box to which the segments are clipped, with shape (dimension,).
            upper: The upper corner of that box.

        Returns:
            The crossing points, with shape (crossings, dimension); the index of the cell of each; and vectors of shape
            (crossings, dimension) along the segments, whose lengths are the areas of the faces.
        """
        directions = np.vstack([np.eye(self.dimension), -np.eye(self.dimension)])
        # Segments end slightly outside the cell, so that a surface that lies in a face is found from both sides.
        segment_ends = np.clip(self.centres[:, None] + 0.501 * directions * self.widths[:, None], lower, upper)
        centre_sides = predicate(self.centres)
        end_sides = predicate(segment_ends.reshape(-1, self.dimension)).reshape(segment_ends.shape[:2])
        cell_indices, face_indices = np.nonzero(end_sides != centre_sides[:, None])
        starts = self.centres[cell_indices]
        ends = segment_ends[cell_indices, face_indices]
        start_sides = centre_sides[cell_indices]
        if len(cell_indices):
            starts, ends = bisect_segments(
                lambda midpoints: predicate(midpoints) == start_sides, starts, ends, _BISECTION_COUNT
            )
        area_vectors = directions[face_indices] * self.volumes[cell_indices, None] / self.widths[cell_indices]
        return (starts + ends) / 2, cell_indices, area_vectors

    def split(self) -> Cells:
        """Return the 2^dimension children of each cell, which is halved along every axis."""
        is_upper_half = np.array(list(itertools.product((False, True), repeat=self.dimension)))
        centres = self.centres[:, None]
        lower = np.where(is_upper_half, centres, self.lower[:, None]).reshape(-1, self.dimension)
        upper = np.where(is_upper_half, self.upper[:, None], centres).reshape(-1, self.dimension)
        return Cells(lower, upper, np.repeat(self.root_indices, len(is_upper_half)))

    def project_onto_faces(self, points: Floats, normals: Floats) -> Cells:
        """Collapse each cell onto the plane through its row of `points`, if its row of `normals` is axis-aligned."""
        is_normal_axis = np.abs(normals) > 1 - 1e-12
        lower = np.where(is_normal_axis, points, self.lower)
        upper = np.where(is_normal_axis, points, self.upper)
        return Cells(lower, upper, self.root_indices)

    def to_intervals(self, coordinates: Sequence[str]) -> dict[str, tuple[Floats, Floats]]:
        """Return the cells as inputs for interval arithmetic."""
        return {name: (self.lower[:, axis], self.upper[:, axis]) for axis, name in enumerate(coordinates)}

    def subdivide_adaptively(self, compute_priorities: Callable[[Cells], Floats], max_added_count: int) -> Cells:
        """Repeatedly split the cells of positive priority, highest first.

        Args:
            compute_priorities: Returns an array of shape (cells,).
            max_added_count: Subdivision stops once this many children have been created.
        """
        cells = self
        child_count = 2**self.dimension
        remaining_count = max_added_count
        for remaining_passes in range(_MAX_SUBDIVISION_DEPTH, 0, -1):
            priorities = compute_priorities(cells)
            # Reserving cells for later passes keeps a long front from using those that a narrow spike needs.
            max_split_count = max(1, remaining_count // (child_count * min(remaining_passes, 6)))
            split_count = min(max_split_count, int(np.sum(priorities > 0)))
            if remaining_count <= 0 or split_count == 0:
                break
            selected = np.argsort(-priorities, kind="stable")[:split_count]
            unselected = np.delete(np.arange(len(cells)), selected)
            cells = Cells.concatenate([cells[unselected], cells[selected].split()])
            remaining_count -= child_count * split_count
        return cells


def build_tensor_points(grid_coordinates: Sequence[Floats]) -> Floats:
    """Return the Cartesian product of the coordinates along each axis, with shape (points, dimension)."""
    grids = np.meshgrid(*grid_coordinates, indexing="ij")
    return np.stack(grids, axis=-1).reshape(-1, len(grid_coordinates))


def _concatenate_fields(parts: Sequence[BoundarySamples] | Sequence[Cells]) -> list[Any]:
    """Return each dataclass field of `parts`, concatenated along its first axis."""
    return [np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(parts[0])]
