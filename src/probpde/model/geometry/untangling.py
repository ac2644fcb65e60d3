"""The repair of cells that become singular or inverted when the facets of a coarse mesh are curved.

Facets on the boundary and between solids never move, so the geometry is unchanged.
"""

import itertools
from dataclasses import replace

import numpy as np

from probpde.model.geometry.meshed_shapes import SimplexMesh
from probpde.model.geometry.simplices import Simplices
from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.simplex import evaluate_lagrange_basis, evaluate_lagrange_gradients, get_lattice

# Cells are repaired if the ratio of their extreme Jacobian determinants is below this.
_MIN_DISTORTION = 0.1
# The energy is summed over a lattice of this order, which includes the vertices, where cells invert first.
_LATTICE_ORDER = 4
# Successively smaller regularisations of the relative determinant in the energy's denominator.
_REGULARISATIONS = (0.1, 0.02, 0.004)
_MAX_ITERATIONS = 25
# It exceeds every vertex index.
_KEY_BASE = 2**31


def untangle_mesh(mesh: SimplexMesh, solid_labels: Indices) -> tuple[SimplexMesh, Indices]:
    """Return a mesh with fewer distorted cells, and for each of its cells the one of `mesh` that it replaces.

    Args:
        mesh: It is returned as it is if one of its cells is flat.
        solid_labels: The facets between cells with different labels are kept. Shape (cells,).
    """
    parents: Indices = np.arange(len(mesh.cells))
    if mesh.cells.find_flat_cells().any():
        return mesh, parents
    is_distorted = mesh.cells.compute_distortions() < _MIN_DISTORTION
    if not is_distorted.any():
        return mesh, parents
    # A cell with three edges on one smooth surface is singular where they meet, wherever its other nodes are. Such
    # a cell has a chord: an interior edge between two fixed vertices. A vertex at its middle is free to move.
    keys = _compute_node_keys(mesh)
    fixed_keys = _find_fixed_keys(mesh, solid_labels)
    end_keys = np.array(np.divmod(keys, _KEY_BASE)) * (_KEY_BASE + 1)
    is_chord = np.isin(end_keys, fixed_keys).all(axis=0) & ~np.isin(keys, fixed_keys)
    chord_keys = np.unique(keys[is_chord & is_distorted[:, None]])
    while len(chord_keys):
        mesh, new_parents, chord_keys = _bisect_edges(mesh, chord_keys)
        parents = parents[new_parents]
    is_distorted = is_distorted[parents] | (mesh.cells.compute_distortions() < _MIN_DISTORTION)
    free_keys = np.setdiff1d(_compute_node_keys(mesh)[is_distorted], fixed_keys)
    return (_move_nodes(mesh, free_keys) if len(free_keys) else mesh), parents


def _get_vertex_pairs(mesh: SimplexMesh) -> Indices:
    """Return the two vertices between which each node of a quadratic cell lies. They are equal for a corner."""
    return np.array(list(itertools.combinations_with_replacement(range(mesh.cells.dimension + 1), 2)))


def _compute_node_keys(mesh: SimplexMesh) -> Indices:
    """Return a number that identifies each vertex and edge of each cell, with shape (cells, quadratic nodes)."""
    return mesh.vertex_indices[:, _get_vertex_pairs(mesh)] @ [_KEY_BASE, 1]


def _find_fixed_keys(mesh: SimplexMesh, solid_labels: Indices) -> Indices:
    is_fixed_facet = (mesh.neighbours < 0) | (solid_labels[mesh.neighbours] != solid_labels[:, None])
    is_in_facet = (_get_vertex_pairs(mesh) != np.arange(mesh.cells.dimension + 1)[:, None, None]).all(axis=2)
    return np.unique(_compute_node_keys(mesh)[is_fixed_facet @ is_in_facet])


def _bisect_edges(mesh: SimplexMesh, edge_keys: Indices) -> tuple[SimplexMesh, Indices, Indices]:
    """Halve the cells around some of the edges, of which each cell has at most one.

    Returns:
        The new mesh, the parent of each of its cells, and the keys of the edges that remain.
    """
    cells = mesh.cells
    keys = _compute_node_keys(mesh)
    is_marked = np.isin(keys, edge_keys)
    remaining_keys = np.unique(keys[is_marked & (is_marked.cumsum(axis=1) > 1)])
    split_keys = np.setdiff1d(edge_keys, remaining_keys)
    is_split = np.isin(keys, split_keys)
    kept_cells = np.flatnonzero(~is_split.any(axis=1))
    parts = [(mesh.vertex_indices[kept_cells], cells.nodes[kept_cells], kept_cells)]
    lattice = get_lattice(cells.dimension, cells.order)
    identity = np.eye(cells.dimension + 1)
    for column, pair in enumerate(_get_vertex_pairs(mesh)):
        parents = np.flatnonzero(is_split[:, column])
        midpoint_indices = mesh.vertex_indices.max() + 1 + np.searchsorted(split_keys, keys[parents, column])
        for vertex in pair:
            corners = np.vstack([np.delete(identity, vertex, axis=0), identity[pair].mean(axis=0)])
            indices = np.column_stack([np.delete(mesh.vertex_indices[parents], vertex, axis=1), midpoint_indices])
            parts.append((indices, cells[parents].map_points(lattice @ corners), parents))
    vertex_indices, nodes, parents = map(np.concatenate, zip(*parts, strict=True))
    new_cells = Simplices(nodes, cells.dimension, cells.order)
    return replace(mesh, vertex_indices=vertex_indices, cells=new_cells), parents, remaining_keys


