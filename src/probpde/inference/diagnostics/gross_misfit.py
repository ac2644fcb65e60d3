"""The test for a misfit so far beyond a stated noise that the posterior means nothing."""

import numpy as np

from probpde.errors import ResultWarning, WarningCode
from probpde.inference.density.noise_covariance import get_block_slices, is_noise_estimated
from probpde.inference.diagnostics.grouping import get_measurement_rows
from probpde.inference.diagnostics.linearised_fit import LinearisedFit
from probpde.model.observations.noise import group_by_quantity
from probpde.numerics.arrays import Indices, compute_rms

MAX_MISFIT_RATIO = 5.0
"""The RMS residual, in stated noise sds, above which the errors must explain it."""
# The errors explain it if they leave a smaller RMS, which allows for a stated noise that is a little too small.
_MAX_EXPLAINED_RATIO = 2.0
# Student t noise explains any residuals above this quantile.
_STUDENT_T_QUANTILE = 0.7


def check_gross_misfit(
    stated_fit: LinearisedFit, fit: LinearisedFit, *, is_at_prior_edge: bool
) -> ResultWarning | None:
    """Return the warning `unresolved` if some quantity misfits its stated noise grossly, and nothing explains that.

    Args:
        stated_fit: With the noise that the user stated, at the mode of `fit`.
        fit: With the selected errors, or the same if there are none.
        is_at_prior_edge: Whether a prior restrains `fit`. Drift or offsets could imitate the misfit that this causes,
            so only outliers then count as an explanation.
    """
    problem = fit.likelihood.problem
    is_estimated = is_noise_estimated(problem)
    for block_indices in group_by_quantity(problem.data_blocks):
        rows = get_measurement_rows(problem, block_indices)
        rows = rows[~is_estimated[rows]]
        if not len(rows) or compute_rms(stated_fit.whitened_system[rows, -1]) <= MAX_MISFIT_RATIO:
            continue
        rows = _drop_outliers(stated_fit, fit, rows)
        ratio = _compute_misfit_ratio(stated_fit, rows)
        if ratio > MAX_MISFIT_RATIO and (is_at_prior_edge or _compute_misfit_ratio(fit, rows) > _MAX_EXPLAINED_RATIO):
            quantity = problem.data_blocks[block_indices[0]].observation.text
            hint = "Widen the prior that the posterior is at the edge of, or check" if is_at_prior_edge else "Check"
            return ResultWarning(
                WarningCode.UNRESOLVED,
                f"The best fit differs from the measurements of {quantity} by {ratio:.3g} times the stated noise sd "
                f"(RMS), and no error model explains that. {hint} the equations, the units and the priors. If the "
                "noise is larger than stated, leave `noise` out.",
            )
    return None


def _drop_outliers(stated_fit: LinearisedFit, fit: LinearisedFit, rows: Indices) -> Indices:
    """Return `rows` without those that `fit` down-weights, or that Student t noise would."""
    problem = fit.likelihood.problem
    residuals = np.abs(stated_fit.whitened_system[:, -1])
    is_outlier = np.zeros(len(residuals), dtype=bool)
    for block, block_rows in zip(problem.data_blocks, get_block_slices(problem), strict=True):
        if problem.spec.data[block.index].degrees_of_freedom:
            is_outlier[block_rows] = residuals[block_rows] > np.quantile(residuals[block_rows], _STUDENT_T_QUANTILE)
        elif block.noise_scales is not None:
            is_outlier[block_rows] = block.noise_scales > 1
    return rows[~is_outlier[rows]]


def _compute_misfit_ratio(fit: LinearisedFit, rows: Indices) -> float:
    """Return the RMS of the whitened residuals of `rows`, after the solver's error has absorbed what it can."""
    whitened = fit.covariance.whiten(fit.residuals[None])[0]
    return compute_rms(whitened[rows]) if len(rows) else 0.0
