"""Time stepping on the Galerkin engine, for problems that are nonlinear or have time-dependent coefficients."""

from collections.abc import Sequence

import numpy as np

from probpde.errors import CheckFailure
from probpde.model.formulas.expressions import TIME
from probpde.model.pde.time_dependence import TimeDependence
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.caching import BoundedCache
from probpde.solvers.galerkin.bound_operator import SparsityPattern
from probpde.solvers.galerkin.dae import GalerkinDae
from probpde.solvers.galerkin.dae_form import WeakDaeForm
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.nonlinear import GalerkinEquations
from probpde.solvers.galerkin.posterior import GalerkinMean
from probpde.solvers.galerkin.reduced_basis import Resolvent
from probpde.solvers.galerkin.schemes import AbstractScheme
from probpde.solvers.galerkin.weak_form import WeakForm
from probpde.solvers.transient.initial_state import build_initial_guess, find_steady_state
from probpde.solvers.transient.output_times import OutputTimes
from probpde.solvers.transient.time_stepping import integrate_by_steps, tighten_tolerance
from probpde.solvers.transient.trajectory import SteppedTrajectory

# The errors of the time steps add up to a few times the tolerance of one.
_STEP_TOLERANCE_FRACTION = 1 / 3
# As fractions of the span: the time scale of the adjoint, and the latest early output that gets a second, shorter one.
_ADJOINT_HORIZON = 1 / 3
_MAX_EARLY_HORIZON = 1 / 20
_ADJOINT_SOLVE_COUNT = 20

# All levels and orders share the symbolic analysis.
_DAE_FORMS = BoundedCache[WeakForm, WeakDaeForm](4)


def needs_time_stepping(weak_form: WeakForm) -> bool:
    """Whether the problem depends on time, and a Krylov space cannot hold its solution.

    That includes a source that moves, a wave, whose modes never decay, and a pressure, whose projection need not
    satisfy the inf-sup condition.
    """
    pde_system = weak_form.pde_system
    if pde_system.time is None:
        return False
    if pde_system.has_index_two_field or pde_system.has_waves or not weak_form.is_linear_time_invariant:
        return True
    return TIME in weak_form.affine_load.operator_names


