"""The posterior under the sites, with each specimen's unknowns integrated out by Laplace's method. It needs no solve.

Given the shared unknowns, a specimen's `local_z` is about Gaussian. Its *deviate* is the standardised offset from that
Gaussian's mean. Deviates are nearly independent of the shared unknowns: they act as centred parameters where the
measurements dominate, and as non-centred ones where the population does. So they have no funnel.
"""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from probpde.inference.density.posterior_density import compute_log_prior
from probpde.inference.specimens.model import SpecimenModel
from probpde.inference.specimens.sites import Sites
from probpde.inference.specimens.small_matrices import (
    compute_log_determinant,
    factorise_cholesky,
    solve_lower,
    solve_transposed,
)
from probpde.inference.specimens.variables import evaluate_variables
from probpde.numerics.arrays import Floats

_Z_STEP = 1e-5
_DEVIATE_STEP = 0.01
# Where the variables are nonlinear in `local_z`: the longest Gauss-Newton step in prior sds, the most steps, and the
# length in conditional sds below which they end.
_MAX_LOCAL_STEP = 1.0
MAX_LOCAL_STEP_COUNT = 12
_LOCAL_TOLERANCE = 1e-4
# In posterior sds: the step of the differences that give the gradient and the Hessian in the shared unknowns.
_SHARED_DIFFERENCE = 0.05
_INITIAL_SHARED_SD = 0.02
_MAX_SHARED_STEP = 2.0
_MAX_NEWTON_STEP_COUNT = 40
_NEWTON_TOLERANCE = 1e-3
# A posterior may be somewhat wider than its prior, whose precision is 1.
_MIN_PRECISION = 0.25
_STEP_LENGTHS = 0.5 ** np.arange(10)


class Conditional(NamedTuple):
    """A Gaussian for each specimen's `local_z`, for each of a batch of shared unknowns."""

    means: Floats
    """Shape (local unknowns, batch, specimens)."""
    precision_factors: Floats
    """Lower Cholesky factors, with shape (local unknowns, local unknowns, batch, specimens)."""

    def to_local_z(self, deviates: Floats) -> Floats:
        return self.means + solve_transposed(self.precision_factors, deviates)

    @property
    def log_jacobians(self) -> Floats:
        """The log determinant of `to_local_z`, with shape (batch, specimens)."""
        return -compute_log_determinant(self.precision_factors)


