"""A fit of specimens from end to end."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from scipy import special

from probpde.errors import CheckFailure, InputError, ResultWarning, WarningCode, format_names
from probpde.inference.diagnostics.posterior_warnings import (
    iterate_multimodality_warnings,
    iterate_prior_edge_warnings,
    iterate_solver_error_warnings,
)
from probpde.inference.forward.forward_model import get_solved_predictions
from probpde.inference.forward.parameter_space import compute_parameter_values
from probpde.inference.sampling.convergence import MAX_REPORTED_DIAGNOSTIC
from probpde.inference.specimens.chains import SpecimenChains
from probpde.inference.specimens.evidence import estimate_evidence
from probpde.inference.specimens.fit import SpecimenFit
from probpde.inference.specimens.log_likelihood import SpecimenLogLikelihood
from probpde.inference.specimens.model import SpecimenModel
from probpde.inference.specimens.residuals import iterate_misfit_warnings
from probpde.inference.specimens.result import Estimate, MeasurementDraws, SpecimenResult
from probpde.inference.specimens.sensitivity import Sensitivities, compute_predictions
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, split_into_slices
from probpde.parallel.progress import ProgressCallback

# The draws for which the measurements are simulated: as many as fit in this many entries, within these limits.
_MAX_MEASUREMENT_ENTRIES = 2_000_000
_MEASUREMENT_DRAW_RANGE = (20, 1000)
# A direction of the shared parameters is unidentifiable if both the Laplace approximation and the draws leave it this
# much of the prior's variance. A parameter is named if its squared projection on those directions is large enough.
_MIN_UNIDENTIFIABLE_VARIANCE = 0.9
_MIN_UNIDENTIFIABLE_PROJECTION = 1e-2
# A specimen conflicts with its prior if any of them would be that far out with only this probability, or if most of
# them are this many sds towards a finite bound.
_EDGE_PROBABILITY = 2e-4
_MIN_BOUND_Z = 1.8


def infer_specimens(problem: InverseProblem, progress: ProgressCallback) -> SpecimenResult:
    """Fit the template `problem`, with the solver's error in the likelihood."""
    # Proposals in the tails overflow or leave the surrogate's box. They give NaN, and are rejected.
    with np.errstate(all="ignore"):
        fit = SpecimenFit(problem, progress)
        result = _compute_result(fit, problem, progress)
        if not fit.has_noise_defects():
            return result
        fit.extend_noise_model()
        return replace(_compute_result(fit, problem, progress), independent_noise_result=result)


def _compute_result(fit: SpecimenFit, problem: InverseProblem, progress: ProgressCallback) -> SpecimenResult:
    chains, sampling_failure = fit.sample_posterior()
    progress("Estimating the evidence")
    evidence = estimate_evidence(fit.approximation, fit.surrogate, chains, fit.generator)
    sensitivities = Sensitivities(fit.approximation, fit.surrogate)
    fractions = sensitivities.compute_solver_fractions()
    parameters = _estimate_parameters(fit, chains, fractions)
    predictions = _estimate_predictions(fit, chains, fractions)
    measurement_draws = _draw_measurements(fit, chains)
    residuals = fit.compute_residuals()
    model = fit.model
    checks = fit.solver_checks
    warnings = [
        *_iterate_failure_warnings(fit, sampling_failure),
        *_iterate_posterior_warnings(fit, chains, fractions),
        *_iterate_correlation_warnings(problem, model.problem),
        *iterate_misfit_warnings(model.likelihood, residuals),
    ]
    is_outlier = model.likelihood.find_outliers(residuals)
    outlier_indices = model.layout.measurement_indices[is_outlier]
    fields = checks.checks[0].fields
    experiment_index = max(fields, key=lambda index: fields[index].relative_sd)
    return SpecimenResult(
        problem=model.problem,
        parameters=parameters,
        predictions=predictions,
        measurement_draws=measurement_draws,
        noise=model.layout.flatten_rows(sensitivities.noise_sd),
        outlier_scores=dict(sorted(zip(outlier_indices.tolist(), residuals[is_outlier].tolist(), strict=True))),
        log_evidence=evidence.log_evidence,
        log_evidence_error=evidence.log_evidence_error,
        field=fields[experiment_index],
        field_values=compute_parameter_values(checks.forward.problem, checks.checks[0].state),
        experiment_index=experiment_index,
        solver=checks.forward.solvers[problem.experiments[experiment_index].system_index],
        solve_count=checks.forward.statistics.solve_count,
        sampler={
            "method": "mcmc",
            "surrogate": True,
            "r_hat": min(chains.diagnostics.r_hat, MAX_REPORTED_DIAGNOSTIC),
        },
        warnings=warnings,
        likelihood=SpecimenLogLikelihood(model, checks.forward),
    )


