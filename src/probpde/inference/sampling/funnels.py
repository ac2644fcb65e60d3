"""A proposal for a funnel: where the noise is uncertain, so is the width of the posterior in the other parameters.

A Gaussian at the mode then lies in the funnel's neck, far from most of the mass. So the noise parameters are stepped
along the direction in which the volume grows, and each step gets a Gaussian of its own. This needs no solve.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from probpde.inference.density.posterior_density import PosteriorDensity, invert_precision
from probpde.inference.optimisation.parameter_modes import ParameterMode
from probpde.inference.sampling.proposals import Mixture
from probpde.numerics.arrays import Floats

# In standard deviations: how far the volume must move the noise's estimate for a funnel to matter.
_MIN_NOISE_SHIFT = 0.3
# In each direction, the steps end at this count, or where the log mass is this far below the largest.
_MAX_STEP_COUNT = 40
_MAX_LOG_MASS_DROP = 9.0


def build_funnel_proposal(target: PosteriorDensity, mode: ParameterMode) -> Mixture | None:
    """Return a proposal for the whole funnel at `mode`, or None if there is no funnel."""
    noise_indices = target.forward.noise_parameter_indices
    output_indices = target.forward.output_parameter_indices
    if not (len(noise_indices) and len(output_indices)):
        return None
    covariance = invert_precision(mode.precision)
    gradient = _compute_log_volume_gradient(target, mode, np.sqrt(np.diagonal(covariance)))
    noise_shift = np.sqrt(gradient @ covariance @ gradient)
    if not noise_shift > _MIN_NOISE_SHIFT:
        return None
    step = np.zeros(target.dimension)
    step[noise_indices] = (covariance @ gradient / noise_shift)[noise_indices]
    conditional_modes, log_masses = _trace_funnel(target, mode, step)
    if not conditional_modes:
        return None
    noise_block = np.ix_(noise_indices, noise_indices)
    output_block = np.ix_(output_indices, output_indices)
    # Along the funnel each Gaussian need only reach its neighbours.
    noise_covariance = covariance[noise_block] - 0.5 * np.outer(step, step)[noise_block]
    covariances = np.zeros((len(conditional_modes), *covariance.shape))
    for component_covariance, conditional_mode in zip(covariances, conditional_modes, strict=True):
        component_covariance[output_block] = invert_precision(conditional_mode.precision[output_block])
        component_covariance[noise_block] = noise_covariance
    weights = special.softmax(0.7 * np.array(log_masses))
    centres = np.array([conditional_mode.state for conditional_mode in conditional_modes])
    return Mixture.from_covariances(weights, centres, covariances)


def _compute_log_volume_gradient(target: PosteriorDensity, mode: ParameterMode, sds: Floats) -> Floats:
    """Differentiate the log volume in the noise parameters, with steps of a tenth of their `sds`."""

    def compute_log_volume_at(z: Floats) -> float:
        return _compute_log_volume(target, target.compute_precision(replace(mode.linearisation, state=z)))

    mode_log_volume = compute_log_volume_at(mode.state)
    gradient = np.zeros(target.dimension)
    for index in target.forward.noise_parameter_indices:
        difference_step = 0.1 * sds[index]
        z = mode.state.copy()
        z[index] += difference_step
        gradient[index] = (compute_log_volume_at(z) - mode_log_volume) / difference_step
    return gradient


def _compute_log_volume(target: PosteriorDensity, precision: Floats) -> float:
    """Return the log volume of the Gaussian in the output parameters, given the noise parameters."""
    indices = target.forward.output_parameter_indices
    return -0.5 * float(np.linalg.slogdet(precision[np.ix_(indices, indices)])[1])


def _trace_funnel(
    target: PosteriorDensity, mode: ParameterMode, step: Floats
) -> tuple[list[ParameterMode], list[float]]:
    """Return the conditional modes at multiples of `step` on both sides of `mode`, and their log masses."""
    conditional_modes: list[ParameterMode] = []
    log_masses: list[float] = []
    for multiples in (range(_MAX_STEP_COUNT), range(-1, -_MAX_STEP_COUNT, -1)):
        for multiple in multiples:
            conditional_mode = _find_conditional_mode(target, mode, mode.state + multiple * step)
            log_mass = conditional_mode.log_density + _compute_log_volume(target, conditional_mode.precision)
            if not log_mass > max([*log_masses, log_mass]) - _MAX_LOG_MASS_DROP:
                break
            conditional_modes.append(conditional_mode)
            log_masses.append(log_mass)
    return conditional_modes, log_masses


def _find_conditional_mode(target: PosteriorDensity, mode: ParameterMode, z: Floats) -> ParameterMode:
    """Optimise the output parameters for the noise parameters in `z`, in the model linearised at `mode`."""
    indices = target.forward.output_parameter_indices
    linearisation = replace(mode.linearisation, state=z)
    precision = target.compute_precision(linearisation)
    if not np.isfinite(precision).all():
        return ParameterMode(linearisation, -np.inf, mode.precision)
    step = np.zeros(len(z))
    step[indices] = (
        invert_precision(precision[np.ix_(indices, indices)]) @ target.compute_gradient(linearisation)[indices]
    )
    optimal_z = z + step
    outputs = linearisation.outputs + step @ linearisation.jacobian
    log_density = float(target.compute_log_density(optimal_z[None], outputs[None])[0])
    return ParameterMode(replace(linearisation, state=optimal_z, outputs=outputs), log_density, precision)
