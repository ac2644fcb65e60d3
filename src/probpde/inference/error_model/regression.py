"""The linearised model as a mixed-effects regression, whose marginal likelihood is a function of the errors' sizes.

The rows enter only through Gram matrices, which depend on the drift alone. Offsets and deviations of the parameters
are then eliminated from those, for a whole batch of sizes at once.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from probpde.inference.density.correlated_noise import CorrelatedWhitening, DriftWhitening
from probpde.inference.error_model.layouts import Layout
from probpde.model.observations.error_structure import Drift, GroupEffect
from probpde.numerics.arrays import Floats, Indices, split_into_slices

# The columns of an array of sizes. The sensors' deviation of each parameter follows, and then the experiments'.
DRIFT, DRIFT_LENGTH, OFFSET, DISPLACEMENT, FIRST_DEVIATION = range(5)
_SENSOR_PATTERN_COUNT = FIRST_DEVIATION - OFFSET

# The log prior odds that a stated noise sd is too small. Without that alternative, drift would stand in for the excess.
_UNDERSTATED_NOISE_LOG_ODDS = -1.0
# A stated noise sd may include the drift. That would also match white noise whose sd was stated too large, so it must
# beat white noise of any variance by this log likelihood ratio.
_MIN_INCLUDED_DRIFT_LOG_RATIO = 3.0
# Rounding error in a Gram matrix is relative to its diagonal.
_GRAM_JITTER = 1e-13
_CHUNK_ENTRY_COUNT = 2_000_000


class Evaluation(NamedTuple):
    """For a batch of sizes."""

    log_likelihoods: Floats
    grams: Floats
    """Shape (batch, regressors + 1, regressors + 1): the information of the rows, for their likeliest variance."""
    white_sds: Floats
    """The likeliest sd of the white noise, in the units of `Regression.system`."""


class _DriftStatistics(NamedTuple):
    gram: Floats
    """Of the sensors' patterns and the columns of the system."""
    group_grams: Floats
    """Shape (groups, patterns, columns): each group's part of the rows of `gram` that belong to its effects."""
    log_determinant: float
    variance: float
    """The factor by which the covariance was divided, so that the variance is near 1 whatever the drift."""


