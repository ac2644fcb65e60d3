"""The terminal text, the figures and the report of a sensor design."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.spatial import cKDTree

from probpde.io.outputs.manifest import Summary
from probpde.io.outputs.summary import get_quantities
from probpde.model.geometry.cells import build_tensor_points
from probpde.numerics.arrays import Floats
from probpde.planning.design.candidate_points import CandidatePoints, map_unit_coordinates
from probpde.planning.design.candidates import CandidateSet
from probpde.planning.design.result import DesignResult, compute_geometric_mean
from probpde.report import figures, page, text
from probpde.report.figures import BLUE, GREY, ORANGE, FigureFactory

_MAX_MAPS = 8
_MAX_NUMBERED_SENSORS = 20
_PIXELS_PER_AXIS = 240
# Values whose ratio exceeds this are drawn on a log scale.
_MAX_LINEAR_RATIO = 30
_GAIN_LABEL = "sd reduction"

_SENSORS_NOTE = (
    "The most informative sensors come first. The sd reduction is the factor by which a sensor and those above it "
    "divide the sds."
)
_SD_NOTE = (
    "Each sd is that of the model linearised at a draw from the {basis}, as a geometric mean over draws that were not "
    "used to choose the sensors. “Random” is the median over random layouts of as many sensors among the same "
    "candidates. The solver share is the fraction of the final variance that is due to the solver's error."
)
_MAP_CAPTION = (
    "The factor by which one more sensor would divide the sds, given the chosen ones, in orange. Crosses mark existing "
    "measurements. With more than two coordinates to choose, the map shows the maximum over the others."
)
_COMPARISON_CAPTION = "Sds are geometric means over the quantities above, relative to their current values."


def format_design(summary: Summary) -> str:
    tables = [text.format_columns(_build_sensor_rows(summary)), text.format_columns(_build_sd_rows(summary))]
    notes = map(text.wrap_text, summary["remarks"])
    return text.format_result(summary, [*tables, *notes], _format_status(summary))


def render_design_page(design: DesignResult, summary: Summary) -> str:
    tables = [
        text.ReportTable("Sensors", _build_sensor_rows(summary), " ".join([_SENSORS_NOTE, *summary["remarks"]])),
        text.ReportTable("Expected sds", _build_sd_rows(summary), _SD_NOTE.format(basis=design.basis)),
    ]
    map_axes = plot_gain_maps(figures.create_report_figure, design)
    comparison_axes = _plot_random_comparison(figures.create_report_figure, design)
    report_figures = [
        page.ReportFigure("Gain from one more sensor", map_axes, _MAP_CAPTION),
        page.ReportFigure("Comparison with random layouts", comparison_axes, _COMPARISON_CAPTION),
    ]
    return page.render_page(design.problem, summary, _format_status(summary), tables, report_figures)


def _format_status(summary: Summary) -> str:
    details = (
        f"{len(summary['sensors'])} of {summary['candidates']:,} candidates, under the {summary['basis']}; the median "
        f"random layout gives sds {summary['factor_over_random']:.2f} times as large"
    )
    return text.prefix_verification(summary, details)


def _build_sensor_rows(summary: Summary) -> list[list[str]]:
    sensors = summary["sensors"]
    coordinates = list(dict.fromkeys(name for sensor in sensors for name in sensor["at"]))
    header_by_key = {"observe": "observe", "noise": "noise"}
    if any(sensor["experiment"] for sensor in sensors):
        header_by_key["experiment"] = "experiment"
    if any(sensor["readings"] > 1 for sensor in sensors):
        header_by_key["readings"] = "measurements"
    rows = [["sensor", *coordinates, *header_by_key.values(), _GAIN_LABEL]]
    for number, sensor in enumerate(sensors, start=1):
        location = [f"{sensor['at'][name]:.10g}" if name in sensor["at"] else "any" for name in coordinates]
        cells = [str(sensor[key] or "") for key in header_by_key]
        rows.append([str(number), *location, *cells, f"{sensor['narrowed_so_far']:.3g}"])
    return rows


def _build_sd_rows(summary: Summary) -> list[list[str]]:
    rows = [["", "sd before", "sd after", "random", "solver share"]]
    for name, quantity in get_quantities(summary).items():
        sds = [f"{quantity[key]:.3g}" for key in ("sd_before", "sd_after", "sd_random")]
        rows.append([name, *sds, f"{quantity['solver_share']:.1%}"])
    return rows


@figures.apply_style
def plot_gain_maps(create_figure: FigureFactory, design: DesignResult) -> Any:
    """Draw a panel for each sensor type, those in use first: the gain at each candidate, and the chosen sensors."""
    sensors = design.sensors

    def is_unused(index: int) -> bool:
        return all(sensor.candidate_set is not design.candidate_sets[index] for sensor in sensors)

    plotted_indices = sorted(range(len(design.candidate_sets)), key=is_unused)[:_MAX_MAPS]
    column_count = min(len(plotted_indices), 2)
    row_count = math.ceil(len(plotted_indices) / column_count)
    panel_size = (6.0, 3.6) if column_count == 1 else (3.9, 3.0)
    axes = figures.create_axes(create_figure, row_count, column_count, panel_size, column_spacing=1.3)
    panels = iter(axes.flat)
    for index, panel in zip(plotted_indices, panels, strict=False):
        candidates = design.candidate_sets[index]
        point_by_number = {
            number: sensor.point for number, sensor in enumerate(sensors, start=1) if sensor.candidate_set is candidates
        }
        chosen_points = np.reshape(list(point_by_number.values()), (-1, candidates.candidate_points.domain.dimension))
        draw_gains = _draw_gain_map if len(candidates.candidate_points.varying_axes) > 1 else _draw_gain_line
        markers = draw_gains(panel, candidates, design.gains[index], chosen_points)
        panel.plot(*markers.T, "o", color=ORANGE, markeredgecolor="white", markersize=8, clip_on=False, zorder=3)
        if len(sensors) <= _MAX_NUMBERED_SENSORS:
            box = {"boxstyle": "round,pad=0.12", "facecolor": "white", "linewidth": 0, "alpha": 0.8}
            for number, marker in zip(point_by_number, markers, strict=True):
                panel.annotate(str(number), marker, xytext=(5, 5), textcoords="offset points", fontsize=8, bbox=box)
        panel.set_title(", in ".join(filter(None, [candidates.observe, candidates.experiment])), pad=10)
        figures.format_log_ticks(panel.xaxis, panel.yaxis)
    for unused_panel in panels:
        unused_panel.remove()
    return axes


def _draw_gain_line(panel: Axes, candidates: CandidateSet, gains: Floats, chosen_points: Floats) -> Floats:
    """Draw `gains` against one coordinate. Return the positions of `chosen_points` in the panel, of shape (n, 2)."""
    domain = candidates.candidate_points.domain
    axis = candidates.candidate_points.varying_axes[0] if candidates.candidate_points.varying_axes else 0
    order = np.argsort(candidates.candidate_points.points[:, axis])
    abscissae = candidates.candidate_points.points[order, axis]
    sorted_gains = gains[order]
    panel.plot(abscissae, sorted_gains, ".", color=BLUE, markersize=3 if len(abscissae) > 40 else 6)
    panel.plot(
        candidates.existing_points[:, axis], np.ones(len(candidates.existing_points)), "x", color=GREY, markersize=4
    )
    panel.set(
        xlabel=domain.coordinates[axis],
        ylabel=_GAIN_LABEL,
        xscale=figures.get_scale_name(domain.logarithmic[axis]),
        yscale=figures.get_scale_name(gains.max() > _MAX_LINEAR_RATIO),
    )
    chosen_gains = np.interp(chosen_points[:, axis], abscissae, sorted_gains)
    return np.column_stack([chosen_points[:, axis], chosen_gains])


def _draw_gain_map(panel: Axes, candidates: CandidateSet, gains: Floats, chosen_points: Floats) -> Floats:
    """Draw `gains` over two coordinates. Return the positions of `chosen_points` in the panel, of shape (n, 2)."""
    domain = candidates.candidate_points.domain
    plotted_axes = candidates.candidate_points.varying_axes[:2]
    unit_coordinates = np.linspace(0, 1, _PIXELS_PER_AXIS)
    grid_axes = [map_unit_coordinates(domain, axis, unit_coordinates) for axis in plotted_axes]
    pixel_gains = _rasterise_gains(
        candidates.candidate_points, gains, build_tensor_points([unit_coordinates, unit_coordinates])
    )
    if domain.space.shapes and plotted_axes == domain.space_axes:
        is_inside = domain.space.contains(build_tensor_points(grid_axes))
        pixel_gains[~is_inside] = np.nan
        indicator = is_inside.reshape(_PIXELS_PER_AXIS, -1).T.astype(float)
        panel.contour(*grid_axes, indicator, [0.5], colors=GREY, linewidths=0.6)
    norm = "log" if gains.max() > _MAX_LINEAR_RATIO * gains.min() else None
    mesh = panel.pcolormesh(*grid_axes, pixel_gains.reshape(_PIXELS_PER_AXIS, -1).T, norm=norm)
    colour_bar = panel.figure.colorbar(mesh, ax=panel, fraction=0.05, pad=0.03, label=_GAIN_LABEL)
    figures.format_log_ticks(colour_bar.ax.yaxis)
    panel.plot(
        *candidates.existing_points[:, plotted_axes].T, "x", color="#dddddd", markersize=3.5, markeredgewidth=0.8
    )
    x_axis, y_axis = plotted_axes
    x_scale = figures.get_scale_name(domain.logarithmic[x_axis])
    y_scale = figures.get_scale_name(domain.logarithmic[y_axis])
    panel.set(xlabel=domain.coordinates[x_axis], xscale=x_scale, xlim=grid_axes[0][[0, -1]])
    panel.set(ylabel=domain.coordinates[y_axis], yscale=y_scale, ylim=grid_axes[1][[0, -1]])
    is_to_scale = set(plotted_axes) <= set(domain.space_axes) and x_scale == y_scale == "linear"
    if is_to_scale and 0.25 < domain.widths[x_axis] / domain.widths[y_axis] < 4:
        panel.set_aspect("equal")
    return chosen_points[:, plotted_axes]


def _rasterise_gains(candidate_points: CandidatePoints, gains: Floats, pixels: Floats) -> Floats:
    """Return for each pixel the gain of the nearest candidate, or NaN if no candidate is near.

    Args:
        candidate_points: The candidates, which are projected onto their first two free axes.
        gains: One for each candidate. Candidates with the same projection count with their maximum.
        pixels: Points in the unit square, of shape (n, 2).
    """
    unit_points = candidate_points.to_unit_coordinates(candidate_points.points)[:, candidate_points.varying_axes[:2]]
    projections, projection_indices = np.unique(unit_points, axis=0, return_inverse=True)
    max_gains = np.zeros(len(projections))
    np.maximum.at(max_gains, projection_indices.ravel(), gains)
    tree = cKDTree(projections)
    neighbour_distances, _ = tree.query(projections, 2)
    search_radius = np.clip(np.quantile(neighbour_distances[:, 1], 0.9), 0.012, 0.08)
    # A pixel with no candidate within the radius gets the index len(projections).
    _, nearest_indices = tree.query(pixels, distance_upper_bound=search_radius)
    return np.append(max_gains, np.nan)[nearest_indices]


@figures.apply_style
def _plot_random_comparison(create_figure: FigureFactory, design: DesignResult) -> Any:
    """Draw the relative sd as sensors are added, and its final value against a histogram of random layouts."""
    axes = figures.create_axes(create_figure, 1, 2, figures.LINE_PANEL_SIZE)
    step_panel, histogram_panel = axes[0]
    initial_sd = compute_geometric_mean(design.expected_sds.by_sensor_count[0])
    step_sds = compute_geometric_mean(design.expected_sds.by_sensor_count) / initial_sd
    random_sds = compute_geometric_mean(design.expected_sds.random_layout_sds) / initial_sd
    final_sd = step_sds[-1]
    step_panel.plot(step_sds, "o-", color=ORANGE, markersize=4)
    step_panel.set(xlabel="sensors", ylabel="relative sd", yscale=figures.get_scale_name(final_sd < 0.03))
    step_panel.xaxis.set_major_locator(MaxNLocator(integer=True))

    lower = min(final_sd, random_sds.min())
    upper = max(final_sd, random_sds.max())
    is_logarithmic = upper > _MAX_LINEAR_RATIO * lower
    limits = lower / 1.01, 1.01 * upper
    edges = np.geomspace(*limits, 41) if is_logarithmic else np.linspace(*limits, 41)
    histogram_panel.hist(random_sds, edges.tolist(), color=BLUE, alpha=0.75, label="random layouts")
    histogram_panel.axvline(final_sd, color=ORANGE, label="designed")
    histogram_panel.set(xlabel="relative sd", ylabel="layouts", xscale=figures.get_scale_name(is_logarithmic))
    histogram_panel.legend()
    histogram_panel.yaxis.set_major_locator(MaxNLocator(integer=True))
    figures.format_log_ticks(step_panel.yaxis, histogram_panel.xaxis)
    return axes
