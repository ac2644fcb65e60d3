"""The SymPy functions that formulas need beyond SymPy's own, and the symbols for derivatives of fields.

SymPy's `Piecewise`, `Abs` and `Max` rewrite their arguments and are slow to build. These classes do not.
A predicate such as `x < 1` is represented by its indicator function, which is 1 where it is true and otherwise 0.

SymPy sorts operands by class and symbol name, so renaming either can change the rounding of results.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.errors import InputError
from probpde.numerics.functionals import Term

TIME = "t"


class Step(sympy.Function):
    """The Heaviside function, with the value 1 at zero. Its derivative is 0, which is valid away from the jump."""

    @classmethod
    def eval(cls, argument: Expr) -> Expr | None:
        return sympy.Integer(int(float(argument) >= 0)) if argument.is_Number else None

    def _eval_derivative(self, symbol: Symbol) -> Expr:
        return sympy.S.Zero


class Equal(sympy.Function):
    """1 where its two arguments are equal up to rounding error, else 0."""

    def _eval_derivative(self, symbol: Symbol) -> Expr:
        return sympy.S.Zero


class Where(sympy.Function):
    """The second argument where the first is not zero, else the third."""

    @classmethod
    def eval(cls, condition: Expr, if_true: Expr, if_false: Expr) -> Expr | None:
        if condition.is_Number:
            return if_false if condition.is_zero else if_true
        return if_true if if_true == if_false else None

    def _eval_derivative(self, symbol: Symbol) -> Expr:
        condition, if_true, if_false = self.args
        return Where(condition, if_true.diff(symbol), if_false.diff(symbol))


class Maximum(sympy.Function):
    """The maximum of two arguments. Unlike `Where` it is known to be continuous, so it can be differentiated once."""

    @classmethod
    def eval(cls, first: Expr, second: Expr) -> Expr | None:
        return max(first, second) if first.is_Number and second.is_Number else None

    def _eval_derivative(self, symbol: Symbol) -> Expr:
        first, second = self.args
        return Where(Step(first - second), first.diff(symbol), second.diff(symbol))


class DeferredDerivative(sympy.Function):
    """An unevaluated derivative, with the arguments (flux, axis). Interface conditions are derived from the flux."""


class Delta(sympy.Function):
    """The Dirac delta of one argument. A point source in a plane is a product of two."""


class Apply(sympy.Function):
    """The value of a callable input, with the arguments (name of the input, operand). Solvers use it for indexing."""


class RandomFieldValue(sympy.Function):
    """A derivative of an unknown function at a point.

    The arguments are the function's name, the point's coordinates, and the derivative order along each coordinate.
    """

    @classmethod
    def from_name(cls, name: str, coordinates: tuple[str, ...]) -> Expr:
        orders = [0] * len(coordinates)
        return cls(Symbol(name), *map(Symbol, coordinates), *orders)

    def _eval_derivative(self, symbol: Symbol) -> Expr:
        name, *arguments = self.args
        point, orders = _split_point_and_orders(arguments)
        terms = [
            coordinate.diff(symbol) * RandomFieldValue(name, *point, *_increment_order(orders, axis))
            for axis, coordinate in enumerate(point)
        ]
        return sympy.Add(*terms)

    def _sympystr(self, printer: Any) -> str:
        name, *arguments = self.args
        point, orders = _split_point_and_orders(arguments)
        variables = []
        for coordinate, order in zip(point, orders, strict=True):
            variables += [printer.doprint(coordinate)] * int(order)
        return f"diff({name}, {', '.join(variables)})" if variables else str(name)


def evaluate_random_field(function: Any, *arguments: Any) -> Any:
    """Evaluate a `RandomFieldValue`. If `function` is a number, it represents the constant function."""
    point, orders = _split_point_and_orders(arguments)
    if callable(function):
        return function(point, tuple(map(int, orders)))
    is_undifferentiated = not any(orders)
    return np.zeros(np.broadcast(*point).shape) + function * is_undifferentiated


def _split_point_and_orders(arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    dimension = len(arguments) // 2
    return arguments[:dimension], arguments[dimension:]


def _increment_order(orders: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*orders[:axis], orders[axis] + 1, *orders[axis + 1 :])


class NonlocalTerm(NamedTuple):
    """An integral, or the value of a field at another point.

    Attributes:
        kind: "at" for a point value, "along" for an integral along an axis, "over" for an integral over a named
            region, or "where" for an integral over the part of the boundary that satisfies a predicate.
        operand: The field or the integrand.
        details: By `kind`: (axis, location, axis, location, ...), (axis, start, stop), (name,) or (indicator,).
    """

    kind: str
    operand: Expr
    details: tuple[Any, ...]

    @property
    def axis_locations(self) -> list[tuple[int, tuple[Expr, ...]]]:
        """Each axis that the term names, with the location on it or the two integration limits."""
        if self.kind == "at":
            return [(axis, (location,)) for axis, location in zip(self.details[::2], self.details[1::2], strict=True)]
        if self.kind == "along":
            return [(self.details[0], self.details[1:])]
        return []


def get_symbol_names(expression: Expr) -> set[str]:
    return {symbol.name for symbol in expression.free_symbols}


def get_normal_name(coordinate: str) -> str:
    """Return the name of the symbol for the outward normal's component along `coordinate`."""
    return f"normal({coordinate})"


