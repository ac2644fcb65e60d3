"""The covariance Σ of the outputs' discretisation error, in low-rank plus diagonal form."""

from dataclasses import dataclass

import numpy as np

from probpde.numerics.arrays import Floats, split_into_slices
from probpde.numerics.functionals import Functionals
from probpde.solvers.protocols import AbstractField

# With more outputs, the factor is a Nyström approximation, and the rest of each variance is treated as independent.
_MAX_LANDMARK_COUNT = 400
_CHUNK_ROW_COUNT = 20_000
# As a fraction of the noise variance. An eigenvector of Σ with a smaller eigenvalue is treated as independent error.
_MIN_WHITENED_EIGENVALUE = 1e-3


@dataclass(frozen=True)
class ErrorCovariance:
    """The covariance Σ = factor·factorᵀ + diag(remainder)."""

    factor: Floats
    """Shape (outputs, rank)."""
    remainder: Floats
    """Shape (outputs,)."""

    @classmethod
    def create_zero(cls, output_count: int) -> ErrorCovariance:
        return cls(np.zeros((output_count, 0)), np.zeros(output_count))

    @classmethod
    def from_variance(cls, factor: Floats, variance: Floats) -> ErrorCovariance:
        """The part of each `variance` that `factor` does not explain becomes the remainder."""
        explained_variance = np.einsum("ij,ij->i", factor, factor)
        return cls(factor, np.maximum(variance - explained_variance, 0))

    @classmethod
    def from_average(cls, errors: list[ErrorCovariance]) -> ErrorCovariance:
        factor = np.hstack([error.factor for error in errors]) / np.sqrt(len(errors))
        remainder = np.mean([error.remainder for error in errors], axis=0)
        return cls(factor, remainder)

    @property
    def variance(self) -> Floats:
        return np.einsum("ij,ij->i", self.factor, self.factor) + self.remainder

    def reduce_rank(self, noise: Floats) -> ErrorCovariance:
        """Move the directions that are negligible beside the measurements' `noise` sd into the remainder."""
        whitened = self.factor[: len(noise)] / noise[:, None]
        if len(whitened) < 2 * whitened.shape[1]:
            _, singular_values, right_vectors = np.linalg.svd(whitened, full_matrices=False)
            eigenvalues = singular_values**2
            eigenvectors = right_vectors.T
        else:
            eigenvalues, eigenvectors = np.linalg.eigh(whitened.T @ whitened)
        factor = self.factor @ eigenvectors[:, eigenvalues > _MIN_WHITENED_EIGENVALUE]
        return ErrorCovariance.from_variance(factor, self.variance)


def factorise_field_covariance(
    field: AbstractField, functionals: Functionals, *, prediction_count: int
) -> ErrorCovariance:
    """Return the covariance of `functionals` under `field`.

    Args:
        field: A solver's posterior.
        functionals: One for each output.
        prediction_count: How many of the last functionals are predictions. These are always landmarks.
    """
    size = len(functionals)
    if size <= _MAX_LANDMARK_COUNT:
        covariance = field.evaluate_covariance(functionals, functionals)
        variance = np.diagonal(covariance)
        return ErrorCovariance.from_variance(covariance @ _compute_whitening_matrix(covariance, variance), variance)
    landmark_indices = np.random.default_rng(0).permutation(size)[:_MAX_LANDMARK_COUNT]
    landmark_indices = np.union1d(landmark_indices, np.arange(size - prediction_count, size))
    landmarks = functionals[landmark_indices]
    chunks = [(rows, functionals[rows]) for rows in split_into_slices(size, _CHUNK_ROW_COUNT)]
    variance = np.concatenate([field.evaluate_variance(chunk) for _, chunk in chunks])
    # A copy of the landmarks omits the variance that is independent between outputs, as the chunks below do.
    landmark_covariance = field.evaluate_covariance(functionals[landmark_indices], landmarks)
    whitening = _compute_whitening_matrix(landmark_covariance, variance[landmark_indices])
    factor = np.empty((size, whitening.shape[1]))
    for rows, chunk in chunks:
        factor[rows] = field.evaluate_covariance(chunk, landmarks) @ whitening
    return ErrorCovariance.from_variance(factor, variance)


def _compute_whitening_matrix(covariance: Floats, variance: Floats) -> Floats:
    """Return W, of shape (outputs, numerical rank), with Wᵀ·covariance·W = I."""
    # The correlation matrix is used, so that outputs in small units are not lost among those in large ones.
    scale = 1 / np.sqrt(np.where(variance > 0, variance, np.inf))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance * scale * scale[:, None])
    # Negative eigenvalues measure the rounding error, and positive ones of that size are rounding error too.
    is_significant = eigenvalues > max(1e-9 * eigenvalues[-1], -10 * eigenvalues[0], 0)
    return scale[:, None] * eigenvectors[:, is_significant] / np.sqrt(eigenvalues[is_significant])
