"""What time stepping needs of a discretisation in space: the DAE M(y, t) y' + F(y, t) = 0, as vectors and matrices.

Each field and scalar is measured from a constant *offset*, so that tolerances are relative to its variation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import scipy.sparse

from probpde.model.pde.time_events import TimeBreakpoints
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Mask, Values


class SupportsSolve(Protocol):
    def solve(self, rhs: Floats, /) -> Floats:
        """Solve for `rhs`, of shape (size,) or (size, columns)."""


class ReactionBlocks(NamedTuple):
    """The derivatives of some variables' equations with respect to their values and rates, at each of a few points."""

    variables: list[int]
    stiffness: Floats
    """Shape (points, variables, variables)."""
    mass: Floats
    """Of the same shape."""


class AbstractLinearisedDae(ABC):
    """What a test of stability needs of a DAE.

    Attributes:
        offsets: Shape (variables,).
        state_variables: The field or scalar of each entry of the state. Any other entries count as one more variable.
        pattern: A square matrix whose stored entries include those of every Jacobian, with some in each row.
    """

    offsets: Floats
    state_variables: Indices
    pattern: scipy.sparse.csr_array

    @property
    def size(self) -> int:
        return len(self.state_variables)

    @abstractmethod
    def compute_jacobian_entries(self, time: float, state: Floats, rate: Floats) -> tuple[Floats, Floats]:
        """Return the entries on `pattern` of the residual's derivatives: in y, the stiffness, and in y', the mass."""

    @abstractmethod
    def factorise_matrix(self, matrix: scipy.sparse.csr_array) -> SupportsSolve:
        """Factorise a `matrix` with the stored entries of `pattern`, or raise `SolveError`."""

    @abstractmethod
    def compute_variable_maxima(self, states: Floats) -> Floats:
        """Return each variable's largest magnitude in space: shape (..., variables + 1) for `states` (..., size)."""

    @abstractmethod
    def compute_reaction_blocks(self, time: float, state: Floats, rate: Floats) -> list[ReactionBlocks]:
        """Return the blocks of the fields at `sample_points`, and that of the scalars."""

    def to_sparse_matrix(self, entries: Floats) -> scipy.sparse.csr_array:
        pattern = self.pattern
        return scipy.sparse.csr_array((entries, pattern.indices, pattern.indptr), shape=pattern.shape)


class AbstractDae(AbstractLinearisedDae):
    """An initial value problem of index 1, at one set of parameter values. Rows without a mass entry are constraints.

    Attributes:
        pde_system: The spatial system.
        values: The parameter values.
        initial_state: Close to the initial conditions, but not yet satisfying the constraints.
    """

    pde_system: PdeSystem
    values: Values
    initial_state: Floats

    @abstractmethod
    def compute_residual(self, time: float, state: Floats, rate: Floats) -> Floats:
        """Return M y' + F, between impulses."""

    @abstractmethod
    def compute_impulse_strengths(self, breakpoints: TimeBreakpoints, time: float) -> Floats:
        """Return the total strength, in each row, of the impulses that occur at `time`."""

    @abstractmethod
    def apply_initial_mass(self, time: float, state: Floats, mass: scipy.sparse.csr_array) -> Floats:
        """Return M y for the initial conditions, where M is `mass`, the mass matrix at `time` and `state`."""

    @abstractmethod
    def with_zero_offsets(self, is_selected: Mask) -> Self:
        """Return the same problem with the selected variables measured from zero, to keep their precision near it."""

    @abstractmethod
    def require_finite(self, row_values: Floats, time: float) -> Floats:
        """Return `row_values`, or raise `UndefinedError` with the location of a row that is not finite."""

    @abstractmethod
    def get_band_ordering(self) -> tuple[Indices, Indices]:
        """Return an index for each row and for each column, in which order `pattern` has a small bandwidth."""

    @abstractmethod
    def compute_tolerance_factors(self) -> Floats:
        """Return the factor by which each entry of the state may have a larger error than its variable."""

    @property
    @abstractmethod
    def sample_points(self) -> Floats:
        """Interior points, about as dense as the unknowns."""

    @abstractmethod
    def sample_variable(self, states: Floats, variable_index: int, stride: int) -> Floats:
        """Return a variable, with its offset, at `sample_points[::stride]`. The result has a row for each state."""

    def build_preconditioner(self, matrix: scipy.sparse.csr_array) -> Callable[[Floats], Floats]:
        """Return an approximate solve with `matrix`, as in `factorise_matrix`. It passes on NaN without an error."""
        return self.factorise_matrix(matrix).solve

    def compute_row_maxima(self, entries: Floats) -> Floats:
        """Return the largest magnitude in each row of the matrix with these `entries`."""
        return np.maximum.reduceat(np.abs(entries), self.pattern.indptr[:-1])


def list_impulse_times(breakpoints: TimeBreakpoints) -> list[float]:
    """Return the distinct times of the impulses that fall within the time span."""
    return [time for time in np.unique(breakpoints.impulses).tolist() if time < np.inf]


def zero_non_finite(array: Any) -> Floats:
    """Return `array` with NaN and infinities replaced by 0."""
    return np.nan_to_num(array, posinf=0, neginf=0)
