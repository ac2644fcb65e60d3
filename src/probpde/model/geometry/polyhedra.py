"""A solid bounded by a closed triangle mesh.

Containment is the parity of ray crossings in double precision. Solvers test points about 1e-8 of the domain's width
from the surface, where a single-precision fast winding number is unreliable.
"""

from collections.abc import Iterator

import numpy as np
from scipy.spatial import KDTree

from probpde.errors import InputError
from probpde.model.geometry.shapes import (
    AbstractShape,
    SurfaceQuadrature,
    compute_segment_distances,
    expand_ragged_range,
)
from probpde.numerics.arrays import Floats, Indices, Mask, split_into_slices

# An orthonormal basis with which no mesh is likely to be aligned.
_RAY_BASIS = np.linalg.qr(np.sqrt([[2, 3, 5], [7, 13, 11], [53, 19, 17]]))[0]
_RAY_DIRECTION = _RAY_BASIS[:, 0]
_PROJECTION_BASIS = _RAY_BASIS[:, 1:]
# As fractions of the bounding box's diagonal:
_EXACT_DISTANCE_RANGE = 1e-4  # Within this distance of the surface, `find_nearest_surface` is exact.
_EDGE_TOLERANCE = 1e-14  # A ray within this distance of a face's edge may start on that face.
# Farther from the surface, the candidates are the faces of the nearest few of these sample points.
_SAMPLE_COUNT = 5000
_NEAREST_SAMPLE_COUNT = 8
_CHUNK_SIZE = 1000
_NEXT_VERTEX = [1, 2, 0]


