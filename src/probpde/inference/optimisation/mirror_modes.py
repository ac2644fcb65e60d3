"""Starts for the mirror images of a mode: the fit with two parameters exchanged, or with the sign of one reversed.

Such symmetries are common, as with the rates of two steps in series, and a small scan often misses the second mode.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from probpde.inference.density.posterior_density import PosteriorDensity, invert_precision
from probpde.inference.forward.forward_model import is_solved
from probpde.inference.forward.parameter_space import compute_parameter_values, transform_to_normal
from probpde.inference.optimisation.parameter_modes import ParameterMode
from probpde.numerics.arrays import Floats

# In prior sds. An image that is farther from the median has no mass.
_MAX_PRIOR_DISTANCE = 4.0
# In posterior sds. A closer image belongs to the same mode.
_MIN_IMAGE_DISTANCE = 4.0
# Each test takes a solve.
_MAX_SIGN_COUNT = 6
_MAX_PAIR_COUNT = 6
# The fraction of a change in the parameters that the outputs may reveal, if it is to count as a symmetry.
_MAX_VISIBLE_FRACTION = 0.5


def find_mirror_starts(target: PosteriorDensity, mode: ParameterMode) -> list[Floats]:
    """Return the images of `mode` whose outputs differ from its own only as a change of the other parameters would."""
    covariance = invert_precision(mode.precision)
    sign_images = itertools.islice(_iterate_sign_images(target, mode), _MAX_SIGN_COUNT)
    images = [*sign_images, *itertools.islice(_iterate_exchanged_images(target, mode, covariance), _MAX_PAIR_COUNT)]
    if not images:
        return []
    linearisation = mode.linearisation
    count = target.likelihood.measurement_count
    noise_covariance = target.likelihood.build_covariance_at(mode.state, linearisation.outputs)
    jacobian = noise_covariance.whiten(linearisation.jacobian[:, :count])
    outputs = target.forward(np.array(images))
    starts = []
    for image, changes in itertools.compress(
        zip(images, outputs - linearisation.outputs, strict=True), is_solved(outputs)
    ):
        apparent_offset = covariance @ jacobian @ noise_covariance.whiten(changes[None, :count])[0]
        is_moved = image != mode.state
        distance = np.linalg.norm((image - mode.state)[is_moved])
        if np.linalg.norm(apparent_offset[is_moved]) < _MAX_VISIBLE_FRACTION * distance:
            starts.append(image)
    return starts


def _iterate_sign_images(target: PosteriorDensity, mode: ParameterMode) -> Iterator[Floats]:
    for name, value in _get_output_values(target, mode).items():
        yield from _iterate_distinct_image(target, mode, {name: -value})


def _iterate_exchanged_images(target: PosteriorDensity, mode: ParameterMode, covariance: Floats) -> Iterator[Floats]:
    """Parameters that can replace each other are correlated, so those come first."""
    values = _get_output_values(target, mode)
    sds = np.sqrt(covariance.diagonal())
    correlations = np.abs(covariance / sds / sds[:, None])
    names = list(target.forward.problem.priors)
    pairs = itertools.combinations(target.forward.solver_parameter_indices.tolist(), 2)
    for first, second in sorted(pairs, key=lambda pair: -correlations[pair]):
        exchanged = {names[first]: values[names[second]], names[second]: values[names[first]]}
        yield from _iterate_distinct_image(target, mode, exchanged)


def _get_output_values(target: PosteriorDensity, mode: ParameterMode) -> dict[str, float]:
    items = list(compute_parameter_values(target.forward.problem, mode.state).items())
    return dict(items[index] for index in target.forward.output_parameter_indices)


def _iterate_distinct_image(
    target: PosteriorDensity, mode: ParameterMode, values: dict[str, float]
) -> Iterator[Floats]:
    """Yield the state of `mode` with these `values`, unless the prior excludes it or it is next to the mode."""
    problem = target.forward.problem
    is_moved = np.array([name in values for name in problem.priors])
    image = np.where(is_moved, transform_to_normal(problem, values), mode.state)
    if np.abs(image[is_moved]).max() < _MAX_PRIOR_DISTANCE and mode.compute_distance(image) > _MIN_IMAGE_DISTANCE:
        yield image
