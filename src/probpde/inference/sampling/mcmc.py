"""Metropolis-Hastings chains that alternate independence and random-walk steps, both from a fitted mixture."""

import math
from dataclasses import dataclass

import numpy as np

from probpde.inference.sampling.convergence import (
    MixingDiagnostics,
    compute_mixing_diagnostics,
    estimate_evidence_by_bridge,
)
from probpde.inference.sampling.log_density import LogDensity, floor_log_values
from probpde.inference.sampling.proposals import Mixture, fit_defensive_mixture
from probpde.numerics.arrays import Floats
from probpde.parallel.progress import ProgressCallback

_MIN_STEP_COUNT = 150
# Each round is twice as long as the one before.
_MAX_ROUNDS = 5
# R-hat - 1 falls in inverse proportion to the length, so chains that are warmed up need about three times theirs.
_MAX_EXTENSION_FACTOR = 6
_FALLBACK_WEIGHT = 0.05
_NEARBY_TEST_COUNT = 300


@dataclass(frozen=True)
class Chains:
    states: Floats
    """Shape (chains, steps, dimension)."""
    diagnostics: MixingDiagnostics
    failed_fraction: float
    """The fraction of the proposals at which the density could not be evaluated."""
    log_evidence: float
    """By bridge sampling between the draws and the independent proposals."""
    log_evidence_error: float


class Walkers:
    """The current states of several chains, which step together.

    Attributes:
        states: Shape (chains, dimension).
        log_densities: At `states`, with shape (chains,).
        failure_count: The number of proposals at which the density could not be evaluated.
        proposal_log_weights: For each independence step, the log of the density over the proposal's at the trials.
        state_log_weights: The same at `states`, before the step.
    """

    def __init__(
        self, log_density: LogDensity, states: Floats, log_densities: Floats, generator: np.random.Generator
    ) -> None:
        self._log_density = log_density
        self._generator = generator
        self.states = states.copy()
        self.log_densities = log_densities.copy()
        self.reset_statistics()

    def reset_statistics(self) -> None:
        self.failure_count = 0
        self.proposal_log_weights: list[Floats] = []
        self.state_log_weights: list[Floats] = []

    def take_step(self, proposal: Mixture, step_index: int) -> Floats:
        """Take one Metropolis-Hastings step in each chain, and return a copy of the new states.

        Two of every three are independence steps, which can cross between modes. The third is a random-walk step.
        """
        count = len(self.states)
        is_independent = step_index % 3 != 2
        if is_independent:
            trials = proposal.draw_states(count, self._generator)
            trial_proposal_log_densities = proposal.compute_log_density(trials)
            log_hastings_ratios = proposal.compute_log_density(self.states) - trial_proposal_log_densities
        else:
            trials = proposal.perturb_states(self.states, self._generator)
            log_hastings_ratios = np.zeros(count)
        trial_log_densities = self._log_density(trials)
        self.failure_count += int(np.isnan(trial_log_densities).sum())
        if is_independent:
            self.proposal_log_weights.append(trial_log_densities - trial_proposal_log_densities)
            self.state_log_weights.append(self.log_densities - trial_proposal_log_densities - log_hastings_ratios)
        log_uniforms = -self._generator.standard_exponential(count)
        is_accepted = log_uniforms < trial_log_densities - self.log_densities + log_hastings_ratios
        self.states[is_accepted] = trials[is_accepted]
        self.log_densities[is_accepted] = trial_log_densities[is_accepted]
        return self.states.copy()


def fit_chain_proposal(states: Floats, ess: float, fallback: Mixture) -> Mixture:
    return fit_defensive_mixture(states, ess, fallback, _FALLBACK_WEIGHT)


def run_chains(
    log_density: LogDensity,
    population: Floats,
    fallback: Mixture,
    *,
    draw_count: int,
    target_ess: float,
    generator: np.random.Generator,
    progress: ProgressCallback,
    min_chain_count: int = 24,
) -> Chains:
    """Run chains in rounds of doubling length, until the warm-up is over and the bulk ESS reaches `target_ess`.

    Each round fits its proposal to the round before, which then counts as warm-up and is discarded. The last round is
    extended, with its proposal fixed, until it passes `check_mixing`.

    Args:
        log_density: The distribution to sample.
        population: Approximate draws of it, with shape (draws, dimension). The chains start from some of them.
        fallback: A component of every proposal.
        draw_count: The minimum number of states over all chains.
        target_ess: The bulk ESS at which no new round is started.
        generator: The source of random numbers.
        progress: Receives the diagnostics after each extension.
        min_chain_count: There are more chains in high dimensions.

    Returns:
        The last round, which may still fail `check_mixing`.
    """
    dimension = population.shape[1]
    chain_count = max(min_chain_count, 2 * dimension)
    initial_states = population[generator.choice(len(population), chain_count, replace=False)]
    walkers = Walkers(log_density, initial_states, floor_log_values(log_density(initial_states)), generator)
    proposal = fit_chain_proposal(population, len(population) / 2, fallback)
    round_length = max(_MIN_STEP_COUNT, math.ceil(draw_count / chain_count))
    empty_history = np.empty((chain_count, 0, dimension))
    chains = _extend_chains(walkers, proposal, empty_history, round_length, progress)
    for _ in range(_MAX_ROUNDS - 1):
        ess = chains.diagnostics.min_bulk_ess
        if ess >= target_ess and chains.diagnostics.is_warmed_up:
            break
        population_states = population[generator.choice(len(population), chain_count * round_length // 4)]
        training_states = generator.permutation(np.vstack([*chains.states, population_states]))
        proposal = fit_chain_proposal(training_states, len(population) + 4 * ess, fallback)
        walkers.reset_statistics()
        round_length *= 2
        chains = _extend_chains(walkers, proposal, empty_history, round_length, progress)
    while chains.diagnostics.is_warmed_up and chains.diagnostics.check_mixing():
        length = chains.states.shape[1]
        if length >= _MAX_EXTENSION_FACTOR * round_length:
            break
        step_count = math.ceil((chains.diagnostics.estimate_length_factor() - 1) * length)
        chains = _extend_chains(walkers, proposal, chains.states, step_count, progress)
    return chains


def _extend_chains(
    walkers: Walkers, proposal: Mixture, history: Floats, step_count: int, progress: ProgressCallback
) -> Chains:
    """Append `step_count` steps to `history`, which has shape (chains, steps, dimension)."""
    steps = [walkers.take_step(proposal, step_index) for step_index in range(step_count)]
    states = np.concatenate([history, np.stack(steps, axis=1)], axis=1)
    diagnostics = compute_mixing_diagnostics(np.moveaxis(states, -1, 0))
    log_evidence, log_evidence_error = estimate_evidence_by_bridge(
        np.concatenate(walkers.proposal_log_weights),
        np.concatenate(walkers.state_log_weights),
        diagnostics.min_bulk_ess,
    )
    progress(f"Running chains: {diagnostics.min_bulk_ess:.0f} effective draws, R-hat {diagnostics.r_hat:.3f}")
    failed_fraction = walkers.failure_count / (states.shape[0] * states.shape[1])
    return Chains(states, diagnostics, failed_fraction, log_evidence, log_evidence_error)


def estimate_failed_fraction_near(log_density: LogDensity, draws: Floats, generator: np.random.Generator) -> float:
    """Return the fraction of random points near the posterior `draws` at which `log_density` is NaN."""
    first, second, third = (draws[generator.integers(len(draws), size=_NEARBY_TEST_COUNT)] for _ in range(3))
    log_densities = log_density(first + 0.3 * (second - third))
    return float(np.isnan(log_densities).mean())