@dataclass(frozen=True)
class Approximation:
    model: SpecimenModel
    sites: Sites
    shared_mode: Floats
    """Shape (shared unknowns,)."""
    shared_factor: Floats
    """The lower Cholesky factor of the covariance of the shared unknowns."""
    local_mode: Floats
    """Shape (local unknowns, 1, specimens). The search for each conditional mode starts there."""

    @classmethod
    def from_sites(cls, model: SpecimenModel, sites: Sites, shared_start: Floats | None = None) -> Approximation:
        """The result is only a start for `maximise_marginal`."""
        dimension = len(model.shared_priors)
        shared_mode = np.zeros(dimension) if shared_start is None else shared_start
        local_mode = np.zeros((len(model.local_priors), 1, model.specimen_count))
        return cls(model, sites, shared_mode, _INITIAL_SHARED_SD * np.eye(dimension), local_mode)

    @property
    def mode_values(self) -> dict[str, Floats]:
        return self.model.compute_values(self.shared_mode[None], self.local_mode)

    @property
    def log_evidence(self) -> float:
        log_volume = np.log(np.diagonal(self.shared_factor) * np.sqrt(2 * np.pi)).sum()
        return float(
            self.sites.log_likelihoods.sum() + self.compute_log_marginal(self.shared_mode[None])[0] + log_volume
        )

    def find_conditional(self, shared_z: Floats, step_count: int | None = None) -> Conditional:
        """With a `step_count`, each member of the batch has a result that is independent of the others."""
        model = self.model
        rows = model.local_rows
        local_variables = [model.variables[row] for row in rows]
        curvatures = self.sites.curvatures[np.ix_(rows, rows)]
        shared_values = model.compute_shared_values(shared_z)
        shape = (len(shared_z), model.specimen_count)
        identity = np.eye(len(model.local_priors))[..., None, None]
        z: Floats = np.broadcast_to(self.local_mode, (len(identity), *shape))
        for _ in range(1 if model.is_linear_in_local_z else step_count or MAX_LOCAL_STEP_COUNT):
            variables = model.evaluate_variables(model.add_local_values(shared_values, z), len(shared_z))
            slopes = np.empty((len(identity), len(rows), *shape))
            for slope, direction in zip(slopes, identity, strict=True):
                displaced = model.add_local_values(shared_values, z + _Z_STEP * direction)
                slope[...] = (evaluate_variables(local_variables, displaced, shape) - variables[rows]) / _Z_STEP
            weighted_slopes = np.einsum("uvs,lvbs->lubs", curvatures, slopes)
            factors = factorise_cholesky(identity + np.einsum("kubs,lubs->klbs", slopes, weighted_slopes))
            gradients = np.einsum("lubs,ubs->lbs", slopes, self.sites.compute_gradients(variables)[rows]) - z
            whitened_steps = solve_lower(factors, gradients)
            steps = solve_transposed(factors, whitened_steps)
            if not model.is_linear_in_local_z:
                steps = steps / np.maximum(np.abs(steps).max(axis=0) / _MAX_LOCAL_STEP, 1)
            z = z + steps
            if step_count is None and not np.any(np.abs(whitened_steps) > _LOCAL_TOLERANCE):
                break
        return Conditional(z, factors)

    def compute_log_marginal(self, shared_z: Floats) -> Floats:
        """Return the log density of each row of `shared_z`, less the sites' log likelihoods. It is never NaN."""
        model = self.model
        log_densities = compute_log_prior(shared_z)
        chunk_size = model.chunk_size * model.layout.width // len(model.variables) + 1
        for start in range(0, len(shared_z), chunk_size):
            chunk = shared_z[start : start + chunk_size]
            conditional = self.find_conditional(chunk)
            variables = model.evaluate_variables(model.compute_values(chunk, conditional.means), len(chunk))
            log_terms = self.sites.predict_gains(variables) - 0.5 * (conditional.means**2).sum(axis=0)
            log_densities[start : start + chunk_size] += (log_terms + conditional.log_jacobians).sum(axis=1)
        return np.where(np.isnan(log_densities), -np.inf, log_densities)

    def maximise_marginal(self) -> Approximation:
        """Return the approximation with its mode and covariance, by Newton's method with a line search."""
        current = self._move_to(self.shared_mode)
        for _ in range(_MAX_NEWTON_STEP_COUNT):
            value, gradient, covariance = current._expand_marginal()
            previous_factor = current.shared_factor
            current = replace(current, shared_factor=np.linalg.cholesky(covariance))
            step = covariance @ gradient
            scale_changes = np.log(np.diagonal(current.shared_factor) / np.diagonal(previous_factor))
            if gradient @ step < _NEWTON_TOLERANCE and np.abs(scale_changes).max() < 1:
                break
            step /= max(np.abs(step).max() / _MAX_SHARED_STEP, 1)
            trials = current.shared_mode + _STEP_LENGTHS[:, None] * step
            trial_values = current.compute_log_marginal(trials)
            if not trial_values.max() > value:
                break
            current = current._move_to(trials[trial_values.argmax()])
        return current

    def compute_deviate_slopes(self) -> Floats:
        """Return the change of the variables per unit of each deviate, with shape (deviates, variables, specimens)."""
        model = self.model
        count = len(model.local_priors) + 1
        shared_z = np.tile(self.shared_mode, (count, 1))
        conditional = self.find_conditional(shared_z[:1])
        deviates = np.repeat(_DEVIATE_STEP * np.eye(count)[1:, :, None], model.specimen_count, axis=-1)
        variables = model.evaluate_variables(model.compute_values(shared_z, conditional.to_local_z(deviates)), count)
        return (variables[:, 1:] - variables[:, :1]).swapaxes(0, 1) / _DEVIATE_STEP

    def draw_shared_z(self, count: int, generator: np.random.Generator, sd_factor: float) -> Floats:
        normals = generator.standard_normal((count, len(self.shared_mode)))
        return self.shared_mode + sd_factor * normals @ self.shared_factor.T

    def draw_values(self, count: int, generator: np.random.Generator, sd_factor: float) -> dict[str, Floats]:
        """Return draws from the approximation, with its sds multiplied by `sd_factor`."""
        shared_z = self.draw_shared_z(count, generator, sd_factor)
        conditional = self.find_conditional(shared_z)
        deviates = sd_factor * generator.standard_normal(conditional.means.shape)
        return self.model.compute_values(shared_z, conditional.to_local_z(deviates))

    def _move_to(self, shared_z: Floats) -> Approximation:
        local_mode = np.nan_to_num(self.find_conditional(shared_z[None]).means)
        return replace(self, shared_mode=shared_z, local_mode=local_mode)

    def _expand_marginal(self) -> tuple[float, Floats, Floats]:
        """Return the log marginal at `shared_mode`, its gradient, and a positive definite inverse of its curvature."""
        dimension = len(self.shared_mode)
        axes = np.eye(dimension)
        pairs = list(itertools.combinations(range(dimension), 2))
        directions = np.vstack([axes, *(axes[first] + axes[second] for first, second in pairs)])
        offsets = _SHARED_DIFFERENCE * np.vstack([np.zeros(dimension), directions, -directions])
        log_densities = self.compute_log_marginal(self.shared_mode + offsets @ self.shared_factor.T)
        changes = log_densities[1:] - log_densities[0]
        forward, backward = np.split(np.where(np.isfinite(changes), changes, 0), 2)
        second_differences = -(forward + backward) / _SHARED_DIFFERENCE**2
        precision = np.diag(second_differences[:dimension])
        for (first, second), difference in zip(pairs, second_differences[dimension:], strict=True):
            mixed = (difference - precision[first, first] - precision[second, second]) / 2
            precision[first, second] = precision[second, first] = mixed
        inverse_factor = np.linalg.inv(self.shared_factor)
        gradient = inverse_factor.T @ (forward - backward)[:dimension] / (2 * _SHARED_DIFFERENCE)
        eigenvalues, eigenvectors = np.linalg.eigh(inverse_factor.T @ precision @ inverse_factor)
        magnitudes = np.abs(eigenvalues)
        variances = 1 / np.maximum(magnitudes, max(_MIN_PRECISION, 1e-14 * magnitudes.max()))
        return float(log_densities[0]), gradient, eigenvectors * variances @ eigenvectors.T
