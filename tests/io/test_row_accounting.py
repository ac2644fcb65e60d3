"""Duplicate rows, gaps in lookup tables, and the row counts that `check` prints."""

import numpy as np
import pytest
from helpers import build_problem
from hypothesis import given, settings
from hypothesis import strategies as st
from test_logger_times import CONDITIONS, DAY, HOUR, assert_refused, read_times

from probpde import InputError


@settings(max_examples=30)
@given(overlap=st.integers(3, 30), order=st.sampled_from([1, -1]), seed=st.integers(0, 1000))
def test_overlapping_downloads_are_refused_dropped_or_kept(overlap, order, seed):
    rows = np.r_[0:30, 30 - overlap : 50][::order]
    columns = {"t": 60.0 * rows, "u": np.random.default_rng(seed).normal(size=50).round(1)[rows]}
    assert_refused(columns, None, rf'row \d+: this repeats row \d+, and {overlap} rows .* duplicates = "drop"')
    assert sorted(read_times(columns, duplicates="drop")) == list(range(0, 3000, 60))
    assert len(read_times(columns, duplicates="keep")) == 50 + overlap


@pytest.mark.parametrize("layout", ["sorted", "renumbered", "replicates"])
def test_overlap_is_found_in_a_table_that_was_rearranged(layout):
    times = np.repeat(np.arange(90.0), 2 if layout == "replicates" else 1)
    rows = np.r_[0 : 2 * len(times) // 3, len(times) // 3 : len(times)]
    rows = np.sort(rows) if layout == "sorted" else rows
    columns = {"t": times[rows], "u": np.random.default_rng(0).random(len(times))[rows]}
    if layout == "renumbered":
        columns["record"] = np.arange(len(rows))
    assert_refused(columns, None, "downloads overlap")
    assert read_times(columns, duplicates="drop") == times.tolist()


def test_replicates_that_agree_in_part_are_kept():
    times = np.arange(40.0)
    breakthrough = np.clip((times - 15) / 10, 0, 1)
    columns = {"t": np.tile(times, 2), "u": np.r_[breakthrough, breakthrough + 0.01 * (times == 20)]}
    assert len(read_times(columns)) == 80
    labelled = {"t": [1, 2, 3] * 2, "u": [5, 6, 7] * 2, "flask": list("AAABBB")}
    assert len(read_times(labelled)) == len(read_times(labelled, duplicates="drop")) == 6
    assert len(read_times({"t": [1, 1, 2, 2, 3, 3], "u": [5, 5, 6, 6, 7, 7]})) == 6


def load_forcing(times, values, end=None, **keys):
    table = {"file": {"s": times, "y": values}, "argument": "s", "value": "y", **keys}
    domain = {"x": [0, 1], "t": [0, end or max(times)]}
    return build_problem("u_t = u_xx + f(t)", CONDITIONS, domain, tables={"f": table})


def compute_temperature(times):
    return 285 + 4 * np.sin(2 * np.pi * np.asarray(times) / DAY)


@pytest.mark.parametrize("spacing", [900, HOUR])
@pytest.mark.parametrize("between", ["linear", "hold"])
def test_long_gap_is_refused_only_where_the_table_is_called(spacing, between):
    times = np.arange(0, 3 * DAY, spacing)
    is_gap = (times > 25 * HOUR) & (times < 35 * HOUR)
    absent = times[~is_gap], compute_temperature(times[~is_gap])
    empty = times, np.where(is_gap, np.nan, compute_temperature(times))
    for rows in (absent, empty):
        with pytest.raises(InputError, match=r"tables.f: .*row \d+: .* gap from 90000 to 126000.*max_gap = 36000"):
            load_forcing(*rows, between=between)
    used = f"{np.sum(~is_gap)} used"
    assert used in repr(load_forcing(*empty, between=between, max_gap=36000))
    assert used in repr(load_forcing(*empty, between=between, end=DAY))


def test_stated_max_gap_applies_to_any_table():
    with pytest.raises(InputError, match="row 2: there is a gap from 1 to 4, over max_gap = 2"):
        load_forcing([0, 1, 4], [1, 1, 1], max_gap=2)


TWO_PARTS = np.r_[0:30, 300:330]
UNEVEN_TABLES = {
    "schedule": ([0, 1, 2, 500, 501, 2000], [0, 5, 5, 9, 0, 3]),
    "logarithmic": (np.r_[0, np.geomspace(0.1, 1e7, 24)], np.sqrt(np.arange(25))),
    "logarithmic after each step": (np.ravel(3.0 ** np.arange(8) + [[-1], [2200], [4400]]), np.arange(24) % 8),
    "slower logging": (np.r_[0:60, 60:3600:60, 3600:36000:3600], np.sin(np.arange(128))),
    "irregular": (np.r_[0, np.cumsum(np.random.default_rng(0).exponential(size=200))], np.sin(np.arange(201))),
    "constant": (TWO_PARTS, np.ones(60)),
    "constant with noise": (TWO_PARTS, np.random.default_rng(0).normal(10, 0.01, 60)),
    "straight line": (np.r_[0:100, 130:200], np.r_[0:100, 130:200]),
    "two pulses": (TWO_PARTS, np.tile(np.r_[0:15, 14:-1:-1], 2)),
    "extended by a last row": (np.r_[0:30, 1e6], np.sin(np.arange(31))),
}


@pytest.mark.parametrize("name", UNEVEN_TABLES)
def test_uneven_spacing_is_not_a_gap(name):
    times, values = UNEVEN_TABLES[name]
    assert f"{len(times)} rows read, {len(times)} used" in repr(load_forcing(times, values))


def test_lookup_table_counts_an_overlap_once():
    rows = np.r_[0:30, 20:40]
    assert "50 rows read, 40 used\n      left out: 10 duplicates" in repr(load_forcing(rows, np.sin(rows)))


def test_check_reports_every_row_as_used_or_left_out(tmp_path):
    rows = ["t,x,u", "s,m,K", "0,0,1", "0,1,2", "# moved", "10,0,NA", "20,0,-999", "30,0,3", "30,0,3", "35,1,4"]
    (tmp_path / "log.csv").write_text("\n".join([*rows, "40,0.5,5", "END OF DATA"]))
    block = {"file": tmp_path / "log.csv", "where": "x != 0.5", "missing": [-999], "duplicates": "drop", "noise": 1}
    loaded_problem = build_problem("u_t = u_xx", CONDITIONS, {"x": [0, 1], "t": [0, 50]}, data=block)
    assert repr(loaded_problem).splitlines()[-3:] == [
        "  data[1]: log.csv: 11 rows read, 4 used",
        "      left out: 1 units or repeated headers, 1 comments, 1 notes below the data, 1 excluded by `where`, "
        "1 without a value, 1 with a missing-value code, 1 duplicates",
        "      t: first 0, last 35, median spacing 32.5",
    ]
