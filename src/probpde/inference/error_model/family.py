"""Selects the errors of one family: the data blocks that observe one quantity under the same keys."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg

from probpde.inference.error_model.displacements import select_displacement_pattern
from probpde.inference.error_model.layouts import Layout
from probpde.inference.error_model.regression import Evaluation, Regression, add_jitter
from probpde.inference.error_model.sizes import SizePosterior, sample_sizes
from probpde.inference.error_model.variances import RowVariances, find_outlier_factors, fit_scales
from probpde.numerics.arrays import Floats, Indices, Mask

# Residuals with a smaller RMS, in noise sds, are not a sample of the noise: the data are exact, or the solver's error
# dominates them.
_MIN_RESIDUAL_RMS = 0.1
# In prior sds, a deviation by one changes a group's whitened outputs by at least this, or it is not modelled.
_MIN_SENSITIVITY = 1.0
_MAX_DEVIATING_COUNT = 8
# A row that the other rows predict with a smaller precision is fitted almost exactly, and says nothing of the noise.
_MIN_TESTED_PRECISION = 0.02
# In one step. Rounded measurements may have no scatter, and every change of their last digit would be an outlier.
_MAX_NOISE_REDUCTION = 30.0
# With fewer rows, the largest residual above this many sds is left out of the fit while the outliers are tested.
_MAX_MASKED_ROW_COUNT = 100
_MIN_MASKED_SCORE = 2.0
_MAX_PASS_COUNT = 4
_MAX_VARIANCE_STEPS = 4
# In the logarithm of a row's sd: the change below which the passes have converged.
_MAX_CONVERGED_CHANGE = 0.25


@dataclass(frozen=True)
class Family:
    """Arrays are in the order of the measurements, and divided by the noise sds of the fit with independent noise."""

    layouts: Sequence[Layout]
    system: Floats
    """Shape (regressors + 1, rows): the regressors, of which the first are parameters, and then the residuals."""
    parameter_count: int
    location_gradients: Floats
    """Shape (spatial axes, rows)."""
    typical_sd: float
    """The median of `noise_sds`, without the censored rows, whose sds stand for their low weight."""
    noise_sds: Floats
    outputs: Floats
    """Not divided."""
    has_stated_noise: bool
    """Whether no parameter scales the noise."""
    may_be_correlated: bool
    may_have_outliers: bool
    may_vary: bool
    """Whether the noise may differ between groups and grow with the signal."""
    may_deviate: bool
    """Whether correlated errors may include displaced sensors, and parameters that differ between groups."""
    degrees_of_freedom: float | None
    """Of Student t noise. Its rows get the variances of reweighted least squares, as outliers do."""


@dataclass(frozen=True)
class FamilyErrors:
    """One hypothesis on the errors of a family."""

    family: Family
    other_gram: Floats
    """As in `Regression`."""
    layout: Layout
    variances: RowVariances
    """In the order of the measurements. The groups are those of the family's first layout."""
    unit: float = 1.0
    """A factor on all noise sds, which keeps the variance of the regression near 1."""
    posterior: SizePosterior | None = None
    quantile: float = 0.5
    """The quantile of the posterior that gives `sizes`."""

    @property
    def is_independent(self) -> bool:
        variances = self.variances
        has_outliers = not self.family.degrees_of_freedom and np.any(variances.outlier_factors > 1)
        return not (self.posterior or variances.has_scales or has_outliers)

    @cached_property
    def regression(self) -> Regression:
        family = self.family
        order = self.layout.order
        factors = self.unit * self.variances.factors
        system = (family.system / factors)[:, order]
        offset_pattern = self.unit * family.typical_sd / family.noise_sds / factors
        displacement_pattern = select_displacement_pattern(family.location_gradients / factors, self.layout)
        return Regression(
            layout=self.layout,
            system=system,
            sensor_patterns=np.array([offset_pattern[order], displacement_pattern]),
            drift_scales=1 / self.variances.outlier_factors[order],
            deviating_indices=self.deviating_indices,
            other_gram=self.other_gram,
            has_stated_noise=family.has_stated_noise,
        )

    @cached_property
    def deviating_indices(self) -> Indices:
        """The parameters that at least two groups constrain, or those that the most groups do."""
        layout = self.layout
        if len(layout.starts) < 2 or not self.family.may_deviate:
            return np.zeros(0, dtype=int)
        squares = self.family.system[: self.family.parameter_count, layout.order] ** 2
        sensitivities = np.sqrt(np.add.reduceat(squares, layout.starts, axis=1))
        group_counts = np.sum(sensitivities > _MIN_SENSITIVITY, axis=1)
        ranking = np.lexsort((-np.median(sensitivities, axis=1), -group_counts))[:_MAX_DEVIATING_COUNT]
        return np.sort(ranking[group_counts[ranking] >= 2])

    @cached_property
    def sizes(self) -> Floats:
        """The sizes that represent the posterior."""
        return self.posterior.select_sizes(self.quantile) if self.posterior else np.zeros(self.regression.size_count)

    @cached_property
    def evaluation(self) -> Evaluation:
        """At `sizes`, as a batch of one."""
        return self.regression.evaluate_sizes(self.sizes[None])

    @property
    def white_sd(self) -> float:
        """The sd of the white noise in the units of `regression`, for the likelihood. A stated one is never raised."""
        white_sd = float(self.evaluation.white_sds[0])
        return min(white_sd, 1.0) if self.family.has_stated_noise else white_sd

    @property
    def log_occam_factor(self) -> float:
        log_factor = self.variances.compute_log_occam_factor(counts_outliers=not self.family.degrees_of_freedom)
        if self.posterior:
            log_factor += self.posterior.log_evidence - float(self.evaluation.log_likelihoods[0])
        return log_factor

    def compute_left_out_residuals(self) -> tuple[Floats, Mask]:
        """Return each row's residual given all other rows, and whether those predict it.

        It is standardised as if the row were no outlier, and then multiplied by the row's scale.
        """
        regression = self.regression
        whitening = regression.build_whitening(self.sizes)
        whitened = whitening.whiten(regression.system)
        totals = whitened @ whitened.T + self.other_gram * self.white_sd**2
        factor = np.linalg.cholesky(add_jitter(totals[:-1, :-1]))
        basis = scipy.linalg.solve_triangular(factor, whitened[:-1], lower=True, check_finite=False)
        projection = scipy.linalg.solve_triangular(factor, totals[:-1, -1], lower=True, check_finite=False)
        weighted_residuals = whitening.apply_transpose(whitened[-1] - projection @ basis)
        precisions = whitening.compute_precision_diagonal() - np.sum(whitening.apply_transpose(basis) ** 2, axis=0)
        precisions = np.clip(precisions, 1e-12, 1)
        variances = 1 / precisions - 1 + regression.drift_scales**2
        inverse_order = np.argsort(self.layout.order)
        residuals = (weighted_residuals / precisions / np.sqrt(variances))[inverse_order] * self.variances.scales
        return residuals, (precisions > _MIN_TESTED_PRECISION)[inverse_order]


