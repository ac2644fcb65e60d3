"""The transient local engine. One set of nodes serves the whole span, refined for the error at all times."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import ClassVar, Self

import numpy as np

from probpde.errors import CheckFailure
from probpde.linalg.sparse_lu import RowScaledLu
from probpde.model.pde.time_dependence import TimeDependence
from probpde.numerics.arrays import Floats, Mask, Values
from probpde.numerics.caching import BoundedCache
from probpde.solvers.collocation.equations import CollocationEquations
from probpde.solvers.local_engine.adaptivity import AbstractTreeEngine
from probpde.solvers.local_engine.cell_tree import CellTree
from probpde.solvers.local_engine.error_indicator import AdjointErrorIndicator
from probpde.solvers.local_engine.system import Factorisation, LocalSystem
from probpde.solvers.protocols import UNRESOLVED_FEATURE, FinerSolve
from probpde.solvers.transient.dae import Dae
from probpde.solvers.transient.failures import RETRY_GROWTH, refine_until_integrable
from probpde.solvers.transient.initial_state import evaluate_initial_conditions, solve_steady_initial_state
from probpde.solvers.transient.krylov_reduction import integrate_linear
from probpde.solvers.transient.output_times import OutputTimes
from probpde.solvers.transient.posterior import TransientField
from probpde.solvers.transient.radau_integrator import has_undamped_waves
from probpde.solvers.transient.semidiscretisation import Semidiscretisation
from probpde.solvers.transient.shocks import MAX_GRADIENT_RATIO, SHOCK, can_form_shocks
from probpde.solvers.transient.time_stepping import MIN_TOLERANCE, integrate_by_steps, tighten_tolerance
from probpde.solvers.transient.trajectory import AbstractTrajectory

# The integrator's tolerance on the coarsest level. Each level divides it by a factor that depends on the dimension,
# so that the comparison of levels sees the error of the time steps too.
_INITIAL_TOLERANCE = 1e-4
_TOLERANCE_REDUCTIONS = {1: 4.0, 2: 2.5, 3: 2.0}
_ADJOINT_RHS_COUNT = 6
_MAX_HYPERVISCOSITY_EXCESS = 2.0
# The weight of the interpolation error in the refinement indicator. The truncation error has the rest.
_INTERPOLATION_ERROR_WEIGHT = 0.35
# A cell is not split once the span is this many times its time scale. The matrix exponential fails at about 1e17.
_MAX_STIFFNESS_RATIO = 1e13


class TransientSolver(AbstractTreeEngine):
    """The method of lines. Its `PdeSystem` is the problem in space."""

    initial_cell_counts: ClassVar[Mapping[int, int]] = {1: 24, 2: 130, 3: 340}
    max_point_counts: ClassVar[Mapping[int, int]] = {1: 4_000, 2: 15_000, 3: 5_000}
    _sd_floor_fraction = None
    _hyperviscosity_factor = 1.0
    """Corrects the estimate from the initial state. It is fixed for a level, to keep solutions smooth in the values."""

    @property
    def relative_noise(self) -> float:
        return self._tolerance

    def build_discrete_equations(self, values: Values) -> CollocationEquations:
        return self._build_steady_problem(self._get_system(values), values)

    def solve(self, values: Values) -> TransientField:
        return self._get_integrable_solver(values)._solve_on_own_nodes(values)

    def run_finer_solve(self, values: Values) -> FinerSolve:
        solver = self._get_integrable_solver(values)
        return super().run_finer_solve(values) if solver is self else solver.run_finer_solve(values)

    def create_finer_solver(self, values: Values) -> Self | None:
        solver = self._get_integrable_solver(values)
        return super().create_finer_solver(values) if solver is self else solver.create_finer_solver(values)

    def sample_probe_points(self) -> tuple[Floats, Floats]:
        points, weights = super().sample_probe_points()
        return self._outputs.add_probe_times(points), weights

    @property
    def _time_dependence(self) -> TimeDependence:
        assert self.pde_system.time is not None
        return self.pde_system.time

    @property
    def _span(self) -> float:
        return self._time_dependence.stop - self._time_dependence.start

    @property
    def _input_names(self) -> tuple[str, ...]:
        """The parameters and unknown functions that the solution depends on."""
        return *self.pde_system.solution_parameters, *self.pde_system.solution_functions

    @cached_property
    def _discretisation(self) -> Semidiscretisation:
        return Semidiscretisation(self._system, self.values)

    @property
    def _tolerance(self) -> float:
        reduction = _TOLERANCE_REDUCTIONS[self.tree.dimension] ** self.level
        return max(_INITIAL_TOLERANCE / reduction, MIN_TOLERANCE)

    @cached_property
    def _outputs(self) -> OutputTimes:
        return OutputTimes(self.pde_system, self.values, for_inference=self.for_inference)

    @cached_property
    def _integrable_solvers(self) -> BoundedCache[object, Self]:
        return BoundedCache(1)

    def _get_next_level(self, values: Values) -> Self:
        if self._next_level is None and (solver := self._get_integrable_solver(values)) is not self:
            return solver._get_next_level(values)
        return super()._get_next_level(values)

    def _create_child(self, tree: CellTree, values: Values) -> Self:
        """Where a scalar throttles a speed, as supersaturation does growth, the initial state far overestimates it."""
        child = super()._create_child(tree, values)
        child._hyperviscosity_factor = self._hyperviscosity_factor
        inputs = {name: values[name] for name in self._input_names}
        if not self.pde_system.is_linear and self._last_solve is not None and self._last_solve[0] == inputs:
            excess = self._solve_on_own_nodes(values).estimate_hyperviscosity_excess()
            child._hyperviscosity_factor /= excess if excess > _MAX_HYPERVISCOSITY_EXCESS else 1
        return child

    def _get_integrable_solver(self, values: Values) -> Self:
        """Return this solver, or a uniform refinement if the integration fails on its nodes."""

        def refine(solver: Self) -> Self:
            tree = solver.tree
            while len(tree) < RETRY_GROWTH * len(solver.tree):
                tree = tree.split_cells(np.arange(len(tree)))
            return solver._create_child(tree, values)

        return self._integrable_solvers.get_or_compute(
            tuple(values[name] for name in self._input_names),
            lambda: refine_until_integrable(self, lambda solver: solver._solve_on_own_nodes(values), refine),
        )

    def _solve_on_own_nodes(self, values: Values) -> TransientField:
        inputs = {name: values[name] for name in self._input_names}
        if self._last_solve is None or self._last_solve[0] != inputs:
            with np.errstate(all="ignore"):
                self._last_solve = inputs, self._integrate_in_time(values)
        field = self._last_solve[1]
        assert isinstance(field, TransientField)
        return field

    def _integrate_in_time(self, values: Values) -> TransientField:
        time_dependence = self._time_dependence
        system = self._get_system(values)
        if system is self._system and not self._may_change_sources(values):
            discretisation = self._discretisation
        else:
            discretisation = Semidiscretisation(system, values)
        breakpoints = time_dependence.breakpoint_finder(values)
        if time_dependence.initial_values:
            initial = evaluate_initial_conditions(discretisation, values)
        else:
            initial = solve_steady_initial_state(discretisation, self._build_steady_problem(system, values))
        dae = Dae(discretisation, values, initial)
        fractions = np.array([0.5] if dae.is_linear_time_invariant else [0.01, 0.13, 0.38, 0.71, 0.96])
        dae.set_hyperviscosity(
            time_dependence.start + fractions * self._span, initial.state, self._hyperviscosity_factor
        )
        trajectory: AbstractTrajectory | None = None
        if dae.is_linear_time_invariant:
            early_times = self._outputs.select_earliest_times(breakpoints)
            trajectory = integrate_linear(dae, breakpoints, self._tolerance, early_times)
        if trajectory is None:
            tolerance = tighten_tolerance(self._tolerance, len(self._outputs.times))
            dae, trajectory = integrate_by_steps(dae, breakpoints, tolerance)
        earliest_time = float(self._outputs.times.min(initial=time_dependence.stop))
        return TransientField(dae, breakpoints, trajectory, earliest_time)

    def _may_change_sources(self, values: Values) -> bool:
        """A point source's singular part may depend on any input, and it is built into the semidiscretisation."""
        return bool(self.pde_system.point_sources) and any(
            values[name] != self.values[name] for name in self._input_names
        )

    def _build_steady_problem(self, system: LocalSystem, values: Values) -> CollocationEquations:
        """Return the problem just before the initial time, with all time derivatives zero."""
        inputs = self._time_dependence.build_steady_inputs(values, self._time_dependence.steady_state_time)
        return CollocationEquations(system.collocation, inputs, partial(Factorisation, system), 1.0)

    def _find_failure(self, finer_solver: Self, values: Values) -> CheckFailure | None:
        field = self.solve(values)
        finer_field = finer_solver.solve(values)
        if can_form_shocks(self.pde_system):
            max_gradient = MAX_GRADIENT_RATIO * _compute_max_gradient(field)
            if _compute_max_gradient(finer_field) > max_gradient:
                return SHOCK
        if self._is_feature_unresolved(finer_solver):
            return UNRESOLVED_FEATURE
        return finer_field.trajectory.failure

    def _choose_pass_count(self) -> int:
        if not self.pde_system.is_linear and has_undamped_waves(self.pde_system):
            return 1  # Each solve is expensive, and the error of a wave is spread along its path.
        if self.tree.dimension == 1:
            return 4 if self._system.operator.unknown_count < 250 else 2
        if self.tree.dimension == 2:
            return 3 if len(self.points) < 700 else 2
        return 1

    def _needs_new_nodes(self, changed_parameters: set[str]) -> bool:
        return bool(changed_parameters & self.pde_system.feature_parameters)

    def _estimate_cell_errors(self, values: Values) -> tuple[LocalSystem, Floats]:
        """Combine the adjoint indicator of the truncation error with an indicator of the interpolation error.

        The adjoint is that of one implicit Euler step. Its length, the *horizon*, is a third of the span; if many
        outputs are early, there is a second, short one.
        """
        field = self.solve(values)
        discretisation = field.discretisation
        indicator = self._build_error_indicator(field, values)
        start = self._time_dependence.start
        output_times = self._outputs.times
        early_horizon = float(np.quantile(output_times, 0.1)) - start if len(output_times) else self._span
        horizons = [(self._span / 3, field.middle_step)]
        if early_horizon < self._span / 20:
            horizons.append((early_horizon, field.early_step_count - 1))
        truncation_fractions = []
        for horizon, step in horizons:
            stiffness, mass = field.compute_jacobians(step)
            factors = discretisation.factorise_matrix(discretisation.assemble_matrix(stiffness + mass / horizon))
            step_weights = np.diff(field.step_times)
            if horizon == early_horizon:
                step_weights *= np.exp((start - field.step_times[:-1]) / horizon)
            solve_adjoint = partial(_solve_padded_adjoint, factors, discretisation.size)
            row_sd = step_weights @ field.truncation_sd
            truncation_fractions.append(indicator.compute_error_fractions(solve_adjoint, row_sd))
        fractions = (1 - _INTERPOLATION_ERROR_WEIGHT) * np.mean(truncation_fractions, axis=0)
        fractions += _INTERPOLATION_ERROR_WEIGHT * self._estimate_interpolation_errors(field)
        return discretisation.system, fractions * ~_is_too_stiff(field, stiffness, mass)

    def _build_error_indicator(self, field: TransientField, values: Values) -> AdjointErrorIndicator:
        pde_system = self.pde_system
        system = field.discretisation.system
        indicator = AdjointErrorIndicator(system, _ADJOINT_RHS_COUNT)
        indicator.add_fields(pde_system.declared_field_count)
        if pde_system.scalars:
            scalar_sd = field.step_states[:, system.dense_border[1]].std(axis=0)
            indicator.add_scalars(1 / np.where(scalar_sd > 0, scalar_sd, np.inf))
        if self.for_inference:
            for observation in pde_system.observations:
                _, functionals = observation.evaluate(values, field.evaluate_mean)
                _, spatial_parts = self._time_dependence.split_by_time_derivative(functionals)
                for part in spatial_parts.values():
                    sensors, sensor_indices = part.find_unique_rows()
                    indicator.add_functionals(sensors, np.sqrt(np.bincount(sensor_indices)))
        return indicator

    def _estimate_interpolation_errors(self, field: TransientField) -> Floats:
        """Return each cell's fraction of the error between nodes, from leave-one-out residuals."""
        discretisation = field.discretisation
        system = discretisation.system
        field_count = self.pde_system.declared_field_count
        if len(self._outputs.times):
            times = np.quantile(self._outputs.times, np.linspace(0, 1, 12))
            time_weights = np.ones(len(times))
        else:
            times = self._outputs.skip_initial_layers(field.step_times[1:])
            time_weights = np.diff(field.step_times)
        states = field.trajectory.compute_states(times)[:, : system.operator.unknown_count]
        fractions = np.zeros(len(system.tree))
        for field_index in range(field_count):
            matrix = discretisation.build_leave_one_out_matrix(field_index)[discretisation.interior_indices[0]]
            residuals = matrix @ states.T
            squared_errors = np.bincount(system.nodes.cell_indices, residuals**2 @ time_weights, len(system.tree))
            errors = np.sqrt(squared_errors * system.tree.relative_volumes)
            fractions += errors / (errors.sum() + 1e-300) / field_count
        return fractions


