"""The surfaces in which the vertices, edges and faces of a mesh lie, and the projection of its nodes onto them.

An *entity* is a vertex, an edge, a triangle or a tetrahedron, and its nodes are those strictly inside it. Entities are
projected in that order, and each displacement is blended into the entities that contain it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sympy import Symbol

from probpde.model.geometry.domain import Domain
from probpde.model.geometry.shapes import Ball, Prism, expand_ragged_range
from probpde.numerics.arrays import Floats, Indices, Mask, Values
from probpde.numerics.simplex import find_neighbours, get_exponents
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.meshing.blending import get_blending_matrix, get_entity_nodes
from probpde.solvers.galerkin.meshing.imported import find_solid_interfaces
from probpde.solvers.galerkin.meshing.partition import Feature
from probpde.solvers.galerkin.meshing.primitives import Plane
from probpde.solvers.galerkin.meshing.quality import MAX_GEOMETRY_ERROR
from probpde.solvers.galerkin.meshing.surfaces import Surface
from probpde.solvers.galerkin.meshing.topology import get_local_entities, map_reference_points, number_entities

# A vertex lies in a surface within this multiple of the domain's tolerance, which covers that of OpenCASCADE.
_VERTEX_TOLERANCE_FACTOR = 300
# A curved facet lies in a surface if its centre is nearer than this fraction of the distance of the flat facet's.
_MAX_SAGITTA_FRACTION = 0.2
# The normals of distinct planes differ by more than this.
_NORMAL_TOLERANCE = 1e-6
# Regularises the normal equations, whose other eigenvalues are about 1, so that steps have minimum length.
_DAMPING = 1e-8
_MAX_NEWTON_ITERATION_COUNT = 12
# Newton's method stops at steps below this fraction of the mesh's extent.
_NEWTON_TOLERANCE = 1e-11


class Simplices(NamedTuple):
    """Cells, or facets or edges of cells."""

    cell_indices: Indices
    has_vertex: Mask
    """Whether each includes each vertex of its cell, with shape (simplices, d + 1)."""

    @classmethod
    def from_facets(cls, is_selected: Mask) -> Simplices:
        """Return the facets for which `is_selected`, of shape (cells, d + 1), is true."""
        cell_indices, facets = np.nonzero(is_selected)
        return cls(cell_indices, ~np.eye(is_selected.shape[1], dtype=bool)[facets])

    def select(self, rows: Mask | Indices) -> Simplices:
        return Simplices(self.cell_indices[rows], self.has_vertex[rows])

    def compute_keys(self) -> Indices:
        """Return integers that are equal for the same vertices of the same cell."""
        vertex_count = self.has_vertex.shape[1]
        return (self.cell_indices << vertex_count) + self.has_vertex @ 2 ** np.arange(vertex_count)

    def list_facets(self) -> Simplices:
        """Return each simplex without each of its vertices in turn."""
        rows, vertices = np.nonzero(self.has_vertex)
        has_vertex = self.has_vertex[rows]
        has_vertex[np.arange(len(rows)), vertices] = False
        return Simplices(self.cell_indices[rows], has_vertex)


class EntitySet(NamedTuple):
    """Distinct entities with the same number of vertices, each with one cell that has it."""

    indices: Indices
    cell_indices: Indices
    node_indices: Indices
    """Into that cell's lattice, with shape (entities, nodes)."""

    def get_values(self, nodal_values: Floats) -> Floats:
        """Return the entries of an array of shape (cells, lattice nodes, ...), with shape (entities, nodes, ...)."""
        return nodal_values[self.cell_indices[:, None], self.node_indices]


class Target(NamedTuple):
    """Requires a surface's expression to take given values at the nodes of some entities."""

    surface: Surface
    entities: EntitySet
    levels: Floats | float = 0.0


