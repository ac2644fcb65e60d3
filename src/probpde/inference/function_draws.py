"""The posterior of an unknown function."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probpde.model.priors.gaussian_fields import GaussianField
from probpde.numerics.arrays import Floats

_CHUNK_POINT_COUNT = 2000


class AbstractFunctionDraws(ABC):
    """`points` have shape (points, coordinates), with a column for each coordinate that the function depends on."""

    prior: GaussianField

    @abstractmethod
    def evaluate_draws(self, points: Floats) -> Floats:
        """Return each draw's values, with shape (draws, points)."""

    def compute_moments(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the mean and the sd over the draws, each of shape (points,)."""
        means = []
        sds = []
        for chunk in np.array_split(points, 1 + len(points) // _CHUNK_POINT_COUNT):
            draws = self.evaluate_draws(chunk)
            means.append(draws.mean(axis=0))
            sds.append(draws.std(axis=0, ddof=1))
        return np.concatenate(means), np.concatenate(sds)


@dataclass(frozen=True)
class FunctionDraws(AbstractFunctionDraws):
    prior: GaussianField
    coefficients: NDArray[np.floating]
    """Shape (draws, terms): the Karhunen-Loève coefficients, including those beyond the truncation."""
    term_count: int
    """The number of terms that went through the solver."""
    informed_direction_count: float
    """The effective number of directions that the measurements inform."""

    def evaluate_draws(self, points: Floats) -> Floats:
        derivative_orders = (0,) * points.shape[1]
        term_values = self.prior.build_evaluation_matrix(points, derivative_orders) @ self.prior.modes.T
        deviations = self.coefficients @ term_values.T.astype(self.coefficients.dtype)
        return self.prior.mean + deviations.astype(float)
