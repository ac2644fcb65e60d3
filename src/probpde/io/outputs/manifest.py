"""The file names of a result, and the keys of `summary.json` that list its command, problem file and files."""

import hashlib
import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from probpde.errors import InputError

FORMAT = 1
REPORT = "report.html"
POSTERIOR = "posterior.nc"
SOLUTION_TABLE = "solution.csv"
FUNCTION_TABLE = "functions.csv"
SENSOR_TABLE = "sensors.csv"
ESTIMATE_TABLE = "estimates.csv"

type Summary = dict[str, Any]
"""The contents of `summary.json`."""

# The first release did not store the command. Each of these keys is in the summary of only one command.
_COMMAND_BY_KEY = {"sampler": "infer", "values": "solve", "trials": "calibrate", "sensors": "design"}


class _Location(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    name: str
    levels_up: NonNegativeInt
    directories: list[str]


class _Manifest(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    format: int
    probpde: str
    title: str
    command: Literal["infer", "solve", "calibrate", "design"]
    files: list[str]
    problem_file: _Location | None = None
    checksums: dict[str, str] = {}


def parse_summary(content: bytes, name: str) -> Summary:
    """Parse the `summary.json` called `name` in messages. The result always has the key `command`."""
    try:
        summary: Any = json.loads(content)
        is_newer = summary["format"] > FORMAT
        if not is_newer:
            commands = [command for key, command in _COMMAND_BY_KEY.items() if key in summary]
            summary = {"command": commands[0] if commands else None} | summary
            _Manifest.model_validate(summary)
    except ValueError, LookupError, TypeError, RecursionError:
        raise InputError(f"{name} is not the summary of a probpde result, or is damaged") from None
    if is_newer:
        raise InputError(
            f"{name} has format {summary['format']}, and this version reads up to {FORMAT}; upgrade probpde"
        )
    return summary


def compute_checksum(name: str, content: bytes) -> str:
    """Line ends of text files do not count, since Git and file transfers convert them."""
    if name.endswith((".csv", ".html")):
        content = content.replace(b"\r\n", b"\n")
    return hashlib.sha256(content).hexdigest()


def is_modified(summary: Summary, name: str, content: bytes) -> bool:
    """Whether a file differs from the one that was written. The first release stored no checksums."""
    expected = summary.get("checksums", {}).get(name)
    return expected is not None and expected != compute_checksum(name, content)
