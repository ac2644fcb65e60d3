"""The ranking of several fits of the same measurements, by evidence and by leave-one-out cross-validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from probpde.errors import InputError
from probpde.numerics.arrays import Floats, Indices

# Measurements that agree to this relative difference are the same, whatever formula gave them.
_MEASUREMENT_TOLERANCE = 1e-9
# A measurement whose Pareto k exceeds this has an unreliable leave-one-out density.
MAX_PARETO_K = 0.7
# Of a measurement's log likelihood over the draws. Within this, no weight is three times another.
_MIN_SMOOTHED_RANGE = 1.0


@dataclass(frozen=True)
class FitRecord:
    """What a comparison needs of one fit."""

    name: str
    is_verified: bool
    log_evidence: float
    """NaN if the sampler gave none."""
    log_evidence_error: float
    measurements: Floats
    censoring: Floats
    log_likelihood: Floats | None
    """Shape (draws, measurements), or None if it was not stored."""


@dataclass(frozen=True)
class ModelScore:
    """A row of the comparison. A number that is not available is NaN."""

    verified: bool
    log_evidence: float
    log_evidence_error: float
    probability: float
    """Among the fits that have an evidence, with equal prior probabilities."""
    loo_rank: float
    """From 1."""
    elpd_loo: float
    elpd_difference: float
    """From the best fit by `elpd_loo`."""
    elpd_difference_error: float
    unreliable_count: float
    """The number of measurements with a Pareto k above `MAX_PARETO_K`."""


def compare_fits(fits: Sequence[FitRecord]) -> dict[str, ModelScore]:
    """Return the scores by name, in order of decreasing evidence and then of decreasing `elpd_loo`.

    Raises:
        InputError: If the fits' measurements differ in anything but their order.
    """
    for fit in fits[1:]:
        _validate_same_measurements(fits[0], fit)
    pointwise, unreliable_counts = zip(*map(_compute_pointwise_loo, fits), strict=True)
    totals = np.sum(pointwise, axis=1)
    comparable_totals = np.nan_to_num(totals, nan=-np.inf)
    best = pointwise[int(comparable_totals.argmax())]
    evidences = np.array([fit.log_evidence for fit in fits])
    has_evidence = np.isfinite(evidences)
    probabilities = np.full(len(fits), np.nan)
    if has_evidence.sum() > 1:
        probabilities[has_evidence] = special.softmax(evidences[has_evidence])
    scores = {}
    for index in np.lexsort((-comparable_totals, -np.where(has_evidence, evidences, -np.inf))).tolist():
        fit = fits[index]
        differences = pointwise[index] - best
        scores[fit.name] = ModelScore(
            verified=fit.is_verified,
            log_evidence=fit.log_evidence,
            log_evidence_error=fit.log_evidence_error,
            probability=float(probabilities[index]),
            loo_rank=math.nan if np.isnan(totals[index]) else float(1 + np.sum(totals > totals[index])),
            elpd_loo=float(totals[index]),
            elpd_difference=float(differences.sum()),
            elpd_difference_error=math.sqrt(len(differences) * differences.var()),
            unreliable_count=unreliable_counts[index],
        )
    return scores


def _sort_measurements(fit: FitRecord) -> Indices:
    return np.lexsort((fit.measurements, fit.censoring))


def _validate_same_measurements(first: FitRecord, other: FitRecord) -> None:
    if len(first.measurements) != len(other.measurements):
        difference = f"{len(first.measurements):,} and {len(other.measurements):,} of them"
    else:
        first_rows = _sort_measurements(first)
        other_rows = _sort_measurements(other)
        if not np.array_equal(first.censoring[first_rows], other.censoring[other_rows]):
            difference = "other rows are censored"
        elif np.allclose(first.measurements[first_rows], other.measurements[other_rows], _MEASUREMENT_TOLERANCE, 0):
            return
        else:
            difference = "their values differ"
    raise InputError(
        f"{first.name} and {other.name} are fits of different measurements ({difference}), so they cannot be "
        "compared; give both the same rows and the same `value`, and put any transformation in `observe`"
    )


def _compute_pointwise_loo(fit: FitRecord) -> tuple[Floats, float]:
    """Return each sorted measurement's leave-one-out log density by Pareto-smoothed importance sampling.

    The second result is `ModelScore.unreliable_count`.
    """
    from arviz_stats.base import array_stats

    if fit.log_likelihood is None:
        return np.full(len(fit.measurements), np.nan), math.nan
    log_likelihood = fit.log_likelihood.T[_sort_measurements(fit)].astype(float)
    log_weights = np.zeros(log_likelihood.shape)
    pareto_k = np.zeros(len(log_likelihood))
    # Nearly equal weights need no smoothing, and have no tail to fit.
    is_varying = np.ptp(log_likelihood, axis=1) > _MIN_SMOOTHED_RANGE
    log_weights[~is_varying] = -log_likelihood[~is_varying]
    if is_varying.any():
        with np.errstate(all="ignore"):
            log_weights[is_varying], pareto_k[is_varying] = array_stats.psislw(log_likelihood[is_varying])
    densities = special.logsumexp(log_weights + log_likelihood, axis=1) - special.logsumexp(log_weights, axis=1)
    return densities, float(np.sum(~(pareto_k <= MAX_PARETO_K)))
