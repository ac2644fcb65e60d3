"""The callback through which long computations report their progress."""

from collections.abc import Callable

type ProgressCallback = Callable[[str], None]


def ignore_progress(message: str) -> None:
    """The `ProgressCallback` of a run that shows no progress."""
