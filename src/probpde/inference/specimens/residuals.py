"""What the residuals of all the specimens show: outliers, autocorrelation, and a poor fit."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import special

from probpde.errors import ResultWarning, WarningCode, format_names
from probpde.inference.specimens.likelihood import Contamination, SpecimenLikelihood
from probpde.model.observations.noise import add_correlation_parameters, group_by_quantity
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats

_OUTLIER_FRACTIONS = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)
_OUTLIER_INFLATIONS = (4, 8, 16, 32, 64, 200, 1000)
# The noise level is free in this comparison, so that a noise that is stated too small does not count as outliers.
_SCALE_ITERATION_COUNT = 8
# In log likelihood. It allows for the choice among the mixtures, and leaves a Bayes factor of about 100.
_MIN_OUTLIER_GAIN = 8.0
# In standard errors. Fitting a specimen's own parameters lowers the autocorrelation, so the test is conservative.
_MIN_AUTOCORRELATION_SCORE = 3.0
_SIGNIFICANCE_LEVEL = 1e-3
# The noise may be stated this much too small before the excess is worth a warning, however significant it is.
_MAX_TOLERATED_RMS = 1.1
# The median residual, as an RMS over the noise sd, beyond which nothing that the model says can be trusted.
_MAX_GROSS_RMS = 5.0
_NORMAL_MEDIAN_MAGNITUDE = 0.6745


def estimate_contamination(likelihood: SpecimenLikelihood, standardised: Floats) -> Contamination | None:
    """Return the mixture that best explains the `standardised` residuals, if it is clearly better than a Gaussian."""
    residuals = standardised[likelihood.may_be_outlier]
    if not residuals.any():
        return None
    squares = residuals**2
    gaussian_log_likelihood = -0.5 * len(squares) * (1 + np.log(squares.mean()))

    def compute_log_likelihood(mixture: Contamination) -> float:
        variance = max(np.median(squares) / _NORMAL_MEDIAN_MAGNITUDE**2, 1e-6 * squares.mean())
        for _ in range(_SCALE_ITERATION_COUNT):
            probabilities = special.expit(mixture.compute_log_odds(residuals / variance**0.5))
            variance = np.mean(squares * (1 - probabilities + probabilities / mixture.inflation**2))
        return float(np.sum(mixture.compute_log_density(residuals / variance**0.5) - 0.5 * np.log(variance)))

    mixtures = itertools.starmap(Contamination, itertools.product(_OUTLIER_FRACTIONS, _OUTLIER_INFLATIONS))
    log_likelihoods = {mixture: compute_log_likelihood(mixture) for mixture in mixtures}
    best = max(log_likelihoods, key=log_likelihoods.__getitem__)
    return best if log_likelihoods[best] > gaussian_log_likelihood + _MIN_OUTLIER_GAIN else None


def add_detected_correlation(likelihood: SpecimenLikelihood, residuals: Floats) -> InverseProblem | None:
    """Return the problem with AR(1) noise for each quantity whose `residuals` are autocorrelated, if any are."""
    problem = likelihood.layout.problem
    blocks = problem.data_blocks
    quantities = group_by_quantity(blocks, lambda block: block.may_be_correlated and block.is_gaussian)
    if not quantities:
        return None
    predecessors = [likelihood.find_predecessors(axis) for axis in range(problem.domain.dimension)]
    groups = []
    for indices in quantities:
        is_selected = likelihood.broadcast_blocks([index in indices for index in range(len(blocks))]) > 0
        scores = []
        for previous in predecessors:
            has_predecessor = is_selected & (previous != np.arange(likelihood.layout.width))
            products = (residuals * np.take_along_axis(residuals, previous, axis=1))[has_predecessor]
            scores.append(products.sum() / (np.linalg.norm(products) + 1e-300))
        if max(scores) > _MIN_AUTOCORRELATION_SCORE:
            groups.append((indices, int(np.argmax(scores))))
    if not groups:
        return None
    data_blocks, priors = add_correlation_parameters(blocks, groups, problem.priors, problem.predictions)
    return replace(problem, data_blocks=tuple(data_blocks), priors=priors)


def iterate_misfit_warnings(likelihood: SpecimenLikelihood, standardised: Floats) -> Iterator[ResultWarning]:
    """`standardised` are the residuals at the mode over the noise sd, with shape (specimens, width)."""
    specimens = likelihood.layout.problem.specimens
    assert specimens is not None
    is_used = likelihood.layout.is_measured & (likelihood.censoring == 0)
    if not is_used.any():
        return
    robust_rms = np.median(np.abs(standardised[is_used])) / _NORMAL_MEDIAN_MAGNITUDE
    if robust_rms > _MAX_GROSS_RMS:
        yield ResultWarning(
            WarningCode.UNRESOLVED,
            f"The model does not fit: the residuals are {robust_rms:.3g} times the noise. Check the equations, the "
            "priors and `noise`.",
        )
        return
    is_used &= ~likelihood.find_outliers(standardised)
    is_used &= (
        likelihood.broadcast_blocks([not block.degrees_of_freedom for block in likelihood.layout.problem.data_blocks])
        > 0
    )
    misfits = (standardised**2 * is_used).sum(axis=1)
    counts = is_used.sum(axis=1)
    rms = np.sqrt(misfits.sum() / max(counts.sum(), 1))
    if rms > _MAX_TOLERATED_RMS and special.chdtrc(counts.sum(), misfits.sum()) < _SIGNIFICANCE_LEVEL:
        yield ResultWarning(
            WarningCode.POOR_FIT,
            f"The residuals are {rms:.2g} times the noise, so the credible intervals are too narrow. Omit `noise` to "
            f"estimate it, or give each {specimens.column} its own value of a parameter that is now shared.",
        )
        return
    p_values = special.chdtrc(np.maximum(counts, 1), misfits)
    # A specimen with mostly outliers is not described by the model either.
    is_mostly_outliers = likelihood.find_outliers(standardised).sum(axis=1) > np.maximum(counts, 2)
    poor_indices = np.flatnonzero((p_values < _SIGNIFICANCE_LEVEL / len(specimens)) | is_mostly_outliers)
    if len(poor_indices):
        labels = format_names(specimens.labels[index] for index in poor_indices[np.argsort(p_values[poor_indices])])
        yield ResultWarning(
            WarningCode.POOR_FIT,
            f"The model does not fit {specimens.column} {labels} ({len(poor_indices):,} of {len(specimens):,}), so "
            "those estimates are unreliable. Check their measurements.",
        )
