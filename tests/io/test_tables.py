"""Delimited text and DataFrames give the same rows in every dialect, or one error message."""

import contextlib
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import build_problem
from hypothesis import given, settings
from hypothesis import strategies as st

from probpde import InputError
from probpde.io.tables.reader import ColumnRequest, open_table, read_raw_sheets
from probpde.model.schema import ColumnSpec

ROWS = [[0.25, 1.5], [0.5, -2.25], [0.75, 1200.0]]


def read_rows(file, define=None, **keys):
    """Return the rows [x, u] of a data block with these `keys`, and the number of rows left out."""
    (block,) = build_problem(
        "u_xx = 1", data={"file": file, "noise": 1, **keys}, define=define or {}
    )._inverse_problem.data_blocks
    return np.column_stack([block.observation.compute_points({}), block.values]).tolist(), block.left_out_count


@pytest.fixture
def write_csv(tmp_path):
    def write_text(text, encoding="utf-8"):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return tmp_path / "table.csv"

    return write_text


DIALECTS = {
    "plain": "x,u\n0.25,1.5\n0.5,-2.25\n0.75,1200\n",
    "semicolons": "x;u;Gerät\r\n0,25;1,5;Fühler\r\n0,5;-2,25;Fühler\r\n0,75;1.200,0;Fühler\r\n",
    "tabs": "u\tx\n1.5\t.25\n-2.25\t.5\n1.2E3\t.75",
    "aligned": "   x      u\n0.25    1.5\n0.50  -2.25\n0.75   1200\n",
    "aligned with units": "x (m)   u (°C)\n0,25    1,5\n0,50  -2,25\n0,75   1200\n",
    "titles": "Run 3, Monday\n\n X , U \n0.25, 1.5\n\n0.5, -2.25\n,\n0.75, 1200\n",
    "comments": "# columns: x, u\n# x,u\nx,u\n0.25,1.5\n# 0.3,9\n0.5,-2.25\n0.75,1200\n",
    "numpy header": "# x u\n0.25 1.5\n0.5 -2.25\n0.75 1200\n",
    "quoted": '"x [m]","u [K]"\r"0.25","1.5"\r"0.5","-2.25"\r"0.75","1,200.0"\r',
    "units row": "x,u\nm,°C\n0.25,1.5\n0.5,-2.25\n0.75,1200\n",
    "labels": "id,x,u,\n#1,0.25,1.5,\n#2,0.5,-2.25,\n#3,0.75,1200,\n",
    "some labels": "id,x,u\n#1,0.25,1.5\nref,0.5,-2.25\n#ref,0.6,7\n#3,0.75,1200\n",
    "labels that start with # and a digit": "id,x,u\n#2A,0.25,1.5\nTC1,0.5,-2.25\n#2 b,0.75,1200\n",
    "rows that are commented out": "id,x,u\nS1,0.25,1.5\n#S2,0.3,9\nA,0.5,-2.25\n#B,0.6,7\n% C,0.7,8\nS3,0.75,1200\n",
    "a numbered row that is commented out": "n,x,u\n1,0.25,1.5\n#2,0.3,9\n3,0.5,-2.25\n4,0.75,1200\n",
    "comsol in time": "% Model: rod.mph\n% x      u (K) @ t=60\n0.25   1.5\n0.5    -2.25\n0.75   1200\n",
    "comsol sweep": "% x  v (m) @ 2: t=60, k=1 u (K) @ 2: t=60, k=1\n0.25  7  1.5\n0.5  7  -2.25\n0.75  7  1200\n",
    "comsol csv": "% Model,rod.mph\n% Nodes,3\n% X,u (K) @ t=60\n0.25,1.5\n0.5,-2.25\n0.75,1200\n",
    "a space after commas": "x, u, n\n0.25, 1.5, 1.125\n0.5, -2.25, 1.125\n0.75, 1200, 1.125\n",
    "commas and tabs": "x,\tu\n0.25,\t1.5\n0.5,\t-2.25\n0.75,\t1200\n",
    "runs of tabs": "x\t\tu\n0.25\t\t1.5\n0.50000000\t-2.25\n0.75\t\t1200\n",
    "an index and an empty column": "\tx\tu\tnote\tn\n0\t0.25\t1.5\t\t7\n1\t0.5\t-2.25\t\t7\n2\t0.75\t1200\t\t7\n",
    "a tab in the header only": "x\tu\n0.25  1.5\n0.5  -2.25\n0.75  1200\n",
    "commas in the header only": "# x (m), u (m)\n0.25 1.5\n0.5 -2.25\n0.75 1200\n",
    "commas in a header's units": "x (m, from top)  u\n0,25  1,5\n0,5  -2,25\n0,75  1200\n",
    "a semicolon in a header": "a;b,x,u\n1,0.25,1.5\n2,0.5,-2.25\n3,0.75,1200\n",
    "a title that names the columns": "u vs x\nx n u\n0.25 7 1.5\n0.5 8 -2.25\n0.75 9 1200\n",
    "excel's hint": "sep=;\nx;u\n0,25;1,5\n0,5;-2,25\n0,75;1200\n",
    "units with digits": "x,u\n1/m,W m-2\n0.25,1.5\n0.5,-2.25\n0.75,1200\n",
    "units after a slash": "x / mm;U/°C\n0,25;1,5\n0,5;-2,25\n0,75;1200\n",
    "a header on two lines": '"x\n(m)","u\n(K)"\n0.25,1.5\n0.5,-2.25\n0.75,1200\n',
    "a note on two lines": 'x,u,note\n0.25,1.5,"wet,\ncold"\n0.5,-2.25\n0.75,1200,\n',
    "a lone quote in a comment": '# pipe,"2 inch\nx,u\n0.25,1.5\n0.5,-2.25\n0.75,1200\n',
    "campbell": '"TOA5","CR1000","1234"\n"x","u"\n"m","W/m^2"\n"","Avg"\n0.25,1.5\n0.5,-2.25\n0.75,1200\n',
    "usgs": "# x  place\n# u  level\nsite\tx\tu\n5s\t14n\t14n\nA\t0.25\t1.5\nA\t0.5\t-2.25\nA\t0.75\t1200\n",
    "diver": "Serial =12\n[Data]\n3\nx   u\n0.25  1.5\n0.5  -2.25\n0.75  1200\nEND OF DATA FILE\n",
    "comsol": "% Model: rod.mph\n% Nodes: 3\n% x      u (K)\n0.25   1.5\n0.5    -2.25\n0.75   1200\n",
    "markdown": "```\n| x | u |\n|---|--:|\n| 0.25 | 1.5 |\n| 0.5 | -2.25 |\n| 0.75 | 1200 |\n```\n",
    "rules": "x     u\n----------\n0.25  1.5\n0.5  -2.25\n0.75  1200\n==========\n",
    "labels with spaces": "Well name  x     u\nOld mill   0.25  1.5\nP3         0.5   -2.25\nP 4        0.75  1200\n",
    "quoted labels with spaces": '"n" "x" "u"\n"a b" 0.25 1.5\n"c" 0.5 -2.25\n"d" 0.75 1200\n',
    "trailing comments": "x u\n0.25 1.5  # wet\n0.5 -2.25\n0.75 1200 # 2 tries\n",
    "a repeated header": "x,u\n0.25,1.5\nx,u\n0.5,-2.25\n0.75,1200\n",
    "joined files": "Serial,12\nx,u\nm,K\n0.25,1.5\nSerial,12\nx,u\nm,K\n0.5,-2.25\n0.75,1200\n",
    "a footer": "u,x\n1.5,0.25\n-2.25,0.5\n1200,0.75\n\nExported 2024-03-01 by logger 7\n\x1a",
    "separators after the rows only": "x;u\n0,25;1,5;\n0,5;-2,25;\n0,75;1200;\n;;\n",
    "fortran": " x u\n 2.5D-01 1.5d0\n 0.5D+00 -2.25D+00\n 7.5E-01 1.2D+3\n",
    "typeset": "x\tu\n0,25\xa0\t+1,5\n0,5\t–2,25\n0,75\t1\xa0200\n",
    "typeset and aligned": "x\xa0\xa0u\n0.25\xa0\xa01.5\n0.5  -2.25\n0.75  1\xa0200\n",
    "swiss": "x;u\n0.25;1.5\n0.5;-2.25\n0.75;1’200\n",
    "padding": "x,u,note\n0.25,1.5,a long remark\n0.5,-2.25,\n0.75,1200\0\0\0\0\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_reader_gives_same_rows_for_every_dialect(write_csv, dialect, encoding):
    assert read_rows(write_csv(DIALECTS[dialect], encoding)) == (ROWS, 0)


@pytest.mark.parametrize(
    "preamble",
    ["", "# time head\n", "Well 3\nplace level\n", "Serial 12\nEvery 60\nplace level\n", "Run 3, Monday\n3\n"],
)
def test_numbered_columns_are_read_below_any_preamble(write_csv, preamble):
    assert read_rows(write_csv(preamble + "0.25 1.5\n0.5 -2.25\n0.75 1200\n"), columns={"x": 1, "u": 2}) == (ROWS, 0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,25 100,5\n0,5 101,25\n", ([[0.25, 100.5], [0.5, 101.25]], 0)),
        ("0,25;100,5\n0,5;101,25\n", ([[0.25, 100.5], [0.5, 101.25]], 0)),
        ("0,5\n1,6\n", ([[0, 5], [1, 6]], 0)),
        ("0.25,\n0.5,2\n0.75,3\n", ([[0.5, 2], [0.75, 3]], 1)),
        ("0.25,1\n0.5,2,wet\n0.75,3,wet\n", ([[0.25, 1], [0.5, 2], [0.75, 3]], 0)),
        ("0.25,1\n# reset\n0.5,2\n", ([[0.25, 1], [0.5, 2]], 0)),
    ],
)
def test_numbered_columns_keep_every_data_row(write_csv, text, expected):
    assert read_rows(write_csv(text), columns={"x": 1, "u": 2}) == expected


