"""Delimiter detection, and splitting of a text file into rows of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from probpde.errors import InputError
from probpde.io.tables.aligned_text import MAX_INSPECTED_LINE_LENGTH, build_line_splitter
from probpde.io.tables.headers import MAX_LEADING_ROW_COUNT, ColumnRequest, Row, is_comment
from probpde.io.tables.numbers import DECIMAL_KEY_HINT, is_limit, is_number, is_value
from probpde.io.text import decode_text, validate_table_size

_MAX_LINE_BYTES = 1_000_000
# The format is detected from this much of the file, which leaves some data lines below the lowest possible header.
_MAX_LEADING_BYTES = 1_000_000
_MAX_LEADING_LINE_COUNT = MAX_LEADING_ROW_COUNT + 20
_SAMPLE_LINE_COUNT = 9

# In order of preference. The comma is last, because it may be a decimal separator.
_DELIMITERS = "\t;|,"
_NUMBER_START = re.compile(r"(?<![\w.])\.?\d")


@dataclass(frozen=True)
class DelimitedText:
    name: str
    content: bytes
    """In UTF-8, which takes a quarter of the memory of a `StringIO`."""

    @classmethod
    def from_bytes(cls, name: str, raw_content: bytes) -> DelimitedText:
        # The limits are checked before decoding, which can take four times the memory.
        newline = b"\n" if b"\n" in raw_content else b"\r"
        validate_table_size(name, raw_content.count(newline))
        _validate_line_lengths(name, raw_content, newline)
        return cls(name, decode_text(raw_content, name).encode(errors="replace"))

    @property
    def line_count(self) -> int:
        return self.content.count(b"\n") + 1

    def split_rows(self, request: ColumnRequest, decimal: str | None) -> tuple[str, Iterator[Row]]:
        """Return the delimiter, which is a space for aligned columns, and an iterator over the non-empty rows."""
        leading_lines = self._read_leading_lines()
        header_lines = _find_header_lines(leading_lines, request)
        sample_lines = _sample_data_lines(leading_lines, header_lines, request)
        delimiter = _detect_delimiter(sample_lines, header_lines) if sample_lines else " "
        if delimiter == "," and not request.named_count and all(map(is_number, sample_lines)):
            delimiter = self._resolve_ambiguous_comma(leading_lines[-1], request, decimal)
        if delimiter != " ":
            return delimiter, self._split_delimited(delimiter)
        return delimiter, self._split_aligned(build_line_splitter(self.name, sample_lines, header_lines, request))

    def _iterate_lines(self) -> Iterator[str]:
        return map(bytes.decode, io.BytesIO(self.content))

    def _read_leading_lines(self) -> list[str]:
        lines = self.content[:_MAX_LEADING_BYTES].decode(errors="ignore").split("\n")
        if len(self.content) > _MAX_LEADING_BYTES and len(lines) > 1:
            lines.pop()  # It is incomplete.
        return list(islice(filter(str.strip, lines), _MAX_LEADING_LINE_COUNT))

    def _resolve_ambiguous_comma(self, example_line: str, request: ColumnRequest, decimal: str | None) -> str:
        """Return the delimiter for lines such as 1,5 in a table without a header."""
        if decimal == "." or any(position > 0 for position in request.explicit_positions):
            return ","
        if decimal is None:
            raise InputError(
                f"{self.name}: the comma in '{example_line.strip()}' could be a decimal mark or a delimiter; "
                f"{DECIMAL_KEY_HINT}"
            )
        return " "

    def _split_delimited(self, delimiter: str) -> Iterator[Row]:
        lines = self._iterate_lines()
        if b'"' in self.content:
            # An unmatched quote in a comment would open a cell that includes the lines below it.
            lines = (line.replace('"', "") if line[0] in "#%" and line.count('"') % 2 else line for line in lines)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        row_number = 1
        try:
            for cells in reader:
                if reader.line_num > row_number and _has_data_row_in_cell(cells, delimiter):
                    raise csv.Error("a quote opens a cell that includes the rows below")
                if cells and (cells[0].strip() or any(map(str.strip, cells))):
                    yield row_number, cells
                row_number = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.name}, row {row_number}: {error}; look for an unclosed quote") from None

    def _split_aligned(self, split_line: Callable[[str], list[str]]) -> Iterator[Row]:
        for row_number, line in enumerate(self._iterate_lines(), start=1):
            if cells := split_line(line.strip()):
                yield row_number, cells


def _validate_line_lengths(name: str, content: bytes, newline: bytes) -> None:
    start = 0
    while len(content) - start > _MAX_LINE_BYTES:
        end = content.rfind(newline, start, start + _MAX_LINE_BYTES + 1)
        if end < 0:
            raise InputError(
                f"{name}, row {content.count(newline, 0, start) + 1}: the line is over the limit of "
                f"{_MAX_LINE_BYTES:,} bytes; a table has one row on each line"
            )
        start = end + 1


def _find_header_lines(lines: Sequence[str], request: ColumnRequest) -> list[str]:
    """Return the lines that mention the largest number of requested headers, if any line mentions one."""
    mention_counts = list(map(request.count_mentions, lines))
    max_count = max(mention_counts, default=0)
    return [line for line, count in zip(lines, mention_counts, strict=True) if count == max_count > 0]


def _sample_data_lines(lines: list[str], header_lines: list[str], request: ColumnRequest) -> list[str]:
    """Return the last few lines with numbers below the header, or other lines if there are none."""
    data_start = lines.index(header_lines[0]) + 1 if header_lines else 0
    min_number_count = 2 if len(request.explicit_positions) > 1 else 1
    numeric_lines = [
        line
        for line in lines[data_start:]
        if len(_NUMBER_START.findall(line[:MAX_INSPECTED_LINE_LENGTH])) >= min_number_count
    ]
    data_lines = [line for line in numeric_lines if not is_comment([line])]
    candidates = data_lines or numeric_lines or header_lines or lines
    return candidates[-_SAMPLE_LINE_COUNT:]


def _detect_delimiter(sample_lines: Sequence[str], header_lines: Sequence[str]) -> str:
    """Return the delimiter of a typical data line, among those that the header has too, or a space if there is none."""
    compact_lines = [re.sub(r"(?<=[,;])\s+", "", line.lstrip()) for line in reversed(sample_lines)]
    delimiter_sets = ["".join(delimiter for delimiter in _DELIMITERS if delimiter in line) for line in compact_lines]
    ((typical_set, _),) = Counter(delimiter_sets).most_common(1)
    typical_line = compact_lines[delimiter_sets.index(typical_set)][:MAX_INSPECTED_LINE_LENGTH]
    allowed = typical_set
    if header_lines:
        allowed = "".join(delimiter for delimiter in allowed if any(delimiter in line for line in header_lines))
    if all(map(_has_only_decimal_commas, sample_lines[-2:])):
        allowed = allowed.replace(",", "")
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        delimiter = sniffer.sniff(typical_line, allowed).delimiter
    except csv.Error:
        return " "
    if delimiter == "\t" and _is_aligned_with_tabs([*header_lines[-1:], *sample_lines]):
        return " "
    return delimiter


def _is_aligned_with_tabs(lines: Sequence[str]) -> bool:
    """Return whether the lines have equally many runs of tabs, but different numbers of tabs."""
    tabbed_lines = [line for line in lines if "\t" in line.strip()]
    tab_counts = {line.count("\t") for line in tabbed_lines}
    run_counts = {len(re.findall("\t+", line.strip())) for line in tabbed_lines}
    return len(tab_counts) > 1 and len(run_counts) == 1


def _has_only_decimal_commas(line: str) -> bool:
    words = line.replace('"', "").split()[:50]
    comma_words = [word for word in words if "," in word]
    return sum(map(is_value, words)) > 1 and all(
        (is_number(word) or is_limit(word)) and word[-1] != "," for word in comma_words
    )


def _has_data_row_in_cell(cells: Sequence[str], delimiter: str) -> bool:
    """A note or a header may span several lines, but those lines do not hold delimited numbers."""
    continuation_lines = (line.split(delimiter) for cell in cells for line in cell.split("\n")[1:])
    return any(len(parts) > 1 and any(map(is_value, parts)) for parts in continuation_lines)
