"""Parsing of dates and times to seconds. The order of day and month is never guessed."""

import re
import warnings
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial

import numpy as np

from probpde.errors import InputError, truncate_text
from probpde.io.tables.durations import is_clock, is_duration, parse_duration
from probpde.model.schema import DAY, YEAR_DIRECTIVE, ColumnSpec
from probpde.numerics.arrays import Floats, Mask

type Locate = Callable[[int], str]
"""Returns the file, row and column of the cell at an index, for an error message."""

_ZONE = r" ?(?P<zone>Z|UTC|[-+]\d\d(?::?\d\d)?)"
_YEAR_FIRST = re.compile(
    r"(?:\d{4}([-/.])\d\d?\1\d\d?|(?:19|20)\d{6})"
    rf"(?:(?:T| +)(?:\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?|(?:\d\d){{1,3}})(?:{_ZONE})?)?",
    re.ASCII,
)
# The text of a datetime value in a workbook or a DataFrame, whatever its display format.
_NATIVE_DATE = re.compile(rf"\d{{4}}-\d\d-\d\d(?:[ T]\d\d:\d\d:\d\d(?:\.\d+)?(?:{_ZONE})?)?")
_DATE = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?![\d,]|\.\d)|\d\d?\.?[- ][^\W\d]{3,9}\.?[- ]\d\d|[A-Z][a-z]{2,8} \d\d?, \d{4}"
)
# A date such as 03/01/24, in which the order of the fields is unknown.
_AMBIGUOUS_DATE = re.compile(
    r"\d\d?(?P<separator>[-/.])\d\d?(?P=separator)(?P<year>\d\d|\d{4})"
    r"(?P<time> \d\d?:\d\d(?P<seconds>:\d\d(?P<fraction>\.\d+)?)?)?(?P<meridiem> ?[AP]M)?"
)
_CLOCK_FORMAT = re.compile(r"(%H:%M(:%S)?|%M:%S)([.,]%f)?")
# The hour of 24:00:00, with or without its separators and trailing fields.
_END_OF_DAY = re.compile(r"(?<!24:)24(?=[:.h]?00(?:[:.]?00(?:[.,]0+)?)?(?![:.,]?\d))|(?<=[T ])24$")
_HOUR_24 = re.compile(r"(?<![\d:])24:\d\d")
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_UNIX_EPOCH = datetime(1970, 1, 1)
_MAX_DATE_LENGTH = 59


def is_date(cell: str) -> bool:
    return bool(_DATE.match(cell))


def has_hour_24(cell: str) -> bool:
    return bool(_HOUR_24.search(cell))


def has_time_of_day(cell: str) -> bool:
    """Return whether `cell` includes a time. A date in a workbook or a DataFrame has 00:00:00 appended."""
    return (":" in cell or cell.startswith("P")) and not cell.endswith(" 00:00:00")


