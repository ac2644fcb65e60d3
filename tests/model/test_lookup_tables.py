"""Lookup tables in equations, their time breakpoints, and columns of dates."""

import re
from datetime import date, datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
import sympy
from helpers import assert_error_within_sd, build_problem, draw_random_points
from hypothesis import given
from hypothesis import strategies as st

import probpde
from probpde import InputError, UnresolvedError
from probpde.model.formulas.lookup_tables import LookupTable

DOMAIN = {"x": [0, 1], "t": [0, 1]}
ZERO_FLUX = {"t = 0": "u = 0", "boundary": "u_x = 0"}
SAMPLE_POINTS = np.linspace(0.01, 0.99, 60)


def build_tables(arguments, values, **keys):
    return {"f": {"file": {"s": arguments, "y": values}, "argument": "s", "value": "y", **keys}}


def build_forced_problem(source, tables=None, **keys):
    """Return a rod with zero-flux boundaries, whose temperature is the time integral of `source`."""
    return build_problem(f"u_t = u_xx + {source}", ZERO_FLUX, DOMAIN, tables=tables or {}, **keys)


def load_lookup_table(tables, **keys):
    equations = build_forced_problem("f(t)", tables, **keys)._inverse_problem.get_system(0).equations
    (lookup_table,) = sympy.Tuple(*(equation.expression for equation in equations)).atoms(LookupTable)
    return lookup_table


def compute_breakpoints(source, tables=None, **keys):
    return build_forced_problem(source, tables, **keys)._inverse_problem.time.breakpoint_finder({})


@pytest.mark.parametrize(
    ("arguments", "values", "between", "expected"),
    [
        ([0, 0.5, 1], [1, 3, 2], "linear", [1, 2, 3, 2.5, 2]),
        ([1, 0.5, 0], [2, 3, 1], "linear", [1, 2, 3, 2.5, 2]),
        ([0.5, 1, 0], [3, 2, 1], "linear", [1, 2, 3, 2.5, 2]),
        ([0, 0.5, 0.7, 1], [1, 3, None, 2], "linear", [1, 2, 3, 2.5, 2]),
        ([0, 0.5, 0.5, 1], [1, 3, 7, 9], "linear", [1, 2, 7, 8, 9]),
        ([1, 0.5, 0.5, 0], [9, 7, 3, 1], "linear", [1, 2, 7, 8, 9]),
        ([0, 0.5], [1, 3], "hold", [1, 1, 3, 3, 3]),
        ([0], [4], "hold", [4, 4, 4, 4, 4]),
    ],
    ids=["linear", "descending", "shuffled", "a gap", "a jump", "a descending jump", "hold", "one row"],
)
def test_lookup_table_interpolates_between_rows(arguments, values, between, expected):
    assert load_lookup_table(build_tables(arguments, values, between=between)).evaluate(
        np.linspace(0, 1, 5)
    ) == pytest.approx(expected)


def test_lookup_table_accepts_formulas_of_columns_and_constants():
    tables = build_tables([0, 30, 60, 0], [1, 3, 2, -9], argument="s/hour", value="gain*y", where="y > 0")
    assert load_lookup_table(tables, define={"hour": 60, "gain": "hour/6"}).evaluate(
        np.array([0.25, 1])
    ) == pytest.approx([20, 20])


