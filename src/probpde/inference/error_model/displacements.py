"""How each measurement changes if its sensor is not quite where the data say. It needs the solution, but no solve."""

import contextlib

import numpy as np

from probpde.errors import InputError, SolveError
from probpde.inference.density.noise_covariance import get_block_slices
from probpde.inference.error_model.layouts import Layout
from probpde.inference.forward.forward_model import Fields
from probpde.model.observations.observations import Observation
from probpde.model.observations.quantities import InvalidPointError
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Mean

# Relative to the range of the sensors' coordinates.
_DIFFERENCE_STEP = 1e-5


def compute_location_gradients(problem: InverseProblem, fields: Fields, values: Values) -> Floats:
    """Return the derivative of each measurement in each spatial coordinate, with shape (axes, measurements).

    It is zero for a block whose keys rule out correlated errors, or whose sensors cannot be moved.
    """
    block_slices = get_block_slices(problem)
    space_axes = list(problem.domain.space_axes)
    gradients = np.zeros((len(space_axes), block_slices[-1].stop))
    all_points = [block.observation.compute_points(values) for block in problem.data_blocks]
    coordinates = np.vstack(all_points)[:, space_axes]
    centre = coordinates.mean(axis=0)
    step = _DIFFERENCE_STEP * np.ptp(coordinates, axis=0).max(initial=0)
    if not step:
        return gradients
    for block, points, rows in zip(problem.data_blocks, all_points, block_slices, strict=True):
        if not block.may_be_correlated:
            continue
        evaluate_mean = fields[block.observation.experiment].evaluate_mean
        outputs = _evaluate_at(block.observation, points, values, evaluate_mean)
        for index, axis in enumerate(space_axes):
            # A step towards the other sensors is the likelier one to stay in the domain.
            steps = np.copysign(step, centre[index] - points[:, axis])
            moved_points = points.copy()
            moved_points[:, axis] += steps
            with contextlib.suppress(InvalidPointError, InputError, SolveError):
                moved_outputs = _evaluate_at(block.observation, moved_points, values, evaluate_mean)
                gradients[index, rows] = (moved_outputs - outputs) / steps
    return np.where(np.isfinite(gradients), gradients, 0)


def _evaluate_at(observation: Observation, points: Floats, values: Values, evaluate_mean: Mean) -> Floats:
    with np.errstate(all="ignore"):
        return observation.quantity.evaluate(points, observation.bind_inputs(values), evaluate_mean, 0)[0]


def select_displacement_pattern(gradients: Floats, layout: Layout) -> Floats:
    """Return each sorted row's derivative in the direction to which its sensor is most sensitive.

    It is zero unless the groups of `layout` are sensors. `gradients` are in the order of the measurements.
    """
    if layout.group_type != "sensor" or not len(gradients):
        return np.zeros(len(layout.order))
    gradients = gradients[:, layout.order]
    grams = np.add.reduceat(gradients[:, None] * gradients, layout.starts, axis=2).transpose(2, 0, 1)
    directions = np.linalg.eigh(grams)[1][..., -1]
    return np.sum(directions[layout.group_indices].T * gradients, axis=0)