def test_hash_labels_in_the_first_rows_are_data_without_a_header(write_csv):
    file = write_csv("#2A,0.25,1.5\n#3,0.5,-2.25\nTC1,0.75,1200\n")
    assert read_rows(file, columns={"x": 2, "u": 3}) == (ROWS, 0)


def test_commented_row_is_recognised_by_a_label_far_below(write_csv):
    file = write_csv("id,x,u\ntop,0,1\n#deep,0.5,9\n" + "top,0,1\n" * 1000 + "deep,0.5,2\n")
    assert read_rows(file, where="id = 'deep'") == ([[0.5, 2]], 0)


def test_nullable_columns_of_a_frame_are_read():
    columns = {"x": [0.25, 0.3, 0.5, 0.75], "u": [1.5, None, -2.25, 1200], "ok": [True, None, True, True]}
    assert read_rows(pd.DataFrame(columns).convert_dtypes(), where="ok > 0") == (ROWS, 1)


def test_invalid_cell_in_first_rows_is_not_skipped_as_title(write_csv):
    with pytest.raises(InputError, match=r"row 1, column u: '~0\.05'"):
        read_rows(write_csv("0.25,~0.05\n0.3,~0.05\n0.5,2\n"), columns={"x": 1, "u": 2})


@pytest.mark.parametrize("header", [",10,20", "depth,10,20", "0,1,2"])
def test_numeric_header_is_not_read_as_data(write_csv, header):
    file = write_csv(f"{header}\n0.1,1,2\n0.2,3,4\n")
    with pytest.raises(InputError, match="could be a header or data"):
        read_rows(file, columns={"u": 3}, at={"x": 0})
    assert read_rows(file, columns={"u": header.split(",")[2]}, at={"x": 0})[0] == [[0, 2], [0, 4]]


