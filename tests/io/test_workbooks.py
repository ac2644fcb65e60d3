"""Excel and OpenDocument workbooks: sheets, formulas, merged cells and size limits."""

import contextlib
import re
import zipfile
from datetime import date, time

import numpy as np
import openpyxl
import pytest
from test_tables import ROWS, read_rows

from probpde import InputError


@pytest.fixture
def write_workbook(tmp_path):
    def write_rows(rows, edit_sheet=lambda sheet: None, name="book.xlsx"):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        edit_sheet(book.active)
        book.save(tmp_path / name)
        return tmp_path / name

    return write_rows


def replace_in_archive(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))
    return path


def test_decimal_key_applies_only_to_text_cells(write_workbook):
    assert read_rows(write_workbook([["x", "u"], [0.125, 1.234], [0.5, "2,5"]]), decimal=",")[0] == [
        [0.125, 1.234],
        [0.5, 2.5],
    ]


def test_error_cell_is_refused(write_workbook):
    with pytest.raises(InputError, match="row 3, column u: '#DIV/0!' is not a number"):
        read_rows(write_workbook([["x", "u"], [0.25, 1], [0.5, "#DIV/0!"]]))


def test_formula_gives_saved_value_or_is_refused(write_workbook):
    rows = [["x", "u"], [0.25, 1], [0.5, "=2*B2"]]
    assert read_rows(replace_in_archive(write_workbook(rows), b"<v />", b"<v>2</v>"))[0] == [[0.25, 1], [0.5, 2]]
    # Libraries that write formulas save nothing for them, or 0.
    for blank in (b"<v></v>", b"<v>0</v>"):
        with pytest.raises(InputError, match=r"row 3, column u: '=2\*B2' is a formula with no saved value"):
            read_rows(replace_in_archive(write_workbook(rows), b"<v />", blank))
    assert read_rows(replace_in_archive(write_workbook(rows), b'<c r="B3">', b'<c r="B3" t="str">')) == ([[0.25, 1]], 1)


def test_merged_cell_is_repeated_in_its_rows(write_workbook):
    def merge_cells(sheet):
        for cells in ("A1:A2", "B1:B2", "C1:D1", "A3:A4", "B3:B4", "A5:A6", "B5:B6", "C5:C6"):
            sheet.merge_cells(cells)

    rows = [["well", "x", "Readings"], [None, None, "u", "v"], [3, 0.25, 1], [None, None, 2], [3, 0.5, 4], []]
    assert read_rows(write_workbook([*rows, [4, 0.75, 9]], merge_cells), where="well = '3'") == (
        [[0.25, 1], [0.25, 2], [0.5, 4]],
        0,
    )


def test_date_and_time_columns_are_combined(write_workbook):
    file = write_workbook([["Date", "Time", "u"], [date(2024, 3, 2), time(6, 0), 1]])
    columns = {"s": {"column": "Date", "format": "%d/%m/%Y %H:%M", "since": "2024-03-01"}}
    assert read_rows(file, columns=columns, at={"x": "s/216000"})[0] == [[0.5, 1]]


def test_hidden_sheet_is_read_only_if_named_or_only_match(write_workbook):
    def add_hidden_sheet(sheet):
        old = sheet.parent.create_sheet("Old run")
        old.sheet_state = "hidden"
        for row in [["x", "u", "v"], [0.5, "?", 7]]:
            old.append(row)

    file = write_workbook([["x", "u"], *ROWS], add_hidden_sheet)
    assert read_rows(file) == (ROWS, 0)
    assert read_rows(file, value="v")[0] == [[0.5, 7]]
    with pytest.raises(InputError, match="sheet 'Old run', row 2"):
        read_rows(file, sheet="old run")
    with pytest.raises(InputError, match="its sheets are Sheet, Old run"):
        read_rows(file, sheet="new")


def test_file_type_is_detected_from_content(write_workbook, tmp_path):
    (tmp_path / "log.xls").write_text("x\tu\n0.25\t1.5\n0.5\t-2.25\n0.75\t1200\n")
    assert (
        read_rows(tmp_path / "log.xls") == read_rows(write_workbook([["x", "u"], *ROWS], name="book.csv")) == (ROWS, 0)
    )


NUMBER_CELL = '<table:table-cell office:value-type="float" office:value="{}"/>'