def _estimate_parameters(
    fit: SpecimenFit, chains: SpecimenChains, fractions: Mapping[str, Floats]
) -> dict[str, Estimate]:
    model = fit.model
    values = model.compute_values(chains.shared_z, chains.local_z)
    estimates = {
        name: Estimate(values[name][:, 0], ess, fractions[name][0])
        for name, ess in zip(model.shared_priors, chains.shared_ess, strict=True)
        if name in fractions
    }
    for name, ess in zip(model.local_priors, chains.local_ess, strict=True):
        estimates[name] = Estimate(values[name], ess, fractions[name])
    return {name: estimates[name] for name in model.problem.priors if name in estimates}


def _estimate_predictions(
    fit: SpecimenFit, chains: SpecimenChains, fractions: Mapping[str, Floats]
) -> dict[str, Estimate]:
    model = fit.model
    problem = model.problem
    if not problem.predictions:
        return {}
    error_sds = np.sqrt(model.likelihood.error.variance[len(model.layout.representatives) :])
    chunks = []
    for rows in split_into_slices(len(chains.shared_z), model.chunk_size):
        values = model.compute_values(chains.shared_z[rows], chains.local_z[:, rows])
        outputs = np.empty((len(chains.shared_z[rows]), 0, 0))
        if get_solved_predictions(problem):
            outputs = fit.surrogate(values)
            outputs[..., model.layout.width :] += error_sds * fit.generator.standard_normal(
                (len(outputs), 1, len(error_sds))
            )
        # The copy frees the outputs, of which a prediction is a view.
        chunks.append({name: draws.copy() for name, draws in compute_predictions(model, values, outputs).items()})
    effective_counts = chains.local_ess.min(axis=0, initial=chains.shared_ess.min())
    estimates = {}
    for name, prediction in problem.predictions.items():
        draws = np.vstack([chunk[name] for chunk in chunks])
        if not np.isfinite(draws).all():
            raise InputError(f"predict.{name}: {prediction.text} has no finite value for part of the posterior")
        if model.specimens.is_local(name):
            estimates[name] = Estimate(draws, effective_counts, fractions[name])
        else:
            index = model.specimens.prediction_specimens.get(name, 0) % draws.shape[1]
            estimates[name] = Estimate(draws[:, index], np.asarray(chains.shared_ess.min()), fractions[name][index])
    return estimates