@pytest.mark.parametrize(
    ("source", "tables", "define", "exact_solution"),
    [
        ("f(t)", build_tables([0, 0.5, 0.5, 1], [0, 1, -1, -1]), {}, lambda t: np.where(t < 0.5, t**2, 0.75 - t)),
        (
            "twice",
            build_tables([0, 0.3], [1, 0], between="hold"),
            {"twice": "2*once", "once": "f(t)"},
            lambda t: 2 * np.minimum(t, 0.3),
        ),
        ("f(60*t + 5)", build_tables([0, 35], [1, 0], between="hold"), {}, lambda t: np.minimum(t, 0.5)),
        ("f(t^2)", build_tables([0, 0.25], [1, 0], between="hold"), {}, lambda t: np.minimum(t, 0.5)),
        (
            "f(t) + 1e-12*u^2",
            build_tables([0, 0.4, 0.4 + 1e-7, 0.4 + 2e-7, 1], [0, 0, 1e7, 0, 0]),
            {},
            lambda t: 1.0 * (t > 0.4),
        ),
        ("diff(f(t), t)", build_tables([0, 0.4, 1], [0, 2, -1]), {}, lambda t: np.interp(t, [0, 0.4, 1], [0, 2, -1])),
        ("where(t < 0.5, f(t), 0)", build_tables([0, 0.5], [1, 1]), {}, lambda t: np.minimum(t, 0.5)),
        ("exp(-(1e4*f(t))^2)*1e4/sqrt(pi)", build_tables([0, 1], [-0.4, 0.6]), {}, lambda t: 1.0 * (t > 0.4)),
        ("step(f(t) - 0.5)", build_tables([0, 1], [0, 2]), {}, lambda t: np.maximum(t - 0.25, 0)),
    ],
    ids=[
        "a jump",
        "through define",
        "other units",
        "a curved argument",
        "a spike",
        "its derivative",
        "guarded",
        "inside a pulse",
        "a threshold",
    ],
)
def test_tabulated_source_matches_exact_solution(source, tables, define, exact_solution):
    points = draw_random_points(DOMAIN)
    assert_error_within_sd(
        probpde.solve(build_forced_problem(source, tables, define=define)),
        points,
        exact_solution(points[:, 1]),
        reference_error=1e-7,
    )


def test_steady_initial_condition_uses_value_before_initial_jump():
    conditions = {"t = 0": "steady", "boundary": "u_x = 0"}
    loaded_problem = build_problem(
        "u_t = u_xx + f(t) - u", conditions, DOMAIN, tables=build_tables([0, 0, 1], [2, 5, 5])
    )
    points = draw_random_points(DOMAIN)
    assert_error_within_sd(probpde.solve(loaded_problem), points, 5 - 3 * np.exp(-points[:, 1]), reference_error=1e-8)


def test_steady_initial_condition_before_first_row_is_refused():
    conditions = {"t = 0": "steady", "boundary": "u = f(t)"}
    with pytest.raises(InputError, match="add an earlier row"):
        build_problem("u_t = u_xx", conditions, DOMAIN, tables=build_tables([0], [2], between="hold"))


def test_tabulated_initial_condition_must_cover_domain():
    with pytest.raises(InputError, match="outside its rows"):
        build_problem("u_t = u_xx", {**ZERO_FLUX, "t = 0": "u = f(x)"}, DOMAIN, tables=build_tables([0.1, 0.9], [1, 2]))


def test_piecewise_constant_conductivity_keeps_flux_continuous():
    tops = np.array([0, 0.23, 0.6])
    conductivities = np.array([1, 0.05, 4])
    tables = build_tables(tops, conductivities, between="hold")
    resistance = np.r_[0, np.cumsum(np.diff(np.r_[tops, 1]) / conductivities)]
    solution = probpde.solve(build_problem("diff(f(x)*u_x, x) = 0", "u = x", tables=tables))
    assert_error_within_sd(
        solution, SAMPLE_POINTS, np.interp(SAMPLE_POINTS, np.r_[tops, 1], resistance / resistance[-1])
    )


def test_tabulated_nonlinear_conductivity_matches_exact_solution():
    """The integral of the conductivity over u is linear in x."""
    solution = probpde.solve(
        build_problem("diff(f(u)*u_x, x) = 0", "u = x", tables=build_tables([-1, 0.5, 2], [1, 1, 4]))
    )
    u = np.linspace(0, 1, 20_001)
    assert_error_within_sd(
        solution,
        SAMPLE_POINTS,
        np.interp(1.25 * SAMPLE_POINTS, u + np.maximum(u - 0.5, 0) ** 2, u),
        reference_error=1e-8,
    )


def test_solution_outside_table_range_is_not_verified():
    with pytest.raises(UnresolvedError):
        probpde.solve(build_forced_problem("f(u)", build_tables([-1, 0.5], [1, 2])))


