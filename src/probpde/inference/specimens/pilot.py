"""A first fit of a few specimens with the solver itself, which shows where a surrogate must be trained."""

import itertools
from dataclasses import replace

import numpy as np

from probpde.errors import CheckFailure, FailureCode, SolveError
from probpde.inference.forward.forward_model import ForwardModel
from probpde.inference.specimens.approximation import Approximation
from probpde.inference.specimens.model import SpecimenModel
from probpde.inference.specimens.optimisation import (
    MAX_MODE_LOG_RATIO,
    find_distinct_sites,
    optimise_sites,
    scan_candidates,
    select_candidates,
)
from probpde.inference.specimens.sites import SOLVER_STEP, expand_likelihoods
from probpde.inference.specimens.solver_map import SolverMap
from probpde.inference.specimens.variables import ValueArrays
from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.farthest_points import iterate_farthest_points

_PILOT_COUNT = 5
_SCAN_COUNT_PER_VARIABLE = 20
# In prior sds. The median itself is often degenerate, as with a source of zero.
_FIRST_CANDIDATE = 0.1
# In prior sds: how far the start of the second search is from the result of the first.
_MIN_START_DISTANCE = 0.7
# The region for the other specimens extends beyond the pilot's by this fraction of its width on each side.
_REGION_MARGIN = 0.25
_REGION_SD_FACTOR = 2.0


def select_pilot_specimens(model: SpecimenModel) -> Indices:
    """Return a typical specimen and the most different ones, by their covariates and the moments of their data."""
    if model.specimen_count <= _PILOT_COUNT:
        return model.indices
    likelihood = model.likelihood
    weights = likelihood.layout.is_measured / likelihood.layout.is_measured.sum(axis=1, keepdims=True)
    ramp = np.cumsum(weights, axis=1) - 0.5
    moments = [(weights * factor * likelihood.measurements).sum(axis=1) for factor in (1, ramp)]
    return np.sort(
        select_spread_points(np.column_stack([*moments, *model.specimens.covariates.values()]), _PILOT_COUNT)
    )


def select_spread_points(points: Floats, count: int) -> Indices:
    """Return the index of the most central of `points`, and then of up to `count` - 1 that are far from each other."""
    scaled = (points - np.median(points, axis=0)) / (points.std(axis=0) + 1e-300)
    central = int(np.linalg.norm(scaled, axis=1).argmin())
    farthest = iterate_farthest_points(scaled, np.linalg.norm(scaled - scaled[central], axis=1))
    return np.array([central, *(index for index, distance in itertools.islice(farthest, count - 1) if distance > 0)])


def fit_pilot(
    model: SpecimenModel, forward: ForwardModel, generator: np.random.Generator
) -> tuple[Approximation, CheckFailure | None]:
    """Search from the best points of a scan of the prior, and again from the best that are far from that result."""
    solver_map = SolverMap(model.layout, forward)
    candidates, scores = scan_candidates(model, solver_map, _draw_candidates(model, generator))
    if not np.isfinite(scores).any(axis=0).all():
        raise SolveError(forward.statistics.last_failure or "the noise is not positive anywhere in the prior")

    def search_from(scores: Floats) -> tuple[Approximation, bool]:
        sites = expand_likelihoods(model, solver_map, select_candidates(candidates, scores), SOLVER_STEP)
        return optimise_sites(Approximation.from_sites(model, sites), solver_map, SOLVER_STEP)

    first, has_first_converged = search_from(scores)
    rows = slice(model.solver_variable_count)
    offsets = model.evaluate_variables(candidates, len(scores))[rows] - first.sites.centres[rows, None]
    scales = np.array([variable.scale for variable in model.variables[rows]])[:, None, None]
    far_scores = np.where(np.linalg.norm(offsets / scales, axis=0) > _MIN_START_DISTANCE, scores, -np.inf)
    if not np.isfinite(far_scores).any(axis=0).all():
        return first, None
    second, has_second_converged = search_from(far_scores)
    log_ratio = second.log_evidence - first.log_evidence
    # Either search may put some specimens in each of two populations, which lowers its evidence for no good reason.
    own_log_ratios = _compute_mode_log_densities(second) - _compute_mode_log_densities(first)
    is_ambiguous = np.minimum(np.abs(own_log_ratios), abs(log_ratio)) < MAX_MODE_LOG_RATIO
    is_ambiguous &= find_distinct_sites(first.sites, second.sites)
    failure = None
    if has_first_converged and has_second_converged and is_ambiguous.mean() > 0.5:
        failure = CheckFailure(
            FailureCode.INCOMPLETE_SEARCH,
            "separate parameter values fit the measurements equally well, and only one mode was sampled; "
            "narrow the priors to one of them",
        )
    return (second if log_ratio > 0 else first), failure


def refit_with_solver(approximation: Approximation, forward: ForwardModel) -> Approximation:
    model = approximation.model
    solver_map = SolverMap(model.layout, forward)
    sites = expand_likelihoods(model, solver_map, approximation.mode_values, SOLVER_STEP, approximation.sites)
    return optimise_sites(replace(approximation, sites=sites), solver_map, SOLVER_STEP)[0]


def draw_region(pilot: Approximation, shared_z: Floats, specimen_count: int, generator: np.random.Generator) -> Floats:
    """Return `local_z` for `specimen_count` specimens, uniform in a box around that of the pilot's at `shared_z`."""
    conditional = pilot.find_conditional(shared_z)
    deviates = _REGION_SD_FACTOR * generator.standard_normal(conditional.means.shape)
    local_z = np.concatenate([conditional.to_local_z(deviates), conditional.to_local_z(-deviates)], axis=-1)
    lower, upper = local_z.min(axis=-1, keepdims=True), local_z.max(axis=-1, keepdims=True)
    fractions = generator.uniform(-_REGION_MARGIN, 1 + _REGION_MARGIN, (*local_z.shape[:2], specimen_count))
    return np.asarray(lower + fractions * (upper - lower))


def _compute_mode_log_densities(approximation: Approximation) -> Floats:
    """Return the log posterior density at each site, under a Gaussian that stands for its variables' marginal prior."""
    variables = approximation.model.variables
    centres, scales = np.array([[variable.centre, variable.scale] for variable in variables]).T
    scores = (approximation.sites.centres.T - centres) / scales
    return np.asarray(approximation.sites.log_likelihoods - 0.5 * (scores**2).sum(axis=1))


def _draw_candidates(model: SpecimenModel, generator: np.random.Generator) -> ValueArrays:
    """All the specimens have the same candidates, so those with the same covariates share their solves."""
    count = _SCAN_COUNT_PER_VARIABLE * max(model.solver_variable_count, 1)
    shared_z = generator.standard_normal((count, len(model.shared_priors)))
    local_z = generator.standard_normal((len(model.local_priors), count, 1))
    shared_z[0] = _FIRST_CANDIDATE
    local_z[:, 0] = _FIRST_CANDIDATE
    shared_z[:, [name in model.noise_names for name in model.shared_priors]] = 0
    shared_z[:, : len(model.likelihood.error_names)] = 0
    return model.compute_values(shared_z, np.repeat(local_z, model.specimen_count, axis=-1))
