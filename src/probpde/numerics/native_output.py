"""Suppression of what compiled libraries print."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def suppress_native_output() -> Iterator[None]:
    """Discard everything that is written to the file descriptors 1 and 2, which `redirect_stdout` does not affect."""
    for stream in (sys.stdout, sys.stderr):
        if stream:
            stream.flush()
    with ExitStack() as stack:
        null_file = stack.enter_context(Path(os.devnull).open("wb"))
        for descriptor in (1, 2):
            # A process without a console may have closed it.
            with suppress(OSError):
                duplicate = os.dup(descriptor)
                stack.callback(os.close, duplicate)
                stack.callback(os.dup2, duplicate, descriptor)
                os.dup2(null_file.fileno(), descriptor)
        yield
