"""The likelihood of each specimen, for whole batches at once.

Every noise model is written as a sum over rows of −w²/2 − log(scale) − log(2π)/2, where w is a signed deviance
residual. So one Gauss-Newton formula serves them all.

The solver's error is common to the specimens, and does not average out. Its main directions are therefore shared
unknowns with standard normal priors, and only its remainder is added to the noise.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from probpde.inference.density.noise_covariance import get_block_slices
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.specimens.rows import RowLayout
from probpde.inference.specimens.variables import ValueArrays
from probpde.model.formulas.evaluation import Formula
from probpde.model.observations.data_blocks import PREDICTED
from probpde.model.observations.noise import find_predecessors
from probpde.numerics.arrays import Floats, Indices, Mask

_HALF_LOG_TAU = 0.5 * math.log(math.tau)
# A correlation of 1 would make the innovation variance zero.
_MAX_CORRELATION = 1 - 1e-12


@dataclass(frozen=True)
class Contamination:
    """Each row is an outlier with probability `fraction`, and its noise sd is then `inflation` times as large."""

    fraction: float
    inflation: float

    def compute_log_odds(self, standardised: Floats | float) -> Floats:
        """Return the log odds that a row is an outlier, given its residual over the noise sd."""
        prior_log_odds = math.log(self.fraction / (1 - self.fraction) / self.inflation)
        return np.asarray(prior_log_odds + 0.5 * (1 - self.inflation**-2) * np.square(standardised))

    def compute_log_density(self, standardised: Floats | float) -> Floats:
        """Return the log density of a residual over the noise sd, without the constant of a standard normal."""
        log_outlier_density = math.log(self.fraction / self.inflation) - 0.5 * np.square(standardised / self.inflation)
        return np.asarray(log_outlier_density + np.log1p(np.exp(-self.compute_log_odds(standardised))))


class Deviances(NamedTuple):
    residuals: Floats
    """Shape (batch, specimens, width). Zero in the padding."""
    log_scales: Floats
    """It broadcasts to that shape, and has its last axis. Zero in the padding."""


class _NoiseTerm(NamedTuple):
    formula: Formula
    is_selected: Mask
    columns: dict[str, Floats]
    sensor_indicators: dict[str, dict[str, Floats]]


class SpecimenLikelihood:
    """`outputs` have shape (batch, specimens, width + solved predictions) throughout."""

    def __init__(self, layout: RowLayout, error: ErrorCovariance, contamination: Contamination | None) -> None:
        """`error` is that of the layout's distinct outputs."""
        problem = layout.problem
        blocks = problem.data_blocks
        self.layout = layout
        self.error = error
        self.contamination = contamination
        self.error_names = [f"(solver error {number + 1})" for number in range(error.factor.shape[1])]
        self.measurements: Floats = np.concatenate([block.values for block in blocks])[layout.measurement_indices]
        measured_outputs = layout.output_indices[:, : layout.width]
        self._error_factor: Floats = error.factor[measured_outputs].reshape(-1, len(self.error_names)).T
        self._error_remainder: Floats = error.remainder[measured_outputs]
        self._weights: Floats = layout.is_measured.astype(float)
        self._noise_terms = self._list_noise_terms()
        self._degrees_of_freedom = self.broadcast_blocks([block.degrees_of_freedom or 0.0 for block in blocks])
        self.censoring: Indices = problem.censoring[layout.measurement_indices] * layout.is_measured
        self.may_be_outlier: Mask = self.broadcast_blocks([block.may_have_outliers for block in blocks]) > 0
        self.may_be_outlier &= layout.is_measured & (self.censoring == 0)
        self._previous, self._correlation_masks = self._link_series()

    def broadcast_blocks(self, block_values: list[float] | list[bool]) -> Floats:
        """Return the value of each measurement's data block, with shape (specimens, width)."""
        sizes = [len(block.values) for block in self.layout.problem.data_blocks]
        return np.repeat(np.array(block_values, dtype=float), sizes)[self.layout.measurement_indices]

    def compute_log_likelihoods(self, values: ValueArrays, outputs: Floats) -> Floats:
        """Return an array of shape (batch, specimens), with NaN where the outputs or the noise are undefined."""
        return self.sum_deviances(self.compute_deviances(values, outputs))

    def sum_deviances(self, deviances: Deviances) -> Floats:
        misfits = np.einsum("bsw,bsw->bs", deviances.residuals, deviances.residuals)
        constants = _HALF_LOG_TAU * self._weights.sum(axis=1)
        return np.asarray(-0.5 * misfits - deviances.log_scales.sum(axis=-1) - constants)

    def compute_row_log_likelihoods(self, values: ValueArrays, outputs: Floats) -> Floats:
        residuals, log_scales = self.compute_deviances(values, outputs)
        return -0.5 * residuals**2 - log_scales - _HALF_LOG_TAU

    def compute_fitted(self, values: ValueArrays, outputs: Floats) -> Floats:
        """Return the noise-free measurements, with the main directions of the solver's error."""
        fitted = outputs[..., : self.layout.width]
        weights = np.stack([values[name] for name in self.error_names], axis=-1)
        if weights.shape[1] == 1:
            return fitted + (weights[:, 0] @ self._error_factor).reshape(-1, *self.measurements.shape)
        factor = self._error_factor.reshape(-1, *self.measurements.shape)
        return fitted + np.einsum("bsk,ksw->bsw", weights, factor)

    def compute_noise_sd(self, values: ValueArrays, outputs: Floats) -> Floats:
        """Return an array that broadcasts to (batch, specimens, width), with NaN where the sd is not positive."""
        sd: Floats = np.array(np.nan)
        for term in self._noise_terms:
            inputs = {name: values[name][..., None] for name in term.formula.names & values.keys()}
            for name, indicators in term.sensor_indicators.items():
                terms = [values[sensor][..., None] * indicator for sensor, indicator in indicators.items()]
                inputs[name] = sum(terms[1:], terms[0])
            term_sd = term.formula({**inputs, **term.columns, PREDICTED: outputs[..., : self.layout.width]})
            sd = term_sd if len(self._noise_terms) == 1 else np.where(term.is_selected, term_sd, sd)
        return np.where(sd > 0, sd, np.nan)

    def standardise_residuals(self, values: ValueArrays, outputs: Floats) -> Deviances:
        """Return the residuals over the noise sd, or under AR(1) the innovations over theirs."""
        sd = np.sqrt(self.compute_noise_sd(values, outputs) ** 2 + self._error_remainder)
        residuals = self.measurements - self.compute_fitted(values, outputs)
        residuals *= self._weights / sd
        log_sds = np.log(sd) * self._weights
        if not self._correlation_masks:
            return Deviances(residuals, log_sds)
        correlation = self._compute_correlations(values)
        innovation_sd = np.sqrt(1 - correlation**2)
        previous = np.take_along_axis(residuals, self._previous[None], axis=-1)
        return Deviances((residuals - correlation * previous) / innovation_sd, log_sds + np.log(innovation_sd))

    def compute_deviances(self, values: ValueArrays, outputs: Floats) -> Deviances:
        standardised, log_scales = self.standardise_residuals(values, outputs)
        residuals = standardised
        if self.contamination:
            peak = self.contamination.compute_log_density(0.0)
            squares = np.maximum(2 * (peak - self.contamination.compute_log_density(residuals)), 0)
            residuals = np.where(self.may_be_outlier, np.copysign(np.sqrt(squares), residuals), residuals)
            log_scales = log_scales - peak * self.may_be_outlier
        if self._degrees_of_freedom.any():
            is_student = self._degrees_of_freedom > 0
            degrees = np.where(is_student, self._degrees_of_freedom, 1)
            squares = (degrees + 1) * np.log1p(residuals**2 / degrees)
            residuals = np.where(is_student, np.copysign(np.sqrt(squares), residuals), residuals)
            peak = special.gammaln((degrees + 1) / 2) - special.gammaln(degrees / 2) - 0.5 * np.log(degrees / 2)
            log_scales = log_scales - peak * is_student * self._weights
        if self.censoring.any():
            is_censored = self.censoring != 0
            margins = -self.censoring[is_censored] * standardised[:, is_censored]
            residuals = residuals.copy()
            residuals[:, is_censored] = np.sqrt(-2 * _compute_log_cdf(margins, self._degrees_of_freedom[is_censored]))
            log_scales = np.where(is_censored, -_HALF_LOG_TAU, log_scales)
        return Deviances(residuals, log_scales)

    def find_outliers(self, standardised: Floats) -> Mask:
        """Return the measurements that are more likely outliers than not, given their `standardised` residuals."""
        if self.contamination is None:
            return np.zeros(standardised.shape, dtype=bool)
        return self.may_be_outlier & (self.contamination.compute_log_odds(standardised) > 0)

    def simulate_measurements(self, values: ValueArrays, outputs: Floats, generator: np.random.Generator) -> Floats:
        """Return draws of shape (batch, specimens, width)."""
        fitted = self.compute_fitted(values, outputs)
        noise = generator.standard_normal(fitted.shape)
        if self.contamination:
            is_outlier = self.may_be_outlier & (generator.random(fitted.shape) < self.contamination.fraction)
            noise[is_outlier] *= self.contamination.inflation
        is_student = self._degrees_of_freedom > 0
        noise[:, is_student] = generator.standard_t(self._degrees_of_freedom[is_student], noise[:, is_student].shape)
        if self._correlation_masks:
            coefficients = np.broadcast_to(self._compute_correlations(values), fitted.shape)
            noise *= np.sqrt(1 - coefficients**2)
            previous = np.broadcast_to(self._previous, fitted.shape)
            # Each pass doubles the number of predecessors whose innovations have been added.
            for _ in range(self.layout.width.bit_length()):
                noise = noise + coefficients * np.take_along_axis(noise, previous, axis=-1)
                coefficients = coefficients * np.take_along_axis(coefficients, previous, axis=-1)
                previous = np.take_along_axis(previous, previous, axis=-1)
        return fitted + self.compute_noise_sd(values, outputs) * noise

    def find_predecessors(self, axis: int) -> Indices:
        """Return the position of each measurement's predecessor along `axis`, or its own at the start of a series."""
        problem = self.layout.problem
        assert problem.specimens is not None
        predecessors = []
        blocks = zip(problem.data_blocks, get_block_slices(problem), problem.specimens.row_specimens, strict=True)
        for block, rows, specimen_indices in blocks:
            points = np.column_stack([block.compute_reference_points(problem.priors), specimen_indices])
            predecessors.append(rows.start + find_predecessors(points, axis))
        indices = self.layout.measurement_indices
        is_measured = self.layout.is_measured
        own_positions = np.broadcast_to(np.arange(self.layout.width), indices.shape)
        positions = np.zeros(sum(map(len, predecessors)), dtype=int)
        positions[indices[is_measured]] = own_positions[is_measured]
        previous_rows = np.concatenate(predecessors)[indices]
        previous_positions = positions[previous_rows]
        return np.where(is_measured, previous_positions, own_positions)

    def _compute_correlations(self, values: ValueArrays) -> Floats:
        masks = self._correlation_masks
        return np.asarray(sum(np.minimum(values[name], _MAX_CORRELATION)[..., None] * masks[name] for name in masks))

    def _link_series(self) -> tuple[Indices, dict[str, Mask]]:
        """Return the predecessors, and for each correlation parameter the measurements that it links to theirs."""
        blocks = self.layout.problem.data_blocks
        own_positions = np.broadcast_to(np.arange(self.layout.width), self.measurements.shape)
        previous: Indices = own_positions
        masks = {}
        for correlation in dict.fromkeys(block.correlation for block in blocks):
            if correlation:
                is_selected = self.broadcast_blocks([block.correlation == correlation for block in blocks]) > 0
                previous = np.where(is_selected, self.find_predecessors(correlation.axis), previous)
                masks[correlation.parameter] = is_selected & (previous != own_positions)
        return previous, masks

    def _list_noise_terms(self) -> list[_NoiseTerm]:
        """Blocks with the same formula of only parameters share a term, since there may be one for each specimen."""
        problem = self.layout.problem
        blocks = problem.data_blocks
        terms: dict[object, _NoiseTerm] = {}
        for block, rows in zip(blocks, get_block_slices(problem), strict=True):
            assert block.noise is not None
            observation = block.observation
            indices = self.layout.measurement_indices - rows.start
            is_selected = (indices >= 0) & (indices < len(block.values))
            indices = np.where(is_selected, indices, 0)
            columns = {
                name: observation.columns[name][indices] for name in block.noise.names & observation.columns.keys()
            }
            indicators = {
                name: {sensor: indicator[indices] for sensor, indicator in observation.sensor_indicators[name].items()}
                for name in block.noise.names & observation.sensor_indicators.keys()
            }
            key = rows.start if columns or indicators else block.noise.expressions
            if key in terms:
                is_selected |= terms[key].is_selected
            terms[key] = _NoiseTerm(block.noise, is_selected, columns, indicators)
        return list(terms.values())


def _compute_log_cdf(margins: Floats, degrees_of_freedom: Floats) -> Floats:
    """The distribution is normal where `degrees_of_freedom` is 0."""
    log_probabilities = special.log_ndtr(margins)
    is_student = degrees_of_freedom > 0
    log_probabilities[:, is_student] = np.log(special.stdtr(degrees_of_freedom[is_student], margins[:, is_student]))
    return np.asarray(log_probabilities)
