"""Cells that shrink towards a point source, for a solution that may be evaluated anywhere.

In three dimensions the solution is like 1/r there, and its RMS error falls only like the square root of the innermost
cells' size. Each halving of that size adds about 200 cells if the source is on a vertex, and 800 if it is not.
"""

import numpy as np

from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Values
from probpde.solvers.galerkin.grading import SizeTargets, grade_mesh
from probpde.solvers.galerkin.mesh import Mesh
from probpde.solvers.galerkin.point_location import PointLocator

# As a fraction of the domain, the innermost radius is the square of the tolerance, within these bounds. The error is
# unbounded within that radius, and the sd does not cover it.
_RADIUS_FRACTION_BOUNDS = (1e-7, 1e-5)
# The same for an impulse, which leaves no singularity.
_IMPULSE_RADIUS_FRACTION = 0.02
# A source is on a vertex if its barycentric coordinate there is within this of 1.
_COORDINATE_TOLERANCE = 1e-9
# Only the largest cells at the vertex are bisected in each pass, so that all of them become isotropic.
_MIN_BISECTED_EXTENT_FRACTION = 0.7
_MAX_BISECTED_CELL_COUNT = 10_000


def grade_towards_sources(mesh: Mesh, locator: PointLocator, pde_system: PdeSystem, values: Values) -> Mesh:
    """Return the mesh for the solver's tolerance. In 3-D, a source that is on no base vertex is left alone."""
    domain = pde_system.domain
    impulse_names = pde_system.time.impulse_names if pde_system.time else ()
    for source in pde_system.point_sources:
        location = source.compute_location(domain, values)[None]
        fraction = float(np.clip(pde_system.solver_settings.tolerance**2, *_RADIUS_FRACTION_BOUNDS))
        if not source.strength_formula.names.isdisjoint(impulse_names):
            fraction = _IMPULSE_RADIUS_FRACTION
        radius = fraction * (domain.widths / mesh.axis_scales).max()
        (root,), (coordinates,) = locator.locate_points(location)
        if mesh.dimension == 2:
            targets = SizeTargets(location, radius * mesh.axis_scales[None])
            mesh = grade_mesh(mesh, locator, targets, _MAX_BISECTED_CELL_COUNT)
        elif len(source.axes) == 3 and abs(coordinates.max() - 1) < _COORDINATE_TOLERANCE:
            vertex = int(mesh.base.cells[root, coordinates.argmax()])
            mesh = _grade_towards_vertex(mesh, vertex, radius)
    return mesh


def _grade_towards_vertex(mesh: Mesh, vertex: int, max_extent: float) -> Mesh:
    while True:
        cells = np.flatnonzero((mesh.cells == vertex).any(axis=1))
        corners = mesh.base.map_points(mesh.roots[cells], mesh.root_corners[cells]) / mesh.axis_scales
        extents = np.ptp(corners, axis=1).max(axis=1)
        if extents.max() <= max_extent:
            return mesh
        mesh = mesh.refine(
            np.bincount(cells[extents > _MIN_BISECTED_EXTENT_FRACTION * extents.max()], minlength=len(mesh))
        )
