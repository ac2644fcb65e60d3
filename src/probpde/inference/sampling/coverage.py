"""Posterior mass that the scan of the prior has met, and that a proposal does not cover."""

import numpy as np

from probpde.inference.density.posterior_density import PosteriorDensity, compute_log_prior, invert_precision
from probpde.inference.optimisation.mode_search import PriorScan
from probpde.inference.sampling.proposals import Mixture
from probpde.numerics.arrays import Floats

MAX_COVERED_LOG_WEIGHT = np.log(100)
"""Where the normalised posterior density is over 100 times the proposal's, the proposal does not cover it."""

# The fraction of the posterior mass that may lie where the proposal does not cover it.
_MAX_UNCOVERED_MASS = 1e-3
# Each added component costs a Jacobian.
_MAX_ADDED_COMPONENT_COUNT = 4
_ADDED_WEIGHT = 0.3


def find_uncovered_states(target: PosteriorDensity, scan: PriorScan, proposal: Mixture, log_evidence: float) -> Floats:
    """Return the scanned points that `proposal` does not cover, heaviest first; none if their mass is negligible."""

    def estimate_uncovered_masses(z: Floats, outputs: Floats) -> Floats:
        log_densities = target.compute_log_density(z, outputs) - log_evidence
        is_uncovered = log_densities - proposal.compute_log_density(z) > MAX_COVERED_LOG_WEIGHT
        weights = np.exp(np.minimum(log_densities - compute_log_prior(z), 50))
        return np.where(is_uncovered, weights, 0) / len(scan.z)

    # The scan was made with a coarse solver, so what it shows is confirmed with the present one.
    candidates = scan.z[estimate_uncovered_masses(scan.z, scan.outputs) > 0.01 * _MAX_UNCOVERED_MASS]
    if not len(candidates):
        return candidates
    masses = estimate_uncovered_masses(candidates, target.forward(candidates))
    if masses.sum() < _MAX_UNCOVERED_MASS:
        return candidates[:0]
    return candidates[np.argsort(-masses, kind="stable")[: np.count_nonzero(masses)]]


def extend_proposal(target: PosteriorDensity, proposal: Mixture, states: Floats) -> Mixture:
    """Return `proposal` with a component at each of the first `states`, shaped by the local precision."""
    centres = states[:_MAX_ADDED_COMPONENT_COUNT]
    precisions = [
        target.compute_precision(target.linearise(z, outputs))
        for z, outputs in zip(centres, target.forward(centres), strict=True)
    ]
    covariances = np.array([invert_precision(precision) for precision in precisions])
    return proposal.mix_with(Mixture.from_covariances(np.ones(len(centres)), centres, covariances), _ADDED_WEIGHT)
