"""The cell of a base mesh that contains a point."""

from functools import cached_property

import numpy as np
from scipy.spatial import cKDTree

from probpde.numerics.arrays import Floats, Indices, split_into_slices
from probpde.numerics.caching import BoundedCache
from probpde.numerics.simplex import find_neighbours, get_lattice
from probpde.solvers.galerkin.base_mesh import BaseMesh

# Up to this many pairs of point and cell, all bounding boxes are tested at once.
_MAX_BOX_TESTS = 1_000_000
_NEAREST_CELL_COUNT = 6
# A bounding box is enlarged by these fractions of itself and of the mesh, for curved cells and for rounded input.
_CELL_MARGIN = 0.05
_MESH_MARGIN = 2e-4
_NEWTON_ITERATION_COUNT = 7
_NEWTON_TOLERANCE = 1e-12
# In a thin curved cell Newton's method may leave the cell before it converges. So a point that is beyond an inner
# facet or the boundary by these barycentric coordinates is sought again from the nearest lattice node of each cell.
_MAX_FACET_DISTANCE = 1e-7
_MAX_OUTSIDE_DISTANCE = 1e-3
_START_LATTICE_ORDER = 6
_MAX_COORDINATE = 30.0
# In barycentric coordinates: how far outside a cell of its own material a point is still assigned to that cell.
_MATERIAL_PREFERENCE = 0.01


