"""Progress messages from the inside of one long solve.

Solvers are pickled and cached, so they hold no callback. The caller that shows progress installs one for its context.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# A step on fewer unknowns takes under a second, and its messages would only hide those of the caller.
_MIN_REPORTED_UNKNOWNS = 50_000

_callback: ContextVar[Callable[[str], None] | None] = ContextVar("solver_progress_callback", default=None)


@contextmanager
def forward_solver_progress(callback: Callable[[str], None]) -> Iterator[None]:
    """Send the messages of the solves in this context to `callback`."""
    with _callback.set(callback):
        yield


class StepProgress:
    """Reports the completed fraction of one step, as in "Factorising 250,000 unknowns: 40%"."""

    def __init__(self, action: str, unknown_count: int) -> None:
        self._callback = _callback.get() if unknown_count >= _MIN_REPORTED_UNKNOWNS else None
        self._description = f"{action} {unknown_count:,} unknowns"
        self._percentage = -1
        self.report_fraction(0.0)

    def report_fraction(self, fraction: float) -> None:
        if self._callback and (percentage := int(100 * fraction)) > self._percentage:
            self._percentage = percentage
            self._callback(f"{self._description}: {percentage}%")