class Polyhedron(AbstractShape):
    """The interior of a closed triangle mesh, which may have cavities and several components.

    A point is inside if a ray from it crosses the surface an odd number of times, so components must not overlap.
    Far from the surface, `find_nearest_surface` may select a face that is slightly farther than the nearest.

    Attributes:
        face_vertices: The vertices of each face, with shape (faces, 3, 3).
    """

    def __init__(self, vertices: Floats, triangles: Indices) -> None:
        """Validate the mesh, and orient its normals outwards.

        Args:
            vertices: Shape (vertices, 3). Coincident vertices are merged.
            triangles: Vertex indices in either orientation, with shape (triangles, 3). Duplicates cancel in pairs.
        """
        vertices = np.asarray(vertices, dtype=float)
        triangles = cancel_duplicate_faces(merge_coincident_vertices(vertices)[triangles])
        _validate_closed_surface(vertices, triangles)
        corners = vertices[triangles]
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        areas = np.linalg.norm(normals, axis=1) / 2
        has_area = areas > 0
        if not has_area.any():
            raise InputError("the surface encloses no volume; export the whole solid, with each face once")
        self.face_vertices = corners[has_area]
        self._areas = areas[has_area]
        self._normals = normals[has_area] / (2 * self._areas[:, None])
        self._lower = self.face_vertices.min(axis=(0, 1))
        self._upper = self.face_vertices.max(axis=(0, 1))
        self._diagonal = float(np.linalg.norm(self._upper - self._lower))
        self._projected_faces = self._project_points(vertices)[triangles[has_area]]
        self._grid = _TriangleGrid(self._projected_faces, margin=_EXACT_DISTANCE_RANGE * self._diagonal)

        ray_enters_solid, _ = self._cast_rays(self.face_vertices.mean(axis=1), from_centroids=True)
        is_inward = ray_enters_solid == (self._normals @ _RAY_DIRECTION > 0)
        self._normals[is_inward] *= -1

        sample_points, self._sample_faces, _ = self._sample_faces_by_area(_SAMPLE_COUNT)
        # With nodes shrunk to fit a surface, queries from distant points are several times slower.
        self._sample_tree = KDTree(sample_points, compact_nodes=False, balanced_tree=False)

    @property
    def bounds(self) -> tuple[Floats, Floats]:
        return self._lower.copy(), self._upper.copy()

    def contains(self, points: Floats) -> Mask:
        is_odd, is_on_surface = self._cast_rays(points)
        return is_odd & ~is_on_surface

    def find_nearest_surface(self, points: Floats) -> tuple[Floats, Floats]:
        distances = np.empty(len(points))
        normals = np.empty((len(points), 3))
        for chunk, grid_rows, grid_faces in self._grid.iterate_candidates(self._project_points(points)):
            chunk_points = points[chunk]
            # The grid lists every face that is very near. The sample points give candidates at larger distances.
            plane_distances = self._compute_plane_distances(chunk_points[grid_rows], grid_faces)
            is_near = np.abs(plane_distances) <= _EXACT_DISTANCE_RANGE * self._diagonal
            _, sample_indices = self._sample_tree.query(chunk_points, k=_NEAREST_SAMPLE_COUNT)
            rows = np.append(grid_rows[is_near], np.indices(sample_indices.shape)[0])
            faces = np.append(grid_faces[is_near], self._sample_faces[sample_indices])
            face_distances = self._compute_face_distances(chunk_points[rows], faces)
            permutation = np.lexsort((face_distances, rows))
            _, row_starts = np.unique(rows[permutation], return_index=True)
            nearest_indices = permutation[row_starts]
            distances[chunk] = face_distances[nearest_indices]
            nearest_faces = faces[nearest_indices]
            normals[chunk] = self._normals[nearest_faces]
        return distances, normals

    def sample_surface(self, target_count: int) -> SurfaceQuadrature:
        points, faces, areas = self._sample_faces_by_area(target_count)
        return SurfaceQuadrature(points, self._normals[faces], areas)

    def _sample_faces_by_area(self, target_count: int) -> tuple[Floats, Indices, Floats]:
        """Return the points, face indices and weights of a quadrature rule.

        Large faces are bisected into triangles of similar area, each with a three-point rule of degree 2.
        A small face has only its centroid.
        """
        target_counts = target_count * self._areas / self._areas.sum()
        bisection_counts = np.maximum(np.rint(np.log2(target_counts / 3)), 0)
        small_faces = np.flatnonzero(target_counts < 2)
        parent_faces = np.flatnonzero(target_counts >= 2)
        triangles = self.face_vertices[parent_faces]
        for depth in range(int(bisection_counts.max())):
            is_split = bisection_counts[parent_faces] > depth
            triangles = np.concatenate([triangles[~is_split], *_bisect_triangles(triangles[is_split])])
            parent_faces = np.concatenate([parent_faces[~is_split], parent_faces[is_split], parent_faces[is_split]])
        triangle_points = (triangles + triangles.mean(axis=1, keepdims=True)).reshape(-1, 3) / 2
        points = np.concatenate([triangle_points, self.face_vertices[small_faces].mean(axis=1)])
        faces = np.append(np.repeat(parent_faces, 3), small_faces)
        weights = (self._areas / np.bincount(faces))[faces]
        return points, faces, weights

    def _cast_rays(self, points: Floats, *, from_centroids: bool = False) -> tuple[Mask, Mask]:
        """Cast a ray from each point in `_RAY_DIRECTION`.

        Args:
            points: Shape (points, 3).
            from_centroids: Whether point i is the centroid of face i, which its ray then ignores.

        Returns:
            Whether each ray crosses an odd number of faces, and whether it starts on a face.
        """
        is_odd = np.zeros(len(points), dtype=bool)
        is_on_surface = np.zeros(len(points), dtype=bool)
        projected_points = self._project_points(points)
        for chunk, chunk_rows, faces in self._grid.iterate_candidates(projected_points):
            rows = chunk_rows + chunk.start
            is_hit, is_touched = _test_origin_in_triangles(
                self._projected_faces[faces] - projected_points[rows, None], _EDGE_TOLERANCE * self._diagonal
            )
            rows = rows[is_touched]
            faces = faces[is_touched]
            plane_distances = self._compute_plane_distances(points[rows], faces)
            is_ahead = plane_distances * (self._normals[faces] @ _RAY_DIRECTION) < 0
            is_crossing = is_hit[is_touched] & is_ahead
            if from_centroids:
                is_crossing &= rows != faces
            np.logical_xor.at(is_odd, rows, is_crossing)
            is_on_surface[rows[plane_distances == 0]] = True
        return is_odd, is_on_surface

    def _project_points(self, points: Floats) -> Floats:
        """Return coordinates in the plane that is normal to the rays, with shape (points, 2)."""
        return (points - self._lower) @ _PROJECTION_BASIS

    def _compute_plane_distances(self, points: Floats, faces: Indices) -> Floats:
        """Return the signed distance from each point to the plane of its face."""
        return np.vecdot(points - self.face_vertices[faces, 0], self._normals[faces])

    def _compute_face_distances(self, points: Floats, faces: Indices) -> Floats:
        corners = self.face_vertices[faces]
        offsets = points[:, None] - corners
        edge_vectors = corners[:, _NEXT_VERTEX] - corners
        edge_sides = np.vecdot(np.cross(edge_vectors, offsets), self._normals[faces, None])
        projects_onto_face = (edge_sides > 0).all(axis=1) | (edge_sides < 0).all(axis=1)
        plane_distances = np.abs(self._compute_plane_distances(points, faces))
        edge_distances = compute_segment_distances(offsets, edge_vectors).min(axis=1)
        return np.where(projects_onto_face, plane_distances, edge_distances)


