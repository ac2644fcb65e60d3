"""Damped Newton's method on any engine's discrete equations, with deflation of the solutions already known.

All norms are of the fields' values, never of residuals, so the method is invariant to the scaling of the equations
(Deuflhard). Step sizes and distances below are in a `StateMetric`, and so relative to each field's sd.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probpde.errors import SolveError
from probpde.numerics.arrays import Floats
from probpde.solvers.discrete_equations import (
    NOT_CONVERGED,
    AbstractDiscreteEquations,
    AbstractLinearisation,
    NewtonSolution,
)
from probpde.solvers.scaling import VariableScales

# Limits on linearisations with and without damping, on deflated steps, and on chord steps with one factorisation.
_MAX_DAMPED_STEPS = 50
_MAX_UNDAMPED_STEPS = 8
MAX_DEFLATED_STEPS = 10
_MAX_CHORD_STEPS = 14

# The iteration has converged at a step below the first size; or below the second, if steps no longer shrink.
_STEP_TOLERANCE = 1e-10
_STALLED_STEP_TOLERANCE = 100 * _STEP_TOLERANCE
# Steps that stop shrinking below this size are rounding error.
_MAX_ROUNDING_STEP = 1e-5
# A chord step that is a larger fraction of the last one does not repay the reuse of the factorisation.
_MAX_CHORD_CONTRACTION = 0.3

# The iteration fails if the damping factor, or the damped step, falls below this.
_MIN_DAMPING = 1e-12
# Bounds on the factor by which one rejected trial reduces the damping factor.
_MIN_DAMPING_RATIO = 0.1
_MAX_DAMPING_RATIO = 0.5
# Damping factors that keep falling below this are approaching a singular Jacobian. So many of them are tolerated.
_STALLED_DAMPING = 0.03
_MAX_STALLED_STEPS = 2

# While deflation multiplies the step by a factor in this range, it is ignored in favour of a damped step.
_MIN_IGNORED_DEFLATION = 0.6
_MAX_IGNORED_DEFLATION = 1.6
# The fractions of a deflated step that are tried, until the formulas are defined at its end.
_DEFLATED_STEP_FRACTIONS = (1, 0.5, 0.2, 0.05)

# The global engine's solution shifts with each linearisation by as much as its error, and so may never meet the
# relinearisation tolerance. It is accepted after more than this many shifts below this size.
_MAX_SMALL_SHIFTS = 3
_MAX_SMALL_SHIFT = 0.3
# Two solutions of the same discrete equations are one if they are closer than this.
_MAX_DUPLICATE_DISTANCE = 1e-4
# An exact zero is never reached, and any remainder would be taken for a solution in small units. So a variable that has
# fallen to this fraction of its largest size is set to zero.
_ZERO_FRACTION = 1e-12

# Of each variable's extreme value: the constant that `shift_state` adds.
_SHIFT_FRACTION = 0.5

# Floors on the scale of a variable whose sd is zero but for rounding: a fraction of its own mean; for a field, a
# fraction of the largest field's scale; for a scalar, a larger fraction of its own mean.
_MEAN_FRACTION = 1e-5
_LARGEST_FIELD_FRACTION = 1e-4
_SCALAR_MEAN_FRACTION = 0.1


def compute_variation_scales(
    variable_scales: VariableScales, samples: Sequence[Floats], min_scales: Floats | float = 0.0
) -> Floats:
    """Return how much each variable varies within and between `samples`, each of shape (points, variables)."""
    values = np.array(samples)
    is_field = np.arange(len(variable_scales)) < variable_scales.field_count
    with np.errstate(all="ignore"):
        means = values.mean(axis=1)
        magnitudes = np.abs(means).max(axis=0)
        scales = values.std(axis=1).max(axis=0) + np.ptp(means, axis=0) + _MEAN_FRACTION * magnitudes
        largest = np.max((scales / variable_scales.sizes)[is_field]) * variable_scales.sizes
        field_floors = _LARGEST_FIELD_FRACTION * largest
        scalar_floors = np.maximum(largest, _SCALAR_MEAN_FRACTION * magnitudes)
        relative_floors = np.where(is_field, field_floors, scalar_floors)
        floors = np.maximum(min_scales, relative_floors)
        return np.maximum(scales, floors) + 1e-150


@dataclass(frozen=True)
class StateMetric:
    """The RMS norm of the samples of a change of state, with each variable divided by its scale."""

    equations: AbstractDiscreteEquations
    scales: Floats

    @classmethod
    def from_states(
        cls,
        equations: AbstractDiscreteEquations,
        variable_scales: VariableScales,
        *states: Floats,
        min_scales: Floats | float = 0.0,
    ) -> StateMetric:
        """Return the metric whose scales are the variables' variations in `states`."""
        samples = [equations.sample_state(state) for state in states]
        return cls(equations, compute_variation_scales(variable_scales, samples, min_scales))

    def __call__(self, change: Floats) -> float:
        return float(np.sqrt(self.compute_inner_product(change, change)))

    def compute_inner_product(self, first: Floats, second: Floats) -> float:
        with np.errstate(all="ignore"):
            scaled_first = self.equations.sample_state(first) / self.scales
            scaled_second = scaled_first if second is first else self.equations.sample_state(second) / self.scales
            return float(np.nan_to_num((scaled_first * scaled_second).mean(), nan=np.inf, posinf=np.inf))


