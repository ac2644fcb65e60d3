"""Finite differences of a forward map."""

from dataclasses import dataclass

import numpy as np

from probpde.errors import SolveError
from probpde.inference.forward.forward_model import ForwardMap, ForwardModel, is_solved
from probpde.numerics.arrays import Floats, split_into_slices

# In prior sds. A longer step would be biased by the curvature of the outputs.
MAX_DIFFERENCE_STEP = 1e-2


@dataclass(frozen=True)
class Linearisation:
    """The outputs and their Jacobian at one state."""

    state: Floats
    outputs: Floats
    jacobian: Floats
    """Shape (state size, outputs); zero in the rows of coefficients that are truncated."""
    steps: Floats
    """For each parameter, a finite-difference step that suits the width of the posterior."""

    def compute_perturbed_states(self) -> tuple[Floats, Floats]:
        """Return the states one step forward in each parameter, then one backward, and their linearised outputs."""
        steps = np.eye(len(self.steps), len(self.state)) * self.steps[:, None]
        shifts = np.vstack([steps, -steps])
        return self.state + shifts, self.outputs + shifts @ self.jacobian


def choose_difference_step(forward: ForwardModel, min_step: float) -> float:
    """Return the step that balances truncation error against the jitter of the solvers."""
    jitter = max(solver.relative_noise for solver in forward.solvers)
    return float(np.clip(np.sqrt(jitter), min_step, MAX_DIFFERENCE_STEP))


def compute_forward_differences(
    forward_map: ForwardMap, states: Floats, outputs: Floats, displacements: Floats
) -> Floats:
    """Return the change of the outputs per unit length of each displacement; NaN where the solve fails.

    Args:
        forward_map: It is called on all the displaced states.
        states: Shape (state size,) or (batch, state size).
        outputs: Those at `states`.
        displacements: Shape (displacements, state size).

    Returns:
        An array of shape (displacements, *outputs.shape).
    """
    lengths = np.linalg.norm(displacements, axis=1)
    if states.ndim == 1 and isinstance(forward_map, ForwardModel) and forward_map.batch_size > 1:
        return _compute_changes_in_batches(forward_map, states, displacements) / lengths[:, None]
    displaced_states = np.atleast_2d(states) + displacements[:, None]
    displaced_outputs = forward_map(displaced_states.reshape(-1, displacements.shape[1]))
    displaced_outputs = np.where(is_solved(displaced_outputs)[:, None], displaced_outputs, np.nan)
    changes = displaced_outputs.reshape(len(displacements), *outputs.shape) - outputs
    return changes / lengths.reshape(-1, *[1] * outputs.ndim)


def _compute_changes_in_batches(forward: ForwardModel, state: Floats, displacements: Floats) -> Floats:
    """Each batch solves `state` again. Its members share their time steps, so their differences have no jitter."""
    changes = []
    for rows in split_into_slices(len(displacements), forward.batch_size - 1):
        displaced_states = state + displacements[rows]
        outputs = forward.evaluate_together(np.vstack([state, displaced_states]))
        outputs = np.where(is_solved(outputs)[:, None], outputs, np.nan)
        changes.append(outputs[1:] - outputs[0])
    return np.vstack(changes)


def compute_directional_derivatives(
    forward: ForwardModel, state: Floats, outputs: Floats, displacements: Floats, *, is_central: bool = False
) -> Floats:
    """Return the derivatives of `outputs` along each of `displacements`, with shape (displacements, outputs).

    Where one side cannot be solved, as next to a fold, the other side is used alone.
    """
    derivatives = compute_forward_differences(forward, state, outputs, displacements)
    rows = np.flatnonzero(is_central | ~is_solved(derivatives))
    if not len(rows):
        return derivatives
    backward = -compute_forward_differences(forward, state, outputs, -displacements[rows])
    if not np.all(is_solved(derivatives[rows]) | is_solved(backward)):
        raise SolveError(
            forward.statistics.last_failure or "the equations have no solution on either side of these parameter values"
        )
    derivatives[rows] = np.nanmean([derivatives[rows], backward], axis=0)
    return derivatives
