"""The outputs of each specimen from a solve of its own."""

import math

import numpy as np

from probpde.inference.forward.forward_model import ForwardModel
from probpde.inference.specimens.rows import RowLayout
from probpde.inference.specimens.variables import ValueArrays, get_batch_size
from probpde.numerics.arrays import Floats

# A solve evaluates the distinct outputs of a whole chunk of specimens, and these are at most this many times its own.
_MAX_OUTPUT_RATIO = 16


def solve_values(forward: ForwardModel, values: ValueArrays) -> Floats:
    """Return shape (solves, outputs), with NaN for a failure. `values` are flat, and `forward` is a restricted one."""
    states = np.column_stack([values[name] for name in forward.problem.priors])
    outputs = np.full((len(states), forward.output_count), np.nan)
    is_finite = np.isfinite(states).all(axis=1)
    outputs[is_finite] = forward(states[is_finite])
    return np.where(np.isfinite(outputs), outputs, np.nan)


class SolverMap:
    """An `OutputMap`. Specimens whose values are equal share a solve."""

    def __init__(self, layout: RowLayout, forward: ForwardModel) -> None:
        self._shape = layout.output_indices.shape
        specimen_count, width = self._shape
        has_few_outputs = len(layout.index_outputs()[0]) <= _MAX_OUTPUT_RATIO * width
        chunk_count = 1 if has_few_outputs else math.ceil(specimen_count / _MAX_OUTPUT_RATIO)
        self._chunks = []
        for indices in np.array_split(np.arange(specimen_count), chunk_count):
            chunk_layout = layout.select_specimens(indices)
            self._chunks.append((indices, chunk_layout.restrict_forward(forward), chunk_layout.index_outputs()[1]))

    def __call__(self, values: ValueArrays) -> Floats:
        shape = (get_batch_size(values), self._shape[0])
        outputs = np.empty((shape[0], *self._shape))
        for indices, forward, positions in self._chunks:
            flat_values = {name: np.broadcast_to(array, shape)[:, indices].ravel() for name, array in values.items()}
            distinct_outputs = solve_values(forward, flat_values).reshape(shape[0], len(indices), -1)
            outputs[:, indices] = np.take_along_axis(distinct_outputs, positions[None], axis=-1)
        return outputs
