"""Outliers, and noise that differs between sensors or grows with the signal, from leave-one-out residuals.

The tests are by rank and the estimates by a Student t likelihood, so outliers affect neither.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from probpde.numerics.arrays import Floats, Indices, Mask

# The false positive rate of each of the three tests.
_SIGNIFICANCE_LEVEL = 2e-3
# Once there is one outlier, this fraction of those that are reported may be false.
_FALSE_DISCOVERY_RATE = 0.1
# More than this fraction of the rows are not outliers, but a second population.
_MAX_OUTLIER_FRACTION = 0.2
# Residuals within this many sds estimate the sd against which outliers are tested.
_TRIMMING_LIMIT = 3.5
_INITIAL_SCALE_QUANTILE = 0.7
_MIN_OUTLIER_TEST_ROWS = 5
# Beyond this, rounding error would spoil the factorisation of the drift.
_MAX_OUTLIER_FACTOR = 1e6
_MIN_VARIANCE_TEST_ROWS = 20
_ESTIMATION_DOF = 5.0
_ESTIMATION_STEP_COUNT = 6
# For one row, the variance of the logarithm of such an estimate of the sd.
_LOG_SD_VARIANCE = 0.6
# With many rows any difference is significant, but one below this ratio of sds does not change an interval.
_MIN_SD_RATIO = 1.3
# Rounded measurements of a constant signal have no scatter, which must not give them unbounded weight.
_MAX_SD_RATIO = 30.0
_GROWTH_EXPONENTS = (1, 2)
_GROWTH_RATIO_COUNT = 9
_MAX_GROWTH_ROWS = 5000
# The logarithm of the ratio of the prior's width to the posterior's, for each number that is estimated.
_LOG_OCCAM_FACTOR = -2.0


@dataclass(frozen=True)
class Growth:
    """The variance is proportional to 1 + (|output|/`threshold`)^`exponent`."""

    threshold: float
    exponent: int

    def compute_factors(self, outputs: Floats) -> Floats:
        return np.sqrt(1 + (np.abs(outputs) / self.threshold) ** self.exponent)


@dataclass(frozen=True)
class RowVariances:
    """Factors on the noise sd of each row. `scales` apply to its drift too, and `outlier_factors` do not."""

    scales: Floats
    outlier_factors: Floats
    group_factors: Floats | None = None
    """Each group's part of `scales`."""
    growth: Growth | None = None

    @classmethod
    def create_uniform(cls, row_count: int) -> RowVariances:
        return cls(np.ones(row_count), np.ones(row_count))

    @property
    def factors(self) -> Floats:
        return self.scales * self.outlier_factors

    @property
    def has_scales(self) -> bool:
        return self.group_factors is not None or self.growth is not None

    def compute_log_occam_factor(self, *, counts_outliers: bool) -> float:
        outlier_count = int(np.sum(self.outlier_factors > 1)) if counts_outliers else 0
        estimate_count = outlier_count + 2 * bool(self.growth)
        if self.group_factors is not None:
            estimate_count += len(self.group_factors) - 1
        log_subset_count = -special.betaln(outlier_count + 1, len(self.scales) - outlier_count + 1)
        return _LOG_OCCAM_FACTOR * estimate_count - float(log_subset_count - np.log1p(len(self.scales)))


def fit_scales(residuals: Floats, outputs: Floats, group_indices: Indices, is_tested: Mask) -> RowVariances:
    """Return the scales that the standardised `residuals` of the rows `is_tested` show, with a median of 1."""
    variances = RowVariances.create_uniform(len(residuals))
    if is_tested.sum() < _MIN_VARIANCE_TEST_ROWS:
        return variances
    tested_outputs = np.abs(outputs[is_tested])
    tested_groups = group_indices[is_tested]
    group_count = int(group_indices.max()) + 1
    # Sensors with larger signals also look noisier, so the second cause is tested after removing the first.
    for _ in range(2):
        magnitudes = np.abs(residuals / variances.scales)[is_tested]
        ranks = _compute_scaled_ranks(magnitudes)
        growth_score = 0.0 if variances.growth else _score_growth(ranks, tested_outputs)
        group_score = 0.0 if variances.group_factors is not None else _score_groups(ranks, tested_groups)
        if max(growth_score, group_score) < -np.log(_SIGNIFICANCE_LEVEL):
            break
        if growth_score > group_score:
            growth = _fit_growth(magnitudes, tested_outputs)
            scales = growth.compute_factors(outputs)
            candidate = replace(variances, growth=growth)
        else:
            group_factors = _fit_group_factors(magnitudes, tested_groups, group_count)
            scales = group_factors[group_indices]
            candidate = replace(variances, group_factors=group_factors)
        if scales.max() < _MIN_SD_RATIO * scales.min():
            break
        variances = replace(candidate, scales=variances.scales * scales)
    return replace(variances, scales=variances.scales / np.median(variances.scales))


def _compute_scaled_ranks(values: Floats) -> Floats:
    """Return the midranks, with zero mean and unit variance unless all are tied."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts + len(values)) / 2)[indices]
    return ranks / (ranks.std() or 1.0)


def _score_growth(ranks: Floats, outputs: Floats) -> float:
    """Return minus the log p-value of Spearman's one-sided test."""
    return -float(special.log_ndtr(-(ranks @ _compute_scaled_ranks(outputs)) / np.sqrt(len(ranks))))


