"""Shapes that consist of the cells of a mesh, and their named solids and faces."""

import hashlib
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from probpde.model.geometry.shapes import AbstractShape, SurfaceQuadrature
from probpde.model.geometry.simplex_search import CellSearch, FacetSearch, NearestFacets, sample_facets
from probpde.model.geometry.simplices import Simplices
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.caching import BoundedCache
from probpde.numerics.simplex import find_neighbours

# As fractions of the bounding box's diagonal:
_SURFACE_TOLERANCE = 1e-4  # A point within this distance of a face is on it, since sensor coordinates are rounded.
_MAX_SEAM_WIDTH = 1e-5  # A narrower gap between cells is a defect of the mesh, and not a feature.
# Within this distance of an interface, its facets decide the side. Solvers test points that are closer to it than
# the tolerance of the search for a cell.
_INTERFACE_BAND = 1e-8
# `_MAX_SEAM_WIDTH` as a fraction of the facet's size, for a mesh that is graded down to tiny features.
_MAX_LOCAL_SEAM_WIDTH = 1e-2
# A boundary whose normal has a smaller cosine with that of a face only crosses the face.
_MIN_NORMAL_COSINE = 0.9
# The regions of one mesh are evaluated at the same points in turn.
_CACHED_QUERY_COUNT = 4


