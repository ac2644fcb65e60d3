"""Regression with a multiquadric kernel, for outputs that no low-degree polynomial fits across the posterior."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from probpde.inference.sampling.polynomials import Whitening, sum_errors
from probpde.numerics.arrays import Floats

# In sds of the training points.
_INITIAL_LENGTH = 4.0
# The search multiplies and divides each length by these in turn, and the smoothing by their fourth powers.
_SEARCH_FACTORS = (3.0, 3.0, 1.7)
_INITIAL_SMOOTHING = 1e-8
# With less smoothing, the rounding error of a nearly flat kernel would spoil the leave-one-out errors.
_MIN_SMOOTHING = 1e-12


@dataclass(frozen=True)
class _Settings:
    lengths: Floats
    """For each variable."""
    smoothing: float

    def iterate_neighbours(self, index: int, factor: float) -> Iterator[_Settings]:
        """Vary the length at `index`; or all lengths if it is -1, or the smoothing if it is -2."""
        for multiplier in (factor, 1 / factor):
            if index == -2:
                yield replace(self, smoothing=max(self.smoothing * multiplier**4, _MIN_SMOOTHING))
            else:
                is_varied = (np.arange(len(self.lengths)) == index) | (index == -1)
                yield replace(self, lengths=self.lengths * np.where(is_varied, multiplier, 1))


class MultiquadricRegression:
    """An affine function plus a sum of kernels sqrt(1 + r²), with the lengths that minimise the leave-one-out error.

    With long lengths it tends to a polynomial of the highest degree that the points support. Unlike a polynomial, it
    grows only linearly beyond them.

    Attributes:
        error: The `sum_errors` of the leave-one-out errors in the `components`.
    """

    def __init__(self, points: Floats, components: Floats, weights: Floats, *, is_whitened: bool) -> None:
        """Choose the lengths and the smoothing.

        Args:
            points: Shape (points, variables).
            components: The outputs for which they are chosen, with shape (points, a few).
            weights: Shape (points,), at most 1. A point with a smaller weight is fitted less closely.
            is_whitened: Whether the lengths are along the principal axes of the points, and not along the variables.
        """
        self._weights = weights
        self._transform = Whitening(points, weights) if is_whitened else partial(np.add, -points[-1])
        self._offsets = self._transform(points)
        sds = np.sqrt(np.average(self._offsets**2, axis=0, weights=weights**2)) + 1e-300
        self._settings = _Settings(_INITIAL_LENGTH * sds, _INITIAL_SMOOTHING)
        self.error = self._compute_leave_one_out_error(self._settings, components)
        for factor, index in itertools.product(_SEARCH_FACTORS, range(-2, len(sds))):
            for candidate in self._settings.iterate_neighbours(index, factor):
                error = self._compute_leave_one_out_error(candidate, components)
                if error < self.error:
                    self._settings, self.error = candidate, error
                    break

    def fit_coefficients(self, targets: Floats) -> Floats:
        """Return the coefficients of `evaluate_basis` for `targets`, of shape (points, outputs)."""
        padded_targets = np.pad(targets, ((0, 1 + self._offsets.shape[1]), (0, 0)))
        return np.linalg.solve(self._build_system(self._settings), padded_targets)

    def evaluate_basis(self, points: Floats) -> Floats:
        return self._evaluate_basis(self._transform(points), self._settings.lengths)

    def _compute_leave_one_out_error(self, settings: _Settings, targets: Floats) -> float:
        """This is Rippa's formula."""
        count = len(targets)
        inverse = np.linalg.inv(self._build_system(settings))[:count, :count]
        return sum_errors(inverse @ targets / inverse.diagonal()[:, None], self._weights)

    def _build_system(self, settings: _Settings) -> Floats:
        count, variable_count = self._offsets.shape
        basis = self._evaluate_basis(self._offsets, settings.lengths)
        # The kernel is conditionally negative definite.
        basis[:, :count] -= np.diag(settings.smoothing / self._weights**2)
        # The small diagonal keeps the system regular if the points span fewer dimensions than there are variables.
        return np.block([[basis], [basis[:, count:].T, 1e-14 * np.eye(1 + variable_count)]])

    def _evaluate_basis(self, offsets: Floats, lengths: Floats) -> Floats:
        """Return the kernels, a constant and the variables, with shape (points, training points + 1 + variables)."""
        kernels = np.sqrt(1 + cdist(offsets / lengths, self._offsets / lengths, "sqeuclidean"))
        return np.column_stack([kernels, np.ones(len(offsets)), offsets / lengths])
