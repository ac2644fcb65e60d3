"""Pseudo-marginal chains over the parameters, the kernel's length scale and the branch, with the latent split.

A chain keeps the likelihood estimate that it accepted, so its draws are exact however noisy the estimates are. The
state is the parameters' `z`, then one coordinate for the length scale and one for the branch. Its prior is standard
normal.
"""

import contextlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from probpde.errors import BranchEndError, ResultWarning, SolveError, WarningCode
from probpde.inference.branches.averaging import BranchResampler
from probpde.inference.branches.latent_split import LatentSplit, LikelihoodEstimate
from probpde.inference.branches.screening import BranchScreening
from probpde.inference.density.posterior_density import compute_log_prior, invert_precision
from probpde.inference.diagnostics.posterior_warnings import iterate_posterior_warnings, iterate_solver_error_warnings
from probpde.inference.forward.forward_model import ForwardModel, get_solved_predictions
from probpde.inference.forward.parameter_space import compute_parameter_values
from probpde.inference.optimisation.mode_tracking import reoptimise_modes
from probpde.inference.optimisation.parameter_modes import select_significant_modes
from probpde.inference.refinement.error_budget import (
    SolverCheck,
    check_solvers,
    compute_solver_fractions,
    create_marginal_target,
)
from probpde.inference.result import FITTED_DRAW_COUNT, InferenceResult
from probpde.inference.sampling.convergence import MAX_REPORTED_DIAGNOSTIC
from probpde.inference.sampling.importance import adapt_proposal
from probpde.inference.sampling.laplace_mixture import build_laplace_mixture
from probpde.inference.sampling.mcmc import Chains, estimate_failed_fraction_near, run_chains
from probpde.inference.sampling.proposals import Mixture
from probpde.inference.sampling.result import check_failed_solves
from probpde.model.priors.distributions import HalfCauchy
from probpde.model.problem import InverseProblem
from probpde.model.schema import SolverSpec
from probpde.numerics.arrays import Floats, Indices
from probpde.parallel.jobs import Job
from probpde.parallel.progress import ProgressCallback
from probpde.solvers.latent_split import LatentSplitSolver
from probpde.solvers.selection import EngineSelector

LENGTH_PRIOR = HalfCauchy(0.25)
"""Of the kernel's length scale, as a fraction of each range."""
_LENGTH_COLUMN = -2
_BRANCH_COLUMN = -1
_PARAMETER_COLUMNS = slice(None, _LENGTH_COLUMN)

# By the dimension of the domain.
_DEFAULT_POINT_COUNTS = {1: 24, 2: 196, 3: 343}
_HIGH_DIMENSION_POINT_COUNT = 400
# The coarse solver's points are doubled, for up to this many levels, until it is verified with this relative sd.
_MAX_COARSE_LEVEL_COUNT = 4
_MAX_COARSE_RELATIVE_SD = 0.3
_WARM_UP_SOLVE_COUNT = 60
_PILOT_COUNT = 600
_MIN_CHAIN_COUNT = 8
# The target ESS is this fraction of `sampler.draws`, up to a limit, since each step costs a solve.
_TARGET_ESS_FRACTION = 0.25
_MAX_TARGET_ESS = 400


