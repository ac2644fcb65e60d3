"""Shapes for outlines and holes: containment, distance to the surface, and surface quadrature."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.polynomial.legendre import leggauss

from probpde.errors import InputError
from probpde.numerics.arrays import Floats, Indices, Mask

if TYPE_CHECKING:
    from probpde.model.geometry.meshed_shapes import Face, Solid

# A polygon is degenerate if its area is below this fraction of its perimeter times its largest coordinate.
# The threshold is not zero because decimal coordinates are rarely exactly collinear.
_MIN_RELATIVE_AREA = 1e-14


@dataclass(frozen=True)
class SurfaceQuadrature:
    """A quadrature rule on the surface of a shape.

    Attributes:
        points: Shape (points, dimension).
        normals: Unit normals that point out of the shape, with shape (points, dimension).
        areas: The weights, which sum to the measure of the surface, with shape (points,).
    """

    points: Floats
    normals: Floats
    areas: Floats


class AbstractShape(ABC):
    """A region of space. Every argument `points` has shape (points, dimension)."""

    regions: tuple[Solid | Face, ...] = ()
    """The solids and faces that its file names."""

    def with_regions(self, regions: tuple[Solid | Face, ...]) -> Self:
        shape = copy.copy(self)
        # Most shapes are frozen dataclasses.
        object.__setattr__(shape, "regions", regions)
        return shape

    @property
    def geometry_error(self) -> float:
        """The largest distance between its surface and the one that it approximates."""
        return 0.0

    @property
    def dimension(self) -> int:
        return len(self.bounds[0])

    @property
    @abstractmethod
    def bounds(self) -> tuple[Floats, Floats]:
        """The lower and upper corners of the bounding box."""

    @abstractmethod
    def contains(self, points: Floats) -> Mask:
        """Return whether each point is strictly inside, with no tolerance."""

    @abstractmethod
    def find_nearest_surface(self, points: Floats) -> tuple[Floats, Floats]:
        """Return each point's unsigned distance to the surface, and the outward unit normal of the nearest face."""

    @abstractmethod
    def sample_surface(self, target_count: int) -> SurfaceQuadrature:
        """Return about `target_count` points, distributed by area, with at least one in the interior of every face."""


@dataclass(frozen=True, eq=False)
class Ball(AbstractShape):
    """An interval, a disc or a solid sphere."""

    centre: Sequence[float] | Floats
    radius: float

    def __post_init__(self) -> None:
        if not 1 <= len(self.centre) <= 3 or not np.isfinite(self.centre).all():
            raise InputError("the centre of a ball needs one finite number for each of 1, 2 or 3 coordinates")
        if not 0 < self.radius < np.inf:
            raise InputError(f"the radius of a ball must be positive and finite, but it is {self.radius:g}")

    @property
    def bounds(self) -> tuple[Floats, Floats]:
        centre = np.asarray(self.centre, dtype=float)
        return centre - self.radius, centre + self.radius

    def contains(self, points: Floats) -> Mask:
        return np.linalg.norm(points - np.asarray(self.centre), axis=1) < self.radius

    def find_nearest_surface(self, points: Floats) -> tuple[Floats, Floats]:
        offsets = points - np.asarray(self.centre, dtype=float)
        radii = np.linalg.norm(offsets, axis=1)
        is_centre = radii == 0
        offsets[is_centre, 0] = 1.0  # At the centre, every direction is a valid normal.
        normals = offsets / np.where(is_centre, 1.0, radii)[:, None]
        return np.abs(radii - self.radius), normals

    def sample_surface(self, target_count: int) -> SurfaceQuadrature:
        weights: Floats
        if self.dimension == 1:
            normals = np.array([[-1.0], [1.0]])
            weights = np.ones(2)
        elif self.dimension == 2:
            normals, weights = _sample_unit_circle(max(target_count, 8))
        else:
            normals, weights = _sample_unit_sphere(target_count)
        points = np.asarray(self.centre) + self.radius * normals
        return SurfaceQuadrature(points, normals, weights * self.radius ** (self.dimension - 1))


