"""Searches among straight or curved simplices: the cell that contains a point, and the nearest facet."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from probpde.model.geometry.shapes import expand_ragged_range
from probpde.model.geometry.simplices import Simplices, build_simplex_rule, compute_normals
from probpde.numerics.arrays import Floats, Indices, split_into_slices

_CHUNK_SIZE = 4000
_MAX_NEWTON_STEPS = 12
# In barycentric coordinates. It closes the gaps that rounding leaves between cells, and is far below the offsets at
# which solvers test the two sides of a surface.
_CELL_TOLERANCE = 1e-10
# Newton's method converges quadratically, so the error after a step of this size is below `_CELL_TOLERANCE`.
_CONVERGED_STEP = 1e-7
# An iterate this far outside the reference simplex after two steps belongs to another cell.
_MAX_OVERSHOOT = 0.3
# Farther from the surface than the exact range, the candidates are the facets of the nearest few sample points.
_SAMPLE_COUNT = 5000
_NEAREST_SAMPLE_COUNT = 4
# The projection onto a curved facet stops when a step reduces the distance by less than this fraction.
_MIN_DISTANCE_REDUCTION = 1e-3


class _BoxIndex:
    """A tensor grid that lists, for each of its cells, the simplices whose bounding boxes overlap it."""

    def __init__(self, simplices: Simplices, margins: Floats) -> None:
        """`margins`, of shape (simplices,), enlarge the bounding boxes of the corners."""
        self._lower = simplices.corners.min(axis=1) - margins[:, None]
        self._upper = simplices.corners.max(axis=1) + margins[:, None]
        count_per_axis = int(len(simplices) ** (1 / self._lower.shape[1])) + 1
        # Quantiles put more grid lines where the mesh is fine.
        probabilities = np.arange(1, count_per_axis) / count_per_axis
        quantiles = np.quantile(simplices.corners.mean(axis=1), probabilities, axis=0)
        self._grid_lines = [np.unique(column) for column in quantiles.T]
        indices: Indices = np.arange(len(simplices))
        grid_cells = np.zeros(len(simplices), dtype=int)
        for lines, lower, upper in zip(self._grid_lines, self._lower.T, self._upper.T, strict=True):
            first = np.searchsorted(lines, lower)[indices]
            rows, ranks = expand_ragged_range(np.searchsorted(lines, upper)[indices] - first + 1)
            grid_cells = grid_cells[rows] * (len(lines) + 1) + first[rows] + ranks
            indices = indices[rows]
        # The lists are stored in compressed sparse row form.
        self._indices = indices[np.argsort(grid_cells, kind="stable")]
        counts = np.bincount(grid_cells, minlength=np.prod([len(lines) + 1 for lines in self._grid_lines]))
        self._starts = np.append(0, np.cumsum(counts))

    def find_candidates(self, points: Floats) -> tuple[Indices, Indices]:
        """Return every pair of a row of `points` and a simplex whose box contains it, as two arrays."""
        grid_cells = np.zeros(len(points), dtype=int)
        for lines, coordinates in zip(self._grid_lines, points.T, strict=True):
            grid_cells = grid_cells * (len(lines) + 1) + np.searchsorted(lines, coordinates)
        starts = self._starts[grid_cells]
        rows, ranks = expand_ragged_range(self._starts[grid_cells + 1] - starts)
        indices = self._indices[starts[rows] + ranks]
        for lower, upper, coordinates in zip(self._lower.T, self._upper.T, points.T, strict=True):
            values = coordinates[rows]
            is_inside = (values >= lower[indices]) & (values <= upper[indices])
            rows = rows[is_inside]
            indices = indices[is_inside]
        return rows, indices


class CellSearch:
    """Finds the cell that contains each point."""

    def __init__(self, cells: Simplices) -> None:
        self._cells = cells
        self._index = _BoxIndex(cells, cells.deviations + _CELL_TOLERANCE * cells.sizes)
        self._inverses = np.linalg.inv(cells.corners[:, :-1] - cells.corners[:, -1:])
        gradients = np.concatenate([self._inverses, self._inverses.sum(axis=2, keepdims=True)], axis=2)
        # The most by which each barycentric coordinate differs from that in the straight cell.
        self._margins = cells.deviations[:, None] * np.linalg.norm(gradients, axis=1)

    def find_cells(self, points: Floats) -> Indices:
        """Return the index of a cell that contains each of `points`, or -1 if none does."""
        result = np.full(len(points), -1)
        for chunk in split_into_slices(len(points), _CHUNK_SIZE):
            rows, indices = self._index.find_candidates(points[chunk])
            targets = points[chunk][rows]
            offsets = targets - self._cells.corners[indices, -1]
            barycentric = _append_last_coordinate(np.einsum("nd,ndk->nk", offsets, self._inverses[indices]), 1)
            margins = self._margins[indices]
            is_inside = (barycentric - margins >= -_CELL_TOLERANCE).all(axis=1)
            is_undecided = ~is_inside & (barycentric + margins >= -_CELL_TOLERANCE).all(axis=1)
            pending = np.flatnonzero(is_undecided)
            depths = self._compute_depths(indices[pending], targets[pending], barycentric[pending])
            is_inside[pending] = depths >= -_CELL_TOLERANCE
            result[chunk][rows[is_inside]] = indices[is_inside]
        return result

    def _compute_depths(self, indices: Indices, targets: Floats, barycentric: Floats) -> Floats:
        """Invert curved maps, and return the smallest barycentric coordinate of each target, or −inf on failure."""
        depths = np.full(len(indices), -np.inf)
        pending: Indices = np.arange(len(indices))
        barycentric = np.maximum(barycentric, 0)
        barycentric /= barycentric.sum(axis=1, keepdims=True)
        for step_index in range(_MAX_NEWTON_STEPS):
            if not len(pending):
                break
            residuals, tangents = self._cells.linearise(indices[pending], barycentric, targets[pending])
            # A map may be singular outside its cell.
            tangents[np.linalg.det(tangents) == 0] = np.eye(tangents.shape[1])
            steps = np.linalg.solve(tangents.swapaxes(1, 2), -residuals[..., None])[..., 0]
            step_sizes = np.abs(steps).max(axis=1)
            barycentric += _append_last_coordinate(steps / np.maximum(2 * step_sizes, 1)[:, None], 0)
            current_depths = barycentric.min(axis=1)
            is_converged = step_sizes < _CONVERGED_STEP
            depths[pending[is_converged]] = current_depths[is_converged]
            is_active = ~is_converged & ((current_depths > -_MAX_OVERSHOOT) | (step_index == 0))
            pending = pending[is_active]
            barycentric = barycentric[is_active]
        return depths


class NearestFacets(NamedTuple):
    """For each point: its nearest facet, the distance to it, the unit normal there, and the offset along that."""

    indices: Indices
    distances: Floats
    normals: Floats
    heights: Floats


class FacetSearch:
    """Finds the facet that is nearest to each point."""

    def __init__(self, facets: Simplices, exact_range: float) -> None:
        """Farther than `exact_range` from the surface, the facet found may be slightly farther than the nearest."""
        self._facets = facets
        self._index = _BoxIndex(facets, facets.deviations + exact_range)
        points, self._sample_facets, _, _ = sample_facets(facets, _SAMPLE_COUNT)
        # With nodes shrunk to fit a surface, queries from distant points are several times slower.
        self._sample_tree = KDTree(points, compact_nodes=False, balanced_tree=False)

    def find_nearest(self, points: Floats) -> NearestFacets:
        count = len(points)
        result = NearestFacets(np.empty(count, dtype=int), np.empty(count), np.empty(points.shape), np.empty(count))
        for chunk in split_into_slices(len(points), _CHUNK_SIZE):
            for array, values in zip(result, self._search_chunk(points[chunk]), strict=True):
                array[chunk] = values
        return result

    def _search_chunk(self, points: Floats) -> NearestFacets:
        facets = self._facets
        rows, indices = self._index.find_candidates(points)
        _, sample_indices = self._sample_tree.query(points, k=_NEAREST_SAMPLE_COUNT)
        sample_keys = np.arange(len(points))[:, None] * len(facets) + self._sample_facets[sample_indices]
        rows, indices = np.divmod(np.unique(np.append(rows * len(facets) + indices, sample_keys)), len(facets))
        barycentric, distances = _project_origin(facets.corners[indices] - points[rows, None])
        deviations = facets.deviations[indices]
        upper_bounds = np.minimum.reduceat(distances + deviations, np.searchsorted(rows, np.arange(len(points))))
        is_candidate = distances - deviations <= upper_bounds[rows]
        curved = np.flatnonzero(is_candidate & (deviations > 0))
        barycentric[curved], distances[curved] = self._project_onto_curved_facets(
            indices[curved], points[rows[curved]], barycentric[curved]
        )
        distances[~is_candidate] = np.inf
        nearest = np.lexsort((distances, rows))[np.searchsorted(rows, np.arange(len(points)))]
        indices = indices[nearest]
        origins = facets.corners[indices, 0]
        offsets, tangents = facets.linearise(indices, barycentric[nearest], origins)
        normals = compute_normals(tangents)
        return NearestFacets(indices, distances[nearest], normals, np.vecdot(points - origins - offsets, normals))

    def _project_onto_curved_facets(
        self, indices: Indices, targets: Floats, barycentric: Floats
    ) -> tuple[Floats, Floats]:
        """Return the nearest barycentric point and its distance, by repeated projection onto the tangent simplex."""
        nearest = barycentric.copy()
        distances = np.full(len(indices), np.inf)
        pending: Indices = np.arange(len(indices))
        for _ in range(_MAX_NEWTON_STEPS):
            if not len(pending):
                break
            offsets, tangents = self._facets.linearise(indices[pending], barycentric, targets[pending])
            new_distances = np.linalg.norm(offsets, axis=1)
            is_active = new_distances < (1 - _MIN_DISTANCE_REDUCTION) * distances[pending]
            is_nearer = new_distances < distances[pending]
            nearest[pending[is_nearer]] = barycentric[is_nearer]
            distances[pending[is_nearer]] = new_distances[is_nearer]
            reference_corners = np.eye(barycentric.shape[1])[:, :-1]
            corners = offsets[:, None] + (reference_corners - barycentric[:, None, :-1]) @ tangents
            pending = pending[is_active]
            barycentric, _ = _project_origin(corners[is_active])
        return nearest, distances


def sample_facets(facets: Simplices, target_count: int) -> tuple[Floats, Indices, Floats, Floats]:
    """Return a quadrature rule of about `target_count` points, with at least one in each facet.

    Returns:
        The points, the index of the facet of each, the unit normals and the weights.
    """
    measures = facets.compute_measures()
    counts_per_axis = (target_count * measures / measures.sum()) ** (1 / facets.dimension)
    # Few distinct counts keep the number of rules small, and Gauss nodes are slow to compute in their thousands.
    counts_per_axis = np.rint(2 ** (np.rint(2 * np.log2(np.clip(counts_per_axis, 1, 256))) / 2)).astype(int)
    parts = []
    for count in np.unique(counts_per_axis).tolist():
        indices = np.flatnonzero(counts_per_axis == count)
        points, weights = facets[indices].build_quadrature(count)
        weights *= (measures[indices] / weights.sum(axis=1))[:, None]
        normals = compute_normals(facets[indices].compute_tangents(build_simplex_rule(facets.dimension, count)[0]))
        shape = (weights.size, -1)
        parts.append((points.reshape(shape), indices.repeat(weights.shape[1]), normals.reshape(shape), weights.ravel()))
    points, indices, normals, weights = map(np.concatenate, zip(*parts, strict=True))
    return points, indices, normals, weights


def _append_last_coordinate(reference_coordinates: Floats, total: float) -> Floats:
    return np.column_stack([reference_coordinates, total - reference_coordinates.sum(axis=1)])


def _project_origin(corners: Floats) -> tuple[Floats, Floats]:
    """Return the barycentric point of each straight segment or triangle that is nearest the origin, and its distance.

    `corners` has shape (simplices, 2, 2) or (simplices, 3, 3).
    """
    corner_count = corners.shape[1]
    candidates = []
    with np.errstate(all="ignore"):
        for start, end in itertools.combinations(range(corner_count), 2):
            edges = corners[:, end] - corners[:, start]
            barycentric = np.zeros(corners.shape[:2])
            barycentric[:, end] = np.clip(-np.vecdot(corners[:, start], edges) / np.vecdot(edges, edges), 0, 1)
            barycentric[:, start] = 1 - barycentric[:, end]
            candidates.append(barycentric)
        if corner_count == 3:
            normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
            opposite_edges = corners[:, [2, 0, 1]] - corners[:, [1, 2, 0]]
            areas = np.vecdot(np.cross(corners[:, [1, 2, 0]], opposite_edges), normals[:, None])
            # A projection outside the triangle is clamped to a point inside it, which one of the edges then beats.
            areas = np.maximum(areas, 0)
            candidates.append(areas / areas.sum(axis=1, keepdims=True))
    stacked = np.stack(candidates, axis=1)
    distances = np.nan_to_num(np.linalg.norm(stacked @ corners, axis=2), nan=np.inf)
    selected = np.arange(len(corners)), distances.argmin(axis=1)
    return stacked[selected], distances[selected]
