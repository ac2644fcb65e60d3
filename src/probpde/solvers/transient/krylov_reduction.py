"""Reduction of a linear DAE to a state-space model: in full if it is small, or else on a rational Krylov space."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import scipy.linalg

from probpde.errors import SolveError
from probpde.linalg.sparse_lu import RowScaledLu
from probpde.model.pde.time_events import TimeBreakpoints
from probpde.numerics.arrays import Floats, Indices
from probpde.solvers.transient.abstract_dae import list_impulse_times
from probpde.solvers.transient.constraints import ConstraintSolver
from probpde.solvers.transient.dae import Dae
from probpde.solvers.transient.exponential_integrator import ExponentialTrajectory, StateSpaceModel
from probpde.solvers.transient.forcing import Forcing, fit_forcing
from probpde.solvers.transient.semidiscretisation import Semidiscretisation

# Up to this many unknowns, the dense exponential is cheaper than anything else.
_MAX_DENSE_SIZE = 330
# Up to this many, it is still used if no Krylov space converges.
_MAX_DENSE_FALLBACK_SIZE = 1500
# The tolerance attributed to the dense exponential.
_DENSE_TOLERANCE = 1e-10
_MIN_BASIS_SIZE = 30
_MAX_BASIS_SIZE = 400
_BASIS_GROWTH = 1.35
_DECADES_PER_SHIFT = 1.2
# A vector that keeps less than this fraction of its norm after orthogonalisation is already in the space.
_MIN_INDEPENDENT_FRACTION = 1e-9
# A projection can turn fast decay into fast growth. No true solution grows by this many e-foldings.
_MAX_E_FOLDINGS = 40
# Successive spaces have converged if their RMS difference is within this many tolerances of each variable's range.
_MAX_DIFFERENCE_IN_TOLERANCES = 2


def integrate_linear(
    dae: Dae, breakpoints: TimeBreakpoints, tolerance: float, early_times: Floats
) -> ExponentialTrajectory | None:
    """Return the trajectory of a linear DAE with constant coefficients, or None if time stepping would do better.

    Args:
        dae: The equations.
        breakpoints: The times between which the forcing is smooth.
        tolerance: The error allowed in a Krylov space, relative to each variable's range.
        early_times: Times soon after a jump, at which a Krylov space must also be accurate.
    """
    discretisation = dae.discretisation
    pde_system = discretisation.pde_system
    is_small = discretisation.size <= _MAX_DENSE_SIZE
    forcing = fit_forcing(dae, breakpoints.edges, _DENSE_TOLERANCE if is_small else tolerance / 100)
    if forcing is None:
        return None
    ode = _LinearOde(dae, breakpoints, forcing)
    # A 1-D wave keeps exciting modes, until a Krylov space is no smaller than the full space.
    is_1d_wave = pde_system.domain.dimension == 1 and pde_system.has_waves
    if not is_small and not is_1d_wave:
        trajectory = ode.integrate_in_krylov_space(tolerance, early_times)
        if trajectory is not None:
            return trajectory
    return ode.integrate_dense() if discretisation.size <= _MAX_DENSE_FALLBACK_SIZE else None


class _LinearOde:
    """The DAE with its constraints eliminated.

    The reduced state a is M y in the differential rows. Each row is divided by its largest mass entry, which gives it
    the units of its field.
    """

    def __init__(self, dae: Dae, breakpoints: TimeBreakpoints, forcing: Forcing) -> None:
        discretisation = dae.discretisation
        edges = breakpoints.edges
        time = float(edges[0] + edges[1]) / 2
        zero_state = np.zeros(discretisation.size)
        constraints = ConstraintSolver(dae, time, zero_state)
        is_differential = constraints.is_differential
        masses = discretisation.compute_row_maxima(constraints.mass)[is_differential]
        self._discretisation = discretisation
        self._breakpoints = breakpoints
        self._forcing = forcing
        self._span = float(np.ptp(edges))
        self._constraints = constraints
        self._masses = masses[:, None]
        self._initial_state = dae.apply_initial_mass(time, zero_state, constraints.mass)[is_differential] / masses
        self._state_jumps: dict[float, Floats] = {}
        for time in list_impulse_times(breakpoints):
            jump = constraints.compute_state_jump(dae.compute_impulse_strengths(breakpoints, time))
            self._state_jumps[time] = jump[is_differential] / masses
        self._feedthrough_matrix = -constraints.solve(forcing.modes * ~is_differential[:, None])
        self._input_matrix = -self._restrict_rows(constraints.stiffness @ self._feedthrough_matrix + forcing.modes)

    def integrate_dense(self) -> ExponentialTrajectory:
        state_matrix, output_matrix = self._apply_operators(np.eye(len(self._masses)))
        model = StateSpaceModel(
            state_matrix,
            self._input_matrix,
            output_matrix,
            self._feedthrough_matrix,
            self._initial_state,
            self._state_jumps,
        )
        return ExponentialTrajectory(model, self._forcing, self._span, _DENSE_TOLERANCE)

    def integrate_in_krylov_space(self, tolerance: float, early_times: Floats) -> ExponentialTrajectory | None:
        """Enlarge the space until two successive trajectories agree. Return None if none do."""
        discretisation = self._discretisation
        system = discretisation.system
        edges = self._breakpoints.edges
        resolvents = []
        for time_scale in self._choose_time_scales(early_times):
            factors = discretisation.factorise_matrix(self._constraints.build_shifted_matrix(1 / time_scale))
            resolvents.append(partial(self._apply_resolvent, factors))
        start_vectors = np.column_stack([self._initial_state, *self._state_jumps.values(), self._input_matrix])
        rows = np.flatnonzero(self._constraints.is_differential)
        row_variables = discretisation.state_variables[abs(self._constraints.mass[rows]).argmax(axis=1)]
        row_volumes = system.tree.relative_volumes[system.row_cell[rows]]
        fixed_times = edges[0] + self._span * np.array([0.002, 0.02, 0.15, 0.4, 0.7, 1])
        test_times = np.concatenate([np.quantile(edges, [0.1, 0.5]), fixed_times, early_times])

        previous_states = None
        for basis in _iterate_krylov_bases(start_vectors, resolvents, row_variables, row_volumes):
            try:
                trajectory = self._integrate_projected(basis, basis.T * row_volumes, tolerance)
                states = trajectory.compute_states(test_times)
            except SolveError:
                continue
            if previous_states is not None and _are_states_close(discretisation, states, previous_states, tolerance):
                return trajectory
            previous_states = states
        return None

    def _integrate_projected(self, basis: Floats, projection: Floats, tolerance: float) -> ExponentialTrajectory:
        basis_rates, output_matrix = self._apply_operators(basis)
        model = StateSpaceModel(
            reflect_spurious_eigenvalues(projection @ basis_rates, self._span),
            projection @ self._input_matrix,
            output_matrix,
            self._feedthrough_matrix,
            projection @ self._initial_state,
            {time: projection @ jump for time, jump in self._state_jumps.items()},
        )
        return ExponentialTrajectory(model, self._forcing, self._span, tolerance)

    def _choose_time_scales(self, early_times: Floats) -> Floats:
        """Return the reciprocals of the shifts, spaced geometrically down to the shortest time that matters."""
        span = self._span
        shortest_interval = float(np.diff(self._forcing.edges).min())
        shortest = min(span / 3000, shortest_interval / 10 + span * 1e-6)
        shortest = float(self._breakpoints.compute_delays(early_times).min(initial=shortest))
        longest = span / 8
        shift_count = max(3, math.ceil(math.log10(longest / shortest) / _DECADES_PER_SHIFT))
        return np.geomspace(longest, shortest, shift_count)

    def _apply_operators(self, basis: Floats) -> tuple[Floats, Floats]:
        """Return A·`basis` and C·`basis`, in the notation of `StateSpaceModel`."""
        full_states = self._constraints.solve(self._extend_rows(basis))
        return -self._restrict_rows(self._constraints.stiffness @ full_states), full_states

    def _apply_resolvent(self, factors: RowScaledLu, columns: Floats) -> Floats:
        return self._restrict_rows(self._constraints.mass @ factors.solve(self._extend_rows(columns)))

    def _restrict_rows(self, columns: Floats) -> Floats:
        return columns[self._constraints.is_differential] / self._masses

    def _extend_rows(self, columns: Floats) -> Floats:
        extended = np.zeros((self._discretisation.size, columns.shape[1]))
        extended[self._constraints.is_differential] = columns * self._masses
        return extended


def _iterate_krylov_bases(
    start_vectors: Floats, resolvents: Sequence[Callable[[Floats], Floats]], row_variables: Indices, volumes: Floats
) -> Iterator[Floats]:
    """Yield bases of growing rational Krylov spaces, orthonormal in the volume-weighted inner product.

    Each variable gets separate basis vectors, so that units do not matter and the structure of a wave is preserved.

    Args:
        start_vectors: Shape (rows, vectors).
        resolvents: The shifted inverses, which are applied in rotation.
        row_variables: The variable that each row evolves.
        volumes: The weight of each row.
    """
    row_count, start_count = start_vectors.shape
    variable_masks = [row_variables == variable for variable in np.unique(row_variables)]
    basis = np.empty((row_count, 0))
    new_vectors = start_vectors
    target_size = _MIN_BASIS_SIZE
    for iteration in range(_MAX_BASIS_SIZE):
        previous_size = basis.shape[1]
        candidates = np.hstack([new_vectors * mask[:, None] for mask in variable_masks])
        basis = _extend_basis(basis, candidates, volumes)
        if basis.shape[1] == previous_size:
            # The space is invariant and holds the whole solution. Yielding it twice passes the convergence test.
            yield basis
            yield basis
            return
        if basis.shape[1] >= target_size:
            yield basis
            target_size = round(_BASIS_GROWTH * basis.shape[1])
            if target_size > min(_MAX_BASIS_SIZE, row_count / 2):
                return
        apply_resolvent = resolvents[iteration % len(resolvents)]
        new_vectors = apply_resolvent(basis[:, previous_size : previous_size + 3 * start_count])


def _extend_basis(basis: Floats, candidates: Floats, weights: Floats) -> Floats:
    """Append the independent columns of `candidates`, by weighted Gram-Schmidt with reorthogonalisation."""
    for vector in candidates.T:
        original_norm = np.sqrt(weights @ vector**2)
        for _ in range(2):
            vector = vector - basis @ (basis.T @ (weights * vector))
        norm = np.sqrt(weights @ vector**2)
        if norm > _MIN_INDEPENDENT_FRACTION * original_norm:
            basis = np.column_stack([basis, vector / norm])
    return basis


def reflect_spurious_eigenvalues(matrix: Floats, span: float) -> Floats:
    """Negate the eigenvalues that would grow by `_MAX_E_FOLDINGS` or more within `span`."""
    if not len(matrix) or np.linalg.eigvals(matrix).real.max() * span < _MAX_E_FOLDINGS:
        return matrix
    triangle, vectors, valid_count = scipy.linalg.schur(
        matrix, sort=lambda real, imaginary: real * span < _MAX_E_FOLDINGS
    )
    triangle[valid_count:, valid_count:] *= -1
    return vectors @ triangle @ vectors.T


def _are_states_close(
    discretisation: Semidiscretisation, states: Floats, previous_states: Floats, tolerance: float
) -> bool:
    differences = states - previous_states
    rounding_error = 1e-13 * np.abs(states).max()
    for variable_index in range(discretisation.variable_count):
        is_selected = discretisation.state_variables == variable_index
        rms_difference = np.sqrt(np.mean(differences[:, is_selected] ** 2))
        allowed = _MAX_DIFFERENCE_IN_TOLERANCES * tolerance * np.ptp(states[:, is_selected]) + rounding_error
        if not rms_difference <= allowed:
            return False
    return True
