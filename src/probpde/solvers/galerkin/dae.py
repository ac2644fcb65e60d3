"""The Galerkin engine's DAE at one set of parameter values.

A variable of index 2, such as the pressure p of an incompressible flow, is replaced in the state by its time integral
P. Then M u' + G P' + F(u) = 0 with the constraint on u has index 1. Consistent initialisation keeps M u + G P, which
projects the initial velocity on the divergence-free functions, and p is the rate of P.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import scipy.sparse

from probpde.errors import NON_FINITE_HINT, UndefinedError
from probpde.linalg.finite_element_solver import LinearSolver
from probpde.model.formulas.expressions import TIME
from probpde.model.pde.time_dependence import STEADY_STATE_INDICATOR
from probpde.model.pde.time_events import TimeBreakpoints
from probpde.numerics.arrays import Floats, Indices, Mask, Values
from probpde.numerics.caching import BoundedCache
from probpde.solvers.galerkin.bound_operator import BoundOperator, SparsityPattern
from probpde.solvers.galerkin.dae_form import WeakDaeForm
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.integrals import CellRegion, Operator
from probpde.solvers.galerkin.quadrature import Quadrature, iterate_cell_quadratures
from probpde.solvers.transient.abstract_dae import AbstractDae, ReactionBlocks
from probpde.solvers.transient.constraints import ConstraintSolver

# The largest factor by which the absolute tolerance is loosened in a small cell.
_MAX_CELL_TOLERANCE_FACTOR = 30
# A multiplier is zero up to the discretisation error, and no other unknown depends on its history.
_MULTIPLIER_TOLERANCE_FACTOR = 1e20
# A fluid at rest has the rounding error of the speed that its pressure would cause, so its range is at least this
# fraction of that.
_MIN_SPEED_FRACTION = 1e-7
_SOLVES_PER_FACTORISATION = 50


class GalerkinDae(AbstractDae):
    """The state is measured from `offset_state`, in which each variable is uniform."""

    def __init__(
        self,
        form: WeakDaeForm,
        discretisation: Discretisation,
        sparsity: SparsityPattern,
        values: Values,
        start_state: Floats,
        is_offset: Mask | None = None,
    ) -> None:
        """Bind the parameters, and assemble the terms that do not change.

        Args:
            form: That of `discretisation`.
            discretisation: On the geometry for `values`.
            sparsity: Its pattern.
            values: The parameter values.
            start_state: The interpolant of the initial conditions, or the steady state, with its offsets.
            is_offset: Shape (variables,): which are measured from their median at the start. By default all.
        """
        self.pde_system = pde_system = discretisation.pde_system
        assert pde_system.time is not None
        self.discretisation = discretisation
        self.values = values
        self.pattern = sparsity.matrix
        variable_count = len(pde_system.variables)
        self.state_variables = np.minimum(discretisation.state_variables, variable_count)
        self.is_integrated: Mask = np.isin(discretisation.state_variables, form.integrated_variables)
        self._form = form
        self._sparsity = sparsity
        self._start_state = start_state
        self._start_time = pde_system.time.start
        self._inputs = {**pde_system.time.build_steady_inputs(values, self._start_time), STEADY_STATE_INDICATOR: 0.0}

        is_nodal = discretisation.layout.degrees <= 1
        state = np.where(self.is_integrated, 0, start_state)
        medians = [np.median(state[is_nodal & (self.state_variables == index)]) for index in range(variable_count)]
        self.offsets = np.where(True if is_offset is None else is_offset, medians, 0)
        padding = form.weak_form.variable_count - variable_count
        self.offset_state = discretisation.build_constant_state(np.pad(self.offsets, (0, padding)))
        self.initial_state = state - self.offset_state

        self._general = self._bind_operator(form.general)
        self._general_jacobians = [self._bind_operator(operator) for operator in form.general_jacobians]
        self._forcing = self._bind_operator(form.forcing)
        self._zero = np.zeros(self.size)
        self._affine_entries = np.zeros((2, self.pattern.nnz))
        for entries, operator in zip(self._affine_entries, form.affine_jacobians, strict=True):
            self._bind_operator(operator).add_to_matrix(entries, sparsity, 0, self._zero, self._zero)
        self._move_integrated_columns(self._affine_entries)
        self._affine_matrix = scipy.sparse.hstack(list(map(self.to_sparse_matrix, self._affine_entries)), format="csr")
        self._affine_matrix.eliminate_zeros()
        self._affine_load = self._assemble_vector(form.affine, self._start_time, self._zero)
        # Every iteration of a time step has the same time.
        self._loads = BoundedCache[float, Floats](1)

    def compute_residual(self, time: float, state: Floats, rate: Floats) -> Floats:
        residual = self._affine_matrix @ np.concatenate([state, rate])
        residual += self._loads.get_or_compute(time, lambda: self._compute_load(time))
        self._general.add_to_vector(residual, time, self.to_full_state(state, rate), rate)
        return residual

    def compute_jacobian_entries(self, time: float, state: Floats, rate: Floats) -> tuple[Floats, Floats]:
        all_entries: Floats = np.zeros(self._affine_entries.shape)
        full_state = self.to_full_state(state, rate)
        for entries, operator in zip(all_entries, self._general_jacobians, strict=True):
            operator.add_to_matrix(entries, self._sparsity, time, full_state, rate)
        self._move_integrated_columns(all_entries)
        all_entries += self._affine_entries
        return all_entries[0], all_entries[1]

    def compute_impulse_strengths(self, breakpoints: TimeBreakpoints, time: float) -> Floats:
        strengths = np.zeros(self.size)
        for index in np.flatnonzero(breakpoints.impulses == time):
            strengths += self._assemble_vector(self._form.weak_form.impulses[index], time, self._zero)
        return self.require_finite(strengths, time)

    def apply_initial_mass(self, time: float, state: Floats, mass: scipy.sparse.csr_array) -> Floats:
        return mass @ self._projected_state

    def with_zero_offsets(self, is_selected: Mask) -> Self:
        is_offset = ~is_selected & (self.offsets != 0)
        return type(self)(self._form, self.discretisation, self._sparsity, self.values, self._start_state, is_offset)

    def require_finite(self, row_values: Floats, time: float) -> Floats:
        is_finite = np.isfinite(row_values)
        if not is_finite.all():
            location = self.pde_system.domain.format_point(self.discretisation.layout.points[is_finite.argmin()])
            raise UndefinedError(
                f"an equation or condition has no finite value near {location}, {TIME} = {time:.10g}; {NON_FINITE_HINT}"
            )
        return row_values

    def factorise_matrix(self, matrix: scipy.sparse.csr_array) -> LinearSolver:
        return self.discretisation.factorise_matrix(matrix, _SOLVES_PER_FACTORISATION)

    def build_preconditioner(self, matrix: scipy.sparse.csr_array) -> Callable[[Floats], Floats]:
        return self.factorise_matrix(matrix).precondition_vector

    def get_band_ordering(self) -> tuple[Indices, Indices]:
        return self._sparsity.band_ordering

    def compute_tolerance_factors(self) -> Floats:
        """A coefficient matters in proportion to the magnitude of its function, and less in a small cell."""
        discretisation = self.discretisation
        factors = np.where(self.state_variables < len(self.offsets), 1.0, _MULTIPLIER_TOLERANCE_FACTOR)
        volumes = discretisation.mesh.volumes
        for field, space in enumerate(discretisation.spaces):
            support_volumes = np.bincount(space.cell_dofs.ravel(), np.repeat(volumes, space.cell_dofs.shape[1]))
            cell_factors = np.minimum(np.sqrt(support_volumes.mean() / support_volumes), _MAX_CELL_TOLERANCE_FACTOR)
            magnitudes = np.abs(space.element.nodal_values).max(axis=0)
            factors[discretisation.get_slice(field)] = cell_factors / magnitudes[space.owners[1]]
        return factors

    def compute_variable_maxima(self, states: Floats) -> Floats:
        """The components of an incompressible velocity share their range, since one may be zero up to the error."""
        flat_states = states.reshape(-1, self.size)
        maxima = np.zeros((len(flat_states), len(self.offsets) + 1))
        is_nodal = self.discretisation.layout.degrees <= 1
        for index in range(len(self.offsets)):
            maxima[:, index] = np.abs(flat_states[:, is_nodal & (self.state_variables == index)]).max(axis=1)
            if index < len(self.discretisation.spaces):
                maxima[:, index] = np.fmax(maxima[:, index], np.abs(self._sample_field(flat_states, index)).max(axis=1))
        for pressure, velocities, momentum_scale in self._pressure_couplings:
            speeds = maxima[:, velocities].max(axis=1)
            min_speeds = _MIN_SPEED_FRACTION * maxima[:, pressure] / momentum_scale
            maxima[:, velocities] = np.fmax(speeds, min_speeds)[:, None]
            maxima[:, pressure] = np.fmax(maxima[:, pressure], momentum_scale * speeds)
        return maxima.reshape(*states.shape[:-1], -1)

    def compute_reaction_blocks(self, time: float, state: Floats, rate: Floats) -> list[ReactionBlocks]:
        full_state = self.to_full_state(state, rate)
        weak_form = self._form.weak_form
        field_count = len(self.discretisation.spaces)
        variables = [index for index in range(len(self.offsets)) if index not in self._form.integrated_variables]
        fields = [index for index in variables if index < field_count]
        stiffness, mass = (
            self._sample_reactions(operator, fields, time, full_state, rate)
            for operator in (weak_form.stiffness, weak_form.mass)
        )
        blocks = [ReactionBlocks(fields, stiffness, mass)]
        if scalars := variables[len(fields) :]:
            rows = self.discretisation.starts[scalars]
            stiffness, mass = (
                self.to_sparse_matrix(entries)[rows][:, rows].toarray()[None]
                for entries in self.compute_jacobian_entries(time, state, rate)
            )
            blocks.append(ReactionBlocks(scalars, stiffness, mass))
        return blocks

    @cached_property
    def sample_points(self) -> Floats:
        return np.vstack([batch.points.reshape(-1, batch.points.shape[2]) for batch in self._sample_quadratures])

    def sample_variable(self, states: Floats, variable_index: int, stride: int) -> Floats:
        if variable_index < len(self.discretisation.spaces):
            return self._sample_field(states, variable_index)[:, ::stride] + self.offsets[variable_index]
        history = states[:, self.discretisation.get_slice(variable_index)] + self.offsets[variable_index]
        return np.repeat(history, len(self.sample_points[::stride]), axis=1)

    def to_full_state(self, state: Floats, rate: Floats) -> Floats:
        """Return the state of the discretisation: with the offsets, and with each variable of index 2 itself."""
        return np.where(self.is_integrated, rate, state + self.offset_state)

    def _bind_operator(self, operator: Operator) -> BoundOperator:
        return BoundOperator(self.discretisation, operator, self._inputs)

    def _assemble_vector(self, operator: Operator, time: float, state: Floats) -> Floats:
        vector = np.zeros(self.size)
        self._bind_operator(operator).add_to_vector(vector, time, self.to_full_state(state, self._zero), self._zero)
        return vector

    def _compute_load(self, time: float) -> Floats:
        load = self._affine_load.copy()
        self._forcing.add_to_vector(load, time, self._zero, self._zero)
        return load

    def _move_integrated_columns(self, entries: Floats) -> None:
        """`entries` has those of the stiffness and of the mass."""
        if self._form.integrated_variables:
            is_moved = self.is_integrated[self.pattern.indices]
            entries[1] += np.where(is_moved, entries[0], 0)
            entries[0, is_moved] = 0

    @cached_property
    def _projected_state(self) -> Floats:
        """The L2 projection of the initial conditions. Unlike the interpolant, it has their mass across a jump."""
        if not self._form.initial_defect:
            return self.initial_state
        time = self._start_time
        defect = self.require_finite(self._assemble_vector(self._form.initial_defect, time, self.initial_state), time)
        return self.initial_state + ConstraintSolver(self, time, self.initial_state).solve(defect)

    @cached_property
    def _pressure_couplings(self) -> list[tuple[int, list[int], float]]:
        """Each field of index 2, the fields that its gradient drives, and its integral per unit of their change.

        For a flow the last is the density times the size of the domain.
        """
        discretisation = self.discretisation
        layout = discretisation.layout
        pressures = [index for index in self._form.integrated_variables if index < len(discretisation.spaces)]
        if not pressures:
            return []
        mass = self.to_sparse_matrix(self.compute_jacobian_entries(self._start_time, self.initial_state, self._zero)[1])
        couplings = []
        for pressure in pressures:
            velocities = self._form.list_driven_fields(pressure)
            is_velocity = np.isin(layout.variables, velocities)
            is_pressure_vertex = (layout.variables == pressure) & (layout.degrees == 1)
            ramp = (layout.points - self.pde_system.domain.lower) @ (1 / self.pde_system.domain.widths)
            momentum = np.abs(mass @ (is_velocity & (layout.degrees == 1)))[is_velocity].sum()
            gradient = np.abs(mass @ (ramp * is_pressure_vertex))[is_velocity].sum()
            couplings.append((pressure, velocities, float(momentum / gradient) if gradient else np.nan))
        return couplings

    @cached_property
    def _sample_quadratures(self) -> Sequence[Quadrature]:
        discretisation = self.discretisation
        mesh = discretisation.mesh
        degree = discretisation.order * (2 if mesh.dimension == 1 else 1)
        return list(iterate_cell_quadratures(mesh, discretisation.weak_form.domain.sides, degree, is_fluctuation=False))

    def _sample_field(self, states: Floats, field: int) -> Floats:
        """Return the field without its offset at `sample_points`, with a row for each of `states`."""
        parts = []
        for quadrature in self._sample_quadratures:
            unknowns, table = self.discretisation.get_basis(field, quadrature)
            coefficients = states.take(unknowns, axis=1).reshape(-1, unknowns.shape[1])
            parts.append((coefficients @ table[0, :, 0].T).reshape(len(states), -1))
        return np.hstack(parts)

    def _sample_reactions(
        self, operator: Operator, fields: list[int], time: float, state: Floats, rate: Floats
    ) -> Floats:
        """Return the coefficients between the values of `fields` at `sample_points`: shape (points, fields, fields)."""
        inputs = {**self._inputs, TIME: time}
        parts = []
        for quadrature in self._sample_quadratures:
            blocks = np.zeros((*quadrature.points.shape[:2], len(fields), len(fields)))
            for integral in operator:
                if integral.region != CellRegion():
                    continue
                outputs = self.discretisation.evaluate_formula(integral.formula, quadrature, inputs, state, rate)
                for (test, trial), output in zip(integral.coefficients, outputs, strict=True):
                    if trial and not (test.kind or trial.kind) and {test.variable, trial.variable} <= set(fields):
                        blocks[..., fields.index(test.variable), fields.index(trial.variable)] += output
            parts.append(blocks.reshape(-1, len(fields), len(fields)))
        return np.concatenate(parts)
