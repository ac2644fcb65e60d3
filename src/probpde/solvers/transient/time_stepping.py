"""Time stepping for problems that are nonlinear or have time-dependent coefficients.

IDA is rerun until its tolerances suit the solution's range, no step skips a narrow feature, and no growth is hidden.
"""

import contextlib

import numpy as np

from probpde.errors import SolveError
from probpde.model.formulas.forms import bind_coordinates
from probpde.model.pde.time_events import TimeBreakpoints
from probpde.numerics.arrays import Floats
from probpde.solvers.transient.abstract_dae import AbstractDae, list_impulse_times, zero_non_finite
from probpde.solvers.transient.constraints import ConstraintSolver
from probpde.solvers.transient.failures import IntegrationError
from probpde.solvers.transient.growth import HiddenGrowth, detect_hidden_growth
from probpde.solvers.transient.ida_integrator import IdaIntegrator
from probpde.solvers.transient.radau_integrator import RadauIntegrator, has_undamped_waves
from probpde.solvers.transient.skipped_features import (
    choose_point_stride,
    choose_shorter_step,
    find_steps_over_features,
)
from probpde.solvers.transient.trajectory import SteppedTrajectory

MIN_TOLERANCE = 1e-11
"""A tighter tolerance meets the rounding error of the residual."""

# With more output times than this, the tolerance is tightened further.
_REFERENCE_OUTPUT_COUNT = 200
_MAX_RUN_COUNT = 5
# If a variable's range is below this fraction of its assumed scale, its tolerance was too loose and the run is
# repeated; unless it is below the second fraction, where the variable counts as constant.
_MIN_RANGE_FRACTION = 0.1
_NEGLIGIBLE_RANGE_FRACTION = 1e-10
# The ranges are estimated from one implicit step of the span divided by this.
_RANGE_STEPS_PER_SPAN = 10


def tighten_tolerance(tolerance: float, output_count: int) -> float:
    """The steps change with the parameters, which adds noise to the likelihood that grows as √`output_count`."""
    reduction = max(1, output_count / _REFERENCE_OUTPUT_COUNT) ** 0.5
    return max(tolerance / reduction, MIN_TOLERANCE)


def integrate_by_steps[DaeType: AbstractDae](
    dae: DaeType, breakpoints: TimeBreakpoints, tolerance: float
) -> tuple[DaeType, SteppedTrajectory]:
    """Return the trajectory, after the DAE that it refers to, whose offsets may have changed.

    Variables that grow from below the tolerance are integrated again, to a tolerance relative to their current size.
    """
    try:
        trajectory = _integrate_with_reruns(dae, breakpoints, tolerance)
    except IntegrationError as error:
        # An amplified error of the wrong sign can blow up where the solution does not.
        growth = detect_hidden_growth(dae, breakpoints, error.trajectory) if error.trajectory else None
        if growth is None:
            raise
        return _follow_growth(dae, breakpoints, tolerance, growth)
    if growth := detect_hidden_growth(dae, breakpoints, trajectory):
        with contextlib.suppress(SolveError):
            return _follow_growth(dae, breakpoints, tolerance, growth)
        trajectory.failure = growth.failure
    return dae, trajectory


def _follow_growth[DaeType: AbstractDae](
    dae: DaeType, breakpoints: TimeBreakpoints, tolerance: float, growth: HiddenGrowth
) -> tuple[DaeType, SteppedTrajectory]:
    dae = dae.with_zero_offsets(growth.variables)
    trajectory = _integrate_with_reruns(dae, breakpoints, tolerance, growth)
    if remaining_growth := detect_hidden_growth(dae, breakpoints, trajectory):
        trajectory.failure = remaining_growth.failure
    return dae, trajectory


