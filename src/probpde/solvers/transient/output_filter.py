"""Suppression of what SUNDIALS prints, in the calling thread only.

scikit-sundae prints each error to `sys.stdout` as well as returning it, and has no option against that.
`contextlib.redirect_stdout` would discard the output of every other thread too, and two overlapping uses of it leave
`sys.stdout` redirected.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

_LOCK = threading.Lock()
_SUPPRESSED_THREADS: set[int] = set()


class _FilteredStream:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() in _SUPPRESSED_THREADS else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def suppress_thread_output() -> Iterator[None]:
    """Discard what this thread writes to `sys.stdout`. It is not reentrant."""
    with _LOCK:
        _SUPPRESSED_THREADS.add(threading.get_ident())
        if sys.stdout is not None and not isinstance(sys.stdout, _FilteredStream):
            sys.stdout = _FilteredStream(sys.stdout)
    try:
        yield
    finally:
        with _LOCK:
            _SUPPRESSED_THREADS.remove(threading.get_ident())
            if not _SUPPRESSED_THREADS and isinstance(sys.stdout, _FilteredStream):
                sys.stdout = sys.stdout.stream
