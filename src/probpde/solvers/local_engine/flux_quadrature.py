"""Quadrature rules for the integrals in the scalars' equations. Those for a boundary flux are discretely conservative.

Where a flux jumps or is infinite, as at the edge of an electrode, the stencils gain or lose some of it. A Gauss rule
on the boundary does not see that, and the loss then acts as a spurious source that affects the whole solution. But the
discrete Laplacian implies its own divergence theorem, Σ wᵢ Δu(xᵢ) = Σ wⱼ ∂u/∂n(xⱼ), and its weights wⱼ at the
boundary nodes measure the flux that actually enters.

An electrode's wⱼ do not sum exactly to its area. So each node at its edge gets a *weight correction* κ: its weight
becomes κ·wⱼ, and its boundary conditions use 1/κ times its flux.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from scipy.spatial import cKDTree

from probpde.errors import SolveError
from probpde.linalg.sparse_lu import Factoriser, RowScaledLu
from probpde.model.formulas.forms import bind_normals
from probpde.model.geometry.cells import BoundarySamples
from probpde.model.geometry.domain import Domain
from probpde.model.pde.integration_regions import (
    BoundaryRegion,
    QuadratureMesh,
    QuadratureRule,
    build_boundary_selector,
    label_as_smooth,
)
from probpde.model.pde.scalars import IntegralTerm
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Mask, Values
from probpde.numerics.functionals import Functionals, Term
from probpde.solvers.collocation.rows import Collocation
from probpde.solvers.local_engine.stencil_operator import StencilOperator

# How freely the weights away from a region's edge are corrected, relative to those at the edge.
_INTERIOR_FLEXIBILITY = 0.03
_MIN_WEIGHT_CORRECTION = 0.25
_MAX_WEIGHT_CORRECTION = 3.0
# Two nodes are on the same smooth part of the boundary if the cosine between their normals is above this.
_MIN_NORMAL_COSINE = 0.7
# In a disconnected domain each component has its own divergence theorem, and the weights of only one are found.
# They are rejected if their sum is too far from the boundary's area, or if one is nearly zero.
_MAX_RELATIVE_AREA_ERROR = 0.1
_MIN_RELATIVE_WEIGHT = 1e-9


class FluxQuadratureBuilder:
    """Builds conservative rules for boundary fluxes, and Gauss rules for the other integrals.

    The Gauss rules follow the cells, so their error falls with that of the stencils and verification sees both.
    """

    def __init__(self, pde_system: PdeSystem, boundary: BoundarySamples, mesh: QuadratureMesh, values: Values) -> None:
        def build_gauss_rule(integral: IntegralTerm) -> QuadratureRule:
            return integral.build_quadrature_rule(mesh, pde_system.materials, values)

        self._pde_system = pde_system
        self._boundary = boundary
        self._mesh = mesh
        self._get_gauss_rule = cache(build_gauss_rule)
        self._region_masks = {
            integral: region.find_condition_indices(boundary) == 0
            for integral, (_, region) in pde_system.boundary_fluxes.items()
        }

    def build_collocation(
        self,
        create_collocation: Callable[[Sequence[QuadratureRule], Floats | None], Collocation],
        operator: StencilOperator,
    ) -> Collocation:
        """Return the collocation with the final rules.

        The conservative weights come from the stencils of a preliminary collocation, which has the same points.

        Args:
            create_collocation: Takes a rule for each integral, and weight corrections of shape (points, fields).
            operator: The stencils on these nodes.
        """
        pde_system = self._pde_system
        integrals = pde_system.integral_terms
        field_count = len(pde_system.fields)
        flux_fields = {integral: field_index for integral, (field_index, _) in pde_system.boundary_fluxes.items()}
        preliminary_rules = [
            self._build_rule(integral, self._boundary.areas if integral in flux_fields else None)
            for integral in integrals
        ]
        preliminary = create_collocation(preliminary_rules, None)
        if not flux_fields:
            return preliminary

        field_weights = {
            field_index: _compute_conservative_weights(preliminary, operator, self._mesh, field_index)
            for field_index in set(flux_fields.values())
        }
        corrections = np.ones((len(self._boundary), field_count))
        for integral, field_index in flux_fields.items():
            weights = field_weights[field_index]
            if weights is not None:
                factors = self._fit_weight_corrections(integral, weights)
                corrections[:, field_index] *= factors
                field_weights[field_index] = weights * factors

        rules = []
        point_corrections = []
        for integral in integrals:
            weights = field_weights[flux_fields[integral]] if integral in flux_fields else None
            rule = self._build_rule(integral, weights)
            rules.append(rule)
            if weights is None:
                point_corrections.append(np.ones((len(rule.points), field_count)))
            else:
                point_corrections.append(corrections[self._region_masks[integral]])
        boundary_block_count = sum(len(condition.forms) for condition in pde_system.conditions.on_boundary)
        point_corrections += [corrections[block.nodes] for block in preliminary.blocks[:boundary_block_count]]
        return create_collocation(rules, np.vstack(point_corrections))

    def _build_rule(self, integral: IntegralTerm, weights: Floats | None) -> QuadratureRule:
        """Return the rule on the boundary nodes with these `weights`, or the Gauss rule if there are none."""
        if weights is None:
            return self._get_gauss_rule(integral)
        is_in_region = self._region_masks[integral]
        return QuadratureRule(
            self._boundary.points[is_in_region], weights[is_in_region], self._boundary.normals[is_in_region]
        )

    def _fit_weight_corrections(self, integral: IntegralTerm, weights: Floats) -> Floats:
        """Return the factors nearest to 1 that give the integral's region its exact area and centroid."""
        is_in_region = self._region_masks[integral]
        factors = np.ones(len(weights))
        is_at_edge = self._is_at_edge(is_in_region)
        if not is_at_edge.any():
            return factors
        gauss_rule = self._get_gauss_rule(integral)
        centre = gauss_rule.points.mean(axis=0)
        diameter = np.ptp(gauss_rule.points, axis=0).max()

        def evaluate_linear_basis(points: Floats) -> Floats:
            return np.column_stack([np.ones(len(points)), (points - centre) / diameter]).T

        contributions = evaluate_linear_basis(self._boundary.points[is_in_region]) * weights[is_in_region]
        residual = evaluate_linear_basis(gauss_rule.points) @ gauss_rule.weights - contributions.sum(axis=1)
        flexibility = np.where(is_at_edge[is_in_region], 1, _INTERIOR_FLEXIBILITY)
        # Normal to a nearly flat boundary, the centroid is already correct and could not be moved; `rcond` skips it.
        change = np.linalg.lstsq(contributions * flexibility, residual, rcond=0.1)[0]
        factors[is_in_region] = np.clip(1 + flexibility * change, _MIN_WEIGHT_CORRECTION, _MAX_WEIGHT_CORRECTION)
        return factors

    def _is_at_edge(self, is_in_region: Mask) -> Mask:
        """Mark the region's nodes within about two spacings of a node outside it, on the same smooth surface."""
        boundary = self._boundary
        scaled_points = boundary.points / self._mesh.cells.widths[0]
        point_count, dimension = scaled_points.shape
        neighbour_count = min(point_count, 1 + 4 * (dimension - 1) ** 2)
        _, neighbours = cKDTree(scaled_points).query(scaled_points, k=np.arange(1, neighbour_count + 1))
        cosines = np.einsum("nd,nkd->nk", boundary.normals, boundary.normals[neighbours])
        is_same_surface = (cosines > _MIN_NORMAL_COSINE) & (
            boundary.surface_indices[neighbours] == boundary.surface_indices[:, None]
        )
        return is_in_region & (is_same_surface & ~is_in_region[neighbours]).any(axis=1)


