"""The fit with unknown functions. The posterior has one mode, and the truncation is refined with the solvers."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from probpde.errors import InputError, ResultWarning, WarningCode, format_names
from probpde.inference.density.laplace import LaplaceApproximation
from probpde.inference.density.likelihood import create_likelihood
from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.fit.base import AbstractFit, DrawSummary
from probpde.inference.forward.forward_model import get_solved_predictions
from probpde.inference.forward.jacobians import Differentiator
from probpde.inference.forward.parameter_space import (
    Truncation,
    get_state_size,
    transform_state,
    transform_to_parameters,
)
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.function_draws import FunctionDraws
from probpde.inference.functions.mode_search import search_function_modes
from probpde.inference.functions.modes import FunctionMode, build_laplace, find_function_mode
from probpde.inference.functions.pcn import FunctionSampler
from probpde.inference.functions.truncation_error import TruncatedTerms, compute_linearised_variances, sum_errors
from probpde.inference.random_streams import RandomStream, create_generator
from probpde.inference.refinement.coarse_solvers import create_coarse_forward
from probpde.inference.refinement.error_budget import (
    MAX_ERROR_FRACTION,
    MAX_NOISE_RATIO,
    SolverCheck,
    compute_budget_ratio,
    compute_error_fractions,
    compute_relative_noise,
    is_far_below_tolerance,
    is_waivable,
)
from probpde.inference.refinement.solver_hierarchy import SolverHierarchy
from probpde.inference.result import FITTED_DRAW_COUNT
from probpde.inference.sampling.result import SamplingResult
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, compute_rms
from probpde.parallel.progress import ProgressCallback
from probpde.solvers.selection import prefer_adjoint_engine

_CHECKED_DRAW_COUNT = 2
_MAX_DRAW_COUNT = 20_000
# After sampling, an error may be this many times its budget before the sample is discarded.
_TOLERANCE_FACTOR_AFTER_SAMPLING = 3.0
# A function absorbs much of the solver's error, so the first level may be coarser than for numbers alone.
_INITIAL_TOLERANCE_FACTOR = 3.0
# As a fraction of the prior's sd: the posterior sd above which a noise parameter is unidentifiable.
_MAX_NOISE_SD = 0.55
# As a fraction of the error budget: an error below this is not worth refining.
_NEGLIGIBLE_BUDGET_RATIO = 0.3
# The waiver goes by the error budget, which allows far more than a bound on the misfit, so the sd is limited more.
_MAX_WAIVED_SD = 0.1
# Of a quantity's variance. Above this the estimate of the truncation error is itself unreliable.
_MAX_TRUNCATION_FRACTION = 0.3
# The effective number of directions below which the measurements say nothing of a function.
_MIN_INFORMED_DIRECTIONS = 0.05
# Of a prediction's variance. With more solver error than this it depends on no unknown.
_MIN_PURE_ERROR_FRACTION = 0.999
_TRUNCATION_GROWTH = 1.6
_MULTIMODAL_WARNINGS = [
    ResultWarning(
        WarningCode.MULTIMODAL,
        "Functions that are far apart fit the measurements, and there may be more than were found. "
        "Measure more, or rule some out through the prior's mean or a form such as exp(f).",
    ),
    ResultWarning(WarningCode.UNRESOLVED, "Only one of the functions that fit was sampled."),
]


class FunctionFit(AbstractFit):
    def __init__(self, problem: InverseProblem, progress: ProgressCallback) -> None:
        super().__init__(progress)
        _validate_sampler_settings(problem)
        problem = replace(problem, solver_settings=prefer_adjoint_engine(problem.systems[0]))
        self._generator = create_generator(problem, RandomStream.FUNCTION_FIT)
        self._truncation = Truncation.create_initial(problem)
        # The mean is often special, as with a source of zero, so the coarse points are placed for a damped draw.
        state = np.zeros(get_state_size(problem))
        state[self._truncation.retained_indices] = 0.5 * self._generator.standard_normal(
            len(self._truncation.retained_indices)
        )
        coarse, self._warnings = create_coarse_forward(problem, progress, state=state)
        self._differentiator = Differentiator(coarse)
        self._mode, is_multimodal = search_function_modes(self._differentiator, self._truncation, self._generator)
        if is_multimodal:
            self._warnings += _MULTIMODAL_WARNINGS
        linearisation = self._mode.linearisation
        noise = PosteriorDensity(coarse, self._mode.laplace.likelihood).compute_noise_sd(
            linearisation.state, linearisation.outputs
        )
        values = transform_state(problem, self._draw_solvable_states()[0])
        relative_noise = compute_relative_noise(problem, noise)
        self._set_hierarchy(
            SolverHierarchy.from_coarse_forward(coarse, values, relative_noise, progress, _INITIAL_TOLERANCE_FACTOR)
        )

    @property
    def main_mode(self) -> FunctionMode:
        return self._mode

    @property
    def resolution(self) -> str:
        return f"{super().resolution} and {len(self._truncation.retained_indices):,} Karhunen-Loève terms"

    def with_errors(self, problem: InverseProblem) -> FunctionFit:
        """It starts afresh, since correlated errors need fewer coefficients."""
        return FunctionFit(problem, self.progress)

    def _set_hierarchy(self, hierarchy: SolverHierarchy) -> None:
        """Find the mode under `hierarchy` and the current truncation, and the errors around it."""
        self.hierarchy = hierarchy
        self._differentiator = Differentiator(self.forward)
        self.progress(f"Checking {self.resolution}")
        self._mode = find_function_mode(
            self._differentiator, self._truncation, self._mode.laplace.likelihood, self._mode.state
        )
        self._tail = TruncatedTerms(self._differentiator, self._truncation, self._mode.evaluation)
        self._add_checks(self._draw_solvable_states(), [hierarchy.check_state(self._mode.state)])
        self._mode = replace(self._mode, laplace=self._marginal)

    def _draw_solvable_states(self) -> list[Floats]:
        """The mode is smoother than any draw, and so easier to solve for."""
        laplace = self._mode.laplace
        gaussian = laplace.condition_on_noise(laplace.noise_z)
        vectors = (self._generator.standard_normal(len(laplace.free_indices)) for _ in range(5 * _CHECKED_DRAW_COUNT))
        solvable = filter(self._differentiator.forward.try_evaluate_state, map(gaussian.to_state, vectors))
        return list(itertools.islice(solvable, _CHECKED_DRAW_COUNT)) or [self._mode.state]

    def _add_checks(self, states: list[Floats], earlier_checks: list[SolverCheck]) -> None:
        states = [self._tail.extend_state(state, self._generator) for state in states]
        self.checks = [*earlier_checks, *map(self.hierarchy.check_state, states)]
        self._solver_error = ErrorCovariance.from_average([check.error for check in self.checks[1:]])
        self._truncation_error = self._tail.estimate_error(states)
        self._exact = self._build_laplace()
        self._marginal = self._build_laplace(self._solver_error, self._truncation_error)
        has_failure = any(check.failure for check in self.checks)
        if has_failure and self._compute_budget_ratio(self._solver_error) < _NEGLIGIBLE_BUDGET_RATIO:
            self.checks = [
                replace(check, failure=None) if is_waivable(check, _MAX_WAIVED_SD) else check for check in self.checks
            ]

    def _build_laplace(self, *errors: ErrorCovariance) -> LaplaceApproximation:
        likelihood = create_likelihood(self.problem, sum_errors(self._tail.output_covariance, *errors), self.noise)
        return build_laplace(self.forward, self._truncation, likelihood, self._tail.linearisation)

    def _compute_error_fractions(self, *errors: ErrorCovariance) -> dict[str, float]:
        """For each parameter, prediction and function, the part of its variance that is due to the `errors`."""
        exact = compute_linearised_variances(self._exact, self._truncation)
        total = compute_linearised_variances(self._build_laplace(*errors), self._truncation)
        # The noise is known no better than the error that could be taken for it.
        ratio = self._compute_noise_ratio(*errors) ** 2
        return compute_error_fractions(exact, total) | dict.fromkeys(self._noise_parameters, ratio / (1 + ratio))

    @property
    def _noise_parameters(self) -> list[str]:
        return [list(self.problem.priors)[index] for index in self.forward.noise_parameter_indices]

    def _compute_noise_ratio(self, *errors: ErrorCovariance) -> float:
        noise = self.noise
        return compute_rms(np.sqrt(sum_errors(*errors).variance[: len(noise)]) / noise)

    def _compute_budget_ratio(self, *errors: ErrorCovariance) -> float:
        fractions = self._compute_error_fractions(*errors)
        excluded = set(self._noise_parameters)
        if is_far_below_tolerance(self.problem, max(check.relative_sd for check in self.checks)):
            excluded |= {
                name for name in get_solved_predictions(self.problem) if fractions[name] > _MIN_PURE_ERROR_FRACTION
            }
        max_noise_ratio = MAX_NOISE_RATIO * (1 if self._noise_parameters else 2)
        noise_ratio = self._compute_noise_ratio(*errors) / max_noise_ratio
        return compute_budget_ratio(fractions, excluded, MAX_ERROR_FRACTION, noise_ratio)

    def _refine_if_needed(self, sample: SamplingResult | None) -> bool:
        """Refine the solvers or the truncation, whichever leaves the larger error."""
        if sample and sample.failure:
            return False
        check = self.worst_check
        max_ratio = _TOLERANCE_FACTOR_AFTER_SAMPLING if sample else 1
        if not (check.failure or self._compute_budget_ratio(self._solver_error, self._truncation_error) > max_ratio):
            return False
        solver_ratio = self._compute_budget_ratio(self._solver_error)
        truncation_ratio = self._compute_budget_ratio(self._truncation_error)
        longer_truncation = self._truncation.scale_term_counts(_TRUNCATION_GROWTH)
        needs_terms = (
            longer_truncation.term_counts != self._truncation.term_counts
            and truncation_ratio > _NEGLIGIBLE_BUDGET_RATIO
        )
        # The derivatives in the truncated terms mean little until the solver can resolve those terms.
        max_solver_ratio = max(0.5, 0.1 * truncation_ratio) if needs_terms else _NEGLIGIBLE_BUDGET_RATIO
        if check.failure or solver_ratio > max_solver_ratio:
            finer = self.hierarchy.refine_worst_error(check, self.noise)
            if finer is not None:
                self._set_hierarchy(finer)
                return True
        if needs_terms:
            self._truncation = longer_truncation
            self._set_hierarchy(self.hierarchy)
        return needs_terms

    def _draw_sample(self) -> SamplingResult:
        self._sampled_error = sum_errors(self._solver_error, self._truncation_error)
        laplace = self._marginal if self.problem.sampler_settings.likelihood == "marginal" else self._exact
        self._mode = find_function_mode(self._differentiator, self._truncation, laplace.likelihood, self._mode.state)
        return FunctionSampler(
            self._differentiator, self._truncation, self._mode.laplace, self.progress
        ).sample_posterior()

    def _check_draws(self, sample: SamplingResult) -> bool:
        self._add_checks(list(sample.states[[len(sample.states) // 3, -1]]), self.checks)
        return True

    def _is_sample_outdated(self, sample: SamplingResult) -> bool:
        if sample.failure:
            return False
        max_ratio = _TOLERANCE_FACTOR_AFTER_SAMPLING * max(1, self._compute_budget_ratio(self._sampled_error))
        return self._compute_budget_ratio(self._solver_error, self._truncation_error) > max_ratio

    def _summarise_draws(self, sample: SamplingResult) -> DrawSummary:
        problem = self.problem
        likelihood = self._mode.laplace.likelihood
        is_marginal = problem.sampler_settings.likelihood == "marginal"
        error = self._sampled_error if is_marginal else ErrorCovariance.create_zero(self.forward.output_count)
        assert sample.outputs is not None
        error_likelihood = create_likelihood(problem, error, self.noise)
        states, outputs = self._tail.draw_terms(
            sample.states, sample.outputs, likelihood, error_likelihood.total_error, self._generator
        )
        outputs = error_likelihood.add_solver_error(
            transform_to_parameters(problem, sample.states), outputs, self._generator
        )
        laplace = build_laplace(
            self.forward, self._tail.extended_truncation, error_likelihood, self._tail.linearisation
        )
        variance_reductions = np.zeros(states.shape[1])
        variance_reductions[laplace.free_indices] = 1 - laplace.condition_on_noise(laplace.noise_z).compute_variances(
            np.eye(len(laplace.free_indices))
        )
        functions = {}
        for name, prior in problem.functions.items():
            indices = self._truncation.get_indices(name)
            direction_count = float(variance_reductions[indices].sum())
            coefficients = states[:, indices].astype(np.float32)
            functions[name] = FunctionDraws(prior, coefficients, self._truncation.term_counts[name], direction_count)
        target = PosteriorDensity(self.forward, likelihood)
        return DrawSummary(
            target=target,
            modes=[self._mode],
            marginal_target=target,
            predictions=outputs[:, likelihood.measurement_count :],
            fitted=outputs[:: len(outputs) // FITTED_DRAW_COUNT, : likelihood.measurement_count],
            error_fractions=self._compute_error_fractions(self._solver_error, self._truncation_error),
            functions=functions,
            warnings=[*self._warnings, *self._iterate_function_warnings(sample, functions)],
        )

    def _iterate_function_warnings(
        self, sample: SamplingResult, functions: Mapping[str, FunctionDraws]
    ) -> Iterator[ResultWarning]:
        fractions = self._compute_error_fractions(self._truncation_error)
        names = [name for name, fraction in fractions.items() if fraction > _MAX_TRUNCATION_FRACTION]
        if names:
            yield ResultWarning(
                WarningCode.UNRESOLVED,
                f"Detail finer than the unknown function's grid matters to {format_names(names)}. "
                "Raise its `smoothness` or its `length`.",
            )
        noise_sds = sample.states[:, self.forward.noise_parameter_indices].std(axis=0)
        names = [name for name, sd in zip(self._noise_parameters, noise_sds, strict=True) if sd > _MAX_NOISE_SD]
        if names:
            yield ResultWarning(
                WarningCode.UNIDENTIFIABLE,
                f"The measurements hardly distinguish {format_names(names)} from the function, which can fit their "
                "noise. Give the noise's sd, as in noise = 0.1, or measure more.",
            )
        names = [name for name, draws in functions.items() if draws.informed_direction_count < _MIN_INFORMED_DIRECTIONS]
        if names:
            yield ResultWarning(
                WarningCode.UNIDENTIFIABLE,
                f"The measurements do not constrain {format_names(names)}: the prior decides.",
            )


def _validate_sampler_settings(problem: InverseProblem) -> None:
    if problem.sampler_settings.method == "smc":
        raise InputError('sampler.method: with unknown functions the choices are "auto", "mcmc" and "laplace"')
    if problem.sampler_settings.draws > _MAX_DRAW_COUNT:
        raise InputError(f"sampler.draws: with unknown functions the limit is {_MAX_DRAW_COUNT:,}")
