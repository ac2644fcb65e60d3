"""The interface of the ways to solve on one discretisation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from probpde.errors import CheckFailure
from probpde.numerics.arrays import Values
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.posterior import GalerkinMean
from probpde.solvers.galerkin.reduced_basis import Resolvent


class AbstractScheme(ABC):
    """Results depend only on the arguments, never on earlier calls.

    Attributes:
        tolerance: The relative error that the algebra and the time integration may add.
        description: What the summary states beyond the discretisation.
    """

    def __init__(self, discretisation: Discretisation, tolerance: float) -> None:
        self.description: dict[str, str] = {}
        self.discretisation = discretisation
        self.tolerance = tolerance

    @abstractmethod
    def solve(self, values: Values) -> GalerkinMean: ...

    def solve_afresh(self, values: Values) -> GalerkinMean:
        """Solve without a basis that was frozen at other values, so that the result can verify one."""
        return self.solve(values)

    def create_reduced_scheme(self, training_values: Sequence[Values]) -> AbstractScheme:
        """See `AbstractSolver.create_reduced_solver`."""
        return self

    def is_preconditioned(self, values: Values) -> bool:
        """Whether the factorisations at the discretisation's reference values serve for `values`."""
        return False

    @abstractmethod
    def get_resolvents(self, values: Values) -> Sequence[Resolvent]:
        """Return factorised Jacobians at or near `values`: one if steady, else one for each time scale that matters."""

    def find_failure(self, finer: AbstractScheme, values: Values) -> CheckFailure | None:
        """Return any reason why `finer`, of the next order, does not measure this scheme's error."""
        return None