@pytest.mark.parametrize("text", ["u\n1\nbroken\n", "id  u\na  1\nbb  broken\n", "id,u\na,dry\nb,1\n"])
def test_text_in_only_column_is_not_skipped_as_unit_or_note(write_csv, text):
    with pytest.raises(InputError, match="not a number"):
        read_rows(write_csv(text), at={"x": 0})


def test_single_numbered_column_with_comma_requires_decimal_key(write_csv):
    file = write_csv("1,5\n2,25\n")
    keys = {"columns": {"u": 1}, "at": {"x": 0}}
    with pytest.raises(InputError, match='decimal = ","'):
        read_rows(file, **keys)
    assert read_rows(file, decimal=",", **keys)[0] == [[0, 1.5], [0, 2.25]]
    assert read_rows(file, decimal=".", **keys)[0] == [[0, 1], [0, 2]]


def test_frame_column_labels_are_not_read_as_data():
    assert read_rows(pd.DataFrame(ROWS), columns={"x": 1, "u": 2}) == (ROWS, 0)


def test_frame_text_with_ambiguous_separator_requires_decimal_key():
    frame = {"x": [0.125], "u": ["1,234"]}
    with pytest.raises(InputError, match="could be a decimal mark"):
        read_rows(frame)
    assert read_rows(frame, decimal=",")[0] == [[0.125, 1.234]]


