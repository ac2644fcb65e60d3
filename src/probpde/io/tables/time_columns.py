"""Assembly of timestamps from a column of dates or times and the other columns that complete it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np

from probpde.errors import InputError, truncate_text
from probpde.io.tables.clock_corrections import compute_utc_offsets, unwrap_clock
from probpde.io.tables.dates import add_times_of_day, has_hour_24, has_time_of_day, parse_seconds
from probpde.io.tables.durations import is_duration
from probpde.io.tables.headers import ColumnRequest
from probpde.model.schema import DAY, HOUR, ColumnSpec
from probpde.numerics.arrays import Floats, Indices

_TIME_OF_DAY_HEADER = re.compile(r"time|clock|hour|hh:?mm|zeit|heure|tijd|\b(h?ora|tid|utc|gmt)\b", re.IGNORECASE)
_CLOCK_START = re.compile(r"\d\d?:\d\d")
_BARE_CLOCK = re.compile(r"[0-2]\d([0-5]\d){1,2}")
_SAMPLE_SIZE = 100


@dataclass(frozen=True)
class _TimestampField:
    """A part of a timestamp that may have a column of its own. It counts units of `seconds`, up to `limit`."""

    header: re.Pattern[str]
    seconds: float
    limit: int


# "Hours" and "mS" do not match: they are elapsed time and conductance.
_HOUR = _TimestampField(re.compile(r"(?i)(hour|hr|hh|stunde|heure|h?ora|uur)( of day| ending)?( ?[(\[].*)?"), HOUR, 24)
_MINUTE = _TimestampField(re.compile(r"(?i)min(ute)?s?|minuto"), 60, 60)
_SECOND = _TimestampField(re.compile(r"(?i)sec(ond)?s?|ss|sekunde"), 1, 60)
_MILLISECOND = _TimestampField(re.compile(r"[mM]s|(?i:msecs?|milli(s|sec|second)s?)"), 1e-3, 1000)
_MICROSECOND = _TimestampField(re.compile(r"[uµμ]s|(?i:usecs?|micro(s|sec|second)s?)"), 1e-6, 1_000_000)


@dataclass(frozen=True)
class TimeColumn:
    """The requested column `name`, at `position`. The two callables take a column position and row indices."""

    name: str
    position: int
    location: str
    """The file and the sheet."""
    headers: Sequence[str]
    row_numbers: Indices
    request: ColumnRequest
    get_cells: Callable[[int, Indices], list[str]]
    read_numbers: Callable[[int, Indices], Floats]

    def read_seconds(self, rows: Indices) -> Floats:
        """Return the seconds from `since` to each of `rows`, or NaN for an empty cell."""
        spec = self._spec
        required_count = len(rows)
        if spec.zone or spec.clock_period:
            # The other rows show where the clock wrapped or changed. Their cells may be invalid.
            other_rows = np.setdiff1d(np.arange(len(self.row_numbers)), rows, assume_unique=True)
            rows = np.r_[rows, other_rows]

        def locate_cell(index: int) -> str:
            return f"{self.location}, row {self.row_numbers[rows[index]]}, column {self.name}"

        cells = self.get_cells(self.position, rows)
        has_times = any(map(has_time_of_day, cells[:required_count]))
        clock_position = None if has_times else self._find_clock_column(rows[:required_count])
        seconds, is_local = parse_seconds(
            cells,
            spec,
            required_count,
            locate_cell,
            has_clock_column=clock_position is not None,
            legacy=self.request.legacy,
        )
        if clock_position is not None:
            seconds = add_times_of_day(seconds, self.get_cells(clock_position, rows), required_count, locate_cell)
        if self.request.legacy or np.isnan(seconds[:required_count]).all():
            return seconds[:required_count]
        last_position = self.position if clock_position is None else clock_position
        seconds = self._add_fields(seconds, rows, required_count, last_position)
        self._reject_unread_times(seconds[:required_count], rows[:required_count])

        in_file_order = np.argsort(rows, kind="stable")
        in_file_order = in_file_order[~np.isnan(seconds[in_file_order])]
        if spec.clock_period and not spec.has_day:
            clock = seconds[in_file_order] + self._origin_seconds
            unwrapped = unwrap_clock(clock, spec.clock_period, lambda: self._find_first_changes(rows[in_file_order]))
            seconds[in_file_order] += np.round(unwrapped - clock)
        if spec.zone and spec.origin.year != 1900:
            local_indices = in_file_order[is_local[in_file_order]]
            offsets = compute_utc_offsets(seconds[local_indices], spec.origin, spec.zone)
            is_unresolved = np.isnan(offsets) & (local_indices < required_count)
            if is_unresolved.any():
                index = int(local_indices[is_unresolved.argmax()])
                raise InputError(
                    f"{locate_cell(index)}: in {spec.time_zone}, daylight saving skips or repeats the time "
                    f"'{truncate_text(cells[index], 30)}', and the order of the rows does not resolve it. Keep the "
                    'rows as logged, or if the clock never changed, give its offset, as in time_zone = "+01:00"'
                )
            seconds[local_indices] -= offsets
        return seconds[:required_count]

    @property
    def _spec(self) -> ColumnSpec:
        return self.request.dates[self.name]

    @property
    def _origin_seconds(self) -> float:
        """The time of day of `since`."""
        origin = self._spec.origin
        return (origin - datetime(origin.year, origin.month, origin.day)).total_seconds()

    @cached_property
    def _unnamed_positions(self) -> list[int]:
        """The columns that no formula and no entry of `columns` names."""
        names = (*self.request.names, *self.request.aliases)
        named = {position for name in names for position in self.request.find_candidates(name, self.headers)}
        return [position for position in range(len(self.headers)) if position not in named]

    def _find_clock_column(self, rows: Indices) -> int | None:
        """Return the position of the column of times such as 06:45 that belongs to a column of bare dates."""
        is_in_format = bool(re.search("%[HI]", self._spec.format or ""))
        positions = []
        for position in self._unnamed_positions:
            has_time_header = bool(_TIME_OF_DAY_HEADER.search(self.headers[position]))
            if not (has_time_header or is_in_format or position == self.position + 1):
                continue
            cells = [cell for cell in self.get_cells(position, rows[:_SAMPLE_SIZE]) if cell]
            has_clocks = any(map(_CLOCK_START.match, cells))
            has_durations = not self.request.legacy and any(map(is_duration, cells))
            has_bare_clocks = has_time_header and bool(cells) and all(map(_BARE_CLOCK.fullmatch, cells))
            if has_clocks or has_durations or has_bare_clocks:
                positions.append(position)
        if len(positions) > 1:
            raise InputError(
                f"{self.location}: columns {positions[0] + 1} and {positions[1] + 1} could both be the time of "
                f"'{self.name}'; exclude one by naming it, as in columns = {{ unused = {positions[1] + 1} }}"
            )
        return positions[0] if positions else None

    def _add_fields(self, seconds: Floats, rows: Indices, required_count: int, last_position: int) -> Floats:
        """Add the columns that continue the timestamp after `last_position`, from the hour down to AM or PM."""
        has_hour_column = False
        for field in (_HOUR, _MINUTE, _SECOND, _MILLISECOND, _MICROSECOND):
            positions = [
                position for position in self._unnamed_positions if field.header.fullmatch(self._get_header(position))
            ]
            # Repeated timestamps show that a fraction of a second is missing, wherever its column is.
            needs_fraction = field.seconds < 1 and bool(positions) and (np.diff(seconds) == 0).any()
            if field is not _HOUR and not needs_fraction:
                positions = [position for position in positions if position == last_position + 1]
            # "Min" means minutes only if it follows the hour and no "Max" follows it.
            precedes_maximum = self._get_header(last_position + 2).lower().startswith("max")
            if field is _MINUTE and (not has_hour_column or precedes_maximum):
                continue
            if not positions or not self._are_multiples(seconds[:required_count], field.seconds * field.limit):
                continue
            # A timestamp at 24:00 is a whole number of days, but already includes its hour.
            if field is _HOUR and any(map(has_hour_24, self.get_cells(last_position, rows[:required_count]))):
                continue
            counts = self._read_counts(positions[0], rows, field)
            if counts is not None:
                seconds = seconds + field.seconds * counts
                last_position = positions[0]
                has_hour_column |= field is _HOUR
        if last_position + 1 in self._unnamed_positions:
            return self._add_meridiem(seconds, rows, last_position + 1)
        return seconds

    def _get_header(self, position: int) -> str:
        return self.headers[position] if position < len(self.headers) else ""

    def _are_multiples(self, seconds: Floats, unit: float) -> bool:
        times = seconds[~np.isnan(seconds)] + self._origin_seconds
        return not (np.round(times, 6) % unit).any()

    def _read_counts(self, position: int, rows: Indices, field: _TimestampField) -> Floats | None:
        """Return the column at `position` if it holds numbers within the range of `field`."""
        with suppress(InputError):
            counts = self.read_numbers(position, rows)
            # The last hour of a day may be written as 24.
            exceeds_limit = counts > field.limit if field is _HOUR else counts >= field.limit
            if not ((counts < 0) | exceeds_limit).any() and not np.isnan(counts).all():
                return counts
        return None

    def _add_meridiem(self, seconds: Floats, rows: Indices, position: int) -> Floats:
        """Convert `seconds` from a 12-hour clock, if the column at `position` holds AM and PM."""
        if {cell.upper() for cell in self.get_cells(position, rows[:1])} - {"AM", "PM"}:
            return seconds
        meridiems = np.array([cell.upper() for cell in self.get_cells(position, rows)])
        hours = (seconds + self._origin_seconds) % DAY // HOUR
        # strptime has already turned the hour 12 into 0 under %I.
        min_hour = 0 if "%I" in (self._spec.format or "") else 1
        if ((hours < min_hour) | (hours > 12)).any():
            return seconds
        is_afternoon = np.select([meridiems == "AM", meridiems == "PM"], [0, 1], np.nan)
        return seconds + DAY / 2 * (is_afternoon - (hours == 12))

    def _reject_unread_times(self, seconds: Floats, rows: Indices) -> None:
        """Raise if rows with one date differ in an unused column whose header says that it is a time."""
        ties = np.flatnonzero(np.diff(seconds) == 0)[:_SAMPLE_SIZE]
        if not len(ties) or not self._are_multiples(seconds, DAY):
            return
        for position in self._unnamed_positions:
            header = self.headers[position]
            cells = self.get_cells(position, rows[ties])
            if _TIME_OF_DAY_HEADER.search(header) and cells != self.get_cells(position, rows[ties + 1]):
                raise InputError(
                    f"{self.location}, row {self.row_numbers[rows[ties[0] + 1]]}: the date repeats, and the column "
                    f"'{truncate_text(header, 30)}' is not a time of day such as 06:45. Name it, as in columns = "
                    f'{{ clock = {position + 1} }}, and if it is a time, add it in a formula such as "day + 3600*clock"'
                )

    def _find_first_changes(self, rows: Indices) -> Iterator[int]:
        """Yield, for each other requested column that could hold days or sensors, the index of its first change."""
        for position in set(self.request.find_positions(self.headers)) - {self.position}:
            cells = self.get_cells(position, rows)
            first_change = next((index for index, cell in enumerate(cells) if cell != cells[0]), None)
            # A measured column changes again at once, unlike a day or a sensor.
            if first_change and len(set(cells[first_change : first_change + 2])) == 1:
                yield first_change