def _draw_measurements(fit: SpecimenFit, chains: SpecimenChains) -> MeasurementDraws:
    model = fit.model
    likelihood = model.likelihood
    count = int(np.clip(_MAX_MEASUREMENT_ENTRIES // likelihood.measurements.size, *_MEASUREMENT_DRAW_RANGE))
    indices = np.unique(np.linspace(0, len(chains.shared_z) - 1, count).round().astype(int))
    values = model.compute_values(chains.shared_z[indices], chains.local_z[:, indices])
    outputs = fit.surrogate(values)
    return MeasurementDraws(
        indices,
        model.layout.flatten_rows(likelihood.compute_fitted(values, outputs)),
        model.layout.flatten_rows(likelihood.simulate_measurements(values, outputs, fit.generator)),
        model.layout.flatten_rows(likelihood.compute_row_log_likelihoods(values, outputs)),
    )


def _iterate_failure_warnings(fit: SpecimenFit, sampling_failure: CheckFailure | None) -> Iterator[ResultWarning]:
    checks = fit.solver_checks
    if failure := checks.failure or checks.find_ambiguous_branch():
        message = f"The solution could not be verified with {checks.resolution}: {failure}."
        yield ResultWarning(WarningCode.UNRESOLVED, message)
    if sampling_failure:
        yield ResultWarning(WarningCode.UNRESOLVED, f"The sampling could not be verified: {sampling_failure}.")


def _iterate_posterior_warnings(
    fit: SpecimenFit, chains: SpecimenChains, fractions: Mapping[str, Floats]
) -> Iterator[ResultWarning]:
    model = fit.model
    problem = model.problem
    start = len(model.likelihood.error_names)
    shared_problem = replace(problem, priors=dict(list(model.shared_priors.items())[start:]))
    z = chains.shared_z[:, start:]
    mean_fractions = {name: float(fractions[name].mean()) if name in fractions else 0.0 for name in problem.priors}
    yield from iterate_solver_error_warnings(problem, mean_fractions, fit.solver_checks.resolution)
    yield from iterate_multimodality_warnings(shared_problem, chains.distinct_shared_z[:, start:])
    if fit.has_second_mode.any():
        labels = format_names(model.specimens.labels[index] for index in np.flatnonzero(fit.has_second_mode))
        yield ResultWarning(
            WarningCode.MULTIMODAL,
            f"The posterior of {model.specimens.column} {labels} is multimodal: separate values fit the measurements, "
            "so the mean and sd are poor summaries.",
        )
    factor = fit.approximation.shared_factor[start:]
    variances, directions = np.linalg.eigh(factor @ factor.T)
    is_flat = np.minimum(variances, (z @ directions).var(axis=0)) > _MIN_UNIDENTIFIABLE_VARIANCE
    is_involved = (directions[:, is_flat] ** 2).sum(axis=1) > _MIN_UNIDENTIFIABLE_PROJECTION
    if is_involved.any():
        names = format_names(np.array(list(shared_problem.priors))[is_involved].tolist())
        verb = "separately identify" if is_involved.sum() > is_flat.sum() else "constrain"
        message = f"The measurements do not {verb} {names}: the priors decide. Fix one, or measure more."
        yield ResultWarning(WarningCode.UNIDENTIFIABLE, message)
    yield from iterate_prior_edge_warnings(shared_problem, z)
    yield from _iterate_local_edge_warnings(model, chains.local_z.mean(axis=1))


def _iterate_local_edge_warnings(model: SpecimenModel, mean_z: Floats) -> Iterator[ResultWarning]:
    """`mean_z` has shape (local unknowns, specimens). Of many specimens, some are always in the prior's tails."""
    specimens = model.specimens
    max_z = -special.ndtri(_EDGE_PROBABILITY / len(specimens))
    for (name, prior), z in zip(model.local_priors.items(), mean_z, strict=True):
        is_near_bound = np.isfinite(np.where(z > 0, *prior.support[::-1])) & (np.abs(z) > _MIN_BOUND_Z)
        is_at_edge = (np.abs(z) > max_z) | (is_near_bound & (is_near_bound.mean() > 0.5))
        if is_at_edge.any():
            labels = format_names(specimens.labels[index] for index in np.flatnonzero(is_at_edge))
            yield ResultWarning(
                WarningCode.PRIOR_EDGE,
                f"For {specimens.column} {labels}, {name} is at the edge of its prior, {prior}. Check that prior, and "
                "those measurements.",
            )


def _iterate_correlation_warnings(stated: InverseProblem, fitted: InverseProblem) -> Iterator[ResultWarning]:
    descriptions = {
        f"{block.observation.text} along {fitted.domain.coordinates[block.correlation.axis]}": None
        for block in fitted.data_blocks
        if block.correlation and block.correlation.parameter not in stated.priors
    }
    if descriptions:
        yield ResultWarning(
            WarningCode.CORRELATED_NOISE,
            f"The noise is correlated in {', and in '.join(descriptions)}. The estimates allow for that. A parameter "
            "that is now shared may also differ between the specimens.",
        )