def test_headers_and_labels_match_after_unicode_normalisation(write_csv):
    file = write_csv("x,Air\xa0Temp,site\n0.25,１.５,Gue\u0301\n0.5,2,Gu\xe9\n0.75,3,Bach\n")
    assert read_rows(file, value="air_temp", where="site = ‘Gu\xe9’")[0] == [[0.25, 1.5], [0.5, 2]]


def test_header_does_not_match_two_requested_names(write_csv):
    with pytest.raises(InputError, match="no column 'd'"):
        read_rows(write_csv("D\n0.5\n"), value="D", at={"x": "d"})


def test_block_combines_columns_value_at_and_where(write_csv):
    file = write_csv("Depth (cm),Head (mm),well\n25,1500,A\n30,<5,B\n50,,A\n75,-250,A\n99,1,A\n")
    keys = {
        "columns": {"d": "depth (cm)", "h": 2},
        "at": {"x": "d/100"},
        "value": "h*mm",
        "where": "well = 'A' and d < 90",
    }
    assert read_rows(file, {"mm": 0.001}, **keys) == ([[0.25, 1.5], [0.75, -0.25]], 1)


def test_workbook_and_frame_give_same_rows(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["notes"])
    for name in ("run 1", "run 2"):
        sheet = book.create_sheet(name)
        for row in [["A title"], [], ["x", "u"], *ROWS]:
            sheet.append(row)
        book.save(tmp_path / f"{name}.xlsx")
    assert read_rows(tmp_path / "run 1.xlsx") == read_rows(tmp_path / "run 2.xlsx", sheet="run 2") == (ROWS, 0)
    with pytest.raises(InputError, match="choose with sheet"):
        read_rows(tmp_path / "run 2.xlsx")
    (tmp_path / "broken.xlsx").write_text("x,u")
    with pytest.raises(InputError, match="workbook"):
        read_rows(tmp_path / "broken.xlsx")
    assert read_rows(pd.DataFrame([*ROWS, [0.9, np.nan]], columns=["x", "u"]).set_index("x")) == (ROWS, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,u\n0.2,1\n0.4,8O.1\n", "row 3, column u: '8O.1' is not a number"),
        ("x,u\n0.2,~0.05\n", "not a number"),
        ("x,u\n0.2,n/a\n", r'not a number.* missing = \["n/a"\]'),
        ("u,x\n1,0.2\n#N/A,0.3\n", "not a number"),
        ("x,u\n0,2,1,5\n", "4 cells where 2"),
        ("x u n\n0.2 1 3\n0.4 3\n", "2 cells where 3"),
        ("x;u\n0;1,234\n1;2,345\n", "'1,234' could be a decimal mark"),
        ("x;u\n0,5;1.234\n", "'1.234' could be a decimal mark"),
        ("x;u\n0;1.5\n1;2,5\n", "another decimal mark"),
        ("x,u,u\n0.2,1,2\n", "columns 2 and 3"),
        ("x,Celsius\n0.2,1\n", "its columns are x, Celsius"),
        ("id,x,u\nA,0.2,1\nB,0.3,2\nTotal,0.5,3\n", "row 4: 'Total' marks a summary"),
        ("x,u\n", "no measurements"),
        ("id,x,u\nref,0.2,1\n#top,0.3,2\n", "row 3: '#top' could be a label or start a comment"),
        ("", "no rows"),
        ("x,u\nm,K\n0.2,1\nx,u\ncm,K\n0.2,2\n", "row 5: another table .* other units"),
        ("x,u,n\n0.1,1.25,3\n0.2,3\n0.3,1.5,3\n", "row 3: .*2 cells where 3"),
        ("x,u,n\n0.1,1.25,3\n0.2,1.5,3\n0.3,1.", "row 4: .*2 cells where 3"),
        ("x,u,\n0,2,\n1,2,5\n", "row 3: '2,5' could be one number"),
        ("x   u   n\n0.1   1   2\n0.2\n", "row 3: .*1 cells where 3"),
        ("x,u\nA,BDL\n0.1,1\n", "'BDL' is not a number"),
        ("id,x,u\nA,0.1,1\nA Total,0.1,1\n" + "B,0.2,2\n" * 9, "row 3: 'A Total' marks a summary"),
        ("0.2,1\n0.3,2\n", "no header.*columns = { u = 1, x = 2 }|no header.*columns = { x = 1, u = 2 }"),
        ("x;u\n0;1.234\n1;12.000\n", "'1.234' could be a decimal mark"),
        ("x\tu\n0\t850\n1\t1.200\n", "'1.200' could be a decimal mark"),
        ('x,u\n0.2,0.75\n0.3,"1,250"\n', "row 3, column u: the mark in '1,250'"),
        ("x,u\n0.2,1\n########,2\n", "row 3, column x: '#+' is not a number"),
        ("u;x\n1;0,2\n#WERT!;0,3\n", "'#WERT!' is not a number"),
        ("x,u\nca. 0.2,ca. 1\n0.3,2\n", "row 2.*not a number"),
        ("x,u\nND,ND\n0.3,2\n", "row 2.*not a number"),
        ("x,u\n0.2,10²\n", "not a number"),
        ("x,u\n0.2,1_0\n", "not a number"),
        ("x,u\n0.2,1e999\n", "too large"),
        ("x,u\n0.2,(1.5)\n", "minus sign first"),
        ("x,u\n0.2,15%\n", "put the unit '%' in the header"),
        ("x,u\n0.2,00:10:00\n", 'since = "1900-01-01"'),
        ("x,u\n0.2,\x1b[31m1\n", r"'\\x1b\[31m1' is not"),
        ('x,u,n\n0.1,1,a\n0.2,2,"\n0.3,3,"\n0.4,4,b\n', "row 3: a quote opens"),
        ('x,u,n\n0.1,1,"a\n0.2,2,b\n', "row 2: .*unclosed quote"),
        ("Well A\nx,u\n0.2,1\nWell B\nx,u\n0.2,2\n", "row 4: another table seems to start"),
        ("# A\nx,u\n0.2,1\n# B\nx,u\n0.2,2\n", "row 4: another table seems to start"),
        ("x,u\n0.2,1\nu,x\n1,0.2\n", "row 3.*not a number"),
        ("id,x,u\nA,0.2,1\nB,0.3,2\nMittelwert,0.25,1.5\nlogger 7\n", "'Mittelwert' marks a summary"),
        ("<html><table><tr><td>x</td></tr></table></html>", "HTML"),
        ("x\0,\0u\0\n\0", "save it as UTF-8"),
    ],
)
def test_invalid_or_ambiguous_table_is_refused(write_csv, text, message):
    with pytest.raises(InputError, match=message):
        read_rows(write_csv(text))