class _TriangleGrid:
    """A spatial index of plane triangles: a tensor grid that lists, for each cell, those within `margin` of it."""

    def __init__(self, triangles: Floats, *, margin: float) -> None:
        """Index `triangles`, which has shape (triangles, 3, 2)."""
        # Quantiles put more grid lines where the mesh is fine.
        probabilities = np.linspace(0, 1, int(len(triangles) ** 0.5) + 2)
        self._x_lines, self._y_lines = np.quantile(triangles.reshape(-1, 2), probabilities, axis=0).T
        y = triangles[..., 1]
        triangle_indices, rows = _find_overlapping_cells(self._y_lines, y.min(axis=1), y.max(axis=1), margin)
        # Each triangle is clipped to each row, because the bounding box of a long sliver would cover most of the grid.
        min_x, max_x = self._clip_to_rows(triangles[triangle_indices], rows, margin)
        clipped_indices, columns = _find_overlapping_cells(self._x_lines, min_x, max_x, margin)
        cells = rows[clipped_indices] * len(self._x_lines) + columns
        # The lists are stored in compressed sparse row form.
        self._triangle_indices = triangle_indices[clipped_indices[np.argsort(cells)]]
        counts = np.bincount(cells, minlength=len(self._x_lines) ** 2)
        self._cell_starts = np.append(0, np.cumsum(counts))

    def _clip_to_rows(self, triangles: Floats, rows: Indices, margin: float) -> tuple[Floats, Floats]:
        """Return the minimum and maximum x of the part of each triangle that is within `margin` of its grid row."""
        x, y = triangles.T
        edge_dx = x[_NEXT_VERTEX] - x
        edge_dy = y[_NEXT_VERTEX] - y
        row_limits = np.stack([self._y_lines[rows] - margin, self._y_lines[rows + 1] + margin])[:, None]
        fractions = (row_limits - y) / np.where(edge_dy == 0, 1e-9 * margin, edge_dy)
        is_in_row = (fractions.max(axis=0) >= 0) & (fractions.min(axis=0) <= 1)
        clipped_x = x + edge_dx * np.clip(fractions, 0, 1)
        min_x = clipped_x.min(axis=(0, 1), where=is_in_row, initial=self._x_lines[-1])
        max_x = clipped_x.max(axis=(0, 1), where=is_in_row, initial=self._x_lines[0])
        return min_x, max_x

    def iterate_candidates(self, points: Floats) -> Iterator[tuple[slice, Indices, Indices]]:
        """Yield each chunk of `points`, with the pairs of a row in the chunk and a triangle in that point's cell."""
        grid_rows = _locate_cells(self._y_lines, points[:, 1])
        grid_columns = _locate_cells(self._x_lines, points[:, 0])
        cells = grid_rows * len(self._x_lines) + grid_columns
        for chunk in split_into_slices(len(points), _CHUNK_SIZE):
            starts = self._cell_starts[cells[chunk]]
            rows, ranks = expand_ragged_range(self._cell_starts[cells[chunk] + 1] - starts)
            entry_indices = starts[rows] + ranks
            yield chunk, rows, self._triangle_indices[entry_indices]


