"""Splitting of lines whose columns are aligned with spaces, and whose cells may contain spaces too."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from probpde.errors import InputError
from probpde.io.tables.dates import is_date
from probpde.io.tables.durations import is_clock
from probpde.io.tables.headers import ColumnRequest, parse_header_names
from probpde.io.tables.numbers import is_value

MAX_INSPECTED_LINE_LENGTH = 2000
"""Format detection examines only this many characters of a line."""

_MAX_HEADER_CANDIDATE_COUNT = 20

_COMMENT_PREFIX = r"(?:^[#%]+\s+)?"
_QUOTED = r'"[^"]*"(?!\S)'
# A no-break space may separate thousands, and a normal space may precede a header's unit.
_WORD = r"(?:(?<=\d)[\u00a0\u202f](?=\d{3}(?!\d))|\S)+(?:\s[(\[][^()\[\]]*[)\]])?"
_SPACED_LIMIT = r"[<>≤≥]=? [-+.\d]\S*"
# COMSOL ends a header with the solution's parameters: "T (K) @ t=60" or "T (K) @ 2: t=60, k=1".
_COMSOL_PARAMETERS = r"(?:\s@\s(?:\d+:\s)?(?:[^\s=]+=\S+,\s)*[^\s=]+=\S+)?"

# Each of these matches one cell.
_WORD_CELL = re.compile(rf"{_COMMENT_PREFIX}(?:{_QUOTED}|{_WORD}{_COMSOL_PARAMETERS})")
_COMPOUND_CELL = re.compile(rf"\d[-/.\d]{{5,9}} \d\d?:\S+(?: [AP]M\b)?|{_SPACED_LIMIT}|{_WORD_CELL.pattern}")
_PHRASE_CELL = re.compile(rf"{_COMMENT_PREFIX}\S+(?:[^\S\t]\S+)*")
_COMMA_SEPARATED_CELL = re.compile(r"[^,;\s][^,;]*")
_HEADER_CELL_PATTERNS = (_PHRASE_CELL, _WORD_CELL, _COMMA_SEPARATED_CELL)

# For an ASCII line without these, `str.split` gives the same cells as `_WORD_CELL`.
_SPECIAL_CHARACTER = re.compile(r'["#%(\[@]')
_TRAILING_COMMENT = re.compile(r"(?<=[^#%\s])\s+#\s.*")


def build_line_splitter(
    file_name: str, sample_lines: Sequence[str], header_lines: Sequence[str], request: ColumnRequest
) -> Callable[[str], list[str]]:
    """Return a function that splits a stripped line into cells.

    Any whitespace separates two cells, unless the header shows that timestamps, limits or labels contain spaces.

    Args:
        file_name: For error messages.
        sample_lines: Typical data lines.
        header_lines: The lines that could be the header.
        request: The columns to find.
    """
    sample_lines = [line for line in sample_lines if _has_value_word(line)] or sample_lines
    pattern = _select_cell_pattern(file_name, sample_lines, header_lines, request)
    column_count = _count_columns(pattern, sample_lines)
    stripped_headers = {line.strip() for line in header_lines}

    def split_line(line: str) -> list[str]:
        is_simple = pattern is _WORD_CELL and line.isascii() and not _SPECIAL_CHARACTER.search(line)
        cells = line.split() if is_simple else _split_cells(pattern, line)
        is_header = line in stripped_headers
        if len(cells) == column_count and not is_header:
            return cells
        if is_header or not any(map(is_value, cells)):
            splits = [_split_cells(header_pattern, line) for header_pattern in _HEADER_CELL_PATTERNS]
            if is_header:
                splits = [split for split in splits if split and _has_all_columns(split, request)] or splits
            return next((split for split in splits if len(split) == column_count), cells)
        # Long numbers can reduce the padding between two columns to one space, and a limit may contain one.
        retried = _split_cells(_COMPOUND_CELL, line)
        return retried if len(retried) == column_count and all(map(is_value, retried)) else cells

    return split_line


def _split_cells(pattern: re.Pattern[str], line: str) -> list[str]:
    line = line.strip()
    if "#" in line:
        line = _TRAILING_COMMENT.sub("", line)
    return [cell.strip('"') for cell in pattern.findall(line)]


def _has_value_word(line: str) -> bool:
    return any(map(is_value, _split_cells(_WORD_CELL, line[:MAX_INSPECTED_LINE_LENGTH])))


def _has_all_columns(header_cells: Sequence[str], request: ColumnRequest) -> bool:
    return not request.find_missing_names(parse_header_names(header_cells))


def _count_columns(pattern: re.Pattern[str], sample_lines: Sequence[str]) -> int:
    """Return the most common number of cells in a line. In a tie, later lines take precedence."""
    cell_counts = Counter(len(_split_cells(pattern, line)) for line in reversed(sample_lines))
    return cell_counts.most_common(1)[0][0] if sample_lines else 0


def _select_cell_pattern(
    file_name: str, sample_lines: Sequence[str], header_lines: Sequence[str], request: ColumnRequest
) -> re.Pattern[str]:
    """Return the pattern that splits the data lines into as many cells as the header has."""

    def has_matching_header(data_pattern: re.Pattern[str], header_pattern: re.Pattern[str]) -> bool:
        column_count = _count_columns(data_pattern, sample_lines)
        splits = (_split_cells(header_pattern, line) or [""] for line in header_lines[:_MAX_HEADER_CANDIDATE_COUNT])
        return any(len(cells) == column_count and _has_all_columns(cells, request) for cells in splits)

    has_phrases = _count_columns(_PHRASE_CELL, sample_lines) != _count_columns(_WORD_CELL, sample_lines)
    if has_phrases and has_matching_header(_PHRASE_CELL, _PHRASE_CELL):
        return _PHRASE_CELL
    if request.named_count:
        for pattern in (_WORD_CELL, _COMPOUND_CELL):
            if any(has_matching_header(pattern, header_pattern) for header_pattern in _HEADER_CELL_PATTERNS):
                return pattern
    elif sample_lines:
        return _select_pattern_without_header(file_name, sample_lines[-1], request)
    return _WORD_CELL


def _select_pattern_without_header(file_name: str, line: str, request: ColumnRequest) -> re.Pattern[str]:
    """Decide whether the requested column numbers count a date and its time as one column or as two."""
    words = _split_cells(_WORD_CELL, line)
    merged_cells = _split_cells(_COMPOUND_CELL, line)
    clock_positions = (index for index in range(1, len(words)) if is_clock(words[index]) and is_date(words[index - 1]))
    clock_position = next(clock_positions, len(words))
    positions = request.explicit_positions
    last_position = max(positions, default=0)
    if last_position < clock_position or last_position >= len(merged_cells):
        return _WORD_CELL
    # A column of numbers cannot be the time of day.
    if any(request.resolve_alias(name) == clock_position + 1 and name not in request.dates for name in request.names):
        return _COMPOUND_CELL
    if clock_position not in positions and merged_cells == _split_cells(_PHRASE_CELL, line):
        raise InputError(
            f"{file_name}: '{merged_cells[clock_position - 1]}' could count as one column or as two; in `columns`, "
            "name the columns by their headers instead of their positions, and add a header if there is none"
        )
    return _WORD_CELL
