"""The Gaussian posterior of the local engine's system D u = f − ξ.

ξ is each row's truncation error, taken as independent. With H the matrix of some functionals, their mean is H D⁻¹ f
and their covariance is (H D⁻¹) diag(var ξ) (H D⁻¹)ᵀ: one solve, and one adjoint solve for each functional.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from probpde.errors import SolveError
from probpde.linalg.sparse_lu import SINGULAR_MESSAGE
from probpde.model.pde.point_sources import SingularPart
from probpde.numerics.arrays import Floats, Values, split_into_slices
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.local_engine import adjoint
from probpde.solvers.local_engine.stencil_operator import StencilOperator
from probpde.solvers.protocols import AbstractField

if TYPE_CHECKING:
    from probpde.solvers.local_engine.system import Factorisation, LocalSystem

# The relative accuracy of the preliminary solve, which only sets each field's offset.
_OFFSET_ACCURACY = 1e-6
# Adjoints are solved in batches of about this many entries, within these numbers of columns.
_ADJOINT_BATCH_ENTRIES = 2e7
_MIN_ADJOINT_BATCH = 4
_MAX_ADJOINT_BATCH = 100


@dataclass(frozen=True, eq=False)
class _LocalMean:
    """The posterior mean, with no reference to the factorisation."""

    operator: StencilOperator
    deviation: Floats
    offsets: Floats
    singular_part: SingularPart

    def __call__(self, functionals: Functionals) -> Floats:
        constant_part = functionals.apply_to_constants(len(self.offsets)) @ self.offsets
        varying_part = self.operator.build_matrix(functionals) @ self.deviation
        return varying_part + constant_part + self.singular_part(functionals)


class LocalField(AbstractField):
    """A steady solution with its error.

    Attributes:
        offsets: The median of each field and scalar.
        deviation: The unknowns minus those offsets. Solving for it keeps a large offset from costing digits.
        compatibility_sources: The uniform source that each point condition needs; zero in a consistent problem.
    """

    def __init__(
        self,
        system: LocalSystem,
        factorisation: Factorisation,
        rows: Functionals,
        rhs: Floats,
        singular_part: SingularPart,
    ) -> None:
        self.system = system
        self.factorisation = factorisation
        self.rows = rows
        self._singular_part = singular_part
        operator = system.operator
        unknown_count = operator.unknown_count
        variable_count = len(system.pde_system.variables)
        estimate = factorisation.solve(rhs, _OFFSET_ACCURACY)
        if not np.isfinite(estimate).all():
            raise SolveError(SINGULAR_MESSAGE)
        unknowns = estimate[:unknown_count]
        self.offsets = np.array(
            [np.median(unknowns[operator.is_field_value(index)]) for index in range(variable_count)]
        )
        estimate[:unknown_count] -= self.offsets[operator.field] * operator.is_value
        deviation_rhs = rhs - rows.apply_to_constants(variable_count) @ self.offsets
        solution, solver_error = factorisation.solve_with_refinement(deviation_rhs, estimate)
        self.deviation, self.compatibility_sources = np.split(solution, [unknown_count])
        self._solver_error = np.abs(solver_error[:unknown_count])

    def evaluate_mean(self, functionals: Functionals) -> Floats:
        return self.detached_mean(functionals)

    @cached_property
    def detached_mean(self) -> Mean:
        return _LocalMean(self.system.operator, self.deviation, self.offsets, self._singular_part)

    def evaluate_variance(self, functionals: Functionals) -> Floats:
        error_draws = self.system.operator.build_matrix(functionals) @ self._error_draws
        return (error_draws**2).mean(axis=1) + self._compute_truncation_variance(functionals)

    def evaluate_covariance(self, left: Functionals, right: Functionals) -> Floats:
        operator = self.system.operator
        left_matrix = operator.build_matrix(left)
        right_matrix = operator.build_matrix(right)
        batch_size = int(
            np.clip(_ADJOINT_BATCH_ENTRIES / operator.unknown_count, _MIN_ADJOINT_BATCH, _MAX_ADJOINT_BATCH)
        )
        covariance = np.empty((len(left), len(right)))
        for batch in split_into_slices(len(right), batch_size):
            adjoints = self.factorisation.solve_adjoint(right_matrix[batch].T.toarray())
            responses = self.factorisation.solve(self.row_variance[:, None] * adjoints)
            covariance[:, batch] = left_matrix @ responses[: operator.unknown_count]
        if left is not right:
            return covariance
        return (covariance + covariance.T) / 2 + np.diag(self._compute_truncation_variance(left))

    def estimate_rounding_error(self, functionals: Functionals) -> Floats:
        unknown_errors = 1e-12 * np.abs(self.deviation) + self._solver_error
        deviation_error = abs(self.system.operator.build_matrix(functionals)) @ unknown_errors
        offset_error = 1e-15 * np.abs(functionals.apply_to_constants(len(self.offsets))) @ np.abs(self.offsets)
        return deviation_error + offset_error

    def compute_vjp(self, values: Values, functionals: Functionals, cotangents: Floats) -> dict[str, Floats]:
        return adjoint.compute_vjp(self, values, functionals, cotangents)

    def compute_row_magnitudes(self) -> Floats:
        """Return the sum of the magnitudes of the terms that cancel in each row."""
        return abs(self.system.operator.build_matrix(self.rows)) @ np.abs(self.deviation)

    @cached_property
    def row_variance(self) -> Floats:
        """The variance of each row's truncation error."""
        return self._compute_truncation_variance(self.rows)

    def _compute_truncation_variance(self, functionals: Functionals) -> Floats:
        return self.system.operator.compute_truncation_variance(functionals, self.deviation)

    @cached_property
    def _error_draws(self) -> Floats:
        return self.factorisation.draw_errors(np.sqrt(self.row_variance))[: len(self.deviation)]
