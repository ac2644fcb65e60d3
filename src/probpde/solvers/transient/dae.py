"""The local engine's DAE at one set of parameter values: its residual, Jacobians and forcing."""

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse

from probpde.errors import NON_FINITE_HINT, UndefinedError
from probpde.linalg.sparse_lu import RowScaledLu
from probpde.model.formulas.expressions import TIME
from probpde.model.pde.time_events import TimeBreakpoints
from probpde.numerics.arrays import Floats, Indices, Mask, Values
from probpde.solvers.transient.abstract_dae import AbstractDae, ReactionBlocks
from probpde.solvers.transient.hyperviscosity import build_hyperviscosity
from probpde.solvers.transient.initial_state import InitialState
from probpde.solvers.transient.semidiscretisation import FormGroup, Semidiscretisation

# The largest factor by which the absolute tolerance is loosened in a small cell.
_MAX_TOLERANCE_FACTOR = 100


class _CompiledForm(NamedTuple):
    """A group's formulas with the parameters and coordinates bound. Each takes the time, then the form's arguments."""

    group: FormGroup
    evaluate_value: Callable[..., Any]
    evaluate_derivatives: Callable[..., Any]
    evaluate_impulses: Callable[..., Any]


class Dae(AbstractDae):
    """Weights and layers are defined in `semidiscretisation`."""

    def __init__(self, discretisation: Semidiscretisation, values: Values, initial: InitialState) -> None:
        self.discretisation = discretisation
        self.pde_system = discretisation.pde_system
        self.state_variables = discretisation.state_variables
        self.pattern = discretisation.pattern
        self.values = values
        self.initial = initial
        self.initial_state = initial.state
        self.offsets = initial.offsets
        self.is_linear_time_invariant = all(group.form.is_linear_time_invariant for group in discretisation.groups)
        terms = discretisation.terms
        is_value = np.array([not any(term.orders) for term in terms])
        is_spatial_point = np.arange(discretisation.point_count) < len(discretisation.points)
        self._term_offsets = np.outer(is_value * self.offsets[[term.field for term in terms]], is_spatial_point)
        self._forms = [_compile_form(group, values) for group in discretisation.groups]
        self.hyperviscosity = discretisation.create_zero_weights()

    def with_zero_offsets(self, is_selected: Mask) -> Self:
        initial = self.initial.with_zero_offsets(self.discretisation, is_selected)
        dae = type(self)(self.discretisation, self.values, initial)
        dae.hyperviscosity = self.hyperviscosity
        return dae

    def set_hyperviscosity(self, times: Floats, state: Floats, factor: float) -> None:
        """Fix it for the whole time span, at `factor` times what the Jacobians at `state` and a few `times` need."""
        jacobians = [self.compute_jacobians(time, state, 0 * state) for time in times.tolist()]
        self.hyperviscosity = factor * build_hyperviscosity(self.discretisation, jacobians)
        vars(self).pop("_residual_function", None)

    def compute_residual(self, time: float, state: Floats, rate: Floats) -> Floats:
        return self._residual_function(time, state, rate)

    def compute_jacobian_entries(self, time: float, state: Floats, rate: Floats) -> tuple[Floats, Floats]:
        stiffness, mass = self.compute_jacobians(time, state, rate)
        return self.discretisation.assemble_entries(stiffness), self.discretisation.assemble_entries(mass)

    def compute_jacobians(self, time: float, state: Floats, rate: Floats) -> tuple[Floats, Floats]:
        """Return the weights of the stiffness matrix ∂F/∂y and of the mass matrix M."""
        stiffness = self.hyperviscosity.copy()
        mass = self.discretisation.create_zero_weights()
        for form, arguments in zip(self._forms, self._compute_arguments(state, rate), strict=True):
            derivatives = form.evaluate_derivatives(time, *arguments)
            for (is_rate, layer), derivative in zip(form.group.arguments, derivatives, strict=True):
                weights = mass if is_rate else stiffness
                weights[layer, form.group.point_indices] = derivative
        return stiffness, mass

    def compute_impulse_strengths(self, breakpoints: TimeBreakpoints, time: float) -> Floats:
        is_active = breakpoints.impulses == time
        point_values = np.zeros(self.discretisation.point_count)
        for form, arguments in zip(self._forms, self._arguments_at_zero, strict=True):
            strengths = form.evaluate_impulses(time, *arguments)
            point_values[form.group.point_indices] = sum(itertools.compress(strengths, is_active))
        return self.require_finite(self.discretisation.sum_into_rows(point_values), time)

    def apply_initial_mass(self, time: float, state: Floats, mass: scipy.sparse.csr_array) -> Floats:
        """The initial conditions are evaluated exactly, also between the nodes and under a derivative."""
        _, mass_weights = self.compute_jacobians(time, state, np.zeros(self.size))
        term_values = self.initial.term_values
        return self.discretisation.sum_into_rows((mass_weights[: len(term_values)] * term_values).sum(axis=0))

    def factorise_matrix(self, matrix: scipy.sparse.csr_array) -> RowScaledLu:
        return self.discretisation.factorise_matrix(matrix)

    def get_band_ordering(self) -> tuple[Indices, Indices]:
        return self.discretisation.factoriser.get_band_ordering(self.pattern)

    def compute_tolerance_factors(self) -> Floats:
        """An error in a small cell matters little, so the first instants after a jump need not be followed closely."""
        volumes = self.discretisation.system.compute_unknown_volumes()
        factors = np.minimum(np.sqrt(volumes.mean() / volumes), _MAX_TOLERANCE_FACTOR)
        return np.r_[factors, np.ones(self.size - len(volumes))]

    def compute_variable_maxima(self, states: Floats) -> Floats:
        value_indices = self.discretisation.value_indices
        maxima = [np.abs(states[..., indices]).max(axis=-1, initial=0) for indices in value_indices]
        return np.stack(maxima, axis=-1)

    def compute_reaction_blocks(self, time: float, state: Floats, rate: Floats) -> list[ReactionBlocks]:
        discretisation = self.discretisation
        field_count = discretisation.field_count
        stiffness, mass = self.compute_jacobians(time, state, rate)
        value_layers = {term.field: layer for layer, term in enumerate(discretisation.terms) if not any(term.orders)}
        field_rows = discretisation.point_rows[discretisation.interior_indices]
        scalar_rows = np.arange(discretisation.variable_count - field_count)[:, None]
        variable_rows: list[Indices] = [*field_rows, *scalar_rows]

        def extract_blocks(weights: Floats, variables: list[int]) -> Floats:
            rows = np.column_stack([variable_rows[index] for index in variables])
            columns = [discretisation.sum_into_rows(weights[value_layers[index]])[rows] for index in variables]
            return np.stack(columns, axis=-1)

        fields = sorted(index for index in value_layers if index < field_count)
        scalars = sorted(index for index in value_layers if index >= field_count)
        return [
            ReactionBlocks(variables, extract_blocks(stiffness, variables), extract_blocks(mass, variables))
            for variables in (fields, scalars)
            if variables
        ]

    @property
    def sample_points(self) -> Floats:
        return self.discretisation.system.nodes.interior

    def sample_variable(self, states: Floats, variable_index: int, stride: int) -> Floats:
        # The interior nodes are the last of each field's values, so they are indexed from the end.
        nodes = np.arange(-len(self.sample_points), 0, stride)
        is_field = variable_index < self.discretisation.field_count
        indices = self.discretisation.value_indices[variable_index][nodes if is_field else np.zeros_like(nodes)]
        return states[:, indices] + self.offsets[variable_index]

    def compute_forcing(self, time: float) -> Floats:
        """Return F(0, `time`)."""
        point_values = np.zeros(self.discretisation.point_count)
        for form, arguments in zip(self._forms, self._arguments_at_zero, strict=True):
            point_values[form.group.point_indices] = form.evaluate_value(time, *arguments)[0]
        return self.require_finite(self.discretisation.sum_into_rows(point_values), time)

    def sample_forcing(self, times: Floats) -> Floats:
        """Return the time-dependent forms' part of F(0, t), with shape (times, `forced_rows`)."""
        discretisation = self.discretisation
        samples = np.zeros((len(times), len(self.forced_rows)))
        for form, arguments in zip(self._forms, self._arguments_at_zero, strict=True):
            if not _depends_on_time(form.group):
                continue
            indices = form.group.point_indices
            rows = np.searchsorted(self.forced_rows, discretisation.point_rows[indices])
            sums = scipy.sparse.csc_array(
                (discretisation.point_weights[indices], rows, np.arange(len(indices) + 1)),
                shape=(len(self.forced_rows), len(indices)),
            )
            point_values = form.evaluate_value(times[:, None], *arguments)[0]
            samples += (sums @ np.broadcast_to(point_values, (len(times), len(indices))).T).T
        is_finite = np.isfinite(samples).all(axis=1)
        if not is_finite.all():
            # This raises an error that names the point and the time.
            self.compute_forcing(float(times[is_finite.argmin()]))
        return samples

    @cached_property
    def forced_rows(self) -> Indices:
        """The rows that depend explicitly on time."""
        discretisation = self.discretisation
        indices = [group.point_indices for group in discretisation.groups if _depends_on_time(group)]
        if not indices:
            return np.zeros(0, dtype=int)
        return np.unique(discretisation.point_rows[np.concatenate(indices)])

    @property
    def forcing_inputs(self) -> list[object]:
        """Everything that `sample_forcing` depends on, apart from the discretisation."""
        groups = filter(_depends_on_time, self.discretisation.groups)
        names = {name for group in groups for name in group.form.residual.names}
        return [self.offsets.tolist(), *(self.values[name] for name in sorted(names & self.values.keys()))]

    def require_finite(self, row_values: Floats, time: float) -> Floats:
        discretisation = self.discretisation
        is_finite = np.isfinite(row_values[discretisation.point_rows])
        if not is_finite.all():
            point_index = min(int(is_finite.argmin()), len(discretisation.points) - 1)
            location = discretisation.pde_system.domain.format_point(discretisation.points[point_index])
            raise UndefinedError(
                f"an equation or condition has no finite value at {location}, {TIME} = {time:.10g}; {NON_FINITE_HINT}"
            )
        return row_values

    @cached_property
    def _residual_function(self) -> Callable[[float, Floats, Floats], Floats]:
        """Maps (t, y, y') to F + M y'.

        Linear forms with constant coefficients are assembled into a matrix once, and only the rest is evaluated.
        """
        discretisation = self.discretisation
        size = discretisation.size
        zero = np.zeros(size)
        stiffness, mass = self.compute_jacobians(discretisation.time_dependence.start, zero, zero)
        point_values = np.zeros(discretisation.point_count)
        forced_forms = []
        general_forms = []
        # One product gives the linear rows, and then every argument of the general forms.
        offset_parts = [zero]
        product_length = size
        for form, arguments in zip(self._forms, self._arguments_at_zero, strict=True):
            indices = form.group.point_indices
            if not form.group.form.is_linear_time_invariant:
                stiffness[: len(discretisation.terms), indices] = 0
                mass[:, indices] = 0
                argument_slices = []
                for is_rate, layer in form.group.arguments:
                    offset_parts.append(self._term_offsets[layer, indices] * (not is_rate))
                    argument_slices.append(slice(product_length, product_length + len(indices)))
                    product_length += len(indices)
                general_forms.append((indices, form.evaluate_value, argument_slices))
            elif _depends_on_time(form.group):
                forced_forms.append((indices, form.evaluate_value, arguments))
            else:
                point_values[indices] = form.evaluate_value(0.0, *arguments)[0]
        matrix = discretisation.assemble_residual_matrix(stiffness, mass)
        product_offsets = np.concatenate(offset_parts)

        def compute_residual(time: float, state: Floats, rate: Floats) -> Floats:
            product = matrix @ np.concatenate([state, rate])
            product += product_offsets
            for indices, evaluate_value, arguments in forced_forms:
                point_values[indices] = evaluate_value(time, *arguments)[0]
            for indices, evaluate_value, argument_slices in general_forms:
                point_values[indices] = evaluate_value(time, *[product[part] for part in argument_slices])[0]
            return product[:size] + discretisation.sum_into_rows(point_values)

        return compute_residual

    @cached_property
    def _arguments_at_zero(self) -> list[list[Floats]]:
        zero = np.zeros(self.discretisation.size)
        return self._compute_arguments(zero, zero)

    def _compute_arguments(self, state: Floats, rate: Floats) -> list[list[Floats]]:
        """Return each group's arguments at its evaluation points."""
        term_matrix = self.discretisation.term_matrix
        term_values = (term_matrix @ state).reshape(self._term_offsets.shape)
        term_values += self._term_offsets
        term_rates = (term_matrix @ rate).reshape(self._term_offsets.shape)
        return [
            [
                *(term_values[layer, group.point_indices] for layer in group.term_layers),
                *(term_rates[layer, group.point_indices] for layer in group.rate_layers),
            ]
            for group in self.discretisation.groups
        ]


def _compile_form(group: FormGroup, values: Values) -> _CompiledForm:
    form = group.form
    inputs = {**values, **group.inputs}
    names = [TIME, *form.names]
    return _CompiledForm(
        group,
        form.residual.bind_inputs(inputs, names),
        form.partial_derivatives.bind_inputs(inputs, names),
        form.impulse_strengths.bind_inputs(inputs, names),
    )


def _depends_on_time(group: FormGroup) -> bool:
    return TIME in group.form.residual.names
