"""RBF-FD weights: a Gaussian process conditioned on each point's nearest neighbours, for many points at once.

The data at the neighbours (values, and on a boundary also derivatives) give weights w with  H u ≈ w·data,  and the
variance of the truncation error. The kernel is polyharmonic. The prior on polynomials is wide enough that they are
reproduced to rounding error, but finite, so that a stencil that does not determine all of them is still solvable.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from probpde.gp.devices import CPU, Device
from probpde.gp.gram import build_gram_matrix
from probpde.gp.kernels import Polyharmonic
from probpde.numerics.arrays import Floats, Indices, split_into_slices
from probpde.numerics.functionals import Functionals, Term

# The inverse prior variance of the monomials of highest degree.
_POLYNOMIAL_PRECISION = 1e-13
# The matrix entries that are solved together, and those that stay in the CPU cache while they are assembled.
_ENTRIES_PER_SOLVE = 200_000
_ENTRIES_PER_ASSEMBLY = 12_000
_NEIGHBOURS_PER_HASH_BATCH = 50_000
_STENCILS_PER_COPY = 5000
# The first neighbours of each stencil get leave-one-out residuals.
_LEAVE_ONE_OUT_COUNT = 4

type Monomials = tuple[tuple[int, ...], ...]
"""For each monomial, the power of each coordinate."""


@dataclass(frozen=True)
class StencilWeights:
    """The results for a batch of stencils of unit radius.

    Attributes:
        weights: Shape (stencils, terms, neighbours).
        covariance: Of the truncation error for a kernel of unit amplitude, with shape (stencils, terms, terms).
        leave_one_out_weights: Map the data to the standardised error of predicting one neighbour from the others,
            with shape (stencils, `_LEAVE_ONE_OUT_COUNT`, neighbours).
    """

    weights: Floats
    covariance: Floats
    leave_one_out_weights: Floats


@cache
def list_monomials(dimension: int, degree: int) -> Monomials:
    return tuple(powers for powers in itertools.product(range(degree + 1), repeat=dimension) if sum(powers) <= degree)


class StencilSolver:
    """Solves each distinct stencil once. Most stencils are equal on a regular grid, and unchanged by a refinement."""

    def __init__(self, kernel: Polyharmonic, degree: int, device: Device = CPU) -> None:
        self.kernel = kernel
        self.degree = degree
        self._device = device
        self._previous_results: dict[object, tuple[Indices, list[Floats]]] = {}
        """For each stencil size and set of terms: the exact hashes and the result arrays of the previous call."""

    def __call__(
        self, get_neighbours: Callable[[slice | Indices], Functionals], stencil_count: int, terms: tuple[Term, ...]
    ) -> tuple[StencilWeights, Indices]:
        """Compute the weights of `terms` at the origin for each stencil.

        Args:
            get_neighbours: Maps stencil indices to the functionals of their data, centred on the origin, with
                points of shape (stencils, neighbours, dimension). A row of zero weights is padding.
            stencil_count: The total number of stencils.
            terms: The derivatives to approximate.

        Returns:
            The results for the distinct stencils, and each stencil's index among them, with shape (stencil_count,).
        """
        first_stencil = get_neighbours(slice(1))
        neighbour_count = len(first_stencil)
        batches = split_into_slices(stencil_count, _NEIGHBOURS_PER_HASH_BATCH // neighbour_count)
        rounded_hashes, exact_hashes = np.hstack([_hash_stencils(get_neighbours(batch)) for batch in batches])
        _, representatives, inverse = np.unique(rounded_hashes, return_index=True, return_inverse=True)
        # Only a bit-identical stencil is reused from a previous call, or a solve would depend on those before it.
        hashes = exact_hashes[representatives]
        shapes = (len(terms), neighbour_count), (len(terms), len(terms)), (_LEAVE_ONE_OUT_COUNT, neighbour_count)
        results: list[Floats] = [np.empty((len(hashes), *shape)) for shape in shapes]
        cache_key = (neighbour_count, first_stencil.terms, terms)
        unsolved = self._copy_previous_results(cache_key, hashes, results)

        device = self._device.select_for_size(len(unsolved) * neighbour_count**2)
        batch_size = 1 + max(_ENTRIES_PER_SOLVE, device.tile.entry_count) // neighbour_count**2
        for batch in split_into_slices(len(unsolved), batch_size):
            neighbours = get_neighbours(representatives[unsolved[batch]]).drop_unused_terms()
            batch_results = _solve_stencils(neighbours, terms, self.kernel, self.degree, device)
            for array, batch_array in zip(results, batch_results, strict=True):
                array[unsolved[batch]] = batch_array
        self._previous_results[cache_key] = hashes, results
        return StencilWeights(*results), inverse

    def _copy_previous_results(self, cache_key: object, hashes: Indices, results: list[Floats]) -> Indices:
        """Fill `results` for the stencils that the previous call solved, and return the indices of the others."""
        is_unsolved = np.ones(len(hashes), dtype=bool)
        if cache_key in self._previous_results:
            previous_hashes, previous_results = self._previous_results[cache_key]
            _, targets, sources = np.intersect1d(hashes, previous_hashes, assume_unique=True, return_indices=True)
            is_unsolved[targets] = False
            for array, previous_array in zip(results, previous_results, strict=True):
                for batch in split_into_slices(len(targets), _STENCILS_PER_COPY):
                    array[targets[batch]] = previous_array[sources[batch]]
        return np.flatnonzero(is_unsolved)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_previous_results": {}}


def _hash_stencils(neighbours: Functionals) -> Indices:
    """Return 64-bit hashes of each stencil's rounded and of its exact geometry, with shape (2, stencils).

    The top bit is set if the data include derivatives. Sorting by hash thus groups the stencils without derivatives,
    which are much cheaper to solve.
    """
    flattened = [array.reshape(len(array), -1) for array in (neighbours.points, neighbours.weights)]
    geometry = np.hstack(flattened, dtype=float)
    rounded_bits = np.rint(geometry * 1e9).astype(np.int64).view(np.uint64)
    exact_bits = geometry.view(np.uint64)
    # The sign is the top bit, so without this mixing two sign changes would cancel in the sum.
    mixed_bits = exact_bits ^ (exact_bits >> 32)
    multipliers = _get_hash_multipliers(geometry.shape[1])
    hashes = np.array([rounded_bits @ multipliers, mixed_bits @ multipliers])
    has_derivatives = neighbours.weights[..., 1:].any(axis=(1, 2))
    return (hashes >> 1) | (has_derivatives.astype(np.uint64) << 63)


@cache
def _get_hash_multipliers(count: int) -> Indices:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | 1


def _solve_stencils(
    neighbours: Functionals, terms: tuple[Term, ...], kernel: Polyharmonic, degree: int, device: Device
) -> tuple[Floats, Floats, Floats]:
    """Solve the saddle-point system of each stencil in a batch, and return the three arrays of `StencilWeights`."""
    stencil_count, neighbour_count, dimension = neighbours.points.shape
    term_count = len(terms)
    basis = list_monomials(dimension, degree)
    matrices, monomial_values = _assemble_saddle_point_matrices(neighbours, kernel, basis, device)

    # The right-hand sides are one column per term, and then one unit vector per leave-one-out residual.
    rhs = np.zeros((stencil_count, neighbour_count + len(basis), term_count + _LEAVE_ONE_OUT_COUNT))
    targets = Functionals(np.zeros((term_count, dimension)), terms, np.eye(term_count))
    kernel_rhs = rhs[:, :neighbour_count, :term_count]
    is_derivative = neighbours.weights[..., 1:].any(axis=-1)
    for is_selected in (is_derivative, ~is_derivative):
        if is_selected.any():
            selected = Functionals(neighbours.points[is_selected], neighbours.terms, neighbours.weights[is_selected])
            kernel_rhs[is_selected] = device.to_host(
                build_gram_matrix(kernel, targets, selected.drop_unused_terms(), device)
            ).T
    rhs[:, neighbour_count:, :term_count] = _apply_to_monomials(targets, basis)
    omitted_neighbours = np.arange(_LEAVE_ONE_OUT_COUNT)
    unit_columns = term_count + omitted_neighbours
    rhs[:, omitted_neighbours, unit_columns] = 1
    solutions = device.to_host(np.linalg.solve(matrices, device.to_device(rhs)))
    solutions = np.swapaxes(solutions, 1, 2)

    # This kernel gives every term zero prior variance, so the posterior variance is minus the explained variance.
    covariance = -solutions[:, :term_count] @ rhs[..., :term_count]
    precisions = np.abs(solutions[:, unit_columns, omitted_neighbours])
    leave_one_out_weights = solutions[:, unit_columns, :neighbour_count] / np.sqrt(precisions + 1e-300)[..., None]

    # Constants must be reproduced exactly, not just to rounding error, or a large offset would act as a source.
    weights = solutions[:, :term_count, :neighbour_count]
    constant_values = monomial_values[0]
    constant_errors = np.einsum("ntk,nk->nt", weights, constant_values) - rhs[:, neighbour_count, :term_count]
    weights[np.arange(stencil_count), :, constant_values.argmax(axis=1)] -= constant_errors
    return weights, covariance, leave_one_out_weights


def _assemble_saddle_point_matrices(
    neighbours: Functionals, kernel: Polyharmonic, basis: Monomials, device: Device
) -> tuple[Floats, Floats]:
    """Assemble [[K, P'], [P, −Λ]] for each stencil, where Λ is the diagonal prior precision of the monomials.

    Returns:
        The matrices on the device, with shape (stencils, size, size) for size = neighbours + monomials, and P on the
        host, with shape (monomials, stencils, neighbours).
    """
    stencil_count, neighbour_count, _ = neighbours.points.shape
    size = neighbour_count + len(basis)
    kernel_part = slice(neighbour_count)
    polynomial_part = slice(neighbour_count, size)
    matrices = device.allocate_zeros((stencil_count, size, size))
    if device is CPU:
        _fill_gram_matrices(kernel, neighbours, out=matrices[:, kernel_part, kernel_part])
    else:
        matrices[:, kernel_part, kernel_part] = build_gram_matrix(kernel, neighbours, neighbours, device)
    monomial_values = _apply_to_monomials(neighbours, basis)
    matrices[:, polynomial_part, kernel_part] = device.to_device(monomial_values).swapaxes(0, 1)
    matrices[:, kernel_part, polynomial_part] = matrices[:, polynomial_part, kernel_part].swapaxes(1, 2)

    diagonals = matrices.reshape(stencil_count, -1)[:, :: size + 1]
    is_padding = ~neighbours.weights.any(axis=-1)
    diagonals[:, kernel_part] += device.to_device(is_padding)
    degrees = np.sum(basis, axis=1)
    precisions = _POLYNOMIAL_PRECISION / 10.0 ** (2 * (degrees.max() - degrees))
    diagonals[:, polynomial_part] = device.to_device(-precisions)
    return matrices, monomial_values


def _fill_gram_matrices(kernel: Polyharmonic, neighbours: Functionals, out: Floats) -> None:
    """Write `build_gram_matrix(kernel, neighbours, neighbours)` to `out`, of shape (stencils, neighbours, neighbours).

    For the kernel −r⁵ and functionals v·u + a·∇u, with d = xᵢ − xⱼ, entry (i, j) is

        −r⁵ vᵢvⱼ − 5r³ (vⱼ aᵢ·d − vᵢ aⱼ·d − aᵢ·aⱼ) + 15r (aᵢ·d)(aⱼ·d).

    Within a unit radius, r² and each bracket can be one matrix product without loss of precision, which is much faster.
    """
    batches = split_into_slices(len(out), 1 + _ENTRIES_PER_ASSEMBLY // len(neighbours) ** 2)
    orders = np.array([term.orders for term in neighbours.terms])
    total_orders = orders.sum(axis=1, keepdims=True)
    if kernel.power != 5 or total_orders.max() > 1:
        for batch in batches:
            functionals = Functionals(neighbours.points[batch], neighbours.terms, neighbours.weights[batch])
            out[batch] = build_gram_matrix(kernel, functionals, functionals)
        return

    x = neighbours.points
    v = neighbours.weights @ (1.0 - total_orders)
    a = neighbours.weights @ (1.0 * orders)
    ones = np.ones(v.shape)
    x_dot_x = np.vecdot(x, x)[..., None]
    a_dot_x = np.vecdot(a, x)[..., None]
    has_unit_weights = (v == 1).all()
    has_gradients = orders.any()
    compute_squared_distances = _prepare_matrix_product([x_dot_x, ones, -2 * x], [ones, x_dot_x, x])
    if has_gradients:
        compute_cubic_bracket = _prepare_matrix_product(
            [5 * a_dot_x, -5 * a, 5 * v, -5 * v * x], [v, v * x + a, a_dot_x, a]
        )
        compute_left_bracket = _prepare_matrix_product([15 * a_dot_x, -15 * a], [ones, x])
        compute_right_bracket = _prepare_matrix_product([ones, -x], [a_dot_x, a])
    for batch in batches:
        # Horner's scheme in r², followed by one factor of −r.
        r_squared = np.abs(compute_squared_distances(batch))
        entries = r_squared if has_unit_weights else r_squared * v[batch] * v[batch].mT
        if has_gradients:
            entries = (entries + compute_cubic_bracket(batch)) * r_squared
            entries += compute_left_bracket(batch) * compute_right_bracket(batch)
        else:
            entries = entries * r_squared
        entries *= np.sqrt(r_squared)
        np.negative(entries, out=out[batch])


def _prepare_matrix_product(left_blocks: list[Floats], right_blocks: list[Floats]) -> Callable[[slice], Floats]:
    """Return a function that computes Σ_k left_blocks[k] @ right_blocks[k].mT for a slice of the stencils."""
    left = np.concatenate(left_blocks, axis=-1)
    right = np.concatenate([block.mT for block in right_blocks], axis=1)
    return lambda batch: left[batch] @ right[batch]


def _apply_to_monomials(functionals: Functionals, basis: Monomials) -> Floats:
    """Return the value of each functional on each monomial, with shape (monomials, ..., rows)."""
    dimension = len(basis[0])
    coordinates = functionals.points.reshape(-1, dimension).T.copy()
    point_count = coordinates.shape[1]
    vandermonde = np.ones((len(basis), point_count))
    for index, powers in enumerate(basis[1:], start=1):
        axis = powers.index(max(powers))
        parent = basis.index((*powers[:axis], powers[axis] - 1, *powers[axis + 1 :]))
        np.multiply(vandermonde[parent], coordinates[axis], out=vandermonde[index])
    functional_values = np.zeros(vandermonde.shape)
    for term, weights in zip(functionals.terms, functionals.weights.reshape(point_count, -1).T, strict=True):
        if any(term.orders):
            rows = np.flatnonzero(weights)
            derivatives = _build_differentiation_matrix(basis, term.orders).T @ vandermonde[:, rows]
            functional_values[:, rows] += derivatives * weights[rows]
        else:
            functional_values += vandermonde * weights
    return functional_values.reshape(-1, *functionals.points.shape[:-1])


@cache
def _build_differentiation_matrix(basis: Monomials, orders: tuple[int, ...]) -> Floats:
    """Return the square matrix that maps a polynomial's coefficients to those of its derivative of `orders`."""
    matrix = np.zeros((len(basis), len(basis)))
    for column, powers in enumerate(basis):
        factor = math.prod(map(math.perm, powers, orders, strict=True))
        if factor:
            reduced_powers = tuple(power - order for power, order in zip(powers, orders, strict=True))
            matrix[basis.index(reduced_powers), column] = factor
    return matrix
