"""Meshes of domains whose features are perpendicular to the axes: a tensor grid that is split into simplices."""

import itertools
from collections.abc import Sequence

import numpy as np

from probpde.model.geometry.cells import build_tensor_points
from probpde.model.geometry.polyhedra import Polyhedron
from probpde.model.geometry.shapes import AbstractShape, Polygons, Prism
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.meshing.boundary import project_onto_boundary
from probpde.solvers.galerkin.meshing.partition import OUTSIDE, Partition
from probpde.solvers.galerkin.meshing.primitives import Plane
from probpde.solvers.galerkin.meshing.sizing import (
    MERGE_TOLERANCE_FACTOR,
    add_boundary_layers,
    add_geometric_layers,
    compute_cell_widths,
    subdivide_axis,
)
from probpde.solvers.galerkin.meshing.topology import identify_periodic_vertices

# The grid of all planes is labelled box by box, which is too slow beyond this many boxes.
_MAX_BOX_COUNT = 200_000
# Each source adds a plane across each axis, so more sources would make the grid too large.
_MAX_SOURCE_COUNT = 4
# In cell widths. A plane through a source that is nearer than this to another plane would make flat cells.
_MIN_SOURCE_GAP = 0.1


def build_tensor_mesh(partition: Partition, axis_scales: Floats) -> BaseMesh | None:
    """Return a mesh that follows the shapes and the primitives, or None unless all are axis-aligned planes."""
    domain = partition.domain
    shape_vertices = [_get_rectilinear_vertices(boundary_shape.shape) for boundary_shape in domain.shapes]
    is_aligned = all(feature.is_axis_aligned for feature in partition.features if feature.primitives)
    if not is_aligned or any(vertices is None for vertices in shape_vertices):
        return None
    breakpoints = []
    for axis in range(domain.dimension):
        positions = [
            vertices[:, axis] for vertices in shape_vertices if vertices is not None and axis < vertices.shape[1]
        ]
        breakpoints.append(find_breakpoints(partition, axis, np.concatenate([[], *positions])))
    if np.prod([float(len(coordinates) - 1) for coordinates in breakpoints]) > _MAX_BOX_COUNT:
        return None
    labels = partition.label_interior(_get_box_centres(breakpoints))
    # Beside other surfaces, the label at the centre of a box does not hold throughout it.
    if partition.is_recognised:
        breakpoints = _remove_unused_planes(partition, breakpoints, labels)
    is_inside = partition.label_interior(_get_box_centres(breakpoints)) != OUTSIDE
    if not is_inside.any():
        return None
    widths = [
        np.diff(coordinates)[np.unique(indices)].sum()
        for coordinates, indices in zip(breakpoints, is_inside.nonzero(), strict=True)
    ]
    cell_widths = compute_cell_widths(domain, axis_scales, np.array(widths))
    if len(partition.source_points) <= _MAX_SOURCE_COUNT:
        breakpoints = list(map(_add_source_planes, breakpoints, partition.source_points.T, cell_widths, strict=True))
    lines = [
        subdivide_axis(domain, axis, coordinates, cell_widths[axis]) for axis, coordinates in enumerate(breakpoints)
    ]
    add_layers = add_geometric_layers if domain.dimension == 1 else add_boundary_layers
    lines = list(map(add_layers, lines, partition.layer_widths, strict=True))
    centres = _get_box_centres(lines)
    is_inside = domain.contains_exactly(centres.reshape(-1, len(lines))).reshape(centres.shape[:-1])
    return identify_periodic_vertices(_split_boxes(lines, is_inside), domain)


def find_breakpoints(partition: Partition, axis: int, other_positions: Floats) -> Floats:
    """Return the ends of `axis`, and between them the distinct `other_positions` and positions of planes across it."""
    positions = [
        primitive.point[axis]
        for primitive, _ in partition.list_primitives()
        if isinstance(primitive, Plane) and primitive.axis == axis
    ]
    domain = partition.domain
    tolerance = MERGE_TOLERANCE_FACTOR * domain.tolerance[axis]
    breakpoints = [domain.lower[axis], domain.upper[axis]]
    # The boundary comes first, since a plane that is merged is moved.
    for position in [*np.unique(other_positions), *sorted(positions)]:
        if breakpoints[0] < position < breakpoints[1] and np.abs(np.subtract(breakpoints, position)).min() > tolerance:
            breakpoints.append(position)
    return np.sort(breakpoints)


