"""Storage terms: the functions S of the fields whose changes over a time step replace their time derivatives.

`diff(S, t)` is differenced as written. A term C(u)·u_t becomes the change of the antiderivative of C, so that no step
can pass over a latent heat, however narrow its range of temperatures.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.arithmetic import OrderedSum, Quotient
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME, Apply, Step, Where, get_symbol_names
from probpde.model.pde.time_events import BreakpointFinder
from probpde.numerics.arrays import Floats, Values
from probpde.solvers.finite_volume.stencil_algebra import VALUE

_RANGE_START = "(range start)"
_RANGE_WIDTH = "(range width)"
# Between breakpoints the integrand is nearly cubic. This many quadratic pieces then match it to about 1e-6.
_PIECES_PER_INTERVAL = 24
_GAUSS_FRACTIONS = 0.5 + math.sqrt(0.15) * np.array([-1, 0, 1])
_MONOMIALS_FROM_SAMPLES = np.linalg.inv(np.vander(_GAUSS_FRACTIONS, increasing=True))
# A table that is too short grows by this multiple of its length, up to the magnitude at which it gives NaN.
_EXTENSION_FACTOR = 3
_MAX_ARGUMENT = 1e60


class Integrand:
    """A function of one field and the parameters, whose antiderivative is tabulated."""

    def __init__(self, name: str, expression: Expr, field: Symbol) -> None:
        self.name = name
        self.field_name = field.name
        self.parameter_names = sorted(get_symbol_names(expression) - {field.name})
        self.formula = Formula(expression)
        # The search for jumps and narrow peaks in time applies to any argument.
        scaled = expression.xreplace({field: Symbol(_RANGE_START) + Symbol(_RANGE_WIDTH) * Symbol(TIME)})
        names = [*self.parameter_names, _RANGE_START, _RANGE_WIDTH]
        self._breakpoint_finder = BreakpointFinder([scaled], [], names, {TIME: (0.0, 1.0)})

    def find_knots(self, values: Values, start: float, stop: float) -> Floats:
        edges = self._breakpoint_finder({**values, _RANGE_START: start, _RANGE_WIDTH: stop - start}).edges
        indices = np.arange((len(edges) - 1) * _PIECES_PER_INTERVAL + 1) / _PIECES_PER_INTERVAL
        fractions = np.interp(indices, np.arange(len(edges)), edges)
        return np.unique(np.r_[start + (stop - start) * fractions[:-1], stop])


class AntiderivativeTable:
    """A piecewise cubic antiderivative, which is extended when an argument is outside its range."""

    def __init__(self, integrand: Integrand, values: Values, initial_arguments: Floats) -> None:
        self._integrand = integrand
        self._values = values
        self._origin = float(initial_arguments.min())
        margin = float(np.ptp(initial_arguments)) or abs(self._origin) / 8 or 1.0
        self._set_knots(integrand.find_knots(values, self._origin - margin, self._origin + 2 * margin))

    def __call__(self, arguments: Floats) -> tuple[Floats, Floats]:
        """Return the antiderivative and its derivative."""
        if arguments.min() < self._knots[0] or arguments.max() > self._knots[-1]:
            self._extend_range(arguments)
        start, inverse_width, offset, first, second, third = self._pieces.take(
            self._knots[1:-1].searchsorted(arguments, side="right"), axis=1
        )
        distance = arguments - start
        fraction = distance * inverse_width
        cubic_term = third * fraction
        antiderivative = offset + distance * (first + fraction * (second + cubic_term))
        return antiderivative, first + fraction * (2 * second + 3 * cubic_term)

    def _extend_range(self, arguments: Floats) -> None:
        knots = self._knots
        while -_MAX_ARGUMENT < arguments.min() < knots[0]:
            start = knots[0] - _EXTENSION_FACTOR * np.ptp(knots)
            knots = np.r_[self._integrand.find_knots(self._values, start, knots[0])[:-1], knots]
        while knots[-1] < arguments.max() < _MAX_ARGUMENT:
            stop = knots[-1] + _EXTENSION_FACTOR * np.ptp(knots)
            knots = np.r_[knots, self._integrand.find_knots(self._values, knots[-1], stop)[1:]]
        self._set_knots(knots)

    def _set_knots(self, knots: Floats) -> None:
        # The antiderivative is summed outwards from a fixed knot, so that an extension changes none of its values.
        knots = np.union1d(knots, [self._origin])
        widths = np.diff(knots)
        arguments = knots[:-1] + widths * _GAUSS_FRACTIONS[:, None]
        inputs = {**self._values, self._integrand.field_name: arguments}
        samples = self._integrand.formula.evaluate_columns(inputs, arguments.shape)[..., 0]
        coefficients = _MONOMIALS_FROM_SAMPLES @ samples / np.array([[1], [2], [3]])
        integrals = np.nan_to_num(widths * coefficients.sum(axis=0), posinf=0, neginf=0)
        origin_index = int(np.searchsorted(knots, self._origin))
        lower_offsets = -np.cumsum(integrals[:origin_index][::-1])[::-1]
        offsets = np.r_[lower_offsets, 0, np.cumsum(integrals[origin_index:-1])]
        self._knots = knots
        self._pieces = np.vstack([knots[:-1], 1 / widths, offsets, coefficients])


class BatchedTables:
    """One table for each row of the arguments."""

    def __init__(self, tables: Sequence[AntiderivativeTable]) -> None:
        self._tables = tables

    def __call__(self, arguments: Floats) -> tuple[Floats, Floats]:
        antiderivatives, derivatives = np.empty((2, *arguments.shape))
        for row, table in enumerate(self._tables):
            antiderivatives[row], derivatives[row] = table(arguments[row])
        return antiderivatives, derivatives


class StorageTerms:
    """Collects the storage terms of a system, and puts a symbol for the rate of each into its equations.

    Attributes:
        storages: By the symbol of its rate, each storage that occurs.
        integrands: Those whose antiderivatives occur in `storages`, as callable inputs.
    """

    def __init__(
        self, written_terms: Mapping[Expr, Expr], rates: Mapping[Symbol, Symbol], parameter_names: Collection[str]
    ) -> None:
        """`written_terms` are as in `TimeDependence.storage_terms`, and `rates` has the rate of each field."""
        self.storages: dict[Symbol, Expr] = {}
        self.integrands: list[Integrand] = []
        self._written_terms = written_terms
        self._rates = rates
        self._parameter_names = parameter_names

    def replace_written_terms(self, expression: Expr) -> Expr:
        terms = {rate: storage for rate, storage in self._written_terms.items() if expression.has(rate)}
        return expression.xreplace({rate: self._get_rate_symbol(storage) for rate, storage in terms.items()})

    def replace_capacity_terms(self, expression: Expr) -> Expr:
        """Return `expression` with each C(u)·u_t as the rate of an antiderivative, unless C is a polynomial."""
        for field, rate in self._rates.items():
            capacity = expression.diff(rate)
            is_affine = not sympy.Tuple(capacity, *expression.atoms(Step)).has(*self._rates.values(), *self.storages)
            if not is_affine or _is_polynomial(capacity, field):
                continue
            products = _separate_field(capacity, field, self._parameter_names)
            if products is not None:
                terms = [factor * self._build_rate(function, field) for factor, function in products]
                expression = OrderedSum(expression.xreplace({rate: sympy.S.Zero}), *terms)
        return expression

    def _build_rate(self, function: Expr, field: Symbol) -> Expr:
        """Return `function` times the rate of `field`."""
        if _is_polynomial(function, field):
            return function * self._rates[field]
        if function.is_Pow and function.base == field and function.exp != -1 and not function.exp.has(field):
            # A table could not represent a capacity that is infinite at zero.
            return self._get_rate_symbol(field ** (function.exp + 1) / (function.exp + 1))
        integrand = next((item for item in self.integrands if item.formula.expressions == (function,)), None)
        if integrand is None:
            integrand = Integrand(f"(antiderivative {len(self.integrands)})", function, field)
            self.integrands.append(integrand)
        return self._get_rate_symbol(Apply(Symbol(VALUE), Apply(Symbol(integrand.name), field)))

    def _get_rate_symbol(self, storage: Expr) -> Symbol:
        symbols = {value: symbol for symbol, value in self.storages.items()}
        symbol = symbols.get(storage, Symbol(f"(rate of storage {len(symbols)})"))
        self.storages[symbol] = storage
        return symbol


def _is_polynomial(expression: Expr, field: Symbol) -> bool:
    calls = [call for call in expression.atoms(sympy.Function, sympy.Pow) if call.has(field)]
    divisors = [quotient.args[1] for quotient in expression.atoms(Quotient)]
    is_polynomial = all(call.is_Pow and call.exp.is_Integer and call.exp > 0 for call in calls)
    return is_polynomial and not sympy.Tuple(*divisors).has(field)


def _separate_field(expression: Expr, field: Symbol, names: Collection[str]) -> list[tuple[Expr, Expr]] | None:
    """Return `expression` as a sum of products, or None if it is none.

    The first factor of each is free of `field`, and the second contains only `field` and the parameters `names`.
    """

    def scale_products(factor: Expr, operand: Expr) -> list[tuple[Expr, Expr]] | None:
        products = _separate_field(operand, field, names)
        return products and [(factor * first, second) for first, second in products]

    if not expression.has(field):
        return [(expression, sympy.S.One)]
    if expression.is_Mul:
        factor, dependent = expression.as_independent(field, as_Add=False)
        if factor != 1:
            return scale_products(factor, dependent)
    is_function = get_symbol_names(expression) <= {field.name, *names}
    if not expression.is_Pow and _has_singular_power(expression, field):
        is_function &= not isinstance(expression, sympy.Add | OrderedSum)
    if isinstance(expression, Quotient) and not expression.args[1].has(field):
        parts = [scale_products(1 / expression.args[1], expression.args[0])]
    elif isinstance(expression, sympy.Add | OrderedSum) and (len(expression.args) == 1 or not is_function):
        parts = [_separate_field(summand, field, names) for summand in expression.args]
    elif is_function:
        return [(sympy.S.One, expression)]
    elif isinstance(expression, Where):
        condition, if_true, if_false = expression.args
        parts = [
            _separate_field(product, field, names) for product in (condition * if_true, (1 - condition) * if_false)
        ]
    elif expression.is_Mul:
        products = [(sympy.S.One, sympy.S.One)]
        for factor_products in (_separate_field(factor, field, names) for factor in expression.args):
            if factor_products is None:
                return None
            products = [(a * c, b * d) for a, b in products for c, d in factor_products]
        return products
    else:
        return None
    return None if None in parts else [product for part in parts if part for product in part if product[0] != 0]


def _has_singular_power(expression: Expr, field: Symbol) -> bool:
    return any(power.base == field and not power.exp.is_positive for power in expression.atoms(sympy.Pow))
