"""`inputs.zip`: a problem's keys as `problem.json`, beside the data that it used.

A table is stored after it was parsed, with only the rows and columns in use. So it reopens exactly, however tables
are read by then, and discloses nothing else. An archive of format 1 holds copies of the original files instead.
"""

import csv
import hashlib
import io
import json
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from probpde.errors import InputError, truncate_text
from probpde.io.inputs.format1_frames import restore_frame
from probpde.io.text import MAX_FILE_BYTES, read_bytes
from probpde.model.building.input_readers import Recording
from probpde.model.observations.row_selection import RowRequest, Selection, TableReport
from probpde.model.problem import InverseProblem
from probpde.model.schema import SourceSpec
from probpde.numerics.arrays import Floats

ARCHIVE = "inputs.zip"
_PROBLEM_MEMBER = "problem.json"
_INDEX_MEMBER = "tables.json"
# A reader of format 1 refuses this key, and so cannot misread the tables.
_FORMAT_KEY = "archive_format"
_FORMAT = 2
# Only for an archive with censored cells, whose limits a reader of format 2 would take as measurements.
_CENSORED_FORMAT = 3
_FRAME_NAME = "table.csv"
_MAX_UNPACKED_BYTES = 10 * MAX_FILE_BYTES
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    csv.Error,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


