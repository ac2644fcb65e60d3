"""Quadrature on the cells and facets of a mesh, and at scattered points."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from probpde.numerics.arrays import Floats, Indices, Mask, split_into_slices
from probpde.numerics.simplex import evaluate_lagrange_basis, evaluate_lagrange_gradients
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.integrals import FacetRegion
from probpde.solvers.galerkin.mesh import Mesh
from probpde.solvers.galerkin.space import Element, get_gauss_rule

# A batch has at most this many quadrature points, which bounds the temporary arrays of assembly.
_MAX_BATCH_POINTS = 60_000


@dataclass(frozen=True, eq=False)
class Quadrature:
    """A batch of n cells with q points in each. An axis of length 1 stands for a value that all cells or points share.

    Attributes:
        geometry: The mesh that `cells` index.
        cells: Shape (n,).
        barycentric: Sets of points, with shape (sets, q, d + 1).
        set_indices: The set of each cell, or None if there is only one.
        rule_weights: Those of the reference rule, with shape (q,).
        sides: Whether each level set is non-negative, with shape (n, level sets).
        facets: The facet of each cell on which its points lie, or None for interior points.
        point_weights: For scattered points, shape (n,). They replace the measures of the cells.
        is_fluctuation: See `CellRegion`.
    """

    geometry: BaseMesh
    cells: Indices
    barycentric: Floats
    set_indices: Indices | None
    rule_weights: Floats
    sides: Mask
    facets: Indices | None = None
    point_weights: Floats | None = None
    is_fluctuation: bool = False
    _tables: dict[Element, Floats] = field(default_factory=dict)

    @cached_property
    def points(self) -> Floats:
        """Shape (n, q, d)."""
        geometry = self.geometry
        points = self._select_sets(self.barycentric) @ geometry.corners[self.cells]
        is_curved, nodes = self._curved_nodes
        if len(nodes):
            basis = evaluate_lagrange_basis(self.barycentric, geometry.geometry_order)
            points[is_curved] = self._select_sets(basis, is_curved) @ nodes
        return points

    @cached_property
    def transforms(self) -> Floats:
        """Maps a value and its reference derivatives to the value and its gradient. Shape (n, 1 or q, 1 + d, 1 + d)."""
        inverses = np.linalg.inv(self._compute_jacobians())
        transforms = np.zeros((*inverses.shape[:2], inverses.shape[2] + 1, inverses.shape[2] + 1))
        transforms[..., 0, 0] = 1
        transforms[..., 1:, 1:] = inverses
        return transforms

    @cached_property
    def measures(self) -> Floats:
        """Times `rule_weights`, they are the quadrature weights. Shape (n, 1 or q)."""
        if self.point_weights is not None:
            return self.point_weights[:, None]
        volumes = 1 / np.abs(np.linalg.det(self.transforms))
        return volumes if self.facets is None else volumes * self.inverse_heights

    @cached_property
    def inverse_heights(self) -> Floats:
        """One over the height of each cell above its facet. Shape (n, 1 or q)."""
        return np.linalg.norm(self._facet_gradients, axis=-1)

    @cached_property
    def normals(self) -> Floats:
        """Shape (n, 1 or q, d)."""
        return -self._facet_gradients / self.inverse_heights[..., None]

    def get_table(self, element: Element) -> Floats:
        """Return the shape functions and their reference derivatives, with shape (1 or n, q, 1 + d, functions)."""
        if element not in self._tables:
            table = element.tabulate(self.barycentric)
            if self.is_fluctuation:
                table[0, :, 1:] = self._subtract_low_modes(table[0, :, 1:], element.order - 2)
            self._tables[element] = table
        return self._select_sets(self._tables[element])

    def _subtract_low_modes(self, samples: Floats, degree: int) -> Floats:
        if degree < 0:
            return samples
        roots = np.sqrt(self.rule_weights)[:, None]
        low_modes = evaluate_lagrange_basis(self.barycentric[0], degree) if degree else np.ones(roots.shape)
        orthonormal = np.linalg.qr(roots * low_modes)[0]
        return samples - np.tensordot((orthonormal / roots) @ (orthonormal * roots).T, samples, axes=1)

    def _select_sets(self, array: Floats, rows: Mask | slice = slice(None)) -> Floats:
        return array if self.set_indices is None else array[self.set_indices[rows]]

    @property
    def _curved_nodes(self) -> tuple[Mask, Floats]:
        rows = self.geometry.curved_rows[self.cells]
        return rows >= 0, self.geometry.curved_nodes[rows[rows >= 0]]

    def _compute_jacobians(self) -> Floats:
        corners = self.geometry.corners[self.cells]
        jacobians = (corners[:, :-1] - corners[:, -1:])[:, None]
        is_curved, nodes = self._curved_nodes
        if len(nodes):
            gradients = evaluate_lagrange_gradients(self.barycentric, self.geometry.geometry_order)
            flat_gradients = gradients.reshape(len(gradients), -1, gradients.shape[-1])
            jacobians = np.repeat(jacobians, len(self.rule_weights), axis=1)
            curved_jacobians = self._select_sets(flat_gradients, is_curved) @ nodes
            jacobians[is_curved] = curved_jacobians.reshape(-1, *jacobians.shape[1:])
        return jacobians

    @cached_property
    def _facet_gradients(self) -> Floats:
        """The gradient of the barycentric coordinate that is zero on the facet."""
        dimension = self.geometry.dimension
        reference_gradients = np.vstack([np.eye(dimension), -np.ones(dimension)])
        return np.matvec(self.transforms[..., 1:, 1:], reference_gradients[self.facets][:, None])


def iterate_cell_quadratures(mesh: Mesh, sides: Mask, degree: int, *, is_fluctuation: bool) -> Iterator[Quadrature]:
    """`sides` is for the base cells. Affine cells are in batches of their own, where one Jacobian serves all points."""
    geometry = mesh.geometry
    points, weights = get_gauss_rule(mesh.dimension, degree)
    for group in (np.flatnonzero(geometry.curved_rows < 0), geometry.curved_cells):
        for batch in split_into_slices(len(group), _MAX_BATCH_POINTS // len(weights)):
            cells = group[batch]
            cell_sides = sides[mesh.roots[cells]]
            yield Quadrature(geometry, cells, points[None], None, weights, cell_sides, is_fluctuation=is_fluctuation)


def iterate_facet_quadratures(mesh: Mesh, region: FacetRegion, degree: int) -> Iterator[Quadrature]:
    root_facets = mesh.root_facets
    all_cells, all_facets = np.nonzero((root_facets >= 0) & region.is_selected[mesh.roots[:, None], root_facets])
    region_rows = np.cumsum(region.is_selected).reshape(region.is_selected.shape) - 1
    sides = region.sides[region_rows[mesh.roots[all_cells], root_facets[all_cells, all_facets]]]
    points, weights = get_gauss_rule(mesh.dimension - 1, degree)
    barycentric = np.array([np.insert(points, facet, 0, axis=1) for facet in range(mesh.dimension + 1)])
    # Each facet gets its own copy of the table of shape functions, so the batches are smaller.
    for batch in split_into_slices(len(all_cells), _MAX_BATCH_POINTS // 3 // len(weights)):
        facets = all_facets[batch]
        yield Quadrature(mesh.geometry, all_cells[batch], barycentric, facets, weights, sides[batch], facets)


def build_point_quadrature(
    mesh: Mesh, sides: Mask, cells: Indices, barycentric: Floats, weights: Floats, facets: Indices | None = None
) -> Quadrature:
    """Return the rule with one point for each of `cells`, which may repeat. `sides` is for the base cells."""
    indices = np.arange(len(cells))
    point_sides = sides[mesh.roots[cells]]
    return Quadrature(mesh.geometry, cells, barycentric[:, None], indices, np.ones(1), point_sides, facets, weights)
