"""Elapsed time from a clock that passes midnight or changes for daylight saving.

Both corrections depend on the order of the rows. The arrays hold seconds, in the order of the file, without NaN.
"""

from collections.abc import Callable, Iterable
from datetime import datetime, tzinfo

import numpy as np

from probpde.numerics.arrays import Floats, Indices

# With fewer steps, shuffled rows can be in cyclic order by chance.
_MIN_STEP_COUNT = 4
# The next sensor's rows start within this fraction of the step back from the first time.
_RESTART_TOLERANCE = 0.25
# A step that is longer than this multiple of the others could be the start of another series.
_MAX_STEP_RATIO = 3


def unwrap_clock(seconds: Floats, period: float, find_first_changes: Callable[[], Iterable[int]]) -> Floats:
    """Return `seconds` plus `period` for each time that the clock wrapped, or unchanged if that is not evident.

    `find_first_changes` returns, for each column that could hold days or sensors, the index of its first change.

    >>> unwrap_clock(np.array([20.0, 22, 0, 2, 4]), 24, list).tolist()
    [20.0, 22.0, 24.0, 26.0, 28.0]
    """
    if not len(seconds) or seconds.min() < 0 or seconds.max() > period:
        return seconds
    wraps = -np.round(np.diff(seconds) / period)
    if not wraps.any():
        return seconds
    wrap_counts = np.r_[0, np.cumsum(wraps)]
    unwrapped = seconds + period * (wrap_counts - wrap_counts.min())
    if not _is_wrap_evident(seconds, unwrapped, period):
        return seconds
    for index in find_first_changes():
        counts_days = index == np.flatnonzero(wraps)[0] + 1
        starts_next_sensor = np.ptp(unwrapped) >= period and abs(unwrapped[index] - unwrapped[0]) > period / 2
        if counts_days or starts_next_sensor:
            return seconds
    return unwrapped


def _is_wrap_evident(seconds: Floats, unwrapped: Floats, period: float) -> bool:
    """Return whether the `unwrapped` times form one series, with the same sampling interval across each wrap."""
    if np.sign(np.diff(unwrapped)).sum() < 0:
        seconds = seconds[::-1]
        unwrapped = unwrapped[::-1]
    is_new_time = np.r_[True, np.diff(unwrapped) != 0]
    seconds = seconds[is_new_time]
    unwrapped = unwrapped[is_new_time]
    steps = np.diff(unwrapped)
    crossings = np.flatnonzero((steps > 0) & (np.diff(seconds) < 0))
    if len(steps) < _MIN_STEP_COUNT or not len(crossings):
        return False
    padded = np.pad(steps, 1)
    is_continuous = steps[crossings] <= _MAX_STEP_RATIO * np.maximum(padded[crossings], padded[crossings + 2])
    could_be_restart = abs(seconds[crossings[0] + 1] - seconds[0]) <= steps[crossings[0]]
    if could_be_restart or not is_continuous.all():
        return False
    if np.ptp(unwrapped) >= period:
        return bool(steps.min() > 0 and steps.max() <= _MAX_STEP_RATIO * np.median(steps))
    # Each time of day has one meaning, so the table may hold one sensor after another.
    is_restart = np.abs(unwrapped[1:] - unwrapped[0]) <= _RESTART_TOLERANCE * -steps
    return bool(((steps > 0) | is_restart).all())


def compute_utc_offsets(seconds: Floats, origin: datetime, zone: tzinfo) -> Floats:
    """Return the UTC offset of each local time `origin + seconds`, or NaN if it is nonexistent or stays ambiguous."""
    import pandas as pd

    elapsed = np.round(1e6 * seconds).astype("timedelta64[us]")
    local_times = pd.DatetimeIndex(np.datetime64(origin, "us") + elapsed)

    def compute_offsets(*, is_dst: bool) -> Floats:
        times = local_times.tz_localize(zone, ambiguous=np.full(len(seconds), is_dst), nonexistent="NaT")
        return (local_times - times.tz_convert(None)).total_seconds().to_numpy()

    summer_offsets = compute_offsets(is_dst=True)
    winter_offsets = compute_offsets(is_dst=False)
    # The offsets at the first and at the second occurrence of each local time.
    earlier = np.maximum(summer_offsets, winter_offsets)
    later = np.minimum(summer_offsets, winter_offsets)
    offsets = np.where(earlier == later, earlier, np.nan)
    order = np.arange(len(seconds))
    if np.sign(np.diff(seconds)).sum() < 0:
        order = order[::-1]
    is_ambiguous = (earlier > later)[order]
    edges = np.flatnonzero(np.diff(is_ambiguous, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2).tolist():
        split = _find_fold(seconds[order], start, stop, (earlier - later)[order[start]])
        if split is not None:
            offsets[order[start:split]] = earlier[order[start:split]]
            offsets[order[split:stop]] = later[order[split:stop]]
    return offsets


def _find_fold(seconds: Floats, start: int, stop: int, shift: float) -> int | None:
    """Return the index at which the clock went back by `shift`, for the ambiguous times `seconds[start:stop]`."""
    backward_steps: Indices = np.flatnonzero(np.diff(seconds[start:stop]) < 0)
    if len(backward_steps):
        return start + int(backward_steps[0]) + 1 if len(backward_steps) == 1 else None
    # The sampling interval is at least the shift, so the fold is where it makes the intervals equal.
    neighbour = seconds[start - 1] if start else seconds[min(stop, len(seconds) - 1)]
    window = seconds[max(0, 2 * start - stop) : 2 * stop - start]
    rows_per_time = int(np.count_nonzero(window == neighbour))
    indices = np.arange(start - 2 * rows_per_time, stop + 2 * rows_per_time, rows_per_time)
    indices = indices[(indices >= 0) & (indices < len(seconds))]
    folds = []
    for fold in {start, (start + stop) // 2, stop}:
        steps = np.diff(seconds[indices] + shift * (indices >= fold))
        if len(steps) > 1 and steps.min() > 0 and np.ptp(steps) < shift / 2:
            folds.append(fold)
    return folds[0] if len(folds) == 1 else None
