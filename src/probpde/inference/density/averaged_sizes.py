"""Evaluates the likelihood that is averaged over the sizes of the errors that were selected from the data."""

import numpy as np

from probpde.model.observations.error_structure import SizeMixture
from probpde.numerics.arrays import Floats


class MixtureDensity:
    """The log density of a `SizeMixture`.

    Attributes:
        basis: Shape (whitened entries, directions): it maps whitened residuals to the mixture's coordinates.
    """

    def __init__(self, mixture: SizeMixture, whitened_patterns: Floats) -> None:
        """`whitened_patterns` are those of `mixture`, whitened like the residuals."""
        # They are orthonormal already, apart from any change of the solver's error since the selection.
        left_vectors, _, right_vectors = np.linalg.svd(np.nan_to_num(whitened_patterns), full_matrices=False)
        self.basis: Floats = (left_vectors @ right_vectors).T
        self._log_weights = mixture.log_weights
        precisions = mixture.precisions
        self._coefficients = np.hstack([mixture.gradients, -0.5 * precisions.reshape(len(precisions), -1)]).T

    def __call__(self, coordinates: Floats) -> Floats:
        """Return the log density for each row of `coordinates`, of shape (batch, directions)."""
        batch_size, direction_count = coordinates.shape
        with np.errstate(over="ignore", invalid="ignore"):
            products = (coordinates[:, :, None] * coordinates[:, None]).reshape(batch_size, direction_count**2)
            terms = np.hstack([coordinates, products]) @ self._coefficients + self._log_weights
            largest = terms.max(axis=1, keepdims=True)
            terms -= largest
        # The exponential is many times slower where it underflows.
        return largest[:, 0] + np.log(np.exp(np.maximum(terms, -50)).sum(axis=1))
