"""The source of a problem's tables and shapes, and a recording from which variants of the problem are built."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from probpde.model.geometry.domain import Domain
from probpde.model.geometry.shapes import AbstractShape
from probpde.model.observations.row_selection import RowRequest, Selection
from probpde.model.schema import DataSpec
from probpde.numerics.arrays import Floats, Indices


class InputReader(Protocol):
    """Reads the inputs that a problem refers to. The `model` package opens no file itself."""

    def select_rows(self, request: RowRequest) -> Selection: ...

    def has_column(self, key_path: str, spec: DataSpec, name: str) -> bool: ...

    def read_points(self, source: object, domain: Domain) -> Floats: ...

    def read_matrix(self, spec: DataSpec) -> Floats: ...

    def read_shape(self, source: str) -> AbstractShape: ...


def get_data_key(block_index: int) -> str:
    return f"data[{block_index + 1}]"


def get_column_symbol(column: str) -> str:
    return f"[{column}]"


@dataclass
class Recording(InputReader):
    """What a reader has returned. It is a reader itself, which opens no file and can be sent to a worker."""

    selections: dict[str, Selection] = field(default_factory=dict)
    """By key path."""
    shapes: dict[str, AbstractShape] = field(default_factory=dict)
    matrices: list[tuple[object, Floats]] = field(default_factory=list)
    """Each `covariance` of a data block, with its matrix."""
    layout_points: Floats | None = None

    def select_rows(self, request: RowRequest) -> Selection:
        return self.selections[request.key_path]

    def has_column(self, key_path: str, spec: DataSpec, name: str) -> bool:
        return get_column_symbol(name) in self.selections[key_path].numbers

    def read_points(self, source: object, domain: Domain) -> Floats:
        assert self.layout_points is not None
        return self.layout_points

    def read_matrix(self, spec: DataSpec) -> Floats:
        if isinstance(spec.covariance, str):
            return next(matrix for path, matrix in self.matrices if isinstance(path, str) and path == spec.covariance)
        return next(matrix for source, matrix in self.matrices if source is spec.covariance)

    def read_shape(self, source: str) -> AbstractShape:
        return self.shapes[source]

    def with_selections(self, selections: Mapping[str, Selection]) -> Recording:
        """Return a copy in which `selections` are added, or replace those with the same key path."""
        return replace(self, selections={**self.selections, **selections})


@dataclass(frozen=True)
class RecordingReader(InputReader):
    """Passes each request to `source`, with further columns for the data blocks, and records the result."""

    source: InputReader
    recording: Recording
    label_columns: Collection[str] = ()
    number_columns: Collection[str] = ()

    def select_rows(self, request: RowRequest) -> Selection:
        if isinstance(request.spec, DataSpec):
            columns = {get_column_symbol(name): (name, None) for name in self.number_columns}
            request = replace(
                request,
                columns={**request.columns, **columns},
                used_symbols={*request.used_symbols, *columns},
                sensor_symbols={*request.sensor_symbols, *columns},
                label_columns=list(dict.fromkeys([*request.label_columns, *self.label_columns])),
            )
        selection = self.recording.selections[request.key_path] = self.source.select_rows(request)
        return selection

    def has_column(self, key_path: str, spec: DataSpec, name: str) -> bool:
        return self.source.has_column(key_path, spec, name)

    def read_points(self, source: object, domain: Domain) -> Floats:
        self.recording.layout_points = self.source.read_points(source, domain)
        return self.recording.layout_points

    def read_matrix(self, spec: DataSpec) -> Floats:
        matrix = self.source.read_matrix(spec)
        self.recording.matrices.append((spec.covariance, matrix))
        return matrix

    def read_shape(self, source: str) -> AbstractShape:
        if source not in self.recording.shapes:
            self.recording.shapes[source] = self.source.read_shape(source)
        return self.recording.shapes[source]


def narrow_selection(selection: Selection, indices: Indices) -> Selection:
    """Return the rows of `selection` at `indices`. Its report, which counts the rows that were left out, is emptied."""
    return replace(
        selection,
        report=replace(selection.report, left_out_counts={}),
        row_numbers=selection.row_numbers[indices],
        numbers={symbol: numbers[indices] for symbol, numbers in selection.numbers.items()},
        labels={column: [labels[index] for index in indices] for column, labels in selection.labels.items()},
        rows=selection.rows[indices],
        censoring={symbol: sides[indices] for symbol, sides in selection.censoring.items() if sides[indices].any()},
    )