def parse_seconds(
    cells: Sequence[str], spec: ColumnSpec, required_count: int, locate: Locate, *, has_clock_column: bool, legacy: bool
) -> tuple[Floats, Mask]:
    """Parse a column of timestamps or durations.

    Args:
        cells: The texts, with "" for a missing value.
        spec: The column's format, origin and time zone.
        required_count: An invalid cell raises `InputError` among this many leading cells, and gives NaN after them.
        locate: Gives the location of a cell.
        has_clock_column: Whether the time of day is in another column.
        legacy: Whether to ignore nanoseconds, and AM or PM after %H, as archives of format 1 require.

    Returns:
        The seconds since `spec.origin`, or NaN for an empty cell, and whether each cell is a local time, without a
        UTC offset. Both have shape (cells,).
    """
    date_format = spec.format
    if date_format is not None and "%" not in date_format:
        raise InputError(
            f'the format "{truncate_text(date_format)}" needs the codes of strftime, as in "%d/%m/%Y %H:%M"'
        )
    seconds = np.full(len(cells), np.nan)
    is_local = np.ones(len(cells), dtype=bool)
    is_filled = np.fromiter(map(bool, cells), dtype=bool, count=len(cells))
    filled_indices = np.flatnonzero(is_filled)
    texts = list(filter(None, cells))
    required_texts = texts[: np.searchsorted(filled_indices, required_count)]
    if not required_texts:
        return seconds, is_local

    first_text = texts[0]
    if date_format and has_clock_column and ":" not in first_text:
        date_format = _strip_time_codes(date_format)
    if date_format and not date_format.startswith("%Y-%d") and all(map(_NATIVE_DATE.fullmatch, required_texts)):
        date_format = None
    has_year = _has_year(first_text, date_format)
    if not has_year and spec.origin.year != 1900:
        raise InputError(
            f"{locate(int(filled_indices[0]))}: '{truncate_text(first_text, 30)}' has no year, so it falls in 1900; "
            'give `since` in 1900 too, as in since = "1900-01-01"'
        )
    if is_duration(first_text) and not has_year and not re.search("%[djf]", date_format or ""):
        seconds[filled_indices] = _parse_durations(texts, spec)
        date_format = date_format or "%H:%M:%S"
    else:
        date_format = date_format or _detect_unambiguous_format(max(required_texts[:100], key=len))
        seconds[filled_indices], is_local[filled_indices] = _parse_timestamps(texts, date_format, spec, legacy=legacy)

    required_indices = filled_indices[: len(required_texts)]
    is_invalid = np.isnan(seconds[required_indices])
    if is_invalid.any():
        index = int(is_invalid.argmax())
        location = locate(int(required_indices[index]))
        explanation = _explain_invalid_date(required_texts, index, date_format, spec)
        raise InputError(f"{location}: '{truncate_text(required_texts[index], 40)}' is not a date {explanation}")
    has_zone_mismatch = is_local[required_indices] == spec.has_offset
    if not spec.zone and has_zone_mismatch.any():
        index = int(required_indices[has_zone_mismatch.argmax()])
        raise InputError(
            f"{locate(index)}: '{truncate_text(cells[index], 40)}' and `since` must both have a time zone, or "
            'neither; give the zone of the one that has none, as in time_zone = "Europe/Paris" or "+01:00"'
        )
    return seconds, is_local


def add_times_of_day(seconds: Floats, clock_cells: Sequence[str], required_count: int, locate: Locate) -> Floats:
    """Return `seconds` plus the times in `clock_cells`. An invalid time raises among the first `required_count`."""
    times = np.array(list(map(parse_duration, clock_cells)))
    is_invalid = (np.isnan(times) & ~np.isnan(seconds))[:required_count]
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise InputError(
            f"{locate(index)}: '{truncate_text(clock_cells[index], 30)}' is not a time such as 06:45:00; "
            "correct it, or name its column in `columns` if it is not this date's time of day"
        )
    return seconds + times


def _has_year(cell: str, date_format: str | None) -> bool:
    if date_format:
        return bool(YEAR_DIRECTIVE.search(date_format))
    return not (is_clock(cell) or is_duration(cell))


def _parse_durations(cells: Sequence[str], spec: ColumnSpec, *, starts_with_minutes: bool = False) -> Floats:
    durations = np.array([parse_duration(cell, starts_with_minutes=starts_with_minutes) for cell in cells])
    return durations - (spec.origin - datetime(1900, 1, 1)).total_seconds()


