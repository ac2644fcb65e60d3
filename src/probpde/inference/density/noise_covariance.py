"""The covariance Γ of the measurement noise, represented by a whitening map.

A data block's noise is independent, AR(1), or has a dense covariance matrix. The first two take time linear in the
number of measurements. Under AR(1), `noise` is still the marginal sd, and successive measurements have correlation ρ.
Errors that were selected from the data are in units of the noise's sd, and so are whitened after it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from probpde.gp.devices import CPU, Device
from probpde.inference.density.correlated_noise import CorrelatedWhitening
from probpde.model.observations.data_blocks import PREDICTED
from probpde.model.observations.noise import find_predecessors
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices, Mask

type ValueBatch = Mapping[str, Floats]
"""An array of shape (batch,) for each parameter."""

# A correlation of 1 would make the innovation variance zero.
_MAX_CORRELATION = 1 - 1e-12
# Outside this range the variance would underflow or overflow.
_MIN_NOISE_SD = 1e-150
_MAX_NOISE_SD = 1e150


def get_block_slices(problem: InverseProblem) -> list[slice]:
    """Return the slice of the outputs that holds each data block's measurements."""
    stops = np.cumsum([len(block.values) for block in problem.data_blocks]).tolist()
    return [slice(stop - len(block.values), stop) for block, stop in zip(problem.data_blocks, stops, strict=True)]


def compute_noise_sd(problem: InverseProblem, values: ValueBatch, outputs: Floats) -> Floats:
    """Return each measurement's noise sd, or NaN where it is not positive.

    The shape is (batch, measurements), or (1, measurements) if the noise is known.
    """
    columns = {name: column[:, None] for name, column in values.items()}
    block_slices = get_block_slices(problem)
    block_sds = []
    for block, rows in zip(problem.data_blocks, block_slices, strict=True):
        assert block.noise is not None
        inputs = {**block.observation.bind_inputs(columns), PREDICTED: outputs[:, rows]}
        sd = np.atleast_2d(block.noise(inputs))
        if block.noise_scales is not None:
            sd = sd * block.noise_scales
        block_sds.append(np.where((sd > _MIN_NOISE_SD) & (sd < _MAX_NOISE_SD), sd, np.nan))
    all_sds = np.empty((max(len(sd) for sd in block_sds), block_slices[-1].stop))
    for rows, sd in zip(block_slices, block_sds, strict=True):
        all_sds[:, rows] = sd
    return all_sds


def is_noise_estimated(problem: InverseProblem) -> Mask:
    """Return for each measurement whether its noise depends on a parameter."""
    flags = [bool(block.noise_names & problem.priors.keys()) for block in problem.data_blocks]
    return np.repeat(flags, [len(block.values) for block in problem.data_blocks])