def select_family_errors(
    family: Family, other_gram: Floats, quantile: float, generator: np.random.Generator
) -> FamilyErrors:
    """Alternate between the correlated errors and the rows' variances, since either may hide the other.

    Args:
        family: The measurements.
        other_gram: As in `Regression`.
        quantile: As in `FamilyErrors`.
        generator: The source of random numbers.
    """
    row_count = len(family.outputs)
    errors = FamilyErrors(
        family, other_gram, family.layouts[0], RowVariances.create_uniform(row_count), quantile=quantile
    )
    if np.mean(errors.compute_left_out_residuals()[0] ** 2) < _MIN_RESIDUAL_RMS**2:
        return errors
    for pass_index in range(_MAX_PASS_COUNT):
        if family.may_be_correlated:
            errors = _select_correlated_errors(errors, generator)
        if pass_index == _MAX_PASS_COUNT - 1:
            break
        updated = _update_unit(_update_variances(errors))
        if _is_converged(errors, updated):
            break
        errors = updated
    return errors


def _is_converged(errors: FamilyErrors, updated: FamilyErrors) -> bool:
    variances = errors.variances
    ratios = updated.unit * updated.variances.factors / (errors.unit * variances.factors)
    return variances.has_scales == updated.variances.has_scales and bool(
        np.abs(np.log(ratios)).max() < _MAX_CONVERGED_CHANGE
    )


