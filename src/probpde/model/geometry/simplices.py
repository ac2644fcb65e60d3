"""Straight or curved segments, triangles and tetrahedra, with their quadrature rules."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.special import roots_jacobi

from probpde.model.geometry.cells import build_tensor_points
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.simplex import evaluate_lagrange_basis, get_differentiation_matrix, get_exponents, get_lattice

# A simplex is straight if its nodes deviate from the affine map by less than this fraction of its size.
_MAX_STRAIGHT_DEVIATION = 1e-11
# The deviation between the nodes exceeds that at the nodes by less than this factor.
_DEVIATION_SAFETY_FACTOR = 1.6
# A cell has no interior if its Jacobian determinant is below this fraction of that of a cube of its size.
_MIN_RELATIVE_DETERMINANT = 1e-13
# The lattice on which extrema over a curved simplex are searched.
_SEARCH_LATTICE_ORDER = 6


@dataclass(frozen=True, eq=False)
class Simplices:
    """Images of the reference simplex under polynomial maps.

    Attributes:
        nodes: The images of `get_lattice(dimension, order)`, with shape (simplices, nodes, space dimension).
        dimension: That of each simplex.
        order: The polynomial degree of the maps.
    """

    nodes: Floats
    dimension: int
    order: int = 1

    def __reduce__(self) -> tuple[type, tuple[Floats, int, int]]:
        return Simplices, (self.nodes, self.dimension, self.order)

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: Mask | Indices) -> Simplices:
        return Simplices(self.nodes[rows], self.dimension, self.order)

    @cached_property
    def corners(self) -> Floats:
        """Shape (simplices, dimension + 1, space dimension)."""
        return self.nodes[:, get_exponents(self.dimension, self.order).argmax(axis=0)]

    @cached_property
    def sizes(self) -> Floats:
        """The diagonal of the bounding box of each simplex's corners."""
        return np.linalg.norm(np.ptp(self.corners, axis=1), axis=1)

    @cached_property
    def deviations(self) -> Floats:
        """A bound on the distance between each map and the affine one. It is zero for a straight simplex."""
        origins = self.corners[:, :1]
        offsets = self.nodes - origins - get_lattice(self.dimension, self.order) @ (self.corners - origins)
        deviations = np.linalg.norm(offsets, axis=2).max(axis=1)
        return np.where(deviations > _MAX_STRAIGHT_DEVIATION * self.sizes, _DEVIATION_SAFETY_FACTOR * deviations, 0)

    def compute_bounds(self) -> tuple[Floats, Floats]:
        """Return the corners of the bounding box. For curved simplices they are sampled, and slightly too tight."""
        curved_points = self[self.deviations > 0].map_points(get_lattice(self.dimension, 2 * _SEARCH_LATTICE_ORDER))
        points = np.concatenate([array.reshape(-1, array.shape[2]) for array in (self.corners, curved_points)])
        return points.min(axis=0), points.max(axis=0)

    def map_points(self, barycentric: Floats) -> Floats:
        """Map the same points, of shape (points, dimension + 1), into every simplex.

        The result has shape (simplices, points, space dimension).
        """
        # Relative coordinates keep their digits far from the origin, and a coordinate that is constant stays exact.
        origins = self.nodes[:, :1]
        return origins + evaluate_lagrange_basis(barycentric, self.order) @ (self.nodes - origins)

    def compute_tangents(self, barycentric: Floats) -> Floats:
        """Return the derivatives of `map_points`, with shape (simplices, points, dimension, space dimension)."""
        basis = evaluate_lagrange_basis(barycentric, self.order)
        offsets = self.nodes - self.nodes[:, :1]
        return np.stack([basis @ matrix @ offsets for matrix in self._differentiation_matrices], axis=2)

    def linearise(self, indices: Indices, barycentric: Floats, origins: Floats) -> tuple[Floats, Floats]:
        """Evaluate the maps of n simplices, at one point in each.

        Args:
            indices: Shape (n,).
            barycentric: Shape (n, dimension + 1).
            origins: Shape (n, space dimension).

        Returns:
            The images relative to `origins`, and the tangents, with shape (n, dimension, space dimension).
        """
        basis = evaluate_lagrange_basis(barycentric, self.order)
        rows = np.stack([basis, *(basis @ matrix for matrix in self._differentiation_matrices)], axis=1)
        values = rows @ (self.nodes[indices] - origins[:, None])
        return values[:, 0], values[:, 1:]

    @property
    def _differentiation_matrices(self) -> list[Floats]:
        return [get_differentiation_matrix(self.dimension, self.order, axis) for axis in range(self.dimension)]

    def build_quadrature(self, points_per_axis: int) -> tuple[Floats, Floats]:
        """Return Gauss points, of shape (simplices, points, space dimension), and weights (simplices, points)."""
        barycentric, weights = build_simplex_rule(self.dimension, points_per_axis)
        return self.map_points(barycentric), weights * compute_densities(self.compute_tangents(barycentric))

    def compute_measures(self) -> Floats:
        """Return the length, area or volume of each simplex."""
        return self.build_quadrature(1 if self.order == 1 else self.order + 1)[1].sum(axis=1)

    @property
    def corner_determinants(self) -> Floats:
        """The Jacobian determinant of the straight cell with each cell's corners."""
        return np.linalg.det(self.corners[:, :-1] - self.corners[:, -1:])

    def find_flat_cells(self) -> Mask:
        return np.abs(self.corner_determinants) <= _MIN_RELATIVE_DETERMINANT * self.sizes**self.dimension

    def compute_distortions(self) -> Floats:
        """Return the ratio of the extreme Jacobian determinants of each cell: 1 if straight, negative if tangled."""
        is_curved = self.deviations > 0
        tangents = self[is_curved].compute_tangents(get_lattice(self.dimension, _SEARCH_LATTICE_ORDER))
        determinants = np.linalg.det(tangents)
        determinants *= np.sign(determinants.sum(axis=1, keepdims=True))
        distortions = np.ones(len(self))
        distortions[is_curved] = determinants.min(axis=1) / determinants.max(axis=1)
        return distortions

    def extract_facets(self, cell_indices: Indices, facet_indices: Indices) -> Simplices:
        """Return the given facet of each given cell, oriented so that `compute_normals` points out of the cell."""
        exponents = get_exponents(self.dimension, self.order)
        node_indices = np.array([np.flatnonzero(column == 0) for column in exponents.T])
        nodes = self.nodes[cell_indices[:, None], node_indices[facet_indices]]
        centres = np.full((len(cell_indices), self.dimension + 1), 1 / (self.dimension + 1))
        _, tangents = self.linearise(cell_indices, centres, nodes[:, 0])
        # The induced orientation alternates with the index of the vertex that is left out.
        is_inward = (np.linalg.det(tangents) > 0) == (facet_indices % 2 == 0)
        facet_exponents = get_exponents(self.dimension - 1, self.order)
        swapped_exponents = facet_exponents[:, [1, 0, *range(2, self.dimension)]]
        reflection = (swapped_exponents[:, None] == facet_exponents).all(axis=2).argmax(axis=1)
        nodes[is_inward] = nodes[is_inward][:, reflection]
        return Simplices(nodes, self.dimension - 1, self.order)


