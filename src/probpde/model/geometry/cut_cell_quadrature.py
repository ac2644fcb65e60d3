"""Gauss quadrature on panels that may be cut by a discontinuity of the integrand or by the region's boundary."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from probpde.model.geometry.cells import Cells, build_tensor_points
from probpde.model.geometry.surface_charts import Chart
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.bisection import bisect_segments

type Labeller = Callable[[Floats], Indices]
"""Maps points to labels, which are constant wherever the integrand is smooth, and negative outside the region."""
type _ChartLabeller = Callable[[Indices, Floats], Indices]
"""A `Labeller` that takes patch indices and chart coordinates."""

# The unit coordinates, along each axis, at which a panel or a segment is probed.
_PROBE_COORDINATES = np.array([1e-6, 0.5, 1 - 1e-6])
_MAX_GRADING_PASSES = 80
_MAX_CROSSINGS_PER_SEGMENT = 5
# Relative to the target width: the size from which a panel is halved, and the size below which it counts as small.
_MAX_PANEL_SIZE = 1.2
_SMALL_PANEL_SIZE = 0.15
# By the dimension of the panels:
_GAUSS_ORDERS = {1: 3, 2: 2, 3: 2}  # Gauss points along each axis.
_STRIP_COUNTS = {2: 12, 3: 2}  # Strips along each transverse axis of a cut panel.
_BISECTION_COUNTS = {1: 32, 2: 22, 3: 14}
# The factors by which the points in a part of a cut panel are scaled about its centroid, in the order tried.
_CONTRACTION_FACTORS = (1, -1, 0.9, -0.9, 0.7, 0)


class _ChartQuadrature(NamedTuple):
    """A quadrature rule in chart coordinates, with one row for each point."""

    patch_indices: Indices
    coordinates: Floats
    weights: Floats


class _Subsegments(NamedTuple):
    """The parts of segments on which the label is constant and not negative, with one row for each part."""

    segment_indices: Indices
    starts: Floats
    ends: Floats
    labels: Indices


def grade_chart(chart: Chart, compute_widths: Callable[[Floats], Floats]) -> tuple[Chart, Mask]:
    """Halve the panels of `chart` until none is much larger than the local target width.

    Args:
        chart: The initial panels.
        compute_widths: Maps points in space to the target width along each axis, both of shape (points, dimension).

    Returns:
        The graded chart, and a mask of its panels that are far smaller than the target width.
    """
    panels = chart.panels
    finished_panels = []
    small_masks = []
    for pass_number in range(1, _MAX_GRADING_PASSES + 1):
        lengths = _measure_relative_lengths(chart, panels, compute_widths)
        sizes = lengths.max(axis=1)
        is_finished = (sizes < _MAX_PANEL_SIZE) | (pass_number == _MAX_GRADING_PASSES)
        finished_panels.append(panels[is_finished])
        small_masks.append(sizes[is_finished] < _SMALL_PANEL_SIZE)
        if is_finished.all():
            break
        panels = _halve_panels(panels[~is_finished], lengths[~is_finished].argmax(axis=1))
    return replace(chart, panels=Cells.concatenate(finished_panels)), np.concatenate(small_masks)


def _measure_relative_lengths(chart: Chart, panels: Cells, compute_widths: Callable[[Floats], Floats]) -> Floats:
    """Return the length of each panel along each chart axis in units of the target width, with shape (panels, axes)."""
    points, _ = chart.map_to_space(*_map_probe_points(panels))
    shape = (len(panels), -1, points.shape[1])
    target_widths = compute_widths(points).reshape(shape).min(axis=1)
    scaled_points = points.reshape(shape) / target_widths[:, None]
    probe_shape = (len(_PROBE_COORDINATES),) * panels.dimension
    scaled_points = scaled_points.reshape(len(panels), *probe_shape, -1)
    lengths = []
    for axis in range(panels.dimension):
        spans = np.ptp(scaled_points, axis=axis + 1)
        lengths.append(spans.reshape(len(panels), -1).max(axis=1))
    return np.column_stack(lengths)


def _halve_panels(panels: Cells, axes: Indices) -> Cells:
    """Return the two halves of each panel along its entry of `axes`."""
    is_split_axis = np.eye(panels.dimension, dtype=bool)[axes]
    upper_halves = replace(panels, lower=np.where(is_split_axis, panels.centres, panels.lower))
    lower_halves = replace(panels, upper=np.where(is_split_axis, panels.centres, panels.upper))
    return Cells.concatenate([upper_halves, lower_halves])


def build_gauss_quadrature(
    chart: Chart, labeller: Labeller, seed: int, is_small: Mask | None = None, *, randomise: bool = False
) -> tuple[Floats, Floats]:
    """Return a quadrature rule on the part of `chart` where the label is not negative.

    Args:
        chart: The panels.
        labeller: Identifies the subregions in which the integrand is smooth.
        seed: Rules with different seeds measure a cut panel on different lines, so their errors differ.
        is_small: The panels that get fewer points, so that a finely meshed shape stays cheap. Shape (panels,).
        randomise: Whether the points of every panel depend on `seed`, for an integrand that may have a kink anywhere.

    Returns:
        The points, with shape (points, dimension), and the weights, with shape (points,).
    """
    panels = chart.panels
    dimension = panels.dimension

    def label_chart_points(patch_indices: Indices, coordinates: Floats) -> Indices:
        return labeller(chart.map_to_space(patch_indices, coordinates)[0])

    if dimension == 0:
        points, weights = chart.map_to_space(panels.root_indices, panels.lower)
        is_inside = labeller(points) >= 0
        return points[is_inside], weights[is_inside]
    if randomise and dimension == 1:
        # Points on a line are cheap, so the error at a kink is reduced by uniform refinement.
        panels = panels.split().split().split()
        is_small = None
    if is_small is None:
        is_small = np.zeros(len(panels), dtype=bool)
    probe_labels = label_chart_points(*_map_probe_points(_enlarge_panels(panels))).reshape(len(panels), -1)
    is_cut = np.ptp(probe_labels, axis=1) > 0
    is_interior = ~is_cut & (probe_labels[:, 0] >= 0)
    parts = [
        _build_panel_quadrature(panels[is_interior & ~is_small], _GAUSS_ORDERS[dimension], seed if randomise else None),
        _build_panel_quadrature(panels[is_interior & is_small], 1 if dimension == 1 else 2),
    ]
    if is_cut.any() and dimension == 1:
        parts.append(_build_cut_interval_quadrature(label_chart_points, panels[is_cut]))
    elif is_cut.any():
        parts.append(_build_cut_panel_quadrature(label_chart_points, panels[is_cut], probe_labels[is_cut], seed))
    patch_indices, coordinates, weights = map(np.concatenate, zip(*parts, strict=True))
    points, jacobians = chart.map_to_space(patch_indices, coordinates)
    return points, weights * jacobians


def _enlarge_panels(panels: Cells) -> Cells:
    """Add a margin for probing: a curved surface can enter a panel between its probes, but is then detected outside."""
    margins = 0.1 * panels.widths if panels.dimension > 1 else 0.0
    lower = np.maximum(panels.lower - margins, panels.lower.min(axis=0))
    upper = np.minimum(panels.upper + margins, panels.upper.max(axis=0))
    return Cells(lower, upper, panels.root_indices)


def _map_unit_points(panels: Cells, unit_points: Floats) -> tuple[Indices, Floats]:
    """Map points from the unit box into every panel.

    Args:
        panels: The target panels.
        unit_points: Shape (points, dimension), or (panels, points, dimension) for different points in each panel.

    Returns:
        The patch indices, with shape (panels·points,), and chart coordinates, with shape (panels·points, dimension).
    """
    point_count, dimension = unit_points.shape[-2:]
    coordinates = panels.lower[:, None] + unit_points * panels.widths[:, None]
    return np.repeat(panels.root_indices, point_count), coordinates.reshape(-1, dimension)


def _map_probe_points(panels: Cells) -> tuple[Indices, Floats]:
    return _map_unit_points(panels, build_tensor_points([_PROBE_COORDINATES] * panels.dimension))


def _build_unit_interval_rule(order: int, skew: float = 0.0) -> tuple[Floats, Floats]:
    """Return Gauss nodes and weights on [0, 1]. A nonzero `skew` shifts the nodes and loses one degree of exactness."""
    coefficients = [0.0] * (order - 1) + [skew, 1.0]
    nodes = legendre.legroots(coefficients).real
    weights = np.linalg.inv(legendre.legvander(nodes, order - 1))[0]
    return (nodes + 1) / 2, weights


def _build_unit_box_rule(dimension: int, order: int, skew: float = 0.0) -> tuple[Floats, Floats]:
    nodes, node_weights = _build_unit_interval_rule(order, skew)
    points = build_tensor_points([nodes] * dimension)
    weights = build_tensor_points([node_weights] * dimension).prod(axis=1)
    if dimension < 3 or skew:
        return points, weights
    # Each point costs a stencil, and alternate corners integrate every term except xyz.
    is_selected = (points > 0.5).sum(axis=1) % 2 == 0
    return points[is_selected], 2 * weights[is_selected]


def _build_panel_quadrature(panels: Cells, order: int, seed: int | None = None) -> _ChartQuadrature:
    """Return a Gauss rule on uncut panels. With a `seed`, it is skewed, and reflected at random in each panel."""
    if seed is None:
        unit_points, unit_weights = _build_unit_box_rule(panels.dimension, order)
    else:
        generator = np.random.default_rng(seed)
        unit_points, unit_weights = _build_unit_box_rule(panels.dimension, order, generator.uniform(0.15, 0.6))
        is_reflected = generator.random(panels.lower.shape) >= 0.5
        unit_points = np.where(is_reflected[:, None], 1 - unit_points, unit_points)
    weights = np.outer(panels.volumes, unit_weights).ravel()
    return _ChartQuadrature(*_map_unit_points(panels, unit_points), weights)


def _split_segments(labeller: _ChartLabeller, patch_indices: Indices, starts: Floats, ends: Floats) -> _Subsegments:
    """Split segments wherever the label changes, and return the parts that are inside the region.

    Args:
        labeller: Labels points in chart coordinates.
        patch_indices: The patch of each segment, with shape (segments,).
        starts: Chart coordinates, with shape (segments, dimension).
        ends: The same shape as `starts`.
    """

    def interpolate_points(indices: Indices, fractions: Floats) -> Floats:
        return starts[indices] + fractions[:, None] * (ends - starts)[indices]

    def compute_labels(indices: Indices, fractions: Floats) -> Indices:
        return labeller(patch_indices[indices], interpolate_points(indices, fractions))

    def has_labels(indices: Indices, expected_labels: Indices, fractions: Floats) -> Mask:
        return compute_labels(indices, fractions) == expected_labels

    parts = []
    # The segments that have a remainder, and the fraction of each at which the remainder starts.
    indices: Indices = np.arange(len(starts))
    start_fractions = np.zeros(len(starts))
    for crossing_count in range(_MAX_CROSSINGS_PER_SEGMENT + 1):
        probe_fractions = start_fractions[:, None] + (1 - start_fractions[:, None]) * _PROBE_COORDINATES
        probe_labels = np.column_stack([compute_labels(indices, fractions) for fractions in probe_fractions.T])
        start_labels = probe_labels[:, 0]
        is_different = (probe_labels != start_labels[:, None]) & (crossing_count < _MAX_CROSSINGS_PER_SEGMENT)
        is_cut = is_different.any(axis=1)
        end_fractions = np.ones(len(indices))
        if is_cut.any():
            _, end_fractions[is_cut] = bisect_segments(
                partial(has_labels, indices[is_cut], start_labels[is_cut]),
                start_fractions[is_cut],
                probe_fractions[is_cut, is_different[is_cut].argmax(axis=1)],
                _BISECTION_COUNTS[starts.shape[1]],
            )
        is_inside = start_labels >= 0
        part_starts = interpolate_points(indices, start_fractions)
        part_ends = interpolate_points(indices, end_fractions)
        parts.append((indices[is_inside], part_starts[is_inside], part_ends[is_inside], start_labels[is_inside]))
        if not is_cut.any():
            break
        indices = indices[is_cut]
        start_fractions = end_fractions[is_cut]
    return _Subsegments(*map(np.concatenate, zip(*parts, strict=True)))


def _build_cut_interval_quadrature(labeller: _ChartLabeller, panels: Cells) -> _ChartQuadrature:
    parts = _split_segments(labeller, panels.root_indices, panels.lower, panels.upper)
    intervals = Cells(parts.starts, parts.ends, panels.root_indices[parts.segment_indices])
    return _build_panel_quadrature(intervals, _GAUSS_ORDERS[1])


def _build_cut_panel_quadrature(
    labeller: _ChartLabeller, panels: Cells, probe_labels: Indices, seed: int
) -> _ChartQuadrature:
    """Return a moment-fitted rule on cut panels of two or three dimensions.

    Many lines across the cutting surface give a fine rule on each part of a panel, where a part is the set of points
    with one label. The fine rule is then replaced by a few points with the same measure, centroid and covariance.

    Args:
        labeller: Labels points in chart coordinates.
        panels: The cut panels.
        probe_labels: The labels at the probe points, with shape (panels, probes).
        seed: Shifts the lines.
    """
    transverse_points, line_weights = _build_transverse_rule(panels.dimension, seed)
    line_count = len(line_weights)
    line_axes = _select_line_axes(probe_labels, panels.dimension)
    patch_indices, line_starts = _map_face_points(panels, transverse_points, line_axes, 0)
    _, line_ends = _map_face_points(panels, transverse_points, line_axes, 1)
    segments = _split_segments(labeller, patch_indices, line_starts, line_ends)
    if not len(segments.labels):
        return _ChartQuadrature(segments.segment_indices, segments.starts, np.zeros(0))

    # The fine rule has two Gauss points on each subsegment, in the unit coordinates of its panel.
    panel_indices, line_indices = np.divmod(segments.segment_indices, line_count)
    segment_panels = panels[panel_indices]
    segment_vectors = segments.ends - segments.starts
    unit_lengths = (segment_vectors / segment_panels.widths).sum(axis=1)
    fine_weights = np.tile(unit_lengths * line_weights[line_indices] / 2, 2)
    nodes, _ = _build_unit_interval_rule(2)
    fine_points = np.vstack(
        [(segments.starts + node * segment_vectors - segment_panels.lower) / segment_panels.widths for node in nodes]
    )

    segment_keys = np.column_stack([panel_indices, segments.labels])
    part_keys, segment_parts = np.unique(segment_keys, axis=0, return_inverse=True)
    part_panels = panels[part_keys[:, 0]]
    part_labels = part_keys[:, 1]
    part_indices = np.tile(segment_parts.ravel(), 2)
    measures, centroids, offsets = _fit_moments(fine_points, fine_weights, part_indices)
    point_count = offsets.shape[1]

    # Points that fall outside their part are contracted. If that fails, a point of the fine rule replaces them.
    _, first_point_indices = np.unique(part_indices, return_index=True)
    unit_points = np.repeat(fine_points[first_point_indices, None], point_count, axis=1)
    pending = np.arange(len(part_keys))
    for factor in _CONTRACTION_FACTORS:
        candidates = centroids[pending, None] + factor * offsets[pending]
        labels = labeller(*_map_unit_points(part_panels[pending], candidates)).reshape(len(pending), point_count)
        is_valid = (labels == part_labels[pending, None]).all(axis=1)
        unit_points[pending[is_valid]] = candidates[is_valid]
        pending = pending[~is_valid]
        if not len(pending):
            break
    weights = np.repeat(measures * part_panels.volumes / point_count, point_count)
    return _ChartQuadrature(*_map_unit_points(part_panels, unit_points), weights)


def _build_transverse_rule(dimension: int, seed: int) -> tuple[Floats, Floats]:
    """Return a composite Gauss rule on a face of the unit box: points of shape (lines, dimension − 1), and weights."""
    nodes, _ = _build_unit_interval_rule(2)
    edges = np.linspace(0, 1, _STRIP_COUNTS[dimension] + 1)
    # Multiples of the golden ratio give each seed a different distortion of the strips.
    edges += (seed * 0.618 % 1 - 0.5) * edges * (1 - edges)
    strip_widths = np.diff(edges)
    coordinates = (edges[:-1, None] + strip_widths[:, None] * nodes).ravel()
    weights = np.repeat(strip_widths / 2, 2)
    return build_tensor_points([coordinates] * (dimension - 1)), build_tensor_points([weights] * (dimension - 1)).prod(
        axis=1
    )


def _select_line_axes(probe_labels: Indices, dimension: int) -> Indices:
    """Return, for each panel, the axis along which the label changes most often."""
    panel_count = len(probe_labels)
    label_grids = probe_labels.reshape(panel_count, *[len(_PROBE_COORDINATES)] * dimension)
    change_counts = []
    for axis in range(dimension):
        is_change = np.diff(label_grids, axis=axis + 1) != 0
        change_counts.append(is_change.reshape(panel_count, -1).sum(axis=1))
    return np.argmax(change_counts, axis=0)


def _map_face_points(panels: Cells, face_points: Floats, normal_axes: Indices, side: int) -> tuple[Indices, Floats]:
    """Map `face_points` onto the lower (`side` 0) or upper (1) face of each panel along its entry of `normal_axes`."""
    points_by_axis = np.array([np.insert(face_points, axis, side, axis=1) for axis in range(panels.dimension)])
    return _map_unit_points(panels, points_by_axis[normal_axes])


def _fit_moments(points: Floats, weights: Floats, part_indices: Indices) -> tuple[Floats, Floats, Floats]:
    """Find a few equally weighted points with the centroid and covariance of each part of a quadrature rule.

    Args:
        points: Shape (points, dimension).
        weights: Shape (points,).
        part_indices: The part of each point, with shape (points,).

    Returns:
        The measures, with shape (parts,); the centroids, with shape (parts, dimension); and the offsets of the fitted
        points from the centroids, with shape (parts, fitted points, dimension).
    """
    measures = np.bincount(part_indices, weights) + 1e-300

    def compute_part_means(samples: Floats) -> Floats:
        means = np.zeros((len(measures), *samples.shape[1:]))
        np.add.at(means, part_indices, (samples.T * weights / measures[part_indices]).T)
        return means

    centroids = compute_part_means(points)
    deviations = points - centroids[part_indices]
    covariances = compute_part_means(deviations[:, :, None] * deviations[:, None])
    eigenvalues, eigenvectors = np.linalg.eigh(covariances)
    principal_sds = np.sqrt(np.abs(eigenvalues))
    covariance_factors = (eigenvectors * principal_sds[:, None]) @ eigenvectors.swapaxes(1, 2)
    gauss_points, _ = _build_unit_box_rule(points.shape[1], 2)
    return measures, centroids, np.sign(gauss_points - 0.5) @ covariance_factors
