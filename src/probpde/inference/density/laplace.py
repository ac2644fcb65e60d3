"""The Laplace approximation: the posterior of the model linearised at a state.

It is the prior, updated in the low-dimensional subspace that the measurements inform. The noise parameters are not
linearised: for each value of them there is a conditional Gaussian, and a marginal likelihood.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from probpde.inference.density.likelihood import AbstractLikelihood, GaussianApproximation, MeasurementCovariance
from probpde.inference.density.posterior_density import compute_log_prior
from probpde.inference.forward.differences import Linearisation
from probpde.inference.forward.parameter_space import transform_to_parameters
from probpde.numerics.arrays import Floats, Indices

# A direction keeps its prior if the measurements add less than this to its precision.
_MIN_INFORMED_PRECISION = 1e-4
# In prior sds, for the second differences of the marginal density.
_NOISE_DIFFERENCE_STEP = 0.02


@dataclass(frozen=True)
class ConditionalGaussian:
    """The posterior for one value of the noise parameters, as an affine map from standard normal vectors to states."""

    template: Floats
    """A state that holds the noise parameters."""
    free_indices: Indices
    """The entries of the state that the outputs depend on."""
    basis: Floats
    """Shape (free entries, rank): an orthonormal basis of the informed subspace."""
    mean: Floats
    """The mean, in that basis."""
    precision_factor: Floats
    """The lower Cholesky factor of the precision, in that basis."""

    def to_state(self, standard_normal: Floats) -> Floats:
        """Return the state for a vector of shape (free entries,)."""
        projection = standard_normal @ self.basis
        offset = scipy.linalg.solve_triangular(
            self.precision_factor, projection, lower=True, trans="T", check_finite=False
        )
        state = self.template.copy()
        state[self.free_indices] = standard_normal + self.basis @ (self.mean + offset - projection)
        return state

    def to_standard_normal(self, state: Floats) -> Floats:
        """Invert `to_state`."""
        projection = state[self.free_indices] @ self.basis
        return state[self.free_indices] + self.basis @ ((projection - self.mean) @ self.precision_factor - projection)

    @cached_property
    def log_volume(self) -> float:
        """The log determinant of the Jacobian of `to_state`."""
        return -float(np.log(np.diagonal(self.precision_factor)).sum())

    def compute_variances(self, gradients: Floats) -> Floats:
        """Return the variances of linear functions, whose `gradients` have shape (free entries, functions)."""
        return (self._compute_factor(gradients) ** 2).sum(axis=0)

    def compute_covariance(self, gradients: Floats) -> Floats:
        factor = self._compute_factor(gradients)
        return factor.T @ factor

    def _compute_factor(self, gradients: Floats) -> Floats:
        projection = self.basis.T @ gradients
        informed_part = scipy.linalg.solve_triangular(self.precision_factor, projection, lower=True)
        return np.vstack([gradients - self.basis @ projection, informed_part])


class LaplaceApproximation:
    def __init__(
        self,
        likelihood: AbstractLikelihood,
        linearisation: Linearisation,
        free_indices: Indices,
        noise_indices: Indices,
    ) -> None:
        """The outputs depend on the state at `free_indices`; the entries at `noise_indices` change only the noise."""
        self.likelihood = likelihood
        self.linearisation = linearisation
        self.free_indices = free_indices
        self.noise_indices = noise_indices
        self._jacobian = linearisation.jacobian[free_indices]
        measurement_jacobian = self._jacobian[:, : likelihood.measurement_count]
        whitened_jacobian = np.nan_to_num(self.whiten_rows(linearisation.state, measurement_jacobian))
        directions, self.singular_values, _ = np.linalg.svd(whitened_jacobian, full_matrices=False)
        rank = max(1, int(np.sum(self.singular_values**2 > _MIN_INFORMED_PRECISION)))
        self.basis = directions[:, :rank]
        self._basis_jacobian = self.basis.T @ measurement_jacobian
        self._change_from_zero = linearisation.state[free_indices] @ measurement_jacobian

    @property
    def noise_z(self) -> Floats:
        """The `z` of the noise parameters at the linearisation."""
        return self.linearisation.state[self.noise_indices]

    def whiten_rows(self, state: Floats, rows: Floats) -> Floats:
        """Whiten `rows`, of shape (rows, measurements), with the noise parameters of `state`."""
        return self._build_covariance(state).whiten(rows)

    def _build_covariance(self, state: Floats) -> MeasurementCovariance:
        return self.likelihood.build_covariance_at(state, self.linearisation.outputs)

    def approximate_likelihood(self, state: Floats) -> GaussianApproximation:
        """Return the Gaussian approximation at the linearisation, with the noise parameters of `state`."""
        values = transform_to_parameters(self.likelihood.problem, state[None])
        return self.likelihood.approximate(values, self.linearisation.outputs[None])

    def predict_outputs(self, states: Floats) -> Floats:
        """Return the linearised outputs for `states` of shape (..., state size)."""
        return self.linearisation.outputs + (states - self.linearisation.state)[..., self.free_indices] @ self._jacobian

    def condition_on_noise(self, noise_z: Floats) -> ConditionalGaussian:
        """Return the posterior for fixed noise parameters."""
        parameter_count = len(self.likelihood.problem.priors)
        template = np.zeros(len(self.linearisation.state))
        template[:parameter_count] = self.linearisation.state[:parameter_count]
        template[self.noise_indices] = noise_z
        covariance, working_residuals, _ = self.approximate_likelihood(template)
        # The residuals are the last row, so that one call whitens them and the Jacobian.
        augmented = np.vstack([self._basis_jacobian, working_residuals + self._change_from_zero])
        augmented = np.nan_to_num(covariance.whiten(augmented))
        jacobian = augmented[:-1]
        residuals = augmented[-1]
        precision = jacobian @ jacobian.T
        factor = np.linalg.cholesky(precision + np.diag(1 + 1e-12 * np.diagonal(precision)))
        mean = scipy.linalg.cho_solve((factor, True), jacobian @ residuals, check_finite=False)
        return ConditionalGaussian(template, self.free_indices, self.basis, mean, factor)

    def compute_gain_matrix(self, gaussian: ConditionalGaussian) -> Floats:
        """Return the Kalman gain: the derivative of the mean in the measurements, of shape (rank, measurements)."""
        weighted_jacobian = self._build_covariance(gaussian.template).solve(self._basis_jacobian)
        return scipy.linalg.cho_solve((gaussian.precision_factor, True), np.nan_to_num(weighted_jacobian))

    def compute_log_density(self, state: Floats, outputs: Floats) -> float:
        """Return log(likelihood × prior), without the prior's constant for the free entries; −inf if undefined."""
        value = self.likelihood(transform_to_parameters(self.likelihood.problem, state[None]), outputs[None])[0]
        value += (
            compute_log_prior(state[self.noise_indices]) - 0.5 * state[self.free_indices] @ state[self.free_indices]
        )
        return float(np.nan_to_num(value, nan=-np.inf, neginf=-np.inf))

    def compute_log_weight(
        self, gaussian: ConditionalGaussian, standard_normal: Floats, state: Floats, outputs: Floats
    ) -> float:
        """Return the log of the posterior density over that of `gaussian` at `standard_normal`.

        For a linear model it depends on the noise parameters alone.
        """
        return (
            self.compute_log_density(state, outputs)
            + gaussian.log_volume
            + 0.5 * float(standard_normal @ standard_normal)
        )

    def compute_log_marginals(self, noise_zs: Floats) -> Floats:
        """Return the log density of each row of noise parameters, with the rest of the state integrated out."""
        origin = np.zeros(len(self.free_indices))
        log_densities = []
        for noise_z in noise_zs:
            gaussian = self.condition_on_noise(noise_z)
            state = gaussian.to_state(origin)
            log_densities.append(self.compute_log_weight(gaussian, origin, state, self.predict_outputs(state)))
        return np.array(log_densities)

    def optimise_noise(self) -> Floats:
        """Return the noise parameters that maximise the marginal density, by coordinate ascent.

        At the joint mode the noise would be far too small, since an unknown function can fit much of it.
        """
        from scipy.optimize import minimize_scalar

        noise_z = self.noise_z
        sweep_count = min(len(noise_z), 2)
        for index in list(range(len(noise_z))) * sweep_count:

            def compute_loss(value: float, index: int = index) -> float:
                trial = noise_z.copy()
                trial[index] = value
                return min(-self.compute_log_marginals(trial[None])[0], 1e300)

            start = min([noise_z[index], *np.linspace(-2.5, 2.5, 11)], key=compute_loss)
            optimum = minimize_scalar(compute_loss, bounds=(start - 0.5, start + 0.5), options={"xatol": 2e-3})
            noise_z[index] = optimum.x
        return noise_z

    def estimate_noise_precisions(self) -> Floats:
        """Return the curvature of the log marginal density in each noise parameter, which is at least the prior's."""
        noise_z = self.noise_z
        steps = _NOISE_DIFFERENCE_STEP * np.eye(len(noise_z))
        differences = (
            2 * self.compute_log_marginals(noise_z[None])
            - self.compute_log_marginals(noise_z + steps)
            - self.compute_log_marginals(noise_z - steps)
        )
        return np.maximum(np.nan_to_num(differences / _NOISE_DIFFERENCE_STEP**2), 1)
