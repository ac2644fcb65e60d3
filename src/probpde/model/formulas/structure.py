"""Properties that are evident from the structure of an expression."""

import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.arithmetic import OrderedSum
from probpde.model.formulas.expressions import Maximum, Step


def is_non_negative(expression: Expr) -> bool:
    """False means only that it is not evident."""
    if expression.is_Number:
        return bool(expression >= 0)
    if isinstance(expression, Maximum):
        return any(map(is_non_negative, expression.args))
    if isinstance(expression, sympy.Add | sympy.Mul | OrderedSum):
        return all(map(is_non_negative, expression.args))
    return bool(expression.is_Pow and not expression.exp.is_odd)


def find_affine_coefficient(expression: Expr, symbol: Symbol) -> Expr | None:
    """Return the coefficient of `symbol`, or None unless `expression` is affine in it."""
    coefficient = expression.diff(symbol)
    return None if sympy.Tuple(coefficient, *expression.atoms(Step)).has(symbol) else coefficient