class _CoarseBranch:
    """A coarse solver of one branch, with about as many points as the latent split, or more if it needs them."""

    def __init__(self, screening: BranchScreening, index: int, progress: ProgressCallback) -> None:
        fit = screening.fits[index]
        mode = fit.modes[0]
        problem = screening.problem
        dimension = problem.domain.dimension
        values = compute_parameter_values(problem, mode.state)
        self.noise = fit.target.compute_noise_sd(mode.state, mode.linearisation.outputs)
        if not problem.has_fixed_points:
            point_count = _DEFAULT_POINT_COUNTS.get(dimension, _HIGH_DIMENSION_POINT_COUNT)
            problem = replace(
                problem, solver_settings=problem.solver_settings.model_copy(update={"points": point_count})
            )
        split_solver = LatentSplitSolver(problem.systems[0], values)
        initial_point_count = max(len(split_solver.points), 5 * 4**dimension)
        finest_check: SolverCheck | None = None
        for level in range(_MAX_COARSE_LEVEL_COUNT):
            settings = SolverSpec(points=initial_point_count * 2**level, engine="local" if dimension < 4 else "auto")
            coarse_problem = replace(problem, solver_settings=settings, layout_points=None)
            with contextlib.suppress(SolveError):
                start = fit.solver.solve(values).detached_mean
                solver = EngineSelector(
                    coarse_problem.systems[0], values, progress, for_inference=True, start=start
                ).create_initial_solver()
                forward = ForwardModel(coarse_problem, [solver], screening.statistics)
                check = check_solvers(forward, mode.state, [solver])
                target = create_marginal_target(forward, [check], self.noise)
                self.modes = select_significant_modes(reoptimise_modes(target, fit.modes))
                self.target = target
                finest_check = check
                if check.failure is None and check.relative_sd < _MAX_COARSE_RELATIVE_SD:
                    break
        if finest_check is None:
            raise SolveError(f"branch {index} has no solution on the coarse points")
        self.check = finest_check
        self.split = LatentSplit(split_solver, self.target.forward, finest_check.fields[0])
        self.split.validate_monotonicity(values)


class _EstimateTask(NamedTuple):
    state: Floats
    branch_index: int
    seed: int


class _LikelihoodEstimator:
    """Each estimate has its own seed and leaves the coarse solver's cache unchanged, so any process may make it."""

    def __init__(self, problem: InverseProblem, branches: list[_CoarseBranch]) -> None:
        self._problem = problem
        self._splits = [branch.split.clone_for_worker() for branch in branches]
        self._noises = [branch.noise for branch in branches]

    def __call__(self, task: _EstimateTask) -> LikelihoodEstimate:
        lengths = self._compute_lengths(task.state)
        try:
            with np.errstate(all="ignore"):
                split = self._splits[task.branch_index].clone_for_worker()
                conditional = split.build_conditional(compute_parameter_values(self._problem, task.state), lengths)
                generator = np.random.default_rng(task.seed)
                return conditional.estimate_likelihood(self._noises[task.branch_index], generator)
        except BranchEndError:
            return LikelihoodEstimate(-np.inf)
        except SolveError as error:
            return LikelihoodEstimate(np.nan, failure=str(error))

    def _compute_lengths(self, state: Floats) -> Floats:
        """Return the kernel's length scales, as fractions of each range."""
        problem = self._problem
        if problem.solver_settings.length:
            return problem.solver_settings.length / problem.domain.widths
        length = float(LENGTH_PRIOR.from_normal(state[_LENGTH_COLUMN]))
        return np.full(problem.domain.dimension, np.clip(length, 1e-4, 1e4))


