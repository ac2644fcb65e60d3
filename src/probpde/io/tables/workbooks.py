"""Reading of a workbook's sheets as rows of text cells, with python-calamine."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from xml.etree import ElementTree

from probpde.errors import InputError, format_names, truncate_text
from probpde.io.tables.durations import format_duration
from probpde.io.tables.formula_cells import (
    XML_PREFIX,
    CellTexts,
    find_failed_formulas,
    find_unsaved_formulas,
    parse_column_letters,
)
from probpde.io.tables.headers import Row
from probpde.io.tables.limit_formats import find_limit_signs
from probpde.io.text import validate_table_size

_MAX_UNPACKED_BYTES = 250_000_000

_ZIP_SIGNATURE = b"PK\x03\x04"
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
# Both capture the column letters and the row number of a cell reference.
_FILLED_CELL = re.compile(rb'<%bc\s[^>]*?\br="([A-Z]{1,3})([0-9]{1,8})"[^>]*(?<!/)><(?!/)' % XML_PREFIX)
_SHEET_DIMENSION = re.compile(rb'<%bdimension ref="[A-Z0-9]+:([A-Z]{1,3})([0-9]{1,8})"' % XML_PREFIX)
_LAST_POSSIBLE_CELL = (b"XFD", b"1048576")


def is_workbook(content: bytes, suffix: str) -> bool:
    """The signature takes precedence: instruments give text the suffix .xls, and users give workbooks .csv."""
    has_signature = content.startswith((_ZIP_SIGNATURE, _OLE_SIGNATURE))
    return has_signature or suffix.lower() in (".xlsx", ".xlsm", ".xlsb", ".ods")


def format_cell(cell: Any, decimal: str | None) -> str:
    """Return a cell of a workbook or a DataFrame as text. Floats use `decimal`, like the numbers stored as text."""
    if isinstance(cell, float):
        return repr(float(cell)).removesuffix(".0").replace(".", decimal or ".")
    if isinstance(cell, timedelta):
        return format_duration(cell)
    return str(cell)


class Workbook:
    def __init__(self, name: str, content: bytes, *, legacy: bool = False) -> None:
        """If `legacy`, formula cells without a usable result stay as calamine returns them."""
        import python_calamine

        self._name = name
        self._legacy = legacy
        with self._translate_errors():
            self._archive = zipfile.ZipFile(io.BytesIO(content)) if content.startswith(_ZIP_SIGNATURE) else None
            if self._archive and sum(member.file_size for member in self._archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise InputError(
                    f"{name} unpacks to over the limit of {_MAX_UNPACKED_BYTES / 1e6:.0f} MB; save the one sheet as CSV"
                )
            self._is_open_document = self._archive is not None and "content.xml" in self._archive.namelist()
            if self._archive and self._is_open_document:
                _validate_open_document_size(name, self._archive.read("content.xml"))
            self._book = python_calamine.load_workbook(io.BytesIO(content))
        sheets = [sheet for sheet in self._book.sheets_metadata if sheet.typ == python_calamine.SheetTypeEnum.WorkSheet]
        self._sheet_names = [sheet.name for sheet in sheets]
        self._visible_names = [
            sheet.name for sheet in sheets if sheet.visible == python_calamine.SheetVisibleEnum.Visible
        ]

    def list_sheet_groups(self, requested_name: str | None) -> list[list[str]]:
        """Return the sheets to search, by priority: the requested one, or else the visible and then the hidden ones."""
        if requested_name is None:
            hidden_names = [name for name in self._sheet_names if name not in self._visible_names]
            return [self._visible_names, hidden_names]
        if requested_name in self._sheet_names:
            return [[requested_name]]
        folded_name = requested_name.strip().casefold()
        matches = [name for name in self._sheet_names if name.strip().casefold() == folded_name]
        if not matches:
            raise InputError(
                f"{self._name} has no sheet '{truncate_text(requested_name)}'; its sheets are "
                f"{format_names(self._sheet_names)}"
            )
        return [matches]

    def read_rows(self, sheet_name: str, decimal: str | None) -> Iterator[Row]:
        """Yield the non-empty rows. A vertically merged cell is repeated in each of its rows."""
        import python_calamine

        with self._translate_errors():
            failed_formulas, limit_signs = self._inspect_sheet(sheet_name)
            sheet = self._book.get_sheet_by_name(sheet_name, load_merged_cells=not self._is_open_document)
            validate_table_size(self._name, sheet.total_height + 1, sheet.total_width + 1)
            grid: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            merged_ranges = [] if self._is_open_document else sheet.merged_cell_ranges
        if failed_formulas and not self._legacy:
            self._overwrite_cells(grid, failed_formulas)
        for (row, column), sign in limit_signs.items():
            if row < len(grid) and column < len(grid[row]) and type(grid[row][column]) in (int, float):
                grid[row][column] = sign + format_cell(grid[row][column], decimal)
        # A row with nothing but the continuation of merged cells is empty.
        has_content = [any(cell != "" for cell in cells) for cells in grid]
        for (top, column), (bottom, _) in merged_ranges:
            if grid and column < len(grid[0]):
                for cells in grid[top + 1 : bottom + 1]:
                    cells[column] = grid[top][column]
        error_type = python_calamine.CellError
        for index, cells in enumerate(grid):
            texts = [cell.value if type(cell) is error_type else format_cell(cell, decimal) for cell in cells]
            if has_content[index] and any(map(str.strip, texts)):
                yield index + 1, texts

    def _overwrite_cells(self, grid: list[list[Any]], texts: CellTexts) -> None:
        """Write `texts` into `grid`, which ends at the last cell with a value and so may have to grow."""
        row_count = max(len(grid), *(row + 1 for row, _ in texts))
        column_count = max(len(grid[0]) if grid else 0, *(column + 1 for _, column in texts))
        validate_table_size(self._name, row_count, column_count)
        grid += [[] for _ in range(row_count - len(grid))]
        for cells in grid:
            cells += [""] * (column_count - len(cells))
        for (row, column), text in texts.items():
            grid[row][column] = text

    def _inspect_sheet(self, sheet_name: str) -> tuple[CellTexts, CellTexts]:
        """Return the formulas that have no usable result, and the signs that number formats put before limits.

        The sheet's size is validated too, because calamine aborts the process if the sheet does not fit in memory.
        """
        if self._archive and self._is_open_document:
            return find_failed_formulas(self._archive.read("content.xml"), sheet_name), {}
        if self._archive is None or "xl/workbook.xml" not in self._archive.namelist():
            return {}, {}
        workbook_xml = self._archive.read("xl/workbook.xml")
        sheet_xml = _read_sheet_xml(self._archive, workbook_xml, sheet_name)
        try:
            self._validate_references(_SHEET_DIMENSION.findall(sheet_xml, 0, 5000) or [_LAST_POSSIBLE_CELL])
        except InputError:
            # The declared dimension includes cells that are only formatted, so the filled cells decide.
            self._validate_references(_FILLED_CELL.findall(sheet_xml))
        is_stale = bool(re.search(rb'fullCalcOnLoad="(1|true)"', workbook_xml))
        has_styles = "xl/styles.xml" in self._archive.namelist() and not self._legacy
        limit_signs = find_limit_signs(self._archive.read("xl/styles.xml"), sheet_xml) if has_styles else {}
        return find_unsaved_formulas(sheet_xml, is_stale=is_stale), limit_signs

    def _validate_references(self, references: list[tuple[bytes, bytes]]) -> None:
        """Raise if the sheet that spans `references`, which are column letters and row numbers, is too large."""
        row_count = max((int(row) for _, row in references), default=0)
        distinct_letters = {letters for letters, _ in references}
        column_count = max((parse_column_letters(letters.decode()) for letters in distinct_letters), default=0)
        validate_table_size(self._name, row_count, column_count)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert the exceptions that a damaged or encrypted file causes to `InputError`."""
        import python_calamine

        try:
            yield
        except InputError:
            raise
        except python_calamine.PasswordError:
            raise InputError(f"{self._name} is locked with a password; save a copy without one") from None
        except (
            python_calamine.CalamineError,
            zipfile.BadZipFile,
            zlib.error,
            ElementTree.ParseError,
            EOFError,
            LookupError,
            OSError,
            RuntimeError,
            StopIteration,
            ValueError,
        ) as error:
            cause = truncate_text(str(error), 100)
            raise InputError(f"{self._name} cannot be read as a workbook ({cause}); save it again, or as CSV") from None


