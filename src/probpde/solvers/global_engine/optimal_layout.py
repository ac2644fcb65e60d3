"""Selection of the points that leave the least posterior variance in given functionals.

It uses backward elimination from many candidates. Forward selection is no better than Halton points, because a point's
value depends on those that are added after it.
"""

import numpy as np
import scipy.linalg

from probpde.gp.conditioning import Conditioner
from probpde.numerics.arrays import Indices
from probpde.numerics.functionals import Functionals

_NUGGET = 1e-9


def select_min_variance_points(
    conditioner: Conditioner, candidates: Functionals, targets: Functionals, point_count: int, rows_per_point: int
) -> Indices:
    """Return the indices of `point_count` candidate points.

    Args:
        conditioner: The process, conditioned on the rows that are always present.
        candidates: `rows_per_point` blocks of rows, each over all the candidate points.
        targets: The functionals whose total variance is minimised.
        point_count: How many points to keep.
        rows_per_point: The number of equations.
    """
    covariance = conditioner.compute_covariance(candidates, candidates)
    scale = 1 / np.sqrt(np.diagonal(covariance))
    correlation = covariance * scale * scale[:, None] + _NUGGET * np.eye(len(scale))
    precision = np.asfortranarray(scipy.linalg.inv(correlation))
    gain = precision @ (conditioner.compute_covariance(candidates, targets) * scale[:, None])
    is_selected = np.ones(len(candidates) // rows_per_point, dtype=bool)
    while is_selected.sum() > point_count:
        row_losses = (gain**2).sum(axis=1) / np.maximum(np.diagonal(precision), 1e-300)
        point_losses = row_losses.reshape(rows_per_point, -1).sum(axis=0)
        removed = int(np.where(is_selected, point_losses, np.inf).argmin())
        is_selected[removed] = False
        # Removing a row is a rank-one downdate of the precision.
        for row in range(removed, len(candidates), len(is_selected)):
            column = precision[:, row].copy()
            gain -= np.outer(column / column[row], gain[row])
            precision = scipy.linalg.blas.dger(-1 / column[row], column, column, a=precision, overwrite_a=True)
    return np.flatnonzero(is_selected)
