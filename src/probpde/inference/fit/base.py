"""The fit of one solution of the equations. Subclasses supply the representation of the posterior."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from probpde.errors import CheckFailure, ResultWarning, WarningCode
from probpde.inference.density.noise_covariance import compute_noise_sd
from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.diagnostics.posterior_warnings import iterate_posterior_warnings, iterate_solver_error_warnings
from probpde.inference.forward.forward_model import ForwardModel
from probpde.inference.forward.parameter_space import transform_to_parameters
from probpde.inference.function_draws import FunctionDraws
from probpde.inference.optimisation.modes import AbstractMode
from probpde.inference.refinement.error_budget import SolverCheck
from probpde.inference.refinement.solver_hierarchy import SolverHierarchy
from probpde.inference.result import InferenceResult
from probpde.inference.sampling.result import SamplingResult
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats
from probpde.parallel.progress import ProgressCallback


@dataclass(frozen=True)
class DrawSummary:
    """What a subclass derives from the final sample."""

    target: PosteriorDensity
    """The density that was sampled."""
    modes: Sequence[AbstractMode]
    """Its significant modes, sorted by decreasing mass."""
    marginal_target: PosteriorDensity
    predictions: Floats
    """Shape (draws, predictions that need the solution)."""
    fitted: Floats
    """Noise-free measurements, for evenly spaced draws."""
    error_fractions: dict[str, float]
    functions: Mapping[str, FunctionDraws] = field(default_factory=dict)
    warnings: Sequence[ResultWarning] = ()


class AbstractFit(ABC):
    hierarchy: SolverHierarchy
    checks: list[SolverCheck]
    """The first is at the main mode."""

    def __init__(self, progress: ProgressCallback) -> None:
        self.progress = progress
        self.search_failure: CheckFailure | None = None

    @property
    def forward(self) -> ForwardModel:
        return self.hierarchy.forward

    @property
    def problem(self) -> InverseProblem:
        return self.forward.problem

    @property
    @abstractmethod
    def main_mode(self) -> AbstractMode: ...

    @property
    def noise(self) -> Floats:
        """Each measurement's noise sd at the main mode."""
        linearisation = self.main_mode.linearisation
        return compute_noise_sd(
            self.problem, transform_to_parameters(self.problem, linearisation.state[None]), linearisation.outputs[None]
        )[0]

    @property
    def worst_check(self) -> SolverCheck:
        return max(self.checks, key=lambda check: (check.failure is not None, check.relative_sd))

    @property
    def resolution(self) -> str:
        """For messages."""
        return max(self.forward.solvers, key=lambda solver: len(solver.points)).resolution

    def compute_posterior(self) -> InferenceResult:
        """Refine until the solver's error is within its budget, at the modes and then at the draws."""
        while True:
            while self._refine_if_needed(None):
                pass
            if self._repeat_search():
                continue
            sample = self._draw_sample()
            if not self._check_draws(sample) or self._refine_if_needed(sample):
                continue
            # With no finer level, an error that is larger at the draws than at the modes has to widen them.
            if self._is_sample_outdated(sample):
                sample = self._redraw_sample()
            return self._build_result(sample)

    @abstractmethod
    def with_errors(self, problem: InverseProblem) -> AbstractFit:
        """Return a fit of `problem`, which differs from this one's only in the measurements' errors."""

    @abstractmethod
    def _refine_if_needed(self, sample: SamplingResult | None) -> bool:
        """Refine once if the checks demand it and it can. `sample` is given if refining would discard it."""

    def _repeat_search(self) -> bool:
        """Return whether a new search under the refined solver changed the modes."""
        return False

    @abstractmethod
    def _draw_sample(self) -> SamplingResult: ...

    def _redraw_sample(self) -> SamplingResult:
        return self._draw_sample()

    @abstractmethod
    def _check_draws(self, sample: SamplingResult) -> bool:
        """Add checks at a few draws. Return False if that changed the solvers, which invalidates `sample`."""

    @abstractmethod
    def _is_sample_outdated(self, sample: SamplingResult) -> bool:
        """Return whether the checks at the draws changed the solver's error enough to change the posterior."""

    @abstractmethod
    def _summarise_draws(self, sample: SamplingResult) -> DrawSummary: ...

    def _build_result(self, sample: SamplingResult) -> InferenceResult:
        problem = self.problem
        summary = self._summarise_draws(sample)
        z = sample.states[:, : len(problem.priors)]
        sampled_mode = summary.modes[0].linearisation
        warnings = [
            *self._iterate_failure_warnings(sample),
            *summary.warnings,
            *iterate_solver_error_warnings(problem, summary.error_fractions, self.resolution),
            *iterate_posterior_warnings(summary.target, summary.modes, z),
        ]
        return InferenceResult(
            problem=problem,
            targets=[summary.target],
            z=z,
            solved_predictions=summary.predictions,
            branch_indices=np.zeros(len(z), dtype=int),
            branch_probabilities=[1.0],
            log_evidence=sample.log_evidence,
            log_evidence_error=sample.log_evidence_error,
            effective_counts=sample.effective_counts,
            error_fractions=summary.error_fractions,
            fitted=summary.fitted,
            noise=summary.target.compute_noise_sd(sampled_mode.state, sampled_mode.outputs),
            fields=self.checks[0].fields,
            solvers=self.forward.solvers,
            sampler=sample.description,
            solve_count=self.forward.statistics.solve_count,
            warnings=warnings,
            forward_maps={0: sample.forward_map} if sample.forward_map else {},
            sampled_outputs=sample.outputs,
            best_fit=(summary.marginal_target, self.main_mode),
            functions=summary.functions,
        )

    def _iterate_failure_warnings(self, sample: SamplingResult) -> Iterator[ResultWarning]:
        solver_failure = next((check.failure for check in self.checks if check.failure), self.hierarchy.failure)
        if solver_failure:
            message = f"The solution could not be verified with {self.resolution}: {solver_failure}."
            yield ResultWarning(WarningCode.UNRESOLVED, message)
        if sampling_failure := sample.failure or self.search_failure:
            yield ResultWarning(WarningCode.UNRESOLVED, f"The sampling could not be verified: {sampling_failure}.")