def _move_nodes(mesh: SimplexMesh, free_keys: Indices) -> SimplexMesh:
    """Add the piecewise quadratic displacement of the given vertices and edges that minimises the distortion."""
    from scipy.optimize import minimize

    cells = mesh.cells
    keys = _compute_node_keys(mesh)
    is_free = np.isin(keys, free_keys)
    patch = np.flatnonzero(is_free.any(axis=1))
    # The fixed nodes share one extra row, which stays zero.
    rows = np.where(is_free, np.searchsorted(free_keys, keys), len(free_keys))[patch]
    scales = np.full(len(free_keys) + 1, np.inf)
    np.minimum.at(scales, rows, cells.sizes[patch, None])
    energy = _DistortionEnergy(cells[patch])

    def get_displacements(variables: Floats) -> Floats:
        return (np.pad(variables.reshape(-1, cells.dimension), ((0, 1), (0, 0))) * np.nan_to_num(scales)[:, None])[rows]

    def evaluate_objective(variables: Floats, regularisation: float) -> tuple[float, Floats]:
        value, node_gradients = energy.evaluate(get_displacements(variables), regularisation)
        gradient = np.zeros((len(scales), cells.dimension))
        np.add.at(gradient, rows, node_gradients)
        return value, (gradient[:-1] * scales[:-1, None]).ravel()

    variables = np.zeros(len(free_keys) * cells.dimension)
    options = {"maxiter": _MAX_ITERATIONS}
    basis = evaluate_lagrange_basis(get_lattice(cells.dimension, cells.order), 2)
    nodes = cells.nodes.copy()
    for regularisation in _REGULARISATIONS:
        variables = minimize(evaluate_objective, variables, (regularisation,), "L-BFGS-B", True, options=options).x
        nodes[patch] = cells.nodes[patch] + basis @ get_displacements(variables)
        if Simplices(nodes[patch], cells.dimension, cells.order).compute_distortions().min() > _MIN_DISTORTION / 2:
            break
    return replace(mesh, cells=Simplices(nodes, cells.dimension, cells.order))


class _DistortionEnergy:
    """Σ |F|² / h(det F)^(2/d) + (det F − 1)², where F is the Jacobian relative to that of the straight cell.

    h(s) = (s + √(s² + 4δ²))/2 is near s for a valid cell, and small but positive for an inverted one.
    """

    def __init__(self, cells: Simplices) -> None:
        lattice = get_lattice(cells.dimension, _LATTICE_ORDER)
        inverses = np.linalg.inv(cells.corners[:, :-1] - cells.corners[:, -1:])[:, None]
        self._jacobians = inverses @ cells.compute_tangents(lattice)
        self._shape = self._jacobians.shape
        gradients = inverses @ evaluate_lagrange_gradients(lattice, 2)
        self._basis_gradients = gradients.reshape(len(cells), -1, gradients.shape[-1])

    def evaluate(self, displacements: Floats, regularisation: float) -> tuple[float, Floats]:
        """Return the energy and its gradient, for `displacements` of shape (cells, quadratic nodes, d)."""
        jacobians = self._jacobians + (self._basis_gradients @ displacements).reshape(self._shape)
        dimension = self._shape[-1]
        if dimension == 2:
            cofactors = jacobians[..., ::-1, ::-1] * [[1, -1], [-1, 1]]
        else:
            cofactors = np.cross(jacobians[..., [1, 2, 0], :], jacobians[..., [2, 0, 1], :])
        determinants = np.vecdot(jacobians[..., :1, :], cofactors[..., :1, :])[..., None]
        roots = np.sqrt(determinants**2 + 4 * regularisation**2)
        weights = ((determinants + roots) / 2) ** (-2 / dimension)
        shape_terms = weights * (jacobians**2).sum(axis=(-2, -1), keepdims=True)
        slopes = 2 * (determinants - 1) - 2 / dimension * shape_terms / roots
        stresses = (2 * weights * jacobians + slopes * cofactors).reshape(len(jacobians), -1, dimension)
        value = float((shape_terms + (determinants - 1) ** 2).sum())
        return value, self._basis_gradients.swapaxes(1, 2) @ stresses
