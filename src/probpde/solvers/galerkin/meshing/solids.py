"""The OpenCASCADE model of a three-dimensional domain, divided along its interfaces and the edges of its conditions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from probpde.errors import SolveError
from probpde.model.geometry.domain import Domain
from probpde.model.geometry.meshed_shapes import MeshedShape
from probpde.model.geometry.polyhedra import Polyhedron
from probpde.model.geometry.shapes import AbstractShape, Ball, Polygons, Prism
from probpde.numerics.arrays import Floats
from probpde.numerics.simplex import evaluate_lagrange_basis, find_neighbours, get_lattice
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.meshing.boundary import project_onto_boundary
from probpde.solvers.galerkin.meshing.constraints import MeshConstraints, find_attachments
from probpde.solvers.galerkin.meshing.imported import convert_to_polyhedron, load_cad_solids, untangle_cad_mesh
from probpde.solvers.galerkin.meshing.labelling import label_mesh
from probpde.solvers.galerkin.meshing.netgen_mesh import Frame, guard_native_calls, mesh_solids
from probpde.solvers.galerkin.meshing.partition import OUTSIDE, Feature, Partition
from probpde.solvers.galerkin.meshing.primitives import Ellipsoid, Plane, Primitive
from probpde.solvers.galerkin.meshing.quality import MAX_GEOMETRY_ERROR, find_inverted_cells
from probpde.solvers.galerkin.meshing.sizing import (
    MERGE_TOLERANCE_FACTOR,
    MIN_PERIODIC_WIDTHS,
    compute_cell_widths,
    compute_occupied_widths,
)
from probpde.solvers.galerkin.meshing.topology import GEOMETRY_ORDER, build_mesh, identify_periodic_vertices
from probpde.solvers.galerkin.meshing.untangling import split_chords, untangle_mesh

# Each facet of a polyhedron becomes a face with its own cells, and takes some milliseconds to sew and to mesh.
_MAX_FACET_COUNT = 1500
# The number of pieces into which surfaces cut each other can grow as the cube of their number.
_MAX_PLANE_COUNT = 40
# In model coordinates. Unbounded surfaces extend this far from the domain's centre.
_EXTENT = 2.0
# In model coordinates. Labels are compared at this distance from a surface, above OpenCASCADE's tolerance of 1e-7.
_PROBE_DISTANCE = 1e-6
# A face is classified beside this point of an edge. The middle is often where another surface touches it.
_EDGE_POINT_WEIGHTS = (0.57, 0.43)
# The ratio of Netgen's cell size to the width of a box of the tensor grid with as many cells.
_SIZE_FACTOR = 1.4
_MIN_VOLUME_FRACTION = 0.3
# A layer thinner than this fraction of its radius is a coating. The facets of a sphere deviate by 0.07 of it.
_MAX_COATING_FRACTION = 0.08
# Semi-axes that differ by less than this fraction are equal, which gives an exact sphere or cylinder.
_ROUNDNESS_TOLERANCE = 1e-9


def build_solid_mesh(partition: Partition) -> BaseMesh:
    """Return a tetrahedral mesh that follows the shapes and the primitives."""
    domain = partition.domain
    frame = Frame((domain.lower + domain.upper) / 2, float(domain.widths.max()))
    with guard_native_calls():
        model = _divide_model(build_domain_solid(domain, frame), partition, frame)
        model = _identify_periodic_faces(model, domain, frame)
        volume = sum(solid.mass for solid in model.solids) * frame.scale**3
    # A part that fills little of its box is slender, and its own edges make its cells small enough.
    volume_fraction = max(volume / compute_occupied_widths(domain).prod(), _MIN_VOLUME_FRACTION)
    cell_size = _SIZE_FACTOR * compute_cell_widths(domain, np.ones(3))[0] * volume_fraction ** (1 / 3)
    periodic_sizes = domain.widths[list(domain.periodic)] / MIN_PERIODIC_WIDTHS
    cell_size = float(periodic_sizes.min(initial=cell_size))
    return mesh_solids(model, frame, cell_size, partial(_correct_mesh, partition))


def find_coatings(partition: Partition) -> list[Feature]:
    """Return the features that run close beside an earlier round surface all the way round.

    Netgen meshes each surface on its own, so their coarse facets would intersect.
    """
    round_surfaces = [surface for shape in partition.domain.shapes if (surface := _get_round_surface(shape.shape))]
    coatings = []
    for feature in partition.features:
        ellipsoids = [primitive for primitive in feature.primitives or () if isinstance(primitive, Ellipsoid)]
        if any(_is_coating(first, second) for first in ellipsoids for second in round_surfaces):
            coatings.append(feature)
        else:
            round_surfaces += ellipsoids
    return coatings


def _is_coating(first: Ellipsoid, second: Ellipsoid) -> bool:
    points = first.centre + np.vstack([first.semi_axes, -first.semi_axes])
    if len(first.radii) != len(second.radii):
        return False
    with np.errstate(invalid="ignore"):
        distances = np.linalg.norm(second.project_points(points)[0] - points, axis=1)
    return bool((distances < _MAX_COATING_FRACTION * first.radii.min()).all())


def _get_round_surface(shape: AbstractShape) -> Ellipsoid | None:
    if isinstance(shape, Ball):
        return Ellipsoid(np.asarray(shape.centre), shape.radius * np.eye(3))
    if isinstance(shape, Prism) and isinstance(shape.base, Ball):
        return Ellipsoid(np.append(shape.base.centre, 0), shape.base.radius * np.eye(2, 3))
    return None


def _correct_mesh(partition: Partition, mesh: BaseMesh) -> BaseMesh:
    """Return `mesh` with periodic vertices identified, curved facets on the exact surfaces, and cells untangled.

    Netgen's curved edges have an uneven speed, which polynomials follow slowly. A parabola through an edge's ends and
    middle has an even speed and is already near the surface, so its projection is far more accurate.
    """
    domain, values = partition.domain, partition.values
    features = [feature for feature in partition.features if feature.primitives is not None]

    def build_constraints(mesh: BaseMesh, order: int) -> MeshConstraints:
        return MeshConstraints(mesh, domain, order, find_attachments(mesh, domain, features, values))

    mesh = identify_periodic_vertices(mesh, domain)
    if not len(mesh.curved_cells):
        return mesh
    constraints = build_constraints(mesh, GEOMETRY_ORDER)
    if not constraints.by_vertex_count[2].projectors.any(axis=(1, 2)).all():
        return untangle_cad_mesh(mesh, partition)  # A curved face has no formula.
    if (split_mesh := split_chords(mesh, constraints)) is not mesh:
        mesh, constraints = split_mesh, build_constraints(split_mesh, GEOMETRY_ORDER)
    quadratic_nodes, _ = build_constraints(mesh, 2).project_nodes(get_lattice(3, 2) @ mesh.corners, values)
    nodes = evaluate_lagrange_basis(get_lattice(3, GEOMETRY_ORDER), 2) @ quadratic_nodes
    mesh = build_mesh(mesh.cells, constraints.project_nodes(nodes, values)[0])
    mesh = untangle_mesh(mesh, constraints)
    # An error makes Netgen try a finer mesh. Inverted cells are left to it, since it can refine just those.
    is_complete = partition.is_recognised and not find_inverted_cells(mesh, find_neighbours(mesh.cells)).any()
    if is_complete and (error := label_mesh(mesh, partition).geometry_error) > MAX_GEOMETRY_ERROR:
        raise SolveError(f"a curved facet misses its surface by {error:.1g} of its size")
    return mesh


def build_domain_solid(domain: Domain, frame: Frame) -> Any:
    """Return the box within the outline and outside the holes, in model coordinates."""
    from netgen import occ

    solid = occ.Box(_to_tuple(frame.to_model(domain.lower)), _to_tuple(frame.to_model(domain.upper)))
    for boundary_shape in domain.shapes:
        tool = build_shape_solid(boundary_shape.shape, frame)
        lower, upper = boundary_shape.shape.bounds
        if boundary_shape.is_hole:
            solid -= tool
        elif (
            not isinstance(boundary_shape.shape, Prism)
            and (lower >= domain.lower).all()
            and (upper <= domain.upper).all()
        ):
            solid = tool  # The intersection would add a vertex wherever the outline touches the box.
        else:
            solid *= tool
    if not len(solid.solids):
        raise SolveError("OpenCASCADE could not cut the outline and the holes from the box")
    return solid


def build_shape_solid(shape: AbstractShape, frame: Frame) -> Any:
    """Return the solid that `shape` encloses, in model coordinates."""
    from netgen import occ

    if round_surface := _get_round_surface(shape):
        return _build_round_solid(round_surface, frame)
    if isinstance(shape, Polyhedron):
        return _build_polyhedron(shape, frame)
    if isinstance(shape, MeshedShape):
        if shape.cad_model:
            return load_cad_solids(shape.cad_model, frame)
        return _build_polyhedron(convert_to_polyhedron(shape), frame)
    base = shape.base if isinstance(shape, Prism) else None
    if isinstance(base, Polygons):
        import shapely

        prisms = []
        for part in shapely.get_parts(base.geometry):
            rings = [shapely.get_coordinates(shapely.remove_repeated_points(ring)) for ring in shapely.get_rings(part)]
            prism, *cavities = (_extrude_ring(ring[:-1], frame) for ring in rings)
            prisms.append(prism - occ.Compound(cavities) if cavities else prism)
        return occ.Fuse(prisms)
    raise SolveError(f"a shape of type {type(shape).__name__} cannot be meshed")


def _to_tuple(vector: Floats) -> tuple[float, ...]:
    return tuple(vector.tolist())


def _to_array(point: Any) -> Floats:
    return np.array([point.x, point.y, point.z])


def _build_polygon_face(points: Floats) -> Any:
    from netgen import occ

    vertices = [occ.Vertex(occ.Pnt(*point)) for point in points.tolist()]
    return occ.Face(occ.MakePolygon([*vertices, vertices[0]]))


def _extrude_ring(ring: Floats, frame: Frame) -> Any:
    from netgen import occ

    points = np.column_stack([(ring - frame.origin[:2]) / frame.scale, np.full(len(ring), -_EXTENT)])
    return _build_polygon_face(points).Extrude(occ.Vec(0, 0, 2 * _EXTENT))


def describe_costly_polyhedron(shape: Polyhedron) -> str | None:
    """Return an error message if `shape` has too many facets for a solid model."""
    if len(shape.face_vertices) <= _MAX_FACET_COUNT:
        return None
    return (
        f"a surface of {len(shape.face_vertices)} triangles is too costly to mesh (the limit is {_MAX_FACET_COUNT}); "
        "give the part as a STEP file, or export it more coarsely"
    )


def _build_polyhedron(shape: Polyhedron, frame: Frame) -> Any:
    from netgen import occ

    if reason := describe_costly_polyhedron(shape):
        raise SolveError(reason)
    shells = occ.Sew([_build_polygon_face(corners) for corners in frame.to_model(shape.face_vertices)]).shells
    solids = [occ.Solid(shell) for shell in shells]
    solids = sorted((solid if solid.mass > 0 else solid.Reversed() for solid in solids), key=lambda solid: -solid.mass)
    solids = [solid.UnifySameDomain() for solid in solids]
    # A shell within the solid so far is a cavity.
    result = solids[0]
    for solid in solids[1:]:
        result = result - solid if len((result * solid).solids) else result + solid
    return result


def _build_round_solid(ellipsoid: Ellipsoid, frame: Frame) -> Any:
    from netgen import occ

    centre = frame.to_model(ellipsoid.centre)
    radii = ellipsoid.radii / frame.scale
    first, second = ellipsoid.semi_axes[:2] / ellipsoid.radii[:2, None]
    axis = np.cross(first, second)
    is_round = np.ptp(radii) <= _ROUNDNESS_TOLERANCE * radii.max()
    if len(radii) == 3:
        if is_round:
            return occ.Sphere(_to_tuple(centre), radii[0])
        matrix = (np.array([first, second, axis]) * radii[:, None]).T
        return occ.gp_GTrsf(matrix.ravel().tolist(), centre.tolist())(occ.Sphere((0, 0, 0), 1))
    base_centre = centre - (centre @ axis + _EXTENT) * axis
    major = first if radii[0] >= radii[1] else second
    axes = occ.Axes(_to_tuple(base_centre), _to_tuple(axis), _to_tuple(major))
    if is_round:
        return occ.Cylinder(axes, radii[0], 2 * _EXTENT)
    return occ.WorkPlane(axes).Ellipse(radii.max(), radii.min()).Face().Extrude(occ.Vec(*(2 * _EXTENT * axis)))


def _build_primitive_face(primitive: Primitive, frame: Frame) -> Any:
    if isinstance(primitive, Ellipsoid):
        faces = _build_round_solid(primitive, frame).faces
        return faces[0]
    centre = primitive.normal * (frame.to_model(primitive.point) @ primitive.normal)
    tangents = np.linalg.svd(primitive.normal[None])[2][1:]
    return _build_polygon_face(centre + _EXTENT * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) @ tangents)


def _divide_model(solid: Any, partition: Partition, frame: Frame) -> Any:
    """Return `solid`, divided by those pieces of the primitives across which a label changes."""
    from netgen import occ

    primitives = [primitive for primitive, _ in partition.list_primitives()]
    if not primitives:
        return solid
    if (plane_count := sum(isinstance(primitive, Plane) for primitive in primitives)) > _MAX_PLANE_COUNT:
        raise SolveError(f"the interfaces have {plane_count} planes, and a solid model may have {_MAX_PLANE_COUNT}")
    names = [f"primitive {index}" for index in range(len(primitives))]
    faces = [_build_primitive_face(primitive, frame) for primitive in primitives]
    for name, face in zip(names, faces, strict=True):
        face.name = name
    arrangement_faces = list(dict.fromkeys(occ.Glue([solid, *faces]).faces))
    tools = []
    for name, (primitive, is_interior) in zip(names, partition.list_primitives(), strict=True):
        primitive_faces = [face for face in arrangement_faces if face.name == name]
        interfaces = [
            face
            for face in primitive_faces
            if _is_interface(face, primitive, partition, frame, is_interior=is_interior)
        ]
        if interfaces:
            tools.append(occ.Glue(interfaces).UnifySameDomain() if len(interfaces) > 1 else interfaces[0])
        edges = list(dict.fromkeys(edge for face in primitive_faces if face not in interfaces for edge in face.edges))
        tools += _select_condition_edges(edges, partition, frame)
    return occ.Compound(list(occ.Glue([solid, *tools]).solids)) if tools else solid


def _is_interface(face: Any, primitive: Primitive, partition: Partition, frame: Frame, *, is_interior: bool) -> bool:
    if (probe := _find_face_point(face, primitive, frame)) is None:
        return False
    point, normal = probe
    near_distance = MERGE_TOLERANCE_FACTOR * np.abs(normal) @ partition.domain.tolerance
    distances = np.array([near_distance, max(near_distance, _PROBE_DISTANCE * frame.scale)])
    near_labels, labels = partition.label_interior(point + np.outer(distances, [1, -1])[..., None] * normal)
    if OUTSIDE in labels:
        return False
    if (near_labels != labels).any():
        raise SolveError(f"the layer at {partition.domain.format_point(point)} is too thin for a solid model")
    # Beside an unrecognised surface, the labels at one point do not hold throughout the face.
    return bool(labels[0] != labels[1]) or (is_interior and not partition.is_recognised)


def _find_face_point(face: Any, primitive: Primitive, frame: Frame) -> tuple[Floats, Floats] | None:
    """Return a physical point inside `face` and the normal there, or None if the face has no area."""
    from netgen import occ

    edge = max(face.edges, key=lambda edge: edge.mass)
    parameter = np.average(edge.parameter_interval, weights=_EDGE_POINT_WEIGHTS)
    edge_point = frame.to_physical(np.array([_to_array(edge.Value(parameter))]))
    direction = np.cross(primitive.project_points(edge_point)[1][0], _to_array(edge.Tangent(parameter)))
    direction *= frame.scale / np.linalg.norm(direction)
    distance = min(face.mass / edge.mass, edge.mass) / 4
    while distance > _PROBE_DISTANCE / 100:
        points, normals = primitive.project_points(edge_point + np.outer([distance, -distance], direction))
        for point, normal in zip(points, normals, strict=True):
            if face.Distance(occ.Vertex(occ.Pnt(*frame.to_model(point)))) < distance / 100:
                return point, normal
        distance /= 4
    return None


def _select_condition_edges(edges: Sequence[Any], partition: Partition, frame: Frame) -> list[Any]:
    """Return those of `edges` that lie in the boundary, between two of its labels."""
    domain = partition.domain
    edges = [edge for edge in edges if edge.mass > _PROBE_DISTANCE]
    if not edges:
        return []
    midpoints = [(edge, sum(edge.parameter_interval) / 2) for edge in edges]
    points = frame.to_physical(np.array([_to_array(edge.Value(parameter)) for edge, parameter in midpoints]))
    tangents = np.array([_to_array(edge.Tangent(parameter)) for edge, parameter in midpoints])
    # An edge in a face of the box is in it only to OpenCASCADE's tolerance.
    distance = _PROBE_DISTANCE * frame.scale
    for corner in (domain.lower, domain.upper):
        points = np.where(np.abs(points - corner) < distance, corner, points)
    normals = domain.compute_normals(points)
    rows = np.flatnonzero(np.isfinite(normals[:, 0]) & domain.contains(points))
    if not len(rows):
        return []
    offsets = distance * np.cross(normals[rows], tangents[rows] / np.linalg.norm(tangents[rows], axis=1)[:, None])
    probes = np.vstack([points[rows] + offsets, points[rows] - offsets])
    samples, _ = project_onto_boundary(domain, probes, np.tile(normals[rows], (2, 1)))
    first_labels, second_labels = partition.label_boundary(samples).reshape(2, -1)
    return [edges[row] for row in rows[first_labels != second_labels]]


def _identify_periodic_faces(model: Any, domain: Domain, frame: Frame) -> Any:
    """Return `model` with opposite periodic faces divided alike, and marked so that Netgen meshes them alike."""
    from netgen import occ

    translations = (np.diag(domain.widths) / frame.scale)[list(domain.periodic)]
    for translation in translations:
        copies = []
        for face in model.faces:
            position = _to_array(face.center) @ translation / (translation @ translation)
            if abs(abs(position) - 0.5) < _PROBE_DISTANCE:
                copies.append(face.Move(occ.Vec(*(-np.sign(position) * translation))))
        model = occ.Compound(list(occ.Glue([model, *copies]).solids))
    for index, translation in enumerate(translations):
        transformation = occ.gp_Trsf.Translation(occ.Vec(*translation))
        model.faces.Identify(model.faces, f"periodic {index}", occ.IdentificationType.PERIODIC, transformation)
    return model
