"""Markov chains that alternate between the shared unknowns and all the specimens' deviates.

The approximation only defines the coordinates and the proposals. Every step is accepted or rejected under the true
likelihood. A sweep costs two evaluations of each specimen, and the number of sweeps does not grow with the specimens.
"""

import math
from dataclasses import dataclass

import numpy as np

from probpde.inference.density.posterior_density import compute_log_prior
from probpde.inference.sampling.convergence import MixingDiagnostics, compute_mixing_diagnostics
from probpde.inference.sampling.importance import adapt_proposal
from probpde.inference.sampling.proposals import Mixture, fit_defensive_mixture
from probpde.inference.specimens.approximation import MAX_LOCAL_STEP_COUNT, Approximation, Conditional
from probpde.inference.specimens.model import OutputMap
from probpde.inference.specimens.small_matrices import (
    compute_log_determinant,
    factorise_cholesky,
    multiply_vectors,
    solve_lower,
)
from probpde.numerics.arrays import Floats
from probpde.parallel.progress import ProgressCallback

_CHAIN_COUNT = 8
_MIN_STEP_COUNT = 500
_WARM_UP_STEP_COUNT = 100
# The sweeps for each stored step. They double with each round, up to this.
_MAX_THINNING = 16
_PILOT_DRAW_COUNT = 500
_FALLBACK_WEIGHT = 0.05
# Of the proposals for a specimen. They come from its population, and so can reach another mode.
_POPULATION_WEIGHT = 0.05
_DEGREES_OF_FREEDOM = 8
_RANDOM_WALK_PERIOD = 4
# In conditional sds: the RMS error of the conditional modes that is left to the chains.
_MAX_CONDITIONAL_ERROR = 0.02
# The rank-normalised diagnostics take milliseconds for each quantity, so they are applied to the local unknowns that
# the variance of batch means shows to be the slowest.
_DIAGNOSED_LOCAL_COUNT = 8
_BATCH_LENGTH = 25


@dataclass(frozen=True)
class DeviateProposal:
    """A location and a scale for each specimen's deviates, which correct those of the approximation."""

    means: Floats
    """Shape (local unknowns, 1, specimens)."""
    factors: Floats
    """Lower Cholesky factors of the covariances, with shape (local unknowns, local unknowns, 1, specimens)."""

    def to_deviates(self, standardised: Floats) -> Floats:
        return self.means + multiply_vectors(self.factors, standardised)

    def compute_log_density(self, deviates: Floats) -> Floats:
        """That of a Student t distribution."""
        dimension = len(deviates)
        squares = (solve_lower(self.factors, deviates - self.means) ** 2).sum(axis=0)
        exponent = (_DEGREES_OF_FREEDOM + dimension) / 2
        log_constant = math.lgamma(exponent) - math.lgamma(_DEGREES_OF_FREEDOM / 2)
        log_constant -= dimension / 2 * math.log(_DEGREES_OF_FREEDOM * math.pi)
        log_scales = log_constant - compute_log_determinant(self.factors)
        return np.asarray(log_scales - exponent * np.log1p(squares / _DEGREES_OF_FREEDOM))


@dataclass(frozen=True)
class SpecimenChains:
    shared_z: Floats
    """Shape (draws, shared unknowns)."""
    local_z: Floats
    """Shape (local unknowns, draws, specimens)."""
    distinct_shared_z: Floats
    """All the stored states without their repeats, which would look like narrow modes."""
    shared_ess: Floats
    local_ess: Floats
    """Shape (local unknowns, specimens)."""
    diagnostics: MixingDiagnostics
    shared_proposal: Mixture
    deviate_proposal: DeviateProposal


