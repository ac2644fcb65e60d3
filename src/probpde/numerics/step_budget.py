"""A limit on the time steps of all the integrations in a block. Unlike a timeout, it is the same on every machine."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


class StepLimitError(Exception):
    """This is no `SolveError`, since a solver must not answer it with a retry on finer points."""


@dataclass
class StepCounter:
    max_count: float
    count: int = 0


_COUNTER: ContextVar[StepCounter | None] = ContextVar("step_counter", default=None)


@contextmanager
def count_steps(max_count: float = math.inf) -> Iterator[StepCounter]:
    """Count the calls of `record_step` in the block, which raises `StepLimitError` after `max_count` of them.

    >>> with count_steps() as counter:
    ...     record_step()
    >>> counter.count
    1
    """
    counter = StepCounter(max_count)
    token = _COUNTER.set(counter)
    try:
        yield counter
    finally:
        _COUNTER.reset(token)


def record_step() -> None:
    """An adaptive integrator calls this for each step that it attempts."""
    if counter := _COUNTER.get():
        counter.count += 1
        if counter.count > counter.max_count:
            raise StepLimitError(f"the time integration needs more than {counter.max_count:,.0f} steps")
