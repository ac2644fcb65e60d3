"""One interface to the columns of delimited text, workbooks and DataFrames."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probpde.errors import InputError, format_names, truncate_text
from probpde.io.tables.data_rows import FOOTER_ROW_COUNT, DataRows, reject_summary_rows
from probpde.io.tables.delimited_text import DelimitedText
from probpde.io.tables.headers import (
    MAX_LEADING_ROW_COUNT,
    ColumnRequest,
    Row,
    build_missing_header_error,
    find_header,
    is_spreadsheet_error,
)
from probpde.io.tables.numbers import DecimalFormat, parse_numbers, split_limits
from probpde.io.tables.time_columns import TimeColumn
from probpde.io.tables.workbooks import Workbook, format_cell, is_workbook
from probpde.io.text import read_bytes, validate_table_size
from probpde.numerics.arrays import Floats, Indices

__all__ = ["ColumnRequest", "Table", "open_table", "read_raw_sheets"]

# The header search stops after this many cells, however few rows they fill.
_MAX_LEADING_CELL_COUNT = 300_000
# The cells that are held as Python strings at one time.
_BATCH_CELL_COUNT = 2000
# The cells that are searched for evidence of the decimal separator.
_SAMPLE_CELL_COUNT = 100_000
# As R, Campbell loggers, MATLAB, NumPy, C and pandas write a missing value.
_MISSING_TEXTS = frozenset({"NA", "NAN", "NaN", "nan", "-nan", "<NA>", "NaT"})


@dataclass(frozen=True)
class Table:
    """The data rows of a table. Cells are parsed on demand, so an invalid cell in an unused row is no error."""

    name: str
    location: str
    """The name, with the sheet if there are several."""
    headers: Sequence[str]
    row_numbers: Indices
    """The number of each data row, as an editor shows it."""
    get_cells: Callable[[int, Indices], list[str]]
    """Returns the cells at a column position from 0, in the given rows."""
    request: ColumnRequest
    decimal_format: DecimalFormat
    get_numeric_column: Callable[[int], Floats | None] = lambda position: None
    """Returns the whole column at a position, if it is stored as numbers."""
    skipped_counts: Mapping[str, int] = field(default_factory=dict)
    """The number of rows below the header that hold no data, by reason."""

    def __len__(self) -> int:
        return len(self.row_numbers)

    def has_column(self, column: str) -> bool:
        return column in self.headers or column in self.request.aliases

    def locate_row(self, row: int) -> str:
        return f"{self.location}, row {self.row_numbers[row]}"

    def read_labels(self, column: str, rows: Indices) -> list[str]:
        """Return the texts of `column` in `rows`, with "" for a missing value."""
        cells = self.get_cells(self._find_position(column), rows)
        # NA is a valid label, unless `missing` lists it.
        cells = _clear_missing_cells(cells, frozenset(self.request.missing_texts))
        distinct_cells = dict.fromkeys(cells)
        for cell in distinct_cells:
            if not self.request.legacy and (is_spreadsheet_error(cell) or re.match("=[^=]", cell)):
                raise InputError(
                    f"{self.locate_row(rows[cells.index(cell)])}, column {column}: '{truncate_text(cell, 30)}' is a "
                    "spreadsheet error or an unsaved formula, not a label; correct it, or list it in `missing`"
                )
        # macOS stores an accent as a separate combining character.
        normalised = {cell: unicodedata.normalize("NFC", cell) for cell in distinct_cells}
        return [normalised[cell] for cell in cells]

    def read_numbers(self, column: str, rows: Indices) -> Floats:
        """Return `column` as an array of shape (rows,), with NaN for a missing value. Dates become seconds."""
        position = self._find_position(column)
        if column not in self.request.dates:
            return self._read_numbers_at(position, rows, column)
        time_column = TimeColumn(
            name=column,
            position=position,
            location=self.location,
            headers=self.headers,
            row_numbers=self.row_numbers,
            request=self.request,
            get_cells=self._get_value_cells,
            read_numbers=self._read_numbers_at,
        )
        return time_column.read_seconds(rows)

    def read_censored_numbers(self, column: str, rows: Indices) -> tuple[Floats, Floats]:
        """Like `read_numbers`, but a cell such as <10 gives its limit. Also return each side, as in `split_limits`."""
        position = self._find_position(column)
        if self.get_numeric_column(position) is not None:
            return self._read_numbers_at(position, rows, column), np.zeros(len(rows))
        cells, sides = split_limits(self._get_value_cells(position, rows))
        return self._parse_cells(cells, rows, column), sides

    def get_whole_rows(self, rows: Indices) -> list[tuple[str, ...]]:
        columns = [self.get_cells(position, rows) for position in range(len(self.headers))]
        return list(zip(*columns, strict=True))

    def _get_value_cells(self, position: int, rows: Indices) -> list[str]:
        return _clear_missing_cells(self.get_cells(position, rows), _MISSING_TEXTS.union(self.request.missing_texts))

    def _read_numbers_at(self, position: int, rows: Indices, column: str = "") -> Floats:
        stored = self.get_numeric_column(position)
        if stored is not None and not np.isinf(stored[rows]).any():
            return stored[rows]
        return self._parse_cells(self._get_value_cells(position, rows), rows, column)

    def _parse_cells(self, cells: Sequence[str], rows: Indices, column: str) -> Floats:
        return parse_numbers(
            cells, self.decimal_format, lambda index: f"{self.locate_row(rows[index])}, column {column}"
        )

    def _find_position(self, column: str) -> int:
        position, *others = self.request.find_candidates(column, self.headers)
        if others:
            hint = "rename one"
            if self.request.has_keys:
                hint = f"choose one with columns = {{ {column} = {position + 1} }}"
            raise InputError(
                f"{self.location}: columns {position + 1} and {others[0] + 1} could both be '{column}'; {hint}"
            )
        return position


def _clear_missing_cells(cells: list[str], missing_texts: frozenset[str]) -> list[str]:
    if missing_texts.isdisjoint(cells):
        return cells
    return ["" if cell in missing_texts else cell for cell in cells]


def open_table(
    source: Any, request: ColumnRequest, *, base_directory: Path, sheet: str | None = None, decimal: str | None = None
) -> Table:
    """Find the header and the data rows of a table.

    Args:
        source: A path, a DataFrame, or a mapping from headers to arrays.
        request: The columns that the table must have.
        base_directory: The directory that a relative path starts from.
        sheet: The sheet of a workbook. By default, the only one that has the requested columns.
        decimal: The decimal separator. By default, it is detected for each column.
    """
    decimal_format = DecimalFormat(decimal, has_keys=request.has_keys)
    if not isinstance(source, str):
        return _build_frame_table(source, request, decimal_format)
    path = base_directory / source
    content = read_bytes(path)
    if is_workbook(content, path.suffix):
        workbook = Workbook(path.name, content, legacy=request.legacy)
        return _build_workbook_table(path.name, workbook, sheet, request, decimal_format)
    text = DelimitedText.from_bytes(path.name, content)
    del content
    delimiter, rows = text.split_rows(request, decimal)
    if delimiter == ";":
        # In a file with semicolons, 1.234 is as likely to be an integer with a thousands separator.
        decimal_format = replace(decimal_format, default=None)
    return _build_table(
        path.name, path.name, rows, request, decimal_format, line_count=text.line_count, delimiter=delimiter
    )


def read_raw_sheets(source: str, base_directory: Path, decimal: str | None = None) -> tuple[str, Iterator[list[Row]]]:
    """Return a file's name, and the non-empty rows of each sheet without header detection. Text is one sheet."""
    path = base_directory / source
    content = read_bytes(path)
    if is_workbook(content, path.suffix):
        workbook = Workbook(path.name, content)
        sheet_names = chain.from_iterable(workbook.list_sheet_groups(None))
        return path.name, (list(workbook.read_rows(sheet_name, decimal)) for sheet_name in sheet_names)
    # With a second column requested, a line such as 1,5 is two cells.
    request = ColumnRequest(["second"], {"second": 2}, ())
    _, rows = DelimitedText.from_bytes(path.name, content).split_rows(request, decimal)
    return path.name, iter([list(rows)])


