"""Selects the cheapest sampler that passes its diagnostics, for a posterior without unknown functions.

A surrogate that new solves confirm is tried first, and then the solver itself. On either, importance sampling comes
first, and then SMC followed by Markov chains.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import special

from probpde.errors import CheckFailure, FailureCode
from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.forward.forward_model import ForwardMap, has_failed, has_no_solution, is_solved
from probpde.inference.optimisation.mode_search import PriorScan, sample_prior_points
from probpde.inference.optimisation.parameter_modes import ParameterMode
from probpde.inference.sampling.convergence import MAX_REPORTED_DIAGNOSTIC
from probpde.inference.sampling.coverage import extend_proposal, find_uncovered_states
from probpde.inference.sampling.density_surrogate import SmoothTerms, fit_density_surrogate
from probpde.inference.sampling.funnels import build_funnel_proposal
from probpde.inference.sampling.importance import (
    ImportanceSample,
    adapt_proposal,
    cover_heavy_draws,
    draw_importance_sample,
    resample_indices,
)
from probpde.inference.sampling.laplace_mixture import build_laplace_mixture
from probpde.inference.sampling.log_density import LogDensity
from probpde.inference.sampling.mcmc import estimate_failed_fraction_near, run_chains
from probpde.inference.sampling.proposals import Mixture, fit_mixture
from probpde.inference.sampling.result import NOT_GAUSSIAN, SamplingResult, check_failed_solves
from probpde.inference.sampling.ridges import has_uncovered_ridge_segment, trace_ridge
from probpde.inference.sampling.smc import run_smc
from probpde.inference.sampling.surrogate_validation import is_surrogate_accurate
from probpde.inference.sampling.surrogates import Surrogate, SurrogatePlan, list_surrogate_plans
from probpde.numerics.arrays import Floats
from probpde.parallel.progress import ProgressCallback

# The samplers aim for an ESS of this fraction of `sampler.draws`.
_TARGET_ESS_FRACTION = 0.25
# An importance sample is unverified if its ESS is below this fraction of the target.
_MIN_FRACTION_OF_TARGET_ESS = 0.6
# In posterior sds, in every coordinate. Failed solves count only within this distance of the mean.
_MAX_BULK_DISTANCE = 3

# Laplace's method is verified against an importance sample of the true density. That sample needs this ESS; the means
# may then differ by this many sds, and the logarithms of the sds by this much.
_MIN_LAPLACE_REFERENCE_ESS = 100
_MAX_LAPLACE_MEAN_ERROR = 0.4
_MAX_LAPLACE_LOG_SD_ERROR = 0.2
_LAPLACE_REFERENCE_COUNT = 600

# Of the training solves: if more than this fraction fail there is no surrogate, and if more have no solution there is
# no polynomial.
_MAX_UNSOLVED_FRACTION = 0.1
_MIN_TRAINING_POINT_COUNT = 4
# With a smaller ESS, an adapted proposal is neither drawn from again nor used to choose training points.
_MIN_ADAPTED_ESS = 200
# The array entries in one evaluation of the likelihood, above which a surrogate of the log density is tried.
_MAX_CHEAP_LIKELIHOOD_ENTRIES = 1000
# The factor by which whitening drift and offsets multiplies the cost of an entry.
_CORRELATED_ERRORS_COST = 5
# Each draw costs a solve, so with a lower ratio of ESS to draws the sample is not enlarged.
_MIN_SOLVER_EFFICIENCY = 0.1

_MIN_SURROGATE_DRAW_COUNT = 4000
_MAX_SURROGATE_PILOT_COUNT = 30_000
_MAX_REDRAW_COUNT = 2
_MIN_SOLVER_DRAW_COUNT = 1000
_MCMC_PILOT_COUNT = 2000
_MCMC_POPULATION_SIZE = 600


class Sampler:
    def __init__(
        self, target: PosteriorDensity, modes: Sequence[ParameterMode], scan: PriorScan, progress: ProgressCallback
    ) -> None:
        """`modes` are the significant ones, largest first, and `scan` is the mode search's sample of the prior."""
        self._target = target
        self._forward = target.forward
        self._modes = modes
        self._scan = scan
        self._progress = progress
        self._settings = target.forward.problem.sampler_settings
        self._target_ess = _TARGET_ESS_FRACTION * self._settings.draws
        self._generator = np.random.default_rng(self._settings.seed)
        self._solver_density = target.make_log_density(target.forward)
        self._laplace_proposal = build_laplace_mixture(modes)
        self._training_z: Floats = np.empty((0, target.dimension))
        self._training_outputs: Floats = np.empty((0, target.forward.readout.size))
        self._initial_proposal, self._has_ridge = self._build_initial_proposal()

    def sample_posterior(self) -> SamplingResult:
        method = self._settings.method
        if method == "laplace":
            return self._sample_laplace_approximation()
        if method in ("smc", "mcmc"):
            return self._sample_by_chains(method, self._forward)
        if method == "auto" and self._scan.is_rugged:
            return self._sample_by_chains("smc", self._forward)
        if result := self._try_surrogates():
            return result
        result = self._sample_solver_by_importance()
        if method == "auto" and result.failure:
            return self._sample_by_chains("smc", self._forward)
        return result

    def _build_initial_proposal(self) -> tuple[Mixture, bool]:
        """Return the Laplace mixture with any funnel or ridge of the two largest modes, and whether one has a ridge."""
        proposal = self._laplace_proposal
        has_ridge = False
        for mode in self._modes[:2]:
            if funnel := build_funnel_proposal(self._target, mode):
                proposal = proposal.mix_with(funnel, 0.8 / min(len(self._modes), 3))
            if ridge := trace_ridge(self._target, mode, self._generator):
                proposal = proposal.mix_with(ridge.proposal, 0.8 if proposal is self._laplace_proposal else 0.4)
                self._solve_and_record(ridge.states)
                has_ridge = True
        return proposal, has_ridge

    def _try_surrogates(self) -> SamplingResult | None:
        """Return the sample of the first surrogate that the solver confirms, or None if the solver must be sampled."""
        if self._has_ridge:
            self._cover_scan(self._initial_proposal, float(special.logsumexp([mode.log_mass for mode in self._modes])))
        training_proposal = self._initial_proposal
        plans = list_surrogate_plans(self._forward)
        # The points of a ridge's profile all lie on its crest, so they do not replace those of the first plan.
        min_count = len(self._training_z) // len(self._modes) + plans[0].solves_per_mode
        plans = [
            SurrogatePlan(min_count),
            *(plan for plan in plans if plan.solves_per_mode > min_count or plan.is_spline),
        ]
        for solves_per_mode, is_spline in plans:
            self._extend_training_set(training_proposal, solves_per_mode)
            self._progress(f"Sampling, with a surrogate of {len(self._training_z)} solves")
            outputs = self._training_outputs
            is_failed = has_failed(outputs)
            if is_failed.mean() > _MAX_UNSOLVED_FRACTION or is_solved(outputs).sum() < _MIN_TRAINING_POINT_COUNT:
                return None
            if not is_spline and has_no_solution(outputs).mean() > _MAX_UNSOLVED_FRACTION:
                continue
            # Only a spline represents the region that has no solution.
            is_usable = ~is_failed if is_spline else is_solved(outputs)
            unsolvable_z = self._training_z[is_usable & has_no_solution(outputs)]
            surrogate = Surrogate(
                self._target, self._modes, self._training_z[is_usable], outputs[is_usable], is_spline=is_spline
            )
            sample = self._draw_surrogate_sample(self._build_surrogate_density(surrogate))
            proposal = sample.proposal
            result = self._resample_draws(sample, surrogate)
            is_confirmed = self._is_surrogate_accurate(surrogate, result.states, proposal, unsolvable_z)
            if is_confirmed and result.failure and self._settings.method == "auto":
                result = self._sample_by_chains("smc", surrogate)
                fitted = fit_mixture(result.states, result.effective_counts.min())
                proposal = fitted.mix_with(self._initial_proposal, 0.1)
                is_confirmed = self._is_surrogate_accurate(surrogate, result.states, proposal, unsolvable_z)
            # A sampler that fails on an accurate surrogate would fail on the solver too.
            if is_confirmed and not self._cover_scan(proposal, result.log_evidence):
                return result
            if sample.ess > _MIN_ADAPTED_ESS:
                training_proposal = proposal.mix_with(self._initial_proposal, 0.5)
        return None

    def _extend_training_set(self, proposal: Mixture, solves_per_mode: int) -> None:
        missing_count = len(self._modes) * solves_per_mode - len(self._training_z)
        if missing_count <= 0:
            return
        if proposal is self._laplace_proposal:
            normal_points = 1.7 * sample_prior_points(solves_per_mode, self._target)
            components = zip(proposal.centres, proposal.cholesky_factors, strict=True)
            z = np.vstack([centre + normal_points @ factor.T for centre, factor in components])
        else:
            z = proposal.with_scale_factor(1.6).draw_states(missing_count, self._generator)
        self._solve_and_record(z)

    def _solve_and_record(self, z: Floats) -> Floats:
        """Return the outputs at `z`, and add the solves to the training set of the next surrogate."""
        solver_outputs = self._forward.compute_solver_outputs(z)
        self._training_z = np.vstack([self._training_z, z])
        self._training_outputs = np.vstack([self._training_outputs, solver_outputs])
        return self._forward.apply_readout(z, solver_outputs)

    def _build_surrogate_density(self, surrogate: Surrogate) -> LogDensity:
        log_density = self._target.make_log_density(surrogate)
        likelihood = self._target.likelihood
        entry_count = likelihood.measurement_count * (2 + likelihood.total_error.factor.shape[1])
        if (structure := self._forward.problem.error_structure) and structure.correlated_errors:
            entry_count *= _CORRELATED_ERRORS_COST
        if entry_count > _MAX_CHEAP_LIKELIHOOD_ENTRIES and len(self._modes) == 1:
            return fit_density_surrogate(log_density, self._modes[0], self._split_density(surrogate))
        return log_density

    def _split_density(self, surrogate: Surrogate) -> SmoothTerms | None:
        structure = self._forward.problem.error_structure
        if not (structure and structure.size_mixture):
            return None
        return SmoothTerms(
            partial(self._target.evaluate_terms, surrogate),
            self._target.combine_terms,
            self._forward.output_parameter_indices,
        )

    def _draw_surrogate_sample(self, log_density: LogDensity) -> ImportanceSample:
        """Adapt the proposal, and then draw enough for an ESS of three times `sampler.draws`."""
        dimension = self._target.dimension
        pilot_count = int(np.clip(5 * dimension**2, _MIN_SURROGATE_DRAW_COUNT, _MAX_SURROGATE_PILOT_COUNT))
        max_rounds = 5 + dimension // 4
        pilot = adapt_proposal(log_density, self._initial_proposal, pilot_count, self._generator, max_rounds=max_rounds)
        if pilot.ess < _MIN_ADAPTED_ESS:
            return pilot
        count = int(3 * self._settings.draws * pilot_count / max(pilot.ess, 0.2 * pilot_count))
        count = max(count, _MIN_SURROGATE_DRAW_COUNT)
        sample = draw_importance_sample(log_density, pilot.proposal, count, self._generator)
        for _ in range(_MAX_REDRAW_COUNT):
            if sample.is_reliable:
                break
            # A larger sample meets thin parts of the posterior that the pilot did not. Chains take ten times as long.
            sample = draw_importance_sample(log_density, cover_heavy_draws(sample), count, self._generator)
        return sample

    def _is_surrogate_accurate(
        self, surrogate: Surrogate, draws: Floats, proposal: Mixture, unsolvable_z: Floats
    ) -> bool:
        return is_surrogate_accurate(
            self._target,
            surrogate,
            self._solve_and_record,
            draws=draws,
            proposal=proposal,
            unsolvable_z=unsolvable_z,
            generator=self._generator,
        )

    def _cover_scan(self, proposal: Mixture, log_evidence: float) -> bool:
        """Extend the initial proposal to any scanned point that `proposal` misses, and return whether there was one."""
        states = find_uncovered_states(self._target, self._scan, proposal, log_evidence)
        if len(states):
            self._solve_and_record(states)
            self._initial_proposal = extend_proposal(self._target, self._initial_proposal, states)
        return bool(len(states))

    def _sample_solver_by_importance(self) -> SamplingResult:
        self._progress("Sampling the full model")
        proposal = self._initial_proposal.mix_with_prior(0.1)
        sample = adapt_proposal(self._solver_density, proposal, _MIN_SOLVER_DRAW_COUNT, self._generator, max_rounds=4)
        efficiency = sample.ess / len(sample.states)
        if efficiency > _MIN_SOLVER_EFFICIENCY:
            count = max(int(1.3 * self._target_ess / efficiency), _MIN_SOLVER_DRAW_COUNT)
            sample = draw_importance_sample(self._solver_density, sample.proposal, count, self._generator)
        return self._resample_draws(sample, self._forward)

    def _resample_draws(self, sample: ImportanceSample, forward_map: ForwardMap) -> SamplingResult:
        """Return equally weighted draws from `sample`, whose density was evaluated with `forward_map`."""
        indices = resample_indices(sample.weights, self._settings.draws, self._generator)
        draws = sample.states[indices]
        resampled_ess = len(indices) ** 2 / float((np.bincount(indices) ** 2).sum())
        ess = min(sample.ess, resampled_ess)
        failure = check_failed_solves(_compute_failed_fraction(sample), self._forward.statistics)
        if not (sample.is_reliable and ess >= _MIN_FRACTION_OF_TARGET_ESS * self._target_ess):
            failure = CheckFailure(
                FailureCode.UNEVEN_WEIGHTS,
                f"the importance weights are too uneven (Pareto k {sample.pareto_shape:.2f}, {ess:.0f} effective "
                'draws); set method = "smc" in [sampler], or leave it out',
            )
        elif self._has_ridge and has_uncovered_ridge_segment(self._target, forward_map, sample, draws):
            failure = CheckFailure(
                FailureCode.INCOMPLETE_SAMPLE,
                'the importance sample misses part of a ridge; set method = "smc" in [sampler], or leave it out',
            )
        return SamplingResult(
            states=draws,
            effective_counts=np.full(self._target.dimension, ess),
            log_evidence=sample.log_evidence,
            log_evidence_error=sample.log_evidence_error,
            description={
                "method": "importance",
                "surrogate": isinstance(forward_map, Surrogate),
                "pareto_k": min(sample.pareto_shape, MAX_REPORTED_DIAGNOSTIC),
            },
            failure=failure,
            forward_map=forward_map,
        )

    def _sample_by_chains(self, method: str, forward_map: ForwardMap) -> SamplingResult:
        """Run chains from SMC particles if `method` is "smc", and otherwise from a pilot importance sample."""
        log_density = self._target.make_log_density(forward_map)
        fallback = self._initial_proposal.mix_with_prior(0.5)
        if method == "smc":
            population = run_smc(log_density, self._initial_proposal, self._generator, self._progress)
        else:
            pilot = draw_importance_sample(log_density, fallback, _MCMC_PILOT_COUNT, self._generator)
            population = pilot.resample_states(_MCMC_POPULATION_SIZE, self._generator)
        draw_count = self._settings.draws
        chains = run_chains(
            log_density,
            population,
            fallback,
            draw_count=draw_count,
            target_ess=self._target_ess,
            generator=self._generator,
            progress=self._progress,
        )
        z = np.concatenate(chains.states)
        draws = z[np.linspace(0, len(z) - 1, draw_count).astype(int)]
        failed_fraction = 0.0
        if chains.failed_fraction:
            failed_fraction = estimate_failed_fraction_near(log_density, draws, self._generator)
        diagnostics = chains.diagnostics
        return SamplingResult(
            states=draws,
            effective_counts=np.minimum(diagnostics.bulk_ess, draw_count),
            log_evidence=chains.log_evidence,
            log_evidence_error=chains.log_evidence_error,
            description={
                "method": method,
                "surrogate": isinstance(forward_map, Surrogate),
                "r_hat": min(diagnostics.r_hat, MAX_REPORTED_DIAGNOSTIC),
            },
            failure=diagnostics.check_mixing() or check_failed_solves(failed_fraction, self._forward.statistics),
            forward_map=forward_map,
        )

    def _sample_laplace_approximation(self) -> SamplingResult:
        """Draw from a Gaussian in `z` at each mode, and verify the draws against the true density."""
        proposal = self._laplace_proposal
        masses = special.softmax([mode.log_mass for mode in self._modes])
        components = self._generator.choice(len(masses), self._settings.draws, p=masses)
        standard_normal = self._generator.standard_normal((len(components), self._target.dimension))
        offsets = np.einsum("nij,nj->ni", proposal.cholesky_factors[components], standard_normal)
        draws = proposal.centres[components] + offsets
        reference = draw_importance_sample(self._solver_density, proposal, _LAPLACE_REFERENCE_COUNT, self._generator)
        failure = check_failed_solves(_compute_failed_fraction(reference), self._forward.statistics)
        uncovered_states = find_uncovered_states(self._target, self._scan, proposal, reference.log_evidence)
        if len(uncovered_states) or not _has_matching_moments(draws, reference):
            failure = NOT_GAUSSIAN
        return SamplingResult(
            states=draws,
            effective_counts=np.full(self._target.dimension, float(len(draws))),
            log_evidence=reference.log_evidence,
            log_evidence_error=reference.log_evidence_error,
            description={"method": "laplace", "surrogate": False},
            failure=failure,
            forward_map=self._forward,
        )


def _has_matching_moments(draws: Floats, reference: ImportanceSample) -> bool:
    mean, sd = reference.compute_moments()
    sd += 1e-300
    has_close_mean = np.abs(draws.mean(axis=0) - mean) < _MAX_LAPLACE_MEAN_ERROR * sd
    has_close_sd = np.abs(np.log(draws.std(axis=0) / sd)) < _MAX_LAPLACE_LOG_SD_ERROR
    return bool(np.all(has_close_mean & has_close_sd)) and reference.ess > _MIN_LAPLACE_REFERENCE_ESS


def _compute_failed_fraction(sample: ImportanceSample) -> float:
    """Return the fraction of the proposals in the bulk of the posterior whose solve failed."""
    mean, sd = sample.compute_moments()
    is_in_bulk = np.all(np.abs(sample.states - mean) <= _MAX_BULK_DISTANCE * sd, axis=1)
    if not is_in_bulk.any():
        return 1.0
    return float(np.isnan(sample.log_weights[is_in_bulk]).mean())
