"""The state between time steps, from the polynomial of each step."""

import math
from dataclasses import dataclass

import numpy as np

from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.solvers.transient.trajectory import find_intervals

MAX_ORDER = 5


@dataclass(frozen=True, eq=False)
class BdfTrajectory:
    """At a jump of the forcing it has the value from before the jump.

    Attributes:
        times: The start, and the end of each step.
        states: Shape (times, state size).
        orders: That of the step that ends at each time. It is 0 for the short first step after a jump, throughout
            which the state is that at its end, since the algebraic variables have jumped.
    """

    times: Floats
    states: Floats
    orders: Indices

    def evaluate_entries(self, entries: Indices, times: Floats, derivative_order: int = 0) -> Floats:
        """Return a time derivative of the `entries` of the state, of shape (n, k), at `times`, of shape (n,)."""
        unique_times, inverse = np.unique(times, return_inverse=True)
        steps, weights = self._compute_weights(unique_times, derivative_order)
        samples = self.states[steps[inverse][:, :, None], entries[:, None]]
        return np.vecmat(weights[inverse], samples)

    def compute_states(self, times: Floats, derivative_order: int = 0) -> Floats:
        """Return a time derivative of the state, with shape (times, state size)."""
        steps, weights = self._compute_weights(times, derivative_order)
        return np.vecmat(weights, self.states[steps])

    def _compute_weights(self, times: Floats, derivative_order: int) -> tuple[Indices, Floats]:
        """Return the indices of the states that each time depends on, and their weights."""
        ends = np.minimum(find_intervals(self.times, times) + 1, len(self.times) - 1)
        orders = self.orders[ends]
        if derivative_order:
            orders = np.maximum(orders, 1)
        lags = np.arange(orders.max(initial=0) + 1)
        steps = np.maximum(ends[:, None] - lags, 0)
        return steps, compute_lagrange_weights(self.times[steps], lags <= orders[:, None], times, derivative_order)


def compute_lagrange_weights(nodes: Floats, is_used: Mask, positions: Floats, derivative_order: int) -> Floats:
    """Return the weights of a derivative of the interpolating polynomial, separately for each row.

    Args:
        nodes: Shape (n, k).
        is_used: Of the same shape. The other nodes have the weight 0.
        positions: Where to evaluate, with shape (n,).
        derivative_order: That of the derivative.
    """
    node_count = nodes.shape[1]
    is_factor = is_used[:, None] & is_used[:, :, None] & ~np.eye(node_count, dtype=bool)
    separations = nodes[:, :, None] - nodes[:, None]
    slopes = is_factor / np.where(is_factor, separations, 1)
    factors = np.where(is_factor, (positions[:, None] - nodes)[:, None] * slopes, 1)
    if derivative_order == 0:
        return factors.prod(axis=2) * is_used
    # The Taylor coefficients of each basis polynomial about its position, one linear factor at a time.
    coefficients = np.zeros((derivative_order + 1, *nodes.shape))
    coefficients[0] = is_used
    for index in range(node_count):
        shifted = coefficients[:-1] * slopes[:, :, index]
        coefficients *= factors[:, :, index]
        coefficients[1:] += shifted
    return math.factorial(derivative_order) * coefficients[-1]
