"""A transient solution with its error: spatial truncation and time-step errors, propagated by the linearised DAE.

The covariance is that of a few draws of the error, so it has low rank and its cost is proportional to the number of
functionals. The draws are propagated by implicit Euler, on a coarse grid of *error steps*.
"""

from functools import cached_property

import numpy as np
import scipy.sparse

from probpde.model.pde.time_events import TimeBreakpoints
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.functionals import Functionals
from probpde.solvers.protocols import AbstractField
from probpde.solvers.transient.abstract_dae import zero_non_finite
from probpde.solvers.transient.dae import Dae
from probpde.solvers.transient.hyperviscosity import build_hyperviscosity
from probpde.solvers.transient.semidiscretisation import Semidiscretisation
from probpde.solvers.transient.trajectory import AbstractTrajectory, find_intervals

# The error steps are uniform, except that the first is subdivided geometrically into early steps.
_UNIFORM_STEP_COUNT = 24
_MIN_EARLY_STEP_COUNT = 4
_MAX_EARLY_STEP_COUNT = 16
_EARLY_STEP_RATIO = 4.0
# A table of every sensor at every time is computed only if it is at most this many times the values requested.
_MAX_TABLE_OVERHEAD = 10
_DRAW_COUNT = 24
# From this size on, factorisations are expensive: there are fewer draws, and a linearisation serves several steps.
_MIN_LARGE_SIZE = 1500
_LARGE_DRAW_COUNT = 8
_LARGE_RELINEARISATION_PERIOD = 14
_SPEED_SAMPLE_STRIDE = 4


