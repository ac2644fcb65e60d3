"""Checks that each measured or predicted quantity has a finite limit.

The solver's check bounds the RMS error of the fields. That says nothing of a gradient at a corner, of an improper
integral or of a division by a field that is zero, each of which a discretisation reports as some finite number.
"""

from collections.abc import Mapping

import numpy as np

from probpde.errors import CheckFailure, FailureCode, InputError, truncate_text
from probpde.inference.forward.forward_model import ForwardModel
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.model.observations.observations import Observation
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals
from probpde.solvers.convergence_rate import is_diverging
from probpde.solvers.verification import CheckedField

# As a fraction of a quantity's size. Smaller changes are often erratic, and Σ covers them.
_MIN_DIVERGING_CHANGE = 0.03
# As a fraction of a prediction's size. An error estimate this large no longer shows that there is a limit.
_MAX_PREDICTION_SD = 0.1
# Variances are squares, and must stay within the range of floating point.
_MAX_MAGNITUDE = 1e140


def validate_magnitudes(forward: ForwardModel, outputs: Floats) -> None:
    """Raise `InputError` if one of `outputs` is too large for its variance to be computed."""
    ends = np.cumsum([observation.row_count for observation in forward.observations])
    if np.abs(outputs).max() > _MAX_MAGNITUDE:
        observation = forward.observations[np.searchsorted(ends, np.abs(outputs).argmax(), side="right")]
        raise InputError(
            f"{truncate_text(observation.text)} reaches {np.abs(outputs).max():.1e}, and the limit for a formula of "
            f"the solution is {_MAX_MAGNITUDE:.0e}; use its logarithm or another unit"
        )


def check_outputs(
    forward: ForwardModel, fields: Mapping[int, CheckedField], values: Values, error: ErrorCovariance
) -> CheckFailure | None:
    """Return a failure for the first observation that grows with refinement, or prediction that is mostly `error`."""
    block_count = len(forward.problem.data_blocks)
    variances = error.variance
    for index, observation in enumerate(forward.observations):
        is_prediction = index >= block_count
        if not (is_prediction or observation.order):
            continue
        field = fields[observation.experiment]
        quantity, functionals = observation.evaluate(values, field.evaluate_mean, forward.quadrature_level)
        sizes = np.fmax(np.abs(quantity), _estimate_reference_size(observation, field, values))
        for sequence in field.sequences:
            coarse, medium, fine = sequence.evaluate(functionals)
            is_large_change = np.abs(fine - medium) > _MIN_DIVERGING_CHANGE * sizes
            if np.any(is_diverging(coarse, medium, fine) & is_large_change):
                return _describe_failure(observation, "keeps growing as the points are refined")
        if is_prediction and not forward.problem.has_fixed_points:
            sd = np.sqrt(variances[index - len(forward.observations)])
            if sd > _MAX_PREDICTION_SD * sizes[0]:
                return _describe_failure(observation, f"is {quantity[0]:.3g} with a solver error of {sd:.2g}")
    return None


def _estimate_reference_size(observation: Observation, field: CheckedField, values: Values) -> Floats:
    """Return the quantity's size with each term shifted by its characteristic size, away from a zero or a pole."""

    def evaluate_shifted(functionals: Functionals) -> Floats:
        return field.evaluate_mean(functionals) + field.estimate_sizes(functionals)

    with np.errstate(all="ignore"):
        sizes = np.abs(observation.evaluate(values, evaluate_shifted)[0])
        if not observation.quantity.has_integrals:
            return sizes
        # The shift can make an integral improper, as that of u/x is, and then it says nothing of the size.
        finer_sizes = np.abs(observation.evaluate(values, evaluate_shifted, 1)[0])
        return np.where(np.abs(finer_sizes - sizes) < _MIN_DIVERGING_CHANGE * sizes, sizes, 0)


def _describe_failure(observation: Observation, symptom: str) -> CheckFailure:
    message = (
        f"{truncate_text(observation.text)} {symptom}, so it may be infinite; "
        "evaluate it away from the singularity, or use its integral over a small region"
    )
    return CheckFailure(FailureCode.DIVERGING_OUTPUT, message)
