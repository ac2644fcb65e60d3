"""The coarsest mesh of a domain. It defines the geometry, which every refinement inherits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from probpde.model.geometry.cells import BoundarySamples
from probpde.numerics.arrays import Floats, Indices, Mask, Values, split_into_slices
from probpde.numerics.simplex import evaluate_lagrange_basis, evaluate_lagrange_gradients
from probpde.solvers.galerkin.singular_ends import SingularEnd

# The shape functions of a curved map at this many points fit in the processor's cache.
_POINTS_PER_CHUNK = 1000


@dataclass(frozen=True, eq=False)
class BaseMesh:
    """Conforming segments, triangles or tetrahedra, of either orientation.

    Attributes:
        cells: The vertex indices of each cell in ascending order, with shape (cells, d + 1). They are contiguous from
            0. Vertices that a periodic axis identifies have one index, so such an axis needs three cells or more.
        corners: The coordinates of those vertices, with shape (cells, d + 1, d).
        curved_cells: The ascending indices of the cells whose map from the reference simplex is not affine.
        curved_nodes: The images of `get_lattice(d, geometry_order)` in those cells, with shape (curved, nodes, d).
        geometry_order: The polynomial degree of those maps.
    """

    cells: Indices
    corners: Floats
    curved_cells: Indices = field(default_factory=lambda: np.empty(0, dtype=int))
    curved_nodes: Floats = field(default_factory=lambda: np.empty((0, 0, 0)))
    geometry_order: int = 1

    @classmethod
    def from_vertices(cls, vertices: Floats, cells: Indices) -> BaseMesh:
        """Return the straight-sided mesh. `cells` may list its indices in any order, and leave vertices unused."""
        used_vertices, indices = np.unique(np.sort(cells, axis=1), return_inverse=True)
        return cls(indices, vertices[used_vertices][indices])

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def dimension(self) -> int:
        return self.corners.shape[2]

    @cached_property
    def curved_rows(self) -> Indices:
        """For each cell, its row in `curved_nodes`, or -1 if it is affine."""
        rows = np.full(len(self), -1)
        rows[self.curved_cells] = np.arange(len(self.curved_cells))
        return rows

    def map_points(self, cell_indices: Indices, barycentric: Floats) -> Floats:
        """Return the images of `barycentric`, of shape (n, points, d + 1), in n cells. The shape is (n, points, d)."""
        points = barycentric @ self.corners[cell_indices]
        rows = self.curved_rows[cell_indices]
        curved = np.flatnonzero(rows >= 0)
        for chunk in split_into_slices(len(curved), 1 + _POINTS_PER_CHUNK // max(points.shape[1], 1)):
            basis = evaluate_lagrange_basis(barycentric[curved[chunk]], self.geometry_order)
            points[curved[chunk]] = basis @ self.curved_nodes[rows[curved[chunk]]]
        return points

    def compute_jacobians(self, cell_indices: Indices, barycentric: Floats) -> Floats:
        """Return the derivative of the map at one point in each of n cells.

        The shape is (n, reference axis, physical axis).
        """
        corners = self.corners[cell_indices]
        jacobians = corners[:, :-1] - corners[:, -1:]
        rows = self.curved_rows[cell_indices]
        is_curved = rows >= 0
        if is_curved.any():
            gradients = evaluate_lagrange_gradients(barycentric[is_curved], self.geometry_order)
            jacobians[is_curved] = gradients @ self.curved_nodes[rows[is_curved]]
        return jacobians


@dataclass(frozen=True, eq=False)
class MeshedDomain:
    """A base mesh on which each cell lies in one material, and each boundary facet under one condition.

    Attributes:
        mesh: The mesh, for the parameter values at which it was generated.
        sides: Whether each of `Materials.level_sets` is non-negative in each cell, with shape (cells, level sets).
            Where a level set's sign has no effect on the equations, it may change within a cell.
        boundary: One sample inside each boundary facet, on the exact surface and with the exact normal, so that
            `Conditions.find_condition_indices` labels the facet. Its `cell_indices` are cells of `mesh`.
        boundary_facets: For each sample, the index of the facet within its cell.
        move_mesh: Maps other parameter values to a mesh with the same `cells`, whose coordinates are smooth in them;
            it raises `SolveError` if that would be too distorted. None if no parameter moves the geometry.
        geometry_error: The largest distance between a curved facet and its surface, relative to the facet's size.
        singular_ends: In one dimension, the ends whose innermost cell has constant coefficients.
    """

    mesh: BaseMesh
    sides: Mask
    boundary: BoundarySamples
    boundary_facets: Indices
    move_mesh: Callable[[Values], BaseMesh] | None = None
    geometry_error: float = 0.0
    singular_ends: Sequence[SingularEnd] = ()
