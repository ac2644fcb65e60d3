"""The finite-volume engine's levels. Each is a mesh that is bisected a few times, and its finer solve once more."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from probpde.errors import CheckFailure, FailureCode, SolveError
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals
from probpde.solvers.finite_volume.adaptation import SolutionSamples, create_initial_mesh
from probpde.solvers.finite_volume.checks import SolutionChecks
from probpde.solvers.finite_volume.discrete_form import DiscreteForm
from probpde.solvers.finite_volume.error_norm import StepControl
from probpde.solvers.finite_volume.mesh import IntervalMesh
from probpde.solvers.finite_volume.posterior import FiniteVolumeField, FiniteVolumeMean
from probpde.solvers.finite_volume.scheme import Resolution, Scheme
from probpde.solvers.protocols import AbstractField, AbstractSolver, Difference, FinerSolve
from probpde.solvers.transient.failures import refine_until_integrable
from probpde.solvers.transient.output_times import OutputTimes
from probpde.solvers.transient.skipped_features import choose_shorter_step

SKIPPED_FEATURE = CheckFailure(
    FailureCode.UNRESOLVED_FEATURE, "the time steps skip a narrow peak in a function of the solution; widen the peak"
)

# The coarse solves to which the first mesh is adapted.
_PILOT_RESOLUTION = Resolution(0, 4e-3)
_PILOT_CELL_COUNT = 32
_MAX_PILOT_COUNT = 4
# A bisection divides the error in space by 4, and the error in time should fall with it.
_TOLERANCE_REDUCTION = 4.5
_MIN_TOLERANCE = 1e-10
# If the error exceeds the tolerance by this factor, it is measured how much of it the time steps cause. The tolerance
# is then set for the second fraction, if that changes it by the third factor.
_MAX_ERROR_TO_TOLERANCE = 30
_TIME_ERROR_FRACTION = 0.2
_MIN_TOLERANCE_CHANGE = 3.0
# A new mesh costs one more solve than a bisection, so it must reduce the interpolation error by this further factor.
_MIN_ADAPTATION_GAIN = 2.0
# For one solve and for inference: a moving mesh is tried beyond this many time steps, plus some for each breakpoint.
_MAX_STATIONARY_STEP_COUNTS = {False: 300.0, True: 1500.0}
_STEPS_PER_BREAKPOINT = 20
# Its steps cost twice as much, so it must promise to beat the best stationary mesh by this factor. Before bisection it
# has fewer cells by the second. If it does not reduce the error by the third, it is retried at more steps by the last.
_MIN_MOTION_GAIN = 4.0
_MOVING_CELL_RATIO = 2
_MIN_MOVING_CELL_COUNT = 48
_MIN_MOVING_REDUCTION = 2.0
_MOTION_RETRY_FACTOR = 4
# Beyond this many unknowns in a batch, the calls of NumPy no longer dominate its cost.
_BATCH_UNKNOWN_COUNT = 4000
_BATCH_SIZE_RANGE = (4, 16)
_MAX_NODE_COUNT = 10_000
_PROBE_COUNT = 700
# Without sensors the error is often confined to a narrow front, which fewer probes would miss.
_SPACE_TIME_PROBE_COUNT = 3000


class FiniteVolumeSolver(AbstractSolver):
    def __init__(self, scheme: Scheme, resolution: Resolution, max_step_count: float) -> None:
        """Create a level.

        Args:
            scheme: Its mesh before any bisection.
            resolution: That of its own solve.
            max_step_count: If its finer solve takes more time steps, the next level tries a moving mesh.
        """
        self._scheme = scheme
        self._resolution = resolution
        self._finer_resolution = _refine_resolution(resolution)
        self._max_step_count = max_step_count
        self._outputs = scheme.control.outputs

    @classmethod
    def create_initial_solver(
        cls, form: DiscreteForm, values: Values, *, for_inference: bool, is_near_mode: bool
    ) -> FiniteVolumeSolver:
        """Return the first level, on a mesh that is adapted to a few coarse solves.

        A moving mesh suits only values near those for which it was made, so inference has one only if `is_near_mode`.
        """
        outputs = OutputTimes(form.pde_system, values, for_inference=for_inference)
        max_step_count = _MAX_STATIONARY_STEP_COUNTS[for_inference]
        max_step_count += _STEPS_PER_BREAKPOINT * len(form.time.breakpoint_finder(values).edges)
        if not form.can_move_nodes or (for_inference and (form.mesh_parameters or not is_near_mode)):
            max_step_count = np.inf
        count = len(form.pde_system.variables) + len(form.storage_names)
        control = StepControl(np.zeros(count), np.zeros(count, dtype=bool), np.inf, outputs)
        scheme = Scheme(form, create_initial_mesh(form, values, _PILOT_CELL_COUNT), values, control)
        for index in range(_MAX_PILOT_COUNT):
            pilot = cls(scheme, _PILOT_RESOLUTION, max_step_count)
            mean = (
                refine_until_integrable(pilot, lambda level: level.solve(values), cls._bisect_twice).solve(values).mean
            )
            samples = SolutionSamples(mean, outputs)
            mesh = samples.adapt_mesh(_PILOT_CELL_COUNT)
            control = replace(scheme.control, scales=samples.scales)
            tighter_control = _tighten_control(mean, control, _PILOT_RESOLUTION.tolerance)
            if index > 0 and not tighter_control and not _is_worth_adapting(samples, scheme.mesh, mesh):
                break
            scheme = Scheme(form, mesh, values, tighter_control or control)
        tolerance = _PILOT_RESOLUTION.tolerance
        if point_count := form.pde_system.solver_settings.points:
            scheme = Scheme(form, samples.adapt_mesh(point_count / 2), values, scheme.control)
            tolerance *= min(2 * _PILOT_CELL_COUNT / point_count, 1) ** 2
        solver = cls(scheme, _refine_resolution(Resolution(0, tolerance)), max_step_count)
        return solver._refine_until_verifiable(values, is_first=True)

    @property
    def points(self) -> Floats:
        return self._scheme.get_mesh(self._scheme.values, self._resolution.bisection_count).nodes[:, None]

    @property
    def description(self) -> dict[str, str]:
        return {"engine": "finite-volume"}

    @property
    def relative_noise(self) -> float:
        return self._resolution.tolerance

    @property
    def batch_size(self) -> int:
        pde_system = self._scheme.form.pde_system
        if pde_system.functions:
            return 1
        return int(np.clip(_BATCH_UNKNOWN_COUNT // (len(self.points) * len(pde_system.fields)), *_BATCH_SIZE_RANGE))

    def solve(self, values: Values) -> FiniteVolumeField:
        return self._create_field(self._scheme.solve_values(values, self._resolution))

    def solve_batch(self, members: Sequence[Values]) -> list[AbstractField | SolveError]:
        if len(members) == 1:
            return super().solve_batch(members)
        results = self._scheme.solve_batch(members, self._resolution)
        return [result if isinstance(result, SolveError) else self._create_field(result) for result in results]

    def run_finer_solve(self, values: Values) -> FinerSolve:
        field = self.solve(values)
        checks = SolutionChecks(field.finer_mean, self._scheme.control, self._finer_resolution.tolerance)
        checks.require_defined_formulas()
        failure = None
        if growth := checks.detect_growth():
            failure = growth.failure
        elif len(checks.find_skipping_steps()):
            failure = SKIPPED_FEATURE
        return FinerSolve(Difference(field.finer_mean, field.mean), failure, sd_floor_fraction=None)

    def sample_probe_points(self) -> tuple[Floats, Floats]:
        return self._probes

    def create_coarser_solver(self) -> FiniteVolumeSolver:
        count, tolerance = self._resolution
        resolution = Resolution(max(count - 1, 0), tolerance * _TOLERANCE_REDUCTION)
        return FiniteVolumeSolver(self._scheme, resolution, self._max_step_count)

    def create_finer_solver(self, values: Values) -> FiniteVolumeSolver | None:
        pde_system = self._scheme.form.pde_system
        settings = pde_system.solver_settings
        default_limit = max(_MAX_NODE_COUNT / len(pde_system.fields), 3 * (settings.points or 0))
        if 2 * len(self.points) > (settings.max_points or default_limit):
            return None
        return self._create_next_level(values)._refine_until_verifiable(values)

    def _refine_until_verifiable(self, values: Values, *, is_first: bool = False) -> FiniteVolumeSolver:
        """Return this level, or a finer one if a solve that its verification needs fails. Those solves are cached."""

        def integrate(level: FiniteVolumeSolver) -> FiniteVolumeMean:
            if is_first:
                level.create_coarser_solver().solve(values)
            return level.solve(values).finer_mean

        return refine_until_integrable(self, integrate, FiniteVolumeSolver._bisect_twice)

    def _create_next_level(self, values: Values) -> FiniteVolumeSolver:
        scheme = self._scheme
        form = scheme.form
        cell_count = len(self.points)
        field = self.solve(values)
        samples = SolutionSamples(field.finer_mean, self._outputs)
        control = replace(scheme.control, scales=samples.scales)
        tighter_control = _tighten_control(field.finer_mean, control, self._finer_resolution.tolerance)
        control = tighter_control or control
        mesh = samples.adapt_moving_mesh(cell_count) if form.is_moving else samples.adapt_mesh(cell_count)
        max_step_count = self._max_step_count
        if not form.is_moving and len(field.finer_mean.trajectory.times) > max_step_count:
            moving_mesh = samples.adapt_moving_mesh(max(cell_count / _MOVING_CELL_RATIO, _MIN_MOVING_CELL_COUNT))
            if samples.estimate_error(mesh) > _MIN_MOTION_GAIN * samples.estimate_error(moving_mesh):
                if level := self._try_moving_level(Scheme(form.moving_form, moving_mesh, values, control), field):
                    return level
                max_step_count *= _MOTION_RETRY_FACTOR
        tolerance = self._choose_next_tolerance(field)
        if tighter_control or _is_worth_adapting(samples, field.mean.mesh, mesh):
            return FiniteVolumeSolver(Scheme(form, mesh, values, control), Resolution(1, tolerance), max_step_count)
        resolution = Resolution(self._finer_resolution.bisection_count, tolerance)
        return FiniteVolumeSolver(scheme, resolution, max_step_count)

    def _try_moving_level(self, scheme: Scheme, field: FiniteVolumeField) -> FiniteVolumeSolver | None:
        """Return the level of `scheme`, unless a bisection of this one would be as accurate."""
        level = FiniteVolumeSolver(scheme, Resolution(1, self._finer_resolution.tolerance), self._max_step_count)
        try:
            moving_field = level.solve(scheme.values)
            error = level._measure_difference(moving_field.mean, moving_field.finer_mean)
        except SolveError:
            return None
        return level if error < self._measure_difference(field.mean, field.finer_mean) / _MIN_MOVING_REDUCTION else None

    def _bisect_twice(self) -> FiniteVolumeSolver:
        resolution = _refine_resolution(self._finer_resolution)
        return FiniteVolumeSolver(self._scheme, resolution, self._max_step_count)

    def _create_field(self, mean: FiniteVolumeMean) -> FiniteVolumeField:
        return FiniteVolumeField(mean, partial(self._scheme.solve_values, mean.values, self._finer_resolution))

    @cached_property
    def _probes(self) -> tuple[Floats, Floats]:
        """Narrow cells get more points than their width would give them, since that is where the error is."""
        mesh = self._scheme.get_mesh(self._scheme.values, self._resolution.bisection_count)
        count = _PROBE_COUNT if len(self._outputs.times) else _SPACE_TIME_PROBE_COUNT
        cells = np.flatnonzero(np.diff(mesh.knots))
        indices, fractions = np.divmod((np.arange(count) + 0.5) / count * len(cells), 1)
        points, weights = self._outputs.add_weighted_probe_times(np.zeros((count, 1)), np.full(count, 1 / count))
        time_axis = self._scheme.form.time.domain.time_axis
        left, right = mesh.compute_positions(cells[indices.astype(int), None] + np.arange(2), points[:, time_axis]).T
        points[:, 1 - time_axis] = left + fractions * (right - left)
        weights = weights * (np.log(right / left) if mesh.domain.logarithmic[0] else right - left)
        return points, weights / weights.sum()

    def _choose_next_tolerance(self, field: FiniteVolumeField) -> float:
        """Return the tolerance at which the time steps cause a small part of the next level's error."""
        count, tolerance = self._resolution
        finer_tolerance = self._finer_resolution.tolerance
        error = self._measure_difference(field.mean, field.finer_mean)
        if error < _MAX_ERROR_TO_TOLERANCE * tolerance:
            return finer_tolerance
        try:
            looser_mean = self._scheme.solve_values(
                field.mean.values, Resolution(count, tolerance * _TOLERANCE_REDUCTION)
            )
        except SolveError:
            return finer_tolerance
        time_error = self._measure_difference(looser_mean, field.mean) / (_TOLERANCE_REDUCTION - 1)
        balanced_tolerance = finer_tolerance * _TIME_ERROR_FRACTION * error / max(time_error, tolerance)
        # The finer solve is the next level's own if it has the same tolerance.
        if abs(np.log(balanced_tolerance / finer_tolerance)) < np.log(_MIN_TOLERANCE_CHANGE):
            return finer_tolerance
        return float(np.clip(balanced_tolerance, _MIN_TOLERANCE, _PILOT_RESOLUTION.tolerance))

    def _measure_difference(self, first: FiniteVolumeMean, second: FiniteVolumeMean) -> float:
        """Return the RMS difference over the scale, for the variable where that is largest."""
        points, weights = self._probes
        ratios = [0.0]
        for index, variable_index in enumerate(self._scheme.form.time.variable_indices):
            probes = Functionals.from_points(points, index)
            if scale := self._scheme.control.scales[variable_index]:
                ratios.append(float(np.sqrt(weights @ (first(probes) - second(probes)) ** 2) / scale))
        return max(ratios)


def _refine_resolution(resolution: Resolution) -> Resolution:
    return Resolution(resolution.bisection_count + 1, max(resolution.tolerance / _TOLERANCE_REDUCTION, _MIN_TOLERANCE))


def _is_worth_adapting(samples: SolutionSamples, mesh: IntervalMesh, adapted_mesh: IntervalMesh) -> bool:
    return samples.estimate_error(mesh) > _MIN_ADAPTATION_GAIN * samples.estimate_error(adapted_mesh)


def _tighten_control(mean: FiniteVolumeMean, control: StepControl, tolerance: float) -> StepControl | None:
    """Return a control that follows the growth or the narrow features that `mean` missed, or None if it missed none."""
    checks = SolutionChecks(mean, control, tolerance)
    if growth := checks.detect_growth():
        is_relative = control.is_relative.copy()
        is_relative[: len(growth.variables)] |= growth.variables
        return replace(control, is_relative=is_relative, max_step=min(control.max_step, growth.max_step))
    if len(skipping_steps := checks.find_skipping_steps()):
        shorter_step = choose_shorter_step(skipping_steps, tolerance) * float(np.ptp(mean.trajectory.times))
        return replace(control, max_step=min(control.max_step, shorter_step))
    return None
