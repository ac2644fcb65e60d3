"""Repair of the cells that curving their facets has distorted or inverted."""

from functools import cache

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import spsolve

from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.simplex import evaluate_lagrange_gradients, get_lattice
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.meshing.constraints import MeshConstraints
from probpde.solvers.galerkin.meshing.quality import (
    MIN_DETERMINANT_RATIO,
    compute_corner_determinants,
    compute_determinant_ratios,
    compute_determinants,
)
from probpde.solvers.galerkin.meshing.topology import (
    GEOMETRY_ORDER,
    build_mesh,
    get_inner_lattice,
    get_local_entities,
    get_nodes,
    number_entities,
    split_edges,
)

# Jacobian determinants below this fraction of the cell's typical one are penalised, on this lattice.
_TARGET_RATIO = 0.3
_SAMPLE_ORDER = 4
_SAMPLE_MARGIN = 0.002
# A determinant below this fraction is penalised this much more. At a cusp, the target cannot be reached.
_CRITICAL_RATIO = 0.005
_CRITICAL_WEIGHT = 20.0
_MAX_ITERATION_COUNT = 25
# The iteration stops when a step removes less than this fraction of the penalty.
_MIN_DECREASE = 0.01


def split_chords(mesh: BaseMesh, constraints: MeshConstraints) -> BaseMesh:
    """Split an edge of each tetrahedron in which three edges from one vertex lie in one smooth surface.

    They are coplanar at that vertex, so the cell's map is singular wherever its other nodes are.
    """
    edges, cell_edges = number_entities(mesh.cells, 2)
    local_edges = get_local_entities(3, 2)
    has_vertex = np.eye(4, dtype=int)[local_edges].sum(axis=1)
    lengths = np.linalg.norm(np.diff(mesh.corners[:, local_edges], axis=2)[:, :, 0], axis=2)
    is_chord = np.zeros(len(edges), dtype=bool)
    for target in constraints.by_vertex_count[1].targets:
        is_attached = np.isin(cell_edges, target.entities.indices)
        is_singular = (is_attached @ has_vertex == 3).any(axis=1) & ~is_attached.all(axis=1)
        longest = np.where(is_attached, 0, lengths)[is_singular].argmax(axis=1)
        is_chord[cell_edges[is_singular, longest]] = True
    if not is_chord.any():
        return mesh
    return split_edges(mesh, edges[is_chord], np.full(is_chord.sum(), 0.5))[0]