class _Walkers:
    def __init__(
        self, approximation: Approximation, forward: OutputMap, shared_z: Floats, generator: np.random.Generator
    ) -> None:
        self._approximation = approximation
        self._model = approximation.model
        self._forward = forward
        self._generator = generator
        self._local_step_count = _count_local_steps(approximation, shared_z)
        self.shared_z = shared_z
        self.conditional = approximation.find_conditional(shared_z, self._local_step_count)
        self.deviates: Floats = generator.standard_normal(self.conditional.means.shape)
        self._log_likelihoods, self._log_priors = self._evaluate_densities(shared_z, self.conditional, self.deviates)

    def move_specimens(self, proposal: DeviateProposal, *, is_random_walk: bool) -> None:
        """Given the shared unknowns the specimens are independent, so each accepts or rejects its own step."""
        generator = self._generator
        dimension, *shape = self.deviates.shape
        normals = generator.standard_normal(self.deviates.shape)
        if is_random_walk:
            step_sizes = 2.4 / math.sqrt(dimension) * np.exp(generator.uniform(-2, 0.3, shape))
            trials = self.deviates + step_sizes * multiply_vectors(proposal.factors, normals)
        else:
            scales = np.sqrt(_DEGREES_OF_FREEDOM / generator.chisquare(_DEGREES_OF_FREEDOM, shape))
            transposed_factors = self.conditional.precision_factors.swapaxes(0, 1)
            population_trials = multiply_vectors(transposed_factors, normals - self.conditional.means)
            is_from_population = generator.random(shape) < _POPULATION_WEIGHT
            trials = np.where(is_from_population, population_trials, proposal.to_deviates(scales * normals))
        log_likelihoods, log_priors = self._evaluate_densities(self.shared_z, self.conditional, trials)
        log_ratios = log_likelihoods + log_priors - self._log_likelihoods - self._log_priors
        if not is_random_walk:
            log_ratios += _compute_log_proposal(proposal, self.deviates, self._log_priors)
            log_ratios -= _compute_log_proposal(proposal, trials, log_priors)
        is_accepted = log_ratios > -generator.standard_exponential(shape)
        np.copyto(self.deviates, trials, where=is_accepted)
        np.copyto(self._log_likelihoods, log_likelihoods, where=is_accepted)
        np.copyto(self._log_priors, log_priors, where=is_accepted)

    def move_shared(self, proposal: Mixture, *, is_random_walk: bool) -> None:
        """The deviates stay fixed, so each specimen follows its conditional distribution."""
        if is_random_walk:
            trials = proposal.perturb_states(self.shared_z, self._generator)
            log_ratios = np.zeros(len(trials))
        else:
            trials = proposal.draw_states(len(self.shared_z), self._generator)
            log_ratios = np.subtract(*np.split(proposal.compute_log_density(np.vstack([self.shared_z, trials])), 2))
        conditional = self._approximation.find_conditional(trials, self._local_step_count)
        log_likelihoods, log_priors = self._evaluate_densities(trials, conditional, self.deviates)
        log_ratios += (log_likelihoods + log_priors - self._log_likelihoods - self._log_priors).sum(axis=1)
        log_ratios += compute_log_prior(trials) - compute_log_prior(self.shared_z)
        is_accepted = (log_ratios > -self._generator.standard_exponential(len(trials)))[:, None]
        self.shared_z = np.where(is_accepted, trials, self.shared_z)
        self.conditional = Conditional(
            *(np.where(is_accepted, *pair) for pair in zip(conditional, self.conditional, strict=True))
        )
        np.copyto(self._log_likelihoods, log_likelihoods, where=is_accepted)
        np.copyto(self._log_priors, log_priors, where=is_accepted)

    def _evaluate_densities(
        self, shared_z: Floats, conditional: Conditional, deviates: Floats
    ) -> tuple[Floats, Floats]:
        """Return the log likelihoods, and the log prior densities of the deviates."""
        local_z = conditional.to_local_z(deviates)
        log_likelihoods = self._model.compute_log_likelihoods(self._forward, shared_z, local_z)
        return log_likelihoods, compute_deviate_log_prior(conditional, local_z)


def compute_deviate_log_prior(conditional: Conditional, local_z: Floats) -> Floats:
    return conditional.log_jacobians - 0.5 * ((local_z**2).sum(axis=0) + len(local_z) * math.log(math.tau))


def run_specimen_chains(
    approximation: Approximation, forward: OutputMap, generator: np.random.Generator, progress: ProgressCallback
) -> SpecimenChains:
    """Run longer and longer rounds until one passes the diagnostics. The last may still fail them."""
    model = approximation.model
    draw_count = model.problem.sampler_settings.draws
    covariance = approximation.shared_factor @ approximation.shared_factor.T
    laplace_proposal = Mixture.from_covariances([1.0], approximation.shared_mode[None], covariance[None])
    pilot = adapt_proposal(
        approximation.compute_log_marginal, laplace_proposal, _PILOT_DRAW_COUNT, generator, max_rounds=4
    )
    fallback = pilot.proposal.with_scale_factor(1.5)
    walkers = _Walkers(approximation, forward, pilot.resample_states(_CHAIN_COUNT, generator), generator)
    identity = np.eye(len(model.local_priors))[..., None, None]
    deviate_proposal = DeviateProposal(np.zeros_like(approximation.local_mode), identity)
    progress(f"Running chains for {model.specimen_count:,} specimens")

    def fit_shared_proposal(shared_z: Floats) -> Mixture:
        states = generator.permutation(shared_z.reshape(-1, shared_z.shape[-1]))
        return fit_defensive_mixture(states, float(_estimate_ess(shared_z).min()), fallback, _FALLBACK_WEIGHT)

    shared_z, _, deviate_proposal = _run_round(walkers, pilot.proposal, deviate_proposal, _WARM_UP_STEP_COUNT, 1)
    shared_proposal = fit_shared_proposal(shared_z).mix_with(pilot.proposal, 0.3)
    half_length = math.ceil(max(_MIN_STEP_COUNT, draw_count / _CHAIN_COUNT) / 2)
    shared_z, local_z, deviate_proposal = _run_round(walkers, shared_proposal, deviate_proposal, 2 * half_length, 1)
    thinning = 1
    while True:
        shared_proposal = fit_shared_proposal(shared_z)
        local_ess = _estimate_ess(local_z)
        slowest = np.argsort(local_ess, axis=None)[:_DIAGNOSED_LOCAL_COUNT]
        diagnosed_z = np.concatenate([shared_z, local_z.reshape(*shared_z.shape[:2], -1)[..., slowest]], axis=-1)
        diagnostics = compute_mixing_diagnostics(diagnosed_z.T)
        if thinning == _MAX_THINNING or not diagnostics.check_mixing():
            break
        progress(f"Running chains: {diagnostics.min_bulk_ess:.0f} effective draws, R-hat {diagnostics.r_hat:.3f}")
        thinning *= 2
        # Chains that lack only length keep their history, thinned so that the memory stays the same.
        retained_count = half_length if diagnostics.is_warmed_up else 0
        shared_z[:retained_count] = shared_z[1 : 2 * retained_count : 2]
        local_z[:retained_count] = local_z[1 : 2 * retained_count : 2]
        shared_z[retained_count:], local_z[retained_count:], deviate_proposal = _run_round(
            walkers, shared_proposal, deviate_proposal, 2 * half_length - retained_count, thinning
        )
    flat_shared_z = shared_z.reshape(-1, shared_z.shape[-1])
    selected = np.linspace(0, len(flat_shared_z) - 1, draw_count).astype(int)
    flat_local_z = local_z.reshape(len(flat_shared_z), *local_z.shape[2:]).swapaxes(0, 1)
    return SpecimenChains(
        flat_shared_z[selected],
        flat_local_z if draw_count == len(flat_shared_z) else flat_local_z[:, selected],
        np.unique(flat_shared_z, axis=0),
        np.minimum(diagnostics.bulk_ess[: shared_z.shape[-1]], draw_count),
        np.minimum(local_ess, draw_count),
        diagnostics,
        shared_proposal,
        deviate_proposal,
    )


