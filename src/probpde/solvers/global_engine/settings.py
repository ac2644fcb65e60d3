"""The global engine's settings: the grid, the kernel and its length scales."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from probpde.errors import InputError
from probpde.gp.kernels import AbstractKernel, Matern, SquaredExponential
from probpde.model.geometry.cells import Cells
from probpde.model.geometry.domain import Domain
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values, generate_halton_points
from probpde.numerics.functionals import Mean
from probpde.solvers.collocation.coordinate_maps import CoordinateMap, create_ungraded_maps
from probpde.solvers.collocation.nodes import Nodes, place_nodes, with_insets
from probpde.solvers.scaling import (
    compute_field_scales,
    compute_scaled_widths,
    estimate_volume_fraction,
    get_highest_order,
    get_unit_samples,
    map_samples_to_domain,
    round_grid_counts,
)

_NAMED_KERNELS = {kernel.name: kernel for kernel in (Matern(2), Matern(3), Matern(4), SquaredExponential())}
# In node spacings. With a shorter length scale the mean reverts to a constant between the nodes.
_MIN_LENGTH = 2.0
# As fractions of the range. A deeper boundary layer than the maximum is resolved without grading.
_MAX_LAYER_DEPTH = 0.15
_MIN_LAYER_DEPTH = 1e-8
# How far the nodes go from uniform towards Chebyshev spacing, which reduces the error at the ends.
_CLUSTERING = 0.6
# In cell widths: how far from a surface node the equations are imposed.
_INSET = 0.02
# The steps by which fitting changes the length scales, the layer depths, and one axis relative to the others.
_LENGTH_STEP = 1.35
_GRADING_STEP = 4
_ANISOTROPY_STEP = 1.7


@dataclass(frozen=True)
class KernelGridSettings:
    """A graded tensor-product grid, which satisfies `Grid`, and a kernel that is stationary in its coordinates."""

    counts: tuple[int, ...]
    """The number of cells along each axis."""
    coordinate_maps: tuple[CoordinateMap, ...]
    kernel: AbstractKernel
    lengths: tuple[float, ...]
    """In mapped coordinates, where each range has length 1."""
    scales: tuple[float, ...]
    """The size of each field relative to the others."""
    is_weak: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def cells(self) -> Cells:
        return Cells.from_grid(self._edges)

    @property
    def sizes(self) -> Floats:
        return np.ones(self.size)

    @property
    def layers(self) -> Floats:
        """The relative depths of the boundary layers, with shape (dimension, 2)."""
        return np.array([coordinate_map.layers for coordinate_map in self.coordinate_maps])

    def to_uniform_coordinates(self, points: Floats) -> Floats:
        pairs = zip(points.T, self._edges, strict=True)
        return np.column_stack([np.interp(column, edges, np.arange(len(edges))) for column, edges in pairs])

    def sample_halton_points(self, count: int, domain: Domain) -> Floats:
        """Return up to `count` points in `domain`, graded as the grid is."""
        unit_points = generate_halton_points(math.ceil(3 * count / estimate_volume_fraction(domain)), len(self.counts))
        points = np.column_stack([self._map_to_axis(axis, column) for axis, column in enumerate(unit_points.T)])
        return points[domain.contains_exactly(points)][:count]

    def with_counts(self, counts: Sequence[int]) -> KernelGridSettings:
        """Length scales follow the spacing, since rounding limits them to a number of spacings."""
        lengths = tuple(length * old / new for length, old, new in zip(self.lengths, self.counts, counts, strict=True))
        return replace(self, counts=tuple(counts), lengths=lengths)

    def with_size_factor(self, factor: float) -> KernelGridSettings:
        return self.with_counts(round_grid_counts(self.counts, self.size * factor))

    def with_kernel(self, kernel: AbstractKernel, order: int) -> KernelGridSettings:
        """Return the settings with `kernel`, and its default length scales for derivatives up to `order`."""
        # Longer is more accurate until rounding dominates, which happens sooner for smoother kernels.
        spacings = 3.2 + 36 / (kernel.smoothness - order) ** 1.4 * (2 if len(self.counts) == 1 else 1)
        return replace(self, kernel=kernel, lengths=tuple(spacings / count for count in self.counts))

    def with_layers(self, layers: Floats) -> KernelGridSettings:
        coordinate_maps = tuple(
            replace(coordinate_map, layers=(_limit_layer_depth(lower), _limit_layer_depth(upper)))
            for coordinate_map, (lower, upper) in zip(self.coordinate_maps, layers, strict=True)
        )
        return replace(self, coordinate_maps=coordinate_maps)

    @cached_property
    def _edges(self) -> list[Floats]:
        return [self._map_to_axis(axis, np.linspace(0, 1, count + 1)) for axis, count in enumerate(self.counts)]

    def _map_to_axis(self, axis: int, unit_coordinates: Floats) -> Floats:
        chebyshev = np.sin(math.pi / 2 * unit_coordinates) ** 2
        clustered = (1 - _CLUSTERING) * unit_coordinates + _CLUSTERING * chebyshev
        return self.coordinate_maps[axis].apply_inverse(clustered)


def _limit_layer_depth(depth: float) -> float:
    return max(depth, _MIN_LAYER_DEPTH) if depth <= _MAX_LAYER_DEPTH else math.inf


def place_grid_nodes(settings: KernelGridSettings, pde_system: PdeSystem, values: Values) -> Nodes:
    """Return the nodes of the grid, with the equations also imposed next to some of the surface nodes.

    That makes a flux condition, or a surface that is not aligned with the grid, far more accurate.
    """
    nodes = place_nodes(pde_system, settings, values)
    conditions = pde_system.conditions
    has_derivative = [any(form.order for form in condition.forms) for condition in conditions.on_boundary]
    # The last entry is for the nodes without a condition, whose index is -1.
    is_flux = np.array([*has_derivative, True])[conditions.find_condition_indices(nodes.boundary)]
    is_oblique = np.abs(nodes.boundary.normals).max(axis=1, initial=0) < 1
    is_selected = np.r_[is_flux | is_oblique, np.ones(2 * len(nodes.interfaces), dtype=bool)]
    return with_insets(pde_system, nodes, settings, values, _INSET, is_selected)


def select_robust_kernel(pde_system: PdeSystem) -> AbstractKernel:
    """Return a kernel that is smooth enough to converge quickly, and not too smooth for corner singularities."""
    return Matern(get_highest_order(pde_system) + 2)


def validate_kernel(pde_system: PdeSystem) -> None:
    order = get_highest_order(pde_system)
    requested = _NAMED_KERNELS.get(pde_system.solver_settings.kernel or "")
    if requested and requested.smoothness <= order:
        usable = next(name for name, kernel in _NAMED_KERNELS.items() if kernel.smoothness > order)
        raise InputError(
            f'solver.kernel: "{pde_system.solver_settings.kernel}" is too rough for derivatives of order {order}; '
            f'use "{usable}", or leave the key out'
        )


def create_initial_settings(
    pde_system: PdeSystem, values: Values, linearisation_mean: Mean | None, cell_count: float
) -> KernelGridSettings:
    """Return unfitted settings with about `cell_count` cells in the bounding box."""
    domain = pde_system.domain
    aspect_ratios = np.minimum(compute_scaled_widths(pde_system, values, linearisation_mean), 10)
    kernel = _NAMED_KERNELS.get(pde_system.solver_settings.kernel or "") or select_robust_kernel(pde_system)
    settings = KernelGridSettings(
        counts=round_grid_counts(aspect_ratios**0.4, cell_count),
        coordinate_maps=create_ungraded_maps(domain),
        kernel=kernel,
        lengths=(1.0,) * domain.dimension,
        scales=compute_field_scales(pde_system, values, linearisation_mean),
        is_weak=pde_system.solver_settings.functionals == "weak",
    )
    layers = estimate_layer_depths(pde_system, values, linearisation_mean)
    return settings.with_kernel(kernel, get_highest_order(pde_system)).with_layers(layers)


def apply_requested_length(settings: KernelGridSettings, pde_system: PdeSystem) -> KernelGridSettings:
    """Apply `solver.length`, if it is set. It is in the user's coordinates, so the grid is then not graded."""
    if pde_system.solver_settings.length is None:
        return settings
    linear_maps = tuple(CoordinateMap(graded.lower, graded.upper) for graded in settings.coordinate_maps)
    lengths = tuple(pde_system.solver_settings.length / pde_system.domain.widths)
    return replace(settings, coordinate_maps=linear_maps, lengths=lengths)