def _compute_conservative_weights(
    collocation: Collocation, operator: StencilOperator, mesh: QuadratureMesh, field_index: int
) -> Floats | None:
    """Return the divergence theorem's weight for each boundary node, or None if the rows imply no such theorem."""
    domain = collocation.domain
    nodes = collocation.nodes
    boundary = nodes.boundary
    widths = mesh.cells.widths[0]
    # Cells are far from cubes only where the equation's own coefficients made them so.
    diffusivities = widths**2 if widths.max() > 1.5 * widths.min() else np.ones(len(widths))
    rows, flux_nodes = _build_neumann_laplacian(collocation, field_index, diffusivities)
    columns = np.flatnonzero(operator.field == field_index)
    if len(rows) != len(columns):
        return None

    # Perturbing one entry makes the matrix regular, and the adjoint for that unknown is the left null vector.
    offset_from_end = len(nodes.cell_indices) - int(mesh.cells.volumes[nodes.cell_indices].argmax())
    perturbed_column = int(operator.is_value[columns].sum()) - offset_from_end
    matrix = operator.build_matrix(rows)[:, columns].tolil()
    matrix[len(rows) - offset_from_end, perturbed_column] *= 2
    unit_vector = np.zeros(len(columns))
    unit_vector[perturbed_column] = 1
    try:
        null_vector = RowScaledLu(Factoriser(), matrix.tocsr()).solve_transposed(unit_vector)
    except SolveError:
        return None
    weights = np.bincount(flux_nodes, null_vector[: len(flux_nodes)], len(boundary)).astype(float)

    region = build_boundary_selector("over", "boundary", domain)
    assert region is not None
    gauss_rule = BoundaryRegion(region).build_quadrature_rule(mesh, label_as_smooth, {})
    nodal_rule = QuadratureRule(boundary.points, weights, boundary.normals)
    with np.errstate(all="ignore"):
        weights *= np.divide(_integrate_position_flux(gauss_rule, domain), _integrate_position_flux(nodal_rule, domain))
    area_error = abs(weights.sum() / gauss_rule.weights.sum() - 1)
    if area_error < _MAX_RELATIVE_AREA_ERROR and np.abs(weights).min() > _MIN_RELATIVE_WEIGHT * boundary.areas.min():
        return weights
    return None


