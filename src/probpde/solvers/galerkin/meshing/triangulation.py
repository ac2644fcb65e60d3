"""Delaunay refinement of a plane region that is bounded and divided by segments and elliptic arcs.

A subsegment that passes close to a vertex is split at the projection of that vertex, instead of at its midpoint. The
two sides of a thin layer then have aligned vertices, and the layer has a few flat right triangles. Mesh generators
that bound the smallest angle fill it with cells as small as its thickness.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import Delaunay, KDTree

from probpde.errors import SolveError
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.simplex import get_lattice
from probpde.solvers.galerkin.meshing.blending import get_blending_matrix, get_entity_nodes
from probpde.solvers.galerkin.meshing.curves import Ellipse, Subcurve, cross_vectors
from probpde.solvers.galerkin.meshing.quality import MIN_DETERMINANT_RATIO, compute_determinant_ratios
from probpde.solvers.galerkin.meshing.topology import GEOMETRY_ORDER, build_mesh, get_local_entities

_MAX_ARC_ANGLE = math.pi / 4
# In units of the target cell width. A right triangle with unit legs has 0.71.
_MAX_CIRCUMRADIUS = 0.85
# The circumradius over the shortest edge. It limits the smallest angle to 14°, which grades cells steeply.
_MAX_RADIUS_EDGE_RATIO = 2.0
# A subsegment is split if the opposite angle is above 120°, since large angles spoil the approximation of gradients.
_MIN_OPPOSITE_COSINE = -0.5
# Between two concentric arcs whose radii have a smaller ratio than this, cells are straight in polar coordinates.
_MAX_THIN_RADIUS_RATIO = 1.35
# Arcs of distorted cells are halved this many times. After that only inverted cells count, since a cusp stays one.
_DISTORTION_ROUND_COUNT = 2
_MAX_ROUND_COUNT = 200
_MAX_VERTEX_COUNT = 20_000
# A new vertex on a subsegment is at least this fraction of its length from both ends.
_MIN_SPLIT_FRACTION = 1e-6


class Border(NamedTuple):
    """A subcurve that the mesh must follow."""

    subcurve: Subcurve
    is_inside: tuple[bool, bool]
    """Whether the region to its left, and that to its right, is to be meshed."""
    periodic_index: int
    """The index of its periodic copy, which gets the same subdivision, or -1."""


class _Subsegments(NamedTuple):
    ends: Indices
    """Vertex indices, with shape (subsegments, 2)."""
    parameters: Floats
    """The curve's parameter at both ends."""
    border_indices: Indices


def triangulate_borders(vertices: Floats, borders: Sequence[Border]) -> tuple[Indices, Floats, Indices]:
    """Fill the regions between `borders` with triangles of about unit size, or smaller where a feature is.

    Returns:
        The vertex indices of the triangles, with shape (cells, 3); the images of the lattice of `GEOMETRY_ORDER`, with
        shape (cells, nodes, 2); and for each, 2·i + j if its region is on side j of border i.
    """
    refinement = _Refinement(vertices, borders)
    distortion_round_count = 0
    for _ in range(_MAX_ROUND_COUNT):
        if len(refinement.points) > _MAX_VERTEX_COUNT:
            break
        refinement.triangulate()
        if refinement.split_obscured_subsegments() or refinement.refine_poor_triangles():
            continue
        nodes = refinement.compute_nodes()
        ratios = compute_determinant_ratios(build_mesh(refinement.triangles, nodes))
        min_ratio = MIN_DETERMINANT_RATIO if distortion_round_count < _DISTORTION_ROUND_COUNT else 0
        if not refinement.split_arcs(ratios <= min_ratio):
            return refinement.triangles, nodes, refinement.side_indices
        distortion_round_count += 1
    raise SolveError(f"the geometry has a gap or a cusp that {len(refinement.points)} vertices do not resolve")


