"""One trial: draw from the prior, simulate measurements, fit them as `infer` would, and rank the true values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from probpde.errors import BranchEndError, InputError, WarningCode, is_verified
from probpde.inference import driver
from probpde.inference.density.noise_covariance import get_block_slices
from probpde.inference.forward.parameter_space import compute_parameter_values, transform_to_parameters
from probpde.inference.random_streams import RandomStream, create_generator
from probpde.inference.refinement.error_budget import create_plug_in_target, evaluate_direct_prediction
from probpde.inference.result import InferenceResult
from probpde.model.building.table_variants import add_table_noise
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Values
from probpde.parallel.progress import ignore_progress
from probpde.planning.calibration.coverage import MARGINAL, PLUG_IN, RankStatistic, Trial
from probpde.planning.calibration.prior_scan import PriorScan
from probpde.planning.calibration.synthetic_data import ReferenceSolution
from probpde.planning.simulation import extract_predictions
from probpde.solvers.protocols import AbstractSolver

# A rank needs fewer draws than an estimate. With this many, its error adds under 0.5% to the non-coverage at 95%.
MAX_POSTERIOR_DRAWS = 1000
_MAX_PRIOR_DRAWS = 30
_MAX_FIT_COUNT = 3
# Importance weights with a smaller effective sample size, relative to the draws, are replaced by a second fit.
_MIN_RELATIVE_ESS = 0.5
# The tails of a prior may cause overflow or a singular system. That fails one trial, and not the calibration.
TRIAL_ERRORS = (ArithmeticError, InputError, np.linalg.LinAlgError)


class _UnresolvedFitError(Exception):
    """A fit failed or could not be verified. The message consists of whole sentences."""


class _WeightedPosterior(NamedTuple):
    fit: InferenceResult
    weights: Floats | None = None


def run_trial(problem: InverseProblem, scan: PriorScan | None, trial_index: int) -> Trial:
    """The result depends only on `problem`, its seed and `trial_index`."""
    generator = create_generator(problem, RandomStream.CALIBRATION_TRIAL, trial_index)
    for rejected_count in range(_MAX_PRIOR_DRAWS):
        z = generator.standard_normal(len(problem.priors))
        try:
            reference = ReferenceSolution(problem, z, generator)
        except BranchEndError:
            # The posterior is also zero where there is no solution, so drawing again keeps the ranks uniform.
            continue
        except TRIAL_ERRORS as error:
            trial = _create_no_data_trial(problem, z, str(error))
        else:
            trial = _fit_synthetic_data(problem, z, reference, scan, generator)
        return replace(trial, unsolvable_draw_count=rejected_count)
    reason = f"The equations have no solution for any of {_MAX_PRIOR_DRAWS} draws from the prior."
    return Trial("no-data", compute_parameter_values(problem, z), reason, unsolvable_draw_count=_MAX_PRIOR_DRAWS)


def run_inference(problem: InverseProblem, scan: PriorScan | None, *, updates_cache: bool = False) -> InferenceResult:
    """Fit `problem` without the residual tests, and reuse the coarse solves of `scan`."""
    if problem.noisy_tables:
        # Each trial has other tables, and so other solutions.
        scan = None
    coarse_forward = scan.create_forward_model(problem, updates_cache=updates_cache) if scan else None
    return driver.infer(problem, ignore_progress, with_residual_tests=False, coarse_forward=coarse_forward)


def _create_no_data_trial(problem: InverseProblem, z: Floats, cause: str) -> Trial:
    return Trial(
        "no-data", compute_parameter_values(problem, z), f"No verified solve could generate the data: {cause}."
    )


def _fit_synthetic_data(
    problem: InverseProblem,
    z: Floats,
    reference: ReferenceSolution,
    scan: PriorScan | None,
    generator: np.random.Generator,
) -> Trial:
    """Simulate and fit measurements at `z`. Repeat with a refined `reference` until that is finer than the fit."""
    noise_seed, sampler_seed = generator.integers(2**62, size=2).tolist()
    draw_count = min(problem.sampler_settings.draws, MAX_POSTERIOR_DRAWS)
    problem = _override_sampler_settings(problem, draws=draw_count, seed=sampler_seed, likelihood=MARGINAL)
    for fit_count in range(1, _MAX_FIT_COUNT + 1):
        true_values = _compute_true_values(problem, z, reference.outputs)
        synthetic_problem = _simulate_measurements(problem, z, reference, noise_seed)
        if not np.isfinite(list(true_values.values())).all():
            return _create_no_data_trial(problem, z, "a prediction has no finite value")
        try:
            fit = _compute_verified_fit(synthetic_problem, scan)
        except _UnresolvedFitError as error:
            return Trial("unresolved", compute_parameter_values(problem, z), str(error))
        if reference.is_finer_than(fit):
            break
        if fit_count == _MAX_FIT_COUNT:
            return _create_no_data_trial(problem, z, f"each of {fit_count} fits was as finely resolved as its data")
        try:
            reference.refine_until_finer_than(fit)
        except TRIAL_ERRORS as error:
            return _create_no_data_trial(problem, z, str(error))

    statistics = {MARGINAL: _rank_true_values(true_values, _WeightedPosterior(fit), generator)}
    plug_in_posterior = _reweight_to_plug_in(fit) or _refit_with_plug_in(synthetic_problem, scan)
    if plug_in_posterior:
        statistics[PLUG_IN] = _rank_true_values(true_values, plug_in_posterior, generator)
    fit_forward = fit.targets[int(np.argmax(fit.branch_probabilities))].forward
    solvers = {"data": describe_solver(reference.forward.solvers), "fit": describe_solver(fit_forward.solvers)}
    return Trial("judged", true_values, "", statistics, solvers)


def _override_sampler_settings(problem: InverseProblem, **settings: object) -> InverseProblem:
    return replace(problem, sampler_settings=problem.sampler_settings.model_copy(update=settings))


def _compute_true_values(problem: InverseProblem, z: Floats, outputs: Floats) -> Values:
    """Return the parameters and the predictions at `z`, whose solve gave `outputs`."""
    true_values = dict(compute_parameter_values(problem, z))
    predictions_from_solve = extract_predictions(problem, outputs)
    for name, prediction in problem.predictions.items():
        if name in predictions_from_solve:
            true_values[name] = float(predictions_from_solve[name])
        else:
            true_values[name] = float(
                evaluate_direct_prediction(prediction, transform_to_parameters(problem, z[None]))[0]
            )
    return true_values


def _simulate_measurements(
    problem: InverseProblem, z: Floats, reference: ReferenceSolution, noise_seed: int
) -> InverseProblem:
    """Return `problem` with its measurements replaced by the outputs of `reference` plus noise.

    The tables, which `reference` took as exact, get their noise too.
    """
    likelihood = create_plug_in_target(reference.forward).likelihood
    generator = np.random.default_rng(noise_seed)
    measurements = likelihood.simulate_measurements(
        transform_to_parameters(problem, z[None]), reference.outputs[None], generator
    )[0]
    data_blocks = tuple(
        block.with_measurements(measurements[rows])
        for block, rows in zip(problem.data_blocks, get_block_slices(problem), strict=True)
    )
    problem = replace(problem, data_blocks=data_blocks)
    return add_table_noise(problem, generator) if problem.noisy_tables else problem


def _compute_verified_fit(problem: InverseProblem, scan: PriorScan | None) -> InferenceResult:
    """Raise `_UnresolvedFitError` if the fit fails or is not verified."""
    try:
        fit = run_inference(problem, scan)
        # Predictions are lazy, and raise if they are not finite.
        _ = fit.predictions
    except TRIAL_ERRORS as error:
        raise _UnresolvedFitError(f"The fit failed: {error}.") from error
    if not is_verified(fit.warnings):
        messages = [warning.message for warning in fit.warnings if warning.code == WarningCode.UNRESOLVED]
        raise _UnresolvedFitError(" ".join(messages))
    return fit


def _reweight_to_plug_in(fit: InferenceResult) -> _WeightedPosterior | None:
    """Return the plug-in posterior by importance sampling from the marginal one, or None if the weights are uneven.

    The weights are even wherever solver error is small against the noise.
    """
    log_weights = np.full(len(fit.z), np.nan)
    predictions = np.empty_like(fit.solved_predictions)
    for branch, forward_map in fit.forward_maps.items():
        rows = np.flatnonzero(fit.branch_indices == branch)
        if not len(rows):
            continue
        z = fit.z[rows]
        target = fit.targets[branch]
        distinct_z, inverse_indices = np.unique(z, axis=0, return_inverse=True)
        outputs = forward_map(distinct_z)[inverse_indices.ravel()]
        log_weights[rows] = create_plug_in_target(target.forward).compute_log_density(
            z, outputs
        ) - target.compute_log_density(z, outputs)
        predictions[rows] = outputs[:, target.likelihood.measurement_count :]
    if not np.isfinite(log_weights).all():
        return None
    weights = special.softmax(log_weights)
    effective_size = 1 / (weights @ weights)
    if effective_size < _MIN_RELATIVE_ESS * len(weights):
        return None
    return _WeightedPosterior(replace(fit, solved_predictions=predictions), weights)


def _refit_with_plug_in(problem: InverseProblem, scan: PriorScan | None) -> _WeightedPosterior | None:
    try:
        fit = _compute_verified_fit(_override_sampler_settings(problem, likelihood=PLUG_IN), scan)
    except _UnresolvedFitError:
        return None
    return _WeightedPosterior(fit)


def _rank_true_values(
    true_values: Values, posterior: _WeightedPosterior, generator: np.random.Generator
) -> dict[str, RankStatistic]:
    draws = posterior.fit.parameters | posterior.fit.predictions
    return {
        name: RankStatistic.from_draws(true_value, draws[name], posterior.weights, generator)
        for name, true_value in true_values.items()
    }


def describe_solver(solvers: Sequence[AbstractSolver]) -> str:
    return f"{solvers[0].description['engine']} engine, {max(len(solver.points) for solver in solvers)} points"