def _select_correlated_errors(errors: FamilyErrors, generator: np.random.Generator) -> FamilyErrors:
    """Return the hypothesis of the layout with the largest evidence."""
    family = errors.family
    signal_sd = float(family.outputs.std() / family.typical_sd / errors.unit)
    best = replace(errors, layout=family.layouts[0], posterior=None)
    for layout in family.layouts:
        candidate = replace(errors, layout=layout, posterior=None)
        posterior = sample_sizes(candidate.regression, signal_sd, generator)
        if posterior and not (best.posterior and best.posterior.log_evidence > posterior.log_evidence):
            best = replace(candidate, posterior=posterior)
    return best


def _update_variances(errors: FamilyErrors) -> FamilyErrors:
    """A gross outlier shifts all residuals, so the smaller ones show only once it is down-weighted."""
    family = errors.family
    if not (family.may_vary or family.may_have_outliers or family.degrees_of_freedom):
        return errors
    sensor_layout = family.layouts[0]
    group_indices = sensor_layout.group_indices[np.argsort(sensor_layout.order)]
    if family.may_have_outliers and len(family.outputs) < _MAX_MASKED_ROW_COUNT:
        errors = _down_weight_largest_residual(errors)
    for _ in range(_MAX_VARIANCE_STEPS):
        residuals, is_tested = errors.compute_left_out_residuals()
        variances = RowVariances.create_uniform(len(residuals))
        if family.may_vary:
            variances = fit_scales(residuals, family.outputs, group_indices, is_tested)
        if family.may_have_outliers:
            min_sd = errors.white_sd / (1 if family.has_stated_noise else _MAX_NOISE_REDUCTION)
            dof = errors.regression.residual_dof
            factors = find_outlier_factors(residuals / variances.scales, is_tested, dof, min_sd)
            variances = replace(variances, outlier_factors=factors)
        if degrees := family.degrees_of_freedom:
            squares = (residuals / variances.scales / errors.white_sd) ** 2
            variances = replace(variances, outlier_factors=np.sqrt((degrees + squares) / (degrees + 1)))
        previous = errors
        errors = replace(errors, variances=variances)
        if _is_converged(previous, errors):
            break
    return errors


def _down_weight_largest_residual(errors: FamilyErrors) -> FamilyErrors:
    """Among few rows an outlier inflates the other residuals, against which it would then be tested."""
    residuals, is_tested = errors.compute_left_out_residuals()
    factors = errors.variances.outlier_factors.copy()
    scores = np.abs(residuals / errors.variances.scales / errors.white_sd) * is_tested * (factors == 1)
    if scores.max() < _MIN_MASKED_SCORE:
        return errors
    factors[scores.argmax()] = scores.max() * _MAX_NOISE_REDUCTION
    return replace(errors, variances=replace(errors.variances, outlier_factors=factors))


def _update_unit(errors: FamilyErrors) -> FamilyErrors:
    if errors.family.has_stated_noise or errors.is_independent:
        return replace(errors, unit=1.0)
    return replace(errors, unit=errors.unit * errors.white_sd * errors.regression.get_innovation_sd(errors.sizes))
