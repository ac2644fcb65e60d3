"""Reading of a square matrix, with or without row and column labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from probpde.errors import InputError
from probpde.io.tables.headers import Row, get_filled_width
from probpde.io.tables.numbers import DecimalFormat, is_number, parse_numbers
from probpde.io.tables.reader import read_raw_sheets
from probpde.numerics.arrays import Floats


def read_matrix(source: Any, base_directory: Path, decimal: str | None = None) -> Floats:
    """Return a finite matrix of shape (n, n).

    Args:
        source: A path, an array or a DataFrame. In a workbook, the first sheet with a square matrix is used.
        base_directory: The directory that a relative path starts from.
        decimal: The decimal separator, or None to detect it.
    """
    if not isinstance(source, str):
        return _convert_array(source)
    name, sheets = read_raw_sheets(source, base_directory, decimal)
    widest_rows: list[Row] = []
    for rows in map(_strip_labels, sheets):
        if rows and all(len(cells) == len(rows) for _, cells in rows):
            return _parse_matrix(name, rows, decimal)
        widest_rows = max(widest_rows, rows, key=_get_first_row_width)
    if not widest_rows:
        raise InputError(f"{name} has no rows of numbers")
    row_count = len(widest_rows)
    number, cells = next((number, cells) for number, cells in widest_rows if len(cells) != row_count)
    raise InputError(
        f"{name} is not square: it has {row_count} rows, and row {number} has {len(cells)} numbers. "
        "Give the whole matrix, with a row and a column for each measurement"
    )


def _get_first_row_width(rows: Sequence[Row]) -> int:
    return len(rows[0][1]) if rows else 0


def _convert_array(source: Any) -> Floats:
    try:
        matrix = np.array(source, dtype=float)
    except TypeError, ValueError:
        raise InputError("a path, or a square array of numbers, is needed") from None
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
        raise InputError(f"a path, or a square array, is needed, not one of shape {matrix.shape}")
    if not np.isfinite(matrix).all():
        raise InputError("the array has entries that are not finite numbers")
    return matrix


def _strip_labels(all_rows: Sequence[Row]) -> list[Row]:
    """Return the rows that hold numbers, without comments, trailing empty cells, and row and column labels."""
    rows = []
    for number, raw_cells in all_rows:
        cells = [cell.strip() for cell in raw_cells]
        if any(map(is_number, cells)) and not cells[0].startswith(("#", "%")):
            rows.append((number, cells[: get_filled_width(cells)]))
    if not rows:
        return []
    _, first_cells = rows[0]
    _, last_cells = rows[-1]
    has_empty_corner = not first_cells[0]
    has_extra_row = len(rows) == len(last_cells) + 1
    if has_empty_corner or (has_extra_row and _are_labels(first_cells)):
        rows = rows[1:]
    has_extra_column = all(len(cells) == len(rows) + 1 for _, cells in rows)
    if has_extra_column and (has_empty_corner or _are_labels([cells[0] for _, cells in rows])):
        return [(number, cells[1:]) for number, cells in rows]
    return rows


def _are_labels(cells: Sequence[str]) -> bool:
    """Return whether `cells` are all text, or consecutive indices from 0 or 1 as pandas writes them."""
    index_sequences = ([str(first + index) for index in range(len(cells))] for first in (0, 1))
    return not any(map(is_number, cells)) or list(cells) in index_sequences


def _parse_matrix(name: str, rows: Sequence[Row], decimal: str | None) -> Floats:
    def locate_entry(index: int) -> str:
        row, column = divmod(index, len(rows))
        return f"{name}, row {rows[row][0]}, entry {column + 1}"

    cells = [cell for _, row_cells in rows for cell in row_cells]
    numbers = parse_numbers(cells, DecimalFormat(decimal), locate_entry)
    is_empty = ~np.isfinite(numbers)
    if is_empty.any():
        location = locate_entry(int(is_empty.argmax()))
        raise InputError(f"{location}: a number is needed; write 0 where two measurements are independent")
    return numbers.reshape(len(rows), -1)