def _parse_timestamps(
    cells: Sequence[str], date_format: str | None, spec: ColumnSpec, *, legacy: bool
) -> tuple[Floats, Mask]:
    """Return the seconds since `spec.origin`, or NaN for an invalid cell, and whether each cell is a local time."""
    if date_format is None:
        return _parse_iso_timestamps(cells, spec, legacy=legacy)
    # A zone's abbreviation does not determine its offset, so it has to be the same in every row.
    zone_names = re.findall(r"[A-Z]{3,5}\b", cells[0]) or ["UTC"]
    formats = [date_format.replace("%Z", zone_names[-1])]
    # strptime ignores %p after %H. The second format is still needed for "13:00 PM".
    if "%p" in date_format and "%H" in date_format and not legacy:
        formats.insert(0, formats[0].replace("%H", "%I"))
    seconds = np.full(len(cells), np.nan)

    def parse_remaining(parse: Callable[[list[str]], Floats]) -> None:
        remaining = np.flatnonzero(np.isnan(seconds))
        if len(remaining):
            seconds[remaining] = parse([cells[index] for index in remaining.tolist()])

    for candidate in formats:
        parse_remaining(partial(_parse_with_format, date_format=candidate, spec=spec, legacy=legacy))
    if _CLOCK_FORMAT.fullmatch(date_format):
        parse_remaining(partial(_parse_durations, spec=spec, starts_with_minutes=date_format.startswith("%M")))
    elif YEAR_DIRECTIVE.search(date_format) and "%z" not in date_format and not np.isnan(seconds).all():
        # Some programs omit the time at midnight.
        day_format = _strip_time_codes(date_format)
        parse_remaining(partial(_parse_with_format, date_format=day_format, spec=spec, legacy=legacy))
    return seconds, np.full(len(cells), "%z" not in date_format)


def _parse_iso_timestamps(cells: Sequence[str], spec: ColumnSpec, *, legacy: bool) -> tuple[Floats, Mask]:
    matches = map(_YEAR_FIRST.fullmatch, cells)
    # 1 with a UTC offset, 0 without one, and NaN for an invalid cell.
    has_offset = np.array([np.nan if match is None else match["zone"] is not None for match in matches], float)
    texts = [cell.replace(",", ".").replace("UTC", "Z") for cell in cells]
    seconds = _parse_with_format(texts, "ISO8601", spec, legacy=legacy)
    return np.where(np.isnan(has_offset), np.nan, seconds), has_offset == 0


def _strip_time_codes(date_format: str) -> str:
    return re.split(r"[ T,]*%[HI]", date_format)[0] or date_format


def _parse_with_format(cells: Sequence[str], date_format: str, spec: ColumnSpec, *, legacy: bool = False) -> Floats:
    """Return the seconds since `spec.origin`, or NaN for a mismatch. As in ISO 8601, 24:00:00 is the end of its day."""
    seconds = _parse_with_pandas(cells, date_format, spec, legacy=legacy)
    # pandas rejects the hour 24. It is the only field of a date in which 24 is invalid and 00 is valid.
    invalid_indices = np.flatnonzero(np.isnan(seconds)).tolist()
    day_end_indices = [index for index in invalid_indices if _END_OF_DAY.search(cells[index])]
    if day_end_indices:
        day_starts = [_END_OF_DAY.sub("00", cells[index]) for index in day_end_indices]
        seconds[day_end_indices] = _parse_with_pandas(day_starts, date_format, spec, legacy=legacy) + DAY
    return seconds


def _parse_with_pandas(cells: Sequence[str], date_format: str, spec: ColumnSpec, *, legacy: bool) -> Floats:
    import pandas as pd

    # pandas accepts "now" and "today" in any format.
    texts = [cell if cell not in ("now", "today") else "" for cell in cells]
    full_format = date_format
    if "%d" in date_format and not YEAR_DIRECTIVE.search(date_format):
        # strptime deprecates a day without a year.
        texts = [f"1900 {text}" for text in texts]
        full_format = f"%Y {date_format}"
    try:
        times = pd.to_datetime(texts, format=full_format, errors="coerce", utc=True, cache=False).tz_localize(None)
    except (ValueError, re.error) as error:
        raise InputError(
            f'the format "{truncate_text(date_format)}" cannot be used ({truncate_text(str(error))}); '
            'write it like "%d/%m/%Y %H:%M"'
        ) from None
    # Nanoseconds are added separately, because a count of them overflows after 292 years.
    elapsed = times.as_unit("us").to_numpy() - np.datetime64(spec.origin, "us")
    seconds = elapsed / np.timedelta64(1, "s")
    if legacy:
        return seconds
    nanoseconds = times.nanosecond.to_numpy() if times.unit == "ns" else 0
    return seconds + 1e-9 * (nanoseconds - getattr(spec.since, "nanosecond", 0))


