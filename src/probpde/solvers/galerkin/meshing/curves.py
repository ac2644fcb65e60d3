"""Line segments and elliptic arcs in a plane, and the subcurves into which they cut each other."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from probpde.numerics.arrays import Floats

# A Fourier coefficient below this fraction of the largest is rounding error.
_COEFFICIENT_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class Segment:
    """The points origin + t·direction for t from 0 to 1."""

    origin: Floats
    direction: Floats

    def evaluate(self, parameters: Floats) -> Floats:
        return self.origin + parameters[..., None] * self.direction

    def compute_tangents(self, parameters: Floats) -> Floats:
        return np.broadcast_to(self.direction, (*parameters.shape, 2))

    def find_parameters(self, points: Floats) -> Floats:
        """Return the parameter of the nearest point of the segment to each of `points`."""
        return np.clip((points - self.origin) @ self.direction / (self.direction @ self.direction), 0, 1)


@dataclass(frozen=True, eq=False)
class Ellipse:
    """The points centre + (cos t, sin t) @ semi_axes. The semi-axes need not be orthogonal."""

    centre: Floats
    semi_axes: Floats

    def evaluate(self, parameters: Floats) -> Floats:
        return self.centre + np.stack([np.cos(parameters), np.sin(parameters)], axis=-1) @ self.semi_axes

    def compute_tangents(self, parameters: Floats) -> Floats:
        return self.evaluate(parameters + math.pi / 2) - self.centre

    def find_parameters(self, points: Floats) -> Floats:
        """Return the parameter, from −π to π, of the ray from the centre through each of `points`."""
        return np.angle(self.to_unit_circle(points))

    def to_unit_circle(self, points: Floats) -> Floats:
        """Return `points` as complex numbers, in the frame in which the ellipse is the unit circle."""
        return (points - self.centre) @ np.linalg.inv(self.semi_axes) @ [1, 1j]


type Curve = Segment | Ellipse


class Subcurve(NamedTuple):
    """The part of `curve` between two vertices of an arrangement."""

    curve: Curve
    start: float
    stop: float
    start_vertex: int
    stop_vertex: int


def build_arrangement(curves: Sequence[Curve], other_points: Floats, tolerance: float) -> tuple[Floats, list[Subcurve]]:
    """Cut `curves` at their intersections, and at those of `other_points` that lie on them.

    Args:
        curves: Where two coincide within `tolerance`, the earlier one is kept.
        other_points: Shape (points, 2).
        tolerance: The distance within which points are merged, and curves touch.

    Returns:
        The vertices, with shape (vertices, 2), and the distinct subcurves, in order along each curve.
    """
    segments = [curve for curve in curves if isinstance(curve, Segment)]
    ellipses = [curve for curve in curves if isinstance(curve, Ellipse)]
    origins = np.array([segment.origin for segment in segments])
    directions = np.array([segment.direction for segment in segments])
    candidates = [np.stack([origins, origins + directions], axis=1).reshape(-1, 2), other_points]
    candidates += [_intersect_ellipse_with_segments(ellipse, origins, directions, tolerance) for ellipse in ellipses]
    candidates += [_intersect_ellipses(*pair, tolerance) for pair in itertools.combinations(ellipses, 2)]
    candidates.append(_intersect_segments(origins, directions, tolerance))
    candidates += [ellipse.evaluate(np.zeros(1)) for ellipse in ellipses]
    vertices = np.vstack(candidates)
    vertices = np.delete(vertices, KDTree(vertices).query_pairs(2 * tolerance, output_type="ndarray")[:, 1], axis=0)

    subcurves = []
    midpoints: dict[frozenset[int], list[Floats]] = {}
    for curve in curves:
        parameters = curve.find_parameters(vertices)
        rows = np.flatnonzero(np.linalg.norm(curve.evaluate(parameters) - vertices, axis=1) <= 2 * tolerance)
        stations = sorted(zip(parameters[rows].tolist(), rows.tolist(), strict=True))
        if isinstance(curve, Ellipse) and stations:
            stations.append((stations[0][0] + math.tau, stations[0][1]))
        for (start, start_vertex), (stop, stop_vertex) in itertools.pairwise(stations):
            midpoint = curve.evaluate(np.array((start + stop) / 2))
            others = midpoints.setdefault(frozenset((start_vertex, stop_vertex)), [])
            if all(np.linalg.norm(midpoint - other) > 4 * tolerance for other in others):
                others.append(midpoint)
                subcurves.append(Subcurve(curve, start, stop, start_vertex, stop_vertex))
    return vertices, subcurves


def cross_vectors(first: Floats, second: Floats) -> Floats:
    """Return the scalar cross products of plane vectors."""
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def _intersect_segments(origins: Floats, directions: Floats, tolerance: float) -> Floats:
    """Return the points at which two segments cross. Those that only touch or overlap do so at an end of one."""
    import shapely

    lines = shapely.linestrings(np.stack([origins, origins + directions], axis=1))
    first, second = shapely.STRtree(lines).query(lines, predicate="crosses")
    first, second = first[first < second], second[first < second]
    order = np.lexsort((second, first))
    first, second = first[order], second[order]
    areas = cross_vectors(directions[first], directions[second])
    lengths = np.linalg.norm(directions, axis=1)
    is_transversal = np.abs(areas) > 2 * tolerance * np.maximum(lengths[first], lengths[second])
    first, second, areas = first[is_transversal], second[is_transversal], areas[is_transversal]
    fractions = cross_vectors(origins[second] - origins[first], directions[second]) / areas
    return origins[first] + fractions[:, None] * directions[first]


def _intersect_ellipse_with_segments(ellipse: Ellipse, origins: Floats, directions: Floats, tolerance: float) -> Floats:
    starts = ellipse.to_unit_circle(origins)
    steps = ellipse.to_unit_circle(origins + directions) - starts
    nearest_fractions = -(starts / steps).real
    nearest = starts + nearest_fractions * steps
    nearest_points = origins + nearest_fractions[:, None] * directions
    is_tangent = np.linalg.norm(ellipse.evaluate(np.angle(nearest)) - nearest_points, axis=1) <= tolerance
    half_chords = np.where(is_tangent, 0, np.sqrt(np.maximum(1 - np.abs(nearest) ** 2, 0)) / np.abs(steps))
    fractions = nearest_fractions + np.outer([-1, 1], half_chords)
    is_hit = (is_tangent | (half_chords > 0)) & (fractions >= 0) & (fractions <= 1)
    return (origins + fractions[..., None] * directions)[is_hit]


def _intersect_ellipses(first: Ellipse, second: Ellipse, tolerance: float) -> Floats:
    if np.linalg.norm(first.centre - second.centre) > np.linalg.norm(first.semi_axes) + np.linalg.norm(
        second.semi_axes
    ):
        return np.empty((0, 2))
    # Along the first, the second's implicit equation is a trigonometric polynomial of degree 2.
    frequencies = np.arange(2, -3, -1)
    samples = np.abs(second.to_unit_circle(first.evaluate(math.tau * np.arange(5) / 5))) ** 2 - 1
    coefficients = np.fft.fft(samples)[frequencies]
    coefficients[np.abs(coefficients) < _COEFFICIENT_TOLERANCE * (1 + np.abs(coefficients).max())] = 0

    def find_common_points(polynomial: Floats) -> tuple[Floats, Floats]:
        angles = np.angle(np.roots(np.trim_zeros(polynomial))).astype(float)
        points = first.evaluate(angles)
        is_common = np.linalg.norm(second.evaluate(second.find_parameters(points)) - points, axis=1) <= tolerance
        return angles[is_common], points[is_common]

    # Rounding splits a double root into two, so a tangent point is taken from the derivative instead.
    tangent_angles, tangent_points = find_common_points(coefficients * frequencies)
    angles, points = find_common_points(coefficients)
    half_differences = np.angle(np.exp(1j * (angles[:, None] - tangent_angles))) / 2
    between = first.evaluate(tangent_angles + half_differences)
    is_split = np.linalg.norm(second.evaluate(second.find_parameters(between)) - between, axis=-1) <= tolerance
    return np.vstack([tangent_points, points[~is_split.any(axis=1)]])
