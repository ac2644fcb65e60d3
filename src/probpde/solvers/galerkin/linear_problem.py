"""A linear problem with constant coefficients, M·y' + K·y = B·g(t), from the terms of its affine decomposition."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse

from probpde.errors import NON_FINITE_HINT, SolveError, UndefinedError
from probpde.model.formulas.evaluation import Formula, Inputs
from probpde.model.formulas.expressions import TIME
from probpde.model.formulas.forms import bind_coordinates
from probpde.model.pde.time_dependence import STEADY_STATE_INDICATOR
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.caching import BoundedCache
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.integrals import get_offset_name
from probpde.solvers.galerkin.separation import AffineOperator
from probpde.solvers.transient.abstract_dae import list_impulse_times
from probpde.solvers.transient.forcing import Forcing, fit_amplitudes

_FORCING_TOLERANCE = 1e-9
_MAX_UNSUMMED_PRODUCTS = 30


class TooManyModesError(SolveError):
    """The forcing is not a sum of a few functions of time, each times a function of space."""


@dataclass(frozen=True, eq=False)
class AffineMatrix:
    """The sum of `factors` times `terms`. A term with a key is the same for all parameter values."""

    size: int
    factors: Floats
    terms: Sequence[scipy.sparse.csr_array]
    keys: Sequence[object | None]

    def __matmul__(self, vectors: Floats) -> Floats:
        """A few products with each term cost less than summing the terms."""
        if "matrix" in vars(self) or len(self.terms) * vectors.shape[1] > _MAX_UNSUMMED_PRODUCTS:
            return self.matrix @ vectors
        products = (factor * (term @ vectors) for factor, term in zip(self.factors, self.terms, strict=True))
        return sum(products, np.zeros(vectors.shape))

    @cached_property
    def matrix(self) -> scipy.sparse.csr_array:
        pairs = zip(self.factors, self.terms, strict=True)
        scaled_terms = [term if factor == 1 else factor * term for factor, term in pairs]
        return (
            sum(scaled_terms[1:], scaled_terms[0]) if scaled_terms else scipy.sparse.csr_array((self.size, self.size))
        )


class TermAssembler:
    """Assembles the terms of affine operators on one discretisation, and keeps those that are fixed."""

    def __init__(self, discretisation: Discretisation) -> None:
        self.discretisation = discretisation
        self._fixed_terms = BoundedCache[object, Any](100_000)
        self._latest_terms = BoundedCache[object, BoundedCache[object, Any]](100_000)
        self._offsets = Formula(*discretisation.weak_form.offsets)

    def assemble_matrix(self, operator: AffineOperator, inputs: Inputs) -> AffineMatrix:
        terms, keys = self._assemble_terms(operator, inputs, Discretisation.assemble_matrix)
        return AffineMatrix(self.discretisation.size, evaluate_factors(operator, inputs), terms, keys)

    def assemble_vectors(self, operator: AffineOperator, inputs: Inputs) -> Floats:
        """Return the terms without their factors, with shape (unknowns, terms)."""
        terms, _ = self._assemble_terms(operator, inputs, Discretisation.assemble_vector)
        return np.reshape(terms, (len(terms), self.discretisation.size)).T

    def assemble_sum(self, operator: AffineOperator, inputs: Inputs) -> Floats:
        return self.assemble_vectors(operator, inputs) @ evaluate_factors(operator, inputs)

    def compute_initial_offsets(self) -> Floats:
        """Return the median of the varying part of each field's initial values, at the reference values."""
        discretisation = self.discretisation
        fields = range(len(discretisation.spaces))
        formula = Formula(*(discretisation.weak_form.split_initial_value(field)[1] for field in fields))
        centres = discretisation.mesh.base.corners.mean(axis=1)
        coordinates = bind_coordinates(discretisation.pde_system.domain.coordinates, centres)
        samples = formula.evaluate_columns({**discretisation.reference_values, **coordinates}, (len(centres),))
        return np.median(np.nan_to_num(samples, posinf=0, neginf=0), axis=0)

    def build_offset_state(self, values: Values) -> Floats:
        return self.discretisation.build_constant_state(self._offsets.evaluate_columns(values, ()))

    def _assemble_terms(
        self, operator: AffineOperator, inputs: Inputs, assemble: Any
    ) -> tuple[list[Any], list[object]]:
        discretisation = self.discretisation.move_to(inputs)
        terms = []
        keys: list[object] = []
        for index, (term, is_fixed) in enumerate(zip(operator.operators, operator.is_fixed, strict=True)):
            assemble_term = partial(assemble, discretisation, term, inputs)
            key = (operator, index) if is_fixed and discretisation is self.discretisation else None
            if key:
                terms.append(self._fixed_terms.get_or_compute(key, assemble_term))
            else:
                # Experiments are solved in turn at the same parameter values, and differ only in some terms.
                names = sorted(inputs.keys() & {name for integral in term for name in integral.names})
                latest = self._latest_terms.get_or_compute((operator, index), partial(BoundedCache, 1))
                terms.append(latest.get_or_compute((discretisation, *(inputs[name] for name in names)), assemble_term))
            keys.append(key)
        return terms, keys