def merge_coincident_vertices(vertices: Floats) -> Indices:
    """Return, for each vertex, the index of the first vertex that coincides with it up to rounding error."""
    max_width = np.ptp(vertices, axis=0).max() or 1.0
    quantised = np.rint((vertices - vertices[0]) * 2.0**36 / max_width)
    _, first_indices, inverse = np.unique(quantised, axis=0, return_index=True, return_inverse=True)
    return first_indices[inverse.ravel()]


def cancel_duplicate_faces(faces: Indices) -> Indices:
    """Return the rows of `faces` that remain after rows with the same set of vertices cancel in pairs."""
    _, first_indices, counts = np.unique(np.sort(faces, axis=1), axis=0, return_index=True, return_counts=True)
    return faces[first_indices[counts % 2 == 1]]


def _validate_closed_surface(vertices: Floats, triangles: Indices) -> None:
    edges = triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)
    open_edges = cancel_duplicate_faces(edges[edges[:, 0] != edges[:, 1]])
    if len(open_edges):
        midpoint = vertices[open_edges[0]].mean(axis=0)
        location = ", ".join(f"{coordinate:.10g}" for coordinate in midpoint)
        raise InputError(
            f"the surface is not closed: {len(open_edges)} edges lack a face on one side, such as the one at "
            f"({location}); fill the gaps, or export the solid as a watertight mesh"
        )


def _test_origin_in_triangles(triangles: Floats, tolerance: float) -> tuple[Mask, Mask]:
    """Return whether each of `triangles`, of shape (triangles, 3, 2), contains the origin.

    The first mask is watertight: the two faces at an edge compute bitwise the same result for it, so no ray passes
    between them. The second also includes the triangles that are within about `tolerance` of the origin.
    """
    x, y = triangles.T
    next_x = x[_NEXT_VERTEX]
    next_y = y[_NEXT_VERTEX]
    cross_products = x * next_y - y * next_x
    crosses_x_axis = (y > 0) != (next_y > 0)
    crosses_positive_x_axis = crosses_x_axis & (np.where(y > 0, -cross_products, cross_products) > 0)
    is_inside = crosses_positive_x_axis[0] ^ crosses_positive_x_axis[1] ^ crosses_positive_x_axis[2]
    margins = tolerance * (np.abs(next_x - x) + np.abs(next_y - y))
    is_near = (cross_products >= -margins).all(axis=0) | (cross_products <= margins).all(axis=0)
    return is_inside, is_inside | is_near


def _bisect_triangles(triangles: Floats) -> tuple[Floats, Floats]:
    """Return the two halves of each triangle, which is split at the midpoint of its longest edge."""
    longest_edges = np.linalg.norm(triangles[:, _NEXT_VERTEX] - triangles, axis=2).argmax(axis=1)
    rows = np.arange(len(triangles))
    start, end, apex = (triangles[rows, (longest_edges + shift) % 3] for shift in range(3))
    midpoint = (start + end) / 2
    return np.stack([start, midpoint, apex], axis=1), np.stack([midpoint, end, apex], axis=1)


def _locate_cells(grid_lines: Floats, coordinates: Floats) -> Indices:
    return np.searchsorted(grid_lines[1:-1], coordinates)


def _find_overlapping_cells(grid_lines: Floats, lower: Floats, upper: Floats, margin: float) -> tuple[Indices, Indices]:
    """Return every pair of an interval from `lower` to `upper` and a cell within `margin` of it, as two arrays."""
    first_cells = _locate_cells(grid_lines, lower - margin)
    last_cells = _locate_cells(grid_lines, upper + margin)
    interval_indices, ranks = expand_ragged_range(np.maximum(last_cells - first_cells + 1, 0))
    return interval_indices, first_cells[interval_indices] + ranks
