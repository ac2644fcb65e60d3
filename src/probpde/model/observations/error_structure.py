"""Errors that measurements share, as plain arrays. Inference selects them from the data; a user cannot state them."""

from dataclasses import dataclass

import numpy as np

from probpde.numerics.arrays import Floats, Indices, Values


@dataclass(frozen=True)
class Drift:
    """The process e[i] = coefficients[i]·e[i − 1] + √innovation_variances[i]·w[i], times `scales`.

    Each array has the shape (rows,). The coefficient is zero at the start of a series.
    """

    scales: Floats
    coefficients: Floats
    innovation_variances: Floats


@dataclass(frozen=True)
class GroupEffect:
    """`pattern`, of shape (rows,), times an independent standard normal weight for each run of rows."""

    starts: Indices
    """The first row of each run."""
    pattern: Floats


@dataclass(frozen=True)
class CorrelatedErrors:
    """Errors that add to the white noise of some measurements, in units of each one's noise sd."""

    rows: Indices
    """The indices of those measurements, in the order of the other arrays."""
    drift: Drift | None
    effects: tuple[GroupEffect, ...]


@dataclass(frozen=True)
class SizeMixture:
    """The likelihood along the outputs' derivatives, averaged over the posterior of the errors' sizes.

    With u the coordinates of the whitened residuals along the whitened `patterns`, this likelihood is
    Σₖ exp(log_weights[k] + gradients[k]·u − uᵀ·precisions[k]·u/2), where fixed sizes would give exp(−u·u/2).
    """

    patterns: Floats
    """Shape (directions, measurements)."""
    values: Values
    """The parameters for which `patterns` are whitened."""
    outputs: Floats
    """Shape (measurements,): the outputs for which `patterns` are whitened."""
    log_weights: Floats
    gradients: Floats
    precisions: Floats


@dataclass(frozen=True)
class CurvatureDamping:
    """Replaces a change d from `outputs` by factor·d + patternsᵀ·functionals·d, which retains its linear part."""

    rows: Indices
    outputs: Floats
    patterns: Floats
    """Shape (rank, rows), as for `functionals`."""
    functionals: Floats
    factor: float

    def apply(self, all_outputs: Floats) -> Floats:
        """Return a damped copy of `all_outputs`, of shape (batch, outputs). Rows that are not finite are unchanged."""
        is_finite = np.isfinite(all_outputs[:, :1])
        original = all_outputs.take(self.rows, axis=1)
        changes = np.where(is_finite, original - self.outputs, 0)
        damped = all_outputs.copy()
        damped[:, self.rows] = original + (self.factor - 1) * changes + changes @ self.functionals.T @ self.patterns
        return damped


@dataclass(frozen=True)
class ErrorStructure:
    correlated_errors: tuple[CorrelatedErrors, ...]
    """They have no row in common."""
    size_mixture: SizeMixture | None = None
    curvature_dampings: tuple[CurvatureDamping, ...] = ()
    log_occam_factor: float = 0.0
    """Added to the log likelihood, so that the evidence pays for what was selected from the data."""

    def damp_curvature(self, outputs: Floats) -> Floats:
        for damping in self.curvature_dampings:
            outputs = damping.apply(outputs)
        return outputs

    def select_drift(self, rows: Indices) -> ErrorStructure:
        """Return only the drift, for a problem that has only the measurements at the increasing indices `rows`."""
        selected_errors = []
        for errors in self.correlated_errors:
            is_selected = np.isin(errors.rows, rows)
            if errors.drift and is_selected.sum() > 1:
                drift = errors.drift
                is_continued = np.r_[False, is_selected[:-1]]
                # The drift is stationary, so its first row has its whole variance.
                variances = np.where(is_continued, drift.innovation_variances, drift.innovation_variances[0])
                arrays = (drift.scales, drift.coefficients * is_continued, variances)
                new_rows = np.searchsorted(rows, errors.rows[is_selected])
                selected_errors.append(CorrelatedErrors(new_rows, Drift(*(array[is_selected] for array in arrays)), ()))
        return ErrorStructure(tuple(selected_errors))