@pytest.mark.parametrize(
    ("source", "tables", "message"),
    [
        ("f(t)", build_tables([0, 0.9], [1, 2]), r"tables.f: .* called at 1, outside its rows \(0 to 0.9\)"),
        ("f(t)", build_tables([0.1, 0.9], [1, 2], between="hold"), "outside its rows"),
        ("f(3)", build_tables([0, 1], [1, 2]), "called at 3, outside"),
        ("f(x + 1)", build_tables([0, 1], [1, 2]), "outside its rows"),
        ("f(t)", build_tables([0, 0.5, 0.5, 0.5, 1], [1, 2, 3, 4, 5]), "row 4: .* a third time"),
        ("f(t)", build_tables([0, 1, 0, 1], [1, 2, 3, 4]), "row 3: .* Use `where` to keep one series"),
        ("f(t)", build_tables([0], [1]), "only one argument"),
        ("f(t)", build_tables([0, None, 1], [1, 2, 3]), "row 2: .* no s"),
        ("f(t)", build_tables([0, 1], [0, 2], value="log(y)"), "row 1: .* not a finite number"),
        ("f(t)", build_tables([0, 1], [1, 2], value="3"), "formula of the file's columns"),
        ("f(t)", build_tables([0, 1], [1, 2], value="z"), "no column 'z'"),
        ("f(t)", build_tables([0, 1], [1, 2], between="cubic"), "linear"),
        ("f", build_tables([0, 1], [1, 2]), r"f\("),
        ("f(x, t)", build_tables([0, 1], [1, 2]), "argument"),
        ("f(x)", build_tables(np.arange(99) / 99, np.arange(99), between="hold"), "98 jumps"),
    ],
)
def test_invalid_lookup_table_is_refused(source, tables, message):
    with pytest.raises(InputError, match=message):
        build_forced_problem(source, tables)


SORTED_ROWS = st.lists(st.tuples(st.integers(-50, 50), st.floats(-1e3, 1e3)), min_size=2, max_size=12).map(
    lambda pairs: np.transpose(sorted(pairs, key=lambda pair: pair[0])).astype(float)
)
FRACTIONS = st.floats(0, 1)


@given(SORTED_ROWS, FRACTIONS)
def test_linear_table_matches_numpy_interp(rows, fraction):
    arguments, first = np.unique(rows[0], return_index=True)
    values = rows[1, first]
    queries = np.r_[arguments, arguments[0] + fraction * np.ptp(arguments)]
    lookup_table = LookupTable.from_rows("f", arguments, values, zero_order_hold=False)
    np.testing.assert_allclose(lookup_table.evaluate(queries), np.interp(queries, arguments, values), atol=1e-9)
    assert np.isnan(lookup_table.evaluate(arguments[[0, -1]] + [-0.01, 0.01])).all()


@given(SORTED_ROWS, FRACTIONS, FRACTIONS, st.booleans())
def test_interval_bounds_contain_every_value_and_are_tight(rows, first_fraction, second_fraction, holds):
    lookup_table = LookupTable.from_rows("f", *rows, zero_order_hold=holds)
    arguments, _ = rows
    lower, upper = arguments[0] + np.sort([first_fraction, second_fraction]) * np.ptp(arguments)
    near = np.r_[lookup_table.knots, np.nextafter(lookup_table.knots, -np.inf), lower, upper]
    values = lookup_table.evaluate(near[(near >= lower) & (near <= upper)])
    assert np.ravel(lookup_table.compute_bounds(np.array([lower]), np.array([upper]))) == pytest.approx(
        [values.min(), values.max()], abs=1e-6
    )


def test_schedule_restarts_only_at_jumps_and_sharp_corners():
    tables = build_tables([0, 0.6, 1, 1.2, 1.4, 1.4, 2], [0, 0.1, 0, 4, 0, 5, 5])
    breakpoints = compute_breakpoints("step(t - 0.2) + abs(t - 0.4) + f(2*t) + delta(t - 0.9)", tables)
    assert breakpoints.jumps == pytest.approx([0.2, 0.4, 0.5, 0.6, 0.7, 0.9])
    assert all(np.abs(breakpoints.edges - time).min() < 1e-12 for time in (0, 0.3, 1))


def test_schedule_is_graded_before_short_interval():
    widths = np.diff(compute_breakpoints("f(t)", build_tables([0, 0.4, 0.4 + 1e-7, 1], [0, 1, 1.01, 0])).edges)
    assert (widths[:-1] <= 8 * widths[1:]).all()


def test_schedule_finds_every_jump_of_step_function():
    assert compute_breakpoints("step(sin(100*t))").jumps == pytest.approx(np.pi * np.arange(1, 32) / 100, abs=1e-12)


def test_schedule_is_refined_only_around_pulse():
    edges = compute_breakpoints("exp(-((t - 0.3137)/1e-8)^2)").edges
    assert np.sum(np.abs(edges - 0.3137) < 3e-8) >= 3
    assert len(edges) < 100


