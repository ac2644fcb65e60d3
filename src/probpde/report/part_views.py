"""The two views of a 3-D part, as geometry without colours: its surface, and three slices laid out as in a drawing."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.cell_mesh import Patches
from probpde.report.display_mesh import DisplayMesh
from probpde.report.rasteriser import MAX_CRACK_WIDTH, Raster, rasterise_triangles

IMAGE_SHAPE = (350, 380)
# All lengths are in pixels. The solution is interpolated linearly over edges up to this length.
_MAX_EDGE_LENGTH = 12
# Each line segment is either visible or hidden as a whole.
_MAX_SEGMENT_LENGTH = 5
_MARGIN = 30
_SLICE_GAP = 30
_RULER_OFFSET = 5
_TICK_LENGTH = 4
_LABEL_OFFSET = 2
_LABEL_HEIGHT = 16
# In characters. Longer numbers, such as map coordinates, would collide at the corners, so they run along the ruler.
_MAX_END_LABEL_LENGTH = 4
_MAX_SLICE_WARP = 0.5
# A sensor this near to a slice is drawn as lying in it.
_SLICE_THICKNESS = 2
# Faces that meet at more than 25° have an edge drawn between them.
_MAX_SMOOTH_COSINE = 0.9
# The azimuths and elevations to choose from, in degrees. The first is Matplotlib's default azimuth.
_VIEW_ANGLES = [(azimuth, elevation) for elevation in (28, -28) for azimuth in (-60, 30, -150, 120)]
# The scale, relative to the final image, at which the views are compared.
_PREVIEW_SCALE = 0.2
# A view from below is unfamiliar, so it must show more than this many times the sensors.
_UNDERSIDE_PENALTY = 2
# The light is above and to the left of the viewer. Shading is weak, so that colours can be read off the colour bar.
_LIGHT_DIRECTION = np.array([-0.4, 0.6, 0.7])
_MIN_BRIGHTNESS = 0.72
# A slice is no nearer to the end of a range than this fraction of it.
_MIN_SLICE_FRACTION = 0.1
# For each slice: its horizontal and vertical axes, its normal axis, its column and its row.
_SLICE_LAYOUT = [([0, 1], 2, 0, 1), ([0, 2], 1, 0, 0), ([1, 2], 0, 1, 0)]

DOWN = np.array([0.0, -1.0])
_LEFT = np.array([-1.0, 0.0])


class Label(NamedTuple):
    text: str
    position: Floats
    direction: Floats
    """The unit vector from `position` towards the text, before the text is turned by `angle` degrees."""
    angle: float = 0.0


class Ruler(NamedTuple):
    """A coordinate axis, with its name and its range."""

    lines: Floats
    labels: list[Label]


@dataclass(frozen=True, eq=False)
class View:
    """An image of `IMAGE_SHAPE` whose values are interpolated from `nodes`, and what is drawn over it.

    Attributes:
        nodes: The points of the domain at which the solution is needed, with shape (nodes, 3).
        pixels: The flat indices of the pixels that the part covers.
        pixel_nodes: The three nodes around each of those, with shape (pixels, 3).
        weights: Their interpolation weights.
        brightness: A factor for the colour of each pixel.
        lines: The edges, in pixels, with shape (segments, 2, 2).
        is_line_visible: Whether each segment is in front.
        sensors: Their positions in pixels, with shape (markers, 2).
        is_sensor_visible: Whether each lies on what the image shows.
        titles: The labels that say what the image shows.
        rulers: The coordinate axes.
    """

    nodes: Floats
    pixels: Indices
    pixel_nodes: Indices
    weights: Floats
    brightness: Floats
    lines: Floats
    is_line_visible: Mask
    sensors: Floats
    is_sensor_visible: Mask
    titles: list[Label]
    rulers: list[Ruler]

    @property
    def row_range(self) -> tuple[float, float]:
        """The lowest and the highest row that the part and its labels reach."""
        labels = [*self.titles, *(label for ruler in self.rulers for label in ruler.labels)]
        ruler_rows = [ruler.lines[..., 1].ravel() for ruler in self.rulers]
        rows = np.concatenate([self.pixels // IMAGE_SHAPE[1], [label.position[1] for label in labels], *ruler_rows])
        return rows.min() - _LABEL_HEIGHT, rows.max() + _LABEL_HEIGHT

    def overlay(self, other: View) -> View:
        """Return both views in one image. They cover different pixels."""
        shifted = replace(other, pixel_nodes=other.pixel_nodes + len(self.nodes))
        joined: dict[str, Any] = {}
        for name, first in vars(self).items():
            second = getattr(shifted, name)
            joined[name] = first + second if isinstance(first, list) else np.concatenate([first, second])
        return View(**joined)

    def interpolate_values(self, node_values: Floats) -> Floats:
        """Return the value at each of `pixels`."""
        return np.einsum("nk,nk->n", self.weights, node_values[self.pixel_nodes])


@dataclass(frozen=True, eq=False)
class _Camera:
    """An orthographic projection from display coordinates to x, y and depth in pixels."""

    rotation: Floats
    """Its rows point right, up and towards the viewer."""
    scale: float
    origin: Floats

    @classmethod
    def from_angles(cls, azimuth: float, elevation: float, points: Floats) -> _Camera:
        """Return the camera for which `points` fill the image."""
        azimuth, elevation = np.radians([azimuth, elevation])
        right = np.array([-np.sin(azimuth), np.cos(azimuth), 0])
        towards = np.array([np.cos(elevation) * right[1], -np.cos(elevation) * right[0], np.sin(elevation)])
        rotation = np.array([right, np.cross(towards, right), towards])
        rotated = points @ rotation[:2].T
        size = np.flip(IMAGE_SHAPE)
        scale = float(np.min((size - 2 * _MARGIN) / np.ptp(rotated, axis=0)))
        centre = (rotated.min(axis=0) + rotated.max(axis=0)) / 2
        return cls(rotation, scale, np.append(size / 2 - scale * centre, 0))

    def __call__(self, points: Floats) -> Floats:
        return self.scale * points @ self.rotation.T + self.origin


@dataclass(frozen=True, eq=False)
class PartViews:
    display: DisplayMesh
    sensor_points: Floats
    """In the domain's coordinates, with shape (sensors, 3)."""

    def build_surface_view(self) -> View:
        camera = self._select_camera()
        display = self.display
        surface = display.boundary.subdivide(np.inf, MAX_CRACK_WIDTH / camera.scale)
        is_front = _compute_normals(surface, surface.corners) @ camera.rotation[2] > 0
        surface = surface[is_front.any(axis=1)].subdivide(_MAX_EDGE_LENGTH / camera.scale, np.inf)
        nodes, triangles = surface.merge_nodes()
        raster = rasterise_triangles(camera(nodes)[triangles], IMAGE_SHAPE)
        illumination = _compute_normals(surface, surface.corners) @ (_LIGHT_DIRECTION @ camera.rotation)
        pixel_illumination = np.einsum("nk,nk->n", raster.weights, illumination[raster.triangle_indices])

        edges = Patches.concatenate([_find_feature_edges(display.walls), _find_silhouettes(display.walls, camera)])
        lines = camera(edges.subdivide(_MAX_SEGMENT_LENGTH / camera.scale, MAX_CRACK_WIDTH / camera.scale).points)
        sensors = camera(self._sensors)
        return View(
            *self._select_visible_nodes(nodes, triangles, raster),
            brightness=_MIN_BRIGHTNESS + (1 - _MIN_BRIGHTNESS) * pixel_illumination.clip(0, 1),
            lines=lines[..., :2],
            is_line_visible=raster.is_visible(lines.mean(axis=1)),
            sensors=sensors[:, :2],
            is_sensor_visible=raster.is_visible(sensors),
            titles=[],
            rulers=self._find_box_rulers(camera),
        )

    def build_slice_view(self) -> View:
        """Return the slices normal to z, y and x, as the top, front and side views of a third-angle drawing."""
        display = self.display
        extents = display.extents
        available = np.flip(IMAGE_SHAPE) - 2 * _MARGIN - _SLICE_GAP
        scale = float(np.min(available / (extents[:2] + extents[1:])))
        steps = scale * extents[[0, 2]] + _SLICE_GAP
        origin = np.flip(IMAGE_SHAPE) / 2 - (steps + scale * extents[1]) / 2
        centre = self._select_slice_centre()
        walls = display.walls.subdivide(np.inf, MAX_CRACK_WIDTH / scale)

        def build_slice(axes: list[int], normal_axis: int, column: int, row: int) -> View:
            corner = origin + steps * [column, row]
            level = centre[normal_axis]
            nodes, triangles = self._cut_cells(normal_axis, level, scale).merge_nodes()
            node_pixels = np.pad(corner + scale * nodes[:, axes], ((0, 0), (0, 1)))
            raster = rasterise_triangles(node_pixels[triangles], IMAGE_SHAPE)
            lines = _cut_by_plane(walls, normal_axis, level).points[..., axes]
            width, height = np.diag(scale * extents[axes])
            title = f"{display.coordinates[normal_axis]} = {display.format_coordinate(centre, normal_axis)}"
            rulers = []
            if row == 0:
                rulers.append(self._build_ruler(axes[0], corner, width, DOWN))
            if column == 0:
                rulers.append(self._build_ruler(axes[1], corner, height, _LEFT))
            return View(
                *self._select_visible_nodes(nodes, triangles, raster),
                brightness=np.ones(len(raster.pixels)),
                lines=corner + scale * lines,
                is_line_visible=np.ones(len(lines), dtype=bool),
                sensors=corner + scale * self._sensors[:, axes],
                is_sensor_visible=np.abs(self._sensors[:, normal_axis] - level) < _SLICE_THICKNESS / scale,
                titles=[Label(title, corner + height + width / 2 - _LABEL_OFFSET * DOWN, -DOWN)],
                rulers=rulers,
            )

        return reduce(View.overlay, itertools.starmap(build_slice, _SLICE_LAYOUT))

    @cached_property
    def _sensors(self) -> Floats:
        return self.display.from_domain(self.sensor_points)

    @cached_property
    def _box_corners(self) -> Floats:
        return np.array(list(itertools.product((0, 1), repeat=3))) * self.display.extents

    def _select_camera(self) -> _Camera:
        """Return the camera that sees the most sensors."""
        cameras = [_Camera.from_angles(*angles, self._box_corners) for angles in _VIEW_ANGLES]
        best_camera = cameras[0]
        best_score = 0.0
        for camera in cameras:
            weight = 1 if camera.rotation[2, 2] > 0 else 1 / _UNDERSIDE_PENALTY
            if weight * len(self._sensors) <= best_score:
                continue
            preview = replace(camera, scale=_PREVIEW_SCALE * camera.scale, origin=_PREVIEW_SCALE * camera.origin)
            row_count, column_count = (round(_PREVIEW_SCALE * length) for length in IMAGE_SHAPE)
            raster = rasterise_triangles(preview(self.display.boundary.points), (row_count, column_count))
            score = weight * int(raster.is_visible(preview(self._sensors)).sum())
            if score > best_score:
                best_camera = camera
                best_score = score
        return best_camera

    def _select_slice_centre(self) -> Floats:
        """Return the centroid of the smallest material, or else a point whose slices contain many sensors."""
        cells = self.display.cells
        extents = self.display.extents
        volumes = np.abs(np.linalg.det(cells.points[:, 1:] - cells.points[:, :1]))
        material_volumes = np.bincount(cells.materials, volumes)
        weights = volumes * (cells.materials == material_volumes.argmin())
        centroids = cells.points.mean(axis=1)
        centre = np.average(centroids, axis=0, weights=weights)
        if len(material_volumes) == 1:
            # The centroid of the straight-sided cells is slightly off any plane of symmetry.
            centre = (centre / extents).round(2) * extents
        for axis, extent in enumerate(extents):
            levels, counts = np.unique(self._sensors[:, axis].round(9), return_counts=True)
            counts[np.abs(levels / extent - 0.5) > 0.5 - _MIN_SLICE_FRACTION] = 0
            lower = cells.points[..., axis].min(axis=1)
            upper = cells.points[..., axis].max(axis=1)
            if len(material_volumes) == 1 and counts.max(initial=0) > 1:
                centre[axis] = levels[counts.argmax()]
            elif not weights[(lower < centre[axis]) & (centre[axis] <= upper)].any():
                # The material is in several pieces, and its centroid lies between them.
                centre[axis] = centroids[weights.argmax(), axis]
        return centre

    def _cut_cells(self, axis: int, level: float, scale: float) -> Patches:
        cells = self.display.cells
        coordinates = cells.points[..., axis]
        # A curved cell may bulge through a plane that none of its chords crosses.
        margins = np.ptp(cells.points, axis=1).max(axis=1) / 4
        is_near = (coordinates.min(axis=1) - margins < level) & (level < coordinates.max(axis=1) + margins)
        pieces = _cut_by_plane(cells[is_near].subdivide(np.inf, _MAX_SLICE_WARP / scale), axis, level)
        return pieces.subdivide(_MAX_EDGE_LENGTH / scale, MAX_CRACK_WIDTH / scale)

    def _select_visible_nodes(
        self, nodes: Floats, triangles: Indices, raster: Raster
    ) -> tuple[Floats, Indices, Indices, Floats]:
        """Return the first four attributes of a `View`."""
        pixel_nodes = triangles[raster.triangle_indices]
        is_used = np.zeros(len(nodes), dtype=bool)
        is_used[pixel_nodes] = True
        new_indices = np.cumsum(is_used) - 1
        return self.display.to_domain(nodes[is_used]), raster.pixels, new_indices[pixel_nodes], raster.weights

    def _find_box_rulers(self, camera: _Camera) -> list[Ruler]:
        """Return rulers on the lowest edges of the bounding box along x and y, and on the leftmost along z."""
        corners = camera(self._box_corners)[:, :2]
        rulers = []
        for axis, outwards in enumerate([DOWN, DOWN, _LEFT]):
            starts = corners[self._box_corners[:, axis] == 0]
            vector = camera.scale * self.display.extents[axis] * camera.rotation[:2, axis]
            normal = np.array([-vector[1], vector[0]]) / np.linalg.norm(vector)
            normal *= np.sign(normal @ outwards)
            rulers.append(self._build_ruler(axis, starts[np.argmax(starts @ normal)], vector, normal))
        return rulers

    def _build_ruler(self, axis: int, start: Floats, vector: Floats, normal: Floats) -> Ruler:
        """Return the ruler for the edge from `start` to `start + vector`, on the side that `normal` points to."""
        display = self.display
        ends = start + np.outer([0, 1], vector) + _RULER_OFFSET * normal
        tick_ends = ends + _TICK_LENGTH * normal
        lower, upper = (display.format_coordinate(point, axis) for point in (np.zeros(3), display.extents))
        name = display.coordinates[axis]
        label_ends = tick_ends + _LABEL_OFFSET * normal
        middle = label_ends.mean(axis=0)
        if max(len(lower), len(upper)) <= _MAX_END_LABEL_LENGTH:
            labels = [
                Label(lower, label_ends[0], normal),
                Label(name, middle, normal),
                Label(upper, label_ends[1], normal),
            ]
        else:
            is_reversed = vector[0] < -1e-9
            text = f"{upper} ≥ {name} ≥ {lower}" if is_reversed else f"{lower} ≤ {name} ≤ {upper}"
            x, y = -vector if is_reversed else vector
            is_below = normal @ [y, -x] > 0
            labels = [Label(text, middle, DOWN if is_below else -DOWN, math.degrees(math.atan2(y, x)))]
        return Ruler(np.array([ends, *np.stack([ends, tick_ends], axis=1)]), labels)


