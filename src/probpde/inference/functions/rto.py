"""Randomise-then-optimise (RTO): maps a draw of the Laplace approximation onto a curved posterior.

Precise measurements confine the posterior to a curved manifold. The draw x₀ becomes the x for which
x + K·(G(x) − linear(x)) = x₀, where G is the forward map and K is the gain in the selected directions. For a linear
model that is the identity. This is Bardsley's method, applied in a few directions only.
"""

from dataclasses import dataclass

import numpy as np

from probpde.errors import SolveError
from probpde.inference.density.laplace import ConditionalGaussian, LaplaceApproximation
from probpde.inference.forward.forward_model import ForwardEvaluation
from probpde.inference.forward.jacobians import Differentiator
from probpde.inference.forward.parameter_space import Truncation
from probpde.numerics.arrays import Floats, Indices

# In posterior sds. The weight is computed for the draw that maps exactly to the state, so the residual hardly matters.
_MAX_RESIDUAL_NORM = 0.15
_MAX_ITERATION_COUNT = 30
_MAX_LINE_SEARCH_TRIALS = 6
# In prior sds.
_MAX_STEP_LENGTH = 2
# The factor by which a step must reduce the residual norm, with the exact Jacobian and with Broyden's estimate.
_NEWTON_REDUCTION = 0.99
_BROYDEN_REDUCTION = 0.7


@dataclass(frozen=True)
class RtoSolution:
    evaluation: ForwardEvaluation
    standard_normal: Floats
    """The vector that maps exactly to `evaluation.state`."""
    log_jacobian: float
    """The log determinant of the map from the draw to the state."""


class RtoMap:
    def __init__(
        self,
        differentiator: Differentiator,
        truncation: Truncation,
        laplace: LaplaceApproximation,
        gaussian: ConditionalGaussian,
        direction_indices: Indices,
    ) -> None:
        """`gaussian` is `laplace` for given noise parameters, and `direction_indices` selects columns of its basis."""
        self._differentiator = differentiator
        self._truncation = truncation
        self._laplace = laplace
        self._gaussian = gaussian
        direction_count = len(direction_indices)
        self._directions = np.zeros((len(gaussian.template), direction_count))
        self._directions[laplace.free_indices] = laplace.basis[:, direction_indices]
        self._gains = np.zeros((differentiator.forward.output_count, direction_count))
        if direction_count:
            self._gains[: laplace.likelihood.measurement_count] = laplace.compute_gain_matrix(gaussian)[
                direction_indices
            ].T
        self._precision_factor = gaussian.precision_factor[direction_indices]
        self._constant_jacobian = (
            np.eye(direction_count) - self._directions.T @ laplace.linearisation.jacobian @ self._gains
        )

    def to_standard_normal(self, evaluation: ForwardEvaluation) -> Floats:
        """Return the vector that maps to `evaluation.state`. This direction needs no iteration."""
        return self._gaussian.to_standard_normal(evaluation.state + self._directions @ self._compute_shift(evaluation))

    def map_draw(self, standard_normal: Floats) -> RtoSolution:
        """Solve for the state by Broyden's method, with the exact Jacobian wherever that stalls.

        Raises:
            SolveError: If the iteration does not converge, or the map reverses orientation at the solution.
        """
        forward = self._differentiator.forward
        draw = self._gaussian.to_state(standard_normal)
        current = forward.evaluate_state(draw)
        if not self._directions.size:
            return RtoSolution(current, standard_normal, 0.0)
        jacobian: Floats = np.eye(self._directions.shape[1])
        is_jacobian_exact = False
        residual = self._compute_residual(current, draw)
        for _ in range(_MAX_ITERATION_COUNT):
            residual_norm = self._compute_norm(residual)
            if residual_norm < _MAX_RESIDUAL_NORM:
                sign, log_determinant = np.linalg.slogdet(self._compute_jacobian(current))
                if sign <= 0:
                    break
                return RtoSolution(current, self.to_standard_normal(current), -float(log_determinant))
            step = -np.linalg.lstsq(jacobian.T, residual)[0]
            step *= min(1, _MAX_STEP_LENGTH / np.linalg.norm(step))
            if is_jacobian_exact:
                accepted = self._search_line(
                    current, draw, step, _NEWTON_REDUCTION * residual_norm, _MAX_LINE_SEARCH_TRIALS
                )
            else:
                accepted = self._search_line(current, draw, step, _BROYDEN_REDUCTION * residual_norm, 1)
            if accepted:
                current, new_residual, step = accepted
                jacobian = jacobian + np.outer(step, new_residual - residual - step @ jacobian) / (step @ step)
                residual = new_residual
                is_jacobian_exact = False
            elif is_jacobian_exact:
                break
            else:
                jacobian = self._compute_jacobian(current)
                is_jacobian_exact = True
        raise SolveError(
            "the measurements depend too irregularly on the unknown function for randomise-then-optimise to converge"
        )

    def _search_line(
        self, current: ForwardEvaluation, draw: Floats, step: Floats, max_norm: float, trial_count: int
    ) -> tuple[ForwardEvaluation, Floats, Floats] | None:
        """Halve `step` until the residual norm is below `max_norm`. Return the evaluation, residual and step."""
        for _ in range(trial_count):
            trial = self._differentiator.forward.try_evaluate_state(current.state + self._directions @ step)
            if trial is not None:
                residual = self._compute_residual(trial, draw)
                if self._compute_norm(residual) < max_norm:
                    return trial, residual, step
            step = step / 2
        return None

    def _compute_shift(self, evaluation: ForwardEvaluation) -> Floats:
        """Return K·(G(x) − linear(x)), with shape (directions,)."""
        return (evaluation.outputs - self._laplace.predict_outputs(evaluation.state)) @ self._gains

    def _compute_residual(self, evaluation: ForwardEvaluation, draw: Floats) -> Floats:
        return (evaluation.state - draw) @ self._directions + self._compute_shift(evaluation)

    def _compute_norm(self, residual: Floats) -> float:
        return float(np.linalg.norm(residual @ self._precision_factor))

    def _compute_jacobian(self, evaluation: ForwardEvaluation) -> Floats:
        """Return the derivative of the residual, with a row for each direction."""
        output_jacobian = self._differentiator.project_jacobian(
            evaluation, self._truncation, self._directions, self._gains
        )
        return self._constant_jacobian + output_jacobian
