"""Detection of rows that were logged once and saved twice, as in downloads that overlap.

A copy agrees with its original at every point of a run. Rounded replicates agree only at some points.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probpde.errors import InputError
from probpde.model.observations.row_ids import compute_row_ids
from probpde.numerics.arrays import Indices, Mask

# One or two rounded values can repeat by chance, and counting them twice changes little.
_MIN_RUN_LENGTH = 3
# Where replicates are likely, a run is a copy only if chance would give one in fewer than this fraction of tables.
_MAX_P_VALUE = 1e-3
# Replicates can agree at least this often in one part of a series, however rarely they do in the rest.
_MIN_AGREEMENT_PROBABILITY = 0.5


def find_duplicate_rows(
    points: Sequence[NDArray[Any]],
    values: Sequence[NDArray[Any]],
    get_whole_rows: Callable[[Indices], Sequence[Hashable]],
    locate: Callable[[int], str],
    *,
    drop: bool,
) -> Mask:
    """Return a mask of the rows to drop, of shape (rows,).

    Args:
        points: The columns that give the location and the time of each row, each of shape (rows,).
        values: The measured columns.
        get_whole_rows: Returns all the cells of some rows, including the unused columns.
        locate: Gives the location of a row.
        drop: Whether to drop duplicates. If false, a repeated run of rows raises `InputError`.
    """
    row_count = len(values[0])
    is_duplicate = np.zeros(row_count, dtype=bool)
    point_ids = compute_row_ids(points, row_count)
    if point_ids.max() == row_count - 1:
        return is_duplicate
    value_ids = compute_row_ids(values, row_count)
    originals = _find_first_occurrences(compute_row_ids([point_ids, value_ids], row_count))
    is_repeat = originals != np.arange(row_count)

    def find_whole_repeats(is_candidate: Mask) -> Mask:
        """Return which candidates repeat an earlier one in every cell. The candidates must include the originals."""
        rows = np.flatnonzero(is_candidate)
        first_rows: dict[Hashable, int] = {}
        pairs = zip(get_whole_rows(rows), rows.tolist(), strict=True)
        first_occurrences = [first_rows.setdefault(cells, row) for cells, row in pairs]
        is_whole_repeat = np.zeros(row_count, dtype=bool)
        is_whole_repeat[rows] = rows != first_occurrences
        return is_whole_repeat & is_repeat

    if not is_repeat.any():
        return is_duplicate
    is_duplicate = is_repeat & _find_copied_runs(point_ids, value_ids, originals, find_whole_repeats)
    if drop:
        occurs_repeatedly = np.bincount(originals)[originals] > 1
        return is_duplicate | find_whole_repeats(occurs_repeatedly)
    if is_duplicate.any():
        first = int(is_duplicate.argmax())
        raise InputError(
            f"{locate(first)}: this repeats {locate(originals[first]).rpartition(', ')[2]}, and "
            f"{is_duplicate.sum():,} rows in all repeat earlier ones, as when downloads overlap; set "
            'duplicates = "drop" to count each once, or duplicates = "keep" if they are separate measurements'
        )
    return is_duplicate


def _find_first_occurrences(ids: Indices) -> Indices:
    """Return, for each row, the index of the first row with the same identifier."""
    _, first_rows = np.unique(ids, return_index=True)
    return first_rows[ids]


def _find_copied_runs(
    point_ids: Indices, value_ids: Indices, originals: Indices, find_whole_repeats: Callable[[Mask], Mask]
) -> Mask:
    """Return whether each row is at a point within a run of copied points. Points count in order of appearance."""
    first_rows, points = np.unique(_find_first_occurrences(point_ids), return_inverse=True)
    point_count = len(first_rows)
    rows = np.arange(len(points))
    # At a copied point, the numbers of times that its distinct rows occur have a common factor.
    common_factors = np.zeros(point_count, dtype=int)
    np.gcd.at(common_factors, points, np.bincount(originals)[originals])
    is_copied = common_factors > 1
    disagreement_count = np.count_nonzero((np.bincount(points) > 1) & ~is_copied)

    run_ids = _compute_run_ids(is_copied)
    # A plateau agrees in every replicate, so only distinct values are evidence.
    run_value_ids = compute_row_ids([run_ids, value_ids[first_rows]], point_count)
    _, distinct_points = np.unique(run_value_ids, return_index=True)
    distinct_counts = np.bincount(run_ids[distinct_points])
    probability: Any = _MIN_AGREEMENT_PROBABILITY
    if disagreement_count:
        other_agreement_counts = is_copied.sum() - np.bincount(run_ids, weights=is_copied)
        agreement_rate = other_agreement_counts / (other_agreement_counts + disagreement_count)
        probability = np.maximum(probability, agreement_rate)
    log_p_values = np.log1p(disagreement_count) + distinct_counts * np.log(probability)
    is_evident = is_copied & (log_p_values < np.log(_MAX_P_VALUE))[run_ids]

    if not disagreement_count:
        # No replicate is seen, so a short run is enough if it is repeated whole, further down the table.
        is_candidate = (_find_long_runs(is_copied) & ~is_evident)[points]
        follows_other_point = np.r_[True, points[1:] != points[:-1]] & (rows != first_rows[points])
        has_later_copy = np.bincount(points, weights=is_candidate & follows_other_point) > 0
        is_whole = np.bincount(points, weights=find_whole_repeats(has_later_copy[points])) > 0
        is_evident |= _find_long_runs(is_whole)
    return is_evident[points]


def _compute_run_ids(flags: Mask) -> Indices:
    """Return the index of the run of equal flags that each entry belongs to."""
    return np.cumsum(np.r_[False, flags[1:] != flags[:-1]])


def _find_long_runs(flags: Mask) -> Mask:
    run_ids = _compute_run_ids(flags)
    return flags & (np.bincount(run_ids)[run_ids] >= _MIN_RUN_LENGTH)
