"""The geometry of Gmsh and STEP files, in the forms that the meshers need."""

import itertools
import pickle
from typing import Any

import numpy as np

from probpde.errors import SolveError
from probpde.model.geometry.cells import BoundarySamples
from probpde.model.geometry.domain import Domain
from probpde.model.geometry.meshed_shapes import CadModel, Face, MeshedShape, SimplexMesh, Solid, Surface
from probpde.model.geometry.polyhedra import Polyhedron
from probpde.model.geometry.shapes import Polygons, Prism
from probpde.model.geometry.simplices import Simplices
from probpde.model.geometry.untangling import untangle_mesh
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.simplex import find_neighbours
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.meshing.netgen_mesh import Frame
from probpde.solvers.galerkin.meshing.partition import Partition
from probpde.solvers.galerkin.meshing.topology import build_mesh, get_nodes, map_reference_points

# A plane mesh is finer than its geometry needs if it has more cells than this for each straight piece of a border.
_MAX_CELLS_PER_EDGE = 4
# Consecutive edges are one straight piece if their vertices are within this fraction of the shape's size from it.
_COLLINEAR_TOLERANCE = 1e-12
_CURVED_MESH_MESSAGE = (
    "a Gmsh mesh with curved cells cannot be remeshed; mesh the domain with all its holes and interfaces in Gmsh, "
    "or give a STEP file"
)


def get_imported_outline(domain: Domain) -> MeshedShape | None:
    """Return the outline, or the section that it is extruded from, if that is a mesh."""
    if not domain.shapes or domain.shapes[0].is_hole:
        return None
    shape = domain.shapes[0].shape
    base = shape.base if isinstance(shape, Prism) else shape
    return base if isinstance(base, MeshedShape) else None


def is_outline_mesh(mesh: BaseMesh, domain: Domain) -> bool:
    """Return whether `mesh` has exactly the cells of the outline."""
    shape = domain.meshed_shape
    return shape is not None and np.array_equal(mesh.corners, shape.mesh.cells.corners)


def find_missed_faces(mesh: BaseMesh, partition: Partition, boundary: BoundarySamples, facets: Indices) -> Floats:
    """Return points of named faces that are so small that they lie within a facet that has another condition.

    Args:
        mesh: A mesh that was generated from the shapes.
        partition: Labels the boundary.
        boundary: One sample on each boundary facet of `mesh`.
        facets: The index of each of those facets within its cell.
    """
    domain = partition.domain
    shapes = [each.shape.base if isinstance(each.shape, Prism) else each.shape for each in domain.shapes]
    faces = [region for shape in shapes for region in shape.regions if isinstance(region, Face)]
    if not faces:
        return np.empty((0, domain.dimension))
    samples = BoundarySamples.concatenate([domain.sample_shapes(1), domain.sample_outline_on_box()], domain.dimension)
    cells = Simplices(get_nodes(mesh), mesh.dimension, mesh.geometry_order)
    nearest = Surface(cells.extract_facets(boundary.cell_indices, facets)).find_nearest(samples.points).indices
    pairs = BoundarySamples.concatenate([samples, boundary[nearest]], domain.dimension)
    has_other_label = np.not_equal(*partition.label_boundary(pairs).reshape(2, -1))
    # A sample beside the edge of another kind of condition may be on either side of it.
    is_on_other_face = np.zeros(len(samples), dtype=bool)
    for face in faces:
        is_on_other_face |= np.not_equal(*face.contains(pairs.points[:, : face.dimension]).reshape(2, -1))
    return samples.points[has_other_label & is_on_other_face]


def compute_centres(mesh: BaseMesh) -> Floats:
    """Return the image of the reference centroid in each cell."""
    return map_reference_points(mesh, np.full((1, mesh.dimension + 1), 1 / (mesh.dimension + 1)))[:, 0]


