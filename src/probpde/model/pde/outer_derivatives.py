"""The outermost derivatives of an expression, from which interface conditions and divergence forms are derived."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.expressions import DeferredDerivative, DerivativeSymbols
from probpde.numerics.functionals import Term


class OuterDerivative(NamedTuple):
    """∂(operand)/∂x_axis. The operand may contain further deferred derivatives."""

    operand: Expr
    axis: int


class OuterDerivatives:
    """An expression as a function of its outermost derivatives.

    Attributes:
        expression: The expression, with a placeholder symbol for each outermost `DeferredDerivative`.
        derivatives: The derivative that each placeholder, and each symbol such as `u_xy`, stands for.
            A mixed derivative is attributed to the first of its axes.
        expansions: The expanded derivative that each placeholder stands for.
    """

    def __init__(
        self, expression: Expr, derivative_symbols: DerivativeSymbols, other_symbols: Sequence[DerivativeSymbols] = ()
    ) -> None:
        """`other_symbols` are further tables whose symbols count as derivatives, such as those of time derivatives."""
        placeholders = {deferred: sympy.Dummy() for deferred in expression.atoms(DeferredDerivative)}
        self.expression = expression.xreplace(placeholders)
        self.derivatives: dict[Symbol, OuterDerivative] = {}
        self.expansions: dict[Symbol, Expr] = {}
        for deferred, placeholder in placeholders.items():
            if self.expression.has(placeholder):
                operand, axis = deferred.args
                self.derivatives[placeholder] = OuterDerivative(operand, int(axis))
                self.expansions[placeholder] = derivative_symbols.expand_derivatives(deferred)
        for symbol_table in (derivative_symbols, *other_symbols):
            for term in symbol_table.find_terms(self.expression):
                if any(term.orders):
                    self.derivatives[symbol_table.get_symbol(term)] = _factor_out_first_axis(term, symbol_table)

    def restore_derivatives(self, expression: Expr) -> Expr:
        """Replace each placeholder in `expression` by its expanded derivative."""
        return expression.xreplace(self.expansions)


def get_derivative_order(expression: Expr, derivative_symbols: DerivativeSymbols) -> int:
    """Return the highest total order of a field's derivative in the expanded `expression`."""
    return max((sum(term.orders) for term in derivative_symbols.find_terms(expression)), default=0)


def _factor_out_first_axis(term: Term, derivative_symbols: DerivativeSymbols) -> OuterDerivative:
    axis = int(np.flatnonzero(term.orders)[0])
    orders = list(term.orders)
    orders[axis] -= 1
    return OuterDerivative(derivative_symbols.get_symbol(Term(term.field, tuple(orders))), axis)
