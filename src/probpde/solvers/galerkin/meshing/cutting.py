"""Cutting of a mesh along any smooth surface.

The mesh is refined until the surface's expression is nearly linear in each cell that it crosses. Vertices near the
surface are moved onto it, and the cells are bent so that the expression is linear in their reference coordinates
(Lehrenfeld's isoparametric mapping). The cut is then a plane in each reference cell, and even a thin part of a cell
inherits a valid map.
"""

import numpy as np

from probpde.errors import SolveError
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.bisection import bisect_segments
from probpde.numerics.simplex import find_neighbours, get_lattice
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.mesh import Mesh
from probpde.solvers.galerkin.meshing.constraints import (
    MeshConstraints,
    Simplices,
    Target,
    find_attachments,
    get_node_masks,
    get_vertex_tolerances,
    is_fixed_plane,
)
from probpde.solvers.galerkin.meshing.labelling import sample_cells
from probpde.solvers.galerkin.meshing.partition import Feature, Partition
from probpde.solvers.galerkin.meshing.quality import (
    MAX_GEOMETRY_ERROR,
    MIN_DETERMINANT_RATIO,
    compute_corner_determinants,
    compute_determinant_ratios,
    find_inverted_cells,
)
from probpde.solvers.galerkin.meshing.surfaces import Surface
from probpde.solvers.galerkin.meshing.topology import (
    GEOMETRY_ORDER,
    build_mesh,
    get_inner_lattice,
    get_local_entities,
    get_nodes,
    number_entities,
    split_edges,
)
from probpde.solvers.galerkin.meshing.untangling import untangle_mesh
from probpde.solvers.galerkin.meshing.zero_search import find_surface_points
from probpde.solvers.galerkin.point_location import PointLocator

# A cell resolves the surface if the expression differs from its linear interpolant by less than this fraction of the
# interpolant's range. For a circle, that allows cells a little larger than the radius.
_MAX_NONLINEARITY = 0.25
# A vertex moves onto the surface if that changes no barycentric coordinate of its cells by more than this, and leaves
# each of them at least this fraction of its volume.
_MAX_SNAP_FRACTION = 0.3
_MIN_SNAPPED_VOLUME_FRACTION = 0.3
# An entity is not bent if its other constraints make it move by more than this multiple of the shortest distance.
_MAX_DETOUR_FACTOR = 2.5
# The distance of a new facet from the surface, relative to its size, above which that cell is refined.
_TARGET_GEOMETRY_ERROR = 1e-4
# After this many cuts within `MAX_GEOMETRY_ERROR`, one is accepted, since the kinks of a table converge slowly.
_MAX_ACCURACY_ROUND_COUNT = 3
_MAX_ROUND_COUNT = 80
_MAX_CUT_COUNT = 16
# By dimension. Beyond this many cells before a cut, the base mesh is no longer coarse.
_MAX_CELL_COUNTS = {1: 10_000, 2: 6000, 3: 3000}
_BISECTION_COUNT = 40

type _Surfaces = list[tuple[Surface, Simplices]]


def cut_mesh(mesh: BaseMesh, partition: Partition) -> BaseMesh:
    """Return `mesh`, which follows the recognised features of `partition`, cut along each of the others.

    Raises:
        SolveError: If a surface is too rough, or has a singular point.
    """
    followed = [feature for feature in partition.features if feature.primitives is not None]
    for feature in partition.features:
        if feature.primitives is None and (feature.is_interior or mesh.dimension > 1):
            mesh = _Cutter(partition, feature, followed).cut_mesh(mesh)
            followed.append(feature)
    return mesh


