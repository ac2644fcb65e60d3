"""The equations of an implicit time step, for one set of parameter values or for a batch of them.

A call of NumPy costs about as much as a thousand of its elements. So the members of a batch share each call: their
states are the rows of one array, and their Jacobians the diagonal blocks of one band matrix.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from probpde.errors import NON_FINITE_HINT, UndefinedError
from probpde.model.formulas.bound_formula import BoundFormula
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME
from probpde.model.pde.time_dependence import SHIFT, STEADY_STATE_INDICATOR
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.caching import BoundedCache
from probpde.numerics.functionals import Functionals
from probpde.solvers.finite_volume.assembly import Assembly, Layout, OutputMap, Selector
from probpde.solvers.finite_volume.discrete_form import DiscreteForm, get_history_name
from probpde.solvers.finite_volume.geometry import Geometry, evaluate_positions
from probpde.solvers.finite_volume.jumps import get_resolution_name, get_spread_name
from probpde.solvers.finite_volume.mesh import IntervalMesh
from probpde.solvers.finite_volume.stencil_algebra import DERIVATIVE, VALUE
from probpde.solvers.finite_volume.storage import AntiderivativeTable, BatchedTables, Integrand
from probpde.solvers.transient.abstract_dae import zero_non_finite
from probpde.solvers.transient.initial_state import build_initial_guess

# Pivoting should prefer the unknown of a boundary condition, whose magnitude is not known.
_BOUNDARY_MAGNITUDE_FACTOR = 1e30

_ASSEMBLIES = BoundedCache[Layout, Assembly](6)


def create_layout(form: DiscreteForm, mesh: IntervalMesh, values: Values) -> Layout:
    """Raise `UndefinedError` if one of the form's `points` is outside the interval."""
    positions = evaluate_positions(mesh, Formula(*form.points), values) if form.points else ()
    midpoints = mesh.nodes[:-1] + np.diff(mesh.nodes) / 2
    return Layout(form, len(mesh), tuple(int(np.abs(midpoints - position).argmin()) for position in positions))


class _OutputBuffer:
    def __init__(self, output_map: OutputMap, batch_shape: tuple[int, ...]) -> None:
        self._matrix = output_map.repeat_matrix(math.prod(batch_shape))
        self._buffer = np.empty((*batch_shape, output_map.matrix.shape[1]))
        self._packed_shape = *batch_shape, -1
        self._views = [self._buffer[..., output_slice] for output_slice in output_map.slices]

    def pack_outputs(self, outputs: Sequence[Any]) -> Floats:
        """Return what the first of `outputs` add to the packed system."""
        for view, output in zip(self._views, outputs, strict=False):
            view[...] = output
        return (self._matrix @ self._buffer.ravel()).reshape(self._packed_shape)


