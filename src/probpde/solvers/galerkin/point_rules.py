"""Quadrature rules for the regions that need not follow the mesh: points, line sources and slices."""

import math

import numpy as np

from probpde.errors import UndefinedError
from probpde.model.geometry.domain import Domain
from probpde.model.pde.integration_regions import QuadratureMesh, QuadratureRule, SliceRegion
from probpde.model.pde.point_sources import PointSource
from probpde.model.pde.scalars import IntegralTerm
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Mask, Values
from probpde.solvers.galerkin.base_mesh import MeshedDomain

# A line crosses cells between which the basis has kinks, so it gets this many points for each node along an axis.
_LINE_POINTS_PER_NODE = 40
# Facets make up a slice if their total area is within this fraction of its own.
_MAX_AREA_ERROR = 1e-6


def build_point_rule(point: Floats, values: Values, unknown_count: int) -> QuadratureRule:
    return QuadratureRule(point[None], np.ones(1), np.zeros((1, len(point))))


def build_source_rule(source: PointSource, domain: Domain, values: Values, unknown_count: int) -> QuadratureRule:
    """Return the location of a point source, or a midpoint rule along the part of a line source in the domain."""
    points = domain.wrap_points(source.compute_location(domain, values)[None])
    weights = np.ones(1)
    for axis in set(range(domain.dimension)) - set(source.axes):
        count = math.ceil(_LINE_POINTS_PER_NODE * unknown_count ** (1 / domain.dimension))
        points = np.repeat(points, count, axis=0)
        points[:, axis] = domain.lower[axis] + domain.widths[axis] * (np.arange(count) + 0.5) / count
        weights = np.full(count, domain.widths[axis] / count)
    is_inside = domain.contains(points)
    if not is_inside.any():
        raise UndefinedError(f"the point source at {domain.describe_outside_point(points[0])}")
    return QuadratureRule(points[is_inside], weights[is_inside], 0 * points[is_inside])


def build_slice_rule(
    integral: IntegralTerm, pde_system: PdeSystem, values: Values, unknown_count: int
) -> QuadratureRule:
    """The rule changes with the number of unknowns, so the finer solve shows its error."""
    mesh = QuadratureMesh.create_uniform(pde_system.domain, unknown_count)
    return integral.build_quadrature_rule(mesh, pde_system.materials, values)


def find_slice_facets(region: SliceRegion, domain: Domain, meshed: MeshedDomain) -> Mask | None:
    """Return the samples of `meshed.boundary` whose facets tile `region`, or None if it is no such part."""
    if region.dimension != domain.dimension - 1 or len(region.limits) != domain.dimension:
        return None
    if any(formula.names for _, formula in region.limits):
        return None
    samples = meshed.boundary
    is_selected = np.ones(len(samples), dtype=bool)
    area = 1.0
    for axis, formula in region.limits:
        limits = formula.evaluate_columns({}, ())
        offsets = samples.points[:, axis] - np.clip(samples.points[:, axis], limits[0], limits[-1])
        is_selected &= np.abs(offsets) <= 100 * domain.tolerance[axis]
        area *= np.diff(limits).prod()
    corners = meshed.mesh.corners[samples.cell_indices[is_selected]]
    is_on_facet = np.arange(domain.dimension + 1) != meshed.boundary_facets[is_selected, None]
    corners = corners[is_on_facet].reshape(-1, domain.dimension, domain.dimension)
    edges = corners[:, 1:] - corners[:, :1]
    facet_area = np.sqrt(np.linalg.det(edges @ edges.mT)).sum() / math.factorial(domain.dimension - 1)
    return is_selected if abs(facet_area - area) < _MAX_AREA_ERROR * area else None
