"""One surrogate of the solver for all the specimens.

It starts as a single polynomial across the population. Where that cannot be made accurate, the specimens are split
between two *pieces*, down to one specimen in each. So the number of solves is at worst linear in the specimens.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from probpde.errors import SolveError
from probpde.inference.forward.forward_model import ForwardModel
from probpde.inference.specimens.model import SpecimenModel
from probpde.inference.specimens.polynomial import SparsePolynomial, fit_polynomial
from probpde.inference.specimens.solver_map import solve_values
from probpde.inference.specimens.variables import ValueArrays, evaluate_variables, get_batch_size, take_values
from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.farthest_points import iterate_farthest_points
from probpde.parallel.progress import ProgressCallback

# In half widths of the box that the training draws span. Beyond it the polynomial means nothing, so the result is NaN.
MAX_COORDINATE = 2.5
# As a chi-squared for one specimen: an error that moves none of its estimates by more than a tenth of an sd.
MAX_SPECIMEN_ERROR = 0.01
# An earlier solve is reused if it is within this many half widths.
_MAX_REUSED_COORDINATE = 1.3
_MAX_CANDIDATE_COUNT = 6000
_GROWTH_FACTOR = 1.5
_MAX_SOLVE_COUNT = 600
# A piece is split along a variable only if differences between its specimens explain this much of the variance.
_MIN_BETWEEN_FRACTION = 0.6
_MIN_SOLVED_COUNT = 3


@dataclass(frozen=True)
class TrainingTarget:
    """Where the surrogate must be accurate, and how accurate."""

    draws: ValueArrays
    output_sds: Floats
    """Shape (specimens, outputs): the scale of the error of each output, which is infinite for the padding."""
    tolerance: float
    """For the mean over the specimens of the chi-squared of their errors."""
    may_split: bool = True


class Piece:
    """The polynomial of some specimens, and the solves that it is fitted to."""

    def __init__(self, model: SpecimenModel, forward: ForwardModel, indices: Indices, parent: Piece | None) -> None:
        layout = model.layout.select_specimens(indices)
        self.indices = indices
        self._variables = model.input_variables
        self._forward = layout.restrict_forward(forward)
        self._output_ids, self._positions = layout.index_outputs()
        self._points: Floats = np.empty((len(self._variables), 0))
        self._outputs: Floats = np.empty((0, len(self._output_ids)))
        if parent:
            self._points = parent._points
            self._outputs = parent._outputs[:, np.searchsorted(parent._output_ids, self._output_ids)]
        self._centre: Floats = np.zeros(len(self._variables))
        self._half_widths: Floats = np.ones(len(self._variables))
        self.polynomial = SparsePolynomial(np.zeros((1, len(self._variables)), dtype=int), np.empty(0), math.inf)
        self._coefficients: Floats = np.empty(0)

    def normalise(self, points: Floats) -> Floats:
        """`points` has shape (variables, ...)."""
        return np.asarray(((points.T - self._centre) / self._half_widths).T)

    def evaluate(self, points: Floats) -> Floats:
        """Map `points` of shape (variables, batch, own specimens) to the shape (batch, own specimens, outputs)."""
        coordinates = self.normalise(points)
        basis = self.polynomial.evaluate_basis(coordinates)
        basis[0, np.any(np.abs(coordinates) > MAX_COORDINATE, axis=0)] = np.nan
        if self._coefficients.ndim == 2:
            return (basis.reshape(len(basis), -1).T @ self._coefficients).reshape(*points.shape[1:], -1)
        return (np.ascontiguousarray(basis.T) @ self._coefficients).swapaxes(0, 1)

    def solve_specimens(self, values: ValueArrays, own_indices: Indices) -> Floats:
        """Return the solver's outputs for the specimens at `own_indices`, one for each of the flat `values`."""
        return np.take_along_axis(self._solve_and_record(values), self._positions[own_indices], axis=1)

    def train(self, target: TrainingTarget, points: Floats) -> None:
        """Add solves until `target` is met, or their limit is. `points` are the variables at the target's draws."""
        dimension, batch_size, specimen_count = points.shape
        flat_points = points.reshape(dimension, batch_size * specimen_count)
        usable = np.flatnonzero(np.isfinite(flat_points).all(axis=0))
        lower, upper = flat_points[:, usable].min(axis=1), flat_points[:, usable].max(axis=1)
        self._centre = (lower + upper) / 2
        self._half_widths = np.maximum((upper - lower) / 2, 1e-12 * np.abs(self._centre) + 1e-300)
        is_near = np.all(np.abs(self.normalise(self._points)) < _MAX_REUSED_COORDINATE, axis=0)
        self._points = self._points[:, is_near]
        self._outputs = self._outputs[is_near]
        candidates = self._iterate_candidates(flat_points, usable)
        precisions = np.bincount(self._positions.ravel(), target.output_sds[self.indices].ravel() ** -2)
        weights = np.sqrt(precisions / specimen_count)
        max_count = min(20 + 20 * dimension * (dimension + 1), _MAX_SOLVE_COUNT) + is_near.sum() // 2
        count = max(6 + 5 * dimension, len(self._outputs))
        while True:
            chosen = np.array(list(itertools.islice(candidates, count - len(self._outputs))), dtype=int)
            if len(chosen):
                batch_indices, own_indices = np.divmod(chosen, specimen_count)
                self._solve_and_record(take_values(target.draws, batch_indices, self.indices[own_indices]))
            self._fit(weights, target.tolerance)
            if self.polynomial.error <= target.tolerance or count >= max_count:
                return
            count = min(int(_GROWTH_FACTOR * count), max_count)

    def choose_halves(self, points: Floats) -> list[Indices]:
        """Return the specimens on either side of a median, or nothing if their draws overlap too much to separate."""
        centres = np.nanmean(points, axis=1)
        is_separating = centres.var(axis=1) > _MIN_BETWEEN_FRACTION * np.nanvar(points, axis=(1, 2))
        if len(self.indices) == 1 or not is_separating.any():
            return []
        axis = int(np.argmax(np.where(is_separating, self.polynomial.degrees.max(axis=0), -1)))
        return [np.sort(half) for half in np.array_split(self.indices[np.argsort(centres[axis])], 2)]

    def _iterate_candidates(self, points: Floats, usable: Indices) -> Iterator[int]:
        """Yield indices into `points`, each the farthest from all earlier solves, so that the extremes come first."""
        coordinates = self.normalise(points[:, usable]).T
        subset = np.random.default_rng(0).permutation(len(usable))[:_MAX_CANDIDATE_COUNT]
        subset = np.unique(np.r_[subset, coordinates.argmin(axis=0), coordinates.argmax(axis=0)])
        # This spaces the points as Chebyshev nodes are, more densely towards the edges of the box.
        angles = np.arcsin(np.clip(coordinates[subset], -1, 1))
        distances = np.full(len(subset), np.inf)
        for solved in np.arcsin(np.clip(self.normalise(self._points).T, -1, 1)):
            distances = np.minimum(distances, np.linalg.norm(angles - solved, axis=1))
        for index, _ in iterate_farthest_points(angles, distances):
            yield int(usable[subset[index]])

    def _solve_and_record(self, values: ValueArrays) -> Floats:
        outputs = solve_values(self._forward, values)
        self._points = np.hstack([self._points, evaluate_variables(self._variables, values, (len(outputs),))])
        self._outputs = np.vstack([self._outputs, outputs])
        return outputs

    def _fit(self, weights: Floats, tolerance: float) -> None:
        is_solved = ~np.isnan(self._outputs).any(axis=1)
        if is_solved.sum() < _MIN_SOLVED_COUNT:
            raise SolveError(self._forward.statistics.last_failure or "the equations have no solution near the fit")
        coordinates = self.normalise(self._points[:, is_solved])
        self.polynomial = fit_polynomial(coordinates, self._outputs[is_solved], weights, tolerance)
        coefficients = self.polynomial.coefficients
        if np.all(self._positions == self._positions[0]):
            self._coefficients = coefficients[:, self._positions[0]]
        else:
            self._coefficients = np.ascontiguousarray(coefficients[:, self._positions].swapaxes(0, 1))