def evaluate_factors(operator: AffineOperator, inputs: Inputs, shape: tuple[int, ...] = ()) -> Floats:
    factors = operator.factors.evaluate_columns(inputs, shape)
    if not np.isfinite(factors).all():
        times = np.broadcast_to(inputs.get(TIME, 0), shape)[~np.isfinite(factors).all(axis=-1)]
        location = f" at {TIME} = {times[0]:.10g}" if shape else ""
        raise UndefinedError(f"an equation or condition has no finite value{location}; {NON_FINITE_HINT}")
    return factors


@dataclass(frozen=True)
class InitialData:
    """What starts a linear problem in time, apart from its load.

    Attributes:
        offset: The state from which y is measured: uniform, or else the steady state at a steady start.
        mass: M·y at the start.
        jumps: The jump of M·y at the time of each impulse, in ascending order.
    """

    offset: Floats
    mass: Floats
    jumps: dict[float, Floats]

    @classmethod
    def from_conditions(cls, assembler: TermAssembler, values: Values, inputs: Inputs) -> InitialData:
        """`inputs` add those of `WeakForm.offsets` to `values`."""
        weak_form = assembler.discretisation.weak_form
        time = weak_form.pde_system.time
        assert time is not None
        breakpoints = time.breakpoint_finder(values)
        zero = np.zeros(assembler.discretisation.size)
        jumps = dict.fromkeys(list_impulse_times(breakpoints), zero)
        for operator, impulse_time in zip(weak_form.affine_impulses, breakpoints.impulses.tolist(), strict=True):
            if impulse_time in jumps:
                strengths = assembler.assemble_sum(operator, {**inputs, TIME: impulse_time})
                jumps[impulse_time] = jumps[impulse_time] - strengths
        if time.initial_values:
            mass = assembler.assemble_sum(weak_form.affine_initial_mass, inputs)
            return cls(assembler.build_offset_state(inputs), mass, jumps)
        steady_inputs = time.build_steady_inputs(values, time.steady_state_time)
        discretisation = assembler.discretisation.move_to(values)
        stiffness = assembler.assemble_matrix(weak_form.affine_stiffness, steady_inputs).matrix
        load = -assembler.assemble_sum(weak_form.affine_load, steady_inputs)
        state = discretisation.factorise_matrix(stiffness).solve(load)
        # In time, the state of such a scalar is its integral from the start.
        state[discretisation.starts[list(time.integrated_scalars)]] = 0
        return cls(state, zero, jumps)


class LinearProblem:
    """The problem at one set of parameter values. Its state y is measured from `offset`.

    Attributes:
        stiffness: K.
        mass: M, which is zero for a steady problem.
        inputs: The right-hand sides that excite the state, with shape (unknowns, inputs). For a steady problem it is
            B. Otherwise it is M·y at the start, then the jump of M·y at each of `impulse_times`, then B.
        load_terms: The terms of B, without their factors.
        forcing: g, or None for a steady problem.
    """

    def __init__(self, assembler: TermAssembler, values: Values, field_offsets: Floats) -> None:
        """`field_offsets` are the inputs of `WeakForm.offsets`."""
        self.discretisation = assembler.discretisation.move_to(values)
        self.values = values
        weak_form = self.discretisation.weak_form
        time = weak_form.pde_system.time
        offset_inputs = {get_offset_name(field): offset for field, offset in enumerate(field_offsets)}
        inputs = {**values, **offset_inputs, STEADY_STATE_INDICATOR: 0.0}
        self.stiffness = assembler.assemble_matrix(weak_form.affine_stiffness, inputs)
        self.mass = assembler.assemble_matrix(weak_form.affine_mass, inputs)
        self.load_terms = -assembler.assemble_vectors(weak_form.affine_load, inputs)
        self.forcing: Forcing | None = None
        self.impulse_times: list[float] = []
        if time is None:
            self.offset = assembler.build_offset_state(inputs)
            self.inputs = self.load_terms @ evaluate_factors(weak_form.affine_load, inputs)[:, None]
            return
        self.forcing = _fit_load_factors(weak_form.affine_load, inputs, time.breakpoint_finder(values).edges)
        loads = self.load_terms @ self.forcing.modes
        initial = InitialData.from_conditions(assembler, values, inputs)
        self.offset = initial.offset
        if time.initial_values is None:
            loads[:, 0] -= self.stiffness.matrix @ self.offset
        self.impulse_times = list(initial.jumps)
        self.inputs = np.column_stack([initial.mass, *initial.jumps.values(), loads])


def _fit_load_factors(load: AffineOperator, inputs: Inputs, edges: Floats) -> Forcing:
    if TIME not in load.factors.names:
        return Forcing(evaluate_factors(load, inputs)[:, None], edges, np.ones((len(edges) - 1, 1)))
    forcing = fit_amplitudes(
        lambda times: evaluate_factors(load, {**inputs, TIME: times}, times.shape), edges, _FORCING_TOLERANCE
    )
    if forcing is None:
        raise TooManyModesError("the forcing has too many independent functions of time")
    return forcing
