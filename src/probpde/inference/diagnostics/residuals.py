"""The whitened residuals of the linearised fit, and the significance tests that apply to them."""

from typing import NamedTuple

import numpy as np
from scipy import special

from probpde.inference.density.noise_covariance import is_noise_estimated
from probpde.inference.diagnostics.linearised_fit import LinearisedFit
from probpde.numerics.arrays import Floats, Indices

SIGNIFICANCE_LEVEL = 1e-3
"""The false positive rate of each kind of test, with a Bonferroni correction for its repetitions."""

MIN_RESIDUAL_SD = 0.1
"""Relative to the estimated noise. Patterns in smaller residuals, as of noise-free data, are irrelevant."""

# A specified noise sd is used for a χ² test if the remaining residuals are consistent with it at this p-value.
# Otherwise an F test estimates the variance from them.
_MIN_SPECIFIED_NOISE_P_VALUE = 0.01
# A unit pattern is tested only in directions in which this norm remains after the regressors are projected out.
_MIN_PATTERN_NORM = 0.03
# A measurement with fewer residual degrees of freedom is fitted almost exactly, and is not tested as an outlier.
_MIN_OUTLIER_DOF = 0.01
_MAX_OUTLIER_COUNT = 10


class SumOfSquares(NamedTuple):
    value: float
    dof: float
    """Its degrees of freedom."""


class Outlier(NamedTuple):
    row: int
    z_score: float


