"""Detection of time steps in which a field passes over a narrow peak of a nonlinear coefficient."""

from collections.abc import Callable, Sequence

import numpy as np

from probpde.model.formulas.evaluation import Inputs
from probpde.model.formulas.expressions import TIME
from probpde.model.formulas.forms import NonlinearFeatures
from probpde.numerics.arrays import Floats

# The points are subsampled to about this many pairs of point and time step.
_MAX_TEST_COUNT = 300_000


def choose_point_stride(point_count: int, step_count: int) -> int:
    return 1 + point_count * step_count // _MAX_TEST_COUNT


def find_steps_over_features(
    all_features: Sequence[NonlinearFeatures],
    times: Floats,
    get_history: Callable[[int], Floats],
    inputs: Inputs,
    tolerance: float,
) -> Floats:
    """Return the sizes, as fractions of the span, of the steps that skip a feature.

    Steps shorter than `tolerance` are ignored: a jump at the boundary may cross a feature instantly, with no loss.

    Args:
        all_features: The functions to test.
        times: The start, and the end of each step.
        get_history: Returns a variable, by its index, with shape (times, points).
        inputs: The other inputs of the functions. An array has a value for each point.
        tolerance: That of the steps.
    """
    step_sizes = np.diff(times) / np.ptp(times)
    is_skipping = np.zeros(len(step_sizes), dtype=bool)
    for features in all_features:
        histories = {name: get_history(variable_index) for name, variable_index in features.field_indices.items()}
        point_count = next(iter(histories.values())).shape[1]
        histories[TIME] = np.repeat(times[:, None], point_count, axis=1)
        step_ends = {name: (history[:-1].ravel(), history[1:].ravel()) for name, history in histories.items()}
        tiled = {name: np.tile(value, len(step_sizes)) if np.ndim(value) else value for name, value in inputs.items()}
        is_straddled = features.detect_skipped_features(tiled, step_ends, len(step_sizes) * point_count)
        is_skipping |= is_straddled.reshape(len(step_sizes), -1).any(axis=1)
    return step_sizes[is_skipping & (step_sizes > tolerance)]


def choose_shorter_step(skipping_steps: Floats, tolerance: float) -> float:
    """Return the longest step of the next run, as a fraction of the span."""
    return float(min(np.sqrt(tolerance), max(skipping_steps.min(), skipping_steps.max() / 10) / 3))
