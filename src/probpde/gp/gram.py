"""Gram matrices in closed form, for any pair of linear functionals and any radial kernel.

With d = x − x' and F_n as in `kernels`,

    ∂^γ φ(|d|) = Σ_(k ≤ γ/2) Π_i [γ_i! / (k_i! (γ_i − 2k_i)! 2^k_i)] · d^(γ − 2k) · F_(|γ| − |k|),

and a derivative in x' is minus the one in x. Collecting equal products d^m F_n leaves a short sum in which
each coefficient is a bilinear form in the two rows' weights. Different fields are independent.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from probpde.gp.devices import CPU, BlockFunction, Device
from probpde.gp.kernels import AbstractKernel
from probpde.numerics.arrays import Floats, split_evenly
from probpde.numerics.functionals import Functionals, Term

_ENTRIES_PER_CHUNK = 4_000_000
_MAX_CACHED_BYTES = 128_000_000

type _ProductKey = tuple[int, tuple[int, ...]]
"""(n, m) of the product d^m F_n."""


class _Product(NamedTuple):
    """How to compute d^m F_n: multiply F_n, or an earlier product, by some components of d.

    Attributes:
        order: The index n.
        parent: The index of the earlier product, or None to start from F_n.
        axes: The components of d to multiply by, with repetitions.
    """

    order: int
    parent: int | None
    axes: tuple[int, ...]


def build_gram_matrix(kernel: AbstractKernel, left: Functionals, right: Functionals, device: Device = CPU) -> Floats:
    """Return the matrix of left_i right_j' k on `device`, with shape (..., left rows, right rows)."""
    if left.sums is None and right.sums is None:
        return _assemble_tiles(kernel, left, right, device, _compute_block, lower_only=False)
    points_per_chunk = max(1, _ENTRIES_PER_CHUNK // len(right.points))
    if len(left.points) > 2 * points_per_chunk and len(left) > 1:
        halves = split_evenly(len(left), len(left) // 2)
        return np.vstack([build_gram_matrix(kernel, left[rows], right, device) for rows in halves])
    pointwise = device.to_host(build_gram_matrix(kernel, left.pointwise, right.pointwise, device))
    transposed = right.apply_sums(left.apply_sums(pointwise).T)
    return device.to_device(np.ascontiguousarray(transposed.T))


def build_lower_gram_matrix(kernel: AbstractKernel, functionals: Functionals, device: Device = CPU) -> Floats:
    """Return the symmetric Gram matrix of `functionals` in half the time. Only its lower triangle is valid."""
    if functionals.sums is not None:
        return build_gram_matrix(kernel, functionals, functionals, device)
    compute_block = _compute_block
    if device is CPU:
        tile_cache = _get_tile_cache(kernel, functionals.points.tobytes(), functionals.terms)
        tile_cache.assembly_count += 1
        # Most matrices are assembled once, and caching their tiles would only slow that down.
        if tile_cache.assembly_count > 1:
            compute_block = partial(_compute_block, evaluate_products=tile_cache.evaluate_products)
    return _assemble_tiles(kernel, functionals, functionals, device, compute_block, lower_only=True)


def multiply_gram_matrix(kernel: AbstractKernel, left: Functionals, right: Functionals, vector: Floats) -> Floats:
    """Return `build_gram_matrix(kernel, left, right) @ vector` without storing the matrix."""
    derivatives = evaluate_derivatives(kernel, left.points, left.terms, right, vector)
    return left.apply_sums(np.einsum("ij,ji->i", left.weights, derivatives))


def evaluate_derivatives(
    kernel: AbstractKernel,
    points: Floats,
    terms: tuple[Term, ...],
    right: Functionals,
    vector: Floats,
    device: Device = CPU,
) -> Floats:
    """Evaluate derivatives of the function Σ_j vector_j right_j' k.

    Args:
        kernel: The kernel k.
        points: Shape (points, dimension).
        terms: The derivatives. They share the kernel's family, so several cost little more than one.
        right: The functionals that are applied to the kernel's second argument.
        vector: Shape (right rows,).
        device: Where to compute.

    Returns:
        A host array of shape (terms, points).
    """
    pointwise_vector = vector if right.sums is None else right.sums.T @ vector
    weights = right.weights.T * pointwise_vector
    products, coefficients = _expand_term_pairs(terms, right.terms)
    if not products:
        return np.zeros((len(terms), len(points)))
    contributions = [
        (term_index, product_index, device.to_device(coefficients[term_index, :, product_index] @ weights))
        for term_index, product_index in np.argwhere(coefficients.any(axis=1)).tolist()
    ]
    derivatives = device.allocate_zeros((len(terms), len(points)))
    left_points = device.to_device(points)
    right_points = device.to_device(right.points)
    points_per_chunk = max(1, min(device.tile.entry_count, _ENTRIES_PER_CHUNK) // len(right_points))
    for rows in split_evenly(len(left_points), points_per_chunk):
        product_values = _evaluate_products(kernel, left_points[rows], right_points, products)
        chunk = derivatives[:, rows]
        for term_index, product_index, point_weights in contributions:
            chunk[term_index] += product_values[product_index] @ point_weights
    return device.to_host(derivatives)


def compute_gram_diagonal(kernel: AbstractKernel, functionals: Functionals) -> Floats:
    """Return the prior variance of each functional, with shape (..., rows)."""
    if functionals.sums is not None:
        # Each chunk has about 100 points, or one row if that has more.
        rows_per_chunk = 1 + 100 * len(functionals) // len(functionals.points)
        chunks = (functionals[rows] for rows in split_evenly(len(functionals), rows_per_chunk))
        return np.concatenate([_compute_diagonal_of_sums(kernel, chunk) for chunk in chunks])
    batch = Functionals(functionals.points[..., None, :], functionals.terms, functionals.weights[..., None, :])
    return _compute_block(kernel, batch, batch)[..., 0, 0]


def _compute_diagonal_of_sums(kernel: AbstractKernel, functionals: Functionals) -> Floats:
    if len(functionals.points) ** 2 <= _ENTRIES_PER_CHUNK:
        return np.diagonal(build_gram_matrix(kernel, functionals, functionals))
    rows = (functionals[index : index + 1] for index in range(len(functionals)))
    return np.concatenate([multiply_gram_matrix(kernel, row, row, np.ones(1)) for row in rows])


def _assemble_tiles(
    kernel: AbstractKernel,
    left: Functionals,
    right: Functionals,
    device: Device,
    compute_block: BlockFunction,
    *,
    lower_only: bool,
) -> Floats:
    """Assemble the Gram matrix of pointwise functionals. With `lower_only`, tiles stop at the diagonal block."""
    entries_per_tile, min_columns_per_tile = device.tile
    matrix = device.allocate_zeros((*left.points.shape[:-1], len(right)))
    columns_per_tile = max(min_columns_per_tile, entries_per_tile // max(len(left), 1))
    column_slices = split_evenly(len(right), columns_per_tile)
    right_chunks = [right[columns].drop_unused_terms() for columns in column_slices]
    rows_per_tile = max(1, entries_per_tile // max(len(right_chunks[-1]), 1))
    for rows in split_evenly(len(left), rows_per_tile):
        left_chunk = left[rows].drop_unused_terms()
        for columns, right_chunk in zip(column_slices, right_chunks, strict=True):
            if lower_only and columns.stop > rows.stop:
                right_chunk = right_chunk[: max(rows.stop - columns.start, 0)]
                columns = slice(columns.start, rows.stop)
            if len(right_chunk):
                matrix[..., rows, columns] = device.evaluate_block(compute_block, kernel, left_chunk, right_chunk)
    return matrix


def _evaluate_products(
    kernel: AbstractKernel, left_points: Floats, right_points: Floats, products: Sequence[_Product]
) -> Floats:
    """Evaluate each product d^m F_n at every pair of points, with shape (products, ..., left points, right points)."""
    offsets = [
        left_points[..., :, None, axis] - right_points[..., None, :, axis].copy()
        for axis in range(left_points.shape[-1])
    ]
    squared_distances = offsets[0] * offsets[0]
    for offset in offsets[1:]:
        squared_distances += offset * offset
    family = kernel.evaluate_family(squared_distances, products[-1].order)
    product_values = np.empty_like(squared_distances, shape=(len(products), *squared_distances.shape))
    for output, product in zip(product_values, products, strict=True):
        factor = family[product.order] if product.parent is None else product_values[product.parent]
        for axis in product.axes:
            factor = np.multiply(factor, offsets[axis], out=output)
        if not product.axes:
            output[...] = factor
    return product_values


class _TileCache:
    """Caches `_evaluate_products` for the tiles of one matrix. In a fit or Newton's method, only the weights change.

    Nothing is evicted when it is full: every assembly visits the tiles in the same order, so an LRU cache would miss.
    """

    def __init__(self) -> None:
        self.assembly_count = 0
        self._tiles: dict[object, Floats] = {}
        self._free_bytes = _MAX_CACHED_BYTES

    def evaluate_products(
        self, kernel: AbstractKernel, left_points: Floats, right_points: Floats, products: Sequence[_Product]
    ) -> Floats:
        key = (left_points.tobytes(), right_points.tobytes(), *products)
        product_values = self._tiles.get(key)
        if product_values is None:
            product_values = _evaluate_products(kernel, left_points, right_points, products)
            if product_values.nbytes <= self._free_bytes:
                self._tiles[key] = product_values
                self._free_bytes -= product_values.nbytes
        return product_values


@lru_cache(maxsize=1)
def _get_tile_cache(kernel: AbstractKernel, point_bytes: bytes, terms: tuple[Term, ...]) -> _TileCache:
    """Return the cache of the latest matrix if the arguments identify that matrix, and otherwise an empty cache."""
    return _TileCache()


def _compute_block(
    kernel: AbstractKernel,
    left: Functionals,
    right: Functionals,
    evaluate_products: Callable[..., Floats] = _evaluate_products,
) -> Floats:
    """Return the Gram matrix of pointwise functionals as one block, with shape (..., left rows, right rows)."""
    products, coefficients = _expand_term_pairs(left.terms, right.terms)
    if not products:
        return np.zeros((*left.points.shape[:-1], len(right)))
    product_values = evaluate_products(kernel, left.points, right.points, products)
    row_coefficients = left.weights @ coefficients.reshape(len(coefficients), -1)
    row_coefficients = row_coefficients.reshape(*left.weights.shape[:-1], *coefficients.shape[1:])
    if coefficients.size == 1:
        return product_values[0] * row_coefficients[..., 0] * right.weights[..., None, :, 0]
    # A small matrix product per row takes a third of the time of one pass over the entries per product.
    by_right_term = row_coefficients @ np.moveaxis(product_values, 0, -2)
    right_weights = np.ascontiguousarray(np.swapaxes(right.weights, -1, -2))
    return np.einsum("...itj,...tj->...ij", by_right_term, right_weights)


@lru_cache(maxsize=512)
def _expand_term_pairs(left_terms: tuple[Term, ...], right_terms: tuple[Term, ...]) -> tuple[list[_Product], Floats]:
    """Apply the module's formula to every pair of terms.

    Returns:
        The products d^m F_n in ascending order of n, and their coefficients, with shape
        (left terms, right terms, products).
    """
    shape = (len(left_terms), len(right_terms))
    coefficients: dict[_ProductKey, Floats] = defaultdict(lambda: np.zeros(shape))
    for (row, left), (column, right) in itertools.product(enumerate(left_terms), enumerate(right_terms)):
        if left.field != right.field:
            continue
        orders = [left_order + right_order for left_order, right_order in zip(left.orders, right.orders, strict=True)]
        sign = (-1) ** sum(right.orders)
        for pair_counts in itertools.product(*(range(order // 2 + 1) for order in orders)):
            powers = tuple(order - 2 * pair_count for order, pair_count in zip(orders, pair_counts, strict=True))
            multiplicity = math.prod(map(_count_pairings, orders, pair_counts, strict=True))
            family_order = sum(orders) - sum(pair_counts)
            coefficients[family_order, powers][row, column] += sign * multiplicity
    keys = sorted(coefficients)
    products = [_plan_product(key, keys[:index]) for index, key in enumerate(keys)]
    return products, np.dstack([np.empty((*shape, 0)), *(coefficients[key] for key in keys)])


def _count_pairings(item_count: int, pair_count: int) -> int:
    """Return the number of ways to choose `pair_count` disjoint pairs from `item_count` items."""
    return math.perm(item_count, 2 * pair_count) // (math.factorial(pair_count) * 2**pair_count)


def _plan_product(key: _ProductKey, earlier_keys: Sequence[_ProductKey]) -> _Product:
    """Express a product through the earlier product of highest degree that divides it."""
    order, powers = key
    divisor_powers = {
        index: earlier_powers
        for index, (earlier_order, earlier_powers) in enumerate(earlier_keys)
        if earlier_order == order and np.less_equal(earlier_powers, powers).all()
    }
    parent = max(divisor_powers, key=lambda index: sum(divisor_powers[index]), default=None)
    remaining_powers = np.subtract(powers, 0 if parent is None else divisor_powers[parent])
    axes = np.repeat(np.arange(len(powers)), remaining_powers)
    return _Product(order, parent, tuple(axes.tolist()))