def solve_newton(
    linearisation: AbstractLinearisation,
    variable_scales: VariableScales,
    deflated_states: Sequence[Floats] = (),
    *,
    use_damping: bool = True,
    max_deflated_steps: int = MAX_DEFLATED_STEPS,
) -> NewtonSolution:
    """Run Newton's method.

    Args:
        linearisation: The equations, linearised at the starting state.
        variable_scales: The characteristic sizes of the variables.
        deflated_states: Known solutions to avoid.
        use_damping: If false, the method fails as soon as a full step is rejected.
        max_deflated_steps: It fails after this many steps that deflation has altered.

    Raises:
        SolveError: If it does not converge, or converges to one of `deflated_states`.
    """
    equations = linearisation.equations
    largest_sizes = np.zeros(len(variable_scales))
    small_shift_count = deflated_step_count = stalled_step_count = 0
    damping = 0.0
    for _ in range(_MAX_DAMPED_STEPS if use_damping else _MAX_UNDAMPED_STEPS):
        start = linearisation.state
        step = linearisation.target.state - start
        metric = StateMetric.from_states(equations, variable_scales, start, linearisation.target.state)
        # Deflation cannot alter a converged target, and only the test for a known solution remains.
        avoided_states = () if linearisation.is_converged else deflated_states
        deflation = _compute_deflation_factor(equations, start, step, avoided_states, variable_scales)
        if _MIN_IGNORED_DEFLATION < deflation < _MAX_IGNORED_DEFLATION:
            last_damping = damping
            state, solution, damping = _take_damped_step(linearisation, metric, use_damping=use_damping)
            stalled_step_count += damping < min(last_damping, _STALLED_DAMPING)
            if stalled_step_count > _MAX_STALLED_STEPS:
                break
        else:
            deflated_step_count += 1
            if deflated_step_count > max_deflated_steps:
                break
            state = _take_defined_step(equations, start, step * deflation / max(1, abs(deflation) * metric(step)))
            solution = None
        if solution:
            shift = metric(solution.state - start)
            small_shift_count += shift < _MAX_SMALL_SHIFT
            if shift < equations.relinearisation_tolerance or small_shift_count > _MAX_SMALL_SHIFTS:
                if any(
                    is_same_solution(equations, solution.state, other, variable_scales) for other in deflated_states
                ):
                    break
                return solution
        largest_sizes = np.maximum(largest_sizes, np.abs(equations.sample_state(start)).max(axis=0))
        is_zero = np.abs(equations.sample_state(state)).max(axis=0) < _ZERO_FRACTION * largest_sizes
        largest_sizes[is_zero] = 0
        linearisation = equations.linearise(state * ~is_zero[equations.state_variables])
    raise SolveError(NOT_CONVERGED)


def solve_by_chord_steps(linearisation: AbstractLinearisation, metric: StateMetric) -> NewtonSolution | None:
    """Return the solution that one Jacobian leads to, or None unless every step is much shorter than the last.

    Anderson's acceleration makes up for a Jacobian from other parameter values: each iterate is the combination of
    the earlier targets whose steps have the smallest combination.
    """
    state = linearisation.state
    solution = linearisation.target
    targets = []
    steps = []
    last_step_size = np.inf
    for _ in range(_MAX_CHORD_STEPS):
        step_size = metric(solution.state - state)
        if step_size < _STEP_TOLERANCE:
            return solution
        if step_size > _MAX_CHORD_CONTRACTION * last_step_size:
            return solution if step_size < _STALLED_STEP_TOLERANCE else None
        last_step_size = step_size
        targets.append(solution.state)
        steps.append((metric.equations.sample_state(solution.state - state) / metric.scales).ravel())
        weights = np.linalg.lstsq(np.diff(steps, axis=0).T, steps[-1])[0]
        state = solution.state - np.tensordot(weights, np.diff(targets, axis=0), axes=1)
        solution = linearisation.take_chord_step(state)
    return None


