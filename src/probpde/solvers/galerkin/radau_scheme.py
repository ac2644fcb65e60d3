"""Linear problems in one dimension of space, by a Radau method with banded factorisations.

A solve costs the unknowns times the steps, whereas a Krylov space needs a vector for each front width along the path
of a front. The stiffness may depend on time, provided that it is a sum of functions of time times fixed matrices.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NoReturn

import numpy as np
import scipy.sparse

from probpde.linalg.orderings import find_band_ordering
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME
from probpde.model.pde.time_dependence import STEADY_STATE_INDICATOR
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.caching import BoundedCache
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.integrals import CellRegion, FacetRegion, Slot, get_offset_name
from probpde.solvers.galerkin.linear_problem import AffineMatrix, InitialData, TermAssembler, evaluate_factors
from probpde.solvers.galerkin.posterior import GalerkinMean
from probpde.solvers.galerkin.quadrature import Quadrature
from probpde.solvers.galerkin.reduced_basis import Resolvent
from probpde.solvers.galerkin.schemes import AbstractScheme
from probpde.solvers.galerkin.weak_form import WeakForm
from probpde.solvers.transient.failures import MAX_STATE, IntegrationError, create_growth_error
from probpde.solvers.transient.output_times import OutputTimes
from probpde.solvers.transient.radau_method import StageSolver, StageSystem, get_radau_method
from probpde.solvers.transient.radau_steps import AbstractStepper, PolynomialTrajectory, StepController

# The estimate is the last term that a step's polynomial has, and the error is the next one.
_ESTIMATE_TO_ERROR_RATIO = 5.0
# As a fraction of the span. A longer step could damp an unstable mode while it is still too small to be seen.
_MAX_STEP = 1 / 8
# A variable that decays is followed to a relative tolerance, down to this fraction of its largest variation.
_MIN_DECAYED_FRACTION = 1e-2
# Variation below these fractions of the variable's offset, and of the other variables' variation, is rounding error.
_MIN_OFFSET_FRACTION = 1e-7
_MIN_VARIABLE_FRACTION = 1e-9
# A shape function with a smaller value on a facet is zero there, but for rounding.
_MIN_TABLE_ENTRY = 1e-12
_DECADES_PER_RESOLVENT = 2.0
_MAX_BREAKPOINT_COUNT = 150


def supports_radau_steps(weak_form: WeakForm) -> bool:
    """A reaction that depends on time is left to IDA, whose guard detects growth from below the rounding error."""
    pde_system = weak_form.pde_system
    if not (pde_system.time and pde_system.is_linear and pde_system.domain.dimension == 1):
        return False
    if pde_system.has_index_two_field or pde_system.conditions.at_points or pde_system.time.integrated_scalars:
        return False
    has_varying_reaction = any(
        TIME in map(str, coefficient.free_symbols) and trial is not None and not (test.kind or trial.kind)
        for integral in weak_form.stiffness
        if integral.region == CellRegion()
        for (test, trial), coefficient in integral.coefficients.items()
    )
    if has_varying_reaction or any(TIME in integral.names for integral in weak_form.mass):
        return False
    return TIME not in weak_form.affine_stiffness.operator_names | weak_form.affine_load.operator_names


def has_long_record(pde_system: PdeSystem, values: Values) -> bool:
    """Whether the forcing has so many breakpoints that a matrix exponential is cheaper than a step for each."""
    assert pde_system.time is not None
    return len(pde_system.time.breakpoint_finder(values).edges) > _MAX_BREAKPOINT_COUNT


class RadauScheme(AbstractScheme):
    def __init__(self, discretisation: Discretisation, tolerance: float, output_times: OutputTimes) -> None:
        super().__init__(discretisation, tolerance)
        pde_system = discretisation.pde_system
        assert pde_system.time is not None
        self.time = pde_system.time
        self.assembler = TermAssembler(discretisation)
        self.is_time_invariant = discretisation.weak_form.is_linear_time_invariant
        self._output_times = output_times
        self._input_names = [*pde_system.priors, *pde_system.functions, *pde_system.mixed_indicators]
        self._means = BoundedCache[object, GalerkinMean](4)
        self._fixed_entries = BoundedCache[object, Floats](1000)

    def solve(self, values: Values) -> GalerkinMean:
        key = tuple(values[name] for name in self._input_names)
        return self._means.get_or_compute(key, partial(self._integrate_in_time, values))

    def get_resolvents(self, values: Values) -> Sequence[Resolvent]:
        weak_form = self.discretisation.weak_form
        span = self.time.stop - self.time.start
        shortest = min(self._output_times.find_first_delay(), span / 3)
        count = 1 + math.ceil(math.log10(span / 3 / shortest) / _DECADES_PER_RESOLVENT - 1 / 2)
        resolvents = []
        for horizon in np.geomspace(span / 3, shortest, count).tolist():
            inputs = self.build_inputs(values, self.time.start + horizon)
            mass = self.assembler.assemble_matrix(weak_form.affine_mass, inputs).matrix
            matrix = self.assembler.assemble_matrix(weak_form.affine_stiffness, inputs).matrix + mass / horizon
            solver = self.discretisation.factorise_matrix(matrix)
            resolvents.append(Resolvent(1 / horizon, np.zeros(1, complex), matrix, solver))
        return resolvents

    def build_inputs(self, values: Values, time: float) -> Values:
        return {**values, **self._offset_inputs, STEADY_STATE_INDICATOR: 0.0, TIME: time}

    def get_term_entries(self, matrix: AffineMatrix) -> Floats:
        """Return the entries of each term on the pattern of `stage_system`, with shape (terms, entries)."""
        rows = []
        for term, key in zip(matrix.terms, matrix.keys, strict=True):
            scatter = partial(self._scatter_entries, term)
            rows.append(self._fixed_entries.get_or_compute(key, scatter) if key else scatter())
        return np.reshape(rows, (len(rows), self._pattern.nnz))

    @cached_property
    def stage_system(self) -> StageSystem:
        """The order in time follows that in space, so the finer solve measures both errors."""
        # Stages that cannot be decoupled cost the cube of their number.
        stage_count = max(self.discretisation.order + 2 * self.is_time_invariant, 3)
        return StageSystem(get_radau_method(stage_count), self._pattern, find_band_ordering(self._pattern))

    @cached_property
    def factor_formula(self) -> Formula:
        """The factors of the load's terms, and then those of the stiffness."""
        weak_form = self.discretisation.weak_form
        return Formula(*weak_form.affine_load.factors.expressions, *weak_form.affine_stiffness.factors.expressions)

    @cached_property
    def magnitudes(self) -> Floats:
        """The largest value of each unknown's basis function."""
        discretisation = self.discretisation
        magnitudes = np.ones(discretisation.size)
        for field, space in enumerate(discretisation.spaces):
            function_magnitudes = np.abs(space.element.nodal_values).max(axis=0)
            magnitudes[discretisation.get_slice(field)] = function_magnitudes[space.owners[1]]
        return magnitudes

    @cached_property
    def _offset_inputs(self) -> Values:
        return {get_offset_name(field): offset for field, offset in enumerate(self.assembler.compute_initial_offsets())}

    @cached_property
    def _pattern(self) -> scipy.sparse.csr_array:
        """Fields that interact only on the boundary are coupled only there, which keeps the band narrow."""
        discretisation = self.discretisation
        size = discretisation.size
        keys: list[Indices] = [(size + 1) * np.arange(size)]
        for integral in [*discretisation.weak_form.stiffness, *discretisation.weak_form.mass]:
            region = integral.region if isinstance(integral.region, FacetRegion) else CellRegion()
            for quadrature in discretisation.get_quadratures(region, {}):
                for slots in integral.coefficients:
                    rows, columns = (_find_active_unknowns(discretisation, quadrature, slot) for slot in slots if slot)
                    is_active = (rows[:, :, None] >= 0) & (columns[:, None] >= 0)
                    keys.append((size * rows[:, :, None] + columns[:, None])[is_active])
        rows, columns = np.divmod(np.unique(np.concatenate(keys)), size)
        return scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(size, size))

    @cached_property
    def _entry_keys(self) -> Indices:
        return _compute_entry_keys(self._pattern)

    def _scatter_entries(self, matrix: scipy.sparse.csr_array) -> Floats:
        """The stored entries outside the pattern are zero, up to rounding."""
        keys = _compute_entry_keys(matrix)
        is_selected = np.isin(keys, self._entry_keys)
        return np.bincount(
            np.searchsorted(self._entry_keys, keys[is_selected]), matrix.data[is_selected], self._pattern.nnz
        )

    @np.errstate(all="ignore")
    def _integrate_in_time(self, values: Values) -> GalerkinMean:
        breakpoints = self.time.breakpoint_finder(values)
        stepper = _LinearStepper(self, values)
        delays = self._output_times.find_delays_after_jumps(breakpoints)
        trajectory = StepController(stepper, breakpoints, _MAX_STEP).integrate(delays, math.sqrt(self.tolerance))
        discretisation = self.discretisation.move_to(values)
        return GalerkinMean(discretisation, values, stepper.initial.offset, trajectory)


