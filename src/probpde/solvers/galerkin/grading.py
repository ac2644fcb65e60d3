"""Refinement before any solve, at what two orders on a coarse mesh could both miss: narrow features and sources."""

from typing import NamedTuple

import numpy as np

from probpde.model.geometry.cells import Cells
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.solvers.feature_detection import estimate_unresolved_fraction
from probpde.solvers.galerkin.mesh import Mesh
from probpde.solvers.galerkin.point_location import PointLocator

# By dimension: the uniform grid on which features are sought. Every mesh has about this many quadrature points.
_SEARCH_CELL_COUNTS = {1: 16, 2: 144, 3: 512}
_MAX_SEARCH_CELLS = 30_000
# Cells are split until they hide less than this fraction of a feature. The error estimates take over from there.
_MAX_HIDDEN_FRACTION = 0.02
# In widths of a cell that resolves a feature: the size of an element whose quadrature points still sample it.
_FEATURE_SIZE_FACTOR = 5.0
# Without sensors, the mesh is graded towards a source down to this fraction of the domain.
_MIN_SOURCE_FRACTION = 0.06
_MAX_PASS_COUNT = 90


class SizeTargets(NamedTuple):
    """The largest extent along each axis of the cell that contains each point. Both have shape (targets, d)."""

    points: Floats
    sizes: Floats


def add_source_targets(
    feature_targets: SizeTargets, pde_system: PdeSystem, values: Values, sensors: Floats
) -> SizeTargets:
    """`sensors` are the points in space at which the solution is observed, if that is known."""
    domain = pde_system.domain
    targets = [feature_targets]
    for source in pde_system.point_sources:
        location = source.compute_location(domain, values)
        distances = np.linalg.norm((sensors - location)[:, source.axes], axis=1)
        distances = distances[distances > 100 * domain.tolerance.max()]
        sizes = np.full(domain.dimension, np.inf)
        sizes[source.axes] = distances.min() if len(distances) else _MIN_SOURCE_FRACTION * domain.widths.max()
        # A source on a vertex or an edge touches several cells.
        offsets = 0.01 * np.vstack([np.eye(domain.dimension), -np.eye(domain.dimension)]) * sizes.min()
        points = location + offsets + 0.003 * sizes.min()
        targets.append(SizeTargets(points, np.tile(sizes, (len(points), 1))))
    points, sizes = map(np.concatenate, zip(*targets, strict=True))
    is_inside = domain.contains_exactly(points)
    return SizeTargets(points[is_inside], sizes[is_inside])


def find_feature_targets(pde_system: PdeSystem, values: Values) -> SizeTargets:
    """`pde_system` must be without point sources, whose cells have targets of their own."""

    def compute_priorities(cells: Cells) -> Floats:
        return estimate_unresolved_fraction(pde_system, cells, values) - _MAX_HIDDEN_FRACTION

    grid = pde_system.domain.build_cells(_SEARCH_CELL_COUNTS[pde_system.domain.dimension])
    cells = grid.subdivide_adaptively(compute_priorities, _MAX_SEARCH_CELLS)
    cells = cells[cells.volumes < 0.9 * grid.volumes[cells.root_indices]]
    cells = cells[pde_system.domain.contains_exactly(cells.centres)]
    return SizeTargets(cells.centres, _FEATURE_SIZE_FACTOR * cells.widths)


def find_coarse_cells(mesh: Mesh, locator: PointLocator, targets: SizeTargets, allowance: float = 1.0) -> Indices:
    """Return the cells that exceed a target by more than the factor `allowance`."""
    cells, _ = mesh.find_descendants(*locator.locate_points(targets.points))
    extents = np.ptp(mesh.base.map_points(mesh.roots[cells], mesh.root_corners[cells]), axis=1)
    return np.unique(cells[(extents > allowance * targets.sizes).any(axis=1)])


def grade_mesh(mesh: Mesh, locator: PointLocator, targets: SizeTargets, max_cell_count: float) -> Mesh:
    """Bisect until the targets are met, or the mesh has `max_cell_count` cells."""
    for _ in range(_MAX_PASS_COUNT):
        cells = find_coarse_cells(mesh, locator, targets)
        if not len(cells) or len(mesh) > max_cell_count:
            break
        mesh = mesh.refine(np.bincount(cells, minlength=len(mesh)))
    return mesh
