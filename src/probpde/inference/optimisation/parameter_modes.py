"""A posterior mode when all unknowns are numbers, and the local maximisation that finds one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from probpde.inference.density.noise_covariance import is_noise_estimated
from probpde.inference.density.posterior_density import PosteriorDensity, invert_precision
from probpde.inference.forward.differences import Linearisation
from probpde.inference.forward.forward_model import has_no_solution, uses_adaptive_integrator
from probpde.inference.optimisation.batch_optimisation import optimise_noise_parameters
from probpde.inference.optimisation.gauss_newton import (
    DAMPING_DECREASE,
    Iterate,
    QuadraticModel,
    take_gauss_newton_step,
    take_trial_step,
)
from probpde.inference.optimisation.modes import AbstractMode
from probpde.numerics.arrays import Floats, Indices, Mask

MAX_STEP_COUNT = 80
_MAX_SECANT_STEP_COUNT = 8
# In prior sds. Longer steps tend to leave their basin, or to end in a tail where a bounded parameter is stuck.
_TRUST_RADIUS = 0.5
# Of the predicted increase of the log density. A secant step that achieves less calls for a new Jacobian.
_MIN_SECANT_AGREEMENT = 0.3
# Twice the predicted increase of the log density at which the maximisation stops.
_MIN_GAIN = 0.004
# The time steps of an adaptive integrator make its outputs jitter, so the maximisation converges less far.
_MIN_GAIN_WITH_JITTER = 0.06
# Of the excess chi-squared. With large residuals Gauss-Newton converges slowly, to digits that a search does not need.
_ROUGH_GAIN_FRACTION = 0.01
# Two rough maxima are duplicates if their squared distance in sds is below this multiple of that gain.
_ROUGH_DUPLICATE_FACTOR = 10
# In prior sds. After a shorter move to the optimum, a new Jacobian is not worth expensive solves.
_MAX_FINAL_MOVE = 0.02
# With smaller gains, all the steps together would make up less than half of the deficit to a rival branch.
_MIN_GAIN_TO_DEFICIT = 1 / MAX_STEP_COUNT
# In posterior sds. Closer modes are duplicates.
_MIN_MODE_SEPARATION = 2
_MAX_DUPLICATE_GAIN = 0.5
# A thin ridge leaves its tangent by many sds at once. Within this many prior sds, it may do so by this many radians.
_MAX_RIDGE_OFFSET = 0.5
_MAX_RIDGE_ANGLE = 0.1
# A mode whose log mass is this far below the largest is not sampled or checked.
_MAX_LOG_MASS_DEFICIT = 12
# In posterior sds. A trial state with no solution that is closer than this means that the mode is on a fold.
_MIN_FOLD_DISTANCE = 0.25
# A start is abandoned if its linearisation promises less than this fraction of what it lacks to be significant.
_MIN_CONTENDING_GAIN_FRACTION = 0.05
# An iterate is in a known mode's basin if that mode's Jacobian explains its offset up to this relative error.
_MAX_BASIN_NONLINEARITY = 0.3
MAX_CONVERGED_GAIN = 1.0
"""Twice the predicted increase of the log density at one posterior sd from the optimum."""


@dataclass(frozen=True)
class ParameterMode(AbstractMode):
    """A mode with a dense precision matrix."""

    linearisation: Linearisation
    log_density: float
    precision: Floats

    @property
    def varying_indices(self) -> Indices:
        return np.arange(len(self.state))

    @property
    def parameter_precision(self) -> Floats:
        return self.precision

    def reoptimise(self, target: PosteriorDensity, max_step_count: int) -> ParameterMode | None:
        mode = maximise_density(target, self.state, [], self.linearisation.steps, max_step_count=max_step_count)
        if mode is None:
            return None
        gradient = target.compute_gradient(mode.linearisation)
        is_within_one_sd = gradient @ invert_precision(mode.precision) @ gradient <= 1
        return mode if is_within_one_sd else None

    @property
    def iterate(self) -> Iterate:
        return Iterate(self.state, self.linearisation.outputs, self.log_density)

    @property
    def log_mass(self) -> float:
        """Laplace's approximation of the log of the integral of the density around this mode."""
        _, log_determinant = np.linalg.slogdet(self.precision / (2 * np.pi))
        return self.log_density - 0.5 * float(log_determinant)

    def compute_distance(self, z: Floats) -> Floats:
        """Return the Mahalanobis distance, in posterior sds, to `z` of shape (..., parameters)."""
        offsets = z - self.state
        squared_distances = ((offsets @ self.precision) * offsets).sum(axis=-1)
        return np.sqrt(np.abs(squared_distances))


