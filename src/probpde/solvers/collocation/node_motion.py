"""Nodes that follow a moving interface, so that the solution stays smooth in the parameters that move it."""

from dataclasses import replace

import numpy as np
from scipy.spatial import cKDTree

from probpde.model.geometry.cells import BOX_SURFACE
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values
from probpde.solvers.collocation.nodes import Nodes, list_surface_points

# The factor by which the spacing between neighbours may shrink or grow before new nodes are needed.
_MAX_STRAIN = 3.0
_MAX_PROJECTION_STEPS = 8


class NodeMotion:
    """Moves each node by an average of the nearest interface nodes' displacements, but not across the boundary."""

    def __init__(self, pde_system: PdeSystem, nodes: Nodes, values: Values) -> None:
        """`nodes` were placed for `values`."""
        domain = pde_system.domain
        self._pde_system = pde_system
        self._nodes = nodes
        self._points = np.vstack([nodes.interfaces.points, nodes.boundary.points, nodes.interior])
        self._labels = pde_system.materials.label_points(self._list_row_points(nodes), values)
        self._moving = np.flatnonzero(nodes.interfaces.surface_indices != BOX_SURFACE)
        scaled = self._points / domain.widths
        self._neighbours = cKDTree(scaled).query(scaled, k=[2, min(3, len(scaled))])[1]
        self._spacings = self._compute_spacings(self._points)
        if not len(self._moving):
            return
        neighbour_count = min(len(self._moving), 2 if domain.dimension == 1 else 1 + 7 * (domain.dimension - 1))
        distances, self._nearest = cKDTree(scaled[self._moving]).query(scaled, k=np.arange(1, neighbour_count + 1))
        inverse_distances = 1 / (distances + 1e-14) ** min(2, domain.dimension)
        self._weights = inverse_distances / inverse_distances.sum(axis=1, keepdims=True)
        lower_distances = self._points - domain.lower
        upper_distances = domain.upper - self._points
        face_distances = np.minimum(lower_distances, upper_distances)
        boundary_distances = face_distances / domain.widths
        for shape in domain.shapes:
            shape_distances = shape.find_nearest_surface(self._points)[0][:, None] / domain.widths
            boundary_distances = np.minimum(boundary_distances, shape_distances)
        self._attenuation = boundary_distances / (boundary_distances + distances[:, :1] + 1e-300)

    def __call__(self, values: Values) -> Nodes | None:
        """Return the moved nodes, or None if the interface has moved too far or changed its topology."""
        nodes = self._nodes
        points = self._points.copy()
        normals = nodes.interfaces.normals.copy()
        if len(self._moving):
            projected = points[self._moving]
            surfaces = nodes.interfaces.surface_indices[self._moving]
            for index in np.unique(surfaces):
                selected = surfaces == index
                projected[selected], normals[self._moving[selected]] = self._project_onto_interface(
                    projected[selected], int(index), values
                )
            displacements = projected - points[self._moving]
            points += self._attenuation * np.einsum("nk,nkd->nd", self._weights, displacements[self._nearest])
            points[self._moving] = projected
        interfaces, boundary, interior = np.split(points, np.cumsum([len(nodes.interfaces), len(nodes.boundary)]))
        moved = replace(
            nodes,
            interior=interior,
            boundary=replace(nodes.boundary, points=boundary),
            interfaces=replace(nodes.interfaces, points=interfaces, normals=normals),
        )
        strains = self._compute_spacings(points) / self._spacings
        if not np.all((strains > 1 / _MAX_STRAIN) & (strains < _MAX_STRAIN)):
            return None
        row_points = self._list_row_points(moved)
        if not self._pde_system.domain.contains(row_points).all():
            return None
        return (
            moved if np.array_equal(self._pde_system.materials.label_points(row_points, values), self._labels) else None
        )

    def _project_onto_interface(self, points: Floats, index: int, values: Values) -> tuple[Floats, Floats]:
        """Return nearby zeros of level set `index`, found by Newton's method, and the normals there."""
        materials = self._pde_system.materials
        for _ in range(_MAX_PROJECTION_STEPS):
            level_set = materials.evaluate_level_set(index, points, values)
            gradients = materials.evaluate_level_set_gradient(index, points, values)
            gradient_norms = np.linalg.norm(gradients, axis=1, keepdims=True) + 1e-300
            steps = level_set[:, None] / gradient_norms * gradients / gradient_norms
            points = points - steps
            if np.all(np.abs(steps) <= 0.1 * self._pde_system.domain.tolerance):
                break
        return points, gradients / gradient_norms

    def _list_row_points(self, nodes: Nodes) -> Floats:
        """Return every point at which a row is evaluated."""
        surface_points = list_surface_points(nodes, self._pde_system.domain).points
        inset_points = surface_points if nodes.insets is None else surface_points + np.nan_to_num(nodes.insets)
        return np.vstack([surface_points, inset_points, nodes.interior])

    def _compute_spacings(self, points: Floats) -> Floats:
        offsets = points[self._neighbours] - points[:, None]
        return np.linalg.norm(offsets / self._pde_system.domain.widths, axis=-1)
