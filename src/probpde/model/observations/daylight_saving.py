"""Evidence that timestamps without a zone come from a clock that changes for daylight saving."""

from collections.abc import Iterator
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np

from probpde.model.schema import DAY, HOUR
from probpde.numerics.arrays import Floats

# One zone for each calendar of changes, in local time, that is in wide use.
_ZONES = (
    "Europe/Paris",
    "America/New_York",
    "Europe/London",
    "Europe/Helsinki",
    "Australia/Sydney",
    "Pacific/Auckland",
    "America/Santiago",
    "America/Mexico_City",
    "America/Sao_Paulo",
    "Asia/Jerusalem",
    "Asia/Tehran",
    "Africa/Cairo",
)
# No zone above has changed twice within this interval.
_SEARCH_INTERVAL = 14 * DAY
# From 1970, when the time zone database becomes reliable, to 2100.
_MAX_UNIX_TIME = 4_102_444_800
# A step is compared with this many steps on each side.
_NEIGHBOUR_COUNT = 3
# The jitter of a logger's clock, as a fraction of the sampling interval.
_STEP_TOLERANCE = 0.1
# A repeated hour has twice the rows of its neighbours, less up to one through rounding.
_MIN_REPEAT_RATIO = 1.5


def find_clock_change(local_times: Floats) -> tuple[int, str, int] | None:
    """Return the index of the first time after a change of the clock, a zone that explains it, and the shift.

    `local_times` are seconds from 1970, in any order. A zone explains them if an hour is missing or doubled at one
    of its changes, and sampling does not continue evenly through another.
    """
    times = np.sort(local_times)
    distinct_times = times[np.r_[True, np.diff(times) > 0]]
    search_start = max(times[0] - DAY, 0)
    search_end = min(times[-1] + DAY, _MAX_UNIX_TIME)
    for zone in _ZONES:
        changes = list(_iterate_changes(ZoneInfo(zone), search_start, search_end))
        test_results = [_test_change(times, distinct_times, start, shift) for start, shift in changes]
        if True in test_results and False not in test_results:
            start, shift = changes[test_results.index(True)]
            later_times = np.where(local_times >= start, local_times, np.inf)
            return int(later_times.argmin()), zone, shift
    return None


def _iterate_changes(zone: ZoneInfo, first: float, last: float) -> Iterator[tuple[int, int]]:
    """Yield the local time at which each skipped or repeated hour starts, and the shift of the clock."""

    def get_offset(unix_time: int) -> int:
        local_time = datetime.fromtimestamp(unix_time, zone).replace(tzinfo=UTC)
        return int(local_time.timestamp()) - unix_time

    for start in range(int(first) // HOUR * HOUR, int(last), _SEARCH_INTERVAL):
        before = get_offset(start)
        after = get_offset(start + _SEARCH_INTERVAL)
        if abs(after - before) == HOUR:
            half_hours = range(start, start + _SEARCH_INTERVAL + 1, HOUR // 2)
            change = next(time for time in half_hours if get_offset(time) == after)
            yield change + min(before, after), after - before


def _test_change(times: Floats, distinct_times: Floats, start: int, shift: int) -> bool | None:
    """Return whether the sorted `times` show this change, or None if they cannot tell."""
    hour_edges = start + HOUR * np.arange(-1, 3)
    # The numbers of rows in the affected hour and in the two adjacent hours.
    before, within, after = np.diff(np.searchsorted(times, hour_edges))
    if shift > 0 and within:
        return False
    if shift < 0 and (before or after) and within >= _MIN_REPEAT_RATIO * max(before, after):
        # At an end of the record, the adjacent hour may be only partly sampled.
        steps = np.diff(times[(times >= start) & (times < start + HOUR)])
        if (before and after) or (steps == 0).any():
            return True
    if shift < 0 and before == within == after > 0:
        return False
    # Otherwise one step is longer or shorter than its neighbours by the shift.
    indices = np.unique(np.searchsorted(distinct_times, [start, start + HOUR]))
    return True if any(_is_step_shifted(distinct_times, int(index), shift) for index in indices) else None


def _is_step_shifted(distinct_times: Floats, index: int, shift: int) -> bool:
    """Return whether the step that ends at `index` would be like its neighbours without `shift`."""
    if not 0 < index < len(distinct_times):
        return False
    previous = np.diff(distinct_times[max(index - _NEIGHBOUR_COUNT - 1, 0) : index])
    following = np.diff(distinct_times[index : index + _NEIGHBOUR_COUNT + 1])
    neighbours = np.r_[previous, following]
    if len(neighbours) < _NEIGHBOUR_COUNT:
        return False
    tolerance = _STEP_TOLERANCE * min(neighbours.max(), HOUR)
    # Among irregular steps of over an hour, any step is like its neighbours.
    if neighbours.max() > HOUR + tolerance and np.ptp(neighbours) > tolerance:
        return False
    step = distinct_times[index] - distinct_times[index - 1] - shift
    return bool(neighbours.min() - tolerance <= step <= neighbours.max() + tolerance)