def select_significant_modes(modes: Sequence[ParameterMode]) -> list[ParameterMode]:
    """Return those of `modes`, which are sorted by decreasing mass, whose mass is not negligible."""
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _MAX_LOG_MASS_DEFICIT]


def merge_mode(modes: list[ParameterMode], new_mode: ParameterMode | None) -> list[ParameterMode]:
    """Return `modes` with `new_mode` and without its lower duplicates, sorted by decreasing mass."""
    if new_mode is None:
        return modes
    distinct_modes = [
        mode
        for mode in modes
        if new_mode.compute_distance(mode.state) >= _MIN_MODE_SEPARATION or mode.log_density > new_mode.log_density
    ]
    return sorted([*distinct_modes, new_mode], key=lambda mode: -mode.log_mass)


def mark_free_parameters(target: PosteriorDensity, fixed_indices: Indices | None) -> Mask:
    is_free = np.ones(target.dimension, dtype=bool)
    if fixed_indices is not None:
        is_free[fixed_indices] = False
    return is_free


def maximise_density(
    target: PosteriorDensity,
    start: Floats,
    known_modes: Sequence[ParameterMode],
    steps: Floats | None = None,
    *,
    fixed_indices: Indices | None = None,
    max_step_count: int = MAX_STEP_COUNT,
    rival: ParameterMode | None = None,
    is_rough: bool = False,
) -> ParameterMode | None:
    """Maximise the density by Fisher scoring with Levenberg's damping, and secant steps between the Jacobians.

    Args:
        target: The density.
        start: Shape (parameters,).
        known_modes: The iteration is abandoned when it comes close to one of these.
        steps: The first finite-difference steps.
        fixed_indices: Parameters that the Gauss-Newton steps do not change.
        max_step_count: The last linearised iterate is returned after this many steps.
        rival: An iterate that cannot become significant beside this mode is returned without further steps.
        is_rough: Whether to stop at a poor fit once a step would remove little of its misfit.

    Returns:
        The mode, or None if `start` cannot be solved or leads to one of `known_modes`.
    """
    current = evaluate_state(target, start)
    if not np.isfinite(current.log_density):
        return None
    is_free = mark_free_parameters(target, fixed_indices)
    is_expensive = uses_adaptive_integrator(target.forward.problem)
    min_gain = _MIN_GAIN_WITH_JITTER if is_expensive else _MIN_GAIN
    damping = 0.0
    state_past_fold: Floats | None = None

    def is_blocked_by_fold(trial: Iterate) -> bool:
        nonlocal state_past_fold
        if not has_no_solution(trial.outputs[None])[0]:
            return False
        state_past_fold = trial.state
        return bool(mode.compute_distance(trial.state) < _MIN_FOLD_DISTANCE)

    for _ in range(max_step_count):
        if leads_to_known_mode(target, current, known_modes):
            return None
        mode = _linearise_iterate(target, current, steps)
        if is_losing(target, mode, rival):
            break
        steps = mode.linearisation.steps
        quadratic_model = _build_quadratic_model(target, mode, is_free)
        required_gain = max(min_gain, _MIN_GAIN_TO_DEFICIT * (target.rival_log_density - current.log_density))
        if is_rough:
            required_gain = max(required_gain, _compute_rough_gain(target, mode))
        improved, damping = take_gauss_newton_step(quadratic_model, current, damping, required_gain, is_blocked_by_fold)
        if improved is None:
            break
        current = improved
        # Near a fold the Jacobian changes too fast for secant updates.
        if not target.forward.problem.has_branches:
            updated = update_jacobian(target, mode, improved)
            secant_gain = max(min_gain, _compute_rough_gain(target, updated)) if is_rough else required_gain
            updated = take_secant_steps(target, updated, is_free, secant_gain, damping, known_modes)
            current = updated.iterate
            move = np.abs(updated.state - mode.state)[target.forward.output_parameter_indices].max(initial=0)
            if (
                is_expensive
                and move < _MAX_FINAL_MOVE
                and compute_predicted_gain(target, updated, is_free) < secant_gain
            ):
                return None if leads_to_known_mode(target, current, known_modes) else updated
    return mode if state_past_fold is None else _move_away_from_fold(target, mode, state_past_fold)


