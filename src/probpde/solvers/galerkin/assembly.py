"""Contraction of coefficients at quadrature points with tables of shape functions, and the sum over cells.

A *kind* is 0 for a value and 1 + a for the derivative along axis a. Coefficients broadcast to (cells, points).
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import scipy.sparse

from probpde.numerics.arrays import Floats, Indices
from probpde.solvers.galerkin.quadrature import Quadrature

# Up to this many pairs of shape functions, one large matrix product with the table of all their products is faster
# than a small one at each point, although it takes more operations.
_MAX_TABULATED_PAIRS = 450


def interpolate_coefficients(quadrature: Quadrature, table: Floats, coefficients: Floats, kind_count: int) -> Floats:
    """Return the first `kind_count` kinds of the function with `coefficients`, of shape (cells, functions).

    The shape is (cells, points, kind_count).
    """
    table = table[:, :, :kind_count]
    flat_table = table.reshape(len(table), -1, table.shape[-1])
    flat = coefficients @ flat_table[0].T if len(table) == 1 else np.matvec(flat_table, coefficients)
    reference = flat.reshape(len(coefficients), -1, kind_count)
    return reference if kind_count == 1 else _multiply_rows(reference, quadrature.transforms.mT)


def compute_cell_vectors(quadrature: Quadrature, table: Floats, coefficients: Mapping[int, Any]) -> Floats:
    """Return the integral of `coefficients`, by kind, times each shape function. The shape is (cells, functions)."""
    kind_count = table.shape[2] if max(coefficients) else 1
    weights = quadrature.measures * quadrature.rule_weights
    weighted = np.zeros((*weights.shape, kind_count))
    for kind, coefficient in coefficients.items():
        weighted[..., kind] = coefficient * weights
    if kind_count > 1:
        weighted = _multiply_rows(weighted, quadrature.transforms)
    flat_table = table[:, :, :kind_count].reshape(len(table), -1, table.shape[-1])
    flat = weighted.reshape(len(weighted), -1)
    return flat @ flat_table[0] if len(table) == 1 else np.vecmat(flat, flat_table)


def compute_cell_matrices(
    quadrature: Quadrature, test_table: Floats, trial_table: Floats, coefficients: Mapping[tuple[int, int], Any]
) -> tuple[Indices, Floats]:
    """Integrate `coefficients`, by the kinds of the test and the trial function, times each pair of shape functions.

    Returns:
        The indices of the cells in which a coefficient is not zero, and their matrices.
    """
    test_kinds, trial_kinds = (_cover_kinds(kinds, test_table.shape[2]) for kinds in zip(*coefficients, strict=True))
    shape = np.broadcast_shapes(quadrature.measures.shape, *map(np.shape, coefficients.values()))
    tensors = np.zeros((*shape, test_kinds.stop - test_kinds.start, trial_kinds.stop - trial_kinds.start))
    for (test_kind, trial_kind), coefficient in coefficients.items():
        tensors[..., test_kind - test_kinds.start, trial_kind - trial_kinds.start] = coefficient * quadrature.measures
    rows = np.flatnonzero(tensors.reshape(len(tensors), -1).any(axis=1))
    tensors = _transform_tensors(tensors[rows], quadrature.transforms[rows], test_kinds, trial_kinds)
    tests = (test_table if len(test_table) == 1 else test_table[rows])[:, :, test_kinds]
    tests = tests * quadrature.rule_weights[:, None, None]
    trials = (trial_table if len(trial_table) == 1 else trial_table[rows])[:, :, trial_kinds]
    if shape[1] == 1 and len(tests) == len(trials) == 1:
        # The coefficients are constant in each cell, so the products of shape functions are integrated only once.
        products = np.tensordot(tests[0], trials[0], axes=(0, 0)).transpose(0, 2, 1, 3)
        return rows, np.tensordot(tensors[:, 0], products, axes=2)
    if len(tests) == len(trials) == 1 and tests.shape[3] * trials.shape[3] <= _MAX_TABULATED_PAIRS:
        products = tests[0, :, :, None, :, None] * trials[0, :, None, :, None, :]
        return rows, np.tensordot(tensors, products, axes=3)
    fluxes = tensors @ trials
    flat_tests = tests.reshape(len(tests), tests.shape[1] * tests.shape[2], tests.shape[3])
    return rows, flat_tests.mT @ fluxes.reshape(len(rows), flat_tests.shape[1], trials.shape[3])


def sum_cell_matrices(blocks: Iterable[tuple[Indices, Indices, Floats]], size: int) -> scipy.sparse.csr_array:
    """Return the square matrix that is the sum of `blocks`: each has its cells' rows, columns and matrices.

    Its indices are sorted, and its zero entries are stored, so the pattern is symmetric and the same for all values.
    The columns of the cell matrices are ordered as wholes and then transposed, which unlike a COO conversion needs no
    sort of single entries.
    """
    stacked, columns = _stack_cell_columns(list(blocks), size)
    stacked = stacked[np.argsort(columns, kind="stable")]
    column_starts = stacked.indptr[np.r_[0, np.cumsum(np.bincount(columns, minlength=size))]]
    matrix = scipy.sparse.csc_array((stacked.data, stacked.indices, column_starts), shape=(size, size)).tocsr()
    del stacked
    matrix.sum_duplicates()
    # The copy releases the memory of the duplicates.
    return matrix.copy()


def _stack_cell_columns(
    blocks: list[tuple[Indices, Indices, Floats]], size: int
) -> tuple[scipy.sparse.csr_array, Indices]:
    """Return a sparse row for each column of each cell matrix, and the index of that column in the sum."""
    lengths = np.repeat([rows.shape[1] for rows, _, _ in blocks], [columns.size for _, columns, _ in blocks])
    starts = np.r_[0, np.cumsum(lengths, dtype=np.int64)]
    index_type = np.int32 if starts[-1] < 2**31 else np.int64
    entries, indices = np.empty(starts[-1]), np.empty(starts[-1], dtype=index_type)
    start = 0
    for rows, _, matrices in blocks:
        stop = start + matrices.size
        entries[start:stop].reshape(matrices.mT.shape)[:] = matrices.mT
        indices[start:stop].reshape(matrices.mT.shape)[:] = rows[:, None]
        start = stop
    stacked = scipy.sparse.csr_array((entries, indices, starts.astype(index_type)), shape=(len(lengths), size))
    return stacked, np.concatenate([np.empty(0, dtype=np.int32), *(columns.ravel() for _, columns, _ in blocks)])


def _transform_tensors(tensors: Floats, transforms: Floats, test_kinds: slice, trial_kinds: slice) -> Floats:
    """Convert coefficients of physical derivatives, with shape (cells, points, test, trial), to reference ones."""
    left, right = transforms[..., test_kinds, test_kinds], transforms[..., trial_kinds, trial_kinds]
    if transforms.shape[1] == 1:
        # An affine cell needs one matrix product for all its points.
        pair_count = tensors.shape[2] * tensors.shape[3]
        pairs = (left[:, 0, :, None, :, None] * right[:, 0, None, :, None, :]).reshape(-1, pair_count, pair_count)
        return (tensors.reshape(*tensors.shape[:2], pair_count) @ pairs).reshape(tensors.shape)
    if test_kinds.stop > 1:
        tensors = left.mT @ tensors
    return tensors @ right if trial_kinds.stop > 1 else tensors


def _cover_kinds(kinds: Iterable[int], kind_count: int) -> slice:
    """One physical derivative needs all the reference derivatives."""
    kinds = set(kinds)
    return slice(min(*kinds, 1), kind_count if max(kinds) else 1)


def _multiply_rows(rows: Floats, matrices: Floats) -> Floats:
    """Multiply `rows`, of shape (cells, points, k), by `matrices` that are given for each cell or for each point."""
    return rows @ matrices[:, 0] if matrices.shape[1] == 1 else np.vecmat(rows, matrices)