def _integrate_with_reruns(
    dae: AbstractDae, breakpoints: TimeBreakpoints, tolerance: float, growth: HiddenGrowth | None = None
) -> SteppedTrajectory:
    """The tolerance is relative to an estimate of each range. A poor one, or a skipped feature, needs another run."""
    scales = _estimate_ranges(dae, breakpoints)
    is_variable = np.arange(len(scales)) < len(dae.offsets)
    # IDA's error estimate does not hold across a jump that a field triggers, so only short steps limit that error.
    has_state_jumps = any(features.has_jumps for features in dae.pde_system.nonlinear_features)
    max_step = np.sqrt(tolerance) if has_state_jumps else 1.0
    is_relative = None
    if growth:
        max_step = min(max_step, growth.max_step / np.ptp(breakpoints.edges))
        is_relative = growth.variables
    uses_radau = growth is None and has_undamped_waves(dae.pde_system)
    for _ in range(_MAX_RUN_COUNT):
        if uses_radau:
            trajectory: SteppedTrajectory = RadauIntegrator(dae, breakpoints, tolerance, scales, max_step).integrate()
        else:
            trajectory = IdaIntegrator(dae, breakpoints, tolerance, scales, max_step, is_relative).integrate()
        ranges = dae.compute_variable_maxima(trajectory.states).max(axis=0)
        is_loose = (ranges < _MIN_RANGE_FRACTION * scales) & (ranges > _NEGLIGIBLE_RANGE_FRACTION * scales)
        is_loose &= is_variable
        scales = np.where(is_loose, ranges, scales)
        skipping_steps = _find_steps_over_features(dae, trajectory)
        if len(skipping_steps):
            # The stages of a Radau step sample a feature within it, so its size need not follow the tolerance.
            max_step = min(max_step, choose_shorter_step(skipping_steps, 1.0 if uses_radau else tolerance))
        elif not is_loose.any():
            return trajectory
    if len(skipping_steps):
        raise SolveError(
            f"the time steps skip a narrow peak in a function of the solution, even after {_MAX_RUN_COUNT} runs with "
            "shorter steps; widen the peak"
        )
    return trajectory


def _find_steps_over_features(dae: AbstractDae, trajectory: SteppedTrajectory) -> Floats:
    pde_system = dae.pde_system
    assert pde_system.time is not None
    times, states = trajectory.sample_substeps()
    stride = choose_point_stride(len(dae.sample_points), len(times))
    inputs = {
        **pde_system.time.build_steady_inputs(dae.values, 0),
        **bind_coordinates(pde_system.domain.coordinates, dae.sample_points[::stride]),
    }
    substeps_per_step = (len(times) - 1) / max(len(trajectory.times) - 1, 1)
    return substeps_per_step * find_steps_over_features(
        pde_system.nonlinear_features,
        times,
        lambda variable_index: dae.sample_variable(states, variable_index, stride),
        inputs,
        trajectory.tolerance,
    )


def _estimate_ranges(dae: AbstractDae, breakpoints: TimeBreakpoints) -> Floats:
    """Estimate each variable's range from the initial state, and from one long implicit step under sampled forcing.

    Returns:
        Shape (variables + 1,), positive.
    """
    edges = breakpoints.edges
    span = edges[-1] - edges[0]
    shift = _RANGE_STEPS_PER_SPAN / span
    midpoints = (edges[1:] + edges[:-1]) / 2
    constraints = ConstraintSolver(dae, float(midpoints[0]), dae.initial_state)

    sampled = np.unique(np.linspace(0, len(midpoints) - 1, 24).astype(int))
    fixed_times = edges[0] + span * np.array([0.23, 0.61, 0.97])
    times = np.r_[midpoints[sampled], fixed_times].tolist()
    zero_rate = np.zeros(dae.size)
    residuals = zero_non_finite([dae.compute_residual(time, dae.initial_state, zero_rate) for time in times])
    # The forcing in a short interval acts for only a fraction of the step.
    step_fractions = np.diff(edges)[sampled] * len(midpoints) / len(sampled) / span * _RANGE_STEPS_PER_SPAN
    weights = np.r_[np.minimum(step_fractions, 1), np.ones(len(fixed_times))]
    impulses = [shift * dae.compute_impulse_strengths(breakpoints, time) for time in list_impulse_times(breakpoints)]
    increments = residuals * weights[:, None]
    rhs = np.vstack([increments, *impulses]).T
    changes = dae.factorise_matrix(constraints.build_shifted_matrix(shift)).solve(rhs)

    change_maxima = dae.compute_variable_maxima(changes.T).max(axis=0)
    ranges = np.fmax(change_maxima, dae.compute_variable_maxima(dae.initial_state))
    # A field that only other fields will drive has no range yet. An overestimate is cheap, and is corrected.
    default_range = max(ranges.max(), np.abs(dae.offsets).max()) or 1.0
    return np.where(ranges > 0, ranges, default_range) + 1e-8 * np.abs(np.r_[dae.offsets, 0])