def shift_state(equations: AbstractDiscreteEquations, state: Floats) -> Floats:
    """Return `state` moved towards its extreme values, and so away from one at which a diffusivity vanishes."""
    samples = equations.sample_state(state)
    shifts = _SHIFT_FRACTION * np.take_along_axis(samples, np.abs(samples).argmax(axis=0)[None], axis=0)[0]
    return state + equations.project_function(lambda functionals: functionals.apply_to_constants(len(shifts)) @ shifts)


def compute_distance(
    equations: AbstractDiscreteEquations, first: Floats, second: Floats, variable_scales: VariableScales
) -> float:
    """Return the relative distance between two states."""
    return StateMetric.from_states(equations, variable_scales, first, second)(first - second)


def is_same_solution(
    equations: AbstractDiscreteEquations, first: Floats, second: Floats, variable_scales: VariableScales
) -> bool:
    """Whether two solutions of the same discrete equations coincide."""
    return compute_distance(equations, first, second, variable_scales) < _MAX_DUPLICATE_DISTANCE


def _take_damped_step(
    linearisation: AbstractLinearisation, metric: StateMetric, *, use_damping: bool
) -> tuple[Floats, NewtonSolution | None, float]:
    """Take the longest damped step that passes the natural monotonicity test, and chord steps after a full one.

    Returns:
        The new state, the solution if the steps converged, and the damping factor.
    """
    target = linearisation.target
    step = target.state - linearisation.state
    step_size = metric(step)
    if step_size < _STEP_TOLERANCE:
        return target.state, target, 1
    damping = 1.0
    while True:
        state: Floats = linearisation.state + damping * step
        try:
            next_target = linearisation.take_chord_step(state)
            next_step = next_target.state - state
            next_step_size = metric(next_step)
            nonlinearity = metric(next_step - (1 - damping) * step)
        except SolveError:
            next_step_size = nonlinearity = np.inf
        if next_step_size < (1 - damping / 4) * step_size:
            break
        if step_size < _MAX_ROUNDING_STEP and damping == 1:
            return state, target, 1
        damping *= float(np.clip(damping * step_size / (2 * nonlinearity), _MIN_DAMPING_RATIO, _MAX_DAMPING_RATIO))
        if not use_damping or damping < _MIN_DAMPING or damping * step_size < _MIN_DAMPING:
            raise SolveError(NOT_CONVERGED)
    if damping < 1:
        return state, None, damping
    state, solution = _take_chord_steps(linearisation, metric, state, next_target, step_size, next_step_size)
    return state, solution, 1


def _take_chord_steps(
    linearisation: AbstractLinearisation,
    metric: StateMetric,
    state: Floats,
    target: NewtonSolution,
    last_step_size: float,
    step_size: float,
) -> tuple[Floats, NewtonSolution | None]:
    """Reuse the factorisation while the steps shrink fast. The first of them leads from `state` to `target`.

    Returns:
        The new state, and the solution if the steps converged.
    """
    for _ in range(_MAX_CHORD_STEPS):
        if step_size < _STEP_TOLERANCE:
            return target.state, target
        if step_size > _MAX_CHORD_CONTRACTION * last_step_size:
            is_rounding = (
                step_size < _MAX_ROUNDING_STEP and metric(state - linearisation.state) < 10 * _MAX_ROUNDING_STEP
            )
            has_converged = is_rounding or step_size < _STALLED_STEP_TOLERANCE
            return state, target if has_converged else None
        try:
            next_target = linearisation.take_chord_step(target.state)
        except SolveError:
            break
        state = target.state
        target = next_target
        last_step_size = step_size
        step_size = metric(target.state - state)
    return state, None


def _compute_deflation_factor(
    equations: AbstractDiscreteEquations,
    state: Floats,
    step: Floats,
    deflated_states: Sequence[Floats],
    variable_scales: VariableScales,
) -> float:
    """Multiplying the equations by Π(1 + distance⁻²) only multiplies Newton's step, by this (Farrell and others)."""
    log_derivative = 0.0
    for other in deflated_states:
        metric = StateMetric.from_states(equations, variable_scales, other, state)
        offset = state - other
        squared_distance = metric(offset) ** 2 + 1e-300
        log_derivative -= 2 * metric.compute_inner_product(offset, step) / (squared_distance * (1 + squared_distance))
    return 1 / (1 - log_derivative) if log_derivative != 1 else np.inf


def _take_defined_step(equations: AbstractDiscreteEquations, state: Floats, step: Floats) -> Floats:
    """Return `state` plus as much of `step` as keeps the formulas defined."""
    for fraction in _DEFLATED_STEP_FRACTIONS:
        trial_state = state + fraction * step
        try:
            equations.validate_state(trial_state)
        except SolveError:
            continue
        return trial_state
    raise SolveError(NOT_CONVERGED)
