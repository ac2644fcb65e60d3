"""Detection of formula cells without a usable result, which calamine returns as empty or as 0."""

import io
import re
from xml.etree import ElementTree

from probpde.io.tables.headers import is_spreadsheet_error
from probpde.io.text import validate_table_size

type CellTexts = dict[tuple[int, int], str]
"""The text to show for a cell, by its row and column from 0."""

XML_PREFIX = rb"(?:\w+:)?"

_FORMULA_END = rb"(?:</%bf>|<%bf(?:\s[^<>]*)?/>)" % (XML_PREFIX, XML_PREFIX)
_WITHOUT_VALUE = re.compile(rb"%b(?!\s*<%bv>[^<])" % (_FORMULA_END, XML_PREFIX))
_WITH_ZERO = re.compile(rb"%b\s*<%bv>0<" % (_FORMULA_END, XML_PREFIX))
# The width of a sheet in every spreadsheet program.
_MAX_COLUMN_COUNT = 16384
_REFERENCE = re.compile(r"([A-Z]{1,3})([0-9]{1,8})")


def parse_column_letters(letters: str) -> int:
    """Return the column's number, from 1."""
    return sum((ord(letter) - ord("@")) * 26**power for power, letter in enumerate(reversed(letters)))


def find_unsaved_formulas(sheet_xml: bytes, *, is_stale: bool) -> CellTexts:
    """Search a sheet of an .xlsx file. If `is_stale`, the workbook asks to be recalculated, and 0 is a placeholder."""
    # Parsing takes several times as long as these searches.
    if b"f>" not in sheet_xml and b"f " not in sheet_xml:
        return {}
    if not (_WITHOUT_VALUE.search(sheet_xml) or (is_stale and _WITH_ZERO.search(sheet_xml))):
        return {}
    formulas: CellTexts = {}
    row_number = 0
    for _, row in ElementTree.iterparse(io.BytesIO(sheet_xml)):
        if _get_local_name(row.tag) != "row":
            continue
        # References are optional: without one, a row or a cell follows the previous one.
        row_number = int(row.get("r", row_number + 1))
        column_number = 0
        for cell in row:
            reference = _REFERENCE.fullmatch(cell.get("r", ""))
            column_number = parse_column_letters(reference[1]) if reference else column_number + 1
            texts = {_get_local_name(child.tag): child.text or "" for child in cell}
            is_unsaved = not texts.get("v") and cell.get("t") not in ("str", "inlineStr")
            if "f" in texts and (is_unsaved or (is_stale and texts.get("v") == "0")):
                formulas[row_number - 1, column_number - 1] = "=" + texts["f"]
        row.clear()
    return formulas


def find_failed_formulas(content_xml: bytes, sheet_name: str) -> CellTexts:
    """Search a sheet of an .ods file for errors, and for formulas without a saved value."""
    if b"formula" not in content_xml and b">#" not in content_xml:
        return {}
    failures: CellTexts = {}
    row_index = 0
    is_in_sheet = False
    for event, element in ElementTree.iterparse(io.BytesIO(content_xml), events=("start", "end")):
        tag = _get_local_name(element.tag)
        if (event, tag) == ("start", "table"):
            is_in_sheet = _get_attribute(element, "name") == sheet_name
        elif (event, tag) == ("end", "table-row"):
            if is_in_sheet:
                repeat_count = int(_get_attribute(element, "number-rows-repeated") or 1)
                row_failures = _find_failures_in_row(element)
                if row_failures:
                    validate_table_size(sheet_name, row_index + repeat_count, max(row_failures) + 1)
                for column_index, text in row_failures.items():
                    failures |= {(row_index + offset, column_index): text for offset in range(repeat_count)}
                row_index += repeat_count
            element.clear()
    return failures


def _find_failures_in_row(row: ElementTree.Element) -> dict[int, str]:
    failures: dict[int, str] = {}
    column_index = 0
    for cell in row:
        repeat_count = int(_get_attribute(cell, "number-columns-repeated") or 1)
        paragraph = cell.find("{*}p")
        text = "" if paragraph is None else "".join(paragraph.itertext())
        formula = _get_attribute(cell, "formula")
        value_type = _get_attribute(cell, "value-type")
        # A number in a column that is too narrow is shown as ###, but its value is saved.
        is_error = is_spreadsheet_error(text) and bool(text.strip("#"))
        is_unsaved = (
            formula is not None and paragraph is None and value_type != "string" and _has_placeholder_value(cell)
        )
        if is_error or is_unsaved:
            columns = range(column_index, min(column_index + repeat_count, _MAX_COLUMN_COUNT))
            expression = (formula or "").partition("=")[2]
            failures |= dict.fromkeys(columns, text or f"={expression}")
        column_index += repeat_count
    return failures


def _has_placeholder_value(cell: ElementTree.Element) -> bool:
    """A library that writes formulas without evaluating them saves 0 or nothing as the value."""
    return all(value == "0" for key, value in cell.items() if key.endswith("value"))


def _get_attribute(element: ElementTree.Element, local_name: str) -> str | None:
    return next((value for key, value in element.items() if _get_local_name(key) == local_name), None)


def _get_local_name(name: str) -> str:
    return name.rpartition("}")[2]
