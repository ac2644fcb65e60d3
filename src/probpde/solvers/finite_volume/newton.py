"""Newton's method for one implicit time step, and for a steady start."""

import math

import numpy as np

from probpde.errors import SolveError
from probpde.numerics.arrays import Floats
from probpde.solvers.finite_volume.error_norm import ErrorNorm
from probpde.solvers.finite_volume.step_equations import StepEquations
from probpde.solvers.finite_volume.step_limiter import StepLimiter

# In units of the time step's tolerance: the error at which the iteration stops, and a step that needs no rate for that.
_MAX_ERROR = 0.1
_NEGLIGIBLE_STEP = 0.03
# A step that repeats that of other parameter values may have this error, so that it also repeats its iterations.
_MAX_PLANNED_ERROR = 0.5
# One iteration suffices if earlier time steps predict a small second one. Each such step makes the prediction more
# pessimistic by this factor, so that it is soon measured again.
_CURVATURE_GROWTH = 1.5
_CURVATURE_MEMORY = 0.3
_MIN_CURVATURE = 1e-5
# An iteration that contracts more slowly may be cycling over a kink.
_MAX_UNDAMPED_RATE = 0.3
_MAX_ITERATION_COUNT = 10
# Without a predictor, a front enters a degenerate region by one node in each iteration.
_MAX_FIRST_ITERATION_COUNT = 40
_MAX_STEP_HALVINGS = 8
# The limiter costs as much as an iteration, so it stays on only for this many time steps after it was last needed.
_LIMITED_STEP_COUNT = 4

_MAX_PSEUDO_STEP_COUNT = 200
_PSEUDO_STEP_FACTOR = 4.0
# As multiples of the span: the first pseudo-time step, and that after which the steady equations are tried again.
_FIRST_PSEUDO_STEP = 1e-3
_MIN_STEADY_PSEUDO_STEP = 100.0


class NewtonSolver:
    """Attributes:
    iteration_count: That of the last step that converged.
    planned_iteration_count: The caller may set it to the least number for the next step, or to 0.
    """

    def __init__(self, equations: StepEquations, norm: ErrorNorm) -> None:
        self._equations = equations
        self._norm = norm
        self._limiter = StepLimiter(equations)
        self.iteration_count = 0
        self.planned_iteration_count = 0
        self._limited_step_count = 0
        self._curvature = math.inf
        """The norm of the second Newton step over the square of the first."""

    def solve_step(
        self, time: float, shift: float, guess: Floats, history: Floats, *, has_predictor: bool
    ) -> Floats | None:
        """Return the state whose rate is shift·(state − history), or None if the iteration does not converge."""
        form = self._equations.form
        self._limited_step_count -= 1
        if has_predictor and self._limited_step_count < 0 and not form.has_jumps:
            state = self._run_iteration(time, shift, guess, history, has_predictor=True, is_limited=False)
            if state is not None or not form.local_formulas:
                return state
        return self._run_iteration(time, shift, guess, history, has_predictor=has_predictor, is_limited=True)

    def _run_iteration(
        self, time: float, shift: float, guess: Floats, history: Floats, *, has_predictor: bool, is_limited: bool
    ) -> Floats | None:
        max_error = _MAX_PLANNED_ERROR if self.planned_iteration_count else _MAX_ERROR
        state = guess.copy()
        previous_step = None
        previous_norm = math.inf
        halving_count = 0
        for iteration in range(_MAX_ITERATION_COUNT if has_predictor else _MAX_FIRST_ITERATION_COUNT):
            step = self._equations.compute_newton_step(time, shift, state, history)
            norm = self._norm(step)
            if not norm < math.inf and not np.isfinite(step).all():
                halving_count += 1
                if previous_step is None or halving_count > _MAX_STEP_HALVINGS:
                    return None
                previous_step /= 2
                state -= previous_step
                continue
            limited_step = self._limiter.limit_step(time, shift, state, history, step) if is_limited else step
            if not has_predictor:
                # A variable that has just left a uniform state has had no scale.
                self._norm.update_scales(state + limited_step)
                norm = self._norm(step)
                self._curvature = math.inf
            rate = norm / previous_norm
            is_converged = norm <= _NEGLIGIBLE_STEP and (has_predictor or iteration > 0)
            if has_predictor:
                is_converged |= self._estimate_error(iteration, norm, rate) <= max_error
            if limited_step is not step:
                self._limited_step_count = _LIMITED_STEP_COUNT
                is_converged &= self._norm(limited_step - step) <= _MAX_ERROR
            if is_converged and iteration + 1 >= self.planned_iteration_count:
                self.iteration_count = iteration + 1
                state += limited_step
                return state
            if previous_step is not None and rate > _MAX_UNDAMPED_RATE and not is_converged:
                if not is_limited and self._equations.form.local_formulas:
                    return None
                # An unknown that reverses has its root between its last two values, so it bisects them at most.
                is_overshoot = limited_step * previous_step < -0.5 * previous_step * previous_step
                limited_step = np.where(is_overshoot, -0.5 * previous_step, limited_step)
            state += limited_step
            previous_step = limited_step
            previous_norm = norm + 1e-300
        return None

    def _estimate_error(self, iteration: int, norm: float, rate: float) -> float:
        """Return the error that remains after a step of this `norm`, which is `rate` times the last."""
        if iteration == 0:
            self._curvature *= _CURVATURE_GROWTH
            return self._curvature * norm * norm
        if iteration == 1:
            remembered = _CURVATURE_MEMORY * self._curvature if self._curvature < math.inf else 0
            self._curvature = max(rate * rate / (norm + 1e-300), remembered, _MIN_CURVATURE)
        return norm * rate / (1 - rate) if rate < 1 else math.inf

    def find_steady_state(self, time: float, guess: Floats, span: float) -> Floats:
        """Iterate from `guess`. If that fails, approach a stable steady state by ever longer implicit steps."""
        state = guess
        step_size = _FIRST_PSEUDO_STEP * span
        for index in range(_MAX_PSEUDO_STEP_COUNT):
            self._equations.begin_step([self._equations.form.time.start, time - span], [state], state, state)
            if index == 0 or step_size > _MIN_STEADY_PSEUDO_STEP * span:
                steady_state = self.solve_step(time, 0.0, state, state, has_predictor=False)
                if steady_state is not None:
                    return steady_state
            next_state = self.solve_step(time, 1 / step_size, state, state, has_predictor=False)
            if next_state is None:
                step_size /= _PSEUDO_STEP_FACTOR**2
            else:
                state = next_state
                step_size *= _PSEUDO_STEP_FACTOR
        raise SolveError("no steady state was found for the initial condition; if one exists, give it a [guess]")