def _run_round(
    walkers: _Walkers, shared_proposal: Mixture, deviate_proposal: DeviateProposal, length: int, thinning: int
) -> tuple[Floats, Floats, DeviateProposal]:
    """Return `shared_z` and `local_z` with the leading axes (steps, chains), and a proposal fitted to the deviates."""
    dimension, _, specimen_count = walkers.deviates.shape
    shared_z = np.empty((length, *walkers.shared_z.shape))
    local_z = np.empty((length, _CHAIN_COUNT, dimension, specimen_count))
    sums = np.zeros((dimension, specimen_count))
    # A few draws of the approximation keep the covariance of a specimen that never moved from being singular.
    products = np.eye(dimension)[..., None] * np.full(specimen_count, float(_CHAIN_COUNT))
    for step in range(length):
        for sweep in range(step * thinning, (step + 1) * thinning):
            is_random_walk = sweep % _RANDOM_WALK_PERIOD == _RANDOM_WALK_PERIOD - 1
            if dimension:
                walkers.move_specimens(deviate_proposal, is_random_walk=is_random_walk)
            walkers.move_shared(shared_proposal, is_random_walk=is_random_walk)
        shared_z[step] = walkers.shared_z
        local_z[step] = walkers.conditional.to_local_z(walkers.deviates).swapaxes(0, 1)
        sums += walkers.deviates.sum(axis=1)
        products += np.einsum("kcs,lcs->kls", walkers.deviates, walkers.deviates)
    count = (length + 1) * _CHAIN_COUNT
    means = sums / count
    factors = factorise_cholesky(products / count - means * means[:, None])
    return shared_z, local_z, DeviateProposal(means[:, None], factors[:, :, None])


def _compute_log_proposal(proposal: DeviateProposal, deviates: Floats, log_priors: Floats) -> Floats:
    fitted = (1 - _POPULATION_WEIGHT) * np.exp(proposal.compute_log_density(deviates))
    return np.log(fitted + _POPULATION_WEIGHT * np.exp(log_priors))


def _count_local_steps(approximation: Approximation, shared_z: Floats) -> int:
    """Return how many steps find the conditional modes at `shared_z`. Chains need a count that never changes."""
    exact = approximation.find_conditional(shared_z)
    for count in range(1, MAX_LOCAL_STEP_COUNT):
        offsets = approximation.find_conditional(shared_z, count).means - exact.means
        errors = multiply_vectors(exact.precision_factors.swapaxes(0, 1), offsets)
        if not (errors**2).sum(axis=(0, 2)).max() > _MAX_CONDITIONAL_ERROR:
            return count
    return MAX_LOCAL_STEP_COUNT


def _estimate_ess(draws: Floats) -> Floats:
    """Return the effective sample size from the variance of batch means, for `draws` of shape (steps, chains, ...)."""
    batch_count = len(draws) // _BATCH_LENGTH
    batches = draws[: batch_count * _BATCH_LENGTH].reshape(batch_count, _BATCH_LENGTH, *draws.shape[1:])
    batch_means = batches.mean(axis=1)
    between_variance = batch_means.var(axis=(0, 1), ddof=1)
    within_variance = np.mean([batch.var(axis=0).mean(axis=0) for batch in batches], axis=0)
    ratios = (within_variance + between_variance) / np.maximum(between_variance, 1e-300)
    return np.asarray(np.maximum(batch_count * draws.shape[1] * ratios, 1))
