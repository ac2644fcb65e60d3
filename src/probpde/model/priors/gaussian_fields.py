"""Priors for unknown functions: the Karhunen-Loève expansion of a Matérn process, with standard normal weights.

The modes are the eigenvectors of the covariance matrix on a grid, in order of decreasing eigenvalue, interpolated by
quintic splines.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from scipy import special
from scipy.spatial.distance import cdist

from probpde.errors import InputError, suggest_name
from probpde.model.formulas.namespace import PriorCall
from probpde.model.geometry.cells import build_tensor_points
from probpde.model.geometry.domain import Domain
from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.numerics.caching import BoundedCache

SPLINE_DEGREE = 5
# The number of B-splines that are nonzero at a point, along one axis.
_SUPPORT_SIZE = SPLINE_DEGREE + 1
# By dimension. The eigendecomposition of a grid of this size takes a second or two.
_MAX_NODE_COUNTS = {1: 800, 2: 2100, 3: 2200}
# Grid nodes per correlation length: the target, and the minimum below which the prior is rejected as unresolved.
_NODES_PER_LENGTH = 12
_MIN_NODES_PER_LENGTH = 2
# Eigenvalues below this fraction of the largest are rounding error.
_MIN_RELATIVE_EIGENVALUE = 1e-13
# A larger smoothness makes no difference to the covariance.
_MAX_SMOOTHNESS = 50
_MAX_CACHED_EVALUATIONS = 500
# The finite-difference step, as a fraction of the prior's scale for a derivative.
_RELATIVE_DIFFERENCE_STEP = 1e-6
_KEYWORDS = ("mean", "sd", "length", "smoothness")
_EXAMPLE_CALL = "GaussianField(x, y, mean=0, sd=1, length=0.3, smoothness=2.5)"

Orders = tuple[int, ...]
"""The order of a derivative along each coordinate of the function."""


@dataclass(frozen=True)
class GaussianField:
    """A Gaussian process with a constant mean and a Matérn covariance.

    Attributes:
        coordinates: The names of the coordinates that the function depends on.
        ranges: The range of each coordinate.
        mean: The pointwise mean.
        sd: The pointwise standard deviation.
        lengths: The correlation length along each coordinate.
        smoothness: The Matérn parameter ν.
    """

    coordinates: tuple[str, ...]
    ranges: tuple[tuple[float, float], ...]
    mean: float
    sd: float
    lengths: tuple[float, ...]
    smoothness: float

    def __str__(self) -> str:
        length_texts = [f"{length:.6g}" for length in self.lengths]
        length_text = length_texts[0] if len(set(length_texts)) == 1 else f"[{', '.join(length_texts)}]"
        return (
            f"GaussianField({', '.join(self.coordinates)}, mean={self.mean:.6g}, sd={self.sd:.6g}, "
            f"length={length_text}, smoothness={self.smoothness:.6g})"
        )

    def compute_covariance(self, row_points: Floats, column_points: Floats) -> Floats:
        """Return the covariance matrix between two sets of points, each of shape (points, coordinates)."""
        distances = math.sqrt(2 * self.smoothness) * cdist(row_points / self.lengths, column_points / self.lengths)
        # A grid has few distinct distances, and the Bessel function is expensive.
        unique_distances, inverse = np.unique(distances.round(11), return_inverse=True)
        with np.errstate(all="ignore"):
            unnormalised = 2 * (unique_distances / 2) ** self.smoothness * special.kv(self.smoothness, unique_distances)
            correlations = np.nan_to_num(unnormalised / math.gamma(self.smoothness), nan=1, posinf=1)
        return self.sd**2 * correlations[inverse].reshape(distances.shape)

    @cached_property
    def grid_coordinates(self) -> list[Floats]:
        """The grid nodes along each coordinate. A lower smoothness gives a finer grid, up to `_MAX_NODE_COUNTS`."""
        dimension = len(self.coordinates)
        relative_widths = np.ptp(self.ranges, axis=1) / self.lengths
        counts = np.maximum(relative_widths, 0.5) * _NODES_PER_LENGTH * max(1, 2.5 / self.smoothness) ** 2
        if dimension == 1:
            counts *= 4
        while np.prod(np.maximum(counts, _SUPPORT_SIZE)) > _MAX_NODE_COUNTS[dimension]:
            counts *= 0.98
        node_counts = np.maximum(counts, _SUPPORT_SIZE).astype(int)
        return [np.linspace(start, stop, count) for (start, stop), count in zip(self.ranges, node_counts, strict=True)]

    @property
    def _grid_shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.grid_coordinates))

    @property
    def mode_count(self) -> int:
        return len(self.modes)

    @cached_property
    def variances(self) -> Floats:
        """Each mode's contribution to the variance, averaged over the box, with shape (modes,)."""
        return self._decomposition[0]

    @cached_property
    def modes(self) -> Floats:
        """The spline coefficients of each mode, with shape (modes, grid nodes)."""
        coefficients = self._decomposition[1].reshape(-1, *self._grid_shape)
        for axis, cardinal_spline in enumerate(self._cardinal_splines, start=1):
            transformed = np.tensordot(cardinal_spline.c, coefficients, axes=(1, axis))
            coefficients = np.moveaxis(transformed, 0, axis)
        return np.ascontiguousarray(coefficients.reshape(len(coefficients), -1))

    @cached_property
    def box(self) -> Domain:
        lower, upper = np.transpose(self.ranges)
        all_false = (False,) * len(lower)
        return Domain(self.coordinates, lower, upper, logarithmic=all_false, periodic=all_false)

    def is_within(self, points: Floats, domain: Domain) -> Mask:
        """Return whether each of `points`, of shape (points, coordinates), is in `domain`.

        The outline and holes apply only if the function depends on every spatial coordinate.
        """
        if not set(domain.space.coordinates) <= set(self.coordinates):
            return np.ones(len(points), dtype=bool)
        axes = [self.coordinates.index(name) for name in domain.space.coordinates]
        return domain.space.contains(points[:, axes])

    def select_coordinates(self, points: Floats, domain: Domain) -> Floats:
        """Return the columns of `points`, of shape (points, domain.dimension), that the function depends on."""
        return points[:, [domain.coordinates.index(name) for name in self.coordinates]]

    def build_realisation(self, weights: Floats) -> Realisation:
        """Return the function with `weights` on its leading modes, and zero on the others."""
        return Realisation(self, self.mean + weights @ self.modes[: len(weights)])

    def build_spline(self, coefficients: Floats) -> Any:
        """Return the `NdBSpline` for `coefficients`, which has shape (grid nodes, ...)."""
        from scipy.interpolate import NdBSpline

        knots = tuple(spline.t for spline in self._cardinal_splines)
        return NdBSpline(knots, coefficients.reshape(*self._grid_shape, *coefficients.shape[1:]), SPLINE_DEGREE)

    def build_evaluation_matrix(self, points: Floats, orders: Orders) -> scipy.sparse.csr_array:
        """Return the matrix that maps spline coefficients to the values of a derivative.

        Args:
            points: Shape (points, coordinates).
            orders: The order of the derivative along each coordinate.

        Returns:
            A matrix of shape (points, grid nodes).
        """
        point_count = len(points)
        entries = np.ones((point_count, 1))
        columns = np.zeros((point_count, 1), dtype=int)
        for coordinates, order, spline in zip(points.T, orders, self._cardinal_splines, strict=True):
            basis_indices, basis_values = _evaluate_spline_basis(spline.t, coordinates, order)
            entries = (entries[:, :, None] * basis_values[:, None]).reshape(point_count, -1)
            columns = (columns[:, :, None] * len(spline.c) + basis_indices[:, None]).reshape(point_count, -1)
        row_starts = entries.shape[1] * np.arange(point_count + 1)
        shape = (point_count, math.prod(self._grid_shape))
        return scipy.sparse.csr_array((entries.ravel(), columns.ravel(), row_starts), shape=shape)

    @cached_property
    def _cardinal_splines(self) -> list[Any]:
        """For each axis, the spline that interpolates the identity matrix. Its `c` maps values to coefficients."""
        from scipy.interpolate import make_interp_spline

        return [make_interp_spline(nodes, np.eye(len(nodes)), SPLINE_DEGREE) for nodes in self.grid_coordinates]

    @cached_property
    def _decomposition(self) -> tuple[Floats, Floats]:
        """The `variances`, and the values of the modes at the grid nodes, with shape (modes, grid nodes)."""
        nodes = build_tensor_points(self.grid_coordinates)
        eigenvalues, eigenvectors = np.linalg.eigh(self.compute_covariance(nodes, nodes))
        selected = np.flatnonzero(eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1])[::-1]
        mode_values = eigenvectors[:, selected] * np.sqrt(eigenvalues[selected])
        return eigenvalues[selected] / len(nodes), mode_values.T


