"""`inputs.zip` reopens to the rows that were fitted, and holds nothing else."""

import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import build_fin_problem, build_problem
from hypothesis import given, settings
from hypothesis import strategies as st
from test_logger_times import CONDITIONS, DOMAIN, HOUR, format_times
from test_workbooks import write_open_document

import probpde
from probpde import InputError


def reopen_archive(original, directory):
    (directory / "inputs.zip").write_bytes(original._inputs.encode_archive())
    return probpde.load(directory / "inputs.zip")


def describe_rows(loaded):
    values = dict.fromkeys(loaded.parameters, 0)
    return [
        (
            block.observation.compute_points(values).tolist(),
            block.values.tolist(),
            block.row_locations,
            block.left_out_count,
            block.source,
        )
        for block in loaded._inverse_problem.data_blocks
    ]


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.integers(0, 10**17), st.floats(-1e6, 1e6, width=32), st.text('#%"NA,;0.1é \n', max_size=4)),
        min_size=1,
        max_size=6,
    )
)
def test_frame_reopens_exactly(tmp_path, rows):
    nanoseconds, values, labels = zip(*rows, strict=True)
    frame = pd.DataFrame(
        {
            "sensor": [f"#{label}1" for label in labels],
            "elapsed": pd.to_timedelta(nanoseconds, unit="ns"),
            "u": np.array(values, dtype="float32"),
            "flag": pd.array([None] * len(rows), dtype="boolean"),
        }
    )
    block = {
        "file": frame,
        "columns": {"t": {"column": "elapsed", "since": "1900-01-01"}},
        "observe": "u + offset",
        "value": "u",
        "at": {"x": 0.5},
        "noise": 1,
        "decimal": ",",
        "missing": [],
        "duplicates": "keep",
    }
    parameters = {"offset": {"prior": "Normal(0, 1)", "per": "sensor"}}
    original = build_problem("u_t = u_xx", CONDITIONS, DOMAIN, data=block, parameters=parameters)
    reopened = reopen_archive(original, tmp_path)
    assert describe_rows(reopened) == describe_rows(original)
    assert repr(reopened) == repr(original)
    assert reopened._inputs.encode_archive() == original._inputs.encode_archive()


def test_archive_holds_only_the_cells_in_use(tmp_path):
    book = openpyxl.Workbook()
    for row in [["secret title"], ["x", "u", "site", "secret"], [0.25, 1, "A", "secret"], [0.5, 2, "A", "secret"]]:
        book.active.append(row)
    book.active.append([0.75, 31415, "secret", "secret"])
    book.create_sheet("secret").append(["secret"])
    covariance = book.create_sheet("noise")
    for row in np.diag([1, 2, 31415]).tolist():
        covariance.append(row)
    (tmp_path / "secret").mkdir()
    path = tmp_path / "secret" / "book.xlsx"
    book.save(path)
    (tmp_path / "points.csv").write_text("x,secret\n0.2,secret\n0.4,secret\n0.6,secret\n")
    block = {"file": path, "where": "site = 'A'", "covariance": path}
    original = build_fin_problem(block, solver={"layout": tmp_path / "points.csv"})
    with zipfile.ZipFile(io.BytesIO(original._inputs.encode_archive())) as archive:
        content = b"".join(name.encode() + archive.read(name) for name in archive.namelist())
    assert [text for text in (b"secret", b"31415", b"PK\3\4") if text in content] == []
    reopened = reopen_archive(original, tmp_path)
    assert describe_rows(reopened) == describe_rows(original)
    assert reopened._inverse_problem.data_blocks[0].covariance.tolist() == [[1, 0], [0, 2]]
    assert reopened._inverse_problem.layout_points.tolist() == [[0.2], [0.4], [0.6]]


def test_each_experiment_reopens_with_its_own_rows_of_a_shared_table(tmp_path):
    rows = {"run": [1, 1, 2, 2], "s": [0, 1, 0, 1], "y": [0, 3, 0, 5]}
    tables = {"f": {"file": rows, "argument": "s", "value": "y", "where": "run = number"}}
    experiments = {"low": {"define": {"number": 1}}, "high": {"define": {"number": 2}}}
    reopened = reopen_archive(build_problem("u_xx = f(x)", tables=tables, experiments=experiments), tmp_path)
    assert [
        float(experiment.namespace.parse_scalar("f(1)")) for experiment in reopened._inverse_problem.experiments
    ] == [3, 5]


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("problem.json", b'"archive_format": 2', b'"archive_format": 4'),
        ("tables.json", b"row_count", b"count"),
        ("tables/1/table.csv", b",u", b",v"),
        ("tables/1/table.csv", b"\n3,", b"\n"),
    ],
)
def test_damaged_archive_is_an_input_error(tmp_path, member, old, new):
    buffer = io.BytesIO(build_fin_problem()._inputs.encode_archive())
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(tmp_path / "inputs.zip", "w") as damaged:
        for name in source.namelist():
            damaged.writestr(name, source.read(name).replace(old, new) if name == member else source.read(name))
    with pytest.raises(InputError, match="give the problem's TOML file"):
        probpde.load(tmp_path / "inputs.zip")


