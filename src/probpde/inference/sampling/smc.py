"""Sequential Monte Carlo (SMC) with adaptive tempering, which reaches the posterior without a good proposal."""

from functools import partial

import numpy as np
from scipy import special

from probpde.inference.density.posterior_density import compute_log_prior
from probpde.inference.sampling.importance import resample_indices
from probpde.inference.sampling.log_density import LogDensity, floor_log_values
from probpde.inference.sampling.mcmc import Walkers, fit_chain_proposal
from probpde.inference.sampling.proposals import Mixture
from probpde.numerics.arrays import Floats
from probpde.parallel.progress import ProgressCallback

_MIN_PARTICLE_COUNT = 600
_PARTICLES_PER_DIMENSION = 40
_MAX_TEMPERATURE_COUNT = 100
_RETAINED_ESS_FRACTION = 0.5
# After resampling, the particles take Metropolis-Hastings steps until this fraction has moved, or up to this count.
_TARGET_MOVED_FRACTION = 0.7
_MAX_MOVE_STEP_COUNT = 9


def run_smc(
    log_density: LogDensity, mode_proposal: Mixture, generator: np.random.Generator, progress: ProgressCallback
) -> Floats:
    """Move particles along prior·likelihood^β, from β = 0 to β = 1.

    Starting from the prior keeps the whole of a ridge populated.

    Args:
        log_density: The posterior, whose prior is standard normal.
        mode_proposal: Reaches modes that are too narrow for the particles to hit.
        generator: The source of random numbers.
        progress: Receives each β.

    Returns:
        Equally weighted particles, with shape (particles, dimension).
    """
    dimension = mode_proposal.dimension
    count = max(_MIN_PARTICLE_COUNT, _PARTICLES_PER_DIMENSION * dimension)
    states: Floats = generator.standard_normal((count, dimension))
    log_likelihoods = floor_log_values(log_density(states) - compute_log_prior(states))
    beta = 0.0
    for _ in range(_MAX_TEMPERATURE_COUNT):
        increment = _choose_beta_increment(log_likelihoods, beta)
        beta = min(1.0, beta + increment)
        progress(f"Tempering: inverse temperature {beta:.1e}")
        indices = resample_indices(special.softmax(increment * log_likelihoods), count, generator)
        states = states[indices]
        tempered_density = partial(_evaluate_tempered_density, log_density, beta)
        walkers = Walkers(
            tempered_density, states, beta * log_likelihoods[indices] + compute_log_prior(states), generator
        )
        proposal = fit_chain_proposal(states, count / 2, mode_proposal.with_scale_factor(beta**-0.5))
        for step_index in range(_MAX_MOVE_STEP_COUNT):
            has_moved = np.any(walkers.take_step(proposal, step_index) != states, axis=1)
            if has_moved.mean() > _TARGET_MOVED_FRACTION:
                break
        states = walkers.states
        log_likelihoods = (walkers.log_densities - compute_log_prior(states)) / beta
        if beta > 1 - 1e-12:
            break
    return states


def _choose_beta_increment(log_likelihoods: Floats, beta: float) -> float:
    """Return the largest increment, on a geometric grid, that keeps `_RETAINED_ESS_FRACTION` of the ESS."""
    increments = (1 - beta) * np.geomspace(1e-18, 1, 250)
    weights = special.softmax(increments[:, None] * log_likelihoods, axis=1)
    ess = 1 / (weights**2).sum(axis=1)
    acceptable_count = int(np.sum(ess >= _RETAINED_ESS_FRACTION * ess[0]))
    return float(increments[max(0, acceptable_count - 1)])


def _evaluate_tempered_density(log_density: LogDensity, beta: float, states: Floats) -> Floats:
    return beta * log_density(states) + (1 - beta) * compute_log_prior(states)
