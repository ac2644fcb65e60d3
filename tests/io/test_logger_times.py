"""Timestamps as loggers write them give the true elapsed time, or one message."""

import numpy as np
import pandas as pd
import pytest
from helpers import build_problem
from hypothesis import given, settings
from hypothesis import strategies as st

from probpde import InputError

HOUR = 3600
DAY = 86400
CONDITIONS = {"t = 0": "u = 0", "boundary": "u = 1"}
DOMAIN = {"x": [0, 1], "t": [0, 1e9]}


def read_times(cells, date=None, **keys):
    """`date` holds the keys of the column `when`. Without `u` among `cells`, the values are random."""
    row_count = len(next(iter(cells.values())))
    frame = {"x": np.zeros(row_count), "u": np.random.default_rng(0).random(row_count)} | cells
    block = {"file": frame, "noise": 1, "columns": {"t": {"column": "when", **date}} if date else {}} | keys
    (data_block,) = build_problem("u_t = u_xx", CONDITIONS, DOMAIN, data=block)._inverse_problem.data_blocks
    return data_block.observation.compute_points({})[:, 1].tolist()


def format_times(start, seconds, date_format="%Y-%m-%d %H:%M:%S", zone=None):
    return list((pd.Timestamp(start, tz=zone) + pd.to_timedelta(seconds, unit="s")).strftime(date_format))


def assert_refused(columns, date, message, **keys):
    with pytest.raises(InputError, match=message) as refusal:
        read_times(columns, date, **keys)
    assert len(str(refusal.value)) < 400


CLOCK_CHANGES = [
    ("Europe/Berlin", "2024-10-26"),
    ("Europe/Berlin", "2023-03-25"),
    ("America/Denver", "2021-11-06"),
    ("America/Denver", "2005-04-02"),
    ("Europe/Lisbon", "2019-10-26"),
    ("Australia/Adelaide", "2022-04-02"),
]


@settings(max_examples=50)
@given(
    change=st.sampled_from(CLOCK_CHANGES),
    spacing=st.sampled_from([420, 600, 1800, HOUR, 2 * HOUR, 6 * HOUR]),
    layout=st.sampled_from(["one sensor", "newest first", "interleaved", "stacked"]),
)
def test_daylight_saving_is_refused_without_a_zone_and_resolved_with_one(change, spacing, layout):
    zone, start = change
    seconds = np.arange(0, 3 * DAY, spacing)
    seconds = {
        "one sensor": seconds,
        "newest first": seconds[::-1],
        "interleaved": np.repeat(seconds, 2),
        "stacked": np.tile(seconds, 2),
    }[layout]
    columns = {"when": format_times(start, seconds, zone=zone)}
    assert_refused(columns, {"since": start}, r"row \d+: the clock (skips|repeats) an hour.*time_zone")
    assert read_times(columns, {"since": start, "time_zone": zone}) == seconds.tolist()
    assert read_times({"when": format_times(start, seconds)}, {"since": start}) == seconds.tolist()


def test_zone_is_resolved_from_rows_that_where_excludes():
    seconds = np.arange(0, 2 * DAY, 1800)
    is_used = np.arange(len(seconds)) % 5 == 0
    columns = {"when": format_times("2024-10-26", seconds, zone="Europe/Paris"), "ok": 1 * is_used}
    columns["when"][1] = "battery changed"
    date = {"since": "2024-10-26", "time_zone": "Europe/Paris"}
    assert read_times(columns, date, where="ok > 0") == seconds[is_used].tolist()


@pytest.mark.parametrize(
    ("cell", "since", "zone"),
    [
        ("2024-07-01 03:00", "2024-07-01T00:00Z", "Europe/Paris"),
        ("2024-07-01T01:00Z", "2024-07-01 02:00", "Europe/Paris"),
        ("2024-07-01 06:30", "2024-07-01T00:00Z", "+05:30"),
        ("2024-06-30 21:00", "2024-07-01T00:00Z", "GMT-04:00"),
    ],
)
def test_zone_applies_to_the_side_without_an_offset(cell, since, zone):
    assert read_times({"when": [cell]}, {"since": since, "time_zone": zone}) == [HOUR]