def _find_active_unknowns(discretisation: Discretisation, quadrature: Quadrature, slot: Slot) -> Indices:
    """Return each cell's unknowns of a variable, with -1 for those that add nothing to `slot` at the points."""
    unknowns, table = discretisation.get_basis(slot.variable, quadrature)
    is_active = np.abs(table[:, :, slot.kind]).max(axis=1) > _MIN_TABLE_ENTRY
    return np.where(is_active, unknowns.astype(int), -1)


def _compute_entry_keys(matrix: scipy.sparse.csr_array) -> Indices:
    size = matrix.shape[0]
    return np.repeat(size * np.arange(size), np.diff(matrix.indptr)) + matrix.indices


class _LinearStepper(AbstractStepper):
    """M·y' + K(t)·y = b(t). A step needs only M·y at its start, so the constraints need no consistent start."""

    def __init__(self, scheme: RadauScheme, values: Values) -> None:
        weak_form = scheme.discretisation.weak_form
        time = scheme.time
        self._scheme = scheme
        self._system = scheme.stage_system
        self.method = self._system.method
        self._inputs = inputs = scheme.build_inputs(values, time.stop)
        stiffness = scheme.assembler.assemble_matrix(weak_form.affine_stiffness, inputs)
        mass = scheme.assembler.assemble_matrix(weak_form.affine_mass, inputs)
        self.initial = InitialData.from_conditions(scheme.assembler, values, inputs)
        self._stiffness_terms = scheme.get_term_entries(stiffness)
        self._stiffness_entries = stiffness.factors @ self._stiffness_terms
        self._mass_entries = mass.factors @ scheme.get_term_entries(mass)
        self._mass = mass.matrix
        load_terms = -scheme.assembler.assemble_vectors(weak_form.affine_load, inputs).T
        # A steady start is the offset, of which the load does not know.
        steady_state = self.initial.offset * (time.initial_values is None)
        self._load_terms = np.vstack([load_terms, *(-(term @ steady_state) for term in stiffness.terms)])
        self._evaluate_outputs = scheme.factor_formula.bind_inputs(inputs, [TIME])
        self._time_limits = time.start, time.stop
        self._constant_load = None
        if TIME not in scheme.factor_formula.names:
            self._constant_load = self._evaluate_factors(np.zeros(1)) @ self._load_terms
        self._solvers = BoundedCache[float, StageSolver](6)
        self._start_weights = self.method.rate_matrix.sum(axis=1, keepdims=True)
        self._momentum = self.initial.mass
        self._starts = scheme.discretisation.starts[:-1]
        self._min_scales = _MIN_OFFSET_FRACTION * np.maximum.reduceat(np.abs(self.initial.offset), self._starts)
        self._variations = np.zeros(len(self._starts))
        self._sizes = self._variations
        """Of each variable in the latest step, and in `_variations` the largest so far."""

    def restart(self, start: float, stop: float) -> None:
        self._time_limits = self._scheme.time.shrink_segment(start, stop)
        self._momentum = self._momentum + self.initial.jumps.get(start, 0)

    def compute_stages(self, time: float, step_size: float) -> Floats:
        rhs = (self._start_weights / step_size) * self._momentum
        if self._constant_load is None:
            factors = self._evaluate_factors(time + step_size * self.method.nodes)
            rhs += factors @ self._load_terms
        else:
            rhs += self._constant_load
        if self._scheme.is_time_invariant:
            factorise = partial(self._system.factorise_uniform, self._stiffness_entries, self._mass_entries, step_size)
            stages = self._solvers.get_or_compute(step_size, factorise)(rhs)
        else:
            stiffnesses = factors[:, -len(self._stiffness_terms) :] @ self._stiffness_terms
            stages = self._system.factorise_varying(stiffnesses, self._mass_entries, step_size)(rhs)
        self._sizes = np.maximum.reduceat(np.abs(stages).max(axis=0) * self._scheme.magnitudes, self._starts)
        if not self._sizes.max() < MAX_STATE:
            self._raise_unbounded(time + step_size * self.method.nodes)
        return stages

    def measure_error(self, error: Floats) -> float:
        scales = np.maximum(self._sizes, _MIN_DECAYED_FRACTION * self._variations)
        scales += self._min_scales + _MIN_VARIABLE_FRACTION * scales.max() + 1e-300
        errors = np.maximum.reduceat(np.abs(error) * self._scheme.magnitudes, self._starts)
        return float((errors / scales).max()) / (_ESTIMATE_TO_ERROR_RATIO * self._scheme.tolerance)

    def accept_step(self, coefficients: Floats, stages: Floats, *, is_transient: bool) -> None:
        self._momentum = self._mass @ stages[-1]
        if not is_transient:
            self._variations = np.maximum(self._variations, self._sizes)

    def build_trajectory(self, times: Floats, coefficients: Floats) -> PolynomialTrajectory:
        scales = np.tile(np.r_[self._variations, 0], (len(times), 1))
        return PolynomialTrajectory(times, coefficients, self._scheme.tolerance, scales)

    def create_error(self, trajectory: PolynomialTrajectory | None, max_step_count: int | None) -> IntegrationError:
        return IntegrationError("the time integration needs too many time steps; shorten the range of t")

    def _evaluate_factors(self, times: Floats) -> Floats:
        """Return the factors of the load and then those of the stiffness, with shape (times, terms)."""
        outputs = self._evaluate_outputs(self._clip_times(times))
        factors = np.empty((len(outputs), len(times)))
        for index, output in enumerate(outputs):
            factors[index] = output
        return factors.T

    def _clip_times(self, times: Floats) -> Floats:
        return np.minimum(np.maximum(times, self._time_limits[0]), self._time_limits[1])

    def _raise_unbounded(self, times: Floats) -> NoReturn:
        """Raise `UndefinedError` if a formula is the cause, and else `IntegrationError`."""
        weak_form = self._scheme.discretisation.weak_form
        for operator in (weak_form.affine_load, weak_form.affine_stiffness):
            evaluate_factors(operator, {**self._inputs, TIME: self._clip_times(times)}, times.shape)
        raise create_growth_error(self._scheme.time.start, float(times[-1]))
