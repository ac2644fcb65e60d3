"""Which command and problem file an output came from, and which files its run reads.

An output records where its problem file is relative to the output directory, so a project may be moved as a whole.
The directory names on that path are stored as digests, because results are sent to other people.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from probpde.errors import InputError, truncate_text
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats

# The keys of a problem whose value may be a path.
_PATH_KEYS = ("file", "covariance", "layout")
# 64 bits: two directories of one parent never share a digest by chance.
_DIGEST_LENGTH = 16

type Record = Mapping[str, Any]
"""`command`, `title` and `problem_file`, as `summary.json` holds them. The first release stored no `problem_file`."""


class Match(Enum):
    SAME = auto()
    DIFFERENT = auto()
    UNKNOWN = auto()
    """The command is the same, but the record names no problem file, or one that is no longer there."""


@dataclass(frozen=True, eq=False)
class ProblemSource:
    """What a writer needs to know of a problem to decide which files it may replace."""

    path: Path | None
    """Absolute. None for a problem that was defined in Python, which only its title identifies."""
    title: str
    input_paths: tuple[Path, ...]
    has_functions: bool
    measurements: Sequence[Floats]
    """The values of each data block."""
    has_specimens: bool = False

    @classmethod
    def from_problem(cls, problem: InverseProblem, path: Path | None) -> Self:
        # The file itself is not resolved: links to one template read the tables of their own directories.
        base_directory = Path() if path is None else path.absolute().parent.resolve()
        input_paths = tuple((base_directory / name).absolute() for name in _find_paths(problem.spec))
        if path is not None:
            path = base_directory / path.name
            input_paths = (path, *input_paths)
        measurements = [block.values for block in problem.data_blocks]
        has_specimens = bool(problem.specimens or problem.spec.by)
        return cls(path, problem.title, input_paths, bool(problem.functions), measurements, has_specimens)

    def with_input(self, table: object) -> Self:
        """Add the points of `--at` to the inputs, if `table` is a path."""
        if not isinstance(table, str | os.PathLike):
            return self
        return replace(self, input_paths=(*self.input_paths, Path(table).absolute()))


@dataclass(frozen=True)
class Origin:
    """The command and the problem that produce an output."""

    command: str
    source: ProblemSource

    def to_record(self, output_directory: Path) -> dict[str, Any]:
        path = self.source.path
        problem_file = None if path is None else _describe_location(path, output_directory)
        return {"command": self.command, "title": self.source.title, "problem_file": problem_file}

    def compare_with_record(self, record: Record, output_directory: Path) -> Match:
        """Return whether `record`, found in `output_directory`, is of the same command and problem file."""
        if record["command"] != self.command:
            return Match.DIFFERENT
        if "problem_file" not in record:
            return Match.UNKNOWN
        path = self.source.path
        stored = record["problem_file"]
        if path is None or stored is None:
            is_same = path is None and stored is None and record["title"] == self.source.title
            return Match.SAME if is_same else Match.DIFFERENT
        if stored == _describe_location(path, output_directory):
            return Match.SAME
        stored_path = _find_problem_file(stored, output_directory)
        if stored_path is None:
            return Match.UNKNOWN if stored["name"] == path.name else Match.DIFFERENT
        # A case-insensitive file system has several spellings of one path.
        is_same = _is_same_file(stored_path, path) and _is_same_file(stored_path.parent, path.parent)
        return Match.SAME if is_same and stored_path.name.lower() == path.name.lower() else Match.DIFFERENT

    def reject_input(self, path: Path, hint: str) -> None:
        """Raise `InputError` if `path`, which is about to be replaced, is an input of the run."""
        if any(_is_same_file(path, input_path) for input_path in self.source.input_paths):
            raise InputError(f"{path} is an input of this run and would be overwritten; {hint}")


def describe_record(record: Record, output_directory: Path) -> str:
    """Name the command and the problem of a record, for an error message."""
    command = f"`{record['command']}`"
    if "problem_file" not in record:
        return command
    stored = record["problem_file"]
    if stored is None:
        title = f" '{truncate_text(record['title'])}'" if record["title"] else ""
        return f"{command} on the problem{title} defined in Python"
    path = _find_problem_file(stored, output_directory) or Path(stored["name"])
    with suppress(ValueError):
        path = path.relative_to(Path.cwd().resolve())
    return f"{command} on {path}"


def _find_paths(value: object) -> Iterator[str]:
    if isinstance(value, BaseModel):
        for key, item in value:
            if key not in _PATH_KEYS:
                yield from _find_paths(item)
            elif isinstance(item, str):
                yield item
    elif isinstance(value, dict):
        yield from _find_paths(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _find_paths(item)


def _describe_location(path: Path, output_directory: Path) -> dict[str, Any]:
    directory = output_directory.resolve()
    # Paths on different Windows drives have no part in common.
    common_count = sum(path.parent.is_relative_to(ancestor) for ancestor in (directory, *directory.parents))
    return {
        "name": path.name,
        "levels_up": len(directory.parts) - common_count,
        "directories": [_hash_name(name) for name in path.parent.parts[common_count:]],
    }


def _find_problem_file(location: Mapping[str, Any], output_directory: Path) -> Path | None:
    """The inverse of `_describe_location`, or None if no such file exists."""
    parts = output_directory.resolve().parts
    if location["levels_up"] >= len(parts):
        return None
    directory = Path(*parts[: len(parts) - location["levels_up"]])
    try:
        for digest in location["directories"]:
            directory = next(child for child in directory.iterdir() if _hash_name(child.name) == digest)
    except OSError, StopIteration:
        return None
    path = directory / location["name"]
    return path if path.is_file() else None


def _hash_name(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:_DIGEST_LENGTH]


def _is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError, ValueError:
        return False