class EntityConstraints:
    """The constraints on all entities with one number of vertices.

    Attributes:
        cell_entities: The index of each local entity of each cell.
        local_vertices: The vertices of each local entity.
        local_nodes: The lattice nodes inside each.
        projectors: For each entity, the orthogonal projector onto the directions that keep it in its fixed planes.
        targets: The other surfaces in which entities lie.
    """

    def __init__(self, cells: Indices, order: int, vertex_count: int) -> None:
        dimension = cells.shape[1] - 1
        vertices, self.cell_entities = number_entities(cells, vertex_count)
        self.projectors: Floats = np.tile(np.eye(dimension), (len(vertices), 1, 1))
        self.targets: list[Target] = []
        self.local_vertices = get_local_entities(dimension, vertex_count)
        self.local_nodes = get_entity_nodes(dimension, order, vertex_count)
        self._blending = get_blending_matrix(dimension, order, vertex_count)

    def find_entities(self, simplices: Simplices) -> EntitySet:
        """Return the distinct entities that belong to `simplices`."""
        rows, local_indices = np.nonzero(simplices.has_vertex[:, self.local_vertices].all(axis=2))
        cell_indices = simplices.cell_indices[rows]
        indices, first_rows = np.unique(self.cell_entities[cell_indices, local_indices], return_index=True)
        return EntitySet(indices, cell_indices[first_rows], self.local_nodes[local_indices[first_rows]])

    def set_planes(self, simplices: Simplices, normal_products: Floats) -> None:
        """Forbid motion of each simplex in the range of its matrix in `normal_products`, of shape (simplices, d, d)."""
        rows, local_indices = np.nonzero(simplices.has_vertex[:, self.local_vertices].all(axis=2))
        sums = np.zeros_like(self.projectors)
        np.add.at(sums, self.cell_entities[simplices.cell_indices[rows], local_indices], normal_products[rows])
        eigenvalues, directions = np.linalg.eigh(sums)
        free_directions = directions * (eigenvalues < _NORMAL_TOLERANCE**2)[:, None]
        self.projectors = free_directions @ free_directions.mT

    def compute_displacements(
        self, nodes: Floats, values: Values, extra_targets: Sequence[Target] = ()
    ) -> tuple[Floats, Floats]:
        """Find short displacements that meet the targets, by the Gauss-Newton method.

        Args:
            nodes: Shape (cells, lattice nodes, d).
            values: The parameter values.
            extra_targets: To be met too.

        Returns:
            The displacements, with shape (entities, nodes, d), and each entity's remaining distance from a target.
        """
        dimension = nodes.shape[2]
        displacements = np.zeros((len(self.projectors), self.local_nodes.shape[1], dimension))
        residuals = np.zeros(len(displacements))
        targets = [target for target in (*self.targets, *extra_targets) if len(target.entities.indices)]
        if not targets:
            return displacements, residuals
        active = np.unique(np.concatenate([target.entities.indices for target in targets]))
        target_rows = [np.searchsorted(active, target.entities.indices) for target in targets]
        starts = [target.entities.get_values(nodes) for target in targets]
        projectors = self.projectors[active]
        offsets = displacements[active]
        tolerance = _NEWTON_TOLERANCE * np.ptp(nodes[:, 0], axis=0).max() + 8 * np.spacing(np.abs(nodes[0]).max())
        for _ in range(_MAX_NEWTON_ITERATION_COUNT):
            matrices = np.tile(_DAMPING * np.eye(dimension), (*offsets.shape[:2], 1, 1))
            gradients = np.zeros_like(offsets)
            residuals[:] = 0
            for target, rows, start in zip(targets, target_rows, starts, strict=True):
                distances, normals = target.surface.linearise(start + offsets[rows], values, target.levels)
                errors = np.nan_to_num(np.abs(distances), nan=np.inf).max(axis=1)
                residuals[active[rows]] = np.maximum(residuals[active[rows]], errors)
                normals = np.nan_to_num(normals) @ projectors[rows]
                matrices[rows] += normals[..., None] * normals[..., None, :]
                gradients[rows] += normals * np.nan_to_num(distances)[..., None]
            if np.abs(gradients).max() <= tolerance:
                break
            offsets -= np.linalg.solve(matrices, gradients[..., None])[..., 0] @ projectors
        displacements[active] = offsets
        return displacements, residuals

    def blend_displacements(self, displacements: Floats) -> Floats:
        """Return the displacement of every node, with shape (cells, lattice nodes, d)."""
        return self._blending @ displacements[self.cell_entities].reshape(len(self.cell_entities), -1, self.dimension)

    @property
    def dimension(self) -> int:
        return self.projectors.shape[1]


