"""The displacement of least energy that keeps the nodes of a mesh in surfaces that parameters move."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.simplex import evaluate_lagrange_gradients
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.meshing.constraints import MeshConstraints
from probpde.solvers.galerkin.meshing.surfaces import Surface
from probpde.solvers.galerkin.meshing.topology import get_inner_lattice, get_nodes

# Springs in a moving curved surface are this much stiffer than the cells, so that an inclusion translates as a whole.
_SURFACE_STIFFNESS = 100.0
# Relative to the stiffness: a weak spring to each node's start, for a periodic domain without a fixed boundary.
_ANCHOR_STIFFNESS = 1e-12
# Relative to the diagonal: admits constraints that repeat each other, as those of coincident surfaces do.
_DAMPING = 1e-12
_MAX_ITERATION_COUNT = 12
# Newton's method follows a curved surface in steps of this fraction of its extent, so that it finds the near side.
_CONTINUATION_FRACTION = 0.15
_MAX_CONTINUATION_COUNT = 10
# The energy is summed over a lattice of this order and margin.
_SAMPLE_ORDER = 2
_SAMPLE_MARGIN = 0.1


class _Contact(NamedTuple):
    """The nodes that lie in one surface."""

    surface: Surface
    node_indices: Indices
    points: Floats


class HarmonicExtension:
    """A linear or quadratic displacement of each cell, in response to forces along the surfaces' initial normals."""

    def __init__(self, mesh: BaseMesh, constraints: MeshConstraints, values: Values, *, is_planar: bool) -> None:
        """`constraints` has order 1 or 2. `is_planar` is whether all the moving surfaces are planes."""
        self._values = values
        self._is_planar = is_planar
        nodes = get_nodes(mesh, constraints.order)
        self._cell_nodes = np.empty(nodes.shape[:2], dtype=int)
        projectors = np.empty((0, mesh.dimension, mesh.dimension))
        parts = []
        for entities in constraints.by_vertex_count:
            offset = len(projectors)
            self._cell_nodes[:, entities.local_nodes[:, 0]] = offset + entities.cell_entities
            projectors = np.concatenate([projectors, entities.projectors])
            parts.append(
                [
                    (offset + target.entities.indices, target.entities.get_values(nodes)[:, 0])
                    for target in entities.targets
                ]
            )
        contacts = [
            _Contact(target.surface, *map(np.concatenate, zip(*pairs, strict=True)))
            for target, *pairs in zip(constraints.by_vertex_count[0].targets, *parts, strict=True)
        ]
        moving_nodes = [contact.node_indices for contact in contacts if contact.surface.parameters]
        self._contacts = []
        for contact in contacts:
            if any(np.isin(contact.node_indices, node_indices).any() for node_indices in moving_nodes):
                self._contacts.append(contact)
            else:
                projectors[contact.node_indices] = 0  # Nothing needs to slide along this surface.
        # The middle of a curved edge is not one of its nodes, so it starts slightly off its surface.
        distances = [contact.surface.linearise(contact.points, values)[0] for contact in self._contacts]
        self._initial_distances = np.concatenate([[], *distances])
        stiffness = self._assemble_stiffness(mesh, constraints.order, moving_nodes)
        self._influences = self._compute_influences(stiffness, projectors)

    def compute_displacements(self, values: Values, tolerance: float) -> Floats:
        """Return the displacements on each cell's lattice, with shape (cells, nodes, d). They may not be finite."""
        forces = np.zeros(self._influences.shape[2])
        if self._contacts:
            influences = self._influences[np.concatenate([contact.node_indices for contact in self._contacts])]
            for fraction in np.linspace(0, 1, self._count_continuation_steps(values) + 1)[1:-1]:
                names = {name for contact in self._contacts for name in contact.surface.parameters}
                between = {name: self._values[name] + fraction * (values[name] - self._values[name]) for name in names}
                forces = self._correct_forces(forces, influences, between, tolerance, 2)
            forces = self._correct_forces(forces, influences, values, tolerance, _MAX_ITERATION_COUNT)
        return (self._influences @ forces)[self._cell_nodes]

    def _count_continuation_steps(self, values: Values) -> int:
        if self._is_planar:
            return 1
        with np.errstate(all="ignore"):
            fractions = [
                np.abs(surface.linearise(points, values)[0]).max() / np.ptp(points, axis=0).max()
                for surface, _, points in self._contacts
            ]
        return max(1, math.ceil(np.fmin(np.max(fractions) / _CONTINUATION_FRACTION, _MAX_CONTINUATION_COUNT)))

    def _correct_forces(
        self, forces: Floats, influences: Floats, values: Values, tolerance: float, max_iteration_count: int
    ) -> Floats:
        """Apply Newton's method to the distances of the nodes from their surfaces."""
        boundaries = np.cumsum([len(contact.points) for contact in self._contacts])[:-1]
        for _ in range(max_iteration_count):
            offsets = np.split(influences @ forces, boundaries)
            linearisations = [
                contact.surface.linearise(contact.points + offset, values)
                for contact, offset in zip(self._contacts, offsets, strict=True)
            ]
            distances, normals = map(np.concatenate, zip(*linearisations, strict=True))
            distances -= self._initial_distances
            if not np.abs(distances).max() > tolerance:
                break
            jacobian = np.vecmat(normals, influences)
            # A node that cannot move has a zero row.
            jacobian[np.diag_indices_from(jacobian)] += _DAMPING * (np.abs(jacobian.diagonal()).max() or 1)
            forces = forces - np.linalg.solve(jacobian, distances)
        return forces

    def _assemble_stiffness(
        self, mesh: BaseMesh, order: int, moving_nodes: Sequence[Indices]
    ) -> scipy.sparse.csr_array:
        samples = get_inner_lattice(mesh.dimension, _SAMPLE_ORDER, _SAMPLE_MARGIN)
        nodes = get_nodes(mesh)
        jacobians = evaluate_lagrange_gradients(samples, mesh.geometry_order) @ (nodes - nodes[:, :1])[:, None]
        gradients = np.linalg.inv(jacobians) @ evaluate_lagrange_gradients(samples, order)
        # With the volumes as weights, layers are stretched uniformly. Without them, small cells deform least.
        if self._is_planar:
            gradients *= np.sqrt(np.abs(np.linalg.det(jacobians)))[..., None, None]
        gradients = gradients.reshape(len(mesh), -1, gradients.shape[-1])
        matrices = gradients.mT @ gradients
        scales = _SURFACE_STIFFNESS * matrices.diagonal(axis1=1, axis2=2).mean(axis=1)[:, None, None]
        for node_indices in () if self._is_planar else moving_nodes:
            is_attached = np.isin(self._cell_nodes, node_indices)
            springs = scales * (is_attached[:, :, None] & is_attached[:, None])
            matrices += springs.sum(axis=2)[:, :, None] * np.eye(matrices.shape[1]) - springs
        rows = np.broadcast_to(self._cell_nodes[:, :, None], matrices.shape)
        return scipy.sparse.csr_array((matrices.ravel(), (rows.ravel(), rows.mT.ravel())))

    def _compute_influences(self, stiffness: scipy.sparse.csr_array, projectors: Floats) -> Floats:
        """Return the displacements by a unit force at each node of a contact, with shape (nodes, d, forces)."""
        node_count, dimension, _ = projectors.shape
        if not self._contacts:
            return np.zeros((node_count, dimension, 0))
        node_indices = np.concatenate([contact.node_indices for contact in self._contacts])
        normals = [contact.surface.linearise(contact.points, self._values)[1] for contact in self._contacts]
        forces = np.zeros((node_count, dimension, len(node_indices)))
        forces[node_indices, :, np.arange(len(node_indices))] = np.concatenate(normals)
        projector = scipy.sparse.bsr_array((projectors, np.arange(node_count), np.arange(node_count + 1))).tocsr()
        matrix = scipy.sparse.kron(stiffness, scipy.sparse.eye_array(dimension), format="csr")
        diagonal = scipy.sparse.diags_array(matrix.diagonal())
        constrained = projector @ (matrix + _ANCHOR_STIFFNESS * diagonal) @ projector + diagonal - diagonal @ projector
        influences = splu(constrained.tocsc()).solve(projector @ forces.reshape(-1, len(node_indices)))
        return (projector @ influences).reshape(forces.shape)
