"""Validation of a base mesh against a system's geometry, and the labels of its cells and boundary facets."""

from collections.abc import Sequence

import numpy as np

from probpde.errors import SolveError
from probpde.model.geometry.cells import BoundarySamples
from probpde.model.geometry.domain import BoundaryShape, Domain
from probpde.model.pde.boundary_conditions import Conditions
from probpde.numerics.arrays import Floats, Indices, Mask, generate_halton_points
from probpde.numerics.simplex import find_neighbours
from probpde.solvers.galerkin.base_mesh import BaseMesh, MeshedDomain
from probpde.solvers.galerkin.meshing.boundary import embed_facet_points, sample_facets
from probpde.solvers.galerkin.meshing.imported import find_missed_faces, is_outline_mesh
from probpde.solvers.galerkin.meshing.partition import OUTSIDE, Partition
from probpde.solvers.galerkin.meshing.primitives import Plane
from probpde.solvers.galerkin.meshing.quality import find_inverted_cells
from probpde.solvers.galerkin.meshing.sizing import MERGE_TOLERANCE_FACTOR
from probpde.solvers.galerkin.meshing.topology import get_inner_lattice, map_reference_points

# Labels are compared on a lattice of this order, whose barycentric coordinates are at least this margin. The margin
# keeps the points off the interfaces, which curved facets follow only approximately.
_SAMPLE_ORDER = 4
_SAMPLE_MARGIN = 0.004
# A facet that is farther than this fraction of its size from every surface is not part of the boundary.
_MAX_GEOMETRY_ERROR = 2e-3
# The number of points on each shape or interface with which it is checked to have been meshed.
_SHAPE_SAMPLE_COUNT = 200
# An interface has been meshed if a vertex is within this fraction of its radius, or of the domain's width.
_VERTEX_DISTANCE_FRACTION = 1e-4


def label_mesh(mesh: BaseMesh, partition: Partition) -> MeshedDomain:
    """Return `mesh` with its labels, and without motion.

    Raises:
        SolveError: If a cell is inverted or has two materials, or if a boundary facet is off the boundary or has two
            conditions.
    """
    domain = partition.domain
    neighbours = find_neighbours(mesh.cells)
    is_inverted = find_inverted_cells(mesh, neighbours)
    _reject_points(domain, mesh.corners[is_inverted].mean(axis=1), "has an inverted or degenerate cell")

    cell_indices, facets = np.nonzero(neighbours < 0)
    facet_points = get_facet_points(mesh.dimension)
    samples, distances = sample_facets(mesh, domain, cell_indices, facets, facet_points)
    boundary = samples[np.arange(0, len(samples), len(facet_points))]
    errors = distances / _compute_facet_sizes(mesh, cell_indices, facets).repeat(len(facet_points))
    _reject_points(domain, samples.points[errors > _MAX_GEOMETRY_ERROR], "has a gap, or does not follow the boundary")

    points = sample_cells(mesh)
    # The cells of an imported mesh follow its own boundary and solids, and may be too many to test throughout.
    is_imported = is_outline_mesh(mesh, domain)
    if is_imported and not partition.features:
        points = points[:, :1]
    labels = partition.label_interior(points)
    interface_error = _measure_interface_error(
        mesh, partition, (neighbours >= 0) & (labels[neighbours, 0] != labels[:, :1])
    )
    geometry_error = max(float(errors.max(initial=0)), interface_error)
    # In a flat cell, a sample can lie between a facet and the surface that it approximates.
    cell_rows, point_rows = np.nonzero((labels != labels[:, :1]) | (labels == OUTSIDE))
    suspects = points[cell_rows, point_rows]
    margins = 2 * geometry_error * np.linalg.norm(np.ptp(mesh.corners[cell_rows], axis=1), axis=1)
    margins = margins * (mesh.curved_rows[cell_rows] >= 0) + MERGE_TOLERANCE_FACTOR * domain.tolerance.min()
    is_wrong = (point_rows == 0) | (_compute_surface_distances(suspects, partition, domain.shapes) > margins)
    is_outside = labels[cell_rows, point_rows] == OUTSIDE
    _reject_points(domain, suspects[is_wrong & is_outside], "extends outside the domain")
    _reject_points(domain, suspects[is_wrong], "does not follow a material interface")

    labels = partition.label_boundary(samples).reshape(len(facets), len(facet_points))
    is_mixed = (labels != labels[:, :1]).ravel()
    _reject_points(domain, samples.points[is_mixed], "does not follow the edge of a boundary condition")
    _validate_shapes_have_facets(domain, boundary)
    if not is_imported:
        _reject_points(domain, find_missed_faces(mesh, partition, boundary, facets), "misses a named face")
    _validate_conditions_have_facets(partition.conditions, boundary)
    _validate_interfaces_have_vertices(mesh, partition)

    sides = _compute_sides(partition, points[:, 0])
    return MeshedDomain(mesh, sides, boundary, facets, geometry_error=geometry_error)


def sample_cells(mesh: BaseMesh) -> Floats:
    """Return the points at which the labels of each cell must agree, the centre first: shape (cells, points, d)."""
    return map_reference_points(mesh, get_inner_lattice(mesh.dimension, _SAMPLE_ORDER, _SAMPLE_MARGIN))


