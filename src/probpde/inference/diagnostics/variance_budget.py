"""Divides each estimate's posterior variance among its sources, in the linearised model.

An estimate is linear in the measurements and in the prior mean, so its variance is a sum over independent sources.
"""

import numpy as np

from probpde.inference.density.posterior_density import invert_precision
from probpde.inference.diagnostics.linearised_fit import LinearisedFit
from probpde.inference.forward.differences import Linearisation
from probpde.inference.forward.forward_model import get_solved_predictions
from probpde.inference.refinement.error_budget import compute_quantity_gradients
from probpde.numerics.arrays import Indices

VARIANCE_SOURCES = ("noise", "sensors", "tables", "solver", "prior")
"""`sensors` stands for drift, offsets and parameters that differ."""

type VarianceBudget = dict[str, dict[str, float]]
"""For each parameter and prediction, the fraction of its variance from each source."""


def compute_variance_budget(
    fit: LinearisedFit, linearisation: Linearisation, state_indices: Indices, excluded_names: set[str]
) -> VarianceBudget:
    """Return the budget of every quantity but `excluded_names`. `fit` has the unknowns at `state_indices`."""
    likelihood = fit.likelihood
    error = likelihood.total_error
    gradients_by_name = compute_quantity_gradients(likelihood, linearisation)
    names = [name for name in gradients_by_name if name not in excluded_names]
    output_rows = {
        name: likelihood.measurement_count + index
        for index, name in enumerate(get_solved_predictions(likelihood.problem))
    }
    design_matrix = np.nan_to_num(fit.whitened_system[:, :-1])
    covariance = invert_precision(design_matrix.T @ design_matrix + np.eye(design_matrix.shape[1]))
    whitening = fit.covariance.noise_whitening
    count = likelihood.measurement_count
    # The tables' and the solver's variances that are independent between outputs, with shape (2, outputs).
    remainders = np.array([error.remainder - likelihood.error.remainder, likelihood.error.remainder])
    boundaries = np.cumsum([len(state_indices), likelihood.error.factor.shape[1]])

    budget = {}
    for name in names:
        row = output_rows.get(name)
        error_gradient = np.zeros(error.factor.shape[1]) if row is None else error.factor[row]
        own_sds = np.zeros(2) if row is None else np.sqrt(remainders[:, row].clip(min=0))
        gradient = np.r_[gradients_by_name[name][state_indices], error_gradient]
        # The square of a large prediction would overflow.
        scale = max(np.abs(gradient).max(initial=0), own_sds.max()) or 1.0
        weights = covariance @ (gradient / scale)
        measurement_weights = design_matrix @ weights
        white_variances = whitening.apply_correlated_transpose(measurement_weights) ** 2
        remainder_variances = np.minimum(remainders[:, :count] / whitening.sd[0] ** 2, 1) @ white_variances
        prior_variance, solver_variance, table_variance = map(np.sum, np.split(weights**2, boundaries))
        variances = np.r_[
            white_variances.sum() - remainder_variances.sum(),
            np.sum(measurement_weights**2) - white_variances.sum(),
            [table_variance, solver_variance] + remainder_variances + (own_sds / scale) ** 2,
            prior_variance,
        ].clip(min=0)
        if variances.sum() > 0:
            budget[name] = dict(zip(VARIANCE_SOURCES, (variances / variances.sum()).tolist(), strict=True))
    return budget
