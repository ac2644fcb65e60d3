"""Detection of exponential growth that starts below the integrator's tolerance.

A field that has decayed below the absolute tolerance appears stationary, so an implicit method takes long steps, and
those damp an unstable mode instead of following it. Every refinement level then agrees on a solution that never
grows back. The evidence here is independent of the steps: the linearised equations are unstable where the computed
solution is stationary.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import scipy.sparse.linalg

from probpde.errors import CheckFailure, FailureCode, SolveError
from probpde.model.pde.time_events import TimeBreakpoints
from probpde.numerics.arrays import Floats, Mask
from probpde.solvers.transient.abstract_dae import AbstractLinearisedDae, ReactionBlocks

# Stability is tested at evenly spaced times, and this fraction of the way into each of the longest segments between
# jumps.
_UNIFORM_SAMPLE_COUNT = 8
_MAX_JUMP_SAMPLE_COUNT = 12
_JUMP_SAMPLE_FRACTION = 0.05
# Growth by fewer e-foldings leaves an error of the tolerance's order, which the comparison of levels shows.
_MIN_E_FOLDINGS = 3.0
# A variable that changes by fewer absolute tolerances than this in one e-folding time is not following the growth.
_MAX_STATIONARY_CHANGE = 30.0
# The shift lies this factor beyond the bound on the growth rates, so that the nearest eigenvalue is the rightmost.
_SHIFT_FACTOR = 1.2
_ARNOLDI_TOLERANCE = 1e-3
# Longer implicit steps damp an unstable mode.
_MAX_E_FOLDINGS_PER_STEP = 0.5


class SupportsStepHistory(Protocol):
    """See `SteppedTrajectory`."""

    times: Floats
    states: Floats

    def compute_states(self, times: Floats, order: int = 0, /) -> Floats: ...

    def get_absolute_tolerances(self, times: Floats) -> Floats: ...


@dataclass(frozen=True)
class HiddenGrowth:
    variables: Mask
    """For each field and scalar, whether it was stationary while unstable."""
    rate: float
    """The largest growth rate."""
    time: float
    """The first time at which it was detected."""

    @property
    def max_step(self) -> float:
        return _MAX_E_FOLDINGS_PER_STEP / self.rate

    @property
    def failure(self) -> CheckFailure:
        return CheckFailure(
            FailureCode.HIDDEN_GROWTH,
            f"at t = {self.time:.4g} the solution is at an unstable equilibrium (growth rate {self.rate:.3g}), "
            "so what follows depends on a perturbation below the integrator's tolerance",
        )


def detect_hidden_growth(
    dae: AbstractLinearisedDae, breakpoints: TimeBreakpoints, trajectory: SupportsStepHistory
) -> HiddenGrowth | None:
    """Return the instability that `trajectory` does not follow, or None."""
    times = _choose_sample_times(breakpoints)
    times = times[times < trajectory.times[-1]]
    if not len(times):
        return None
    states = trajectory.compute_states(times)
    rates = trajectory.compute_states(times, 1)
    # These have shape (times, variables): the last column, for the other entries of the state, is dropped.
    speeds = dae.compute_variable_maxima(rates)[:, :-1]
    max_changes = _MAX_STATIONARY_CHANGE * trajectory.get_absolute_tolerances(times)[:, :-1]
    # A state that has not moved since the start is an exact equilibrium, and nothing of it has been lost.
    has_moved = dae.compute_variable_maxima(states - trajectory.states[0])[:, :-1] > 0
    all_variables = np.ones(len(dae.offsets), dtype=bool)
    growth: HiddenGrowth | None = None
    for index, time in enumerate(times.tolist()):
        blocks = dae.compute_reaction_blocks(time, states[index], rates[index])
        max_rate = _compute_reaction_rate(blocks, all_variables)
        is_stationary = has_moved[index] & (speeds[index] < max_changes[index] * max_rate)
        min_rate = _MIN_E_FOLDINGS / (breakpoints.edges[-1] - time)
        if max_rate < min_rate or not is_stationary.any():
            continue
        if _compute_reaction_rate(blocks, is_stationary) < min_rate:
            continue
        stiffness, mass = dae.compute_jacobian_entries(time, states[index], rates[index])
        rate = _compute_rightmost_eigenvalue(dae, stiffness, mass, max_rate)
        is_stationary &= speeds[index] < max_changes[index] * rate
        if rate < min_rate or not is_stationary.any():
            continue
        if growth is None:
            growth = HiddenGrowth(is_stationary, rate, time)
        else:
            growth = HiddenGrowth(growth.variables | is_stationary, max(growth.rate, rate), growth.time)
    return growth


def _choose_sample_times(breakpoints: TimeBreakpoints) -> Floats:
    """Return sorted times that cover the span, and the beginning of the longest segments between jumps."""
    start = breakpoints.edges[0]
    stop = breakpoints.edges[-1]
    uniform = start + (stop - start) * (np.arange(_UNIFORM_SAMPLE_COUNT) + 0.5) / _UNIFORM_SAMPLE_COUNT
    segment_edges = np.r_[start, breakpoints.jumps, stop]
    durations = np.diff(segment_edges)
    longest = np.argsort(-durations, kind="stable")[:_MAX_JUMP_SAMPLE_COUNT]
    after_jumps = segment_edges[longest] + _JUMP_SAMPLE_FRACTION * durations[longest]
    return np.unique(np.r_[uniform, after_jumps[longest > 0]])


def _compute_reaction_rate(all_blocks: list[ReactionBlocks], is_selected: Mask) -> float:
    """Return the largest growth rate at any point from the terms without derivatives, among the selected variables.

    It ignores diffusion, so it bounds the true rate from above. The fields and the scalars are taken separately.
    """
    max_rate = 0.0
    for blocks in all_blocks:
        variables = np.flatnonzero(is_selected[blocks.variables])
        if not len(variables):
            continue
        reaction_blocks = blocks.stiffness[:, variables[:, None], variables]
        mass_blocks = blocks.mass[:, variables[:, None], variables]
        if not (np.isfinite(reaction_blocks).all() and np.isfinite(mass_blocks).all()):
            continue
        if len(variables) == 1:
            eigenvalues = -reaction_blocks / np.where(mass_blocks == 0, np.inf, mass_blocks)
        else:
            eigenvalues = np.linalg.eigvals(-np.linalg.pinv(mass_blocks) @ reaction_blocks).real
        max_rate = max(max_rate, float(eigenvalues.max()))
    return max_rate


def _compute_rightmost_eigenvalue(
    dae: AbstractLinearisedDae, stiffness: Floats, mass: Floats, upper_bound: float
) -> float:
    """Return the growth rate of the mode nearest to `upper_bound`, by shift-invert iteration, or else that bound."""
    shift = _SHIFT_FACTOR * upper_bound
    mass_matrix = dae.to_sparse_matrix(mass)
    start_vector = np.random.default_rng(0).uniform(size=dae.size)
    try:
        factors = dae.factorise_matrix(dae.to_sparse_matrix(stiffness + shift * mass))
        operator = scipy.sparse.linalg.LinearOperator(
            mass_matrix.shape, lambda vector: factors.solve(mass_matrix @ vector), dtype=float
        )
        (eigenvalue,) = scipy.sparse.linalg.eigs(
            operator, 1, v0=start_vector, tol=_ARNOLDI_TOLERANCE, return_eigenvectors=False
        )
    except SolveError, scipy.sparse.linalg.ArpackError:
        return upper_bound
    return min(float((shift - 1 / eigenvalue).real), upper_bound)
