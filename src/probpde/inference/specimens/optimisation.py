"""The search for the mode: starts from a scan, and then damped Gauss-Newton steps for all the specimens at once."""

from dataclasses import replace

import numpy as np

from probpde.inference.specimens.approximation import Approximation
from probpde.inference.specimens.model import OutputMap, SpecimenModel
from probpde.inference.specimens.sites import SMOOTH_STEP, Sites, expand_likelihoods
from probpde.inference.specimens.variables import ValueArrays, take_values
from probpde.model.priors.hierarchy import ConditionalPrior
from probpde.numerics.arrays import Floats, Mask

_MAX_ITERATION_COUNT = 30
# A step is rejected if it falls short of its predicted gain by this fraction, and by this much log likelihood more.
_MAX_RELATIVE_GAIN_ERROR = 0.75
_MAX_ABSOLUTE_GAIN_ERROR = 1.0
_MIN_DAMPING = 0.01
_DAMPING_FACTOR = 8.0
# After this many rejections a specimen's own step is short, so it is the shared unknowns that have moved away from it.
_MAX_REJECTION_COUNT = 4
# In squared conditional sds. The sites only shape the proposals, so they need not be centred exactly.
_MAX_FINAL_DISTANCE = 0.3
# In posterior sds.
_MAX_FINAL_SHARED_SHIFT = 0.3
_NOISE_SCORES = np.linspace(-2.5, 2.5, 21)
# In squared conditional sds: the distance between separate modes.
MIN_MODE_SEPARATION = 36.0
# A mode with less than this log mass, relative to another, hardly changes a credible interval.
MAX_MODE_LOG_RATIO = 3.0


def optimise_sites(
    start: Approximation, forward: OutputMap, solver_step: float = SMOOTH_STEP
) -> tuple[Approximation, bool]:
    """Move the sites to the mode. Return the approximation there, and whether the iteration converged."""
    model = start.model
    sites = start.sites
    current = start
    damping: Floats = np.zeros(model.specimen_count)
    rejection_counts = np.zeros(model.specimen_count, dtype=int)
    for iteration in range(_MAX_ITERATION_COUNT):
        previous_mode = current.shared_mode
        is_valid = np.isfinite(sites.log_likelihoods)
        damping = damping * is_valid
        current = replace(current, sites=sites.with_damping(model, damping)).maximise_marginal()
        values = current.mode_values
        variables = model.evaluate_variables(values, 1)
        distances = sites.compute_squared_distances(variables[:, 0])
        # Errors that are small for each specimen add up in the shared unknowns. A surrogate can afford more steps.
        shift = np.linalg.norm(np.linalg.solve(current.shared_factor, current.shared_mode - previous_mode))
        has_shared_converged = solver_step != SMOOTH_STEP or (iteration > 0 and shift < _MAX_FINAL_SHARED_SHIFT)
        if has_shared_converged and not damping.any() and is_valid.all() and distances.max() < _MAX_FINAL_DISTANCE:
            return current, True
        trial_sites = expand_likelihoods(model, forward, values, solver_step, sites, current.compute_deviate_slopes())
        predicted_gains = sites.predict_gains(variables)[0]
        gain_errors = predicted_gains - (trial_sites.log_likelihoods - sites.log_likelihoods)
        is_accepted = gain_errors < _MAX_ABSOLUTE_GAIN_ERROR + _MAX_RELATIVE_GAIN_ERROR * np.abs(predicted_gains)
        is_accepted |= (rejection_counts >= _MAX_REJECTION_COUNT) & np.isfinite(trial_sites.log_likelihoods)
        rejection_counts = np.where(is_accepted, 0, rejection_counts + 1)
        reduced_damping = np.where(damping > _MIN_DAMPING, damping / _DAMPING_FACTOR, 0)
        damping = np.where(is_accepted, reduced_damping, _DAMPING_FACTOR * np.maximum(damping, _MIN_DAMPING))
        sites = sites.replace_specimens(is_accepted, trial_sites)
    return replace(current, sites=sites), False


def scan_candidates(model: SpecimenModel, forward: OutputMap, values: ValueArrays) -> tuple[dict[str, Floats], Floats]:
    """Return a batch of candidate `values` with the best noise parameters of each, and their log likelihoods."""
    outputs = forward(values)
    values = {name: np.broadcast_to(array, outputs.shape[:2]) for name, array in values.items()}
    log_likelihoods = np.nan_to_num(model.likelihood.compute_log_likelihoods(values, outputs), nan=-np.inf)
    correlation_names = {block.correlation.parameter for block in model.problem.data_blocks if block.correlation}
    for name in model.noise_names:
        prior = model.problem.priors[name]
        if name in correlation_names or isinstance(prior, ConditionalPrior):
            continue
        for level in prior.from_normal(_NOISE_SCORES):
            trial = model.likelihood.compute_log_likelihoods({**values, name: np.full((1, 1), level)}, outputs)
            is_better = trial > log_likelihoods
            values[name] = np.where(is_better, level, values[name])
            log_likelihoods = np.where(is_better, trial, log_likelihoods)
    return values, log_likelihoods


def select_candidates(values: ValueArrays, scores: Floats) -> dict[str, Floats]:
    """Return each specimen's candidate with the highest of `scores`, which has shape (batch, specimens)."""
    return take_values(values, scores.argmax(axis=0)[None], np.arange(scores.shape[1]))


def start_from_candidates(model: SpecimenModel, forward: OutputMap, shared_z: Floats, local_z: Floats) -> Sites:
    """Return sites at each specimen's best of a batch of `local_z`, for one `shared_z`."""
    log_likelihoods = model.compute_log_likelihoods(forward, np.tile(shared_z, (local_z.shape[1], 1)), local_z)
    best_indices = (log_likelihoods - 0.5 * (local_z**2).sum(axis=0)).argmax(axis=0)
    best_z = np.take_along_axis(local_z, best_indices[None, None], axis=1)
    return expand_likelihoods(model, forward, model.compute_values(shared_z[None], best_z), SMOOTH_STEP)


def compute_local_log_masses(approximation: Approximation, sites: Sites) -> Floats:
    """Return each specimen's log likelihood under `sites`, integrated over its population at the shared mode."""
    model = approximation.model
    shared_z = approximation.shared_mode[None]
    conditional = replace(approximation, sites=sites).find_conditional(shared_z)
    gains = sites.predict_gains(model.evaluate_variables(model.compute_values(shared_z, conditional.means), 1))
    log_masses = sites.log_likelihoods + gains - 0.5 * (conditional.means**2).sum(axis=0) + conditional.log_jacobians
    first_masses: Floats = log_masses[0]
    return np.nan_to_num(first_masses, nan=-np.inf)


def find_distinct_sites(first: Sites, second: Sites) -> Mask:
    """Return for each specimen whether its two sites are at separate modes."""
    distances = np.minimum(
        first.compute_squared_distances(second.centres), second.compute_squared_distances(first.centres)
    )
    return np.asarray(distances > MIN_MODE_SEPARATION)
