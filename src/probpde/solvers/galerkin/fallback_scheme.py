"""Time stepping for the linear problems whose solution fits in no small Krylov space."""

from collections.abc import Sequence
from functools import cached_property

from probpde.errors import CheckFailure, SolveError
from probpde.numerics.arrays import Values
from probpde.solvers.galerkin.linear_problem import TooManyModesError
from probpde.solvers.galerkin.posterior import GalerkinMean
from probpde.solvers.galerkin.reduced_basis import BasisLimitError, Resolvent
from probpde.solvers.galerkin.schemes import AbstractScheme


class FallbackScheme(AbstractScheme):
    """Uses `preferred` wherever it can. If it fails at the reference values it is not tried again, as that is slow."""

    def __init__(self, preferred: AbstractScheme, fallback: AbstractScheme) -> None:
        super().__init__(preferred.discretisation, preferred.tolerance)
        self.description = preferred.description
        self._preferred = preferred
        self._fallback = fallback

    def solve(self, values: Values) -> GalerkinMean:
        try:
            return self._scheme.solve(values)
        except BasisLimitError, TooManyModesError:
            return self._fallback.solve(values)

    def solve_afresh(self, values: Values) -> GalerkinMean:
        try:
            return self._scheme.solve_afresh(values)
        except BasisLimitError, TooManyModesError:
            return self._fallback.solve_afresh(values)

    def create_reduced_scheme(self, training_values: Sequence[Values]) -> AbstractScheme:
        reduced = self._scheme.create_reduced_scheme(training_values)
        if reduced is self._scheme:
            return self
        scheme = FallbackScheme(reduced, self._fallback)
        scheme._scheme = reduced
        return scheme

    def is_preconditioned(self, values: Values) -> bool:
        return self._scheme.is_preconditioned(values)

    def get_resolvents(self, values: Values) -> Sequence[Resolvent]:
        return self._scheme.get_resolvents(values)

    def find_failure(self, finer: AbstractScheme, values: Values) -> CheckFailure | None:
        return self._scheme.find_failure(finer, values)

    @cached_property
    def _scheme(self) -> AbstractScheme:
        try:
            self._preferred.solve_afresh(self.discretisation.reference_values)
        except BasisLimitError, TooManyModesError:
            return self._fallback
        except SolveError:
            pass
        return self._preferred
