"""Follows known modes through a small change: another solver, another Σ, or a step along a ridge."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probpde.errors import SolveError
from probpde.inference.density.posterior_density import PosteriorDensity, invert_precision
from probpde.inference.optimisation.parameter_modes import (
    MAX_CONVERGED_GAIN,
    MAX_STEP_COUNT,
    ParameterMode,
    compute_predicted_gain,
    evaluate_state,
    is_losing,
    leads_to_known_mode,
    mark_free_parameters,
    maximise_density,
    merge_mode,
    take_secant_steps,
    update_jacobian,
)
from probpde.numerics.arrays import Floats, Indices

# In posterior sds along each axis: the offsets from a mode that are tried in turn for a state with a solution.
_SOLVABLE_START_OFFSETS = (0.1, -0.1, 2, -2, 30, -30, 500, -500)


def reoptimise_modes(
    target: PosteriorDensity, modes: Sequence[ParameterMode], *, reuse_jacobians: bool = False
) -> list[ParameterMode]:
    """Return `modes` optimised again under another solver or another Σ, sorted by decreasing mass.

    A mode that stays insignificant gets no new Jacobian, and with `reuse_jacobians` nor does any that `follow_mode`
    can move without one.
    """
    has_branches = target.forward.problem.has_branches
    new_modes: list[ParameterMode] = []
    for mode in modes:
        rival = new_modes[0] if new_modes and not has_branches else None
        start = _find_solvable_start(target, mode)
        optimum = follow_mode(target, mode, start, new_modes, rival=rival, needs_jacobian=not reuse_jacobians)
        new_modes = merge_mode(new_modes, optimum)
    if not new_modes:
        raise SolveError(target.forward.statistics.last_failure)
    return new_modes


def follow_mode(
    target: PosteriorDensity,
    mode: ParameterMode,
    start: Floats,
    known_modes: Sequence[ParameterMode] = (),
    *,
    fixed_indices: Indices | None = None,
    max_step_count: int = MAX_STEP_COUNT,
    rival: ParameterMode | None = None,
    needs_jacobian: bool = False,
) -> ParameterMode | None:
    """Maximise as `maximise_density` does, from a `start` at which the Jacobian of `mode` nearly holds.

    That Jacobian is only updated if it leads to within a posterior sd of the optimum, which takes one solve or a few.
    With `needs_jacobian`, that is accepted only for a mode that loses to `rival`.
    """
    if not target.forward.problem.has_branches:
        current = evaluate_state(target, start)
        if not np.isfinite(current.log_density) or leads_to_known_mode(target, current, known_modes):
            return None
        is_free = mark_free_parameters(target, fixed_indices)
        if np.array_equal(start, mode.state):
            # Any change of the outputs is due to another solver, and says nothing of their slope.
            mode = replace(mode, linearisation=replace(mode.linearisation, outputs=current.outputs))
        point = update_jacobian(target, mode, current)
        if not is_losing(target, point, rival):
            point = take_secant_steps(target, point, is_free, MAX_CONVERGED_GAIN, known_modes=known_modes)
        is_converged = compute_predicted_gain(target, point, is_free) < MAX_CONVERGED_GAIN
        if is_losing(target, point, rival) or (is_converged and not needs_jacobian):
            return None if leads_to_known_mode(target, point.iterate, known_modes) else point
        start = point.state
    steps = mode.linearisation.steps
    return maximise_density(
        target, start, known_modes, steps, fixed_indices=fixed_indices, max_step_count=max_step_count, rival=rival
    )


def _find_solvable_start(target: PosteriorDensity, mode: ParameterMode) -> Floats:
    """A mode next to a fold may lie just beyond it under another solver."""
    if not target.forward.problem.has_branches:
        return mode.state
    axes = np.linalg.cholesky(invert_precision(mode.precision)).T
    neighbours = (mode.state + offset * axis for offset in _SOLVABLE_START_OFFSETS for axis in axes)
    for z in itertools.chain([mode.state], neighbours):
        if np.isfinite(target.forward(z[None])).all():
            return z
    return mode.state
