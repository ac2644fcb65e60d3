"""The smooth patches of a base mesh's boundary and interfaces, and the creases along which they meet.

Boundary layers lie along patches and edge singularities along creases, so those are where flat cells pay.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.simplex import find_neighbours
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.mesh import Mesh, get_vertex_pairs

# Two facets belong to one patch if the cosine of the angle between their normals is above this: about 25 degrees.
_MIN_SMOOTH_COSINE = 0.9


@dataclass(frozen=True, eq=False)
class SurfaceFeatures:
    """An *entity* is a vertex, an edge, a face or a cell of the base mesh.

    Attributes:
        entities: For each base cell, the entity that each bit mask of its vertices spans. Shape (cells, 2^(d + 1)).
        patches: Whether each entity lies in each patch, with shape (entities, patches).
        creases: The same for creases. Only a three-dimensional mesh has any.
    """

    entities: Indices
    patches: scipy.sparse.csr_array
    creases: scipy.sparse.csr_array

    @classmethod
    def from_labels(cls, mesh: BaseMesh, facet_conditions: Indices, cell_materials: Indices) -> SurfaceFeatures:
        """`facet_conditions` has shape (cells, d + 1), with -1 for an interior facet."""
        entities = _number_entities(mesh.cells)
        neighbours = find_neighbours(mesh.cells)
        is_interface = (neighbours >= 0) & (cell_materials[:, None] < cell_materials[neighbours])
        cells, facets = np.nonzero((neighbours < 0) | is_interface)
        other_materials = np.where(is_interface, cell_materials[neighbours], -1)[cells, facets]
        labels = np.column_stack([facet_conditions[cells, facets], cell_materials[cells], other_materials])
        facet_masks = entities.shape[1] - 1 - 2**facets

        # A ridge is an entity of one dimension less than a facet. Each row below is one ridge of one facet.
        rows, dropped = np.nonzero(np.arange(mesh.dimension + 1) != facets[:, None])
        ridge_masks = facet_masks[rows] - 2**dropped
        ridges = entities[cells[rows], ridge_masks]
        normals = _compute_normals(mesh, cells[rows], facets[rows], ridge_masks)
        order = np.argsort(ridges, kind="stable")
        first, second = order[:-1], order[1:]
        is_smooth = (ridges[first] == ridges[second]) & (np.bincount(ridges)[ridges[first]] == 2)
        is_smooth &= (labels[rows[first]] == labels[rows[second]]).all(axis=1)
        is_smooth &= np.vecdot(normals[first], normals[second]) > _MIN_SMOOTH_COSINE
        facet_patches = _label_components(len(cells), rows[first[is_smooth]], rows[second[is_smooth]])

        is_crease = ~np.isin(ridges, ridges[first[is_smooth]]) & (mesh.dimension == 3)
        # The ridges between the same patches form one crease.
        patch_keys = np.random.default_rng(0).integers(2**40, size=len(cells))[facet_patches[rows]]
        _, ridge_creases = np.unique(np.bincount(ridges, patch_keys)[ridges[is_crease]], return_inverse=True)
        return cls(
            entities,
            _build_membership(entities, cells, facet_masks, facet_patches),
            _build_membership(entities, cells[rows[is_crease]], ridge_masks[is_crease], ridge_creases),
        )

    @property
    def memberships(self) -> tuple[scipy.sparse.csr_array, scipy.sparse.csr_array]:
        return self.creases, self.patches

    def find_vertex_entities(self, mesh: Mesh) -> Indices:
        """Return the smallest entity that contains each vertex of each cell, with shape (cells, d + 1)."""
        return self.entities[mesh.roots[:, None], _compute_bit_masks(mesh.root_corners != 0)]

    def find_edge_entities(self, mesh: Mesh) -> Indices:
        """The same for each edge, in the order of `get_vertex_pairs`."""
        masks = _compute_bit_masks(mesh.root_corners != 0)
        first, second = get_vertex_pairs(mesh.dimension).T
        return self.entities[mesh.roots[:, None], masks[:, first] | masks[:, second]]


def _compute_bit_masks(bits: Mask) -> Indices:
    return bits @ 2 ** np.arange(bits.shape[-1])


def _expand_bit_masks(masks: Indices, bit_count: int) -> Mask:
    return (masks[..., None] >> np.arange(bit_count)) & 1 == 1


def _number_entities(cells: Indices) -> Indices:
    vertex_count = cells.shape[1]
    is_selected = _expand_bit_masks(np.arange(2**vertex_count), vertex_count)
    vertices = np.sort(np.where(is_selected, cells[:, None], -1), axis=2).reshape(-1, vertex_count)
    order = np.lexsort(vertices.T)
    numbers = np.empty(len(vertices), dtype=int)
    numbers[order] = np.r_[0, np.cumsum(np.diff(vertices[order], axis=0).any(axis=1))]
    return numbers.reshape(len(cells), -1)


def _compute_normals(mesh: BaseMesh, cells: Indices, facets: Indices, masks: Indices) -> Floats:
    """Return the unit normal of each facet at the centre of the ridge that `masks` selects, which is empty in 1-D."""
    is_selected = _expand_bit_masks(masks, mesh.dimension + 1)
    jacobians = mesh.compute_jacobians(cells, is_selected / max(mesh.dimension - 1, 1))
    reference_gradients = np.vstack([np.eye(mesh.dimension), -np.ones(mesh.dimension)])
    gradients = np.linalg.solve(jacobians, reference_gradients[facets, :, None])[..., 0]
    return gradients / np.linalg.norm(gradients, axis=1, keepdims=True)


def _label_components(node_count: int, first: Indices, second: Indices) -> Indices:
    graph = scipy.sparse.coo_array((np.ones(len(first)), (first, second)), shape=(node_count, node_count))
    labels: Indices = connected_components(graph, directed=False)[1]
    return labels


def _build_membership(entities: Indices, cells: Indices, masks: Indices, groups: Indices) -> scipy.sparse.csr_array:
    """Return which entities lie in each group, given for each of its members a cell and a mask of its vertices."""
    all_masks = np.arange(entities.shape[1])
    is_submask: Mask = (all_masks & ~masks[:, None] == 0) & (all_masks > 0)
    rows, submasks = np.nonzero(is_submask)
    shape = entities.max() + 1, groups.max(initial=-1) + 1
    return scipy.sparse.csr_array((np.ones(len(rows)), (entities[cells[rows], submasks], groups[rows])), shape) > 0
