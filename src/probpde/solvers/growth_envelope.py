"""How large a solution has been up to each time, relative to its largest size.

An error that is relative to the solution cannot precede its growth. Without this, a growth of ten decades would give
the early values a rounding error as large as they are.
"""

from dataclasses import dataclass

import numpy as np

from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats

# The probes may miss a narrow early peak, so only growth by more than this factor counts.
_MIN_GROWTH = 1e3
# The probes may also miss the whole of a solution that starts from zero.
_MIN_FRACTION = 1e-12


@dataclass(frozen=True)
class GrowthEnvelope:
    time_axis: int
    times: Floats
    """Increasing."""
    log_fractions: Floats

    @classmethod
    def from_samples(cls, pde_system: PdeSystem, points: Floats, samples: Floats) -> GrowthEnvelope | None:
        """Return None for a steady system. `samples` has shape (variables, n), at the first n of `points`."""
        if pde_system.time is None:
            return None
        time_axis = pde_system.time.domain.time_axis
        times = points[: samples.shape[1], time_axis]
        order = np.argsort(times, kind="stable")
        magnitudes = np.maximum.accumulate(np.abs(samples[:, order]), axis=1)
        fractions = (magnitudes / (magnitudes[:, -1:] + 1e-300)).max(axis=0)
        is_last = np.r_[np.diff(times[order]) > 0, True]
        fractions = np.clip(_MIN_GROWTH * fractions[is_last], _MIN_FRACTION, 1)
        return cls(time_axis, times[order][is_last], np.log(fractions))

    def __call__(self, points: Floats) -> Floats:
        """Return the fraction at each of `points`."""
        return np.exp(np.interp(points[:, self.time_axis], self.times, self.log_fractions))