def compute_densities(tangents: Floats) -> Floats:
    """Return the ratio of physical to reference measure, for `tangents` of shape (..., dimension, space dimension)."""
    if tangents.shape[-2] == tangents.shape[-1]:
        return np.abs(np.linalg.det(tangents))
    return np.linalg.norm(_compute_area_vectors(tangents), axis=-1)


def compute_normals(tangents: Floats) -> Floats:
    """Return the unit normals of facets, for `tangents` of shape (..., space dimension − 1, space dimension)."""
    area_vectors = _compute_area_vectors(tangents)
    return area_vectors / np.linalg.norm(area_vectors, axis=-1, keepdims=True)


def _compute_area_vectors(tangents: Floats) -> Floats:
    if tangents.shape[-1] == 2:
        return tangents[..., 0, ::-1] * [1, -1]
    return np.cross(tangents[..., 0, :], tangents[..., 1, :])


def collapse_unit_box(unit_coordinates: Floats) -> tuple[Floats, Floats]:
    """Map points of the unit box onto the reference simplex (the Duffy map).

    Returns:
        The barycentric coordinates, with shape (points, dimension + 1), and the Jacobian determinants.
    """
    products = np.cumprod(unit_coordinates, axis=1)
    barycentric = -np.diff(products, axis=1, prepend=1, append=0)
    return barycentric, products[:, :-1].prod(axis=1)


@cache
def build_simplex_rule(dimension: int, points_per_axis: int) -> tuple[Floats, Floats]:
    """Return the barycentric points and the weights of a Gauss rule of degree 2·`points_per_axis` − 1."""
    exponents = range(dimension - 1, -1, -1)
    rules = [roots_jacobi(points_per_axis, 0, exponent) for exponent in exponents]
    barycentric, _ = collapse_unit_box(build_tensor_points([(nodes + 1) / 2 for nodes, _ in rules]))
    weights = [weights / 2 ** (exponent + 1) for (_, weights), exponent in zip(rules, exponents, strict=True)]
    return barycentric, build_tensor_points(weights).prod(axis=1)
