"""Inference from end to end."""

from collections.abc import Callable
from dataclasses import replace

from probpde.errors import InputError, ResultWarning, SolveError, WarningCode
from probpde.inference.branches.averaging import average_over_branches
from probpde.inference.branches.pseudo_marginal import infer_by_latent_split
from probpde.inference.branches.screening import BranchScreening, select_plausible_branches
from probpde.inference.density.noise_covariance import is_noise_estimated
from probpde.inference.diagnostics.gross_misfit import check_gross_misfit
from probpde.inference.diagnostics.linearised_fit import LinearisedFit
from probpde.inference.diagnostics.residual_tests import iterate_poor_fit_warnings
from probpde.inference.diagnostics.sensor_consistency import compare_sensor_fits
from probpde.inference.error_model.description import describe_selection, iterate_correlation_warnings
from probpde.inference.error_model.relinearisation import restore_stated_errors, select_errors_near
from probpde.inference.fit.base import AbstractFit
from probpde.inference.fit.functions import FunctionFit
from probpde.inference.fit.parameters import ParameterFit
from probpde.inference.forward.forward_model import ForwardModel
from probpde.inference.refinement.coarse_solvers import create_coarse_forward
from probpde.inference.refinement.prior_search import search_prior
from probpde.inference.result import InferenceResult
from probpde.inference.tables.refit import fit_with_table_noise
from probpde.model.problem import InverseProblem
from probpde.parallel.progress import ProgressCallback

type Refit = Callable[[InverseProblem], InferenceResult]
"""Continues a fit, for a problem that differs only in the measurements' errors."""

_MAX_REFIT_COUNT = 2


def infer(
    problem: InverseProblem,
    progress: ProgressCallback,
    *,
    with_residual_tests: bool = True,
    coarse_forward: ForwardModel | None = None,
) -> InferenceResult:
    """Fit `problem`, fit it again with any errors that its residuals show, and test the remaining residuals.

    Args:
        problem: It needs unknowns and measurements. If it has an `error_structure`, no other is selected.
        progress: Receives a message for each stage.
        with_residual_tests: If false, what serves only for comparison or for the warning `poor-fit` is skipped.
        coarse_forward: Replaces the result of `create_coarse_forward`, which does not depend on the measurements
            unless the equations have branches.
    """
    if not (problem.priors or problem.functions):
        raise InputError("parameters: there is nothing to estimate; give each unknown a prior, or use `solve`")
    if not problem.data_blocks:
        raise InputError("data: there are no measurements; add a [[data]] block, or use `solve`")
    if problem.has_branches and len(problem.experiments) == 1 and not problem.functions:
        result, refit = _fit_all_branches(problem, progress)
    else:
        result, refit = _fit_one_branch(problem, coarse_forward, progress)
    result = fit_with_table_noise(result, refit, progress)
    if not problem.error_structure:
        result = _mark_gross_misfit(result, _fit_selected_errors(result, refit, progress))
    if with_residual_tests:
        result = _add_residual_warnings(_add_independent_fit(problem, result, refit, progress), progress)
    solve_count = result.best_fit[0].forward.statistics.solve_count
    if result.independent_noise_result and problem.functions:
        # Each fit of unknown functions starts afresh, with its own count.
        solve_count += result.independent_noise_result.solve_count
    return replace(result, solve_count=solve_count)


def _fit_one_branch(
    problem: InverseProblem, coarse: ForwardModel | None, progress: ProgressCallback
) -> tuple[InferenceResult, Refit]:
    progress("Searching for the best fit")
    warnings: list[ResultWarning] = []
    fit: AbstractFit
    if problem.functions:
        fit = FunctionFit(problem, progress)
    else:
        if coarse is None:
            coarse, warnings = create_coarse_forward(problem, progress, select_branches=select_plausible_branches)
        fit = ParameterFit(*search_prior(coarse), progress)

    def compute_posterior(fit: AbstractFit) -> InferenceResult:
        result = fit.compute_posterior()
        return replace(result, warnings=[*warnings, *result.warnings])

    return compute_posterior(fit), lambda other: compute_posterior(fit.with_errors(other))