def iterate_variants(
    settings: KernelGridSettings, pde_system: PdeSystem, *, fit_grid: bool, has_features: bool
) -> Iterator[tuple[str, KernelGridSettings]]:
    """Yield settings of about the same size that differ in one respect, each with the name of the change.

    Args:
        settings: The current settings.
        pde_system: What its solver settings fix is not varied.
        fit_grid: Whether to vary the grid and the functionals too, and not only the kernel.
        has_features: Whether a source is narrower than the cells, so that weak functionals may help.
    """
    may_be_weak = pde_system.has_fixed_points and pde_system.solver_settings.functionals == "auto"
    if fit_grid and has_features and may_be_weak and not settings.is_weak:
        yield "weak functionals", replace(settings, is_weak=True)
    if pde_system.solver_settings.kernel is None:
        yield from _iterate_kernel_variants(settings, get_highest_order(pde_system))
    if pde_system.solver_settings.length is not None:
        return
    shortest_length = min(np.multiply(settings.lengths, settings.counts))
    for factor in (_LENGTH_STEP, 1 / _LENGTH_STEP):
        if shortest_length * factor >= _MIN_LENGTH:
            lengths = tuple(factor * length for length in settings.lengths)
            yield f"lengths times {factor}", replace(settings, lengths=lengths)
    if fit_grid:
        yield "weaker grading", settings.with_layers(settings.layers * _GRADING_STEP)
        finite_layers = np.minimum(settings.layers, 3 * _MAX_LAYER_DEPTH)
        yield "stronger grading", settings.with_layers(finite_layers / _GRADING_STEP)
        yield from _iterate_anisotropic_variants(settings, pde_system)