@dataclass(frozen=True, eq=False)
class Polygons(AbstractShape):
    """A valid shapely `Polygon` or `MultiPolygon`, which may have interior rings."""

    geometry: Any

    @property
    def bounds(self) -> tuple[Floats, Floats]:
        return np.array(self.geometry.bounds[:2]), np.array(self.geometry.bounds[2:])

    def contains(self, points: Floats) -> Mask:
        import shapely

        shapely.prepare(self.geometry)  # Pickling discards the spatial index, and a repeated call costs nothing.
        return shapely.contains_xy(self.geometry, points[:, 0], points[:, 1])

    def find_nearest_surface(self, points: Floats) -> tuple[Floats, Floats]:
        import shapely

        nearest_edges = self.edges[self._edge_tree.nearest(shapely.points(points))]
        starts = nearest_edges[:, 0]
        edge_vectors = nearest_edges[:, 1] - starts
        return compute_segment_distances(points - starts, edge_vectors), _compute_right_normals(edge_vectors)

    def sample_surface(self, target_count: int) -> SurfaceQuadrature:
        starts = self.edges[:, 0]
        edge_vectors = self.edges[:, 1] - starts
        lengths = np.linalg.norm(edge_vectors, axis=1)
        # Each panel has two Gauss points. An edge that is too short for a panel has only its midpoint.
        panel_counts = np.rint(target_count / 2 * lengths / lengths.sum()).astype(int)
        point_counts = np.maximum(2 * panel_counts, 1)
        edge_indices, ranks = expand_ragged_range(point_counts)
        gauss_nodes = 0.5 + (ranks % 2 - 0.5) / np.sqrt(3)
        panel_fractions = np.where(panel_counts[edge_indices] > 0, gauss_nodes, 0.5)
        edge_panel_counts = np.maximum(panel_counts[edge_indices], 1)
        edge_fractions = (ranks // 2 + panel_fractions) / edge_panel_counts
        points = starts[edge_indices] + edge_fractions[:, None] * edge_vectors[edge_indices]
        normals = _compute_right_normals(edge_vectors)[edge_indices]
        return SurfaceQuadrature(points, normals, (lengths / point_counts)[edge_indices])

    @cached_property
    def edges(self) -> Floats:
        """The start and end of each edge, with shape (edges, 2, 2). The interior is on the left of each."""
        import shapely

        ring_edges = []
        for part in shapely.get_parts(self.geometry):
            for ring_index, ring in enumerate(shapely.get_rings(part)):
                vertices = shapely.get_coordinates(ring)
                is_exterior = ring_index == 0
                if ring.is_ccw != is_exterior:
                    vertices = vertices[::-1]
                has_length = np.diff(vertices, axis=0).any(axis=1)
                ring_edges.append(np.stack([vertices[:-1], vertices[1:]], axis=1)[has_length])
        return np.concatenate(ring_edges)

    @cached_property
    def _edge_tree(self) -> Any:
        import shapely

        return shapely.STRtree(shapely.linestrings(self.edges))


@dataclass(frozen=True, eq=False)
class Prism(AbstractShape):
    """`base` extruded along additional coordinates, without end caps.

    `lower` and `upper` contain only the additional coordinates, and limit only `bounds` and `sample_surface`.
    """

    base: AbstractShape
    lower: Sequence[float] | Floats
    upper: Sequence[float] | Floats

    @property
    def bounds(self) -> tuple[Floats, Floats]:
        base_lower, base_upper = self.base.bounds
        return np.append(base_lower, self.lower), np.append(base_upper, self.upper)

    def contains(self, points: Floats) -> Mask:
        return self.base.contains(points[:, : self.base.dimension])

    def find_nearest_surface(self, points: Floats) -> tuple[Floats, Floats]:
        distances, normals = self.base.find_nearest_surface(points[:, : self.base.dimension])
        return distances, np.pad(normals, ((0, 0), (0, len(self.lower))))

    def sample_surface(self, target_count: int) -> SurfaceQuadrature:
        lengths = np.subtract(self.upper, self.lower)
        total_area = self.base.sample_surface(1).areas.sum() * lengths.prod()
        spacing = (total_area / max(target_count, 1)) ** (1 / (self.dimension - 1))
        # The upper limit reserves enough points for the perimeter of a slender prism.
        counts = np.clip(np.rint(lengths / spacing), 2, max(2, target_count // 8)).astype(int)
        quadrature = self.base.sample_surface(round(target_count / counts.prod()))
        for start, length, count in zip(self.lower, lengths, counts, strict=True):
            quadrature = _extrude_quadrature(quadrature, start, length, count)
        return quadrature


def build_polygon(vertices: Sequence[Sequence[float]] | Floats) -> Polygons:
    """Return the polygon with `vertices`, of shape (vertices, 2), which may be in either orientation."""
    import shapely

    if any(len(vertex) != 2 for vertex in vertices) or not np.isfinite(vertices).all():
        raise InputError("each vertex of a polygon needs two finite numbers, as in [[0, 0], [1, 0], [0, 1]]")
    distinct_count = len(np.unique(vertices, axis=0))
    if distinct_count < 3:
        raise InputError(f"a polygon needs at least 3 different points, but this one has {distinct_count}")
    geometry = shapely.Polygon(vertices)
    # The convex hull is used because the signed areas of a self-intersecting polygon can cancel.
    if geometry.convex_hull.area <= _MIN_RELATIVE_AREA * geometry.length * np.abs(vertices).max():
        raise InputError("the polygon has zero area, because its points lie on one line; check the coordinates")
    validate_polygon(geometry)
    return Polygons(geometry)


def validate_polygon(geometry: Any) -> None:
    """Raise `InputError` if the interior of the shapely polygon `geometry` is ambiguous."""
    import shapely

    if geometry.is_valid:
        return
    reason, _, point_text = shapely.is_valid_reason(geometry).rstrip("]").partition("[")
    cause = "crosses or touches itself" if "self-intersection" in reason.lower() else f"is invalid ({reason.lower()})"
    location = ", ".join(f"{float(coordinate):.10g}" for coordinate in point_text.split()[:2])
    raise InputError(f"the polygon {cause} at ({location}); list the vertices of each ring in order along its edge")


def compute_segment_distances(offsets: Floats, segment_vectors: Floats) -> Floats:
    """Return the distance from points to segments.

    Args:
        offsets: Each point relative to the start of its segment, with shape (..., dimension).
        segment_vectors: The end of each segment relative to its start, with the same shape.
    """
    projections = np.vecdot(offsets, segment_vectors) / np.vecdot(segment_vectors, segment_vectors)
    fractions = np.clip(projections, 0, 1)
    return np.linalg.norm(offsets - fractions[..., None] * segment_vectors, axis=-1)


def expand_ragged_range(counts: Indices) -> tuple[Indices, Indices]:
    """Return every pair `(i, j)` with `j < counts[i]`, as two arrays."""
    rows = np.repeat(np.arange(len(counts)), counts)
    row_starts = np.cumsum(counts) - counts
    return rows, np.arange(len(rows)) - row_starts[rows]


def _sample_unit_circle(point_count: int) -> tuple[Floats, Floats]:
    """Return the points and weights of the midpoint rule."""
    angles = 2 * np.pi * (np.arange(point_count) + 0.5) / point_count
    points = np.column_stack([np.cos(angles), np.sin(angles)])
    return points, np.full(point_count, 2 * np.pi / point_count)


def _sample_unit_sphere(target_count: int) -> tuple[Floats, Floats]:
    """Return the points and weights of a Gauss rule in z times the midpoint rule in the azimuth."""
    ring_count = max(4, round((target_count / 2) ** 0.5))
    z, z_weights = leggauss(ring_count)
    circle_points, circle_weights = _sample_unit_circle(2 * ring_count)
    ring_radii = np.sqrt(1 - z**2)
    xy = np.kron(ring_radii[:, None], circle_points)
    points = np.column_stack([xy, np.repeat(z, len(circle_points))])
    return points, np.kron(z_weights, circle_weights)


def _extrude_quadrature(base: SurfaceQuadrature, start: float, length: float, node_count: int) -> SurfaceQuadrature:
    """Return the tensor product of `base` and a Gauss rule along one additional coordinate."""
    nodes, weights = leggauss(node_count)
    coordinates = np.tile(start + length * (nodes + 1) / 2, len(base.areas))
    points = np.column_stack([np.repeat(base.points, node_count, axis=0), coordinates])
    normals = np.column_stack([np.repeat(base.normals, node_count, axis=0), np.zeros(len(points))])
    return SurfaceQuadrature(points, normals, np.kron(base.areas, weights * length / 2))


def _compute_right_normals(edge_vectors: Floats) -> Floats:
    return edge_vectors[:, ::-1] * [1, -1] / np.linalg.norm(edge_vectors, axis=1, keepdims=True)
