"""The interface between the engines and the layers above them.

For given parameter values, a solver returns a Gaussian distribution over functionals of the solution. For
verification, it also reports what a finer solve would change, and can create coarser and finer solvers.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from probpde.errors import CheckFailure, FailureCode, SolveError
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.cell_mesh import CellMesh
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.convergence_rate import Extrapolation

NOT_UNIQUE = CheckFailure(
    FailureCode.NOT_UNIQUE, "the solution may not be unique, as at a resonance or when a constant is left free"
)
UNRESOLVED_FEATURE = CheckFailure(
    FailureCode.UNRESOLVED_FEATURE, "a hole, layer, source or boundary segment is too small for the node spacing"
)
INCOMPATIBLE_CONDITIONS = CheckFailure(
    FailureCode.INCOMPATIBLE_CONDITIONS,
    "the condition at a single point contradicts the rest: the sources and the boundary fluxes do not balance",
)
NEAR_FOLD = CheckFailure(
    FailureCode.NEAR_FOLD, "Newton's method barely contracts on finer points, as happens next to a fold"
)


@dataclass(frozen=True, eq=False)
class Difference:
    first: Mean
    second: Mean

    def __call__(self, functionals: Functionals) -> Floats:
        return self.first(functionals) - self.second(functionals)


@dataclass(frozen=True, eq=False)
class Sum:
    first: Mean
    second: Mean

    def __call__(self, functionals: Functionals) -> Floats:
        return self.first(functionals) + self.second(functionals)


class AbstractField(ABC):
    """A Gaussian distribution over the solution. Results have one row for each functional."""

    @abstractmethod
    def evaluate_mean(self, functionals: Functionals) -> Floats: ...

    @property
    def detached_mean(self) -> Mean:
        """The mean as a function that is cheap to store: it references no factorisation."""
        return self.evaluate_mean

    @abstractmethod
    def evaluate_variance(self, functionals: Functionals) -> Floats: ...

    @abstractmethod
    def evaluate_covariance(self, left: Functionals, right: Functionals) -> Floats: ...

    @abstractmethod
    def estimate_rounding_error(self, functionals: Functionals) -> Floats:
        """Return the size of the rounding error in the mean of each functional."""


@dataclass(frozen=True)
class FinerSolve:
    """The comparison of a solver with a finer discretisation."""

    correction: Mean
    """The finer solve's mean minus this solver's."""
    failure: CheckFailure | None
    """Any failed check of the engine's that invalidates the comparison."""
    sd_floor_fraction: float | None
    """The fraction of the solver's own sd to keep when the correction is smaller, since levels can agree by chance.

    None if that sd gives only the error's shape.
    """
    manufactured_solution_error: float = 0.0
    """The relative error on a manufactured solution, if one was tried. It falls only if solutions are unique."""
    point_constrained_fields: Sequence[int] = ()
    """The fields whose constant offset depends on the error at a single point, if the correction may miss that."""
    shared_error: Extrapolation | None = None
    """The error of a part of the discretisation that the finer solve shares, if there is one."""
    geometry_error: float = 0.0
    """The error, relative to each field's sd, that the finer solve shares because it has the same curved cells."""
    outputs: Sequence[Functionals] = ()
    """Blocks of functionals for which the correction may be a smaller part of the error than over the domain."""


def format_resolution(description: Mapping[str, Any]) -> str:
    """Return the size of a solver, from its `description` together with its number of `points`.

    >>> format_resolution({"points": 2500, "order": 3, "cells": 480, "unknowns": 5000})
    'order 3 on 480 cells, 5,000 unknowns'
    """
    if "cells" not in description:
        return f"{description['points']:,} points"
    order, cell_count, unknown_count = (int(description[key]) for key in ("order", "cells", "unknowns"))
    return f"order {order} on {cell_count:,} cells, {unknown_count:,} unknowns"


class AbstractSolver(ABC):
    """One discretisation of one PDE system. Its solutions are smooth in the parameters."""

    @property
    @abstractmethod
    def points(self) -> Floats:
        """The interior points at which the equations are imposed."""

    @property
    @abstractmethod
    def description(self) -> dict[str, str]:
        """The `engine`, and whatever else it chose, for the summary."""

    @property
    def resolution(self) -> str:
        """The size of the discretisation, for messages."""
        return format_resolution({**self.description, "points": len(self.points)})

    @property
    def relative_noise(self) -> float:
        """The non-smooth variation of the solution with the parameters, beyond rounding, relative to the field's sd."""
        return 0.0

    def export_mesh(self, values: Values) -> CellMesh | None:
        """Return the mesh at `values`, for plots and output files, or None if the engine has none."""
        return None

    def clone_for_worker(self) -> AbstractSolver:
        """Return a solver that starts from this one's state, and whose solves leave that state unchanged.

        Workers and checkpoints require that a solver which returns itself gives bit-identical results, whatever it
        solved before and also after pickling. A cache may save time, but may not change a result.
        """
        return self

    def without_continuation(self) -> AbstractSolver:
        """Return a solver that starts each solve from one fixed guess.

        Continuation follows a few numbers, and an unknown function has hundreds.
        """
        return self

    def create_reduced_solver(self, training_values: Sequence[Values]) -> AbstractSolver:
        """Return the same discretisation, made cheap and smooth for parameters among `training_values`.

        Its finer solve must include the error of the reduction.
        """
        return self

    @abstractmethod
    def solve(self, values: Values) -> AbstractField: ...

    @property
    def batch_size(self) -> int:
        """How many sets of values `solve_batch` should get at once."""
        return 1

    def solve_batch(self, members: Sequence[Values]) -> list[AbstractField | SolveError]:
        """Return the solution for each set of values, or its error.

        An engine may share work among them. A result may then depend on the others, within `relative_noise`.
        """
        results: list[AbstractField | SolveError] = []
        for values in members:
            try:
                results.append(self.solve(values))
            except SolveError as error:
                results.append(error)
        return results

    @abstractmethod
    def run_finer_solve(self, values: Values) -> FinerSolve: ...

    @abstractmethod
    def sample_probe_points(self) -> tuple[Floats, Floats]:
        """Return a quadrature rule for averages over the domain, whose points are not collocation nodes.

        Returns:
            Points of shape (n, dimension), and weights of shape (n,) that sum to 1.
        """

    @abstractmethod
    def create_coarser_solver(self) -> AbstractSolver: ...

    @abstractmethod
    def create_finer_solver(self, values: Values) -> AbstractSolver | None:
        """Return the next level, adapted to `values`, or None at the limit of refinement."""


@runtime_checkable
class SupportsAdjoint(Protocol):
    """An `AbstractField` that can differentiate its functionals with respect to the unknown functions."""

    def compute_vjp(self, values: Values, functionals: Functionals, cotangents: Floats) -> dict[str, Floats]:
        """Return the gradient of cotangentsᵀ·functionals(u) in each unknown function's spline coefficients.

        Args:
            values: Those for which the field was solved.
            functionals: The outputs, as functionals of the solution u.
            cotangents: Shape (outputs, columns).

        Returns:
            For each function, an array of shape (coefficients, columns).
        """
        ...


@runtime_checkable
class SupportsContinuation(Protocol):
    """An `AbstractSolver` that follows one branch of a nonlinear problem as the parameters change."""

    @property
    def folds(self) -> list[Values]:
        """The parameter values at which the branch was found to end."""
        ...

    def find_regular_values(self, values: Values) -> Values:
        """Return `values`, or the nearest solved ones that are clear of any fold or bifurcation."""
        ...
