"""Integer identifiers for the distinct rows of a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probpde.numerics.arrays import Indices


def compute_row_ids(columns: Sequence[NDArray[Any]], row_count: int) -> Indices:
    """Return consecutive identifiers from 0, of shape (row_count,), equal for rows that are equal in all `columns`."""
    if not columns:
        return np.zeros(row_count, dtype=int)
    ranks = [np.unique(column, return_inverse=True)[1] for column in columns]
    return ranks[0] if len(ranks) == 1 else combine_ranks(np.column_stack(ranks))


def combine_ranks(ranks: Indices) -> Indices:
    """Return the lexicographic rank of each row of `ranks`, a non-negative array of shape (rows, columns)."""
    row_ids = np.zeros(len(ranks), dtype=int)
    for column in ranks.T:
        keys = row_ids * (column.max() + 1) + column
        _, row_ids = np.unique(keys, return_inverse=True)
    return row_ids
