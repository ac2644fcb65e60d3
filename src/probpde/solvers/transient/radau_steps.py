"""The choice of the steps of a Radau method, and the trajectory that they make up.

The error of a step is estimated by the highest Legendre coefficient of its polynomial, which needs no further solve.
Step sizes are the span over powers of two, so that factorisations can be reused.
"""

import itertools
import math
from abc import ABC, abstractmethod
from functools import cache

import numpy as np
import scipy.sparse
from numpy.polynomial import legendre

from probpde.model.pde.time_events import TimeBreakpoints
from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.step_budget import record_step
from probpde.solvers.transient.failures import IntegrationError
from probpde.solvers.transient.radau_method import RadauMethod, get_radau_method
from probpde.solvers.transient.trajectory import SteppedTrajectory, find_intervals

# A run may take this many steps, plus some for each breakpoint.
_MAX_STEP_COUNT = 5000
_MAX_STEPS_PER_BREAKPOINT = 30
# In powers of two: the most by which one step size exceeds the last, and the most by which a rejection reduces it.
_MAX_DOUBLINGS = 2
_MAX_HALVINGS = 3
# The next step aims at this fraction of the tolerance.
_TARGET_ERROR = 0.7
# A step is lengthened by up to this factor to reach a breakpoint.
_MAX_STRETCH = 1.2
# As fractions of the delay from a jump to the next output. Until the first, only the ends of the steps matter, and
# their error is about the square of the estimate. A step of the second is accepted whatever its error.
_TRANSIENT_FRACTION = 0.25
_MIN_STEP_FRACTION = 1e-7


class AbstractStepper(ABC):
    """The equations of the steps, and the state at the start of the next one."""

    method: RadauMethod

    @abstractmethod
    def restart(self, start: float, stop: float) -> Floats | None:
        """Begin the segment between two jumps. Return its initial state, or None if only M y is known."""

    @abstractmethod
    def compute_stages(self, time: float, step_size: float) -> Floats | None:
        """Return the states at the stages, with shape (stages, unknowns), or None if the step is too long for that."""

    @abstractmethod
    def measure_error(self, error: Floats) -> float:
        """Return the size in tolerances of the latest step's `error`, which has shape (unknowns,)."""

    @abstractmethod
    def accept_step(self, coefficients: Floats, stages: Floats, *, is_transient: bool) -> None:
        """Advance to the last stage. `is_transient` marks the steps just after a jump, which may be inaccurate."""

    @abstractmethod
    def build_trajectory(self, times: Floats, coefficients: Floats) -> PolynomialTrajectory: ...

    @abstractmethod
    def create_error(self, trajectory: PolynomialTrajectory | None, max_step_count: int | None) -> IntegrationError:
        """Return the error for a shortest step that fails, or else for more than `max_step_count` steps."""


class PolynomialTrajectory(SteppedTrajectory):
    """A Legendre series in each step."""

    def __init__(self, times: Floats, coefficients: Floats, tolerance: float, scales: Floats) -> None:
        """`coefficients` has shape (steps, degree + 1, unknowns). The rest is as for `SteppedTrajectory`."""
        self.times = times
        self._coefficients = coefficients
        super().__init__(times, self.compute_states(times), self.compute_states(times, 1), tolerance, scales)

    def compute_states(self, times: Floats, order: int = 0, matrix: scipy.sparse.csr_array | None = None) -> Floats:
        steps, weights = self._compute_weights(times, order)
        step_count, term_count, size = self._coefficients.shape
        coefficients = self._coefficients.reshape(-1, size)
        columns = steps[:, None] * term_count + np.arange(term_count)
        arrays = weights.ravel(), columns.ravel(), term_count * np.arange(len(times) + 1)
        series = scipy.sparse.csr_array(arrays, shape=(len(times), step_count * term_count))
        if matrix is None:
            return series @ coefficients
        unknowns = np.unique(matrix.indices)
        return series @ (matrix[:, unknowns] @ coefficients[:, unknowns].T).T

    def evaluate_rows(self, matrix: scipy.sparse.csr_array, times: Floats, order: int) -> Floats:
        steps, weights = self._compute_weights(times, order)
        entry_rows = np.repeat(np.arange(len(times)), np.diff(matrix.indptr))
        entry_values = np.vecdot(self._coefficients[steps[entry_rows], :, matrix.indices], weights[entry_rows])
        return np.bincount(entry_rows, matrix.data * entry_values, len(times))

    def sample_substeps(self) -> tuple[Floats, Floats]:
        count = self._coefficients.shape[1] - 2
        step_indices = np.arange(count * (len(self.times) - 1) + 1) / count
        times = np.interp(step_indices, np.arange(len(self.times)), self.times)
        return times, self.compute_states(times)

    def find_collocation_times(self, times: Floats) -> tuple[Floats, Floats]:
        steps, step_sizes, fractions = self._locate_times(times)
        nodes = get_radau_method(self._coefficients.shape[1] - 1).nodes
        degree = len(nodes) - 1
        weights = legendre.legvander(2 * fractions - 1, degree) @ np.linalg.inv(
            legendre.legvander(2 * nodes - 1, degree)
        )
        # Measured from the end, so that rounding cannot move the last stage into the next step.
        return self.times[steps + 1, None] - np.outer(step_sizes, 1 - nodes), weights

    def _locate_times(self, times: Floats) -> tuple[Indices, Floats, Floats]:
        """Return the step that contains each time, its size, and the fraction of it that has passed."""
        steps = np.minimum(find_intervals(self.times, times), len(self.times) - 2)
        step_sizes = np.diff(self.times)[steps]
        return steps, step_sizes, np.clip((times - self.times[steps]) / step_sizes, 0, 1)

    def _compute_weights(self, times: Floats, order: int) -> tuple[Indices, Floats]:
        """Return the step that contains each time, and the weights of its coefficients; shape (times, degree + 1)."""
        steps, step_sizes, fractions = self._locate_times(times)
        derivatives = _get_derivative_matrix(self._coefficients.shape[1], order)
        weights = legendre.legvander(2 * fractions - 1, len(derivatives) - 1) @ derivatives
        return steps, weights / step_sizes[:, None] ** order


