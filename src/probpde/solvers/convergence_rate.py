"""The observed convergence of three successive approximations, separately for each quantity."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probpde.numerics.arrays import Floats, Mask
from probpde.numerics.functionals import Functionals, Mean

# Changes that shrink more slowly are summed as if they had this ratio, which gives 19 times the last one.
_MAX_RATIO = 0.95


def estimate_remainder(coarse: Floats, medium: Floats, fine: Floats) -> Floats:
    """Return the limit minus `fine`, if the changes go on shrinking by the observed ratio (Aitken's extrapolation).

    Changes of opposite signs bracket the limit. For those, and if the first is zero, it is half the last change.
    """
    first_change = medium - coarse
    last_change = fine - medium
    ratio = np.minimum(last_change / np.where(first_change == 0, np.inf, first_change), _MAX_RATIO)
    return np.where(ratio > 0, ratio / (1 - ratio), -0.5) * last_change


def is_diverging(coarse: Floats, medium: Floats, fine: Floats) -> Mask:
    """Whether each quantity moves away from zero by changes that do not shrink."""
    first_change = (medium - coarse) * np.sign(fine)
    last_change = (fine - medium) * np.sign(fine)
    return (first_change > 0) & (last_change > _MAX_RATIO * first_change)


@dataclass(frozen=True, eq=False)
class Extrapolation:
    """Two or three solutions, each a step finer than the last. Calling it gives the remaining error of the last."""

    means: Sequence[Mean]

    def __call__(self, functionals: Functionals) -> Floats:
        return estimate_remainder(*self.evaluate(functionals))

    def evaluate(self, functionals: Functionals) -> tuple[Floats, Floats, Floats]:
        """Return the coarse, medium and fine values. Of two solutions the first is repeated: the rate is unknown."""
        *coarser, fine = (mean(functionals) for mean in self.means)
        return coarser[0], coarser[-1], fine
