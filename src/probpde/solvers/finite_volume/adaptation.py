"""Meshes for given parameter values: from the coefficients alone, or adapted to a solution."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from probpde.numerics.arrays import Floats, Values
from probpde.numerics.caching import BoundedCache
from probpde.solvers.finite_volume.discrete_form import DiscreteForm
from probpde.solvers.finite_volume.mesh import MIN_RELATIVE_WIDTH, IntervalMesh, limit_slope
from probpde.solvers.finite_volume.moving_mesh import MovingMesh
from probpde.solvers.finite_volume.posterior import FiniteVolumeMean
from probpde.solvers.galerkin.grading import SizeTargets, find_feature_targets
from probpde.solvers.transient.output_times import OutputTimes

# Layers start at the ends and at interfaces, so the first mesh has narrower cells there by these factors.
_END_WIDTH_FRACTION = 1e-4
_INTERFACE_WIDTH_FRACTION = 0.1
# The targets are for elements of order 3.
_FEATURE_WIDTH_FRACTION = 0.3
# A mesh is kept while no segment is stretched, and no cell at a feature is too wide, by more than this factor.
_MAX_DISTORTION = 2.5
_SAMPLE_TIME_COUNT = 120
# This fraction of the cells is spread evenly, for what a solution on other parameter values or a finer mesh may show.
_UNIFORM_FRACTION = 0.25
_MIN_DENSITY_FRACTION = 0.3
# The pieces of the splines in time along which nodes move. They start after this fraction of the first output's delay.
_MIN_PIECE_COUNT = 40
_PIECES_PER_CELL = 0.25
_PIECES_PER_JUMP = 6
_EARLIEST_MOTION_FRACTION = 0.1
# A variable with a smaller sd than this fraction of the largest one's may consist of rounding error.
_MAX_ROUNDING_FRACTION = 1e-13
_ROUNDING_SCALE_FRACTION = 1e-9

_FEATURE_TARGETS = BoundedCache[Hashable, SizeTargets](4)


def create_initial_mesh(form: DiscreteForm, values: Values, cell_count: int) -> IntervalMesh:
    domain = form.pde_system.domain
    (knots,) = domain.build_grid_coordinates(cell_count + 1)
    positions, widths = IntervalMesh(knots, domain).sample_widths()
    interfaces = form.breakpoint_finder(values).jumps
    interface_widths = _INTERFACE_WIDTH_FRACTION * np.interp(interfaces, positions, widths)
    if form.boundaries:
        widths[[0, -1]] *= _END_WIDTH_FRACTION
    return _build_mesh(form, values, np.r_[positions, interfaces], np.r_[widths, interface_widths])


def fit_mesh(form: DiscreteForm, mesh: IntervalMesh, values: Values) -> IntervalMesh:
    """Return `mesh` stretched to the interfaces at `values`, or a new one if that would not resolve them."""
    interfaces = form.breakpoint_finder(values).jumps
    if len(interfaces) == len(mesh.interfaces):
        moved = mesh.move_interfaces(interfaces)
        is_regular = np.diff(mesh.knots) > 0
        stretches = np.diff(moved.knots)[is_regular] / np.diff(mesh.knots)[is_regular]
        if stretches.max() < _MAX_DISTORTION:
            if not form.pde_system.feature_parameters:
                return moved
            positions, widths = _find_feature_widths(form, values)
            if (np.interp(positions, *moved.sample_widths()) < _MAX_DISTORTION * widths).all():
                return moved
    return _build_mesh(form, values, *mesh.sample_widths())


def _build_mesh(form: DiscreteForm, values: Values, positions: Floats, widths: Floats) -> IntervalMesh:
    feature_positions, feature_widths = _find_feature_widths(form, values)
    return IntervalMesh.from_widths(
        form.pde_system.domain,
        form.breakpoint_finder(values).jumps,
        np.r_[positions, feature_positions],
        np.r_[widths, feature_widths],
    )


def _find_feature_widths(form: DiscreteForm, values: Values) -> tuple[Floats, Floats]:
    """Return the positions of narrow features in the coefficients and initial values, and the widths they need."""
    key = form, *(values[name] for name in sorted(form.pde_system.feature_parameters))
    targets = _FEATURE_TARGETS.get_or_compute(key, lambda: find_feature_targets(form.pde_system, values))
    return targets.points[:, 0], _FEATURE_WIDTH_FRACTION * targets.sizes[:, 0]


class SolutionSamples:
    """A solution at times that represent its whole history and its outputs.

    Attributes:
        scales: The sd over space and time of each field, scalar and storage.
    """

    def __init__(self, mean: FiniteVolumeMean, outputs: OutputTimes) -> None:
        self._mean = mean
        form = mean.layout.form
        start = form.time.start
        roots = (np.arange(_SAMPLE_TIME_COUNT) + 0.5) / _SAMPLE_TIME_COUNT
        stop = float(outputs.times[-1]) if len(outputs.times) else form.time.stop
        times = outputs.skip_initial_layers(start + roots**2 * (stop - start))
        weights = roots
        if len(outputs.times):
            output_times = np.quantile(outputs.times, roots[1::3], method="nearest")
            times = np.r_[np.minimum(times, stop), output_times]
            weights = np.r_[roots, np.full(len(output_times), roots.sum() / len(output_times))]
        self._weights = weights / weights.sum()
        self._times = times
        self._first_delay = outputs.find_first_delay()
        self._knots, profiles = self._sample_profiles(times)
        sds, magnitudes = np.transpose([self._compute_moments(profile) for profile in profiles])
        largest = sds[: len(form.pde_system.variables)].max()
        sds = np.where(sds < _MAX_ROUNDING_FRACTION * largest, _ROUNDING_SCALE_FRACTION * largest, sds)
        self.scales: Floats = np.maximum(sds, _ROUNDING_SCALE_FRACTION * magnitudes)
        self._squared_curvatures = self._compute_squared_curvatures(self._knots, profiles)

    def adapt_mesh(self, cell_count: float) -> IntervalMesh:
        """Return the best stationary mesh of about `cell_count` cells. The solution's must be stationary too."""
        knots = self._mean.mesh.knots
        densities, measures = self._compute_densities(knots, self._weights @ self._squared_curvatures)
        widths = _compute_widths(densities, measures, knots, cell_count, np.asarray(np.trapezoid(densities, knots)))
        return _build_mesh(self._mean.layout.form, self._mean.values, knots, widths)

    def adapt_moving_mesh(self, cell_count: float) -> MovingMesh:
        mean = self._mean
        form = mean.layout.form
        typical_total = self._weights @ np.trapezoid(
            self._compute_densities(self._knots, self._squared_curvatures)[0], self._knots
        )
        coarsest_mesh = _build_mesh(form, mean.values, mean.mesh.knots[[0, -1]], np.full(2, np.ptp(mean.mesh.knots)))

        def compute_widths(times: Floats) -> tuple[Floats, Floats]:
            knots, profiles = self._sample_profiles(times)
            densities, measures = self._compute_densities(knots, self._compute_squared_curvatures(knots, profiles))
            # While the solution is nearly flat, its nodes should spread out, and not chase its rounding error.
            totals = np.maximum(np.trapezoid(densities, knots), _MIN_DENSITY_FRACTION * typical_total)
            widths = _compute_widths(densities, measures, knots, cell_count, totals[:, None])
            widths = np.clip(
                widths, MIN_RELATIVE_WIDTH * np.abs(knots), np.interp(knots, *coarsest_mesh.sample_widths())
            )
            return knots, limit_slope(knots, widths)

        # The earlier time steps are dense where the solution changes fast.
        start, stop = form.time.start, form.time.stop
        step_times = mean.trajectory.times[
            mean.trajectory.times > start + _EARLIEST_MOTION_FRACTION * self._first_delay
        ]
        piece_count = round(max(_MIN_PIECE_COUNT, _PIECES_PER_CELL * cell_count))
        piece_count += _PIECES_PER_JUMP * len(form.time.breakpoint_finder(mean.values).jumps)
        blend = np.r_[step_times, np.linspace(start, stop, 2 + len(step_times) // 2)]
        times = np.unique(np.quantile(blend, np.linspace(0, 1, piece_count + 1)))
        return MovingMesh.from_histories(mean.mesh, times, compute_widths)

    def estimate_error(self, mesh: IntervalMesh) -> float:
        """Return the error of linear interpolation on `mesh` times its squared size, up to a constant factor."""
        squared_errors: list[Floats] = []
        for time, knots, squared_curvatures in zip(self._times, self._knots, self._squared_curvatures, strict=True):
            if not squared_errors or isinstance(mesh, MovingMesh):
                width_samples = mesh.get_snapshot(time).sample_widths()
            squared_errors.append(squared_curvatures * np.interp(knots, *width_samples) ** 4)
        return math.sqrt(self._average(np.array(squared_errors))) * len(mesh) ** 2 + 1e-300

    def _sample_profiles(self, times: Floats) -> tuple[Floats, list[Floats]]:
        """Return the knots, and each variable and storage at them, with a row for each of `times`."""
        mean = self._mean
        form = mean.layout.form
        states = mean.trajectory.compute_states(times)
        knots = mean.mesh.compute_positions(np.arange(len(mean.mesh))[None], times)
        knots = np.broadcast_to(knots, (len(times), len(mean.mesh)))
        return knots, [mean.get_profiles(name, states) for name in (*form.pde_system.variables, *form.storage_names)]

    def _compute_squared_curvatures(self, knots: Floats, profiles: Sequence[Floats]) -> Floats:
        """Return the sum over `profiles` of the squared second derivative, relative to the scale, at each node."""
        mesh = self._mean.mesh
        first, last = mesh.find_segments(mesh.find_cells(mesh.nodes))
        centres = np.clip(np.arange(len(mesh)), first + 1, last - 1)
        left_widths, right_widths = knots[:, centres] - knots[:, centres - 1], knots[:, centres + 1] - knots[:, centres]
        total = np.zeros(knots.shape)
        for profile, scale in zip(profiles, self.scales, strict=True):
            if profile.shape[1] > 1 and scale > 0:
                differences = np.diff(profile / scale)
                total += (differences[:, centres] / right_widths - differences[:, centres - 1] / left_widths) ** 2
        return total / ((left_widths + right_widths) / 2) ** 2

    def _compute_densities(self, knots: Floats, squared_curvatures: Floats) -> tuple[Floats, Floats]:
        """Return the density of nodes that minimises the RMS error, and the uniform one, each up to a factor."""
        measures = 1 / knots if self._mean.mesh.domain.logarithmic[0] else np.ones(knots.shape)
        return (squared_curvatures * measures) ** 0.2 + 1e-100 * measures, measures

    def _compute_moments(self, profiles: Floats) -> tuple[float, float]:
        """Return the sd and the magnitude of the mean."""
        mean = self._average(profiles)
        return math.sqrt(self._average((profiles - mean) ** 2)), abs(mean)

    def _average(self, profiles: Floats) -> float:
        """Return the mean over space and time of `profiles`, which may be uniform in space."""
        positions = np.log(self._knots) if self._mean.mesh.domain.logarithmic[0] else self._knots
        integrals = np.trapezoid(np.broadcast_to(profiles, positions.shape), positions)
        return float(self._weights @ integrals / np.ptp(positions[0]))


def _compute_widths(densities: Floats, measures: Floats, knots: Floats, cell_count: float, totals: Floats) -> Floats:
    """Spread `cell_count` cells partly by `densities`, whose integral counts as `totals`, and partly by `measures`."""
    adapted = (1 - _UNIFORM_FRACTION) * densities / totals
    uniform_fractions = 1 - np.trapezoid(adapted, knots)
    uniform_densities = np.asarray(uniform_fractions / np.trapezoid(measures, knots))
    uniform = measures * uniform_densities[..., None]
    return 1 / (cell_count * (adapted + uniform))
