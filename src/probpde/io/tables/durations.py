"""Conversion of times of day and durations between text and seconds."""

import re
from datetime import date, timedelta

import numpy as np

from probpde.model.schema import DAY, HOUR

_CLOCK = re.compile(r"(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?:\s?([AP])M)?", re.IGNORECASE)
_MINUTES_AND_SECONDS = re.compile(r"(\d{1,8}):([0-5]\d(?:[.,]\d+)?)")
# As pandas and Python print a timedelta.
_DAYS_AND_CLOCK = re.compile(r"(-?\d{1,6}) days?,? \+?(\d.*)")
# ISO 8601, as OpenDocument stores a duration.
_ISO_DURATION = re.compile(r"P(?:(\d{1,6})D)?T(?=\d)(?:(\d{1,6})H)?(?:(\d{1,8})M)?(?:(\d{1,10}(?:\.\d+)?)S)?")
# Under a format such as h:mm:ss, Excel stores a duration of a day or more as a date in 1900.
_EXCEL_DURATION = re.compile(r"(1900-\d\d-\d\d)(?: (\d.*))?")
_EXCEL_LEAP_DAY = date(1900, 3, 1)


def is_clock(cell: str) -> bool:
    return bool(_CLOCK.fullmatch(cell))


def is_duration(cell: str) -> bool:
    """Return whether `cell` is a time whose units are unambiguous, such as 54:30:00 but not 54:30."""
    if _DAYS_AND_CLOCK.fullmatch(cell) or _ISO_DURATION.fullmatch(cell):
        return True
    return is_clock(cell.removeprefix("-")) and cell.count(":") == 2


def parse_duration(cell: str, *, starts_with_minutes: bool = False) -> float:
    """Return the seconds in `cell`, or NaN. Unlike with `strptime`, the first field has no upper limit.

    >>> [parse_duration(cell) for cell in ("25:30", "1:30 PM", "1 days 01:30:00", "P1DT1H30M0S", "-0:00:01.5")]
    [91800.0, 48600.0, 91800.0, 91800.0, -1.5]
    """
    if starts_with_minutes and (match := _MINUTES_AND_SECONDS.fullmatch(cell)):
        return 60 * int(match[1]) + float(match[2].replace(",", "."))
    if match := _CLOCK.fullmatch(cell):
        return _convert_clock(match)
    if match := _DAYS_AND_CLOCK.fullmatch(cell):
        return DAY * int(match[1]) + parse_duration(match[2]) if is_clock(match[2]) else np.nan
    if match := _ISO_DURATION.fullmatch(cell):
        days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
        return DAY * days + HOUR * hours + 60 * minutes + seconds
    if match := _EXCEL_DURATION.fullmatch(cell):
        clock = match[2] or "0:00"
        return DAY * _count_excel_days(match[1]) + parse_duration(clock) if is_clock(clock) else np.nan
    if cell.startswith("-") and not cell.startswith("--"):
        return -parse_duration(cell[1:], starts_with_minutes=starts_with_minutes)
    return np.nan


def _convert_clock(match: re.Match[str]) -> float:
    """Return the seconds in a match of `_CLOCK`."""
    hours = int(match[1])
    if meridiem := match[4]:
        hours %= 12
        if meridiem in "Pp":
            hours += 12
    seconds = float((match[3] or "0").replace(",", "."))
    return HOUR * hours + 60 * int(match[2]) + seconds


def _count_excel_days(text: str) -> float:
    try:
        day = date.fromisoformat(text)
    except ValueError:
        return np.nan
    # Excel counts a 29 February 1900.
    return day.timetuple().tm_yday + (day >= _EXCEL_LEAP_DAY)


def format_duration(duration: timedelta) -> str:
    """Return hours, minutes and seconds, with the nanoseconds of a `pandas.Timedelta`."""
    sign = "-" if duration.days < 0 else ""
    duration = abs(duration)
    minutes, seconds = divmod(DAY * duration.days + duration.seconds, 60)
    nanoseconds = 1000 * duration.microseconds + getattr(duration, "nanoseconds", 0)
    fraction = f".{nanoseconds:09}".removesuffix("000") if nanoseconds else ""
    return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}{fraction}"
