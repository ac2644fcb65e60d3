"""The posterior density of the parameters' standard normal variables `z`, with its gradient and precision."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from probpde.inference.density.likelihood import AbstractLikelihood
from probpde.inference.density.noise_covariance import compute_noise_sd
from probpde.inference.forward.differences import Linearisation, choose_difference_step, compute_forward_differences
from probpde.inference.forward.forward_model import (
    ForwardMap,
    ForwardModel,
    has_failed,
    has_no_solution,
    uses_adaptive_integrator,
)
from probpde.inference.forward.parameter_space import transform_to_parameters
from probpde.numerics.arrays import Floats

_CHUNK_ENTRY_COUNT = 4_000_000
_MIN_INITIAL_STEP = 1e-4
# As a fraction of the parameter's conditional posterior sd. It is safe from both rounding error and curvature.
_STEP_FRACTION = 0.3
# The jitter of an adaptive integrator is relative to the signal, so the change of the outputs must be too. This
# multiplies the square root of the jitter, at which its effect would balance that of the curvature.
_JITTER_STEP_FACTOR = 0.5
# In prior sds.
_STEP_RANGE = (1e-11, 1e-2)
# A difference is repeated if its step was this many times too long.
_MAX_STEP_RATIO = 100
_MAX_DIFFERENCE_PASSES = 4


@dataclass(frozen=True)
class PosteriorDensity:
    forward: ForwardModel
    likelihood: AbstractLikelihood
    prior_weight: float = 1.0
    """The exponent of the prior. Near zero, the modes are those of the likelihood."""
    rival_log_density: float = -np.inf
    """The maximum on another solution branch. A mode that is far below it needs no precise location."""

    @property
    def dimension(self) -> int:
        return len(self.forward.problem.priors)

    @property
    def initial_step(self) -> float:
        """The finite-difference step while the width of the posterior is unknown."""
        return choose_difference_step(self.forward, _MIN_INITIAL_STEP)

    def compute_log_density(self, z: Floats, outputs: Floats) -> Floats:
        """Return log(likelihood × normalised prior) for each row: −inf with no solution, and NaN where undefined.

        Args:
            z: Shape (batch, parameters).
            outputs: Shape (batch, outputs), from a `ForwardMap`.
        """
        return self.combine_terms(self.compute_terms(z, outputs))

    def compute_terms(self, z: Floats, outputs: Floats) -> Floats:
        """Return those of `AbstractLikelihood.compute_terms`, with the log prior added to the first."""
        lacks_solution = has_no_solution(outputs)
        if lacks_solution.any():
            outputs = np.where(lacks_solution[:, None], np.nan, outputs)
        terms = self.likelihood.compute_terms(transform_to_parameters(self.forward.problem, z), outputs)
        terms[:, 0] += self.prior_weight * compute_log_prior(z)
        terms[lacks_solution] = np.r_[-np.inf, np.zeros(terms.shape[1] - 1)]
        return terms

    def combine_terms(self, terms: Floats) -> Floats:
        return self.likelihood.combine_terms(terms)

    def make_log_density(self, forward_map: ForwardMap) -> Callable[[Floats], Floats]:
        """Return the log density as a function of `z` alone."""
        return lambda z: self.combine_terms(self.evaluate_terms(forward_map, z))

    def evaluate_terms(self, forward_map: ForwardMap, z: Floats) -> Floats:
        """Apply `forward_map` and `compute_terms` in chunks, to bound the memory."""
        chunk_size = max(1, _CHUNK_ENTRY_COUNT // self.forward.output_count)
        # Unlike `split_into_slices`, this gives an empty batch one chunk.
        chunks = np.split(z, range(chunk_size, len(z), chunk_size))
        return np.concatenate([self.compute_terms(chunk, forward_map(chunk)) for chunk in chunks])

    def compute_noise_sd(self, state: Floats, outputs: Floats) -> Floats:
        """Return each measurement's noise sd, for a single `state` and its `outputs`."""
        problem = self.forward.problem
        return compute_noise_sd(problem, transform_to_parameters(problem, state[None]), outputs[None])[0]

    def linearise(self, z: Floats, outputs: Floats, steps: Floats | None = None) -> Linearisation:
        """Return the Jacobian by one-sided differences, with steps adapted to the width of the posterior.

        Args:
            z: Shape (parameters,).
            outputs: Those at `z`.
            steps: The signed steps to try first. A step whose solve fails is reversed.
        """
        forward = self.forward
        covariance = self.likelihood.build_covariance_at(z, outputs)
        cache_key = z[forward.output_parameter_indices].tobytes()
        cached = forward.cached_jacobian
        # A mode is optimised again under each new Σ, which does not change its Jacobian.
        if cached and cached[0] == cache_key:
            jacobian = cached[1].copy()
            steps = cached[2]
            pending_indices = forward.output_parameter_indices[:0]
        else:
            jacobian = np.zeros((self.dimension, len(outputs)))
            steps = np.full(self.dimension, self.initial_step) if steps is None else steps
            pending_indices = forward.output_parameter_indices
        used_steps = steps.copy()
        step_fraction = _STEP_FRACTION
        if uses_adaptive_integrator(forward.problem) and forward.batch_size == 1:
            measured = outputs[None, : self.likelihood.measurement_count]
            signal_to_noise = float(np.linalg.norm(covariance.whiten(measured - np.median(measured))))
            step_fraction = max(step_fraction, _JITTER_STEP_FACTOR * self.initial_step * signal_to_noise)
        for _ in range(_MAX_DIFFERENCE_PASSES):
            failed_indices = pending_indices[:0]
            if len(pending_indices):
                differences = compute_forward_differences(forward, z, outputs, np.diag(steps)[pending_indices])
                jacobian[pending_indices] = np.nan_to_num(differences * np.sign(steps[pending_indices, None]))
                used_steps[pending_indices] = steps[pending_indices]
                failed_indices = pending_indices[has_failed(differences)]
            sensitivities = np.linalg.norm(covariance.whiten(jacobian[:, : self.likelihood.measurement_count]), axis=1)
            next_steps = np.clip(step_fraction / np.maximum(sensitivities, 1), *_STEP_RANGE) * np.sign(steps)
            next_steps[failed_indices] = -steps[failed_indices]
            steps = next_steps
            is_too_long = np.abs(used_steps) > _MAX_STEP_RATIO * np.abs(steps)
            pending_indices = np.union1d(
                failed_indices, forward.output_parameter_indices[is_too_long[forward.output_parameter_indices]]
            )
            if not len(pending_indices):
                forward.cached_jacobian = (cache_key, jacobian, used_steps)
                break
        return Linearisation(z, outputs, jacobian, steps)

    def compute_gradient(self, linearisation: Linearisation) -> Floats:
        """Return the gradient of the log density, by central differences of the linearised model."""
        z, outputs = linearisation.compute_perturbed_states()
        forward_values, backward_values = np.split(self.compute_log_density(z, outputs), 2)
        return np.nan_to_num((forward_values - backward_values) / (2 * linearisation.steps))

    def compute_precision(self, linearisation: Linearisation) -> Floats:
        """Return the Fisher information plus the prior's precision, with shape (parameters, parameters)."""
        likelihood = self.likelihood
        covariance = likelihood.build_covariance_at(linearisation.state, linearisation.outputs)
        mean_scores = covariance.whiten(linearisation.jacobian[:, : likelihood.measurement_count])
        z, outputs = linearisation.compute_perturbed_states()
        noise_scores = likelihood.compute_noise_scores(
            transform_to_parameters(self.forward.problem, z), outputs, linearisation.steps
        )
        noise_scores = (noise_scores * covariance.compute_noise_fractions()).reshape(self.dimension, -1)
        information = mean_scores @ mean_scores.T + noise_scores @ noise_scores.T
        return information + self.prior_weight * np.eye(self.dimension)


def compute_log_prior(z: Floats) -> Floats:
    """Return the standard normal log density over the last axis."""
    return -0.5 * ((z**2).sum(axis=-1) + z.shape[-1] * np.log(2 * np.pi))


def invert_precision(precision: Floats) -> Floats:
    """Invert a precision that includes the prior's, so that any eigenvalue below 1 is due to rounding error."""
    scale = 1 / np.sqrt(np.diagonal(precision))
    eigenvalues, eigenvectors = np.linalg.eigh(precision * scale * scale[:, None])
    eigenvalues = np.maximum(eigenvalues, max(1e-15, scale.min() ** 2))
    factor = eigenvectors * scale[:, None] / np.sqrt(eigenvalues)
    return factor @ factor.T
