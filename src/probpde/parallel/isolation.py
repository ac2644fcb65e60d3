"""Calls into compiled code that may crash the process, or print."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

# A forked process would start sooner, but deadlocks if a library has a thread pool, as OpenCASCADE does once used.
_CHILD_PROGRAM = f"""
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from {__name__} import _run_call
_run_call()
"""


class NativeCrashError(RuntimeError):
    """The process that ran a function ended before it returned."""


def call_isolated[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`, which runs in a new interpreter whose output is discarded.

    The function, and its result or its exception, must be picklable.

    Raises:
        NativeCrashError: If that process ended without a result.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "outcome.pickle")
        process = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD_PROGRAM],
            input=pickle.dumps(sys.path) + pickle.dumps((function, path)),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=False,
        )
        if process.returncode or not path.exists():
            raise NativeCrashError(f"the reader crashed with exit status {process.returncode}")
        outcome = pickle.loads(path.read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _run_call() -> None:
    function, path = pickle.load(sys.stdin.buffer)
    try:
        outcome = function()
    except Exception as error:
        outcome = error
    path.write_bytes(pickle.dumps(outcome))
