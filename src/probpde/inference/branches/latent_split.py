"""An unbiased estimate of the likelihood under the latent split of the probabilistic meshless method.

For A u + m(u) = g with m monotone, put z = −m(u). Given z at the points, A u = g + z and u = m⁻¹(−z) are both linear
in u, so the measurements are Gaussian. z is integrated out by importance sampling. Its prior is the image of a coarse
solve's distribution of u at the points, since the flat prior of the original paper has no finite integral.
"""

import copy
from dataclasses import dataclass

import numpy as np
from scipy import special

from probpde.errors import InputError
from probpde.inference.density.likelihood import create_likelihood
from probpde.inference.forward.forward_model import ForwardModel
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.model.pde.equations import MONOTONE_SPLIT_REQUIREMENT
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals
from probpde.solvers.latent_split import LatentSplitSolver
from probpde.solvers.verification import CheckedField

# The draws for one estimate. A few come from the prior, which bounds every weight.
_LAPLACE_DRAW_COUNT = 14
_PRIOR_DRAW_COUNT = 2
# Relative to the largest eigenvalue of the latent prior's covariance. Smaller ones are dropped.
_MIN_EIGENVALUE_RATIO = 1e-8
# m is not monotone if its derivative takes both signs, each by more than this fraction of its largest magnitude.
_MAX_OPPOSITE_DERIVATIVE = 1e-3
_MONOTONICITY_GRID_SIZE = 41


@dataclass(frozen=True)
class LikelihoodEstimate:
    log_likelihood: float
    """NaN if it could not be evaluated, and -inf if the branch has no solution."""
    outputs: Floats | None = None
    """A draw of the noise-free measurements and the predictions, if the solve succeeded."""
    failure: str = ""
    """Why the solve failed, if it did."""


class LatentSplit:
    """The latent prior on one branch.

    Attributes:
        solver: Makes the linear solves.
        coarse: Solves the nonlinear equation on the branch.
        covariance_factor: The prior's u at the latent points is the coarse mean plus this matrix times a standard
            normal vector. Shape (latent points, latent dimension).
    """

    def __init__(self, solver: LatentSplitSolver, coarse: ForwardModel, coarse_field: CheckedField) -> None:
        """`coarse_field` is a solution of `coarse`, with its error, at parameter values in the posterior's bulk."""
        split = coarse.problem.systems[0].monotone_split
        assert split is not None
        self.solver = solver
        self.coarse = coarse
        self._monotone_form = split.monotone
        # The fitted amplitude diverges as the length scale grows, and would let that explain any measurements.
        self._amplitude = float(coarse_field.field_sds[0]) ** 2
        covariance = coarse_field.evaluate_covariance(solver.latent_functionals, solver.latent_functionals)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        is_retained = eigenvalues > _MIN_EIGENVALUE_RATIO * eigenvalues[-1]
        self.covariance_factor = eigenvectors[:, is_retained] * np.sqrt(eigenvalues[is_retained])

    def clone_for_worker(self) -> LatentSplit:
        """Return a copy whose solves leave this one's continuation cache and statistics unchanged."""
        clone = copy.copy(self)
        clone.coarse = self.coarse.clone_for_worker()
        return clone

    def validate_monotonicity(self, values: Values) -> None:
        """Raise `InputError` unless m is monotone over the range of the coarse solution at `values`."""
        functionals = self.solver.latent_functionals
        solution = self.coarse.solvers[0].solve(values).evaluate_mean(functionals)
        points = functionals.points[::7]
        grid = np.linspace(solution.min(), solution.max(), _MONOTONICITY_GRID_SIZE)
        grid_points = np.repeat(points, len(grid), axis=0)
        jacobian, _ = self._monotone_form.evaluate_with_jacobian(grid_points, values, [np.tile(grid, len(points))])
        derivatives = jacobian.weights.reshape(-1, len(grid))
        opposite_derivatives = np.minimum(derivatives.max(axis=1), -derivatives.min(axis=1))
        if np.any(opposite_derivatives > _MAX_OPPOSITE_DERIVATIVE * np.abs(derivatives).max(axis=1)):
            raise InputError(
                f"{MONOTONE_SPLIT_REQUIREMENT}, but this one rises and falls between {grid.min():.3g} and "
                f"{grid.max():.3g}; leave `method` out"
            )

    def build_conditional(self, values: Values, lengths: Floats) -> LatentConditional:
        """Solve at `values`, with the kernel's `lengths` as fractions of each range."""
        latent_functionals = self.solver.latent_functionals
        coarse_field = self.coarse.solvers[0].solve(values)
        latent_mean = coarse_field.evaluate_mean(latent_functionals)
        jacobian, nonlinear_part = self._monotone_form.evaluate_with_jacobian(
            latent_functionals.points, values, [latent_mean]
        )
        solution = self.solver.solve(
            self.coarse.problem.systems[0],
            values,
            lengths=lengths,
            amplitude=self._amplitude,
            latent_values=latent_mean,
            nonlinear_part=nonlinear_part,
        )
        outputs, functionals = self.coarse.evaluate_observations({0: solution.field}, values)
        rhs_sensitivities, value_sensitivities = solution.compute_sensitivities(Functionals.from_blocks(functionals))
        error = self.coarse.compute_error_covariance({0: solution.field}, values)
        # With a long length scale the variance is small even where the mean is far from the solution. The difference
        # from the coarse solve measures that bias.
        bias = outputs - self.coarse.evaluate_observations({0: coarse_field}, values)[0]
        return LatentConditional(
            split=self,
            values=values,
            latent_mean=latent_mean,
            nonlinear_part=nonlinear_part,
            nonlinear_derivative=jacobian.weights[:, 0],
            outputs_at_mean=outputs,
            rhs_sensitivities=rhs_sensitivities,
            value_sensitivities=value_sensitivities,
            error=ErrorCovariance(np.column_stack([error.factor, bias]), error.remainder),
        )

    def evaluate_nonlinear_part(self, values: Values, latent_values: Floats) -> Floats:
        """Return m(`latent_values`). Both have shape (draws, latent points)."""
        points = np.tile(self.solver.latent_functionals.points, (len(latent_values), 1))
        _, nonlinear_part = self._monotone_form.evaluate_with_jacobian(points, values, [latent_values.ravel()])
        return nonlinear_part.reshape(latent_values.shape)


