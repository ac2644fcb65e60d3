"""Statistics that every sampler shares: Pareto k, effective sample size (ESS), R-hat and bridge sampling."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from probpde.errors import CheckFailure, FailureCode
from probpde.inference.sampling.log_density import floor_log_values
from probpde.numerics.arrays import Floats

# Beyond this shape no practical sample size is enough (Vehtari et al., 2024).
_MAX_PARETO_K = 0.7
# Over the mean weight. Weights that are nearly equal can still fit a heavy tail, within a range too small to matter.
_MAX_HARMLESS_WEIGHT_RATIO = 3
# The thresholds of Vehtari et al. (2021), for the rank-normalised split R-hat and for the bulk and tail ESS.
_MAX_R_HAT = 1.01
_MIN_ESS = 400
_TAIL_PROBABILITY = 0.05
# Below this R-hat the chains lack only length, so they are extended and not warmed up again.
_MAX_WARMED_UP_R_HAT = 1.03
# Of one extension: enough that a pass is not mere noise in the diagnostics, and little enough to waste few solves.
_LENGTH_FACTOR_RANGE = (1.25, 3.0)
_MAX_BRIDGE_ITERATIONS = 200
_BRIDGE_TOLERANCE = 1e-9

MAX_REPORTED_DIAGNOSTIC = 99.0
"""Pareto k and R-hat may be infinite, which JSON cannot hold, so a result reports at most this."""


def estimate_pareto_k(weights: Floats) -> float:
    """Return the shape of a generalised Pareto distribution fitted to the largest `weights`.

    This is Zhang and Stephens's method. ArviZ has it, and the tests compare the two, but importing ArviZ would add a
    fifth to a typical run.
    """
    tail_size = int(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    largest = np.sort(weights)[-tail_size - 1 :]
    exceedances = (largest[1:] - largest[0]) / largest[-1]
    first_quartile = exceedances[int(tail_size / 4 + 0.5) - 1]
    if first_quartile < 1e-200:
        return math.inf if exceedances[-1] > 1e-9 else 0.0
    grid_size = 30 + math.isqrt(tail_size)
    grid = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    rates = 1 / exceedances[-1] + grid / (3 * first_quartile)
    shapes = np.log1p(-rates[:, None] * exceedances).mean(axis=1)
    profile_log_likelihoods = tail_size * (np.log(-rates / shapes) - shapes - 1)
    mean_rate = special.softmax(profile_log_likelihoods) @ rates
    shape = np.log1p(-mean_rate * exceedances).mean()
    # A weak prior, worth 10 weights, shrinks the estimate towards 0.5.
    return float((tail_size * shape + 5) / (tail_size + 10))


def are_weights_reliable(weights: Floats) -> bool:
    """Return whether S normalised importance weights have a Pareto k below min(1 - 1/log10(S), 0.7)."""
    threshold = min(1 - 1 / math.log10(len(weights)), _MAX_PARETO_K)
    return estimate_pareto_k(weights) < threshold or float(weights.max()) * len(weights) < _MAX_HARMLESS_WEIGHT_RATIO


@dataclass(frozen=True)
class MixingDiagnostics:
    bulk_ess: Floats
    """Of each quantity."""
    tail_ess: float
    """The smallest among the quantities."""
    r_hat: float
    """The largest among the quantities. It is infinite if one of them is constant."""

    @property
    def min_bulk_ess(self) -> float:
        return float(self.bulk_ess.min())

    @property
    def is_warmed_up(self) -> bool:
        return self.r_hat < _MAX_WARMED_UP_R_HAT

    @property
    def required_ess_ratio(self) -> float:
        """The required ESS over the smaller of the bulk and tail ESS."""
        return _MIN_ESS / max(min(self.min_bulk_ess, self.tail_ess), 1)

    def estimate_length_factor(self) -> float:
        """Return how many times longer to make the chains before they are checked again."""
        factor = max(self.required_ess_ratio, (self.r_hat - 1) / (_MAX_R_HAT - 1))
        return float(np.clip(factor, *_LENGTH_FACTOR_RANGE))

    def check_mixing(self) -> CheckFailure | None:
        if self.r_hat < _MAX_R_HAT and self.required_ess_ratio <= 1:
            return None
        return CheckFailure(
            FailureCode.NOT_MIXED,
            f"the chains have not mixed (R-hat {self.r_hat:.3f}, bulk ESS {self.min_bulk_ess:.0f}, "
            f"tail ESS {self.tail_ess:.0f}; the limits are {_MAX_R_HAT} and {_MIN_ESS})",
        )


def compute_mixing_diagnostics(draws: Floats) -> MixingDiagnostics:
    """Return the ESS and R-hat of `draws`, which has shape (quantities, chains, steps)."""
    from arviz_stats.base import array_stats

    with np.errstate(all="ignore"):
        bulk_ess = np.nan_to_num(array_stats.ess(draws, method="bulk"))
        tail_ess = np.nan_to_num(array_stats.ess(draws, method="tail", prob=_TAIL_PROBABILITY))
        r_hat = np.nan_to_num(array_stats.rhat(draws, method="rank"), nan=np.inf)
    return MixingDiagnostics(bulk_ess, float(tail_ess.min()), float(r_hat.max()))


def estimate_evidence_by_bridge(
    proposal_log_weights: Floats, posterior_log_weights: Floats, posterior_ess: float
) -> tuple[float, float]:
    """Estimate the evidence by Meng and Wong's bridge sampling iteration.

    Unlike the proposals' mean weight, it is not too low where the proposal covers the posterior thinly.

    Args:
        proposal_log_weights: The log of the posterior density over the proposal's, at independent draws of the
            proposal. Shape (proposals,).
        posterior_log_weights: The same at draws of the posterior. Shape (draws,).
        posterior_ess: The ESS of those draws.

    Returns:
        The log evidence and its Monte Carlo sd.
    """
    proposal_log_weights = floor_log_values(proposal_log_weights)
    proposal_count = len(proposal_log_weights)
    ess = max(posterior_ess, 1.0)
    log_odds = math.log(ess / proposal_count)
    log_evidence = float(np.median(posterior_log_weights))
    for _ in range(_MAX_BRIDGE_ITERATIONS):
        numerators = np.maximum(special.expit(log_odds + proposal_log_weights - log_evidence), 1e-100)
        denominators = np.maximum(special.expit(log_evidence - log_odds - posterior_log_weights), 1e-100)
        change = math.log(numerators.mean() / denominators.mean()) - log_odds
        log_evidence += change
        if abs(change) < _BRIDGE_TOLERANCE:
            break
    sample_variance = numerators.var() / numerators.mean() ** 2 / proposal_count
    sample_variance += denominators.var() / denominators.mean() ** 2 / ess
    # With little overlap the sample variance understates the error, which the overlap itself then shows.
    overlap_variance = 1 / (numerators.sum() + 1e-12) - 1 / ess - 1 / proposal_count
    return log_evidence, math.sqrt(max(sample_variance, overlap_variance))
