"""The cell size of a base mesh, where no geometric feature forces a smaller one."""

import numpy as np

from probpde.model.geometry.domain import Domain
from probpde.numerics.arrays import Floats

LOGARITHMIC_RATIO = 2.5
"""The ratio of the two ends of a cell along a logarithmic axis."""
LAYER_RATIO = 3.0
"""The ratio of the distances of successive vertices of a boundary layer from the boundary."""
MIN_PERIODIC_WIDTHS = 4
"""An unstructured mesh has this many cell widths along a periodic axis, so that no edge spans half of it."""
MERGE_TOLERANCE_FACTOR = 40
"""Surfaces within this multiple of the domain's tolerance are one surface.

It is twice the distance within which `Materials` and `Conditions` take a level set to lie in the boundary.
"""
# With fewer cells of a grid along a periodic axis, two different edges would have the same pair of vertices.
_MIN_PERIODIC_CELLS = 3
# With more, the flat cells of a boundary layer in two or three dimensions would be most of the mesh.
_MAX_LAYER_COUNT = 6
# By dimension: the number of boxes that fill a domain without features. Each box is 1, 2 or 6 simplices.
_TARGET_BOX_COUNTS = {1: 4, 2: 16, 3: 27}


def compute_cell_widths(domain: Domain, axis_scales: Floats, widths: Floats | None = None) -> Floats:
    """Return the target cell width along each axis, which is proportional to `axis_scales`.

    An axis that is shorter than its target has one cell, so plates and rods have no more cells than a cube.

    Args:
        domain: The spatial domain.
        axis_scales: Lengths that diffusion treats as equal, with shape (d,).
        widths: The extent of the region to fill. The default is `compute_occupied_widths`.
    """
    lengths = np.sort((compute_occupied_widths(domain) if widths is None else widths) / axis_scales)
    box_count = _TARGET_BOX_COUNTS[domain.dimension]
    sizes = [(lengths[start:].prod() / box_count) ** (1 / (len(lengths) - start)) for start in range(len(lengths))]
    return max(sizes) * axis_scales


def compute_occupied_widths(domain: Domain) -> Floats:
    """Return the extent of the part of the box that the outline's bounding box covers."""
    lower, upper = domain.lower, domain.upper
    if domain.shapes and not domain.shapes[0].is_hole:
        outline_lower, outline_upper = domain.shapes[0].shape.bounds
        lower, upper = np.maximum(lower, outline_lower), np.minimum(upper, outline_upper)
    return upper - lower


def add_boundary_layers(line: Floats, layer_widths: Floats) -> Floats:
    """Return the ascending positions `line`, with cells that grow from `layer_widths` at its two ends."""
    positions = [line]
    for end, neighbour, width in zip(line[[0, -1]], line[[1, -2]], layer_widths, strict=True):
        # A single cell is shared between the two ends.
        length = (neighbour - end) / (2 if len(line) == 2 else 1)
        count = np.log(abs(length) / min(width, abs(length))) / np.log(LAYER_RATIO)
        fractions = LAYER_RATIO ** -np.arange(1.0, min(round(count), _MAX_LAYER_COUNT) + 1)
        positions.append(end + length * fractions)
    return np.unique(np.concatenate(positions))


def add_geometric_layers(line: Floats, layer_widths: Floats) -> Floats:
    """Like `add_boundary_layers`, but with any number of cells, of which the first has exactly the given width."""
    positions = [line]
    for end, neighbour, width in zip(line[[0, -1]], line[[1, -2]], layer_widths, strict=True):
        length = (neighbour - end) / (2 if len(line) == 2 else 1)
        count = round(np.log(abs(length) / min(width, abs(length))) / np.log(LAYER_RATIO))
        positions.append(end + np.copysign(width, length) * LAYER_RATIO ** np.arange(count))
    return np.unique(np.concatenate(positions))


def subdivide_axis(domain: Domain, axis: int, breakpoints: Floats, cell_width: float) -> Floats:
    """Return the ascending `breakpoints`, which include both ends of `axis`, with the long intervals subdivided."""
    if domain.periodic[axis]:
        cell_width = min(cell_width, domain.widths[axis] / _MIN_PERIODIC_CELLS)
    if domain.logarithmic[axis]:
        lengths = np.diff(np.log(breakpoints)) / np.log(LOGARITHMIC_RATIO)
        # A narrow range is nearly linear, and needs as many cells as a linear one.
        lengths *= max(1, min(domain.widths[axis] / cell_width, _TARGET_BOX_COUNTS[1]) / lengths.sum())
    else:
        lengths = np.diff(breakpoints) / cell_width
    # Rounding first keeps the counts of equal intervals equal.
    counts = np.maximum(np.floor(lengths.round(6) + 0.5), 1).astype(int)
    while domain.periodic[axis] and counts.sum() < _MIN_PERIODIC_CELLS:
        counts[np.argmax(lengths / counts)] += 1
    intervals = zip(breakpoints[:-1], breakpoints[1:], counts, strict=True)
    grids = [
        np.geomspace(start, stop, count + 1) if domain.logarithmic[axis] else np.linspace(start, stop, count + 1)
        for start, stop, count in intervals
    ]
    pieces = [grid[1:] for grid in grids]
    return np.concatenate([breakpoints[:1], *pieces])