@cache
def _get_derivative_matrix(term_count: int, order: int) -> Floats:
    """Return the map between the Legendre coefficients, on [0, 1], of a polynomial and of its derivative."""
    return legendre.legder(np.eye(term_count), order, scl=2)


class StepController:
    """Single use: construct it, then call `integrate` once."""

    def __init__(self, stepper: AbstractStepper, breakpoints: TimeBreakpoints, max_step: float) -> None:
        """`max_step` is a fraction of the span."""
        self._stepper = stepper
        self._breakpoints = breakpoints
        self._span = float(np.ptp(breakpoints.edges))
        self._max_step_size = max_step * self._span
        self._max_step_count = _MAX_STEP_COUNT + _MAX_STEPS_PER_BREAKPOINT * len(breakpoints.edges)
        self._times = [float(breakpoints.edges[0])]
        self._coefficients: list[Floats] = []

    def integrate(self, delays: Floats, initial_step: float) -> PolynomialTrajectory:
        """Return the trajectory, or raise `IntegrationError` with the part that was computed.

        Args:
            delays: For the start and for each jump, how soon after it the solution is needed.
            initial_step: The first step size to try after each, as a fraction of its delay.
        """
        edges = self._breakpoints.edges
        segments = itertools.pairwise(np.r_[edges[0], self._breakpoints.jumps, edges[-1]].tolist())
        for (start, stop), delay in zip(segments, delays.tolist(), strict=True):
            self._integrate_segment(edges[(edges >= start) & (edges <= stop)].tolist(), delay, initial_step * delay)
        return self._build_trajectory()

    def _integrate_segment(self, edges: list[float], delay: float, step_size: float) -> None:
        stepper = self._stepper
        method = stepper.method
        start = edges[0]
        state = stepper.restart(start, edges[-1])
        min_step_size = max(_MIN_STEP_FRACTION * delay, 1e3 * math.ulp(max(abs(start), abs(edges[-1]))))
        for edge in edges[1:]:
            while (time := self._times[-1]) < edge:
                nominal_size = self._round_step_size(max(step_size, min_step_size))
                end = edge if time + _MAX_STRETCH * nominal_size >= edge else time + nominal_size
                size = end - time if end == edge else nominal_size
                is_shortest = min(size, nominal_size) <= min_step_size
                record_step()
                stages = stepper.compute_stages(time, size)
                if (stages is None and is_shortest) or len(self._times) > self._max_step_count:
                    trajectory = self._build_trajectory() if self._coefficients else None
                    raise stepper.create_error(trajectory, None if is_shortest else self._max_step_count)
                if stages is None:
                    step_size = min(size, nominal_size) / 2
                    continue
                first_state = method.extrapolation_weights @ stages if state is None else state
                coefficients = method.legendre_matrix @ np.concatenate([first_state[None], stages])
                relaxation = max(_TRANSIENT_FRACTION * delay / (end - start), 1.0) ** 2
                error = stepper.measure_error(coefficients[-1 - (state is None)]) / relaxation
                doublings = math.log2(_TARGET_ERROR / (error + 1e-300)) / method.stage_count
                step_size = size * 2 ** min(max(doublings, -_MAX_HALVINGS), _MAX_DOUBLINGS)
                if error > 1 and not is_shortest:
                    step_size = min(step_size, nominal_size / 2)
                    continue
                # Neither a step that a breakpoint cut short nor an accepted error calls for a shorter one.
                step_size = max(step_size, nominal_size)
                stepper.accept_step(coefficients, stages, is_transient=relaxation > 1)
                state = stages[-1]
                self._times.append(end)
                self._coefficients.append(coefficients)

    def _round_step_size(self, step_size: float) -> float:
        halvings = math.ceil(math.log2(self._span / min(step_size, self._max_step_size)) - 1e-9)
        return math.ldexp(self._span, -halvings)

    def _build_trajectory(self) -> PolynomialTrajectory:
        return self._stepper.build_trajectory(np.array(self._times), np.array(self._coefficients))
