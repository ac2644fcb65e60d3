"""What refinement and the diagnostics need of a posterior mode, whether or not the state holds unknown functions."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from probpde.inference.density.likelihood import AbstractLikelihood
from probpde.inference.density.noise_covariance import is_noise_estimated
from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.forward.differences import Linearisation
from probpde.numerics.arrays import Floats, Indices

# As a fraction of the measurements' sd: the error that the search's coarse solver may have.
COARSE_SOLVER_ERROR = 0.03
# The p-value of the chi-squared statistic below which a fit is worse than the noise allows.
_MIN_FIT_P_VALUE = 1e-3
# As a fraction of the measurements' sd. Unknown noise can absorb any misfit, so residuals this large are suspect.
_MAX_UNEXPLAINED_FRACTION = 0.3


class AbstractMode(ABC):
    """A local maximum of the posterior density, with its Laplace approximation."""

    linearisation: Linearisation

    @property
    def state(self) -> Floats:
        return self.linearisation.state

    @property
    @abstractmethod
    def varying_indices(self) -> Indices:
        """The state indices of all the parameters, then of the coefficients that are not truncated."""

    @property
    @abstractmethod
    def parameter_precision(self) -> Floats:
        """The posterior precision of the parameters' `z`, with any unknown functions integrated out."""

    @abstractmethod
    def reoptimise(self, target: PosteriorDensity, max_step_count: int) -> AbstractMode | None:
        """Return the mode of `target` that is reached from this one, or None if none is within `max_step_count`."""


def is_poor_fit(
    likelihood: AbstractLikelihood,
    linearisation: Linearisation,
    *,
    prior_misfit: float = 0.0,
    solver_error: float = 0.0,
) -> bool:
    """Return whether the fit at `local` suggests that a better mode has been missed.

    Args:
        likelihood: The one that was maximised.
        linearisation: The state and its outputs.
        prior_misfit: The squared norm of the coefficients, which can fit the noise and so belong in the statistic.
        solver_error: As a fraction of the measurements' sd: residuals this small may be due to a coarse solver.
    """
    residuals = likelihood.compute_residuals(linearisation.outputs[None])
    unexplained_fraction = np.std(residuals) / (np.std(likelihood.measurements) + 1e-300)
    covariance = likelihood.build_covariance_at(linearisation.state, linearisation.outputs)
    statistic = float(covariance.compute_misfits(residuals)[0]) + prior_misfit
    if special.chdtrc(likelihood.measurement_count, statistic) < _MIN_FIT_P_VALUE:
        return bool(unexplained_fraction > solver_error)
    return bool(is_noise_estimated(likelihood.problem).any() and unexplained_fraction > _MAX_UNEXPLAINED_FRACTION)