class Residuals:
    """Whitened residuals, with the directions of the unknowns and of the solver's error projected out.

    Attributes:
        has_specified_noise: Whether any measurement has a noise sd that is not estimated.
        row_dofs: Shape (measurements,): the residual degrees of freedom of each measurement, 1 minus its leverage.
    """

    def __init__(self, fit: LinearisedFit) -> None:
        self.fit = fit
        self.problem = fit.likelihood.problem
        self.measurement_count = fit.likelihood.measurement_count
        self.has_specified_noise = not is_noise_estimated(self.problem).all()
        # The prior enters as one pseudo-observation per regressor, after the measurements.
        design_matrix = np.vstack([fit.whitened_system[:, :-1], np.eye(len(fit.prior_mean))])
        self._basis = np.linalg.qr(design_matrix)[0]
        self._augmented = self._project_out_basis(np.r_[fit.whitened_system[:, -1], fit.prior_mean])
        leverages = (self._basis[: self.measurement_count] ** 2).sum(axis=1)
        self.row_dofs: Floats = np.maximum(1 - leverages, 0)

    @property
    def whitened(self) -> Floats:
        return self._augmented[: self.measurement_count]

    @property
    def total(self) -> SumOfSquares:
        return SumOfSquares(float(self.whitened @ self.whitened), float(self.row_dofs.sum()))

    @property
    def variance(self) -> float:
        min_variance = 1.0 if self.has_specified_noise else MIN_RESIDUAL_SD**2
        total = self.total
        return max(total.value / max(total.dof, 1e-9), min_variance)

    def compute_sum_of_squares(self, rows: Indices) -> SumOfSquares:
        return SumOfSquares(float(self.whitened[rows] @ self.whitened[rows]), float(self.row_dofs[rows].sum()))

    def compute_p_value(self, tested: SumOfSquares) -> float:
        """Return the p-value of `tested`, a part of the total sum of squares, by a χ² test or an F test."""
        total = self.total
        remaining_squares = max(total.value - tested.value, 0)
        remaining_dof = total.dof - tested.dof
        if tested.dof < 0.5 or (remaining_dof < 1 and not self.has_specified_noise):
            return 1.0
        if self.has_specified_noise and (
            remaining_dof < 1 or special.chdtrc(remaining_dof, remaining_squares) > _MIN_SPECIFIED_NOISE_P_VALUE
        ):
            return float(special.chdtrc(tested.dof, tested.value))
        remaining_variance = max(remaining_squares / remaining_dof, MIN_RESIDUAL_SD**2)
        return float(special.fdtrc(tested.dof, remaining_dof, tested.value / tested.dof / remaining_variance))

    def compare_variance(self, rows: Indices) -> tuple[float, float]:
        """Return the p-value of the variance of `rows`, and the ratio of their sd to that of the other rows."""
        group = self.compute_sum_of_squares(rows)
        total = self.total
        other_variance = (total.value - group.value) / max(total.dof - group.dof, 1e-9)
        variance_ratio = group.value / max(group.dof, 1e-9) / max(other_variance, 1e-300)
        return self.compute_p_value(group), float(np.sqrt(variance_ratio))

    def regress_on_whitened(self, patterns: Floats, min_norm: float) -> SumOfSquares:
        """Return the sum of squares that additional regressors explain.

        Args:
            patterns: Shape (measurements, patterns), whitened.
            min_norm: Singular values of the projected patterns up to this are ignored.
        """
        prior_rows = np.zeros((len(self._augmented) - self.measurement_count, patterns.shape[1]))
        projected = self._project_out_basis(np.vstack([patterns, prior_rows]))
        directions, singular_values, _ = np.linalg.svd(projected, full_matrices=False)
        is_retained = singular_values > max(min_norm, 1e-9 * singular_values[0])
        coefficients = self._augmented @ directions[:, is_retained]
        return SumOfSquares(float(coefficients @ coefficients), len(coefficients))

    def regress_on_patterns(self, patterns: Floats, rows: Indices) -> SumOfSquares:
        """Return the sum of squares that `patterns`, of shape (patterns, len(rows)) and not whitened, explain."""
        padded = np.zeros((len(patterns), self.measurement_count))
        padded[:, rows] = patterns
        whitened = self.fit.covariance.noise_whitening.whiten(padded).T
        norms = np.linalg.norm(whitened, axis=0) + 1e-300
        return self.regress_on_whitened(whitened / norms, _MIN_PATTERN_NORM)

    def remove_outliers(self) -> list[Outlier]:
        """Project the outliers out of these residuals, and return them.

        Outliers can mask one another, so a fixed number of the largest residuals are removed in turn. Those after the
        last significant one are then restored.
        """
        initial_rank = self._basis.shape[1]
        states = [(self._augmented, self.row_dofs)]
        candidates: list[Outlier] = []
        outlier_count = 0
        for _ in range(min(_MAX_OUTLIER_COUNT, int((self.row_dofs.sum() + 5) / 8))):
            testable_dofs = np.where(self.row_dofs > _MIN_OUTLIER_DOF, self.row_dofs, np.inf)
            z_scores = self.whitened / np.sqrt(testable_dofs)
            row = int(np.argmax(np.abs(z_scores)))
            z_score = float(z_scores[row])
            if not z_score:
                break
            candidates.append(Outlier(row, z_score))
            p_value = self.compute_p_value(SumOfSquares(z_scores[row] ** 2, 1))
            if p_value * self.measurement_count * len(candidates) < SIGNIFICANCE_LEVEL:
                outlier_count = len(candidates)
            self._remove_row(row, z_score)
            states.append((self._augmented, self.row_dofs))
        self._basis = self._basis[:, : initial_rank + outlier_count].copy()
        self._augmented, self.row_dofs = states[outlier_count]
        return [Outlier(row, z_score / np.sqrt(self.variance)) for row, z_score in candidates[:outlier_count]]

    def _remove_row(self, row: int, z_score: float) -> None:
        """Add the indicator of `row` to the regressors."""
        indicator = np.eye(1, len(self._augmented), row)[0]
        direction = self._project_out_basis(indicator) / np.sqrt(self.row_dofs[row])
        self._basis = np.c_[self._basis, direction]
        self._augmented = self._augmented - z_score * direction
        self.row_dofs = np.maximum(self.row_dofs - direction[: self.measurement_count] ** 2, 0)

    def _project_out_basis(self, columns: Floats) -> Floats:
        return columns - self._basis @ (self._basis.T @ columns)