def _add_source_planes(line: Floats, positions: Floats, cell_width: float) -> Floats:
    """Grading towards a source takes far fewer cells if it is on a vertex."""
    for position in positions:
        if line[0] < position < line[-1] and np.abs(line - position).min() > _MIN_SOURCE_GAP * cell_width:
            line = np.sort(np.append(line, position))
    return line


def _get_rectilinear_vertices(shape: AbstractShape) -> Floats | None:
    """Return the vertices of `shape`, or of its base, if each of its faces is perpendicular to an axis."""
    if isinstance(shape, Prism):
        return _get_rectilinear_vertices(shape.base)
    if not isinstance(shape, Polygons | Polyhedron):
        return None
    faces = shape.edges if isinstance(shape, Polygons) else shape.face_vertices
    return faces.reshape(-1, shape.dimension) if (np.ptp(faces, axis=1) == 0).any(axis=1).all() else None


def _get_box_centres(lines: Sequence[Floats]) -> Floats:
    """Return an array of shape (boxes along the first axis, ..., boxes along the last axis, d)."""
    return np.stack(
        np.meshgrid(*((coordinates[:-1] + coordinates[1:]) / 2 for coordinates in lines), indexing="ij"), axis=-1
    )


def _remove_unused_planes(partition: Partition, lines: Sequence[Floats], box_labels: Indices) -> list[Floats]:
    """Return `lines` without the planes across which no label of a box or of a boundary face changes."""
    dimension = len(lines)
    is_used = [np.r_[True, np.zeros(len(coordinates) - 2, dtype=bool), True] for coordinates in lines]
    is_inside = box_labels != OUTSIDE
    faces = [(axis, sign) for axis in range(dimension) if not partition.domain.periodic[axis] for sign in (-1, 1)]
    label_arrays = [(box_labels, -1)] + [(_label_faces(partition, lines, is_inside, *face), face[0]) for face in faces]
    for labels, normal_axis in label_arrays:
        for axis in set(range(dimension)) - {normal_axis}:
            other_axes = tuple(set(range(dimension)) - {axis})
            is_used[axis][1:-1] |= np.diff(labels, axis=axis).any(axis=other_axes)
    return [coordinates[mask] for coordinates, mask in zip(lines, is_used, strict=True)]


def _label_faces(partition: Partition, lines: Sequence[Floats], is_inside: Mask, axis: int, sign: int) -> Indices:
    """Return the boundary label of the lower or the upper face of each box, or `OUTSIDE` if it is not a boundary."""
    has_neighbour = np.roll(is_inside, -sign, axis=axis)
    np.moveaxis(has_neighbour, axis, 0)[-1 if sign > 0 else 0] = False
    is_boundary = is_inside & ~has_neighbour
    points = _get_box_centres(lines)[is_boundary]
    points[:, axis] = lines[axis][is_boundary.nonzero()[axis] + (sign > 0)]
    normals = np.zeros_like(points)
    normals[:, axis] = sign
    labels = np.full(is_inside.shape, OUTSIDE)
    labels[is_boundary] = partition.label_boundary(project_onto_boundary(partition.domain, points, normals)[0])
    return labels


def _split_boxes(lines: Sequence[Floats], is_inside: Mask) -> BaseMesh:
    """Split each box into the d! simplices about one of its diagonals.

    The diagonals are mirrored about the middle of each axis. So they end in the corners of the domain, and a
    symmetric problem has a symmetric mesh.
    """
    dimension = len(lines)
    boxes = np.argwhere(is_inside)
    is_mirrored = 2 * boxes >= is_inside.shape
    cells = []
    for axes in itertools.permutations(range(dimension)):
        steps = np.cumsum(np.vstack([np.zeros(dimension), np.eye(dimension)[list(axes)]]), axis=0).astype(bool)
        indices = boxes[:, None] + (steps ^ is_mirrored[:, None])
        cells.append(
            np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), [len(coordinates) for coordinates in lines])
        )
    return BaseMesh.from_vertices(build_tensor_points(lines), np.stack(cells, axis=1).reshape(-1, dimension + 1))
