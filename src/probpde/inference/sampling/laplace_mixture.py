"""The first proposal: the Laplace approximation at each mode, with heavier tails."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from probpde.inference.density.posterior_density import invert_precision
from probpde.inference.optimisation.parameter_modes import ParameterMode
from probpde.inference.sampling.proposals import Mixture


def build_laplace_mixture(modes: Sequence[ParameterMode]) -> Mixture:
    """Every mode gets a minimum weight, since Laplace's estimate of its mass may be far off."""
    masses = special.softmax([mode.log_mass for mode in modes]) + 0.2 / len(modes)
    covariances = np.array([invert_precision(mode.precision) for mode in modes])
    return Mixture.from_covariances(masses, np.array([mode.state for mode in modes]), covariances)