class TransientField(AbstractField):
    """Functionals take points in space and time.

    Attributes:
        early_step_count: The number of error steps before the first uniform one ends.
        middle_step: The index of an error step near the middle of the span.
    """

    def __init__(
        self,
        dae: Dae,
        breakpoints: TimeBreakpoints,
        trajectory: AbstractTrajectory,
        earliest_time: float,
    ) -> None:
        """`earliest_time` is the first at which the error is needed, and sets how short the first error step is."""
        self.discretisation: Semidiscretisation = dae.discretisation
        self.trajectory = trajectory
        self._values: Values = dae.values
        self._offsets = dae.offsets
        self._hyperviscosity = dae.hyperviscosity
        self._span = np.ptp(breakpoints.edges)
        self._initial = dae.initial
        self._dae: Dae | None = dae
        uniform_step = self._span / _UNIFORM_STEP_COUNT
        earliest_delay = earliest_time - breakpoints.edges[0]
        required_count = np.ceil(np.log(uniform_step / earliest_delay) / np.log(_EARLY_STEP_RATIO))
        self.early_step_count = int(np.clip(required_count, _MIN_EARLY_STEP_COUNT, _MAX_EARLY_STEP_COUNT))
        self.middle_step = self.early_step_count + 10

    def evaluate_mean(self, functionals: Functionals) -> Floats:
        times, spatial_parts = self.discretisation.time_dependence.split_by_time_derivative(functionals)
        total = np.zeros(len(times))
        for order, part in spatial_parts.items():
            total += self._evaluate_trajectory(part, times, order) if order else self._evaluate_solution(part, times)
        return functionals.apply_sums(total)

    def evaluate_variance(self, functionals: Functionals) -> Floats:
        factor = self._compute_covariance_factor(functionals)
        return (factor**2).sum(axis=1) + self._compute_interpolation_variance(functionals)

    def evaluate_covariance(self, left: Functionals, right: Functionals) -> Floats:
        factor = self._compute_covariance_factor(left)
        if left is right:
            return factor @ factor.T + np.diag(self._compute_interpolation_variance(left))
        return factor @ self._compute_covariance_factor(right).T

    def estimate_rounding_error(self, functionals: Functionals) -> Floats:
        offsets = self._offsets[list(self.discretisation.time_dependence.variable_indices)]
        return 1e-15 * np.abs(functionals.apply_to_constants(len(offsets))) @ np.abs(offsets)

    @cached_property
    def step_times(self) -> Floats:
        """The initial time, and the end of each error step."""
        early_ends = _EARLY_STEP_RATIO ** np.arange(-self.early_step_count, 0)
        fractions = np.r_[0, early_ends, np.arange(1, _UNIFORM_STEP_COUNT + 1)] / _UNIFORM_STEP_COUNT
        return self.discretisation.time_dependence.start + fractions * self._span

    @cached_property
    def step_states(self) -> Floats:
        """The state at each of `step_times`."""
        return self.trajectory.compute_states(self.step_times)

    @cached_property
    def truncation_sd(self) -> Floats:
        """Shape (error steps, rows): the sd of each row's truncation error."""
        operator = self.discretisation.system.operator
        step_count = len(self.step_times) - 1
        # Each step is sampled twice, at golden-ratio phases, to avoid aliasing with a periodic forcing.
        phases = np.arange(step_count)[:, None] * 0.618 % 1 + np.arange(2)
        sample_times = self.step_times[:-1, None] + np.diff(self.step_times)[:, None] * phases / 2
        first, middle, last = (self.compute_jacobians(step)[0] for step in (1, step_count // 2, step_count))
        magnitudes = np.mean([np.abs(first), np.abs(middle), np.abs(last)], axis=0)
        signs = np.where(middle < 0, -1, 1)
        rows = self.discretisation.to_functionals(zero_non_finite(magnitudes * signs))
        states = self.trajectory.compute_states(sample_times.ravel())[:, : operator.unknown_count]
        variances = operator.compute_truncation_variance(rows, states)
        return np.sqrt(variances.reshape(step_count, 2, -1).mean(axis=1))

    def compute_jacobians(self, step: int) -> tuple[Floats, Floats]:
        """Return the weights of the stiffness and mass matrices just before `step_times[step]`."""
        if self._dae is None:
            self._dae = Dae(self.discretisation, self._values, self._initial)
            self._dae.hyperviscosity = self._hyperviscosity
        with np.errstate(all="ignore"):
            time = float(self.step_times[step] - 1e-9 * np.ptp(self.step_times))
            state = self.step_states[step]
            stiffness, mass = self._dae.compute_jacobians(time, state, 0 * state)
        return zero_non_finite(stiffness), zero_non_finite(mass)

    def estimate_hyperviscosity_excess(self) -> float:
        """Return the hyperviscosity over that which the speeds along this trajectory need, or 1 if there is none."""
        steps = range(self.early_step_count, len(self.step_times), _SPEED_SAMPLE_STRIDE)
        required = build_hyperviscosity(self.discretisation, [self.compute_jacobians(step) for step in steps])
        return float(np.abs(self._hyperviscosity).sum() / np.abs(required).sum()) if required.any() else 1.0

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_dae": None}

    def _evaluate_solution(self, functionals: Functionals, times: Floats) -> Floats:
        """Evaluate spatial `functionals` at `times`, with the offsets, and with the initial conditions at the start."""
        discretisation = self.discretisation
        time_dependence = discretisation.time_dependence
        result = self._evaluate_trajectory(functionals, times, 0)
        result += functionals.apply_to_constants(discretisation.variable_count) @ self._offsets
        if time_dependence.initial_values:
            rows = self._find_initial_condition_rows(functionals, times)
            if len(rows):
                result[rows] = time_dependence.initial_values.apply_functionals(functionals[rows], self._values)
            return result
        rows = np.flatnonzero(times <= time_dependence.start)
        if len(rows):
            # The trajectory starts after any jump of the forcing at the initial time; the steady state is before it.
            change = self._initial.state - self.trajectory.compute_states(np.array([time_dependence.start]))[0]
            result[rows] += discretisation.build_evaluation_matrix(functionals[rows], self._values) @ change
        return result

    def _evaluate_trajectory(self, functionals: Functionals, times: Floats, order: int) -> Floats:
        """A sensor measures one location many times, and then only that location's history is computed."""
        sensors, sensor_indices = functionals.find_unique_rows()
        matrix = self.discretisation.build_evaluation_matrix(sensors, self._values)
        unique_times, time_indices = np.unique(times, return_inverse=True)
        if len(sensors) * len(unique_times) <= _MAX_TABLE_OVERHEAD * len(times):
            return self.trajectory.compute_states(unique_times, order, matrix)[time_indices, sensor_indices]
        if len(sensors) < len(functionals):
            matrix = matrix[sensor_indices]
        return self.trajectory.evaluate_rows(matrix, times, order)

    @cached_property
    def _error_draws(self) -> Floats:
        """Shape (step times, state, draws). Implicit Euler suffices, since verification sets their magnitude."""
        discretisation = self.discretisation
        is_large = discretisation.size >= _MIN_LARGE_SIZE
        is_time_invariant = all(group.form.is_linear_time_invariant for group in discretisation.groups)
        draw_count = _LARGE_DRAW_COUNT if is_large else _DRAW_COUNT
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (2, discretisation.size, draw_count))
        truncation_signs, stepping_signs = signs / np.sqrt(draw_count)
        variables = discretisation.state_variables
        ranges = np.array(
            [
                np.abs(self.step_states[:, variables == index]).max(initial=0)
                for index in range(discretisation.variable_count + 1)
            ]
        )
        stepping_errors = (self.trajectory.tolerance * ranges[variables])[:, None] * stepping_signs

        step_sizes = np.diff(self.step_times)
        first_step = 1
        if is_large:
            # One uniform step replaces the early ones, each of which would need its own factorisation.
            first_step = self.early_step_count + 1
            step_sizes[:first_step] = step_sizes[-1]
        # The first step samples the initial jump itself. That residual lasts for the smallest cell's time scale only,
        # and held for a whole step it would dominate the error of the earliest measurements.
        first_sample = int(self.early_step_count > _MIN_EARLY_STEP_COUNT)
        draws = np.zeros((len(self.step_times), discretisation.size, draw_count))
        for step in range(first_step, len(self.step_times)):
            step_size = step_sizes[step - 1]
            is_new_step_size = step == first_step or abs(step_size / step_sizes[step - 2] - 1) > 1e-3
            is_linearisation_due = not is_large or step % _LARGE_RELINEARISATION_PERIOD == 0
            if is_new_step_size or (is_linearisation_due and not is_time_invariant):
                stiffness, mass = self.compute_jacobians(step)
                factors = discretisation.factorise_matrix(discretisation.assemble_matrix(stiffness + mass / step_size))
                scaled_mass = discretisation.assemble_matrix(mass / step_size)
            truncation_errors = self.truncation_sd[max(step - 1, first_sample)][:, None] * truncation_signs
            draws[step] = factors.solve(scaled_mass @ (draws[step - 1] + stepping_errors) + truncation_errors)
        draws[1:first_step] = draws[first_step]
        return draws

    def _compute_covariance_factor(self, functionals: Functionals) -> Floats:
        """Return `functionals` applied to the error draws, with shape (functionals, draws)."""
        times, spatial_parts = self.discretisation.time_dependence.split_by_time_derivative(functionals)
        _, state_size, draw_count = self._error_draws.shape
        draws = self._error_draws.reshape(-1, draw_count)
        steps = np.minimum(find_intervals(self.step_times, times), len(self.step_times) - 2)
        step_sizes = np.diff(self.step_times)[steps, None]
        factor = np.zeros((len(times), draw_count))
        for order, part in spatial_parts.items():
            sensors, sensor_indices = part.find_unique_rows()
            matrix = self.discretisation.system.operator.build_matrix(sensors)[sensor_indices]
            # Each row applies to the draws of one step, so its columns are shifted to that step's block.
            columns = matrix.indices + np.repeat(steps, np.diff(matrix.indptr)) * state_size
            shape = len(steps), len(draws) - state_size
            shifted_matrix = scipy.sparse.csr_array((matrix.data, columns, matrix.indptr), shape=shape)
            at_start = shifted_matrix @ draws[:-state_size]
            at_end = shifted_matrix @ draws[state_size:]
            if order:
                factor += (np.abs(at_end - at_start) + np.abs(at_end) / 4) / step_sizes**order
            else:
                step_fractions = (times - self.step_times[steps])[:, None] / step_sizes
                factor += at_start + step_fractions * (at_end - at_start)
        return functionals.apply_sums(factor)

    def _compute_interpolation_variance(self, functionals: Functionals) -> Floats:
        """Return the variance of the error in evaluating the solution between the nodes."""
        times, spatial_parts = self.discretisation.time_dependence.split_by_time_derivative(functionals)
        if 0 not in spatial_parts:
            return np.zeros(len(functionals))
        part = spatial_parts[0]
        operator = self.discretisation.system.operator
        steps = np.clip(np.searchsorted(self.step_times, times), 1, len(self.step_times) - 1)
        sensors, sensor_indices = part.find_unique_rows()
        states = self.step_states[:, : operator.unknown_count]
        if len(sensors) * len(states) < len(times):
            variance = operator.compute_truncation_variance(sensors, states)[steps, sensor_indices]
        else:
            variance = operator.compute_truncation_variance(part, states, steps)
        variance[self._find_initial_condition_rows(part, times)] = 0
        return variance if functionals.sums is None else functionals.sums.power(2) @ variance

    def _find_initial_condition_rows(self, functionals: Functionals, times: Floats) -> Indices:
        """Return the rows at the initial time that involve only variables with an explicit initial condition."""
        time_dependence = self.discretisation.time_dependence
        initial = time_dependence.initial_values
        is_given = [initial is not None and term.field in initial.expressions for term in functionals.terms]
        uses_other_variables = functionals.weights[:, ~np.array(is_given, dtype=bool)].any(axis=1)
        return np.flatnonzero((times <= time_dependence.start) & ~uses_other_variables)
