"""Validation of a full noise covariance matrix, and its restriction to the selected rows."""

import numpy as np
import scipy.linalg

from probpde.errors import InputError
from probpde.model.observations.row_selection import Selection
from probpde.numerics.arrays import Floats, Indices

# The matrix is dense, and is factorised.
_MAX_MEASUREMENT_COUNT = 5000
# The asymmetry of a correlation coefficient that printing to a few digits can cause.
_MAX_ASYMMETRY = 1e-4
# The fraction of a measurement's variance that the earlier ones must leave unexplained. Below it, rounding dominates.
_MIN_CHOLESKY_PIVOT = 1e-12


def select_covariance(matrix: Floats, selection: Selection) -> Floats:
    """Return the symmetric positive definite covariance of the selected rows.

    Args:
        matrix: A square matrix over all rows of the table, over those that pass `where`, or over the selected ones.
        selection: The selected rows.

    Returns:
        An array of shape (measurements, measurements).
    """
    measurement_count = len(selection.rows)
    row_count = selection.table_length
    indices_by_size = {
        measurement_count: np.arange(measurement_count),
        len(selection.where_rows): np.searchsorted(selection.where_rows, selection.rows),
        row_count: selection.rows,
    }
    if len(matrix) not in indices_by_size:
        alternative = f" or for each of the table's {row_count} rows" if row_count != measurement_count else ""
        raise InputError(
            f"the matrix is {len(matrix)} by {len(matrix)}, but a row and a column are needed for each of the "
            f"{measurement_count} measurements{alternative}"
        )
    if measurement_count > _MAX_MEASUREMENT_COUNT:
        raise InputError(
            f"a full matrix is limited to {_MAX_MEASUREMENT_COUNT:,} measurements; use `noise` and `correlation`"
        )
    indices = indices_by_size[len(matrix)]
    covariance = matrix[np.ix_(indices, indices)]
    _validate_covariance(covariance, indices + 1)
    return (covariance + covariance.T) / 2


def _validate_covariance(covariance: Floats, row_numbers: Indices) -> None:
    """Raise unless `covariance` is symmetric positive definite. `row_numbers` refer to the user's matrix."""
    variances = np.diagonal(covariance)
    is_nonpositive = variances <= 0
    if is_nonpositive.any():
        index = int(is_nonpositive.argmax())
        raise InputError(
            f"the diagonal holds variances, which must be above zero, but entry {row_numbers[index]} is "
            f"{variances[index]:g}"
        )

    sd = np.sqrt(variances)
    correlations = covariance / sd / sd[:, None]
    is_asymmetric = np.abs(correlations - correlations.T) > _MAX_ASYMMETRY
    if is_asymmetric.any():
        row, column = np.argwhere(is_asymmetric)[0]
        raise InputError(
            f"the matrix is not symmetric: entry ({row_numbers[row]}, {row_numbers[column]}) is "
            f"{covariance[row, column]:g} and entry ({row_numbers[column]}, {row_numbers[row]}) is "
            f"{covariance[column, row]:g}; give both triangles, with equal entries"
        )

    singular_row = _find_singular_row((correlations + correlations.T) / 2)
    if singular_row is not None:
        raise InputError(
            f"the matrix is not positive definite, from its row {row_numbers[singular_row]} on: some combination of "
            "measurements would have no variance. Write it with more digits, or add each measurement's independent "
            "noise to the diagonal"
        )


def _find_singular_row(correlations: Floats) -> int | None:
    """Return the index at which the Cholesky factorisation fails, or else that of its first negligible pivot."""
    cholesky_factor, failed_order = scipy.linalg.lapack.dpotrf(correlations, lower=True)
    if failed_order:
        return failed_order - 1
    is_negligible = np.diagonal(cholesky_factor) ** 2 < _MIN_CHOLESKY_PIVOT
    return int(is_negligible.argmax()) if is_negligible.any() else None