def _fit_all_branches(problem: InverseProblem, progress: ProgressCallback) -> tuple[InferenceResult, Refit]:
    screening = BranchScreening(problem, progress)
    fits: dict[int, ParameterFit] = {}

    def compute_posterior(screening: BranchScreening) -> InferenceResult:
        if problem.systems[0].monotone_split:
            return infer_by_latent_split(screening, progress)
        return average_over_branches(screening, fits, progress)

    return compute_posterior(screening), lambda other: compute_posterior(screening.with_errors(other))


def _fit_selected_errors(stated_result: InferenceResult, refit: Refit, progress: ProgressCallback) -> InferenceResult:
    """Return the fit under the errors that the residuals show, or `stated_result` if they show none."""
    problem = stated_result.problem
    result = stated_result
    for _ in range(_MAX_REFIT_COUNT):
        local = select_errors_near(problem, *result.best_fit, result.fields)
        if local is None:
            break
        progress("Fitting again, with the errors that the residuals show")
        result = replace(refit(local.selection.problem), error_model=describe_selection(local.selection))
        # The second fit may have found a better mode, or have refined away an error of the solver.
        if local.holds_at(problem, *result.best_fit):
            break
    if result.error_model is None:
        return stated_result
    warnings = [*result.warnings, *iterate_correlation_warnings(result.error_model)]
    # Wider errors can hide a conflict with the prior, which may be what caused them.
    if result.error_model.is_correlated and not _list_prior_edge_warnings(result):
        warnings += _list_prior_edge_warnings(stated_result)
    independent_result = stated_result.independent_noise_result or stated_result
    return replace(result, independent_noise_result=independent_result, warnings=warnings)


def _list_prior_edge_warnings(result: InferenceResult) -> list[ResultWarning]:
    return [warning for warning in result.warnings if warning.code == WarningCode.PRIOR_EDGE]


def _mark_gross_misfit(stated_result: InferenceResult, result: InferenceResult) -> InferenceResult:
    """Return `result`, or `stated_result` marked as unverified if the selected errors do not explain its misfit."""
    problem = stated_result.problem
    if is_noise_estimated(problem).all():
        return result
    fit = LinearisedFit.with_normal_noise(*result.best_fit)
    stated_fit = fit
    if result.error_model:
        stated_fit = LinearisedFit.with_normal_noise(*restore_stated_errors(problem, *result.best_fit))
    warning = check_gross_misfit(stated_fit, fit, is_at_prior_edge=bool(_list_prior_edge_warnings(result)))
    if warning is None:
        return result
    return replace(stated_result, warnings=[*stated_result.warnings, warning])


def _add_independent_fit(
    problem: InverseProblem, result: InferenceResult, refit: Refit, progress: ProgressCallback
) -> InferenceResult:
    """Attach the fit with independent Gaussian noise, if `problem` states another kind and that fit succeeds."""
    blocks = problem.data_blocks
    if not any(block.degrees_of_freedom or block.correlation or block.covariance is not None for block in blocks):
        return result
    progress("Fitting with independent Gaussian noise, for comparison")
    blocks = tuple(replace(block, degrees_of_freedom=None, correlation=None, covariance=None) for block in blocks)
    try:
        return replace(result, independent_noise_result=refit(replace(problem, data_blocks=blocks)))
    except SolveError:
        return replace(result, independent_noise_result=None)


def _add_residual_warnings(result: InferenceResult, progress: ProgressCallback) -> InferenceResult:
    progress("Examining the residuals")
    target, mode = result.best_fit
    fit = LinearisedFit.from_mode(target, mode)
    modelled_types = result.error_model.deviating_group_types if result.error_model else set()
    disagreement = compare_sensor_fits(fit, target, mode, modelled_types)
    findings = [str(disagreement)] if disagreement and not modelled_types else []
    warnings = [*result.warnings, *iterate_poor_fit_warnings(fit, findings)]
    return replace(result, disagreement=disagreement, warnings=warnings)
