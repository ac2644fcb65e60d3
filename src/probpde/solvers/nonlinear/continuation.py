"""Natural-parameter continuation, in steps short enough that the solution cannot jump to another branch.

The path is parametrised by a fraction from 0 to 1. Distances between states are relative to each field's sd.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from probpde.errors import BranchEndError, DegenerateError, SolveError
from probpde.numerics.arrays import Floats
from probpde.solvers.discrete_equations import AbstractDiscreteEquations, NewtonSolution, StoredSolution
from probpde.solvers.nonlinear.newton import StateMetric, solve_by_chord_steps, solve_newton
from probpde.solvers.scaling import VariableScales

# The branch is lost after this many trial steps, or once the step size is below the minimum.
_MAX_TRIALS = 120
_MIN_STEP_SIZE = 1e-12
# A degenerate coefficient ends the branch if it persists with so short a step that more than this many would remain.
_MAX_STEPS_PAST_DEGENERACY = 300

# Of Newton's second step to its first: the most that a continuation step may have, and what the next one aims for.
_MAX_CONTRACTION = 0.4
_TARGET_CONTRACTION = 0.18
# The step size changes by this power of the ratio of the target to the observed contraction.
_CONTRACTION_EXPONENT = 0.6
# A smaller Newton step may be rounding error, and then says nothing about the nonlinearity.
_MIN_MEASURABLE_STEP = 1e-5

_INITIAL_TRUST_RADIUS = 0.05
_MAX_TRUST_RADIUS = 4
# A smaller trust radius means that another solution is that near, which shows a fold or a bifurcation.
_MIN_REGULAR_TRUST_RADIUS = 0.03
# In trust radii, times the step growth: how far a step may move the solution, and how far the next one aims to.
_MAX_DISTANCE = 1.5
_TARGET_DISTANCE = 0.7
# The step growth doubles while the trust radius and the speed stay within these factors of their last values.
_MIN_STEADY_RADIUS_RATIO = 0.85
_MAX_STEADY_SPEED_RATIO = 1.15

# A step that moves the solution by more trust radii than this may have changed branch, so its direction is tested.
_MAX_UNTESTED_DISTANCE = 0.1
# As a fraction of the step: how far back the branch is probed for its tangent.
_BACKWARD_PROBE = 0.1
# Extrapolated back over the step, that tangent must cover this fraction of the way to the previous solution.
_MIN_BACKWARD_PROGRESS = 0.3

# The factor on the step size after a failed solve, and after a step that changed branch.
_FAILED_STEP_FACTOR = 0.25
_CHANGED_BRANCH_STEP_FACTOR = 0.4
# Bounds on that factor after an accepted step, one that moved too far, and one that was too nonlinear.
_ACCEPTED_STEP_FACTORS = 0.2, 8
_DISTANT_STEP_FACTORS = 0.1, 0.5
_NONLINEAR_STEP_FACTORS = 0.02, 0.5

# A predicted end of the branch is accepted if two successive predictions of its distance agree to this fraction, and if
# the rest of the path is at least this many times as long as the way to it.
_MAX_FOLD_DISAGREEMENT = 0.5
_MIN_FOLD_MARGIN = 5


@dataclass(frozen=True)
class ContinuationPoint(StoredSolution):
    """A solution from which continuation can start."""

    max_field_sds: Floats | float = 0.0
    """The largest sds that the fields had on the path here. A bifurcation from a constant has no scale of its own."""
    trust_radius: float = _INITIAL_TRUST_RADIUS
    """The distance, relative to those sds, within which the equations are nearly linear and have no other solution."""

    @classmethod
    def from_solution(cls, solution: NewtonSolution, equations: AbstractDiscreteEquations) -> ContinuationPoint:
        return cls(solution.field.detached_mean, solution.state, equations.sample_points, equations.values)

    @property
    def is_nearly_singular(self) -> bool:
        return self.trust_radius < _MIN_REGULAR_TRUST_RADIUS


@dataclass(frozen=True)
class _Step:
    """An accepted step between two fractions of the path."""

    start: float
    stop: float
    state_change: Floats | None
    """None if the layout of the states changed too."""
    distance: float

    @property
    def speed(self) -> float:
        return self.distance / (self.stop - self.start)


def follow_branch(
    get_equations: Callable[[float], AbstractDiscreteEquations],
    point: ContinuationPoint,
    variable_scales: VariableScales,
) -> Iterator[tuple[float, ContinuationPoint, NewtonSolution]]:
    """Yield the fraction, the continuation point and the solution of each step along a path.

    A step may at first move the solution only within its trust radius. While that radius and the speed stay steady, as
    when a front translates, it may go ever farther along the secant.

    Args:
        get_equations: Maps a fraction of the path to the discrete equations there.
        point: The solution at fraction 0.
        variable_scales: The characteristic sizes of the variables.

    Raises:
        BranchEndError: At a fold or a bifurcation.
        SolveError: If the branch is lost.
    """
    completed = 0.0
    step_size = 1.0
    step_growth = 1.0
    steps: list[_Step] = []
    for _ in range(_MAX_TRIALS):
        fraction = min(1.0, completed + step_size)
        step_size = fraction - completed
        equations = get_equations(fraction)
        origin = equations.transfer_state(point)
        has_same_layout = origin is point.state
        predicted = origin
        if steps and steps[-1].state_change is not None and has_same_layout:
            predicted = origin + steps[-1].state_change * step_size / (steps[-1].stop - steps[-1].start)
        field_sds = np.maximum(point.max_field_sds, StateMetric.from_states(equations, variable_scales, origin).scales)
        try:
            solution, trust_radius, step_factor = _correct_prediction(
                equations, predicted, field_sds, point.trust_radius, variable_scales
            )
        except SolveError as error:
            if isinstance(error, DegenerateError) and _MAX_STEPS_PAST_DEGENERACY * step_size < 1 - completed:
                raise
            solution = None
            step_factor = _FAILED_STEP_FACTOR

        if solution:
            state_change = solution.state - origin
            metric = StateMetric.from_states(equations, variable_scales, origin, solution.state, min_scales=field_sds)
            distance = metric(state_change)
            if distance > _MAX_DISTANCE * step_growth * point.trust_radius:
                solution = None
                step_factor = float(np.clip(step_growth * point.trust_radius / distance, *_DISTANT_STEP_FACTORS))
            elif distance > _MAX_UNTESTED_DISTANCE * point.trust_radius:
                earlier_equations = get_equations(fraction - _BACKWARD_PROBE * step_size)
                if not _is_same_branch(earlier_equations, equations, solution, origin, variable_scales):
                    solution = None
                    step_factor = _CHANGED_BRANCH_STEP_FACTOR

        if solution:
            steps.append(_Step(completed, fraction, state_change if has_same_layout else None, distance))
            step_growth = 2 * step_growth if _is_steady(steps, trust_radius, point.trust_radius) else 1
            completed = fraction
            point = ContinuationPoint.from_solution(solution, equations)
            point = replace(point, max_field_sds=field_sds, trust_radius=trust_radius)
            yield completed, point, solution
            if completed == 1:
                return
            if point.is_nearly_singular and (end := _predict_branch_end(steps)):
                raise BranchEndError(end)
            distance_factor = _TARGET_DISTANCE * step_growth * trust_radius / (distance + 1e-300)
            step_factor = float(np.clip(min(step_factor, distance_factor), *_ACCEPTED_STEP_FACTORS))
        step_size *= step_factor
        if step_size < _MIN_STEP_SIZE:
            break
    raise SolveError("the solution was lost in continuation from parameter values where it is known")


def solve_with_stored_jacobian(
    equations: AbstractDiscreteEquations,
    point: ContinuationPoint,
    source_equations: AbstractDiscreteEquations,
    source_state: Floats,
    variable_scales: VariableScales,
) -> NewtonSolution | None:
    """Solve `equations` from `point`, with the Jacobian of `source_equations` at their solution `source_state`.

    Returns:
        None unless the chord steps converge fast, and `source_equations` are nearly linear between the two solutions.
    """
    with contextlib.suppress(SolveError):
        source = source_equations.linearise(source_state)
        linearisation = source.reuse_for(equations, equations.transfer_state(point))
        metric = StateMetric.from_states(equations, variable_scales, source_state, min_scales=point.max_field_sds)
        if solution := solve_by_chord_steps(linearisation, metric):
            returned_state = source.take_chord_step(solution.state).state
            distance = max(metric(solution.state - source_state), _MIN_MEASURABLE_STEP)
            if metric(returned_state - source_state) < _TARGET_CONTRACTION * distance:
                return solution
    return None


def _is_steady(steps: Sequence[_Step], trust_radius: float, last_trust_radius: float) -> bool:
    return (
        len(steps) > 1
        and trust_radius > _MIN_STEADY_RADIUS_RATIO * last_trust_radius
        and steps[-1].speed < _MAX_STEADY_SPEED_RATIO * steps[-2].speed
    )


def _is_same_branch(
    earlier_equations: AbstractDiscreteEquations,
    equations: AbstractDiscreteEquations,
    solution: NewtonSolution,
    origin: Floats,
    variable_scales: VariableScales,
) -> bool:
    """Whether the branch through `solution` heads back to `origin`.

    Past a bifurcation, Newton's method converges to a branch that does not.
    """
    try:
        state = earlier_equations.transfer_state(ContinuationPoint.from_solution(solution, equations))
        backward_step = (earlier_equations.linearise(state).target.state - state) / _BACKWARD_PROBE
    except SolveError:
        return False
    metric = StateMetric.from_states(equations, variable_scales, origin, solution.state)
    expected_step = origin - solution.state
    if state is not solution.state:
        # With different layouts only the lengths can be compared.
        backward_length = replace(metric, equations=earlier_equations)(backward_step)
        return backward_length > _MIN_BACKWARD_PROGRESS * metric(expected_step)
    projection = metric.compute_inner_product(backward_step, expected_step)
    return projection > _MIN_BACKWARD_PROGRESS * metric(expected_step) ** 2


def _predict_branch_end(steps: Sequence[_Step]) -> float | None:
    """Return the fraction at which the branch ends, if the last three steps clearly approach a fold or a bifurcation.

    There the fraction is a parabola in the distance moved, so the inverse speed falls linearly to zero.
    """
    if len(steps) < 3 or not 0 < steps[-3].speed < steps[-2].speed < steps[-1].speed:
        return None
    distances = np.array([step.distance for step in steps[-3:]])
    inverse_speeds = np.array([1 / step.speed for step in steps[-3:]])
    # Positions along the branch are relative to the latest solution.
    midpoints = np.cumsum(distances) - distances / 2 - distances.sum()
    curvatures = -np.diff(inverse_speeds) / np.diff(midpoints)
    earlier_estimate, end_distance = midpoints[1:] + inverse_speeds[1:] / curvatures
    fraction_to_end = curvatures[1] * end_distance**2 / 2
    completed = steps[-1].stop
    is_clear = (
        0 < end_distance < _MIN_REGULAR_TRUST_RADIUS
        and abs(earlier_estimate - end_distance) < _MAX_FOLD_DISAGREEMENT * end_distance
        and _MIN_FOLD_MARGIN * fraction_to_end < 1 - completed
    )
    return completed + fraction_to_end if is_clear else None


def _correct_prediction(
    equations: AbstractDiscreteEquations,
    predicted: Floats,
    field_sds: Floats,
    trust_radius: float,
    variable_scales: VariableScales,
) -> tuple[NewtonSolution | None, float, float]:
    """Run undamped Newton's method from `predicted`, if its first step is short and its second much shorter.

    Returns:
        The solution or None, its trust radius, and a factor for the next step size.
    """
    linearisation = equations.linearise(predicted)
    corrected = linearisation.target.state
    metric = StateMetric.from_states(equations, variable_scales, predicted, corrected, min_scales=field_sds)
    correction = metric(corrected - predicted)
    contraction = 0.0
    new_trust_radius = trust_radius
    if correction > _MIN_MEASURABLE_STEP:
        contraction = metric(linearisation.take_chord_step(corrected).state - corrected) / correction
        # Each step samples the nonlinearity in one direction only, so the radius at most doubles.
        linear_radius = correction / (2 * contraction + 1e-300)
        new_trust_radius = min(linear_radius, 2 * (trust_radius + correction), _MAX_TRUST_RADIUS)
    contraction_factor = _TARGET_CONTRACTION / (contraction + 1e-9)
    if contraction < _MAX_CONTRACTION and correction < trust_radius:
        with contextlib.suppress(SolveError):
            solution = solve_newton(linearisation, variable_scales, use_damping=False)
            return solution, new_trust_radius, contraction_factor**_CONTRACTION_EXPONENT
    distance_factor = _TARGET_DISTANCE * trust_radius / (correction + 1e-300)
    return None, trust_radius, float(np.clip(min(contraction_factor, distance_factor), *_NONLINEAR_STEP_FACTORS))


class Homotopy:
    """A path to the nonlinear equations from their linearisation at a state."""

    def __init__(self, equations: AbstractDiscreteEquations, state: Floats, *, drop_reactions: bool) -> None:
        """With `drop_reactions`, the linear problem has no sources or reaction terms.

        It then only interpolates the boundary values, and cannot be at a resonance as the full linearisation can.
        """
        self._get_equations = equations.build_homotopy(state, drop_reactions=drop_reactions)
        self.solution = self._get_equations(0.0).linearise(state).target
        """The last solution on the path."""
        self.fraction = 0.0
        """How far along the path it is."""

    def follow_path(self, variable_scales: VariableScales) -> None:
        """Advance `solution` as far towards the nonlinear equations as continuation gets."""
        start = replace(ContinuationPoint.from_solution(self.solution, self._get_equations(0.0)), trust_radius=1.0)
        steps = follow_branch(self._get_equations, start, variable_scales)
        with contextlib.suppress(SolveError):
            for fraction, _, solution in steps:
                self.solution = solution
                self.fraction = fraction
