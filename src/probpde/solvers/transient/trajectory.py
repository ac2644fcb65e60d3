"""The state of a semidiscretisation as a function of time."""

from abc import ABC, abstractmethod

import numpy as np
import scipy.sparse

from probpde.errors import CheckFailure
from probpde.numerics.arrays import Floats, Indices

# Column k: the monomial coefficients of the cubic Hermite basis function on [0, 1] that multiplies the k-th of
# (start value, end value, start rate, end rate).
_HERMITE_BASIS = np.transpose([[1, 0, -3, 2], [0, 0, 3, -2], [0, 1, -2, 1], [0, 0, -1, 1]])
_STEP_SIZE_POWERS = np.array([[0], [0], [1], [1]])


class AbstractTrajectory(ABC):
    """At a jump it takes the value from before the jump, except at the initial time."""

    tolerance: float
    """The error that its time steps may have, as a fraction of each field's range."""
    failure: CheckFailure | None = None
    """Why that tolerance may not hold."""

    @abstractmethod
    def compute_states(self, times: Floats, order: int = 0, matrix: scipy.sparse.csr_array | None = None) -> Floats:
        """Return the time derivative of this `order` of the state, or of `matrix` times the state.

        Returns:
            Shape (times, unknowns), or (times, rows of `matrix`).
        """

    @abstractmethod
    def evaluate_rows(self, matrix: scipy.sparse.csr_array, times: Floats, order: int) -> Floats:
        """Return row i of `matrix` times the state's time derivative of this `order` at `times[i]`, for each i."""

    def find_collocation_times(self, times: Floats) -> tuple[Floats, Floats]:
        """Return the times near each of `times` at which the equations hold, and weights that interpolate from them.

        Both have shape (times, nearby times).
        """
        return times[:, None], np.ones((len(times), 1))


class SteppedTrajectory(AbstractTrajectory):
    """Cubic Hermite interpolation between an integrator's time steps. A jump is a step of zero length."""

    def __init__(self, times: Floats, states: Floats, rates: Floats, tolerance: float, scales: Floats) -> None:
        """Store the steps.

        Args:
            times: The ends of the steps, sorted.
            states: Shape (times, unknowns).
            rates: The time derivatives of `states`.
            tolerance: The relative tolerance.
            scales: Shape (times, variables + 1): what each variable's tolerance was relative to.
        """
        self.times = times
        self.states = states
        self.tolerance = tolerance
        self.rates = rates
        self._scales = scales

    def sample_substeps(self) -> tuple[Floats, Floats]:
        """Return times about as dense as those at which the equations were evaluated, and the states there."""
        return self.times, self.states

    def get_absolute_tolerances(self, times: Floats) -> Floats:
        return self.tolerance * self._scales[find_intervals(self.times, times)]

    def compute_states(self, times: Floats, order: int = 0, matrix: scipy.sparse.csr_array | None = None) -> Floats:
        steps, weights = self._compute_weights(times, order)
        states = self.states if matrix is None else (matrix @ self.states.T).T
        rates = self.rates if matrix is None else (matrix @ self.rates.T).T
        interpolated: Floats = np.zeros((len(steps), states.shape[1]))
        for weight, (samples, offset) in zip(weights, [(states, 0), (states, 1), (rates, 0), (rates, 1)], strict=True):
            rows = steps + offset
            term = weight[:, None] * samples[rows]
            interpolated += term
        return interpolated

    def evaluate_rows(self, matrix: scipy.sparse.csr_array, times: Floats, order: int) -> Floats:
        steps, weights = self._compute_weights(times, order)
        entry_rows = np.repeat(np.arange(len(times)), np.diff(matrix.indptr))
        entry_steps = steps[entry_rows]
        hermite_data = (self.states, 0), (self.states, 1), (self.rates, 0), (self.rates, 1)
        result = np.zeros(len(times))
        for weight, (history, end) in zip(weights, hermite_data, strict=True):
            products = matrix.data * history[entry_steps + end, matrix.indices]
            result += weight * np.bincount(entry_rows, products, len(times))
        return result

    def _compute_weights(self, times: Floats, order: int) -> tuple[Indices, Floats]:
        """Return the step that contains each time, and the Hermite weights, of shape (4, times)."""
        steps = np.minimum(find_intervals(self.times, times), len(self.times) - 2)
        step_sizes = np.diff(self.times)[steps] + 1e-300
        fractions = np.clip((times - self.times[steps]) / step_sizes, 0, 1)
        basis = np.polynomial.polynomial.polyder(_HERMITE_BASIS, order)
        weights = np.polynomial.polynomial.polyval(fractions, basis)
        return steps, weights * step_sizes ** (_STEP_SIZE_POWERS - order)


def find_intervals(starts: Floats, times: Floats) -> Indices:
    """Return the interval of each of `times`. A time equal to one of the sorted `starts` is in the one before."""
    return np.maximum(np.searchsorted(starts, times, side="left") - 1, 0)
