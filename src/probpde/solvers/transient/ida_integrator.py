"""One run of SUNDIALS' IDA over the whole time span.

IDA restarts after every jump and impulse, and must stop at every other breakpoint, so it cannot step over a pulse.
Its time is the fraction of the span since the last restart, so that very short first steps are not lost in rounding.
Its rows and unknowns are permuted to reduce the bandwidth.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from probpde.errors import SolveError
from probpde.model.pde.time_events import TimeBreakpoints
from probpde.numerics.arrays import Floats, Mask
from probpde.numerics.step_budget import record_step
from probpde.solvers.transient.abstract_dae import AbstractDae
from probpde.solvers.transient.constraints import ConstraintSolver, find_consistent_state
from probpde.solvers.transient.failures import IntegrationError, create_integration_error
from probpde.solvers.transient.output_filter import suppress_thread_output
from probpde.solvers.transient.trajectory import SteppedTrajectory

# A run may take this many time steps, plus some for each breakpoint, provided that the stored states fit.
_MAX_STEP_COUNT = 20_000
_MAX_STEPS_PER_BREAKPOINT = 150
_MAX_STORED_ENTRIES = 60_000_000
# A solution that blows up makes the steps ever shorter. The run has stalled if this many steps together advance by
# less than this fraction of the time since the last breakpoint.
_STALL_WINDOW = 300
_MIN_WINDOW_PROGRESS = 1e-6
_MAX_JACOBIAN_REUSES = 4
# The preconditioner is kept while the ratio of its shift to IDA's current shift is within these limits.
_MIN_SHIFT_RATIO = 1 / 3
_MAX_SHIFT_RATIO = 6
# A tolerance that follows a variable's magnitude is reset when that magnitude has changed by this factor.
_RESCALING_FACTOR = 10.0
# Squares of smaller magnitudes underflow in IDA's norms.
_MIN_SCALE = 1e-120
# Limits for the banded solver, since IDA takes a banded Jacobian as a full square. Beyond them it uses GMRES.
_MAX_BANDED_SIZE = 2500
_MAX_BANDWIDTH = 120
_KRYLOV_DIMENSION = 15


class IdaIntegrator:
    """Single use: construct it, then call `integrate` once."""

    def __init__(
        self,
        dae: AbstractDae,
        breakpoints: TimeBreakpoints,
        tolerance: float,
        scales: Floats,
        max_step: float,
        is_relative: Mask | None = None,
    ) -> None:
        """Configure IDA.

        Args:
            dae: The equations.
            breakpoints: The times at which to stop or restart.
            tolerance: The relative tolerance.
            scales: Shape (variables + 1,): each variable's absolute tolerance is `tolerance` times its scale.
            max_step: The longest time step, as a fraction of the span.
            is_relative: Shape (variables,): the variables whose scale follows their current magnitude.
        """
        self._dae = dae
        self._breakpoints = breakpoints
        self._tolerance = tolerance
        self._is_relative = is_relative
        self._span = float(breakpoints.edges[-1] - breakpoints.edges[0])
        self._restart_time = 0.0
        self._min_time = 0.0
        self._max_time = 0.0

        pattern = dae.pattern
        self._row_permutation, self._column_permutation = dae.get_band_ordering()
        self._entry_rows = np.repeat(self._row_permutation, np.diff(pattern.indptr))
        self._entry_columns = self._column_permutation[pattern.indices]
        self._row_scale = np.ones(dae.size)
        self._compute_residual = dae.compute_residual
        self._options = self._choose_linear_solver() | {"rtol": tolerance, "max_step": max_step}
        self._set_scales(scales)

        self._stiffness_entries: Floats = np.empty(0)
        self._mass_entries: Floats = np.empty(0)
        self._last_jacobian_time = np.inf
        self._jacobian_use_count = 0
        self._preconditioner: Callable[[Floats], Floats] | None = None
        self._preconditioner_shift = 0.0

        self._times: list[float] = []
        self._states: list[Floats] = []
        self._rates: list[Floats] = []
        self._scale_history: list[Floats] = []

    def integrate(self) -> SteppedTrajectory:
        """Return the trajectory, or raise `IntegrationError` with the part that was computed."""
        breakpoints = self._breakpoints
        edges = breakpoints.edges
        time_dependence = self._dae.pde_system.time
        assert time_dependence is not None
        previous_state = None
        max_step_count = min(
            _MAX_STEP_COUNT + _MAX_STEPS_PER_BREAKPOINT * len(edges), _MAX_STORED_ENTRIES // self._dae.size
        )
        restart_times = np.r_[edges[0], breakpoints.jumps, edges[-1]].tolist()
        for start, stop in itertools.pairwise(restart_times):
            self._min_time, self._max_time = time_dependence.shrink_segment(start, stop)
            self._restart_time = start
            has_impulse = (breakpoints.impulses == start).any()
            strengths = self._dae.compute_impulse_strengths(breakpoints, start) if has_impulse else None
            state, constraints = find_consistent_state(self._dae, self._min_time, previous_state, strengths)
            self._restart_at(state, constraints)
            with suppress_thread_output():
                for edge in edges[(edges > start) & (edges <= stop)].tolist():
                    self._advance_to(edge, max_step_count)
            previous_state = self._states[-1][self._column_permutation]
        trajectory = self._build_trajectory()
        if not np.isfinite(trajectory.states).all():
            raise SolveError("the solution has no finite value")
        return trajectory

    def _choose_linear_solver(self) -> dict[str, Any]:
        from sksundae.ida import IDAPrecond

        lower_bandwidth = int(np.max(self._entry_rows - self._entry_columns, initial=0))
        upper_bandwidth = int(np.max(self._entry_columns - self._entry_rows, initial=0))
        if self._dae.size <= _MAX_BANDED_SIZE and lower_bandwidth + upper_bandwidth <= _MAX_BANDWIDTH:
            return {
                "linsolver": "band",
                "lband": lower_bandwidth,
                "uband": upper_bandwidth,
                "jacfn": self._fill_jacobian,
            }
        preconditioner = IDAPrecond(self._update_preconditioner, self._apply_preconditioner)
        return {"linsolver": "gmres", "precond": preconditioner, "krylov_dim": _KRYLOV_DIMENSION}

    def _build_trajectory(self) -> SteppedTrajectory:
        states = np.array(self._states)[:, self._column_permutation]
        rates = np.array(self._rates)[:, self._column_permutation] / self._span
        return SteppedTrajectory(np.array(self._times), states, rates, self._tolerance, np.array(self._scale_history))

    def _set_scales(self, scales: Floats) -> None:
        """IDA's absolute tolerances are fixed, so this creates a new instance, which must then be initialised."""
        from sksundae.ida import IDA

        dae = self._dae
        absolute_tolerances = np.empty(dae.size)
        absolute_tolerances[self._column_permutation] = (
            self._tolerance * scales[dae.state_variables] * dae.compute_tolerance_factors()
        )
        self._scales = scales
        self._ida = IDA(self._fill_residual, atol=absolute_tolerances, **self._options)

    def _update_scales(self, ida_state: Floats) -> bool:
        """Make the relative variables' tolerances follow `ida_state`. Return whether they changed."""
        if self._is_relative is None:
            return False
        magnitudes = self._dae.compute_variable_maxima(ida_state[self._column_permutation])
        is_updated = np.r_[self._is_relative, False] & (magnitudes > 0)
        scales = np.where(is_updated, np.maximum(magnitudes, _MIN_SCALE), self._scales)
        if np.abs(np.log(scales / self._scales)).max() < np.log(_RESCALING_FACTOR):
            return False
        self._set_scales(scales)
        self._invalidate_jacobian()
        return True

    def _invalidate_jacobian(self) -> None:
        self._last_jacobian_time = np.inf
        self._jacobian_use_count = 0

    def _restart_at(self, state: Floats, constraints: ConstraintSolver) -> None:
        """Initialise IDA with a consistent `state`, and with the rate that the differentiated constraints give."""
        edges = self._breakpoints.edges
        first_interval = float(edges[edges > self._restart_time][0] - self._restart_time)
        difference_step = min(1e-7 * self._span, first_interval / 100)
        zero_rate = np.zeros(len(state))
        residual = self._compute_residual(self._min_time, state, zero_rate)
        later_residual = self._compute_residual(self._min_time + difference_step, state, zero_rate)
        rhs = np.where(constraints.is_differential, residual, (later_residual - residual) / difference_step)
        ida_state = np.empty(len(state))
        ida_state[self._column_permutation] = state
        ida_rate = np.empty(len(state))
        ida_rate[self._column_permutation] = -constraints.solve(rhs) * self._span
        if self._options["linsolver"] == "band":
            # With GMRES the preconditioner scales the rows, and an unscaled matrix keeps any symmetry.
            self._row_scale = 1 / self._dae.compute_row_maxima(constraints.build_shifted_matrix(1e3 / self._span).data)
        self._invalidate_jacobian()
        self._update_scales(ida_state)
        self._ida.init_step(0.0, ida_state, ida_rate)
        self._record_step(self._restart_time, ida_state, ida_rate)

    def _advance_to(self, stop: float, max_step_count: int) -> None:
        times = self._times
        ida_stop = (stop - self._restart_time) / self._span
        first_index = len(times) - 1
        while times[-1] < stop:
            record_step()
            step = self._ida.step(ida_stop, method="onestep", tstop=ida_stop)
            window_progress = times[-1] - times[max(first_index, len(times) - _STALL_WINDOW)]
            if not step.success or window_progress < _MIN_WINDOW_PROGRESS * (times[-1] - times[first_index]):
                raise self._create_error()
            if len(times) > max_step_count:
                raise self._create_error(max_step_count)
            if step.t >= ida_stop:
                time = stop
            else:
                time = min(self._restart_time + step.t * self._span, np.nextafter(stop, -np.inf))
            self._record_step(time, step.y, step.yp)
            if self._update_scales(step.y):
                self._ida.init_step(step.t, step.y, step.yp)

    def _create_error(self, max_step_count: int | None = None) -> IntegrationError:
        trajectory = self._build_trajectory() if len(self._times) > 1 else None
        return create_integration_error(self._dae, trajectory, self._restart_time, max_step_count)

    def _record_step(self, time: float, ida_state: Floats, ida_rate: Floats) -> None:
        self._times.append(time)
        self._states.append(ida_state)
        self._rates.append(ida_rate)
        self._scale_history.append(self._scales)

    def _from_ida(self, ida_time: float, ida_state: Floats, ida_rate: Floats) -> tuple[float, Floats, Floats]:
        """Return the time, state and rate in the DAE's units and order."""
        time = min(max(self._restart_time + ida_time * self._span, self._min_time), self._max_time)
        return time, ida_state[self._column_permutation], ida_rate[self._column_permutation] / self._span

    def _compute_jacobian_entries(self, ida_time: float, ida_state: Floats, ida_rate: Floats, shift: float) -> Floats:
        """Return the stored entries of ∂F/∂y + shift·M.

        IDA asks whenever its step size changes. The two matrices are recomputed only occasionally, or after a
        rejected step.
        """
        if ida_time <= self._last_jacobian_time or self._jacobian_use_count >= _MAX_JACOBIAN_REUSES:
            stiffness, mass = self._dae.compute_jacobian_entries(*self._from_ida(ida_time, ida_state, ida_rate))
            entry_scales = np.repeat(self._row_scale, np.diff(self._dae.pattern.indptr))
            self._stiffness_entries = stiffness * entry_scales
            self._mass_entries = mass * entry_scales
            self._jacobian_use_count = 0
        self._last_jacobian_time = ida_time
        self._jacobian_use_count += 1
        return self._stiffness_entries + shift / self._span * self._mass_entries

    # IDA's callbacks. scikit-sundae prescribes their signatures, and they write into their output arguments.

    def _fill_residual(self, ida_time: float, ida_state: Floats, ida_rate: Floats, output: Floats) -> None:
        residual = self._compute_residual(*self._from_ida(ida_time, ida_state, ida_rate))
        output[self._row_permutation] = residual * self._row_scale

    def _fill_jacobian(
        self, ida_time: float, ida_state: Floats, ida_rate: Floats, residual: Floats, shift: float, output: Floats
    ) -> None:
        entries = self._compute_jacobian_entries(ida_time, ida_state, ida_rate, shift)
        output[self._entry_rows, self._entry_columns] = entries

    def _update_preconditioner(
        self, ida_time: float, ida_state: Floats, ida_rate: Floats, residual: Floats, shift: float
    ) -> None:
        """GMRES compensates for outdated factors, at far less cost than a new factorisation."""
        is_reusable = (
            self._preconditioner is not None
            and _MIN_SHIFT_RATIO < self._preconditioner_shift / shift < _MAX_SHIFT_RATIO
            and ida_time > self._last_jacobian_time
        )
        self._last_jacobian_time = ida_time
        self._jacobian_use_count = _MAX_JACOBIAN_REUSES
        if is_reusable:
            return
        # If the state has no finite Jacobian the old factors stay, and IDA finds that it must reduce its step.
        with contextlib.suppress(SolveError):
            entries = self._compute_jacobian_entries(ida_time, ida_state, ida_rate, shift / 1.5)
            self._preconditioner = self._dae.build_preconditioner(self._dae.to_sparse_matrix(entries))
            self._preconditioner_shift = shift

    def _apply_preconditioner(
        self,
        ida_time: float,
        ida_state: Floats,
        ida_rate: Floats,
        residual: Floats,
        rhs: Floats,
        output: Floats,
        shift: float,
        tolerance: float,
    ) -> None:
        rhs = rhs[self._row_permutation]
        output[self._column_permutation] = self._preconditioner(rhs) if self._preconditioner else rhs