class MeshConstraints:
    """Keeps the facets of a mesh in the boundary and in the surfaces that they follow.

    Attributes:
        by_vertex_count: The constraints on the vertices, then on the edges, and so on while they have nodes.
        curved_surfaces: Each surface that is not a fixed plane, with the simplices that lie in it.
        order: That of the lattice of nodes.
    """

    def __init__(
        self,
        mesh: BaseMesh,
        domain: Domain,
        order: int,
        attachments: Sequence[tuple[Feature, Simplices]],
        inherited_surfaces: Sequence[tuple[Surface, Simplices]] | None = None,
    ) -> None:
        """Find the constraints.

        Args:
            mesh: Its periodic vertices are identified.
            domain: The spatial domain.
            order: That of the lattice of nodes.
            attachments: The simplices that lie in each feature, as from `find_attachments`.
            inherited_surfaces: From `inherit_surfaces`. By default, the round parts of the boundary are detected.
        """
        self.order = order
        self.by_vertex_count = [
            EntityConstraints(mesh.cells, order, count) for count in range(1, min(order, mesh.dimension + 1) + 1)
        ]
        is_boundary = find_neighbours(mesh.cells) < 0
        # Periodic faces have neighbours.
        for corner in (domain.lower, domain.upper):
            is_on_face = np.abs(mesh.corners - corner) <= _VERTEX_TOLERANCE_FACTOR * domain.tolerance
            for is_on_axis_face in np.moveaxis(is_on_face, 2, 0)[list(domain.periodic)]:
                is_boundary |= is_on_axis_face.sum(axis=1, keepdims=True) - is_on_axis_face == mesh.dimension
        facets = Simplices.from_facets(is_boundary | find_solid_interfaces(mesh, domain))
        normals, is_flat = _find_flat_facets(mesh, domain, facets)
        products = normals[:, :, None] * normals[:, None]
        self.curved_surfaces = list(inherited_surfaces or ())
        for surface in list_round_surfaces(domain) if inherited_surfaces is None else ():
            is_attached = ~is_flat & _test_in_surface(mesh, domain, facets, surface, {})
            self.curved_surfaces.append((surface, facets.select(is_attached)))
        # A curved facet on a surface without a formula cannot move at all.
        products[~is_flat] = np.eye(mesh.dimension)
        for _, simplices in self.curved_surfaces:
            products[np.isin(facets.compute_keys(), simplices.compute_keys())] = 0
        planes = [(facets, products)]
        for feature, simplices in attachments:
            if is_fixed_plane(feature):
                plane = _get_only_plane(feature)
                planes.append((simplices, np.tile(np.outer(plane.normal, plane.normal), (len(simplices[0]), 1, 1))))
            else:
                self.curved_surfaces.append((feature.surface, simplices))
        plane_simplices = Simplices(*map(np.concatenate, zip(*(members for members, _ in planes), strict=True)))
        for constraints in self.by_vertex_count:
            constraints.set_planes(plane_simplices, np.concatenate([plane_products for _, plane_products in planes]))
            constraints.targets = [
                Target(surface, constraints.find_entities(members)) for surface, members in self.curved_surfaces
            ]

    def inherit_surfaces(self, parents: Indices, parent_corners: Floats) -> list[tuple[Surface, Simplices]]:
        """Return `curved_surfaces` for a subdivision of the mesh, whose new vertices lie only near those surfaces.

        Args:
            parents: The cell that contains each new cell.
            parent_corners: The new cells' vertices in its barycentric coordinates, with shape (cells, d + 1, d + 1).
        """
        children = np.argsort(parents, kind="stable")
        child_counts = np.bincount(parents)
        result = []
        for surface, (cell_indices, has_vertex) in self.curved_surfaces:
            rows, ranks = expand_ragged_range(child_counts[cell_indices])
            first_children = np.cumsum(child_counts) - child_counts
            parents = cell_indices[rows]
            child_indices = first_children[parents] + ranks
            child_cells = children[child_indices]
            is_within = ~((parent_corners[child_cells] != 0) & ~has_vertex[rows, None]).any(axis=2)
            is_whole = is_within.sum(axis=1) == has_vertex[rows].sum(axis=1)
            result.append((surface, Simplices(child_cells, is_within).select(is_whole)))
        return result

    def project_nodes(self, nodes: Floats, values: Values) -> tuple[Floats, float]:
        """Return `nodes`, of shape (cells, lattice nodes, d), moved onto their surfaces, and the largest miss."""
        max_residual = 0.0
        for constraints in self.by_vertex_count:
            displacements, residuals = constraints.compute_displacements(nodes, values)
            max_residual = max(max_residual, residuals.max())
            if displacements.any():
                nodes = nodes + constraints.blend_displacements(displacements)
        return nodes, max_residual


