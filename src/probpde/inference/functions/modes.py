"""The mode of a posterior with unknown functions, whose precision is the identity plus a low-rank term."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from probpde.errors import SolveError
from probpde.inference.density.laplace import LaplaceApproximation
from probpde.inference.density.likelihood import AbstractLikelihood
from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.forward.differences import Linearisation
from probpde.inference.forward.forward_model import ForwardEvaluation, ForwardModel
from probpde.inference.forward.jacobians import Differentiator
from probpde.inference.forward.parameter_space import Truncation
from probpde.inference.optimisation.gauss_newton import Iterate, QuadraticModel, take_gauss_newton_step
from probpde.inference.optimisation.modes import AbstractMode
from probpde.numerics.arrays import Floats, Indices

_MAX_STEP_COUNT = 40
# Twice the log density. The samplers correct for a mode that is this far from the maximum.
_MIN_GAIN = 0.2


@dataclass(frozen=True)
class FunctionMode(AbstractMode):
    linearisation: Linearisation
    evaluation: ForwardEvaluation
    laplace: LaplaceApproximation
    truncation: Truncation
    is_converged: bool

    @property
    def log_mass(self) -> float:
        gaussian = self.laplace.condition_on_noise(self.laplace.noise_z)
        return self.laplace.compute_log_density(self.state, self.linearisation.outputs) + gaussian.log_volume

    @property
    def varying_indices(self) -> Indices:
        return np.r_[np.arange(len(self.truncation.problem.priors)), self.truncation.retained_indices]

    @cached_property
    def parameter_precision(self) -> Floats:
        laplace = self.laplace
        precision = np.eye(len(self.truncation.problem.priors))
        precision[laplace.noise_indices, laplace.noise_indices] = laplace.estimate_noise_precisions()
        output_parameters = laplace.free_indices[laplace.free_indices < len(precision)]
        if len(output_parameters):
            gradients = np.eye(len(laplace.free_indices), len(output_parameters))
            covariance = laplace.condition_on_noise(laplace.noise_z).compute_covariance(gradients)
            precision[np.ix_(output_parameters, output_parameters)] = np.linalg.pinv(covariance, hermitian=True)
        return precision

    def reoptimise(self, target: PosteriorDensity, max_step_count: int) -> FunctionMode | None:
        try:
            mode = find_function_mode(
                Differentiator(target.forward), self.truncation, target.likelihood, self.state, max_step_count
            )
        except SolveError:
            return None
        return mode if mode.is_converged else None


def build_laplace(
    forward: ForwardModel, truncation: Truncation, likelihood: AbstractLikelihood, local: Linearisation
) -> LaplaceApproximation:
    """Return the Laplace approximation in the output parameters and the terms of `truncation`."""
    return LaplaceApproximation(
        likelihood,
        local,
        np.r_[forward.output_parameter_indices, truncation.retained_indices],
        forward.noise_parameter_indices,
    )


def find_function_mode(
    differentiator: Differentiator,
    truncation: Truncation,
    likelihood: AbstractLikelihood,
    start: Floats,
    max_step_count: int = _MAX_STEP_COUNT,
) -> FunctionMode:
    """Maximise the posterior density from `start`, with the noise parameters at their marginal mode."""
    forward = differentiator.forward
    evaluation = forward.evaluate_state(start)
    damping = 0.0
    for step_index in range(max_step_count + 1):
        laplace = build_laplace(forward, truncation, likelihood, differentiator.linearise(evaluation, truncation))
        if len(laplace.noise_indices):
            state = evaluation.state.copy()
            state[laplace.noise_indices] = laplace.optimise_noise()
            evaluation = replace(evaluation, state=state)
            laplace = build_laplace(forward, truncation, likelihood, replace(laplace.linearisation, state=state))
        if step_index == max_step_count:
            break
        improved, damping = _take_low_rank_step(forward, laplace, damping)
        if improved is None:
            break
        evaluation = improved
    return FunctionMode(
        laplace.linearisation, evaluation, laplace, truncation, is_converged=step_index < max_step_count
    )


def _take_low_rank_step(
    forward: ForwardModel, laplace: LaplaceApproximation, damping: float
) -> tuple[ForwardEvaluation | None, float]:
    """Take a damped Gauss-Newton step. Return the new evaluation, or None at convergence, and the new damping."""
    local = laplace.linearisation
    free = laplace.free_indices
    basis = laplace.basis
    likelihood = laplace.likelihood
    count = likelihood.measurement_count
    covariance, working_residuals, _ = laplace.approximate_likelihood(local.state)
    whitened_jacobian = covariance.whiten(local.jacobian[free, :count])
    information = laplace.singular_values[: basis.shape[1]] ** 2
    latest: ForwardEvaluation | None = None

    def evaluate_state(state: Floats) -> Iterate:
        nonlocal latest
        latest = forward.try_evaluate_state(state)
        if latest is None:
            return Iterate(state, np.full(forward.output_count, np.nan), -np.inf)
        return Iterate(state, latest.outputs, laplace.compute_log_density(state, latest.outputs))

    def compute_gradient(iterate: Iterate) -> Floats:
        residuals = covariance.whiten(working_residuals + (local.outputs - iterate.outputs)[:count])[0]
        gradient = np.zeros(len(iterate.state))
        gradient[free] = whitened_jacobian @ residuals - iterate.state[free]
        return gradient

    def solve_damped(gradient: Floats, damping: float) -> Floats:
        shrinkage = gradient[free] @ basis * information / (information + 1 + damping)
        step = np.zeros(len(gradient))
        step[free] = (gradient[free] - basis @ shrinkage) / (1 + damping)
        return step

    current = Iterate(local.state, local.outputs, laplace.compute_log_density(local.state, local.outputs))
    quadratic_model = QuadraticModel(evaluate_state, compute_gradient, solve_damped)
    accepted, damping = take_gauss_newton_step(quadratic_model, current, damping, _MIN_GAIN)
    return latest if accepted else None, damping
