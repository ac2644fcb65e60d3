"""A mesh in display coordinates, in which equal distances look equal."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from probpde.model.geometry.domain import Domain
from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.cell_mesh import CellMesh, Patches, build_unit_cube_mesh
from probpde.numerics.simplex import get_lattice

# A thinner part, such as an aquifer, is stretched to this fraction of its length.
_MIN_EXTENT = 0.2
# The order of the lattice on the boundary from which the bounding box is found.
_BOUNDING_ORDER = 4
# That lattice may miss where a curved surface touches the box of the domain, by up to this fraction of its width.
_MAX_BOUNDING_ERROR = 0.01


class DisplayMesh:
    """Display coordinates run from 0 to `extents`, the largest of which is 1, and are logarithmic where the axis is.

    Attributes:
        cells: The cells of the mesh, with display coordinates.
    """

    def __init__(self, space: Domain, mesh: CellMesh | None, min_extent: float = _MIN_EXTENT) -> None:
        """If `mesh` is None, `space` is a box in three dimensions."""
        self._space = space
        self.coordinates = space.coordinates
        lower, upper = (space.lower, space.upper) if mesh is None else _find_bounding_box(space, mesh)
        self._origin = self._take_logarithms(lower)
        self._widths = self._take_logarithms(upper) - self._origin
        self.extents = np.maximum((upper - lower) / (upper - lower).max(), min_extent)
        source = mesh or build_unit_cube_mesh()

        def map_points(cell_indices: Indices, barycentric: Floats) -> Floats:
            points = source.map_points(cell_indices, barycentric)
            return points * self.extents if mesh is None else self.from_domain(points)

        self.cells = Patches.from_cells(replace(source, map_points=map_points))

    @cached_property
    def boundary(self) -> Patches:
        facets = self.cells.facets
        return facets[facets.find_twins() < 0]

    @cached_property
    def walls(self) -> Patches:
        """The closed surface of each material, which has each interface from both sides."""
        facets = self.cells.facets
        return facets[facets.find_twins(facets.materials) < 0]

    def from_domain(self, points: Floats) -> Floats:
        return (self._take_logarithms(points) - self._origin) * (self.extents / self._widths)

    def to_domain(self, points: Floats) -> Floats:
        coordinates = self._origin + points * (self._widths / self.extents)
        is_logarithmic = list(self._space.logarithmic)
        coordinates[..., is_logarithmic] = np.exp(coordinates[..., is_logarithmic])
        return coordinates.clip(self._space.lower, self._space.upper)

    def format_coordinate(self, point: Floats, axis: int) -> str:
        """Return one coordinate of a display `point` in the user's units, with as many digits as can be seen."""
        value = self.to_domain(point)[axis]
        scale = value if self._space.logarithmic[axis] else self._widths[axis]
        # Adding zero turns -0.0 into 0.0.
        return f"{round(value, 2 - math.floor(math.log10(scale))) + 0:.10g}"

    def _take_logarithms(self, points: Floats) -> Floats:
        if not any(self._space.logarithmic):
            return points
        return np.log(points, out=points.copy(), where=self._space.logarithmic)


def _find_bounding_box(space: Domain, mesh: CellMesh) -> tuple[Floats, Floats]:
    facets = Patches.from_cells(mesh).facets
    boundary = facets[facets.find_twins() < 0]
    points = mesh.map_points(boundary.cell_indices, get_lattice(boundary.dimension, _BOUNDING_ORDER) @ boundary.corners)
    limits = np.array([points.min(axis=(0, 1)), points.max(axis=(0, 1))])
    box_limits = np.array([space.lower, space.upper])
    is_at_box = np.abs(limits - box_limits) < _MAX_BOUNDING_ERROR * space.widths
    lower, upper = np.where(is_at_box, box_limits, limits)
    return lower, upper
