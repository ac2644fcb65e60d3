"""A depth buffer for triangles. Matplotlib only sorts whole polygons, which misdraws holes and hidden edges."""

from dataclasses import dataclass

import numpy as np

from probpde.numerics.arrays import Floats, Indices, Mask

MAX_CRACK_WIDTH = 0.3
"""In pixels. Each triangle is dilated by this, since neighbours on a curved surface may be subdivided differently."""
# In pixels. A point this far behind the surface is on it, as an edge at the bottom of a groove is.
_DEPTH_TOLERANCE = 2.0
_MIN_DOUBLED_AREA = 1e-9


@dataclass(frozen=True, eq=False)
class Raster:
    """The nearest triangle at each pixel. Pixel (row, column) is centred on x = column, y = row.

    Attributes:
        depths: The depth of that triangle, or -inf, with shape (rows, columns). Larger is nearer.
        pixels: The flat indices of the pixels that are covered.
        triangle_indices: The triangle at each of those.
        weights: The barycentric coordinates in it, with shape (covered pixels, 3).
    """

    depths: Floats
    pixels: Indices
    triangle_indices: Indices
    weights: Floats

    def is_visible(self, points: Floats) -> Mask:
        """Return whether no triangle hides each of `points`, of shape (n, 3): x, y and depth."""
        corners = np.floor(points[:, :2]).astype(int)
        offsets = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
        neighbours = np.clip(corners[:, None] + offsets, 0, np.flip(self.depths.shape) - 1)
        depths = self.depths[neighbours[..., 1], neighbours[..., 0]]
        return points[:, 2] + _DEPTH_TOLERANCE >= depths.min(axis=1)


def rasterise_triangles(triangles: Floats, shape: tuple[int, int]) -> Raster:
    """Draw `triangles`, of shape (n, 3, 3), into an image of `shape`. The last axis is x, y and depth, in pixels."""
    # Edge i is opposite vertex i. The doubled area between it and (x, y) is `normals`·(x, y) − `offsets`.
    starts = triangles[:, [1, 2, 0], :2]
    edges = triangles[:, [2, 0, 1], :2] - starts
    areas = edges[:, 0, 0] * edges[:, 1, 1] - edges[:, 0, 1] * edges[:, 1, 0]
    normals = edges[..., ::-1] * [-1, 1]
    normals *= np.sign(areas)[:, None, None]
    offsets = (normals * starts).sum(axis=2)
    margins = MAX_CRACK_WIDTH * np.linalg.norm(edges, axis=2)

    lower = np.ceil(starts.min(axis=1) - MAX_CRACK_WIDTH).astype(int).clip(0)
    upper = np.floor(starts.max(axis=1) + MAX_CRACK_WIDTH).astype(int).clip(max=np.flip(shape) - 1)
    heights = upper[:, 1] - lower[:, 1] + 1
    heights[np.abs(areas) < _MIN_DOUBLED_AREA] = 0
    span_triangles, span_rows = _expand_ranges(lower[:, 1], heights)
    # Along each row of a triangle, the three areas are `slopes`·x + `intercepts`.
    slopes = normals[span_triangles, :, 0]
    intercepts = normals[span_triangles, :, 1] * span_rows[:, None] - offsets[span_triangles]
    dilated_intercepts = intercepts + margins[span_triangles]
    limits = -dilated_intercepts / np.where(slopes == 0, 1, slopes)
    box_lefts = lower[span_triangles, :1]
    box_rights = upper[span_triangles, :1]
    left_limits = np.where(slopes > 0, limits, box_lefts)
    right_limits = np.where(slopes < 0, limits, box_rights)
    first_columns = np.ceil(left_limits.max(axis=1)).clip(0, shape[1]).astype(int)
    last_columns = np.floor(right_limits.min(axis=1)).clip(-1, shape[1] - 1).astype(int)
    spans, columns = _expand_ranges(first_columns, last_columns - first_columns + 1)

    triangle_indices = span_triangles[spans]
    weights = slopes[spans] * columns[:, None] + intercepts[spans]
    is_in_margin = (weights < 0) @ np.ones(3, dtype=bool)
    weights = weights.clip(0)
    weights /= (weights @ np.ones(3))[:, None]
    pixel_depths = np.einsum("nk,nk->n", weights, triangles[triangle_indices, :, 2])
    # The margin only fills cracks: beside a sliver its weights are far from the pixel's.
    pixel_depths -= is_in_margin
    pixels = span_rows[spans] * shape[1] + columns
    depths = np.full(shape[0] * shape[1], -np.inf)
    np.maximum.at(depths, pixels, pixel_depths)
    nearest = np.flatnonzero(pixel_depths == depths[pixels])
    return Raster(depths.reshape(shape), pixels[nearest], triangle_indices[nearest], weights[nearest])


def _expand_ranges(starts: Indices, lengths: Indices) -> tuple[Indices, Indices]:
    """Return the index of the range, and the value, for every member of every range. A negative length is empty."""
    lengths = lengths.clip(0)
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    shifts = starts + lengths - np.cumsum(lengths)
    return range_indices, np.arange(len(range_indices)) + shifts[range_indices]
