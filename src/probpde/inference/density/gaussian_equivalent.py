"""A Gaussian stand-in for Student t noise and censored rows, so that the tests of Gaussian residuals apply to them."""

from dataclasses import replace

import numpy as np
from scipy import special
from sympy import Symbol

from probpde.inference.density.likelihood import AbstractLikelihood, GaussianLikelihood, RobustLikelihood
from probpde.inference.density.noise_covariance import ValueBatch, compute_noise_sd, get_block_slices
from probpde.inference.density.row_densities import compute_cdf
from probpde.inference.random_streams import RandomStream, create_generator
from probpde.model.formulas.evaluation import Formula
from probpde.numerics.arrays import Floats

# The column by which a block's `noise` is multiplied.
_SD_FACTOR = "(sd factor)"
# Below this probability of its limit, a censored measurement is placed at the limit itself.
_MIN_TAIL_PROBABILITY = 1e-100
# A thousand censored rows with this factor weigh as much as one measurement.
_MAX_SD_FACTOR = 30


def create_gaussian_equivalent(
    likelihood: AbstractLikelihood, values: ValueBatch, outputs: Floats
) -> AbstractLikelihood:
    """Return a Gaussian likelihood whose whitened residuals at `outputs` have unit variance if `likelihood` is right.

    A censored measurement is replaced by a draw from beyond its limit, scaled up as its weight in the likelihood is
    low. A row with Student t noise gets the variance that reweighted least squares gives it. The result serves only
    for diagnostics, and is not for sampling.

    Args:
        likelihood: It is returned unchanged if it is Gaussian.
        values: A batch of one.
        outputs: Shape (1, outputs), at the mode.
    """
    if not isinstance(likelihood, RobustLikelihood):
        return likelihood
    problem = likelihood.problem
    generator = create_generator(problem, RandomStream.IMPUTATION)
    approximation = likelihood.approximate(values, outputs)
    all_means = outputs[0, : likelihood.measurement_count] + approximation.shifts[0]
    working_sds = approximation.covariance.noise_whitening.sd[0]
    all_scales = compute_noise_sd(problem, values, outputs)[0]
    blocks = []
    for block, rows in zip(problem.data_blocks, get_block_slices(problem), strict=True):
        assert block.noise is not None
        means = all_means[rows]
        scales = all_scales[rows]
        degrees = block.degrees_of_freedom or np.inf
        standardised = (block.values - means) / scales
        factors: Floats = np.ones(len(means))
        if block.censoring is not None:
            is_censored = block.censoring != 0
            draws = -block.censoring * _draw_below(-block.censoring * standardised, degrees, generator)
            # A draw from far inside a limit says nothing of the fit, and must not count as evidence for it.
            is_inside = block.censoring * standardised < 0
            factors = np.where(is_inside, np.clip(working_sds[rows] / scales, 1, _MAX_SD_FACTOR), 1)
            standardised = np.where(is_censored, draws, standardised)
            block = replace(block, values=np.where(is_censored, means + factors * scales * draws, block.values))
        if block.degrees_of_freedom:
            factors = factors * np.sqrt((degrees + standardised**2) / (degrees + 1))
        if not block.is_gaussian:
            assert block.noise is not None
            columns = {**block.observation.columns, _SD_FACTOR: factors}
            noise = Formula(block.noise.expressions[0] * Symbol(_SD_FACTOR))
            block = replace(block, observation=replace(block.observation, columns=columns), noise=noise)
        blocks.append(replace(block, degrees_of_freedom=None, censoring=None))
    return GaussianLikelihood(replace(problem, data_blocks=tuple(blocks)), likelihood.error, all_scales)


def _draw_below(limits: Floats, degrees_of_freedom: float, generator: np.random.Generator) -> Floats:
    """Return standardised noise, conditioned on being below `limits`."""
    probabilities = compute_cdf(limits, degrees_of_freedom) * generator.random(len(limits))
    if np.isinf(degrees_of_freedom):
        draws = special.ndtri(probabilities)
    else:
        draws = special.stdtrit(degrees_of_freedom, probabilities)
    return np.where(probabilities > _MIN_TAIL_PROBABILITY, draws, limits)
