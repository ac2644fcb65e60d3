"""Censored measurements: those known only to be below or above a limit."""

from collections.abc import Callable

import numpy as np

from probpde.errors import InputError
from probpde.model.observations.row_selection import RowRequest, Selection
from probpde.numerics.arrays import Indices, Mask

# Relative to a limit: the step by which the direction of `value` is found.
_RELATIVE_STEP = 1e-6


def compute_censoring(request: RowRequest, selection: Selection) -> Indices | None:
    """Return `DataBlock.censoring`, for a `value` that may increase or decrease with each censored column."""
    numbers = dict(selection.numbers)
    values = request.value(numbers)
    censoring = np.zeros(len(values), dtype=int)
    for symbol, sides in selection.censoring.items():
        steps = _RELATIVE_STEP * sides * np.where(numbers[symbol] == 0, 1, np.abs(numbers[symbol]))
        changes = request.value(numbers | {symbol: numbers[symbol] + steps}) - values
        changes = np.where(np.isfinite(values), changes, 0)
        column = request.columns[symbol][0]
        _reject_rows(np.isnan(changes), selection.locate_row, f"`value` is undefined beyond the limit in {column}")
        _reject_rows(
            (changes != 0) & (censoring != 0),
            selection.locate_row,
            f"`value` combines the limit in {column} with another limit, and only one cell of a row may be censored",
        )
        censoring += np.sign(changes).astype(int)
    return censoring if censoring.any() else None


def _reject_rows(is_invalid: Mask, locate: Callable[[int], str], cause: str) -> None:
    if is_invalid.any():
        raise InputError(f"{locate(int(is_invalid.argmax()))}: {cause}; correct it or use `where`")
