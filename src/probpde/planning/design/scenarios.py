"""The draws from the prior or the posterior over which a design is averaged."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy import special

from probpde.errors import ResultWarning, SolveError, WarningCode
from probpde.inference.forward.parameter_space import compute_parameter_values
from probpde.inference.result import InferenceResult
from probpde.model.problem import InverseProblem
from probpde.parallel.jobs import Job
from probpde.parallel.progress import ProgressCallback
from probpde.planning.design.alternative_modes import is_multimodal
from probpde.planning.design.design_problem import DesignProblem, get_output_parameters
from probpde.planning.design.linearisation import (
    MIN_SECONDS_PER_SCENARIO,
    RESULT_TYPES,
    LinearisedScenario,
    Scenario,
    ScenarioResult,
    linearise_scenario,
)

# The numbers of draws for selecting the sensors and, held out from those, for validating the selection.
_WIDE_DRAW_COUNTS = (32, 16)
_NARROW_DRAW_COUNTS = (4, 4)
# A posterior is narrow if every sd is below this fraction of the prior's.
_MAX_NARROW_SD = 0.1
_MAX_DRAW_COUNT = 512
# If more of the solves fail or are unverified, the design is unresolved.
_MAX_FAILURE_FRACTION = 0.25


@dataclass
class ScenarioSet:
    draw_counts: tuple[int, int]
    """The target numbers of draws for selection and for validation."""
    scenarios: list[Scenario] = field(default_factory=list)
    linearisations: list[LinearisedScenario] = field(default_factory=list)
    """One for each of `scenarios`."""
    failure_messages: list[str] = field(default_factory=list)
    unsolvable_count: int = 0
    """The number of draws at which the equations have no solution."""

    @property
    def target_count(self) -> int:
        return sum(self.draw_counts)

    @property
    def selection_count(self) -> int:
        """The first scenarios are for selection, and the rest for validation."""
        return len(self.scenarios) * self.draw_counts[0] // self.target_count

    @property
    def attempt_count(self) -> int:
        return len(self.scenarios) + len(self.failure_messages)

    def add_result(self, scenario: Scenario, result: ScenarioResult) -> None:
        if isinstance(result, LinearisedScenario):
            self.scenarios.append(scenario)
            self.linearisations.append(result)
        elif result.has_no_solution:
            self.unsolvable_count += 1
        else:
            self.failure_messages.append(result.message)

    def iterate_warnings(self) -> Iterator[ResultWarning]:
        unverified = [result.verification_failure for result in self.linearisations if result.verification_failure]
        messages = [*self.failure_messages, *unverified]
        if messages:
            is_unresolved = len(messages) > _MAX_FAILURE_FRACTION * self.attempt_count
            yield ResultWarning(
                WarningCode.UNRESOLVED if is_unresolved else WarningCode.UNTESTED,
                f"The solution could not be verified at {len(messages)} of {self.attempt_count} draws ({messages[0]}), "
                "so the design may not suit such parameter values. If they cannot occur, narrow the priors.",
            )


def solve_scenarios(
    design_problem: DesignProblem,
    fit: InferenceResult | None,
    generator: np.random.Generator,
    progress: ProgressCallback,
) -> ScenarioSet:
    """Linearise at draws from the posterior of `fit`, or else the prior. Draws without a solution are replaced."""
    results = ScenarioSet(_NARROW_DRAW_COUNTS if fit and _is_narrow(fit) else _WIDE_DRAW_COUNTS)
    scenarios = _iterate_scenarios(design_problem.problem, fit, generator)
    linearise = partial(linearise_scenario, design_problem)
    job = Job(linearise, "draws", RESULT_TYPES, Scenario.get_checkpoint_key, MIN_SECONDS_PER_SCENARIO)
    while batch := list(itertools.islice(scenarios, results.target_count - results.attempt_count)):
        for result, scenario in zip(job.map(batch), batch, strict=True):
            results.add_result(scenario, result)
            progress(f"Solved at {results.attempt_count} of {results.target_count} draws")
        if not results.scenarios:
            break
    if not results.selection_count:
        if results.failure_messages:
            raise SolveError(results.failure_messages[0])
        raise SolveError("the equations have no solution at almost all draws from the prior")
    return results


def _is_narrow(fit: InferenceResult) -> bool:
    if np.ptp(fit.branch_indices) or is_multimodal(fit):
        return False
    output_names = get_output_parameters(fit.problem)
    sds = [sd for name, sd in zip(fit.problem.priors, fit.z.std(axis=0), strict=True) if name in output_names]
    return bool(max(sds, default=0) < _MAX_NARROW_SD)


def _iterate_scenarios(
    problem: InverseProblem, fit: InferenceResult | None, generator: np.random.Generator
) -> Iterator[Scenario]:
    """Parameters that `fit` lacks come from a Sobol sequence, which covers the prior better than a few random draws."""
    from scipy.stats import qmc

    unit_points = qmc.Sobol(len(problem.priors), rng=generator).random(_MAX_DRAW_COUNT)
    prior_draws = special.ndtri(unit_points.clip(1e-4, 1 - 1e-4))
    if fit is None:
        yield from itertools.starmap(Scenario, enumerate(prior_draws))
        return
    draw_indices = generator.permutation(len(fit.z)).tolist()
    for draw_index, z in zip(draw_indices, prior_draws, strict=False):
        z[: fit.z.shape[1]] = fit.z[draw_index]
        solvers = fit.targets[fit.branch_indices[draw_index]].forward.solvers
        values = compute_parameter_values(problem, z)
        try:
            branch_guesses = [
                solver.solve(values).detached_mean if system.has_branches else None
                for system, solver in zip(problem.systems, solvers, strict=True)
            ]
        except SolveError:
            # The sampler has already assessed the effect of failed solves.
            continue
        yield Scenario(draw_index, z, branch_guesses)