class _EstimatedDensity:
    """A random `LogDensity` whose exponential is unbiased. It keeps the outputs that each estimate drew."""

    def __init__(
        self, screening: BranchScreening, branches: list[_CoarseBranch], generator: np.random.Generator
    ) -> None:
        self.branches = branches
        self.generator = generator
        self._statistics = screening.statistics
        self._outputs_by_state: dict[bytes, Floats] = {}
        # These solves fill the continuation cache, so that each estimate has a start nearby and knows of any fold.
        for branch in branches:
            proposal = build_laplace_mixture(branch.modes).with_scale_factor(2)
            branch.split.coarse(proposal.draw_states(_WARM_UP_SOLVE_COUNT, generator))
        label = [[branch.split.coarse.label, branch.split.covariance_factor] for branch in branches]
        self._job = Job(_LikelihoodEstimator(screening.problem, branches), label, [LikelihoodEstimate])

    def __call__(self, states: Floats) -> Floats:
        seeds = self.generator.integers(2**62, size=len(states))
        branch_indices = self.compute_branch_indices(states)
        tasks = list(map(_EstimateTask, states, branch_indices.tolist(), seeds.tolist(), strict=True))
        log_likelihoods = np.empty(len(states))
        for row, estimate in enumerate(self._job.map(tasks)):
            self._statistics.solve_count += 1
            log_likelihoods[row] = estimate.log_likelihood
            if estimate.failure:
                self._statistics.last_failure = estimate.failure
            if estimate.outputs is not None:
                self._outputs_by_state[states[row].tobytes()] = estimate.outputs
        return log_likelihoods + compute_log_prior(states)

    def compute_branch_indices(self, states: Floats) -> Indices:
        """Return an index into `branches` for each state. Each branch has an interval of equal prior probability."""
        probabilities = special.ndtr(states[:, _BRANCH_COLUMN])
        return np.minimum((probabilities * len(self.branches)).astype(int), len(self.branches) - 1)

    def get_outputs(self, states: Floats) -> Floats:
        """Return the outputs that were drawn when `states` were evaluated."""
        return np.array([self._outputs_by_state[state.tobytes()] for state in states])

    def build_initial_proposal(self) -> Mixture:
        """Return a component for each mode, with the length's prior, in its branch's interval of the last column."""
        centres = []
        covariances = []
        log_masses = []
        for index, branch in enumerate(self.branches):
            lower, median, upper = special.ndtri((index + np.array([0.16, 0.5, 0.84])) / len(self.branches))
            for mode in branch.modes:
                covariance = np.diag(np.r_[np.zeros(len(mode.state)), 1, (upper - lower) ** 2 / 4])
                covariance[_PARAMETER_COLUMNS, _PARAMETER_COLUMNS] = 1.5 * invert_precision(mode.precision)
                centres.append(np.r_[mode.state, 0, median])
                covariances.append(covariance)
                log_masses.append(mode.log_mass)
        weights = special.softmax(log_masses) + 0.1 / len(log_masses)
        return Mixture.from_covariances(weights, np.array(centres), np.array(covariances))


