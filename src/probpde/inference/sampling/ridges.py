"""Proposals and a coverage check for a curved ridge, along which the measurements are uninformative.

A Gaussian at the mode leaves a curved ridge almost at once, and a sampler that starts from it can cover one segment
and pass every check. So the ridge is profiled: the independent parameters, which run along it, are spread over their
prior, and the dependent ones are optimised.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy import special

from probpde.inference.density.posterior_density import PosteriorDensity, invert_precision
from probpde.inference.forward.forward_model import ForwardMap
from probpde.inference.optimisation.batch_optimisation import take_batch_step
from probpde.inference.optimisation.mode_search import sample_prior_points
from probpde.inference.optimisation.mode_tracking import follow_mode
from probpde.inference.optimisation.parameter_modes import ParameterMode
from probpde.inference.sampling.coverage import MAX_COVERED_LOG_WEIGHT
from probpde.inference.sampling.importance import ImportanceSample, resample_indices
from probpde.inference.sampling.proposals import Mixture, fit_mixture
from probpde.numerics.arrays import Floats, Indices, generate_halton_points

# A direction is weak if its sd is over a tenth of the prior's.
_MAX_WEAK_PRECISION = 100.0
# In log density, 2 sds from the mode, where a Gaussian drops by 2. A larger drop shows that the ridge is curved.
_MIN_CURVED_DROP = 6
_MAX_INDEPENDENT_COUNT = 4
_PROFILE_POINTS_PER_DIMENSION = 40
# For a transient or large problem. The proposal is adapted on a surrogate afterwards, so it need only reach the ends.
_EXPENSIVE_POINTS_PER_DIMENSION = 10
_MAX_CHEAP_POINT_COUNT = 200
_DRAWS_PER_PROFILE_POINT = 25
# A point that needs more Jacobians than this is usually past the end of the ridge.
_PROFILE_STEP_COUNT = 3
# A ridge may flatten into a plateau far beyond the Laplace approximation, as when a capacity is never reached. So it is
# followed until the marginal log density has fallen by this much, in steps of at most this many prior sds.
_MAX_TAIL_DROP = 7.0
_MAX_TAIL_STEP = 0.4
_MAX_TAIL_POINT_COUNT = 14
_TAIL_STEP_GROWTH = 1.4
_PROBE_COUNT = 32
_PROBE_STEP_COUNT = 8
# A probe is on the ridge if its log density is above this quantile of the draws'.
_MIN_RIDGE_DENSITY_QUANTILE = 0.05


class Ridge(NamedTuple):
    proposal: Mixture
    states: Floats
    """The points of the profile, with shape (points, parameters)."""


class _Profile:
    """The modes of the dependent parameters, for given values of the independent ones."""

    def __init__(self, target: PosteriorDensity, mode: ParameterMode, independent: Indices) -> None:
        self._target = target
        self._independent = independent
        self._dependent = np.setdiff1d(np.arange(target.dimension), independent)
        self.points = [mode]

    def add_point(self, independent_z: Floats) -> ParameterMode | None:
        """Continue from the nearest point to `independent_z`. Return None if the solve fails there."""
        independent = self._independent
        nearest = min(self.points, key=lambda point: float(np.abs(point.state[independent] - independent_z).sum()))
        start = nearest.state + _compute_tangents(nearest, independent) @ (independent_z - nearest.state[independent])
        point = follow_mode(self._target, nearest, start, fixed_indices=independent, max_step_count=_PROFILE_STEP_COUNT)
        if point:
            self.points.append(point)
        return point

    def iterate_tail(self, axis: int, first_step: float) -> Iterator[tuple[ParameterMode, Floats]]:
        """Yield further points along one independent parameter while they have mass, each with the step to it."""
        min_log_marginal = max(map(self.compute_log_marginal, self.points)) - _MAX_TAIL_DROP
        index = self._independent[axis]
        last = max(self.points, key=lambda point: first_step * point.state[index])
        step = first_step
        for _ in range(_MAX_TAIL_POINT_COUNT):
            if not self.compute_log_marginal(last) > min_log_marginal:
                return
            independent_z = last.state[self._independent]
            independent_z[axis] += np.clip(step, -_MAX_TAIL_STEP, _MAX_TAIL_STEP)
            point = self.add_point(independent_z)
            if point is None:
                return
            yield point, point.state - last.state
            last = point
            step *= _TAIL_STEP_GROWTH

    def compute_log_marginal(self, point: ParameterMode) -> float:
        """Return the log density with the dependent parameters integrated out, up to a constant."""
        return point.log_density + float(np.log(np.diagonal(self._factorise_conditional(point))).sum())

    def draw_states(self, point: ParameterMode, generator: np.random.Generator) -> Floats:
        z = np.tile(point.state, (_DRAWS_PER_PROFILE_POINT, 1))
        normal_points = generator.standard_normal((len(z), len(self._dependent)))
        z[:, self._dependent] += normal_points @ self._factorise_conditional(point).T
        return z

    def _factorise_conditional(self, point: ParameterMode) -> Floats:
        return np.linalg.cholesky(invert_precision(point.precision[np.ix_(self._dependent, self._dependent)]))


def trace_ridge(target: PosteriorDensity, mode: ParameterMode, generator: np.random.Generator) -> Ridge | None:
    """Return the whole ridge through `mode`, or None if there is no curved ridge."""
    independent = _select_independent_parameters(target, mode)
    if independent is None:
        return None
    profile_factor = 1.5 * _factorise_block(invert_precision(mode.precision), independent)
    is_expensive = target.forward.problem.time or target.forward.point_count > _MAX_CHEAP_POINT_COUNT
    points_per_dimension = _EXPENSIVE_POINTS_PER_DIMENSION if is_expensive else _PROFILE_POINTS_PER_DIMENSION
    normal_points = special.ndtri(generate_halton_points(points_per_dimension * len(independent), len(independent)))
    normal_points = normal_points[np.argsort((normal_points**2).sum(axis=1))]
    profile = _Profile(target, mode, independent)
    draws = []
    log_weights = []
    for normal_point in normal_points:
        if point := profile.add_point(mode.state[independent] + profile_factor @ normal_point):
            draws.append(profile.draw_states(point, generator))
            log_weights.append(profile.compute_log_marginal(point) + 0.5 * normal_point @ normal_point)
    if len(draws) < points_per_dimension / 2:
        return None
    sds = np.linalg.norm(profile_factor, axis=1)
    for axis, sign in itertools.product(range(len(independent)), (-1, 1)):
        for point, step in profile.iterate_tail(axis, sign * sds[axis]):
            # Each point stands for one step of the ridge, where a Halton point stands for a fraction of a normal.
            offsets = np.outer(generator.uniform(-0.5, 0.5, _DRAWS_PER_PROFILE_POINT), step)
            draws.append(profile.draw_states(point, generator) + offsets)
            relative_length = len(normal_points) * abs(step[independent[axis]]) / sds[axis] / np.sqrt(2 * np.pi)
            log_weights.append(profile.compute_log_marginal(point) + np.log(relative_length))
    # Tempered weights keep the ends of the ridge in the fit.
    point_weights = special.softmax(0.5 * np.array(log_weights))
    weights = np.repeat(point_weights, _DRAWS_PER_PROFILE_POINT) / _DRAWS_PER_PROFILE_POINT
    z = np.vstack(draws)[resample_indices(weights, len(weights), generator)]
    fitted = fit_mixture(z, 2 * len(draws))
    return Ridge(
        fitted.mix_with(fitted.with_scale_factor(2), 0.2), np.array([point.state for point in profile.points[1:]])
    )


def _select_independent_parameters(target: PosteriorDensity, mode: ParameterMode) -> Indices | None:
    """Return the indices of the parameters that best parametrise a curved ridge through `mode`, if there is one."""
    indices = target.forward.output_parameter_indices
    eigenvalues, eigenvectors = np.linalg.eigh(mode.precision[np.ix_(indices, indices)])
    is_weak = eigenvalues < _MAX_WEAK_PRECISION
    if not is_weak.any() or is_weak.all():
        return None
    directions = eigenvectors[:, is_weak]
    steps = np.zeros((is_weak.sum(), target.dimension))
    steps[:, indices] = 2 * (directions / np.sqrt(eigenvalues[is_weak])).T
    log_densities = target.make_log_density(target.forward)(mode.state + np.vstack([steps, -steps]))
    drops = np.nan_to_num(mode.log_density - log_densities, nan=np.inf).reshape(2, -1).max(axis=0)
    curved_count = int(np.sum(drops >= _MIN_CURVED_DROP))
    if not curved_count:
        return None
    # Of many weak directions, as with an offset for each sensor, only the most curved are followed.
    if len(drops) > _MAX_INDEPENDENT_COUNT:
        directions = directions[:, np.argsort(-drops)[: min(curved_count, _MAX_INDEPENDENT_COUNT)]]
    pivots = scipy.linalg.qr(directions.T, pivoting=True)[2]
    return indices[pivots[: directions.shape[1]]]


def _factorise_block(covariance: Floats, indices: Indices) -> Floats:
    return np.linalg.cholesky(covariance[np.ix_(indices, indices)])


def _compute_tangents(point: ParameterMode, independent: Indices) -> Floats:
    """Return the derivative of `z` along the ridge, with shape (parameters, independent parameters)."""
    covariance = invert_precision(point.precision)
    return np.linalg.solve(covariance[np.ix_(independent, independent)], covariance[independent]).T


def has_uncovered_ridge_segment(
    target: PosteriorDensity, forward_map: ForwardMap, sample: ImportanceSample, draws: Floats
) -> bool:
    """Return whether part of a ridge has mass that the proposal does not cover, as when the ridge is a closed curve.

    The weights cannot show that. So probes from all over the prior are projected onto the ridge, and weighted.

    Args:
        target: The posterior.
        forward_map: The solver or the surrogate that was sampled.
        sample: The importance sample.
        draws: Resampled from `sample`, with shape (draws, parameters).
    """
    indices = target.forward.output_parameter_indices
    probes = draws[:_PROBE_COUNT].copy()
    probes[:, indices] = sample_prior_points(len(probes), target)[:, indices]
    for _ in range(_PROBE_STEP_COUNT):
        probes = take_batch_step(target, forward_map, probes, indices, probes)
    log_density = target.make_log_density(forward_map)
    min_log_density = np.quantile(log_density(draws[:100]), _MIN_RIDGE_DENSITY_QUANTILE)

    def select_uncovered(z: Floats, log_densities: Floats) -> Floats:
        log_weights = log_densities - sample.proposal.compute_log_density(z)
        return z[(log_densities > min_log_density) & (log_weights > sample.log_evidence + MAX_COVERED_LOG_WEIGHT)]

    candidates = select_uncovered(probes, log_density(probes))
    if not len(candidates):
        return False
    # So far from where it was fitted, a surrogate may have spurious ridges, so the solver has to confirm them.
    return len(select_uncovered(candidates, target.make_log_density(target.forward)(candidates))) > 0