def _evaluate_spline_basis(knots: Floats, coordinates: Floats, order: int) -> tuple[Indices, Floats]:
    """Return the indices and the derivatives of the B-splines that are nonzero at each of `coordinates`.

    Both results have shape (coordinates, _SUPPORT_SIZE). `order` is the order of the derivative.
    """
    from scipy.interpolate import BSpline

    basis_count = len(knots) - _SUPPORT_SIZE
    first_indices = np.searchsorted(knots, coordinates, side="right") - _SUPPORT_SIZE
    first_indices = np.clip(first_indices, 0, basis_count - _SUPPORT_SIZE)
    indices = first_indices[:, None] + np.arange(_SUPPORT_SIZE)
    # B-splines whose indices are congruent modulo `_SUPPORT_SIZE` never overlap, so they are evaluated as one sum.
    is_in_group = np.arange(basis_count)[:, None] % _SUPPORT_SIZE == np.arange(_SUPPORT_SIZE)
    group_values = BSpline(knots, is_in_group * 1.0, SPLINE_DEGREE)(coordinates, order)
    return indices, np.take_along_axis(group_values, indices % _SUPPORT_SIZE, axis=1)


@dataclass(frozen=True, eq=False)
class Realisation:
    """One function from a `GaussianField`. It is stored among the parameter values, and formulas call it."""

    prior: GaussianField
    coefficients: Floats
    """The spline coefficients, with shape (grid nodes,)."""
    _perturbed_orders: Orders = ()
    _perturbation: float = 0.0
    _evaluated_orders: set[Orders] = field(default_factory=set)
    _cache: BoundedCache[tuple[Orders, tuple[int, ...], bytes], Floats] = field(
        default_factory=lambda: BoundedCache(_MAX_CACHED_EVALUATIONS)
    )
    """Experiments and adjoints evaluate the same points repeatedly."""

    def __call__(self, coordinates: Sequence[Any], orders: Orders) -> Floats:
        """Return the derivative `orders` at `coordinates`, which has one broadcastable array for each axis."""
        points = np.stack(np.broadcast_arrays(*coordinates), axis=-1)
        self._evaluated_orders.add(orders)
        key = (orders, points.shape, points.tobytes())
        result = self._cache.get_or_compute(key, lambda: self._spline(points[None], nu=orders)[0])
        return result + (self._perturbation if orders == self._perturbed_orders else 0.0)

    def iterate_perturbations(self) -> Iterator[tuple[Orders, float, Realisation]]:
        """Yield a finite-difference perturbation for each derivative that has been evaluated.

        One evaluation of a formula with the perturbed function gives its sensitivity to that derivative at every point.

        Yields:
            The derivative's orders, the step, and a function with the step added to that derivative and to no other.
        """
        for orders in sorted(self._evaluated_orders):
            length_scale = float(np.prod(np.power(self.prior.lengths, orders)))
            step = _RELATIVE_DIFFERENCE_STEP * self.prior.sd / length_scale
            yield orders, step, replace(self, _perturbed_orders=orders, _perturbation=step)

    @cached_property
    def _spline(self) -> Any:
        return self.prior.build_spline(self.coefficients)