def infer_by_latent_split(screening: BranchScreening, progress: ProgressCallback) -> InferenceResult:
    """Return the posterior over the parameters and the significant branches of `screening`."""
    problem = screening.problem
    draw_count = problem.sampler_settings.draws
    generator = np.random.default_rng(problem.sampler_settings.seed)
    branch_numbers = screening.significant_branches
    progress("Making the coarse solves")
    branches = {number: _CoarseBranch(screening, number, progress) for number in branch_numbers}
    density = _EstimatedDensity(screening, list(branches.values()), generator)
    chains = _sample_density(density, draw_count, progress)

    all_states = np.concatenate(chains.states)
    all_branches = np.array(branch_numbers)[density.compute_branch_indices(all_states)]
    log_weights = np.full(len(all_states), chains.log_evidence)
    resampler = BranchResampler(screening, all_states[:, _PARAMETER_COLUMNS], all_branches, log_weights, progress)
    states = all_states[resampler.indices]
    draw_branches = all_branches[resampler.indices]
    z = states[:, _PARAMETER_COLUMNS]
    outputs = density.get_outputs(states)

    failed_fraction = estimate_failed_fraction_near(density, states, generator) if chains.failed_fraction else 0.0
    failures = [branch.check.failure for branch in branches.values()]
    failures += [chains.diagnostics.check_mixing(), check_failed_solves(failed_fraction, screening.statistics)]
    warnings = [
        ResultWarning(WarningCode.UNRESOLVED, f"The result could not be verified: {failure}.")
        for failure in failures
        if failure
    ]
    main_number = int(np.argmax(resampler.probabilities))
    main = branches[main_number]
    measurement_count = main.target.likelihood.measurement_count
    is_main = draw_branches == main_number
    error_fractions = _compute_error_fractions(main, z[is_main], outputs[is_main, measurement_count:])
    effective_counts = resampler.efficiency * chains.diagnostics.bulk_ess[_PARAMETER_COLUMNS]
    targets = {number: branch.target for number, branch in branches.items()}
    return InferenceResult(
        problem=problem,
        targets=[targets.get(number, fit.target) for number, fit in enumerate(screening.fits)],
        z=z,
        solved_predictions=outputs[:, measurement_count:],
        branch_indices=draw_branches,
        branch_probabilities=resampler.probabilities,
        log_evidence=resampler.log_mean_weight + np.log(len(branches)),
        effective_counts=np.minimum(effective_counts, draw_count),
        error_fractions=error_fractions,
        fitted=outputs[:: len(states) // FITTED_DRAW_COUNT, :measurement_count],
        noise=main.noise,
        fields=main.check.fields,
        solvers=[main.split.solver.linear_solver],
        sampler={
            "method": "pseudo-marginal",
            "surrogate": False,
            "r_hat": min(chains.diagnostics.r_hat, MAX_REPORTED_DIAGNOSTIC),
            "coarse_points": main.target.forward.point_count,
        },
        solve_count=screening.statistics.solve_count,
        warnings=[
            *warnings,
            *iterate_solver_error_warnings(problem, error_fractions, f"{len(main.split.solver.points):,} points"),
            *iterate_posterior_warnings(main.target, main.modes, z),
            *resampler.iterate_warnings(),
        ],
        solver_setting_draws={}
        if problem.solver_settings.length
        else {"length": LENGTH_PRIOR.from_normal(states[:, _LENGTH_COLUMN])},
        match_branches=screening.solution_search.match_branches,
        branch_means=screening.compute_branch_means(),
        log_evidence_error=chains.log_evidence_error,
        best_fit=(main.target, main.modes[0]),
    )


def _sample_density(density: _EstimatedDensity, draw_count: int, progress: ProgressCallback) -> Chains:
    progress("Tuning the chains")
    proposal = density.build_initial_proposal()
    pilot = adapt_proposal(density, proposal, _PILOT_COUNT, density.generator, max_rounds=3)
    return run_chains(
        density,
        pilot.resample_states(_PILOT_COUNT, density.generator),
        proposal,
        draw_count=draw_count,
        target_ess=min(_TARGET_ESS_FRACTION * draw_count, _MAX_TARGET_ESS),
        min_chain_count=_MIN_CHAIN_COUNT,
        generator=density.generator,
        progress=progress,
    )


def _compute_error_fractions(branch: _CoarseBranch, z: Floats, predictions: Floats) -> dict[str, float]:
    """Return the fraction of each variance that is due to the coarse solver and to the latent split together.

    Args:
        branch: The most probable branch.
        z: The draws on it, with shape (draws, parameters).
        predictions: For those draws, with shape (draws, solved predictions).
    """
    mode = branch.modes[0]
    likelihood = branch.target.likelihood
    parameter_count = z.shape[1]
    fractions = compute_solver_fractions(branch.target, mode.linearisation)
    gradients = np.vstack([np.eye(parameter_count), mode.linearisation.jacobian.T[likelihood.measurement_count :]])
    coarse_variances = ((gradients @ invert_precision(mode.precision)) * gradients).sum(axis=1)
    coarse_variances[parameter_count:] += likelihood.error.variance[likelihood.measurement_count :]
    # Whatever variance the draws have beyond the coarse solver's is attributed to the split.
    variance_ratios = np.maximum(np.hstack([z, predictions]).var(axis=0) / (coarse_variances + 1e-300), 1)
    names = [*likelihood.problem.priors, *get_solved_predictions(likelihood.problem)]
    pairs = zip(names, variance_ratios.tolist(), strict=True)
    return fractions | {name: 1 - (1 - fractions[name]) / ratio for name, ratio in pairs}
