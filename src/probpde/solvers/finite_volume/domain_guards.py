"""Fractional powers and tables, extended beyond their domains so that an iterate may undershoot.

A concentration of −1e-12 must not make `sqrt(c)` NaN. `checks.py` tests that the solution itself stays in the domain.
"""

import math
from collections.abc import Collection

from sympy import Expr

from probpde.model.formulas.expressions import Maximum, get_symbol_names
from probpde.model.formulas.lookup_tables import Lookup
from probpde.model.formulas.structure import is_non_negative


class DomainGuards:
    """Attributes:
    has_clipped: Whether any argument was clipped.
    """

    def __init__(self, variable_names: Collection[str], derivative_names: Collection[str]) -> None:
        """Only arguments that contain some of `variable_names` and none of `derivative_names` are clipped."""
        self.has_clipped = False
        self._variable_names = variable_names
        self._derivative_names = derivative_names
        self._results: dict[Expr, Expr] = {}

    def clip_arguments(self, expression: Expr) -> Expr:
        if not expression.args:
            return expression
        if expression not in self._results:
            arguments = [self.clip_arguments(argument) for argument in expression.args]
            if _is_fractional_power(expression) and not expression.exp.is_negative:
                if not is_non_negative(arguments[0]):
                    arguments[0] = self._clip_below(arguments[0], 0)
            elif isinstance(expression, Lookup):
                table = arguments[0]
                arguments[1] = self._clip_below(arguments[1], float(table.knots[0]))
                if table.max_argument < math.inf:
                    arguments[1] = -self._clip_below(-arguments[1], -table.max_argument)
            is_unchanged = tuple(arguments) == expression.args
            self._results[expression] = expression if is_unchanged else expression.func(*arguments)
        return self._results[expression]

    def _clip_below(self, argument: Expr, limit: float) -> Expr:
        names = get_symbol_names(argument)
        if names.isdisjoint(self._variable_names) or not names.isdisjoint(self._derivative_names):
            return argument
        self.has_clipped = True
        return Maximum(argument, limit)


def _is_fractional_power(expression: Expr) -> bool:
    return bool(expression.is_Pow and not expression.exp.is_Integer)
