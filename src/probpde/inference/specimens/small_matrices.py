"""Linear algebra on many small matrices, whose indices are the *first* axes of the arrays.

LAPACK's overhead for each matrix is many times the arithmetic, so these loop over the few entries instead.
"""

import numpy as np

from probpde.numerics.arrays import Floats


def factorise_cholesky(matrices: Floats) -> Floats:
    """Return the lower Cholesky factors of `matrices`, which have shape (size, size, ...)."""
    factors = np.zeros_like(matrices)
    for row in range(len(matrices)):
        for column in range(row + 1):
            remainder = matrices[row, column] - (factors[row, :column] * factors[column, :column]).sum(axis=0)
            factors[row, column] = np.sqrt(remainder) if row == column else remainder / factors[column, column]
    return factors


def solve_lower(factors: Floats, vectors: Floats) -> Floats:
    """Return L⁻¹v for lower triangular `factors` of shape (size, size, ...), and `vectors` of shape (size, ...)."""
    solutions = vectors.copy()
    for row in range(len(vectors)):
        for column in range(row):
            solutions[row] -= factors[row, column] * solutions[column]
        solutions[row] /= factors[row, row]
    return solutions


def solve_transposed(factors: Floats, vectors: Floats) -> Floats:
    """Return L⁻ᵀv, with the shapes of `solve_lower`."""
    return solve_lower(factors.swapaxes(0, 1)[::-1, ::-1], vectors[::-1])[::-1]


def multiply_vectors(matrices: Floats, vectors: Floats) -> Floats:
    """Return Mv, with the shapes of `solve_lower`."""
    return np.asarray(np.einsum("ij...,j...->i...", matrices, vectors))


def compute_log_determinant(factors: Floats) -> Floats:
    """Return the log determinant of each of the triangular `factors`."""
    return np.asarray(np.log(np.diagonal(factors)).sum(axis=-1))
