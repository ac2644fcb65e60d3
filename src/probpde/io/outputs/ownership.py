"""What a run may replace in its output directory: the unmodified result of the same command on the same problem file.

Every writer of a result calls `validate_output_directory`, before the computation if it can, and again as it saves.
"""

import itertools
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from probpde.errors import InputError
from probpde.io.inputs.archive import ARCHIVE
from probpde.io.outputs import netcdf
from probpde.io.outputs.checkpoint import validate_checkpoint
from probpde.io.outputs.directory import HINT, SUMMARY, explain_write_errors, lock_directory, replace_result
from probpde.io.outputs.manifest import (
    ESTIMATE_TABLE,
    FUNCTION_TABLE,
    POSTERIOR,
    REPORT,
    SENSOR_TABLE,
    SOLUTION_TABLE,
    Summary,
    compute_checksum,
    is_modified,
    parse_summary,
)
from probpde.io.outputs.provenance import Match, Origin, ProblemSource, describe_record

_OUTPUT_FILES = {
    "infer": (POSTERIOR, REPORT, ARCHIVE, FUNCTION_TABLE, ESTIMATE_TABLE),
    "solve": (SOLUTION_TABLE, REPORT, ARCHIVE),
    "calibrate": (REPORT,),
    "design": (SENSOR_TABLE, REPORT),
}
_BACKUP_STEM = "previous-result"
# Adding or filtering rows keeps most values of the smaller data set. An unrelated data set has few in common.
_MIN_SHARED_FRACTION = 0.5


def validate_output_directory(output_directory: Path, origin: Origin) -> Summary | None:
    """Raise `InputError` if saving would destroy anything else. Return the summary of the result to replace, if any."""
    with explain_write_errors(output_directory):
        previous = _read_previous_summary(output_directory)
        is_written = {FUNCTION_TABLE: origin.source.has_functions, ESTIMATE_TABLE: origin.source.has_specimens}
        names = [name for name in _OUTPUT_FILES[origin.command] if is_written.get(name, True)]
        previous_names = list_result_files(previous) if previous else []
        for name in dict.fromkeys([*names, *previous_names]):
            origin.reject_input(output_directory / name, HINT)
        if previous:
            _validate_previous_result(output_directory, previous, origin)
        for name in names:
            if name not in previous_names and os.path.lexists(output_directory / name):
                raise InputError(
                    f"{output_directory / name} is not part of a probpde result and would be overwritten; "
                    f"move it, or {HINT}"
                )
        validate_checkpoint(output_directory, origin)
    return previous


def write_result(output_directory: Path, origin: Origin, summary: Summary, contents: Mapping[str, str | bytes]) -> None:
    """Save `summary` and the files in `contents`, replacing the previous result if `origin` may replace it."""
    files = {name: content.encode() if isinstance(content, str) else content for name, content in contents.items()}
    checksums = {name: compute_checksum(name, content) for name, content in files.items()}
    with lock_directory(output_directory):
        # Whether experiments or sensors are fitted as specimens is known only after the fit.
        origin = replace(origin, source=replace(origin.source, has_specimens=ESTIMATE_TABLE in files))
        previous = validate_output_directory(output_directory, origin)
        summary = summary | origin.to_record(output_directory) | {"checksums": checksums}
        with _back_up_if_unidentified(output_directory, previous, origin):
            replace_result(output_directory, summary, files, list_result_files(previous) if previous else [])


def list_result_files(summary: Summary) -> list[str]:
    """Return the other files of the result of `summary`. A name that its command never writes is ignored."""
    return [name for name in summary["files"] if name in _OUTPUT_FILES[summary["command"]]]


def _read_previous_summary(output_directory: Path) -> Summary | None:
    path = output_directory / SUMMARY
    if not os.path.lexists(path):
        return None
    try:
        return parse_summary(path.read_bytes() if path.is_file() else b"", str(path))
    except InputError as error:
        raise InputError(f"{error}; move it, or {HINT}") from None


def _validate_previous_result(output_directory: Path, previous: Summary, origin: Origin) -> None:
    match = origin.compare_with_record(previous, output_directory)
    description = f"{output_directory} holds the result of {describe_record(previous, output_directory)}"
    hint = f"{HINT}, or delete {', '.join([SUMMARY, *list_result_files(previous)])} there"
    if match == Match.DIFFERENT:
        raise InputError(f"{description}, which only the same command on the same problem may replace; {hint}")
    if match == Match.UNKNOWN and origin.command == "infer" and _has_other_data(output_directory, origin.source):
        raise InputError(f"{description} with other measurements; {hint}")
    for name in list_result_files(previous):
        path = output_directory / name
        if not os.path.lexists(path):
            continue
        content = path.read_bytes()
        if name == SENSOR_TABLE and _has_added_columns(content, previous):
            raise InputError(f"{path} has columns that design did not write; move it, or {HINT}")
        if is_modified(previous, name, content):
            raise InputError(f"{path} was modified after probpde wrote it and would be overwritten; move it, or {HINT}")


def _has_added_columns(table: bytes, summary: Summary) -> bool:
    """Whether `sensors.csv` has new columns, as it does when the user has entered measurements in it."""
    header = table.partition(b"\n")[0].decode("utf-8-sig", errors="replace")
    return not set(re.findall(r"\w+", header)) <= set(summary.get("columns", ()))


def _has_other_data(output_directory: Path, source: ProblemSource) -> bool:
    """Whether the stored posterior was evidently fitted to measurements other than those of `source`."""
    try:
        groups = netcdf.parse_netcdf((output_directory / POSTERIOR).read_bytes(), ["observed_data"])
        stored = groups["observed_data"].get_values("readings")
    except OSError, ValueError, LookupError:
        return False
    current = np.concatenate([np.empty(0), *source.measurements])
    shared_count = len(np.intersect1d(stored, current))
    smaller_count = min(len(np.unique(stored)), len(np.unique(current)))
    if shared_count >= _MIN_SHARED_FRACTION * smaller_count:
        return False
    # An edit to `value` or `columns` changes every measurement, but none of the files that the problem names.
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(output_directory / ARCHIVE) as archive:
        archived = {(member.file_size, member.CRC) for member in archive.infolist()}
        tables = [path.read_bytes() for path in source.input_paths if path != source.path and path.is_file()]
        return not (tables and all((len(content), zlib.crc32(content)) in archived for content in tables))
    return True


@contextmanager
def _back_up_if_unidentified(output_directory: Path, previous: Summary | None, origin: Origin) -> Iterator[None]:
    """Keep a zipped copy of a previous result that does not locate its problem file.

    Without that location, an edited problem file cannot be distinguished from a different one.
    """
    if previous is None or origin.compare_with_record(previous, output_directory) == Match.SAME:
        yield
        return
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    candidates = (output_directory / f"{_BACKUP_STEM}{suffix}.zip" for suffix in suffixes)
    backup_path = next(path for path in candidates if not os.path.lexists(path))
    try:
        with explain_write_errors(output_directory), backup_path.open("xb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
                for name in [SUMMARY, *list_result_files(previous)]:
                    if (output_directory / name).exists():
                        archive.write(output_directory / name, name)
            file.flush()
            os.fsync(file.fileno())
        yield
    except InputError:
        # The previous result is still in place after this error.
        backup_path.unlink(missing_ok=True)
        raise