def take_secant_steps(
    target: PosteriorDensity,
    point: ParameterMode,
    is_free: Mask,
    min_gain: float,
    damping: float = 0.0,
    known_modes: Sequence[ParameterMode] = (),
) -> ParameterMode:
    """Take Gauss-Newton steps of one solve each, for as long as the updated Jacobian predicts their gain."""
    for _ in range(_MAX_SECANT_STEP_COUNT):
        if leads_to_known_mode(target, point.iterate, known_modes):
            break
        model = _build_quadratic_model(target, point, is_free)
        trial, agreement = take_trial_step(model, point.iterate, damping, min_gain)
        if agreement > 0:
            point = update_jacobian(target, point, trial)
        if agreement < _MIN_SECANT_AGREEMENT:
            break
        damping /= DAMPING_DECREASE
    return point


def update_jacobian(target: PosteriorDensity, point: ParameterMode, iterate: Iterate) -> ParameterMode:
    """Return the approximation at `iterate`, with Broyden's update of the Jacobian at `point`."""
    previous = point.linearisation
    step = iterate.state - previous.state
    step[target.forward.noise_parameter_indices] = 0
    errors = iterate.outputs - previous.outputs - step @ previous.jacobian
    jacobian = previous.jacobian + np.outer(step / (step @ step + 1e-300), errors)
    linearisation = Linearisation(iterate.state, iterate.outputs, jacobian, previous.steps)
    return ParameterMode(linearisation, iterate.log_density, target.compute_precision(linearisation))


def compute_predicted_gain(target: PosteriorDensity, point: ParameterMode, is_free: Mask | None = None) -> float:
    """Return twice the increase of the log density that an undamped step predicts."""
    model = _build_quadratic_model(target, point, mark_free_parameters(target, None) if is_free is None else is_free)
    gradient = model.compute_gradient(point.iterate)
    return float(gradient @ model.solve_damped(gradient, 0))


def _compute_rough_gain(target: PosteriorDensity, point: ParameterMode) -> float:
    """Return the gain that is negligible beside the misfit at `point`. It is zero if the noise explains that misfit."""
    likelihood = target.likelihood
    outputs = point.linearisation.outputs
    covariance = likelihood.build_covariance_at(point.state, outputs)
    misfit = float(covariance.compute_misfits(likelihood.compute_residuals(outputs[None]))[0])
    return _ROUGH_GAIN_FRACTION * max(misfit - 2 * likelihood.measurement_count, 0)


def is_losing(target: PosteriorDensity, point: ParameterMode, rival: ParameterMode | None) -> bool:
    """Return whether `point` is insignificant beside `rival`, and its linearisation makes up little of the deficit."""
    if rival is None:
        return False
    deficit = rival.log_mass - _MAX_LOG_MASS_DEFICIT - point.log_mass
    if is_noise_estimated(target.forward.problem).any():
        # The noise has grown to match the residuals, so removing all of them would predict only this much.
        deficit = min(deficit, target.likelihood.measurement_count / 2)
    return deficit > 0 and compute_predicted_gain(target, point) / 2 < _MIN_CONTENDING_GAIN_FRACTION * deficit


def _is_duplicate(mode: ParameterMode, iterate: Iterate) -> bool:
    """Return whether `iterate` is close to `mode` and not clearly higher, allowing for the curvature of a ridge."""
    if iterate.log_density > mode.log_density + _MAX_DUPLICATE_GAIN:
        return False
    if mode.compute_distance(iterate.state) < _MIN_MODE_SEPARATION:
        return True
    offset = iterate.state - mode.state
    length = np.linalg.norm(offset)
    if length > _MAX_RIDGE_OFFSET or iterate.log_density < mode.log_density - _MAX_DUPLICATE_GAIN:
        return False
    precisions, axes = np.linalg.eigh(mode.precision)
    excess = np.maximum(np.abs(offset @ axes) - _MAX_RIDGE_ANGLE * length, 0)
    return bool(precisions @ excess**2 < _MIN_MODE_SEPARATION**2)


def leads_to_known_mode(target: PosteriorDensity, iterate: Iterate, known_modes: Sequence[ParameterMode]) -> bool:
    if any(_is_duplicate(mode, iterate) for mode in known_modes):
        return True
    indices = target.forward.output_parameter_indices
    higher_modes = [mode for mode in known_modes if mode.log_density > iterate.log_density]
    nearest = min(higher_modes, key=lambda mode: np.linalg.norm((mode.state - iterate.state)[indices]), default=None)
    if nearest is None:
        return False
    if uses_adaptive_integrator(target.forward.problem):
        max_distance = np.sqrt(_ROUGH_DUPLICATE_FACTOR * _compute_rough_gain(target, nearest))
        if nearest.compute_distance(iterate.state) < max_distance:
            return True
    return _is_in_basin(target, nearest, iterate)