def _cut_by_plane(patches: Patches, axis: int, level: float) -> Patches:
    # Rounding makes the cells on both sides of a facet in the plane agree about which of them has it.
    return patches.cut((patches.points[..., axis] - level).round(10))


def _compute_normals(triangles: Patches, barycentric: Floats) -> Floats:
    """Return the outward unit normal at `barycentric`, of shape (triangles, points, 4), in each triangle's cell."""
    steps = 1e-4 * (triangles.corners[:, 1:] - triangles.corners[:, :1])
    points = triangles.mesh.map_points(triangles.cell_indices, barycentric)
    first_tangents = triangles.mesh.map_points(triangles.cell_indices, barycentric + steps[:, :1]) - points
    second_tangents = triangles.mesh.map_points(triangles.cell_indices, barycentric + steps[:, 1:]) - points
    normals = np.cross(first_tangents, second_tangents)
    return normals / (np.linalg.norm(normals, axis=2, keepdims=True) + 1e-300)


def _find_feature_edges(walls: Patches) -> Patches:
    """Return the edges at which the surface of a material has a crease."""
    edges = walls.facets
    midpoints = edges.corners.mean(axis=1).reshape(walls.corners.shape)
    normals = _compute_normals(walls, midpoints).reshape(-1, 3)
    twins = edges.find_twins(edges.materials)
    is_crease = (normals * normals[twins]).sum(axis=1) < _MAX_SMOOTH_COSINE
    return edges[is_crease & (twins > np.arange(len(edges)))]


def _find_silhouettes(walls: Patches, camera: _Camera) -> Patches:
    """Return the curves along which a curved surface turns away from the viewer."""
    triangles = walls.subdivide(np.inf, MAX_CRACK_WIDTH / camera.scale)
    cosines = _compute_normals(triangles, triangles.corners) @ camera.rotation[2]
    return triangles.cut(cosines.round(6))
