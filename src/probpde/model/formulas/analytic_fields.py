"""Fields given by formulas: an initial guess, an initial condition, or the singular part of a point source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr

from probpde.errors import InputError, prefix_errors, suggest_name
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import get_symbol_names
from probpde.model.formulas.forms import bind_coordinates
from probpde.model.formulas.namespace import Namespace
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals, Mean, Term


class AnalyticFields:
    """An expression for some of the fields, by field index. The other fields are zero."""

    def __init__(self, expressions: Mapping[int, Expr], coordinates: Sequence[str]) -> None:
        self.expressions = dict(expressions)
        self.names = set[str]().union(*map(get_symbol_names, expressions.values()))
        self._coordinates = coordinates
        self._derivatives: dict[Term, Formula] = {}

    def apply_functionals(self, functionals: Functionals, values: Values) -> Floats:
        """Return the value of each functional at the parameter `values`, with shape (functionals,)."""
        inputs = {**values, **bind_coordinates(self._coordinates, functionals.points)}
        point_values = np.zeros(len(functionals.points))
        for term, weights in zip(functionals.terms, functionals.weights.T, strict=True):
            if term.field in self.expressions:
                term_values = self._get_derivative(term)(inputs)
                # A term that is not finite at a point must not contribute where its weight is zero.
                with np.errstate(invalid="ignore"):
                    point_values += np.where(weights != 0, weights * term_values, 0)
        return functionals.apply_sums(point_values)

    def bind_values(self, values: Values) -> Mean:
        """Return `apply_functionals` with the parameter `values` bound, as a picklable callable."""
        return _BoundFields(self, values)

    def _get_derivative(self, term: Term) -> Formula:
        if term not in self._derivatives:
            expression = self.expressions[term.field]
            for name, order in zip(self._coordinates, term.orders, strict=True):
                for _ in range(order):
                    expression = expression.diff(sympy.Symbol(name))
            self._derivatives[term] = Formula(expression)
        return self._derivatives[term]


@dataclass(frozen=True, eq=False)
class _BoundFields:
    formulas: AnalyticFields
    values: Values

    def __call__(self, functionals: Functionals) -> Floats:
        return self.formulas.apply_functionals(functionals, self.values)


def parse_initial_guess(spec: Mapping[str, str | float], namespace: Namespace) -> AnalyticFields:
    """Parse the `[guess]` table, which gives a formula for some of the fields and scalars."""
    derivative_symbols = namespace.derivative_symbols
    expressions = {}
    for name, formula in spec.items():
        with prefix_errors(f"guess.{name}"):
            if name not in derivative_symbols.variables:
                raise InputError(f"this is not a field; {suggest_name(name, derivative_symbols.variables)}")
            expression = namespace.parse_scalar(formula)
            if name in derivative_symbols.scalars and derivative_symbols.find_spatial_dependencies(expression):
                raise InputError(f"the scalar '{name}' has no spatial coordinates, so its guess cannot vary in space")
            if not get_symbol_names(expression) <= {*namespace.coordinates, *namespace.parameters}:
                raise InputError("a guess may use only coordinates, constants and parameters")
        expressions[derivative_symbols.variables.index(name)] = expression
    return AnalyticFields(expressions, namespace.coordinates)