class PointLocator:
    """A point just outside the mesh, as on a curved boundary, gets the nearest cell and a negative coordinate."""

    def __init__(self, mesh: BaseMesh, cell_materials: Indices) -> None:
        self._mesh = mesh
        # Every order and level on this mesh evaluates the same sensors and probes.
        self._locations = BoundedCache[object, tuple[Indices, Floats]](8)
        self.cell_materials = cell_materials
        lower = mesh.corners.min(axis=1)
        upper = mesh.corners.max(axis=1)
        if len(mesh.curved_cells):
            lower[mesh.curved_cells] = mesh.curved_nodes.min(axis=1)
            upper[mesh.curved_cells] = mesh.curved_nodes.max(axis=1)
        self._widths = upper.max(axis=0) - lower.min(axis=0)
        margins = _CELL_MARGIN * (upper - lower) + _MESH_MARGIN * self._widths.min()
        self._lower = lower - margins
        self._upper = upper + margins
        self._inverse_jacobians = np.linalg.inv(mesh.corners[:, :-1] - mesh.corners[:, -1:])
        # How far outside its straight-sided simplex a point of each cell may be, in barycentric coordinates.
        self._bulges = np.full(len(mesh), 2 * _MATERIAL_PREFERENCE)
        if len(mesh.curved_cells):
            offsets = mesh.curved_nodes - mesh.corners[mesh.curved_cells, -1:]
            reference = offsets @ self._inverse_jacobians[mesh.curved_cells]
            self._bulges[mesh.curved_cells] += 1.5 * np.maximum(-reference.min(axis=2), reference.sum(axis=2) - 1).max(
                axis=1
            )

    def locate_points(self, points: Floats, materials: Indices | None = None) -> tuple[Indices, Floats]:
        """Return each point's cell and its barycentric coordinates there.

        Args:
            points: Shape (n, d).
            materials: The material label of each point, which selects the side of an interface that it lies on.
        """
        key = points.tobytes(), None if materials is None else materials.tobytes()
        return self._locations.get_or_compute(key, lambda: self._search_cells(points, materials))

    def _search_cells(self, points: Floats, materials: Indices | None) -> tuple[Indices, Floats]:
        cells = np.zeros(len(points), dtype=int)
        barycentric = np.zeros((len(points), points.shape[1] + 1))
        scores = np.full(len(points), -np.inf)

        def try_candidates(rows: Indices, candidates: Indices) -> None:
            if len(self._mesh.curved_cells):
                # Inverting a curved map is slow, and the best straight-sided cell is usually the right one.
                straight_scores = self._invert_straight_maps(points[rows], candidates).min(axis=1)
                likeliest = _find_row_maxima(rows, straight_scores)
                score_candidates(rows[likeliest], candidates[likeliest])
                is_pending = scores[rows] < -_NEWTON_TOLERANCE
                is_pending[likeliest] = False
                rows = rows[is_pending]
                candidates = candidates[is_pending]
            score_candidates(rows, candidates)

        def score_candidates(rows: Indices, candidates: Indices, *, is_thorough: bool = False) -> None:
            invert_maps = self._invert_maps_from_lattice if is_thorough else self._invert_maps
            coordinates = invert_maps(points[rows], candidates)
            new_scores = np.nan_to_num(coordinates.min(axis=1), nan=-1e30)
            if materials is not None:
                is_other = materials[rows] != self.cell_materials[candidates]
                new_scores[is_other] = np.minimum(new_scores[is_other], 0) - _MATERIAL_PREFERENCE
            best = _find_row_maxima(rows, new_scores)
            best_rows = rows[best]
            is_better = new_scores[best] > scores[best_rows]
            best = best[is_better]
            cells[rows[best]] = candidates[best]
            barycentric[rows[best]] = coordinates[best]
            scores[rows[best]] = new_scores[best]

        if len(points) * len(self._mesh) > _MAX_BOX_TESTS:
            try_candidates(*self._find_nearest_cells(points, np.arange(len(points))))
        pending = np.flatnonzero(scores < -_NEWTON_TOLERANCE)
        for chunk in split_into_slices(len(pending), 1 + _MAX_BOX_TESTS // len(self._mesh)):
            try_candidates(*self._find_enclosing_boxes(points, pending[chunk]))
        if len(self._mesh.curved_cells):
            has_neighbour = self._neighbours[cells, barycentric.argmin(axis=1)] >= 0
            pending = np.flatnonzero(scores < -np.where(has_neighbour, _MAX_FACET_DISTANCE, _MAX_OUTSIDE_DISTANCE))
            for chunk in split_into_slices(len(pending), 1 + _MAX_BOX_TESTS // len(self._mesh)):
                score_candidates(*self._find_enclosing_boxes(points, pending[chunk]), is_thorough=True)
        outside = np.flatnonzero(np.isinf(scores))
        if len(outside):
            try_candidates(*self._find_nearest_cells(points, outside))
        return cells, barycentric

    @cached_property
    def _neighbours(self) -> Indices:
        return find_neighbours(self._mesh.cells)

    def _find_nearest_cells(self, points: Floats, rows: Indices) -> tuple[Indices, Indices]:
        count = min(_NEAREST_CELL_COUNT, len(self._mesh))
        tree = cKDTree(self._mesh.corners.mean(axis=1) / self._widths)
        _, candidates = tree.query(np.nan_to_num(points[rows]) / self._widths, count)
        return np.repeat(rows, count), candidates.ravel()

    def _find_enclosing_boxes(self, points: Floats, rows: Indices) -> tuple[Indices, Indices]:
        is_enclosed = np.ones((len(rows), len(self._mesh)), dtype=bool)
        for coordinates, lower, upper in zip(points[rows].T, self._lower.T, self._upper.T, strict=True):
            is_enclosed &= (coordinates[:, None] >= lower) & (coordinates[:, None] <= upper)
        row_indices, candidates = np.nonzero(is_enclosed)
        return rows[row_indices], candidates

    def _invert_straight_maps(self, points: Floats, cells: Indices) -> Floats:
        reference = np.vecmat(points - self._mesh.corners[cells, -1], self._inverse_jacobians[cells])
        return np.column_stack([reference, 1 - reference.sum(axis=1)])

    def _invert_maps(self, points: Floats, cells: Indices) -> Floats:
        """Return the barycentric coordinates of each point in its cell; NaN if it is far outside a curved one."""
        mesh = self._mesh
        barycentric = self._invert_straight_maps(points, cells)
        pending = np.flatnonzero(mesh.curved_rows[cells] >= 0)
        pending_cells = cells[pending]
        is_within_bulge = barycentric[pending].min(axis=1) > -self._bulges[pending_cells]
        pending = pending[is_within_bulge]
        # Outside its cell a polynomial map need not be invertible, so Newton's method starts inside.
        starts = np.maximum(barycentric[pending], 0)
        barycentric[pending] = starts / starts.sum(axis=1, keepdims=True)
        step_sizes = np.empty(0)
        for _ in range(_NEWTON_ITERATION_COUNT):
            if not len(pending):
                break
            steps = self._compute_newton_steps(points[pending], cells[pending], barycentric[pending])
            barycentric[pending] += steps
            step_sizes = np.abs(steps).max(axis=1)
            is_outside = barycentric[pending].min(axis=1) < -0.05 - step_sizes / 2
            barycentric[pending[is_outside]] = np.nan
            # Convergence is quadratic, so the error is about the square of the last step.
            is_pending = ~is_outside & (step_sizes**2 > _NEWTON_TOLERANCE / 100)
            pending = pending[is_pending]
            step_sizes = step_sizes[is_pending]
        barycentric[pending[step_sizes > 1e-4]] = np.nan
        return barycentric

    def _invert_maps_from_lattice(self, points: Floats, cells: Indices) -> Floats:
        """Return the barycentric coordinates of each point in its cell; NaN where they do not converge."""
        lattice = get_lattice(points.shape[1], _START_LATTICE_ORDER)
        distinct_cells, rows = np.unique(cells, return_inverse=True)
        nodes = self._mesh.map_points(distinct_cells, np.tile(lattice, (len(distinct_cells), 1, 1)))
        barycentric = lattice[np.linalg.norm(nodes[rows] - points[:, None], axis=2).argmin(axis=1)]
        for _ in range(_NEWTON_ITERATION_COUNT):
            steps = self._compute_newton_steps(points, cells, barycentric)
            barycentric = np.clip(barycentric + steps, -_MAX_COORDINATE, _MAX_COORDINATE)
        return np.where(np.abs(steps).max(axis=1, keepdims=True) ** 2 < _NEWTON_TOLERANCE, barycentric, np.nan)

    def _compute_newton_steps(self, points: Floats, cells: Indices, barycentric: Floats) -> Floats:
        offsets = points - self._mesh.map_points(cells, barycentric[:, None])[:, 0]
        jacobians = self._mesh.compute_jacobians(cells, barycentric)
        steps = np.linalg.solve(jacobians.mT, offsets[..., None])[..., 0]
        return np.column_stack([steps, -steps.sum(axis=1)])


def _find_row_maxima(rows: Indices, scores: Floats) -> Indices:
    """Return the index of the highest score for each distinct value of `rows`."""
    order = np.lexsort([-scores, rows])
    is_first = np.diff(rows[order], prepend=-1) > 0
    return order[is_first]
