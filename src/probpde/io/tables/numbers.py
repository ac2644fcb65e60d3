"""Parsing of numbers. The decimal separator is given by the user or evident from the cells, and never guessed."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from probpde.errors import InputError, truncate_text
from probpde.io.tables.dates import Locate, is_date
from probpde.io.tables.durations import is_clock
from probpde.numerics.arrays import Floats

DECIMAL_KEY_HINT = 'say which is the decimal mark with decimal = "," or decimal = "."'

_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}
# Also typographic dashes, Fortran's exponent letter, and typographic thousands separators.
_TO_ASCII = _FULL_WIDTH_TO_ASCII | str.maketrans("−–‐‑dD’\u00a0\u202f\u2009", "----ee'   ")


def _compile_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    ungrouped = rf"(?:[0-9]+(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands}' ][0-9]{{3}})+(?:[{decimal}][0-9]+)?"
    return re.compile(rf"[-+]?(?:{ungrouped}|{grouped})")


# Both are keyed by the decimal separator.
_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_TO_FLOAT_LITERAL = {".": str.maketrans("", "", ",' "), ",": str.maketrans(",", ".", ".' ")}
# A number such as 1,234, which is valid with either decimal separator.
_AMBIGUOUS_NUMBER = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_AMBIGUOUS_LINE = re.compile(f"^{_AMBIGUOUS_NUMBER}", re.MULTILINE)
_UNAMBIGUOUS_LINE = re.compile(f"^(?!{_AMBIGUOUS_NUMBER})[-+0-9' ]*[.,].*", re.MULTILINE)
_LIMIT_SIDES = dict.fromkeys("<≤⩽≦＜", -1) | dict.fromkeys(">≥⩾≧＞", 1)
_NON_DETECT = r"(?:n[./]?d\.?|b?dl|lo[dq])"
# As in <0.5, "< 0.5", <=0.5, "ND (<0.5)", and "<0.5 U" or "0.5 U" with the US EPA's qualifier for a non-detect.
_CENSORED_CELL = re.compile(
    rf"(?:{_NON_DETECT}\s*)?(\()?(?P<sign>[{''.join(_LIMIT_SIDES)}])=?\s*(?P<limit>.{{1,40}}?)(?(1)\))(?:\s*UJ?)?"
    r"|(?P<qualified_limit>.{1,40}?)\s*(?-i:UJ?)",
    re.IGNORECASE,
)
_CENSORING_CHARACTER = re.compile(f"[{''.join(_LIMIT_SIDES)}U]")
_UNQUANTIFIED_LIMIT = re.compile(rf"[<>]\s*[^\W\d]+|{_NON_DETECT}", re.IGNORECASE)
_MISSING_VALUE_TEXT = re.compile(
    r"[-+]?(nan|inf(inity)?)|n[./]?[ad]\.?|null|none|missing|err(or)?|fail(ed)?|<?(b?dl|lo[dq])|dry|-+|[#?].*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class DecimalFormat:
    """The information about a table's decimal separator from outside the column being parsed."""

    specified: str | None = None
    """The value of the key `decimal`."""
    sample_cells: Callable[[], Sequence[str]] = list
    """Returns cells from the whole table. It is called only for an ambiguous column."""
    default: str | None = "."
    """The separator to assume if no cell determines it."""
    has_keys: bool = True
    """Whether error messages may suggest keys such as `decimal`."""


def is_number(cell: str) -> bool:
    text = cell.strip().translate(_TO_ASCII)
    return any(pattern.fullmatch(text) for pattern in _NUMBER_PATTERNS.values())


def is_value(cell: str) -> bool:
    """Return whether `cell` is a number, a limit, a date or a time."""
    return is_number(cell) or is_date(cell.strip()) or is_clock(cell.strip()) or is_limit(cell)


