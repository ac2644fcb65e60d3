"""Samples a posterior with unknown functions, by the cheapest method that passes its diagnostics.

That is the Laplace approximation if new solves confirm it, then importance sampling, and then Markov chains.

The chains are preconditioned Crank-Nicolson (pCN): a step rotates the standard normal vector behind the state, and its
acceptance depends only on how the posterior differs from the approximation. Karhunen-Loève terms that the measurements
do not inform make no difference, so efficiency does not fall as more are added. The noise parameters move with that
vector fixed, which is a non-centred parametrisation and so avoids their funnel.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from probpde.errors import CheckFailure, FailureCode, SolveError
from probpde.inference.density.laplace import LaplaceApproximation
from probpde.inference.forward.jacobians import Differentiator
from probpde.inference.forward.parameter_space import Truncation
from probpde.inference.functions.proposals import Proposal, create_proposal_job
from probpde.inference.sampling.convergence import (
    MAX_REPORTED_DIAGNOSTIC,
    MixingDiagnostics,
    compute_mixing_diagnostics,
    estimate_evidence_by_bridge,
)
from probpde.inference.sampling.importance import (
    ImportanceWeights,
    adapt_proposal,
    draw_importance_sample,
    resample_indices,
)
from probpde.inference.sampling.proposals import Mixture
from probpde.inference.sampling.result import NOT_GAUSSIAN, SamplerDescription, SamplingResult, check_failed_solves
from probpde.numerics.arrays import Floats, Indices, compute_rms
from probpde.parallel.progress import ProgressCallback

# The target ESS is this fraction of `sampler.draws`, up to a limit, since each effective draw costs at least a solve.
_TARGET_ESS_FRACTION = 0.25
_MAX_TARGET_ESS = 400
_PILOT_COUNT = 24
# The RMS error in log density, which moves an estimate by at most this fraction of its sd. It also bounds the error of
# each prediction, in its sds.
_MAX_LINEARISATION_ERROR = 0.08
# RTO is used if the sd of the pilot's log weights is above the first of these. It is applied in the directions where
# the linearisation's RMS error, in posterior sds, is above the second.
_MAX_LOG_WEIGHT_SD = 0.7
_MAX_DIRECTION_ERROR = 0.2
# Importance sampling is abandoned if the ESS over the number of draws is below this.
_MIN_EFFICIENCY = 0.15
_MIN_INDEPENDENT_DRAW_COUNT = 100
_NOISE_PILOT_COUNT = 400
_MAX_NOISE_DRAW_COUNT = 2000

_CHAIN_COUNT = 4
_MAX_START_TRIALS = 50 * _CHAIN_COUNT
# The warm-up ends when the step count times the squared angle exceeds this length.
_WARM_UP_LENGTH = 25
_MAX_WARM_UP_STEP_COUNT = 8 * _WARM_UP_LENGTH
_TARGET_ACCEPTANCE_RATE = 0.35
_INITIAL_STEP_COUNT = 110
_MAX_STEP_COUNT = 5000
# Chains that lack only length reach the R-hat threshold in about three times as many steps.
_MAX_WARMED_UP_STEP_COUNT = 3 * _MAX_STEP_COUNT
# A rotation by this angle gives an independent draw.
_INDEPENDENCE_ANGLE = math.pi / 2
# An occasional short step frees a chain that is stuck.
_SHORT_STEP_PROBABILITY = 0.15
# How many leading terms of each function, and how many of the best informed directions, must pass the mixing check.
_MONITORED_COUNT = 6


@dataclass(frozen=True, eq=False)
class _Draw:
    proposal: Proposal
    state: Floats
    outputs: Floats
    log_weight: float
    """The log of the posterior density over that of independent proposals."""


class FunctionSampler:
    def __init__(
        self,
        differentiator: Differentiator,
        truncation: Truncation,
        laplace: LaplaceApproximation,
        progress: ProgressCallback,
    ) -> None:
        self._differentiator = differentiator
        self._truncation = truncation
        self._laplace = laplace
        self._progress = progress
        self._settings = differentiator.problem.sampler_settings
        self._statistics = differentiator.forward.statistics
        self._target_ess = min(_MAX_TARGET_ESS, _TARGET_ESS_FRACTION * self._settings.draws)
        self._generator = np.random.default_rng(self._settings.seed)
        self._noise_proposal = _fit_noise_proposal(laplace, self._generator) if len(laplace.noise_indices) else None
        self._angle = _INDEPENDENCE_ANGLE
        self._proposal_count = 0
        self._failure_count = 0
        self._set_rto_directions(np.zeros(0, dtype=int))

    def sample_posterior(self) -> SamplingResult:
        method = self._settings.method
        pilot = list(filter(None, self._iterate_independent_draws(_PILOT_COUNT)))
        if method != "mcmc" and len(pilot) == _PILOT_COUNT and self._is_linearisation_accurate(pilot):
            return self._sample_laplace_approximation()
        if method == "laplace":
            return replace(self._sample_laplace_approximation(), failure=NOT_GAUSSIAN)
        if not pilot:
            raise SolveError(self._statistics.last_failure)
        if method != "mcmc" and np.std([draw.log_weight for draw in pilot]) < _MAX_LOG_WEIGHT_SD:
            result = self._sample_by_importance()
            if not result.failure:
                return result
        self._set_rto_directions(self._select_rto_directions(pilot))
        if method != "mcmc":
            result = self._sample_by_importance()
            if not result.failure or method == "importance":
                return result
        return self._sample_by_chains()

    def _set_rto_directions(self, directions: Indices) -> None:
        """This changes the proposal distribution, so the independent draws so far are discarded."""
        self._rto_directions = directions
        self._job = create_proposal_job(self._differentiator, self._truncation, self._laplace, directions)
        self._independent_draws: list[_Draw | None] = []

    def _select_rto_directions(self, pilot: Sequence[_Draw]) -> Indices:
        """Return the columns of the Laplace basis along which the linearisation error matters."""
        laplace = self._laplace
        errors = []
        for draw in pilot:
            # Each draw is assessed under its own noise, which may be far smaller than the mode's.
            gaussian = laplace.condition_on_noise(draw.proposal.noise_z)
            nonlinear_part = draw.outputs - laplace.predict_outputs(draw.state)
            shift = laplace.compute_gain_matrix(gaussian) @ nonlinear_part[: laplace.likelihood.measurement_count]
            errors.append(shift * np.linalg.norm(gaussian.precision_factor, axis=1))
        rms_errors = np.sqrt(np.square(errors).mean(axis=0))
        return np.flatnonzero(rms_errors > _MAX_DIRECTION_ERROR)

    def _is_linearisation_accurate(self, pilot: Sequence[_Draw]) -> bool:
        laplace = self._laplace
        outputs = np.array([draw.outputs for draw in pilot])
        linear_outputs = laplace.predict_outputs(np.array([draw.state for draw in pilot]))
        log_density_errors = [
            laplace.compute_log_density(draw.state, draw.outputs) - laplace.compute_log_density(draw.state, row)
            for draw, row in zip(pilot, linear_outputs, strict=True)
        ]
        predictions = slice(laplace.likelihood.measurement_count, None)
        linear_variances = linear_outputs[:, predictions].var(axis=0)
        error_variances = laplace.likelihood.error.variance[predictions]
        sds = np.sqrt(linear_variances + error_variances)
        prediction_errors = np.abs(outputs - linear_outputs)[:, predictions].mean(axis=0)
        tolerances = _MAX_LINEARISATION_ERROR * sds + 1e-9 * np.abs(linear_outputs[0, predictions])
        is_density_accurate = compute_rms(np.array(log_density_errors)) < _MAX_LINEARISATION_ERROR
        return is_density_accurate and bool(np.all(prediction_errors <= tolerances))

    def _sample_laplace_approximation(self) -> SamplingResult:
        """Draw the noise parameters by importance sampling, and the rest from their Gaussian. This needs no solve."""
        laplace = self._laplace
        count = self._settings.draws
        failure = None
        if self._noise_proposal is None:
            noise_z: Floats = np.empty((1, 0))
            noise_indices: Indices = np.zeros(count, dtype=int)
            ess = float(count)
            log_evidence = float(laplace.compute_log_marginals(noise_z)[0])
            log_evidence_error = 0.0
        else:
            noise_count = min(count, _MAX_NOISE_DRAW_COUNT)
            sample = draw_importance_sample(
                laplace.compute_log_marginals, self._noise_proposal, noise_count, self._generator
            )
            noise_z = sample.states
            noise_indices = resample_indices(sample.weights, count, self._generator)
            ess = sample.ess
            log_evidence = sample.log_evidence
            log_evidence_error = sample.log_evidence_error
            if not sample.is_reliable or ess < self._target_ess:
                failure = CheckFailure(
                    FailureCode.UNEVEN_WEIGHTS,
                    f"the noise is poorly determined (Pareto k {sample.pareto_shape:.2f}); give it, as in noise = 0.1",
                )
        states = np.empty((count, len(laplace.linearisation.state)))
        for index in np.unique(noise_indices):
            gaussian = laplace.condition_on_noise(noise_z[index])
            for row in np.flatnonzero(noise_indices == index):
                states[row] = gaussian.to_state(self._generator.standard_normal(len(laplace.free_indices)))
        return SamplingResult(
            states=states,
            effective_counts=self._repeat_ess(ess),
            log_evidence=log_evidence,
            log_evidence_error=log_evidence_error,
            description={"method": "laplace", "surrogate": True},
            failure=failure,
            outputs=laplace.predict_outputs(states),
        )

    def _sample_by_importance(self) -> SamplingResult:
        count = max(int(self._target_ess), _MIN_INDEPENDENT_DRAW_COUNT)
        while True:
            sample = ImportanceWeights(self._collect_independent_log_weights(count))
            ess = sample.ess
            is_reliable = sample.is_reliable
            is_verified = is_reliable and ess >= self._target_ess
            max_count = (6 if is_reliable else 2) * self._target_ess
            if is_verified or ess < _MIN_EFFICIENCY * count or count > max_count:
                break
            min_growth = 1.05 if is_reliable else 1.5
            count = int(count * max(1.08 * self._target_ess / ess, min_growth))
        if is_verified:
            failure = check_failed_solves(self._independent_draws.count(None) / count, self._statistics)
        else:
            failure = CheckFailure(
                FailureCode.UNEVEN_WEIGHTS,
                f"the importance weights are too uneven (Pareto k {sample.pareto_shape:.2f}, {ess:.0f} effective "
                "draws); leave `method` out of [sampler]",
            )
        indices = resample_indices(sample.weights, self._settings.draws, self._generator)
        draws = list(filter(None, (self._independent_draws[index] for index in indices)))
        if not draws:
            raise SolveError(self._statistics.last_failure)
        return SamplingResult(
            states=np.array([draw.state for draw in draws]),
            effective_counts=self._repeat_ess(ess),
            log_evidence=sample.log_evidence,
            log_evidence_error=sample.log_evidence_error,
            description=self._describe_method("importance", "pareto_k", sample.pareto_shape),
            failure=failure,
            outputs=np.array([draw.outputs for draw in draws]),
        )

    def _sample_by_chains(self) -> SamplingResult:
        self._progress("Tuning the chains")
        chains, diagnostics = self._run_chains(self._warm_up_chains())
        failed_fraction = self._failure_count / self._proposal_count
        failure = check_failed_solves(failed_fraction, self._statistics) or diagnostics.check_mixing()
        all_draws = list(itertools.chain.from_iterable(chains))
        log_evidence, log_evidence_error = estimate_evidence_by_bridge(
            self._collect_independent_log_weights(_MIN_INDEPENDENT_DRAW_COUNT),
            np.array([draw.log_weight for draw in all_draws]),
            diagnostics.min_bulk_ess,
        )
        indices = np.linspace(0, len(all_draws) - 1, self._settings.draws).round().astype(int)
        draws = [all_draws[index] for index in indices]
        return SamplingResult(
            states=np.array([draw.state for draw in draws]),
            effective_counts=self._repeat_ess(min(diagnostics.min_bulk_ess, len(draws))),
            log_evidence=log_evidence,
            log_evidence_error=log_evidence_error,
            description=self._describe_method("mcmc", "r_hat", diagnostics.r_hat),
            failure=failure,
            outputs=np.array([draw.outputs for draw in draws]),
        )

    def _warm_up_chains(self) -> list[_Draw]:
        """Tune the angle, and return the last draw of each chain. Proposals stay independent if enough are accepted."""
        walkers: list[_Draw] = []
        trial_count = 0
        while missing_count := _CHAIN_COUNT - len(walkers):
            trial_count += missing_count
            if trial_count > _MAX_START_TRIALS:
                raise SolveError(self._statistics.last_failure)
            walkers += filter(None, self._iterate_independent_draws(missing_count))
        for step_index in range(_MAX_WARM_UP_STEP_COUNT):
            walkers, acceptance_rate = self._take_step(walkers)
            factor = math.exp((acceptance_rate - _TARGET_ACCEPTANCE_RATE) / math.sqrt(1 + step_index))
            self._angle = min(self._angle * factor, _INDEPENDENCE_ANGLE)
            if step_index * self._angle**2 > _WARM_UP_LENGTH:
                break
        return walkers

    def _run_chains(self, walkers: list[_Draw]) -> tuple[list[tuple[_Draw, ...]], MixingDiagnostics]:
        """Extend the chains until they pass the mixing check, or clearly cannot within the step limit."""
        self._proposal_count = 0
        self._failure_count = 0
        history: list[list[_Draw]] = []
        step_count = _INITIAL_STEP_COUNT
        while True:
            while len(history) < step_count:
                walkers, _ = self._take_step(walkers)
                history.append(walkers)
                self._progress(f"Sampling the full model: step {len(history):,} of {step_count:,}")
            # If the chains mix slowly, the warm-up was too short as well.
            discarded_count = (step_count - _INITIAL_STEP_COUNT) // 8
            chains = list(zip(*history[discarded_count:], strict=True))
            diagnostics = self._compute_diagnostics(chains)
            max_count = _MAX_WARMED_UP_STEP_COUNT if diagnostics.is_warmed_up else _MAX_STEP_COUNT
            required_count = step_count * diagnostics.required_ess_ratio
            is_infeasible = step_count > max_count / 5 and required_count > 4 * max_count
            if diagnostics.check_mixing() is None or step_count >= max_count or is_infeasible:
                return chains, diagnostics
            step_count = min(int(step_count * diagnostics.estimate_length_factor()), max_count)

    def _compute_diagnostics(self, chains: Sequence[Sequence[_Draw]]) -> MixingDiagnostics:
        """Monitor the parameters, each function's leading terms, the best informed directions and the predictions."""
        laplace = self._laplace
        truncation = self._truncation
        states = np.array([[draw.state for draw in chain] for chain in chains]).swapaxes(0, 1)
        predictions = np.array(
            [[draw.outputs[laplace.likelihood.measurement_count :] for draw in chain] for chain in chains]
        )
        parameter_indices = np.arange(len(self._differentiator.problem.priors))
        term_indices = [
            truncation.get_indices(name)[: min(_MONITORED_COUNT, count)]
            for name, count in truncation.term_counts.items()
        ]
        coordinates = states[..., np.concatenate([parameter_indices, *term_indices])]
        projections = states[..., laplace.free_indices] @ laplace.basis[:, :_MONITORED_COUNT]
        quantities = np.concatenate([coordinates, projections, predictions.swapaxes(0, 1)], axis=-1).T
        is_varying = np.ptp(quantities, axis=(1, 2)) > 1e-12 * np.abs(quantities).max(axis=(1, 2))
        return compute_mixing_diagnostics(quantities[is_varying])

    def _take_step(self, walkers: Sequence[_Draw]) -> tuple[list[_Draw], float]:
        """Take one Metropolis step in each chain. Return the new draws and the mean acceptance probability."""
        steps = [self._propose_step(walker.proposal) for walker in walkers]
        trials = self._evaluate_proposals([proposal for proposal, _ in steps])
        new_walkers = []
        probabilities = []
        for walker, trial, (_, is_independent) in zip(walkers, trials, steps, strict=True):
            if is_independent:
                self._independent_draws.append(trial)
            probability = math.exp(min(0, trial.log_weight - walker.log_weight)) if trial else 0.0
            probabilities.append(probability)
            new_walkers.append(trial if trial and self._generator.random() < probability else walker)
        return new_walkers, float(np.mean(probabilities))

    def _propose_step(self, current: Proposal) -> tuple[Proposal, bool]:
        """Return a pCN proposal, and whether it is independent of `current`."""
        generator = self._generator
        is_short = generator.random() < _SHORT_STEP_PROBABILITY
        angle = self._angle * generator.uniform(0.1, 0.5) if is_short else self._angle
        keeps_noise = is_short or (angle < 1 and generator.random() < 0.5)
        independent = self._draw_independent_proposal()
        noise_z = current.noise_z if keeps_noise else independent.noise_z
        standard_normal = math.sin(angle) * independent.standard_normal + math.cos(angle) * current.standard_normal
        return Proposal(noise_z, standard_normal), angle == _INDEPENDENCE_ANGLE and not keeps_noise

    def _draw_independent_proposal(self) -> Proposal:
        standard_normal = self._generator.standard_normal(len(self._laplace.free_indices))
        if self._noise_proposal is None:
            return Proposal(self._laplace.noise_z, standard_normal)
        return Proposal(self._noise_proposal.draw_states(1, self._generator)[0], standard_normal)

    def _iterate_independent_draws(self, count: int) -> Iterator[_Draw | None]:
        """Yield `count` new draws, and record them for importance and bridge sampling."""
        proposals = [self._draw_independent_proposal() for _ in range(count)]
        for draw in self._evaluate_proposals(proposals):
            self._independent_draws.append(draw)
            yield draw

    def _evaluate_proposals(self, proposals: Sequence[Proposal]) -> Iterator[_Draw | None]:
        """Yield None for a proposal whose solve fails."""
        for proposal, (result, statistics) in zip(proposals, self._job.map(proposals), strict=True):
            self._statistics.add(statistics)
            self._proposal_count += 1
            if result is None:
                self._failure_count += 1
                yield None
                continue
            log_weight = result.log_weight
            if self._noise_proposal is not None:
                log_weight -= float(self._noise_proposal.compute_log_density(proposal.noise_z[None])[0])
            yield _Draw(proposal, result.state, result.outputs, log_weight)

    def _collect_independent_log_weights(self, min_count: int) -> Floats:
        """Return the log weights of all the independent draws, after adding enough to have `min_count`."""
        for _ in self._iterate_independent_draws(min_count - len(self._independent_draws)):
            self._progress(f"Sampling the full model: draw {len(self._independent_draws):,} of {min_count:,}")
        return np.array([draw.log_weight if draw else -np.inf for draw in self._independent_draws])

    def _repeat_ess(self, ess: float) -> Floats:
        """One ESS, the smallest, is reported for every parameter and function."""
        problem = self._differentiator.problem
        return np.full(len(problem.priors) + len(problem.functions), ess)

    def _describe_method(self, method: str, diagnostic_name: str, diagnostic: float) -> SamplerDescription:
        return {
            "method": method,
            "surrogate": False,
            "adjoints": bool(self._differentiator.has_adjoints),
            "bent": len(self._rto_directions),
            diagnostic_name: min(diagnostic, MAX_REPORTED_DIAGNOSTIC),
        }


def _fit_noise_proposal(laplace: LaplaceApproximation, generator: np.random.Generator) -> Mixture:
    """Return a proposal for the noise parameters, adapted to their marginal posterior in the linearised model."""
    noise_z = laplace.noise_z
    covariance = np.diag(1 / laplace.estimate_noise_precisions())
    proposal = Mixture.from_covariances([1.0], noise_z[None], covariance[None])
    proposal = proposal.mix_with(proposal.with_scale_factor(4), 0.15)
    count = _NOISE_PILOT_COUNT * (1 + len(noise_z) // 2)
    return adapt_proposal(laplace.compute_log_marginals, proposal, count, generator).proposal