def _is_in_basin(target: PosteriorDensity, mode: ParameterMode, iterate: Iterate) -> bool:
    """Return whether the linearisation at `mode` holds as far as `iterate`.

    That is tested on each parameter too, since the outputs alone would hide a second mode in a weak direction.
    """
    linearisation = mode.linearisation
    indices = target.forward.output_parameter_indices
    offset = (iterate.state - mode.state)[indices]
    rows = np.vstack([linearisation.jacobian[indices], iterate.outputs - linearisation.outputs])
    covariance = target.likelihood.build_covariance_at(mode.state, linearisation.outputs)
    whitened = covariance.whiten(rows[:, : target.likelihood.measurement_count])
    jacobian, change = whitened[:-1], whitened[-1]
    error = change - offset @ jacobian
    if not np.linalg.norm(error) < _MAX_BASIN_NONLINEARITY * np.linalg.norm(change):
        return False
    parameter_covariance = invert_precision(mode.precision[np.ix_(indices, indices)])
    remaining_offset = parameter_covariance @ jacobian @ error
    max_offset = _MAX_BASIN_NONLINEARITY * np.abs(offset) + _MIN_MODE_SEPARATION * np.sqrt(
        parameter_covariance.diagonal()
    )
    is_converged = compute_predicted_gain(target, mode) < MAX_CONVERGED_GAIN + _compute_rough_gain(target, mode)
    return is_converged and bool(np.all(np.abs(remaining_offset) < max_offset))


def evaluate_state(target: PosteriorDensity, z: Floats) -> Iterate:
    """Solve at `z`, and move its noise parameters to their best values."""
    outputs = target.forward(z[None])
    optimised_z, log_densities = optimise_noise_parameters(target, z[None], outputs)
    return Iterate(optimised_z[0], outputs[0], float(log_densities[0]))


def _linearise_iterate(target: PosteriorDensity, iterate: Iterate, steps: Floats | None) -> ParameterMode:
    linearisation = target.linearise(iterate.state, iterate.outputs, steps)
    return ParameterMode(linearisation, iterate.log_density, target.compute_precision(linearisation))


def _build_quadratic_model(target: PosteriorDensity, mode: ParameterMode, is_free: Mask) -> QuadraticModel:
    def compute_gradient(iterate: Iterate) -> Floats:
        return target.compute_gradient(
            Linearisation(iterate.state, iterate.outputs, mode.linearisation.jacobian, mode.linearisation.steps)
        )

    def solve_damped(gradient: Floats, damping: float) -> Floats:
        damped_precision = mode.precision[np.ix_(is_free, is_free)] + damping * np.eye(is_free.sum())
        step = np.zeros(len(is_free))
        step[is_free] = invert_precision(damped_precision) @ gradient[is_free]
        return step

    # A branch has no secant steps, so each short step would cost a Jacobian.
    radius = np.inf if target.forward.problem.has_branches else _TRUST_RADIUS
    return QuadraticModel(partial(evaluate_state, target), compute_gradient, solve_damped, radius)


def _move_away_from_fold(target: PosteriorDensity, mode: ParameterMode, state_past_fold: Floats) -> ParameterMode:
    """Move a mode that lies on a fold away from `state_past_fold`, to where the density has begun to fall.

    The Jacobian is unbounded at a fold, so a Laplace approximation there says nothing of the mass next to it.
    """
    direction = (state_past_fold - mode.state) / (mode.compute_distance(state_past_fold) + 1e-300)
    if np.isfinite(target.forward(mode.state[None] + 0.3 * direction)).all():
        return mode
    accepted = evaluate_state(target, mode.state)
    for distance in 0.1 * 2.0 ** np.arange(40):
        trial = evaluate_state(target, mode.state - distance * direction)
        if trial.log_density > mode.log_density - 1:
            accepted = trial
        if not trial.log_density > mode.log_density - 0.3:
            break
    backward_steps = -np.abs(mode.linearisation.steps) * np.where(direction < 0, -1, 1)
    return _linearise_iterate(target, accepted, backward_steps)