@pytest.mark.parametrize("encoding", ["cp1250", "cp1251", "shift_jis", "mac_roman", "utf-16-be", "utf-32"])
def test_text_in_other_columns_may_be_in_any_encoding(write_csv, encoding, caplog):
    note = {"cp1250": "Ťažký", "cp1251": "Ѓорѓи", "shift_jis": "温度、", "mac_roman": "garçon"}.get(encoding, "κ")
    byte_order_mark = "\ufeff" if encoding == "utf-16-be" else ""
    assert read_rows(write_csv(f"{byte_order_mark}x,u,{note}\n0.5,2,{note}\n", encoding)) == ([[0.5, 2]], 0)
    assert not caplog.records


def test_missing_file_error_suggests_similar_name(write_csv):
    with pytest.raises(InputError, match=r"which holds 'table\.csv'"):
        read_rows(write_csv("x,u\n").with_name("Table.CSV.txt"))
    with pytest.raises(InputError, match=r"data\\new.csv.*with / between"):
        read_rows("data\new.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"x,u\n" + b"0,1\n" * 2_000_000, "2,000,001 rows and the limit is 2,000,000"),
        (lambda: b"x,u\n0,1\n" + b"1" * 1_000_001, "row 3: the line is over the limit"),
        (lambda: b"x,u" + b",n" * 999 + b"\n0,1" * 20_000, "the limit is 20,000,000 cells"),
    ],
    ids=["rows", "line", "cells"],
)
def test_table_over_size_limit_is_refused(tmp_path, content, message):
    (tmp_path / "large.csv").write_bytes(content())
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / "large.csv")


