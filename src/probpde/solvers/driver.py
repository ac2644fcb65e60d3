"""A forward solve as the user requests it: to the tolerance or with fixed points, on every branch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probpde.errors import (
    CheckFailure,
    FailureCode,
    InputError,
    ResultWarning,
    SolveError,
    SpuriousSolutionError,
    UndefinedError,
    WarningCode,
)
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Values, compute_rms
from probpde.numerics.functionals import Functionals, Mean
from probpde.parallel.progress import ProgressCallback
from probpde.solvers.protocols import AbstractSolver
from probpde.solvers.selection import EngineSelector
from probpde.solvers.solution_search import MAX_BRANCHES, SolutionSearch
from probpde.solvers.verification import CheckedField

# Two branches have converged to one solution if they differ by at most this multiple of the sum of their sds.
_MAX_DUPLICATE_DISCREPANCY = 3


@dataclass(frozen=True)
class BranchSolution:
    """The solution on one branch."""

    solver: AbstractSolver
    field: CheckedField
    level_count: int
    """How many refinement levels were solved."""
    failure: CheckFailure | None
    """The field's failure, or else that of the tolerance."""


def solve_system(
    pde_system: PdeSystem, values: Values, progress: ProgressCallback
) -> tuple[list[BranchSolution], list[ResultWarning]]:
    """Return the distinct solutions at `values`, and the warnings about them.

    Raises:
        SolveError: If no solution is found.
    """
    if not pde_system.has_branches:
        solutions = [_solve_branch(pde_system, values, progress, None)]
        return solutions, _list_failure_warnings(solutions)
    progress("Searching for solutions")
    search = SolutionSearch(pde_system)
    solutions = []
    warnings = []
    for branch in search.find_new_branches(values):
        try:
            solution = _solve_branch(pde_system, values, progress, branch.solve(values).detached_mean)
        except SolveError as error:
            # A solution that vanishes on finer points is spurious. One that the user's fixed points lack is not.
            if pde_system.has_fixed_points or not isinstance(error, SpuriousSolutionError):
                warnings.append(ResultWarning(WarningCode.UNRESOLVED, f"A solution could not be verified: {error}."))
            search.failure = str(error)
            continue
        if not any(_are_duplicates(solution, other, len(pde_system.variables)) for other in solutions):
            solutions.append(solution)
    if not solutions:
        raise SolveError(f"{search.failure}. There may be none for these values; if there is, a [guess] may reach it")
    if len(solutions) > 1:
        warnings.append(_build_multiplicity_warning(len(solutions), is_truncated=search.is_truncated))
    return solutions, [*_list_failure_warnings(solutions), *warnings]


def _solve_branch(
    pde_system: PdeSystem, values: Values, progress: ProgressCallback, start: Mean | None
) -> BranchSolution:
    selector = EngineSelector(pde_system, values, progress, start=start)
    tolerance = pde_system.solver_settings.tolerance
    try:
        level = (
            selector.solve_with_fixed_points()
            if pde_system.has_fixed_points
            else selector.refine_to_tolerance(tolerance)
        )
    except UndefinedError as error:
        raise InputError(str(error)) from None
    failure = level.field.failure
    if not (failure or pde_system.has_fixed_points or level.meets_tolerance(tolerance)):
        relative_sd = level.field.relative_sd
        if selector.solve_error and len(selector.engines) == 1:
            failure = CheckFailure(
                FailureCode.SOLVE_FAILED,
                f"the relative sd is {relative_sd:.1e}, and on finer points {selector.solve_error}",
            )
        else:
            advice = "raise `tolerance` or `max_points` in [solver]"
            if (geometry_error := level.field.geometry_error) > max(tolerance, relative_sd / 2):
                advice = f"the approximation of curved surfaces causes {geometry_error:.1e}, so raise `tolerance`"
            failure = CheckFailure(
                FailureCode.TOLERANCE_NOT_MET,
                f"at the limit of refinement the relative sd is {relative_sd:.1e}, "
                f"and the tolerance is {tolerance:g}; {advice}",
            )
    return BranchSolution(level.solver, level.field, level.level_count, failure)


def _are_duplicates(first: BranchSolution, second: BranchSolution, variable_count: int) -> bool:
    """Whether two verified solutions agree within their sds."""
    if first.failure or second.failure:
        return False
    points = first.solver.sample_probe_points()[0][::3]
    functionals = Functionals.from_blocks([Functionals.from_points(points, index) for index in range(variable_count)])
    differences = (first.field.evaluate_mean(functionals) - second.field.evaluate_mean(functionals)).reshape(
        variable_count, -1
    )
    field_sds = np.maximum(first.field.field_sds, second.field.field_sds)
    limits = _MAX_DUPLICATE_DISCREPANCY * (first.field.relative_sd + second.field.relative_sd) * field_sds
    return all(compute_rms(difference) <= limit for difference, limit in zip(differences, limits, strict=True))


def _build_multiplicity_warning(solution_count: int, *, is_truncated: bool) -> ResultWarning:
    count_text = f"{solution_count} solutions"
    if is_truncated:
        count_text = f"more than {MAX_BRANCHES} solutions, of which {solution_count} are given"
    return ResultWarning(
        WarningCode.SEVERAL_SOLUTIONS,
        f'The equations have {count_text}. To select one, give a [guess] near it and set branches = "first".',
    )


def _list_failure_warnings(solutions: Sequence[BranchSolution]) -> list[ResultWarning]:
    warnings = []
    for index, solution in enumerate(solutions):
        if solution.failure:
            subject = f"Solution {index}" if len(solutions) > 1 else "The solution"
            warnings.append(
                ResultWarning(WarningCode.UNRESOLVED, f"{subject} could not be verified: {solution.failure}.")
            )
    return warnings
