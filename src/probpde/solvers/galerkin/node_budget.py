"""Refinement of a mesh to a requested number of nodes."""

import math

import numpy as np

from probpde.numerics.arrays import Floats
from probpde.solvers.galerkin.mesh import Mesh

# The factor by which a bisection is predicted to reduce a cell's error: between those of a singular and a smooth one.
_ERROR_RATIO_PER_BISECTION = 4.0
# Conformity splits neighbours too, so that each marked cell adds up to about this many.
_CELLS_PER_MARKED_CELL = {1: 1.0, 2: 2.5, 3: 6.0}
# A mesh with this fraction of the requested nodes is close enough.
MIN_NODE_FRACTION = 0.98


def count_nodes(mesh: Mesh, order: int) -> int:
    """Return the basis functions of one field, from Euler's formula. It is exact for a domain without holes."""
    vertex_count, cell_count = int(mesh.cells.max()) + 1, len(mesh)
    if mesh.dimension == 3:
        keys = mesh.cells[:, [0, 0, 0, 1, 1, 2]].astype(np.int64) << 32 | mesh.cells[:, [1, 2, 3, 2, 3, 3]]
        edge_count = 1 + int(np.count_nonzero(np.diff(np.sort(keys, axis=None))))
        counts = [vertex_count, edge_count, cell_count + edge_count - vertex_count + 1, cell_count]
    elif mesh.dimension == 2:
        counts = [vertex_count, vertex_count + cell_count - 1, cell_count]
    else:
        counts = [vertex_count, cell_count]
    return sum(count * math.comb(order - 1, dimension) for dimension, count in enumerate(counts))


def refine_to_node_count(mesh: Mesh, cell_errors: Floats, order: int, node_count: float) -> Mesh:
    """Bisect the cells whose predicted error is largest, until elements of `order` have about `node_count` nodes."""
    # Where the solution is exact, the largest cells are bisected first.
    cell_errors = cell_errors + 1e-12 * (cell_errors.max() or 1.0) * mesh.volumes / mesh.volumes.max()
    predicted_errors = cell_errors
    root_fractions = _compute_root_fractions(mesh)
    refined = mesh
    while (fraction := count_nodes(refined, order) / node_count) < MIN_NODE_FRACTION:
        missing_cell_count = len(refined) * (1 / fraction - 1)
        max_marked_count = math.ceil(missing_cell_count / _CELLS_PER_MARKED_CELL[mesh.dimension])
        ranking = np.argsort(-predicted_errors, kind="stable")
        # A cell waits while its error is below that which the children of the worst 2% would have.
        threshold = predicted_errors[ranking[: len(ranking) // 50 + 1][-1]] / _ERROR_RATIO_PER_BISECTION
        marked = ranking[:max_marked_count]
        bisection_counts = np.zeros(len(refined), dtype=int)
        bisection_counts[marked] = predicted_errors[marked] >= threshold
        refined = refined.refine(bisection_counts)
        ancestors, _ = mesh.find_descendants(refined.roots, refined.root_corners.mean(axis=1))
        depths = np.log2(root_fractions[ancestors] / _compute_root_fractions(refined)).round()
        predicted_errors = cell_errors[ancestors] / _ERROR_RATIO_PER_BISECTION**depths
    return refined


def _compute_root_fractions(mesh: Mesh) -> Floats:
    """Return the fraction of its root's reference volume that each cell has."""
    return np.abs(np.linalg.det(mesh.root_corners))
