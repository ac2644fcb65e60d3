"""The global engine's error estimate, from a solve of the error equation on a finer grid."""

import numpy as np

from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Mean
from probpde.solvers.collocation.residual_averaging import DenseResidual
from probpde.solvers.collocation.rows import Collocation
from probpde.solvers.global_engine.manufactured_solution import ManufacturedSolution
from probpde.solvers.global_engine.posterior import GlobalMean, KernelSpace
from probpde.solvers.global_engine.settings import (
    KernelGridSettings,
    estimate_layer_depths,
    place_grid_nodes,
    select_robust_kernel,
)
from probpde.solvers.protocols import AbstractField
from probpde.solvers.scaling import get_highest_order

# A grid with fewer cells is treated as if it had this many.
_MIN_CELL_COUNT = 8


class ErrorEstimator:
    """Solves for another solver's error, with that solver's residual as the source.

    The result is as accurate relative to the error as a direct solve would be relative to the solution. So one robust
    kernel can assess settings that are far more accurate than itself.
    """

    def __init__(
        self,
        pde_system: PdeSystem,
        solver_settings: KernelGridSettings,
        values: Values,
        linearisation_mean: Mean | None,
        size_factor: float,
    ) -> None:
        """The grid has `size_factor` times as many cells as that of `solver_settings`."""
        settings = solver_settings.with_size_factor(size_factor * max(1, _MIN_CELL_COUNT / solver_settings.size))
        settings = settings.with_kernel(select_robust_kernel(pde_system), get_highest_order(pde_system))
        layers = np.minimum(settings.layers, estimate_layer_depths(pde_system, values, linearisation_mean))
        self.settings = settings.with_layers(layers)
        self.nodes = place_grid_nodes(self.settings, pde_system, values)
        collocation = Collocation(pde_system, self.nodes)
        self._pde_system = pde_system
        self._residual = DenseResidual(pde_system, collocation, self.settings, values)
        self.dense_collocation = self._residual.dense
        self._dense_rows, self._dense_rhs = self.dense_collocation.assemble_rows(values, linearisation_mean)
        if self.dense_collocation is collocation:
            self._rows = self._dense_rows
        else:
            self._rows = collocation.assemble_rows(values, linearisation_mean)[0]
        self._space = KernelSpace.from_rows(self._rows, pde_system, self.settings, values)
        self._conditioner = self._space.build_conditioner(self._rows)

    @property
    def has_narrow_features(self) -> bool:
        return len(self._dense_rows) > len(self._rows)

    def estimate_error(self, field: AbstractField) -> GlobalMean:
        return self.solve_dense_rhs(self._dense_rhs - field.evaluate_mean(self._dense_rows))

    def solve_dense_rhs(self, dense_rhs: Floats) -> GlobalMean:
        """Solve for a right-hand side that is given on the rows of `dense_collocation`."""
        return self._solve_rhs(self._residual.averaging @ dense_rhs)

    def compute_manufactured_solution_error(self, points: Floats) -> float:
        solution = ManufacturedSolution(self._pde_system)
        return solution.compute_relative_error(self._solve_rhs(solution(self._rows)), points)

    def _solve_rhs(self, rhs: Floats) -> GlobalMean:
        return GlobalMean(self._space, self._conditioner.compute_mean(rhs))
