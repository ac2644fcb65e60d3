"""The base class of the collocation solvers. They solve linear problems, or a nonlinear one's linearisation."""

from abc import abstractmethod
from typing import Self

from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Values
from probpde.solvers.collocation.equations import CollocationEquations, FactorisedSolve
from probpde.solvers.discrete_equations import AbstractLinearisableSolver, LinearisationPoint
from probpde.solvers.protocols import AbstractField


class AbstractCollocationSolver(AbstractLinearisableSolver):
    """A solver that imposes the equations at nodes."""

    values: Values
    """The parameter values for which the nodes were placed."""

    def __init__(self, pde_system: PdeSystem, linearisation_point: LinearisationPoint | None) -> None:
        self.pde_system = pde_system
        self.linearisation_point = linearisation_point
        self._factorised: tuple[object, FactorisedSolve] | None = None

    @abstractmethod
    def build_discrete_equations(self, values: Values) -> CollocationEquations: ...

    @abstractmethod
    def create_finer_solver(self, values: Values) -> AbstractCollocationSolver | None: ...

    def with_linearisation_point(self, linearisation_point: LinearisationPoint) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        clone.linearisation_point = linearisation_point
        clone._factorised = None
        return clone

    def solve(self, values: Values) -> AbstractField:
        equations = self.build_discrete_equations(values)
        linearisation_mean = self.get_linearisation_mean(values)
        rows, rhs = equations.assemble_rows(linearisation_mean)
        # Parameters that enter only the sources need no new factorisation.
        key = [
            equations.collocation,
            linearisation_mean,
            *(values[name] for name in self.pde_system.operator_parameters),
        ]
        if self._factorised is None or self._factorised[0] != key:
            self._factorised = key, equations.factorise(rows)
        return self._factorised[1](rhs, values)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_factorised": None}
