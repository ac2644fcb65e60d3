"""The style, layout and axis helpers that all figures share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, NullLocator

from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Values

type FigureFactory = Callable[[float, float], Figure]
"""Takes the width and the height in inches."""

BLUE = "#1f5fa8"
ORANGE = "#c8571b"
GREY = "#777777"
MEAN_AND_SD_COLOUR_MAPS = ("viridis", "magma")
LINE_PANEL_SIZE = (4.1, 2.3)
MAP_PANEL_SIZE = (3.9, 3.0)
SENSOR_CAPTION = "Red markers are the sensors."

# The colour map of the mean has no red.
_SENSOR_COLOUR = "#e8112d"
_MAX_SENSOR_MARKERS = 2000
# With more sensors, the markers shrink so as not to hide the field.
_MAX_LARGE_SENSOR_MARKERS = 60

_STYLE: Any = {
    "text.parse_math": False,  # Labels are the user's text.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 5),
    "axes.titley": 1.0,  # Otherwise each title is positioned by measuring every tick label.
    "legend.frameon": False,
}
apply_style = matplotlib.rc_context(_STYLE)
"""A decorator for the functions that draw."""


def create_pyplot_figure(width: float, height: float) -> Figure:
    """The `FigureFactory` for interactive use."""
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height))


def create_report_figure(width: float, height: float) -> Figure:
    """The `FigureFactory` for `report.html`, which needs no GUI backend."""
    return Figure(figsize=(width, height), dpi=110)


def create_axes(
    create_figure: FigureFactory,
    row_count: int,
    column_count: int,
    panel_size: tuple[float, float],
    column_spacing: float = 0.95,
) -> Any:
    """Create a figure, and return its axes as an array of shape (row_count, column_count).

    Lengths are in inches. The margins are fixed, because fitting them to the labels takes longer than all the drawing.
    """
    panel_width, panel_height = panel_size
    row_spacing = 0.8
    width = column_count * (panel_width + column_spacing) + 0.25
    height = row_count * (panel_height + row_spacing) + 0.1
    layout = {
        "left": 0.85 / width,
        "right": 1 - (column_spacing - 0.6) / width,
        "bottom": 0.6 / height,
        "top": 1 - 0.3 / height,
        "wspace": column_spacing / panel_width,
        "hspace": row_spacing / panel_height,
    }
    return create_figure(width, height).subplots(row_count, column_count, squeeze=False, gridspec_kw=layout)


class AbstractLayout(ABC):
    """A way to draw a field's mean and sd in one row of panels.

    Attributes:
        points: Where they are needed. In two or more spatial dimensions, the points have no time coordinate.
        caption: What the markers and lines mean.
    """

    points: Floats
    caption: str
    panel_size: tuple[float, float] = MAP_PANEL_SIZE

    def create_axes(self, create_figure: FigureFactory, field_row_count: int, scalar_row_count: int) -> Any:
        """Return a row of panels for each field and time, and then a row with at least two for each scalar."""
        return create_axes(create_figure, field_row_count + scalar_row_count, 2, self.panel_size, column_spacing=1.15)

    @abstractmethod
    def draw_row(self, panels: Sequence[Axes], name: str, suffix: str, moments: Floats) -> None:
        """Draw `moments`, of shape (2, points). `suffix` follows the field's `name` in titles."""


def compute_sensor_points(problem: InverseProblem, values: Values) -> Floats:
    """Return the points of the measurements. A parameter that is not in `values` takes its prior median."""
    medians = {name: float(prior.from_normal(np.zeros(1))[0]) for name, prior in problem.priors.items()}
    # An integral over a region has no sensor location to mark.
    block_points = [
        block.observation.compute_points({**medians, **values})
        for block in problem.data_blocks
        if set(problem.domain.space.coordinates) <= block.observation.names
    ]
    return np.vstack([np.empty((0, problem.domain.dimension)), *block_points])


def draw_sensors(panel: Axes, points: Floats, *, is_hidden: bool = False) -> None:
    """Mark `points`, of shape (sensors, 2), with discs, or with rings if they are hidden."""
    if not len(points):
        return
    markers = points[:: 1 + len(points) // _MAX_SENSOR_MARKERS]
    size = max(2.0, 5.5 * min(1.0, _MAX_LARGE_SENSOR_MARKERS / len(markers)) ** 0.5)
    panel.plot(
        *markers.T,
        "o",
        markersize=size,
        markerfacecolor="none" if is_hidden else _SENSOR_COLOUR,
        markeredgecolor=_SENSOR_COLOUR if is_hidden else "white",
        markeredgewidth=size / (5 if is_hidden else 9),
        scalex=False,
        scaley=False,
        clip_on=False,
        zorder=3,
    )


def get_scale_name(is_logarithmic: bool | np.bool_) -> Any:
    return "log" if is_logarithmic else "linear"


def format_log_ticks(*axes: Axis) -> None:
    """Label any log axes with ordinary numbers. Matplotlib's default labels need mathtext, which `_STYLE` disables."""
    for axis in axes:
        if axis.get_scale() != "log":
            continue
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(LogFormatter(labelOnlyBase=False))
        # Over several decades the minor ticks add little, and take longer to draw than all the rest.
        decade_count = np.ptp(np.log10(axis.get_view_interval()))
        if decade_count > 2:
            axis.set_minor_locator(NullLocator())


def draw_two_sd_band(panel: Axes, abscissae: Floats, mean: Floats, sd: Floats) -> None:
    panel.fill_between(abscissae, mean - 2 * sd, mean + 2 * sd, color=BLUE, alpha=0.25, linewidth=0)


def draw_colour_map(panel: Axes, grid_axes: Sequence[Floats], values: Floats, colour_map: str) -> None:
    """Draw `values`, given at the `build_tensor_points` of the first two `grid_axes`, with a colour bar."""
    image = values.reshape(len(grid_axes[0]), -1).T
    mesh = panel.pcolormesh(*grid_axes[:2], image, cmap=colour_map, shading="gouraud")
    panel.locator_params("x", nbins=5)
    panel.figure.colorbar(mesh, ax=panel, fraction=0.05, pad=0.03)
