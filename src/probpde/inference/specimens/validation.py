"""Verification of the surrogate, by new solves at posterior draws."""

import numpy as np

from probpde.errors import CheckFailure, FailureCode
from probpde.inference.forward.forward_model import SolveStatistics
from probpde.inference.sampling.result import check_failed_solves
from probpde.inference.specimens.model import SpecimenModel
from probpde.inference.specimens.sensitivity import Sensitivities
from probpde.inference.specimens.surrogate import MAX_COORDINATE, MAX_SPECIMEN_ERROR, Surrogate
from probpde.inference.specimens.variables import ValueArrays
from probpde.numerics.arrays import Indices

_MIN_RANDOM_SOLVE_COUNT = 16
_EXTREME_SOLVE_COUNT = 4
# As a chi-squared, for the draws that are farthest from the training solves. They have little weight, but would show
# a mode that only the polynomial has.
_MAX_EXTREME_ERROR = 1.0
# The chains cannot pass `MAX_COORDINATE`, so draws this near to it show that the posterior was cut off.
_MAX_DRAW_COORDINATE = 0.9 * MAX_COORDINATE
# In posterior sds: the estimated bias of a shared unknown, plus the standard error of that estimate.
MAX_SHARED_SHIFT = 0.15


def validate_surrogate(
    model: SpecimenModel,
    surrogate: Surrogate,
    draws: ValueArrays,
    sensitivities: Sensitivities,
    statistics: SolveStatistics,
    generator: np.random.Generator,
) -> CheckFailure | None:
    """Test the error for each specimen, and its effect on the shared unknowns, where it adds up over all of them."""
    distances = surrogate.measure_extrapolation(draws)
    extreme_specimens = np.argsort(-distances.max(axis=0))[:_EXTREME_SOLVE_COUNT]
    count = max(_MIN_RANDOM_SOLVE_COUNT, 2 * len(surrogate.pieces))
    specimen_indices = np.r_[_draw_stratified_specimens(surrogate, count, generator), extreme_specimens]
    batch_indices = np.r_[generator.integers(len(distances), size=count), distances.argmax(axis=0)[extreme_specimens]]
    solved = surrogate.solve_specimens(draws, batch_indices, specimen_indices)
    if failure := check_failed_solves(float(np.isnan(solved[:count, 0]).mean()), statistics):
        return failure

    output_errors = np.empty_like(solved)
    residual_errors = np.empty((len(solved), model.layout.width))
    for batch_index in np.unique(batch_indices):
        values = {name: array[[min(batch_index, len(array) - 1)]] for name, array in draws.items()}
        rows = np.flatnonzero(batch_indices == batch_index)
        indices = specimen_indices[rows]
        outputs = surrogate(values)
        residuals = model.likelihood.compute_deviances(values, outputs).residuals[0, indices]
        output_errors[rows] = solved[rows] - outputs[0, indices]
        outputs[0, indices] = solved[rows]
        residual_errors[rows] = model.likelihood.compute_deviances(values, outputs).residuals[0, indices] - residuals
    prediction_errors = (output_errors / sensitivities.output_sds[specimen_indices])[:, model.layout.width :]
    misfits = (residual_errors**2).sum(axis=1) + (prediction_errors**2).sum(axis=1)
    changes = sensitivities.residual_changes[:, specimen_indices[:count]]
    shifts = model.specimen_count * np.einsum("kpw,pw->kp", changes, residual_errors[:count])
    max_shift = float((np.abs(shifts.mean(axis=1)) + shifts.std(axis=1) / np.sqrt(count)).max())
    if not misfits[:count].mean() <= MAX_SPECIMEN_ERROR:
        cause = f"its error is {np.sqrt(misfits[:count].mean()):.2g} sds for one {model.specimens.column}"
    elif not max_shift <= MAX_SHARED_SHIFT:
        cause = f"its error may move a shared parameter by {max_shift:.2g} sds"
    elif np.any(misfits[count:] > _MAX_EXTREME_ERROR) or distances.max() > _MAX_DRAW_COORDINATE:
        cause = "it is inaccurate in the tails of the posterior"
    else:
        return None
    return CheckFailure(
        FailureCode.INCOMPLETE_SAMPLE,
        f"no surrogate matched the solver ({cause}); narrow the priors, or fit each group by itself with --by",
    )


def _draw_stratified_specimens(surrogate: Surrogate, count: int, generator: np.random.Generator) -> Indices:
    """Return `count` specimens, each equally likely, and spread evenly over the pieces."""
    order = np.concatenate([generator.permutation(piece.indices) for piece in surrogate.pieces])
    return np.asarray(order[((np.arange(count) + generator.random()) * len(order) / count).astype(int)])