@dataclass(frozen=True)
class Regression:
    """Some measurements, divided by their noise sds and sorted by `layout`.

    A size is the sd of an effect relative to the white noise, and zero if the effect is absent. That of the drift is
    the sd of its innovation over one unit of `layout.distances`, and its length is in those units too.
    """

    layout: Layout
    system: Floats
    """Shape (regressors + 1, rows): the regressors, and then the residuals."""
    sensor_patterns: Floats
    """Shape (2, rows): the effect of an offset, and that of a displacement."""
    drift_scales: Floats
    deviating_indices: Indices
    """The regressors whose coefficients may differ between groups."""
    other_gram: Floats
    """Shape (regressors + 1, regressors + 1): the information of the prior and of all other measurements."""
    has_stated_noise: bool

    @property
    def size_count(self) -> int:
        return FIRST_DEVIATION + len(self.deviating_indices) * (1 + self.layout.has_nested_groups)

    @cached_property
    def gram(self) -> Floats:
        """For independent noise."""
        return self.system @ self.system.T

    @cached_property
    def residual_dof(self) -> float:
        information = self.gram[:-1, :-1]
        leverage = np.trace(np.linalg.solve(add_jitter(information + self.other_gram[:-1, :-1]), information))
        return max(self.system.shape[1] - float(leverage), 1.0)

    def evaluate_sizes(self, sizes: Floats) -> Evaluation:
        """Integrate out the coefficients, the effects and the variance, for `sizes` of shape (batch, size_count)."""
        column_count = len(self._columns)
        entries_per_size = column_count * (column_count + len(self.layout.starts) * len(self._pattern_columns))
        chunks = split_into_slices(len(sizes), max(1, _CHUNK_ENTRY_COUNT // entries_per_size))
        evaluations = [self._evaluate_chunk(sizes[rows]) for rows in chunks]
        return Evaluation(*map(np.concatenate, zip(*evaluations, strict=True)))

    def build_drift(self, innovation_sd: float, length: float) -> Drift | None:
        if not innovation_sd or self.layout.distances is None:
            return None
        variance = compute_drift_sd(innovation_sd, length) ** 2
        coefficients = np.exp(-self.layout.distances / length)
        return Drift(self.drift_scales, coefficients, variance * (1 - coefficients**2))

    def build_effects(self, sizes: Floats) -> tuple[GroupEffect, ...]:
        """Return the offsets, the displacements and the deviations for one row of sizes."""
        deviation_patterns = list(self.system[self.deviating_indices])
        starts = self.layout.starts
        candidates = [(starts, pattern) for pattern in (*self.sensor_patterns, *deviation_patterns)]
        if self.layout.has_nested_groups:
            candidates += [(starts[self.layout.experiment_starts], pattern) for pattern in deviation_patterns]
        return tuple(
            GroupEffect(group_starts, size * pattern)
            for size, (group_starts, pattern) in zip(sizes[OFFSET:], candidates, strict=True)
            if size
        )

    def build_whitening(self, sizes: Floats) -> CorrelatedWhitening:
        return CorrelatedWhitening(self.build_drift(sizes[DRIFT], sizes[DRIFT_LENGTH]), self.build_effects(sizes))

    def get_innovation_sd(self, sizes: Floats) -> float:
        """Return the sd of the innovations of white noise plus drift, relative to the white noise."""
        return float(np.sqrt(self._get_statistics(sizes[DRIFT], sizes[DRIFT_LENGTH]).variance))

    @cached_property
    def _pattern_columns(self) -> Indices:
        return np.r_[:_SENSOR_PATTERN_COUNT, _SENSOR_PATTERN_COUNT + self.deviating_indices].astype(int)

    @cached_property
    def _columns(self) -> Floats:
        return np.vstack([self.sensor_patterns, self.system])

    @cached_property
    def _statistics_cache(self) -> dict[tuple[float, float], _DriftStatistics]:
        return {}

    def _get_statistics(self, innovation_sd: float, length: float) -> _DriftStatistics:
        key = (innovation_sd, length if innovation_sd else 0.0)
        if key not in self._statistics_cache:
            self._statistics_cache[key] = self._compute_statistics(self.build_drift(innovation_sd, length))
        return self._statistics_cache[key]

    def _compute_statistics(self, drift: Drift | None) -> _DriftStatistics:
        columns = self._columns
        log_determinant = 0.0
        if drift:
            whitening = DriftWhitening(drift)
            columns = whitening.whiten(columns)
            log_determinant = whitening.log_determinant
        group_grams = np.array(
            [np.add.reduceat(columns * columns[index], self.layout.starts, axis=1) for index in self._pattern_columns]
        ).transpose(2, 0, 1)
        variance = 1.0 if self.has_stated_noise else float(np.exp(log_determinant / columns.shape[1]))
        log_determinant -= columns.shape[1] * np.log(variance)
        return _DriftStatistics(variance * columns @ columns.T, variance * group_grams, log_determinant, variance)

    def _evaluate_chunk(self, sizes: Floats) -> Evaluation:
        statistics = [self._get_statistics(*drift) for drift in sizes[:, [DRIFT, DRIFT_LENGTH]].tolist()]
        grams, group_grams, log_determinants, variances = map(np.array, zip(*statistics, strict=True))
        effect_variances = sizes[:, OFFSET:] ** 2 / variances[:, None]
        pattern_count = len(self._pattern_columns)
        factors, log_volumes = _eliminate_effects(
            group_grams.copy(), self._pattern_columns, effect_variances[:, :pattern_count]
        )
        grams -= _sum_outer_products(factors)
        log_determinants += log_volumes
        if self.layout.has_nested_groups:
            deviation_columns = self._pattern_columns[_SENSOR_PATTERN_COUNT:]
            remaining_grams = (
                group_grams[:, :, _SENSOR_PATTERN_COUNT:] - factors[..., deviation_columns].swapaxes(2, 3) @ factors
            )
            experiment_grams = np.add.reduceat(remaining_grams, self.layout.experiment_starts, axis=1)
            factors, log_volumes = _eliminate_effects(
                experiment_grams, deviation_columns, effect_variances[:, pattern_count:]
            )
            grams -= _sum_outer_products(factors)
            log_determinants += log_volumes
        grams = grams[:, _SENSOR_PATTERN_COUNT:, _SENSOR_PATTERN_COUNT:]
        return self._integrate_coefficients(grams, log_determinants, variances, sizes)

    def _integrate_coefficients(
        self, grams: Floats, log_determinants: Floats, variances: Floats, sizes: Floats
    ) -> Evaluation:
        diagonal = np.arange(len(self.system))
        grams[:, diagonal, diagonal] += _GRAM_JITTER * self.gram.diagonal()
        squares, deviances = self._fit_coefficients(grams)
        deviances += log_determinants
        noise_variances = squares / self.residual_dof
        if self.has_stated_noise:
            noise_variances, penalties = self._choose_stated_variances(squares, deviances, sizes)
            deviances += penalties
        return Evaluation(
            -0.5 * (deviances + self._compute_misfits(squares, noise_variances)),
            grams / noise_variances[:, None, None],
            np.sqrt(noise_variances / variances),
        )

    def _fit_coefficients(self, grams: Floats) -> tuple[Floats, Floats]:
        """Return the residual sum of squares, and the coefficients' part of the deviance.

        They are weighted for unit variance, which matters only where their prior is informative.
        """
        totals = grams + self.other_gram
        precisions = totals[:, :-1, :-1]
        coefficients = np.linalg.solve(precisions, totals[:, :-1, -1:])[..., 0]
        contrasts = np.column_stack([-coefficients, np.ones(len(grams))])
        other_misfits = np.sum(contrasts @ self.other_gram * contrasts, axis=1)
        squares = np.maximum(np.einsum("bi,bij,bj->b", contrasts, grams, contrasts), 1e-300)
        return squares, other_misfits + np.linalg.slogdet(precisions)[1]

    def _compute_misfits(self, squares: Floats, variances: Floats) -> Floats:
        return squares / variances + self.residual_dof * np.log(variances)

    def _choose_stated_variances(self, squares: Floats, deviances: Floats, sizes: Floats) -> tuple[Floats, Floats]:
        """Return the likeliest white variance under a stated noise, and minus twice its log prior odds.

        The stated sd is that of the white noise, or is too small, or is that of the white noise and the drift together.
        """
        drift_variances = compute_drift_sd(sizes[:, DRIFT], np.maximum(sizes[:, DRIFT_LENGTH], 1)) ** 2
        candidates = np.array(
            [np.ones(len(squares)), np.maximum(squares / self.residual_dof, 1), 1 / (1 + drift_variances)]
        )
        misfits = self._compute_misfits(squares, candidates)
        white_squares, white_deviance = self._fit_coefficients(add_jitter(self.gram)[None])
        white_deviance += self._compute_misfits(white_squares, white_squares / self.residual_dof)
        penalties = np.zeros_like(candidates)
        penalties[1] = -2 * _UNDERSTATED_NOISE_LOG_ODDS
        penalties[2, deviances + misfits[2] > white_deviance - 2 * _MIN_INCLUDED_DRIFT_LOG_RATIO] = np.inf
        choices = (np.argmin(misfits + penalties, axis=0), np.arange(len(squares)))
        return candidates[choices], penalties[choices]


def compute_drift_sd[T: (float, Floats)](innovation_sd: T, length: T) -> T:
    """Return the stationary sd of a drift with the correlation exp(−distance/`length`)."""
    return innovation_sd / (1 - np.e ** (-2 / length)) ** 0.5


def add_jitter(grams: Floats) -> Floats:
    """Return Gram matrices, over the last two axes, that rounding error does not make singular."""
    return grams * (1 + _GRAM_JITTER * np.eye(grams.shape[-1]))


def _eliminate_effects(group_grams: Floats, pattern_columns: Indices, variances: Floats) -> tuple[Floats, Floats]:
    """Integrate out independent effects of each group by Cholesky steps, which overwrite `group_grams`.

    Args:
        group_grams: Shape (batch, groups, patterns, columns).
        pattern_columns: The column of each pattern.
        variances: Shape (batch, patterns): the prior variances of the effects.

    Returns:
        Rows in the shape of `group_grams` whose outer products the Gram matrix loses, and the gain of the covariance's
        log determinant, of shape (batch,).
    """
    log_volumes = np.zeros(len(variances))
    for index, column in enumerate(pattern_columns):
        variance = variances[:, index, None]
        pivots = 1 + variance * np.maximum(group_grams[:, :, index, column], 0)
        log_volumes += np.log(pivots).sum(axis=1)
        factors = group_grams[:, :, index]
        factors *= np.sqrt(variance / pivots)[..., None]
        group_grams[:, :, index + 1 :] -= factors[..., pattern_columns[index + 1 :], None] * factors[:, :, None]
    return group_grams, log_volumes


def _sum_outer_products(factors: Floats) -> Floats:
    rows = factors.reshape(len(factors), -1, factors.shape[-1])
    return rows.swapaxes(1, 2) @ rows
