"""Polynomials on the reference simplex, and the adjacency of simplices.

A point is given by its d + 1 barycentric coordinates. The first d of them are its *reference coordinates*, as in
NGSolve, and facet j is the one on which coordinate j is zero.
"""

import itertools
from functools import cache

import numpy as np

from probpde.numerics.arrays import Floats, Indices


@cache
def get_exponents(dimension: int, order: int) -> Indices:
    """Return the multi-indices of d + 1 entries that sum to `order`, with shape (count, d + 1)."""
    candidates = itertools.product(range(order, -1, -1), repeat=dimension + 1)
    return np.array([exponents for exponents in candidates if sum(exponents) == order])


def get_lattice(dimension: int, order: int) -> Floats:
    """Return the equispaced interpolation nodes, with shape (nodes, d + 1). For order 1 they are the vertices."""
    return get_exponents(dimension, order) / order


def evaluate_lagrange_basis(barycentric: Floats, order: int) -> Floats:
    """Evaluate the polynomials that are 1 at one node of `get_lattice` and 0 at the others.

    Args:
        barycentric: Shape (..., d + 1).
        order: The polynomial degree.

    Returns:
        Shape (..., nodes).
    """
    dimension = barycentric.shape[-1] - 1
    # With the points along the last axis, each gather copies whole rows.
    coordinates = barycentric.reshape(-1, dimension + 1).T
    powers = np.ones((order + 1, *coordinates.shape))
    for exponent in range(order):
        powers[exponent + 1] = powers[exponent] * coordinates
    exponents = get_exponents(dimension, order)
    monomials = powers[exponents[:, 0], 0]
    for axis in range(1, dimension + 1):
        monomials *= powers[exponents[:, axis], axis]
    values = monomials.T @ _get_monomial_coefficients(dimension, order)
    return values.reshape(*barycentric.shape[:-1], len(exponents))


def evaluate_lagrange_gradients(barycentric: Floats, order: int) -> Floats:
    """Return the derivatives along each reference coordinate, with shape (..., d, nodes)."""
    dimension = barycentric.shape[-1] - 1
    values = evaluate_lagrange_basis(barycentric, order)
    return np.stack([values @ get_differentiation_matrix(dimension, order, axis) for axis in range(dimension)], axis=-2)


@cache
def get_differentiation_matrix(dimension: int, order: int, axis: int) -> Floats:
    """Return the matrix that maps a polynomial's nodal values to those of its derivative along `axis`."""
    exponents = get_exponents(dimension, order)
    lattice = get_lattice(dimension, order)[:, None]

    def differentiate_monomials(index: int) -> Floats:
        lowered = np.maximum(exponents - np.eye(dimension + 1, dtype=int)[index], 0)
        return exponents[:, index] * np.prod(lattice**lowered, axis=-1)

    derivatives = differentiate_monomials(axis) - differentiate_monomials(dimension)
    return derivatives @ _get_monomial_coefficients(dimension, order)


@cache
def _get_monomial_coefficients(dimension: int, order: int) -> Floats:
    """Return the coefficients of the homogeneous monomials in each basis function, with one column for each."""
    vandermonde = np.prod(get_lattice(dimension, order)[:, None] ** get_exponents(dimension, order), axis=-1)
    return np.linalg.inv(vandermonde)


def find_neighbours(cells: Indices) -> Indices:
    """Return the cell across each facet of `cells`, whose rows ascend, or -1 at the boundary. The shape is theirs."""
    vertex_count = cells.shape[1]
    facet_vertices = list(itertools.combinations(range(vertex_count), vertex_count - 1))[::-1]
    facets = cells[:, facet_vertices].reshape(-1, vertex_count - 1)
    order = np.lexsort(facets.T)
    is_pair = (facets[order[1:]] == facets[order[:-1]]).all(axis=1)
    first = order[:-1][is_pair]
    second = order[1:][is_pair]
    neighbours = np.full(len(facets), -1)
    neighbours[first] = second // vertex_count
    neighbours[second] = first // vertex_count
    return neighbours.reshape(cells.shape)