@dataclass(frozen=True)
class NoiseWhitening:
    """For a batch: the noise is e[i] = ar_coefficients[i]·e[previous[i]] + sd[i]·w[i], with w standard normal.

    In a block with a dense covariance, e = L (sd·w) instead, where L is lower triangular with a unit diagonal.
    """

    sd: Floats
    """The sd of the innovations, with shape (batch or 1, measurements)."""
    ar_coefficients: Floats | None = None
    previous: Indices | None = None
    """The index of each measurement's predecessor, or its own index if it has none."""
    dense_blocks: Sequence[tuple[slice, Floats]] = ()
    """The rows of each block with a dense covariance, and the inverse of its L."""
    constant_sd_starts: Indices | None = None
    """The first index of each run of measurements with equal sd, if those are known."""
    correlated_rows: Sequence[tuple[Indices, CorrelatedWhitening]] = ()
    """Rows in which w is not standard normal until this map is applied to it. It runs only on the CPU."""

    def to_device(self, device: Device) -> NoiseWhitening:
        if device is CPU:
            return self
        coefficients = None if self.ar_coefficients is None else device.to_device(self.ar_coefficients)
        previous = None if self.previous is None else device.to_device(self.previous)
        dense_blocks = [(rows, device.to_device(inverse_factor)) for rows, inverse_factor in self.dense_blocks]
        return NoiseWhitening(device.to_device(self.sd), coefficients, previous, dense_blocks)

    @cached_property
    def log_determinant(self) -> Floats:
        correlated_part = sum(whitening.log_determinant for _, whitening in self.correlated_rows)
        if self.constant_sd_starts is None:
            return 2 * np.log(self.sd).sum(axis=1) + correlated_part
        run_lengths = np.diff(self.constant_sd_starts, append=self.sd.shape[1])
        return 2 * np.log(self.sd[:, self.constant_sd_starts]) @ run_lengths + correlated_part

    def whiten(self, noise: Floats) -> Floats:
        """Return w, for any `noise` whose last two axes broadcast with (batch, measurements)."""
        if self.ar_coefficients is not None:
            noise = noise - self.ar_coefficients * noise[..., self.previous]
        if self.dense_blocks:
            noise = noise.copy()
        for rows, inverse_factor in self.dense_blocks:
            noise[..., rows] = noise[..., rows] @ inverse_factor.T
        whitened = noise / self.sd
        for indices, whitening in self.correlated_rows:
            whitened[..., indices] = whitening.whiten(whitened.take(indices, axis=-1))
        return whitened

    def apply_correlated_transpose(self, whitened: Floats) -> Floats:
        """Apply the transpose of the last step of `whiten`, which is that of `correlated_rows`."""
        return self._map_correlated_rows(CorrelatedWhitening.apply_transpose, whitened)

    def _map_correlated_rows(
        self, function: Callable[[CorrelatedWhitening, Floats], Floats], whitened: Floats
    ) -> Floats:
        if self.correlated_rows:
            whitened = whitened.copy()
        for indices, whitening in self.correlated_rows:
            whitened[..., indices] = function(whitening, whitened.take(indices, axis=-1))
        return whitened

    def apply_transpose(self, whitened: Floats) -> Floats:
        """Apply the transpose of `whiten`."""
        scaled = self.apply_correlated_transpose(whitened) / self.sd
        for rows, inverse_factor in self.dense_blocks:
            scaled[..., rows] = scaled[..., rows] @ inverse_factor
        if self.ar_coefficients is not None and self.previous is not None:
            has_predecessor = self.previous != np.arange(len(self.previous))
            scaled[..., self.previous[has_predecessor]] -= (self.ar_coefficients * scaled)[..., has_predecessor]
        return scaled

    def compute_precision_diagonal(self) -> Floats:
        """Return the diagonal of the inverse covariance, in the shape of `sd`."""
        precisions = self.sd**-2.0
        for indices, whitening in self.correlated_rows:
            precisions[:, indices] *= whitening.compute_precision_diagonal()
        for rows, inverse_factor in self.dense_blocks:
            precisions[:, rows] = precisions[:, rows] @ inverse_factor**2
        if self.ar_coefficients is not None and self.previous is not None:
            has_predecessor = self.previous != np.arange(len(self.previous))
            precisions[:, self.previous[has_predecessor]] += (self.ar_coefficients**2 * precisions)[:, has_predecessor]
        return precisions

    def apply_inverse(self, whitened: Floats) -> Floats:
        """Apply the inverse of `whiten`, for the shape (batch, measurements)."""
        noise = self._map_correlated_rows(CorrelatedWhitening.apply_inverse, whitened) * self.sd
        for rows, inverse_factor in self.dense_blocks:
            solution = scipy.linalg.solve_triangular(inverse_factor, noise[:, rows].T, lower=True, check_finite=False)
            noise[:, rows] = solution.T
        if self.ar_coefficients is not None and self.previous is not None:
            # Recursive doubling: each pass doubles the number of predecessors summed, so there are log₂ n passes.
            coefficients = self.ar_coefficients
            previous = self.previous
            for _ in range(len(previous).bit_length()):
                noise = noise + coefficients * noise[:, previous]
                coefficients = coefficients * coefficients[:, previous]
                previous = previous[previous]
        return noise


