"""The model linearised at the posterior mode: a ridge regression, whose residuals can be tested without a solve."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from probpde.inference.density.gaussian_equivalent import create_gaussian_equivalent
from probpde.inference.density.likelihood import AbstractLikelihood, MeasurementCovariance, create_likelihood
from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.forward.parameter_space import compute_parameter_values, transform_to_parameters
from probpde.inference.optimisation.modes import AbstractMode
from probpde.numerics.arrays import Floats, Values


@dataclass(frozen=True)
class LinearisedFit:
    likelihood: AbstractLikelihood
    values: Values
    """Includes at least the parameters on which the noise depends."""
    residuals: Floats
    """Shape (measurements,): the measurements minus the outputs."""
    jacobian: Floats
    """Shape (unknowns, outputs), for unknowns with a standard normal prior."""
    z: Floats | None = None
    """Those unknowns at the mode. By default they follow from the stationarity of the posterior density."""

    @classmethod
    def from_mode(cls, target: PosteriorDensity, mode: AbstractMode) -> LinearisedFit:
        """Student t noise and censored rows are replaced by their Gaussian equivalent, in a copy of the problem."""
        batch = transform_to_parameters(target.likelihood.problem, mode.state[None])
        likelihood = create_gaussian_equivalent(target.likelihood, batch, mode.linearisation.outputs[None])
        indices = mode.varying_indices
        residuals = likelihood.compute_residuals(mode.linearisation.outputs[None])[0]
        values = compute_parameter_values(likelihood.problem, mode.state)
        return cls(likelihood, values, residuals, mode.linearisation.jacobian[indices], mode.state[indices])

    @classmethod
    def with_normal_noise(cls, target: PosteriorDensity, mode: AbstractMode) -> LinearisedFit:
        """As `from_mode`, but Student t noise is replaced by Gaussian noise of its scale, with no reweighting."""
        likelihood = target.likelihood
        problem = likelihood.problem
        if any(block.degrees_of_freedom for block in problem.data_blocks):
            blocks = tuple(replace(block, degrees_of_freedom=None) for block in problem.data_blocks)
            noise = target.compute_noise_sd(mode.state, mode.linearisation.outputs)
            likelihood = create_likelihood(replace(problem, data_blocks=blocks), likelihood.error, noise)
        return cls.from_mode(replace(target, likelihood=likelihood), mode)

    @property
    def fitted_values(self) -> Floats:
        return self.likelihood.measurements - self.residuals

    @cached_property
    def covariance(self) -> MeasurementCovariance:
        batch = {name: np.array([self.values[name]]) for name in self.likelihood.problem.priors if name in self.values}
        return self.likelihood.build_covariance(batch, self.fitted_values[None])

    @cached_property
    def whitened_system(self) -> Floats:
        """The design matrix with the residuals as a last column, whitened by the noise.

        Shape (measurements, regressors + 1). The regressors are the unknowns, then the directions of solver error.
        """
        measurement_count = self.likelihood.measurement_count
        error_directions = self.likelihood.total_error.factor[:measurement_count].T
        rows = np.vstack([self.jacobian[:, :measurement_count], error_directions, self.residuals])
        return self.covariance.noise_whitening.whiten(rows).T

    @cached_property
    def prior_mean(self) -> Floats:
        """Shape (regressors,): the prior mean of the regression coefficients, which are offsets from the mode."""
        z = self.z
        if z is None:
            whitened_jacobian = self.covariance.whiten(self.jacobian[:, : self.likelihood.measurement_count])
            whitened_residuals = self.covariance.whiten(self.residuals[None])[0]
            z = whitened_jacobian @ whitened_residuals
        error_rank = self.likelihood.total_error.factor.shape[1]
        return np.r_[-z, np.zeros(error_rank)]
