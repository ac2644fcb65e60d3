"""The figures of the posterior and the fit. Each function creates a figure and returns its axes."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from probpde.model.observations.data_blocks import DataBlock
from probpde.model.priors.distributions import AbstractPrior
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices
from probpde.report import figures
from probpde.report.figures import BLUE, GREY, ORANGE, FigureFactory

if TYPE_CHECKING:
    from probpde.inference.result import InferenceResult

_MAX_PAIRED_PARAMETERS = 5
_MARKERS_BY_CENSORING = {0: ("o", "measurements"), -1: ("v", "below this limit"), 1: ("^", "above this limit")}
_MAX_PLOTTED_BLOCKS = 12
_MAX_SERIES = 40
_MAX_LABELLED_SERIES = 10
_MAX_MEASUREMENT_MARKERS = 3000
_LEGEND_WIDTH_CHARACTERS = 62


@figures.apply_style
def plot_posterior(create_figure: FigureFactory, problem: InverseProblem, draws: Mapping[str, Floats]) -> Any:
    """Draw each quantity's histogram with its prior, and scatter plots of pairs of the first few parameters."""
    paired_names = list(problem.solution_parameters or problem.priors)[:_MAX_PAIRED_PARAMETERS]
    pairs = [(first, second) for index, second in enumerate(paired_names) for first in paired_names[:index]]
    panel_count = len(draws) + len(pairs)
    column_count = min(4, panel_count)
    axes = figures.create_axes(create_figure, math.ceil(panel_count / column_count), column_count, (1.6, 1.4))
    panels = iter(axes.flat)
    for name, panel in zip(draws, panels, strict=False):
        _draw_marginal(panel, name, draws[name], problem.priors.get(name))
    for (first, second), panel in zip(pairs, panels, strict=False):
        step = max(1, len(draws[first]) // 1000)
        panel.plot(draws[first][::step], draws[second][::step], ".", color=BLUE, markersize=2, alpha=0.4)
        panel.set(xlabel=first, ylabel=second)
        panel.locator_params(nbins=3)
    for unused_panel in panels:
        unused_panel.remove()
    return axes


def _draw_marginal(panel: Axes, name: str, draws: Floats, prior: AbstractPrior | None) -> None:
    lower, upper = np.quantile(draws, [0.001, 0.999])
    if not upper - lower > 1e-12 * abs(upper):  # The quantity is constant.
        lower, upper = lower - 0.5, upper + 0.5
    edges = np.linspace(lower, upper, 36)
    densities, _ = np.histogram(draws, edges, density=True)
    panel.stairs(densities, edges, fill=True, color=BLUE, alpha=0.75)
    if prior is not None:
        z = np.linspace(-8, 8, 4001)
        values = prior.from_normal(z)
        normal_density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
        prior_density = normal_density / np.maximum(np.gradient(values, z), 1e-300)
        panel.plot(edges, np.interp(edges, values, prior_density), color=ORANGE, scaley=False)
    panel.set(xlabel=name, yticks=[])
    panel.spines["left"].set_visible(False)
    panel.xaxis.set_major_locator(MaxNLocator(3))


@figures.apply_style
def plot_fit(create_figure: FigureFactory, problem: InverseProblem, inference: InferenceResult) -> Any:
    """For each data block, draw the measurements with the model's 95% credible interval, and the scaled residuals."""
    data_blocks = problem.data_blocks[:_MAX_PLOTTED_BLOCKS]
    axes = figures.create_axes(create_figure, len(data_blocks), 2, figures.LINE_PANEL_SIZE)
    medians = inference.medians
    start = 0
    for block, panels in zip(data_blocks, axes, strict=True):
        block_rows = slice(start, start + len(block.values))
        points = block.observation.compute_points(medians)
        _draw_block_fit(panels, problem, block, points, inference.fitted[:, block_rows], inference.noise[block_rows])
        start = block_rows.stop
    return axes


def _draw_block_fit(
    panels: Sequence[Axes], problem: InverseProblem, block: DataBlock, points: Floats, fitted: Floats, noise_sd: Floats
) -> None:
    """Draw one row of `plot_fit`.

    Args:
        panels: The panel of the measurements, and that of the residuals.
        problem: The problem.
        block: The data block, with n measurements.
        points: Their coordinates, of shape (n, dimension).
        fitted: Posterior draws of their noise-free values, of shape (draws, n).
        noise_sd: The sd of their noise, of shape (n,).
    """
    fit_panel, residual_panel = panels
    axis, rows_by_series = _group_into_series(points, problem.domain.coordinates)
    marker_size = _get_marker_size(len(points))
    label_step = math.ceil(len(rows_by_series) / _MAX_LABELLED_SERIES)
    for index, (name, series_rows) in enumerate(rows_by_series.items()):
        # Each series is thinned separately, since thinning the file's rows could omit a sensor altogether.
        rows = series_rows[:: 1 + len(points) // _MAX_MEASUREMENT_MARKERS]
        lower, median, upper = np.quantile(fitted[:, rows], [0.025, 0.5, 0.975], axis=0)
        abscissae = median if axis is None else points[rows, axis]
        measurements = block.values[rows]
        order = np.argsort(abscissae)
        line_colour, marker_colour = _get_series_colours(index, len(rows_by_series))
        marker_style: dict[str, Any] = {"color": marker_colour, "markersize": marker_size}
        line_label = (name or "model, with 95% band") if index % label_step == 0 else None
        fit_panel.fill_between(abscissae[order], lower[order], upper[order], color=line_colour, alpha=0.25, linewidth=0)
        residuals = (measurements - median) / noise_sd[rows]
        censoring = np.zeros(len(rows)) if block.censoring is None else block.censoring[rows]
        for side, (marker, label) in _MARKERS_BY_CENSORING.items():
            if (is_shown := censoring == side).any():
                is_labelled = not name or (side and label not in fit_panel.get_legend_handles_labels()[1])
                style: dict[str, Any] = marker_style | (
                    {"fillstyle": "none", "markersize": 1.5 * marker_size} if side else {}
                )
                fit_panel.plot(
                    abscissae[is_shown], measurements[is_shown], marker, label=label if is_labelled else None, **style
                )
        # A limit that the fit respects has no residual.
        is_misfit = censoring * residuals >= 0
        fit_panel.plot(abscissae[order], median[order], color=line_colour, linewidth=1, label=line_label)
        residual_panel.plot(abscissae[is_misfit], residuals[is_misfit], "o", **marker_style)
    x_label = f"fitted {block.observation.text}" if axis is None else problem.domain.coordinates[axis]
    fit_panel.set(xlabel=x_label, ylabel=block.observation.text, title=_format_block_title(problem, block, points))
    _add_legend_above_data(fit_panel)
    residual_panel.axhspan(-2, 2, color=GREY, alpha=0.15, linewidth=0)
    residual_panel.set(xlabel=x_label, ylabel="residual / noise sd")
    if axis is not None and (problem.domain.logarithmic[axis] or _is_log_spaced(points[:, axis])):
        for panel in panels:
            panel.set_xscale("log")
            figures.format_log_ticks(panel.xaxis)


def _format_block_title(problem: InverseProblem, block: DataBlock, points: Floats) -> str:
    """Name the block's file, its experiment, and the coordinates that are the same for all its measurements."""
    parts = [block.source]
    if problem.spec.experiments:
        parts.append(f"experiment {problem.experiments[block.observation.experiment].name}")
    for name, column in zip(problem.domain.coordinates, points.T, strict=True):
        if name in block.observation.names and not np.ptp(column):
            parts.append(f"{name} = {column[0]:.4g}")
    return ", ".join(parts)


def _get_marker_size(point_count: int) -> float:
    if point_count < 200:
        return 3.5
    return 2.0 if point_count < 600 else 1.2


def _get_series_colours(index: int, series_count: int) -> tuple[Any, Any]:
    """Return the colour of a series' line and that of its markers."""
    if series_count == 1:
        return BLUE, ORANGE
    if series_count <= _MAX_LABELLED_SERIES:
        return f"C{index}", f"C{index}"
    colour = matplotlib.colormaps["viridis"](0.9 * index / (series_count - 1))
    return colour, colour


def _add_legend_above_data(panel: Axes) -> None:
    _, labels = panel.get_legend_handles_labels()
    column_width = max(map(len, labels)) + 6
    column_count = max(1, _LEGEND_WIDTH_CHARACTERS // column_width)
    row_count = math.ceil(len(labels) / column_count)
    legend_fraction = min(0.07 * row_count + 0.02, 0.6)
    lower, upper = panel.get_ylim()
    panel.set_ylim(lower, lower + (upper - lower) / (1 - legend_fraction))
    panel.legend(loc="upper left", ncols=column_count, fontsize=8, borderpad=0, handlelength=1.2, columnspacing=1.2)


def _group_into_series(points: Floats, coordinates: Sequence[str]) -> tuple[int | None, dict[str, Indices]]:
    """Group measurements into time series or profiles.

    Returns:
        The index of the coordinate with the most distinct values, and the rows of each series along it, by label.
        If the points form no such series, the index is None and there is one unlabelled group.
    """
    distinct_counts = [len(np.unique(column)) for column in points.T]
    axis = int(np.argmax(distinct_counts))
    other_axes = [other for other, count in enumerate(distinct_counts) if count > 1 and other != axis]
    locations, series_indices = np.unique(points[:, other_axes], axis=0, return_inverse=True)
    if distinct_counts[axis] == 1 or len(locations) > min(_MAX_SERIES, len(points) / 3 + 1):
        return None, {"": np.arange(len(points))}
    rows_by_label: dict[str, Indices] = {}
    for index, location in enumerate(locations):
        parts = [f"{coordinates[other]} = {value:.4g}" for other, value in zip(other_axes, location, strict=True)]
        rows_by_label[", ".join(parts)] = np.flatnonzero(series_indices.ravel() == index)
    return axis, rows_by_label


def _is_log_spaced(values: Floats) -> bool:
    """Whether `values` span decades and cluster at the lower end, as the times of a pumping test do."""
    return bool(values.min() > 0 and values.max() > 200 * values.min() and np.median(values) < 0.15 * values.max())