@pytest.mark.parametrize(
    ("cell", "since", "zone", "message"),
    [
        ("2024-03-31 02:30", "2024-03-30", "Europe/Paris", "row 1.*skips or repeats the time"),
        ("2024-10-27 02:30", "2024-03-30", "Europe/Paris", "row 1.*skips or repeats the time"),
        ("2024-10-28", "2024-10-27 02:30", "Europe/Paris", "skips or repeats `since`"),
        ("2024-10-28", "2024-10-27", "Paris", "'Paris' is unknown"),
        ("2024-10-28", "2024-10-27", "Europe", "'Europe' is unknown"),
    ],
)
def test_time_that_a_zone_cannot_resolve_is_refused(cell, since, zone, message):
    assert_refused({"when": [cell]}, {"since": since, "time_zone": zone}, message)


def test_dropout_at_a_clock_change_is_accepted_given_other_evidence():
    seconds = np.delete(np.arange(0, 230 * DAY, HOUR), 26)
    columns = {"when": format_times("2024-03-30", seconds)}
    assert read_times(columns, {"since": "2024-03-30"}) == seconds.tolist()
    short = {"when": columns["when"][:60]}
    assert read_times(short, {"since": "2024-03-30", "time_zone": "UTC"}) == seconds[:60].tolist()


SECONDS = np.arange(8 * HOUR, 3 * DAY, 5400)


@pytest.mark.parametrize(
    ("column_formats", "date_format"),
    [
        ({"when": "%m/%d/%y %I:%M:%S %p"}, "%m/%d/%y %H:%M:%S %p"),
        ({"when": "%m/%d/%y %H:%M %p"}, "%m/%d/%y %H:%M %p"),
        ({"when": "%Y-%m-%d %I:%M", "half": "%p"}, None),
        ({"when": "%Y-%m-%d %I:%M", "half": "%p"}, "%Y-%m-%d %I:%M"),
        ({"when": "%Y-%m-%d", "Time": "%I:%M:%S", "AM/PM": "%p"}, None),
        ({"when": "%Y-%m-%d", "Hour": "%H", "Min": "%M"}, None),
        ({"when": "%Y-%m-%d %H:%M", "Hour": "%H", "Minute": "%M"}, None),
    ],
)
def test_time_of_day_is_assembled_from_its_columns(column_formats, date_format):
    columns = {
        name: format_times("2024-05-13", SECONDS, column_format) for name, column_format in column_formats.items()
    }
    assert read_times(columns, {"since": "2024-05-13", "format": date_format}) == SECONDS.tolist()


@pytest.mark.parametrize(
    ("cells", "keys"),
    [
        (["2024-02-29 23:00:00", "2024-02-29 24:00:00", "2024-03-01 01:00:00"], {}),
        (["2024-02-29T23:00", "2024-02-29T24:00:00.000", "2024-03-01T01:00"], {}),
        (["20240229T2300", "20240229T2400", "20240301T0100"], {}),
        (["2024-02-29T23", "2024-02-29T24", "2024-03-01T01"], {}),
        (["2024-02-29T22:00Z", "2024-02-29T24:00+01:00", "2024-03-01T00:00Z"], {"time_zone": "Europe/Paris"}),
        (["29/02/24 23:00:00", "29/02/24 24:00:00", "01/03/24 01:00:00"], {"format": "%d/%m/%y %H:%M:%S"}),
        (["2024 060 2300", "2024 060 2400", "2024 061 0100"], {"format": "%Y %j %H%M"}),
        (["240229230000", "240229240000", "240301010000"], {"format": "%y%m%d%H%M%S"}),
        (["29 Feb 2024 23:00", "29 Feb 2024 24:00", "1 Mar 2024 01:00"], {}),
    ],
)
def test_hour_24_is_the_end_of_the_day(cells, keys):
    date = {"since": "2024-02-29", **keys}
    assert read_times({"when": cells}, date) == [23 * HOUR, DAY, 25 * HOUR]
    assert read_times({"when": cells[1:2]}, date) == [DAY]


def test_hour_24_ends_a_day_that_daylight_saving_shortens():
    date = {"since": "2024-03-31", "time_zone": "Europe/Paris"}
    assert read_times({"when": ["2024-03-31 24:00:00"]}, date) == [23 * HOUR]


