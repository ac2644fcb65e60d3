"""Parametrisations of surfaces by unit boxes, on which a quadrature rule can be graded."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from probpde.model.geometry.cells import Cells
from probpde.model.geometry.meshed_shapes import MeshedShape
from probpde.model.geometry.polyhedra import Polyhedron
from probpde.model.geometry.shapes import AbstractShape, Ball, Polygons, Prism
from probpde.model.geometry.simplices import Simplices, collapse_unit_box, compute_densities
from probpde.numerics.arrays import Floats, Indices

# Few enough to be cheap, and enough that no sector of a circle turns back on itself.
_SECTOR_COUNT = 8

type Parametrisation = Callable[[Indices, Floats], tuple[Floats, Floats]]
"""Maps patch indices of shape (points,) and chart coordinates of shape (points, chart dimension) to the points in
space and the Jacobian determinant at each."""


@dataclass(frozen=True)
class Chart:
    """A surface or a volume that consists of parametrised patches.

    Attributes:
        panels: Cells in chart coordinates. The root index of a panel is the index of its patch.
        map_to_space: The parametrisation of the patches.
    """

    panels: Cells
    map_to_space: Parametrisation

    @classmethod
    def from_unit_boxes(cls, patch_count: int, dimension: int, parametrisation: Parametrisation) -> Chart:
        """Return a chart with one panel, the unit box, for each patch."""
        shape = (patch_count, dimension)
        return cls(Cells(np.zeros(shape), np.ones(shape), np.arange(patch_count)), parametrisation)


def build_surface_chart(shape: AbstractShape) -> Chart:
    match shape:
        case Ball():
            return _build_ball_chart(shape)
        case Prism():
            return _build_prism_chart(shape)
        case Polygons():
            return _build_simplex_chart(shape.edges)
        case Polyhedron():
            return _build_simplex_chart(shape.face_vertices)
        case MeshedShape():
            return _build_facet_chart(shape.mesh.boundary.facets)
    raise NotImplementedError(f"there is no chart of a {type(shape).__name__}")


def _build_ball_chart(ball: Ball) -> Chart:
    def map_sectors(sector_indices: Indices, unit_coordinates: Floats) -> tuple[Floats, Floats]:
        azimuths = 2 * np.pi * (sector_indices + unit_coordinates[:, 0]) / _SECTOR_COUNT
        normals = np.column_stack([np.cos(azimuths), np.sin(azimuths)])
        jacobians = np.full(len(azimuths), 2 * np.pi * ball.radius / _SECTOR_COUNT)
        if ball.dimension == 3:
            polar_angles = np.pi * unit_coordinates[:, 1]
            ring_radii = np.sin(polar_angles)
            radial_parts = normals * ring_radii[:, None]
            normals = np.column_stack([radial_parts, np.cos(polar_angles)])
            jacobians *= np.pi * ball.radius * ring_radii
        return np.asarray(ball.centre) + ball.radius * normals, jacobians

    return Chart.from_unit_boxes(_SECTOR_COUNT, ball.dimension - 1, map_sectors)


def _build_prism_chart(prism: Prism) -> Chart:
    base_chart = build_surface_chart(prism.base)
    lengths = np.subtract(prism.upper, prism.lower)

    def map_patches(patch_indices: Indices, unit_coordinates: Floats) -> tuple[Floats, Floats]:
        base_points, base_jacobians = base_chart.map_to_space(patch_indices, unit_coordinates[:, : -len(lengths)])
        extruded_coordinates = prism.lower + lengths * unit_coordinates[:, -len(lengths) :]
        return np.hstack([base_points, extruded_coordinates]), base_jacobians * lengths.prod()

    panels = base_chart.panels
    padding = (0, 0), (0, len(lengths))
    lower, upper = np.pad(panels.lower, padding), np.pad(panels.upper, padding, constant_values=1)
    return Chart(Cells(lower, upper, panels.root_indices), map_patches)


def _build_simplex_chart(vertices: Floats) -> Chart:
    """Return the chart of straight facets, whose `vertices` have the shape (facets, dimension, dimension)."""
    return _build_facet_chart(Simplices(vertices, vertices.shape[1] - 1))


def _build_facet_chart(facets: Simplices) -> Chart:
    """Return the chart of segments or triangles. A triangle is a square with one side collapsed."""

    def map_facets(indices: Indices, unit_coordinates: Floats) -> tuple[Floats, Floats]:
        barycentric, jacobians = collapse_unit_box(unit_coordinates)
        origins = facets.corners[indices, 0]
        offsets, tangents = facets.linearise(indices, barycentric, origins)
        return origins + offsets, jacobians * compute_densities(tangents)

    panels = Chart.from_unit_boxes(len(facets), facets.dimension, map_facets).panels
    # A rule of low order on a whole curved facet would have an error that no later refinement reveals.
    is_curved = facets.deviations > 0
    return Chart(Cells.concatenate([panels[~is_curved], panels[is_curved].split()]), map_facets)
