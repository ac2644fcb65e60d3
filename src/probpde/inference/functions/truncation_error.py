"""The effect of the truncated Karhunen-Loève terms on the outputs, and the error of treating it as linear."""

import math
from collections.abc import Sequence

import numpy as np

from probpde.inference.density.laplace import LaplaceApproximation
from probpde.inference.density.likelihood import AbstractLikelihood
from probpde.inference.forward.forward_model import ForwardEvaluation
from probpde.inference.forward.jacobians import Differentiator
from probpde.inference.forward.parameter_space import Truncation, transform_to_parameters
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.refinement.error_budget import compute_quantity_variances
from probpde.numerics.arrays import Floats

_CHUNK_ENTRY_COUNT = 4_000_000


class TruncatedTerms:
    """The terms that a truncation leaves out. They act on the outputs linearly.

    The solver is differentiated in only as many of them as there are terms in use, since its points would alias
    finer ones.

    Attributes:
        extended_truncation: The terms in use, and the truncated ones in which the solver is differentiated.
        linearisation: At the mode, in all the terms of `extended_truncation`.
        output_covariance: Due to the truncated terms. It is part of the prior and not an error: for a linear model it
            makes the posterior exact.
    """

    def __init__(self, differentiator: Differentiator, truncation: Truncation, mode: ForwardEvaluation) -> None:
        self._differentiator = differentiator
        self._truncation = truncation
        self.extended_truncation = truncation.scale_term_counts(2)
        self._extension_indices = np.setdiff1d(self.extended_truncation.retained_indices, truncation.retained_indices)
        self.linearisation = differentiator.linearise(mode, self.extended_truncation)
        self._jacobian = np.where(
            differentiator.is_direct_output,
            differentiator.differentiate_direct_outputs(mode),
            self.linearisation.jacobian,
        )
        truncated_rows = [
            self._jacobian[truncation.get_indices(name)[count:]] for name, count in truncation.term_counts.items()
        ]
        self.output_covariance = _compress_factor(np.vstack(truncated_rows).T)

    def draw_terms(
        self,
        states: Floats,
        outputs: Floats,
        likelihood: AbstractLikelihood,
        other_error: ErrorCovariance,
        generator: np.random.Generator,
    ) -> tuple[Floats, Floats]:
        """Draw the truncated terms given the measurements, by Matheron's rule.

        Args:
            states: Posterior draws without these terms, with shape (draws, state size).
            outputs: At `states`, with shape (draws, outputs).
            likelihood: Its solver error must be the sum of `output_covariance` and `other_error`.
            other_error: The errors of the discretisation, the truncation and the tables that the sampler allowed for.
            generator: The source of random numbers.

        Returns:
            `states` and `outputs` with the terms added.
        """
        indices = np.setdiff1d(
            self._truncation.scale_term_counts(math.inf).retained_indices, self._truncation.retained_indices
        )
        count = likelihood.measurement_count
        jacobian = self._jacobian[indices]
        measurement_jacobian = jacobian[:, :count]
        states = states.copy()
        entry_count = len(states) * count * (1 + likelihood.total_error.factor.shape[1])
        chunk_count = min(1 + entry_count // _CHUNK_ENTRY_COUNT, len(states))
        for rows in np.array_split(np.arange(len(states)), chunk_count):
            values = transform_to_parameters(likelihood.problem, states[rows])
            coefficients = generator.standard_normal((len(rows), len(indices)))
            covariance, residuals, _ = likelihood.approximate(values, outputs[rows])
            noise = covariance.noise_whitening.apply_inverse(generator.standard_normal(residuals.shape))
            error_coefficients = generator.standard_normal((len(rows), other_error.factor.shape[1]))
            noise += error_coefficients @ other_error.factor[:count].T
            residuals = residuals - coefficients @ measurement_jacobian - noise
            coefficients += covariance.solve(residuals) @ measurement_jacobian.T
            states[np.ix_(rows, indices)] = coefficients
        return states, outputs + states[:, indices] @ jacobian

    def extend_state(self, state: Floats, generator: np.random.Generator) -> Floats:
        """Return `state` with prior draws for the terms that `extended_truncation` adds."""
        extended_state = state.copy()
        extended_state[self._extension_indices] = generator.standard_normal(len(self._extension_indices))
        return extended_state

    def estimate_error(self, extended_states: Sequence[Floats]) -> ErrorCovariance:
        """Return the error from the terms that are not differentiated, and from the nonlinearity of those that are.

        Args:
            extended_states: Results of `extend_state`, at which the nonlinearity is measured.
        """
        columns: list[Floats] = []
        is_unsolved = self._differentiator.is_direct_output
        for name, prior in self._truncation.problem.functions.items():
            # The variance beyond the known terms is extrapolated from the last half of them. Matérn's variances fall
            # as k^(−1 − 2ν/d), and a solution smooths them further.
            decay_exponent = min(2 * prior.smoothness / len(prior.coordinates), 10)
            variance_ratio = 1 / (2**decay_exponent - 1)
            for term_count, is_affected in (
                (self.extended_truncation.term_counts[name], ~is_unsolved),
                (prior.mode_count, is_unsolved),
            ):
                last_half = self._truncation.get_indices(name)[term_count // 2 : term_count]
                columns.extend(np.sqrt(variance_ratio) * self._jacobian[last_half] * is_affected)
        if len(self._extension_indices):
            scale = np.sqrt(len(extended_states))
            columns.extend(self._compute_nonlinear_part(state) / scale for state in extended_states)
        return _compress_factor(np.transpose(columns))

    def _compute_nonlinear_part(self, extended_state: Floats) -> Floats:
        state = extended_state.copy()
        state[self._extension_indices] = 0
        forward = self._differentiator.forward
        change = forward.evaluate_state(extended_state).outputs - forward.evaluate_state(state).outputs
        return change - (extended_state - state) @ self._jacobian


def _compress_factor(factor: Floats) -> ErrorCovariance:
    """Return the covariance factor·factor', with no more columns than there are outputs."""
    factor = factor[:, factor.any(axis=0)]
    if factor.shape[1]:
        factor = np.transpose(np.linalg.qr(factor.T, mode="r"))
    return ErrorCovariance(factor, np.zeros(len(factor)))


def sum_errors(*errors: ErrorCovariance) -> ErrorCovariance:
    """Return the covariance of the sum of independent `errors`."""
    factor = np.hstack([error.factor for error in errors])
    return ErrorCovariance(factor, np.sum([error.remainder for error in errors], axis=0))


def compute_linearised_variances(laplace: LaplaceApproximation, truncation: Truncation) -> dict[str, float]:
    """Return the linearised posterior variance of each parameter's `z`, each prediction and each function.

    That of a function is its average over the function's range.
    """
    gaussian = laplace.condition_on_noise(laplace.noise_z)
    quantity_variances = compute_quantity_variances(
        laplace.likelihood,
        laplace.linearisation,
        lambda gradients: gaussian.compute_variances(gradients[laplace.free_indices]),
    )
    state_variances = np.ones(len(laplace.linearisation.state))
    state_variances[laplace.free_indices] = gaussian.compute_variances(np.eye(len(laplace.free_indices)))
    function_variances = {
        name: float(state_variances[truncation.get_indices(name)] @ prior.variances)
        for name, prior in truncation.problem.functions.items()
    }
    return quantity_variances | function_variances
