"""Tests a surrogate against solves that it was not fitted to."""

from collections.abc import Callable

import numpy as np

from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.forward.forward_model import ForwardMap, uses_adaptive_integrator
from probpde.inference.sampling.proposals import Mixture
from probpde.numerics.arrays import Floats

# In log density, and in posterior sds for a prediction. This error moves an estimate by a few hundredths of its sd.
_MAX_SURROGATE_ERROR = 0.06
# The steps of an adaptive integrator make the density jitter. This is still less than the solver's own error may cause.
_MAX_EXPENSIVE_SURROGATE_ERROR = 0.12
# The bulk of the posterior is where the log density is above this quantile of the draws'.
_BULK_DENSITY_QUANTILE = 0.2
# Where the density is so far below the bulk's that the tolerance grows by more than this, any error is accepted.
_MAX_TOLERANCE_FACTOR = 1e3
# In posterior sds. Nothing smooth can agree this close to a fold, so there only the average error is tested.
_MAX_FOLD_DISTANCE = 0.4
# The number of typical draws, and that of distant ones.
_TEST_POINT_COUNT = 6
# Fewer do for expensive solves, unless an sd exceeds this fraction of the prior's, since a tail may then be a plateau.
_EXPENSIVE_TEST_POINT_COUNT = 2
_MAX_NARROW_SD = 0.1
_AVERAGED_TEST_POINT_COUNT = 40
_MAX_REFERENCE_ENTRIES = 10_000_000


def is_surrogate_accurate(
    target: PosteriorDensity,
    surrogate: ForwardMap,
    solve_outputs: Callable[[Floats], Floats],
    *,
    draws: Floats,
    proposal: Mixture,
    unsolvable_z: Floats,
    generator: np.random.Generator,
) -> bool:
    """Return whether new solves confirm the log density and the predictions of `surrogate`.

    Args:
        target: The posterior.
        surrogate: The map under test.
        solve_outputs: The solver's forward map.
        draws: Of the surrogate's posterior, with shape (draws, parameters).
        proposal: The distribution from which `draws` were resampled.
        unsolvable_z: The training points beyond a fold, with shape (points, parameters).
        generator: The source of random numbers.
    """
    is_expensive = uses_adaptive_integrator(target.forward.problem)
    tolerance = _MAX_EXPENSIVE_SURROGATE_ERROR if is_expensive else _MAX_SURROGATE_ERROR
    is_narrow = draws[:, target.forward.solver_parameter_indices].std(axis=0).max(initial=0) < _MAX_NARROW_SD
    count = _EXPENSIVE_TEST_POINT_COUNT if is_expensive and is_narrow else _TEST_POINT_COUNT
    test_z = _select_test_points(target, draws, proposal, count, generator)
    if len(unsolvable_z):
        test_z = np.vstack([test_z, draws[-_AVERAGED_TEST_POINT_COUNT:]])
    errors, tolerance_factors = _compute_errors(target, surrogate, test_z, solve_outputs(test_z), draws)
    if len(unsolvable_z):
        mean_error = np.fmin(errors[-_AVERAGED_TEST_POINT_COUNT:], 1).mean()
        if mean_error > tolerance:
            return False
        offsets = (test_z[:, None] - unsolvable_z) / draws.std(axis=0)
        fold_distances = np.linalg.norm(offsets[..., target.forward.solver_parameter_indices], axis=-1).min(axis=1)
        errors[fold_distances < _MAX_FOLD_DISTANCE] = 0
    is_accurate = errors <= tolerance * tolerance_factors
    return bool(np.all(is_accurate | (tolerance_factors > _MAX_TOLERANCE_FACTOR)))


def _select_test_points(
    target: PosteriorDensity, draws: Floats, proposal: Mixture, count: int, generator: np.random.Generator
) -> Floats:
    """Return typical draws; extreme ones, where a polynomial may add mass; and far ones, where it may lose some."""
    solved_z = draws[:, target.forward.solver_parameter_indices]
    rows = np.unique(np.r_[np.arange(count), solved_z.argmin(axis=0), solved_z.argmax(axis=0)])
    distant_z = proposal.with_scale_factor(2.5).draw_states(count, generator)
    return np.vstack([draws[rows], distant_z])


def _compute_errors(
    target: PosteriorDensity, surrogate: ForwardMap, test_z: Floats, true_outputs: Floats, draws: Floats
) -> tuple[Floats, Floats]:
    """Return, for each test point, the largest error in log density or predictions, and a factor on its tolerance."""
    outputs = surrogate(test_z)
    true_log_densities = target.compute_log_density(test_z, true_outputs)
    log_densities = target.compute_log_density(test_z, outputs)
    reference_count = int(np.clip(_MAX_REFERENCE_ENTRIES // target.forward.output_count, 20, 200))
    reference_z = draws[:reference_count]
    reference_outputs = surrogate(reference_z)
    bulk_log_density = np.quantile(target.compute_log_density(reference_z, reference_outputs), _BULK_DENSITY_QUANTILE)
    # Where both put the density far below the bulk's, an error counts for correspondingly little.
    drops = np.clip(bulk_log_density - np.fmax(true_log_densities, log_densities), 0, 60)

    predictions = slice(target.likelihood.measurement_count, None)
    scales = reference_outputs[:, predictions].std(axis=0) + np.sqrt(target.likelihood.error.variance[predictions])
    scales += 1e-9 * np.abs(reference_outputs[0, predictions]) + 1e-300
    with np.errstate(invalid="ignore"):
        prediction_errors = (true_outputs[:, predictions] - outputs[:, predictions]) / scales
        errors = np.column_stack([true_log_densities - log_densities, prediction_errors])
        return np.abs(errors).max(axis=1), np.exp(drops / 2)
