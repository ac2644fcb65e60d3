"""Greedy farthest-point selection."""

from collections.abc import Iterator

import numpy as np

from probpde.numerics.arrays import Floats


def iterate_farthest_points(points: Floats, distances: Floats) -> Iterator[tuple[int, float]]:
    """Yield without end the index of the point farthest from all earlier ones, and its distance from them.

    Args:
        points: Shape (points, dimension).
        distances: Shape (points,): each point's distance from those that are already selected, or infinity.
    """
    while True:
        index = int(distances.argmax())
        yield index, float(distances[index])
        distances = np.minimum(distances, np.linalg.norm(points - points[index], axis=1))
