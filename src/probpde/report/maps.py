"""The figure of the posterior mean and sd of each unknown function."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from probpde.model.geometry.cells import build_tensor_points
from probpde.model.geometry.domain import Domain
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.cell_mesh import CellMesh
from probpde.report import figures
from probpde.report.figures import BLUE, GREY, ORANGE, FigureFactory
from probpde.report.mesh_plots import MeshMapLayout

if TYPE_CHECKING:
    from probpde.inference.function_draws import AbstractFunctionDraws

CAPTION = (
    "A band is the posterior mean ± 2 sd, and thin lines are posterior draws. Orange is the prior, and markers show "
    "the sensors. A function of three coordinates is sliced at the middle of the last."
)
_PLOTTED_DRAW_COUNT = 4
_LINE_NODE_COUNT = 301
_MAP_NODE_COUNT = 81
_MAX_LINE_MARKERS = 300
_MAX_MAP_MARKERS = 2000


@figures.apply_style
def plot_functions(
    create_figure: FigureFactory,
    problem: InverseProblem,
    functions: Mapping[str, AbstractFunctionDraws],
    medians: Values,
    mesh: CellMesh | None = None,
) -> Any:
    """Draw a row for each function.

    `medians` are those of the parameters, on which sensor locations may depend. A map follows the outline of `mesh`.
    """
    domain = problem.domain
    are_all_lines = all(len(draws.prior.coordinates) == 1 for draws in functions.values())
    panel_size = figures.LINE_PANEL_SIZE if are_all_lines else (3.9, 3.2)
    axes = figures.create_axes(create_figure, len(functions), 2, panel_size, column_spacing=1.15)
    measurement_points = figures.compute_sensor_points(problem, medians)
    for (name, draws), panels in zip(functions.items(), axes, strict=True):
        sensor_points = np.unique(draws.prior.select_coordinates(measurement_points, domain), axis=0)
        if len(draws.prior.coordinates) == 1:
            _draw_lines(panels, name, draws, sensor_points)
        elif (
            mesh and domain.space.shapes and domain.space.coordinates == draws.prior.coordinates and mesh.dimension == 2
        ):
            layout = MeshMapLayout(domain.space, mesh, sensor_points, shows_cells=False)
            layout.draw_row(panels, name, "", np.array(draws.compute_moments(layout.points)))
        else:
            _draw_maps(panels, name, draws, sensor_points, domain)
    return axes


def _draw_lines(panels: Sequence[Axes], name: str, draws: AbstractFunctionDraws, sensor_points: Floats) -> None:
    prior = draws.prior
    mean_panel, sd_panel = panels
    (abscissae,) = prior.box.build_grid_coordinates(_LINE_NODE_COUNT)
    endpoints = abscissae[[0, -1]]
    mean, sd = draws.compute_moments(abscissae[:, None])
    values = draws.evaluate_draws(abscissae[:, None])
    plotted_values = values[:: len(values) // _PLOTTED_DRAW_COUNT]
    figures.draw_two_sd_band(mean_panel, abscissae, mean, sd)
    mean_panel.plot(abscissae, plotted_values.T, color=BLUE, linewidth=0.4, alpha=0.6)
    mean_panel.plot(abscissae, mean, color=BLUE)
    mean_panel.plot(endpoints, [prior.mean] * 2, color=ORANGE, linewidth=1, scaley=False)
    mean_panel.set(xlabel=prior.coordinates[0], ylabel=name)

    markers = sensor_points[:: 1 + len(sensor_points) // _MAX_LINE_MARKERS, 0]
    sd_panel.plot(abscissae, sd, color=BLUE)
    sd_panel.plot(markers, np.zeros(len(markers)), "|", color=GREY)
    sd_panel.set(xlabel=prior.coordinates[0], ylabel=f"sd of {name}")
    # Freeze the limits, so that a large prior sd does not flatten the posterior one.
    sd_panel.set_ylim(sd_panel.get_ylim())
    sd_panel.plot(endpoints, [prior.sd] * 2, color=ORANGE, linewidth=1)


def _draw_maps(
    panels: Sequence[Axes], name: str, draws: AbstractFunctionDraws, sensor_points: Floats, domain: Domain
) -> None:
    prior = draws.prior
    grid_axes = prior.box.build_grid_coordinates(_MAP_NODE_COUNT)
    sliced_axes = [coordinates[[_MAP_NODE_COUNT // 2]] for coordinates in grid_axes[2:]]
    points = build_tensor_points([*grid_axes[:2], *sliced_axes])
    moments = np.where(prior.is_within(points, domain), draws.compute_moments(points), np.nan)
    titles = (name, f"sd of {name}")
    for panel, values, title, colour_map in zip(panels, moments, titles, figures.MEAN_AND_SD_COLOUR_MAPS, strict=True):
        figures.draw_colour_map(panel, grid_axes, values, colour_map)
        panel.set(xlabel=prior.coordinates[0], ylabel=prior.coordinates[1], title=title)
    markers = sensor_points[:: 1 + len(sensor_points) // _MAX_MAP_MARKERS, :2]
    panels[1].plot(*markers.T, "o", color="white", markersize=3, markeredgewidth=0)