class SteppingScheme(AbstractScheme):
    def __init__(self, discretisation: Discretisation, tolerance: float, output_times: OutputTimes) -> None:
        super().__init__(discretisation, tolerance)
        pde_system = discretisation.pde_system
        self._output_times = output_times
        self._input_names = [*pde_system.priors, *pde_system.functions, *pde_system.mixed_indicators]
        self._means = BoundedCache[object, GalerkinMean](2)
        self._patterns = BoundedCache[None, SparsityPattern](1)

    def solve(self, values: Values) -> GalerkinMean:
        key = tuple(values[name] for name in self._input_names)
        return self._means.get_or_compute(key, lambda: self._integrate_in_time(values))

    @np.errstate(all="ignore")
    def get_resolvents(self, values: Values) -> Sequence[Resolvent]:
        """Return the matrices of implicit Euler steps: a long one, and a short one if many outputs are early."""
        mean = self.solve(values)
        time = self._time_dependence
        span = time.stop - time.start
        output_times = self._output_times.times
        early_horizon = float(np.quantile(output_times, 0.1)) - time.start if len(output_times) else span / 30
        horizons = [_ADJOINT_HORIZON * span, *([early_horizon] if early_horizon < _MAX_EARLY_HORIZON * span else [])]
        dae = self._create_dae(mean.discretisation, values, mean.state)
        resolvents = []
        for horizon in horizons:
            (state,) = mean.compute_states(np.array([time.start + horizon]))
            rate = np.where(dae.is_integrated, state, 0)
            stiffness, mass = dae.compute_jacobian_entries(time.start + horizon, state - dae.offset_state, rate)
            # The unknown of the discretisation is the rate of an integrated variable.
            shifts = np.where(dae.is_integrated[dae.pattern.indices], 1, 1 / horizon)
            matrix = dae.to_sparse_matrix(stiffness + shifts * mass)
            solver = mean.discretisation.factorise_matrix(matrix, _ADJOINT_SOLVE_COUNT)
            resolvents.append(Resolvent(1 / horizon, np.zeros(1, complex), matrix, solver))
        return resolvents

    def find_failure(self, finer: AbstractScheme, values: Values) -> CheckFailure | None:
        trajectory = finer.solve(values).trajectory
        assert trajectory is not None
        return trajectory.failure

    @property
    def _time_dependence(self) -> TimeDependence:
        time = self.discretisation.pde_system.time
        assert time is not None
        return time

    def _create_dae(self, discretisation: Discretisation, values: Values, start_state: Floats) -> GalerkinDae:
        weak_form = discretisation.weak_form
        form = _DAE_FORMS.get_or_compute(weak_form, lambda: WeakDaeForm(weak_form))
        pattern = self._patterns.get_or_compute(None, lambda: SparsityPattern(self.discretisation))
        return GalerkinDae(form, discretisation, pattern, values, start_state)

    @np.errstate(all="ignore")
    def _integrate_in_time(self, values: Values) -> GalerkinMean:
        time = self._time_dependence
        discretisation = self.discretisation.move_to(values)
        if time.initial_values:
            start_state = _interpolate_initial_conditions(discretisation, values)
        else:
            start_state = _solve_steady_state(
                self.discretisation, time.build_steady_inputs(values, time.steady_state_time)
            )
        dae = self._create_dae(discretisation, values, start_state)
        dae.require_finite(start_state, time.start)
        tolerance = tighten_tolerance(_STEP_TOLERANCE_FRACTION * self.tolerance, len(self._output_times.times))
        dae, trajectory = integrate_by_steps(dae, time.breakpoint_finder(values), tolerance)
        _differentiate_integrals(trajectory, dae)
        state = dae.offset_state
        if time.initial_values is None:
            # At the initial time, before any jump of the forcing, the mean is its `state`.
            trajectory.states -= start_state - state
            state = start_state
        return GalerkinMean(discretisation, values, state, trajectory, step_tolerance=tolerance)


def _interpolate_initial_conditions(discretisation: Discretisation, values: Values) -> Floats:
    """Variables without an initial condition start from a guess."""
    time = discretisation.pde_system.time
    assert time is not None
    assert time.initial_values is not None
    is_given = np.isin(discretisation.state_variables, list(time.initial_values.expressions))
    state = discretisation.project_function(time.build_initial_function(values))
    if is_given.all():
        return state
    return np.where(
        is_given, state, discretisation.project_function(build_initial_guess(discretisation.pde_system, values))
    )


def _solve_steady_state(discretisation: Discretisation, inputs: Values) -> Floats:
    if not discretisation.pde_system.is_linear:
        return find_steady_state(GalerkinEquations(discretisation, inputs)).state
    discretisation = discretisation.move_to(inputs)
    stiffness = discretisation.assemble_matrix(discretisation.weak_form.stiffness, inputs)
    return -discretisation.factorise_matrix(stiffness).solve(
        discretisation.compute_residual(inputs, np.zeros(discretisation.size))
    )


def _differentiate_integrals(trajectory: SteppedTrajectory, dae: GalerkinDae) -> None:
    """Replace the time integral of each variable of index 2 by the variable, whose rate comes from differences."""
    if not dae.is_integrated.any():
        return
    samples = trajectory.rates[:, dae.is_integrated]
    rates = np.zeros(samples.shape)
    jumps = np.flatnonzero(np.diff(trajectory.times) == 0) + 1
    for rows in np.split(np.arange(len(samples)), jumps):
        if len(rows) > 1:
            rates[rows] = np.gradient(
                samples[rows], trajectory.times[rows], axis=0, edge_order=2 if len(rows) > 2 else 1
            )
    trajectory.states[:, dae.is_integrated] = samples
    trajectory.rates[:, dae.is_integrated] = rates
