"""The additive Schwarz smoother whose subdomains are the cells around each mesh vertex.

With a coarse space of order 1, its convergence rate is independent of the mesh size and of the order.
Gauss-Seidel needs five times as many iterations at order 4, and more with every order.
"""

import numpy as np
import scipy.sparse
from scipy.linalg import lapack

from probpde.linalg.unknown_layout import UnknownLayout
from probpde.numerics.arrays import Floats, Indices, split_into_slices
from probpde.numerics.solver_progress import StepProgress

# An unknown is in three patches on average. Weights that vary between unknowns would spoil the convergence at jumps.
_DAMPING = 1 / 3
_ROWS_PER_CHUNK = 20_000
_INVERSE_ENTRIES_PER_BATCH = 1_000_000
# Single precision halves the memory and the time. It retains two digits of an inverse whose entries are below this.
_MAX_SINGLE_PRECISION_ENTRY = 1e5
# This multiple of the identity makes the patch of a saddle-point problem regular. The matrix is equilibrated.
_SINGULAR_PATCH_SHIFT = 1e-4
_MAX_INVERSE_ENTRY = 1e10


def find_vertex_patches(matrix: scipy.sparse.csr_array, layout: UnknownLayout) -> scipy.sparse.csr_array:
    """Return a pattern of shape (patches, unknowns) that covers all unknowns except the scalars.

    An unknown is in the patch of a vertex if all vertices that it is coupled to are neighbours of that vertex.
    """
    size = matrix.shape[0]
    vertex_unknowns, vertex_indices, vertex_count = layout.find_vertices()
    ones = np.ones(len(vertex_unknowns), dtype=np.float32)
    coordinates = vertex_unknowns.astype(matrix.indices.dtype), vertex_indices.astype(matrix.indices.dtype)
    to_vertices = scipy.sparse.csr_array((ones, coordinates), shape=(size, vertex_count))

    def find_coupled_vertices(rows: Indices | slice) -> scipy.sparse.csr_array:
        chunk = matrix[rows]
        chunk.data = np.ones(chunk.nnz, dtype=np.float32)
        return (chunk @ to_vertices).sign()

    neighbours = (to_vertices[vertex_unknowns].T @ find_coupled_vertices(vertex_unknowns)).sign().tocsr()
    field_unknowns = np.flatnonzero(layout.degrees > 0)
    memberships = []
    for rows in split_into_slices(len(field_unknowns), _ROWS_PER_CHUNK):
        shared_counts = find_coupled_vertices(field_unknowns[rows]) @ neighbours
        # The maximum equals the number of coupled vertices, unless zero entries of the matrix are not stored.
        max_counts = shared_counts.max(axis=1).toarray().ravel()
        shared_counts.data = shared_counts.data == np.repeat(max_counts, np.diff(shared_counts.indptr))
        shared_counts.eliminate_zeros()
        memberships.append(shared_counts)
    patches = scipy.sparse.vstack(memberships, format="csr")
    uncovered = np.diff(patches.indptr) == 0
    singletons = scipy.sparse.eye_array(len(field_unknowns), dtype=bool, format="csr")[np.flatnonzero(uncovered)]
    patches = scipy.sparse.vstack([patches.T.tocsr(), singletons], format="csr")
    return scipy.sparse.csr_array(
        (patches.data, field_unknowns[patches.indices], patches.indptr), shape=(patches.shape[0], size)
    )


class PatchSmoother:
    """The damped sum of the inverses of an equilibrated matrix on each patch."""

    def __init__(self, matrix: scipy.sparse.csr_array, patches: scipy.sparse.csr_array) -> None:
        progress = StepProgress("Preconditioning", matrix.shape[0])
        self._batches: list[tuple[slice, Floats]] = []
        """For patches of equal size: their range in `_unknowns`, and their inverses, of shape (patches, size, size)."""
        sizes = np.diff(patches.indptr)
        self._unknowns = patches[np.argsort(sizes, kind="stable")].indices.astype(np.intp)
        start = 0
        local_indices = np.zeros(matrix.shape[0], dtype=np.intp)
        for size, count in zip(*np.unique(sizes[sizes > 0], return_counts=True), strict=True):
            end = start + size * count
            while start < end:
                progress.report_fraction(start / len(self._unknowns))
                batch = slice(start, min(end, start + size * max(1, _INVERSE_ENTRIES_PER_BATCH // size**2)))
                unknowns = self._unknowns[batch].reshape(-1, size)
                self._batches.append((batch, _invert_patches(matrix, unknowns, local_indices)))
                start = batch.stop

    def solve(self, rhs: Floats, trans: str = "N") -> Floats:
        """Apply the smoother of the matrix ("N") or of its transpose ("T") to `rhs`, of shape (unknowns,)."""
        values = rhs.take(self._unknowns)
        for batch, inverses in self._batches:
            vectors = values[batch].reshape(len(inverses), -1).astype(inverses.dtype)
            values[batch] = (np.matvec(inverses, vectors) if trans == "N" else np.vecmat(vectors, inverses)).ravel()
        return _DAMPING * np.bincount(self._unknowns, values, len(rhs))


def _invert_patches(matrix: scipy.sparse.csr_array, unknowns: Indices, local_indices: Indices) -> Floats:
    """Invert `matrix` on each row of `unknowns`. `local_indices` is a workspace that is zero before and after."""
    count, size = unknowns.shape
    rows = matrix[unknowns.ravel()]
    row_lengths = np.diff(rows.indptr).reshape(count, size)
    bounds = rows.indptr[::size].tolist()
    # Column 0 of the workspace collects the entries outside the patch.
    columns = np.arange(1, size + 1)
    row_offsets = np.arange(size) * (size + 1)
    inverses = np.empty((count, size, size))
    for index, patch in enumerate(unknowns):
        stored = slice(bounds[index], bounds[index + 1])
        local_indices[patch] = columns
        workspace = np.zeros(size * (size + 1))
        workspace[row_offsets.repeat(row_lengths[index]) + local_indices.take(rows.indices[stored])] = rows.data[stored]
        local_indices[patch] = 0
        inverses[index] = _invert_block(workspace.reshape(size, size + 1)[:, 1:])
    is_well_conditioned = max(inverses.max(), -inverses.min()) < _MAX_SINGLE_PRECISION_ENTRY
    return inverses.astype(np.float32) if is_well_conditioned else inverses


def _invert_block(block: Floats) -> Floats:
    """Invert `block`, or a shifted one if it is singular."""
    for shift in (0.0, _SINGULAR_PATCH_SHIFT):
        factors, row_swaps, info = lapack.dgetrf(block.T + shift * np.eye(len(block)) if shift else block.T)
        if not info:
            inverse, _ = lapack.dgetri(factors, row_swaps, lwork=64 * len(block), overwrite_lu=True)
            if np.abs(inverse.diagonal()).max() < _MAX_INVERSE_ENTRY:
                return inverse.T
    return np.eye(len(block))
