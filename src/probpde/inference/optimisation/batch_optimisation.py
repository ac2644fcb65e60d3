"""Optimisation of many states at once: of the parameters that need no solve, or of any of them on a surrogate."""

from functools import partial

import numpy as np

from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.forward.differences import compute_forward_differences
from probpde.inference.forward.forward_model import ForwardMap, ForwardModel
from probpde.inference.forward.parameter_space import transform_to_parameters
from probpde.numerics.arrays import Floats, Indices, split_into_slices

_CHUNK_ENTRY_COUNT = 2_000_000
_READOUT_STEP_COUNT = 3
# In prior sds.
_MAX_STEP = 3
# The line search tries these fractions of a Gauss-Newton step. The first must be 0.
_STEP_FRACTIONS = (0, 1, 0.25)
# More noise parameters than this, as with one for each sensor, are only moved together. Gauss-Newton separates them.
_MAX_SEPARATE_NOISE_PARAMETERS = 4
# In prior sds: the half-widths of the successive grids on which a noise parameter is searched.
_GRID_RADII = (5.0, 0.6, 0.07, 0.008)
_GRID_SIZE = 19


def optimise_readout_parameters(target: PosteriorDensity, z: Floats, solver_outputs: Floats) -> tuple[Floats, Floats]:
    """Move the parameters that need no solve, including those of the noise, near their conditional optimum.

    Args:
        target: The density to increase.
        z: Shape (batch, parameters).
        solver_outputs: Those at `z`.

    Returns:
        The new `z`, and its log densities.
    """
    forward = target.forward
    free_indices = forward.readout_parameter_indices
    z, log_densities = optimise_noise_parameters(target, z, forward.apply_readout(z, solver_outputs))
    if not len(free_indices):
        return z, log_densities
    solved_rows = np.flatnonzero(np.isfinite(log_densities))
    chunk_size = 1 + _CHUNK_ENTRY_COUNT // (len(free_indices) * forward.readout.size)
    for chunk in split_into_slices(len(solved_rows), chunk_size):
        rows = solved_rows[chunk]
        forward_map = partial(_apply_tiled_readout, forward, solver_outputs[rows])
        for _ in range(_READOUT_STEP_COUNT):
            z[rows] = take_batch_step(target, forward_map, z[rows], free_indices, np.zeros_like(z[rows]))
    return optimise_noise_parameters(target, z, forward.apply_readout(z, solver_outputs))


def _apply_tiled_readout(forward: ForwardModel, solver_outputs: Floats, z: Floats) -> Floats:
    """`z` stacks several perturbed copies of the batch that gave `solver_outputs`."""
    copy_count = len(z) // len(solver_outputs)
    return forward.apply_readout(z, np.tile(solver_outputs, (copy_count, 1)))


def take_batch_step(
    target: PosteriorDensity, forward_map: ForwardMap, z: Floats, free_indices: Indices, prior_means: Floats
) -> Floats:
    """Take one Gauss-Newton step, with a line search, for each row of `z`.

    Args:
        target: The density to increase.
        forward_map: It is used instead of the forward model of `target`.
        z: Shape (batch, parameters).
        free_indices: The parameters that may change.
        prior_means: The same shape as `z`. Each row is optimised as if its prior had this mean.
    """
    likelihood = target.likelihood
    outputs = forward_map(z)
    values = transform_to_parameters(target.forward.problem, z)
    whitening = likelihood.build_noise_whitening(values, outputs)
    with np.errstate(all="ignore"):
        displacements = target.initial_step * np.eye(target.dimension)[free_indices]
        jacobians = compute_forward_differences(forward_map, z, outputs, displacements)[
            ..., : likelihood.measurement_count
        ]
        jacobians = _zero_extreme_entries(whitening.whiten(jacobians))
        residuals = _zero_extreme_entries(whitening.whiten(likelihood.compute_working_residuals(values, outputs)))
    identity = np.eye(len(free_indices))
    gradients = np.einsum("pbn,bn->bp", jacobians, residuals) - (z - prior_means)[:, free_indices]
    information = jacobians.transpose(1, 0, 2) @ jacobians.transpose(1, 2, 0) * (1 + 1e-12 * identity)
    steps = np.zeros_like(z)
    steps[:, free_indices] = np.linalg.solve(information + identity, gradients[..., None])[..., 0]
    divisors = np.abs(steps / _MAX_STEP).max(axis=1, initial=1)
    trials = z + np.array(_STEP_FRACTIONS)[:, None, None] * steps / divisors[:, None]
    trial_outputs = np.vstack([outputs, forward_map(np.concatenate(trials[1:]))])
    log_densities = _compute_comparable_log_densities(target, np.concatenate(trials), trial_outputs)
    log_densities = log_densities.reshape(len(trials), -1) + (trials * prior_means).sum(axis=-1)
    return trials[log_densities.argmax(axis=0), np.arange(len(z))]


def _zero_extreme_entries(array: Floats) -> Floats:
    """Replace entries that are NaN, or whose products could overflow, by zero."""
    return np.where(np.abs(array) < 1e100, array, 0)


def optimise_noise_parameters(target: PosteriorDensity, z: Floats, outputs: Floats) -> tuple[Floats, Floats]:
    """Move the noise parameters to their conditional optimum by a search on nested grids, which needs no solve.

    Args:
        target: The density to increase.
        z: Shape (batch, parameters).
        outputs: Those at `z`.

    Returns:
        The new `z`, and its log densities.
    """
    z = z.copy()
    noise_indices = target.forward.noise_parameter_indices
    if not len(noise_indices):
        return z, _compute_comparable_log_densities(target, z, outputs)
    index_groups = list(noise_indices[:, None])
    if len(noise_indices) > _MAX_SEPARATE_NOISE_PARAMETERS:
        index_groups = [noise_indices]
    # A whole grid at once is faster for one state, and one grid value at a time needs less memory for many.
    chunk_count = min(_GRID_SIZE, 1 + outputs.size // 100_000)
    for indices in index_groups:
        best_log_densities = _compute_comparable_log_densities(target, z, outputs)
        grid_centre = z[:, indices] - z[:, indices].mean(axis=1, keepdims=True)
        for radius in _GRID_RADII:
            for offsets in np.array_split(np.linspace(-radius, radius, _GRID_SIZE), chunk_count):
                trials = np.repeat(z[:, None], len(offsets), axis=1)
                trials[..., indices] = grid_centre[:, None] + offsets[:, None]
                trial_outputs = outputs if len(offsets) == 1 else np.repeat(outputs, len(offsets), axis=0)
                log_densities = _compute_comparable_log_densities(target, trials.reshape(-1, z.shape[1]), trial_outputs)
                log_densities = log_densities.reshape(len(z), -1)
                maxima = log_densities.max(axis=1)
                is_better = maxima > best_log_densities
                z[is_better] = trials[is_better, log_densities.argmax(axis=1)[is_better]]
                best_log_densities = np.maximum(best_log_densities, maxima)
            grid_centre = z[:, indices]
    return z, best_log_densities


def _compute_comparable_log_densities(target: PosteriorDensity, z: Floats, outputs: Floats) -> Floats:
    """Return the log densities, with −inf in place of NaN."""
    return np.nan_to_num(target.compute_log_density(z, outputs), nan=-np.inf, neginf=-np.inf)
