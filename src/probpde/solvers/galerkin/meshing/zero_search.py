"""Points on every component of a surface, found by interval arithmetic so that a small one is not overlooked."""

import itertools

import numpy as np

from probpde.model.formulas.interval_arithmetic import compute_bounds
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.bisection import bisect_segments
from probpde.solvers.galerkin.meshing.surfaces import Surface

# Each level halves the boxes, so the smallest are 1e-6 of the first.
_MAX_DEPTH = 20
# While a level has fewer boxes than this, those that are known to contain a zero are halved too, since they may
# contain a second component.
_MAX_CROSSED_BOX_COUNT = 500
_MAX_BOX_COUNT = 50_000
_MAX_POINTS_PER_LEVEL = 400
_BISECTION_COUNT = 24


def find_surface_points(surface: Surface, lower: Floats, upper: Floats, values: Values) -> Floats:
    """Return points at which `surface` changes sign in the box from `lower` to `upper`, which may be flat."""
    axes = np.flatnonzero(upper > lower)
    unit_corners = np.zeros((2 ** len(axes), len(lower)))
    unit_corners[:, axes] = list(itertools.product((0, 1), repeat=len(axes)))
    widths = upper - lower
    origins = lower[None]
    segments = []
    halves_crossed_boxes = True
    for _ in range(_MAX_DEPTH):
        widths = widths / 2
        origins = (origins[:, None] + unit_corners * widths).reshape(-1, len(lower))
        intervals = dict(zip(surface.coordinates, zip(origins.T, (origins + widths).T, strict=True), strict=True))
        minima, maxima = compute_bounds(surface.formula, {**values, **intervals}, len(origins))
        origins = origins[(minima[:, 0] < 0) & (maxima[:, 0] >= 0)]
        corners = origins[:, None] + unit_corners * widths
        levels = surface.evaluate(corners, values)
        is_crossed = (levels < 0).any(axis=1) & (levels >= 0).any(axis=1)
        halves_crossed_boxes &= len(origins) < _MAX_CROSSED_BOX_COUNT // 2 ** (len(axes) - 1)
        if not halves_crossed_boxes:
            rows = np.flatnonzero(is_crossed)
            rows = rows[:: 1 + len(rows) // _MAX_POINTS_PER_LEVEL]
            ends = np.column_stack([(levels[rows] < 0).argmax(axis=1), (levels[rows] >= 0).argmax(axis=1)])
            segments.append(corners[rows[:, None], ends])
            origins = origins[~is_crossed]
        if not 0 < len(origins) * len(unit_corners) <= _MAX_BOX_COUNT:
            break
    if halves_crossed_boxes:
        return corners[is_crossed].mean(axis=1)
    starts, ends = np.concatenate(segments).swapaxes(0, 1)
    return bisect_segments(lambda points: surface.evaluate(points, values) < 0, starts, ends, _BISECTION_COUNT)[1]