@dataclass(frozen=True)
class LatentConditional:
    """The distribution of the outputs given the latent values, for one set of parameters and length scales."""

    split: LatentSplit
    values: Values
    latent_mean: Floats
    """The prior mean of u at the latent points."""
    nonlinear_part: Floats
    """m(`latent_mean`)."""
    nonlinear_derivative: Floats
    """m'(`latent_mean`)."""
    outputs_at_mean: Floats
    rhs_sensitivities: Floats
    """The derivative of the outputs in the equation's rhs, with shape (outputs, latent points)."""
    value_sensitivities: Floats
    """The derivative of the outputs in the latent values, with the same shape."""
    error: ErrorCovariance

    def compute_outputs(self, latent_states: Floats) -> Floats:
        """Map `latent_states`, standard normal with shape (draws, latent dimension), to the mean outputs."""
        offsets = latent_states @ self.split.covariance_factor.T
        nonlinear_parts = self.split.evaluate_nonlinear_part(self.values, self.latent_mean + offsets)
        rhs_changes = nonlinear_parts - self.nonlinear_part
        return self.outputs_at_mean + offsets @ self.value_sensitivities.T - rhs_changes @ self.rhs_sensitivities.T

    def estimate_likelihood(self, noise: Floats, generator: np.random.Generator) -> LikelihoodEstimate:
        """Integrate out the latent values by importance sampling. `noise` has the sd of each measurement.

        The estimate is the mean of the weights, which is unbiased; the mean of their logarithms would not be.
        """
        problem = self.split.coarse.problem
        draw_count = _LAPLACE_DRAW_COUNT + _PRIOR_DRAW_COUNT
        batch_values = {name: np.full(draw_count, value) for name, value in self.values.items()}
        single_values = {name: column[:1] for name, column in batch_values.items()}
        mean_outputs = self.outputs_at_mean[None]
        if problem.sampler_settings.likelihood == "plug-in":
            plug_in = create_likelihood(problem, ErrorCovariance.create_zero(len(self.outputs_at_mean)))
            return LikelihoodEstimate(float(plug_in(single_values, mean_outputs)[0]), self.outputs_at_mean)
        likelihood = create_likelihood(problem, self.error, noise)
        covariance, residuals, _ = likelihood.approximate(single_values, mean_outputs)
        sensitivities = self.value_sensitivities - self.rhs_sensitivities * self.nonlinear_derivative
        jacobian = (sensitivities @ self.split.covariance_factor).T
        whitened_jacobian = covariance.whiten(jacobian[:, : likelihood.measurement_count])
        if not np.isfinite(whitened_jacobian).all():
            return LikelihoodEstimate(np.nan, self.outputs_at_mean)
        whitened_residuals = covariance.whiten(residuals)[0]
        latent_states, log_proposal_ratios = _draw_latent_states(whitened_jacobian, whitened_residuals, generator)
        outputs = self.compute_outputs(latent_states)
        # A draw outside the domain of m has no z, and so no weight.
        log_weights = np.nan_to_num(likelihood(batch_values, outputs), nan=-1e300) - log_proposal_ratios
        index = generator.choice(len(outputs), p=special.softmax(log_weights))
        drawn_outputs = likelihood.add_solver_error(single_values, outputs[[index]], generator)[0]
        return LikelihoodEstimate(float(special.logsumexp(log_weights)), drawn_outputs)


def _draw_latent_states(
    whitened_jacobian: Floats, whitened_residuals: Floats, generator: np.random.Generator
) -> tuple[Floats, Floats]:
    """Draw from a mixture of the linearised posterior of the latent state and its prior.

    Args:
        whitened_jacobian: Of the measurements in the latent state, with shape (latent dimension, measurements).
        whitened_residuals: At the prior mean, with shape (measurements,).

    Returns:
        The draws, with shape (draws, latent dimension); and at each, the log of the mixture's density over the
        prior's, times the number of draws.
    """
    directions, singular_values, measurement_directions = np.linalg.svd(whitened_jacobian, full_matrices=False)
    mean = singular_values / (1 + singular_values**2) * (measurement_directions @ whitened_residuals)
    sd = 1 / np.sqrt(1 + singular_values**2)
    states = generator.standard_normal((_LAPLACE_DRAW_COUNT + _PRIOR_DRAW_COUNT, len(whitened_jacobian)))
    coordinates = states @ directions
    states[:_LAPLACE_DRAW_COUNT] += (mean + (sd - 1) * coordinates[:_LAPLACE_DRAW_COUNT]) @ directions.T
    coordinates = states @ directions
    log_laplace_ratios = 0.5 * (coordinates**2 - ((coordinates - mean) / sd) ** 2).sum(axis=1) - np.log(sd).sum()
    return states, np.logaddexp(np.log(_LAPLACE_DRAW_COUNT) + log_laplace_ratios, np.log(_PRIOR_DRAW_COUNT))
