"""Reading a result into memory, with all its files from one run and checked for corruption."""

import io
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from probpde.errors import InputError
from probpde.io.inputs.archive import ARCHIVE
from probpde.io.outputs import netcdf
from probpde.io.outputs.directory import SUMMARY, is_saving, restore_previous_result
from probpde.io.outputs.manifest import (
    ESTIMATE_TABLE,
    FUNCTION_TABLE,
    POSTERIOR,
    REPORT,
    SENSOR_TABLE,
    SOLUTION_TABLE,
    Summary,
    is_modified,
    parse_summary,
)
from probpde.io.outputs.ownership import list_result_files
from probpde.io.outputs.specimen_files import build_estimate_columns, read_specimen_draws
from probpde.io.outputs.summary import get_quantities
from probpde.numerics.arrays import Floats

if TYPE_CHECKING:
    import pandas as pd

# During another run's save there is no summary for the duration of a few renames. This covers that on a slow disk too.
_MAX_READ_TRIES = 100
_RETRY_SECONDS = 0.05
# Relative to the largest draw, this is far above the rounding of a mean.
_MEAN_TOLERANCE = 1e-10
_REQUIRED_GROUPS = {"posterior", "posterior_predictive", "observed_data", "constant_data"}


@dataclass(frozen=True)
class Snapshot:
    summary: Summary
    files: Mapping[str, bytes]
    groups: Mapping[str, netcdf.Group]
    """Those of `posterior.nc`, if the result has one."""
    draws: dict[str, Floats]
    table: pd.DataFrame | None
    """The CSV file, if the result has one."""


def read_snapshot(directory: Path) -> Snapshot:
    """Read the result in `directory`, or raise `InputError` if a file is missing, corrupt or from another run."""
    summary, files = _read_files(directory)
    for name in list_result_files(summary):
        # Nothing is read from the report, so it may be annotated or left out.
        if name == REPORT:
            continue
        if name not in files:
            raise InputError(f"{directory / name} is missing; copy the whole result directory, or run it again")
        if is_modified(summary, name, files[name]):
            raise InputError(
                f"{directory / name} is damaged or modified, or is from another run: its checksum differs from the "
                f"one in {SUMMARY}; restore it, or run it again"
            )
    groups: dict[str, netcdf.Group] = {}
    draws: dict[str, Floats] = {}
    table = None
    if summary["command"] == "infer":
        with reject_corruption(directory / POSTERIOR):
            groups = netcdf.parse_netcdf(files[POSTERIOR])
            is_independent = summary.get("specimens", {}).get("independent")
            if not groups.keys() >= _REQUIRED_GROUPS - ({"posterior_predictive"} if is_independent else set()):
                raise ValueError("a group is missing")
        with reject_corruption(directory / SUMMARY, directory / POSTERIOR):
            draws = _extract_draws(summary, groups)
    if ARCHIVE in files:
        with reject_corruption(directory / ARCHIVE):
            _validate_archive(files[ARCHIVE])
    for name in files.keys() & {SOLUTION_TABLE, FUNCTION_TABLE, SENSOR_TABLE}:
        with reject_corruption(directory / name):
            table = _parse_table(name, files[name])
    if ESTIMATE_TABLE in files:
        import pandas as pd

        with reject_corruption(directory / SUMMARY):
            table = pd.DataFrame(build_estimate_columns(summary))
    return Snapshot(summary, files, groups, draws, table)


@contextmanager
def reject_corruption(*paths: Path) -> Iterator[None]:
    """Turn a failure to interpret one of these files into an `InputError`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # HDF5, zlib and pandas each raise several unrelated types for corrupt bytes.
        raise InputError(
            f"{' or '.join(map(str, paths))} is damaged, or is from another run; restore it, or run it again"
        ) from error


def _read_files(directory: Path) -> tuple[Summary, dict[str, bytes]]:
    """A save removes the summary first and writes it last, so files read under an unchanged summary belong to it."""
    path = directory / SUMMARY
    for _ in range(_MAX_READ_TRIES):
        with suppress(InputError):  # The run that is saving holds the lock.
            restore_previous_result(directory)
        content = _read_if_present(path)
        if content is not None:
            summary = parse_summary(content, str(path))
            files = {name: _read_if_present(directory / name) for name in list_result_files(summary)}
            if _read_if_present(path) == content:
                return summary, {name: data for name, data in files.items() if data is not None}
        elif not (is_saving(directory) or path.exists()):
            raise InputError(f"{directory} has no {SUMMARY}; name the output directory of a result")
        time.sleep(_RETRY_SECONDS)
    raise InputError(f"a save into {directory} is unfinished; wait for the run, or make the directory writable")


def _read_if_present(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError, NotADirectoryError:
        return None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _extract_draws(summary: Summary, groups: Mapping[str, netcdf.Group]) -> dict[str, Floats]:
    estimates = get_quantities(summary)
    variable_names = netcdf.get_variable_names(estimates, summary.get("functions", {}))
    posterior = groups["posterior"]
    draws = read_specimen_draws(summary, posterior) if "specimens" in summary else None
    draws = draws or {name: posterior.get_values(variable_names[name])[0] for name in estimates}
    # The first release stored no checksums, so the values that both files hold are compared.
    for name, column in draws.items():
        if not abs(column.mean() - estimates[name]["mean"]) <= _MEAN_TOLERANCE * np.abs(column).max():
            raise ValueError(f"the draws of {name} do not have the mean in the summary")
    if summary["log_evidence"] not in (None, posterior.attributes["log_evidence"]):
        raise ValueError("the log evidence differs from that in the summary")
    return draws


def _validate_archive(content: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if not archive.namelist() or archive.testzip() is not None:
            raise ValueError("the archive is empty, or a member fails its CRC")


def _parse_table(name: str, content: bytes) -> pd.DataFrame:
    import pandas as pd

    if not content.endswith(b"\n"):
        raise ValueError("the last row is incomplete")
    # `functions.csv` leaves unused coordinates empty, and a function may be called nan.
    missing_value = "nan" if name == SOLUTION_TABLE else ""
    table = pd.read_csv(io.BytesIO(content), keep_default_na=False, na_values=[missing_value])
    numeric_columns = {SOLUTION_TABLE: table, FUNCTION_TABLE: table.iloc[:, 1:], SENSOR_TABLE: table.iloc[:, :1]}[name]
    if table.empty or not all(map(pd.api.types.is_numeric_dtype, numeric_columns.dtypes)):
        raise ValueError("the table has no rows, or has text in a numeric column")
    return table
