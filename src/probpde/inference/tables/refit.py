"""The second fit of a problem with noisy tables."""

from collections.abc import Callable
from dataclasses import replace

from probpde.errors import InputError, ResultWarning, SolveError, WarningCode, format_names
from probpde.inference.result import InferenceResult
from probpde.inference.tables.propagation import propagate_table_noise
from probpde.model.problem import InverseProblem
from probpde.parallel.progress import ProgressCallback

_MAX_LINEARISATION_COUNT = 3


def fit_with_table_noise(
    exact_result: InferenceResult, refit: Callable[[InverseProblem], InferenceResult], progress: ProgressCallback
) -> InferenceResult:
    """Return the fit that allows for the noise in the tables, with `exact_result` attached if that differs.

    Args:
        exact_result: The fit that takes the tables as exact.
        refit: Continues that fit for a problem with other errors.
        progress: Receives a message for each stage.
    """
    problem = exact_result.problem
    if not problem.noisy_tables or problem.table_error:
        return exact_result
    result = exact_result
    for _ in range(_MAX_LINEARISATION_COUNT):
        progress("Propagating the noise of the tables")
        target, mode = result.best_fit
        try:
            propagation = propagate_table_noise(target, mode)
        except (SolveError, InputError) as error:
            return replace(result, warnings=[*result.warnings, _describe_failure(problem, str(error))])
        if propagation is None:
            break
        progress("Fitting again, with the noise of the tables")
        result = replace(refit(replace(problem, table_error=propagation.error)), independent_noise_result=exact_result)
        if not propagation.is_outdated(result.best_fit[1].state):
            break
    return result


def _describe_failure(problem: InverseProblem, cause: str) -> ResultWarning:
    """Noise that the user did not state may well be negligible, so it leaves the result verified."""
    tables = problem.noisy_tables
    code = WarningCode.POOR_FIT if all(table.is_estimated for table in tables) else WarningCode.UNRESOLVED
    names = format_names(dict.fromkeys(table.name for table in tables))
    return ResultWarning(
        code,
        f"The noise in the tables ({names}) could not be propagated: {cause}. The credible intervals may be too "
        "narrow; set noise = 0 to take a table as exact.",
    )