def _integrate_position_flux(rule: QuadratureRule, domain: Domain) -> float:
    """Return ∮ x·n over the non-periodic axes, which is proportional to the domain's volume."""
    offsets = (rule.points - (domain.lower + domain.upper) / 2) * np.logical_not(domain.periodic)
    return float(rule.weights @ (offsets * rule.normals).sum(axis=1))


def _build_neumann_laplacian(
    collocation: Collocation, field_index: int, diffusivities: Floats
) -> tuple[Functionals, Indices]:
    """Return the rows of a pure Neumann problem for one field, on the points of `collocation`.

    Args:
        collocation: Supplies the points and the order of the rows.
        field_index: The field.
        diffusivities: The Laplacian's coefficient along each axis.

    Returns:
        The rows (boundary fluxes, continuity at interfaces, the Laplacian), and the node of each boundary flux row.
    """
    pde_system = collocation.pde_system
    dimension = len(diffusivities)
    axes = np.eye(dimension, dtype=int)
    normal_names = list(bind_normals(pde_system.domain.coordinates, np.empty((0, dimension))))
    required_terms = [Term(field_index, tuple(orders.tolist())) for orders in (0 * axes[0], *axes, *2 * axes)]
    # With the same terms and points as the problem's own rows, their cached stencils are reused.
    terms = sorted({*required_terms, *(term for term in collocation.terms if term.field == field_index)})
    required_columns = [terms.index(term) for term in required_terms]
    value_column, gradient_columns, laplacian_columns = np.split(required_columns, [1, 1 + dimension])
    flux_forms = [condition.forms[0] for condition in pde_system.conditions.on_boundary if condition.forms]
    flux_forms += pde_system.interface_forms[:1]

    weights = np.zeros((len(collocation), len(terms)))
    selected_rows = []
    flux_nodes = []
    start = len(pde_system.scalars)
    for block in collocation.blocks:
        rows = start + np.arange(len(block.points))
        start += len(block.points)
        if block.form in flux_forms:
            normals = np.transpose([block.inputs[name] for name in normal_names])
            weights[rows[:, None], gradient_columns] = diffusivities * normals
            if block.subtracted_points is None:
                flux_nodes.append(block.nodes)
        elif block.form in pde_system.interface_forms[1:2]:
            weights[rows[:, None], value_column] = 1
        elif block.form is pde_system.equations[0]:
            weights[rows[:, None], laplacian_columns] = diffusivities
        else:
            continue
        selected_rows.append(rows)
    pointwise = Functionals(collocation.evaluation_points, tuple(terms), weights[collocation.sums.indices])
    row_sums = collocation.sums.tocsr()[np.concatenate(selected_rows)]
    return pointwise.combine_rows(row_sums), np.concatenate(flux_nodes)