class _Refinement:
    """The vertices so far, and after `triangulate` their Delaunay triangulation.

    Attributes:
        triangles: Anticlockwise vertex indices. After `split_obscured_subsegments` finds nothing, only those inside.
        edge_subsegments: The subsegment opposite each of their vertices, or -1.
        side_indices: See `triangulate_borders`.
    """

    def __init__(self, vertices: Floats, borders: Sequence[Border]) -> None:
        self._borders = borders
        ends = np.array([(border.subcurve.start_vertex, border.subcurve.stop_vertex) for border in borders])
        used_vertices, ends = np.unique(ends, return_inverse=True)
        self.points = vertices[used_vertices]
        parameters = np.array([(border.subcurve.start, border.subcurve.stop) for border in borders])
        self._subsegments = _Subsegments(ends, parameters, np.arange(len(borders)))
        self._is_arc = np.array([isinstance(border.subcurve.curve, Ellipse) for border in borders])
        splits = []
        for index, (subcurve, _, _) in enumerate(borders):
            samples = subcurve.curve.evaluate(np.linspace(subcurve.start, subcurve.stop, 9))
            count = round(np.linalg.norm(np.diff(samples, axis=0), axis=1).sum().round(6))
            if self._is_arc[index]:
                count = max(count, math.ceil((subcurve.stop - subcurve.start) / _MAX_ARC_ANGLE - 1e-6))
            if not 0 <= borders[index].periodic_index < index:
                splits += [
                    (index, parameter) for parameter in np.linspace(subcurve.start, subcurve.stop, count + 1)[1:-1]
                ]
        self._split_borders(splits)
        # Distant vertices keep the collinear ones of the boundary off the convex hull, where Qhull makes flat cells.
        lower, upper = self.points.min(axis=0), self.points.max(axis=0)
        frame = (lower + upper) / 2 + 2 * (upper - lower).max() * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
        self.points = np.vstack([self.points, frame])

    def triangulate(self) -> None:
        delaunay = Delaunay(self.points)
        if len(delaunay.coplanar):
            raise SolveError("two features of the geometry are too close together to triangulate")
        self.triangles: Indices = delaunay.simplices.astype(np.int64)
        self._neighbours = delaunay.neighbors
        keys = np.sort(self._subsegments.ends, axis=1) @ [len(self.points), 1]
        edge_keys = np.sort(self.triangles[:, [[1, 2], [2, 0], [0, 1]]], axis=2) @ [len(self.points), 1]
        order = np.argsort(keys)
        matches = order[np.minimum(np.searchsorted(keys, edge_keys, sorter=order), len(keys) - 1)]
        self.edge_subsegments: Indices = np.where(keys[matches] == edge_keys, matches, -1)

    def split_obscured_subsegments(self) -> bool:
        """Split the subsegments that are not edges, or else those opposite a large angle. Return whether any was."""
        ends = self._subsegments.ends
        missing = np.setdiff1d(np.arange(len(ends)), self.edge_subsegments)
        if len(missing):
            cosines = [_compute_cosines(self.points, self.points[ends[index]]) for index in missing]
            apexes = np.array([np.argmin(point_cosines) for point_cosines in cosines])
            # Two subcurves between the same vertices have no vertex between them.
            is_obtuse = np.array([point_cosines.min() < -_MIN_SPLIT_FRACTION for point_cosines in cosines])
            obtuse_apexes = apexes[is_obtuse]
            self._split_subsegments(missing[is_obtuse], self.points[obtuse_apexes], missing[~is_obtuse])
            return True
        self._remove_outside_triangles()
        rows, corners = np.nonzero(self.edge_subsegments >= 0)
        indices = self.edge_subsegments[rows, corners]
        apexes = self.triangles[rows, corners]
        is_obtuse = _compute_cosines(self.points[apexes], self.points[ends[indices]]) < _MIN_OPPOSITE_COSINE
        indices, first_rows = np.unique(indices[is_obtuse], return_index=True)
        self._split_subsegments(indices, self.points[apexes[is_obtuse][first_rows]], indices[:0])
        return bool(len(indices))

    def refine_poor_triangles(self) -> bool:
        """Insert the circumcentres of large or skinny triangles, or split the subsegments that they are too near."""
        import shapely

        corners = self.points[self.triangles]
        centres, radii = _compute_circumcircles(corners)
        lengths = np.linalg.norm(corners[:, [1, 2, 0]] - corners[:, [2, 0, 1]], axis=2)
        is_fixed = self.edge_subsegments >= 0
        # A skinny triangle with a long fixed edge is in a thin layer or a sharp corner.
        is_thin = (is_fixed & (lengths > 2 * lengths.min(axis=1, keepdims=True))).any(axis=1)
        is_poor = ~is_thin & (radii > np.minimum(_MAX_CIRCUMRADIUS, _MAX_RADIUS_EDGE_RATIO * lengths.min(axis=1)))
        # Two edges on one ellipse would make a straight angle.
        curves = np.where(is_fixed, self._get_ellipse_indices()[self.edge_subsegments], -1)
        is_poor |= ((curves >= 0) & (curves == np.roll(curves, 1, axis=1))).any(axis=1)
        rows = np.flatnonzero(is_poor)
        if not len(rows):
            return False
        rows = rows[np.argsort(-radii[rows].round(9), kind="stable")]
        is_selected = np.ones(len(rows), dtype=bool)
        for index, near in enumerate(KDTree(centres[rows]).query_ball_point(centres[rows], radii[rows])):
            if is_selected[index]:
                is_selected[[other for other in near if other > index]] = False
        rows = rows[is_selected]

        chords = self.points[self._subsegments.ends]
        paths = shapely.linestrings(np.stack([corners[rows].mean(axis=1), centres[rows]], axis=1))
        path_indices, crossed = shapely.STRtree(shapely.linestrings(chords)).query(paths, predicate="intersects")
        is_blocked = np.isin(np.arange(len(rows)), path_indices)
        # Within this fraction of its half-length from a subsegment's middle, a vertex would soon split it anyway.
        half_lengths = 0.8 * np.linalg.norm(chords[:, 1] - chords[:, 0], axis=1) / 2
        free_rows = rows[~is_blocked]
        encroaching = KDTree(centres[free_rows]).query_ball_point(chords.mean(axis=1), half_lengths)
        encroached = np.flatnonzero([len(centre_indices) for centre_indices in encroaching])
        new_points = np.delete(
            centres[free_rows], [index for centre_indices in encroaching for index in centre_indices], axis=0
        )
        self._split_subsegments(encroached[:0], np.empty((0, 2)), np.union1d(crossed, encroached))
        self.points = np.vstack([self.points, new_points])
        return True

    def split_arcs(self, is_distorted: Mask) -> bool:
        """Halve the arcs that end at a vertex of a distorted triangle's curved edges. Return whether there are any."""
        indices = np.unique(self.edge_subsegments[is_distorted])
        indices = indices[indices >= 0]
        indices = indices[self._is_arc[self._subsegments.border_indices[indices]]]
        self._split_subsegments(indices[:0], np.empty((0, 2)), indices)
        return bool(len(indices))

    def compute_nodes(self) -> Floats:
        """Return the images of the lattice of `GEOMETRY_ORDER` in each triangle."""
        lattice = get_lattice(2, GEOMETRY_ORDER)
        straight_nodes = lattice @ self.points[self.triangles]
        edge_nodes = get_entity_nodes(2, GEOMETRY_ORDER, 2)
        edges = get_local_entities(2, 2)
        subsegments = self.edge_subsegments[:, 3 - edges.sum(axis=1)]
        ellipse_indices = self._get_ellipse_indices()
        edge_ellipses = np.where(subsegments >= 0, ellipse_indices[subsegments], -1)
        nodes = straight_nodes.copy()
        is_polar = np.zeros(len(nodes), dtype=bool)
        for index in np.unique(ellipse_indices[ellipse_indices >= 0]).tolist():
            ellipse = self._borders[index].subcurve.curve
            assert isinstance(ellipse, Ellipse)
            # The layer outside this ellipse, if it is thin.
            positions = ellipse.to_unit_circle(self.points)
            is_on_arc = np.isin(np.arange(len(positions)), self._subsegments.ends[ellipse_indices == index])
            is_on_outer_arc = np.zeros(len(positions), dtype=bool)
            for other in self._list_concentric_ellipses(ellipse, ellipse_indices):
                is_on_outer_arc[self._subsegments.ends[ellipse_indices == other]] = True
            edge_vertices = self.triangles[:, edges]
            crosses_layer = is_on_arc[edge_vertices].any(axis=2) & is_on_outer_arc[edge_vertices].any(axis=2)
            is_curved = (edge_ellipses == index) | (crosses_layer & (subsegments < 0))
            is_in_layer = (crosses_layer.sum(axis=1) == 2) & (edge_ellipses >= 0).any(axis=1)
            for edge, rows in enumerate(map(np.flatnonzero, is_curved.T)):
                weights = lattice[edge_nodes[edge]][:, edges[edge]]
                polar_nodes = _interpolate_polar(ellipse, positions[edge_vertices[rows, edge]], weights)
                nodes[rows[:, None], edge_nodes[edge]] = polar_nodes
            rows = np.flatnonzero(is_in_layer)
            inner_nodes = get_entity_nodes(2, GEOMETRY_ORDER, 3)[0]
            polar_nodes = _interpolate_polar(ellipse, positions[self.triangles[rows]], lattice[inner_nodes])
            nodes[rows[:, None], inner_nodes] = polar_nodes
            is_polar |= is_in_layer
        offsets = get_blending_matrix(2, GEOMETRY_ORDER, 2) @ (nodes - straight_nodes)[:, edge_nodes.ravel()]
        return np.where(is_polar[:, None, None], nodes, straight_nodes + offsets)

    def _list_concentric_ellipses(self, ellipse: Ellipse, ellipse_indices: Indices) -> list[int]:
        """Return the border indices of the slightly larger ellipses that are nearly a multiple of `ellipse`."""
        indices = []
        for index in np.unique(ellipse_indices[ellipse_indices >= 0]).tolist():
            radii = np.abs(ellipse.to_unit_circle(self._borders[index].subcurve.curve.evaluate(np.arange(7.0))))
            if 1 + max(np.ptp(radii), _MIN_SPLIT_FRACTION**2) < radii.min() < _MAX_THIN_RADIUS_RATIO:
                indices.append(index)
        return indices

    def _get_ellipse_indices(self) -> Indices:
        """Return, for each subsegment, the index of the first border on its ellipse, or -1 if it is straight."""
        first_indices: dict[object, int] = {}
        indices = [first_indices.setdefault(border.subcurve.curve, index) for index, border in enumerate(self._borders)]
        return np.where(self._is_arc, indices, -1)[self._subsegments.border_indices]

    def _remove_outside_triangles(self) -> None:
        rows, corners = np.nonzero((self.edge_subsegments < 0) & (self._neighbours >= 0))
        shape = (len(self.triangles), len(self.triangles))
        graph = scipy.sparse.coo_array((np.ones(len(rows)), (rows, self._neighbours[rows, corners])), shape=shape)
        region_count, regions = connected_components(graph, directed=False)
        rows, corners = np.nonzero(self.edge_subsegments >= 0)
        indices = self.edge_subsegments[rows, corners]
        is_on_right = self.triangles[rows, corners - 2] != self._subsegments.ends[indices, 0]
        side_indices = np.zeros(region_count, dtype=int)
        side_indices[regions[rows]] = 2 * self._subsegments.border_indices[indices] + is_on_right
        is_inside = np.ravel([border.is_inside for border in self._borders])[side_indices[regions]]
        self.triangles = self.triangles[is_inside]
        self.edge_subsegments = self.edge_subsegments[is_inside]
        self.side_indices: Indices = side_indices[regions[is_inside]]

    def _split_subsegments(self, indices: Indices, targets: Floats, halved_indices: Indices) -> None:
        """Split the subsegments `indices` at the projections of `targets`, and `halved_indices` at their midpoints."""
        _, parameters, border_indices = self._subsegments
        splits = [(border_indices[index], parameters[index].mean()) for index in halved_indices]
        for index, target in zip(indices, targets, strict=True):
            start, stop = parameters[index]
            parameter = self._borders[border_indices[index]].subcurve.curve.find_parameters(target)
            fraction = (parameter - start) % math.tau / (stop - start)
            if not _MIN_SPLIT_FRACTION < fraction < 1 - _MIN_SPLIT_FRACTION:
                fraction = 0.5
            splits.append((border_indices[index], start + fraction * (stop - start)))
        self._split_borders(splits)

    def _split_borders(self, splits: Sequence[tuple[int, float]]) -> None:
        """Add a vertex at each pair of a border's index and a parameter, and at its periodic copy."""
        splits = [*splits, *((self._borders[index].periodic_index, parameter) for index, parameter in splits)]
        for border_index, parameter in splits:
            ends, parameters, border_indices = self._subsegments
            margins = np.minimum(parameter - parameters[:, 0], parameters[:, 1] - parameter)
            is_host = (border_indices == border_index) & (
                margins > np.ptp(parameters, axis=1) * _MIN_SPLIT_FRACTION / 2
            )
            for index in np.flatnonzero(is_host):
                ends = np.vstack([ends, [len(self.points), ends[index, 1]]])
                parameters = np.vstack([parameters, [parameter, parameters[index, 1]]])
                ends[index, 1], parameters[index, 1] = len(self.points), parameter
                self._subsegments = _Subsegments(ends, parameters, np.append(border_indices, border_index))
                point = self._borders[border_index].subcurve.curve.evaluate(np.array(parameter))
                self.points = np.vstack([self.points, point])


def _interpolate_polar(ellipse: Ellipse, positions: Floats, weights: Floats) -> Floats:
    """Interpolate the radius and the angle of complex `positions`, of shape (n, k): shape (n, points, 2)."""
    angles = np.angle(positions[:, :1]) + np.angle(positions / positions[:, :1]) @ weights.T
    return ellipse.centre + (np.abs(positions) @ weights.T)[..., None] * (ellipse.evaluate(angles) - ellipse.centre)


def _compute_cosines(apexes: Floats, chords: Floats) -> Floats:
    """Return the cosine of the angle under which each apex sees its chord, or 1 if it is an end of the chord."""
    first, second = chords[..., 0, :] - apexes, chords[..., 1, :] - apexes
    norms = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return np.divide(np.vecdot(first, second), norms, out=np.ones(norms.shape), where=norms > 0)


def _compute_circumcircles(corners: Floats) -> tuple[Floats, Floats]:
    first, second = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]
    numerators = np.vecdot(first, first)[:, None] * second - np.vecdot(second, second)[:, None] * first
    offsets = numerators[:, ::-1] * [1, -1] / (2 * cross_vectors(first, second))[:, None]
    return corners[:, 0] + offsets, np.linalg.norm(offsets, axis=1)