def read_seconds(source, **column):
    data = {"file": source, "columns": {"t": {"column": "when", **column}}, "at": {"x": 0.5}, "noise": 1}
    (data_block,) = build_problem(
        "u_t = u_xx", ZERO_FLUX, {"x": [0, 1], "t": [0, 1e8]}, data=data
    )._inverse_problem.data_blocks
    return data_block.observation.compute_points({})[:, 1].tolist()


def build_log(*cells):
    return {"when": list(cells), "u": [1.0] * len(cells)}


@pytest.mark.parametrize(
    ("cell", "date_format", "since"),
    [
        ("2024-03-01 06:30", None, "2024-02-28"),
        ("2024-03-01T06:30:00.000", None, "2024-02-28 00:00"),
        ("2024-03-01 06:30", None, date(2024, 2, 28)),
        ("01/03/2024 06:30", "%d/%m/%Y %H:%M", datetime(2024, 2, 28)),
        ("3/1/24 6:30 AM", "%m/%d/%y %I:%M %p", "2024-02-28"),
        ("2024-01-03 06:30:00", "%Y-%d-%m %H:%M:%S", "2024-02-28"),
        ("2024-03-01T06:30Z", None, "2024-02-28T00:00Z"),
        ("2024-03-01T08:30+02:00", None, "2024-02-27T19:00-05:00"),
        ("01.03.2024 07:30 +0100", "%d.%m.%Y %H:%M %z", "2024-02-28T00:00Z"),
        ("2024/3/1 6:30", None, "2024-02-28"),
        ("20240301T063000", None, "2024-02-28"),
        ("2024-03-01 06:30:00,0", None, "2024-02-28"),
        ("2024-03-01 06:30:00 UTC", None, "2024-02-28T01:00+01:00"),
        ("1 Mar 2024 06:30", None, "2024-02-28"),
        ("March 1, 2024 06:30", None, "2024-02-28"),
        ("01/03/2024 06:30 CET", "%d/%m/%Y %H:%M %Z", "2024-02-28"),
        ("2024 061 06:30", "%Y %j %H:%M", "2024-02-28"),
        ("54:30:00", None, "1900-01-01"),
        (timedelta(hours=54.5), None, "1900-01-01"),
    ],
)
def test_dates_are_converted_to_seconds(cell, date_format, since):
    assert read_seconds(build_log(cell), format=date_format, since=since) == [(48 + 6.5) * 3600]


@pytest.mark.parametrize("date_format", [None, "%d/%m/%Y %H:%M"])
def test_dates_in_workbooks_and_frames_need_no_format_and_ignore_one(date_format, tmp_path):
    """A user gives the format that the spreadsheet shows, though the cell holds no text."""
    timestamps = [datetime(2024, 3, 1), datetime(2024, 3, 1, 6, 30)]
    workbook = openpyxl.Workbook()
    for row in [("when", "u"), *((timestamp, 1.0) for timestamp in timestamps)]:
        workbook.active.append(row)
    workbook.save(tmp_path / "log.xlsx")
    frame = pd.DataFrame(build_log(*timestamps))
    for source in (tmp_path / "log.xlsx", frame, frame.set_index("when")):
        assert read_seconds(source, format=date_format, since="2024-03-01") == [0, 6.5 * 3600]


def test_partly_iso_date_column_is_refused():
    """A spreadsheet leaves that when it has read the days up to 12 as months."""
    with pytest.raises(InputError, match="row 1"):
        read_seconds(build_log(datetime(2024, 12, 3), "13/03/2024"), format="%d/%m/%Y", since="2024-01-01")


def test_zone_aware_frame_gives_elapsed_seconds_across_daylight_saving():
    timestamps = pd.to_datetime(["2024-03-31 01:00", "2024-03-31 04:00"]).tz_localize("Europe/Berlin")
    assert read_seconds(pd.DataFrame({"when": timestamps, "u": 1.0}), since=timestamps[0]) == [0, 7200]


