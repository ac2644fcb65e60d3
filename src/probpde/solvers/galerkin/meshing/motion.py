"""Motion of a mesh with the interfaces that parameters move.

A harmonic displacement keeps each vertex in its surfaces, within which it may slide. The other nodes of curved facets
are then projected onto those surfaces.
"""

import numpy as np

from probpde.errors import SolveError
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.simplex import evaluate_lagrange_basis, get_exponents, get_lattice
from probpde.solvers.galerkin.base_mesh import BaseMesh, MeshedDomain
from probpde.solvers.galerkin.meshing.boundary import sample_facets
from probpde.solvers.galerkin.meshing.constraints import EntityConstraints, MeshConstraints, Simplices, find_attachments
from probpde.solvers.galerkin.meshing.harmonic_extension import HarmonicExtension
from probpde.solvers.galerkin.meshing.labelling import get_facet_points
from probpde.solvers.galerkin.meshing.partition import Partition
from probpde.solvers.galerkin.meshing.quality import (
    compute_centre_jacobians,
    compute_determinant_ratios,
    compute_determinants,
)
from probpde.solvers.galerkin.meshing.topology import GEOMETRY_ORDER, get_inner_lattice, get_nodes, map_reference_points

# A quadratic displacement follows curved cells much farther than a linear one. Its Newton steps are dense in the
# nodes of the moving surfaces, so it is used only if they have at most this many edges.
_MAX_QUADRATIC_EDGE_COUNT = 400
# A cell is too distorted if it is stretched, or its aspect ratio changed, by more than this factor, or if its
# smallest Jacobian determinant, relative to that at its centre, falls below this fraction of its initial value.
_MAX_STRETCH = 10.0
_MIN_DETERMINANT_FRACTION = 0.15
# In multiples of the domain's tolerance: the distances of a node from its surface at which Newton's method stops, and
# at which the motion fails.
_NEWTON_TOLERANCE_FACTOR = 0.01
_MAX_RESIDUAL_FACTOR = 100
# Labels are checked on this lattice in each cell.
_SAMPLE_ORDER = 2
_SAMPLE_MARGIN = 0.01


