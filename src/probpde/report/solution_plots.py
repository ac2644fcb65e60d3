"""The figure of a solution's mean and sd."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from probpde.model.formulas.expressions import TIME
from probpde.model.geometry.cells import build_tensor_points
from probpde.model.geometry.domain import Domain
from probpde.model.pde.integration_regions import get_reference_point
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals
from probpde.report import figures
from probpde.report.figures import BLUE, GREY, AbstractLayout, FigureFactory
from probpde.report.mesh_plots import MeshMapLayout, PartLayout
from probpde.solvers.protocols import AbstractField, AbstractSolver

_MAX_NODE_MARKERS = 30_000
# A long record holds many cycles, which a few dozen times would alias into a false pattern.
_TIME_COUNT = 281
# The times at which a solution in two or more spatial dimensions is drawn, as fractions of the time range.
_SNAPSHOT_FRACTIONS = (0.05, 0.25, 1)


class SolutionPlot(NamedTuple):
    axes: Any
    caption: str
    """What the markers and lines mean."""


@figures.apply_style
def plot_solution(
    create_figure: FigureFactory,
    problem: InverseProblem,
    field: AbstractField,
    solver: AbstractSolver,
    values: Values,
    draws: Iterable[AbstractField] | None = None,
) -> SolutionPlot:
    """Draw the mean and the sd of each field, and of each scalar that depends on time.

    A transient problem in one spatial dimension gives one space-time map, and in more it gives a row for each of
    `_SNAPSHOT_FRACTIONS`.

    Args:
        create_figure: Creates the figure.
        problem: A problem with one experiment.
        field: The solution, whose variance is the solver's error.
        solver: Its mesh or its points are drawn.
        values: The parameter values that position the mesh and the sensors.
        draws: Solutions at posterior draws of the parameters. They give the mean, and add to the variance.
    """
    layout = _select_layout(problem, solver, values, has_draws=draws is not None)
    time = problem.time
    points = layout.points
    suffixes = [""]
    if time and problem.domain.space.dimension > 1:
        snapshot_times = [time.start + (time.stop - time.start) * fraction for fraction in _SNAPSHOT_FRACTIONS]
        points = np.vstack([np.insert(points, time.domain.time_axis, value, axis=1) for value in snapshot_times])
        suffixes = [f", {TIME} = {value:.4g}" for value in snapshot_times]
    times = np.linspace(time.start, time.stop, _TIME_COUNT) if time else np.empty(0)
    field_moments, scalar_moments = _compute_moments(problem, field, draws, points, times)
    field_moments = field_moments.reshape(len(problem.fields), 2, len(suffixes), -1)

    axes = layout.create_axes(create_figure, len(problem.fields) * len(suffixes), len(scalar_moments))
    rows = iter(axes)
    for name, moments in zip(problem.fields, field_moments, strict=True):
        for index, suffix in enumerate(suffixes):
            layout.draw_row(next(rows), name, suffix, moments[:, index])
    for name, (mean, sd) in zip(problem.spec.scalars, scalar_moments, strict=False):
        _draw_scalar(next(rows), name, times, mean, sd)
    return SolutionPlot(axes, layout.caption)


def _select_layout(
    problem: InverseProblem, solver: AbstractSolver, values: Values, *, has_draws: bool
) -> AbstractLayout:
    space = problem.domain.space
    mesh = solver.export_mesh({**values, **problem.experiments[0].indicators})
    sensor_points = np.unique(figures.compute_sensor_points(problem, values)[:, problem.domain.space_axes], axis=0)
    if space.dimension == 3 and (mesh or not space.shapes):
        return PartLayout(space, mesh, sensor_points)
    if space.dimension == 2 and mesh:
        return MeshMapLayout(space, mesh, sensor_points)
    node_name = "the nodes of the elements" if mesh else "the collocation points"
    return _GridLayout(problem.domain, solver.points, node_name, sensor_points, has_draws=has_draws)


def _compute_moments(
    problem: InverseProblem, field: AbstractField, draws: Iterable[AbstractField] | None, points: Floats, times: Floats
) -> tuple[Floats, Floats]:
    """Return the mean and the sd of the fields at `points`, and of the scalars at `times`.

    Returns:
        Arrays of shape (fields, 2, points) and (scalars, 2, times), with the mean first. The first is NaN at point
        sources. The second has no rows for a steady problem.
    """
    field_count = len(problem.fields)
    parts = [Functionals.from_points(points, index) for index in range(field_count)]
    if problem.time:
        scalar_points = np.tile(get_reference_point(problem.domain), (len(times), 1))
        scalar_points[:, problem.time.domain.time_axis] = times
        parts += [
            Functionals.from_points(scalar_points, index)
            for index in range(field_count, len(problem.declared_variables))
        ]
    functionals = Functionals.from_blocks(parts)
    draw_means = [draw.evaluate_mean(functionals) for draw in draws or ()]
    means = np.array(draw_means or [field.evaluate_mean(functionals)])
    means[~np.isfinite(means)] = np.nan
    sd = np.sqrt(means.var(axis=0) + field.evaluate_variance(functionals))
    moments = np.array([means.mean(axis=0), sd])
    field_moments, scalar_moments = np.split(moments, [field_count * len(points)], axis=1)
    return (
        field_moments.reshape(2, field_count, len(points)).swapaxes(0, 1),
        scalar_moments.reshape(2, len(parts) - field_count, len(times)).swapaxes(0, 1),
    )


class _GridLayout(AbstractLayout):
    """Lines or colour maps on a grid along the first two coordinates. Any others are at the middle of their range."""

    def __init__(
        self, domain: Domain, nodes: Floats, node_name: str, sensor_points: Floats, *, has_draws: bool
    ) -> None:
        space = domain.space
        self._domain = space if space.dimension > 1 else domain
        self._nodes = nodes
        self._sensor_points = sensor_points if space.dimension == 2 else np.empty((0, 2))
        self.panel_size = figures.LINE_PANEL_SIZE if domain.dimension == 1 else figures.MAP_PANEL_SIZE
        self.caption = f"Markers on the right show {node_name}." if space.dimension <= 2 else ""
        if len(self._sensor_points):
            self.caption += f" {figures.SENSOR_CAPTION}"

        grid_axes = _build_grid_axes(self._domain, has_draws=has_draws)
        space_axes = self._domain.space_axes
        plotted_axes = sorted(range(self._domain.dimension), key=lambda axis: axis not in space_axes)[:2]
        self._grid = {axis: grid_axes[axis] for axis in plotted_axes}
        plane = build_tensor_points(list(self._grid.values()))
        self._centre = [float(coordinates[len(coordinates) // 2]) for coordinates in grid_axes]
        points = np.tile(self._centre, (len(plane), 1))
        points[:, plotted_axes] = plane
        self._is_inside = self._domain.contains(points)
        self.points = points[self._is_inside]

    def draw_row(self, panels: Sequence[Axes], name: str, suffix: str, moments: Floats) -> None:
        domain = self._domain
        grid_moments = np.full((2, len(self._is_inside)), np.nan)
        grid_moments[:, self._is_inside] = moments
        fixed_coordinates = "".join(
            f", {coordinate} = {self._centre[axis]:.4g}"
            for axis, coordinate in enumerate(domain.coordinates)
            if axis not in self._grid
        )
        _draw_field(panels, domain, self._grid, name, fixed_coordinates + suffix, grid_moments)
        _draw_nodes(panels[1], domain, list(self._grid.values()), self._nodes)
        figures.draw_sensors(panels[0], self._sensor_points)


def _build_grid_axes(domain: Domain, *, has_draws: bool) -> list[Floats]:
    """Return the grid coordinates along each axis of `domain`."""
    if domain.dimension == 1:
        node_count = 241
    elif has_draws and not domain.space.shapes and domain.space.dimension > 1:
        node_count = 41
    else:
        node_count = 71
    grid_axes = domain.build_grid_coordinates(node_count)
    if TIME in domain.coordinates:
        time_axis = domain.coordinates.index(TIME)
        grid_axes[time_axis] = domain.build_grid_coordinates(_TIME_COUNT)[time_axis]
    return grid_axes


def _draw_field(
    panels: Sequence[Axes], domain: Domain, grid: Mapping[int, Floats], name: str, suffix: str, moments: Floats
) -> None:
    """Draw a field's mean and sd, as lines or as colour maps.

    Args:
        panels: The panel of the mean, and that of the sd.
        domain: The domain.
        grid: The grid coordinates along the one or two plotted axes, by axis.
        name: The name of the field.
        suffix: Follows the title of a map.
        moments: The mean and the sd, of shape (2, points).
    """
    plotted_axes = list(grid)
    x_axis = plotted_axes[0]
    titles = (name, f"sd of {name}")
    for panel, values, title, colour_map in zip(panels, moments, titles, figures.MEAN_AND_SD_COLOUR_MAPS, strict=True):
        if domain.dimension == 1:
            panel.plot(grid[x_axis], values, color=BLUE)
            panel.set(ylabel=title)
        else:
            y_axis = plotted_axes[1]
            figures.draw_colour_map(panel, list(grid.values()), values, colour_map)
            y_scale = figures.get_scale_name(domain.logarithmic[y_axis])
            panel.set(ylabel=domain.coordinates[y_axis], title=title + suffix, yscale=y_scale)
        panel.set(xlabel=domain.coordinates[x_axis], xscale=figures.get_scale_name(domain.logarithmic[x_axis]))
        figures.format_log_ticks(panel.xaxis, panel.yaxis)
    if domain.dimension == 1:
        mean, sd = moments
        figures.draw_two_sd_band(panels[0], grid[x_axis], mean, sd)


def _draw_nodes(panel: Axes, domain: Domain, grid_axes: Sequence[Floats], nodes: Floats) -> None:
    if domain.dimension == 1:
        panel.plot(nodes[:, 0], np.zeros(len(nodes)), "|", color=GREY)
    elif domain.space.dimension == 1:
        near_final_time = np.full(len(nodes), grid_axes[1][-5])
        panel.plot(nodes[:, 0], near_final_time, "|", color="white", markeredgewidth=0.5)
    elif domain.space.dimension == 2:
        marked_nodes = nodes[:: 1 + len(nodes) // _MAX_NODE_MARKERS]
        panel.plot(*marked_nodes.T, ".", color="white", markersize=1.5, markeredgewidth=0)


def _draw_scalar(panels: Sequence[Axes], name: str, times: Floats, mean: Floats, sd: Floats) -> None:
    figures.draw_two_sd_band(panels[0], times, mean, sd)
    for panel, values, title in zip(panels[:2], (mean, sd), (name, f"sd of {name}"), strict=True):
        panel.plot(times, values, color=BLUE)
        panel.set(xlabel=TIME, title=title)