class Surrogate:
    """An `OutputMap` for all the specimens of `model`."""

    def __init__(self, model: SpecimenModel, forward: ForwardModel, progress: ProgressCallback) -> None:
        self._model = model
        self.forward = forward
        self._progress = progress
        self.pieces = [Piece(model, forward, np.arange(model.specimen_count), None)]

    def __call__(self, values: ValueArrays) -> Floats:
        points = self.evaluate_inputs(values)
        if len(self.pieces) == 1:
            return self.pieces[0].evaluate(points)
        outputs = np.empty((points.shape[1], *self._model.layout.output_indices.shape))
        for piece in self.pieces:
            outputs[:, piece.indices] = piece.evaluate(points[..., piece.indices])
        return outputs

    @property
    def error(self) -> float:
        """The leave-one-out chi-squared of a specimen, on average."""
        return sum(piece.polynomial.error * len(piece.indices) for piece in self.pieces) / self._model.specimen_count

    def evaluate_inputs(self, values: ValueArrays) -> Floats:
        """Return an array of shape (input variables, batch, specimens)."""
        shape = (get_batch_size(values), self._model.specimen_count)
        return evaluate_variables(self._model.input_variables, values, shape)

    def measure_extrapolation(self, values: ValueArrays) -> Floats:
        """Return the largest coordinate in half widths of the training box, with shape (batch, specimens)."""
        points = self.evaluate_inputs(values)
        distances = np.empty(points.shape[1:])
        for piece in self.pieces:
            distances[:, piece.indices] = np.abs(piece.normalise(points[..., piece.indices])).max(axis=0, initial=0)
        return distances

    def train(self, target: TrainingTarget) -> None:
        points = self.evaluate_inputs(target.draws)
        pending = self.pieces
        self.pieces = []
        while pending:
            self._progress(f"Training a surrogate, after {self.forward.statistics.solve_count:,} solves")
            piece = pending.pop()
            piece.train(target, points[..., piece.indices])
            # A smaller error may be the jitter of the solver, which no split would remove.
            needs_split = target.may_split and piece.polynomial.error > max(target.tolerance, MAX_SPECIMEN_ERROR / 2)
            if needs_split and (halves := piece.choose_halves(points[..., piece.indices])):
                pending += [Piece(self._model, self.forward, half, piece) for half in halves]
            else:
                self.pieces.append(piece)

    def solve_specimens(self, values: ValueArrays, batch_indices: Indices, specimen_indices: Indices) -> Floats:
        """Return the solver's own outputs for pairs of a draw and a specimen. Later training uses these solves too."""
        outputs = np.empty((len(batch_indices), self._model.layout.output_indices.shape[1]))
        for piece in self.pieces:
            is_own = np.isin(specimen_indices, piece.indices)
            if is_own.any():
                own_values = take_values(values, batch_indices[is_own], specimen_indices[is_own])
                own_indices = np.searchsorted(piece.indices, specimen_indices[is_own])
                outputs[is_own] = piece.solve_specimens(own_values, own_indices)
        return outputs