def write_open_document(path, rows):
    """A cell is a number, or a string of XML."""
    text_cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    lines = [text_cell.format("x") + text_cell.format("u")]
    lines += ["".join(cell if isinstance(cell, str) else NUMBER_CELL.format(cell) for cell in row) for row in rows]
    table = "".join(f"<table:table-row>{line}</table:table-row>" for line in lines)
    namespaces = " ".join(f'xmlns:{prefix}="urn:{prefix}"' for prefix in ("table", "office", "text", "calcext"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<a {namespaces}><table:table table:name="run">{table}</table:table></a>')
    return path


@pytest.mark.parametrize(
    ("attributes", "text", "message"),
    [
        ('office:value-type="float" office:value="0"', "#DIV/0!", "'#DIV/0!' is not a number"),
        ('office:value-type="string" office:string-value="" calcext:value-type="error"', "Err:502", "'Err:502' is not"),
        ('office:value-type="float" office:value="0"', None, "'=1/0' is a formula with no saved value"),
        ("", None, "'=1/0' is a formula with no saved value"),
    ],
)
def test_failed_formula_in_open_document_is_refused(tmp_path, attributes, text, message):
    paragraph = f"<text:p>{text}</text:p>" if text else ""
    cell = f'<table:table-cell table:formula="of:=1/0" {attributes}>{paragraph}</table:table-cell>'
    file = write_open_document(tmp_path / "book.ods", [*ROWS, [0.9, cell]])
    with pytest.raises(InputError, match=f"row 5, column u: {message}"):
        read_rows(file)
    assert read_rows(file, where="x < 0.8") == (ROWS, 0)


@pytest.mark.parametrize("has_prefix", [True, False], ids=["prefix", "no reference"])
def test_unsaved_formula_is_found_in_any_spelling_of_the_xml(write_workbook, has_prefix):
    path = write_workbook([["x", "u"], [0.25, 1], [0.5, "=2*B2"]])
    with zipfile.ZipFile(path) as archive:
        sheet = archive.read("xl/worksheets/sheet1.xml")
    if has_prefix:
        rewritten = re.sub(rb"<(/?)(?=[a-z])", rb"<\1x:", sheet).replace(b"xmlns=", b"xmlns:x=")
    else:
        rewritten = re.sub(rb'<c r="\w+"', b"<c", sheet)
    with pytest.raises(InputError, match=r"row 3, column u: .* no saved value"):
        read_rows(replace_in_archive(path, sheet, rewritten))


def test_durations_of_several_days_are_read(write_workbook, tmp_path):
    def show_as_time_of_day(sheet):
        for cell in sheet["A"][1:]:
            cell.number_format = "h:mm:ss"

    keys = {"columns": {"s": {"column": "x", "since": "1900-01-01"}}, "at": {"x": "s/8640000"}}
    cell = '<table:table-cell office:value-type="time" office:time-value="{}"/>'
    durations = {0.25: "PT06H00M00S", 1: "P1DT0H0M0S", 1.25: "PT30H00M00S", 70.5: "P70DT12H0M0S"}
    for file in (
        write_workbook([["x", "u"], *([days, 1] for days in durations)], show_as_time_of_day),
        write_open_document(tmp_path / "book.ods", [[cell.format(text), 1] for text in durations.values()]),
    ):
        assert [100 * x for x, _ in read_rows(file, **keys)[0]] == pytest.approx(list(durations))


def test_open_document_size_ignores_trailing_empty_rows(tmp_path):
    write_open_document(tmp_path / "book.ods", ROWS)
    assert read_rows(tmp_path / "book.ods") == (ROWS, 0)
    empty = '<table:table-cell table:number-columns-repeated="29"/>'
    empty_rows = f'<table:table-row table:number-rows-repeated="1000000">{empty}</table:table-row>'
    assert read_rows(
        replace_in_archive(tmp_path / "book.ods", b"</table:table>", f"{empty_rows}</table:table>".encode())
    ) == (ROWS, 0)
    stray = f"<table:table-row>{empty}{NUMBER_CELL.format(1)}</table:table-row></table:table>"
    with pytest.raises(InputError, match="1,000,005 rows and 30 columns"):
        read_rows(replace_in_archive(tmp_path / "book.ods", b"</table:table>", stray.encode()))


def test_sheet_size_counts_filled_cells_but_not_formatted_ones(write_workbook):
    def format_last_cell(sheet):
        sheet["XFD1048576"].font = openpyxl.styles.Font(bold=True)

    assert read_rows(write_workbook([["x", "u"], *ROWS], format_last_cell)) == (ROWS, 0)
    with pytest.raises(InputError, match=r"1,048,576 rows and 16,384 columns.*stray cell"):
        read_rows(write_workbook([["x", "u"], *ROWS], lambda sheet: sheet.cell(1_048_576, 16_384, 1)))


def test_workbook_over_unpacked_size_limit_is_refused(write_workbook, monkeypatch):
    monkeypatch.setattr("probpde.io.tables.workbooks._MAX_UNPACKED_BYTES", 1_000_000)
    with pytest.raises(InputError, match="unpacks to over the limit of 1 MB"):
        read_rows(
            replace_in_archive(write_workbook([["x", "u"], *ROWS]), b"<sheetData>", b"<sheetData>" + b" " * 1_000_000)
        )


def test_damaged_workbook_gives_correct_rows_or_input_error(write_workbook):
    path = write_workbook([["x", "u"], *ROWS])
    generator = np.random.default_rng(0)
    original = path.read_bytes()
    for offset in generator.integers(len(original), size=150):
        for content in (original[:offset], original[:offset] + generator.bytes(2) + original[offset + 2 :]):
            path.write_bytes(content)
            with contextlib.suppress(InputError):
                assert read_rows(path) == (ROWS, 0)