def find_solid_interfaces(mesh: BaseMesh, domain: Domain) -> Mask:
    """Return whether each facet of each cell lies between two named solids, with the shape of `mesh.cells`."""
    is_interface = np.zeros(mesh.cells.shape, dtype=bool)
    shape = get_imported_outline(domain)
    for solid in shape.regions if shape else ():
        if not isinstance(solid, Solid) or solid.interface is None:
            continue
        neighbours = find_neighbours(mesh.cells)
        is_member = solid.contains(compute_centres(mesh)[:, : solid.dimension])
        cell_indices, facets = np.nonzero((neighbours >= 0) & (is_member[:, None] != is_member[neighbours]))
        # A mesh need not follow a solid that the equations do not use.
        facet_centres = (1 - np.eye(mesh.dimension + 1)[facets, None]) / mesh.dimension
        points = mesh.map_points(cell_indices, facet_centres)[:, 0, : solid.dimension]
        is_followed = solid.interface.find_nearest(points).distances <= solid.mesh.boundary.tolerance
        is_interface[cell_indices[is_followed], facets[is_followed]] = True
    return is_interface


def untangle_cad_mesh(mesh: BaseMesh, partition: Partition) -> BaseMesh:
    """Return `mesh` with distorted cells repaired, without moving a facet of the boundary or of an interface."""
    if any(partition.domain.periodic):
        return mesh
    cells = Simplices(get_nodes(mesh), mesh.dimension, mesh.geometry_order)
    result, _ = untangle_mesh(SimplexMesh(mesh.cells, cells), partition.label_materials(compute_centres(mesh)))
    return build_mesh(result.vertex_indices, result.cells.nodes)


def is_worth_remeshing(shape: MeshedShape) -> bool:
    """Return whether the polygons of a plane mesh need far fewer triangles than it has."""
    if shape.dimension != 2 or shape.mesh.cells.deviations.any():
        return False
    return len(shape.mesh.cells) > _MAX_CELLS_PER_EDGE * len(list_straight_edges(shape))


def list_straight_edges(shape: MeshedShape | Polygons) -> Floats:
    """Return the longest straight pieces of the boundary, of each face and of each interface: shape (edges, 2, 2)."""
    import shapely

    all_facets = [shape.mesh.boundary.facets if isinstance(shape, MeshedShape) else Simplices(shape.edges, 1)]
    for region in shape.regions:
        if not isinstance(region, Solid):
            all_facets.append(region.simplices)
        elif not region.defect and region.interface:
            all_facets.append(region.interface.facets)
    if isinstance(shape, MeshedShape) and any(facets.deviations.any() for facets in all_facets):
        raise SolveError(_CURVED_MESH_MESSAGE)
    tolerance = _COLLINEAR_TOLERANCE * np.abs(shape.bounds).max()
    edges = set()
    for facets in filter(len, all_facets):
        for line in shapely.get_parts(shapely.line_merge(shapely.multilinestrings(facets.corners))):
            vertices = list(map(tuple, shapely.get_coordinates(line.simplify(tolerance)).tolist()))
            edges |= {tuple(sorted(pair)) for pair in itertools.pairwise(vertices)}
    return np.array(sorted(edges))


def convert_to_polyhedron(shape: MeshedShape) -> Polyhedron:
    """Return the boundary of a tetrahedral mesh, without its regions."""
    facets = shape.mesh.boundary.facets
    if facets.deviations.any():
        raise SolveError(_CURVED_MESH_MESSAGE)
    return Polyhedron(facets.corners.reshape(-1, 3), np.arange(3 * len(facets)).reshape(-1, 3))


def load_cad_solids(cad_model: CadModel, frame: Frame) -> Any:
    """Return the glued solids of a STEP file, in model coordinates."""
    from netgen import occ

    solids = pickle.loads(cad_model.geometry).shape
    origin = occ.Vec(*(-frame.origin / frame.scale))
    return solids.Scale(occ.Pnt(0, 0, 0), 1 / (cad_model.unit_length * frame.scale)).Move(origin)