def is_limit(cell: str) -> bool:
    """Return whether `cell` is a number after a sign such as <. A qualifier alone could also be a unit or a label."""
    return _split_limit(cell)[1] != 0 and not _LIMIT_SIDES.keys().isdisjoint(cell)


def split_limits(cells: list[str]) -> tuple[list[str], Floats]:
    """Return `cells` with each censored one replaced by its limit, and the side: -1 below, 1 above, or else 0.

    >>> split_limits(["< 0,5", "2", "≥10", "ND (<1)", "3 U"])
    (['0,5', '2', '10', '1', '3'], array([-1.,  0.,  1., -1., -1.]))
    """
    # A U in every cell is a unit.
    if not _CENSORING_CHARACTER.search("".join(cells)) or all(
        cell.endswith("U") and not is_limit(cell) for cell in cells if cell
    ):
        return cells, np.zeros(len(cells))
    pairs = [_split_limit(cell) for cell in cells]
    return [limit for limit, _ in pairs], np.array([side for _, side in pairs], dtype=float)


def _split_limit(cell: str) -> tuple[str, int]:
    match = _CENSORING_CHARACTER.search(cell) and _CENSORED_CELL.fullmatch(cell.strip())
    if not match or not is_number(limit := match["limit"] or match["qualified_limit"]):
        return cell, 0
    return limit, _LIMIT_SIDES[match["sign"] or "<"]


def is_missing_value_text(cell: str) -> bool:
    return bool(_MISSING_VALUE_TEXT.fullmatch(cell))


def parse_numbers(cells: Sequence[str], decimal_format: DecimalFormat, locate: Locate) -> Floats:
    """Return one column as an array of shape (cells,), with NaN for empty cells.

    >>> parse_numbers(["1.234,5", "−2,5D-1", ""], DecimalFormat(), str).tolist()
    [1234.5, -0.25, nan]

    Raises:
        InputError: If a cell is not a finite number, or the decimal separator is ambiguous.
    """
    if not cells:
        return np.empty(0)
    column = _join_cells(cells)
    decimal = decimal_format.specified or _detect_decimal_separator(column, decimal_format, locate)
    numbers = _convert_lines(column, decimal)
    for index in np.flatnonzero(~np.isfinite(numbers)).tolist():
        cell = cells[index]
        if not cell:
            continue
        if np.isinf(numbers[index]):
            explanation = "is too large; correct it"
        else:
            explanation = _explain_invalid_number(cell, decimal, decimal_format)
        raise InputError(f"{locate(index)}: '{truncate_text(cell, 30)}' {explanation}")
    thousands = "," if decimal == "." else "."
    if not decimal_format.specified and thousands in column and not re.search(rf"[{thousands}][0-9]{{3}}[.,]", column):
        # In a column of 0.75 and 1.5, a single 1,250 is as likely to be a typo as to mean 1250.
        index = column.count("\n", 0, column.index(thousands))
        raise _build_ambiguity_error(cells[index], locate(index), decimal_format)
    return numbers


def _join_cells(cells: Sequence[str]) -> str:
    """Return one cell on each line, so that one regular expression search covers a million cells."""
    column = "\n".join(cells)
    if column.count("\n") >= len(cells):
        column = "\n".join(cell.replace("\n", "?") for cell in cells)
    return column.translate(_TO_ASCII)


def _convert_lines(column: str, decimal: str) -> Floats:
    """Return the number on each line of `column`, or NaN."""
    if re.fullmatch(rf"[-+0-9eE\n{decimal}]*", column):
        with suppress(ValueError):
            return np.array([cell or "nan" for cell in column.replace(decimal, ".").split("\n")], dtype=float)
    pattern = _NUMBER_PATTERNS[decimal]
    to_literal = _TO_FLOAT_LITERAL[decimal]
    cells = column.split("\n")
    return np.array([float(cell.translate(to_literal)) if pattern.fullmatch(cell) else np.nan for cell in cells])


