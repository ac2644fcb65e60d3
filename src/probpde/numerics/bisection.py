"""Vectorised bisection on a predicate, which need not come from a continuous function."""

from collections.abc import Callable

import numpy as np

from probpde.numerics.arrays import Floats, Mask


def bisect_segments(
    is_on_start_side: Callable[[Floats], Mask], starts: Floats, ends: Floats, iteration_count: int
) -> tuple[Floats, Floats]:
    """Narrow each segment to the point at which the predicate changes.

    Args:
        is_on_start_side: Maps the midpoints to a mask of shape (segments,), true where a midpoint replaces its start.
        starts: Shape (segments,) or (segments, dimension).
        ends: The same shape as `starts`.
        iteration_count: How many times each segment is halved.

    Returns:
        The narrowed `starts` and `ends`.
    """
    for _ in range(iteration_count):
        midpoints = (starts + ends) / 2
        replaces_start = is_on_start_side(midpoints)
        if midpoints.ndim > 1:
            replaces_start = replaces_start[:, None]
        starts = np.where(replaces_start, midpoints, starts)
        ends = np.where(replaces_start, ends, midpoints)
    return starts, ends
