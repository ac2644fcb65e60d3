"""Sums, quotients and powers that SymPy cannot rearrange, so that a formula is rounded as it is written.

SymPy collects like terms, distributes numbers over sums and distributes powers over products. Then
(1 − step(x)) + 1e-20·step(x) is 0 for x > 0, and (J/1e10)^35 has the coefficient 1e-350. The factors of a product
may still be reordered, which changes only the last digit.
"""

from collections.abc import Sequence
from typing import Any

import sympy
from sympy import Expr, Symbol
from sympy.printing.precedence import PRECEDENCE


class OrderedSum(Expr):
    """The sum of its arguments from left to right. With one argument, it acts as parentheses around a product."""

    is_commutative = True

    def __new__(cls, *terms: Expr) -> Expr:
        remaining = [term for term in map(sympy.S, terms) if not (term.is_Number and term.is_zero)]
        while len(remaining) > 1 and remaining[0].is_Number and remaining[1].is_Number:
            remaining[:2] = [remaining[0] + remaining[1]]
        if not remaining:
            return sympy.S.Zero
        if len(remaining) == 1 and not (remaining[0].is_Add or remaining[0].is_Mul):
            return remaining[0]
        return super().__new__(cls, *remaining)

    def _eval_derivative(self, symbol: Symbol) -> Expr:
        return OrderedSum(*(term.diff(symbol) for term in self.args))

    def _sympystr(self, printer: Any) -> str:
        return "(" + " + ".join(map(printer.doprint, self.args)).replace("+ -", "- ") + ")"


class Quotient(Expr):
    """A division with one rounding: 35/100 equals 0.35, and 35·0.01 does not."""

    is_commutative = True

    def __new__(cls, numerator: Expr, divisor: Expr) -> Expr:
        numerator, divisor = sympy.S(numerator), sympy.S(divisor)
        if numerator.is_Number or divisor.is_zero:
            return numerator / divisor
        return super().__new__(cls, numerator, divisor)

    def _eval_derivative(self, symbol: Symbol) -> Expr:
        numerator, divisor = self.args
        return (numerator.diff(symbol) - self * divisor.diff(symbol)) / divisor

    def _sympystr(self, printer: Any) -> str:
        numerator, divisor = (printer.parenthesize(part, PRECEDENCE["Mul"]) for part in self.args)
        return f"({numerator}/{divisor})"


def build_power(base: Expr, exponent: Expr) -> Expr:
    """Return a power that is not distributed over `base`, since powers of its factors may overflow or underflow."""
    return sympy.Pow(OrderedSum(base) if base.is_Mul else base, exponent)


def list_summands(expression: Expr) -> Sequence[Expr]:
    """Return the terms of a `sympy.Add` or an `OrderedSum`, with nested sums flattened."""
    if not isinstance(expression, sympy.Add | OrderedSum):
        return [expression]
    return [summand for term in expression.args for summand in list_summands(term)]