class _PickledByFields:
    """A dataclass whose search structures are rebuilt after pickling."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


@dataclass(frozen=True, eq=False)
class Surface(_PickledByFields):
    """Facets, with a search for the nearest.

    Attributes:
        facets: Segments in 2-D, or triangles in 3-D.
        geometry_error: The largest distance between them and the CAD surface that they approximate.
    """

    facets: Simplices
    geometry_error: float = 0.0

    @cached_property
    def bounds(self) -> tuple[Floats, Floats]:
        return self.facets.compute_bounds()

    @cached_property
    def diagonal(self) -> float:
        return float(np.linalg.norm(self.bounds[1] - self.bounds[0]))

    @property
    def tolerance(self) -> float:
        return _SURFACE_TOLERANCE * self.diagonal + self.geometry_error

    def find_nearest(self, points: Floats) -> NearestFacets:
        """The result is cached, and must not be modified."""
        return self._cache.get_or_compute(points.tobytes(), lambda: self._search.find_nearest(points))

    @cached_property
    def _search(self) -> FacetSearch:
        return FacetSearch(self.facets, self.tolerance)

    @cached_property
    def _cache(self) -> BoundedCache[bytes, NearestFacets]:
        return BoundedCache(_CACHED_QUERY_COUNT)


@dataclass(frozen=True, eq=False)
class SimplexMesh(_PickledByFields):
    """Triangles or tetrahedra.

    Attributes:
        vertex_indices: Of each cell, in ascending order, with shape (cells, dimension + 1).
        cells: Their maps, whose corners are in that order.
        geometry_error: As in `Surface`.
    """

    vertex_indices: Indices
    cells: Simplices
    geometry_error: float = 0.0

    @cached_property
    def neighbours(self) -> Indices:
        """The cell across each facet, or -1 at the boundary, with the shape of `vertex_indices`."""
        return find_neighbours(self.vertex_indices)

    @cached_property
    def boundary_facets(self) -> tuple[Indices, Indices]:
        """For each facet of `boundary`: its cell, and its index within that cell."""
        cell_indices, facet_indices = np.nonzero(self.neighbours < 0)
        return cell_indices, facet_indices

    @cached_property
    def boundary(self) -> Surface:
        return Surface(self.cells.extract_facets(*self.boundary_facets), self.geometry_error)

    @property
    def boundary_vertex_indices(self) -> Indices:
        """The ascending vertex indices of each facet of `boundary`."""
        cell_indices, facet_indices = self.boundary_facets
        is_in_facet = np.arange(self.cells.dimension + 1) != facet_indices[:, None]
        return self.vertex_indices[cell_indices][is_in_facet].reshape(len(cell_indices), -1)

    def find_cells(self, points: Floats) -> Indices:
        """Return the cell that contains each point, or -1. The result is cached, and must not be modified."""
        return self._cache.get_or_compute(points.tobytes(), lambda: self._search.find_cells(points))

    def find_nearest_cells(self, points: Floats) -> Indices:
        cell_indices = self.find_cells(points).copy()
        is_outside = cell_indices < 0
        if is_outside.any():
            cell_indices[is_outside] = self.boundary_facets[0][self.boundary.find_nearest(points[is_outside]).indices]
        return cell_indices

    @property
    def defect(self) -> str | None:
        """Why the cells do not tile their union and meet face to face, or None if they do."""
        return self.cell_defect or self.seam_defect

    @cached_property
    def cell_defect(self) -> str | None:
        cells = self.cells
        is_invalid = cells.find_flat_cells()
        if not is_invalid.any():
            is_invalid = cells.compute_distortions() <= 0
            # The cells on the two sides of a facet induce opposite orientations on it.
            orientations = np.sign(cells.corner_determinants)[:, None] * (-1) ** np.arange(cells.dimension + 1)
            indices, facets = np.nonzero(self.neighbours >= 0)
            others = self.neighbours[indices, facets]
            other_facets = (self.neighbours[others] == indices[:, None]).argmax(axis=1)
            is_invalid[indices[orientations[indices, facets] == orientations[others, other_facets]]] = True
        if is_invalid.any():
            return f"the cell at {_format_point(cells.corners[is_invalid.argmax()].mean(axis=0))} is flat or inverted"
        return None

    @cached_property
    def seam_defect(self) -> str | None:
        """It is meaningful only if there is no `cell_defect`."""
        points, facet_indices, normals, _ = sample_facets(self.boundary.facets, 0)
        sizes = self.boundary.facets.sizes[facet_indices]
        widths = np.minimum(_MAX_SEAM_WIDTH * self.boundary.diagonal, _MAX_LOCAL_SEAM_WIDTH * sizes)
        is_seam = self._search.find_cells(points + widths[:, None] * normals) >= 0
        if is_seam.any():
            return f"two parts touch or overlap at {_format_point(points[is_seam.argmax()])} without sharing a face"
        return None

    @cached_property
    def _search(self) -> CellSearch:
        return CellSearch(self.cells)

    @cached_property
    def _cache(self) -> BoundedCache[bytes, Indices]:
        return BoundedCache(_CACHED_QUERY_COUNT)


@dataclass(frozen=True, eq=False)
class Solid(_PickledByFields):
    """The cells of `mesh` for which `is_member` is true. A point outside the mesh belongs with the nearest cell."""

    kind: ClassVar[Literal["solid"]] = "solid"
    label: str
    """The name as it is in the file."""
    mesh: SimplexMesh
    is_member: Mask

    @property
    def dimension(self) -> int:
        return self.mesh.cells.dimension

    @property
    def simplices(self) -> Simplices:
        return self.mesh.cells[self.is_member]

    @cached_property
    def digest(self) -> str:
        return _compute_digest(self.mesh.cells, self.is_member)

    @property
    def defect(self) -> str | None:
        if defect := self.mesh.defect:
            remedy = "smaller cells there" if self.mesh.cell_defect else "BooleanFragments or Coherence"
            return f"{defect}; mesh it again with {remedy}"
        return None

    def contains(self, points: Floats) -> Mask:
        return self.is_member[self.mesh.find_nearest_cells(points)]

    def evaluate_level_set(self, points: Floats) -> Floats:
        """Return the distance to the interface with the other cells, which is positive inside the solid.

        The solid's part of the boundary is no zero of it, so boundary conditions see the solid's material.
        """
        signs = np.where(self.contains(points), 1, -1)
        diagonal = self.mesh.boundary.diagonal
        if self.interface is None:
            return signs * diagonal
        nearest = self.interface.find_nearest(points)
        return np.where(nearest.distances < _INTERFACE_BAND * diagonal, -nearest.heights, signs * nearest.distances)

    def evaluate_level_set_gradient(self, points: Floats) -> Floats:
        return np.zeros(points.shape) if self.interface is None else -self.interface.find_nearest(points).normals

    @cached_property
    def interface(self) -> Surface | None:
        """The facets between the solid and the other cells, with normals that point out of the solid."""
        neighbours = self.mesh.neighbours
        is_interface = self.is_member[:, None] & (neighbours >= 0) & ~self.is_member[neighbours]
        return Surface(self.mesh.cells.extract_facets(*np.nonzero(is_interface))) if is_interface.any() else None


@dataclass(frozen=True, eq=False)
class Face(_PickledByFields):
    """The facets of `boundary` for which `is_member` is true. There are none if the file's group is interior."""

    kind: ClassVar[Literal["face"]] = "face"
    label: str
    """The name as it is in the file."""
    boundary: Surface
    is_member: Mask

    @property
    def dimension(self) -> int:
        return self.boundary.facets.dimension + 1

    @property
    def simplices(self) -> Simplices:
        return self.boundary.facets[self.is_member]

    @cached_property
    def digest(self) -> str:
        return _compute_digest(self.boundary.facets, self.is_member)

    @property
    def defect(self) -> str | None:
        return None if self.is_member.any() else "it lies inside the shape, and only the boundary has faces"

    def contains(self, points: Floats, normals: Floats | None = None) -> Mask:
        """Return whether each point is on the face, and whether any `normals` of the domain are the face's own."""
        nearest = self.boundary.find_nearest(points)
        is_on_face = self.is_member[nearest.indices] & (nearest.distances <= self.boundary.tolerance)
        if normals is None:
            return is_on_face
        return is_on_face & (np.abs(np.vecdot(normals, nearest.normals)) > _MIN_NORMAL_COSINE)

    def compute_bounds(self, centres: Floats, radii: Floats) -> tuple[Mask, Mask]:
        """Return whether all, and whether any, of the boundary within each ball is part of the face."""
        is_near_face, is_near_rest = (
            surface.find_nearest(centres).distances <= radii if surface else np.zeros(len(centres), dtype=bool)
            for surface in self._sides
        )
        is_on_face = self.contains(centres)
        return (is_near_face | is_on_face) & ~is_near_rest, is_near_face | is_on_face

    @cached_property
    def _sides(self) -> list[Surface | None]:
        """The face, and the rest of the boundary."""
        masks = self.is_member, ~self.is_member
        return [Surface(self.boundary.facets[mask]) if mask.any() else None for mask in masks]


