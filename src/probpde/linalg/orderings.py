"""Row and column permutations that make a sparse matrix cheaper to factorise."""

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from probpde.numerics.arrays import Indices

MIN_PIVOT = 0.01
"""The smallest acceptable diagonal pivot, in rows that are scaled to a largest entry of 1."""

# Up to this many rows, SciPy's dense assignment is faster than the auction algorithm.
_MAX_DENSE_ASSIGNMENT_SIZE = 600
_MAX_AUCTION_ROUNDS = 3000
# The auction's ε, which bounds the mean loss in log magnitude per row.
_MIN_BID_INCREMENT = 0.1
# A row with one entry has an infinite margin over its second choice.
_MAX_BID_MARGIN = 10


def find_band_ordering(matrix: scipy.sparse.csr_array) -> tuple[Indices, Indices]:
    """Find permutations that reduce the bandwidth.

    Columns that share a row are adjacent in a reverse Cuthill-McKee ordering. Rows are sorted by their middle column.

    Returns:
        The new index of each row, and of each column. Both have shape (size,).
    """
    dominant_column_per_entry = np.repeat(_find_dominant_columns(matrix), np.diff(matrix.indptr))
    adjacency = scipy.sparse.csr_array(
        (np.ones(matrix.nnz), (dominant_column_per_entry, matrix.indices)), shape=matrix.shape
    )
    column_order = reverse_cuthill_mckee(adjacency + adjacency.T, symmetric_mode=True)
    new_column_indices = np.argsort(column_order)
    entry_columns = new_column_indices[matrix.indices]
    row_starts = matrix.indptr[:-1]
    first_columns = np.minimum.reduceat(entry_columns, row_starts)
    last_columns = np.maximum.reduceat(entry_columns, row_starts)
    row_order = np.argsort(first_columns + last_columns, kind="stable")
    return np.argsort(row_order), new_column_indices


def find_pivot_rows(matrix: scipy.sparse.csr_array) -> Indices:
    """Find a row permutation that puts large entries on the diagonal.

    Away from boundaries and interfaces, each row's largest entry is in a different column. The remaining rows are
    assigned so as to maximise the product of the diagonal entries.

    Returns:
        The row for each column, with shape (size,), or an empty array if no assignment was found.
    """
    from scipy.optimize import linear_sum_assignment

    size = matrix.shape[0]
    dominant_columns = _find_dominant_columns(matrix)
    is_contested = np.bincount(dominant_columns, minlength=size) != 1
    # A row that could be the pivot of a contested column may have to release its dominant column.
    is_candidate_row = (abs(matrix) @ is_contested) > 0.1
    is_contested[dominant_columns[is_candidate_row]] = True
    contested_rows = np.flatnonzero(is_contested[dominant_columns])
    contested_columns = np.flatnonzero(is_contested)

    magnitudes = abs(matrix[contested_rows][:, contested_columns])
    if len(contested_rows) <= _MAX_DENSE_ASSIGNMENT_SIZE:
        costs = -np.log(magnitudes.T.toarray() + 1e-30)
        _, assigned_rows = linear_sum_assignment(costs)
    else:
        assigned_rows = _assign_by_auction(magnitudes)
        if assigned_rows.min() < 0:
            return np.empty(0, dtype=int)
    pivot_rows = np.empty(size, dtype=int)
    pivot_rows[dominant_columns] = np.arange(size)
    pivot_rows[contested_columns] = contested_rows[assigned_rows]
    return pivot_rows


def _find_dominant_columns(matrix: scipy.sparse.csr_array) -> Indices:
    """Return the column of each row's largest entry."""
    row_starts = matrix.indptr[:-1]
    magnitudes = np.nan_to_num(np.abs(matrix.data))
    row_maxima = np.maximum.reduceat(magnitudes, row_starts)
    is_largest = magnitudes == np.repeat(row_maxima, np.diff(matrix.indptr))
    return np.maximum.reduceat(matrix.indices * is_largest, row_starts)


def _assign_by_auction(magnitudes: scipy.sparse.csr_array) -> Indices:
    """Assign rows to columns with a nearly maximal product of entries, by Bertsekas's auction algorithm.

    SciPy's sparse matchings took minutes on two thousand such rows, and its dense assignment needs quadratic memory.

    Args:
        magnitudes: A square non-negative matrix. Entries below `MIN_PIVOT` are removed in place.

    Returns:
        The row for each column, or -1 where a column is unassigned, with shape (size,).
    """
    magnitudes.data[magnitudes.data < MIN_PIVOT] = 0
    magnitudes.eliminate_zeros()
    entry_counts = np.diff(magnitudes.indptr)
    assigned_rows = np.full(magnitudes.shape[1], -1)
    if not entry_counts.all():
        return assigned_rows

    # Each row's entries, padded to equal length with a benefit of -inf.
    is_entry = np.arange(entry_counts.max() + 1) < entry_counts[:, None]
    benefits = np.full(is_entry.shape, -np.inf)
    benefits[is_entry] = np.log(magnitudes.data)
    entry_columns = np.zeros(is_entry.shape, dtype=int)
    entry_columns[is_entry] = magnitudes.indices

    prices = np.zeros(magnitudes.shape[1])
    bidders = np.arange(len(entry_counts))
    for _ in range(_MAX_AUCTION_ROUNDS):
        profits = benefits[bidders] - prices[entry_columns[bidders]]
        bid_indices = np.arange(len(bidders))
        best_entries = profits.argmax(axis=1)
        best_profits = profits[bid_indices, best_entries]
        profits[bid_indices, best_entries] = -np.inf
        margins = best_profits - profits.max(axis=1)
        increments = np.minimum(margins, _MAX_BID_MARGIN) + _MIN_BID_INCREMENT

        descending_bids = np.argsort(-increments, kind="stable")
        bid_columns = entry_columns[bidders, best_entries]
        sold_columns, first_occurrences = np.unique(bid_columns[descending_bids], return_index=True)
        winning_bids = descending_bids[first_occurrences]
        displaced_rows = assigned_rows[sold_columns]
        assigned_rows[sold_columns] = bidders[winning_bids]
        prices[sold_columns] += increments[winning_bids]
        losing_bidders = np.delete(bidders, winning_bids)
        displaced_bidders = displaced_rows[displaced_rows >= 0]
        bidders = np.r_[losing_bidders, displaced_bidders]
        if not len(bidders):
            break
    return assigned_rows
