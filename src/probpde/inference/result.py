"""The result of an inference: the draws, and what is derived from them."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from probpde.errors import BranchEndError, InputError, ResultWarning, SolveError, create_unsupported_error
from probpde.inference.density.pointwise import compute_pointwise_log_likelihood
from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.diagnostics.identifiability import find_identifiable_combinations, find_unidentifiable_directions
from probpde.inference.diagnostics.linearised_fit import LinearisedFit
from probpde.inference.diagnostics.sensor_consistency import Disagreement
from probpde.inference.diagnostics.variance_budget import VarianceBudget, compute_variance_budget
from probpde.inference.forward.forward_model import ForwardMap, get_solved_predictions
from probpde.inference.forward.parameter_space import transform_to_parameters
from probpde.inference.function_draws import FunctionDraws
from probpde.inference.optimisation.modes import AbstractMode
from probpde.inference.random_streams import RandomStream, create_generator
from probpde.inference.refinement.error_budget import create_plug_in_target, evaluate_direct_prediction
from probpde.model.observations.selected_errors import ErrorModel
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.functionals import Mean
from probpde.solvers.protocols import AbstractField, AbstractSolver
from probpde.solvers.solution_search import LOST
from probpde.solvers.verification import CheckedField

# The number of evenly spaced draws for which the noise-free measurements are stored.
FITTED_DRAW_COUNT = 100
# Of each unknown function: the leading coefficients that the plotted solutions are chosen to represent.
_MATCHED_TERM_COUNT = 4
# A sum of larger draws may overflow.
_MAX_PREDICTION = 1e300
_MAX_PREDICTIVE_ENTRIES = 500_000
_MIN_PREDICTIVE_DRAWS = 20
_MAX_POINTWISE_ENTRIES = 1_000_000
# With the fewest draws that cross-validation can use, this many take 20 MB.
_MAX_POINTWISE_MEASUREMENTS = 50_000
_CANDIDATE_SUBSET_COUNT = 300


@dataclass(frozen=True)
class InferenceResult:
    problem: InverseProblem
    targets: Sequence[PosteriorDensity]
    """One for each branch."""
    z: Floats
    """Shape (draws, parameters): the standard normal variables."""
    solved_predictions: Floats
    """Shape (draws, predictions that need the solution)."""
    branch_indices: Indices
    """The branch of each draw."""
    branch_probabilities: Sequence[float]
    """The posterior probability of each branch."""
    log_evidence: float
    effective_counts: Floats
    """The effective sample size of each parameter, and then of each unknown function."""
    error_fractions: dict[str, float]
    """The fraction of each posterior variance that is due to the solver."""
    fitted: Floats
    """Shape (some draws, measurements), without noise. If `forward_maps` is empty, the draws are evenly spaced."""
    noise: Floats
    """Each measurement's noise sd at the main mode."""
    fields: Mapping[int, CheckedField]
    """The solution at the main mode, for each observed experiment."""
    solvers: Sequence[AbstractSolver]
    """One for each system."""
    sampler: dict[str, str | float | bool]
    solve_count: int
    warnings: list[ResultWarning]
    best_fit: tuple[PosteriorDensity, AbstractMode]
    """The main mode, under the marginal likelihood."""
    solver_setting_draws: Mapping[str, Floats] = dataclasses.field(default_factory=dict)
    """Draws of any settings of the solver that were sampled too."""
    match_branches: Callable[[Values], list[int]] | None = None
    """`SolutionSearch.match_branches`, if the equations are nonlinear."""
    branch_means: Sequence[Mean | None] = (None,)
    """If there are several branches, a coarse solution on each, at its mode."""
    log_evidence_error: float = math.nan
    """The Monte Carlo sd of `log_evidence`."""
    forward_maps: Mapping[int, ForwardMap] = dataclasses.field(default_factory=dict)
    """For each branch that was sampled, the surrogate or the solver that gave its draws."""
    sampled_outputs: Floats | None = None
    """Shape (draws, outputs), if the sampler kept them in place of a forward map."""
    independent_noise_result: InferenceResult | None = None
    """If the errors are not independent and Gaussian, the fit that assumes so."""
    error_model: ErrorModel | None = None
    """The errors that were selected from the data, if any."""
    disagreement: Disagreement | None = None
    functions: Mapping[str, FunctionDraws] = dataclasses.field(default_factory=dict)

    @property
    def experiment_index(self) -> int:
        """The index of the experiment whose solution has the largest relative sd."""
        return max(self.fields, key=lambda index: self.fields[index].relative_sd)

    @property
    def field(self) -> CheckedField:
        return self.fields[self.experiment_index]

    @property
    def solver(self) -> AbstractSolver:
        return self.solvers[self.problem.experiments[self.experiment_index].system_index]

    @cached_property
    def parameters(self) -> dict[str, Floats]:
        return transform_to_parameters(self.problem, self.z)

    @property
    def medians(self) -> dict[str, float]:
        return {name: float(np.median(draws)) for name, draws in self.parameters.items()}

    @cached_property
    def predictions(self) -> dict[str, Floats]:
        solved_draws = dict(zip(get_solved_predictions(self.problem), self.solved_predictions.T, strict=True))
        draws_by_name = {}
        for name, prediction in self.problem.predictions.items():
            draws = (
                solved_draws[name] if name in solved_draws else evaluate_direct_prediction(prediction, self.parameters)
            )
            if not np.all(np.abs(draws) < _MAX_PREDICTION):
                raise InputError(f"predict.{name}: {prediction.text} has no finite value for part of the posterior")
            draws_by_name[name] = draws
        return draws_by_name

    @cached_property
    def combinations(self) -> dict[str, Floats]:
        """Draws of the identifiable combinations of parameters that are not identifiable separately."""
        _, mode = self.best_fit
        return find_identifiable_combinations(
            self.problem, self.z, find_unidentifiable_directions(self.problem, mode, self.z)
        )

    @cached_property
    def variance_budget(self) -> VarianceBudget:
        """At the main mode. The parameters of the noise have none."""
        target, mode = self.best_fit
        noise_names = {list(self.problem.priors)[index] for index in target.forward.noise_parameter_indices}
        fit = LinearisedFit.from_mode(target, mode)
        return compute_variance_budget(fit, mode.linearisation, mode.varying_indices, noise_names)

    def draw_predictive(self) -> tuple[Indices, Floats]:
        """Draw from the posterior predictive distribution.

        Every posterior draw is used, unless the result would be large or would need solves.

        Returns:
            The indices of the draws that were used, and simulated measurements of shape (those draws, measurements).
        """
        generator = create_generator(self.problem, RandomStream.POSTERIOR_PREDICTIVE)
        likelihood = self.targets[0].likelihood
        max_count = max(_MIN_PREDICTIVE_DRAWS, _MAX_PREDICTIVE_ENTRIES // likelihood.measurement_count)
        if self.forward_maps:
            draw_indices = self._select_cheap_draws(max_count)
            fitted = self._map_draws(
                draw_indices,
                lambda target, values, outputs: target.likelihood.add_solver_error(values, outputs, generator),
            )
        else:
            fitted = self.fitted[:max_count]
            draw_indices = self._fitted_indices[:max_count]
        return draw_indices, likelihood.simulate_measurements(
            transform_to_parameters(self.problem, self.z[draw_indices]), fitted, generator
        )

    def compute_pointwise_log_likelihood(self) -> tuple[Indices, Floats] | None:
        """Return the indices of some draws, and each measurement's log density given the others for those draws.

        The draws are thinned as in `draw_predictive`. Returns None for a very long record.
        """
        target = self.targets[0]
        if target.likelihood.measurement_count > _MAX_POINTWISE_MEASUREMENTS:
            return None
        max_count = max(FITTED_DRAW_COUNT, _MAX_POINTWISE_ENTRIES // target.likelihood.measurement_count)
        if self.forward_maps:
            draw_indices = self._select_cheap_draws(max_count)
            return draw_indices, self._map_draws(
                draw_indices,
                lambda target, values, outputs: compute_pointwise_log_likelihood(target.likelihood, values, outputs),
            )
        if self.sampled_outputs is None:
            # These include a draw of the solver's error, on which the densities are then conditional.
            draw_indices, outputs = self._fitted_indices, self.fitted
            target = create_plug_in_target(target.forward)
        else:
            draw_indices = _space_evenly(len(self.z), max_count)
            outputs = self.sampled_outputs[draw_indices]
        values = transform_to_parameters(self.problem, self.z[draw_indices])
        return draw_indices, compute_pointwise_log_likelihood(target.likelihood, values, outputs)

    def draw_prior(self) -> dict[str, Floats]:
        """Return as many draws as the posterior has of each parameter, and of each prediction that needs no solve."""
        generator = create_generator(self.problem, RandomStream.PRIOR)
        draws = transform_to_parameters(self.problem, generator.standard_normal(self.z.shape))
        predictions = self.problem.predictions.items()
        return draws | {
            name: evaluate_direct_prediction(prediction, draws)
            for name, prediction in predictions
            if not prediction.quantity.needs_solver
        }

    @property
    def _fitted_indices(self) -> Indices:
        """The draws in `fitted`, if `forward_maps` is empty."""
        return np.arange(len(self.fitted)) * (len(self.z) // FITTED_DRAW_COUNT)

    def _select_cheap_draws(self, max_count: int) -> Indices:
        return _space_evenly(len(self.z), max_count if self.sampler["surrogate"] else min(max_count, FITTED_DRAW_COUNT))

    def _map_draws(
        self, draw_indices: Indices, function: Callable[[PosteriorDensity, dict[str, Floats], Floats], Floats]
    ) -> Floats:
        """Apply `function` to the target, the parameters and the outputs of each branch's draws.

        Returns:
            Its columns for the measurements, with shape (draws, measurements).
        """
        measurement_count = self.targets[0].likelihood.measurement_count
        results = np.empty((len(draw_indices), measurement_count))
        branches = self.branch_indices[draw_indices]
        for branch in np.unique(branches).tolist():
            is_on_branch = branches == branch
            z = self.z[draw_indices[is_on_branch]]
            values = transform_to_parameters(self.problem, z)
            results[is_on_branch] = function(self.targets[branch], values, self.forward_maps[branch](z))[
                :, :measurement_count
            ]
        return results

    @property
    def effective_sample_sizes(self) -> dict[str, float]:
        """The effective sample size by name. Each prediction gets the smallest of the unknowns'."""
        counts = dict(zip([*self.problem.priors, *self.functions], self.effective_counts.tolist(), strict=True))
        return counts | dict.fromkeys(self.problem.predictions, min(counts.values()))

    @property
    def likelihood(self) -> Callable[[Values], float]:
        """The log likelihood as a picklable function of the parameters' values."""
        if self.functions:
            raise create_unsupported_error("the likelihood of a problem with unknown functions; use infer()")
        return _LogLikelihood(self.targets, self.match_branches)

    def iterate_solutions(self, experiment_index: int) -> Iterator[AbstractField]:
        """Yield the solution at some representative draws. There are fewer if solves are expensive."""
        is_cheap = len(self.solver.points) < 1000 and not self.problem.time
        leading_coefficients = [draws.coefficients[:, :_MATCHED_TERM_COUNT] for draws in self.functions.values()]
        states = np.hstack([self.z, *leading_coefficients])
        for index in _select_representative_draws(states, 24 if is_cheap else 10):
            # The sampler has already tested whether failed solves affect the posterior.
            with contextlib.suppress(SolveError):
                values: dict[str, Any] = {name: float(column[index]) for name, column in self.parameters.items()}
                for name, draws in self.functions.items():
                    values[name] = draws.prior.build_realisation(
                        draws.coefficients[index, : draws.term_count].astype(float)
                    )
                forward = self.targets[self.branch_indices[index]].forward
                system_index, inputs = forward.build_solver_inputs(values)[experiment_index]
                yield forward.solvers[system_index].solve(inputs)


def _space_evenly(size: int, max_count: int) -> Indices:
    return np.linspace(0, size - 1, min(size, max_count)).round().astype(int)


def _select_representative_draws(states: Floats, count: int) -> Indices:
    """Return the random subset of `count` rows of `states` whose mean and covariance best match those of all rows."""
    deviations = states - states.mean(axis=0)
    covariance_factor = np.linalg.qr(deviations, mode="r")
    whitened = deviations @ np.linalg.pinv(covariance_factor) * np.sqrt(len(states))
    subsets = np.random.default_rng(0).integers(len(states), size=(_CANDIDATE_SUBSET_COUNT, count))
    samples = whitened[subsets]
    covariance_errors = np.einsum("sni,snj->sij", samples, samples) / count - np.eye(whitened.shape[1])
    mean_errors = samples.mean(axis=1)
    discrepancies = (covariance_errors**2).sum(axis=(1, 2)) + 2 * (mean_errors**2).sum(axis=1)
    return subsets[np.argmin(discrepancies)]


@dataclass(frozen=True)
class _LogLikelihood:
    """The log of the mean likelihood over the distinct branches that exist at the given values."""

    targets: Sequence[PosteriorDensity]
    match_branches: Callable[[Values], list[int]] | None

    def __call__(self, values: Values) -> float:
        matches = self.match_branches(values) if self.match_branches and len(self.targets) > 1 else [0]
        if LOST in matches:
            raise SolveError(f"the continuation of a branch failed before it reached {values}")
        batch = {name: np.array([value]) for name, value in values.items()}
        log_likelihoods = []
        for index, target in enumerate(self.targets):
            if matches[index] == index:
                with contextlib.suppress(BranchEndError):
                    outputs = target.forward.evaluate_outputs(values)
                    log_likelihoods.append(float(target.likelihood(batch, outputs[None])[0]))
        if not log_likelihoods:
            return -np.inf
        if np.isnan(log_likelihoods).any():
            raise SolveError(f"the noise is not positive for {values}")
        return float(special.logsumexp(log_likelihoods) - np.log(len(log_likelihoods)))