def get_facet_points(dimension: int) -> Floats:
    """Return the points at which the labels of a facet must agree, the centre first: shape (points, d)."""
    return get_inner_lattice(dimension - 1, _SAMPLE_ORDER, _SAMPLE_MARGIN)


def _measure_interface_error(mesh: BaseMesh, partition: Partition, is_interface: Mask) -> float:
    """Return the largest relative distance of a curved facet between two materials from its surface."""
    cell_indices, facets = np.nonzero(is_interface & (mesh.curved_rows >= 0)[:, None])
    points = mesh.map_points(cell_indices, embed_facet_points(facets, get_facet_points(mesh.dimension)))
    distances = _compute_surface_distances(points.reshape(-1, mesh.dimension), partition, ()).reshape(points.shape[:2])
    errors = distances.max(axis=1) / _compute_facet_sizes(mesh, cell_indices, facets)
    # A periodic face, or the surface of a named region, divides materials too.
    return float(errors.max(initial=0, where=errors <= _MAX_GEOMETRY_ERROR))


def _compute_surface_distances(points: Floats, partition: Partition, shapes: Sequence[BoundaryShape]) -> Floats:
    """Return the distance of each of `points` from the nearest interior feature or one of `shapes`."""
    distances = np.full(len(points), np.inf)
    if len(points):
        for feature in partition.features:
            if feature.is_interior:
                distances = np.fmin(distances, np.abs(feature.surface.linearise(points, partition.values)[0]))
        for shape in shapes:
            distances = np.fmin(distances, shape.find_nearest_surface(points)[0])
    return distances


def _compute_facet_sizes(mesh: BaseMesh, cell_indices: Indices, facets: Indices) -> Floats:
    """Return the diagonal of each facet's bounding box, or of the cell's if the facet is a point."""
    corners = mesh.corners[cell_indices]
    if mesh.dimension > 1:
        rows = np.arange(len(facets))
        corners[rows, facets] = corners[rows, facets - 1]
    return np.linalg.norm(np.ptp(corners, axis=1), axis=1)


def _compute_sides(partition: Partition, points: Floats) -> Mask:
    materials = partition.materials
    sides = np.empty((len(points), len(materials.level_sets)), dtype=bool)
    for index in range(sides.shape[1]):
        sides[:, index] = materials.evaluate_level_set(index, points, partition.values) >= 0
    return sides


def _validate_shapes_have_facets(domain: Domain, boundary: BoundarySamples) -> None:
    if len(set(boundary.surface_indices.tolist()) & set(range(len(domain.shapes)))) == len(domain.shapes):
        return
    samples = domain.sample_shapes(_SHAPE_SAMPLE_COUNT)
    samples = samples[~np.isin(samples.surface_indices, boundary.surface_indices)]
    # Where two shapes share a surface, its facets belong to the first.
    for index in set(boundary.surface_indices.tolist()) & set(range(len(domain.shapes))):
        if len(samples):
            samples = samples[domain.shapes[index].find_nearest_surface(samples.points)[0] > domain.tolerance.max()]
    _reject_points(domain, samples.points, "misses a hole or the outline")


def _validate_conditions_have_facets(conditions: Conditions, boundary: BoundarySamples) -> None:
    """Detect a patch that lies wholly between the samples of the facets."""
    matches = conditions.match_samples(boundary)
    for condition, is_matched in zip(conditions.on_boundary, matches, strict=True):
        if not condition.is_default and not is_matched.any():
            raise SolveError(f'the mesh misses the part of the boundary that "{condition.selector}" selects')


def _validate_interfaces_have_vertices(mesh: BaseMesh, partition: Partition) -> None:
    """Detect a layer or an inclusion that lies wholly between the samples of the cells."""
    domain = partition.domain
    vertices = mesh.corners.reshape(-1, mesh.dimension)
    for primitive, is_interior in partition.list_primitives():
        size = domain.widths.min() if isinstance(primitive, Plane) else primitive.radii.min()
        with np.errstate(invalid="ignore"):
            distances = np.linalg.norm(primitive.project_points(vertices)[0] - vertices, axis=1)
        if not is_interior or (distances <= _VERTEX_DISTANCE_FRACTION * size).any():
            continue
        unit_points = generate_halton_points(_SHAPE_SAMPLE_COUNT, mesh.dimension)
        with np.errstate(invalid="ignore"):
            points, normals = primitive.project_points(domain.lower + domain.widths * unit_points)
        offsets = MERGE_TOLERANCE_FACTOR * (np.abs(normals) @ domain.tolerance)[:, None] * normals
        labels = partition.label_interior(np.stack([points + offsets, points - offsets]))
        is_missed = (labels[0] != labels[1]) & (labels != OUTSIDE).all(axis=0)
        _reject_points(domain, points[is_missed], "misses a material interface")


def _reject_points(domain: Domain, points: Floats, defect: str) -> None:
    if len(points):
        raise SolveError(f"the mesh {defect} near {domain.format_point(points[0])}")
