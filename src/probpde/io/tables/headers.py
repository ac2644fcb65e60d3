"""Detection of the header row, and matching of requested columns to headers."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from probpde.errors import InputError, format_names, truncate_text
from probpde.io.tables.numbers import is_value
from probpde.model.schema import ColumnSpec

MAX_LEADING_ROW_COUNT = 1000
"""The header has to be among this many non-empty rows."""

type Row = tuple[int, list[str]]
"""A row's number as an editor shows it, and its cells."""

# These two bound the cost of the search in a very wide table.
_MAX_HEADER_LENGTH = 200
_MAX_INSPECTED_CELL_COUNT = 50

_BRACKETED_UNIT = re.compile(r"[(\[].*[)\]]$", re.DOTALL)
_UNBRACKETED_UNIT = re.compile(r"(/|,| in | ?°).*", re.DOTALL)
_COMSOL_PARAMETERS = re.compile(r" @ .*", re.DOTALL)
# Spreadsheets write their errors with # in every language, and #### where a column is too narrow.
_SPREADSHEET_ERROR = re.compile(r"#(N/?[ABDV]|[¡¿]?[A-ZÀ-ÝА-Я/0_]{3,12}[!?]|#{2,})|Err:\d{3}")


@dataclass(frozen=True)
class ColumnRequest:
    """The columns to find: by their own names, or through `aliases` to a header or a column number from 1."""

    names: Collection[str]
    aliases: Mapping[str, int | str]
    declared_names: Collection[str]
    dates: Mapping[str, ColumnSpec] = field(default_factory=dict)
    """The columns that have a `since`."""
    has_keys: bool = True
    """Whether the keys `columns`, `sheet` and `decimal` can resolve an ambiguity. A file of points has no keys."""
    missing_texts: Collection[str] = ()
    """The texts in the key `missing`."""
    legacy: bool = False
    """Whether the table is a copy in an archive of format 1, which must give the rows that were originally fitted."""

    @property
    def named_count(self) -> int:
        """The number of columns that are requested by header."""
        return len(self.names) - len(self.explicit_positions)

    @property
    def explicit_positions(self) -> list[int]:
        """The positions, from 0, of the columns that are requested by number."""
        return [target - 1 for target in map(self.resolve_alias, self.names) if isinstance(target, int)]

    def resolve_alias(self, name: str) -> int | str:
        return self.aliases.get(name, name)

    def find_candidates(self, name: str, headers: Sequence[str]) -> list[int]:
        """Return the positions, from 0, of the headers that match `name` under the strictest rule that matches any."""
        target = self.resolve_alias(name)
        if isinstance(target, int):
            return [target - 1] if target <= len(headers) else []
        # The header `T` does not match `t` if the problem declares both, or requests both.
        reserved = set(map(self.resolve_alias, self.names))
        if name not in self.aliases:
            reserved.update(self.declared_names)
        truncated = [header[:_MAX_HEADER_LENGTH] for header in headers]
        without_brackets = [_BRACKETED_UNIT.sub("", header).strip() for header in truncated]
        without_units = [_UNBRACKETED_UNIT.sub("", header).strip() for header in without_brackets]
        without_parameters = [
            _BRACKETED_UNIT.sub("", _COMSOL_PARAMETERS.sub("", header)).strip() for header in truncated
        ]
        normalised_target = _normalise_header(target)
        for variants, is_exact in (
            (headers, True),
            (without_brackets, True),
            (headers, False),
            (without_brackets, False),
            (without_units, True),
            (without_units, False),
            (without_parameters, True),
            (without_parameters, False),
        ):
            positions = [
                position
                for position, variant in enumerate(variants)
                if variant == target
                or (not is_exact and variant not in reserved and _normalise_header(variant) == normalised_target)
            ]
            if positions:
                return positions
        return []

    def find_missing_names(self, headers: Sequence[str]) -> list[str]:
        return [name for name in self.names if not self.find_candidates(name, headers)]

    def find_positions(self, headers: Sequence[str]) -> list[int]:
        """Return the first candidate of each name that has one."""
        return [position for name in self.names for position in self.find_candidates(name, headers)[:1]]

    def count_mentions(self, line: str) -> int:
        """Return how many of the requested headers occur in `line` as whole words, whatever its delimiter."""
        text = _normalise_header(line)
        words = [_normalise_header(target) for target in map(self.resolve_alias, self.names) if isinstance(target, str)]
        return sum(word in text and bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text)) for word in words)


@dataclass(frozen=True)
class Header:
    names: list[str]
    """All empty if the columns are requested by number."""
    data_start: int
    """The index of the first row below the header."""


