"""Validation of the order of each sensor's times.

Rows may be in any order, may be replicates at one time, and may start again for another run. A fault is a clock that
steps back within an ordered series, or one that stands still while the measurements go on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from probpde.errors import InputError
from probpde.model.observations.daylight_saving import find_clock_change
from probpde.model.schema import DAY, HOUR, ColumnSpec
from probpde.numerics.arrays import Floats, Indices, Mask

# In a table that is sorted by another column, many steps go back, and few of them look like a fault or a new run.
_MAX_BACKWARD_FRACTION = 1 / 3
_MIN_EXPLAINED_FRACTION = 0.5
# Sampling goes on through a wrap of the clock with a step of at most this multiple of its neighbours.
_MAX_STEP_RATIO = 4
# A run that starts again does so within this fraction of the step back from the sensor's first time.
_RESTART_TOLERANCE = 0.1
# The jitter of a logger's clock, as a fraction of the sampling interval.
_STEP_TOLERANCE = 0.1
# A shorter run may be a few rows that were entered late.
_MIN_RUN_LENGTH = 5
# Sampling is regular if this many steps on each side are equal.
_NEIGHBOUR_COUNT = 3
# The resolutions, in seconds, to which a timestamp may be truncated.
_TIMESTAMP_UNITS = (1, 60, HOUR, DAY)
# In hours, minutes and seconds.
_DAY_LENGTHS = (24, 1440, DAY)
# The permutation test of replicates has a false positive rate of at most 1 in this count.
_PERMUTATION_COUNT = 999
# This bounds the cost of that test.
_MAX_TESTED_ROW_COUNT = 600
# Replicates that differ systematically, as sensors do, make a series only slightly smoother than a shuffled one.
_MAX_STATISTIC_RATIO = 0.4
# They can line up with a trend by coincidence in a table with fewer rows than this.
_MIN_TESTED_ROW_COUNT = 20
# A series changes as much within a timestamp as between two, up to this ratio of mean squares.
_MAX_CHANGE_RATIO = 3


@dataclass(frozen=True)
class SensorTimes:
    """Arrays with an entry for each row, in the order of the file."""

    times: Floats
    """In seconds, if they come from a column of dates."""
    values: Floats
    sensor_ids: Indices
    date_column: ColumnSpec | None
    locate: Callable[[int], str]


def validate_times(series: SensorTimes, *, is_lookup_table: bool, allows_repeats: bool) -> None:
    """Raise `InputError` for daylight saving without a zone, a clock that steps back, or truncated timestamps.

    Args:
        series: The rows to validate.
        is_lookup_table: Whether the times are the arguments of a lookup table, which repeat at a jump.
        allows_repeats: Whether the block has `duplicates = "keep"`. Then only daylight saving is checked.
    """
    if series.date_column and series.date_column.zone is None and not series.date_column.has_offset:
        _reject_daylight_saving(series, series.date_column)
    if allows_repeats:
        return
    rows = np.argsort(series.sensor_ids, kind="stable")
    is_same_sensor = np.diff(series.sensor_ids[rows]) == 0
    directions = np.sign(np.diff(series.times[rows]))
    if directions[is_same_sensor].sum() < 0:
        # The file lists the newest row first.
        rows = rows[::-1]
        is_same_sensor = is_same_sensor[::-1]
    steps = np.where(is_same_sensor, np.diff(series.times[rows]), np.nan)
    backward_count = np.count_nonzero(steps < 0)
    if backward_count > _MAX_BACKWARD_FRACTION * np.count_nonzero(np.abs(steps) > 0):
        return
    if backward_count:
        _reject_backward_steps(series, rows, steps, is_lookup_table=is_lookup_table)
    # A lookup table repeats an argument for a jump.
    if (steps == 0).any() and not is_lookup_table:
        _reject_truncated_times(series, rows, steps)


def _get_local_times(series: SensorTimes, column: ColumnSpec) -> Floats:
    """Return the times as they were written, in seconds from 1970, or from 1900 if they have no year."""
    epoch = datetime(1900 if column.origin.year == 1900 else 1970, 1, 1)
    offset = column.zone.utcoffset(column.origin) if column.zone and epoch.year == 1970 else None
    return series.times + (column.origin - epoch).total_seconds() + (offset.total_seconds() if offset else 0)


def _reject_daylight_saving(series: SensorTimes, column: ColumnSpec) -> None:
    local_times = series.times + (column.origin - datetime(1970, 1, 1)).total_seconds()
    if change := find_clock_change(local_times):
        index, zone, shift = change
        raise InputError(
            f"{series.locate(index)}: the clock {'skips' if shift > 0 else 'repeats'} an hour here, when daylight "
            f'saving changes in {zone}; give the date column its zone, as in time_zone = "{zone}", or '
            'time_zone = "UTC" if the clock does not change'
        )


def _reject_backward_steps(series: SensorTimes, rows: Indices, steps: Floats, *, is_lookup_table: bool) -> None:
    """`rows` are grouped by sensor, oldest first. `steps` are between them, and NaN between sensors."""
    times = series.times[rows]
    column = series.date_column
    indices = np.flatnonzero(steps < 0)
    drops = -steps[indices]
    # Replicates at one time do not count as steps.
    nonzero_indices = np.flatnonzero(steps != 0)
    padded = np.pad(steps[nonzero_indices], _NEIGHBOUR_COUNT, constant_values=np.nan)
    offsets = np.r_[-_NEIGHBOUR_COUNT:0, 1 : _NEIGHBOUR_COUNT + 1] + _NEIGHBOUR_COUNT
    neighbours = padded[np.searchsorted(nonzero_indices, indices)[:, None] + offsets]
    previous = neighbours[:, _NEIGHBOUR_COUNT - 1]
    following = neighbours[:, _NEIGHBOUR_COUNT]
    spacing = np.nan_to_num(np.fmax(previous, following))

    sensor_starts = np.flatnonzero(np.r_[True, np.isnan(steps)])
    sensor_indices = np.searchsorted(sensor_starts, indices, side="right") - 1
    first_times = times[sensor_starts[sensor_indices]]
    tolerance = np.maximum(_RESTART_TOLERANCE * drops, np.nan_to_num(following))
    is_restart = np.abs(times[indices + 1] - first_times) <= tolerance

    def is_continuous(period: float) -> Mask:
        return np.abs(period - drops - spacing) <= _STEP_TOLERANCE * spacing

    is_regular = np.ptp(neighbours, axis=1) <= _STEP_TOLERANCE * spacing
    # By the text of each possible cause: which backward steps it explains.
    causes = {}
    if column:
        local_times = _get_local_times(series, column)[rows]
        for period, (is_wrap, cause) in _find_clock_wraps(local_times, indices, column).items():
            # Two runs of exactly one period cannot be told from a clock that wraps.
            could_be_run = is_restart & ~(is_continuous(period) & (period == column.clock_period))
            is_plausible = (drops > period / 2) & (drops <= period) & (period - drops <= _MAX_STEP_RATIO * spacing)
            causes[cause] = is_wrap & is_plausible & ~could_be_run
        # Some programs write the start of a day as 24:00, which by ISO 8601 is its end.
        cause = "24:00 seems to stand for the start of its day. Write it as 00:00"
        causes[cause] = (
            (local_times[indices] % DAY == 0)
            & (np.abs(DAY - drops - following) <= _STEP_TOLERANCE * following)
            & ~is_restart
        )
    else:
        is_wrap = np.any([is_continuous(length) for length in _DAY_LENGTHS if times.max() <= length], axis=0)
        cause = "this seems to be a clock that passes midnight. Add the day to the times"
        causes[cause] = is_wrap & is_regular & ~is_restart
    cause = "the clock seems to have been set back. Correct the times"
    causes[cause] = is_regular & ~is_restart & _find_partial_overlaps(times, steps, indices)

    is_isolated = ~(previous < 0) & ~(following < 0)
    is_fault = np.any(list(causes.values()), axis=0) & is_isolated
    if not is_fault.any() or np.mean(is_fault | is_restart) <= _MIN_EXPLAINED_FRACTION:
        return
    fault = int(is_fault.argmax())
    cause = next(cause for cause, is_cause in causes.items() if is_cause[fault])
    row = max(rows[indices[fault]], rows[indices[fault] + 1])
    hint = "sort the rows by time" if is_lookup_table else 'set duplicates = "keep"'
    raise InputError(
        f"{series.locate(row)}: the time goes backwards by {drops[fault]:g}{' s' if column else ''}: {cause}, "
        f"or if they are right, {hint}"
    )


def _find_clock_wraps(local_times: Floats, indices: Indices, column: ColumnSpec) -> dict[float, tuple[Mask, str]]:
    """Return, for each period of the clock: whether each step back could be a wrap, and the cause to report."""
    wraps: dict[float, tuple[Mask, str]] = {}
    all_steps = np.ones(len(indices), dtype=bool)
    hours = local_times % DAY // HOUR
    if column.clock_period == DAY / 2 or (hours.min() >= 1 and hours.max() <= 12):
        wraps[DAY / 2] = all_steps, "this seems to be a 12-hour clock. Add AM and PM to the times, and %p to `format`"
    period = column.clock_period
    if period is None:
        days = local_times // DAY
        cause = "the clock seems to pass midnight without a change of date. Correct the dates"
        wraps[DAY] = days[indices] == days[indices + 1], cause
    elif period != DAY / 2 and local_times.max() <= period:
        boundary = {HOUR: "the full hour", DAY: "midnight"}.get(int(period), "the end of a month or a year")
        wraps[period] = all_steps, f"the clock seems to pass {boundary}. Add the full date to the times"
    return wraps


def _find_partial_overlaps(times: Floats, steps: Floats, indices: Indices) -> Mask:
    """Return whether each step back joins two long runs that cover mostly different times, and yet overlap."""
    run_starts = np.flatnonzero(np.r_[True, ~(steps >= 0), True])
    ranks = np.searchsorted(run_starts, indices + 1)
    first = run_starts[ranks - 1]
    last = run_starts[ranks + 1] - 1
    are_long = np.minimum(indices + 1 - first, last - indices) >= _MIN_RUN_LENGTH
    span_before = times[indices] - times[first]
    span_after = times[last] - times[indices + 1]
    shorter_span = np.minimum(span_before, span_after)
    return are_long & (-steps[indices] < shorter_span / 2)


def _reject_truncated_times(series: SensorTimes, rows: Indices, steps: Floats) -> None:
    """Raise if the rows at each time are successive samples. Unlike replicates, they are smoother than shuffled."""
    if not (steps > 0).any() or not np.isclose(np.median(steps[steps > 0]), _TIMESTAMP_UNITS).any():
        return
    # The test takes the rows around the largest change, where a series is easiest to tell from noise.
    values = series.values[rows]
    if len(rows) < _MIN_TESTED_ROW_COUNT or not np.isfinite(values).all():
        return
    groups = np.cumsum(np.r_[0, steps != 0])
    means = np.bincount(groups, weights=values) / np.bincount(groups)
    changes = np.where(steps > 0, np.abs(np.diff(means[groups])), 0)
    centred_start = int(changes.argmax()) - _MAX_TESTED_ROW_COUNT // 2
    start = max(min(centred_start, len(rows) - _MAX_TESTED_ROW_COUNT), 0)
    window = slice(start, start + _MAX_TESTED_ROW_COUNT)
    values = values[window]
    groups = groups[window]
    rows = rows[window]
    steps = steps[start : start + len(rows) - 1]

    def sum_squared_differences(samples: Floats) -> Floats:
        return np.sum(np.diff(samples)[..., steps >= 0] ** 2, axis=-1)

    values = values / (np.abs(values).max() or 1)
    squares = np.diff(values) ** 2
    if not ((steps == 0).any() and (steps > 0).any()):
        return
    if squares[steps > 0].mean() > _MAX_CHANGE_RATIO * squares[steps == 0].mean():
        return
    # Sorting by these keys permutes the rows within each timestamp.
    keys = groups + np.random.default_rng(0).random((_PERMUTATION_COUNT, len(rows)))
    statistic = sum_squared_differences(values)
    null_statistics = sum_squared_differences(values[np.argsort(keys)])
    if statistic < null_statistics.min() and statistic < _MAX_STATISTIC_RATIO * null_statistics.mean():
        tie = int((steps == 0).argmax())
        raise InputError(
            f"{series.locate(max(rows[tie], rows[tie + 1]))}: rows repeat the same time, but their values follow one "
            "another like a series, so the times seem to lack their hours, minutes or fractions of a second. Export "
            'the full times or add that column in `at`; if the rows are replicates, set duplicates = "keep"'
        )
