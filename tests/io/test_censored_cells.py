"""Cells such as <10 are censored measurements, in every table format."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import build_problem

import probpde
from probpde import InputError

EXPECTED = ([0.5, 1.5, 9999], [-1, 0, 1])


def build_table_problem(file, **keys):
    return build_problem("u_xx = s", parameters={"s": "Normal(0, 1)"}, data={"file": file, "noise": 1, **keys})


def get_measurements(problem):
    inverse_problem = problem._inverse_problem
    return inverse_problem.data_blocks[0].values.tolist(), inverse_problem.censoring.tolist()


def read_cells(cells, **keys):
    return get_measurements(build_table_problem({"x": np.linspace(0.1, 0.9, len(cells)), "u": cells}, **keys))


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("x,u\n0.2,<0.5\n0.4,1.5\n0.6,>9999\n", {}),
        ('x,u\nm,mg/L\n0.2,< 5E-1\n0.4,1.5\n0.6,">= 9,999.0"\n', {}),
        ("x;u\n0,2;≤0,5\n0,4;1,5\n0,6;≥9999\n", {}),
        ("x\tu\n0.2\tND (<0.5)\n0.4\t1.5\n0.6\t＞9999\n", {}),
        ("u,x\n0.5 U,0.2\n1.5,0.4\n>9999,0.6\n", {}),
        ("x u\n0.2 < 0.5\n0.4 1.5\n0.6 > 9999\n", {}),
        ("x     u\n0,2   <0,5\n0,4   1,5\n0,6   >9999\n", {}),
        ("0.2,<0.5\n0.4,1.5\n0.6,>9999\n", {"columns": {"x": 1, "u": 2}}),
    ],
)
def test_limits_are_read_in_every_dialect(tmp_path, text, keys):
    (tmp_path / "table.txt").write_text(text, encoding="utf-8")
    assert get_measurements(build_table_problem(tmp_path / "table.txt", **keys)) == EXPECTED


def test_workbook_limits_are_read_from_text_and_from_number_formats(tmp_path):
    book = openpyxl.Workbook()
    for row in [["x", "u"], [0.2, 0.5], [0.4, 1.5], [0.6, ">9999"]]:
        book.active.append(row)
    book.active["B2"].number_format = '"<"0.00'
    book.active["B3"].number_format = '[<0.1]"<0.1";0.00'
    book.save(tmp_path / "table.xlsx")
    assert get_measurements(build_table_problem(tmp_path / "table.xlsx")) == EXPECTED


def test_frame_limits_survive_the_archive(tmp_path):
    problem = build_table_problem(pd.DataFrame({"x": [0.2, 0.3, 0.4, 0.6], "u": ["<0.5", None, 1.5, ">9999"]}))
    (tmp_path / "inputs.zip").write_bytes(problem._inputs.encode_archive())
    assert get_measurements(problem) == get_measurements(probpde.load(tmp_path / "inputs.zip")) == EXPECTED
    assert "2 censored" in repr(problem)


def test_side_follows_the_direction_of_value():
    assert read_cells(["<1", 2, ">4"], value="10 - u") == ([9, 8, 6], [1, 0, -1])
    assert read_cells(["<1", 2], value="log(u)")[1] == [-1, 0]


def test_where_and_missing_apply_to_limits():
    assert read_cells(["<1", 1, 2], where="u >= 1") == ([1, 2], [0, 0])
    assert read_cells(["<1", "<5", 5, 2], missing=["<1", 5]) == ([5, 2], [-1, 0])


@pytest.mark.parametrize(
    ("cells", "keys", "message"),
    [
        (["<LOD", 2], {}, "write the limit, as in <0.5"),
        (["1 U", "2 U"], {}, "put the unit 'U' in the header"),
        (["<0", 2], {"value": "sqrt(u)"}, "row 1: `value` is undefined beyond the limit"),
        (["<1", 2], {"covariance": np.eye(2), "noise": None}, "row 1: a censored measurement needs noise that is"),
        (["<1", 2], {"at": {"x": "u/10"}}, "a limit is allowed only in the measured column"),
        ([1, 2], {"distribution": "StudentT(0.5)"}, "degrees of freedom must be between 1 and"),
        ([1, 2], {"distribution": "Laplace"}, 'write "auto", "normal" or "StudentT'),
    ],
)
def test_invalid_limit_or_distribution_is_an_input_error(cells, keys, message):
    with pytest.raises(InputError, match=message):
        read_cells(cells, **keys)


def test_two_limits_in_one_value_are_an_input_error():
    with pytest.raises(InputError, match="only one cell of a row may be censored"):
        build_table_problem({"x": [0.2, 0.4], "a": ["<1", 2], "b": ["<1", 3]}, value="a - b")
