"""Backward differentiation formulas of orders 1 to 5 with variable steps, applied to the variables and the storages.

IDA integrates F(t, y, y') = 0, in which a storage S(y) can enter only as S'(y)·y'. That loses mass at every kink of S,
and its Newton iteration cannot be damped. The history is held as the modified divided differences of Brenan, Campbell
and Petzold: φ_i = ψ_1···ψ_i·y[t_n, …, t_{n−i}], where ψ_i = t_n − t_{n−i}.
"""

import itertools
import math
import operator
from typing import NamedTuple

import numpy as np

from probpde.model.pde.time_events import TimeBreakpoints
from probpde.numerics.arrays import Floats
from probpde.numerics.step_budget import record_step
from probpde.solvers.finite_volume.error_norm import ErrorNorm, StepControl
from probpde.solvers.finite_volume.newton import NewtonSolver
from probpde.solvers.finite_volume.step_equations import StepEquations
from probpde.solvers.finite_volume.trajectory import MAX_ORDER, BdfTrajectory
from probpde.solvers.transient.failures import IntegrationError, Symptom, create_symptom_error

# By order: the largest ratio of successive steps. Higher orders become unstable sooner.
_MAX_STEP_RATIOS = (0.0, 3.0, 2.0, 1.7, 1.45, 1.3)
_MIN_STEP_RATIO = 0.2
_STEP_SAFETY_FACTOR = 0.8
# Another order must promise a step that is longer by this factor.
_ORDER_CHANGE_GAIN = 1.08
_NEWTON_FAILURE_RATIO = 0.3
# A step is stretched by up to this factor to end at a breakpoint.
_MAX_STRETCH = 1.1
# After this many rejections in a row, the error does not fall with the step: an algebraic variable has jumped.
_MAX_REJECTION_COUNT = 5
# The first steps have no error estimate. Their error is about the square of their change, which is limited to this
# multiple of √tolerance. Their length is at most that fraction of the time until the solution is needed.
_FIRST_CHANGE_FACTOR = 0.5
_FIRST_STEP_FACTOR = 2.0
# In units of the tolerance. A step with a larger error ends the use of a plan, until the next jump.
_MAX_PLANNED_ERROR = 2.5
_MAX_EARLY_ALLOWANCE = 30.0
_SCALE_UPDATE_INTERVAL = 4
_MIN_STEP_ULPS = 64
_MIN_STEP_FRACTION = 1e-40
# A run may try this many steps, plus some for each breakpoint, provided that the stored states fit.
_MAX_STEP_COUNT = 15_000
_MAX_STEPS_PER_BREAKPOINT = 150
_MAX_STORED_ENTRIES = 60_000_000

# Row i − 1 gives φ_i after a step: the change of the state, minus the predictor's terms of orders below i.
_UPDATE_SIGNS = -np.tri(MAX_ORDER + 2)
_UPDATE_SIGNS[:, 0] = 1


class PlannedStep(NamedTuple):
    end_time: float
    order: int
    iteration_count: int


type StepPlan = dict[float, PlannedStep]
"""The steps of one integration, by their start times."""


