"""Points on the boundary facets of a mesh, and their projections onto the domain's exact surfaces."""

from dataclasses import replace

import numpy as np

from probpde.model.geometry.cells import BOX_SURFACE, BoundarySamples
from probpde.model.geometry.domain import Domain
from probpde.numerics.arrays import Floats, Indices
from probpde.solvers.galerkin.base_mesh import BaseMesh

# A point lies in a face of the box within this multiple of the domain's tolerance, and with at least this cosine
# between the normals. The cosine excludes a surface that only touches the box.
_BOX_TOLERANCE_FACTOR = 20
_MIN_BOX_COSINE = 1 - 1e-8
# Samples lie this fraction of a normal offset inside a shape's surface, as those of `Domain` do.
_INWARD_FRACTION = 1e-3


def embed_facet_points(facets: Indices, facet_points: Floats) -> Floats:
    """Return `facet_points`, of shape (points, d), in the cell's coordinates: shape (facets, points, d + 1)."""
    vertex_count = facet_points.shape[1] + 1
    return np.stack([np.insert(facet_points, facet, 0, axis=1) for facet in range(vertex_count)])[facets]


def compute_facet_normals(mesh: BaseMesh, cell_indices: Indices, facets: Indices, barycentric: Floats) -> Floats:
    """Return the outward normal at one point of each facet, with the length of the facet's measure there."""
    dimension = mesh.dimension
    jacobians = mesh.compute_jacobians(cell_indices, barycentric)
    reference_normals = np.vstack([-np.eye(dimension), np.ones(dimension)])[facets]
    normals = np.linalg.solve(jacobians, reference_normals[:, :, None])[:, :, 0]
    return normals * np.abs(np.linalg.det(jacobians))[:, None] / max(1, dimension - 1)


def project_onto_boundary(domain: Domain, points: Floats, normals: Floats) -> tuple[BoundarySamples, Floats]:
    """Return the sample on the box or on the nearest shape for each point, and its distance from that point.

    Args:
        domain: The spatial domain.
        points: Points on or near its boundary, with shape (points, d).
        normals: Their approximate outward unit normals.

    Returns:
        Samples with zero areas, in the order of `points`. The distance is infinite if there is no surface.
    """
    axes = np.abs(normals).argmax(axis=1)
    rows = np.arange(len(points))
    signs = np.sign(normals[rows, axes])
    face_positions = np.where(signs > 0, domain.upper[axes], domain.lower[axes])
    is_near_box = np.abs(points[rows, axes] - face_positions) <= _BOX_TOLERANCE_FACTOR * domain.tolerance[axes]
    is_on_box = is_near_box & (np.abs(normals[rows, axes]) >= _MIN_BOX_COSINE)
    is_on_box &= ~np.array(domain.periodic)[axes]
    exact_points = points.copy()
    exact_points[is_on_box, axes[is_on_box]] = face_positions[is_on_box]
    exact_normals = signs[:, None] * np.eye(domain.dimension)[axes]
    surface_indices = np.full(len(points), BOX_SURFACE)
    if domain.shapes and is_on_box.any():
        box_rows = rows[is_on_box]
        box_samples = domain.select_box_samples(
            BoundarySamples.from_surface(
                BOX_SURFACE, exact_points[box_rows], exact_normals[box_rows], np.zeros(len(box_rows)), box_rows
            )
        )
        surface_indices[box_samples.cell_indices] = box_samples.surface_indices
        # The others belong to a shape that lies just inside the box, as after rounding to single precision.
        is_on_box = np.isin(rows, box_samples.cell_indices)

    distances = np.where(is_on_box, 0.0, np.inf)
    shape_rows = rows[~is_on_box]
    for index, shape in enumerate(domain.shapes if len(shape_rows) else ()):
        shape_distances, shape_normals = shape.find_nearest_surface(points[shape_rows])
        # The far side of a thin wall, or of the gap beside a tangent point, faces the other way.
        is_nearer = (shape_distances < distances[shape_rows]) & (np.vecdot(shape_normals, normals[shape_rows]) > 0)
        nearer_rows = shape_rows[is_nearer]
        shape_normals = shape_normals[is_nearer]
        distances[nearer_rows] = shape_distances[is_nearer]
        steps = np.where(shape.is_on_domain_side(points[nearer_rows]), 1, -1) * distances[nearer_rows]
        # A point on a CAD surface is more exact than the facets by which the model knows that surface.
        steps[np.abs(steps) <= 2 * shape.shape.geometry_error] = 0
        offsets = _INWARD_FRACTION * domain.compute_normal_offsets(shape_normals)
        exact_points[nearer_rows] = points[nearer_rows] + steps[:, None] * shape_normals - offsets
        exact_normals[nearer_rows] = shape_normals
        surface_indices[nearer_rows] = index
    samples = BoundarySamples.from_surface(BOX_SURFACE, exact_points, exact_normals, np.zeros(len(points)))
    return replace(samples, surface_indices=surface_indices), distances


def sample_facets(
    mesh: BaseMesh, domain: Domain, cell_indices: Indices, facets: Indices, facet_points: Floats
) -> tuple[BoundarySamples, Floats]:
    """Return `project_onto_boundary` at each of `facet_points`, of shape (points, d), in each boundary facet.

    The samples are ordered by facet. Their areas are estimates of the whole facet's.
    """
    barycentric = embed_facet_points(facets, facet_points)
    points = mesh.map_points(cell_indices, barycentric).reshape(-1, mesh.dimension)
    point_cells = np.repeat(cell_indices, len(facet_points))
    point_facets = np.repeat(facets, len(facet_points))
    normals = compute_facet_normals(mesh, point_cells, point_facets, barycentric.reshape(-1, mesh.dimension + 1))
    areas = np.linalg.norm(normals, axis=1)
    samples, distances = project_onto_boundary(domain, points, normals / areas[:, None])
    return replace(samples, areas=areas, cell_indices=point_cells), distances