def _detect_unambiguous_format(cell: str) -> str | None:
    """Return the format of a date with a month name and a four-digit year, or None for any other date."""
    if _YEAR_FIRST.fullmatch(cell):
        return None
    for candidate in _guess_formats(cell):
        if "%Y" in candidate and "%d" in candidate and re.search("%[bB]", candidate):
            return candidate
    return None


def _guess_formats(cell: str) -> list[str]:
    """Return the formats that `cell` could have."""
    from pandas.tseries.api import guess_datetime_format

    if match := _AMBIGUOUS_DATE.fullmatch(cell):
        return _list_field_orders(match)
    if len(cell) > _MAX_DATE_LENGTH:
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            date_format = guess_datetime_format(cell) or guess_datetime_format(_END_OF_DAY.sub("00", cell))
    except ValueError, ArithmeticError, re.error:
        return []
    return [date_format] if date_format else []


def _list_field_orders(match: re.Match[str]) -> list[str]:
    """Return a format for each possible order of the fields in a match of `_AMBIGUOUS_DATE`."""
    year_code = "%y" if len(match["year"]) == 2 else "%Y"
    orders = [("%d", "%m", year_code), ("%m", "%d", year_code)]
    if year_code == "%y":
        orders.append(("%y", "%m", "%d"))
    time_format = ""
    if match["time"]:
        time_format += " %I:%M" if match["meridiem"] else " %H:%M"
    if match["seconds"]:
        time_format += ":%S"
    if match["fraction"]:
        time_format += ".%f"
    if match["meridiem"]:
        time_format += re.sub("[AP]M", "%p", match["meridiem"])
    return [match["separator"].join(order) + time_format for order in orders]


def _explain_invalid_date(cells: Sequence[str], index: int, date_format: str | None, spec: ColumnSpec) -> str:
    """Return the part of the error message for `cells[index]` that follows "is not a date"."""
    cell = cells[index]
    if re.fullmatch(r"\d{5}([.,]\d+)?|1\d{9}(\.\d+)?", cell):
        return _explain_serial_date(cell, spec.origin)
    if is_clock(cell) and not date_format:
        return 'and could be hours or minutes; say which with format = "%H:%M" or format = "%M:%S"'
    if has_hour_24(cell) and not _END_OF_DAY.search(cell):
        return "because the hour 24 is valid only as 24:00:00, the end of the day; write the hours from 00 to 23"
    expected = f'of the format "{truncate_text(date_format)}"' if date_format else "such as 2016-06-28 06:45"
    sample = [cell, *cells[:: 1 + len(cells) // 1000]]
    matching_formats = [
        candidate
        for candidate in _guess_formats(cell)
        if not np.isnan(_parse_with_format(sample, candidate, spec)).any()
    ]
    choices = " or ".join(f'format = "{candidate}"' for candidate in matching_formats)
    if len(matching_formats) > 1:
        return f"{expected}, and the day or the month could come first; give its format: {choices}"
    if matching_formats:
        return f"{expected}; give its format, which seems to be {choices}"
    if index or date_format:
        return f"{expected}; write every date of the column in one format, and give that as `format`"
    return f'{expected}; give its format, as in format = "%d/%m/%Y %H:%M"'


def _explain_serial_date(cell: str, origin: datetime) -> str:
    integer_part = re.split("[.,]", cell)[0]
    if len(integer_part) == 5:
        description = "a spreadsheet's count of days"
        formula = f"(t - {(origin - _SPREADSHEET_EPOCH).total_seconds() / DAY:.15g})*86400"
    else:
        description = "Unix time"
        formula = f"t - {(origin - _UNIX_EPOCH).total_seconds():.15g}"
    return f'but a number. If it is {description}, omit `since` and `format`, and use "{formula}" for the seconds'