def _detect_decimal_separator(column: str, decimal_format: DecimalFormat, locate: Locate) -> str:
    # The search for evidence would scan every cell of a column of integers.
    if "." not in column and "," not in column:
        return "."
    if separators := _find_evident_separators(column, max_count=1):
        return separators.pop()
    match = _AMBIGUOUS_LINE.search(column)
    if not match:
        return "."

    # The column holds only integers and numbers such as 1,234, so it has to agree with the rest of the table.
    separator = match.group()[-4]
    table_separators = _find_evident_separators(_join_cells(decimal_format.sample_cells()))
    if table_separators == {separator}:
        return separator
    # No program writes 850 and 1.200 in one column if the latter means 1.2.
    seems_grouped = all(re.search(pattern, column, re.MULTILINE) for pattern in (r"^-?\d{3}$", r"^-?\d\d?\.\d\d0$"))
    if separator == decimal_format.default and table_separators != {","} and not seems_grouped:
        return separator
    index = column.count("\n", 0, match.start())
    raise _build_ambiguity_error(match.group(), locate(index), decimal_format)


def _find_evident_separators(column: str, max_count: int = 2) -> set[str]:
    """Return the decimal separators of the cells that have only one interpretation."""
    separators: set[str] = set()
    for match in _UNAMBIGUOUS_LINE.finditer(column):
        separators |= {decimal for decimal, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(match.group())}
        if len(separators) >= max_count:
            break
    return separators


def _build_ambiguity_error(cell: str, location: str, decimal_format: DecimalFormat) -> InputError:
    if decimal_format.has_keys:
        hint = DECIMAL_KEY_HINT
    else:
        hint = "write the numbers without a thousands separator, and with a fourth digit after a decimal mark"
    return InputError(f"{location}: the mark in '{cell}' could be a decimal mark or a thousands separator; {hint}")


def _explain_invalid_number(cell: str, decimal: str, decimal_format: DecimalFormat) -> str:
    """Return the part of the error message that follows the quoted cell."""
    if is_number(cell):
        source = f'decimal = "{decimal}" says' if decimal_format.specified else "its column"
        return f"has another decimal mark than {source}; write it with '{decimal}'"
    if cell.startswith("="):
        return "is a formula with no saved value; open the file in a spreadsheet program and save it"
    return f"is not a number; {_build_text_hint(cell, has_keys=decimal_format.has_keys)}"


def _build_text_hint(cell: str, *, has_keys: bool) -> str:
    if has_keys and is_date(cell):
        return 'for dates, give the column a `since`, as in columns = { t = { column = 1, since = "2016-06-28" } }'
    if has_keys and is_clock(cell):
        return 'to read times as seconds, write columns = { t = { column = 1, since = "1900-01-01" } }'
    if is_limit(cell):
        return "a limit is allowed only in the measured column of a [[data]] block"
    if has_keys and _UNQUANTIFIED_LIMIT.fullmatch(cell):
        return (
            f'write the limit, as in <0.5, or if it marks a missing value, add missing = ["{truncate_text(cell, 30)}"]'
        )
    if is_missing_value_text(cell):
        if not has_keys:
            return "correct it"
        return f'correct it, or if it marks a missing value, add missing = ["{truncate_text(cell, 30)}"]'
    is_parenthesised = cell.startswith("(") and cell.endswith(")") and is_number(cell[1:-1])
    if is_parenthesised or is_number(cell.removesuffix("-")):
        return "write a negative number with the minus sign first"
    with_unit = re.fullmatch(r"(.{0,40}[0-9]) ?([^\d\s.,]+)", cell)
    if with_unit and is_number(with_unit[1]):
        return f"keep only the number, and put the unit '{truncate_text(with_unit[2], 12)}' in the header"
    # A cell with digits is a typo, and not a missing-value code.
    if has_keys and not re.search(r"\d", cell):
        return "correct it or leave it empty, or list it in `missing`"
    return "correct it or leave it empty"
