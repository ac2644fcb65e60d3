"""An exhaustive search of one or two parameters, by branch and bound on a triangulation of the prior.

A mode can be far narrower than any scan, but the outputs vary smoothly around it. So each simplex is split until the
outputs are nearly affine on it, or cannot come close enough to the measurements to matter. On an affine simplex the
misfit has one minimum, which interpolation locates.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.spatial import Delaunay

from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.forward.differences import Linearisation
from probpde.inference.optimisation.batch_optimisation import optimise_readout_parameters
from probpde.inference.optimisation.modes import COARSE_SOLVER_ERROR
from probpde.model.priors.hierarchy import get_parent_names
from probpde.numerics.arrays import Floats, Indices, Mask

MAX_DIMENSION = 2
# In prior sds. The prior's mass outside is 5e-4 for one parameter, and 2e-3 for two.
_RADIUS = 3.5
# A simplex is dropped if its mass is below the best mode's by this much in the logarithm.
_NEGLIGIBLE_LOG_MASS = 10.0
# The interpolation error at a vertex over the distance to its neighbours: 60° of phase, for a sinusoid.
_MAX_NONLINEARITY = 0.5
# Of the vertices. Monotone outputs were measured at up to 0.3, and oscillating ones at 0.5 to 0.9.
_MAX_CURVED_FRACTION = 0.4
# Where the outputs are not resolved, they may leave the samples by this many interpolation errors, as at a resonance.
# With two parameters such a margin would resolve every front in the outputs, at thousands of solves.
_UNDERSAMPLED_MARGINS = {1: 10.0, 2: 1.0}
# The error at a vertex spans two simplices, so the error within one is a quarter of it for smooth outputs.
_FINAL_MARGIN = 0.25
# In prior sds. At a pole or a jump of the outputs the splitting would not end.
_MIN_EDGE = 2e-4
# The sensitivities are those at one mode, and may differ elsewhere.
_MAX_ASPECT_RATIO = 8.0
# Longer residual vectors are hashed into this many sums, which changes a distance by a few per cent.
_SKETCH_SIZE = 512
_SKETCH_MARGIN = 0.85
# The misfit of some measurements bounds that of all. Each subset is this many times smaller than the one before, down
# to a size at which undersampled outputs are unlikely to look smooth by chance.
_SUBSET_RATIO = 2
_MIN_SUBSET_SIZE = 6


class _Simplices(NamedTuple):
    """Each array has a row for each simplex."""

    vertices: Indices
    starts: Floats
    """The interpolated parameters that fit best."""
    diameters: Floats
    log_mass_bounds: Floats
    """Upper bounds, relative to the best mode."""
    is_affine: Mask


class Subdivision:
    def __init__(
        self, target: PosteriorDensity, axes: Indices, z: Floats, solver_outputs: Floats, best: Linearisation
    ) -> None:
        """Triangulate the scanned `z`, whose solves gave `solver_outputs`, along `axes`.

        Residuals are whitened with the noise at `best`.
        """
        self._target = target
        self._axes = axes
        likelihood = target.likelihood
        self._covariance = likelihood.build_covariance_at(best.state, best.outputs)
        self._z, self._residuals = self._compute_residuals(z, solver_outputs)
        blocks = target.forward.problem.data_blocks
        deviations = np.concatenate([block.values - block.values.mean() for block in blocks])
        self._solver_error = COARSE_SOLVER_ERROR * float(np.linalg.norm(self._whiten(deviations[None])))
        sensitivities = np.linalg.norm(self._whiten(best.jacobian[axes, : likelihood.measurement_count]), axis=1) + 1
        self._scales = np.maximum(sensitivities / sensitivities.max(), 1 / _MAX_ASPECT_RATIO)
        self.is_undersampled = False
        """Whether the outputs were far from affine around much of the scan, at the last `update_bounds`."""
        self._proposed: Floats = np.empty((0, len(axes)))
        self._frame = self._build_frame(best.state)

    @property
    def vertex_count(self) -> int:
        return len(self._z)

    def add_frame(self) -> None:
        """Extend the triangulation from the scanned points to the whole prior, unless that has been done."""
        if len(self._frame):
            self._add_vertices(self._frame)
            self._frame = self._frame[:0]

    def update_bounds(self, best: Linearisation, log_volume: float, *, is_final: bool) -> None:
        """Bound each simplex against the mode at `best`, whose mass is its density times exp(`log_volume`).

        With `is_final` no simplex will be split, so each is bounded by its interpolant and may propose a start.
        """
        points = self._to_points(self._z)
        vertices = _triangulate(points)
        vertices = vertices[np.isfinite(self._residuals[:, 0])[vertices].all(axis=1)]
        error_vectors, distances = _estimate_interpolation_errors(points, self._residuals, vertices)
        errors = np.linalg.norm(error_vectors, axis=1)
        weights, misfits = _find_nearest_points(self._residuals[vertices])
        starts = np.einsum("sv,svp->sp", weights, self._z[vertices])
        corners = points[vertices]
        edge_lengths = np.linalg.norm(corners[:, :, None] - corners[:, None], axis=-1)
        diameters = edge_lengths.max(axis=(1, 2), initial=0)
        is_curved = errors > np.maximum(_MAX_NONLINEARITY * distances, self._solver_error / 3)
        is_affine = ~_mark_curved_simplices(is_curved, vertices, diameters) | (diameters < _MIN_EDGE)
        margins = _FINAL_MARGIN if is_final else np.where(is_affine, 1, _UNDERSAMPLED_MARGINS[len(self._axes)])
        reduced_misfits = _SKETCH_MARGIN * misfits - margins * errors[vertices].max(axis=1)
        if len(self._axes) == 1 and not is_final:
            reduced_misfits = np.maximum(reduced_misfits, self._bound_by_smooth_outputs(vertices, error_vectors))
        min_misfits = np.maximum(reduced_misfits - self._solver_error, 0)
        bounds = self._compute_log_likelihood_gains(min_misfits, best)
        bounds += ((best.state[self._axes] ** 2).sum() - (starts[:, self._axes] ** 2).sum(axis=1)) / 2
        self._simplices = _Simplices(vertices, starts, diameters, bounds, is_affine)
        self._is_final = is_final
        self.is_undersampled = bool(is_curved.sum() > _MAX_CURVED_FRACTION * np.count_nonzero(errors))
        log_volumes = np.log(diameters[:, None] / self._scales).sum(axis=1)
        self._is_relevant = bounds + log_volumes - log_volume > -_NEGLIGIBLE_LOG_MASS

    @property
    def is_complete(self) -> bool:
        return not self._is_final and not np.any(self._is_relevant & ~self._simplices.is_affine)

    def propose_starts(self, mode_states: Sequence[Floats]) -> list[Floats]:
        """Return the local maxima of the bound that are far from `mode_states` and earlier starts, best first."""
        vertices, starts, diameters, bounds, is_affine = self._simplices
        vertex_bounds = np.full(len(self._z), -np.inf)
        np.maximum.at(vertex_bounds, vertices, bounds[:, None])
        is_candidate = self._is_relevant & (bounds >= vertex_bounds[vertices].max(axis=1))
        candidates = np.flatnonzero(is_candidate & (is_affine | self._is_final))
        visited = np.vstack([self._proposed, self._to_points(np.array(mode_states))])
        proposals = []
        for index in candidates[np.argsort(-bounds[candidates], kind="stable")]:
            point = self._to_points(starts[index])
            if np.linalg.norm(visited - point, axis=1).min() > diameters[index]:
                visited = np.vstack([visited, point])
                self._proposed = np.vstack([self._proposed, point])
                proposals.append(starts[index])
        return proposals

    def split_simplices(self, max_count: int) -> None:
        """Bisect the longest edge of each simplex that may hide a mode, the most promising first."""
        selected = np.flatnonzero(self._is_relevant & ~self._simplices.is_affine)
        selected = selected[np.argsort(-self._simplices.log_mass_bounds[selected], kind="stable")][:max_count]
        pairs = list(itertools.combinations(range(len(self._axes) + 1), 2))
        edges = self._simplices.vertices[selected][:, pairs]
        endpoints = self._to_points(self._z)[edges]
        lengths = np.linalg.norm(endpoints[:, :, 1] - endpoints[:, :, 0], axis=-1)
        longest = edges[np.arange(len(edges)), lengths.argmax(axis=1)]
        longest = np.unique(np.sort(longest), axis=0)
        # Off the middle, so that a uniform grid cannot alias a periodic output to a constant.
        self._add_vertices(0.47 * self._z[longest[:, 0]] + 0.53 * self._z[longest[:, 1]])

    def _bound_by_smooth_outputs(self, vertices: Indices, error_vectors: Floats) -> Floats:
        """Return a lower bound on each simplex's misfit, from the outputs that interpolate best over the whole prior.

        Early measurements of an oscillation rule out a frequency long before the late ones are resolved.
        """
        variations = np.nanstd(self._residuals, axis=0)
        roughness = np.linalg.norm(error_vectors, axis=0) / np.where(variations > 0, variations, np.nan)
        columns = np.argsort(roughness, kind="stable")
        bounds = np.zeros(len(vertices))
        while len(columns := columns[: len(columns) // _SUBSET_RATIO]) >= _MIN_SUBSET_SIZE:
            misfits = _find_nearest_points(self._residuals[:, columns][vertices])[1]
            errors = np.linalg.norm(error_vectors[:, columns], axis=1)[vertices].max(axis=1)
            bounds = np.maximum(bounds, _SKETCH_MARGIN * misfits - _UNDERSAMPLED_MARGINS[1] * errors)
        return bounds

    def _to_points(self, z: Floats) -> Floats:
        """Return coordinates in which the simplices are long in the parameter that the outputs depend on least."""
        return z[..., self._axes] * self._scales

    def _build_frame(self, centre: Floats) -> Floats:
        """Return vertices at `_RADIUS` that enclose the prior, with the other parameters as in `centre`."""
        angles = np.pi * np.arange(2) if len(self._axes) == 1 else np.pi / 4 * (np.arange(8) + 0.1)
        frame = np.tile(centre, (len(angles), 1))
        frame[:, self._axes] = _RADIUS * np.column_stack([np.cos(angles), np.sin(angles)])[:, : len(self._axes)]
        return frame

    def _add_vertices(self, z: Floats) -> None:
        z, residuals = self._compute_residuals(z, self._target.forward.compute_solver_outputs(z))
        self._z = np.vstack([self._z, z])
        self._residuals = np.vstack([self._residuals, residuals])

    def _compute_residuals(self, z: Floats, solver_outputs: Floats) -> tuple[Floats, Floats]:
        """Return `z` with any gains and offsets that are not subdivided at their best, and the whitened residuals."""
        target = self._target
        if len(self._axes) < len(target.forward.output_parameter_indices):
            z = optimise_readout_parameters(target, z, solver_outputs)[0]
        outputs = target.forward.apply_readout(z, solver_outputs)
        return z, self._whiten(target.likelihood.compute_residuals(outputs))

    def _whiten(self, residuals: Floats) -> Floats:
        """A row is NaN where the solve failed or is too large to square."""
        is_usable = (np.abs(residuals) < 1e100).all(axis=1)
        whitened = self._covariance.whiten(np.where(is_usable[:, None], residuals, 0))
        size = whitened.shape[1]
        if size > _SKETCH_SIZE:
            signs = np.random.default_rng(0).choice([-1.0, 1.0], size)
            rows = np.arange(size)
            whitened = whitened @ scipy.sparse.csr_array((signs, (rows, rows * _SKETCH_SIZE // size)))
        return np.where(is_usable[:, None], whitened, np.nan)

    def _compute_log_likelihood_gains(self, misfits: Floats, best: Linearisation) -> Floats:
        """Return the log likelihood at whitened residual norms of `misfits`, minus that at `best`."""
        likelihood = self._target.likelihood
        best_residuals = self._whiten(likelihood.compute_residuals(best.outputs[None]))
        best_square = float(np.sum(best_residuals**2)) + 1e-100
        # With a floor, the simplices along a valley tie and the prior picks one start among them.
        squares = np.maximum(misfits**2, best_square / 4)
        if len(self._target.forward.noise_parameter_indices):
            return -likelihood.measurement_count / 2 * np.log(squares / best_square)
        return (best_square - squares) / 2


def select_axes(target: PosteriorDensity) -> Indices:
    """Return the parameters to subdivide, or none if there are too many. Those that need no solve are dropped first."""
    forward = target.forward
    # The outputs are far from linear in a hierarchy's variables, so their quick optimisation leaves noisy residuals.
    if any(get_parent_names(forward.problem.priors[name]) for name in forward.readout.parameter_names):
        return forward.output_parameter_indices[:0]
    axes = (
        forward.output_parameter_indices
        if len(forward.output_parameter_indices) <= MAX_DIMENSION
        else forward.solver_parameter_indices
    )
    return axes if len(axes) <= MAX_DIMENSION else axes[:0]


def _triangulate(points: Floats) -> Indices:
    if points.shape[1] > 1:
        return Delaunay(points).simplices
    order = np.unique(points[:, 0], return_index=True)[1]
    return np.column_stack([order[:-1], order[1:]])


def _estimate_interpolation_errors(points: Floats, residuals: Floats, vertices: Indices) -> tuple[Floats, Floats]:
    """Return for each point the error of an affine fit to its neighbours, and their weighted RMS distance from it.

    The errors have the shape of `residuals`, and are zero where the fit would have to extrapolate. The distances are
    norms of differences in `residuals`.
    """
    count, dimension = points.shape
    pairs = list(itertools.permutations(range(dimension + 1), 2))
    centre, neighbour = np.unique(vertices[:, pairs].reshape(-1, 2), axis=0).T
    offsets = points[neighbour] - points[centre]
    lengths = np.linalg.norm(offsets, axis=1)
    inverse_distance_weights = 1 / lengths / np.bincount(centre, 1 / lengths, count)[centre]
    mean_lengths = np.bincount(centre, inverse_distance_weights * lengths, count)
    basis = np.column_stack([np.ones(len(centre)), offsets / mean_lengths[centre, None]])
    normal_matrices = np.tile(1e-9 * np.eye(dimension + 1), (count, 1, 1))
    np.add.at(normal_matrices, centre, inverse_distance_weights[:, None, None] * basis[:, :, None] * basis[:, None])
    weights = inverse_distance_weights * (np.linalg.inv(normal_matrices)[centre, 0] * basis).sum(axis=1)
    differences = residuals[neighbour] - residuals[centre]
    sums = scipy.sparse.csr_array((weights, (centre, np.arange(len(centre)))), shape=(count, len(centre)))
    neighbour_counts = np.bincount(centre, minlength=count)
    lebesgue_constants = np.bincount(centre, np.abs(weights), count)
    is_interior = (neighbour_counts > dimension) & (lebesgue_constants < 2)
    distances = np.sqrt(np.bincount(centre, inverse_distance_weights * (differences**2).sum(axis=1), count))
    return sums @ differences * is_interior[:, None], distances


def _mark_curved_simplices(is_curved: Mask, vertices: Indices, diameters: Floats) -> Mask:
    """Return the simplices that cause the error at each vertex that `is_curved`: the largest ones around it.

    Undersampled outputs can look affine by chance, so on a line their neighbours of the same size are marked too.
    """
    sizes = np.zeros(len(is_curved))
    np.maximum.at(sizes, vertices, diameters[:, None])
    is_marked = (is_curved[vertices] & (diameters[:, None] > 0.4 * sizes[vertices])).any(axis=1)
    if vertices.shape[1] == 2:
        marked_sizes = np.full(len(is_curved), np.inf)
        np.minimum.at(marked_sizes, vertices[is_marked], diameters[is_marked, None])
        is_marked |= (diameters[:, None] > 0.7 * marked_sizes[vertices]).any(axis=1)
    return is_marked


def _find_nearest_points(corners: Floats) -> tuple[Floats, Floats]:
    """Return the barycentric coordinates of each simplex's point nearest to the origin, and its distance.

    `corners` has shape (simplices, vertices, residuals).
    """
    count, vertex_count, _ = corners.shape
    best_weights = np.zeros((count, vertex_count))
    best_distances = np.full(count, np.inf)
    for size in range(1, vertex_count + 1):
        for first, *others in itertools.combinations(range(vertex_count), size):
            edges = corners[:, others] - corners[:, [first]]
            gram = edges @ edges.transpose(0, 2, 1)
            gram = gram * (1 + 1e-12 * np.eye(size - 1)) + 1e-200 * np.eye(size - 1)
            steps = -np.linalg.solve(gram, edges @ corners[:, first, :, None])[..., 0]
            weights = np.zeros((count, vertex_count))
            weights[:, others] = steps
            weights[:, first] = 1 - steps.sum(axis=1)
            distances = np.linalg.norm(np.einsum("sv,svr->sr", weights.clip(0, 1), corners), axis=1)
            is_better = (weights >= 0).all(axis=1) & (distances < best_distances)
            best_weights[is_better] = weights[is_better]
            best_distances[is_better] = distances[is_better]
    return best_weights, best_distances