def _normalise_header(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(folded.replace("_", " ").split())


def is_spreadsheet_error(cell: str) -> bool:
    return bool(_SPREADSHEET_ERROR.fullmatch(cell))


def is_comment(cells: Sequence[str]) -> bool:
    first = cells[0].strip()
    return first.startswith(("#", "%")) and not (is_spreadsheet_error(first) and any(map(is_value, cells)))


def get_filled_width(cells: Sequence[str]) -> int:
    """Return the number of cells up to the last one that is not blank."""
    return next((width for width in range(len(cells), 0, -1) if cells[width - 1].strip()), 0)


def has_values(cells: Sequence[str], positions: Sequence[int]) -> bool:
    """Return whether there is a number, a date or a time at any of `positions`."""
    return any(is_value(cells[position]) for position in positions if position < len(cells))


def parse_header_names(cells: Sequence[str]) -> list[str]:
    """Return the stripped cells, without a comment prefix on the first."""
    names = [cell.strip() for cell in cells]
    if names[0] not in ("#", "%"):
        names[0] = names[0].lstrip("#% ")
    return names


def find_header(leading_rows: Sequence[Row], request: ColumnRequest) -> Header | None:
    """Return the header that has all the requested columns, or None if there is none."""
    rows = [cells for _, cells in leading_rows]
    if request.explicit_positions and not request.named_count:
        return _find_unnamed_header(rows, request.explicit_positions)
    candidates: list[Header] = []
    positions: list[int] = []
    data_width = 0
    for index, cells in enumerate(rows):
        data_width = len(cells)
        if has_values(cells, positions) and not is_comment(cells):
            break
        if request.count_mentions(" ".join(cells)) != request.named_count:
            continue
        names = parse_header_names(cells)
        if not request.find_missing_names(names):
            candidates.append(Header(names, index + 1))
            positions = request.find_positions(names)

    def rank_header(header: Header) -> tuple[bool, bool, int]:
        # A title or a comment may name the columns too. The header is as wide as the data, and nearest to it.
        return not is_comment(rows[header.data_start - 1]), len(header.names) == data_width, header.data_start

    return max(candidates, key=rank_header, default=None)


def _find_unnamed_header(rows: Sequence[list[str]], positions: Sequence[int]) -> Header | None:
    """Return the width and the first row of a table whose columns are all requested by number."""
    with_values = [
        index for index, cells in enumerate(rows) if len(cells) > max(positions) and has_values(cells, positions)
    ]
    data_indices = [index for index in with_values if not is_comment(rows[index])] or with_values
    if not data_indices:
        return None

    # Titles and settings hold numbers too, so the data starts at the first row with values where the last rows have.
    last_indices = data_indices[-3:]
    reference_row = max((rows[index] for index in reversed(last_indices)), key=_count_values)
    inspected_cells = reference_row[:_MAX_INSPECTED_CELL_COUNT]
    value_positions = [position for position, cell in enumerate(inspected_cells) if is_value(cell)]
    start = next(
        index for index in data_indices if all(has_values(rows[index], [position]) for position in value_positions)
    )

    # Adjacent rows above with an empty or invalid cell are data too, so that the invalid cell is reported.
    for index in reversed(range(start)):
        cells = rows[index]
        if is_comment(cells) and index not in data_indices:
            continue
        is_row_count = len(cells) == 1 < len(reference_row) and cells[0].strip().isdigit()
        if is_row_count or not has_values(cells, value_positions):
            break
        continues_data = len(cells) == len(rows[start]) and index == start - 1
        if not (continues_data or is_value(cells[0])):
            break
        start = index
    column_count = max(len(rows[index]) for index in last_indices if index >= start)
    return Header([""] * column_count, start)


def _count_values(cells: Sequence[str]) -> int:
    return sum(map(is_value, cells[:_MAX_INSPECTED_CELL_COUNT]))


def build_missing_header_error(location: str, leading_rows: Sequence[Row], request: ColumnRequest) -> InputError:
    """Return the error for a table in which `find_header` found nothing."""
    rows = [cells for _, cells in leading_rows]
    if not rows:
        return InputError(f"{location} has no rows; save or export it again")
    if rows[0][0].lstrip().startswith(("<", "{")) and not any(map(is_value, rows[-1])):
        return InputError(f"{location} holds HTML, XML or JSON, not a table; save it as CSV or as a workbook")
    if not request.named_count:
        column_numbers = format_names(str(request.resolve_alias(name)) for name in request.names)
        return InputError(
            f"{location} has no rows of numbers in the columns {column_numbers}; "
            f'its last row is "{truncate_text(" | ".join(rows[-1]))}". Check the positions in `columns`'
        )

    def has_text(cells: Sequence[str]) -> bool:
        return any(cell.strip() and not is_value(cell) for cell in cells[:_MAX_INSPECTED_CELL_COUNT])

    def rank_row(cells: Sequence[str]) -> tuple[int, bool, bool]:
        return request.count_mentions(" ".join(cells)), not _count_values(cells), len(cells) == len(rows[-1])

    best_row = max(filter(has_text, rows), key=rank_row, default=None)
    if best_row is not None:
        return _build_missing_column_error(location, parse_header_names(best_row), request)
    message = f"{location} has no header; add a first row that names the columns {format_names(request.names)}"
    if request.has_keys:
        aliases = ", ".join(f"{name} = {number}" for number, name in enumerate(request.names, start=1))
        message += f", or give their positions, as in columns = {{ {aliases} }}"
    return InputError(message)


def _build_missing_column_error(location: str, headers: Sequence[str], request: ColumnRequest) -> InputError:
    missing_name = (request.find_missing_names(headers) or list(request.names))[0]
    message = (
        f"{location} has no column '{request.resolve_alias(missing_name)}'; "
        f"its columns are {format_names(filter(None, headers))}. Rename one"
    )
    if request.has_keys:
        used_positions = request.find_positions(headers)
        unused_positions = (index for index, header in enumerate(headers) if header and index not in used_positions)
        position = next(unused_positions, len(headers) - 1)
        message += f", or name it as in columns = {{ {missing_name} = {position + 1} }}"
    return InputError(message)
