"""The Jacobian determinants of the cells of a base mesh."""

import math
from functools import cache

import numpy as np

from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.simplex import evaluate_lagrange_gradients, get_exponents, get_lattice
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.meshing.topology import get_inner_lattice

MAX_GEOMETRY_ERROR = 5e-4
"""A mesher refines a curved facet that is farther than this fraction of its size from its surface."""
MIN_DETERMINANT_RATIO = 0.1
"""Below this, a curved cell is valid but slows the convergence in the order, so the meshers try to replace it."""
# Jacobians are checked on a lattice of this order. The margin admits the cusp between two tangent surfaces.
_JACOBIAN_ORDER = 6
_JACOBIAN_MARGIN = 0.002


def compute_determinant_ratios(mesh: BaseMesh) -> Floats:
    """Return each cell's smallest Jacobian determinant, relative to that at its centre."""
    determinants = compute_corner_determinants(mesh)
    ratios = (np.isfinite(determinants) & (determinants != 0)).astype(float)
    if len(mesh.curved_cells):
        curved_determinants = _compute_curved_determinants(mesh, _JACOBIAN_ORDER, _JACOBIAN_MARGIN)
        with np.errstate(all="ignore"):
            curved_ratios = (curved_determinants / curved_determinants[:, :1]).min(axis=1)
        ratios[mesh.curved_cells] *= np.nan_to_num(curved_ratios)
    return ratios


def compute_corner_determinants(mesh: BaseMesh) -> Floats:
    """Return the Jacobian determinant of the affine cell with each cell's corners."""
    return compute_determinants(mesh.corners[:, :-1] - mesh.corners[:, -1:])


def compute_centre_jacobians(mesh: BaseMesh) -> Floats:
    """Return the derivative of each cell's map at its centre, with shape (cells, d, d)."""
    jacobians = mesh.corners[:, :-1] - mesh.corners[:, -1:]
    if len(mesh.curved_cells):
        gradients = _get_lattice_gradients(mesh.dimension, mesh.geometry_order, 1, 0.0)[0]
        jacobians[mesh.curved_cells] = gradients @ (mesh.curved_nodes - mesh.curved_nodes[:, :1])
    return jacobians


def find_inverted_cells(mesh: BaseMesh, neighbours: Indices) -> Mask:
    """Return whether each cell's map is singular somewhere, or overlaps that of a neighbour."""
    # Two cells on opposite sides of a facet induce opposite orientations on it.
    determinants = compute_determinants(compute_centre_jacobians(mesh))
    orientations = np.sign(determinants)[:, None] * (-1) ** np.arange(mesh.dimension + 1)
    cell_indices, facets = np.nonzero(neighbours >= 0)
    opposite_cells = neighbours[cell_indices, facets]
    opposite_facets = (neighbours[opposite_cells] == cell_indices[:, None]).argmax(axis=1)
    is_inverted = compute_determinant_ratios(mesh) <= 0
    is_inverted[cell_indices[orientations[cell_indices, facets] == orientations[opposite_cells, opposite_facets]]] = (
        True
    )
    return is_inverted


def compute_volumes(mesh: BaseMesh) -> Floats:
    """Return the measure of each cell."""
    determinants = compute_corner_determinants(mesh)
    if len(mesh.curved_cells):
        # The determinant is interpolated on the lattice, and the first sample is the centroid.
        samples = _compute_curved_determinants(mesh, _JACOBIAN_ORDER, 0.0)[:, 1:]
        determinants[mesh.curved_cells] = samples @ _get_lattice_weights(mesh.dimension)
    return np.abs(determinants) / math.factorial(mesh.dimension)


@cache
def _get_lattice_weights(dimension: int) -> Floats:
    """Return the mean of each Lagrange basis function of `_JACOBIAN_ORDER`."""
    exponents = get_exponents(dimension, _JACOBIAN_ORDER)
    monomials = np.prod(get_lattice(dimension, _JACOBIAN_ORDER) ** exponents[:, None], axis=-1)
    means = np.array([math.prod(map(math.factorial, row)) for row in exponents.tolist()])
    return np.linalg.solve(monomials, means * math.factorial(dimension) / math.factorial(_JACOBIAN_ORDER + dimension))


@cache
def _get_lattice_gradients(dimension: int, geometry_order: int, order: int, margin: float) -> Floats:
    return evaluate_lagrange_gradients(get_inner_lattice(dimension, order, margin), geometry_order)


def _compute_curved_determinants(mesh: BaseMesh, order: int, margin: float) -> Floats:
    """Return the determinants on `get_inner_lattice`, with shape (curved cells, points)."""
    gradients = _get_lattice_gradients(mesh.dimension, mesh.geometry_order, order, margin)
    jacobians = gradients.reshape(-1, gradients.shape[-1]) @ (mesh.curved_nodes - mesh.curved_nodes[:, :1])
    return compute_determinants(jacobians.reshape(-1, *gradients.shape[:2], mesh.dimension))


def compute_determinants(matrices: Floats) -> Floats:
    """Return the determinants of small matrices. LAPACK takes ten times as long for each."""
    if matrices.shape[-1] == 1:
        return matrices[..., 0, 0]
    if matrices.shape[-1] == 2:
        return matrices[..., 0, 0] * matrices[..., 1, 1] - matrices[..., 0, 1] * matrices[..., 1, 0]
    first, second, third = np.moveaxis(matrices, (-2, -1), (0, 1))
    terms = [first[i] * (second[i - 2] * third[i - 1] - second[i - 1] * third[i - 2]) for i in range(3)]
    return terms[0] + terms[1] + terms[2]
