"""Unique names for the variables of `posterior.nc` and the columns of the CSV files."""

from collections.abc import Collection, Sequence


def make_unique(names: Sequence[str], reserved: Collection[str]) -> list[str]:
    """Append underscores to each name that is `reserved` or repeats an earlier one. The others are unchanged.

    >>> make_unique(["draw", "k", "draw_", "k"], ["chain", "draw"])
    ['draw__', 'k', 'draw_', 'k_']
    """
    used = set(reserved)
    unique_names = []
    for name in names:
        candidate = name
        while candidate in used or (candidate != name and candidate in names):
            candidate += "_"
        used.add(candidate)
        unique_names.append(candidate)
    return unique_names