class _Cutter:
    """Cuts along one feature. Its *hosts* are the cells, or the boundary facets if it matters only there."""

    def __init__(self, partition: Partition, feature: Feature, followed: list[Feature]) -> None:
        self._domain = partition.domain
        self._values = partition.values
        self._feature = feature
        self._surface = feature.surface
        self._followed = followed

    def cut_mesh(self, base: BaseMesh) -> BaseMesh:
        roots, root_points = self._locate_surface_points(base)
        refined = Mesh.from_base(base, np.ones(base.dimension))
        attachments = find_attachments(base, self._domain, self._followed, self._values)
        base_constraints = MeshConstraints(base, self._domain, 1, attachments)
        best_mesh = None
        cut_count = valid_count = 0
        for _ in range(_MAX_ROUND_COUNT):
            mesh = build_mesh(refined.cells, get_nodes(refined.geometry))
            hosts, is_marked = self._find_unresolved_cells(mesh, *refined.find_descendants(roots, root_points))
            if not is_marked.any():
                if not len(hosts.cell_indices):
                    return base
                surfaces = base_constraints.inherit_surfaces(refined.roots, refined.root_corners)
                result, is_invalid, is_marked = self._cut_resolved_mesh(mesh, hosts, surfaces)
                cut_count += 1
                if not is_invalid.any():
                    best_mesh = result
                    valid_count += 1
                is_marked |= is_invalid
            is_finished = cut_count == _MAX_CUT_COUNT or valid_count == _MAX_ACCURACY_ROUND_COUNT
            if is_finished or not is_marked.any() or len(mesh) > _MAX_CELL_COUNTS[mesh.dimension]:
                break
            refined = refined.refine(is_marked.astype(int))
        if best_mesh is None:
            location = self._domain.format_point(mesh.corners[is_marked.argmax()].mean(axis=0))
            raise SolveError(
                f"a mesh of {len(mesh)} cells cannot follow the surface {self._surface.expression} = 0 near "
                f"{location}, where it is rough or singular, or touches another surface"
            )
        return best_mesh

    def _locate_surface_points(self, mesh: BaseMesh) -> tuple[Indices, Floats]:
        """Return the cells and barycentric coordinates of points on every component of the surface."""
        domain = self._domain
        boxes = [(domain.lower, domain.upper)]
        if not self._feature.is_interior:
            boxes = [
                (np.where(is_normal, corner, domain.lower), np.where(is_normal, corner, domain.upper))
                for is_normal in np.eye(domain.dimension, dtype=bool)
                for corner in (domain.lower, domain.upper)
            ]
        points = np.vstack([find_surface_points(self._surface, *box, self._values) for box in boxes])
        points = points[domain.contains_exactly(points)]
        return PointLocator(mesh, np.zeros(len(mesh), dtype=int)).locate_points(points)

    def _list_hosts(self, mesh: BaseMesh) -> Simplices:
        if self._feature.is_interior:
            return Simplices(np.arange(len(mesh)), np.ones(mesh.cells.shape, dtype=bool))
        return Simplices.from_facets(find_neighbours(mesh.cells) < 0)

    def _evaluate_levels(self, points: Floats) -> Floats:
        """Return the expression at `points`, with exact zeros for those that lie in the surface."""
        distances, normals = self._surface.linearise(points, self._values)
        is_in_surface = np.abs(distances) <= get_vertex_tolerances(self._domain, normals)
        return np.where(is_in_surface, 0, self._surface.evaluate(points, self._values))

    def _find_unresolved_cells(
        self, mesh: BaseMesh, point_cells: Indices, surface_points: Floats
    ) -> tuple[Simplices, Mask]:
        """Return the hosts that the surface meets, and whether each cell has one in which it is too nonlinear."""
        hosts = self._list_hosts(mesh)
        levels = self._surface.evaluate(get_nodes(mesh, GEOMETRY_ORDER), self._values)
        vertex_levels = self._evaluate_levels(mesh.corners)
        deviations = np.abs(levels - vertex_levels @ get_lattice(mesh.dimension, GEOMETRY_ORDER).T)
        # A small component between the nodes shows as a difference at its points, where the expression is zero.
        point_deviations = np.zeros(len(mesh))
        np.maximum.at(point_deviations, point_cells, np.abs(np.vecdot(surface_points, vertex_levels[point_cells])))

        has_node = get_node_masks(hosts, GEOMETRY_ORDER)
        host_levels = levels[hosts.cell_indices]
        host_vertex_levels = vertex_levels[hosts.cell_indices]
        is_met = ((host_levels < 0) & has_node).any(axis=1) & ((host_levels > 0) & has_node).any(axis=1)
        is_met |= (((host_vertex_levels == 0) & hosts.has_vertex).sum(axis=1) > 1) | (
            point_deviations[hosts.cell_indices] > 0
        )
        maxima = host_vertex_levels.max(axis=1, where=hosts.has_vertex, initial=-np.inf)
        minima = host_vertex_levels.min(axis=1, where=hosts.has_vertex, initial=np.inf)
        host_deviations = deviations[hosts.cell_indices].max(axis=1, where=has_node, initial=0)
        is_resolved = np.maximum(host_deviations, point_deviations[hosts.cell_indices]) <= _MAX_NONLINEARITY * (
            maxima - minima
        )
        # A boundary facet may lie in the surface.
        is_met &= self._feature.is_interior | (maxima != 0) | (minima != 0) | (host_deviations > 0)
        is_unresolved = np.zeros(len(mesh), dtype=bool)
        is_unresolved[hosts.cell_indices[is_met & ~is_resolved]] = True
        return hosts.select(is_met), is_unresolved

    def _cut_resolved_mesh(self, mesh: BaseMesh, hosts: Simplices, surfaces: _Surfaces) -> tuple[BaseMesh, Mask, Mask]:
        """Return the cut mesh, and for each cell of `mesh` whether a part is invalid, and whether one is inaccurate."""
        mesh, constraints = self._project_mesh(mesh, surfaces)
        nodes = self._snap_vertices(mesh, hosts, constraints)
        snapped = build_mesh(mesh.cells, nodes)
        vertex_levels = self._evaluate_levels(snapped.corners)
        # A host that now touches the surface at one vertex or none needs no bending.
        signs = np.sign(vertex_levels[hosts.cell_indices]) * hosts.has_vertex
        hosts = hosts.select(np.abs(signs.sum(axis=1)) < hosts.has_vertex.sum(axis=1) - 1)
        bent = build_mesh(mesh.cells, self._linearise_hosts(nodes, vertex_levels, hosts, constraints))
        result, parents, parent_corners = split_edges(bent, *self._find_crossings(bent, vertex_levels, hosts))

        result_hosts = self._list_hosts(result)
        signs = np.sign(self._evaluate_levels(result.corners))
        facets = result_hosts.list_facets()
        facets = facets.select(((signs[facets.cell_indices] == 0) | ~facets.has_vertex).all(axis=1))
        surfaces = [*constraints.inherit_surfaces(parents, parent_corners), (self._surface, facets)]
        result, constraints = self._project_mesh(result, surfaces)
        result = untangle_mesh(result, constraints)

        is_invalid = find_inverted_cells(result, find_neighbours(result.cells))
        if self._feature.is_interior:
            sides = self._surface.evaluate(sample_cells(result), self._values) >= 0
            is_invalid |= (sides != sides[:, :1]).any(axis=1)
        errors = np.zeros(len(result))
        for surface, simplices in constraints.curved_surfaces:
            np.maximum.at(errors, simplices.cell_indices, self._measure_errors(result, surface, simplices))
        is_invalid |= ~(errors <= MAX_GEOMETRY_ERROR)
        is_inaccurate = (errors > _TARGET_GEOMETRY_ERROR) | (compute_determinant_ratios(result) < MIN_DETERMINANT_RATIO)
        return result, np.bincount(parents, is_invalid) > 0, np.bincount(parents, is_inaccurate) > 0

    def _measure_errors(self, mesh: BaseMesh, surface: Surface, simplices: Simplices) -> Floats:
        """Return the distance of each of `simplices` from `surface`, relative to its size."""
        barycentric = get_inner_lattice(mesh.dimension, GEOMETRY_ORDER - 1, 0.02) * simplices.has_vertex[:, None]
        points = mesh.map_points(simplices.cell_indices, barycentric / barycentric.sum(axis=2, keepdims=True))
        distances = np.abs(surface.linearise(points, self._values)[0]).max(axis=1)
        sizes = np.linalg.norm(np.ptp(points, axis=1), axis=1)
        is_exact = distances <= self._domain.tolerance.max()  # A vertex has no size.
        return np.divide(distances, np.maximum(sizes, distances), out=np.zeros(len(sizes)), where=~is_exact)

    def _project_mesh(self, mesh: BaseMesh, surfaces: _Surfaces) -> tuple[BaseMesh, MeshConstraints]:
        """Return `mesh` with its nodes on `surfaces`, and its constraints."""
        planes = find_attachments(mesh, self._domain, list(filter(is_fixed_plane, self._followed)), self._values)
        constraints = MeshConstraints(mesh, self._domain, GEOMETRY_ORDER, planes, surfaces)
        nodes, _ = constraints.project_nodes(get_nodes(mesh, GEOMETRY_ORDER), self._values)
        return build_mesh(mesh.cells, nodes), constraints

    def _snap_vertices(self, mesh: BaseMesh, hosts: Simplices, constraints: MeshConstraints) -> Floats:
        """Return the nodes after moving the vertices that are near the surface onto it."""
        vertices = constraints.by_vertex_count[0]
        nodes = get_nodes(mesh, GEOMETRY_ORDER)
        target = Target(self._surface, vertices.find_entities(hosts))
        displacements, residuals = vertices.compute_displacements(nodes, self._values, [target])
        cell_displacements = displacements[mesh.cells, 0]
        reference_steps = cell_displacements @ np.linalg.inv(mesh.corners[:, :-1] - mesh.corners[:, -1:])
        fractions = np.zeros(len(displacements))
        steps = np.maximum(np.abs(reference_steps).max(axis=2), np.abs(reference_steps.sum(axis=2)))
        np.maximum.at(fractions, mesh.cells, steps)
        is_snapped = np.isin(np.arange(len(fractions)), target.entities.indices)
        is_snapped &= (fractions <= _MAX_SNAP_FRACTION) & (residuals <= self._domain.tolerance.max())
        determinants = compute_corner_determinants(mesh)
        while True:
            moved = BaseMesh(mesh.cells, mesh.corners + cell_displacements * is_snapped[mesh.cells, None])
            is_degenerate = compute_corner_determinants(moved) / determinants < _MIN_SNAPPED_VOLUME_FRACTION
            is_degenerate[
                hosts.cell_indices[(is_snapped[mesh.cells[hosts.cell_indices]] | ~hosts.has_vertex).all(axis=1)]
            ] = True
            degenerate_cells = mesh.cells[is_degenerate & is_snapped[mesh.cells].any(axis=1)]
            if not len(degenerate_cells):
                return nodes + vertices.blend_displacements(displacements * is_snapped[:, None, None])
            farthest = np.where(is_snapped[degenerate_cells], fractions[degenerate_cells], -1).argmax(axis=1)
            is_snapped[degenerate_cells[np.arange(len(farthest)), farthest]] = False

    def _linearise_hosts(
        self, nodes: Floats, vertex_levels: Floats, hosts: Simplices, constraints: MeshConstraints
    ) -> Floats:
        """Return `nodes`, moved so that the expression is linear in the hosts where their other constraints allow."""
        linear_levels = vertex_levels @ get_lattice(nodes.shape[2], GEOMETRY_ORDER).T
        for entity_constraints in constraints.by_vertex_count[1:]:
            entities = entity_constraints.find_entities(hosts)
            target = Target(self._surface, entities, entities.get_values(linear_levels))
            displacements, _ = entity_constraints.compute_displacements(nodes, self._values)
            linearising, residuals = entity_constraints.compute_displacements(nodes, self._values, [target])
            points = entities.get_values(nodes) + displacements[entities.indices]
            distances = np.abs(self._surface.linearise(points, self._values, target.levels)[0]).max(axis=1)
            detours = np.linalg.norm((linearising - displacements)[entities.indices], axis=2).max(axis=1)
            is_converged = residuals[entities.indices] <= self._domain.tolerance.max()
            accepted = entities.indices[is_converged & (detours <= _MAX_DETOUR_FACTOR * distances)]
            displacements[accepted] = linearising[accepted]
            nodes = nodes + entity_constraints.blend_displacements(displacements)
        return nodes

    def _find_crossings(self, mesh: BaseMesh, vertex_levels: Floats, hosts: Simplices) -> tuple[Indices, Floats]:
        """Return the vertices of each edge of a host that the surface crosses, and the fraction at which it does."""
        local_edges = get_local_entities(mesh.dimension, 2)
        edge_signs = np.sign(vertex_levels)[hosts.cell_indices][:, local_edges]
        rows, edge_rows = np.nonzero((edge_signs.prod(axis=2) < 0) & hosts.has_vertex[:, local_edges].all(axis=2))
        edges, edge_indices = number_entities(mesh.cells, 2)
        indices, first_rows = np.unique(edge_indices[hosts.cell_indices[rows], edge_rows], return_index=True)
        rows, edge_rows = rows[first_rows], edge_rows[first_rows]
        cell_indices = hosts.cell_indices[rows]
        starts, ends = np.eye(mesh.dimension + 1)[local_edges[edge_rows].T]
        # Along an edge, the map is a polynomial of one variable.
        fractions = np.linspace(0, 1, GEOMETRY_ORDER + 1)
        points = mesh.map_points(cell_indices, starts[:, None] + fractions[:, None] * (ends - starts)[:, None])
        coefficients = np.linalg.inv(np.vander(fractions)) @ (points - points[:, :1])

        def is_on_start_side(fractions: Floats) -> Mask:
            offsets = np.vecmat(np.vander(fractions, GEOMETRY_ORDER + 1), coefficients)
            return self._surface.evaluate(points[:, 0] + offsets, self._values) * edge_signs[rows, edge_rows, 0] > 0

        crossings, _ = bisect_segments(is_on_start_side, np.zeros(len(rows)), np.ones(len(rows)), _BISECTION_COUNT)
        # Splitting the longest edges first gives the best shapes.
        order = np.argsort(-np.log(np.linalg.norm(points[:, -1] - points[:, 0], axis=1)).round(7), kind="stable")
        return edges[indices[order]], crossings[order]
