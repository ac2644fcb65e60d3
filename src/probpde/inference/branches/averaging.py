"""Inference over the parameters and the branch together.

The n(θ) solutions that exist at θ have equal prior probability, so the posterior is p(θ) L_j(θ) / n(θ) on branch j.
Each significant branch is refined and sampled alone; its evidence and 1/n then weight its draws.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import special
from scipy.spatial import cKDTree

from probpde.errors import ResultWarning, SolveError, SpuriousSolutionError, WarningCode
from probpde.inference.branches.screening import BranchScreening
from probpde.inference.diagnostics.posterior_warnings import iterate_multimodality_warnings
from probpde.inference.fit.parameters import ParameterFit, select_edge_draws
from probpde.inference.forward.parameter_space import compute_parameter_values
from probpde.inference.random_streams import RandomStream, create_generator
from probpde.inference.result import FITTED_DRAW_COUNT, InferenceResult
from probpde.inference.sampling.importance import resample_indices
from probpde.numerics.arrays import Floats, Indices
from probpde.parallel.progress import ProgressCallback
from probpde.solvers.solution_search import LOST, MAX_BRANCHES

# The solutions are counted at a few draws of each branch, and at many only if those counts differ.
_INITIAL_COUNTED_DRAWS = 5
_ADDITIONAL_COUNTED_DRAWS = 120
# A branch with at most this probability does not make the result unverified.
_NEGLIGIBLE_PROBABILITY = 1e-3
# Below this probability, before division by n, a branch's solutions are not counted.
_MIN_COUNTED_PROBABILITY = 1e-2 * _NEGLIGIBLE_PROBABILITY
# The measurements determine the branch if one has at least this probability.
_MIN_DECISIVE_PROBABILITY = 0.95
# A branch that vanishes on finer points leaves the result unverified, unless its log mass was this far below the main
# branch's log evidence.
_NEGLIGIBLE_VANISHED_LOG_MASS = 3


def average_over_branches(
    screening: BranchScreening, fits: dict[int, ParameterFit], progress: ProgressCallback
) -> InferenceResult:
    """Return the posterior over the parameters and the significant branches of `screening`.

    Args:
        screening: The branches, with their coarse fits.
        fits: The refined fit of each branch, updated in place. One from an earlier noise model is continued.
        progress: Receives the name of each stage.
    """
    results, errors = _fit_branches(screening, fits, progress)
    z = np.vstack([result.z for result in results.values()])
    branches = np.repeat(list(results), screening.problem.sampler_settings.draws)
    log_weights = np.array([results[index].log_evidence for index in branches.tolist()])
    resampler = BranchResampler(screening, z, branches, log_weights, progress)
    indices = resampler.indices
    probabilities = resampler.probabilities
    main = results[int(np.argmax(probabilities))]

    fitted_weights = np.repeat([probabilities[index] / len(main.fitted) for index in results], len(main.fitted))
    fitted_indices = resample_indices(fitted_weights, FITTED_DRAW_COUNT, resampler.generator)
    inverse_counts = [probabilities[index] ** 2 / result.effective_counts for index, result in results.items()]
    evidence_errors = [probabilities[index] * result.log_evidence_error for index, result in results.items()]
    warnings = list(_iterate_branch_warnings(screening, results, errors, probabilities))
    if len(results) > 1:
        warnings += iterate_multimodality_warnings(screening.problem, z[indices])
    warnings += resampler.iterate_warnings()
    targets = {index: result.targets[0] for index, result in results.items()}
    return replace(
        main,
        targets=[targets.get(index, fit.target) for index, fit in enumerate(screening.fits)],
        z=z[indices],
        solved_predictions=np.vstack([result.solved_predictions for result in results.values()])[indices],
        branch_indices=branches[indices],
        branch_probabilities=probabilities,
        log_evidence=resampler.log_mean_weight + np.log(len(results)),
        effective_counts=np.minimum(resampler.efficiency / np.sum(inverse_counts, axis=0), len(indices)),
        fitted=np.vstack([result.fitted for result in results.values()])[fitted_indices],
        solve_count=screening.statistics.solve_count,
        warnings=warnings,
        match_branches=screening.solution_search.match_branches,
        branch_means=screening.compute_branch_means(),
        log_evidence_error=math.hypot(*evidence_errors),
        forward_maps={index: result.forward_maps[0] for index, result in results.items()},
    )


def _fit_branches(
    screening: BranchScreening, fits: dict[int, ParameterFit], progress: ProgressCallback
) -> tuple[dict[int, InferenceResult], dict[int, SolveError]]:
    """Return the posterior of each significant branch that can be solved, and the error of each other one."""
    results: dict[int, InferenceResult] = {}
    errors: dict[int, SolveError] = {}
    for index in screening.significant_branches:
        coarse = screening.fits[index]
        try:
            if index in fits:
                fit = fits.pop(index).with_errors(screening.problem)
            else:
                fit = ParameterFit(coarse.target.forward, coarse.modes, coarse.scan, progress)
            results[index] = fit.compute_posterior()
            fits[index] = fit
        except SolveError as error:
            errors[index] = error
    if not results:
        first_error = next(iter(errors.values()))
        hint = "; raise `points`" if screening.problem.has_fixed_points else ""
        raise SolveError(f"{first_error}{hint}")
    return results, errors


def _iterate_branch_warnings(
    screening: BranchScreening,
    results: Mapping[int, InferenceResult],
    errors: Mapping[int, SolveError],
    probabilities: Sequence[float],
) -> Iterator[ResultWarning]:
    """Yield the warnings of the most probable branch, and the failures of any other that matters."""
    main = results[int(np.argmax(probabilities))]
    for warning in main.warnings:
        if warning.code != WarningCode.MULTIMODAL or len(results) == 1:
            yield warning
    for index, result in results.items():
        if result is not main and probabilities[index] > _NEGLIGIBLE_PROBABILITY:
            yield from (warning for warning in result.warnings if warning.code == WarningCode.UNRESOLVED)
    for index, error in errors.items():
        is_competitive = screening.fits[index].log_mass > main.log_evidence - _NEGLIGIBLE_VANISHED_LOG_MASS
        if is_competitive or not isinstance(error, SpuriousSolutionError):
            yield ResultWarning(WarningCode.UNRESOLVED, f"Branch {index} may fit the measurements, but {error}.")


class BranchResampler:
    """Resamples draws on several branches, with each weight divided by the number n of solutions at that draw.

    Attributes:
        indices: The `sampler.draws` resampled rows.
        probabilities: The posterior probability of each branch of the screening.
        log_mean_weight: After division by n.
        efficiency: The factor by which that division reduces the ESS.
        generator: The random stream that chose `indices`.
    """

    def __init__(
        self, screening: BranchScreening, z: Floats, branches: Indices, log_weights: Floats, progress: ProgressCallback
    ) -> None:
        """`z` has shape (draws, parameters), and `branches` and `log_weights` have shape (draws,)."""
        self._screening = screening
        self._has_lost_solution = False
        self._has_varying_count = False
        self.generator = create_generator(screening.problem, RandomStream.BRANCH_RESAMPLING)
        branch_count = len(screening.fits)
        initial_weights = special.softmax(log_weights)
        prior_weights = np.full(len(z), 1 / branch_count)
        if branch_count > 1:
            for index in np.unique(branches).tolist():
                progress("Counting the solutions across the posterior")
                rows = branches == index
                if initial_weights[rows].sum() > _MIN_COUNTED_PROBABILITY:
                    prior_weights[rows] = self._estimate_prior_weights(index, z[rows])
        log_weights = log_weights + np.log(prior_weights)
        weights = special.softmax(log_weights)
        self.log_mean_weight = float(special.logsumexp(log_weights) - np.log(len(z)))
        self.efficiency = float((initial_weights @ prior_weights) ** 2 / (initial_weights @ prior_weights**2))
        self.probabilities: list[float] = np.bincount(branches, weights, branch_count).tolist()
        self.indices = resample_indices(weights, screening.problem.sampler_settings.draws, self.generator)

    def iterate_warnings(self) -> Iterator[ResultWarning]:
        if self._has_lost_solution:
            yield ResultWarning(
                WarningCode.UNRESOLVED,
                "Continuation lost a solution at parameter values within the posterior, so it could not be weighted.",
            )
        if self._screening.solution_search.is_truncated:
            yield ResultWarning(
                WarningCode.UNRESOLVED,
                f"The equations have more than {MAX_BRANCHES} solutions. "
                'Give a [guess] near the one that was measured, and set branches = "first".',
            )
        if max(self.probabilities) < _MIN_DECISIVE_PROBABILITY:
            yield ResultWarning(
                WarningCode.SEVERAL_SOLUTIONS,
                "The measurements do not determine which solution of the equations was observed.",
            )
        if self._has_varying_count:
            yield ResultWarning(
                WarningCode.SEVERAL_SOLUTIONS,
                "The number of solutions changes across the posterior, and where there are more, each counts for less. "
                'If only one can occur, give a [guess] near it and set branches = "first".',
            )

    def _estimate_prior_weights(self, index: int, z: Floats) -> Floats:
        """Return 1/n for the draws `z` on branch `index`, from the nearest draw at which n was counted."""
        counted_z = np.array([z[0], *select_edge_draws(z, _INITIAL_COUNTED_DRAWS - 1)])
        weights = np.array([self._compute_prior_weight(index, row) for row in counted_z])
        if len(set(weights[~np.isnan(weights)])) > 1:
            self._has_varying_count = True
            additional_z = z[:: max(1, len(z) // _ADDITIONAL_COUNTED_DRAWS)]
            counted_z = np.vstack([counted_z, additional_z])
            weights = np.r_[weights, [self._compute_prior_weight(index, row) for row in additional_z]]
        is_known = ~np.isnan(weights)
        if not is_known.any():
            self._has_lost_solution = True
            return np.full(len(z), 1 / len(self._screening.fits))
        # An infinite scale leaves the noise parameters out of the distance.
        is_output_parameter = np.isin(
            np.arange(z.shape[1]), self._screening.fits[index].target.forward.output_parameter_indices
        )
        scale = np.where(is_output_parameter, z.std(axis=0), np.inf) + 1e-300
        _, nearest_indices = cKDTree(counted_z[is_known] / scale).query(z / scale)
        return weights[is_known][nearest_indices]

    def _compute_prior_weight(self, index: int, z: Floats) -> float:
        """Return the prior probability of branch `index` at `z`, or NaN if it has no solution there."""
        matches = self._screening.solution_search.match_branches(compute_parameter_values(self._screening.problem, z))
        if LOST in matches[:index] + matches[index + 1 :]:
            self._has_lost_solution = True
        if matches[index] < 0:
            return np.nan
        solution_count = len({match for match in matches if match >= 0})
        # Branches that separate elsewhere can coincide here, and then they divide that solution's probability.
        return 1 / (solution_count * matches.count(matches[index]))