class Inputs:
    """The keys and the data that a problem was built from."""

    def __init__(self, problem: InverseProblem, recording: Recording, directory: Path) -> None:
        """Shape files are read from `directory` now."""
        selections = recording.selections
        self.recording = recording
        self.directory = directory.absolute()
        self.spec = problem.spec
        self.reports = {key: selection.report for key, selection in selections.items()}
        self._selections = selections
        archive_format = _CENSORED_FORMAT if any(selection.censoring for selection in selections.values()) else _FORMAT
        self._content: dict[str, Any] = {_FORMAT_KEY: archive_format, "format": self.spec.format}
        self._content |= self.spec.model_dump(exclude_unset=True, warnings=False)
        self._files: dict[str, bytes | Floats] = {}
        for table in _list_tables(self._content):
            table["file"] = Path(table["file"]).name if isinstance(table["file"], str) else _FRAME_NAME
        for block in problem.data_blocks:
            if block.covariance is not None:
                table = self._content["data"][block.index]
                table["covariance"] = self._add_file("covariance.npy", block.covariance)
        for shape in (self._content.get("outline") or {}, *self._content.get("holes", {}).values()):
            source = shape.get("file")
            if source:
                shape["file"] = self._add_file(Path(source).name, read_bytes(directory / source))
        if problem.layout_points is not None:
            self._content["solver"]["layout"] = problem.layout_points.tolist()

    def encode_archive(self) -> bytes:
        """Return the contents of `inputs.zip`."""
        tables, index = self._encode_tables()
        members = {**dict(self._encode_non_tables()), **tables, _INDEX_MEMBER: json.dumps(index, indent=1).encode()}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in members.items():
                # A member that is created this way has a fixed date, so the same inputs give the same bytes.
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
        return buffer.getvalue()

    def compute_digests(self) -> dict[str, str]:
        """Return a digest of the keys and one of each file, by name. Comments, layout and unused cells are ignored."""
        hashes = defaultdict[str, Any](hashlib.sha256)
        for name, content in self._encode_non_tables():
            label = "the problem" if name == _PROBLEM_MEMBER else name.partition("/")[2]
            hashes[label].update(hashlib.sha256(content).digest())
        for selection in self._selections.values():
            file_hash = hashes[_get_file_name(selection)]
            for numbers in [*selection.numbers.values(), *selection.censoring.values()]:
                file_hash.update(numbers.tobytes())
            file_hash.update(json.dumps(selection.labels).encode())
        return {name: digest.hexdigest() for name, digest in hashes.items()}

    def _add_file(self, name: str, content: bytes | Floats) -> str:
        member = f"{len(self._files) + 1}/{name}"
        self._files[member] = content
        return member

    def _encode_non_tables(self) -> Iterator[tuple[str, bytes]]:
        yield _PROBLEM_MEMBER, json.dumps(self._content, indent=1, default=_to_json_value).encode()
        for name, content in self._files.items():
            yield name, content if isinstance(content, bytes) else _encode_matrix(content)

    def _encode_tables(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        """Return the members, and the index that maps each key path to its member."""
        members: dict[bytes, str] = {}
        index = {}
        for key, selection in self._selections.items():
            name = f"tables/{len(members) + 1}/{Path(_get_file_name(selection)).stem}.csv"
            member = members.setdefault(_encode_selection(selection), name)
            index[key] = {"member": member, "report": asdict(selection.report)}
        return {member: content for content, member in members.items()}, index


@dataclass(frozen=True)
class Archive:
    content: dict[str, Any]
    """The problem's keys."""
    directory: Path
    """Where the members are unpacked."""
    tables: Mapping[str, tuple[bytes, TableReport]] | None
    """By key path; None for format 1."""

    @property
    def is_legacy(self) -> bool:
        return self.tables is None

    def has_column(self, key_path: str, name: str) -> bool:
        content, _ = (self.tables or {}).get(key_path, (b"", None))
        return name in content.partition(b"\r\n")[0].decode(errors="replace").split(",")

    def read_selection(self, request: RowRequest) -> Selection:
        try:
            content, report = (self.tables or {})[request.key_path]
            return _decode_selection(content, report, request)
        except _CORRUPTION_ERRORS as error:
            raise InputError(
                f"the stored table is damaged, or does not match {_PROBLEM_MEMBER} ({truncate_text(str(error))}); "
                "give the problem's TOML file"
            ) from None

    def get_legacy_source(self, spec: SourceSpec) -> Any:
        """Return the path of a table in an archive of format 1, or the DataFrame that it was written from."""
        # The key `decimal` was added to the block of every DataFrame.
        if Path(str(spec.file)).name != _FRAME_NAME or "decimal" not in spec.model_fields_set:
            return spec.file
        frame = restore_frame(read_bytes(self.directory / spec.file, _MAX_UNPACKED_BYTES), spec.decimal)
        return spec.file if frame is None else frame


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    content = read_bytes(path, _MAX_UNPACKED_BYTES)
    with tempfile.TemporaryDirectory() as directory:
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as members:
                archive = _unpack_archive(members, Path(directory))
        except _CORRUPTION_ERRORS as error:
            raise InputError(
                f"{path} is not the {ARCHIVE} of a result ({truncate_text(str(error), 100)}); give the problem's TOML "
                "file"
            ) from None
        yield archive


def _unpack_archive(members: zipfile.ZipFile, directory: Path) -> Archive:
    if sum(member.file_size for member in members.infolist()) > _MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to over {_MAX_UNPACKED_BYTES / 1e6:,.0f} MB")
    content = json.loads(members.read(_PROBLEM_MEMBER))
    archive_format = content.pop(_FORMAT_KEY, 1)
    if archive_format > _CENSORED_FORMAT:
        raise ValueError(f"its format is {archive_format}, and this version of probpde reads up to {_CENSORED_FORMAT}")
    members.extractall(directory)
    if archive_format == 1:
        return Archive(content, directory, None)
    for block in content.get("data", ()):
        if name := block.get("covariance"):
            block["covariance"] = np.load(io.BytesIO(members.read(name)), allow_pickle=False)
    index = json.loads(members.read(_INDEX_MEMBER))
    contents = {member: members.read(member) for member in {entry["member"] for entry in index.values()}}
    tables = {key: (contents[entry["member"]], TableReport(**entry["report"])) for key, entry in index.items()}
    return Archive(content, directory, tables)


def _list_tables(content: Mapping[str, Any]) -> list[dict[str, Any]]:
    owners = [content, *content.get("experiments", {}).values()]
    return [*content.get("data", ()), *(table for owner in owners for table in owner.get("tables", {}).values())]


def _get_file_name(selection: Selection) -> str:
    source = selection.report.source
    return source if Path(source).suffix else _FRAME_NAME


def _get_number_header(symbol: str) -> str:
    return symbol.removeprefix("[").removesuffix("]")


def _get_label_header(column: str) -> str:
    return f"{column} (label)"


def _get_censoring_header(symbol: str) -> str:
    return f"{_get_number_header(symbol)} (censored)"


def _encode_selection(selection: Selection) -> bytes:
    """The first column is the row's number in the original file. A float is written with all its digits."""
    columns = {
        "(row)": selection.row_numbers.tolist(),
        **{_get_number_header(symbol): numbers.tolist() for symbol, numbers in selection.numbers.items()},
        **{_get_censoring_header(symbol): sides.tolist() for symbol, sides in selection.censoring.items()},
        **{_get_label_header(column): labels for column, labels in selection.labels.items()},
    }
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))
    return text.getvalue().encode()


def _decode_selection(content: bytes, report: TableReport, request: RowRequest) -> Selection:
    cells = zip(*csv.reader(io.StringIO(content.decode(), newline="")), strict=True)
    columns = {column[0]: column[1:] for column in cells}
    row_numbers = np.array(columns["(row)"], dtype=int)
    if not len(row_numbers):
        raise ValueError("it has no rows")
    symbols = [symbol for symbol in request.columns if symbol in request.used_symbols]
    rows = np.arange(len(row_numbers))
    return Selection(
        report=report,
        row_numbers=row_numbers,
        numbers={symbol: np.array(columns[_get_number_header(symbol)], dtype=float) for symbol in symbols},
        labels={column: columns[_get_label_header(column)] for column in request.label_columns},
        rows=rows,
        where_rows=rows,
        table_length=len(rows),
        is_archived=True,
        censoring={
            symbol: np.array(columns[header], dtype=float)
            for symbol in symbols
            if (header := _get_censoring_header(symbol)) in columns
        },
    )


def _encode_matrix(matrix: Floats) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, matrix, allow_pickle=False)
    return buffer.getvalue()


def _to_json_value(value: object) -> object:
    return value.isoformat() if isinstance(value, datetime) else np.asarray(value).tolist()
