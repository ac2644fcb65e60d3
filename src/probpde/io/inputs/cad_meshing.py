"""A coarse mesh with curved cells of the solids in a CAD model."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from probpde.errors import InputError
from probpde.model.geometry.meshed_shapes import SimplexMesh
from probpde.model.geometry.simplices import Simplices, build_simplex_rule, compute_normals
from probpde.model.geometry.untangling import untangle_mesh
from probpde.numerics.arrays import Indices, Mask
from probpde.numerics.simplex import evaluate_lagrange_basis, get_lattice

# The degrees of the cells' maps, in the order tried. The difference from the next estimates the error of each.
_GEOMETRY_ORDERS = (4, 6, 8)
# Netgen's settings, from coarse to fine. The first mesh that is valid and accurate is used.
_MESH_SETTINGS = (
    {"curvaturesafety": 1.2, "segmentsperedge": 0.1, "grading": 0.9, "closeedgefac": None, "optsteps3d": 2},
    {"curvaturesafety": 1.5, "segmentsperedge": 0.5, "grading": 0.7, "closeedgefac": None, "optsteps3d": 2},
    {"curvaturesafety": 2.0, "segmentsperedge": 1.0, "grading": 0.5, "closeedgefac": 0.5},
    {"curvaturesafety": 3.0, "segmentsperedge": 1.0, "grading": 0.3, "closeedgefac": 1.0},
)
# As fractions of the bounding box's diagonal:
_MAX_GEOMETRY_ERROR = 5e-5
_MIN_EDGE_LENGTH = 1e-6
# A mesh whose volume differs from the model's by more than this fraction has missed a part of it.
_MAX_VOLUME_ERROR = 1e-2


class CadMesh(NamedTuple):
    """A mesh, with the index of the solid of each cell, and that of the face of each boundary facet."""

    mesh: SimplexMesh
    solid_indices: Indices
    face_indices: Indices


def generate_cad_mesh(geometry: Any, unit_length: float) -> CadMesh:
    """Return the coarsest valid mesh.

    Args:
        geometry: An `OCCGeometry` in millimetres, whose solids and faces are named by their indices.
        unit_length: The unit of the mesh's coordinates, in millimetres.
    """
    from netgen.meshing import NgException

    lower, upper = (np.array(tuple(corner)) for corner in geometry.shape.bounding_box)
    diagonal = float(np.linalg.norm(upper - lower))
    max_error = _MAX_GEOMETRY_ERROR * diagonal / unit_length
    volumes = [solid.mass / unit_length**3 for solid in geometry.shape.solids]
    valid_meshes = []
    defect = "Netgen found no mesh"
    for settings in _MESH_SETTINGS:
        try:
            # Threads would spin on a busy machine, and make the result depend on their timing.
            netgen_mesh = geometry.GenerateMesh(
                minedgelen=_MIN_EDGE_LENGTH * diagonal, parallel_meshing=False, **settings
            )
        except NgException:
            continue
        if not netgen_mesh.ne:
            continue
        result = _convert_mesh(netgen_mesh, unit_length, max_error)
        if not result.mesh.cell_defect and result.mesh.seam_defect:
            raise InputError(f"{result.mesh.seam_defect}; make the faces of its solids coincide, or separate them")
        defect = result.mesh.defect or "a part of a solid was left without cells"
        volume_error = abs(result.mesh.cells.compute_measures().sum() / sum(volumes) - 1)
        has_all_cells = result.face_indices.min() >= 0 and len(np.unique(result.solid_indices)) == len(volumes)
        if not result.mesh.defect and has_all_cells and volume_error < _MAX_VOLUME_ERROR:
            valid_meshes.append(result)
            if result.mesh.geometry_error <= max_error:
                break
    if not valid_meshes:
        raise InputError(
            f"its solids cannot be meshed, since {defect}; remove slivers and tiny gaps, or export a Gmsh mesh"
        )
    return min(valid_meshes, key=lambda result: result.mesh.geometry_error)


def _convert_mesh(netgen_mesh: Any, unit_length: float, max_error: float) -> CadMesh:
    elements = netgen_mesh.Elements3D().NumPy()
    solid_indices = np.array(netgen_mesh.GetRegionNames(dim=3), dtype=int)[elements["index"] - 1]
    mesh = _curve_mesh(netgen_mesh, elements["nodes"][:, :4].astype(int), unit_length, max_error)
    mesh, parents = untangle_mesh(mesh, solid_indices)
    triangles = netgen_mesh.Elements2D().NumPy()
    triangle_faces = np.array(netgen_mesh.GetRegionNames(dim=2), dtype=int)[triangles["index"] - 1]
    keys = map(tuple, np.sort(triangles["nodes"][:, :3], axis=1).tolist())
    faces_by_vertices = dict(zip(keys, triangle_faces.tolist(), strict=True))
    face_indices = [faces_by_vertices.get(tuple(key), -1) for key in mesh.boundary_vertex_indices.tolist()]
    return CadMesh(mesh, solid_indices[parents], np.array(face_indices))


def _curve_mesh(netgen_mesh: Any, vertex_indices: Indices, unit_length: float, max_error: float) -> SimplexMesh:
    """Return the cells of the lowest order whose boundary is within `max_error` of the model's, or of the highest."""
    all_cells = (_compute_cells(netgen_mesh, vertex_indices, order, unit_length) for order in _GEOMETRY_ORDERS)
    mesh = SimplexMesh(np.sort(vertex_indices, axis=1), next(all_cells))
    if not mesh.cells.deviations.any():
        return replace(mesh, cells=Simplices(mesh.cells.corners, 3))
    cells = mesh.cells
    for reference_cells in all_cells:
        barycentric, _ = build_simplex_rule(2, reference_cells.order)
        facets, reference_facets = (each.extract_facets(*mesh.boundary_facets) for each in (cells, reference_cells))
        differences = reference_facets.map_points(barycentric) - facets.map_points(barycentric)
        normals = compute_normals(facets.compute_tangents(barycentric))
        result = replace(mesh, cells=cells, geometry_error=float(np.abs(np.vecdot(differences, normals)).max()))
        if result.geometry_error <= max_error:
            break
        cells = reference_cells
    return result


def _compute_cells(netgen_mesh: Any, vertex_indices: Indices, order: int, unit_length: float) -> Simplices:
    """Return the maps of Netgen's cells, whose `vertex_indices` are in its order, with their vertices sorted."""
    netgen_mesh.Curve(order)
    lattice = get_lattice(3, order)
    nodes = np.empty((len(vertex_indices), len(lattice), 3))
    netgen_mesh.CalcElementMapping(np.ascontiguousarray(lattice[:, :3]), nodes)
    ranks = vertex_indices.argsort(axis=1).argsort(axis=1)
    for permutation in np.unique(ranks, axis=0):
        is_selected: Mask = (ranks == permutation).all(axis=1)
        node_indices = evaluate_lagrange_basis(lattice[:, permutation], order).argmax(axis=1)
        nodes[is_selected] = nodes[is_selected][:, node_indices]
    return Simplices(nodes / unit_length, 3, order)
