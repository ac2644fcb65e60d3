"""The request for the rows of a `[[data]]` block or a lookup table, and the resulting selection and report."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from probpde.model.formulas.evaluation import Formula
from probpde.model.schema import SourceSpec
from probpde.numerics.arrays import Floats, Indices

EXCLUDED_BY_WHERE = "excluded by `where`"


class Table(Protocol):
    """Rows with named columns, from a file or from memory."""

    @property
    def name(self) -> str: ...

    @property
    def location(self) -> str:
        """The name, with the sheet if there are several."""

    @property
    def row_numbers(self) -> Indices:
        """The number of each data row, as an editor shows it."""

    @property
    def skipped_counts(self) -> Mapping[str, int]:
        """The number of rows below the header that hold no data, by reason."""

    def __len__(self) -> int: ...

    def has_column(self, column: str) -> bool: ...

    def read_numbers(self, column: str, rows: Indices) -> Floats:
        """Return NaN for an empty cell or a missing-value text. Any other text raises `InputError`."""

    def read_censored_numbers(self, column: str, rows: Indices) -> tuple[Floats, Floats]:
        """Also accept cells such as <10. Return the numbers or limits, and each side: -1 below, 1 above, or else 0."""

    def read_labels(self, column: str, rows: Indices) -> list[str]: ...

    def get_whole_rows(self, rows: Indices) -> list[tuple[str, ...]]: ...

    def locate_row(self, row: int) -> str: ...


@dataclass(frozen=True)
class RowRequest:
    """What a block needs from its table. A symbol stands for a column, or for its comparison with a label."""

    key_path: str
    """The block's path in the problem, such as `data[1]`."""
    spec: SourceSpec
    columns: Mapping[str, tuple[str, str | None]]
    """By symbol: the column, and any label that it is compared with."""
    declared_names: Collection[str]
    model_names: Collection[str]
    """The constants and parameters in the block's formulas, which must not also be columns."""
    value: Formula
    where: Formula | None
    time: Formula | None
    """The time of each measurement, or the argument of a lookup table."""
    used_symbols: Collection[str]
    """The symbols that are needed after the selection."""
    sensor_symbols: Collection[str] = ()
    """The symbols whose values identify a sensor."""
    covariate_symbols: Collection[str] = ()
    """The other symbols in `observe`, which are measured too."""
    label_columns: Collection[str] = ()
    """The columns that are read as text, for per-sensor parameters."""
    censorable_symbols: Collection[str] = ()
    """The symbols whose cells may be limits, such as <10."""

    @property
    def column_names(self) -> list[str]:
        formula_columns = [column for column, _ in self.columns.values()]
        return list(dict.fromkeys([*formula_columns, *self.label_columns]))


@dataclass(frozen=True)
class TableReport:
    """The row counts that `probpde check` prints. The field names are stored in `inputs.zip`."""

    source: str
    location: str
    """The source, with the sheet if there are several."""
    row_count: int
    """The number of non-empty rows below the header."""
    skipped_counts: Mapping[str, int]
    """The number of rows that hold no data, by reason."""
    left_out_counts: Mapping[str, int]
    """The number of unused data rows, by reason."""
    times: Sequence[float]
    """The first, the last, and any median spacing within a sensor; empty without times."""

    @property
    def left_out_count(self) -> int:
        """The number of rows that pass `where`, and are not used."""
        return sum(count for reason, count in self.left_out_counts.items() if reason != EXCLUDED_BY_WHERE)


@dataclass(frozen=True)
class Selection:
    """The selected rows of a table, in file order."""

    report: TableReport
    row_numbers: Indices
    numbers: Mapping[str, Floats]
    """By symbol, each of shape (selected rows,)."""
    labels: Mapping[str, Sequence[str]]
    """By column."""
    rows: Indices
    """The indices of the selected rows, among the table's `table_length`."""
    where_rows: Indices
    """The indices of all the rows that pass `where`."""
    table_length: int
    is_archived: bool
    """Whether the rows are those of an earlier result, and so are not validated again."""
    censoring: Mapping[str, Floats]
    """For each symbol with a censored cell: -1 where its number is an upper limit, 1 where a lower one, and else 0."""

    def locate_row(self, index: int) -> str:
        return f"{self.report.location}, row {self.row_numbers[index]}"


type SelectRows = Callable[[RowRequest], Selection]
