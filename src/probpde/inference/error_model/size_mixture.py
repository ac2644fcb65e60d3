"""Carries the uncertainty of the errors' sizes into the likelihood, so that few sensors give heavy tails.

Given the sizes, the linearised likelihood is Gaussian in the parameters. The mixture of those Gaussians replaces the
one for the representative sizes along the outputs' derivatives. That is exact for a linear model, and needs no
further dimension in the sampler.
"""

import numpy as np

from probpde.inference.error_model.regression import add_jitter
from probpde.model.observations.error_structure import SizeMixture
from probpde.numerics.arrays import Floats, Values

# A direction keeps its prior, whatever the sizes, if the measurements add less than this to its precision.
_MIN_INFORMATION = 1e-2


def build_size_mixture(
    grams: Floats, prior_mean: Floats, jacobian: Floats, values: Values, outputs: Floats
) -> SizeMixture | None:
    """Return the mixture, or None if the measurements inform no parameter.

    Args:
        grams: Shape (1 + draws, regressors + 1, regressors + 1), including the prior: the regression's information
            for the representative sizes, and then for each draw. The first regressors are the parameters.
        prior_mean: Shape (parameters,), as an offset from the linearisation.
        jacobian: Shape (parameters, measurements).
        values: The parameters at the linearisation.
        outputs: Shape (measurements,): the outputs there.
    """
    informations, scores = _marginalise_other_regressors(grams, len(prior_mean))
    informations -= np.eye(len(prior_mean))
    scores -= prior_mean
    eigenvalues, eigenvectors = np.linalg.eigh(informations[0])
    is_informed = eigenvalues > max(_MIN_INFORMATION, 1e-12 * eigenvalues[-1])
    if not is_informed.any():
        return None
    eigenvalues = eigenvalues[is_informed]
    basis = eigenvectors[:, is_informed] / np.sqrt(eigenvalues)

    # The parameters are basis·(estimate − u), for the coordinates u of `SizeMixture`.
    precisions = basis.T @ informations @ basis
    estimate = scores[0] @ basis
    gradients = precisions @ estimate - scores @ basis
    prior_centre = estimate - eigenvalues * (prior_mean @ basis)
    posterior_precisions = precisions + np.diag(1 / eigenvalues)
    posterior_scores = gradients + prior_centre / eigenvalues
    means = np.linalg.solve(posterior_precisions, posterior_scores[..., None])[..., 0]
    log_masses = 0.5 * (np.sum(means * posterior_scores, axis=1) - np.linalg.slogdet(posterior_precisions)[1])
    # The draws are from the posterior already, so each term gets the same mass under the prior.
    log_weights = log_masses[0] - log_masses[1:] - np.log(len(grams) - 1)
    return SizeMixture(basis.T @ jacobian, values, outputs, log_weights, gradients[1:], precisions[1:])


def _marginalise_other_regressors(grams: Floats, parameter_count: int) -> tuple[Floats, Floats]:
    """Return the posterior precision of the parameters, and its product with their mean, for each of `grams`."""
    parameters, others = slice(parameter_count), slice(parameter_count, -1)
    coupling = np.linalg.solve(add_jitter(grams[:, others, others]), grams[:, others])
    reduced = grams[:, parameters] - grams[:, parameters, others] @ coupling
    return reduced[..., parameters], reduced[..., -1]
