"""From each cell's fraction of the error to the next mesh."""

import numpy as np

from probpde.numerics.arrays import Floats, Indices
from probpde.solvers.galerkin.mesh import Mesh
from probpde.solvers.galerkin.node_budget import count_nodes, refine_to_node_count

# By dimension: the factor on the number of nodes. A smaller one would spend more on verifying levels than it saves.
_LEVEL_GROWTHS = {1: 1.6, 2: 1.7, 3: 2.0}
# The same before any grading towards singular vertices.
_SINGULAR_LEVEL_GROWTH = 1.3
# The solution is smooth on the scale of the cells, so that a higher order gains more, if it takes the second fraction
# of the cells to make up the first fraction of the error.
_BULK_FRACTION = 0.75
_MIN_WIDESPREAD_FRACTION = 0.22
# A vertex is singular if the cells around it have this fraction of the error, by dimension, and this many times their
# share. In 3-D a smaller fraction is more likely that of an edge, which grading towards one vertex would not help.
_MIN_SINGULAR_FRACTIONS = {1: 0.15, 2: 0.15, 3: 0.45}
_MIN_SINGULAR_CONCENTRATION = 6.0
# The error at a singularity may fall only like the cell size, so the cells there are halved this many times more.
_SINGULAR_HALVING_COUNT = 2


def is_error_widespread(cell_errors: Floats) -> bool:
    descending = np.sort(cell_errors)[::-1]
    worst_count = np.searchsorted(np.cumsum(descending), _BULK_FRACTION * descending.sum())
    return bool(worst_count > _MIN_WIDESPREAD_FRACTION * len(cell_errors))


def refine_mesh(mesh: Mesh, cell_errors: Floats, order: int, error_fraction: float = 1.0) -> Mesh:
    """Return the mesh of the next level, refined where the error is largest and graded towards singular vertices.

    `error_fraction` is how much of the level's error `cell_errors` stand for, after any layers.
    """
    singular_vertices = _find_singular_vertices(mesh.cells, cell_errors / (cell_errors.sum() + 1e-300))
    growth = _SINGULAR_LEVEL_GROWTH if len(singular_vertices) else _LEVEL_GROWTHS[mesh.dimension]
    mesh = refine_to_node_count(mesh, cell_errors, order, growth**error_fraction * count_nodes(mesh, order))
    for _ in range(_SINGULAR_HALVING_COUNT * mesh.dimension if len(singular_vertices) else 0):
        mesh = mesh.refine(np.isin(mesh.cells, singular_vertices).any(axis=1).astype(int))
    return mesh


def _find_singular_vertices(cells: Indices, cell_fractions: Floats) -> Indices:
    """Neighbouring vertices share cells, so only one that has the most error in all of its cells counts."""
    vertex_fractions = np.bincount(cells.ravel(), np.repeat(cell_fractions, cells.shape[1]))
    min_fraction = _MIN_SINGULAR_FRACTIONS[cells.shape[1] - 1]
    shares = np.bincount(cells.ravel()) / len(cells)
    is_singular = vertex_fractions > np.maximum(min_fraction, _MIN_SINGULAR_CONCENTRATION * shares)
    corner_fractions = vertex_fractions[cells]
    is_singular[cells[corner_fractions < corner_fractions.max(axis=1, keepdims=True)]] = False
    return np.flatnonzero(is_singular)
