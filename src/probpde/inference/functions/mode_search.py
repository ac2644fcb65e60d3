"""Multi-start optimisation with unknown functions, to find the best mode and to detect competing ones."""

import contextlib

import numpy as np
from scipy import special

from probpde.errors import SolveError
from probpde.inference.density.likelihood import AbstractLikelihood, create_likelihood
from probpde.inference.forward.jacobians import Differentiator
from probpde.inference.forward.parameter_space import Truncation, get_state_size
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.functions.modes import FunctionMode, find_function_mode
from probpde.inference.functions.rto import RtoMap
from probpde.inference.optimisation.modes import is_poor_fit
from probpde.inference.refinement.error_budget import compute_block_sds
from probpde.numerics.arrays import Floats, compute_rms, generate_halton_points

_MIN_START_COUNT = 3
_MAX_START_COUNT = 14
# A mode whose log mass is this far below the best does not make the posterior multimodal.
_NEGLIGIBLE_LOG_MASS = 7.0
# In standard deviations of the best mode's Gaussian. Optima that are closer than this are one mode.
_MIN_MODE_DISTANCE = 6.0
# As a fraction of the measurements' sd: the error that the search allows for its coarse solver.
_COARSE_SOLVER_ERROR = 2e-3


def search_function_modes(
    differentiator: Differentiator, truncation: Truncation, generator: np.random.Generator
) -> tuple[FunctionMode, bool]:
    """Return the mode with the largest mass, and whether a distinct mode has a significant mass too.

    More starts are tried if the first few show signs of multimodality: distinct optima, or a poor fit.
    """
    problem = differentiator.problem
    likelihood = _create_search_likelihood(differentiator)
    base_state = np.zeros(get_state_size(problem))
    base_state[truncation.retained_indices] = 0.05 * generator.standard_normal(len(truncation.retained_indices))
    scanned_states = _scan_parameters(differentiator, likelihood, base_state)
    modes: list[FunctionMode] = []
    distinct_modes: list[FunctionMode] = []
    for start_index in range(_MAX_START_COUNT):
        scanned_state = scanned_states[start_index % len(scanned_states)]
        start = _choose_start(start_index, scanned_state, modes, truncation, generator)
        with contextlib.suppress(SolveError):
            modes.append(find_function_mode(differentiator, truncation, likelihood, start))
            modes.sort(key=lambda mode: -mode.log_mass)
        if modes and start_index + 1 in (_MIN_START_COUNT, _MAX_START_COUNT):
            distinct_modes = [mode for mode in modes[1:] if _is_distinct(differentiator, truncation, mode, modes[0])]
            if not (distinct_modes or _has_poor_fit(modes[0])):
                break
    if not modes:
        last_failure = differentiator.forward.statistics.last_failure
        raise SolveError(last_failure or "the equations fail for functions near the prior's mean")
    is_multimodal = any(mode.log_mass > modes[0].log_mass - _NEGLIGIBLE_LOG_MASS for mode in distinct_modes)
    return modes[0], is_multimodal


def _create_search_likelihood(differentiator: Differentiator) -> AbstractLikelihood:
    output_count = differentiator.forward.output_count
    sds = compute_block_sds(differentiator.problem)
    variances = np.pad((_COARSE_SOLVER_ERROR * sds) ** 2, (0, output_count - len(sds)))
    return create_likelihood(differentiator.problem, ErrorCovariance(np.zeros((output_count, 0)), variances))


def _scan_parameters(differentiator: Differentiator, likelihood: AbstractLikelihood, state: Floats) -> Floats:
    """Return copies of `state` with the scalar parameters spread over their priors, the smallest misfit first."""
    indices = differentiator.forward.output_parameter_indices
    if not len(indices):
        return state[None]
    states = np.tile(state, (16 + 8 * len(indices), 1))
    states[:, indices] = special.ndtri(generate_halton_points(len(states), len(indices)))
    sds = compute_block_sds(differentiator.problem)
    misfits = [
        compute_rms(residuals / sds) for residuals in likelihood.compute_residuals(differentiator.forward(states))
    ]
    return states[np.argsort(np.nan_to_num(misfits, nan=np.inf))]


def _choose_start(
    start_index: int,
    scanned_state: Floats,
    modes: list[FunctionMode],
    truncation: Truncation,
    generator: np.random.Generator,
) -> Floats:
    """Return `scanned_state` at first, and then cycle through three ways of choosing the coefficients."""
    start = scanned_state.copy()
    if start_index % 3 == 1:
        start[truncation.retained_indices] = 0.7 * generator.standard_normal(len(truncation.retained_indices))
    elif start_index % 3 == 2 and modes:
        # A symmetry in the function's sign is the commonest cause of multimodality.
        start = modes[0].state.copy()
        start[truncation.retained_indices] *= -1
    elif start_index:
        # The first term gives a function that has one sign nearly everywhere.
        first_terms = [truncation.get_indices(name)[0] for name in truncation.term_counts]
        start[first_terms] = generator.normal(0, 1.5, len(first_terms))
    return start


def _has_poor_fit(mode: FunctionMode) -> bool:
    free_state = mode.state[mode.laplace.free_indices]
    return is_poor_fit(mode.laplace.likelihood, mode.linearisation, prior_misfit=float(free_state @ free_state))


def _is_distinct(
    differentiator: Differentiator, truncation: Truncation, mode: FunctionMode, best: FunctionMode
) -> bool:
    """Two optima on one ridge are not distinct if the sampler's RTO map at `best` reaches `mode`."""
    laplace = best.laplace
    gaussian = laplace.condition_on_noise(laplace.noise_z)
    whitened_mode = gaussian.to_standard_normal(mode.state)
    if np.linalg.norm(whitened_mode) < _MIN_MODE_DISTANCE:
        return False
    rto_map = RtoMap(differentiator, truncation, laplace, gaussian, np.arange(laplace.basis.shape[1]))
    try:
        solution = rto_map.map_draw(rto_map.to_standard_normal(mode.evaluation))
    except SolveError:
        return True
    distance = np.linalg.norm(gaussian.to_standard_normal(solution.evaluation.state) - whitened_mode)
    return bool(distance > _MIN_MODE_DISTANCE)