@pytest.mark.parametrize(
    "text",
    [
        "when,u\n2024-03-01 00:10,1\n2024-03-01 00:20,2\n",
        "Logger 7\nwhen;u\nlocal;°C\n2024-03-01 00:10;1,5\n2024-03-01 00:20;2,5\n",
        "when,u\n2024-03-01 00:10,1\nlogger reset,\n2024-03-01 00:20,2\n",
    ],
)
def test_dates_are_read_from_delimited_text(text, tmp_path):
    (tmp_path / "log.csv").write_text(text, encoding="utf-8")
    assert read_seconds(tmp_path / "log.csv", since="2024-03-01") == [600, 1200]


@pytest.mark.parametrize(
    ("cell", "column", "message"),
    [
        ("01/03/2024", {"since": "2024-01-01"}, "row 1, column t: '01/03/2024' is not a date .* give its format"),
        ("13/03/2024", {"since": "2024-01-01", "format": "%m/%d/%Y"}, 'not a date of the format "%m/%d/%Y"'),
        ("01/03/2024", {"since": "2024-01-01", "format": "dd/mm/yyyy"}, "%d"),
        ("01/03/2024", {"format": "%d/%m/%Y"}, "say from when"),
        ("2024-03-01", {}, "since"),
        ("2024-03-01", {"since": "yesterday"}, "since"),
        ("2024-03-01T00:00Z", {"since": "2024-01-01"}, "both have a time zone, or neither"),
        ("2024-03-01T00:00", {"since": "2024-01-01T00:00Z"}, "both have a time zone, or neither"),
        ("06:30", {"since": "2024-03-01", "format": "%H:%M"}, "year"),
        ("2023-03-01", {"since": "2024-01-01"}, "outside"),
        ("01/03/2024", {"since": "2024-01-01"}, 'could come first.*"%d/%m/%Y" or format = "%m/%d/%Y"'),
        ("3/13/2024 6:30 PM", {"since": "2024-01-01"}, 'seems to be format = "%m/%d/%Y %I:%M %p"'),
        ("16/06/28", {"since": "2016-01-01"}, '"%d/%m/%y" or format = "%y/%m/%d"'),
        ("06:30", {"since": "1900-01-01"}, '"%H:%M" or format = "%M:%S"'),
        ("45352.25", {"since": "2024-03-01"}, re.escape('"(t - 45352)*86400"')),
        ("1709251300", {"since": "2024-03-01"}, '"t - 1709251200"'),
        ("2024-03-01 06.30", {"since": "2024-01-01"}, "not a date"),
        ("2024-02-30", {"since": "2024-01-01"}, "not a date"),
        ("now", {"since": "2024-01-01", "format": "%d/%m/%Y"}, "not a date"),
        ("01/03/2024", {"since": "2024-01-01", "format": "%d/%d/%Y"}, "cannot be used"),
        ("01/03/2024", {"since": "2024-01-01", "format": "%d/%Q/%Y"}, "cannot be used"),
    ],
)
def test_invalid_date_is_refused(cell, column, message):
    with pytest.raises(InputError, match=message):
        read_seconds(build_log(cell), **column)