class DerivativeSymbols:
    """The symbols for the derivatives of fields, named as in formulas (`u`, `u_x`, `u_xy`), and for nonlocal terms.

    A scalar is treated as an additional field that is constant in space. Scalars are indexed after the fields.
    """

    def __init__(self, fields: Sequence[str], coordinates: Sequence[str], scalars: Sequence[str] = ()) -> None:
        self.fields = tuple(fields)
        self.coordinates = tuple(coordinates)
        self.scalars = tuple(scalars)
        self._spatial_coordinates = set(coordinates) - {TIME}
        self._zero_orders = (0,) * len(coordinates)
        self._terms: dict[Symbol, Term] = {}
        self._nonlocal_symbols: dict[NonlocalTerm, Symbol] = {}

    @property
    def variables(self) -> tuple[str, ...]:
        return *self.fields, *self.scalars

    def copy(self) -> DerivativeSymbols:
        result = DerivativeSymbols(self.fields, self.coordinates, self.scalars)
        result._terms = dict(self._terms)
        result._nonlocal_symbols = dict(self._nonlocal_symbols)
        return result

    def add_scalar(self, name: str) -> Symbol:
        self.scalars = (*self.scalars, name)
        return self.get_symbol(Term(len(self.variables) - 1, self._zero_orders))

    def is_scalar(self, term: Term) -> bool:
        return term.field >= len(self.fields)

    def get_symbol(self, term: Term) -> Symbol:
        """Return the symbol for `term`, and register it so that `find_terms` recognises it."""
        variable = self.variables[term.field]
        suffix = "".join(name * order for name, order in zip(self.coordinates, term.orders, strict=True))
        term_symbol = Symbol(f"{variable}_{suffix}" if suffix else variable)
        self._terms[term_symbol] = term
        return term_symbol

    def parse_term(self, name: str) -> Term | None:
        """Return the field or derivative that `name` denotes, if any."""
        candidates = set()
        for index, variable in enumerate(self.variables):
            prefix = f"{variable}_"
            if name == variable:
                candidates.add(Term(index, self._zero_orders))
            elif name.startswith(prefix) and name != prefix:
                candidates |= {Term(index, orders) for orders in self._parse_suffix(name.removeprefix(prefix))}
        candidates = {term for term in candidates if not self._is_always_zero(term)}
        if len(candidates) > 1:
            raise InputError(f"'{name}' can be read as more than one field or derivative; rename one, or use diff()")
        return candidates.pop() if candidates else None

    def find_terms(self, expression: Expr) -> list[Term]:
        """Return the fields and derivatives in `expression`, sorted."""
        return sorted(self._terms[symbol] for symbol in expression.free_symbols if symbol in self._terms)

    def register_nonlocal_term(self, term: NonlocalTerm) -> Symbol:
        """Return the placeholder symbol for `term`."""
        return self._nonlocal_symbols.setdefault(term, Symbol(f"(nonlocal {len(self._nonlocal_symbols)})"))

    def find_nonlocal_terms(self, expression: Expr) -> dict[Symbol, NonlocalTerm]:
        """Return the nonlocal terms in `expression`, by placeholder symbol."""
        return {symbol: term for term, symbol in self._nonlocal_symbols.items() if expression.has(symbol)}

    def list_nonlocal_operands(self, expression: Expr) -> list[Expr]:
        """Return the operands of the nonlocal terms in `expression`, at any nesting depth."""
        operands = [term.operand for term in self.find_nonlocal_terms(expression).values()]
        nested_operands = [nested for operand in operands for nested in self.list_nonlocal_operands(operand)]
        return operands + nested_operands

    def get_bound_coordinates(self, term: NonlocalTerm) -> set[str]:
        """Return the spatial coordinates that `term` fixes or integrates over."""
        if not term.axis_locations:
            return self._spatial_coordinates
        return self._spatial_coordinates & {self.coordinates[axis] for axis, _ in term.axis_locations}

    def find_spatial_dependencies(self, expression: Expr) -> set[str]:
        """Return the spatial coordinates that `expression` depends on, directly or through a field."""
        names = get_symbol_names(expression)
        has_normal = not names.isdisjoint(map(get_normal_name, self._spatial_coordinates))
        if has_normal or not all(map(self.is_scalar, self.find_terms(expression))):
            return set(self._spatial_coordinates)
        coordinates = names & self._spatial_coordinates
        for term in self.find_nonlocal_terms(expression).values():
            locations = [location for _, limits in term.axis_locations for location in limits]
            coordinates |= self.find_spatial_dependencies(term.operand) - self.get_bound_coordinates(term)
            coordinates |= self.find_spatial_dependencies(sympy.Tuple(*locations))
        return coordinates

    def compute_total_derivative(self, expression: Expr, axis: int) -> Expr:
        """Return the total derivative of `expression` along `axis`."""
        return expression.diff(Symbol(self.coordinates[axis])) + self.apply_chain_rule(expression, axis)

    def apply_chain_rule(self, expression: Expr, axis: int) -> Expr:
        """Return the part of the total derivative along `axis` that the chain rule gives for the fields."""
        result = sympy.S.Zero
        for term in self.find_terms(expression):
            differentiated = Term(term.field, _increment_order(term.orders, axis))
            if not self._is_always_zero(differentiated):
                result += expression.diff(self.get_symbol(term)) * self.get_symbol(differentiated)
        return result

    def expand_derivatives(self, expression: Expr) -> Expr:
        """Return `expression` with every `DeferredDerivative` evaluated, which is valid away from interfaces."""
        return expression.replace(DeferredDerivative, lambda flux, axis: self.compute_total_derivative(flux, int(axis)))

    def _is_always_zero(self, term: Term) -> bool:
        """Return whether `term` is a spatial derivative of a scalar."""
        orders = zip(self.coordinates, term.orders, strict=True)
        return self.is_scalar(term) and any(order for name, order in orders if name != TIME)

    def _parse_suffix(self, suffix: str) -> set[tuple[int, ...]]:
        """Return the derivative orders for the ways of splitting `suffix` into coordinate names."""
        orders_by_prefix_length: list[set[tuple[int, ...]]] = [set() for _ in range(len(suffix) + 1)]
        orders_by_prefix_length[0].add(self._zero_orders)
        for position in range(len(suffix)):
            for axis, name in enumerate(self.coordinates):
                if suffix.startswith(name, position):
                    for orders in list(orders_by_prefix_length[position])[:2]:  # Two suffice to detect an ambiguity.
                        orders_by_prefix_length[position + len(name)].add(_increment_order(orders, axis))
        return orders_by_prefix_length[-1]
