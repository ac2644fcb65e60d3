"""`checkpoint.sqlite`: the result of each task that a run has finished.

A run is a deterministic function of its inputs. So a resumed run starts from the beginning, reaches the same tasks, and
reads their results instead of solving. No sampler has any state to save, and a task that is not found is executed.
"""

import json
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePath
from urllib.parse import quote

from probpde.errors import InputError, format_names
from probpde.io.outputs.directory import CHECKPOINT, CHECKPOINT_JOURNAL, HINT, lock_directory, remove_checkpoint
from probpde.io.outputs.provenance import Match, Origin, describe_record
from probpde.parallel.scheduler import CheckpointStore
from probpde.parallel.task_chunks import compute_source_hash

_SAVE_INTERVAL_SECONDS = 10.0

type Identity = Mapping[str, str]
"""A digest of each input that the run depends on, by its name in messages."""


def validate_checkpoint(output_directory: Path, origin: Origin) -> None:
    """Raise `InputError` if the directory has a checkpoint file that a run of `origin` must not replace."""
    path = output_directory / CHECKPOINT
    if not os.path.lexists(path):
        journal_path = output_directory / CHECKPOINT_JOURNAL
        if os.path.lexists(journal_path):
            raise InputError(f"{journal_path} is not part of a probpde checkpoint; move it, or {HINT}")
        return
    try:
        with closing(_open_database(path.resolve(strict=True))) as database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            # A run that was killed in its first transaction leaves no table. The first release's checkpoints have no
            # origin, and no later release can resume from them.
            if tables in (set(), {"identity", "tasks"}):
                return
            record = json.loads(database.execute("SELECT record FROM origin").fetchone()[0])
        is_different = origin.compare_with_record(record, output_directory) == Match.DIFFERENT
    except sqlite3.Error, OSError, ValueError, LookupError, TypeError:
        raise InputError(
            f"{path} is not a probpde checkpoint, or is damaged; move or delete it to start afresh, or {HINT}"
        ) from None
    if is_different:
        raise InputError(
            f"{path} is the checkpoint of {describe_record(record, output_directory)}, which only the same command "
            f"on the same problem may replace; delete it, or {HINT}"
        )


@contextmanager
def open_checkpoint(
    output_directory: Path, origin: Origin, compute_identity: Callable[[], Identity], *, resume: bool
) -> Iterator[Checkpoint]:
    """Lock the directory and open its checkpoint. Call `validate_checkpoint` first.

    Nothing is written in the first `_SAVE_INTERVAL_SECONDS` of a run, unless it is interrupted.
    """
    with lock_directory(output_directory):
        checkpoint = Checkpoint(output_directory, origin, compute_identity)
        try:
            if resume:
                checkpoint.resume_from_file()
            yield checkpoint
        except KeyboardInterrupt:
            checkpoint.close(save=True)
            raise
        finally:
            checkpoint.close(save=checkpoint.is_open)


