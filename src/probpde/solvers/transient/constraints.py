"""Consistent initialisation: states that satisfy the constraints at the initial time and after each jump or impulse.

What the initial conditions give, and what carries over a jump, is M y in the differential rows. The constraints
determine the rest, so the initial conditions need not be compatible with the boundary conditions.
"""

from functools import cached_property

import numpy as np
import scipy.sparse

from probpde.errors import SolveError
from probpde.numerics.arrays import Floats, Mask
from probpde.solvers.transient.abstract_dae import AbstractDae, SupportsSolve

_HIGH_INDEX_MESSAGE = (
    "the equations do not determine the time derivative of every field, as with a scalar whose equation involves a "
    "field only far from where the scalar acts"
)
_MAX_NEWTON_ITERATIONS = 40
_MAX_STEP_HALVINGS = 30
# Newton's method has converged when its step is below the sum of these fractions of the state and of the offsets.
_STATE_TOLERANCE = 1e-9
_OFFSET_TOLERANCE = 1e-13


class ConstraintSolver:
    """The DAE linearised at one state, and a solver for the matrix with M in differential rows and ∂F/∂y in the rest.

    Attributes:
        stiffness: ∂F/∂y.
        mass: M.
        is_differential: For each row, whether it has a time derivative.
    """

    def __init__(self, dae: AbstractDae, time: float, state: Floats) -> None:
        stiffness_entries, mass_entries = dae.compute_jacobian_entries(time, state, np.zeros(dae.size))
        dae.require_finite(dae.compute_row_maxima(stiffness_entries + mass_entries), time)
        self.stiffness = dae.to_sparse_matrix(stiffness_entries)
        self.mass = dae.to_sparse_matrix(mass_entries)
        self.is_differential: Mask = dae.compute_row_maxima(mass_entries) > 0
        self._dae = dae

    def solve(self, rhs: Floats) -> Floats:
        return self._factors.solve(rhs)

    def compute_state_jump(self, impulse_strengths: Floats) -> Floats:
        """Return the jump of M y. An impulse in a constraint puts an impulse into y, which enters the other rows."""
        state_impulse = self.solve(impulse_strengths * ~self.is_differential)
        return -(impulse_strengths - self.stiffness @ state_impulse) * self.is_differential

    def build_shifted_matrix(self, shift: float) -> scipy.sparse.csr_array:
        """Return ∂F/∂y + `shift`·M."""
        matrix = self.stiffness.copy()
        matrix.data += shift * self.mass.data
        return matrix

    @cached_property
    def _factors(self) -> SupportsSolve:
        is_in_differential_row = np.repeat(self.is_differential, np.diff(self.mass.indptr))
        entries = np.where(is_in_differential_row, self.mass.data, self.stiffness.data)
        try:
            return self._dae.factorise_matrix(self._dae.to_sparse_matrix(entries))
        except SolveError:
            raise SolveError(_HIGH_INDEX_MESSAGE) from None


def find_consistent_state(
    dae: AbstractDae, time: float, previous_state: Floats | None, impulse_strengths: Floats | None
) -> tuple[Floats, ConstraintSolver]:
    """Solve for a state that satisfies the constraints, by Newton's method.

    Args:
        dae: The equations.
        time: Just after the initial time or the jump.
        previous_state: The state before the jump, or None at the initial time. The result has the same M y as this
            state or as the initial conditions, plus any impulse's jump.
        impulse_strengths: Shape (rows,), or None if no impulse occurs.

    Returns:
        The state, and the last linearisation.
    """
    state = dae.initial_state if previous_state is None else previous_state
    zero_rate = np.zeros(len(state))
    for _ in range(_MAX_NEWTON_ITERATIONS):
        constraints = ConstraintSolver(dae, time, state)
        if previous_state is None:
            target = dae.apply_initial_mass(time, state, constraints.mass)
        else:
            target = constraints.mass @ previous_state
        if impulse_strengths is not None:
            target += constraints.compute_state_jump(impulse_strengths)
        dae_residual = dae.require_finite(dae.compute_residual(time, state, zero_rate), time)
        residual = np.where(constraints.is_differential, constraints.mass @ state - target, dae_residual)
        step = -constraints.solve(residual)
        if not np.isfinite(step).all():
            raise SolveError(_HIGH_INDEX_MESSAGE)
        for _ in range(_MAX_STEP_HALVINGS):
            if np.isfinite(dae.compute_residual(time, state + step, zero_rate)).all():
                break
            step /= 2
        state = state + step
        tolerance = _STATE_TOLERANCE * np.abs(state).max() + _OFFSET_TOLERANCE * np.abs(dae.offsets).max()
        if dae.pde_system.is_linear or np.abs(step).max() <= tolerance:
            return state, constraints
    raise SolveError(
        f"the boundary conditions and constraints cannot be satisfied at t = {time:.6g}: "
        f"Newton's method did not converge in {_MAX_NEWTON_ITERATIONS} iterations"
    )
