"""GMRES with a two-level preconditioner: vertex patches, and a direct solve on the basis functions of lowest degree.

The basis is hierarchical, so the coarse matrix is a submatrix. At order 3 it has a 27th of the unknowns, which makes
its factorisation cheap at any size that fits in memory, and no algebraic coarsening has to cope with advection, rigid
motions or scalars.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse
from scipy.linalg import solve_triangular

from probpde.linalg.gmres import ConvergenceError
from probpde.linalg.sparse_lu import Factors
from probpde.linalg.unknown_layout import UnknownLayout
from probpde.linalg.vertex_patches import PatchSmoother
from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.solver_progress import StepProgress

RESTART_LENGTH = 60


def find_coarse_unknowns(layout: UnknownLayout) -> Indices:
    """Return the scalars and the unknowns of degree 1, and of degree 2 for a field of higher order than another.

    Mixed elements are stable only if they retain that difference of orders.
    """
    is_field = layout.degrees > 0
    orders = np.zeros(layout.variables.max() + 1, dtype=layout.degrees.dtype)
    np.maximum.at(orders, layout.variables, layout.degrees)
    unknown_orders = orders[layout.variables]
    min_order = unknown_orders.min(where=is_field, initial=unknown_orders.max())
    return np.flatnonzero(layout.degrees <= 1 + (unknown_orders > min_order))


class TwoLevelSolver:
    """Solves approximately with an equilibrated matrix or its transpose."""

    def __init__(
        self,
        matrix: scipy.sparse.csr_array,
        smoother: PatchSmoother,
        coarse_unknowns: Indices,
        coarse_factors: Factors,
        max_iterations_per_digit: float,
    ) -> None:
        self._max_residual_ratio = 0.1 ** (RESTART_LENGTH / max_iterations_per_digit)
        self._matrix = matrix
        self._smoother = smoother
        self._coarse_unknowns = coarse_unknowns
        self._coarse_factors = coarse_factors
        self._coarse_rows = {"N": matrix[coarse_unknowns]}

    def reduce_residual(self, rhs: Floats, tolerance: float, trans: str) -> Floats:
        """Run one cycle of GMRES, which ends early at the relative residual `tolerance`.

        Args:
            rhs: Shape (unknowns,), and not zero.
            tolerance: Between 0 and 1.
            trans: "N", or "T" for the transpose.

        Raises:
            ConvergenceError: If the cycle needs more than `max_iterations_per_digit`.
        """
        if trans not in self._coarse_rows:
            self._coarse_rows[trans] = self._matrix[:, self._coarse_unknowns].T
        matrix = self._matrix if trans == "N" else self._matrix.T

        def apply_preconditioner(residual: Floats) -> Floats:
            correction = self._smoother.solve(residual, trans)
            coarse_residual = residual[self._coarse_unknowns] - self._coarse_rows[trans] @ correction
            correction[self._coarse_unknowns] += self._coarse_factors.solve(coarse_residual, trans)
            return correction

        solution, residual_ratio = _run_flexible_gmres(matrix, apply_preconditioner, rhs, tolerance)
        if residual_ratio > max(tolerance, self._max_residual_ratio):
            raise ConvergenceError
        return solution


def _run_flexible_gmres(
    matrix: scipy.sparse.csr_array, apply_preconditioner: Callable[[Floats], Floats], rhs: Floats, tolerance: float
) -> tuple[Floats, float]:
    """Return the solution after at most `RESTART_LENGTH` iterations, and its relative residual.

    SciPy's GMRES needs a preconditioner that is linear to rounding error, which one in single precision is not.
    """
    progress = StepProgress("Solving for", len(rhs))
    rhs_norm = np.linalg.norm(rhs)
    basis = np.empty((RESTART_LENGTH + 1, len(rhs)))
    directions = np.empty((RESTART_LENGTH, len(rhs)))
    hessenberg = np.zeros((RESTART_LENGTH + 1, RESTART_LENGTH))
    basis[0] = rhs / rhs_norm
    for count in range(1, RESTART_LENGTH + 1):
        directions[count - 1] = apply_preconditioner(basis[count - 1])
        vector = matrix @ directions[count - 1]
        # Classical Gram-Schmidt uses matrix-vector products, and its second pass restores orthogonality.
        for _ in range(2):
            projections = basis[:count] @ vector
            vector -= projections @ basis[:count]
            hessenberg[:count, count - 1] += projections
        hessenberg[count, count - 1] = vector_norm = np.linalg.norm(vector)
        if not np.isfinite(vector_norm):
            raise ConvergenceError
        orthogonal, triangular = np.linalg.qr(hessenberg[: count + 1, :count], mode="complete")
        relative_residual = abs(orthogonal[0, count])
        if relative_residual <= tolerance:
            break
        progress.report_fraction(np.log(relative_residual) / np.log(tolerance))
        basis[count] = vector / vector_norm
    if not triangular.diagonal().all():
        raise ConvergenceError
    coefficients = rhs_norm * solve_triangular(triangular[:count], orthogonal[0, :count])
    return coefficients @ directions[:count], relative_residual