def _solve_padded_adjoint(factors: RowScaledLu, size: int, rhs: Floats) -> Floats:
    """Solve with the transpose, after padding `rhs` with zero rows for the source strengths."""
    return factors.solve_transposed(np.pad(rhs, ((0, size - len(rhs)), (0, 0))))


def _is_too_stiff(field: TransientField, stiffness: Floats, mass: Floats) -> Mask:
    """Mark the cells that must not be split further, given the Jacobians' weights.

    At a jump in the forcing, the smallest cell always shows an error, which no measurement sees.
    """
    discretisation = field.discretisation
    row_cell = discretisation.system.row_cell
    row_stiffness = discretisation.compute_row_maxima(discretisation.assemble_matrix(stiffness))[: len(row_cell)]
    row_mass = discretisation.compute_row_maxima(discretisation.assemble_matrix(mass))[: len(row_cell)]
    is_stiff = row_stiffness * np.ptp(field.step_times) > _MAX_STIFFNESS_RATIO * row_mass
    is_stiff &= (row_cell >= 0) & (row_mass > 0)
    return np.isin(np.arange(len(discretisation.system.tree)), row_cell[is_stiff])


def _compute_max_gradient(field: TransientField) -> float:
    """Return the largest first derivative in space, over the last three quarters of the error steps."""
    discretisation = field.discretisation
    terms = discretisation.terms
    states = field.step_states[len(field.step_states) // 4 :]
    term_values = (discretisation.term_matrix @ states.T).reshape(len(terms), discretisation.point_count, -1)
    is_first_derivative = [sum(term.orders) == 1 for term in terms]
    return float(np.abs(term_values[is_first_derivative]).max())
