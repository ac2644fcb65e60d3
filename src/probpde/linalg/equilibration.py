"""Row and column scales that remove the units of the variables from a finite-element matrix."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from probpde.errors import SolveError
from probpde.linalg.sparse_lu import SINGULAR_MESSAGE
from probpde.linalg.unknown_layout import UnknownLayout
from probpde.numerics.arrays import Floats, Indices, Mask

# Where advection or a wave cancels the diagonal entry, this fraction of the row's norm replaces it.
_MIN_DIAGONAL_FRACTION = 1e-3
# A smaller asymmetry is rounding error, and iterative refinement removes what it causes.
_MAX_ASYMMETRY = 1e-12
_PADDING_VALUE = 1e-300


@dataclass(frozen=True)
class EquilibratedMatrix:
    """diag(row_scales) · A · diag(column_scales), whose entries are of order 1 at most.

    Attributes:
        matrix: It has sorted indices and a symmetric pattern. It is symmetric if scaling whole fields can make it so.
        groups: The indicator of each field, and of all scalars together, of shape (groups, unknowns).
        block_norms: The largest norm of a row or a column in each block, of shape (groups, groups).
    """

    matrix: scipy.sparse.csr_array
    row_scales: Floats
    column_scales: Floats
    groups: Floats
    block_norms: Floats


def equilibrate_matrix(matrix: scipy.sparse.csr_array, layout: UnknownLayout) -> EquilibratedMatrix:
    """Scale a copy of `matrix`, or raise `SolveError` if it has a zero row or column, or a non-finite entry."""
    scaled = _copy_with_symmetric_pattern(matrix)
    labels = np.where(layout.degrees == 0, -1, layout.variables)
    groups = (labels == np.unique(labels)[:, None]).astype(float)
    with np.errstate(all="ignore"):
        squares = _replace_data(scaled, np.square(scaled.data))
        row_scales, column_scales = _compute_scales(squares, scaled.diagonal(), groups, layout.degrees == 0)
        scaled.data *= column_scales[scaled.indices]
        scaled.data *= np.repeat(row_scales, np.diff(scaled.indptr))
        np.square(scaled.data, out=squares.data)
        row_norms = np.sqrt([squares @ group for group in groups])
        column_norms = np.sqrt([group @ squares for group in groups])
    if not (np.isfinite(row_norms).all() and row_norms.any(axis=0).all() and column_norms.any(axis=0).all()):
        raise SolveError(SINGULAR_MESSAGE)
    max_row_norms = np.array([(row_norms * group).max(axis=1) for group in groups])
    max_column_norms = np.array([(column_norms * group).max(axis=1) for group in groups])
    return EquilibratedMatrix(scaled, row_scales, column_scales, groups, np.maximum(max_row_norms, max_column_norms.T))


def is_symmetric(matrix: scipy.sparse.csr_array) -> bool:
    """Test an equilibrated matrix with one pseudo-random vector, which is much cheaper than transposing it."""
    probe = np.random.default_rng(0).uniform(-1, 1, matrix.shape[0])
    return bool(np.abs(matrix @ probe - probe @ matrix).max() < _MAX_ASYMMETRY)


def _replace_data(matrix: scipy.sparse.csr_array, data: Floats) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)


def _copy_with_symmetric_pattern(matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """Return a canonical copy with narrow indices, which stores a zero wherever only the transpose has an entry."""
    index_type = np.int32 if matrix.nnz < 2**31 else np.int64
    arrays = matrix.data.astype(float), matrix.indices.astype(index_type), matrix.indptr.astype(index_type)
    copy = scipy.sparse.csr_array(arrays, shape=matrix.shape)
    copy.sum_duplicates()
    # Sums of these integers are exact, so the test has no rounding error.
    probe = np.random.default_rng(0).integers(2**24, size=matrix.shape[0]).astype(float)
    pattern = _replace_data(copy, np.ones(copy.nnz))
    if np.array_equal(pattern @ probe, probe @ pattern):
        return copy
    pattern = _replace_data(copy, np.ones(copy.nnz, dtype=bool))
    pattern = pattern + pattern.T
    # A sparse sum drops its zero entries, so the padding is added as a negligible number and then reset.
    padded = copy + _replace_data(pattern, np.full(pattern.nnz, _PADDING_VALUE))
    padded.data[padded.data == _PADDING_VALUE] = 0
    return padded


def _compute_scales(
    squares: scipy.sparse.csr_array, diagonal: Floats, groups: Floats, is_scalar: Mask
) -> tuple[Floats, Floats]:
    """Scale one variable after another, the largest first, so that its estimated Schur complement has a unit diagonal.

    The diagonal fixes only the product of a row's and a column's scale. Their ratio is uniform over a field, and
    balances its coupling to the variables that are already scaled.

    Args:
        squares: The squared entries of the matrix.
        diagonal: The diagonal of the matrix.
        groups: As in `EquilibratedMatrix`.
        is_scalar: Shape (unknowns,).

    Returns:
        The scales of the rows and of the columns. Those of an unknown without any usable entry are 1.
    """
    own_magnitudes = np.abs(diagonal)
    signs = np.where(diagonal < 0, -1.0, 1.0)
    pending: list[Indices] = []
    unknowns: Indices
    for group in groups:
        if len(unknowns := np.flatnonzero(group * ~is_scalar)):
            row_norms = np.sqrt(squares @ group)[unknowns]
            own_magnitudes[unknowns] = np.maximum(own_magnitudes[unknowns], _MIN_DIAGONAL_FRACTION * row_norms)
            signs[unknowns] = -1.0 if signs[unknowns].sum() < 0 else 1.0
            pending.append(unknowns)
    pending.sort(key=lambda unknowns: (not own_magnitudes[unknowns].any(), -len(unknowns)))
    if is_scalar.any():
        pending.append(np.flatnonzero(is_scalar))

    row_scales, column_scales = np.zeros((2, len(diagonal)))
    row_norms = column_norms = np.zeros(len(diagonal))
    for unknowns in pending:
        if row_scales.any():
            row_norms, column_norms = np.sqrt(squares @ column_scales**2), np.sqrt(row_scales**2 @ squares)
        rows, columns = row_norms[unknowns], column_norms[unknowns]
        magnitudes = np.maximum(own_magnitudes[unknowns], rows * columns)
        is_defined = magnitudes > 0
        scales = np.where(is_defined, magnitudes, 1) ** -0.5
        rows, columns = rows * scales, columns * scales
        if not is_scalar[unknowns[0]]:
            rows, columns = (np.full(len(unknowns), (norms * is_defined).max()) for norms in (rows, columns))
        # A coupling in one direction only is scaled to 1.
        ratios = np.select([rows * columns > 0, rows > 0, columns > 0], [np.sqrt(columns / rows), 1 / rows, columns], 1)
        row_scales[unknowns], column_scales[unknowns] = scales * ratios, scales / ratios
    return signs * row_scales, column_scales