def _take_leading_rows(rows: Iterator[Row]) -> list[Row]:
    """Consume and return the rows in which the header is searched for."""
    leading_rows = []
    cell_count = 0
    for number, cells in islice(rows, MAX_LEADING_ROW_COUNT):
        leading_rows.append((number, cells))
        cell_count += len(cells)
        if cell_count > _MAX_LEADING_CELL_COUNT:
            break
    return leading_rows


def _iterate_cells(rows: Sequence[Row]) -> Iterator[str]:
    return chain.from_iterable(cells for _, cells in rows)


def _build_workbook_table(
    name: str, workbook: Workbook, requested_sheet: str | None, request: ColumnRequest, decimal_format: DecimalFormat
) -> Table:
    """Return the table on the only sheet that has the requested columns."""

    def rank_sheet(rows: list[Row]) -> tuple[int, int]:
        return request.count_mentions(" ".join(_iterate_cells(rows))), len(rows)

    # If no sheet matches, the error describes the closest one.
    closest_rows: list[Row] = []
    for sheet_names in workbook.list_sheet_groups(requested_sheet):
        matching_sheets = {}
        for sheet_name in sheet_names:
            rows = workbook.read_rows(sheet_name, decimal_format.specified)
            leading_rows = _take_leading_rows(rows)
            if find_header(leading_rows, request):
                matching_sheets[sheet_name] = chain(leading_rows, rows)
            closest_rows = max(closest_rows, leading_rows, key=rank_sheet)
        if not matching_sheets:
            continue
        sheet_name = next(iter(matching_sheets))
        if len(matching_sheets) > 1:
            hint = f'choose with sheet = "{sheet_name}"' if request.has_keys else "keep only one in the file"
            raise InputError(f"{name}: the sheets {format_names(matching_sheets)} all have the columns; {hint}")
        is_only_sheet = len(sheet_names) == 1 and requested_sheet is None
        location = name if is_only_sheet else f"{name}, sheet '{sheet_name}'"
        return _build_table(name, location, matching_sheets[sheet_name], request, decimal_format)
    raise build_missing_header_error(name, closest_rows, request)