def test_file_over_byte_limit_is_refused(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(100_000_001)
    with pytest.raises(InputError, match="limit of 100 MB"):
        read_rows(tmp_path / "large.csv")


def test_single_non_ascii_character_is_decoded_as_utf_8(write_csv):
    assert read_rows(write_csv("x,u\n0.5,−2.25\n")) == ([[0.5, -2.25]], 0)


def test_decimal_key_resolves_ambiguous_separator(write_csv):
    file = write_csv("x;u\n0;1,234\n")
    assert (read_rows(file, decimal=",")[0], read_rows(file, decimal=".")[0]) == ([[0, 1.234]], [[0, 1234]])


def test_header_of_another_declared_name_does_not_match(write_csv):
    with pytest.raises(InputError, match="no column 'u'"):
        read_rows(write_csv("x,U\n0.2,1\n"), {"U": 3})


@given(
    rows=st.lists(st.tuples(st.floats(0, 1), st.floats(-1e12, 1e12)), min_size=1, max_size=6),
    dialect=st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("\t", "."), (" ", ".")]),
)
def test_csv_from_pandas_round_trips_exactly(tmp_path_factory, rows, dialect):
    path = tmp_path_factory.mktemp("tables") / "table.txt"
    rows = [[0.5, 0.5], *map(list, rows)]
    pd.DataFrame(rows, columns=["x", "u"]).to_csv(path, sep=dialect[0], decimal=dialect[1], index=False)
    # A generated value such as 999999999999 would otherwise be refused as a missing-value code.
    assert read_rows(path, missing=[]) == (rows, 0)


def read_columns(directory, content, column_request, **keys):
    (directory / "table.txt").write_bytes(content)
    table = open_table("table.txt", column_request, base_directory=directory, **keys)
    return np.column_stack([table.read_numbers(name, np.arange(len(table))) for name in column_request.names])


BY_HEADER = ColumnRequest(["x", "u"], {}, ())
BY_NUMBER = ColumnRequest(["x", "u"], {"x": 1, "u": 2}, ())
NOTATIONS = ["{:.2f}", "{:.3f}", "{:g}", "{:.6E}", "{:+.4f}", "{:,.2f}", "{:,g}"]