def _format_point(point: Floats) -> str:
    return f"({', '.join(f'{coordinate:.6g}' for coordinate in point)})"


def _compute_digest(simplices: Simplices, is_member: Mask) -> str:
    return hashlib.sha256(simplices.nodes.tobytes() + is_member.tobytes()).hexdigest()


class CadModel(NamedTuple):
    """The solids that a mesh was generated from.

    Attributes:
        geometry: A pickled `OCCGeometry` of Netgen, in millimetres. Only a solver that remeshes it needs Netgen.
        unit: The name of the file's unit of length, which is that of the mesh.
        unit_length: That unit in millimetres.
    """

    geometry: bytes
    unit: str
    unit_length: float


@dataclass(frozen=True, eq=False)
class MeshedShape(AbstractShape):
    """The union of the cells of a conforming mesh. A point within rounding error of the surface counts as inside."""

    mesh: SimplexMesh
    regions: tuple[Solid | Face, ...] = ()
    cad_model: CadModel | None = None

    @property
    def bounds(self) -> tuple[Floats, Floats]:
        lower, upper = self.mesh.boundary.bounds
        return lower.copy(), upper.copy()

    @property
    def geometry_error(self) -> float:
        return self.mesh.geometry_error

    def contains(self, points: Floats) -> Mask:
        return self.mesh.find_cells(points) >= 0

    def find_nearest_surface(self, points: Floats) -> tuple[Floats, Floats]:
        nearest = self.mesh.boundary.find_nearest(points)
        return nearest.distances.copy(), nearest.normals.copy()

    def sample_surface(self, target_count: int) -> SurfaceQuadrature:
        points, _, normals, areas = sample_facets(self.mesh.boundary.facets, target_count)
        return SurfaceQuadrature(points, normals, areas)
