"""One Gauss-Newton step with Levenberg's damping. The caller supplies the linear solve, dense or low-rank."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from probpde.numerics.arrays import Floats

# In prior sds. Far from the data, a full step can cross the whole prior into a region where the density is flat.
_MAX_STEP = 2.0
_MAX_RADIUS_RATIO = 1.1
_CORRECTION_COUNT = 2
# This keeps a correction to the directions across a ridge, which are far stiffer than the step along it.
_CORRECTION_DAMPING_FACTOR = 30
# Of the fall in log density. A correction that promises less is not worth its solve.
_MIN_RECOVERED_FRACTION = 0.5
_DAMPING_INCREASE = 5
DAMPING_DECREASE = 8


@dataclass(frozen=True)
class Iterate:
    state: Floats
    outputs: Floats
    log_density: float
    """−inf where the state cannot be solved."""


@dataclass(frozen=True)
class QuadraticModel:
    """The log density near one iterate. Gradients and steps have the shape of the state."""

    evaluate_state: Callable[[Floats], Iterate]
    """Solves at a state."""
    compute_gradient: Callable[[Iterate], Floats]
    """Uses the outputs of the iterate, with the Jacobian of this model."""
    solve_damped: Callable[[Floats, float], Floats]
    """Maps a gradient g and a damping λ to (precision + λI)⁻¹g."""
    trust_radius: float = np.inf
    """The damping is raised until no entry of a step is much larger, which turns it towards the strong directions."""


def take_gauss_newton_step(
    model: QuadraticModel,
    current: Iterate,
    damping: float,
    min_gain: float,
    is_blocked: Callable[[Iterate], bool] | None = None,
) -> tuple[Iterate | None, float]:
    """Raise the damping until a step increases the log density.

    Args:
        model: The model at `current`.
        current: The current iterate.
        damping: The first value to try.
        min_gain: Twice the predicted increase of the log density below which `current` counts as converged.
        is_blocked: Called on each trial. If it returns true, `current` counts as converged.

    Returns:
        The next iterate, or None on convergence, and the damping for the next step.
    """
    gradient = model.compute_gradient(current)
    while True:
        step, damping = _solve_within_radius(model, gradient, damping)
        gain = float(gradient @ step)
        if not gain >= min_gain:
            return None, damping
        trial = model.evaluate_state(current.state + _compute_step_fraction(step) * step)
        if is_blocked and is_blocked(trial):
            return None, damping
        curvature = gain / float(step @ step)
        for _ in range(_CORRECTION_COUNT):
            if not -np.inf < trial.log_density <= current.log_density:
                break
            # A step along a curved ridge ends beside it, and the old Jacobian is accurate enough to return to it.
            correction_damping = _CORRECTION_DAMPING_FACTOR * (damping + curvature)
            trial_gradient = model.compute_gradient(trial)
            correction = model.solve_damped(trial_gradient, correction_damping)
            if trial_gradient @ correction < _MIN_RECOVERED_FRACTION * (current.log_density - trial.log_density):
                break
            trial = model.evaluate_state(trial.state + correction)
        if trial.log_density > current.log_density:
            return trial, damping / DAMPING_DECREASE
        damping = max(_DAMPING_INCREASE * damping, 0.5 * curvature)


def take_trial_step(model: QuadraticModel, current: Iterate, damping: float, min_gain: float) -> tuple[Iterate, float]:
    """Take one step with no retry, and return its end and the ratio of its actual to its predicted gain.

    On convergence, which `min_gain` defines as in `take_gauss_newton_step`, this returns `current` and 0.
    """
    gradient = model.compute_gradient(current)
    step = _solve_within_radius(model, gradient, damping)[0]
    gain = float(gradient @ step)
    if not gain >= min_gain:
        return current, 0.0
    fraction = _compute_step_fraction(step)
    trial = model.evaluate_state(current.state + fraction * step)
    return trial, (trial.log_density - current.log_density) / (gain * fraction * (1 - fraction / 2))


def _solve_within_radius(model: QuadraticModel, gradient: Floats, damping: float) -> tuple[Floats, float]:
    """Return a step within the trust radius, and its damping. This is Hebden's iteration, which needs no solve."""
    step = model.solve_damped(gradient, damping)
    while (ratio := float(np.abs(step).max(initial=0)) / model.trust_radius) > _MAX_RADIUS_RATIO:
        damping += (ratio - 1) * float(step @ step) / float(step @ model.solve_damped(step, damping))
        step = model.solve_damped(gradient, damping)
    return step, damping


def _compute_step_fraction(step: Floats) -> float:
    return min(1.0, _MAX_STEP / float(np.abs(step).max()))
