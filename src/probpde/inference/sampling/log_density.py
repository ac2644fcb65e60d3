"""The log density, which is all that a sampler knows of a posterior."""

from collections.abc import Callable

import numpy as np

from probpde.numerics.arrays import Floats

type LogDensity = Callable[[Floats], Floats]
"""From states, with shape (batch, dimension), to unnormalised log densities, with shape (batch,).

A value is NaN where the density could not be evaluated, and -inf where it is zero.
"""

LOG_ZERO = -1e300
"""Replaces -inf where differences of log values, or their products with zero, must not be NaN."""


def floor_log_values(log_values: Floats) -> Floats:
    """Return `log_values` with `LOG_ZERO` in place of NaN and -inf."""
    return np.nan_to_num(log_values, nan=LOG_ZERO, neginf=LOG_ZERO)
