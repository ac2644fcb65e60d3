"""Quadrature on the cells and facets of an imported mesh, which follow its solids and faces exactly."""

import numpy as np
import sympy

from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.forms import bind_coordinates, bind_normals
from probpde.model.formulas.regions import OnFace
from probpde.model.geometry.cut_cell_quadrature import build_gauss_quadrature
from probpde.model.geometry.domain import Domain
from probpde.model.geometry.meshed_shapes import MeshedShape
from probpde.model.geometry.simplices import (
    Simplices,
    build_simplex_rule,
    collapse_unit_box,
    compute_densities,
    compute_normals,
)
from probpde.model.geometry.surface_charts import Chart
from probpde.model.pde.boundary_conditions import Condition, Conditions
from probpde.model.pde.integration_regions import QuadratureRule
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.simplex import get_lattice

# A rule has at least about this many points. It is not used on more simplices than the limit, since its cost would be
# set by the file and not by the solution.
_MIN_POINT_COUNT = 300
_MAX_SIMPLEX_COUNT = 20_000
# A facet is tested on a lattice of this order, shrunk by this fraction so that an edge may lie in a selector's limit.
_PROBE_ORDER = 6
_PROBE_MARGIN = 1e-4


def build_mesh_rule(domain: Domain, selector: Conditions | None, quadrature_level: int) -> QuadratureRule | None:
    """Return a rule over the part of the boundary that `selector` gives, or over the domain if it is None.

    Returns:
        None unless the outline is a mesh that has the whole region, in few enough simplices.
    """
    shape = domain.shapes[0].shape if domain.shapes and not domain.shapes[0].is_hole else None
    if not isinstance(shape, MeshedShape):
        return None
    if selector is None:
        is_usable = domain.meshed_shape and len(shape.mesh.cells) <= _MAX_SIMPLEX_COUNT
        return _build_gauss_rule(shape.mesh.cells, domain, quadrature_level) if is_usable else None
    facets = shape.mesh.boundary.facets
    facet_selector = _FacetSelector(shape, selector.on_boundary[0], domain)
    if not domain.meshed_shape and not facet_selector.is_within_faces:
        return None
    probes = (1 - _PROBE_MARGIN) * get_lattice(facets.dimension, _PROBE_ORDER) + _PROBE_MARGIN / domain.dimension
    points = facets.map_points(probes).reshape(-1, domain.dimension)
    normals = compute_normals(facets.compute_tangents(probes)).reshape(points.shape)
    indices = np.arange(len(facets)).repeat(len(probes))
    is_selected = facet_selector.select_points(indices, points, normals).reshape(len(facets), -1)
    is_whole = is_selected.all(axis=1)
    if not is_selected.any() or is_whole.sum() > _MAX_SIMPLEX_COUNT:
        return None
    parts = [_build_gauss_rule(facets[is_whole], domain, quadrature_level)] if is_whole.any() else []
    if len(cut_indices := np.flatnonzero(is_selected.any(axis=1) & ~is_whole)):
        parts.append(_build_cut_rule(facets, cut_indices, facet_selector, quadrature_level))
    return QuadratureRule(*map(np.concatenate, zip(*parts, strict=True)))


class _FacetSelector:
    """Evaluates a selector at points whose facets are known, which needs no search for the nearest facet.

    Attributes:
        is_within_faces: Whether it can hold only on the named faces of the outline.
    """

    def __init__(self, shape: MeshedShape, condition: Condition, domain: Domain) -> None:
        self._domain = domain
        self._shape = shape
        predicate = condition.predicate.expressions[0] if condition.predicate else sympy.S.One
        calls = sorted(predicate.atoms(OnFace), key=sympy.default_sort_key)
        symbols = {
            call: sympy.Symbol(f"({call.args[0].name})")
            for call in calls
            if call.args[0].geometry.digest in {region.digest for region in shape.regions}
        }
        self._members = {symbol.name: call.args[0].geometry.is_member for call, symbol in symbols.items()}
        self._formula = Formula(predicate.xreplace(symbols))
        self.is_within_faces = predicate.xreplace(dict.fromkeys(symbols, sympy.S.Zero)) == 0

    def select_points(self, facet_indices: Indices, points: Floats, normals: Floats) -> Mask:
        domain = self._domain
        inputs = {
            **{name: is_member[facet_indices] for name, is_member in self._members.items()},
            **bind_coordinates(domain.coordinates, points),
            **bind_normals(domain.coordinates, normals),
        }
        margins = domain.tolerance + 2 * self._shape.geometry_error
        is_selected = self._formula.evaluate_columns(inputs, (len(points),))[:, 0] > 0
        is_selected &= ((points >= domain.lower - margins) & (points <= domain.upper + margins)).all(axis=1)
        for hole in domain.shapes[1:]:
            is_selected[is_selected] = hole.is_on_domain_side(points[is_selected])
        return is_selected

    def clip_points(self, points: Floats) -> Floats:
        return np.clip(points, self._domain.lower, self._domain.upper)


def _build_gauss_rule(simplices: Simplices, domain: Domain, quadrature_level: int) -> QuadratureRule:
    min_count = max(2, round((_MIN_POINT_COUNT / len(simplices)) ** (1 / simplices.dimension)))
    count = max(min_count + quadrature_level, round(min_count * 2 ** (quadrature_level / simplices.dimension)))
    points, weights = simplices.build_quadrature(count)
    normals = np.zeros(points.shape)
    if simplices.dimension < domain.dimension:
        normals = compute_normals(simplices.compute_tangents(build_simplex_rule(simplices.dimension, count)[0]))
    # A curved surface that touches the box may cross it by its geometry error.
    points = np.clip(points.reshape(-1, domain.dimension), domain.lower, domain.upper)
    return QuadratureRule(points, weights.ravel(), normals.reshape(points.shape))


def _build_cut_rule(facets: Simplices, indices: Indices, selector: _FacetSelector, level: int) -> QuadratureRule:
    """Return a rule over the selected part of the facets with these `indices`."""
    dimension = facets.dimension + 1

    def map_facets(rows: Indices, unit_coordinates: Floats) -> tuple[Floats, Floats]:
        """Each point is followed by its normal and by the index of its facet."""
        barycentric, jacobians = collapse_unit_box(unit_coordinates)
        origins = facets.corners[indices[rows], 0]
        offsets, tangents = facets.linearise(indices[rows], barycentric, origins)
        columns = [origins + offsets, compute_normals(tangents), indices[rows]]
        return np.column_stack(columns), jacobians * compute_densities(tangents)

    def label_points(rows: Floats) -> Indices:
        is_selected = selector.select_points(rows[:, -1].astype(int), rows[:, :dimension], rows[:, dimension:-1])
        return is_selected.astype(int) - 1

    panels = Chart.from_unit_boxes(len(indices), facets.dimension, map_facets).panels
    for _ in range(1 + (level + 1) // facets.dimension):
        panels = panels.split()
    rows, weights = build_gauss_quadrature(Chart(panels, map_facets), label_points, level)
    return QuadratureRule(selector.clip_points(rows[:, :dimension]), weights, rows[:, dimension:-1])