def _score_groups(ranks: Floats, group_indices: Indices) -> float:
    """Return minus the log p-value of the Kruskal-Wallis test, by the Wilson-Hilferty approximation."""
    counts = np.bincount(group_indices)
    dof = np.count_nonzero(counts) - 1
    if not dof:
        return 0.0
    statistic = np.sum(np.bincount(group_indices, ranks) ** 2 / np.maximum(counts, 1))
    variance = 2 / (9 * dof)
    return -float(special.log_ndtr((1 - variance - np.cbrt(statistic / dof)) / np.sqrt(variance)))


def _reweight_squares(squares: Floats, variances: Floats) -> Floats:
    """Return the terms whose mean is the next iterate of a Student t variance."""
    return squares * (_ESTIMATION_DOF + 1) / (_ESTIMATION_DOF + squares / variances)


def _fit_growth(magnitudes: Floats, outputs: Floats) -> Growth:
    sd_ratios = np.geomspace(_MIN_SD_RATIO, _MAX_SD_RATIO, _GROWTH_RATIO_COUNT)
    candidates = [
        Growth(float(outputs.max() / (ratio**2 - 1) ** (1 / exponent)), exponent)
        for exponent in _GROWTH_EXPONENTS
        for ratio in sd_ratios
    ]
    rows = slice(None, None, 1 + len(outputs) // _MAX_GROWTH_ROWS)
    factors = np.array([candidate.compute_factors(outputs[rows]) for candidate in candidates])
    squares = (magnitudes[rows] / factors) ** 2
    variances = np.quantile(squares, _INITIAL_SCALE_QUANTILE, axis=1, keepdims=True) + 1e-200
    for _ in range(_ESTIMATION_STEP_COUNT):
        variances = _reweight_squares(squares, variances).mean(axis=1, keepdims=True) + 1e-200
    losses = np.log(variances * factors**2) + (_ESTIMATION_DOF + 1) * np.log1p(squares / variances / _ESTIMATION_DOF)
    return candidates[int(losses.sum(axis=1).argmin())]


def _fit_group_factors(magnitudes: Floats, group_indices: Indices, group_count: int) -> Floats:
    """Return each group's relative sd, shrunk towards the others' by empirical Bayes."""
    counts = np.maximum(np.bincount(group_indices, minlength=group_count), 1e-9)
    pooled_variance = float(np.quantile(magnitudes, _INITIAL_SCALE_QUANTILE)) ** 2 + 1e-200
    variances: Floats = np.full(group_count, pooled_variance)
    for _ in range(2 * _ESTIMATION_STEP_COUNT):
        sums = np.bincount(group_indices, _reweight_squares(magnitudes**2, variances[group_indices]), group_count)
        variances = np.maximum(sums / counts, pooled_variance / _MAX_SD_RATIO**2)
    log_sds = 0.5 * np.log(variances)
    log_sds -= np.average(log_sds, weights=counts)
    sampling_variances = _LOG_SD_VARIANCE / counts
    population_variance = np.average(log_sds**2, weights=counts)
    return np.exp(log_sds * population_variance / (population_variance + sampling_variances))


def find_outlier_factors(residuals: Floats, is_tested: Mask, dof: float, min_sd: float) -> Floats:
    """Return the factor on each row's sd: the size of its residual in sds if it is an outlier, and else 1.

    Args:
        residuals: Standardised leave-one-out residuals.
        is_tested: The rows that the other rows predict well enough for a test.
        dof: The residual degrees of freedom of all rows.
        min_sd: A lower bound on the sd of the residuals that are not outliers.
    """
    factors = np.ones(len(residuals))
    rows = np.flatnonzero(is_tested)
    if len(rows) < _MIN_OUTLIER_TEST_ROWS:
        return factors
    magnitudes = np.abs(residuals[rows])
    sd = float(np.quantile(magnitudes, _INITIAL_SCALE_QUANTILE) / special.ndtri((1 + _INITIAL_SCALE_QUANTILE) / 2))
    for _ in range(3):
        sd = float(np.sqrt(np.mean(magnitudes[magnitudes <= _TRIMMING_LIMIT * sd] ** 2)))
    sd = max(sd, min_sd)
    candidates = np.flatnonzero(magnitudes > 2.5 * sd)
    candidates = candidates[np.argsort(-magnitudes[candidates])]
    scores = magnitudes[candidates] / sd
    # Trimming costs an estimated sd about half of its degrees of freedom.
    p_values = 2 * (special.ndtr(-scores) if sd == min_sd else special.stdtr(max(dof / 2, 1), -scores))
    adjusted_p_values = p_values * len(rows) / np.arange(1, len(scores) + 1)
    if not np.any(adjusted_p_values < _SIGNIFICANCE_LEVEL):
        return factors
    outlier_count = np.flatnonzero(adjusted_p_values < _FALSE_DISCOVERY_RATE)[-1] + 1
    if outlier_count <= _MAX_OUTLIER_FRACTION * len(rows):
        factors[rows[candidates[:outlier_count]]] = np.minimum(scores[:outlier_count], _MAX_OUTLIER_FACTOR)
    return factors