@pytest.mark.parametrize(
    "columns", [{"when": ["2024-05-13 24:00:00"]}, {"when": ["2024-05-13"], "Time": ["24:00:00"]}], ids=["one", "two"]
)
def test_hour_column_is_not_added_to_hour_24(columns):
    assert read_times(columns | {"Hour": [24]}, {"since": "2024-05-13"}) == [DAY]


@pytest.mark.parametrize("time", ["24:30", "24:00:01", "24:00:00.5", "24:24:00"])
def test_time_after_the_end_of_the_day_is_refused(time):
    assert_refused({"when": [f"2024-05-13 {time}"]}, {"since": "2024-05-13"}, "row 1.*valid only as 24:00:00")


def test_hour_24_at_the_start_of_a_day_is_refused():
    cells = [f"2024-03-{1 + hour // 24:02d} {hour % 24 or 24:02d}:00" for hour in range(5, 60)]
    assert_refused({"when": cells}, {"since": "2024-03-01"}, "24:00 seems to stand for the start of its day")


def test_milliseconds_are_added_but_columns_with_similar_names_are_not():
    seconds = np.arange(1, 30) / 8
    date = {"since": "2024-05-13"}
    timestamps = format_times("2024-05-13", seconds)
    for between in ({}, {"battery": np.ones(29)}):
        columns = {"when": timestamps, **between, "ms": 1000 * (seconds % 1)}
        assert read_times(columns, date) == pytest.approx(seconds, abs=1e-12)
    for header in ("mS", "Min", "Hours"):
        assert read_times({"when": ["2024-05-13", "2024-05-14"], header: [3, 7]}, date) == [0, DAY]


@pytest.mark.parametrize(
    ("date_format", "column", "message"),
    [
        ("%Y-%m-%d %I:%M", {}, "12-hour clock"),
        ("%Y-%m-%d %I:%M", {"format": "%Y-%m-%d %I:%M"}, "12-hour clock"),
        ("2024-05-13 %H:%M", {}, "midnight"),
        ("%Y-%m-%d", {}, "lack their hours"),
    ],
)
def test_incomplete_timestamps_are_refused(date_format, column, message):
    seconds = np.arange(8 * HOUR, 3 * DAY, HOUR)
    columns = {"when": format_times("2024-05-13", seconds, date_format), "u": np.sin(2 * np.pi * seconds / DAY)}
    assert_refused(columns, {"since": "2024-05-13", **column}, rf"row \d+: .*{message}")
    assert len(read_times(columns, {"since": "2024-05-13", **column}, duplicates="keep")) == len(seconds)


def test_dates_without_a_year_that_pass_new_year_are_refused():
    columns = {"when": format_times("2023-12-31", HOUR * np.arange(48), "%d/%m %H:%M")}
    assert_refused(columns, {"since": "1900-01-01", "format": "%d/%m %H:%M"}, "row 25: .*a year")


def test_unread_time_column_is_named_and_can_be_added():
    columns = {"when": ["2024-05-13"] * 3, "Time": [0, 6, 12]}
    assert_refused(columns, {"since": "2024-05-13"}, "row 2: .*'Time' is not a time of day")
    names = {"day": {"column": "when", "since": "2024-05-13"}, "clock": "Time"}
    assert read_times(columns, columns=names, at={"t": "day + 3600*clock"}) == [0, 6 * HOUR, 12 * HOUR]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (np.r_[0:5000:60, 4570:9000:60], "row 85: .* set back"),
        (np.r_[18:24, 0:6], "row 7: .* midnight"),
    ],
)
def test_numeric_clock_that_steps_back_is_refused(times, message):
    assert_refused({"t": times}, None, message)


@settings(max_examples=40)
@given(
    start=st.integers(14, 23),
    spacing=st.sampled_from([600, 1800, HOUR]),
    hour_count=st.sampled_from([12, 20, 30, 80]),
    order=st.sampled_from([1, -1]),
    date_format=st.sampled_from(["%H:%M:%S", "%H:%M", "%I:%M %p"]),
)
def test_clock_without_a_date_continues_past_midnight(start, spacing, hour_count, order, date_format):
    seconds = np.arange(0, hour_count * HOUR, spacing)[::order]
    columns = {"when": format_times(f"2024-05-13 {start}:00", seconds, date_format)}
    assert read_times(columns, {"since": f"1900-01-01 {start}:00", "format": date_format}) == seconds.tolist()


