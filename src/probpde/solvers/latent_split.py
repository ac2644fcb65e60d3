"""The linear solves of the latent split.

For A u + m(u) = g, suppose that u is given at the collocation points, and so m(u) too. The equation and those values
are then both linear conditions on u, which the global engine can impose.
"""

from dataclasses import dataclass, replace

import numpy as np

from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Mask, Values
from probpde.numerics.functionals import Functionals
from probpde.solvers.global_engine.posterior import GlobalFactors, GlobalField
from probpde.solvers.global_engine.solver import GlobalSolver


@dataclass(frozen=True)
class SplitSolution:
    field: GlobalField
    is_equation_row: Mask
    """For each collocation row, whether it is the equation and not a boundary condition."""

    def compute_sensitivities(self, functionals: Functionals) -> tuple[Floats, Floats]:
        """Return the derivatives of the mean of `functionals` in the equation's rhs, and in the latent values.

        Each has shape (functionals, latent points).
        """
        weights = self.field.compute_rhs_weights(functionals)
        row_weights, value_weights = np.split(weights, [len(self.is_equation_row)], axis=1)
        return row_weights[:, self.is_equation_row], value_weights


class LatentSplitSolver:
    """Conditions a Gaussian process on the linear part of the equation, and on values at the latent points.

    Attributes:
        linear_solver: The points and the kernel for the linear part, in uniform coordinates.
        latent_functionals: The field's value at each point where the equation is collocated.
    """

    def __init__(self, system: PdeSystem, values: Values) -> None:
        assert system.monotone_split is not None
        overrides = {
            "length": system.solver_settings.length or 1.0,
            "kernel": system.solver_settings.kernel or "squared-exponential",
            "functionals": "points",
        }
        settings = system.solver_settings.model_copy(update=overrides)
        linear_system = replace(system, equations=(system.monotone_split.linear,), solver_settings=settings)
        self.linear_solver = GlobalSolver.create_initial_solver(linear_system, values)
        collocation = self.linear_solver.build_discrete_equations(values).collocation
        self._is_equation_row = collocation.row_equation == 0
        self.latent_functionals = Functionals.from_points(collocation.points[self._is_equation_row])

    @property
    def points(self) -> Floats:
        return self.linear_solver.points

    def solve(
        self,
        system: PdeSystem,
        values: Values,
        *,
        lengths: Floats,
        amplitude: float,
        latent_values: Floats,
        nonlinear_part: Floats,
    ) -> SplitSolution:
        """Solve A u = g − `nonlinear_part`, with u = `latent_values` at the latent points.

        Args:
            system: Supplies the domain and the fields.
            values: The parameter values.
            lengths: The kernel's length scales as fractions of each range, with shape (dimension,).
            amplitude: The kernel's variance, which replaces the fitted one.
            latent_values: Shape (latent points,).
            nonlinear_part: m(`latent_values`), with the same shape.
        """
        rows, rhs = self.linear_solver.build_discrete_equations(values).assemble_rows(None)
        rhs[self._is_equation_row] -= nonlinear_part
        settings = replace(self.linear_solver.settings, lengths=tuple(lengths))
        factors = GlobalFactors(
            system, settings, values, None, Functionals.from_blocks([rows, self.latent_functionals])
        )
        field = factors(np.r_[rhs, latent_values], values)
        field.amplitude = amplitude
        return SplitSolution(field, self._is_equation_row)
