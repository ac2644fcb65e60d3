"""Adaptive importance sampling, verified by the Pareto shape of the largest weights."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from probpde.inference.sampling.convergence import are_weights_reliable, estimate_pareto_k
from probpde.inference.sampling.log_density import LogDensity, floor_log_values
from probpde.inference.sampling.proposals import Mixture, fit_defensive_mixture, fit_mixture
from probpde.numerics.arrays import Floats, Indices

# The efficiency is the ESS over the number of draws. Adaptation stops at the first of these values, or at the second
# if the last round raised the ESS by less than `_MIN_ESS_GROWTH`.
_TARGET_EFFICIENCY = 0.5
_ACCEPTABLE_EFFICIENCY = 0.15
_MIN_ESS_GROWTH = 1.2
_INITIAL_PROPOSAL_WEIGHT = 0.1
# About the size of the tail to which the Pareto shape is fitted.
_MIN_HEAVY_DRAW_COUNT = 300
_HEAVY_DRAW_WEIGHT = 0.25


@dataclass(frozen=True)
class ImportanceWeights:
    log_weights: Floats
    """Shape (draws,). NaN where the density could not be evaluated."""

    @property
    def weights(self) -> Floats:
        """Normalised to sum to 1."""
        return special.softmax(floor_log_values(self.log_weights))

    @property
    def ess(self) -> float:
        return float(1 / (self.weights**2).sum())

    @property
    def log_evidence(self) -> float:
        log_total = float(special.logsumexp(floor_log_values(self.log_weights)))
        return log_total - math.log(len(self.log_weights))

    @property
    def log_evidence_error(self) -> float:
        """The Monte Carlo sd of `log_evidence`."""
        return math.sqrt(max(1 / self.ess - 1 / len(self.log_weights), 0))

    @property
    def pareto_shape(self) -> float:
        return estimate_pareto_k(self.weights)

    @property
    def is_reliable(self) -> bool:
        return are_weights_reliable(self.weights)


@dataclass(frozen=True)
class ImportanceSample(ImportanceWeights):
    states: Floats
    """The draws of `proposal`, with shape (draws, dimension)."""
    proposal: Mixture

    def compute_moments(self) -> tuple[Floats, Floats]:
        """Return the weighted mean and sd of each coordinate."""
        weights = self.weights
        mean = weights @ self.states
        return mean, np.sqrt(weights @ (self.states - mean) ** 2)

    def resample_states(self, count: int, generator: np.random.Generator) -> Floats:
        return self.states[resample_indices(self.weights, count, generator)]


def draw_importance_sample(
    log_density: LogDensity, proposal: Mixture, count: int, generator: np.random.Generator
) -> ImportanceSample:
    states = proposal.draw_states(count, generator)
    return ImportanceSample(log_density(states) - proposal.compute_log_density(states), states, proposal)


def adapt_proposal(
    log_density: LogDensity, initial: Mixture, count: int, generator: np.random.Generator, *, max_rounds: int = 5
) -> ImportanceSample:
    """Refit the proposal to its own weighted draws until the weights are even enough.

    Args:
        log_density: The distribution to sample.
        initial: The first proposal. It remains a component of every later one.
        count: The number of draws in each round.
        generator: The source of random numbers.
        max_rounds: Includes the round that draws from `initial`.

    Returns:
        The sample of the last round, which may still be unreliable.
    """
    sample = draw_importance_sample(log_density, initial, count, generator)
    for _ in range(max_rounds - 1):
        if sample.is_reliable and sample.ess > _TARGET_EFFICIENCY * count:
            break
        tempered = _temper_weights(sample)
        if tempered is None:
            break
        states = sample.states[resample_indices(tempered.weights, count, generator)]
        proposal = fit_defensive_mixture(states, tempered.ess, initial, _INITIAL_PROPOSAL_WEIGHT)
        previous = sample
        sample = draw_importance_sample(log_density, proposal, count, generator)
        has_stagnated = _ACCEPTABLE_EFFICIENCY * count < sample.ess < _MIN_ESS_GROWTH * previous.ess
        if has_stagnated and sample.is_reliable and previous.is_reliable:
            break
    return sample


def cover_heavy_draws(sample: ImportanceSample) -> Mixture:
    """Return the proposal of `sample`, mixed with one that is fitted to the draws with the largest weights."""
    count = max(_MIN_HEAVY_DRAW_COUNT, 10 * sample.states.shape[1] ** 2)
    heavy_states = sample.states[np.argsort(-sample.weights, kind="stable")[:count]]
    fitted = fit_mixture(heavy_states, len(heavy_states))
    return sample.proposal.mix_with(fitted.mix_with(fitted.with_scale_factor(2), 0.3), _HEAVY_DRAW_WEIGHT)


def _temper_weights(sample: ImportanceSample) -> ImportanceWeights | None:
    """Return the weights raised to the largest power whose ESS determines a covariance, or None if there is none.

    A proposal that is fitted to such weights moves part of the way to the posterior.
    """
    count, dimension = sample.states.shape
    min_ess = min(max(10 * dimension, dimension**2), 0.25 * count)
    for power in 0.8 ** np.arange(20):
        tempered = ImportanceWeights(power * sample.log_weights)
        if tempered.ess >= min_ess:
            return tempered
    return None


def resample_indices(weights: Floats, count: int, generator: np.random.Generator) -> Indices:
    """Return `count` indices into the normalised `weights`, in random order.

    This is systematic resampling, which repeats no index more often than its weight demands.
    """
    quantiles = (np.arange(count) + generator.random()) / count
    indices = np.searchsorted(np.cumsum(weights), quantiles)
    return generator.permutation(np.minimum(indices, len(weights) - 1))
