"""Quadrature rules for observed integrals. Each increment of `quadrature_level` about doubles the points."""

from dataclasses import replace

import numpy as np

from probpde.model.geometry.cells import Cells
from probpde.model.geometry.domain import Domain
from probpde.model.pde.boundary_conditions import Conditions
from probpde.model.pde.integration_regions import (
    BoundaryRegion,
    InteriorRegion,
    QuadratureMesh,
    QuadratureRule,
    label_as_smooth,
)
from probpde.model.pde.mesh_quadrature import build_mesh_rule
from probpde.numerics.arrays import Floats

# How much closer to the ends of an interval in space each level's panels come.
_DECADES_PER_LEVEL = 1.5


def split_unit_interval(quadrature_level: int, breakpoints: Floats) -> Floats:
    """Divide the interval from 0 to 1 into panels, once for each row of `breakpoints`.

    Args:
        quadrature_level: The refinement level.
        breakpoints: Shape (rows, breakpoints), in [0, 1]. Each becomes the end of a panel.

    Returns:
        The sorted panel ends, of shape (rows, panels + 1).
    """
    subdivision_count = 2**quadrature_level
    row_count = len(breakpoints)
    # An odd number of panels, so that successive rules share no panel ends and their difference shows a kink.
    uniform_ends = np.tile(np.linspace(0, 1, 8 * subdivision_count), (row_count, 1))
    if not breakpoints.size:
        return uniform_ends
    padded = np.pad(breakpoints, ((0, 0), (1, 1)), constant_values=(0, 1))
    interval_ends = np.sort(padded, axis=1)
    offsets = np.diff(interval_ends)[..., None] * np.arange(subdivision_count) / subdivision_count
    subdivided_ends = (interval_ends[:, :-1, None] + offsets).reshape(row_count, -1)
    return np.sort(np.hstack([uniform_ends, subdivided_ends]), axis=1)


def grade_unit_interval(quadrature_level: int) -> Floats:
    """Return panel ends that approach 0 and 1 geometrically, since uniform panels could all miss a boundary layer."""
    decades = _DECADES_PER_LEVEL * quadrature_level
    count = round(decades * (1 + quadrature_level / 2))
    distances = np.logspace(0, -decades, count + 1)[1:] / (8 * 2**quadrature_level)
    return np.r_[distances, 1 - distances]


def build_gauss_rule(starts: Floats, stops: Floats) -> tuple[Floats, Floats]:
    """Return the nodes and weights of each panel, along a new last axis."""
    nodes, weights = np.polynomial.legendre.leggauss(4)
    half_widths = (stops - starts)[..., None] / 2
    return starts[..., None] + half_widths * (nodes + 1), half_widths * weights


def build_square_root_rule(panel_ends: Floats, origins: Floats) -> tuple[Floats, Floats]:
    """Return a Gauss rule in √(t − origin) for each panel, where origin is the last of the sorted `origins` before it.

    After a step in a boundary value the flux decays like 1/√t. This rule integrates that exactly, and does not need
    the solution immediately after the step, which no discretisation resolves.

    Args:
        panel_ends: Shape (rows, panels + 1).
        origins: The start time and the times of jumps.

    Returns:
        The nodes and the weights, each of shape (rows, panels, 4).
    """
    starts = panel_ends[:, :-1]
    stops = panel_ends[:, 1:]
    origin_index = np.maximum(np.searchsorted(origins, (starts + stops) / 2) - 1, 0)
    # A limit before the first origin is outside the domain, and its nodes must stay there to be rejected.
    origin = np.minimum(origins[origin_index], np.minimum(starts, stops))
    square_roots, weights = build_gauss_rule(np.sqrt(starts - origin), np.sqrt(stops - origin))
    return origin[..., None] + square_roots**2, 2 * square_roots * weights


def build_region_rule(domain: Domain, boundary_selector: Conditions | None, quadrature_level: int) -> QuadratureRule:
    """Return a rule over the part of the boundary that `boundary_selector` gives, or over the domain if it is None."""
    dimension = domain.dimension
    if rule := build_mesh_rule(domain, boundary_selector, quadrature_level):
        return rule
    if boundary_selector is None:
        cell_count = round(min(13**dimension, 600) * 2.1**quadrature_level)
        mesh = QuadratureMesh.create_uniform(domain, cell_count)
        if dimension == 1 and quadrature_level:
            graded_ends = domain.lower + domain.widths * grade_unit_interval(quadrature_level)
            ends = np.unique(np.r_[mesh.cells.lower[:, 0], domain.upper, graded_ends])
            mesh = replace(mesh, cells=Cells.from_grid([ends]))
        return InteriorRegion().build_quadrature_rule(mesh, label_as_smooth, {})
    cell_count = round(14**dimension * 2 ** (quadrature_level * dimension / max(dimension - 1, 1)))
    mesh = QuadratureMesh.create_uniform(domain, cell_count)
    # A narrow strip could lie between the points at which a panel is sampled.
    cells = mesh.cells.subdivide_adaptively(boundary_selector.compute_refinement_priorities, 50 * 4**dimension)
    return BoundaryRegion(boundary_selector).build_quadrature_rule(replace(mesh, cells=cells), label_as_smooth, {})
