"""The marginal likelihood N(y; μ(θ), Σ + Γ(θ)), for whole batches of parameters at once.

The solver's error covariance Σ is fixed at its average over the posterior. If it depended on θ, its determinant would
bias the estimate towards the values at which the solver's variance happens to be smallest.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from probpde.gp.devices import CPU, Device, get_device
from probpde.inference.density.averaged_sizes import MixtureDensity
from probpde.inference.density.noise_covariance import NoiseCovariance, NoiseWhitening, ValueBatch, compute_noise_sd
from probpde.inference.density.row_densities import RowDensities
from probpde.inference.forward.parameter_space import transform_to_parameters
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, split_into_slices

_CHUNK_ENTRY_COUNT = 300_000
# Twice the gain in log density below which the latent weights have converged. The error is a small part of it.
_MIN_LATENT_GAIN = 1e-3
_MAX_LATENT_STEP_COUNT = 30


class GaussianApproximation(NamedTuple):
    """The likelihood near a batch of outputs, as the Gaussian density of `residuals` times a constant."""

    covariance: MeasurementCovariance
    residuals: Floats
    """The working residuals, of shape (batch, measurements)."""
    log_ratios: Floats
    """Each row's term of the log of that constant, in a shape that broadcasts with `residuals`."""

    @property
    def shifts(self) -> Floats:
        """The posterior mean of the low-rank terms, in each row whose noise is independent."""
        return self.residuals - self.covariance.noise_whitening.sd**2 * self.covariance.solve(self.residuals)


class AbstractLikelihood(ABC):
    """The distribution of the measurements given the outputs: its density, a local Gaussian approximation, and draws.

    `values` holds an array of shape (batch,) for each parameter, and `outputs` has shape (batch, outputs).
    """

    problem: InverseProblem
    measurements: Floats
    measurement_count: int
    """The number of measurements, which come first among the outputs."""
    error: ErrorCovariance
    """The solver's."""
    total_error: ErrorCovariance
    """The solver's, and that of any noisy tables."""

    @abstractmethod
    def __call__(self, values: ValueBatch, outputs: Floats) -> Floats:
        """Return the log likelihood for each row of `outputs`; NaN where the outputs or the noise are undefined."""

    @abstractmethod
    def compute_terms(self, values: ValueBatch, outputs: Floats) -> Floats:
        """Return the expensive part of the log likelihood, as a few columns that are nearly polynomial in the state.

        Any after the first are the coordinates of the problem's `SizeMixture`. The first is the rest of the log
        likelihood.
        """

    @abstractmethod
    def combine_terms(self, terms: Floats) -> Floats:
        """Return the log likelihood. A constant that is added to the first column is added to the result."""

    @abstractmethod
    def compute_residuals(self, outputs: Floats) -> Floats:
        """Return the measurements minus `outputs`, with shape (batch, measurements); 0 within a censoring limit."""

    def compute_working_residuals(self, values: ValueBatch, outputs: Floats) -> Floats:
        """Return the residuals for which the Gaussian approximation has the gradient of this likelihood."""
        return self.compute_residuals(outputs)

    @abstractmethod
    def approximate(self, values: ValueBatch, outputs: Floats) -> GaussianApproximation:
        """Return the Gaussian approximation at each row of `outputs`."""

    @abstractmethod
    def build_covariance(self, values: ValueBatch, outputs: Floats) -> MeasurementCovariance:
        """Return the covariance of the Gaussian approximation, with the solver's error."""

    def build_covariance_at(self, state: Floats, outputs: Floats) -> MeasurementCovariance:
        """Return the covariance for a single `state` and its `outputs`, as a batch of one."""
        return self.build_covariance(transform_to_parameters(self.problem, state[None]), outputs[None])

    @abstractmethod
    def build_noise_whitening(self, values: ValueBatch, outputs: Floats) -> NoiseWhitening:
        """Return the part of the covariance without the solver's correlated error: cheaper for large batches."""

    @abstractmethod
    def compute_noise_scores(self, values: ValueBatch, outputs: Floats, steps: Floats) -> Floats:
        """Return factors of the Fisher information through the noise; see `NoiseCovariance.compute_scores`."""

    @abstractmethod
    def simulate_measurements(self, values: ValueBatch, outputs: Floats, generator: np.random.Generator) -> Floats:
        """Return measurements drawn around `outputs`, with the noise but without the solver's error."""

    @abstractmethod
    def add_solver_error(self, values: ValueBatch, outputs: Floats, generator: np.random.Generator) -> Floats:
        """Return `outputs` plus a draw of `total_error`, conditioned on the measurements."""


def create_likelihood(
    problem: InverseProblem, error: ErrorCovariance, reference_noise: Floats | float = 1.0
) -> AbstractLikelihood:
    """Directions of `error` that are negligible beside the sd `reference_noise` are treated as independent."""
    is_gaussian = all(block.is_gaussian for block in problem.data_blocks)
    return (GaussianLikelihood if is_gaussian else RobustLikelihood)(problem, error, reference_noise)


