"""Array type aliases and array utilities that every layer uses."""

import itertools
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Indices = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Values = Mapping[str, float | Any]
"""Parameter values by name: a float for a scalar parameter, and a callable for an unknown function.

The callable is one realisation of a `GaussianField`, whose class belongs to a higher layer. `float | Any` admits it,
while arithmetic on a value is still type-checked as for a float, with no cast.
"""


def compute_rms(array: Floats) -> float:
    """Return the root mean square of all entries."""
    mean_square = np.mean(np.square(array))
    return float(np.sqrt(mean_square))


def split_into_slices(length: int, max_size: int) -> list[slice]:
    """Cover `range(length)` with slices of at most `max_size`, to bound the size of temporary arrays."""
    return [slice(start, start + max_size) for start in range(0, length, max_size)]


def split_evenly(length: int, target_size: int) -> list[slice]:
    """Cover `range(length)` with at least one slice. Their sizes are near `target_size` and differ by at most 1."""
    count = max(1, round(length / target_size))
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]


def generate_halton_points(count: int, dimension: int) -> Floats:
    """Return the start of the Halton sequence in the open unit cube, with shape (count, dimension).

    SciPy has this sequence in `scipy.stats`, which takes 0.35 s to import.
    """
    return _compute_halton_points(count, dimension).copy()


@lru_cache(maxsize=16)
def _compute_halton_points(count: int, dimension: int) -> Floats:
    primes = (number for number in itertools.count(2) if all(number % divisor for divisor in range(2, number)))
    points = np.zeros((count, dimension))
    for column, base in zip(points.T, primes, strict=False):
        quotients = np.arange(1, count + 1)
        digit_weight = 1.0
        while quotients.any():
            quotients, digits = np.divmod(quotients, base)
            digit_weight /= base
            column += digits * digit_weight
    return points
