"""Expressions over the nodes of a mesh, and their derivatives by forward-mode automatic differentiation.

A *nodal* expression has a value at each node. A *location* selects some of them, such as the left node of each cell.
So the whole discretisation is one `Formula`, in which a coefficient is computed once for all the terms that need it.
SymPy's own derivatives would flatten products and merge powers, which repeats the expensive operations.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.arithmetic import OrderedSum, Quotient
from probpde.model.formulas.expressions import Apply, Equal, Maximum, Step, Where

LEFT = "(left)"
"""The location of the left node of each cell."""
RIGHT = "(right)"
VALUE = "(value)"
"""The name of the callable that selects the value from a pair of a value and a derivative."""
DERIVATIVE = "(derivative)"

# Added to the base of a power in the denominator of its derivative, which is then zero where the power is.
_TINY = sympy.Float(1e-300)


class Unknown(NamedTuple):
    """A scalar unknown, or a field at all nodes or at a `location`."""

    name: str
    location: str | None = None


type Differential = dict[Unknown, Expr]


class StencilAlgebra:
    def __init__(self, unknown_names: Collection[str], nodal_names: Collection[str]) -> None:
        """`nodal_names` are the inputs that have a value at each node, whether or not they are unknowns."""
        self._unknown_names = frozenset(unknown_names)
        self.nodal_names = set(nodal_names)
        self._names: dict[Expr, frozenset[str]] = {}
        self._differentials: dict[Expr, Differential] = {}

    def get_names(self, expression: Expr) -> frozenset[str]:
        """Return the symbol names in `expression`, in a time that is linear in its distinct subexpressions."""
        if expression not in self._names:
            own_names = [expression.name] if expression.is_Symbol else []
            self._names[expression] = frozenset(own_names).union(*map(self.get_names, expression.args))
        return self._names[expression]

    def locate_expression(self, expression: Expr, location: str, replacements: Mapping[str, Expr]) -> Expr:
        """Return the nodal `expression` at `location`. `replacements` are symbols that have other values there."""

        def has_replacement(part: Expr) -> bool:
            return not self.get_names(part).isdisjoint(replacements)

        if not has_replacement(expression):
            is_nodal = not self.get_names(expression).isdisjoint(self.nodal_names)
            return Apply(Symbol(location), expression) if is_nodal else expression
        if expression.is_Symbol:
            return replacements[expression.name]
        arguments = list(expression.args)
        if expression.is_Mul:
            nodal_factor = sympy.Mul(*(factor for factor in arguments if not has_replacement(factor)))
            arguments = [nodal_factor, *filter(has_replacement, arguments)]
        return expression.func(*(self.locate_expression(part, location, replacements) for part in arguments))

    def compute_differential(self, expression: Expr) -> Differential:
        """Return the nonzero derivatives of `expression` with respect to the unknowns."""
        if self.get_names(expression).isdisjoint(self._unknown_names):
            return {}
        if expression not in self._differentials:
            differential = self._apply_chain_rule(expression)
            self._differentials[expression] = {key: value for key, value in differential.items() if value != 0}
        return self._differentials[expression]

    def _apply_chain_rule(self, expression: Expr) -> Differential:
        if expression.is_Symbol:
            return {Unknown(expression.name): sympy.S.One}
        if isinstance(expression, Step | Equal):
            return {}
        if isinstance(expression, Apply):
            return self._differentiate_application(*expression.args)
        differentials = [self.compute_differential(argument) for argument in expression.args]
        unknowns = dict.fromkeys(unknown for differential in differentials for unknown in differential)
        rows = {unknown: [part.get(unknown, sympy.S.Zero) for part in differentials] for unknown in unknowns}
        if isinstance(expression, Where):
            return {unknown: Where(expression.args[0], *row[1:]) for unknown, row in rows.items()}
        if isinstance(expression, Maximum):
            is_first = Step(OrderedSum(expression.args[0], -expression.args[1]))
            return {
                unknown: OrderedSum(second, multiply(is_first, OrderedSum(first, -second)))
                for unknown, (first, second) in rows.items()
            }
        partials = [
            _differentiate_argument(expression, index) if differential else sympy.S.Zero
            for index, differential in enumerate(differentials)
        ]
        return {unknown: OrderedSum(*map(multiply, partials, row, strict=True)) for unknown, row in rows.items()}

    def _differentiate_application(self, function: Symbol, operand: Expr) -> Differential:
        if function.name == VALUE:
            derivative = Apply(Symbol(DERIVATIVE), operand)
            inner = self.compute_differential(operand.args[1])
            return {unknown: multiply(derivative, value) for unknown, value in inner.items()}
        differential = {}
        for unknown, value in self.compute_differential(operand).items():
            location = function.name if unknown.name in self.nodal_names else None
            differential[Unknown(unknown.name, location)] = self.locate_expression(value, function.name, {})
        return differential


def multiply(*factors: Expr) -> Expr:
    """Return the product, with each compound factor evaluated as it stands."""
    return sympy.Mul(*(OrderedSum(factor) if _is_compound(factor) else factor for factor in factors))


def _is_compound(factor: Expr) -> bool:
    return bool(factor.is_Add or (factor.is_Mul and (len(factor.args) > 2 or not factor.args[0].is_Number)))


def _differentiate_argument(expression: Expr, index: int) -> Expr:
    """Return the derivative of `expression` with respect to its argument at `index`."""
    arguments = list(expression.args)
    if isinstance(expression, sympy.Add | OrderedSum):
        return sympy.S.One
    if expression.is_Mul:
        return sympy.Mul(*arguments[:index], *arguments[index + 1 :])
    if isinstance(expression, Quotient):
        return Quotient(-expression if index else 1, arguments[1])
    if expression.is_Pow and index == 0:
        base, exponent = arguments
        if exponent.is_Integer and exponent > 0:
            return exponent * base ** (exponent - 1)
        return exponent * Quotient(expression, OrderedSum(base, _TINY))
    if expression.is_Pow:
        return expression * sympy.log(OrderedSum(arguments[0], _TINY))
    placeholder = sympy.Dummy()
    function = expression.func(*arguments[:index], placeholder, *arguments[index + 1 :])
    return function.diff(placeholder).xreplace({placeholder: arguments[index]})
