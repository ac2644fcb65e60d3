"""A sparse Chebyshev regression with greedily chosen terms, so that each variable gets the degree that it needs."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from probpde.numerics.arrays import Floats, Indices

_MAX_DEGREE = 30
# With more terms for each point, least squares oscillates between the points.
_MAX_TERM_FRACTION = 0.6
_MAX_COMPONENT_COUNT = 24
# Relative to its norm: a term that adds less to the span of the others, as for a covariate of few values, is skipped.
_MIN_NEW_NORM = 1e-6
# Terms are added until the leave-one-out error is this fraction of the tolerance.
_TOLERANCE_FRACTION = 0.1


@dataclass(frozen=True)
class SparsePolynomial:
    degrees: Indices
    """Shape (terms, variables)."""
    coefficients: Floats
    """Shape (terms, outputs)."""
    error: float
    """The mean over the points of the weighted sum of the squared leave-one-out errors."""

    def evaluate_basis(self, points: Floats) -> Floats:
        """Map `points` of shape (variables, ...) to an array of shape (terms, ...)."""
        tables = [
            _tabulate_chebyshev(axis, int(degrees.max())) for axis, degrees in zip(points, self.degrees.T, strict=True)
        ]
        basis = np.ones((len(self.degrees), *points.shape[1:]))
        for term, degrees in zip(basis, self.degrees.tolist(), strict=True):
            for table, degree in zip(tables, degrees, strict=True):
                if degree:
                    term *= table[degree]
        return basis


def fit_polynomial(points: Floats, outputs: Floats, weights: Floats, tolerance: float) -> SparsePolynomial:
    """Return the polynomial with the smallest leave-one-out error, or the first that is well within `tolerance`.

    Args:
        points: Shape (variables, points), about within [−1, 1].
        outputs: Shape (points, outputs).
        weights: Shape (outputs,). They multiply the errors before those are squared.
        tolerance: For `SparsePolynomial.error`.
    """
    dimension, count = points.shape
    tables = [_tabulate_chebyshev(axis, _MAX_DEGREE) for axis in points]
    centred = (outputs - outputs.mean(axis=0)) * weights
    left_vectors, singular_values, _ = np.linalg.svd(centred, full_matrices=False)
    residuals = left_vectors * singular_values
    orthonormal: Floats = np.empty((0, count))
    candidates: list[tuple[int, ...]] = [(0,) * dimension]
    seen = set(candidates)
    # Each candidate's values, less their projection on the selected terms.
    remainders: Floats = np.ones((1, count))
    selected: list[tuple[int, ...]] = []
    errors = []
    for _ in range(max(1, int(_MAX_TERM_FRACTION * count))):
        norms = np.linalg.norm(remainders, axis=1)
        projections = np.linalg.norm(remainders @ residuals[:, :_MAX_COMPONENT_COUNT], axis=1)
        scores = np.where(norms > _MIN_NEW_NORM * count**0.5, projections / np.maximum(norms, 1e-300), -1)
        index = int(scores.argmax())
        if scores[index] < 0:
            break
        selected.append(candidates[index])
        direction = remainders[index] - orthonormal @ remainders[index] @ orthonormal
        direction /= np.linalg.norm(direction)
        orthonormal = np.vstack([orthonormal, direction])
        residuals = residuals - np.outer(direction, direction @ residuals)
        complements = np.maximum(1 - (orthonormal**2).sum(axis=0), 1e-12)
        errors.append(float(np.mean((residuals**2).sum(axis=1) / complements**2)))
        if errors[-1] < _TOLERANCE_FRACTION * tolerance:
            break
        successors = [degrees for degrees in _list_successors(selected[-1]) if degrees not in seen]
        seen.update(successors)
        candidates += successors
        new_values = np.ones((len(successors), count))
        for row, degrees in zip(new_values, successors, strict=True):
            for table, degree in zip(tables, degrees, strict=True):
                row *= table[degree]
        remainders = np.vstack(
            [
                remainders - np.outer(remainders @ direction, direction),
                new_values - new_values @ orthonormal.T @ orthonormal,
            ]
        )
    term_count = int(np.argmin(errors)) + 1
    all_degrees = np.array(selected[:term_count], dtype=int).reshape(term_count, dimension)
    design_matrix = SparsePolynomial(all_degrees, np.empty(0), 0.0).evaluate_basis(points).T
    return SparsePolynomial(all_degrees, scipy.linalg.lstsq(design_matrix, outputs)[0], errors[term_count - 1])


def _list_successors(degrees: tuple[int, ...]) -> list[tuple[int, ...]]:
    """A degree may rise by two, since an even or odd function has no use for the one between."""
    return [
        (*degrees[:axis], degree + increment, *degrees[axis + 1 :])
        for axis, degree in enumerate(degrees)
        for increment in (1, 2)
        if degree + increment <= _MAX_DEGREE
    ]


def _tabulate_chebyshev(x: Floats, max_degree: int) -> list[Floats]:
    table = [np.ones_like(x), x]
    doubled = 2 * x
    for _ in range(max_degree - 1):
        table.append(doubled * table[-1] - table[-2])
    return table