def _iterate_kernel_variants(settings: KernelGridSettings, order: int) -> Iterator[tuple[str, KernelGridSettings]]:
    kernels = [Matern(order + 1), Matern(order + 2), Matern(order + 4), SquaredExponential()]
    yield "smoothest kernel", settings.with_kernel(kernels[-1], order)
    index = kernels.index(settings.kernel)
    smoother = kernels[min(index + 1, len(kernels) - 1)]
    less_smooth = kernels[max(index - 1, 0)]
    for name, kernel in (("smoother kernel", smoother), ("less smooth kernel", less_smooth)):
        yield name, settings if kernel == settings.kernel else settings.with_kernel(kernel, order)


def _iterate_anisotropic_variants(
    settings: KernelGridSettings, pde_system: PdeSystem
) -> Iterator[tuple[str, KernelGridSettings]]:
    dimension = len(settings.counts)
    has_equal_axes = len(set(zip(settings.counts, pde_system.domain.widths, strict=True))) < dimension
    # A nonlinear problem may have a solution that only the symmetry between two axes keeps in position.
    if dimension == 1 or (has_equal_axes and not pde_system.is_linear):
        return
    for axis in range(dimension):
        factors = [_ANISOTROPY_STEP if other == axis else 1.0 for other in range(dimension)]
        if pde_system.layout_points is not None:
            yield f"longer along {axis}", replace(settings, lengths=tuple(np.multiply(settings.lengths, factors)))
            continue
        counts = round_grid_counts(np.multiply(settings.counts, factors), settings.size)
        if min(counts) >= 3 and abs(math.log(math.prod(counts) / settings.size)) < 0.15:
            yield f"more points along {axis}", settings.with_counts(counts)


def estimate_layer_depths(pde_system: PdeSystem, values: Values, linearisation_mean: Mean | None) -> Floats:
    """Return the depth of the thinnest boundary layer that the equations allow, as a fraction of the range.

    With the coefficients frozen, exp(−λ·depth) times the longest wave along the face solves the equation where
    λ is a root of a polynomial. This covers advection, reaction, and the ends of a long thin domain.

    Returns:
        Shape (dimension, 2), for the lower and the upper end of each axis.
    """
    domain = pde_system.domain
    depths = np.full((domain.dimension, 2), math.inf)
    for axis, end in np.ndindex(depths.shape):
        unit_points = get_unit_samples(pde_system)
        unit_points[:, axis] = abs(end - 0.02)
        points = map_samples_to_domain(pde_system, unit_points)
        derivative_factors = 1j * math.pi / domain.widths
        derivative_factors[axis] = (1 if end else -1) / domain.widths[axis]
        for field, equation in enumerate(pde_system.equations):
            rows, _ = equation.linearise_about_function(linearisation_mean, points, values)
            polynomials = np.zeros((len(rows), equation.order + 1), dtype=complex)
            for term, weights in zip(rows.terms, rows.weights.T, strict=True):
                symbol = np.prod(derivative_factors**term.orders)
                polynomials[:, term.orders[axis]] += (term.field == field) * weights * symbol
            decay_rate = _find_max_real_root_part(polynomials[np.isfinite(polynomials).all(axis=1)])
            depths[axis, end] = min(depths[axis, end], 1.5 / max(decay_rate, 1e-9))
    depths[list(domain.logarithmic), 0] = math.inf  # A logarithmic scale already grades that end.
    return depths


def _find_max_real_root_part(polynomials: NDArray[np.complex128]) -> float:
    """Return the largest real part of any root, and at least 0. Each row holds coefficients, the constant first."""
    degrees = ((polynomials != 0) * np.arange(polynomials.shape[1])).max(axis=1, initial=0)
    largest = 0.0
    for degree in set(degrees.tolist()) - {0}:
        selected = polynomials[degrees == degree]
        companions = np.tile(np.eye(degree, k=-1, dtype=complex), (len(selected), 1, 1))
        companions[:, 0] = -selected[:, degree - 1 :: -1] / selected[:, degree, None]
        largest = max(largest, float(np.linalg.eigvals(companions).real.max()))
    return largest
