"""CPU time and peak memory of `probpde check` on large files, and on input past each limit.

python benchmarks/reading.py [WORD]    only the cases whose name contains WORD
"""

import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from pathlib import Path

import harness

PROBLEM = """fields = ["u"]
equations = ["u_xx = {formula}"]
domain.x = [0, 1e8]
conditions.boundary = "u = 0"
{extra_keys}
[[data]]
file = "table"
noise = 1
{data_keys}
"""
ROW_COUNT = 1_000_000
DATE_COLUMN_KEY = 'columns.x = {{ column = "x", since = "2024-01-01"{} }}'

type FileWriter = Callable[[Path], None]


def make_text_writer(generate_chunks: Callable[[], Iterable[str]]) -> FileWriter:
    def write_text(path: Path) -> None:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(generate_chunks())

    return write_text


def make_table_writer(delimiter: str, decimal_mark: str = ".", date_format: str = "") -> FileWriter:
    def generate_lines() -> Iterable[str]:
        yield delimiter.join("xun") + "\n"
        for row in range(1, ROW_COUNT + 1):
            if date_format:
                x = format(datetime(2024, 1, 1) + timedelta(seconds=10 * row), date_format)
            else:
                x = f"{row / 7:.4f}"
            line = delimiter.join([x, f"{row % 977 / 13:.4f}", "north"])
            yield line.replace(".", decimal_mark) + "\n"

    return make_text_writer(generate_lines)


def make_workbook_writer(generate_rows: Callable[[], Iterable[str]], last_cell: str) -> FileWriter:
    def write_workbook(path: Path) -> None:
        import openpyxl

        blank_path = path.with_name("blank.xlsx")
        openpyxl.Workbook().save(blank_path)
        sheet_name = "xl/worksheets/sheet1.xml"
        header = "".join(
            f'<c r="{cell}" t="inlineStr"><is><t>{name}</t></is></c>' for cell, name in [("A1", "x"), ("B1", "u")]
        )
        with (
            zipfile.ZipFile(blank_path) as blank,
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            for name in set(blank.namelist()) - {sheet_name}:
                archive.writestr(name, blank.read(name))
            with archive.open(sheet_name, "w") as sheet:
                sheet.write(f'<worksheet><dimension ref="A1:{last_cell}"/><sheetData>'.encode())
                sheet.write(f'<row r="1">{header}</row>'.encode())
                sheet.writelines(map(str.encode, generate_rows()))
                sheet.write(b"</sheetData></worksheet>")

    return write_workbook


def format_sheet_row(row: int, column: str = "B") -> str:
    return f'<row r="{row}"><c r="A{row}"><v>{row / 8}</v></c><c r="{column}{row}"><v>{row % 977 / 16}</v></c></row>'


write_one_row = make_text_writer(lambda: ["x,u\n1,1\n"])
DOUBLING_DEFINITIONS = "define.a0 = 'x'\n" + "".join(f"define.a{n + 1} = 'sin(a{n}) + cos(a{n})'\n" for n in range(60))
CASES: dict[str, tuple[FileWriter, dict[str, str]]] = {
    "one row": (write_one_row, {}),
    "rows: commas": (make_table_writer(","), {}),
    "rows: semicolons and decimal commas": (make_table_writer(";", ","), {}),
    "rows: spaces": (make_table_writer("  "), {}),
    "rows: ISO dates": (
        make_table_writer(",", date_format="%Y-%m-%d %H:%M:%S"),
        {"data_keys": DATE_COLUMN_KEY.format("")},
    ),
    "rows: dates with a format": (
        make_table_writer(",", date_format="%d/%m/%Y %H:%M:%S"),
        {"data_keys": DATE_COLUMN_KEY.format(', format = "%d/%m/%Y %H:%M:%S"')},
    ),
    "rows: workbook": (
        make_workbook_writer(lambda: map(format_sheet_row, range(2, ROW_COUNT + 2)), f"B{ROW_COUNT + 1}"),
        {},
    ),
    "limit: a file of 200 MB": (make_text_writer(lambda: ["1,1\n" * 250_000] * 200), {}),
    "limit: a line of 99 MB": (make_text_writer(lambda: ["1," * 500_000] * 99), {}),
    "limit: 24 million rows": (make_text_writer(lambda: ["1,1\n" * 250_000] * 96), {}),
    "limit: 48 million cells": (
        make_text_writer(lambda: ["x,u" + ",n" * 98 + "\n", *["1," * 99 + "1\n"] * 480_000]),
        {},
    ),
    "limit: a workbook that unpacks to 1 GB": (make_workbook_writer(lambda: [" " * 1_000_000] * 1000, "B2"), {}),
    "limit: a cell in a sheet's far corner": (
        make_workbook_writer(lambda: [format_sheet_row(1_048_576, "XFD")], "XFD1048576"),
        {},
    ),
    "limit: a problem file of 5 MB": (write_one_row, {"extra_keys": "#" * 5_000_000}),
    "limit: a formula of 1 MB": (write_one_row, {"formula": "x+" * 500_000 + "x"}),
    "limit: 4,000 brackets": (write_one_row, {"formula": "(" * 4000 + "x" + ")" * 4000}),
    "limit: definitions that double 60 times": (write_one_row, {"formula": "a60", "extra_keys": DOUBLING_DEFINITIONS}),
    "limit: 1e12 points": (write_one_row, {"extra_keys": "solver.points = 1_000_000_000_000"}),
    "limit: 1e12 draws": (write_one_row, {"extra_keys": "sampler.draws = 1_000_000_000_000"}),
}


def measure_check(write_table: FileWriter, substitutions: dict[str, str]) -> str:
    problem = PROBLEM.format_map({"formula": "1", "extra_keys": "", "data_keys": ""} | substitutions)
    with tempfile.TemporaryDirectory() as directory:
        write_table(Path(directory, "table"))
        Path(directory, "problem.toml").write_text(problem)
        process = harness.measure_probpde(["check", "problem.toml"], directory=directory, capture_stderr=True)
    megabytes = process.peak_kibibytes / 1000
    return f"status {process.exit_status} {process.cpu_seconds:5.1f} s {megabytes:5.0f} MB  {process.stderr[-150:]}"


def main() -> None:
    name_filter = "".join(sys.argv[1:])
    for name, arguments in CASES.items():
        if name_filter in name:
            print(f"{name:42}{measure_check(*arguments)}", flush=True)


if __name__ == "__main__":
    main()
