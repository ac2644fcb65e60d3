"""What Newton's method, continuation and deflation need from an engine.

A *state* is an array that represents a function on one discretisation: point values for collocation, and basis
coefficients for the Galerkin engine. Its layout is the engine's own. The nonlinear solvers only form linear
combinations of states, and take norms of their *samples*, which are the variables' values at the `sample_points`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from probpde.errors import CheckFailure, DegenerateError
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Values, compute_rms
from probpde.numerics.functionals import Mean
from probpde.solvers.protocols import NEAR_FOLD, AbstractField, AbstractSolver

NOT_CONVERGED = "Newton's method does not converge"

LinearisationPoint = Callable[[Values], Mean]
"""Maps parameter values to the function about which a nonlinear system is linearised."""

# Of Newton's second step to its first. A quadratic has no root once this ratio is a quarter. At the limit the root is
# a fifth farther away than the first step says, which the safety factor of the verification covers.
_MAX_CONTRACTION = 0.14
# A second step of this relative size is rounding error.
_NEGLIGIBLE_STEP = 1e-9
# Relative to its largest magnitude: a coefficient that crosses zero by less than this does so by rounding.
_SIGN_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class FixedLinearisationPoint:
    """A `LinearisationPoint` that is the same function for all parameter values."""

    function: Mean

    def __call__(self, values: Values) -> Mean:
        return self.function


@dataclass(frozen=True)
class NewtonSolution:
    """A solution of the discrete equations, or of one of their linearisations."""

    field: AbstractField
    state: Floats


@dataclass(frozen=True)
class StoredSolution:
    """A solution without its factorisation, in a form that other discrete equations can take over."""

    mean: Mean
    state: Floats
    sample_points: Floats
    """Those of the equations that it solves."""
    values: Values


class SourceResponse(NamedTuple):
    """The linear map from a source term in the field equations to the change of the solution.

    Attributes:
        points: Where the source is given, with shape (entries, dimension).
        fields: The equation of each entry, with shape (entries,).
        apply: Maps a source of shape (entries,) to the change of state, and to the change of each entry's field at
            its point.
    """

    points: Floats
    fields: Indices
    apply: Callable[[Floats], tuple[Floats, Floats]]


class AbstractLinearisation(ABC):
    """The equations linearised at `state` and factorised."""

    equations: AbstractDiscreteEquations
    state: Floats
    target: NewtonSolution
    """Where a full Newton step leads."""
    is_converged = False
    """Whether `target` solves the equations themselves, so that no further step is needed."""

    @abstractmethod
    def take_chord_step(self, state: Floats) -> NewtonSolution:
        """Take a Newton step from another `state` with this Jacobian.

        Raises:
            SolveError: If the equations are undefined at `state`, or the step is not finite.
        """

    def reuse_for(self, equations: AbstractDiscreteEquations, state: Floats) -> AbstractLinearisation:
        """Linearise other `equations` of the same layout at `state`, with this Jacobian if the engine can."""
        return equations.linearise(state)

    @abstractmethod
    def build_source_response(self, scales: Floats) -> SourceResponse:
        """A source of 1 is as large as its equation's highest terms on variables that vary by `scales`."""


class AbstractDiscreteEquations(ABC):
    """The steady equations on one discretisation, at one set of parameter values."""

    values: Values
    relinearisation_tolerance: float
    """The largest relative distance between Newton's solution and the state of its last linearisation."""

    @property
    @abstractmethod
    def pde_system(self) -> PdeSystem: ...

    @property
    @abstractmethod
    def sample_points(self) -> Floats:
        """Shape (points, dimension). Equations that return the same object have the same layout of states."""

    @property
    @abstractmethod
    def state_variables(self) -> Indices:
        """The index of the field or scalar that each entry of a state belongs to. It broadcasts against a state."""

    @property
    def has_degenerate_end(self) -> bool:
        """Whether the Jacobian is nearly singular at any state that meets the boundary conditions."""
        return False

    @abstractmethod
    def project_function(self, function: Mean) -> Floats:
        """Return the state that represents `function`."""

    @abstractmethod
    def sample_state(self, state: Floats) -> Floats:
        """Return the samples of `state`, with shape (points, variables). The map is linear."""

    @abstractmethod
    def transfer_state(self, solution: StoredSolution) -> Floats:
        """Return the state of a solution at other values. If the layout is the same, return `solution.state` itself."""

    @abstractmethod
    def validate_state(self, state: Floats) -> None:
        """Raise `SolveError` if a formula is not finite at `state`, or a sign-definite coefficient changes sign."""

    @abstractmethod
    def linearise(self, state: Floats) -> AbstractLinearisation:
        """Raise `SolveError` as `validate_state` does, and if the Jacobian is singular."""

    @abstractmethod
    def build_homotopy(self, state: Floats, *, drop_reactions: bool) -> Callable[[float], AbstractDiscreteEquations]:
        """Return the map from f to the sum of f times these equations and 1 − f times their linearisation at `state`.

        With `drop_reactions`, the linearisation has no sources or reaction terms in equations of order 2 or more.
        """


class AbstractLinearisableSolver(AbstractSolver):
    """A steady solver. For a nonlinear system it takes one Newton step from its `linearisation_point`."""

    pde_system: PdeSystem
    linearisation_point: LinearisationPoint | None
    reuses_jacobians = False
    """Whether its equations cache their linearisations, and these implement `AbstractLinearisation.reuse_for`."""

    @abstractmethod
    def build_discrete_equations(self, values: Values) -> AbstractDiscreteEquations: ...

    @abstractmethod
    def with_linearisation_point(self, linearisation_point: LinearisationPoint) -> Self:
        """Return a solver with the same discretisation and another linearisation point."""

    @abstractmethod
    def create_finer_solver(self, values: Values) -> AbstractLinearisableSolver | None: ...

    def get_linearisation_mean(self, values: Values) -> Mean | None:
        """Return the function about which the system is linearised at `values`, or None if it is linear."""
        return self.linearisation_point(values) if self.linearisation_point else None

    def estimate_spacings(self) -> Floats:
        """Return the typical distance between unknowns along each axis. The default suits `points` on a grid."""
        return np.array([np.median(np.diff(np.unique(column))) for column in self.points.T])


def require_definite_signs(coefficients: Floats) -> None:
    """Raise `DegenerateError` if a denominator or a diffusion coefficient changes sign, as K + u may in u/(K + u).

    Args:
        coefficients: The values of `PdeSystem.sign_definite_formula`, with shape (points, expressions).
    """
    overshoots = np.minimum(coefficients.max(axis=0), -coefficients.min(axis=0))
    if np.any(overshoots > _SIGN_TOLERANCE * np.abs(coefficients).max(axis=0)):
        raise DegenerateError("the solution passes a value at which a denominator or a diffusion coefficient is zero")


def check_step_contraction(samples: Floats, first_step: Floats, second_step: Floats) -> CheckFailure | None:
    """A finer solve is one Newton step. It estimates the error only if the next step would be small.

    Args:
        samples: Of the coarse solution, with shape (points, variables).
        first_step: The samples of the Newton step from it on the finer discretisation.
        second_step: The samples of the chord step that follows.
    """
    scales = samples.std(axis=0) + 1e-6 * np.abs(samples).max(axis=0) + 3 * np.abs(first_step).max(axis=0) + 1e-300
    max_second_step = _MAX_CONTRACTION * compute_rms(first_step / scales) + _NEGLIGIBLE_STEP
    return NEAR_FOLD if compute_rms(second_step / scales) > max_second_step else None