@settings(max_examples=300)
@given(
    hundredths=st.lists(st.tuples(*[st.integers(-999_999, 999_999)] * 2), min_size=1, max_size=12),
    delimiter=st.sampled_from([",", ", ", ";", "; ", "\t", "|", " ", "    "]),
    decimal=st.sampled_from(".,"),
    notation=st.sampled_from(NOTATIONS),
    quote=st.sampled_from(["", '"']),
    title=st.sampled_from(["", "Run 3, Monday\n\n", "# u; x\n", "Logger: 12\nSite: old mill\n", "sep=;\n"]),
    header=st.sampled_from([("x", "u"), (" X", "U "), ("x (m)", "u [W/m2]"), ("# x", "u")]),
    extra=st.sampled_from([(), ("7",), ("dry",), ("2024-03-01",)]),
    has_units=st.booleans(),
    footer=st.sampled_from(["", "\n", "\n\n \n", "\nEnd of the record\n", "\n# 2 left out\n"]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    column_request=st.sampled_from([BY_HEADER, BY_NUMBER]),
)
def test_random_dialect_is_read_exactly_or_requires_decimal_key(
    tmp_path,
    hundredths,
    delimiter,
    decimal,
    notation,
    quote,
    title,
    header,
    extra,
    has_units,
    footer,
    line_ending,
    encoding,
    column_request,
):
    thousands = "," if decimal == "." else "."

    def format_number(number):
        cell = notation.format(number).translate(str.maketrans(".,", decimal + thousands))
        return f'"{cell}"' if quote or delimiter[0] in cell else cell

    rows = np.divide(hundredths, 100)
    lines = [[*header, *["n"] * len(extra)]]
    if has_units:
        lines.append(["m", "°C", *["-"] * len(extra)])
    lines += [[*map(format_number, row), *extra] for row in rows.tolist()]
    content = (title + "\n".join(map(delimiter.join, lines)) + footer).replace("\n", line_ending).encode(encoding)
    np.testing.assert_array_equal(read_columns(tmp_path, content, column_request, decimal=decimal), rows)
    # A table whose only separators are points before three digits cannot show that they separate thousands.
    if decimal == "." or notation != "{:,g}" or (rows % 1).any():
        try:
            np.testing.assert_array_equal(read_columns(tmp_path, content, column_request), rows)
        except InputError as error:
            assert "could be a decimal mark" in str(error)  # noqa: PT017
            assert notation in ("{:.3f}", "{:,g}")


TOKENS = [
    *'xu015.,;\t|"# \n\n\n\r-:%()e\0',
    "x,u\n",
    "0.5,1\n",
    "x u\n",
    "2024-03-01",
    " 06:30",
    "1/2/24",
    "\xa0",
    "Total",
]
DATE_SPECS = {"x": ColumnSpec(column="x", since="2024-01-01")}


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(TOKENS), max_size=30).map(lambda tokens: "".join(tokens).encode()) | st.binary(),
    st.sampled_from([BY_HEADER, BY_NUMBER, replace(BY_HEADER, dates=DATE_SPECS), replace(BY_NUMBER, dates=DATE_SPECS)]),
)
def test_arbitrary_bytes_give_numbers_or_input_error(tmp_path, content, column_request):
    with contextlib.suppress(InputError):
        assert not np.isinf(read_columns(tmp_path, content, column_request)).any()


@pytest.mark.parametrize("text", ["1,0.5\n0.5,2\n", "1;0,5\r\n0,5;2\r\n", " 1   0,5\n0,5  2", "1\t0.5\n\n0.5\t2"])
def test_raw_sheets_are_read_without_header(write_csv, text):
    name, (rows,) = read_raw_sheets(write_csv(text).name, write_csv(text).parent)
    assert (name, [[cell.replace(",", ".") for cell in cells] for _, cells in rows]) == (
        "table.csv",
        [["1", "0.5"], ["0.5", "2"]],
    )
