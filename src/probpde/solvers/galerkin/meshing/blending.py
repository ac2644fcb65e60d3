"""Extension of a displacement from the edges and faces of a curved cell to its other nodes."""

import itertools
from functools import cache

import numpy as np

from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.simplex import get_exponents, get_lattice
from probpde.solvers.galerkin.meshing.topology import get_local_entities


@cache
def get_entity_nodes(dimension: int, order: int, vertex_count: int) -> Indices:
    """Return the lattice nodes strictly inside each of `get_local_entities`, with shape (entities, nodes).

    Cells that share an entity list its nodes in the same order, since their vertex indices ascend.
    """
    is_positive = get_exponents(dimension, order) > 0
    has_count = is_positive.sum(axis=1) == vertex_count
    entities = get_local_entities(dimension, vertex_count)
    return np.array([np.flatnonzero(has_count & is_positive[:, entity].all(axis=1)) for entity in entities])


@cache
def get_blending_matrix(dimension: int, order: int, vertex_count: int) -> Floats:
    """Return the matrix that extends values at the flattened `get_entity_nodes` to all nodes of the lattice.

    Each entity's values are interpolated by the product of its barycentric coordinates times a polynomial in their
    differences. That vanishes on the facets that do not contain the entity, and is no rougher than the values.
    """
    lattice = get_lattice(dimension, order)
    degree = order - vertex_count
    powers = [
        exponents
        for exponents in itertools.product(range(degree + 1), repeat=vertex_count - 1)
        if sum(exponents) <= degree
    ]
    blocks = []
    entities = get_local_entities(dimension, vertex_count)
    for entity, nodes in zip(entities, get_entity_nodes(dimension, order, vertex_count), strict=True):
        differences = lattice[:, entity[1:]] - lattice[:, entity[:1]]
        basis = lattice[:, entity].prod(axis=1)[:, None] * np.prod(differences[:, None] ** np.array(powers), axis=-1)
        blocks.append(basis @ np.linalg.inv(basis[nodes]))
    return np.hstack(blocks)
