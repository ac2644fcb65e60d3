"""The posterior of the sizes of drift, offsets and deviations, by adaptive importance sampling on a lattice.

Each size has a geometric lattice of levels, and level 0 if its component is absent. A lattice, unlike a continuum,
lets many draws share the pass over the rows that each drift needs.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from probpde.inference.error_model.regression import (
    DISPLACEMENT,
    DRIFT,
    DRIFT_LENGTH,
    FIRST_DEVIATION,
    OFFSET,
    Regression,
    compute_drift_sd,
)
from probpde.inference.sampling.importance import resample_indices
from probpde.numerics.arrays import Floats, Indices, Mask

MIN_BAYES_FACTOR = 2.0
"""Correlated errors are adopted above this Bayes factor against independent noise."""

_SINGLE_COMPONENTS = [DRIFT, OFFSET, DISPLACEMENT]
_LEVEL_COUNT = 28
# The first round uses every so many levels.
_COARSE_STRIDE = 4
# The drift's length matters less than its size, so it takes every so many levels.
_LENGTH_STRIDE = 2
_COARSE_LENGTH_STRIDE = 8
# The prior probability of drift, of offsets, of displacements, and of deviations between sensors or experiments.
# It is high since a few sensors seldom tell them apart, and data that have one defect often have another.
_COMPONENT_PROBABILITY = 0.45
# Given that some parameters deviate, the prior probability that any one of them does.
_DEVIATION_PROBABILITY = 0.7
# The smallest size, in standard errors of one group's effect. Smaller effects hardly change an interval.
_MIN_STANDARD_ERRORS = 1.2
# The largest offset or deviation moves the outputs by this fraction of their sd, or else by this many noise sds.
_MAX_SIGNAL_FRACTION = 0.5
_MIN_LARGEST_EFFECT = 10.0
# In prior sds.
_MAX_DEVIATION = 3.0
# With this innovation sd, the white noise is a tenth of the variance of a difference, and so is negligible.
_MAX_DRIFT_INNOVATION = 3.0
# In noise sds. A larger drift contradicts a stated noise.
_MAX_STATED_DRIFT_SD = 20.0
# In lengths of a series. A drift with this correlation length is a random walk.
_MAX_RELATIVE_DRIFT_LENGTH = 2.0
# The first round's estimate is noisy, so the search continues from this fraction of the required Bayes factor.
_SCREENING_FRACTION = 0.4
# In levels: the sd of the kernel that smooths the proposal, for each round after the first.
_KERNEL_WIDTHS = (2.0, 1.5, 1.0, 1.0)
_COARSE_PROPOSAL_WEIGHT = 0.08
_MIN_ADAPTATION_ESS = 8
_MIN_FINAL_EFFICIENCY = 0.25
_DRAW_COUNT_RANGE = (48, 400)
# Bounds the floating-point operations of one round.
_MAX_OPERATION_COUNT = 2e8
# A component is reported, and enters the Gaussian approximation, above this posterior probability.
_MIN_REPORTED_PROBABILITY = 0.5

POSTERIOR_DRAW_COUNT = 96


@dataclass(frozen=True)
class SizePosterior:
    draws: Floats
    """Shape (POSTERIOR_DRAW_COUNT, sizes)."""
    probabilities: Floats
    """Shape (sizes,): the probability that each size is not zero."""
    log_evidence: float
    """In the units of `Regression.evaluate_sizes`."""
    log_bayes_factor: float
    """Of any correlated errors against none."""

    def select_sizes(self, quantile: float) -> Floats:
        """Return that quantile of each probable size given that it is not zero, and zero for the others."""
        probabilities = self.probabilities.copy()
        probabilities[DRIFT_LENGTH] = 0
        is_selected = probabilities >= min(_MIN_REPORTED_PROBABILITY, probabilities.max())
        sizes = np.zeros(len(probabilities))
        for index in np.flatnonzero(is_selected):
            draws = self.draws[:, index]
            sizes[index] = np.quantile(draws[draws > 0], quantile, method="nearest")
        lengths = self.draws[self.draws[:, DRIFT] > 0, DRIFT_LENGTH]
        sizes[DRIFT_LENGTH] = np.quantile(lengths, 0.5, method="nearest") if len(lengths) else 1.0
        return sizes


class _SizePrior:
    """Each component is absent, or has a log-uniform size."""

    def __init__(self, regression: Regression, signal_sd: float) -> None:
        layout = regression.layout
        self._regression = regression
        series_length = float(np.median(layout.row_counts[layout.group_indices]))
        max_effect = max(_MAX_SIGNAL_FRACTION * signal_sd, _MIN_LARGEST_EFFECT)
        patterns = np.vstack([regression.sensor_patterns, regression.system[regression.deviating_indices]])
        is_possible = patterns.any(axis=1)
        patterns[~is_possible] = 1
        group_norms = np.sqrt(np.add.reduceat(patterns**2, layout.starts, axis=1))
        rms_norms = np.sqrt(np.mean(group_norms**2, axis=1))
        lower = _MIN_STANDARD_ERRORS / rms_norms
        upper = max_effect / np.sqrt(np.mean(patterns**2, axis=1))
        deviations = slice(len(regression.sensor_patterns), None)
        upper[deviations] = np.maximum(np.minimum(upper[deviations], _MAX_DEVIATION), 2 * lower[deviations])
        bounds = [
            (min(2 / series_length, 1.0), _MAX_DRIFT_INNOVATION),
            (1.0, _MAX_RELATIVE_DRIFT_LENGTH * self._compute_span()),
            *zip(lower, upper, strict=True),
        ]
        deviation_count = len(regression.deviating_indices)
        self._deviation_slices = [slice(FIRST_DEVIATION, FIRST_DEVIATION + deviation_count)] * bool(deviation_count)
        if deviation_count and layout.has_nested_groups:
            self._deviation_slices.append(slice(FIRST_DEVIATION + deviation_count, None))
            groups_per_experiment = len(layout.starts) / len(layout.experiment_starts)
            bounds += zip(lower[deviations] / np.sqrt(groups_per_experiment), upper[deviations], strict=True)
        smallest, largest = np.transpose(bounds)
        self.lattices: Floats = np.pad(np.geomspace(smallest, largest, _LEVEL_COUNT).T, ((0, 0), (1, 0)))
        """Shape (sizes, 1 + levels)."""

        self.presence: Floats = np.full(len(bounds), _COMPONENT_PROBABILITY)
        """The marginal probability that each size is not zero."""
        self.presence[DRIFT] *= layout.distances is not None
        self.presence[DRIFT_LENGTH] = 1
        self.presence[DISPLACEMENT] *= is_possible[DISPLACEMENT - OFFSET]
        self.presence[FIRST_DEVIATION:] *= _DEVIATION_PROBABILITY
        self.level_weights = self.build_level_weights(1, _LENGTH_STRIDE)

    def _compute_span(self) -> float:
        distances = self._regression.layout.distances
        if distances is None:
            return 1.0
        return float(np.add.reduceat(np.where(np.isinf(distances), 1, distances), self._regression.layout.starts).max())

    def build_level_weights(self, stride: int, length_stride: int) -> Floats:
        """Return the uniform distribution over every `stride`th level, with shape (sizes, levels)."""
        weights = np.zeros((len(self.lattices), _LEVEL_COUNT))
        weights[:, stride // 2 :: stride] = 1
        weights[DRIFT_LENGTH] = np.arange(_LEVEL_COUNT) % length_stride == 0
        return weights / weights.sum(axis=1, keepdims=True)

    def get_sizes(self, levels: Indices) -> Floats:
        return self.lattices[np.arange(len(self.lattices)), levels]

    def compute_log_probabilities(self, levels: Indices, level_weights: Floats) -> Floats:
        """Return the log prior of each row of `levels`, with `level_weights` for the sizes that are present."""
        is_present = levels > 0
        factors = np.where(is_present, level_weights[np.arange(len(level_weights)), levels - 1], 1.0)
        probabilities = factors.prod(axis=1)
        for index in _SINGLE_COMPONENTS:
            probabilities *= np.where(is_present[:, index], self.presence[index], 1 - self.presence[index])
        for columns in self._deviation_slices:
            deviates = is_present[:, columns]
            conditional = np.where(deviates, _DEVIATION_PROBABILITY, 1 - _DEVIATION_PROBABILITY).prod(axis=1)
            probabilities *= _COMPONENT_PROBABILITY * conditional + (1 - _COMPONENT_PROBABILITY) * ~deviates.any(axis=1)
        if self._regression.has_stated_noise:
            sizes = self.get_sizes(levels)
            probabilities *= compute_drift_sd(sizes[:, DRIFT], sizes[:, DRIFT_LENGTH]) <= _MAX_STATED_DRIFT_SD
        return np.log(np.maximum(probabilities, 1e-300)) - np.where(probabilities > 0, 0, np.inf)

    def compute_null_probability(self) -> float:
        no_deviation = (1 - _DEVIATION_PROBABILITY) ** len(self._regression.deviating_indices)
        level_probability = 1 - _COMPONENT_PROBABILITY * (1 - no_deviation)
        return float(np.prod(1 - self.presence[_SINGLE_COMPONENTS]) * level_probability ** len(self._deviation_slices))


@dataclass(frozen=True)
class _WeightedLevels:
    levels: Indices
    """Shape (draws, sizes)."""
    log_weights: Floats
    """Relative to independent noise. Draws without any component have the weight zero."""

    @property
    def log_mean_weight(self) -> float:
        return float(special.logsumexp(self.log_weights) - np.log(len(self.log_weights)))

    @property
    def ess(self) -> float:
        return _compute_ess(self.log_weights)


def sample_sizes(regression: Regression, signal_sd: float, generator: np.random.Generator) -> SizePosterior | None:
    """Return the posterior of the sizes, or None if the measurements do not favour correlated errors.

    Args:
        regression: The measurements.
        signal_sd: The sd of the outputs, in units of the noise. It bounds the offsets and the deviations.
        generator: The source of random numbers.
    """
    prior = _SizePrior(regression, signal_sd)
    null_sizes = prior.lattices[None, :, 0]
    null_log_likelihood = float(regression.evaluate_sizes(null_sizes).log_likelihoods[0])
    null_probability = prior.compute_null_probability()
    column_count = len(regression.system)
    operation_count = column_count**2 * (column_count + len(regression.layout.starts) * regression.size_count)
    draw_count = int(np.clip(_MAX_OPERATION_COUNT / operation_count, *_DRAW_COUNT_RANGE))

    def draw_sample(proposal: Floats, level_weights: Floats) -> _WeightedLevels:
        levels = _draw_levels(proposal, draw_count, generator)
        log_weights = prior.compute_log_probabilities(levels, level_weights)
        log_weights -= np.log(proposal[np.arange(len(proposal)), levels]).sum(axis=1)
        log_weights[~_has_component(levels)] = -np.inf
        is_possible = np.isfinite(log_weights)
        log_likelihoods = regression.evaluate_sizes(prior.get_sizes(levels[is_possible])).log_likelihoods
        log_weights[is_possible] += np.nan_to_num(log_likelihoods - null_log_likelihood, nan=-np.inf)
        return _WeightedLevels(levels, log_weights)

    def compute_log_bayes_factor(sample: _WeightedLevels) -> float:
        return sample.log_mean_weight - float(np.log1p(-null_probability))

    coarse_weights = prior.build_level_weights(_COARSE_STRIDE, _COARSE_LENGTH_STRIDE)
    presence = prior.presence[:, None]
    coarse_proposal = np.hstack([1 - presence, presence * coarse_weights])
    sample = draw_sample(coarse_proposal, coarse_weights)
    if not compute_log_bayes_factor(sample) > np.log(_SCREENING_FRACTION * MIN_BAYES_FACTOR):
        return None
    for kernel_width in _KERNEL_WIDTHS:
        proposal = _fit_proposal(sample, prior.level_weights, kernel_width)
        proposal += _COARSE_PROPOSAL_WEIGHT * (coarse_proposal - proposal)
        sample = draw_sample(proposal, prior.level_weights)
        if sample.ess > _MIN_FINAL_EFFICIENCY * draw_count:
            break
    log_bayes_factor = compute_log_bayes_factor(sample)
    if not log_bayes_factor > np.log(MIN_BAYES_FACTOR):
        return None

    log_masses = np.r_[sample.log_weights - np.log(draw_count), np.log(null_probability)]
    sizes = np.vstack([prior.get_sizes(sample.levels), null_sizes])
    # Sorting stratifies the systematic resampling by the largest effects, which determine the tails.
    relative_sizes = sizes[:, OFFSET:] / prior.lattices[OFFSET:, 1]
    order = np.argsort(relative_sizes.max(axis=1), kind="stable")
    ranks = resample_indices(special.softmax(log_masses)[order], POSTERIOR_DRAW_COUNT, generator)
    indices = order[ranks]
    draws = sizes[indices]
    log_evidence = null_log_likelihood + float(special.logsumexp(log_masses))
    return SizePosterior(draws, (draws > 0).mean(axis=0), log_evidence, log_bayes_factor)


def _has_component(levels: Indices) -> Mask:
    return np.delete(levels, DRIFT_LENGTH, axis=1).any(axis=1)


def _compute_ess(log_weights: Floats) -> float:
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.sum() ** 2 / (weights @ weights))


def _draw_levels(proposal: Floats, count: int, generator: np.random.Generator) -> Indices:
    """Return a Latin hypercube sample, of shape (count, sizes), of independent distributions over the levels."""
    return np.column_stack([resample_indices(weights, count, generator) for weights in proposal])


def _fit_proposal(sample: _WeightedLevels, level_weights: Floats, kernel_width: float) -> Floats:
    """Return each size's smoothed marginal distribution, with shape (sizes, 1 + levels)."""
    log_weights = sample.log_weights
    min_ess = min(_MIN_ADAPTATION_ESS, np.isfinite(log_weights).sum() / 2)
    while _compute_ess(log_weights) < min_ess:
        log_weights = 0.7 * log_weights
    weights = special.softmax(log_weights)
    marginals = np.array([np.bincount(levels, weights, 1 + _LEVEL_COUNT) for levels in sample.levels.T])
    distances = np.subtract.outer(np.arange(_LEVEL_COUNT), np.arange(_LEVEL_COUNT))
    widths = np.full(len(marginals), kernel_width)
    widths[DRIFT_LENGTH] *= _LENGTH_STRIDE
    kernels = np.exp(-0.5 * (distances / widths[:, None, None]) ** 2) * (level_weights > 0)[:, None]
    kernels /= kernels.sum(axis=2, keepdims=True)
    present_marginals = marginals[:, 1:]
    smoothed = np.einsum("si,sij->sj", present_marginals, kernels)
    marginals[:, 1:] = smoothed
    return marginals
