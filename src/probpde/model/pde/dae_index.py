"""Scalars of DAE index 2, such as the pressure gradient that maintains a prescribed flow rate.

No algebraic constraint determines such a scalar. To reduce the index, its time integral becomes the state variable,
and the scalar is the time derivative of that.
"""

from collections.abc import Collection, Sequence

import numpy as np
import scipy.sparse
import sympy
from scipy.sparse.csgraph import maximum_bipartite_matching
from sympy import Expr, Symbol

from probpde.errors import create_unsupported_error
from probpde.model.formulas.expressions import TIME, Delta, DerivativeSymbols, Step, get_symbol_names
from probpde.model.pde.scalars import IntegralExpression
from probpde.numerics.functionals import Term


def find_index_two_scalars(
    derivative_symbols: DerivativeSymbols, field_residuals: Sequence[Expr], integrals: Sequence[IntegralExpression]
) -> list[int]:
    """Return the variable indices of the scalars that no algebraic constraint determines.

    A field equation or a boundary condition can determine many scalars, but a scalar's equation only one. Each
    scalar that is selected puts a time derivative into its equations, which are then no longer constraints.

    Args:
        derivative_symbols: Those of the space-time problem.
        field_residuals: The field equations and the boundary conditions.
        integrals: The terms of the scalars' equations.
    """
    if not derivative_symbols.scalars:
        return []
    time_axis = derivative_symbols.coordinates.index(TIME)

    def list_terms(expression: Expr) -> list[Term]:
        return derivative_symbols.find_terms(derivative_symbols.expand_derivatives(expression))

    scalar_equations = []
    for row in range(len(derivative_symbols.scalars)):
        integrands = [integral.expression for integral in integrals if integral.row == row]
        scalar_equations.append(list_terms(sympy.Tuple(*integrands)))
    # The strength of a surface source appears in the constraint on the flux across that surface.
    field_equations = [list_terms(residual) for residual in [*field_residuals, *_list_source_terms(field_residuals)]]

    all_equations = (*scalar_equations, *field_equations)
    differential_variables = {term.field for terms in all_equations for term in terms if term.orders[time_axis]}
    scalar_indices = range(len(derivative_symbols.fields), len(derivative_symbols.variables))
    algebraic_scalars = set(scalar_indices) - differential_variables
    index_two_scalars: list[int] = []

    def get_constrained_variables(terms: Collection[Term]) -> set[int]:
        is_differential = any(_is_rate(term, time_axis, index_two_scalars) for term in terms)
        return set() if is_differential else {term.field for term in terms}

    while True:
        determined = map(get_constrained_variables, field_equations)
        candidates = sorted(algebraic_scalars.difference(index_two_scalars, *determined))
        incidence = [np.isin(candidates, list(get_constrained_variables(terms))) for terms in scalar_equations]
        matched_rows = maximum_bipartite_matching(scipy.sparse.csr_array(np.array(incidence, dtype=int)))
        if matched_rows.min(initial=0) >= 0:
            break
        index_two_scalars.append(candidates[int(matched_rows.argmin())])

    for expression in [*field_residuals, *(integral.expression for integral in integrals)]:
        _reject_nonlinear_rates(
            derivative_symbols.expand_derivatives(expression), index_two_scalars, derivative_symbols
        )
    return index_two_scalars


def _list_source_terms(residuals: Sequence[Expr]) -> list[Expr]:
    """Return the additive terms of `residuals` that contain a `delta()` in space."""
    addends = [addend for residual in residuals for addend in sympy.Add.make_args(residual)]
    return [addend for addend in addends if any(TIME not in get_symbol_names(delta) for delta in addend.atoms(Delta))]


def _is_rate(term: Term, time_axis: int, index_two_scalars: Collection[int]) -> bool:
    return bool(term.orders[time_axis]) or term.field in index_two_scalars


def _reject_nonlinear_rates(
    expression: Expr, index_two_scalars: Sequence[int], derivative_symbols: DerivativeSymbols
) -> None:
    """Each of `index_two_scalars` becomes a time derivative, in which `expression` must be linear."""
    time_axis = derivative_symbols.coordinates.index(TIME)
    terms = derivative_symbols.find_terms(expression)
    rates = [derivative_symbols.get_symbol(term) for term in terms if _is_rate(term, time_axis, index_two_scalars)]
    for index in index_two_scalars:
        scalar = Symbol(derivative_symbols.variables[index])
        if expression.has(scalar) and sympy.Tuple(expression.diff(scalar), *expression.atoms(Step)).has(*rates):
            raise create_unsupported_error(
                f"a scalar that enters nonlinearly and is fixed only through rates of change, as {scalar.name} is"
            )