class MeshMotion:
    """Maps parameter values to the moved mesh. It is `MeshedDomain.move_mesh`."""

    def __init__(self, meshed: MeshedDomain, partition: Partition) -> None:
        self._mesh = mesh = meshed.mesh
        self._partition = partition
        domain = partition.domain
        attachments = find_attachments(mesh, domain, partition.features, partition.values)
        moving = [(feature, simplices) for feature, simplices in attachments if feature.surface.parameters]
        is_planar = all(feature.is_planar for feature, _ in moving)
        self._order = 1 if is_planar and not len(mesh.curved_cells) else GEOMETRY_ORDER
        self._nodes = get_nodes(mesh, self._order)
        self._constraints = MeshConstraints(mesh, domain, self._order, attachments)
        vertices = self._constraints.by_vertex_count[0]
        self._tolerance = float(domain.tolerance.max())
        edge_count = sum(
            len(target.entities.indices) for level in self._constraints.by_vertex_count[1:2] for target in level.targets
        )
        extension_order = 1 if is_planar or edge_count > _MAX_QUADRATIC_EDGE_COUNT else 2
        extension_constraints = MeshConstraints(mesh, domain, extension_order, attachments)
        self._extension = HarmonicExtension(mesh, extension_constraints, partition.values, is_planar=is_planar)
        self._interpolation = evaluate_lagrange_basis(get_lattice(mesh.dimension, self._order), extension_order)
        self._bulges = [] if is_planar else self._decompose_bulges(get_nodes(mesh, extension_order))

        # The cells that are curved at some parameter values, which must not vary with them.
        self._curved_cells = mesh.curved_cells
        if self._order > 1:
            is_curved = (mesh.curved_rows >= 0) | (extension_order > 1)
            for constraints in self._constraints.by_vertex_count[1:]:
                for target in constraints.targets:
                    is_curved |= np.isin(constraints.cell_entities, target.entities.indices).any(axis=1)
            self._curved_cells = np.flatnonzero(is_curved)
        self._determinant_ratios = compute_determinant_ratios(mesh)
        self._inverse_jacobians = np.linalg.inv(compute_centre_jacobians(mesh))
        self._boundary_facets = meshed.boundary.cell_indices, meshed.boundary_facets
        self._moves_conditions = any(not feature.is_interior for feature, _ in moving)

        # A surface that enters the domain, or passes a vertex, changes that vertex's label before any cell's.
        is_free = np.ones(len(vertices.projectors), dtype=bool)
        for feature, simplices in attachments:
            is_free[vertices.find_entities(simplices).indices] &= not feature.is_interior
        _, first_rows = np.unique(mesh.cells, return_index=True)
        self._free_corners = np.unravel_index(first_rows[is_free], mesh.cells.shape)
        self._labels = self._label_mesh(mesh, partition.values)

    def __call__(self, values: Values) -> BaseMesh:
        """Return the mesh for `values`, or raise `SolveError` if it would be too distorted."""
        values = {**self._partition.values, **values}
        displacements = self._extension.compute_displacements(values, _NEWTON_TOLERANCE_FACTOR * self._tolerance)
        if not np.isfinite(displacements).all():
            raise self._create_error(values, "a level set is not finite")
        nodes = self._nodes + self._interpolation @ displacements
        for constraints, bulges, sizes in self._bulges:
            # The bulge of an edge or a face grows with its size, as it does when an inclusion grows.
            factors = _measure_entities(nodes, constraints) / sizes - 1
            nodes += constraints.blend_displacements(bulges * factors[:, None, None])
        nodes, residual = self._constraints.project_nodes(nodes, values)
        if not residual <= _MAX_RESIDUAL_FACTOR * self._tolerance:
            raise self._create_error(values, "two surfaces that meet in it would separate")
        corners = nodes[:, get_exponents(nodes.shape[2], self._order).argmax(axis=0)]
        mesh = BaseMesh(self._mesh.cells, corners)
        if len(self._curved_cells):
            mesh = BaseMesh(mesh.cells, corners, self._curved_cells, nodes[self._curved_cells], self._order)
        self._validate_mesh(mesh, values)
        return mesh

    def _decompose_bulges(self, coarse_nodes: Floats) -> list[tuple[EntityConstraints, Floats, Floats]]:
        """Return, for the edges, the faces and the cells, what `coarse_nodes` miss of their shapes, and their sizes."""
        mesh = self._mesh
        cells = Simplices(np.arange(len(mesh)), np.ones(mesh.cells.shape, dtype=bool))
        remainders = self._nodes - self._interpolation @ coarse_nodes
        result = []
        for constraints in self._constraints.by_vertex_count[1:]:
            bulges = constraints.find_entities(cells).get_values(remainders)
            remainders = remainders - constraints.blend_displacements(bulges)
            result.append((constraints, bulges, _measure_entities(self._nodes, constraints)))
        return result

    def _label_mesh(self, mesh: BaseMesh, values: Values) -> Indices:
        """Return labels that stay the same for as long as `mesh` follows every interface and condition."""
        lattice = get_inner_lattice(mesh.dimension, _SAMPLE_ORDER, _SAMPLE_MARGIN)
        points = [map_reference_points(mesh, lattice).reshape(-1, mesh.dimension), mesh.corners[self._free_corners]]
        labels = self._partition.materials.label_points(np.vstack(points), values)
        if not self._moves_conditions:
            return labels
        samples, _ = sample_facets(
            mesh, self._partition.domain, *self._boundary_facets, get_facet_points(mesh.dimension)
        )
        _, first_rows, inverse = np.unique(
            self._partition.label_boundary(samples, values), return_index=True, return_inverse=True
        )
        return np.concatenate([labels, first_rows[inverse]])

    def _validate_mesh(self, mesh: BaseMesh, values: Values) -> None:
        deformations = self._inverse_jacobians @ compute_centre_jacobians(mesh)
        is_valid = compute_determinants(deformations) > 0
        is_valid &= compute_determinant_ratios(mesh) >= _MIN_DETERMINANT_FRACTION * self._determinant_ratios
        stretches = np.linalg.eigvalsh(deformations @ deformations.mT)
        is_valid &= stretches[:, -1] <= _MAX_STRETCH**2 * np.minimum(stretches[:, 0], 1)
        if not is_valid.all():
            raise self._create_error(values, "a cell would be too distorted")
        if (self._label_mesh(mesh, values) != self._labels).any():
            raise self._create_error(values, "an interface would cross a cell")

    def _create_error(self, values: Values, cause: str) -> SolveError:
        settings = ", ".join(f"{name} = {values[name]:.6g}" for name in self._partition.moving_parameters)
        return SolveError(f"the mesh cannot follow the interfaces to {settings}: {cause}")


def _measure_entities(nodes: Floats, constraints: EntityConstraints) -> Floats:
    """Return the root mean square distance of each entity's vertices from their mean."""
    dimension = nodes.shape[2]
    corners = nodes[:, get_exponents(dimension, GEOMETRY_ORDER).argmax(axis=0)]
    sizes = np.empty(len(constraints.projectors))
    sizes[constraints.cell_entities] = np.sqrt(corners[:, constraints.local_vertices].var(axis=2).sum(axis=2))
    return sizes
