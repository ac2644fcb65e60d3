"""The choice of a mesher for a system, and its validated result."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from probpde.errors import SolveError
from probpde.model.geometry.meshed_shapes import MeshedShape, Solid
from probpde.model.geometry.polyhedra import Polyhedron
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values
from probpde.solvers.galerkin.base_mesh import BaseMesh, MeshedDomain
from probpde.solvers.galerkin.meshing.cross_section import build_section_mesh, find_extrusion_axes, is_prismatic
from probpde.solvers.galerkin.meshing.cutting import cut_mesh
from probpde.solvers.galerkin.meshing.imported import get_imported_outline, is_worth_remeshing
from probpde.solvers.galerkin.meshing.imported_cells import build_imported_mesh
from probpde.solvers.galerkin.meshing.labelling import label_mesh
from probpde.solvers.galerkin.meshing.motion import MeshMotion
from probpde.solvers.galerkin.meshing.partition import Partition
from probpde.solvers.galerkin.meshing.solids import build_solid_mesh, describe_costly_polyhedron, find_coatings
from probpde.solvers.galerkin.meshing.tensor_grid import build_tensor_mesh

# By dimension. With more cells than this before any cut, other meshers are tried too: a grid extends every plane.
_ACCEPTABLE_CELL_COUNTS = {1: 1_000_000, 2: 300, 3: 1500}
# A failure can take a second, and a third mesher rarely succeeds where two have not.
_MAX_FAILURE_COUNT = 2

type _Meshers = Iterator[tuple[Partition, Callable[[Partition], BaseMesh | None]]]


def get_unmeshable_reason(pde_system: PdeSystem) -> str | None:
    """Return why `generate_mesh` cannot succeed at any parameter values, or None if it may."""
    if pde_system.domain.dimension > 3:
        return f"a mesh has at most 3 spatial coordinates, and the domain has {pde_system.domain.dimension}"
    if names := set(pde_system.materials.parameters) & set(pde_system.functions):
        return f"a mesh cannot follow an interface that the unknown function '{min(names)}' defines"
    for shape in (boundary_shape.shape for boundary_shape in pde_system.domain.shapes):
        reason = describe_costly_polyhedron(shape) if isinstance(shape, Polyhedron) else None
        if reason and not any(is_prismatic(shape, axis) for axis in range(3)):
            return reason
    return None


def generate_mesh(
    pde_system: PdeSystem, values: Values, axis_scales: Floats, layer_widths: Floats | None = None
) -> MeshedDomain:
    """Return a coarse mesh that follows the boundary, the material interfaces and the edges of conditions.

    Args:
        pde_system: A steady system, or the spatial system of a time-dependent one.
        values: The parameter values that position the interfaces.
        axis_scales: Lengths that diffusion treats as equal, with shape (d,).
        layer_widths: See `Partition`. Only grids and extrusions have such layers.

    Raises:
        SolveError: If no valid mesh was found.
    """
    if reason := get_unmeshable_reason(pde_system):
        raise SolveError(reason)
    partition = Partition(pde_system, values, layer_widths)
    if partition.has_observed_features:
        # Observed integrals have their own quadrature, so their jumps are not worth a failure.
        with contextlib.suppress(SolveError):
            return _mesh_partition(partition, axis_scales)
        partition = Partition(pde_system, values, layer_widths, include_observations=False)
    return _mesh_partition(partition, axis_scales)


def _mesh_partition(partition: Partition, axis_scales: Floats) -> MeshedDomain:
    """Return the first valid mesh that is coarse enough, or else the coarsest."""
    results: list[MeshedDomain] = []
    errors: list[SolveError] = []
    meshers = _iterate_meshers(partition, axis_scales)
    if outline := get_imported_outline(partition.domain):
        meshers = _add_imported_meshers(meshers, outline, partition, axis_scales)
    for mesher_partition, build_mesh in meshers:
        if (results and mesher_partition is not partition) or (len(errors) == _MAX_FAILURE_COUNT and not outline):
            break
        try:
            if (mesh := build_mesh(mesher_partition)) is None:
                continue
            results.append(label_mesh(cut_mesh(mesh, mesher_partition), partition))
        except SolveError as error:
            errors.append(error)
        else:
            if (
                outline
                or np.isfinite(partition.layer_widths).any()
                or len(mesh) <= _ACCEPTABLE_CELL_COUNTS[mesh.dimension]
            ):
                break
    if not results:
        raise errors[0]
    meshed = min(results, key=lambda result: len(result.mesh))
    return replace(meshed, move_mesh=MeshMotion(meshed, partition)) if partition.moving_parameters else meshed


def _add_imported_meshers(
    meshers: _Meshers, outline: MeshedShape, partition: Partition, axis_scales: Floats
) -> _Meshers:
    """Return `meshers` and those that use the cells of `outline`, in order of preference."""
    use_cells, cut_cells = (
        [(partition, partial(build_imported_mesh, outline, axis_scales=axis_scales, is_cut=is_cut))]
        for is_cut in (False, True)
    )
    if is_worth_remeshing(outline):
        return itertools.chain(meshers, use_cells, cut_cells)
    if outline.cad_model or outline.dimension == 2:
        # Polygons and CAD solids can be meshed again, with better cells than a cut leaves.
        return itertools.chain(use_cells, meshers, cut_cells)
    # The other meshers know only the boundary of a tetrahedral mesh, and could miss a small solid within it.
    has_solids = any(isinstance(region, Solid) and region.interface for region in outline.regions)
    return itertools.chain(use_cells, cut_cells, () if has_solids else meshers)


def _iterate_meshers(partition: Partition, axis_scales: Floats) -> _Meshers:
    """Yield the meshers that may apply, the cheapest first, each with the partition whose primitives it follows."""
    yield partition, partial(build_tensor_mesh, axis_scales=axis_scales)
    if partition.domain.dimension == 2:
        yield partition, partial(build_section_mesh, axis_scales=axis_scales)
    if partition.domain.dimension == 3:
        for axis in find_extrusion_axes(partition):
            yield partition, partial(build_section_mesh, axis_scales=axis_scales, extrusion_axis=axis)
        coatings = find_coatings(partition)
        yield partition.without_primitives(coatings) if coatings else partition, build_solid_mesh
    # As a last resort, the mesh of the shapes and the axis-aligned planes is cut along everything else.
    if features := [feature for feature in partition.features if feature.primitives and not feature.is_axis_aligned]:
        yield from _iterate_meshers(partition.without_primitives(features), axis_scales)
