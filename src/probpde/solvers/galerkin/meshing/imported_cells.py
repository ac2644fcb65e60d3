"""Base meshes that consist of the cells of the outline's own mesh."""

import copy
from dataclasses import replace

import numpy as np
from sympy import Symbol

from probpde.errors import SolveError
from probpde.model.geometry.meshed_shapes import MeshedShape
from probpde.numerics.arrays import Floats
from probpde.solvers.galerkin.base_mesh import BaseMesh
from probpde.solvers.galerkin.meshing.constraints import list_round_surfaces
from probpde.solvers.galerkin.meshing.cross_section import extrude_mesh
from probpde.solvers.galerkin.meshing.cutting import cut_mesh
from probpde.solvers.galerkin.meshing.imported import compute_centres
from probpde.solvers.galerkin.meshing.partition import Feature, Partition
from probpde.solvers.galerkin.meshing.surfaces import Surface
from probpde.solvers.galerkin.meshing.topology import build_mesh, get_nodes, identify_periodic_vertices


def build_imported_mesh(shape: MeshedShape, partition: Partition, axis_scales: Floats, *, is_cut: bool) -> BaseMesh:
    """Return those cells of the outline whose centres are in the domain.

    Args:
        shape: The outline, or the plane section that it is extruded from.
        partition: What the mesh should follow.
        axis_scales: Lengths that diffusion treats as equal, with shape (d,).
        is_cut: Whether to cut the cells first, along the box, round holes and the recognised features.
    """
    domain = partition.domain
    padding = 0, domain.dimension - shape.dimension
    lower, upper = shape.bounds
    margin = 2 * shape.geometry_error
    is_cut_below = np.pad(lower + margin, padding, constant_values=np.inf) < domain.lower - domain.tolerance
    is_cut_above = np.pad(upper - margin, padding, constant_values=-np.inf) > domain.upper + domain.tolerance
    whole = copy.copy(partition)
    whole.domain = replace(
        domain,
        lower=np.where(is_cut_below, np.pad(lower, padding), domain.lower),
        upper=np.where(is_cut_above, np.pad(upper, padding), domain.upper),
        shapes=domain.shapes[:1],
    )
    mesh = build_mesh(shape.mesh.vertex_indices, shape.mesh.cells.nodes)
    if mesh.dimension < domain.dimension:
        mesh = extrude_mesh(whole, axis_scales, mesh)
    if is_cut:
        surfaces = list_round_surfaces(domain)
        for corner, is_face in ((domain.lower, is_cut_below), (domain.upper, is_cut_above)):
            planes = [Symbol(domain.coordinates[axis]) - float(corner[axis]) for axis in np.flatnonzero(is_face)]
            surfaces += [Surface(plane, domain.coordinates) for plane in planes]
        whole.features = [Feature(surface, None, is_interior=True) for surface in surfaces]
        whole.features += [each._replace(primitives=None) for each in partition.features if each.primitives]
        mesh = cut_mesh(mesh, whole)
    if not domain.meshed_shape:
        is_inside = domain.contains_exactly(compute_centres(mesh))
        if not is_inside.any():
            raise SolveError("the domain contains no whole cell of the outline's mesh")
        mesh = build_mesh(mesh.cells[is_inside], get_nodes(mesh)[is_inside])
    return identify_periodic_vertices(mesh, domain)
