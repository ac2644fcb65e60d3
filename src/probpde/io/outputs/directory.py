"""Locking an output directory, and replacing the result in it atomically."""

import contextlib
import errno
import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from probpde.errors import InputError

SUMMARY = "summary.json"
CHECKPOINT = "checkpoint.sqlite"
CHECKPOINT_JOURNAL = f"{CHECKPOINT}-journal"
HINT = "choose another output directory (--out)"
_LOCK_FILE = ".probpde-lock"
_LEASE_FILE = ".probpde-lease"
_STAGING_DIRECTORY = ".probpde-saving"
# Within the staging directory: the files being saved, and those that they replace.
_NEW_DIRECTORY = "new"
_PREVIOUS_DIRECTORY = "earlier"
# What `flock` gives on Lustre without the mount option, on NFS without a lock daemon, and on SMB or FUSE.
_NO_FLOCK_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}
# A run that was killed on another node holds its lease this much longer. A live one renews it five times as often.
_LEASE_SECONDS = 10.0


@contextlib.contextmanager
def lock_directory(output_directory: Path) -> Iterator[Path]:
    """Create the directory and lock it against other runs. The lock is reentrant.

    An unwritable directory raises `InputError` here, before the computation. Directories that were created and are
    still empty at exit are removed. The lock ends with its process, so the next run may roll back an interrupted save.
    """
    import filelock

    ancestors = (output_directory, *output_directory.absolute().parents)
    missing_paths = list(itertools.takewhile(lambda path: not os.path.lexists(path), ancestors))
    existing_path = missing_paths[-1].absolute().parent if missing_paths else output_directory
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK)):
        raise InputError(
            f"cannot write results to {output_directory}: {existing_path} is not a writable directory; {HINT}"
        )
    with contextlib.ExitStack() as stack:
        for path in reversed(missing_paths):
            stack.callback(_remove_if_unused, path)
        with explain_write_errors(output_directory):
            output_directory.mkdir(parents=True, exist_ok=True)
            try:
                is_outermost = _acquire_lock(output_directory.resolve(), stack)
            except filelock.Timeout:
                raise InputError(f"another run is writing to {output_directory}; wait for it, or {HINT}") from None
            if is_outermost:
                _roll_back_save(output_directory)
        yield output_directory


def _acquire_lock(directory: Path, stack: contextlib.ExitStack) -> bool:
    """Hold the reentrant lock until `stack` closes. Return whether this is the outermost acquisition."""
    import filelock

    # filelock's own fallback covers only ENOSYS, and never expires the lock of a job that was killed on another node.
    lock: filelock.BaseFileLock = filelock.FileLock(
        directory / _LOCK_FILE, timeout=0, is_singleton=True, fallback_to_soft=False
    )
    try:
        stack.enter_context(lock)
    except OSError as error:
        if error.errno not in _NO_FLOCK_ERRNOS:
            raise
        _remove_if_unused(directory / _LOCK_FILE)
        lease = filelock.SoftFileLease(
            directory / _LEASE_FILE,
            lease_duration=_LEASE_SECONDS,
            heartbeat_interval=_LEASE_SECONDS / 5,
            timeout=1.2 * _LEASE_SECONDS,
            is_singleton=True,
        )
        if lease.is_locked and lease.compromise:
            raise filelock.Timeout(lease.lock_file) from None
        stack.enter_context(lease)
        return lease.lock_counter == 1
    if lock.lock_counter == 1:
        stack.callback(_remove_if_unused, directory / _LOCK_FILE)
    return lock.lock_counter == 1


def replace_result(
    output_directory: Path,
    summary: Mapping[str, Any],
    contents: Mapping[str, str | bytes],
    previous_names: Collection[str] = (),
) -> None:
    """Replace the result in a directory, and remove its checkpoint.

    All files are written to a staging directory first. The old summary is moved out first and the new one is moved in
    last, so a directory with a summary always holds one complete result. If a step fails, the old files are restored.
    The caller has checked that the files may be replaced.

    Args:
        output_directory: The directory of the result.
        summary: The contents of `summary.json`, without the key `files`.
        contents: The other files, by name.
        previous_names: The files of the previous result, which are removed.
    """
    summary_text = json.dumps({**summary, "files": list(contents)}, indent=2, allow_nan=False) + "\n"
    files = {**contents, SUMMARY: summary_text}
    new_directory = output_directory / _STAGING_DIRECTORY / _NEW_DIRECTORY
    previous_directory = output_directory / _STAGING_DIRECTORY / _PREVIOUS_DIRECTORY
    with lock_directory(output_directory):
        try:
            with explain_write_errors(output_directory):
                new_directory.mkdir(parents=True)
                for name, content in files.items():
                    _write_durably(new_directory / name, content)
                previous_directory.mkdir()
                for name in dict.fromkeys([SUMMARY, *files, *previous_names]):
                    if (output_directory / name).is_file():
                        (output_directory / name).replace(previous_directory / name)
                for name in files:
                    (new_directory / name).replace(output_directory / name)
        finally:
            # The next run repeats this step if it fails.
            with contextlib.suppress(OSError):
                _roll_back_save(output_directory)
        with contextlib.suppress(OSError):
            remove_checkpoint(output_directory)


def is_saving(output_directory: Path) -> bool:
    """Whether a save is in progress, or was interrupted."""
    return (output_directory / _STAGING_DIRECTORY).is_dir()


def restore_previous_result(output_directory: Path) -> None:
    """Roll back the save of a run that was killed after it moved the old summary out, and before it moved one in."""
    if is_saving(output_directory) and not (output_directory / SUMMARY).exists():
        # Acquiring the lock rolls the save back.
        with lock_directory(output_directory):
            pass


def remove_checkpoint(output_directory: Path) -> None:
    for name in (CHECKPOINT_JOURNAL, CHECKPOINT):
        (output_directory / name).unlink(missing_ok=True)


@contextlib.contextmanager
def explain_write_errors(output_directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"cannot write results to {output_directory}: {cause}; nothing there was changed") from None


def _write_durably(path: Path, content: str | bytes) -> None:
    with path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def _roll_back_save(output_directory: Path) -> None:
    """Undo a save whose summary is still staged, and remove the staging directory in any case.

    Only the files on disk decide each step, so the function may be interrupted anywhere and called again.
    """
    staging_directory = output_directory / _STAGING_DIRECTORY
    if not staging_directory.exists():
        return
    new_directory = staging_directory / _NEW_DIRECTORY
    previous_directory = staging_directory / _PREVIOUS_DIRECTORY
    if previous_directory.is_dir() and (new_directory / SUMMARY).exists():
        new_names = _read_listed_files(new_directory)
        for path in list(output_directory.iterdir()):
            if path.name in new_names and not (new_directory / path.name).exists():
                path.replace(new_directory / path.name)
        for path in sorted(previous_directory.iterdir(), key=lambda path: path.name == SUMMARY):
            path.replace(output_directory / path.name)
        previous_directory.rmdir()
    shutil.rmtree(staging_directory)


def _remove_if_unused(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()


def _read_listed_files(directory: Path) -> set[str]:
    try:
        return set(json.loads((directory / SUMMARY).read_bytes())["files"])
    except OSError, ValueError, LookupError, TypeError:
        return set()