def find_attachments(
    mesh: BaseMesh, domain: Domain, features: Sequence[Feature], values: Values
) -> list[tuple[Feature, Simplices]]:
    """Return each feature with the interior facets, and the edges of boundary facets, that lie in it.

    A fixed feature that consists of several planes is returned as one feature for each.
    """
    is_boundary = find_neighbours(mesh.cells) < 0
    interior_facets = Simplices.from_facets(~is_boundary)
    boundary_facets = Simplices.from_facets(is_boundary)
    attachments = []
    for feature in features:
        parts = [feature]
        if is_fixed_plane(feature):
            parts = [feature._replace(primitives=[plane]) for plane in feature.primitives or ()]
        for part in parts:
            surface = _get_only_plane(part) if is_fixed_plane(part) else part.surface
            # A moving surface that lies in the boundary for now must not drag it along.
            crossed_facets = boundary_facets.select(~_test_in_surface(mesh, domain, boundary_facets, surface, values))
            candidates = (
                [interior_facets] if feature.is_interior or mesh.dimension == 1 else [crossed_facets.list_facets()]
            )
            if feature.is_interior and mesh.dimension > 1:
                candidates.append(crossed_facets.list_facets())
            simplices = Simplices(*map(np.concatenate, zip(*candidates, strict=True)))
            attachments.append((part, simplices.select(_test_in_surface(mesh, domain, simplices, surface, values))))
    return attachments


def is_fixed_plane(feature: Feature) -> bool:
    """Return whether `feature` consists of planes that no parameter moves."""
    return feature.is_planar and not feature.surface.parameters


def get_vertex_tolerances(domain: Domain, normals: Floats) -> Floats:
    """Return the distance within which a vertex lies in a surface that has `normals` there."""
    return _VERTEX_TOLERANCE_FACTOR * np.abs(normals) @ domain.tolerance


def get_node_masks(simplices: Simplices, order: int) -> Mask:
    """Return whether each simplex includes each node of its cell's lattice, with shape (simplices, nodes)."""
    return ~simplices.has_vertex @ get_exponents(simplices.has_vertex.shape[1] - 1, order).T == 0


def _get_only_plane(feature: Feature) -> Plane:
    plane = feature.primitives[0] if feature.primitives else None
    assert isinstance(plane, Plane)
    return plane


def _test_in_surface(
    mesh: BaseMesh, domain: Domain, simplices: Simplices, surface: Surface | Plane, values: Values
) -> Mask:
    def measure_points(points: Floats) -> tuple[Floats, Floats]:
        if isinstance(surface, Plane):
            return np.abs((points - surface.point) @ surface.normal), get_vertex_tolerances(domain, surface.normal)
        distances, normals = surface.linearise(points, values)
        return np.abs(distances), get_vertex_tolerances(domain, normals)

    is_near = np.less_equal(*measure_points(mesh.corners))
    is_in_surface = (is_near[simplices.cell_indices] | ~simplices.has_vertex).all(axis=1)
    cell_indices, has_vertex = simplices.select(is_in_surface)
    centres = (has_vertex / has_vertex.sum(axis=1, keepdims=True))[:, None]
    distances, tolerances = measure_points(mesh.map_points(cell_indices, centres)[:, 0])
    flat_centres = centres @ mesh.corners[cell_indices]
    sagittas, _ = measure_points(flat_centres[:, 0])
    # At an inflection, the flat facet's centre is on the surface too.
    sizes = np.linalg.norm(
        np.ptp(np.where(has_vertex[..., None], mesh.corners[cell_indices], flat_centres), axis=1), axis=1
    )
    tolerances = tolerances + MAX_GEOMETRY_ERROR * sizes
    is_in_surface[is_in_surface] = distances <= _MAX_SAGITTA_FRACTION * sagittas + tolerances
    return is_in_surface


def _find_flat_facets(mesh: BaseMesh, domain: Domain, facets: Simplices) -> tuple[Floats, Mask]:
    """Return the unit normal of the plane through each facet's vertices, and whether the whole facet lies in it."""
    dimension = mesh.dimension
    corners = mesh.corners[facets.cell_indices][facets.has_vertex].reshape(-1, dimension, dimension)
    normals = np.linalg.svd(corners - corners[:, :1])[2][:, -1]
    nodes = map_reference_points(mesh, get_exponents(dimension, mesh.geometry_order) / mesh.geometry_order)
    heights = np.abs(np.matvec(nodes[facets.cell_indices] - corners[:, :1], normals))
    heights *= get_node_masks(facets, mesh.geometry_order)
    return normals, heights.max(axis=1, initial=0) <= get_vertex_tolerances(domain, normals)


def list_round_surfaces(domain: Domain) -> list[Surface]:
    surfaces = []
    for boundary_shape in domain.shapes:
        ball = boundary_shape.shape.base if isinstance(boundary_shape.shape, Prism) else boundary_shape.shape
        if isinstance(ball, Ball):
            offsets = [
                Symbol(name) - float(centre) for name, centre in zip(domain.coordinates, ball.centre, strict=False)
            ]
            surfaces.append(Surface(sum(offset**2 for offset in offsets) - ball.radius**2, domain.coordinates))
    return surfaces
