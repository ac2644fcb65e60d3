"""`Job`, the interface through which all independent tasks run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Job[Task, Result]:
    """A pure function: its result depends only on its task, and not on earlier tasks, the process or the time.

    That makes a run independent of how its tasks are distributed, and a resumed run equal to an uninterrupted one.
    The function and the tasks must be picklable, and `encode_record` must accept the results. The function is sent to
    each worker once, so reuse one job for all its batches.

    >>> list(Job(abs, "magnitude").map([-1, 2]))
    [1, 2]

    Attributes:
        function: Maps a task to its result.
        label: Encodable data that identifies the function. A checkpoint is reused only by a job with the same label.
        result_types: The dataclasses and named tuples that occur in the results.
        key: Maps a task to encodable data that identifies it, if the task is not encodable itself.
        expected_seconds: For long tasks, a low estimate of the time per task. Workers can then start before any
            task has been timed.
    """

    function: Callable[[Task], Result]
    label: object
    result_types: Sequence[type] = ()
    key: Callable[[Task], object] | None = None
    expected_seconds: float | None = None

    def map(self, tasks: Sequence[Task]) -> Iterator[Result]:
        """Return the results lazily, in the order of `tasks`."""
        runner = _RUNNER.get()
        return map(self.function, tasks) if runner is None else runner(self, tasks)


type Runner = Callable[[Job[Any, Any], Sequence[Any]], Iterator[Any]]
_RUNNER: ContextVar[Runner | None] = ContextVar("runner", default=None)


@contextmanager
def use_runner(runner: Runner | None) -> Iterator[None]:
    """Pass every job in the block to `runner`. With None, as inside a task, jobs run inline with no checkpoint."""
    token = _RUNNER.set(runner)
    try:
        yield
    finally:
        _RUNNER.reset(token)
