"""Meshes of plane domains, and of solids whose surfaces are all parallel or perpendicular to one axis.

Such a solid is meshed by extruding a triangulation of its cross-section, which keeps plates, rods and coatings coarse.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from probpde.errors import SolveError
from probpde.model.geometry.meshed_shapes import MeshedShape
from probpde.model.geometry.polyhedra import Polyhedron
from probpde.model.geometry.shapes import AbstractShape, Ball, Polygons, Prism
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.simplex import evaluate_lagrange_basis, get_lattice
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.meshing.boundary import project_onto_boundary
from probpde.solvers.galerkin.meshing.curves import Curve, Ellipse, Segment, Subcurve, build_arrangement
from probpde.solvers.galerkin.meshing.imported import list_straight_edges
from probpde.solvers.galerkin.meshing.partition import OUTSIDE, Partition
from probpde.solvers.galerkin.meshing.primitives import Ellipsoid, Plane, Primitive
from probpde.solvers.galerkin.meshing.sizing import (
    MERGE_TOLERANCE_FACTOR,
    MIN_PERIODIC_WIDTHS,
    add_boundary_layers,
    compute_cell_widths,
    subdivide_axis,
)
from probpde.solvers.galerkin.meshing.tensor_grid import find_breakpoints
from probpde.solvers.galerkin.meshing.topology import (
    GEOMETRY_ORDER,
    build_mesh,
    identify_periodic_vertices,
    map_reference_points,
)
from probpde.solvers.galerkin.meshing.triangulation import Border, triangulate_borders

# Each edge of a polygon needs a triangle or two of its own.
_MAX_CURVE_COUNT = 3000
# Cells are stretched by at most this factor beside circles, which would become ellipses with sharp ends.
_MAX_ROUND_ANISOTROPY = 2.0
# A semi-axis is perpendicular to the extrusion if its component along it is below this fraction.
_ALIGNMENT_TOLERANCE = 1e-11
# Vertices are ordered along this direction, to which no edge is likely to be perpendicular.
_SWEEP_DIRECTION = np.array([math.cos(1), math.sin(1)])
# The three tetrahedra of a prism, as pairs of a triangle's vertex and the lower or upper end. With ascending vertex
# indices, neighbouring prisms choose the same diagonal.
_PRISM_CELLS = np.array(
    [[(0, 0), (1, 0), (2, 0), (2, 1)], [(0, 0), (1, 0), (1, 1), (2, 1)], [(0, 0), (0, 1), (1, 1), (2, 1)]]
)


def find_extrusion_axes(partition: Partition) -> list[int]:
    """Return the axes of a three-dimensional domain to which every surface is parallel or perpendicular."""
    surfaces = [boundary_shape.shape for boundary_shape in partition.domain.shapes] + [
        primitive for primitive, _ in partition.list_primitives()
    ]
    return [axis for axis in (2, 1, 0) if all(is_prismatic(surface, axis) for surface in surfaces)]


def is_prismatic(surface: AbstractShape | Primitive, axis: int) -> bool:
    """Return whether every face of `surface` is parallel or perpendicular to `axis`."""
    if isinstance(surface, Plane):
        return surface.axis == axis or not surface.normal[axis]
    if isinstance(surface, Ellipsoid):
        return bool((np.abs(surface.semi_axes[:, axis]) <= _ALIGNMENT_TOLERANCE * surface.radii).all())
    if isinstance(surface, Polyhedron):
        return bool((_is_level(surface.face_vertices, axis) | _is_upright(surface.face_vertices, axis)).all())
    return isinstance(surface, Prism) and isinstance(surface.base, Ball | Polygons | MeshedShape) and axis == 2


def _is_level(triangles: Floats, axis: int) -> Mask:
    return np.ptp(triangles[..., axis], axis=1) == 0


def _is_upright(triangles: Floats, axis: int) -> Mask:
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    return np.abs(normals[:, axis]) <= _ALIGNMENT_TOLERANCE * np.linalg.norm(normals, axis=1)


def build_section_mesh(partition: Partition, axis_scales: Floats, extrusion_axis: int | None = None) -> BaseMesh:
    """Return a mesh that follows the shapes and the primitives.

    Args:
        partition: In two dimensions, or in three with `extrusion_axis`.
        axis_scales: Lengths that diffusion treats as equal, with shape (d,).
        extrusion_axis: One of `find_extrusion_axes`.
    """
    section = _CrossSection(partition, axis_scales, extrusion_axis)
    vertices, borders, side_points = section.find_borders()
    triangles, nodes, side_indices = triangulate_borders(vertices, borders)
    nodes = section.to_physical(nodes)
    if extrusion_axis is None:
        mesh = build_mesh(triangles, nodes)
    else:
        mesh = section.extrude_triangles(triangles, nodes, side_points[side_indices])
    return identify_periodic_vertices(mesh, partition.domain)


def extrude_mesh(partition: Partition, axis_scales: Floats, base: BaseMesh) -> BaseMesh:
    """Return the prisms of the domain above the triangles of `base`, split into tetrahedra."""
    section = _CrossSection(partition, axis_scales, 2)
    centres = map_reference_points(base, np.full((1, 3), 1 / 3))[:, 0]
    nodes = map_reference_points(base, get_lattice(2, GEOMETRY_ORDER))
    return section.extrude_triangles(base.cells, nodes, section.from_physical(centres))


class _CrossSection:
    """The plane of the triangulation. In its coordinates, the box is centred and the target cell width is 1."""

    def __init__(self, partition: Partition, axis_scales: Floats, extrusion_axis: int | None) -> None:
        self._partition = partition
        self._domain = domain = partition.domain
        self._extrusion_axis = extrusion_axis
        self._axes = [axis for axis in range(domain.dimension) if axis != extrusion_axis]
        shapes = [
            boundary_shape.shape.base if isinstance(boundary_shape.shape, Prism) else boundary_shape.shape
            for boundary_shape in domain.shapes
        ]
        self._surfaces = [*shapes, *(primitive for primitive, _ in partition.list_primitives())]
        scales = axis_scales.copy()
        if any(isinstance(surface, Ball | Ellipsoid) for surface in self._surfaces):
            scales[self._axes] = np.minimum(scales, _MAX_ROUND_ANISOTROPY * scales[self._axes].min())[self._axes]
        self._cell_widths = compute_cell_widths(domain, scales)
        max_widths = np.where(domain.periodic, domain.widths / MIN_PERIODIC_WIDTHS, np.inf)
        self._scales = np.minimum(self._cell_widths, max_widths)[self._axes]
        self._origin = (domain.lower + domain.upper)[self._axes] / 2
        self._half_widths = domain.widths[self._axes] / 2 / self._scales
        roundings = np.spacing(np.maximum(np.abs(domain.lower), np.abs(domain.upper)))[self._axes]
        tolerances = domain.tolerance[self._axes] / self._scales
        self._tolerance = MERGE_TOLERANCE_FACTOR * max(tolerances.min(), (roundings / self._scales).max())
        self._levels = np.array([0.0, 1.0])
        if extrusion_axis is not None:
            faces = [shape.face_vertices for shape in shapes if isinstance(shape, Polyhedron)]
            positions = [triangles[_is_level(triangles, extrusion_axis), 0, extrusion_axis] for triangles in faces]
            self._levels = find_breakpoints(partition, extrusion_axis, np.concatenate([[], *positions]))

    def to_physical(self, points: Floats) -> Floats:
        return self._origin + self._scales * points

    def from_physical(self, points: Floats) -> Floats:
        return (points - self._origin) / self._scales

    def find_borders(self) -> tuple[Floats, list[Border], Floats]:
        """Return the vertices, the borders between labels, and a point on each side of each: shape (2·borders, 2)."""
        grid_lines = self._list_logarithmic_lines()
        curves = [
            *self._list_box_edges(),
            *(curve for surface in self._surfaces for curve in self._list_curves(surface)),
        ]
        if len(curves) > _MAX_CURVE_COUNT:
            raise SolveError(f"the geometry has {len(curves)} edges, and a mesh may follow {_MAX_CURVE_COUNT}")
        curves += grid_lines
        vertices, subcurves = build_arrangement(curves, np.empty((0, 2)), self._tolerance)
        is_periodic = np.array(self._domain.periodic)[self._axes]
        if is_periodic.any():
            is_on_face = is_periodic & (np.abs(np.abs(vertices) - self._half_widths) <= self._tolerance)
            copies = np.where(is_on_face, -vertices, vertices)[is_on_face.any(axis=1)]
            vertices, subcurves = build_arrangement(curves, copies, self._tolerance)

        middles = [np.array((subcurve.start + subcurve.stop) / 2) for subcurve in subcurves]
        points = np.array(
            [subcurve.curve.evaluate(middle) for subcurve, middle in zip(subcurves, middles, strict=True)]
        )
        tangents = np.array(
            [subcurve.curve.compute_tangents(middle) for subcurve, middle in zip(subcurves, middles, strict=True)]
        )
        left_normals = tangents[:, ::-1] * [-1, 1] / np.linalg.norm(tangents, axis=1, keepdims=True)
        side_points = points[:, None] + 2 * self._tolerance * np.stack([left_normals, -left_normals], axis=1)
        labels = self._partition.label_interior(self._lift_points(side_points, self._get_mid_levels()))
        is_inside = labels != OUTSIDE
        is_needed = (labels[:, 0] != labels[:, 1]).any(axis=1)
        end_labels = self._label_ends(side_points, is_inside)
        is_needed |= (end_labels[:, 0] != end_labels[:, 1]).any(axis=1)
        # Beside an unrecognised surface, the labels at the middle of a subcurve do not hold along it.
        keeps_all = not self._partition.is_recognised
        is_needed |= is_inside.any(axis=(1, 2)) & [keeps_all or subcurve.curve in grid_lines for subcurve in subcurves]

        rows = np.flatnonzero(is_needed)
        if not len(rows):
            raise SolveError("the outline and the holes leave no region to mesh")
        wall_labels = self._label_walls(points[rows], left_normals[rows], is_inside[rows])
        is_on_face = (is_periodic & (np.abs(np.abs(points[rows]) - self._half_widths) <= self._tolerance)).any(axis=1)
        wall_labels[is_on_face] = OUTSIDE - 1 - np.flatnonzero(is_on_face)[:, None]
        merged_subcurves, first_rows = _merge_subcurves([subcurves[row] for row in rows], wall_labels)
        rows = rows[first_rows]
        periodic_indices = np.full(len(rows), -1)
        face_indices = np.flatnonzero(is_on_face[first_rows])
        for index in face_indices:
            point = points[rows[index]]
            copy = np.where(np.abs(np.abs(point) - self._half_widths) <= self._tolerance, -point, point)
            distances = np.linalg.norm(points[rows[face_indices]] - copy, axis=1)
            if distances.min() <= 4 * self._tolerance:
                periodic_indices[index] = face_indices[distances.argmin()]
        sides = [(bool(left), bool(right)) for left, right in is_inside[rows].any(axis=2)]
        return (
            vertices,
            list(map(Border, merged_subcurves, sides, periodic_indices.tolist(), strict=True)),
            side_points[rows].reshape(-1, 2),
        )

    def extrude_triangles(self, triangles: Indices, nodes: Floats, region_points: Floats) -> BaseMesh:
        """Return the prisms of the domain above the triangles, with physical `nodes`, split into tetrahedra."""
        axis = self._extrusion_axis
        assert axis is not None
        levels = subdivide_axis(self._domain, axis, self._levels, self._cell_widths[axis])
        levels = add_boundary_layers(levels, self._partition.layer_widths[axis])
        # Periodic copies of an edge must have their vertices in the same order. So must the two sides of a thin layer,
        # whose different diagonals would enclose slivers.
        vertices = np.zeros((triangles.max() + 1, 2))
        vertices[triangles] = evaluate_lagrange_basis(np.eye(3), GEOMETRY_ORDER) @ (nodes - self._origin) / self._scales
        is_upper = np.array(self._domain.periodic)[self._axes] & (vertices > self._half_widths - self._tolerance)
        ranks = np.argsort(
            np.argsort(np.where(is_upper, -self._half_widths, vertices) @ _SWEEP_DIRECTION, kind="stable")
        )
        base = build_mesh(ranks[triangles], nodes)

        probes = self._lift_points(region_points, (levels[:-1] + levels[1:]) / 2)
        rows, layers = np.nonzero(self._domain.contains_exactly(probes.reshape(-1, 3)).reshape(probes.shape[:2]))
        lattice = get_lattice(3, base.geometry_order)
        cells, cell_nodes = [], []
        for corners, ends in np.moveaxis(_PRISM_CELLS, 2, 1):
            cells.append(base.cells[rows][:, corners] * len(levels) + layers[:, None] + ends)
            plane_nodes = map_reference_points(base, lattice @ np.eye(3)[corners])[rows]
            heights = levels[layers[:, None] + ends] @ lattice.T
            cell_nodes.append(np.insert(plane_nodes, [axis], heights[..., None], axis=2))
        return build_mesh(np.concatenate(cells), np.concatenate(cell_nodes))

    def _get_mid_levels(self) -> Floats:
        return (self._levels[:-1] + self._levels[1:]) / 2

    def _lift_points(self, points: Floats, levels: Floats) -> Floats:
        """Return the physical point at each of `levels` above each of `points`, with shape (..., levels, d)."""
        lifted = np.empty((*points.shape[:-1], len(levels), self._domain.dimension))
        lifted[..., self._axes] = self.to_physical(points)[..., None, :]
        if self._extrusion_axis is not None:
            lifted[..., self._extrusion_axis] = levels
        return lifted

    def _label_boundary_points(self, points: Floats, normals: Floats) -> Indices:
        """Return the boundary label of each point whose normal is not zero, and `OUTSIDE` for the others."""
        is_boundary = normals.any(axis=-1)
        labels = np.full(is_boundary.shape, OUTSIDE)
        samples, _ = project_onto_boundary(self._domain, points[is_boundary], normals[is_boundary])
        labels[is_boundary] = self._partition.label_boundary(samples)
        return labels

    def _label_ends(self, points: Floats, is_inside: Mask) -> Indices:
        """Return the boundary label at each level above `points`, given whether each layer there is in the domain."""
        if self._extrusion_axis is None:
            return np.zeros(is_inside.shape, dtype=int)
        signs = -np.diff(is_inside.astype(float), axis=-1, prepend=0, append=0)
        normals = signs[..., None] * np.eye(3)[self._extrusion_axis]
        return self._label_boundary_points(self._lift_points(points, self._levels), normals)

    def _label_walls(self, points: Floats, left_normals: Floats, is_inside: Mask) -> Indices:
        """Return the boundary label in each layer above `points`, which lie on curves."""
        normals = np.zeros((len(points), 1, self._domain.dimension))
        normals[:, 0, self._axes] = left_normals / self._scales
        normals /= np.linalg.norm(normals, axis=2, keepdims=True)
        signs = is_inside[:, 1].astype(float) - is_inside[:, 0]
        return self._label_boundary_points(
            self._lift_points(points, self._get_mid_levels()), signs[..., None] * normals
        )

    def _list_box_edges(self) -> list[Curve]:
        # Opposite edges have the same direction, so that periodic copies have the same parameters.
        directions = np.diag(2 * self._half_widths)
        return [
            Segment(side * directions[1 - axis] - self._half_widths, directions[axis])
            for axis in (0, 1)
            for side in (0, 1)
        ]

    def _list_logarithmic_lines(self) -> list[Curve]:
        lines = []
        for axis in self._axes:
            if self._domain.logarithmic[axis]:
                ends = np.array([self._domain.lower[axis], self._domain.upper[axis]])
                normal = np.eye(self._domain.dimension)[axis]
                for position in subdivide_axis(self._domain, axis, ends, self._cell_widths[axis])[1:-1]:
                    lines += self._list_curves(Plane(position * normal, normal))
        return lines

    def _list_curves(self, surface: AbstractShape | Primitive) -> list[Curve]:
        """Return the curves in which the plane meets the parts of `surface` that are parallel to the extrusion."""
        if isinstance(surface, Ball):
            return [Ellipse((surface.centre - self._origin) / self._scales, np.diag(surface.radius / self._scales))]
        if isinstance(surface, Ellipsoid):
            centre = (surface.centre[self._axes] - self._origin) / self._scales
            return [Ellipse(centre, surface.semi_axes[:, self._axes] / self._scales)]
        if isinstance(surface, Plane):
            normal = surface.normal[self._axes] * self._scales
            if not normal.any():
                return []
            normal /= np.linalg.norm(normal)
            foot = normal * ((surface.point[self._axes] - self._origin) / self._scales @ normal)
            half_direction = 2 * np.linalg.norm(self._half_widths) * normal[::-1] * [1, -1]
            return [Segment(foot - half_direction, 2 * half_direction)]
        if isinstance(surface, Polyhedron) and self._extrusion_axis is not None:
            triangles = surface.face_vertices[~_is_level(surface.face_vertices, self._extrusion_axis)][..., self._axes]
            edges = triangles[:, [[0, 1], [1, 2], [2, 0]]]
            edges = edges[np.arange(len(edges)), np.ptp(edges, axis=2).sum(axis=2).argmax(axis=1)]
            edges = np.array(sorted({tuple(sorted(map(tuple, edge))) for edge in edges.tolist()}))
        elif isinstance(surface, MeshedShape) or (isinstance(surface, Polygons) and surface.regions):
            edges = list_straight_edges(surface)
        elif isinstance(surface, Polygons):
            edges = surface.edges
        else:
            raise SolveError(f"a shape of type {type(surface).__name__} cannot be meshed")
        return [Segment(start, stop - start) for start, stop in (edges - self._origin) / self._scales]


def _merge_subcurves(subcurves: Sequence[Subcurve], labels: Indices) -> tuple[list[Subcurve], list[int]]:
    """Join consecutive subcurves that have equal `labels` and meet no other. Also return their first rows."""
    degrees = Counter(vertex for subcurve in subcurves for vertex in (subcurve.start_vertex, subcurve.stop_vertex))

    def can_join(first: Subcurve, first_row: int, second: Subcurve, second_row: int) -> bool:
        is_consecutive = first.curve is second.curve and first.stop_vertex == second.start_vertex
        return is_consecutive and degrees[first.stop_vertex] == 2 and (labels[first_row] == labels[second_row]).all()

    merged: list[tuple[Subcurve, int]] = []
    first_indices: dict[Curve, int] = {}
    for row, subcurve in enumerate(subcurves):
        if merged and can_join(*merged[-1], subcurve, row):
            merged[-1] = (merged[-1][0]._replace(stop=subcurve.stop, stop_vertex=subcurve.stop_vertex), merged[-1][1])
        else:
            merged.append((subcurve, row))
        first_index = first_indices.setdefault(subcurve.curve, len(merged) - 1)
        if first_index < len(merged) - 1 and can_join(*merged[-1], *merged[first_index]):
            # The last arc of an ellipse continues in its first.
            last, _ = merged.pop()
            first, first_row = merged[first_index]
            merged[first_index] = (
                first._replace(start=last.start - math.tau, start_vertex=last.start_vertex),
                first_row,
            )
    return [subcurve for subcurve, _ in merged], [row for _, row in merged]