def parse_gaussian_field(call: PriorCall, domain: Domain) -> GaussianField:
    coordinates = call.parse_coordinates()
    keywords = call.evaluate_keywords()
    if len(coordinates) not in _MAX_NODE_COUNTS or len(set(coordinates)) < len(coordinates):
        raise InputError(f"name one to three coordinates, each once, as in {_EXAMPLE_CALL}")
    _validate_keywords(keywords, len(coordinates))
    prior = GaussianField(
        coordinates,
        ranges=tuple(domain.ranges[name] for name in coordinates),
        mean=keywords.get("mean", [0.0])[0],
        sd=keywords.get("sd", [1.0])[0],
        lengths=tuple(np.broadcast_to(keywords["length"], len(coordinates)).tolist()),
        smoothness=keywords.get("smoothness", [2.5])[0],
    )
    if prior.smoothness > _MAX_SMOOTHNESS:
        raise InputError(f"smoothness is limited to {_MAX_SMOOTHNESS}, beyond which it makes no difference")
    for name, nodes, length in zip(coordinates, prior.grid_coordinates, prior.lengths, strict=True):
        if length < _MIN_NODES_PER_LENGTH * (nodes[1] - nodes[0]):
            raise InputError(
                f"the length is too short for the range of {name}: the function's grid is limited to "
                f"{_MAX_NODE_COUNTS[len(coordinates)]:,} nodes, and needs {_MIN_NODES_PER_LENGTH} in each length"
            )
    return prior


def _validate_keywords(keywords: dict[str, list[float]], dimension: int) -> None:
    for key, components in keywords.items():
        if key not in _KEYWORDS:
            raise InputError(f"GaussianField has no setting '{key}'; {suggest_name(key, _KEYWORDS)}")
        if key == "length" and len(components) not in (1, dimension):
            raise InputError("length needs one number, or one for each coordinate")
        if key != "length" and len(components) != 1:
            raise InputError(f"{key} needs one number")
        if key != "mean" and min(components) <= 0:
            raise InputError(f"{key} must be above zero")
    if "length" not in keywords:
        raise InputError(f"`length` is required: it says over what distance the function varies, as in {_EXAMPLE_CALL}")
