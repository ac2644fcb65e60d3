"""Detection of gaps in a lookup table that are too long to interpolate across."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from probpde.errors import InputError
from probpde.model.schema import TableSpec
from probpde.numerics.arrays import Floats, Indices, Mask

# A shorter table is a schedule, whose rows are where the user chose to put them.
_MIN_ROW_COUNT = 20
# A long step closer than this to an end leads to a row that was added to extend the series.
_MIN_STEPS_ON_EACH_SIDE = 3
# A gap is over this multiple of the local spacing, which is measured over this many steps on each side.
_MIN_GAP_RATIO = 5
_NEIGHBOUR_COUNT = 10
# Steps that grow by this factor are logarithmically spaced.
_MIN_GROWTH_RATIO = 1.2
# The interpolation error that a gap may have, as a fraction of the range of the values.
_MAX_RELATIVE_ERROR = 0.02
# A constant with noise has a range below this fraction of its mean, and an sd below this multiple of that of its steps.
_MAX_RELATIVE_NOISE = 0.2
_MAX_NOISE_RATIO = 1
# This bounds the cost of estimating the interpolation error.
_MAX_SAMPLE_COUNT = 2000
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class TableRows:
    """The rows of a lookup table, sorted by argument."""

    spec: TableSpec
    arguments: Floats
    values: Floats
    has_missing_rows: Mask
    """For each step, whether rows without a value were left out within it."""
    locate: Callable[[int], str]


def validate_gaps(table: TableRows, called_range: tuple[float, float] | None) -> None:
    """Raise `InputError` for a gap within `called_range`, which is None if the argument is not known before a solve."""
    arguments = table.arguments
    steps = np.diff(arguments)
    max_gap = table.spec.max_gap
    if called_range is None:
        # A function of the solution is a material law, which may be tabulated unevenly.
        is_checked = table.has_missing_rows | (max_gap is not None)
    else:
        is_checked = (arguments[1:] > called_range[0]) & (arguments[:-1] < called_range[1])
    if max_gap is None:
        index = _find_gap(table, is_checked)
        limit = "far longer than the usual spacing, in a series that varies"
    else:
        is_too_long = is_checked & (steps > max_gap * (1 + _ROUNDING_TOLERANCE))
        index = int(is_too_long.argmax()) if is_too_long.any() else None
        limit = f"over max_gap = {max_gap:g}"
    if index is not None:
        raise InputError(
            f"{table.locate(index)}: there is a gap from {arguments[index]:.10g} to {arguments[index + 1]:.10g}, "
            f"{limit}; fill in the missing values or shorten the domain, or to interpolate across it, "
            f"set max_gap = {steps[index]:.10g}"
        )


def _find_gap(table: TableRows, is_checked: Mask) -> int | None:
    """Return the index of the first checked step that is long, unintended and significant, or None."""
    if len(table.arguments) < _MIN_ROW_COUNT:
        return None
    values = table.values
    gaps = _find_long_steps(np.diff(table.arguments), table.has_missing_rows)
    before = values[gaps]
    after = values[gaps + 1]
    # A table that is written only where it changes skips its plateaus, and an event log its zeros.
    if table.spec.between == "hold":
        is_deliberate = before == 0
    else:
        is_deliberate = (before == after) & np.isin(before, [0, values.min(), values.max()])
    is_significant = cache(lambda length: _has_large_interpolation_error(table, gaps, length))
    is_candidate = is_checked[gaps] & (table.has_missing_rows[gaps] | ~is_deliberate)
    for index in gaps[is_candidate].tolist():
        length = table.arguments[index + 1] - table.arguments[index]
        # Rounding lets gaps of similar length share one test.
        if is_significant(float(f"{length:.2g}")):
            return int(index)
    return None


def _find_long_steps(all_steps: Floats, has_missing_rows: Mask) -> Indices:
    """Return the indices of the steps that are far longer than those on both sides."""
    indices = np.flatnonzero(all_steps > 0)
    steps = all_steps[indices]
    if len(steps) <= _MIN_STEPS_ON_EACH_SIDE:
        return indices[:0]
    padded = np.pad(steps, _NEIGHBOUR_COUNT, mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * _NEIGHBOUR_COUNT + 1)
    nearest = np.minimum(windows[:, _NEIGHBOUR_COUNT - 1], windows[:, _NEIGHBOUR_COUNT + 1])
    ranks = np.flatnonzero(steps > _MIN_GAP_RATIO * nearest)
    local_spacing = np.zeros(len(ranks))
    # On both sides, the nearest step comes first.
    steps_before = windows[ranks, :_NEIGHBOUR_COUNT][:, ::-1]
    steps_after = windows[ranks, _NEIGHBOUR_COUNT + 1 :]
    for side in (steps_before, steps_after):
        # Quartiles ignore other gaps nearby, and their difference allows for irregular sampling.
        lower, upper = np.quantile(side, [0.25, 0.75], axis=1)
        is_logarithmic = (side[:, :2] > _MIN_GROWTH_RATIO * side[:, 1:3]).all(axis=1)
        local_spacing = np.max([local_spacing, 2 * upper - lower, side[:, 0] * is_logarithmic], axis=0)
    is_interior = np.minimum(ranks, len(steps) - 1 - ranks) >= _MIN_STEPS_ON_EACH_SIDE
    is_gap = (steps[ranks] > _MIN_GAP_RATIO * local_spacing) & (is_interior | has_missing_rows[indices[ranks]])
    return indices[ranks[is_gap]]


def _has_large_interpolation_error(table: TableRows, gaps: Indices, length: float) -> bool:
    """Return whether interpolating across `length` would have a large error in the parts without `gaps`."""
    arguments = table.arguments
    values = table.values
    value_range = np.ptp(values)
    centres = np.arange(0, len(arguments), 1 + len(arguments) // _MAX_SAMPLE_COUNT)
    starts = arguments[centres] - length / 2
    ends = arguments[centres] + length / 2
    crosses_gap = np.searchsorted(arguments[gaps], ends) > np.searchsorted(arguments[gaps + 1], starts, side="right")
    is_measured = (starts >= arguments[0]) & (ends <= arguments[-1]) & ~crosses_gap
    interpolated = np.interp(starts, arguments, values)
    if table.spec.between == "linear":
        interpolated = (interpolated + np.interp(ends, arguments, values)) / 2
    errors = np.abs(values[centres] - interpolated)[is_measured]
    error = errors.max() if len(errors) else value_range
    is_narrow = value_range <= _MAX_RELATIVE_NOISE * np.abs(values.mean())
    is_noise = is_narrow and values.std() <= _MAX_NOISE_RATIO * np.diff(values).std()
    return bool(error > _MAX_RELATIVE_ERROR * value_range and not is_noise)
