"""Tests for the faults that a mesh and its bisection would share."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import sympy

from probpde.errors import NON_FINITE_HINT, SolveError, UndefinedError
from probpde.linalg.sparse_lu import Factoriser, RowScaledLu
from probpde.model.formulas.arithmetic import OrderedSum
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME
from probpde.model.formulas.forms import Form, NonlinearFeatures
from probpde.numerics.arrays import Floats
from probpde.numerics.caching import BoundedCache
from probpde.solvers.finite_volume.discrete_form import DiscreteForm
from probpde.solvers.finite_volume.error_norm import StepControl
from probpde.solvers.finite_volume.geometry import bind_sides
from probpde.solvers.finite_volume.posterior import FiniteVolumeMean
from probpde.solvers.finite_volume.step_equations import StepEquations
from probpde.solvers.galerkin.integrals import Slot
from probpde.solvers.transient.abstract_dae import AbstractLinearisedDae, ReactionBlocks, zero_non_finite
from probpde.solvers.transient.growth import HiddenGrowth, detect_hidden_growth
from probpde.solvers.transient.skipped_features import choose_point_stride, find_steps_over_features

# A variable may leave the domain of a formula by this fraction of its scale, or this multiple of the tolerance.
_MAX_UNDERSHOOT_FRACTION = 0.01
_MAX_UNDERSHOOT_TO_TOLERANCE = 100
_MAX_PERTURBED_VARIABLES = 4
_SAMPLED_STEP_COUNT = 24
# The mass matrix is the change of the Jacobian for a step of this fraction of the span.
_MASS_STEP_FRACTION = 1e-9


class _CheckFormulas:
    """Attributes:
    reactions: The derivative of each field's equation in each field, and then in each field's rate.
    features: The narrow features that no storage term integrates.
    equations: The terms as written, without the guards of their arguments.
    diffusivity_roots: They are NaN where a diffusivity is negative.
    """

    def __init__(self, form: DiscreteForm) -> None:
        equations = form.equations
        fields = range(len(form.pde_system.fields))
        self.reactions = Formula(
            *(
                remainder.diff(equations.get_symbol(Slot(field), is_rate=is_rate))
                for is_rate in (False, True)
                for remainder in equations.remainders
                for field in fields
            )
        )
        integrands = [equations.prepare_expression(term.form.expression) for term in form.pde_system.integral_terms]
        terms = [*form.remainders, *integrands]
        candidates = [NonlinearFeatures(Form(term, form.time.derivative_symbols)) for term in terms]
        self.features = [features for features in candidates if features.names and features.field_indices]
        storages = [equations.prepare_expression(storage) for storage in form.time.storage_terms.values()]
        self.equations = Formula(*storages, *form.remainders, *(flux for (flux,) in equations.fluxes))
        self.diffusivity_roots = Formula(
            *(sympy.sqrt(OrderedSum(item)) for item in equations.signed_diffusivities.values())
        )


_FORMULAS = BoundedCache[Hashable, _CheckFormulas](8)


class SolutionChecks(AbstractLinearisedDae):
    """One solution, with the equations that are linearised about it."""

    def __init__(self, mean: FiniteVolumeMean, control: StepControl, tolerance: float) -> None:
        self._mean = mean
        self._control = control
        self._tolerance = tolerance
        self._form = form = mean.layout.form.stationary_form
        self._formulas = _FORMULAS.get_or_compute(form, lambda: _CheckFormulas(form))
        self._variables = form.pde_system.variables
        self.times = mean.trajectory.times
        self.states = mean.trajectory.states[:, : mean.layout.size]
        self.offsets = np.zeros(len(self._variables))
        self.state_variables = np.full(mean.layout.size, len(self._variables))
        for index, name in enumerate(self._variables):
            self.state_variables[mean.layout.selectors[name]] = index

    @np.errstate(all="ignore")
    def detect_growth(self) -> HiddenGrowth | None:
        return detect_hidden_growth(self, self._form.time.breakpoint_finder(self._mean.values), self)

    def find_skipping_steps(self) -> Floats:
        """Return the sizes, as fractions of the span, of the steps that pass over a narrow feature."""
        # A condition may move an end node across a feature at once.
        nodes = slice(1, -1, choose_point_stride(len(self._mean.mesh), len(self.times)))

        def get_history(variable_index: int) -> Floats:
            profiles = self._mean.get_profiles(self._variables[variable_index], self.states)
            return np.broadcast_to(profiles, (len(self.times), len(self._mean.mesh)))[:, nodes]

        inputs = {name: value[nodes] if np.ndim(value) else value for name, value in self._fixed_inputs.items()}
        return find_steps_over_features(self._formulas.features, self.times, get_history, inputs, self._tolerance)

    def require_defined_formulas(self) -> None:
        """Raise `SolveError` if the scheme has clipped an argument or a diffusivity by more than the error explains."""
        if self._form.has_clipped_arguments and (location := self._locate_nan(self._formulas.equations)):
            raise UndefinedError(f"an equation has no finite value near {location}; {NON_FINITE_HINT}")
        if self._form.equations.signed_diffusivities and (
            location := self._locate_nan(self._formulas.diffusivity_roots)
        ):
            raise SolveError(f"a diffusion coefficient is negative near {location}; check its sign and its formula")

    def _locate_nan(self, formula: Formula) -> str | None:
        """Return where and when `formula` is NaN, even if the solution is changed by more than its error."""
        steps = np.unique(np.linspace(1, len(self.times) - 1, _SAMPLED_STEP_COUNT).astype(int))
        inputs = self._bind_states(self.states[steps], self.times[steps, None])
        fraction = max(_MAX_UNDERSHOOT_FRACTION, _MAX_UNDERSHOOT_TO_TOLERANCE * self._tolerance)
        shape = len(steps), len(self._mean.mesh)
        is_nan = np.isnan(formula.evaluate_columns(inputs, shape))
        for signs in itertools.product((1, -1), repeat=min(len(self._variables), _MAX_PERTURBED_VARIABLES)):
            if not is_nan.any():
                return None
            changes = zip(self._variables, itertools.cycle(signs), fraction * self._control.scales, strict=False)
            perturbed = {name: inputs[name] + sign * change for name, sign, change in changes}
            is_nan &= np.isnan(formula.evaluate_columns(inputs | perturbed, shape))
        if not is_nan.any():
            return None
        row, node, _ = np.argwhere(is_nan)[0]
        time = self.times[steps[row]]
        mesh = self._mean.mesh.get_snapshot(time)
        return f"{mesh.domain.format_point(mesh.knots[[node]])}, {TIME} = {time:.6g}"

    def compute_states(self, times: Floats, order: int = 0) -> Floats:
        return self._mean.trajectory.compute_states(times, order)[:, : self.size]

    def get_absolute_tolerances(self, times: Floats) -> Floats:
        count = len(self._variables)
        magnitudes = self.compute_variable_maxima(self.compute_states(times))
        magnitudes[:, :count] = np.where(
            self._control.is_relative[:count], magnitudes[:, :count], self._control.scales[:count]
        )
        return self._tolerance * magnitudes

    def compute_variable_maxima(self, states: Floats) -> Floats:
        maxima = [np.abs(self._mean.get_profiles(name, states)).max(axis=1) for name in self._variables]
        return np.column_stack([*maxima, np.zeros(len(states))])

    def compute_reaction_blocks(self, time: float, state: Floats, rate: Floats) -> list[ReactionBlocks]:
        count = len(self._form.pde_system.fields)
        samples = self._formulas.reactions.evaluate_columns(
            self._bind_states(state[None], time), (1, len(self._mean.mesh))
        )
        stiffness, mass = zero_non_finite(samples[0, 1:-1]).reshape(-1, 2, count, count).swapaxes(0, 1)
        blocks = [ReactionBlocks(list(range(count)), stiffness, mass)]
        if scalars := list(range(count, len(self._variables))):
            rows = slice(self.size - len(scalars), None)
            stiffness, mass = (
                self.to_sparse_matrix(entries)[rows][:, rows].toarray()[None]
                for entries in self.compute_jacobian_entries(time, state, rate)
            )
            blocks.append(ReactionBlocks(scalars, stiffness, mass))
        return blocks

    def compute_jacobian_entries(self, time: float, state: Floats, rate: Floats) -> tuple[Floats, Floats]:
        mean = self._mean
        layout = replace(mean.layout, form=self._form)
        equations = StepEquations(layout, [mean.mesh.get_snapshot(time)], [mean.values])
        equations.set_scales(self._control.scales + 1e-150, self._tolerance)
        full_state = np.zeros(equations.layout.state_size)
        full_state[: self.size] = state
        equations.update_storages(time, full_state)
        equations.begin_step([], [], full_state, full_state)
        shift = 1 / (_MASS_STEP_FRACTION * np.ptp(self.times))
        self.pattern, entry_indices = equations.assembly.pattern
        stiffness, shifted = (
            zero_non_finite(equations.assemble_system(time, value, full_state, full_state)[entry_indices])
            for value in (0.0, shift)
        )
        return stiffness, (shifted - stiffness) / shift

    def factorise_matrix(self, matrix: scipy.sparse.csr_array) -> RowScaledLu:
        return RowScaledLu(Factoriser(), matrix)

    @cached_property
    def _fixed_inputs(self) -> dict[str, Any]:
        """Derivatives are zero, since they do not bear on these tests."""
        mean = self._mean
        names: Sequence[str] = [*self._form.equations.unknowns, *self._form.storage_names]
        return {
            **self._form.time.build_steady_inputs(mean.values, 0),
            **dict.fromkeys(set(names) - set(self._variables), 0.0),
            **bind_sides(self._form, mean.mesh, mean.values),
            mean.mesh.domain.coordinates[0]: mean.mesh.inner_nodes,
        }

    def _bind_states(self, states: Floats, times: Floats | float) -> dict[str, Any]:
        profiles = {name: self._mean.get_profiles(name, states) for name in self._variables}
        mesh = self._mean.mesh
        positions = mesh.compute_positions(np.arange(len(mesh))[None], np.ravel(times)) + mesh.inner_nodes - mesh.knots
        return {**self._fixed_inputs, **profiles, TIME: times, mesh.domain.coordinates[0]: positions}
