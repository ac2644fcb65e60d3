"""Each measurement's density given all the others and the parameters, which leave-one-out cross-validation needs."""

import math

import numpy as np

from probpde.inference.density.likelihood import AbstractLikelihood
from probpde.inference.density.noise_covariance import ValueBatch, compute_noise_sd
from probpde.inference.density.row_densities import RowDensities
from probpde.numerics.arrays import Floats, split_into_slices

_CHUNK_ENTRY_COUNT = 300_000


def compute_pointwise_log_likelihood(likelihood: AbstractLikelihood, values: ValueBatch, outputs: Floats) -> Floats:
    """Return log p(yᵢ | the other measurements, the parameters), with shape (batch, measurements).

    For Gaussian errors with the precision Q and the residuals r, yᵢ has the variance 1/Qᵢᵢ and the residual
    (Qr)ᵢ/Qᵢᵢ. For a censored or Student t row, those describe its working residual. They give the mean and the variance
    of the errors that it shares with other rows, and that variance is added to the square of its scale.
    """
    count = likelihood.measurement_count
    densities = RowDensities(likelihood.problem)
    rows = densities.rows
    log_densities = np.empty((len(outputs), count))
    chunk_size = 1 + _CHUNK_ENTRY_COUNT // (count * (1 + likelihood.total_error.factor.shape[1]))
    for chunk in split_into_slices(len(outputs), chunk_size):
        chunk_values = {name: column[chunk] for name, column in values.items()}
        covariance, working_residuals, _ = likelihood.approximate(chunk_values, outputs[chunk])
        variances = 1 / covariance.compute_precision_diagonal()
        residuals = covariance.solve(working_residuals) * variances
        log_densities[chunk] = -0.5 * (residuals**2 / variances + np.log(math.tau * variances))
        if not len(rows):
            continue
        shared_variances = np.maximum(variances - covariance.noise_whitening.sd**2, 0)
        shared_variances += likelihood.total_error.remainder[:count]
        noise_sd = compute_noise_sd(likelihood.problem, chunk_values, outputs[chunk])
        scales = np.sqrt(noise_sd**2 + shared_variances)[:, rows]
        residuals += likelihood.measurements - outputs[chunk, :count] - working_residuals
        row_densities = densities.approximate(residuals[:, rows] / scales).log_densities
        log_densities[chunk, rows] = row_densities - (densities.censoring == 0) * np.log(scales)
    return log_densities