def test_clock_without_a_date_is_not_continued_across_sensors_or_days():
    date = {"since": "1900-01-01"}
    night = np.arange(22, 27) * HOUR
    day = np.arange(10, 34) * HOUR
    stacked = {"when": format_times("2024-05-13", np.tile(night, 2), "%H:%M:%S"), "x": np.repeat([0, 1], 5)}
    assert read_times(stacked, date) == np.tile(night, 2).tolist()
    stacked = {"when": format_times("2024-05-13", np.tile(day, 2), "%H:%M:%S"), "x": np.repeat([0, 1], 24)}
    assert_refused(stacked, date, "row 15: .*midnight")
    counted = {"when": format_times("2024-05-13", night, "%H:%M:%S"), "day": night // DAY}
    assert read_times(counted, date, where="day = 1") == [0, HOUR, 2 * HOUR]


@pytest.mark.parametrize(
    ("cells", "date_format", "expected"),
    [
        (["0:01:00", "0:10:00", "1:00:00", "3:00:00", "20:00:00"], None, [60, 600, HOUR, 3 * HOUR, 20 * HOUR]),
        (pd.to_timedelta([1, 4, 16, 70, 300, 1200] * 2, unit="min"), None, [60, 240, 960, 4200, 18000, 72000] * 2),
        (["23:00", "54:30"], "%H:%M", [23 * HOUR, 54.5 * HOUR]),
        (["59:00", "75:30.5"], "%M:%S.%f", [3540, 4530.5]),
        (["58:00", "58:40", "59:20", "00:00", "00:40"], "%M:%S", [3480, 3520, 3560, 3600, 3640]),
        (["0 days 06:00:00", "2 days 06:00:00", "3 days, 0:00:01"], None, [6 * HOUR, 54 * HOUR, 3 * DAY + 1]),
        (pd.to_timedelta([900, 2900], unit="ns"), None, [9e-7, 29e-7]),
    ],
)
def test_elapsed_times_are_read_as_written(cells, date_format, expected):
    assert read_times({"when": cells}, {"since": "1900-01-01", "format": date_format}) == pytest.approx(
        expected, rel=1e-12
    )


@pytest.mark.parametrize("date_format", [None, "%Y-%m-%d %H:%M:%S.%f"])
def test_nanoseconds_are_kept(date_format):
    cells = ["2024-03-05 10:00:00.000000900", "2024-03-05 10:00:00.000002901"]
    for column in (cells, pd.to_datetime(cells)):
        seconds = read_times({"when": column}, {"since": "2024-03-05 10:00:00.000000100", "format": date_format})
        assert seconds == pytest.approx([8e-7, 28.01e-7], rel=1e-12)


@settings(max_examples=80)
@given(
    schedule=st.sampled_from(["hourly", "daily", "logarithmic", "irregular"]),
    time_count=st.integers(3, 40),
    replicate_count=st.integers(1, 4),
    order=st.sampled_from(["stacked", "by time", "newest first", "by value", "shuffled"]),
    has_dates=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_replicates_in_any_order_are_accepted(schedule, time_count, replicate_count, order, has_dates, seed):
    generator = np.random.default_rng(seed)
    times = {
        "hourly": HOUR * np.arange(time_count),
        "daily": DAY * np.arange(time_count),
        "logarithmic": np.geomspace(60, 3 * DAY, time_count).round(),
        "irregular": np.cumsum(generator.integers(60, 5 * HOUR, time_count)),
    }[schedule]
    times = np.tile(times, replicate_count)
    values = np.round(np.sqrt(times / times.max()) + generator.normal(0, 0.03, len(times)), 2)
    rows = {
        "stacked": np.arange(len(times)),
        "by time": np.argsort(times, kind="stable"),
        "newest first": np.argsort(-times, kind="stable"),
        "by value": np.argsort(values, kind="stable"),
        "shuffled": generator.permutation(len(times)),
    }[order]
    columns = {"when": format_times("2024-05-13", times[rows])} if has_dates else {"t": times[rows]}
    date = {"since": "2024-05-13"} if has_dates else None
    assert read_times(columns | {"u": values[rows]}, date) == times[rows].tolist()
