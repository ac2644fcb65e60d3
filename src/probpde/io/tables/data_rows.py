"""Separation of the data rows below a header from rows of units, comments, notes and summaries."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, takewhile

from probpde.errors import InputError, truncate_text
from probpde.io.tables.headers import Header, Row, get_filled_width, has_values, is_comment
from probpde.io.tables.numbers import is_missing_value_text, is_value

FOOTER_ROW_COUNT = 8
"""This many final rows are searched for summaries such as a mean."""

_HEADER_SKIP_REASON = "units or repeated headers"
_MAX_UNIT_ROW_COUNT = 3
# This bounds the memory for a long run of notes.
_MAX_PENDING_NOTE_COUNT = 100
# The digits that a unit may hold: m2, s^-1, 1/s, 10^3 kg, GMT+01:00. USGS files have widths such as 15s there.
_UNIT_DIGITS = re.compile(r"(?<=[^\W\d])(\^|\*\*)?[-+−]?\d+(:\d\d)?|1/|10\^[-−]?\d+|^\d+[sdn]$|[(\[]1[)\]]")
_NOTE = re.compile(r"(?i)\W{3,}|\W*(end|eof)\W*|[^\d<>].*?[^\W\d]{2}.*", re.DOTALL)
_PREFIXED_LABEL = re.compile(r"[#%]+([^#%\s].*)")
_SUMMARY_LABEL = re.compile(
    r"((.* |sub-?)?totals?|sum|mean|average|avg|median|st(d|andard)?\.? ?dev(iation)?"
    r"|summe|mittelwert|moyenne|promedio)\.?\s*:?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class DataRows:
    """A single-use filter for the rows below a header. A "prefix" is the # or % that starts a comment or a label."""

    location: str
    leading_rows: Sequence[Row]
    """The first rows of the file, including the header."""
    header: Header
    positions: Sequence[int]
    """The positions of the requested columns."""
    delimiter: str | None
    """None for a workbook. A space for aligned columns, in which an empty cell cannot be detected."""
    legacy: bool = False
    """Whether a row that starts with # is a comment unless its label is a number."""
    skipped_counts: Counter[str] = field(default_factory=Counter)
    """Filled by `filter_rows`: the number of skipped rows, by reason."""
    _commented_rows: dict[str, Row] = field(default_factory=dict)
    """Filled by `filter_rows`: for each label stem, the first row that was classified as commented out."""

    def filter_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the data rows among the `rows` below the header, each with as many cells as the header."""
        column_count = len(self.header.names)
        last_position = max(self.positions, default=0)
        prefixed_rows = [] if self.legacy else self._find_prefixed_rows_above()
        preamble = [cells for _, cells in self.leading_rows[: self.header.data_start - len(prefixed_rows)]]
        preamble_first_cells = {cells[0] for cells in preamble}
        header_cells = preamble[-1] if any(self.header.names) else None
        overflow_position = self._overflow_position
        self._reject_numeric_header()

        pending_notes: list[Row] = []
        note_count = 0
        # The number of the first row since the last measurement that could be the title of another table.
        title_number: int | None = None
        remaining_unit_rows = _MAX_UNIT_ROW_COUNT
        unit_rows: list[list[str]] = []
        has_repeated_header = False
        for row in chain(prefixed_rows, rows):
            number, cells = row
            # Nearly every row takes this fast path.
            if (
                len(cells) == column_count
                and cells[last_position][-1:].isdigit()
                and cells[0][:1] not in ("#", "%")
                and not (remaining_unit_rows or pending_notes or title_number)
                and not (overflow_position and cells[overflow_position])
                and cells[0] not in preamble_first_cells
            ):
                yield row
            elif cells == header_cells:
                if title_number:
                    raise self._build_second_table_error(title_number, f"its header in row {number}")
                remaining_unit_rows = _MAX_UNIT_ROW_COUNT
                has_repeated_header = True
                self.skipped_counts[_HEADER_SKIP_REASON] += 1
            elif cells in preamble and not has_values(cells, [0]):
                # Concatenated files repeat their titles too.
                self.skipped_counts[_HEADER_SKIP_REASON] += 1
            elif is_comment(cells) and not self._starts_with_label(row):
                title_number = title_number or number
                self.skipped_counts["comments"] += 1
            elif remaining_unit_rows and self._is_unit_row(cells):
                if not has_repeated_header:
                    unit_rows.append(cells)
                elif cells not in unit_rows:
                    raise self._build_second_table_error(number, "other units")
                remaining_unit_rows -= 1
                self.skipped_counts[_HEADER_SKIP_REASON] += 1
            elif self._is_note(cells):
                pending_notes = [*pending_notes[-_MAX_PENDING_NOTE_COUNT:], row]
                title_number = title_number or number
                note_count += 1
            else:
                # Notes are skipped only below the last data row.
                yield from map(self._normalise_row, [*pending_notes, row])
                pending_notes = []
                note_count = 0
                remaining_unit_rows = 0
                title_number = None if has_values(cells, self.positions) else (title_number or number)
        if note_count:
            self.skipped_counts["notes below the data"] = note_count

    def validate_comments(self, get_first_cells: Callable[[], Iterable[str]]) -> None:
        """Raise if a row that `filter_rows` skipped as a comment could be data. Call it after all rows are read."""
        if not self._commented_rows:
            return
        stems = set(map(_get_stem, set(get_first_cells())))
        for stem, (number, cells) in self._commented_rows.items():
            if stem not in stems:
                prefix = cells[0][0]
                raise InputError(
                    f"{self.location}, row {number}: '{truncate_text(cells[0], 30)}' could be a label or start a "
                    f"comment; for a comment, put a space after the {prefix}, and for a label, remove the {prefix}"
                )

    def _build_second_table_error(self, row_number: int, evidence: str) -> InputError:
        return InputError(
            f"{self.location}, row {row_number}: another table seems to start here, with {evidence}; "
            "give each table a file of its own, or remove the rows between them if they are one"
        )

    @cached_property
    def _leading_data_rows(self) -> list[list[str]]:
        rows = self.leading_rows[self.header.data_start :]
        return [cells for _, cells in rows if has_values(cells, self.positions)]

    @cached_property
    def _are_rows_full(self) -> bool:
        """Whether nearly every row ends in a number, so that a short row is truncated or has its cells shifted."""
        rows = self._leading_data_rows
        full_count = sum(has_values(cells, [len(self.header.names) - 1]) for cells in rows)
        return full_count > 1 and len(rows) - full_count <= max(1, len(rows) / 10)

    @cached_property
    def _overflow_position(self) -> int:
        """The position of an unnamed column that a decimal comma in the last requested one would fill, or 0."""
        named_width = get_filled_width(self.header.names)
        has_unnamed_column = named_width < len(self.header.names)
        if self.delimiter == "," and has_unnamed_column and named_width - 1 in self.positions:
            return named_width
        return 0

    def _reject_numeric_header(self) -> None:
        """With columns requested by number, a header such as "time, 10, 20" or "0, 1, 2" would be read as data."""
        rows = self.leading_rows[self.header.data_start :][:3]
        if any(self.header.names) or len(rows) < 2:
            return
        number, first = rows[0]
        _, last = rows[-1]
        has_corner_label = is_value(last[0]) and not is_value(first[0]) and 0 not in self.positions
        is_index_sequence = len(first) > 2 and first == list(map(str, range(len(first))))
        if has_corner_label or (is_index_sequence and not "".join(last).isdigit()):
            raise InputError(
                f'{self.location}, row {number}: "{truncate_text(" | ".join(first), 40)}" could be a header or data; '
                "in `columns`, name the columns by their headers in quotes, and add a header if there is none"
            )

    @cached_property
    def _unprefixed_labels(self) -> set[str]:
        """The first cells of the leading data rows that have no prefix."""
        return {cells[0] for cells in self._leading_data_rows if not is_comment(cells)}

    @cached_property
    def _unprefixed_stems(self) -> set[str]:
        return set(map(_get_stem, self._unprefixed_labels))

    @cached_property
    def _has_label_column(self) -> bool:
        return not any(map(is_value, self._unprefixed_labels))

    def _starts_with_label(self, row: Row) -> bool:
        """Return whether a row with a prefix is data, and not a comment or a row that was commented out."""
        _, cells = row
        if not has_values(cells, self.positions):
            return False
        if not self._unprefixed_labels:
            return bool(re.fullmatch(r"#\S.*", cells[0]))
        if re.fullmatch(r"#\d+\s*", cells[0]):
            return self._has_label_column
        if self.legacy or not self._is_prefixed_data(cells):
            return False
        label = cells[0].strip().lstrip("#%")
        stem = _get_stem(label)
        if is_value(label) and not self._has_label_column:
            return False
        if stem in self._unprefixed_stems:
            return False
        if cells[0].startswith("#") and label[0].isdigit():
            return True
        self._commented_rows.setdefault(stem, row)
        return False

    def _is_prefixed_data(self, cells: Sequence[str]) -> bool:
        """Return whether `cells` would be a data row without the prefix directly before the first cell."""
        if not _PREFIXED_LABEL.fullmatch(cells[0].strip()) or not has_values(cells, self.positions):
            return False
        if 0 in self.positions and not self._has_label_column:
            return False
        if self.delimiter == " ":
            return len(cells) == len(self.header.names)
        return max(self.positions) < len(cells) and get_filled_width(cells) <= len(self.header.names)

    def _find_prefixed_rows_above(self) -> list[Row]:
        """In a table without a header, the first data rows may have been classified as comments above it."""
        if any(self.header.names):
            return []
        nearest_first = reversed(self.leading_rows[: self.header.data_start])
        rows = list(takewhile(lambda row: self._is_prefixed_data(row[1]), nearest_first))
        return rows[::-1]

    def _is_unit_row(self, cells: Sequence[str]) -> bool:
        """Return whether the row holds units, or is a horizontal rule."""
        if all(re.fullmatch(r"[-=_:+ ]*", cell) for cell in cells) and "".join(cells).count("-") != 1:
            return True
        requested_cells = [cells[position].strip() for position in self.positions if position < len(cells)]
        return not (
            any(map(is_value, cells))
            or any(re.search(r"\d", _UNIT_DIGITS.sub("", cell)) for cell in requested_cells)
            or any(is_missing_value_text(cell) and cell != "-" for cell in requested_cells)
        )

    def _is_note(self, cells: Sequence[str]) -> bool:
        """Return whether the row is free text, such as "End of data"."""
        if is_value(cells[0]):
            return False
        column_count = len(self.header.names)
        width = get_filled_width(cells)
        if self.delimiter != " ":
            is_free_text = width == 1
        elif len(cells) == column_count:
            is_free_text = not any(map(is_value, cells))
        else:
            is_free_text = sum(map(is_value, cells)) < column_count - 1
        text = " ".join(cells).strip()[:200]
        if not is_free_text or not _NOTE.fullmatch(text):
            return False
        # In the only requested column, a word could be an invalid measurement.
        is_in_only_column = (
            len(set(self.positions)) <= 1 and len(cells) == column_count and width > min(self.positions, default=0)
        )
        return not (is_in_only_column and re.search(r"\w", text))

    def _normalise_row(self, row: Row) -> Row:
        """Return `row` padded or trimmed to the width of the header. Raise if its cells could be misaligned."""
        number, cells = row
        column_count = len(self.header.names)
        is_truncated = (
            len(cells) < column_count and self._are_rows_full and has_values(cells, [max(self.positions, default=0)])
        )
        is_misaligned = len(cells) != column_count and self.delimiter == " "
        if is_truncated or is_misaligned or get_filled_width(cells) > column_count:
            raise InputError(
                f'{self.location}, row {number}: "{truncate_text(" | ".join(cells), 40)}" has {len(cells)} cells where '
                f"{column_count} are expected; check for decimal commas, missing cells or stray text"
            )
        padded = cells[:column_count] + [""] * (column_count - len(cells))
        if position := self._overflow_position:
            parts = padded[position - 1 : position + 1]
            if all(re.fullmatch(r"[-+]?\d+", part) for part in parts):
                raise InputError(
                    f"{self.location}, row {number}: '{','.join(parts)}' could be one number, since "
                    "the second part has no header; put it in quotes, or give that column a header"
                )
        return number, padded


def _get_stem(label: str) -> str:
    """Return the common part of numbered labels: "TC0" for TC1 and TC2, and "A" for every single letter."""
    label = label.strip()
    return "A" if len(label) == 1 and label.isalpha() else re.sub(r"\d+", "0", label)


def reject_summary_rows(location: str, first_row: Sequence[str], rows: Iterable[Row]) -> None:
    """Raise if any of `rows` has a label such as "Total", unless `first_row` has one in the same column."""
    for number, cells in rows:
        for label, first_label in zip(cells, first_row, strict=True):
            if _SUMMARY_LABEL.fullmatch(label) and not _SUMMARY_LABEL.fullmatch(first_label):
                raise InputError(
                    f"{location}, row {number}: '{truncate_text(label)}' marks a summary of the measurements; "
                    "remove that row and any like it"
                )