def _read_sheet_xml(archive: zipfile.ZipFile, workbook_xml: bytes, sheet_name: str) -> bytes:
    """Return the member of an .xlsx archive that holds the sheet `sheet_name`."""
    sheets = ElementTree.fromstring(workbook_xml).iterfind(".//{*}sheet")
    (sheet,) = (element for element in sheets if element.get("name") == sheet_name)
    relationship_id = next(value for key, value in sheet.items() if key.endswith("}id"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(element.attrib["Target"] for element in relationships if element.get("Id") == relationship_id)
    return archive.read(target[1:] if target.startswith("/") else f"xl/{target}")


def _validate_open_document_size(name: str, content_xml: bytes) -> None:
    """On opening a file, calamine expands every repeated row and cell that precedes a value."""
    for sheet_xml in content_xml.split(b"<table:table ")[1:]:
        rows = sheet_xml.split(b"<table:table-row")[1:]
        column_count = max((_count_expanded(row, b"<table:table-cell", b"columns") for row in rows), default=0)
        row_count = _count_expanded(sheet_xml, b"<table:table-row", b"rows")
        validate_table_size(name, row_count, column_count)


def _count_expanded(xml: bytes, tag: bytes, dimension: bytes) -> int:
    """Return the number of `tag` elements up to the last value, with their repeats along `dimension`."""
    filled_xml = xml[: max(xml.rfind(b"value-type"), 0)]
    repeat_counts = re.findall(dimension + rb'-repeated="([0-9]+)"', filled_xml)
    return filled_xml.count(tag) + sum(int(count) - 1 for count in repeat_counts)
