"""The evidence, by importance sampling of the shared unknowns, with a lattice rule over each specimen's deviates."""

import numpy as np
from scipy import special

from probpde.inference.density.posterior_density import compute_log_prior
from probpde.inference.sampling.importance import ImportanceWeights
from probpde.inference.specimens.approximation import Approximation
from probpde.inference.specimens.chains import SpecimenChains, compute_deviate_log_prior
from probpde.inference.specimens.model import OutputMap
from probpde.inference.specimens.small_matrices import compute_log_determinant
from probpde.numerics.arrays import Floats

# The evaluations of each specimen, which are about a third as many as the chains make, and the limit on the draws.
_EVALUATION_COUNT = 4000
_MAX_SHARED_DRAW_COUNT = 200
# The size and the generator of a Korobov lattice, for no, one, two, and more deviates.
_LATTICES = ((1, 1), (11, 1), (55, 34), (127, 24))
# The logistic distribution with this scale is a little wider than the standard normal, and has exponential tails.
_LOGISTIC_SCALE = 0.65


def estimate_evidence(
    approximation: Approximation, forward: OutputMap, chains: SpecimenChains, generator: np.random.Generator
) -> ImportanceWeights:
    """Each lattice has a random shift, so the weights are unbiased, and their variance includes that of the rule."""
    model = approximation.model
    dimension = len(model.local_priors)
    node_count, multiplier = _LATTICES[min(dimension, len(_LATTICES) - 1)]
    steps = np.array([pow(multiplier, axis, node_count) for axis in range(dimension)])
    lattice = np.outer(steps, np.arange(node_count))[..., None] / node_count
    draw_count = min(_EVALUATION_COUNT // node_count, _MAX_SHARED_DRAW_COUNT)
    shared_z = chains.shared_proposal.draw_states(draw_count, generator)
    log_weights: Floats = compute_log_prior(shared_z) - chains.shared_proposal.compute_log_density(shared_z)
    proposal = chains.deviate_proposal
    for index, state in enumerate(shared_z):
        uniforms = (lattice + generator.random((dimension, 1, model.specimen_count))) % 1
        log_proposals = np.log(uniforms * (1 - uniforms) / _LOGISTIC_SCALE).sum(axis=0)
        log_proposals -= compute_log_determinant(proposal.factors)
        conditional = approximation.find_conditional(state[None])
        local_z = conditional.to_local_z(proposal.to_deviates(_LOGISTIC_SCALE * special.logit(uniforms)))
        log_terms = model.compute_log_likelihoods(forward, np.tile(state, (node_count, 1)), local_z)
        log_terms += compute_deviate_log_prior(conditional, local_z) - log_proposals
        log_weights[index] += (special.logsumexp(log_terms, axis=0) - np.log(node_count)).sum()
    return ImportanceWeights(log_weights)