class Checkpoint(CheckpointStore):
    """The records of finished tasks. Each save is one SQLite transaction, and so is atomic."""

    def __init__(self, output_directory: Path, origin: Origin, compute_identity: Callable[[], Identity]) -> None:
        self._path = output_directory / CHECKPOINT
        self._compute_identity = compute_identity
        self._origin_record = json.dumps(origin.to_record(output_directory))
        self._database: sqlite3.Connection | None = None
        self._unsaved_records: dict[bytes, bytes] = {}
        self._last_save_time = time.monotonic()
        self._is_resumed = False

    @property
    def is_open(self) -> bool:
        return self._database is not None

    def resume_from_file(self) -> None:
        """Make the stored records available. A missing file is no error, so a batch job may always ask to resume."""
        with self._explain_read_errors():
            stored_identity = self._read_identity()
        if not stored_identity:
            return
        names = {**self._identity, **stored_identity}
        changed_names = [name for name in names if stored_identity.get(name) != self._identity.get(name)]
        if changed_names:
            raise InputError(
                f"cannot resume from {self._path}: since it was written there is a change in "
                f"{format_names(changed_names)}; undo that, or omit --resume to start afresh"
            )
        self._database = _open_database(self._path)
        self._is_resumed = True

    def get(self, key: bytes) -> bytes | None:
        if not (self._is_resumed and self._database):
            return None
        with self._explain_read_errors():
            row = self._database.execute("SELECT record, sum FROM tasks WHERE key = ?", [key]).fetchone()
        if row is None:
            return None
        record, checksum = row
        # SQLite does not detect a corrupt cell, and a wrong result would be taken for a valid one.
        is_intact = isinstance(record, bytes) and checksum == _compute_crc(key, record)
        return record if is_intact else None

    def add(self, key: bytes, record: bytes) -> None:
        self._unsaved_records[key] = record

    def save_if_due(self) -> None:
        if time.monotonic() - self._last_save_time >= _SAVE_INTERVAL_SECONDS:
            self._save_records()

    def close(self, *, save: bool) -> None:
        if save:
            # A failure to save must neither mask the run's own exception nor discard its result.
            with suppress(InputError):
                self._save_records()
        if self._database:
            self._database.close()
        self._database = None
        self._unsaved_records = {}

    @cached_property
    def _identity(self) -> Identity:
        return {**self._compute_identity(), "the version of probpde": compute_source_hash()}

    def _save_records(self) -> None:
        if not self._unsaved_records:
            return
        rows = ((key, record, _compute_crc(key, record)) for key, record in self._unsaved_records.items())
        try:
            database = self._database or self._open_for_writing()
            with database:
                database.execute("BEGIN")
                database.execute("CREATE TABLE IF NOT EXISTS identity (name TEXT PRIMARY KEY, digest TEXT)")
                database.execute("CREATE TABLE IF NOT EXISTS tasks (key BLOB PRIMARY KEY, record BLOB, sum INTEGER)")
                database.execute("CREATE TABLE IF NOT EXISTS origin (id INTEGER PRIMARY KEY, record TEXT)")
                database.execute("INSERT OR REPLACE INTO origin VALUES (1, ?)", [self._origin_record])
                database.executemany("INSERT OR IGNORE INTO identity VALUES (?, ?)", self._identity.items())
                database.executemany("INSERT OR REPLACE INTO tasks VALUES (?, ?, ?)", rows)
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"cannot write {self._path}: {error}; what was saved before is kept, so make room and add --resume"
            ) from None
        self._unsaved_records = {}
        self._last_save_time = time.monotonic()

    def _open_for_writing(self) -> sqlite3.Connection:
        """Append to an existing checkpoint unless the inputs have changed, so a forgotten --resume loses nothing."""
        stored_identity: Identity = {}
        with suppress(sqlite3.DatabaseError):
            stored_identity = self._read_identity()
        if stored_identity != self._identity:
            remove_checkpoint(self._path.parent)
        self._database = _open_database(self._path)
        return self._database

    def _read_identity(self) -> Identity:
        if not self._path.exists():
            return {}
        with closing(_open_database(self._path)) as database:
            is_empty = not database.execute("SELECT 1 FROM sqlite_master").fetchone()
            return {} if is_empty else dict(database.execute("SELECT CAST(name AS TEXT), digest FROM identity"))

    @contextmanager
    def _explain_read_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise InputError(f"cannot resume from {self._path}: {error}; delete it to start afresh") from None


def _open_database(path: PurePath) -> sqlite3.Connection:
    # The directory is locked already, and the shared disks of some clusters lack the locks that SQLite would use.
    # Separators are escaped too, or SQLite would reject the server of a Windows share as a URI authority.
    return sqlite3.connect(f"file:{quote(os.fsencode(path), safe='')}?nolock=1", uri=True, isolation_level=None)


def _compute_crc(key: bytes, record: bytes) -> int:
    return zlib.crc32(record, zlib.crc32(key))