def untangle_mesh(mesh: BaseMesh, constraints: MeshConstraints) -> BaseMesh:
    """Return `mesh` with the unconstrained vertices and edges near its distorted cells moved and bent.

    The displacement is quadratic in each cell, and found by the Levenberg-Marquardt method.
    """
    is_distorted = compute_determinant_ratios(mesh) < MIN_DETERMINANT_RATIO
    if not is_distorted.any():
        return mesh
    dimension = mesh.dimension
    cell_unknowns, projectors = _find_unknowns(mesh, constraints, is_distorted)
    cell_indices = np.flatnonzero(projectors.any(axis=(1, 2))[cell_unknowns].any(axis=1))
    if not len(cell_indices):
        return mesh
    nodes = get_nodes(mesh, GEOMETRY_ORDER)
    shape_functions, node_gradients = _get_tables(dimension)
    shape_gradients = node_gradients @ shape_functions
    start_jacobians = node_gradients @ (nodes - nodes[:, :1])[cell_indices, None]
    # The straight cell gives the orientation. A curved one may be much thicker than that.
    scales = compute_corner_determinants(mesh)[cell_indices, None]
    scales *= np.maximum(compute_determinants(start_jacobians[:, :1]) / scales, 1)
    local_unknowns = cell_unknowns[cell_indices]

    def compute_penalties(displacements: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the Jacobians, the penalty at each sample, and its derivative with respect to the determinant."""
        jacobians = start_jacobians + shape_gradients @ displacements[local_unknowns][:, None]
        ratios = compute_determinants(jacobians) / scales
        shortfalls = np.maximum(np.subtract.outer([_TARGET_RATIO, _CRITICAL_RATIO], ratios), 0)
        penalties = shortfalls[0] + _CRITICAL_WEIGHT * shortfalls[1]
        return jacobians, penalties, -(1 + _CRITICAL_WEIGHT * (shortfalls[1] > 0)) / scales

    displacements = np.zeros((len(projectors), dimension))
    jacobians, penalties, derivatives = compute_penalties(displacements)
    # Each unknown is measured by how much it changes the determinants of its cells.
    sensitivities = np.square(shape_gradients.mT @ _compute_cofactors(jacobians) / scales[..., None, None])
    metric = np.zeros(len(projectors))
    np.add.at(metric, local_unknowns, sensitivities.sum(axis=3).mean(axis=1))
    metric_matrix = scipy.sparse.diags_array(np.where(metric > 0, metric, 1).repeat(dimension))
    damping = 1.0
    for _ in range(_MAX_ITERATION_COUNT):
        rows, samples = np.nonzero(penalties)
        if not len(rows):
            break
        gradients = shape_gradients[samples].mT @ _compute_cofactors(jacobians[rows, samples])
        gradients = np.vecmat(gradients, projectors[local_unknowns[rows]]) * derivatives[rows, samples, None, None]
        columns = dimension * local_unknowns[rows, :, None] + np.arange(dimension)
        row_starts = columns[0].size * np.arange(len(rows) + 1)
        matrix = scipy.sparse.csr_array(
            (gradients.ravel(), columns.ravel(), row_starts), (len(rows), displacements.size)
        )
        step = spsolve((matrix.T @ matrix + damping * metric_matrix).tocsc(), matrix.T @ penalties[rows, samples])
        trial = displacements - np.matvec(projectors, step.reshape(-1, dimension))
        trial_state = compute_penalties(trial)
        decrease = 1 - np.square(trial_state[1]).sum() / np.square(penalties).sum()
        if decrease <= 0:
            damping *= 8
            continue
        displacements = trial
        jacobians, penalties, derivatives = trial_state
        damping /= 2
        if decrease < _MIN_DECREASE:
            break
    return build_mesh(mesh.cells, nodes + shape_functions @ displacements[cell_unknowns])


def _find_unknowns(mesh: BaseMesh, constraints: MeshConstraints, is_distorted: Mask) -> tuple[Indices, Floats]:
    """Return the index of each cell's vertices and edges, and the projector onto the free directions of each."""
    is_near = np.isin(mesh.cells, mesh.cells[is_distorted]).sum(axis=1) >= mesh.dimension
    cell_unknowns: list[Indices] = []
    projectors: list[Floats] = []
    for entity_constraints in constraints.by_vertex_count[:2]:
        is_free = np.zeros(len(entity_constraints.projectors), dtype=bool)
        is_free[entity_constraints.cell_entities[is_near]] = True
        for target in entity_constraints.targets:
            is_free[target.entities.indices] = False
        cell_unknowns.append(entity_constraints.cell_entities + sum(len(block) for block in projectors))
        projectors.append(entity_constraints.projectors * is_free[:, None, None])
    return np.hstack(cell_unknowns), np.concatenate(projectors)


@cache
def _get_tables(dimension: int) -> tuple[Floats, Floats]:
    """Return the vertex and edge functions at the nodes, and the gradients of the nodal basis at the samples."""
    lattice = get_lattice(dimension, GEOMETRY_ORDER)
    edge_functions = 4 * lattice[:, get_local_entities(dimension, 2)].prod(axis=2)
    samples = get_inner_lattice(dimension, _SAMPLE_ORDER, _SAMPLE_MARGIN)
    return np.hstack([lattice, edge_functions]), evaluate_lagrange_gradients(samples, GEOMETRY_ORDER)


def _compute_cofactors(matrices: Floats) -> Floats:
    """Return the derivative of the determinant with respect to each entry of matrices of size 2 or 3."""
    if matrices.shape[-1] == 2:
        return matrices[..., ::-1, ::-1] * [[1, -1], [-1, 1]]
    return np.cross(matrices[..., [1, 2, 0], :], matrices[..., [2, 0, 1], :])
