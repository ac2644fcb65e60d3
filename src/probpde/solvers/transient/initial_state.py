"""The initial state on the local engine's nodes: from the initial conditions, or from the steady problem."""

from dataclasses import dataclass

import numpy as np
import sympy

from probpde.errors import NON_FINITE_HINT, SolveError, UndefinedError
from probpde.model.formulas.analytic_fields import AnalyticFields
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Mask, Values
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.collocation.equations import CollocationEquations
from probpde.solvers.discrete_equations import AbstractDiscreteEquations, NewtonSolution
from probpde.solvers.local_engine.posterior import LocalField
from probpde.solvers.nonlinear.deflation import DeflatedSearch
from probpde.solvers.nonlinear.initial_guesses import build_initial_guesses
from probpde.solvers.transient.semidiscretisation import Semidiscretisation


@dataclass(frozen=True)
class InitialState:
    offsets: Floats
    """The constant from which each field and scalar is measured."""
    state: Floats
    """Close to the initial conditions, but not yet satisfying the constraints."""
    term_values: Floats
    """Shape (terms, evaluation points): the terms of the initial conditions, minus the offsets."""

    def with_zero_offsets(self, discretisation: Semidiscretisation, is_selected: Mask) -> InitialState:
        """Return the same state with the selected variables measured from zero, to keep their precision near it."""
        removed_offsets = self.offsets * is_selected
        state = self.state.copy()
        for indices, offset in zip(discretisation.value_indices, removed_offsets, strict=False):
            state[indices] += offset
        term_values = self.term_values.copy()
        for layer, term in enumerate(discretisation.terms):
            if not any(term.orders):
                term_values[layer, : len(discretisation.points)] += removed_offsets[term.field]
        return InitialState(self.offsets - removed_offsets, state, term_values)


def evaluate_initial_conditions(discretisation: Semidiscretisation, values: Values) -> InitialState:
    """Return the state that the initial conditions give. Variables without one start from a guess."""
    system = discretisation.system
    initial_conditions = discretisation.time_dependence.initial_values
    assert initial_conditions is not None
    initial_function = initial_conditions.bind_values(values)
    guess = build_initial_guess(discretisation.pde_system, values)
    state = np.zeros(discretisation.size)
    offsets = np.zeros(discretisation.variable_count)
    for variable_index in range(discretisation.variable_count):
        indices = discretisation.value_indices[variable_index]
        points = system.stencil_nodes.points[system.operator.node[indices]]
        function = initial_function if variable_index in initial_conditions.expressions else guess
        nodal_values = function(Functionals.from_points(points, variable_index))
        is_finite = np.isfinite(nodal_values)
        if not is_finite.all():
            location = system.pde_system.domain.format_point(system.stencil_nodes.points[is_finite.argmin()])
            raise UndefinedError(f"the initial values are not finite at {location}; {NON_FINITE_HINT}")
        offsets[variable_index] = np.median(nodal_values)
        state[indices] = nodal_values - offsets[variable_index]

    points = discretisation.points
    term_values = np.zeros((len(discretisation.terms), discretisation.point_count))
    for layer in {layer for group in discretisation.groups for layer in group.rate_layers}:
        term = discretisation.terms[layer]
        offset = 0.0 if any(term.orders) else offsets[term.field]
        term_values[layer, : len(points)] = initial_function(Functionals.from_term(term, points)) - offset
    return InitialState(offsets, state, term_values)


def build_initial_guess(pde_system: PdeSystem, values: Values) -> Mean:
    """Return the first iterate for the variables of the spatial `pde_system` that have no initial condition."""
    time_dependence = pde_system.time
    assert time_dependence is not None
    # A scalar that enters nonlinearly is often a divisor, or has a zero derivative at 0, so it starts from 1.
    expressions: dict[int, sympy.Expr] = {
        term.field: sympy.S.One
        for form in pde_system.forms
        for term in form.nonlinear_terms
        if term.field >= len(pde_system.fields)
    }
    if pde_system.initial_guess:
        expressions |= pde_system.initial_guess.expressions
    formulas = AnalyticFields(expressions, pde_system.domain.coordinates)
    return formulas.bind_values(time_dependence.build_steady_inputs(values, time_dependence.start))


def find_steady_state(equations: AbstractDiscreteEquations) -> NewtonSolution:
    """Return the first solution that the search finds for the nonlinear problem just before the initial time."""
    search = DeflatedSearch(equations, build_initial_guesses(equations.pde_system, equations.values), [])
    solution = next(search.iterate_solutions(), None)
    if solution is None:
        raise SolveError("no steady state was found for the initial condition; if one exists, give it a [guess]")
    return solution


def solve_steady_initial_state(
    discretisation: Semidiscretisation, steady_problem: CollocationEquations
) -> InitialState:
    """Return the solution of `steady_problem`, the problem just before the initial time."""
    pde_system = discretisation.pde_system
    values = steady_problem.values
    if pde_system.is_linear:
        rows, rhs = steady_problem.assemble_rows(None)
        field = steady_problem.factorise(rows)(rhs, values)
    else:
        field = find_steady_state(steady_problem).field
    assert isinstance(field, LocalField)
    source_strengths = [float(source.strength_formula(values)) for source in pde_system.point_sources]
    state = np.r_[field.deviation, source_strengths]
    term_values = (discretisation.term_matrix @ state).reshape(len(discretisation.terms), -1)
    return InitialState(field.offsets, state, term_values)
