"""Algebraic singularities at the ends of an interval, such as u ~ x^0.1.

The base mesh is graded geometrically towards such an end, as far as floating point allows. In the innermost cell the
coefficients are constant: they are taken where a power law has its mean over the cell. A Dirichlet condition therefore
acts although the diffusivity vanishes on the boundary, and that cell's resistance or source is exact to leading order.
"""

from dataclasses import dataclass

import numpy as np

from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.convergence_rate import estimate_remainder
from probpde.solvers.galerkin.meshing.sizing import LAYER_RATIO
from probpde.solvers.singular_boundary import compute_boundary_exponents

# The part of the solution's variation that may lie in the innermost cell.
_INNERMOST_VARIATION = 1e-7
# That cell's least width, as fractions of the interval and of the coordinate's magnitude at the end. Powers of a
# smaller one overflow, and its quadrature points would round to a few distinct numbers.
_MIN_INTERVAL_FRACTION = 1e-60
_MIN_MAGNITUDE_FRACTION = 2e-12
# Relative to that of the interval. Without a Dirichlet condition, the rounding error of u times the conductance of the
# innermost cell is a spurious flux.
_MAX_FREE_CONDUCTANCE = 1e8
# In rounding errors of a coordinate. Other terms change an exponent here by more than where the mesh measured it.
_FARTHER_DISTANCE = 50.0
_SAMPLED_TIME_COUNT = 8
# The exponent that a power of the distance must at least have to be integrated, and at most to be singular.
_EXPONENT_RANGE = (0.02, 0.99)


@dataclass(frozen=True)
class SingularEnd:
    """One end of the interval.

    Attributes:
        position: Its coordinate.
        direction: 1 at the lower end, and -1 at the upper.
        width: That of the innermost cell.
        exponent: The power of the distance with which the resistance, or else the source, accumulates.
    """

    position: float
    direction: int
    width: float
    exponent: float

    @property
    def relative_distance(self) -> float:
        """The fraction of the innermost cell at which d^(exponent − 1) equals its mean over that cell."""
        return float(self.exponent ** (1 / (1 - self.exponent)))

    def freeze_coordinates(self, coordinates: Floats) -> Floats:
        """Return `coordinates`, with those in the innermost cell at `relative_distance`."""
        distance = self.width * self.relative_distance
        is_innermost = self.direction * (coordinates - self.position) < self.width
        return np.where(is_innermost, self.position + self.direction * distance, coordinates)


def find_singular_ends(pde_system: PdeSystem, values: Values) -> list[SingularEnd]:
    """Return the ends at which a function of the coordinate makes a steady or linear problem singular."""
    domain = pde_system.domain
    if domain.dimension > 1 or domain.periodic[0] or (pde_system.time and not pde_system.is_linear):
        return []
    inputs = next(iter(pde_system.iterate_snapshots(values)))
    exponents = compute_boundary_exponents(pde_system, inputs, None)
    samples = pde_system.conditions.boundary_samples
    ends = []
    for index, (position, normal) in enumerate(zip(samples.points[:, 0], samples.normals[:, 0], strict=True)):
        root, source, mass = exponents.roots[index], exponents.sources[index], exponents.masses[index]
        is_dirichlet = exponents.is_dirichlet[index]
        # Without a Dirichlet condition, a root of zero is the constant of an ordinary point.
        is_constant = abs(root) < _EXPONENT_RANGE[0] and not is_dirichlet
        slowest = min(1.0 if is_constant else root, source % 1 if np.isfinite(source) else 1.0)
        if not _EXPONENT_RANGE[0] < slowest < _EXPONENT_RANGE[1]:
            continue
        fraction = max(_INNERMOST_VARIATION ** (1 / slowest), _MIN_INTERVAL_FRACTION)
        if np.isfinite(source) and not is_dirichlet and (drift_exponent := mass - source - 1) < 1:
            fraction = max(fraction, _MAX_FREE_CONDUCTANCE ** (-1 / (1 - drift_exponent)))
        width = max(fraction * domain.widths[0], _MIN_MAGNITUDE_FRACTION * abs(position))
        rounded_exponent = round(float(np.clip(root if is_dirichlet else mass, *_EXPONENT_RANGE)), 6)
        ends.append(SingularEnd(float(position), -int(normal), 2.0 ** round(np.log2(width)), rounded_exponent))
    return ends


def estimate_innermost_error(
    end: SingularEnd, pde_system: PdeSystem, values: Values, solution: Mean, probe_points: Floats
) -> float:
    """Return the relative error that the innermost cell causes on every level.

    The values at the next vertices converge geometrically, and their limit should be the value at the end. A source
    that is missing from the cell does not show in them, and is estimated from the flux that leaves it.
    """
    axis = pde_system.time.domain.space_axes[0] if pde_system.time else 0
    length = float(pde_system.domain.widths[0])
    flux_error, error = _estimate_source_errors(end, pde_system, values)
    points = np.tile(probe_points[:: 1 + len(probe_points) // _SAMPLED_TIME_COUNT], (4, 1, 1))
    distances = end.width * np.array([LAYER_RATIO**2, LAYER_RATIO, 1, 0])
    points[..., axis] = end.position + end.direction * distances[:, None]
    for field in range(pde_system.declared_field_count):
        probes = Functionals.from_points(points.reshape(-1, points.shape[2]), field)
        *inner_values, end_values = solution(probes).reshape(4, -1)
        discrepancies = np.abs(inner_values[-1] + estimate_remainder(*inner_values) - end_values)
        discrepancies += flux_error * length / end.width * np.abs(inner_values[-1] - end_values)
        scale = solution(Functionals.from_points(probe_points, field)).std() + 1e-9 * np.abs(end_values).max()
        error = max(error, float(discrepancies.max() / (scale + 1e-300)))
    return error


def _estimate_source_errors(end: SingularEnd, pde_system: PdeSystem, values: Values) -> tuple[float, float]:
    """Return the error of a singular source's mass in the innermost cell, over that mass and over its total.

    Only the first applies if the frozen source is exact for a power law, and else only the second.
    """
    inputs = next(iter(pde_system.iterate_snapshots(values)))
    exponents = compute_boundary_exponents(pde_system, inputs, None, _FARTHER_DISTANCE)
    index = int(np.argmax(pde_system.conditions.boundary_samples.normals[:, 0] == -end.direction))
    mass = float(exponents.masses[index])
    if exponents.is_dirichlet[index] or mass >= 1:
        return 0.0, 0.0
    if abs(mass - exponents.sources[index] - 1) > _EXPONENT_RANGE[0] or mass < _EXPONENT_RANGE[0]:
        return 0.0, float((end.width / pde_system.domain.widths[0]) ** max(mass, 0))
    return abs(1 - mass * end.relative_distance ** (mass - 1)), 0.0
