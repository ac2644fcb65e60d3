"""One run of a Radau method on the DAE of undamped waves on an interval.

The eigenvalues of advection and dispersion lie near the imaginary axis, where IDA's formulas above second order are
unstable, so that its steps shrink with the cube of the node spacing for a third derivative.
"""

import numpy as np
from numpy.polynomial import legendre

from probpde.model.pde.time_events import TimeBreakpoints
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats
from probpde.solvers.transient.abstract_dae import AbstractDae
from probpde.solvers.transient.constraints import find_consistent_state
from probpde.solvers.transient.failures import IntegrationError, create_integration_error
from probpde.solvers.transient.radau_method import StageSolver, StageSystem, get_radau_method
from probpde.solvers.transient.radau_steps import AbstractStepper, PolynomialTrajectory, StepController

_STAGE_COUNT = 5
# The estimate is the last term of a step's polynomial. Its error is the next term between the ends of the steps, and
# about its square at them, so that unlike IDA's it does not accumulate.
_ESTIMATE_TO_ERROR_RATIO = 30.0
_MAX_ITERATION_COUNT = 14
# In tolerances: the error that the iteration may leave.
_ITERATION_TOLERANCE = 0.3
# Of successive corrections. Above the first ratio the next step gets a new Jacobian, and above the second this does.
_MAX_REUSED_CONTRACTION = 0.15
_MAX_CONTRACTION = 0.8
# As a fraction of the span, the first step after a jump; and as a fraction of that, where shorter steps end the run.
_INITIAL_STEP = 1e-3
_SHORTEST_DELAY = 1e-3


def has_undamped_waves(pde_system: PdeSystem) -> bool:
    """Whether, on an interval, the highest derivative in a field's evolution is not one that diffuses it."""
    assert pde_system.time is not None
    if pde_system.domain.dimension > 1 or any(features.has_jumps for features in pde_system.nonlinear_features):
        return False
    for form in (pde_system.time.dae_forms[equation] for equation in pde_system.equations):
        order = max((term.orders[0] for term in form.terms), default=0)
        highest_fields = {term.field for term in form.terms if term.orders[0] == order}
        is_diffusive = order % 2 == 0 and not highest_fields.isdisjoint(rate.field for rate in form.rates)
        if form.rates and order and not is_diffusive:
            return True
    return False