class BdfIntegrator:
    """Single use: construct it, then call `integrate_states` once.

    Attributes:
        steps: Those that it took.
    """

    def __init__(
        self,
        equations: StepEquations,
        breakpoints: TimeBreakpoints,
        control: StepControl,
        tolerance: float,
        plan: StepPlan | None = None,
    ) -> None:
        """It follows any `plan` while the errors allow, which makes the result smooth in the parameters."""
        self.steps: StepPlan = {}
        self._plan = plan or {}
        self._is_on_plan = False
        self._equations = equations
        self._breakpoints = breakpoints
        self._control = control
        self._tolerance = tolerance
        self._time_dependence = equations.form.time
        self._span = float(breakpoints.edges[-1] - breakpoints.edges[0])
        state = equations.initial_state
        equations.update_storages(self._time_dependence.start, state)
        self._norm = ErrorNorm(equations, control, tolerance)
        self._newton = NewtonSolver(equations, self._norm)
        self._times = [float(breakpoints.edges[0])]
        self._states = [state]
        self._orders = [0]
        self._differences = np.zeros((MAX_ORDER + 3, state.size))
        """Row i is φ_i, for i from 1 to the length of `_delays`. Row 0 is workspace."""
        self._delays: list[float] = []
        """ψ."""
        self._order = 1
        self._steps_at_order = 0
        self._step_size = 0.0
        self._forcing_times = (0.0, 0.0)
        self._output_delay = 0.0
        self._is_dissipative = not (equations.form.reacting_variables or equations.form.pde_system.scalars)
        self._remaining_step_count = _MAX_STEP_COUNT + _MAX_STEPS_PER_BREAKPOINT * len(breakpoints.edges)

    @np.errstate(all="ignore")
    def integrate_states(self) -> list[BdfTrajectory]:
        """Return the trajectory of each member of the batch, or raise `IntegrationError`."""
        breakpoints = self._breakpoints
        edges = breakpoints.edges
        if self._time_dependence.initial_values is None:
            self._start_from_steady_state()
        for start, stop in itertools.pairwise(np.r_[edges[0], breakpoints.jumps, edges[-1]].tolist()):
            self._forcing_times = self._time_dependence.shrink_segment(start, stop)
            first_edge, *later_edges = edges[(edges > start) & (edges <= stop)].tolist()
            self._output_delay = self._find_output_delay(start, stop)
            delay = min(self._output_delay, first_edge - start)
            self._step_size = min(_FIRST_STEP_FACTOR * math.sqrt(self._tolerance), 0.1) * delay
            self._is_on_plan = start in self._plan
            self._restart_history(first_edge, (breakpoints.impulses == start).tolist())
            for edge in (first_edge, *later_edges):
                self._advance_to(edge)
        states = np.array(self._states).reshape(len(self._times), len(self._equations.members), -1)
        times, orders = np.array(self._times), np.array(self._orders)
        return [BdfTrajectory(times, states[:, index], orders) for index in range(states.shape[1])]

    def _find_output_delay(self, start: float, stop: float) -> float:
        """Return how soon after `start` the solution is needed."""
        outputs = self._control.outputs
        if not len(outputs.times):
            return min(outputs.find_first_delay(), stop - start)
        return float(outputs.times[outputs.times > start + self._time_dependence.resolution].min(initial=stop)) - start

    def _start_from_steady_state(self) -> None:
        self._equations.event_inputs[0] = 1.0
        time = self._time_dependence.steady_state_time
        self._states = [self._newton.find_steady_state(time, self._states[0], self._span)]
        self._equations.event_inputs[0] = 0.0
        self._norm.set_origin(self._states[0])

    def _restart_history(self, edge: float, has_impulses: list[bool]) -> None:
        """Take two implicit Euler steps. The first makes the algebraic variables consistent, the second gives φ_1."""
        self._take_euler_step(edge, has_impulses)
        if self._times[-1] < edge:
            self._take_euler_step(edge, [False] * len(has_impulses))
            self._orders[-1] = 1
        self._differences[1] = (self._states[-1] - self._states[-2]).ravel() * self._orders[-1]
        self._delays = [self._times[-1] - self._times[-2]]
        self._order = 1
        self._steps_at_order = 0

    def _take_euler_step(self, edge: float, has_impulses: list[bool]) -> None:
        state = self._states[-1]
        max_change = _FIRST_CHANGE_FACTOR * math.sqrt(self._tolerance)
        if any(has_impulses):
            # An impulse is a pulse that lasts one step, in which nothing else should happen.
            self._step_size *= self._tolerance
            max_change = math.inf
        while True:
            time = self._choose_next_time(edge)
            shift = 1 / (time - self._times[-1])
            self._equations.event_inputs[1:] = [shift * has_impulse for has_impulse in has_impulses]
            guess = state.copy()
            self._equations.begin_step([time, self._times[-1]], self._states, guess, state)
            result = self._newton.solve_step(self._clip_time(time), shift, guess, state, has_predictor=False)
            if result is None:
                self._equations.require_finite(self._clip_time(time), state)
                self._norm.update_scales(state)
                self._is_on_plan = False
                self._step_size = _NEWTON_FAILURE_RATIO**2 / shift
                continue
            change = self._norm.measure_change(result - state)
            if change <= max_change * (_MAX_PLANNED_ERROR if self._is_on_plan else 1):
                break
            self._is_on_plan = False
            self._step_size = (0.7 * max_change / change) ** 1.5 / shift
        self._step_size = 1 / shift
        self._equations.event_inputs[1:] = [0.0] * len(has_impulses)
        self._record_step(time, result, 0)

    def _advance_to(self, edge: float) -> None:
        rejection_count = 0
        while self._times[-1] < edge:
            if self._is_on_plan:
                self._order = self._plan[self._times[-1]].order
            if self._order and self._try_step(self._choose_next_time(edge)):
                rejection_count = 0
                continue
            rejection_count += 1
            self._is_on_plan &= self._order == 0
            if rejection_count == _MAX_REJECTION_COUNT or self._order == 0:
                self._restart_history(edge, [False] * len(self._breakpoints.impulses))
                rejection_count = 0

    def _choose_next_time(self, edge: float) -> float:
        time = self._times[-1]
        self._newton.planned_iteration_count = self._plan[time].iteration_count if self._is_on_plan else 0
        if self._is_on_plan:
            return self._plan[time].end_time
        remaining = edge - time
        step_size = min(self._step_size, self._control.max_step)
        record_step()
        self._remaining_step_count -= 1
        if self._remaining_step_count < 0 or len(self._times) * self._states[0].size > _MAX_STORED_ENTRIES:
            raise self._create_error(len(self._times))
        min_step = _MIN_STEP_ULPS * math.ulp(time) + _MIN_STEP_FRACTION * self._span
        if step_size < min_step:
            if len(self._delays) > 1 or step_size < 1e-6 * min_step:
                raise self._create_error()
            step_size = min_step
        if remaining <= _MAX_STRETCH * step_size:
            return edge
        return time + min(step_size, remaining / 2)

    def _try_step(self, time: float) -> bool:
        """Return whether the step to `time` is accepted. In either case, choose the next size and order."""
        order = self._order
        state = self._states[-1]
        step_size = time - self._times[-1]
        count = min(len(self._delays), order + 1)
        delays = [step_size] + [step_size + delay for delay in self._delays[:count]]
        # The predictor is state + Σ β_i·φ_i, and its rate is Σ γ_i·β_i·φ_i.
        betas = list(
            itertools.accumulate(map(operator.truediv, delays, self._delays[:count], strict=False), operator.mul)
        )
        gammas = list(itertools.accumulate([1 / delay for delay in delays[:order]]))
        shift = gammas[-1]
        coefficients = [betas[:order], [beta * (1 - gamma / shift) for beta, gamma in zip(betas, gammas, strict=False)]]
        increments = np.array(coefficients) @ self._differences[1 : order + 1]
        predictor, history = increments.reshape(2, *state.shape) + state
        history = self._equations.begin_step([time, *self._times[: -order - 1 : -1]], self._states, predictor, history)
        result = self._newton.solve_step(self._clip_time(time), shift, predictor, history, has_predictor=True)
        if result is None:
            self._step_size = _NEWTON_FAILURE_RATIO * step_size
            self._set_order(max(order - 1, 1))
            return False

        self._differences[0] = (result - state).ravel()
        differences = (_UPDATE_SIGNS[: count + 1, : count + 1] * [1.0, *betas]) @ self._differences[: count + 1]
        # A step of order k adds the error φ_{k+1}·ψ_1/ψ_{k+1}.
        lowest = max(order - 1, 1)
        norms = self._norm.compute_norms(differences[lowest:].reshape(-1, *state.shape))
        factor = step_size / self._compute_allowance(time)
        errors = {k: norm * factor / delays[k] for k, norm in enumerate(norms, start=lowest)}
        is_accepted = errors[order] <= (_MAX_PLANNED_ERROR if self._is_on_plan else 1)
        if is_accepted:
            self._differences[1 : count + 2] = differences
            self._delays = delays
            self._steps_at_order += 1
            self._record_step(time, result, order)
        self._choose_step(step_size, errors, is_accepted=is_accepted)
        return is_accepted

    def _compute_allowance(self, time: float) -> float:
        """Without reactions, an early error conserves mass, and has spread out by the time of the first output."""
        if not self._is_dissipative:
            return 1.0
        delay = max(time - self._forcing_times[0], self._output_delay / _MAX_EARLY_ALLOWANCE**2)
        return math.sqrt(max(self._output_delay / delay, 1))

    def _choose_step(self, step_size: float, errors: dict[int, float], *, is_accepted: bool) -> None:
        order = self._order
        may_raise = is_accepted and order < MAX_ORDER and self._steps_at_order > 1
        best_order, best_ratio = order, 0.0
        for candidate, error in errors.items():
            ratio = (error + 1e-12) ** (-1 / (candidate + 1)) / (1 if candidate == order else _ORDER_CHANGE_GAIN)
            if ratio > best_ratio and (candidate <= order or may_raise):
                best_order, best_ratio = candidate, ratio
        self._set_order(best_order)
        max_ratio = _MAX_STEP_RATIOS[best_order] if is_accepted else _STEP_SAFETY_FACTOR
        self._step_size = step_size * min(max(_STEP_SAFETY_FACTOR * best_ratio, _MIN_STEP_RATIO), max_ratio)

    def _set_order(self, order: int) -> None:
        if order != self._order:
            self._order = order
            self._steps_at_order = 0

    def _clip_time(self, time: float) -> float:
        return min(max(time, self._forcing_times[0]), self._forcing_times[1])

    def _record_step(self, time: float, state: Floats, order: int) -> None:
        self.steps[self._times[-1]] = PlannedStep(time, order, self._newton.iteration_count)
        self._times.append(time)
        self._states.append(state)
        self._orders.append(order)
        self._equations.accept_step()
        if len(self._times) % _SCALE_UPDATE_INTERVAL == 0:
            self._norm.update_scales(state)

    def _create_error(self, max_step_count: int | None = None) -> IntegrationError:
        """Describe the state of the first member."""
        layout = self._equations.layout
        pde_system = layout.form.pde_system
        points = self._equations.snapshot.knots[:, None]

        def sample_variables(indices: list[int]) -> list[Floats]:
            states = np.array([np.atleast_2d(self._states[index])[0] for index in indices])
            profiles = (states[:, layout.selectors[name]].reshape(len(states), -1) for name in pde_system.variables)
            return [np.broadcast_to(profile, (len(states), len(points))) for profile in profiles]

        symptom = Symptom.from_samples(
            pde_system, np.array(self._times), self._forcing_times[0], points, sample_variables
        )
        return create_symptom_error(symptom, max_step_count)