class StepEquations:
    """States have the shape (members, state size), or (state size,) if there is one member.

    Attributes:
        initial_state: From the initial conditions. A variable without one has its guess.
        selectors: By name, the index of each unknown and each storage in a state.
        snapshot: The first member's mesh in the current time step.
        resolutions: A negligible change of each variable.
        outputs: Those of the formula in the last Newton step.
        packed_system: That of the last Newton step.
        event_inputs: The indicator of the steady state, and the value of each impulse. The caller may change them.
    """

    def __init__(self, layout: Layout, meshes: Sequence[IntervalMesh], members: Sequence[Values]) -> None:
        """Each of `members` has its own mesh, and all have this `layout` and the same unknown functions."""
        self.layout = layout
        self.form = form = layout.form
        self.meshes = meshes
        self.members = members
        self._is_batch = len(members) > 1
        self.assembly = _ASSEMBLIES.get_or_compute(layout, lambda: Assembly(layout))
        self.selectors = {name: self._adapt_selector(selector) for name, selector in layout.selectors.items()}
        self.initial_state = self._stack(
            [self._evaluate_initial_state(*pair) for pair in zip(meshes, members, strict=True)]
        )

        names = form.formula.names
        state_names = [name for name in layout.selectors if name in names and name not in form.storage_names]
        history_names = [name for name in layout.selectors if get_history_name(name) in names]
        self._state_selectors = [self.selectors[name] for name in state_names]
        self._history_selectors = [self.selectors[name] for name in history_names]
        self.event_inputs = [0.0] * (1 + len(form.time.impulse_names))
        self._fixed_inputs = self._bind_fixed_inputs()
        self._jumping_fields = [name for name in form.pde_system.fields if get_spread_name(name) in names]
        self._step_inputs: dict[str, Any] = dict.fromkeys(self._list_step_inputs(), 0.0)
        """Those that are the same in all iterations of a time step."""
        self._varying_names = [TIME, SHIFT, STEADY_STATE_INDICATOR, *form.time.impulse_names, *self._step_inputs]
        self._varying_names += [*state_names, *map(get_history_name, history_names)]
        self._evaluate_formula = self.bind_formula(form.formula, len(form.artificial_outputs))
        self._stages = [_OutputBuffer(item, self.initial_state.shape[:-1]) for item in self.assembly.output_maps]
        self._storage_selectors = [
            (self.selectors[name], [self.selectors[column] for column in columns])
            for name, columns in zip(form.storage_names, form.storage_columns, strict=True)
        ]
        self.snapshot = meshes[0].get_snapshot(form.time.start)
        self.resolutions: dict[str, float] = {}
        self.outputs: list[Any] = []
        self.packed_system = np.empty(0)
        self._pivot_scales = self.assembly.band_solver.prepare_scales(np.ones(layout.size))

    def bind_formula(self, formula: Formula, deferred_count: int = 0) -> BoundFormula:
        """Return `formula` as a function of the inputs from `list_inputs`."""
        return formula.bind_inputs(self._fixed_inputs, self._varying_names, deferred_count)

    def list_inputs(self, time: float, shift: float, state: Floats, history: Floats) -> list[Any]:
        return [
            np.float64(time),
            shift,
            *self.event_inputs,
            *self._step_inputs.values(),
            *[state[selector] for selector in self._state_selectors],
            *[history[selector] for selector in self._history_selectors],
        ]

    def begin_step(self, times: Sequence[float], states: Sequence[Floats], guess: Floats, history: Floats) -> Floats:
        """Prepare a time step, and return the history that it must use.

        Args:
            times: The end of the step, followed by those of the earlier steps that its formula uses, latest first.
            states: All the earlier states.
            guess: The predicted state. On a moving mesh its positions are overwritten.
            history: That of a stationary mesh.
        """
        for name in self._jumping_fields:
            differences = (
                np.abs(np.diff(guess[self.selectors[name]])) * self.snapshot.is_regular[: len(self.snapshot) - 1]
            )
            spreads = np.zeros((*differences.shape[:-1], len(self.snapshot)))
            spreads[..., 1:] = differences / 2
            spreads[..., :-1] += differences / 2
            self._step_inputs[get_spread_name(name)] = spreads
        return history

    def accept_step(self) -> None:
        """Make the step that was begun last one of the earlier steps."""

    def set_scales(self, variable_magnitudes: Floats, tolerance: float) -> None:
        """Set the typical magnitude of each field and scalar, and the relative error that is negligible."""
        variables = self.form.pde_system.variables
        self.resolutions = dict(zip(variables, (tolerance * variable_magnitudes).tolist(), strict=False))
        for name in self._jumping_fields:
            self._step_inputs[get_resolution_name(name)] = self.resolutions[name]
        if len(variables) == 1:
            return
        magnitudes = np.full(self.layout.size, _BOUNDARY_MAGNITUDE_FACTOR * variable_magnitudes.max())
        for name, magnitude in zip(variables, variable_magnitudes, strict=False):
            magnitudes[self.layout.selectors[name]] = magnitude
        self._pivot_scales = self.assembly.band_solver.prepare_scales(magnitudes)

    def update_storages(self, time: float, state: Floats) -> None:
        """Set the storages in `state` to those of its variables."""
        inputs = {name: state[self.selectors[name]] for name in self.form.pde_system.variables}
        storages = self.form.storage_formula.evaluate_outputs({**self._fixed_inputs, **inputs, TIME: time})
        for name, storage in zip(self.form.storage_names, storages, strict=True):
            state[self.selectors[name]] = storage

    def compute_newton_step(self, time: float, shift: float, state: Floats, history: Floats) -> Floats:
        """Return Newton's step from `state`, after setting the storages in `state` to those of its variables.

        Each storage takes the step of its linearisation. The discrete balances then hold to rounding after any number
        of iterations, and the next time step makes up what the variables lack.
        """
        outputs = self._evaluate_formula(*self.list_inputs(time, shift, state, history))
        self.outputs = outputs
        self.packed_system = self._pack_system(outputs)
        step = self.assembly.band_solver.solve_packed(self.packed_system, self._pivot_scales)
        if not math.isfinite(np.vdot(step, step)):
            # A derivative may be undefined where its function is not. An iteration needs only an approximation.
            for index, output in enumerate(self.form.outputs):
                if output.column:
                    outputs[index] = zero_non_finite(outputs[index])
            packed = self._pack_system(outputs)
            packed[..., self.layout.size :] = zero_non_finite(packed[..., self.layout.size :])
            step = self.assembly.band_solver.solve_packed(packed, self._pivot_scales)
        if step.shape == state.shape:
            return step
        full_step = np.zeros(state.shape)
        full_step[..., : self.layout.size] = step
        remaining_outputs = iter(outputs[len(self.form.outputs) :])
        for selector, column_selectors in self._storage_selectors:
            state[selector] = next(remaining_outputs)
            changes = [next(remaining_outputs) * step[column_selector] for column_selector in column_selectors]
            full_step[selector] = sum(changes[1:], changes[0])
        return full_step

    def assemble_system(self, time: float, shift: float, state: Floats, history: Floats) -> Floats:
        """Return the packed system of the `assembly`'s band solver."""
        return self._pack_system(self._evaluate_formula(*self.list_inputs(time, shift, state, history)))

    def require_finite(self, time: float, state: Floats) -> None:
        """Raise `UndefinedError` with the location, if the residual of the first member is not finite."""
        is_finite = np.isfinite(np.atleast_2d(self.assemble_system(time, 1.0, state, state))[0, : self.layout.size])
        if is_finite.all():
            return
        mesh = self.snapshot
        node = np.clip(is_finite.argmin() // len(self.form.pde_system.fields) - 1, 0, len(mesh) - 1)
        location = mesh.domain.format_point(mesh.knots[[node]])
        raise UndefinedError(
            f"an equation or condition has no finite value near {location}, {TIME} = {time:.10g}; {NON_FINITE_HINT}"
        )

    def _list_step_inputs(self) -> list[str]:
        return [get_name(name) for name in self._jumping_fields for get_name in (get_spread_name, get_resolution_name)]

    def _pack_system(self, outputs: Sequence[Any]) -> Floats:
        packed = self._stages[0].pack_outputs(outputs)
        for excess in outputs[self.form.excess_start :]:
            if excess.max() > 0:
                packed += self._stages[1].pack_outputs(self._evaluate_formula.evaluate_stage(1))
                break
        return packed

    def _adapt_selector(self, selector: Selector) -> Any:
        """In a batch, a single entry keeps its axis, so that it broadcasts like a parameter."""
        if not self._is_batch:
            return selector
        return ..., slice(selector, selector + 1 or None) if isinstance(selector, int) else selector

    def _stack(self, arrays: Sequence[Floats]) -> Floats:
        return np.stack(arrays) if self._is_batch else arrays[0]

    def _evaluate_initial_state(self, mesh: IntervalMesh, values: Values) -> Floats:
        pde_system = self.form.pde_system
        initial_values = self.form.time.initial_values
        state = np.zeros(self.layout.state_size)
        mesh = mesh.get_snapshot(self.form.time.start)
        for index, name in enumerate(pde_system.variables):
            if initial_values and index in initial_values.expressions:
                function = initial_values.bind_values(values)
            else:
                function = build_initial_guess(pde_system, values)
            samples = function(Functionals.from_points(mesh.inner_nodes[:, None], index))
            if not np.isfinite(samples).all():
                location = mesh.domain.format_point(mesh.knots[[np.isfinite(samples).argmin()]])
                raise UndefinedError(f"the initial values are not finite at {location}; {NON_FINITE_HINT}")
            state[self.layout.selectors[name]] = samples if name in pde_system.fields else samples[0]
        return state

    def _bind_fixed_inputs(self) -> dict[str, Any]:
        form = self.form
        first = self.members[0]
        inputs: dict[str, Any] = dict(first)
        for name in form.formula.names & first.keys():
            if any(values[name] != first[name] for values in self.members):
                inputs[name] = np.array([[values[name]] for values in self.members])
        geometry_count = len(self.members) if form.mesh_parameters else 1
        geometries = []
        for mesh, values in zip(self.meshes[:geometry_count], self.members, strict=False):
            geometry = Geometry(form, mesh, values)
            geometries.append(geometry.fixed_inputs | geometry.bind_mesh(mesh.get_snapshot(form.time.start))[0])
        for name, array in geometries[0].items():
            inputs[name] = np.stack([item[name] for item in geometries]) if geometry_count > 1 else array
        for name, selector in self.layout.locations.items():
            inputs[name] = operator.itemgetter(self._adapt_selector(selector))
        for boundary, position in zip(form.boundaries, self.meshes[0].knots[[0, -1]], strict=False):
            inputs[boundary.position_name] = position
        inputs |= {integrand.name: self._create_table(integrand) for integrand in form.storage_terms.integrands}
        return inputs | {VALUE: operator.itemgetter(0), DERIVATIVE: operator.itemgetter(1)}

    def _create_table(self, integrand: Integrand) -> AntiderivativeTable | BatchedTables:
        arguments = self.initial_state[self.selectors[integrand.field_name]]
        if not (self._is_batch and integrand.parameter_names):
            return AntiderivativeTable(integrand, self.members[0], arguments)
        pairs = zip(self.members, arguments, strict=True)
        return BatchedTables([AntiderivativeTable(integrand, values, row) for values, row in pairs])
