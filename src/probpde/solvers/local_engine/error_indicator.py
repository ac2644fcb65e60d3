"""The adjoint (dual-weighted residual) error indicator that decides which cells to split.

A cell's indicator is the sum over its rows of the truncation error's sd times the row's influence on the quantities of
interest. A random combination of many functionals has their combined influence, so a few adjoint solves estimate it.
"""

from collections.abc import Callable

import numpy as np

from probpde.numerics.arrays import Floats
from probpde.numerics.functionals import Functionals
from probpde.solvers.local_engine.system import LocalSystem


class AdjointErrorIndicator:
    """Collects groups of quantities of interest. Each group gets random adjoint right-hand sides and equal weight."""

    def __init__(self, system: LocalSystem, rhs_count: int) -> None:
        self._system = system
        self._rhs_count = rhs_count
        self._generator = np.random.default_rng(0)
        self._rhs_groups: list[Floats] = []

    def add_fields(self, field_count: int) -> None:
        """Add one group for each of the first `field_count` fields: its values, weighted as in the L2 norm."""
        for field_index in range(field_count):
            weights = np.sqrt(self._system.compute_norm_weights(field_index))
            self._rhs_groups.append(weights[:, None] * self._draw_coefficients(len(weights)))

    def add_scalars(self, weights: Floats) -> None:
        """Add the scalars as one group, with `weights` of shape (scalars,) that make their sizes comparable."""
        rhs = np.zeros((self._system.operator.unknown_count, self._rhs_count))
        rhs[self._system.dense_border[1]] = self._draw_coefficients(len(weights)) * weights[:, None]
        self._rhs_groups.append(rhs)

    def add_functionals(self, functionals: Functionals, weights: Floats | None = None) -> None:
        """Add `functionals` as one group, with optional `weights` of shape (functionals,)."""
        coefficients = self._draw_coefficients(len(functionals))
        if weights is not None:
            coefficients *= weights[:, None]
        self._rhs_groups.append(self._system.operator.build_matrix(functionals).T @ coefficients)

    def compute_error_fractions(
        self, solve_adjoint: Callable[[Floats], Floats], row_sd: Floats, scalar_row_sd: Floats | None = None
    ) -> Floats:
        """Return each cell's fraction of the error, averaged over the groups.

        Args:
            solve_adjoint: Maps right-hand sides of shape (unknowns, columns) to adjoints of shape (rows, columns).
            row_sd: The sd of each row's truncation error, shape (rows,).
            scalar_row_sd: The same for the scalars' rows, which read many cells, with shape (scalars, cells).

        Returns:
            Shape (cells,).
        """
        system = self._system
        cell_count = len(system.tree)
        rows = np.flatnonzero(system.row_cell >= 0)
        fractions = np.zeros(cell_count)
        for rhs in self._rhs_groups:
            influence = np.sqrt((solve_adjoint(rhs) ** 2).mean(axis=1))
            errors = np.bincount(system.row_cell[rows], influence[rows] * row_sd[rows], cell_count)
            if scalar_row_sd is not None:
                errors += influence[system.dense_border[0]] @ scalar_row_sd
            fractions += errors / (errors.sum() + 1e-300) / len(self._rhs_groups)
        return fractions

    def _draw_coefficients(self, row_count: int) -> Floats:
        return self._generator.standard_normal((row_count, self._rhs_count))
