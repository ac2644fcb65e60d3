"""The affine decomposition of an operator: a sum of factors of the parameters and time, times spatial operators."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

import sympy
from sympy import Expr

from probpde.model.formulas.arithmetic import OrderedSum, Quotient
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import Where, get_symbol_names
from probpde.solvers.galerkin.integrals import Integral, Key, Operator, PointRegion, Region

type _Products = dict[Expr, Expr]
"""A sum of products. Each key is a factor that is constant in space, and its value the other factor."""

# A product of sums with more terms stays whole, and is assembled again for each parameter value.
_MAX_PRODUCT_TERMS = 200


@dataclass(frozen=True, eq=False)
class AffineOperator:
    """The sum of `factors` times `operators`.

    Attributes:
        factors: They depend only on the parameters and time.
        operators: One for each factor.
        is_fixed: For each operator, whether it is free of parameters and time, so that it is assembled only once.
    """

    factors: Formula
    operators: Sequence[Operator]
    is_fixed: Sequence[bool]

    @property
    def operator_names(self) -> set[str]:
        return {name for operator in self.operators for integral in operator for name in integral.names}


def separate_operator(operator: Operator, varying_names: Set[str]) -> AffineOperator:
    """Split `operator` into terms. `varying_names` are those of the parameters, the unknown functions and time."""
    separator = _Separator(varying_names)
    groups: dict[tuple[Expr, bool], dict[Region, dict[Key, Expr]]] = defaultdict(lambda: defaultdict(dict))
    for integral in operator:
        is_moving = isinstance(integral.region, PointRegion) and not varying_names.isdisjoint(integral.region.names)
        for key, coefficient in integral.coefficients.items():
            for factor, remainder in separator.separate_expression(coefficient).items():
                if remainder != 0:
                    is_fixed = not is_moving and varying_names.isdisjoint(get_symbol_names(remainder))
                    coefficients = groups[factor, is_fixed][integral.region]
                    coefficients[key] = OrderedSum(coefficients.get(key, sympy.S.Zero), remainder)
    operators = [list(itertools.starmap(Integral, group.items())) for group in groups.values()]
    return AffineOperator(Formula(*(factor for factor, _ in groups)), operators, [is_fixed for _, is_fixed in groups])


class _Separator:
    """Subexpressions that need no separation stay as they are written, so they are rounded as written."""

    def __init__(self, varying_names: Set[str]) -> None:
        self._varying_names = varying_names
        self._results: dict[Expr, _Products] = {}

    def separate_expression(self, expression: Expr) -> _Products:
        if expression not in self._results:
            self._results[expression] = self._separate_new_expression(expression) or {sympy.S.One: expression}
        return self._results[expression]

    def _separate_new_expression(self, expression: Expr) -> _Products | None:
        names = get_symbol_names(expression)
        if names.isdisjoint(self._varying_names):
            return None
        if isinstance(expression, OrderedSum) and len(expression.args) == 1:
            return self.separate_expression(expression.args[0])
        if expression.is_Mul:
            return _multiply_sums([self.separate_expression(factor) for factor in expression.args])
        if isinstance(expression, Quotient):
            return self._separate_quotient(*expression.args)
        if expression.is_Pow and expression.exp.is_Integer:
            return self._separate_power(expression.base, int(expression.exp))
        if isinstance(expression, Where):
            return self._separate_where(*expression.args)
        is_sum = isinstance(expression, sympy.Add | OrderedSum)
        if names <= self._varying_names:
            return {expression: sympy.S.One}
        return _add_sums(map(self.separate_expression, expression.args)) if is_sum else None

    def _separate_quotient(self, numerator: Expr, divisor: Expr) -> _Products | None:
        reciprocal = self._separate_power(divisor, -1) or {sympy.S.One: 1 / divisor}
        return _multiply_sums([self.separate_expression(numerator), reciprocal])

    def _separate_power(self, base: Expr, exponent: int) -> _Products | None:
        products = self.separate_expression(base)
        if len(products) == 1 and abs(exponent) <= 4:
            return {factor**exponent: remainder**exponent for factor, remainder in products.items()}
        if get_symbol_names(base) <= self._varying_names:
            return {sympy.Pow(base, exponent): sympy.S.One}
        return _multiply_sums([products] * exponent) if 0 < exponent <= 4 else None

    def _separate_where(self, condition: Expr, if_true: Expr, if_false: Expr) -> _Products:
        is_uniform = get_symbol_names(condition) <= self._varying_names
        parts = []
        for index, branch in enumerate((if_true, if_false)):
            for factor, remainder in self.separate_expression(branch).items():
                arguments = [sympy.S.Zero, sympy.S.Zero]
                arguments[index] = factor if is_uniform else remainder
                selected = Where(condition, *arguments)
                parts.append({selected: remainder} if is_uniform else {factor: selected})
        return _add_sums(parts)


def _add_sums(sums: Iterable[_Products]) -> _Products:
    remainders = defaultdict(list)
    for products in sums:
        for factor, remainder in products.items():
            if factor != 0 and remainder != 0:
                remainders[factor].append(remainder)
    return {factor: OrderedSum(*summands) for factor, summands in remainders.items()}


def _multiply_sums(sums: Sequence[_Products]) -> _Products | None:
    if math.prod(map(len, sums)) > _MAX_PRODUCT_TERMS:
        return None
    terms = []
    for combination in itertools.product(*(products.items() for products in sums)):
        factors, remainders = zip(*combination, strict=True)
        terms.append({sympy.Mul(*factors): sympy.Mul(*remainders)})
    return _add_sums(terms)