class NoiseCovariance:
    """Γ + diag(`extra_variance`), for any values of the parameters.

    Under AR(1) that sum is replaced by the AR(1) process with the same variances and the same lag-one covariances.
    This is exact without `extra_variance`, which is a small part of the solver's error.
    """

    def __init__(self, problem: InverseProblem, extra_variance: Floats) -> None:
        measurement_count = len(extra_variance)
        self._problem = problem
        self._extra_variance = extra_variance
        self._previous: Indices = np.arange(measurement_count)
        self._correlation_masks: dict[str, Floats] = {}
        """For each correlation parameter, 1 for the measurements that it links to a predecessor, and else 0."""
        self._dense_blocks: list[tuple[slice, Floats]] = []
        self._pivots: list[Floats] = []
        for block, rows in zip(problem.data_blocks, get_block_slices(problem), strict=True):
            if block.correlation:
                previous = find_predecessors(block.compute_reference_points(problem.priors), block.correlation.axis)
                self._previous[rows] = rows.start + previous
                mask = self._correlation_masks.setdefault(block.correlation.parameter, np.zeros(measurement_count))
                mask[rows] = previous != np.arange(len(previous))
            if block.covariance is not None:
                factor = np.linalg.cholesky(block.covariance + np.diag(extra_variance[rows]))
                pivots = np.diagonal(factor).copy()
                inverse_factor = scipy.linalg.lapack.dtrtri(factor / pivots, lower=True)[0]
                self._pivots.append(pivots)
                self._dense_blocks.append((rows, inverse_factor))
        selected_errors = problem.error_structure.correlated_errors if problem.error_structure else ()
        self._correlated_rows = [
            (errors.rows, CorrelatedWhitening(errors.drift, errors.effects)) for errors in selected_errors
        ]
        is_homoscedastic = all(
            block.noise_names <= problem.priors.keys()
            and not block.observation.sensor_indicators
            and block.noise_scales is None
            for block in problem.data_blocks
        )
        is_correlated = bool(self._correlation_masks or self._dense_blocks)
        self._is_iid_in_blocks = is_homoscedastic and not is_correlated and not extra_variance.any()

    def build_whitening(self, values: ValueBatch, outputs: Floats) -> NoiseWhitening:
        sd = compute_noise_sd(self._problem, values, outputs)
        if self._is_iid_in_blocks:
            starts = np.array([rows.start for rows in get_block_slices(self._problem)])
            return NoiseWhitening(sd, constant_sd_starts=starts, correlated_rows=self._correlated_rows)
        variance = sd**2 + self._extra_variance
        coefficients = None
        if self._correlation_masks:
            correlation = sum(
                np.minimum(values[name], _MAX_CORRELATION)[:, None] * mask
                for name, mask in self._correlation_masks.items()
            )
            lag_covariance = correlation * sd * sd[:, self._previous]
            coefficients = lag_covariance / variance[:, self._previous]
            variance = variance - coefficients * lag_covariance
        innovation_sd = np.sqrt(variance)
        for (rows, _), pivots in zip(self._dense_blocks, self._pivots, strict=True):
            innovation_sd[:, rows] = pivots
        return NoiseWhitening(
            innovation_sd, coefficients, self._previous, self._dense_blocks, correlated_rows=self._correlated_rows
        )

    def compute_scores(self, values: ValueBatch, outputs: Floats, steps: Floats) -> Floats:
        """Return factors of the Fisher information that the parameters have through the noise, by central differences.

        Args:
            values: A batch with one step forward in each parameter, followed by one step backward in each.
            outputs: Shape (2 × parameters, outputs), for that batch.
            steps: Shape (parameters,).

        Returns:
            Shape (parameters, 1 or 2, measurements). The information is their product, summed over the last two axes.
        """
        whitening = self.build_whitening(values, outputs)
        innovation_sd = np.broadcast_to(whitening.sd, (len(outputs), len(self._extra_variance)))
        forward_sd, backward_sd = np.split(innovation_sd, 2)
        quantities = [np.sqrt(2) * np.log(innovation_sd)]
        weights = [np.ones_like(forward_sd)]
        if whitening.ar_coefficients is not None:
            marginal_sd = np.sqrt(compute_noise_sd(self._problem, values, outputs) ** 2 + self._extra_variance)
            quantities.append(whitening.ar_coefficients)
            weights.append(2 * marginal_sd[:1, self._previous] / (forward_sd + backward_sd))
        forward_quantities, backward_quantities = np.split(np.stack(quantities, axis=1), 2)
        differences = (forward_quantities - backward_quantities) * np.stack(weights, axis=1)
        return np.nan_to_num(differences) / (2 * steps[:, None, None])
