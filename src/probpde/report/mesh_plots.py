"""The layouts that follow a mesh: maps with the true outline in 2-D, and a part's surface and slices in 3-D."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from matplotlib.tri import Triangulation
from numpy.typing import NDArray

from probpde.model.geometry.domain import Domain
from probpde.numerics.arrays import Floats
from probpde.numerics.cell_mesh import CellMesh, Patches
from probpde.report import figures
from probpde.report.display_mesh import DisplayMesh
from probpde.report.figures import GREY, AbstractLayout, FigureFactory
from probpde.report.part_views import DOWN, IMAGE_SHAPE, Label, PartViews, View

_EDGE_COLOUR = "#1c1c1c"
# As fractions of a map's width and height.
_MAX_MAP_EDGE_LENGTH = 1 / 30
_MAX_MAP_DEVIATION = 1e-3
# A few pixels at a singularity would take up the whole colour bar. The fraction below is left off each end of the bar
# if it spans more than the multiple below of what the others do.
_OUTLIER_FRACTION = 0.002
_MAX_OUTLIER_RATIO = 1.5
_MIN_RELATIVE_RANGE = 1e-9
_PIXELS_PER_INCH = 110
# In inches. A row of scalars has the plain layout, with ticks.
_TITLE_HEIGHT = 0.3
_SCALAR_ROW_HEIGHT = 2.6
# In pixels: the footer below a part's views, and the colour bar's edges in it.
_FOOTER_HEIGHT = 46
_COLOUR_BAR_ROWS = (26, 36)
_COLOUR_BAR_COLUMNS = (60, 320)
_TICK_LENGTH = 4
# A label is centred along a coordinate if its direction has less than this component along it.
_MAX_CENTRED_COMPONENT = 0.3


class MeshMapLayout(AbstractLayout):
    """Two maps, with the outline and the interfaces."""

    def __init__(self, space: Domain, mesh: CellMesh, sensor_points: Floats, *, shows_cells: bool = True) -> None:
        self._space = space
        self._sensor_points = sensor_points
        display = DisplayMesh(space, mesh, min_extent=1)
        nodes, self._triangles = display.cells.subdivide(_MAX_MAP_EDGE_LENGTH, _MAX_MAP_DEVIATION).merge_nodes()
        self.points = display.to_domain(nodes)

        def trace_edges(edges: Patches) -> Floats:
            unique_edges = edges[edges.find_twins() < np.arange(len(edges))]
            return display.to_domain(unique_edges.subdivide(np.inf, _MAX_MAP_DEVIATION).points)

        self._outline = trace_edges(display.walls)
        self._mesh_edges = trace_edges(display.cells.facets) if shows_cells else np.empty((0, 2, 2))
        self.caption = "White lines on the right show the mesh."
        if len(sensor_points):
            self.caption += f" {figures.SENSOR_CAPTION}"

    def draw_row(self, panels: Sequence[Axes], name: str, suffix: str, moments: Floats) -> None:
        space = self._space
        x_scale, y_scale = map(figures.get_scale_name, space.logarithmic)
        titles = (name + suffix, f"sd of {name}{suffix}")
        for panel, values, title, colours in zip(panels, moments, titles, figures.MEAN_AND_SD_COLOUR_MAPS, strict=True):
            panel.set(title=title, xscale=x_scale, yscale=y_scale)
            panel.set(xlabel=space.coordinates[0], xlim=(self.points[:, 0].min(), self.points[:, 0].max()))
            panel.set(ylabel=space.coordinates[1], ylim=(self.points[:, 1].min(), self.points[:, 1].max()))
            if not space.logarithmic[0]:
                panel.locator_params("x", nbins=5)
            # Matplotlib's shaded triangles ignore a logarithmic scale, so it is applied to them beforehand.
            x, y = panel.transScale.transform(self.points).T
            is_undefined = np.isnan(values)[self._triangles].any(axis=1)
            triangulation = Triangulation(x, y, self._triangles, is_undefined)
            transform = panel.transLimits + panel.transAxes
            image = panel.tripcolor(triangulation, values, cmap=colours, shading="gouraud", transform=transform)
            panel.figure.colorbar(image, ax=panel, fraction=0.05, pad=0.03)
            _draw_edges(panel, self._outline)
            figures.format_log_ticks(panel.xaxis, panel.yaxis)
        _draw_segments(panels[1], self._mesh_edges, color="white", linewidth=0.3, alpha=0.6)
        figures.draw_sensors(panels[0], self._sensor_points)


class PartLayout(AbstractLayout):
    """Three panels: the mean on the surface, the mean on the slices, and the sd on the slices."""

    def __init__(self, space: Domain, mesh: CellMesh | None, sensor_points: Floats) -> None:
        """If `mesh` is None, `space` is a box."""
        views = PartViews(DisplayMesh(space, mesh), sensor_points)
        self._surface = views.build_surface_view()
        self._slices = views.build_slice_view()
        self.points = np.vstack([self._surface.nodes, self._slices.nodes])
        lowest_rows, highest_rows = zip(self._surface.row_range, self._slices.row_range, strict=True)
        self._footer_row = round(min(lowest_rows)) - _FOOTER_HEIGHT
        self._top_row = round(max(highest_rows))
        self.caption = "Faint lines are hidden edges."
        if len(sensor_points):
            self.caption += f" {figures.SENSOR_CAPTION} Rings are those that are hidden, or are not in the slice."

    def create_axes(self, create_figure: FigureFactory, field_row_count: int, scalar_row_count: int) -> Any:
        image_height = (self._top_row - self._footer_row) / _PIXELS_PER_INCH
        row_heights = [image_height + _TITLE_HEIGHT] * field_row_count + [_SCALAR_ROW_HEIGHT] * scalar_row_count
        height = sum(row_heights)
        figure = create_figure(3 * IMAGE_SHAPE[1] / _PIXELS_PER_INCH, height)
        axes = np.full((len(row_heights), 3), None)
        for row, bottom in enumerate(height - np.cumsum(row_heights)):
            if row < field_row_count:
                bounds = [(column / 3, bottom / height, 1 / 3, image_height / height) for column in range(3)]
            else:
                panel_height = _SCALAR_ROW_HEIGHT - 3 * _TITLE_HEIGHT
                panel_bottom = bottom + 2 * _TITLE_HEIGHT
                bounds = [(left, panel_bottom / height, 0.39, panel_height / height) for left in (0.08, 0.58)]
            for column, panel_bounds in enumerate(bounds):
                axes[row, column] = figure.add_axes(panel_bounds)
        return axes

    def draw_row(self, panels: Sequence[Axes], name: str, suffix: str, moments: Floats) -> None:
        surface_moments, slice_moments = np.split(moments, [len(self._surface.nodes)], axis=1)
        surface_mean = self._surface.interpolate_values(surface_moments[0])
        slice_mean, slice_sd = map(self._slices.interpolate_values, slice_moments)
        mean_colour_map, sd_colour_map = figures.MEAN_AND_SD_COLOUR_MAPS
        mean_scale = _ColourScale(np.concatenate([surface_mean, slice_mean]), mean_colour_map)
        sd_scale = _ColourScale(slice_sd, sd_colour_map)
        self._draw_view(panels[0], self._surface, mean_scale(surface_mean), f"{name} on the surface{suffix}")
        self._draw_view(panels[1], self._slices, mean_scale(slice_mean), name + suffix)
        self._draw_view(panels[2], self._slices, sd_scale(slice_sd), f"sd of {name}{suffix}")
        mean_scale.draw_bar(panels[1], self._footer_row)
        sd_scale.draw_bar(panels[2], self._footer_row)
        for panel, view in zip(panels, (self._surface, self._slices), strict=False):
            figures.draw_sensors(panel, view.sensors[~view.is_sensor_visible], is_hidden=True)
            figures.draw_sensors(panel, view.sensors[view.is_sensor_visible])
            _draw_segments(panel, np.vstack([ruler.lines for ruler in view.rulers]), color=GREY, linewidth=0.6)
            for label in (*view.titles, *(label for ruler in view.rulers for label in ruler.labels)):
                _draw_label(panel, label)

    def _draw_view(self, panel: Axes, view: View, pixel_colours: NDArray[np.uint8], title: str) -> None:
        image = np.zeros((*IMAGE_SHAPE, 4), dtype=np.uint8)
        pixel_colours[:, :3] = pixel_colours[:, :3] * view.brightness[:, None]
        image.reshape(-1, 4)[view.pixels] = pixel_colours
        panel.set_axis_off()
        panel.imshow(image, origin="lower", interpolation="nearest")
        panel.set_xlim(-0.5, IMAGE_SHAPE[1] - 0.5)
        panel.set_ylim(self._footer_row - 0.5, self._top_row - 0.5)
        panel.set_title(title, pad=2)
        _draw_segments(panel, view.lines[~view.is_line_visible], color="white", linewidth=0.5, alpha=0.45)
        _draw_edges(panel, view.lines[view.is_line_visible])


class _ColourScale:
    """A colour map with limits. Its bar is drawn in a view's own axes, in a tenth of the time of Matplotlib's."""

    def __init__(self, values: Floats, colour_map: str) -> None:
        self._colour_map = matplotlib.colormaps[colour_map]
        finite_values = values[np.isfinite(values)]
        fractions = [0, _OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION, 1]
        minimum, lower, upper, maximum = np.quantile(finite_values, fractions) if len(finite_values) else np.zeros(4)
        max_tail = _MAX_OUTLIER_RATIO * (upper - lower) or np.inf
        self._is_clipped = (lower - minimum > max_tail, maximum - upper > max_tail)
        lower, upper = np.where(self._is_clipped, [lower, upper], [minimum, maximum])
        # A constant field would otherwise show its rounding errors.
        padding = 0 if upper - lower > _MIN_RELATIVE_RANGE * abs(upper) else abs(upper) / 10 or 1
        self._lower = float(lower - padding)
        self._upper = float(upper + padding)

    def __call__(self, values: Floats) -> NDArray[np.uint8]:
        return self._colour_map(self._normalise(values), bytes=True)

    def _normalise(self, values: Floats) -> Floats:
        return (values - self._lower) / (self._upper - self._lower)

    def draw_bar(self, panel: Axes, footer_row: int) -> None:
        left, right = _COLOUR_BAR_COLUMNS
        bottom, top = np.add(_COLOUR_BAR_ROWS, footer_row)
        gradient = self._colour_map(np.linspace(0, 1, right - left)[None], bytes=True)
        panel.imshow(gradient, extent=(left, right, bottom, top), interpolation="nearest")
        locator = MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], min_n_ticks=2)
        ticks = np.asarray(locator.tick_values(self._lower, self._upper), dtype=float)
        tick_lines = []
        for value, fraction in zip(ticks, self._normalise(ticks), strict=True):
            if 0 <= fraction <= 1:
                column = left + (right - left) * fraction
                tick_lines.append([[column, bottom], [column, bottom - _TICK_LENGTH]])
                position = np.array([column, bottom - 1.5 * _TICK_LENGTH])
                _draw_label(panel, Label(f"{value + 0:.12g}", position, DOWN))
        _draw_segments(panel, np.array(tick_lines), color=_EDGE_COLOUR, linewidth=0.6)
        for is_clipped, column, marker, end in zip(
            self._is_clipped, (left - 4, right + 4), "<>", (0.0, 1.0), strict=True
        ):
            if is_clipped:
                panel.plot(column, (bottom + top) / 2, marker, color=self._colour_map(end), markersize=6)


def _draw_edges(panel: Axes, segments: Floats) -> None:
    """The halo shows an edge against the dark end of a colour map."""
    _draw_segments(panel, segments, color="white", linewidth=1.8, alpha=0.4)
    _draw_segments(panel, segments, color=_EDGE_COLOUR, linewidth=0.7)


def _draw_segments(panel: Axes, segments: Floats, **style: Any) -> None:
    """Draw `segments`, of shape (n, 2, 2), as one line with gaps, which is many times faster than a collection."""
    vertices = np.pad(segments, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(-1, 2)
    panel.plot(*vertices.T, scalex=False, scaley=False, solid_capstyle="round", snap=False, **style)


def _draw_label(panel: Axes, label: Label) -> None:
    x, y = label.position
    horizontal, vertical = np.digitize(label.direction, [-_MAX_CENTRED_COMPONENT, _MAX_CENTRED_COMPONENT])
    alignment: dict[str, Any] = {
        "ha": ("right", "center", "left")[horizontal],
        "va": ("top", "center", "bottom")[vertical],
    }
    panel.text(x, y, label.text, fontsize=8, rotation=label.angle, rotation_mode="anchor", **alignment)
