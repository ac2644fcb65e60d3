"""The noise in the rows of a lookup table, and its estimation from a densely measured series."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from probpde.model.formulas.lookup_tables import LookupTable
from probpde.numerics.arrays import Floats, compute_rms

# With fewer rows, noise cannot be told from the shape of the series.
_MIN_ROW_COUNT = 20
# Differences of white noise give the same estimate at both orders, whereas those of a smooth series keep falling.
_DIFFERENCE_ORDERS = (4, 6)
_MIN_ORDER_RATIO = 0.6
# Of the sd of the values. Less is the rounding of computed values; more is a series that is not densely sampled.
_RELATIVE_NOISE_RANGE = (1e-4, 0.5)
# In robust sds. Larger differences are kinks and spikes of the series itself.
_MAX_DIFFERENCE = 4
_MEDIAN_ABSOLUTE_NORMAL = 0.6745


@dataclass(frozen=True)
class TableNoise:
    """Independent Gaussian noise in the rows of a table. Each array has the shape (rows,), sorted by argument."""

    name: str
    arguments: Floats
    values: Floats
    sd: Floats
    zero_order_hold: bool
    is_estimated: bool

    @cached_property
    def key(self) -> bytes:
        """Equal for a table that several experiments share, and whose noise they therefore share too."""
        return hashlib.sha256(np.r_[self.arguments, self.values, self.sd].tobytes() + self.name.encode()).digest()

    def interpolate_rows(self, values: Floats) -> LookupTable:
        """Return the table with other `values` at the same arguments."""
        return LookupTable.from_rows(self.name, self.arguments, values, zero_order_hold=self.zero_order_hold)


def estimate_noise_sd(arguments: Floats, values: Floats) -> float:
    """Return the sd of the white noise in a series, or 0 for a short, smooth or sparsely sampled one, or a schedule."""
    if len(values) < _MIN_ROW_COUNT or not np.all(np.diff(arguments) > 0):
        return 0.0
    low_order_sd, sd = (_estimate_from_differences(arguments, values, order) for order in _DIFFERENCE_ORDERS)
    min_sd, max_sd = np.multiply(_RELATIVE_NOISE_RANGE, values.std())
    return sd if max(min_sd, _MIN_ORDER_RATIO * low_order_sd) < sd < max_sd else 0.0


def _estimate_from_differences(arguments: Floats, values: Floats, order: int) -> float:
    """Use the divided differences of `order`, scaled to the variance of one row's noise."""
    windows = np.lib.stride_tricks.sliding_window_view(arguments, order + 1)
    windows = (windows - windows[:, :1]) / np.ptp(windows, axis=1, keepdims=True)
    weights = np.ones(windows.shape)
    for shift in range(1, order + 1):
        weights /= windows - np.roll(windows, shift, axis=1)
    differences = (weights * np.lib.stride_tricks.sliding_window_view(values, order + 1)).sum(axis=1)
    magnitudes = np.abs(differences) / np.linalg.norm(weights, axis=1)
    robust_sd = np.median(magnitudes) / _MEDIAN_ABSOLUTE_NORMAL
    return float(compute_rms(magnitudes[magnitudes <= _MAX_DIFFERENCE * robust_sd]))
