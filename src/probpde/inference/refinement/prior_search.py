"""Chooses the level on which the prior is searched for modes, and the work that one solve may take."""

import contextlib
import math

import numpy as np

from probpde.errors import SolveError
from probpde.inference.forward.forward_model import ForwardModel, uses_adaptive_integrator
from probpde.inference.forward.parameter_space import compute_parameter_values
from probpde.inference.optimisation.mode_search import PriorScan, find_modes, is_poor_coarse_fit
from probpde.inference.optimisation.mode_tracking import reoptimise_modes
from probpde.inference.optimisation.parameter_modes import ParameterMode, select_significant_modes
from probpde.inference.refinement.coarse_solvers import refine_across_prior
from probpde.inference.refinement.error_budget import create_plug_in_target
from probpde.numerics.step_budget import count_steps

# With fewer points, the cost of a time step hardly depends on them.
_MAX_CHEAP_POINTS = 100
_MAX_COARSENING_COUNT = 2
# Of the points. A level that saves less is not worth the risk of a second search.
_MAX_CHEAPER_FRACTION = 0.65
# In prior sds: where the time steps are counted. No solver has a cached solution there, which would take no steps.
_REFERENCE_QUANTILE = 0.13
# Little may happen at the reference, so its steps count as at least this many.
_MIN_REFERENCE_STEP_COUNT = 100
# Multiples of the reference's steps that a solve may take, in the first search and in one after a poor fit.
_QUICK_STEP_FACTOR = 5
_THOROUGH_STEP_FACTOR = 30

type _Search = tuple[list[ParameterMode], PriorScan]


def search_prior(coarse: ForwardModel) -> tuple[ForwardModel, list[ParameterMode], PriorScan]:
    """Search for modes, and return them and the scan with the forward model that was used: `coarse` or a finer one.

    An adaptive integrator is slowest in the corners of the prior. So a quick search comes first, and the solvers are
    refined for those corners only after a poor fit.
    """
    if not uses_adaptive_integrator(coarse.problem):
        refined = refine_across_prior(coarse)
        return refined, *find_modes(create_plug_in_target(refined))
    step_count = _count_reference_steps(coarse)
    search = _search_quickly(coarse, step_count) or _search_thoroughly(coarse, step_count)
    if search and not is_poor_coarse_fit(create_plug_in_target(coarse), search[0][0]):
        return coarse, *search
    refined = refine_across_prior(coarse)
    if refined is not coarse:
        search = _search_thoroughly(refined, _count_reference_steps(refined))
    return refined, *(search or find_modes(create_plug_in_target(refined)))


def _search_quickly(forward: ForwardModel, reference_step_count: float) -> _Search | None:
    """Search once on a cheap level, and return the result if it leads to a single good fit under `forward`.

    A front that is smeared still shows where the mode is, and even widens its basin.
    """
    cheaper = _create_cheaper_forward(forward)
    limited = cheaper.with_step_limit(_QUICK_STEP_FACTOR * reference_step_count)
    target = create_plug_in_target(forward)
    with contextlib.suppress(SolveError):
        modes, scan = find_modes(create_plug_in_target(limited), may_widen=False)
        if cheaper is not forward:
            modes = reoptimise_modes(target, modes, reuse_jacobians=True)
        if len(select_significant_modes(modes)) == 1 and not (scan.failure or is_poor_coarse_fit(target, modes[0])):
            return modes, scan
    return None


def _search_thoroughly(forward: ForwardModel, reference_step_count: float) -> _Search | None:
    """Any solve that the quick search made on the same level is reused."""
    limited = forward.with_step_limit(_THOROUGH_STEP_FACTOR * reference_step_count)
    with contextlib.suppress(SolveError):
        return find_modes(create_plug_in_target(limited))
    return None


def _create_cheaper_forward(forward: ForwardModel) -> ForwardModel:
    """Return `forward` itself if no coarser level is much cheaper."""
    if forward.problem.has_fixed_points:
        return forward
    solvers = list(forward.solvers)
    for _ in range(_MAX_COARSENING_COUNT):
        solvers = [
            solver.create_coarser_solver() if len(solver.points) > _MAX_CHEAP_POINTS else solver for solver in solvers
        ]
    cheaper = forward.with_solvers(solvers)
    return cheaper if cheaper.point_count <= _MAX_CHEAPER_FRACTION * forward.point_count else forward


def _count_reference_steps(forward: ForwardModel) -> float:
    """Return the time steps of a solve near the prior's median, or infinity if it fails."""
    z = np.full(len(forward.problem.priors), _REFERENCE_QUANTILE)
    try:
        with count_steps() as counter:
            forward.evaluate_outputs(compute_parameter_values(forward.problem, z))
    except SolveError:
        return math.inf
    return max(counter.count, _MIN_REFERENCE_STEP_COUNT)
