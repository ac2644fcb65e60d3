"""Coarse solvers for the mode search, accurate to a few per cent near the median of the prior."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from probpde.errors import ResultWarning, SolveError, WarningCode
from probpde.inference.forward.forward_model import ForwardModel, SolveStatistics
from probpde.inference.forward.parameter_space import compute_parameter_values, get_state_size, transform_state
from probpde.inference.optimisation.subdivision import MAX_DIMENSION
from probpde.model.problem import InverseProblem
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values, compute_rms
from probpde.numerics.functionals import Functionals
from probpde.parallel.progress import ProgressCallback
from probpde.solvers.protocols import AbstractSolver
from probpde.solvers.selection import EngineSelector
from probpde.solvers.solution_search import SolutionSearch

# In prior sds: the 1% and 99% quantiles.
_TAIL_QUANTILE = 2.3
# In prior sds. The median is often special (a source of zero), and may be outside what the equations allow.
_TRIAL_QUANTILES = (0.1, 0.7, -0.7, 1.5, -1.5)
# In prior sds, for each further trial. Equal parameters are special too, as in a division by their difference.
_TRIAL_OFFSET = 0.05
# An error of this fraction of the misfit cannot make a fit look like a misfit.
_MISFIT_FRACTION = 0.15
# Relative to the largest field: the absolute tolerance. The relative error of a zero field is 1 on any nodes.
_ZERO_FIELD_TOLERANCE = 1e-3
# A scan takes a hundred solves or more, so a stiff corner of the prior must not make each of them expensive.
_MAX_SEARCH_POINTS = 800


def create_coarse_forward(
    problem: InverseProblem,
    progress: ProgressCallback,
    *,
    state: Floats | None = None,
    select_branches: Callable[[InverseProblem, ProgressCallback], Sequence[AbstractSolver]] | None = None,
) -> tuple[ForwardModel, list[ResultWarning]]:
    """Return the forward model for the mode search, and a warning for each system whose branch is ambiguous.

    Args:
        problem: It gives the systems, and the measurements that select among branches.
        progress: Receives a message for each level.
        state: It gives the unknown functions for which the points are placed.
        select_branches: Returns the branches that may fit one experiment's measurements, best first.
    """
    solvers = []
    warnings = []
    for index, system in enumerate(problem.systems):
        name = next(experiment.name for experiment in problem.experiments if experiment.system_index == index)
        experiment = problem.select_experiment(name)
        if system.has_branches and select_branches and experiment.data_blocks:
            solver, *alternatives = select_branches(experiment, progress)
        else:
            solver, *alternatives = _create_coarse_solvers(problem, system, state, progress)
        solvers.append(solver.without_continuation() if problem.functions else solver)
        if alternatives:
            warnings.append(ResultWarning(WarningCode.UNRESOLVED, _describe_ambiguous_branch(problem, name)))
    return ForwardModel(problem, solvers, SolveStatistics()), list(dict.fromkeys(warnings))


def _describe_ambiguous_branch(problem: InverseProblem, experiment_name: str) -> str:
    if problem.functions:
        return (
            "The equations have several solutions, and with an unknown function only one can be followed. "
            'Give a [guess] near the one that was measured, and set branches = "first".'
        )
    return (
        f"The equations of experiment {experiment_name} have several solutions, and its data do not determine which "
        'was measured. Give a [guess] near it, and set branches = "first".'
    )


def refine_across_prior(forward: ForwardModel) -> ForwardModel:
    """Return `forward`, refined until it can tell a fit from a misfit in the tails of one or two parameters' priors.

    The solvers were created for the median of the prior. A wavenumber six times as large may need many more points.
    """
    problem = forward.problem
    axes = forward.solver_parameter_indices
    if not 0 < len(axes) <= MAX_DIMENSION or problem.has_fixed_points or problem.has_branches:
        return forward
    for signs in itertools.product((-1, 1), repeat=len(axes)):
        z = np.full(len(problem.priors), 0.1)
        z[axes] = _TAIL_QUANTILE * np.array(signs)
        for solvers in iterate_until_adequate(forward, compute_parameter_values(problem, z), _MAX_SEARCH_POINTS):
            forward = forward.with_solvers(solvers)
    return forward


def iterate_until_adequate(
    forward: ForwardModel, values: Values, max_points: float
) -> Iterator[Sequence[AbstractSolver]]:
    """Yield successively finer solvers, until their error at `values` is small beside the misfit there.

    It also ends at about `max_points`, and if a solve fails.
    """
    with contextlib.suppress(SolveError):
        while 2 * forward.point_count < max_points and not _is_adequate(forward, values):
            finer_solvers = forward.create_finer_solvers(values)
            if finer_solvers is None:
                return
            yield finer_solvers
            forward = forward.with_solvers(finer_solvers)


@np.errstate(all="ignore")
def _is_adequate(forward: ForwardModel, values: Values) -> bool:
    problem = forward.problem
    forward.statistics.solve_count += 2
    for experiment, (system_index, inputs) in forward.build_solver_inputs(values).items():
        solver = forward.solvers[system_index]
        mean = solver.solve(inputs).evaluate_mean
        correction = solver.run_finer_solve(inputs).correction
        if not problem.time:
            # Too few points damp a standing wave to nothing at the sensors on both levels, but not elsewhere.
            points, weights = solver.sample_probe_points()
            probes = [
                Functionals.from_points(points, field) for field in range(len(problem.systems[system_index].fields))
            ]
            sizes = np.sqrt([weights @ mean(probe) ** 2 for probe in probes])
            errors = np.sqrt([weights @ correction(probe) ** 2 for probe in probes])
            if np.any(errors > _MISFIT_FRACTION * sizes + _ZERO_FIELD_TOLERANCE * sizes.max()):
                return False
        for block in problem.data_blocks:
            if block.observation.experiment != experiment:
                continue
            outputs, functionals = block.observation.evaluate(values, mean)
            max_error = _MISFIT_FRACTION * (compute_rms(outputs - block.values) + _MISFIT_FRACTION * block.values.std())
            if compute_rms(correction(functionals)) > max_error:
                return False
    return True


def _create_coarse_solvers(
    problem: InverseProblem, system: PdeSystem, state: Floats | None, progress: ProgressCallback
) -> Sequence[AbstractSolver]:
    """Return a solver for each solution at the first trial state that has any."""
    state = np.zeros(get_state_size(problem)) if state is None else state.copy()
    for trial_index, z in enumerate(_TRIAL_QUANTILES):
        state[: len(problem.priors)] = z + trial_index * _TRIAL_OFFSET * np.linspace(0, 1, len(problem.priors))
        values = {**transform_state(problem, state), **system.mixed_indicators}
        try:
            if not system.has_branches:
                return [EngineSelector(system, values, progress, for_inference=True).create_coarse_solver()]
            solution_search = SolutionSearch(system)
            if branches := solution_search.find_new_branches(values):
                return branches
            error = SolveError(f"{solution_search.failure}, for any of the values that were tried across the prior")
        except SolveError as solve_error:
            error = solve_error
        # A function closer to its mean is more likely to be solvable.
        state *= 0.3
    raise error