def load_format_1(directory, content, name="log.csv", **keys):
    """Format 1 has the keys, and a copy of each file."""
    block = {"file": f"1/{name}", "at": {"x": 0.5}, "noise": 1, **keys}
    domain = {coordinate: {"range": bounds} for coordinate, bounds in DOMAIN.items()}
    spec = {"format": 1, "fields": ["u"], "equations": ["u_t = u_xx"], "domain": domain, "conditions": CONDITIONS}
    with zipfile.ZipFile(directory / "old.zip", "w") as archive:
        archive.writestr("problem.json", json.dumps(spec | {"data": [block]}))
        archive.writestr(block["file"], content)
    return probpde.load(directory / "old.zip")


def make_date_keys(since="2024-10-27T00:00:00", **more):
    return {"columns": {"t": {"column": "when", "since": since, **more}}}


REPEATED_HOUR = format_times("2024-10-27", HOUR * np.arange(6), zone="Europe/Paris")
FORMAT_1_TABLES = {
    "label": ("id,t,u\nTC1,1,5\n#2A,2,6\n#top,3,7\n#4,4,8\n", {}, [1, 4]),
    "code": ("t,u\n1,280\n2,-999\n3,281\n4,282\n", {}, [1, 2, 3, 4]),
    "overlap": ("t,u\n" + "1,5\n2,6\n3,7\n" * 2, {}, [1, 2, 3, 1, 2, 3]),
    "pm": ("when,u\n2024-10-27 01:00 PM,1\n", make_date_keys(format="%Y-%m-%d %H:%M %p"), [HOUR]),
    "hour": ("when,Hour,u\n2024-10-27,5,1\n2024-10-27,6,2\n", make_date_keys(), [0, 0]),
    "ms": ("when,Time,ms,u\n2024-10-27,00:00:01,500,1\n", make_date_keys(), [1]),
    "nanoseconds": ("when,u\n2024-10-27 00:00:00.000002900,1\n", make_date_keys(), [2e-6]),
    "daylight saving": (
        "when,u\n" + "".join(f"{cell},1\n" for cell in REPEATED_HOUR),
        make_date_keys(),
        [HOUR * hour for hour in (0, 1, 2, 2, 3, 4)],
    ),
    "midnight": (
        "when,u\n22:00:00,1\n23:00:00,2\n00:00:00,3\n01:00:00,4\n02:00:00,5\n",
        make_date_keys("1900-01-01T00:00:00"),
        [HOUR * hour for hour in (22, 23, 0, 1, 2)],
    ),
    "frame with labels": ("id,t,u\nA,1,5.0\n#B,2,6.0\n", {"name": "table.csv", "decimal": None}, [1, 2]),
    "frame with timedeltas": (
        "when,u\n0 days 06:00:00,1.0\n2 days 00:00:00,2.0\n",
        {"name": "table.csv", "decimal": ".", **make_date_keys("1900-01-01T00:00:00")},
        [6 * HOUR, 48 * HOUR],
    ),
    "frame with times of day": (
        "when,Time,u\n2024-10-27,0 days 06:00:00,1.0\n",
        {"name": "table.csv", "decimal": ".", **make_date_keys()},
        [6 * HOUR],
    ),
    "file that is named like a frame": ("t,u\ns,K\n1,5\n#2,6\n", {"name": "table.csv", "decimal": "."}, [1]),
}


@pytest.mark.parametrize("name", FORMAT_1_TABLES)
def test_format_1_archive_gives_originally_fitted_rows(tmp_path, name):
    content, keys, expected = FORMAT_1_TABLES[name]
    opened = load_format_1(tmp_path, content, **keys)
    assert opened._inverse_problem.data_blocks[0].observation.compute_points({})[:, 1].tolist() == expected
    assert describe_rows(reopen_archive(opened, tmp_path)) == describe_rows(opened)


def test_format_1_keeps_the_zero_of_an_error_cell(tmp_path):
    cell = '<table:table-cell office:value-type="float" office:value="0"><text:p>#DIV/0!</text:p></table:table-cell>'
    content = write_open_document(tmp_path / "book.ods", [[0.25, 1], [0.5, cell]]).read_bytes()
    opened = load_format_1(tmp_path, content, "book.ods", at={"t": 1})
    assert opened._inverse_problem.data_blocks[0].values.tolist() == [1, 0]
