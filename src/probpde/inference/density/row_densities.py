"""The density of one measurement under Student t noise or censoring, and its local Gaussian approximation."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats

# Relative to a Gaussian row. A measurement far inside its limit has no weight, and its working sd must stay finite.
_MIN_WEIGHT = 1e-10
# In noise sds. Beyond this, the hazard of a normal variable is its asymptote, and the exact formula would cancel.
_MAX_EXACT_DISTANCE = 1e3
# A Newton step with a weight this much below that of reweighted least squares still halves the error.
_MAX_OVERRELAXATION = 1.5
# Tail probabilities of Student's t underflow beyond this many scales.
_MAX_TAIL_DISTANCE = 1e30


class LocalGaussian(NamedTuple):
    """A log density in x = (measurement − output) / noise, with the Gaussian that has the same gradient.

    That Gaussian has the precision `weights` in x, and the residual `residuals`.
    """

    log_densities: Floats
    weights: Floats
    residuals: Floats


class RowDensities:
    """The rows of a problem that are censored or have Student t noise.

    Attributes:
        rows: Their indices among the measurements.
        degrees_of_freedom: Of each of `rows`; infinite for Gaussian noise.
        censoring: Of each of `rows`, as in `DataBlock`.
    """

    def __init__(self, problem: InverseProblem) -> None:
        blocks = problem.data_blocks
        sizes = [len(block.values) for block in blocks]
        degrees_of_freedom = np.repeat([block.degrees_of_freedom or np.inf for block in blocks], sizes)
        censoring = problem.censoring
        self.rows = np.flatnonzero(np.isfinite(degrees_of_freedom) | (censoring != 0))
        self.degrees_of_freedom = degrees_of_freedom[self.rows]
        self.censoring = censoring[self.rows]
        self._groups = []
        for degrees in np.unique(self.degrees_of_freedom).tolist():
            for is_censored in (False, True):
                is_member = (self.degrees_of_freedom == degrees) & ((self.censoring != 0) == is_censored)
                if is_member.any():
                    self._groups.append((np.flatnonzero(is_member), degrees, is_censored))

    def approximate(self, standardised: Floats) -> LocalGaussian:
        """Evaluate at the `standardised` residuals x, of shape (batch, rows). A censored row gives a probability."""
        result = LocalGaussian(*np.empty((3, *standardised.shape)))
        for indices, degrees, is_censored in self._groups:
            if is_censored:
                signs = -self.censoring[indices]
                part = _approximate_tail(signs * standardised[:, indices], degrees)
                part = part._replace(residuals=signs * part.residuals)
            elif len(self._groups) == 1:
                return _approximate_student_t(standardised, degrees)
            else:
                part = _approximate_student_t(standardised[:, indices], degrees)
            for whole, values in zip(result, part, strict=True):
                whole[:, indices] = values
        return result


def compute_cdf(standardised: Floats, degrees_of_freedom: float) -> Floats:
    """`degrees_of_freedom` is infinite for the normal distribution."""
    if math.isinf(degrees_of_freedom):
        return special.ndtr(standardised)
    return special.stdtr(degrees_of_freedom, standardised)


def compute_relative_information(lower: Floats, upper: Floats, degrees_of_freedom: float) -> Floats:
    """Return the Fisher information of a future measurement in its output, over that with Gaussian noise.

    Args:
        lower: The limit below which it is censored, minus the output, in units of `noise`. It may be −inf.
        upper: The same for the upper limit.
        degrees_of_freedom: Infinite for Gaussian noise.
    """
    # The squared score is integrated over the probability, on which it is bounded or nearly so.
    probabilities = (np.arange(2000) + 0.5) / 2000
    if math.isinf(degrees_of_freedom):
        squared_scores = special.ndtri(probabilities) ** 2
    else:
        local = _approximate_student_t(special.stdtrit(degrees_of_freedom, probabilities), degrees_of_freedom)
        squared_scores = (local.weights * local.residuals) ** 2
    cumulative = np.r_[0, np.cumsum(squared_scores)] / len(probabilities)
    information = np.full(np.shape(lower), cumulative[-1])
    for distances in (lower, -upper):
        distances = np.clip(distances, -_MAX_EXACT_DISTANCE, _MAX_EXACT_DISTANCE)
        tail_probabilities = compute_cdf(distances, degrees_of_freedom)
        tail = _approximate_tail(distances, degrees_of_freedom)
        information += tail_probabilities * (tail.weights * tail.residuals) ** 2
        information -= np.interp(tail_probabilities, np.linspace(0, 1, len(cumulative)), cumulative)
    return np.maximum(information, _MIN_WEIGHT)


def get_overrelaxation(degrees_of_freedom: float) -> float:
    """Return the mean weight of reweighted least squares over the Fisher information, which is (ν + 3)/(ν + 1)."""
    return min(1 + 2 / (degrees_of_freedom + 1), _MAX_OVERRELAXATION)


def _approximate_student_t(standardised: Floats, degrees_of_freedom: float) -> LocalGaussian:
    """The true curvature is negative in the tails. This weight is positive, and has the same mean."""
    half = (degrees_of_freedom + 1) / 2
    constant = math.lgamma(half) - math.lgamma(half - 0.5) - 0.5 * math.log(math.pi * degrees_of_freedom)
    denominators = 1 + standardised**2 / degrees_of_freedom
    overrelaxation = get_overrelaxation(degrees_of_freedom)
    weights = (1 + 1 / degrees_of_freedom) / overrelaxation / denominators
    return LocalGaussian(constant - half * np.log(denominators), weights, overrelaxation * standardised)


def _approximate_tail(distances: Floats, degrees_of_freedom: float) -> LocalGaussian:
    """Return the approximation of the log probability that the standardised noise is below `distances`."""
    if math.isinf(degrees_of_freedom):
        log_probabilities = special.log_ndtr(distances)
        hazards = math.sqrt(2 / math.pi) / special.erfcx(-distances / math.sqrt(2))
        weights = np.where(distances < -_MAX_EXACT_DISTANCE, 1, hazards * (hazards + distances))
    else:
        distances = np.clip(distances, -_MAX_TAIL_DISTANCE, _MAX_TAIL_DISTANCE)
        density = _approximate_student_t(distances, degrees_of_freedom)
        # Where the probability underflows, the hazard is close to the magnitude of the density's score.
        scores = np.abs(density.weights * density.residuals)
        with np.errstate(divide="ignore"):
            log_probabilities = np.log(special.stdtr(degrees_of_freedom, distances))
            log_probabilities = np.where(
                np.isneginf(log_probabilities), density.log_densities - np.log(scores), log_probabilities
            )
        hazards = np.exp(density.log_densities - log_probabilities)
        # The true curvature where the limit holds, and else at least the weight that leads back to the limit.
        curvatures = hazards * (hazards + density.weights * density.residuals)
        weights = np.maximum(curvatures, hazards / (np.maximum(-distances, 0) + 2))
    weights = np.maximum(weights, _MIN_WEIGHT * np.minimum(1, np.where(distances < 0, hazards**2, 1)))
    return LocalGaussian(log_probabilities, weights, -hazards / weights)