def _build_table(
    name: str,
    location: str,
    rows: Iterator[Row],
    request: ColumnRequest,
    decimal_format: DecimalFormat,
    *,
    line_count: int = 0,
    delimiter: str | None = None,
) -> Table:
    """Return the table in the `rows` of a sheet or a text file. Only text has a `line_count` and a `delimiter`."""
    leading_rows = _take_leading_rows(rows)
    header = find_header(leading_rows, request)
    if header is None:
        raise build_missing_header_error(location, leading_rows, request)
    column_count = len(header.names)
    validate_table_size(location, line_count, column_count)

    positions = request.find_positions(header.names)
    data_rows = DataRows(location, leading_rows, header, positions, delimiter, request.legacy)
    rows_below_header = chain(leading_rows[header.data_start :], rows)
    row_numbers, grid = _collect_grid(data_rows.filter_rows(rows_below_header), column_count)
    data_rows.validate_comments(lambda: grid[:, 0].tolist())
    if row_numbers:
        # Spreadsheets put subtotals among the measurements, and other summaries below them.
        is_candidate = np.asarray(np.strings.endswith(grid, "otal").any(axis=1))
        is_candidate[-FOOTER_ROW_COUNT:] = True
        candidates = ((row_numbers[row], grid[row].tolist()) for row in np.flatnonzero(is_candidate).tolist())
        reject_summary_rows(location, grid[0].tolist(), candidates)

    sample_stride = 1 + grid.size // _SAMPLE_CELL_COUNT
    return Table(
        name=name,
        location=location,
        headers=header.names,
        row_numbers=np.array(row_numbers, dtype=int),
        get_cells=lambda position, indices: grid[indices, position].tolist(),
        request=request,
        decimal_format=replace(decimal_format, sample_cells=lambda: grid[::sample_stride].ravel().tolist()),
        skipped_counts=data_rows.skipped_counts,
    )


def _collect_grid(rows: Iterator[Row], column_count: int) -> tuple[list[int], NDArray[Any]]:
    """Return the row numbers, and the stripped cells as an array of shape (rows, column_count)."""
    # As Python lists and strings, a million rows would take four times the memory.
    string_dtype = np.dtypes.StringDType()
    blocks: list[Any] = [np.empty((0, column_count), dtype=string_dtype)]
    row_numbers: list[int] = []
    for batch in batched(rows, 1 + _BATCH_CELL_COUNT // column_count, strict=False):
        row_numbers += [number for number, _ in batch]
        cells = list(map(str.strip, _iterate_cells(batch)))
        blocks.append(np.array(cells, dtype=string_dtype).reshape(-1, column_count))
    return row_numbers, np.concatenate(blocks)


def _convert_to_frame(source: Any) -> Any:
    """Return a DataFrame or a mapping of columns as a DataFrame, with any named index as a column."""
    import pandas as pd

    try:
        frame = pd.DataFrame(source)
    except (TypeError, ValueError) as error:
        cause = truncate_text(str(error), 100)
        raise InputError(f"a path, a DataFrame or a mapping of equally long columns is needed ({cause})") from None
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    return frame


def _build_frame_table(source: Any, request: ColumnRequest, decimal_format: DecimalFormat) -> Table:
    name = "the table"
    frame = _convert_to_frame(source)
    headers = [str(label).strip() for label in frame.columns]
    if request.find_missing_names(headers):
        raise build_missing_header_error(name, [(0, headers)] if headers else [], request)

    def get_cells(position: int, rows: Indices) -> list[str]:
        column = frame.iloc[rows, position]
        cells = column.astype(object).where(column.notna(), "")
        return [format_cell(cell, decimal_format.specified).strip() for cell in cells]

    def get_numeric_column(position: int) -> Floats | None:
        column = frame.iloc[:, position]
        return column.to_numpy(dtype=float, na_value=np.nan) if column.dtype.kind in "fiub" else None

    if len(frame):
        # The first row, and the footer.
        indices = np.r_[0, np.arange(len(frame))[-FOOTER_ROW_COUNT:]]
        text_positions = [position for position, dtype in enumerate(frame.dtypes) if dtype.kind == "O"]
        text_columns = [get_cells(position, indices) for position in text_positions]
        rows = [(row + 1, [column[index] for column in text_columns]) for index, row in enumerate(indices.tolist())]
        _, first_row = rows[0]
        reject_summary_rows(name, first_row, rows)
    return Table(
        name=name,
        location=name,
        headers=headers,
        row_numbers=np.arange(1, len(frame) + 1),
        get_cells=get_cells,
        request=request,
        decimal_format=decimal_format,
        get_numeric_column=get_numeric_column,
    )
