"""Weighted least-squares polynomials, with their leave-one-out errors."""

import itertools
import math

import numpy as np

from probpde.numerics.arrays import Floats

# The errors are computed for this many principal components of the outputs.
_MAX_COMPONENT_COUNT = 12


def count_monomials(variable_count: int, degree: int) -> int:
    return math.comb(variable_count + degree, degree)


def evaluate_monomials(variables: Floats, degree: int) -> Floats:
    """Return all monomials up to `degree`, with shape (points, monomials). `variables` is (variables, points)."""
    columns: dict[tuple[int, ...], Floats] = {(): np.ones(variables.shape[1])}
    for order in range(1, degree + 1):
        for factors in itertools.combinations_with_replacement(range(len(variables)), order):
            columns[factors] = columns[factors[:-1]] * variables[factors[-1]]
    return np.array(list(columns.values())).T


def compute_principal_components(targets: Floats, weights: Floats) -> Floats:
    """Return a few columns whose regression errors stand for those of all the standardised columns of `targets`."""
    weighted = targets * weights[:, None]
    weighted /= np.abs(weighted).max(axis=0) + 1e-300
    weighted /= np.linalg.norm(weighted, axis=0) + 1e-300
    vectors, singular_values, _ = np.linalg.svd(np.linalg.qr(weighted.T, mode="r").T, full_matrices=False)
    return (vectors * singular_values)[:, :_MAX_COMPONENT_COUNT] / weights[:, None]


def sum_errors(errors: Floats, weights: Floats) -> float:
    """Return the weighted sum of the norms of the rows of `errors`. Squares would let one outlier decide."""
    return float(weights**2 @ np.linalg.norm(errors, axis=1))


class Whitening:
    """An affine map to uncorrelated variables of about unit size, with its origin at the last of the points."""

    def __init__(self, points: Floats, weights: Floats) -> None:
        count, variable_count = points.shape
        self._centre = points[-1]
        offsets = (points - self._centre) * weights[:, None]
        scale = np.abs(offsets).max(axis=0, initial=1e-300)
        _, singular_values, directions = np.linalg.svd(offsets / scale, full_matrices=False)
        self._matrix = np.zeros((variable_count, variable_count))
        self._matrix[:, : len(singular_values)] = (
            (directions / scale).T / np.maximum(singular_values, 1e-9) * count**0.5 / 2
        )

    def __call__(self, points: Floats) -> Floats:
        return (points - self._centre) @ self._matrix


class PolynomialRegression:
    """A polynomial in whitened variables.

    Attributes:
        error: The `sum_errors` of the leave-one-out errors in the `components`.
    """

    def __init__(self, points: Floats, components: Floats, weights: Floats, degree: int) -> None:
        """Prepare a regression on `points`, of shape (points, variables), with `weights` of shape (points,)."""
        self._degree = degree
        self._weights = weights[:, None]
        self._whitening = Whitening(points, weights)
        self._design_matrix = evaluate_monomials(self._whitening(points).T, degree) * self._weights
        orthonormal = np.linalg.qr(self._design_matrix)[0]
        leverages = np.minimum((orthonormal**2).sum(axis=1, keepdims=True), 1 - 1e-12)
        residuals = components - orthonormal @ (orthonormal.T @ (components * self._weights)) / self._weights
        self.error = sum_errors(residuals / (1 - leverages), weights)

    def fit_coefficients(self, targets: Floats) -> Floats:
        """Return the coefficients of `evaluate_basis` for `targets`, of shape (points, outputs)."""
        return np.linalg.lstsq(self._design_matrix, targets * self._weights, rcond=1e-13)[0]

    def evaluate_basis(self, points: Floats) -> Floats:
        return evaluate_monomials(self._whitening(points).T, self._degree)