class GaussianLikelihood(AbstractLikelihood):
    def __init__(self, problem: InverseProblem, error: ErrorCovariance, reference_noise: Floats | float = 1.0) -> None:
        self.problem = problem
        self.measurements = np.concatenate([block.values for block in problem.data_blocks])
        self.measurement_count = len(self.measurements)
        self.error = error.reduce_rank(np.broadcast_to(reference_noise, self.measurement_count))
        self.total_error = self.error
        self._centred_measurements = self.measurements
        if table_error := problem.table_error:
            factor = np.hstack([self.error.factor, table_error.factor])
            self.total_error = ErrorCovariance(factor, self.error.remainder + table_error.remainder)
            self._centred_measurements = self.measurements - table_error.mean[: self.measurement_count]
        self.noise = NoiseCovariance(problem, self.total_error.remainder[: self.measurement_count])

    def __call__(self, values: ValueBatch, outputs: Floats) -> Floats:
        return self.combine_terms(self.compute_terms(values, outputs))

    def compute_terms(self, values: ValueBatch, outputs: Floats) -> Floats:
        mixture = self._mixture_density
        terms = np.empty((len(outputs), 1 + (mixture.basis.shape[1] if mixture else 0)))
        structure = self.problem.error_structure
        entry_count = outputs.size * (1 + self.total_error.factor.shape[1])
        device = CPU if structure else get_device(self.problem.solver_settings.device).select_for_size(entry_count)
        for rows, (covariance, residuals, log_ratios) in self._iterate_chunks(values, outputs, device):
            with np.errstate(over="ignore", invalid="ignore"):
                whitened = covariance.whiten(device.to_device(residuals))
                misfits = np.einsum("ij,ij->i", whitened, whitened)
                terms[rows, 0] = np.sum(log_ratios, axis=1) - 0.5 * device.to_host(misfits + covariance.log_determinant)
                if mixture:
                    terms[rows, 1:] = whitened @ mixture.basis
                    terms[rows, 0] += 0.5 * np.sum(terms[rows, 1:] ** 2, axis=1)
        terms[:, 0] += structure.log_occam_factor if structure else 0
        terms[:, 0] -= 0.5 * self.measurement_count * math.log(math.tau)
        return terms

    def combine_terms(self, terms: Floats) -> Floats:
        mixture = self._mixture_density
        return terms[:, 0] + mixture(terms[:, 1:]) if mixture else terms[:, 0]

    @cached_property
    def _mixture_density(self) -> MixtureDensity | None:
        mixture = self.problem.error_structure and self.problem.error_structure.size_mixture
        if not mixture:
            return None
        values = {name: np.array([value]) for name, value in mixture.values.items()}
        return MixtureDensity(mixture, self.build_covariance(values, mixture.outputs[None]).whiten(mixture.patterns))

    def compute_residuals(self, outputs: Floats) -> Floats:
        return self._centred_measurements - outputs[:, : self.measurement_count]

    def approximate(self, values: ValueBatch, outputs: Floats, device: Device = CPU) -> GaussianApproximation:
        covariance = self._add_latent_terms(self.noise.build_whitening(values, outputs), values, outputs, device)
        return GaussianApproximation(covariance, self.compute_residuals(outputs), np.zeros((1, 1)))

    def build_covariance(self, values: ValueBatch, outputs: Floats) -> MeasurementCovariance:
        return self._add_latent_terms(self.noise.build_whitening(values, outputs), values, outputs)

    def build_noise_whitening(self, values: ValueBatch, outputs: Floats) -> NoiseWhitening:
        return self.noise.build_whitening(values, outputs)

    def compute_noise_scores(self, values: ValueBatch, outputs: Floats, steps: Floats) -> Floats:
        return self.noise.compute_scores(values, outputs, steps)

    def simulate_measurements(self, values: ValueBatch, outputs: Floats, generator: np.random.Generator) -> Floats:
        whitening = NoiseCovariance(self.problem, np.zeros(self.measurement_count)).build_whitening(values, outputs)
        standard_normal = generator.standard_normal((len(outputs), self.measurement_count))
        return outputs[:, : self.measurement_count] + whitening.apply_inverse(standard_normal)

    def add_solver_error(self, values: ValueBatch, outputs: Floats, generator: np.random.Generator) -> Floats:
        draws = outputs + np.sqrt(self.total_error.remainder) * generator.standard_normal(outputs.shape)
        for rows, (covariance, residuals, _) in self._iterate_chunks(values, outputs):
            latent_weights = covariance.draw_latent_weights(residuals, generator)
            draws[rows] += latent_weights @ self.total_error.factor.T
        return draws

    def _add_latent_terms(
        self, whitening: NoiseWhitening, values: ValueBatch, outputs: Floats, device: Device = CPU
    ) -> MeasurementCovariance:
        return MeasurementCovariance(whitening, self.total_error.factor[: self.measurement_count], device)

    def _iterate_chunks(
        self, values: ValueBatch, outputs: Floats, device: Device = CPU
    ) -> Iterator[tuple[slice, GaussianApproximation]]:
        entries_per_row = self.measurement_count * (1 + self.total_error.factor.shape[1])
        chunk_size = max(1, max(_CHUNK_ENTRY_COUNT, device.tile[0]) // entries_per_row)
        for rows in split_into_slices(len(outputs), chunk_size):
            chunk_values = {name: column[rows] for name, column in values.items()}
            yield rows, self.approximate(chunk_values, outputs[rows], device)


class RobustLikelihood(GaussianLikelihood):
    """Some rows are censored, or have Student t noise. Their noise is independent, apart from the low-rank terms.

    The latent weights of those terms are integrated out by Laplace's method, at their mode for each set of outputs.
    The solver's independent variance is added to the square of the noise's scale.
    """

    def __init__(self, problem: InverseProblem, error: ErrorCovariance, reference_noise: Floats | float = 1.0) -> None:
        super().__init__(problem, error, reference_noise)
        self._densities = RowDensities(problem)
        self._censoring = problem.censoring

    def compute_residuals(self, outputs: Floats) -> Floats:
        residuals = super().compute_residuals(outputs)
        return np.where(np.sign(residuals) * self._censoring < 0, 0, residuals)

    def compute_working_residuals(self, values: ValueBatch, outputs: Floats) -> Floats:
        return self.approximate(values, outputs).residuals

    def build_covariance(self, values: ValueBatch, outputs: Floats) -> MeasurementCovariance:
        return self.approximate(values, outputs).covariance

    def build_noise_whitening(self, values: ValueBatch, outputs: Floats) -> NoiseWhitening:
        return self.approximate(values, outputs).covariance.noise_whitening

    def compute_noise_scores(self, values: ValueBatch, outputs: Floats, steps: Floats) -> Floats:
        scores = super().compute_noise_scores(values, outputs, steps)
        densities = self._densities
        # Relative to a Gaussian row, the information in the scale is ν/(ν + 3). That of a censored row is neglected.
        scores[:, 0, densities.rows] *= (densities.censoring == 0) / np.sqrt(1 + 3 / densities.degrees_of_freedom)
        return scores

    def simulate_measurements(self, values: ValueBatch, outputs: Floats, generator: np.random.Generator) -> Floats:
        """The draws are not censored."""
        measurements = super().simulate_measurements(values, outputs, generator)
        has_heavy_tails = np.isfinite(self._densities.degrees_of_freedom)
        rows = self._densities.rows[has_heavy_tails]
        draws = generator.standard_t(self._densities.degrees_of_freedom[has_heavy_tails], (len(outputs), len(rows)))
        measurements[:, rows] = outputs[:, rows] + compute_noise_sd(self.problem, values, outputs)[:, rows] * draws
        return measurements

    @np.errstate(all="ignore")
    def approximate(self, values: ValueBatch, outputs: Floats, device: Device = CPU) -> GaussianApproximation:
        """Iterate Newton's method for the shift that the latent weights give each row's mean."""
        rows = self._densities.rows
        whitening = self.noise.build_whitening(values, outputs)
        residuals = super().compute_residuals(outputs)
        sd = np.broadcast_to(whitening.sd, residuals.shape)
        scales = sd[:, rows]
        row_residuals = residuals[:, rows]
        shifts = np.zeros_like(row_residuals)
        # In the first step, a residual that the latent terms can explain must not count as an outlier.
        inflation = np.sqrt(1 + (self.total_error.factor[rows] ** 2).sum(axis=1) / scales**2)
        needs_restart = bool(np.any(inflation > 2))
        for _ in range(_MAX_LATENT_STEP_COUNT):
            widths = scales * inflation if needs_restart else scales
            local = self._densities.approximate((row_residuals - shifts) / widths)
            working_sd = sd.copy()
            working_sd[:, rows] = np.where(local.weights > 0, scales / np.sqrt(local.weights), np.nan)
            residuals[:, rows] = shifts + widths * local.residuals
            working_whitening = replace(whitening, sd=working_sd, constant_sd_starts=None)
            covariance = self._add_latent_terms(working_whitening, values, outputs)
            if not covariance.rank:
                break
            steps = widths * local.residuals - working_sd[:, rows] ** 2 * covariance.solve(residuals)[:, rows]
            gains = ((steps / working_sd[:, rows]) ** 2).sum(axis=1)
            if not (needs_restart or np.any(gains > _MIN_LATENT_GAIN)):
                break
            shifts += steps
            needs_restart = False
        log_ratios = np.zeros_like(residuals)
        log_ratios[:, rows] = local.log_densities + 0.5 * (
            local.weights * local.residuals**2 + np.log(math.tau / local.weights)
        )
        # A censored row has a probability, which unlike a density has no unit.
        log_ratios[:, rows] += np.abs(self._densities.censoring) * np.log(scales)
        if device is not CPU:
            covariance = self._add_latent_terms(working_whitening, values, outputs, device)
        return GaussianApproximation(covariance, residuals, log_ratios)


class MeasurementCovariance:
    """Γ + factor·factorᵀ for each row of a batch, where Γ is the noise covariance.

    It is inverted by the Woodbury identity, through the latent standard normal weights of the factor's columns.
    `residuals` have shape (batch, measurements) throughout; a batch of one covariance applies to any number of them.
    """

    def __init__(self, noise_whitening: NoiseWhitening, factor: Floats, device: Device = CPU) -> None:
        self.noise_whitening = noise_whitening.to_device(device)
        factor = device.to_device(factor)
        whitened_factor = self.noise_whitening.whiten(factor.T[:, None])
        np.copyto(whitened_factor, 0, where=np.isnan(self.noise_whitening.log_determinant)[:, None])
        self._whitened_factor = whitened_factor.transpose(1, 0, 2)
        """Shape (batch, rank, measurements)."""
        gram = self._whitened_factor @ self._whitened_factor.transpose(0, 2, 1)
        identity = device.to_device(np.eye(factor.shape[1]))
        # Rounding error in the Gram matrix is relative to its diagonal, and must not outweigh the identity.
        cholesky_factor = np.linalg.cholesky(gram * (1 + 1e-13 * identity) + identity)
        self._inverse_cholesky_factor = np.linalg.inv(cholesky_factor)
        pivots = np.diagonal(cholesky_factor, axis1=1, axis2=2)
        self.log_determinant = self.noise_whitening.log_determinant + 2 * np.log(pivots).sum(axis=1)

    @property
    def rank(self) -> int:
        return self._whitened_factor.shape[1]

    def whiten(self, residuals: Floats) -> Floats:
        """Return vectors whose inner products are those of the `residuals` under the inverse covariance.

        Each holds the whitened noise of each measurement, followed by the latent weights.
        """
        whitened = self.noise_whitening.whiten(residuals)
        if not self._whitened_factor.size:
            return whitened
        latent_weights = _multiply_rows(self._project_to_latent(whitened), self._inverse_cholesky_factor)
        return np.hstack([whitened - _multiply_rows(latent_weights, self._whitened_factor), latent_weights])

    def compute_misfits(self, residuals: Floats) -> Floats:
        """Return the squared Mahalanobis norm of each row."""
        whitened = self.whiten(residuals)
        return np.einsum("ij,ij->i", whitened, whitened)

    def solve(self, residuals: Floats) -> Floats:
        """Return the inverse covariance times each row."""
        return self.noise_whitening.apply_transpose(self.whiten(residuals)[:, : residuals.shape[1]])

    def draw_latent_weights(self, residuals: Floats, generator: np.random.Generator) -> Floats:
        """Return a draw of the latent weights given each row of `residuals`, with shape (batch, rank)."""
        mean = self._project_to_latent(self.noise_whitening.whiten(residuals))
        return _multiply_rows(mean + generator.standard_normal(mean.shape), self._inverse_cholesky_factor)

    def compute_precision_diagonal(self) -> Floats:
        """Return the diagonal of the inverse covariance, with shape (batch, measurements)."""
        projection = (self._inverse_cholesky_factor @ self._whitened_factor).transpose(1, 0, 2)
        explained = (self.noise_whitening.apply_transpose(projection) ** 2).sum(axis=0)
        diagonal = self.noise_whitening.compute_precision_diagonal()
        return np.maximum(diagonal - explained, 1e-14 * diagonal)

    def compute_noise_fractions(self) -> Floats:
        """Return, for the first row of the batch, one minus each measurement's leverage on the latent weights."""
        projection = self._inverse_cholesky_factor[0] @ self._whitened_factor[0]
        return 1 - (projection**2).sum(axis=0)

    def _project_to_latent(self, whitened: Floats) -> Floats:
        """Return the posterior mean of the latent weights, in coordinates where their covariance is the identity."""
        projection = _multiply_rows(whitened, self._whitened_factor.transpose(0, 2, 1))
        return _multiply_rows(projection, self._inverse_cholesky_factor.transpose(0, 2, 1))


def _multiply_rows(rows: Floats, matrices: Floats) -> Floats:
    """Multiply each row by the matrix with the same index, or by the only matrix."""
    return rows @ matrices[0] if len(matrices) == 1 else (rows[:, None] @ matrices)[:, 0]