def test_dates_are_read_from_space_aligned_text(tmp_path):
    (tmp_path / "log.txt").write_text("when              u\n2024-03-01 00:10  1\n2024-03-01 00:20  2\n")
    block = {"file": tmp_path / "log.txt", "columns": {"t": {"column": "when", "since": "2024-03-01"}}, "at": {"x": 0}}
    conditions = {"t = 0": "u = 0", "boundary": "u = 1"}
    loaded_problem = build_problem("u_t = u_xx", conditions, {"x": [0, 1], "t": [0, 2000]}, data=[block | {"noise": 1}])
    assert loaded_problem._inverse_problem.data_blocks[0].observation.compute_points({})[:, 1].tolist() == [600, 1200]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("when,Time,u\n2024-03-01,00:10,1\n2024-03-01,24:00,2\n", {}),
        ("Uhrzeit;u;when\n00:10:00;1;01.03.2024\n00:00:00;2;02.03.2024\n", {"format": "%d.%m.%Y"}),
        ("when,at,u\n3/1/24,12:10 AM,1\n3/2/24,12:00 AM,2\n", {"format": "%m/%d/%y %I:%M %p"}),
        ("when,Godzina,u\n2024-03-01,00:10,1\n2024-03-02,00:00,2\n", {}),
        ("when time u\n2024-03-01 00:10 1\n2024-03-02 00:00 2\n", {}),
        ("when u\n2024-03-01 00:10 1\n2024-03-02 00:00 2\n", {}),
        ("when  v  u  Air temp\n2024-03-01 00:10  5  1  9\n2024-03-02 00:00  6  2  9\n", {}),
        ("when,u\n01/03/2024 00:10,1\n02/03/2024,2\n", {"format": "%d/%m/%Y %H:%M"}),
        ("when,u\n2024-03-01 00:10:00,1\n2024-03-02 00:00:00,2\n", {}),
    ],
)
def test_time_of_day_is_added_to_date(text, column, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    block = {"file": tmp_path / "log.csv", "columns": {"x": {"column": "when", "since": "2024-03-01", **column}}}
    (data_block,) = build_problem(
        "u_xx = 0", domain={"x": [0, 1e5]}, data=block | {"noise": 1}
    )._inverse_problem.data_blocks
    assert (data_block.observation.compute_points({})[:, 0].tolist(), data_block.values.tolist()) == (
        [600, 86400],
        [1, 2],
    )


def test_ambiguous_time_column_is_resolved_by_naming_it():
    def read_time(times, **columns):
        rows = {"day": ["2024-03-01"], **times, "u": [1]}
        block = {"file": rows, "columns": {"x": {"column": "day", "since": "2024-03-01"}, **columns}, "noise": 1}
        return (
            build_problem("u_xx = 0", domain={"x": [0, 1e5]}, data=block)
            ._inverse_problem.data_blocks[0]
            .observation.compute_points({})
            .item()
        )

    both = {"start time": ["01:00"], "end time": ["02:00"]}
    with pytest.raises(InputError, match="unused = 3"):
        read_time(both)
    with pytest.raises(InputError, match="'0630' is not a time"):
        read_time({"time": ["0630"]})
    assert [read_time(both, unused=2), read_time(both, unused=3), read_time({"time": ["0630"]}, unused=2)] == [
        7200,
        3600,
        0,
    ]


def test_named_time_column_is_not_added_twice():
    columns = {"day": {"column": "date", "since": "2024-03-01"}}
    columns["clock"] = {"column": "time", "format": "%H:%M", "since": "1900-01-01"}
    block = {"file": {"date": ["2024-03-02"], "time": ["00:10"], "u": [1]}, "columns": columns, "noise": 1}
    loaded_problem = build_problem("u_xx = 0", domain={"x": [0, 1e5]}, data=block | {"at": {"x": "day + clock"}})
    assert loaded_problem._inverse_problem.data_blocks[0].observation.compute_points({}).tolist() == [[87000]]


def test_column_numbers_after_timestamp_are_resolved_or_refused(tmp_path):
    def read_row(line, position):
        (tmp_path / "log.txt").write_text(line)
        block = {"file": tmp_path / "log.txt", "columns": {"x": {"column": 1, "since": "2024-03-01"}, "u": position}}
        (data_block,) = build_problem(
            "u_xx = 0", domain={"x": [0, 1e5]}, data=block | {"noise": 1}
        )._inverse_problem.data_blocks
        return data_block.observation.compute_points({}).item(), data_block.values.item()

    assert read_row("2024-03-01 00:10 5 6", 3) == read_row("2024-03-01 00:10   5   6", 2) == (600, 5)
    with pytest.raises(InputError, match="one column or as two"):
        read_row("2024-03-01 00:10   5   6", 3)


def test_change_of_zone_abbreviation_is_refused():
    with pytest.raises(InputError, match="row 2"):
        read_seconds(
            build_log("31.03.2024 01:00 CET", "31.03.2024 03:00 CEST"), format="%d.%m.%Y %H:%M %Z", since="2024-03-01"
        )


@given(
    st.lists(st.datetimes(datetime(2024, 1, 1), datetime(2026, 1, 1)), min_size=1, max_size=5),
    st.sampled_from(["%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p", "%y%m%d%H%M%S", "%d %b %Y, %H.%M.%S.%f", "%F %T"]),
)
def test_dates_agree_with_strptime(timestamps, date_format):
    date_format = date_format.replace("%F %T", "%Y-%m-%d %H:%M:%S")
    cells = [timestamp.strftime(date_format) for timestamp in timestamps]
    expected = [(datetime.strptime(cell, date_format) - datetime(2024, 1, 1)).total_seconds() for cell in cells]
    assert read_seconds(build_log(*cells), format=date_format, since="2024-01-01") == expected
