"""Misspelt labels and missing-value codes are refused, and measurements that resemble them are not."""

import numpy as np
import pytest
from helpers import build_problem
from hypothesis import given
from hypothesis import strategies as st
from test_tables import read_rows

import probpde
from probpde import InputError


@pytest.mark.parametrize("variant", ["North", "north.", "ｎorth"])
def test_nearly_matching_label_is_refused(variant):
    rows = {"x": [0.1, 0.2, 0.3], "u": [1, 2, 3], "side": ["north", variant, "south"]}
    with pytest.raises(InputError, match=r"row 2: side is .*nearly 'north'"):
        read_rows(rows, where="side = 'north'")
    assert read_rows(rows, where=f"side = 'north' or side = '{variant}'")[0] == [[0.1, 1], [0.2, 2]]
    assert read_rows(rows, where=f"side = 'north' and side != '{variant}'")[0] == [[0.1, 1]]


def build_rows(values):
    return {"x": np.linspace(0, 1, len(values)), "u": values}


@pytest.mark.parametrize(
    ("code", "lower", "upper"),
    [
        (-9999, 1, 4),
        (-999, 280, 290),
        (-999, 0, 50_000),
        (-99.9, -20, 35),
        (-99, 7, 17),
        (99.99, 7, 17),
        (999.9, 280, 290),
        (-999.25, 30, 150),
        (-32768, -3000, 3000),
        (65535, 100, 4000),
        (-127, 18, 25),
        (-8888, -5, 5),
        (9.9e37, 0, 1),
        (-3.4028235e38, 0, 1),
    ],
)
def test_missing_value_code_is_refused_until_it_is_listed(code, lower, upper):
    values = np.linspace(lower, upper, 30)
    rows = build_rows(np.insert(values, 1, code))
    for keys in ({}, {"where": "u < 1e39"}, {"missing": ["ERR"]}):
        with pytest.raises(InputError, match=r"row 2: u is .* missing = \[") as refusal:
            read_rows(rows, **keys)
    suggested = float(str(refusal.value).partition("missing = [")[2].partition("]")[0])
    points, left_out = read_rows(rows, missing=[suggested])
    assert (np.array(points)[:, 1].tolist(), left_out) == (values.tolist(), 1)
    assert len(read_rows(rows, missing=[])[0]) == 31
    assert len(read_rows(rows, where="abs(x - 1/30) > 0.01")[0]) == 30


def test_column_of_only_missing_value_codes_is_refused():
    with pytest.raises(InputError, match=r"row 1: u is -7999"):
        read_rows(build_rows([-7999] * 5))


def test_code_in_float32_or_in_a_covariate_is_found():
    rows = build_rows(np.array([1, -99.9, 3, 4], dtype="float32"))
    assert read_rows(rows, missing=[-99.9])[1] == 1
    with pytest.raises(InputError, match=r"missing = \[-99.9\]"):
        read_rows(rows)
    with pytest.raises(InputError, match="row 3: air is -999"):
        read_rows(build_rows([1, 2, 3, 4]) | {"air": [20, 21, -999, 22]}, observe="u - air", value="u")


@pytest.mark.parametrize(
    "values",
    [
        [990, 999, 1010, 1013],
        [1012, 1013, 999, 1014, 1013],
        [100, 100, 99, 100, 101],
        [0, 0, 99, 0, 0],
        [1, 3, 10, 30, 99],
        [999, 370, 135, 50, 18],
        [-10, -40, -70, -99],
        [60, 75, 88, 99.9, 99.9],
        [1e18, 1e19, 3e19, 1e20, 4e20],
        [2e24, 3e24, 0, 0, 0, 1e24],
    ],
)
def test_measurement_that_resembles_a_code_is_kept(values):
    assert np.array(read_rows(build_rows(values))[0])[:, 1].tolist() == values


@given(st.sampled_from([99, -99, 999, 999.9]), st.floats(0.001, 1), st.integers(0, 1000))
def test_rounded_values_around_a_code_are_kept(centre, relative_sd, seed):
    values = np.round(np.random.default_rng(seed).normal(centre, relative_sd * abs(centre), 20), 1)
    assert len(read_rows(build_rows(np.r_[centre, values]))[0]) == 21


def test_missing_value_texts_are_left_out_but_labels_and_coordinates_are_not():
    rows = build_rows(["1", "NA", "NAN", "NaN", "ERR", "0", "2"]) | {"site": ["NA"] * 7}
    assert read_rows(rows, missing=["ERR", 0], where="site = 'NA'") == ([[0, 1], [1, 2]], 5)
    with pytest.raises(InputError, match="row 2: there is a measurement but no sd"):
        read_rows(build_rows([1, 2, 3]) | {"sd": [0.1, 999, 0.2]}, noise="sd", missing=[999])


def test_spreadsheet_error_in_a_label_does_not_drop_its_row():
    rows = build_rows([1, 2]) | {"well": ["A", "#N/A"]}
    with pytest.raises(InputError, match="row 2, column well: '#N/A' is a spreadsheet error"):
        read_rows(rows, where="well = 'A'")
    assert read_rows(rows, where="well = 'A'", missing=["#N/A"])[0] == [[0, 1]]


@pytest.mark.parametrize("keys", [{"at": {"x": "normal(x)"}}, {"value": "u + normal(x)"}, {"noise": "normal(x)"}])
def test_normal_is_refused_outside_observe(keys):
    with pytest.raises(InputError, match="only in `observe`"):
        read_rows({"x": [0.5], "u": [1]}, **keys)


@pytest.mark.parametrize(("text", "message"), [("x\tn\n1,234\t1\n", "fourth digit"), ("y\n1\n", "Rename one$")])
def test_points_file_error_suggests_no_block_keys(tmp_path, text, message):
    (tmp_path / "points.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        build_problem("u_xx = 1").read_points(tmp_path / "points.csv")


def test_problem_file_with_typographic_characters_is_loaded(tmp_path):
    text = "fields = [“κ”]\r\nequations = [“κ_xx = –2 × x”]\r\ndomain.x = [0, 1]\r\nconditions.boundary = “κ = 0”"
    (tmp_path / "rod.toml").write_bytes(text.encode("utf-16"))
    assert probpde.solve(probpde.load(tmp_path / "rod.toml")).mean([0.5]) == pytest.approx(0.125, abs=1e-4)
