"""Equilibration and solution of the local engine's sparse system.

The solver is sparse LU, or multigrid-preconditioned GMRES where that is cheaper, with LU as its fallback.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import scipy.sparse

from probpde.linalg.gmres import ConvergenceError, GmresSolver, InteriorLayout
from probpde.linalg.sparse_lu import Factoriser, Factors
from probpde.model.system import PdeSystem
from probpde.numerics import memory
from probpde.numerics.arrays import Floats, Indices, split_into_slices

_logger = logging.getLogger(__name__)

# By dimension: the node count times the squared field count above which iteration is cheaper than LU.
_MAX_LU_SIZE = {2: 65_000, 3: 12_000}
# At that size LU costs as much as this many full iterative solves, and the ratio grows with this power of the size.
_LU_COST_IN_SOLVES = 3
_LU_COST_EXPONENTS = {2: 0.5, 3: 1.0}
# If iteration stalls, it is retried with the next threshold, which leaves more of the rows to LU.
_COUPLING_THRESHOLDS = 0.75, 0.58
# In rows whose largest entry is 1, smaller entries are rounding error and are dropped.
_DROP_TOLERANCE = 1e-14
# A condition on one unknown involves the others only through the stencil's rounding error, which is larger.
_SINGLETON_DROP_TOLERANCE = 1e-10
# Smaller entries are the tail of a saturated function, and their reciprocals would overflow in products.
_MIN_ROW_MAXIMUM = 1e-100
_ROW_CHUNK_SIZE = 20_000


def is_solved_iteratively(pde_system: PdeSystem, node_count: float) -> bool:
    """Multigrid suits second-order equations. A pressure or a fourth derivative would need other smoothers."""
    return (
        node_count * len(pde_system.fields) ** 2 > _MAX_LU_SIZE.get(pde_system.domain.dimension, np.inf)
        and pde_system.time is None
        and all(form.order == 2 for form in pde_system.equations)
    )


class LinearSolver:
    """Solves with one equilibrated matrix."""

    def __init__(
        self,
        pde_system: PdeSystem,
        node_count: int,
        matrix: scipy.sparse.csr_array,
        factoriser: Factoriser,
        build_layout: Callable[[], InteriorLayout],
    ) -> None:
        self._matrix = matrix
        self._factoriser = factoriser
        self._node_count = node_count
        self._field_count = len(pde_system.fields)
        self._dimension = pde_system.domain.dimension
        self._layout = build_layout() if is_solved_iteratively(pde_system, node_count) else None
        self._remaining_thresholds = list(_COUPLING_THRESHOLDS) if self._layout else []
        self._iterative_solver = self._create_iterative_solver()
        if self._iterative_solver is None:
            self._lu_factors  # noqa: B018 (factorise now, so that a singular matrix raises here)

    @property
    def is_iterative(self) -> bool:
        return self._iterative_solver is not None

    def solve(self, rhs: Floats, trans: str = "N", accuracy: float | None = None) -> Floats:
        """Return the solution, with the shape of `rhs`.

        Args:
            rhs: Shape (rows,) or (rows, columns).
            trans: "T" to solve with the transpose.
            accuracy: If given, iteration stops early, at an error of typically this fraction of the solution.
        """

        def solve_iteratively(solver: GmresSolver) -> Floats:
            def solve_column(column: Floats) -> Floats:
                if accuracy:
                    return solver.solve_approximately(column, accuracy, trans)
                return solver.solve_with_refinement(column, trans)[0]

            return np.apply_along_axis(solve_column, 0, rhs)

        if accuracy is None and rhs.ndim > 1 and self.is_iterative and self._is_lu_cheaper(rhs.shape[1]):
            return self._lu_factors.solve(rhs, trans)
        return self._solve_with_fallback(solve_iteratively, lambda: self._lu_factors.solve(rhs, trans))

    def solve_with_refinement(self, rhs: Floats, initial_guess: Floats | None = None) -> tuple[Floats, Floats]:
        """Return the solution and the last correction of iterative refinement, which serves as its error."""

        def solve_iteratively(solver: GmresSolver) -> tuple[Floats, Floats]:
            return solver.solve_with_refinement(rhs, "N", initial_guess)

        def solve_directly() -> tuple[Floats, Floats]:
            solution = self._lu_factors.solve(rhs)
            correction = self._lu_factors.solve(rhs - self._matrix @ solution)
            return solution + correction, correction

        return self._solve_with_fallback(solve_iteratively, solve_directly)

    def solve_random_rhs(self, rhs: Floats, accuracy: float) -> Floats:
        """Solve for columns drawn from one distribution, whose solutions need only the correct magnitude."""

        def solve_iteratively(solver: GmresSolver) -> Floats:
            return solver.solve_random_rhs(rhs, accuracy)

        return self._solve_with_fallback(solve_iteratively, lambda: self._lu_factors.solve(rhs))

    def _solve_with_fallback[Result](
        self, solve_iteratively: Callable[[GmresSolver], Result], solve_directly: Callable[[], Result]
    ) -> Result:
        while self._iterative_solver:
            with contextlib.suppress(ConvergenceError):
                return solve_iteratively(self._iterative_solver)
            _logger.debug("iteration stalls on %d nodes", self._node_count)
            self._iterative_solver = None  # Free its memory before the next one is built.
            self._iterative_solver = self._create_iterative_solver()
        return solve_directly()

    def _create_iterative_solver(self) -> GmresSolver | None:
        while self._layout and self._remaining_thresholds:
            threshold = self._remaining_thresholds.pop(0)
            with contextlib.suppress(ConvergenceError):
                return GmresSolver(self._matrix, self._layout, threshold, self._require_memory_for_direct_rows)
        return None

    @cached_property
    def _lu_factors(self) -> Factors:
        reason = "iteration does not converge on these equations, and " if self._layout else ""
        memory.require_bytes(self._lu_bytes, f"{reason}LU factors for {self._node_count:,} points")
        return self._factoriser(self._matrix)

    @property
    def _lu_bytes(self) -> float:
        return memory.estimate_lu_bytes(self._node_count, self._field_count, self._dimension)

    def _require_memory_for_direct_rows(self, row_count: int) -> None:
        required_bytes = memory.estimate_lu_bytes(row_count / self._field_count, self._field_count, self._dimension)
        if not memory.has_available_bytes(required_bytes):
            raise ConvergenceError

    def _is_lu_cheaper(self, solve_count: int) -> bool:
        relative_size = self._node_count * self._field_count**2 / _MAX_LU_SIZE[self._dimension]
        lu_cost = _LU_COST_IN_SOLVES * relative_size ** _LU_COST_EXPONENTS[self._dimension]
        is_factorised = "_lu_factors" in vars(self)
        return bool(solve_count > lu_cost) and (is_factorised or memory.has_available_bytes(2 * self._lu_bytes))


def compute_equilibration(
    matrix: scipy.sparse.csr_array, column_fields: Indices, row_equations: Indices, scalar_columns: Indices
) -> tuple[Floats, Floats]:
    """Return row and column scales that put the fields and scalars in comparable units and each row's maximum at 1.

    Args:
        matrix: A square matrix.
        column_fields: The field of each column. All columns of a field get the same scale.
        row_equations: The PDE of each row, or -1 for a condition. Only the PDEs' rows set the fields' scales.
        scalar_columns: The columns of the scalars, which are scaled last, against the columns already scaled.
    """
    column_scale = np.ones(matrix.shape[1])
    column_scale[scalar_columns] = 0
    has_several_fields = (column_fields * column_scale).any()
    for _ in range(3 if has_several_fields else 0):
        row_scale = (row_equations >= 0) / np.maximum(_compute_row_maxima(matrix, column_scale), 1e-300)
        row_scale *= row_scale < 1e299
        column_maxima = _compute_column_maxima(matrix, row_scale) * column_scale
        medians = [np.median(column_maxima[column_fields == index]) or 1.0 for index in range(column_fields.max() + 1)]
        column_scale /= np.array(medians)[column_fields]
    while True:
        row_maxima = _compute_row_maxima(matrix, column_scale)
        if column_scale.all():
            return 1 / np.maximum(row_maxima, 1e-300), column_scale
        row_scale = 1 / np.where(row_maxima > _MIN_ROW_MAXIMUM, row_maxima, np.inf)
        is_unscaled = column_scale == 0
        column_maxima = _compute_column_maxima(matrix, row_scale) * is_unscaled
        is_coupled = column_maxima > 0
        if is_coupled.any():
            column_scale[is_coupled] = 1 / column_maxima[is_coupled]
        else:
            column_scale[is_unscaled] = 1


def scale_matrix(matrix: scipy.sparse.csr_array, row_scale: Floats, column_scale: Floats) -> None:
    """Scale `matrix` in place, and drop the entries that are only rounding error."""
    for rows, entries, entry_counts in _iterate_row_chunks(matrix):
        data = matrix.data[entries]
        data *= np.repeat(row_scale[rows], entry_counts) * column_scale[matrix.indices[entries]]
        magnitudes = np.abs(data)
        row_sums = np.add.reduceat(np.r_[magnitudes, 0], np.cumsum(entry_counts) - entry_counts)
        is_singleton = row_sums < 1 + _SINGLETON_DROP_TOLERANCE
        tolerances = np.where(is_singleton, _SINGLETON_DROP_TOLERANCE, _DROP_TOLERANCE)
        data[magnitudes < np.repeat(tolerances, entry_counts)] = 0
    matrix.eliminate_zeros()


def _iterate_row_chunks(matrix: scipy.sparse.csr_array) -> Iterator[tuple[slice, slice, Indices]]:
    """Yield a slice of rows, the slice of `matrix.data` that holds their entries, and each row's entry count."""
    for rows in split_into_slices(matrix.shape[0], _ROW_CHUNK_SIZE):
        row_starts = matrix.indptr[rows.start : rows.stop + 1]
        yield rows, slice(row_starts[0], row_starts[-1]), np.diff(row_starts)


def _compute_row_maxima(matrix: scipy.sparse.csr_array, column_scale: Floats) -> Floats:
    maxima = np.empty(matrix.shape[0])
    for rows, entries, entry_counts in _iterate_row_chunks(matrix):
        magnitudes = np.abs(matrix.data[entries]) * column_scale[matrix.indices[entries]]
        row_starts = np.cumsum(entry_counts) - entry_counts
        maxima[rows] = np.maximum.reduceat(np.r_[magnitudes, 0], row_starts) * (entry_counts > 0)
    return maxima


def _compute_column_maxima(matrix: scipy.sparse.csr_array, row_scale: Floats) -> Floats:
    maxima = np.zeros(matrix.shape[1])
    for rows, entries, entry_counts in _iterate_row_chunks(matrix):
        magnitudes = np.abs(matrix.data[entries]) * np.repeat(row_scale[rows], entry_counts)
        np.maximum.at(maxima, matrix.indices[entries], magnitudes)
    return maxima