class RadauIntegrator(AbstractStepper):
    """Single use: construct it, then call `integrate` once. The arguments are those of `IdaIntegrator`."""

    def __init__(
        self, dae: AbstractDae, breakpoints: TimeBreakpoints, tolerance: float, scales: Floats, max_step: float
    ) -> None:
        self._dae = dae
        self._breakpoints = breakpoints
        self._tolerance = tolerance
        self._scales = scales
        self._max_step = max_step
        self._system = StageSystem(get_radau_method(_STAGE_COUNT), dae.pattern, dae.get_band_ordering())
        self.method = self._system.method
        self._absolute_tolerances = tolerance * scales[dae.state_variables] * dae.compute_tolerance_factors()
        self._weights = 1 / self._absolute_tolerances
        self._state: Floats | None = None
        self._restart_time = 0.0
        self._time_limits = 0.0, 0.0
        self._step_size = 0.0
        self._last_step: tuple[float, Floats] | None = None
        """Its size and its Legendre coefficients."""
        self._factors: tuple[float, StageSolver] | None = None
        """With the step size that they are for."""

    def integrate(self) -> PolynomialTrajectory:
        """Return the trajectory, or raise `IntegrationError` with the part that was computed."""
        breakpoints = self._breakpoints
        delays = np.full(len(breakpoints.jumps) + 1, _SHORTEST_DELAY * np.ptp(breakpoints.edges))
        return StepController(self, breakpoints, self._max_step).integrate(delays, _INITIAL_STEP / _SHORTEST_DELAY)

    def restart(self, start: float, stop: float) -> Floats:
        dae = self._dae
        assert dae.pde_system.time is not None
        self._restart_time = start
        self._time_limits = dae.pde_system.time.shrink_segment(start, stop)
        has_impulse = (self._breakpoints.impulses == start).any()
        strengths = dae.compute_impulse_strengths(self._breakpoints, start) if has_impulse else None
        self._state, _ = find_consistent_state(dae, self._time_limits[0], self._state, strengths)
        self._last_step = self._factors = None
        return self._state

    def compute_stages(self, time: float, step_size: float) -> Floats | None:
        times = np.clip(time + step_size * self.method.nodes, *self._time_limits).tolist()
        self._step_size = step_size
        stages = self._predict_stages()
        if self._factors and self._factors[0] == step_size:
            result = self._iterate_stages(times, stages, self._factors[1])
            if result is not None:
                return result
        middle = _STAGE_COUNT // 2
        rates = self._compute_rates(stages)
        jacobians = self._dae.compute_jacobian_entries(times[middle], stages[middle], rates[middle])
        self._factors = step_size, self._system.factorise_uniform(*jacobians, step_size)
        return self._iterate_stages(times, stages, self._factors[1])

    def measure_error(self, error: Floats) -> float:
        return self._compute_norm(error) / _ESTIMATE_TO_ERROR_RATIO

    def accept_step(self, coefficients: Floats, stages: Floats, *, is_transient: bool) -> None:
        self._state = stages[-1]
        self._last_step = self._step_size, coefficients
        self._weights = 1 / (self._absolute_tolerances + self._tolerance * np.abs(stages[-1]))

    def build_trajectory(self, times: Floats, coefficients: Floats) -> PolynomialTrajectory:
        return PolynomialTrajectory(times, coefficients, self._tolerance, np.tile(self._scales, (len(times), 1)))

    def create_error(self, trajectory: PolynomialTrajectory | None, max_step_count: int | None) -> IntegrationError:
        return create_integration_error(self._dae, trajectory, self._restart_time, max_step_count)

    def _compute_norm(self, errors: Floats) -> float:
        """In tolerances: the RMS of the worst variable, since that of the whole state would hide a scalar's error."""
        variables = self._dae.state_variables
        squares = np.mean(np.atleast_2d(errors * self._weights) ** 2, axis=0)
        mean_squares = np.bincount(variables, squares) / np.maximum(np.bincount(variables), 1)
        return float(mean_squares.max()) ** 0.5

    def _predict_stages(self) -> Floats:
        """Extrapolate the last step, unless this one is longer."""
        assert self._state is not None
        if self._last_step is None or self._step_size > self._last_step[0]:
            return np.tile(self._state, (_STAGE_COUNT, 1))
        last_size, coefficients = self._last_step
        arguments = 1 + 2 * self.method.nodes * self._step_size / last_size
        return legendre.legvander(arguments, _STAGE_COUNT) @ coefficients

    def _compute_rates(self, stages: Floats) -> Floats:
        assert self._state is not None
        return self.method.rate_matrix @ (stages - self._state) / self._step_size

    def _iterate_stages(self, times: list[float], stages: Floats, solve_stages: StageSolver) -> Floats | None:
        """Return the limit of the simplified Newton iteration, or None if it converges too slowly."""
        last_size = np.inf
        for iteration in range(_MAX_ITERATION_COUNT):
            residuals = map(self._dae.compute_residual, times, stages, self._compute_rates(stages), strict=True)
            correction = solve_stages(np.array(list(residuals)))
            stages = stages - correction
            size = self._compute_norm(correction)
            contraction = size / last_size
            if not contraction < _MAX_CONTRACTION:
                return stages if size < _ITERATION_TOLERANCE else None
            if size * (contraction / (1 - contraction) if iteration else 1) < _ITERATION_TOLERANCE:
                if contraction > _MAX_REUSED_CONTRACTION:
                    self._factors = None
                return stages
            last_size = size
        return None
