"""Translation of a formula's syntax tree into SymPy expressions."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import sympy
from sympy import Expr, Symbol

from probpde.errors import InputError, suggest_name
from probpde.model.formulas.arithmetic import OrderedSum, Quotient, build_power
from probpde.model.formulas.elementary import atan2
from probpde.model.formulas.evaluation import ELEMENTARY_FUNCTIONS, Formula, apply_function, to_sympy_number
from probpde.model.formulas.expressions import (
    TIME,
    DeferredDerivative,
    Delta,
    Equal,
    Maximum,
    NonlocalTerm,
    Step,
    Where,
    get_normal_name,
    get_symbol_names,
)
from probpde.model.formulas.parser import Token, parse_formula
from probpde.model.formulas.regions import selects_volume

if TYPE_CHECKING:
    from probpde.model.formulas.namespace import Namespace

# Inlined definitions and repeated derivatives can grow exponentially with the length of the text.
_MAX_EXPRESSION_SIZE = 20_000
_MAX_DERIVATIVE_ORDER = 8
_ORDER_LIMIT_MESSAGE = f"derivatives are limited to order {_MAX_DERIVATIVE_ORDER}"


@dataclass(frozen=True)
class Predicate:
    """A logical condition: `indicator` is 1 where it is true and 0 where it is false."""

    indicator: Expr


type Vector = tuple[Expr, ...]
type FormulaValue = Expr | Vector | Predicate
"""The value of a formula: a scalar, a vector or a predicate."""
type NameResolver = Callable[[str], FormulaValue | None]
"""Returns the value of a name, or None if the name is unknown."""


class Translator:
    """Parses one formula, and translates the nodes of its syntax tree."""

    def __init__(self, namespace: Namespace, formula: str, resolver: NameResolver, *, is_spatial: bool = True) -> None:
        """`is_spatial` is false if the formula is evaluated on the rows of a table, where regions have no meaning."""
        self._regions = namespace.regions if is_spatial else {}
        self.tree = parse_formula(formula)
        self._namespace = namespace
        self._resolver = resolver
        self._symbols = namespace.derivative_symbols
        self._sizes: dict[Expr, int] = {}
        self._enclosing_order = 0

    def translate_root(self, node: ast.expr) -> FormulaValue:
        """Translate `node`, with the validation that applies only to a complete formula."""
        try:
            value = self._translate_node(node)
            if isinstance(value, Expr):
                expanded = self._symbols.expand_derivatives(value).replace(Delta, Step)
                Formula(expanded)  # Rejects infinities and complex numbers that SymPy has produced.
                if any(sum(term.orders) > _MAX_DERIVATIVE_ORDER for term in self._symbols.find_terms(expanded)):
                    raise InputError(_ORDER_LIMIT_MESSAGE)
        except RecursionError:
            raise InputError("the formula is nested too deeply; simplify it") from None
        return value

    def parse_axis(self, node: ast.expr) -> int:
        """Return the index of the coordinate that `node` names."""
        name = self.tree.get_name(node)
        coordinates = self._symbols.coordinates
        if name not in coordinates:
            raise InputError(f"a coordinate is needed here; {suggest_name(name or '', coordinates)}")
        return coordinates.index(name)

    def _translate_node(self, node: ast.expr) -> FormulaValue:
        with self.tree.locate_errors(node):
            value = self._dispatch_node(node)
            for component in _list_components(value):
                self._validate_size(component)
        return value

    def _translate_scalar(self, node: ast.expr) -> Expr:
        return require_scalar(self._translate_node(node))

    def _translate_predicate(self, node: ast.expr) -> Expr:
        # Where a number is needed, a column of a table may have the name of a region.
        if (name := self.tree.get_name(node)) in self._regions:
            with self.tree.locate_errors(node):
                return self._regions[name].build_indicator(self._symbols.coordinates)
        return require_predicate(self._translate_node(node))

    def _translate_expanded(self, node: ast.expr) -> Expr:
        """Translate a scalar and expand its deferred derivatives."""
        return self._symbols.expand_derivatives(self._translate_scalar(node))

    def _validate_size(self, expression: Expr) -> None:
        if self._compute_size(expression) > _MAX_EXPRESSION_SIZE:
            raise InputError(f"the expanded formula has over {_MAX_EXPRESSION_SIZE:,} terms; simplify it")

    def _compute_size(self, expression: Expr) -> int:
        """Return the number of nodes in `expression`, counting every occurrence of a shared subexpression."""
        if expression not in self._sizes:
            if expression.is_Rational:  # Exact numbers can grow without bound under repeated powers.
                bit_count = max(expression.p.bit_length(), expression.q.bit_length())
                self._sizes[expression] = 1 + bit_count // 16
            else:
                self._sizes[expression] = 1 + sum(map(self._compute_size, expression.args))
        return self._sizes[expression]

    def _dispatch_node(self, node: ast.expr) -> FormulaValue:
        match node:
            case ast.Name():
                return self._translate_token(self.tree.tokens[node.id])
            case ast.List(elements) if elements:
                return tuple(map(self._translate_scalar, elements))
            case ast.UnaryOp(ast.Not(), operand):
                return Predicate(1 - self._translate_predicate(operand))
            case ast.UnaryOp(operator, operand):
                sign = to_sympy_number(-1 if isinstance(operator, ast.USub) else 1)
                return _build_product(sign, self._translate_node(operand))
            case ast.BinOp(_, ast.Add() | ast.Sub(), _):
                return self._translate_sum(node)
            case ast.BinOp(left, ast.Mult(), right):
                left_factor = self._protect_sum(self._translate_node(left))
                right_factor = self._protect_sum(self._translate_node(right))
                return _build_product(left_factor, right_factor)
            case ast.BinOp(left, ast.Div(), right):
                numerator = self._protect_sum(self._translate_node(left))
                return self._build_quotient(numerator, self._translate_scalar(right))
            case ast.BinOp(left, ast.Pow(), right):
                return _apply_power(self._translate_scalar(left), self._translate_scalar(right))
            case ast.BoolOp(ast.And(), operands):
                return Predicate(sympy.Mul(*map(self._translate_predicate, operands)))
            case ast.BoolOp(ast.Or(), operands):
                negations = [1 - self._translate_predicate(operand) for operand in operands]
                return Predicate(1 - sympy.Mul(*negations))
            case ast.Compare(left, operators, comparators):
                indicators = map(self._translate_comparison, [left, *comparators], operators, comparators, strict=False)
                return Predicate(sympy.Mul(*indicators))
            case ast.Call(function, arguments, []) if name := self.tree.get_name(function):
                return self._translate_call(name, arguments)
            case ast.Call():
                raise InputError("an operator is missing before a bracket; write a product with *, as in 2*(x + 1)")
            case ast.Tuple():
                raise InputError("a comma is out of place; decimals take a point, and vectors are written [a, b]")
        raise InputError("a bracket or an operator is out of place")

    def _translate_token(self, token: Token) -> FormulaValue:
        if token.kind == "number":
            return to_sympy_number(float(token.text))
        if token.kind == "text":
            raise InputError("quoted text is not allowed here")
        value = self._resolver(token.text)
        if value is not None:
            return value
        if token.text in self._regions:
            return Predicate(self._regions[token.text].build_indicator(self._symbols.coordinates))
        if token.text in self._namespace.tables:
            example = f"{token.text}({self._symbols.coordinates[-1]})"
            raise InputError(f"'{token.text}' is a table; call it, as in {example}")
        known_names = [*self._namespace.declared_names, *self._regions]
        raise InputError(f"unknown name '{token.text}'; {suggest_name(token.text, known_names)}")

    def _translate_sum(self, node: ast.expr) -> FormulaValue:
        # A long sum is a deep tree, so it is traversed iteratively.
        terms = []
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            sign = to_sympy_number(-1 if isinstance(node.op, ast.Sub) else 1)
            terms.append(_build_product(sign, self._translate_node(node.right)))
            node = node.left
        terms.append(self._translate_node(node))
        terms.reverse()
        if not isinstance(terms[0], tuple):
            return self._build_sum([require_scalar(self._protect_sum(term)) for term in terms])
        vectors = [_require_vector(term, len(terms[0])) for term in terms]
        return tuple(sympy.Add(*components) for components in zip(*vectors, strict=True))

    def _build_sum(self, terms: list[Expr]) -> Expr:
        """Add coefficients in the given order. Terms in the fields stay in a `sympy.Add`, so that they can cancel."""
        coefficients = [term for term in terms if self._is_coefficient(term)]
        if len(coefficients) < 3 or all(term.is_Number for term in terms):
            return apply_function(sympy.Add, *terms)
        field_terms = [term for term in terms if not self._is_coefficient(term)]
        return sympy.Add(OrderedSum(*coefficients), *field_terms)

    def _build_quotient(self, numerator: FormulaValue, divisor: Expr) -> FormulaValue:
        if isinstance(numerator, Expr) and numerator.is_Number and divisor.is_Number and not divisor.is_zero:
            return to_sympy_number(
                float(numerator) / float(divisor)
            )  # One rounding, so that "x = 3/10" is the 0.3 of [domain].
        # Only these quotients are likely to equal a value exactly, as x/L equals 1. Other products keep separate
        # factors, for the analysis of coefficients and denominators.
        is_uniform = divisor.is_Atom and get_symbol_names(divisor).isdisjoint(self._symbols.coordinates)
        if is_uniform and isinstance(numerator, Symbol | OrderedSum) and self._is_coefficient(numerator * divisor):
            return Quotient(numerator, divisor)
        reciprocal = apply_function(sympy.Pow, divisor, sympy.S.NegativeOne)
        return _build_product(reciprocal, numerator)

    def _protect_sum(self, operand: FormulaValue) -> FormulaValue:
        """Prevent SymPy from merging a sum of coefficients into an enclosing product or sum."""
        if isinstance(operand, sympy.Add) and self._is_coefficient(operand):
            return OrderedSum(*operand.args)
        return operand

    def _is_coefficient(self, expression: Expr) -> bool:
        """Return whether fields and sources occur in `expression` only as the arguments of functions."""
        if isinstance(expression, Symbol):
            return not self._depends_on_solution(expression)
        if isinstance(expression, sympy.Function):
            return not expression.has(DeferredDerivative, Delta)
        return all(map(self._is_coefficient, expression.args))

    def _depends_on_solution(self, expression: Expr) -> bool:
        return bool(self._symbols.find_terms(expression) or self._symbols.find_nonlocal_terms(expression))

    def _translate_comparison(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> Expr:
        """Return the indicator function of one comparison."""
        if isinstance(operator, ast.Eq):
            return self._translate_equality(left, right)
        if isinstance(operator, ast.NotEq):
            return 1 - self._translate_equality(left, right)
        difference = self._translate_scalar(left) - self._translate_scalar(right)
        # `Step` is 1 at zero, so a strict inequality is the negation of the opposite non-strict one.
        indicator = Step(difference if isinstance(operator, ast.GtE | ast.Lt) else -difference)
        return indicator if isinstance(operator, ast.GtE | ast.LtE) else 1 - indicator

    def _translate_equality(self, left: ast.expr, right: ast.expr) -> Expr:
        label = self.tree.get_token(right)
        column = self.tree.get_name(left)
        if label and label.kind == "text" and column:
            # The resolver of a table supplies an indicator for each label of a column.
            return require_scalar(self._translate_token(Token("name", f"{column}={label.text}")))
        return apply_function(Equal, self._translate_scalar(left), self._translate_scalar(right))

    def _translate_call(self, name: str, nodes: list[ast.expr]) -> FormulaValue:
        if term := self._symbols.parse_term(name):
            return self._translate_point_value(self._symbols.get_symbol(term), nodes)
        if name in self._namespace.tables:
            return self._translate_table_call(name, nodes)
        if name == "integral":
            return self._translate_integral(nodes)
        self._validate_call(name, len(nodes))
        if name == "normal":
            coordinate = self._symbols.coordinates[self.parse_axis(nodes[0])]
            if coordinate == TIME:
                raise InputError("a normal has no component in time")
            return Symbol(get_normal_name(coordinate))
        if name == "diff":
            return self._translate_derivative(nodes[0], nodes[1:])
        if name == "where":
            return Where(self._translate_predicate(nodes[0]), *map(self._translate_scalar, nodes[1:]))
        arguments = [self._translate_node(node) for node in nodes]
        if name == "dot":
            return _build_dot_product(*arguments)
        if name in _DIFFERENTIAL_OPERATORS:
            return self._apply_differential_operator(name, arguments[0])
        return _SCALAR_FUNCTIONS[name](*map(require_scalar, arguments))

    def _validate_call(self, name: str, argument_count: int) -> None:
        if name not in _ARGUMENT_COUNTS:
            if name in self._namespace.declared_names:
                raise InputError(f"'{name}' is not a function; write a product with *, as in {name}*(...)")
            raise InputError(f"unknown function '{name}'; {suggest_name(name, _ARGUMENT_COUNTS)}")
        min_count, max_count = _ARGUMENT_COUNTS[name]
        if not min_count <= argument_count <= max_count:
            expected = f"{min_count}" if min_count == max_count else f"{min_count} to {max_count}"
            noun = "arguments" if max_count > 1 else "argument"
            raise InputError(f"{name}() takes {expected} {noun}, not {argument_count}")

    def _translate_table_call(self, name: str, nodes: list[ast.expr]) -> Expr:
        if len(nodes) != 1:
            raise InputError(f"the table {name} takes 1 argument, not {len(nodes)}")
        argument = self._translate_expanded(nodes[0])
        return self._namespace.build_table_call(name, argument)

    def _apply_differential_operator(self, name: str, operand: FormulaValue) -> FormulaValue:
        coordinates = self._symbols.coordinates
        axes = [axis for axis, coordinate in enumerate(coordinates) if coordinate != TIME]
        if name != "dn" and "r" in coordinates:
            raise InputError(
                f"{name}() is Cartesian, and a coordinate is named r; write the radial form, "
                "such as u_rr + u_r/r (cylinder) or u_rr + 2*u_r/r (sphere)"
            )
        if name == "div":
            return self._build_divergence(_require_vector(operand, len(axes)), axes)
        gradient = tuple(self._build_derivative(require_scalar(operand), axis) for axis in axes)
        if name == "dn":
            normal = tuple(Symbol(get_normal_name(coordinates[axis])) for axis in axes)
            return _build_dot_product(normal, gradient)
        return gradient if name == "grad" else self._build_divergence(gradient, axes)

    def _translate_derivative(self, operand: ast.expr, coordinates: list[ast.expr]) -> Expr:
        """The limit is tested before the operand is differentiated, since each order can double its size."""
        self._enclosing_order += len(coordinates)
        if self._enclosing_order > _MAX_DERIVATIVE_ORDER:
            raise InputError(_ORDER_LIMIT_MESSAGE)
        result = self._translate_scalar(operand)
        self._enclosing_order -= len(coordinates)
        for node in coordinates:
            result = self._build_derivative(result, self.parse_axis(node))
        return result

    def _build_divergence(self, vector: Vector, axes: list[int]) -> Expr:
        return sympy.Add(*map(self._build_derivative, vector, axes, strict=True))

    def _build_derivative(self, expression: Expr, axis: int) -> Expr:
        """Return the derivative along `axis`, which is deferred if `expression` can be the flux at an interface."""
        nonlocal_symbols = self._symbols.find_nonlocal_terms(expression)
        # A nonlocal term that is uniform along a spatial axis is a constant for the derivative along that axis.
        varying_coordinates = {TIME}.union(*map(self._symbols.find_spatial_dependencies, nonlocal_symbols))
        if expression.has(Delta) or (nonlocal_symbols and self._symbols.coordinates[axis] in varying_coordinates):
            raise InputError(
                "delta(), integral() and a field at another point cannot appear inside a derivative; "
                "take the derivative inside, as in integral(u_t, over=domain)"
            )
        expanded = self._symbols.compute_total_derivative(self._symbols.expand_derivatives(expression), axis)
        self._validate_size(expanded)
        if self._symbols.find_terms(expression) or expression.has(Step, DeferredDerivative):
            return DeferredDerivative(expression, axis)
        return expanded

    def _translate_point_value(self, field: Expr, nodes: list[ast.expr]) -> Expr:
        """Translate the value of a field at another point, such as `u(x=1)`."""
        details: list[Any] = []
        for node in nodes:
            match node:
                case ast.Compare(coordinate, [ast.Eq()], [location]):
                    details += [self.parse_axis(coordinate), self._translate_location(location)]
                case _:
                    raise InputError(f"name the coordinate, as in {field}({self._symbols.coordinates[0]}=1)")
        return self._symbols.register_nonlocal_term(NonlocalTerm("at", field, tuple(details)))

    def _translate_integral(self, nodes: list[ast.expr]) -> Expr:
        details: tuple[Any, ...]
        match nodes:
            case [integrand_node, coordinate, start, stop]:
                kind = "along"
                details = (self.parse_axis(coordinate), self._translate_location(start), self._translate_location(stop))
            case [integrand_node, argument] if region := self._remove_over_keyword(argument):
                name = self.tree.get_name(region)
                if name is None or name in self._regions or isinstance(self._namespace.resolve_name(name), Predicate):
                    kind = "where"
                    details = (self._translate_predicate(region),)
                else:
                    kind = "over"
                    details = (name,)
            case [integrand_node]:
                kind = "over"
                details = ("domain",)
            case _:
                raise InputError("write integral(f, x, a, b), or integral(f, over=NAME)")
        integrand = self._translate_expanded(integrand_node)
        reject_delta(integrand)
        if kind == "where" and selects_volume(details[0], self._symbols.coordinates):
            integrand = Where(details[0], integrand, 0)
            kind = "over"
            details = ("domain",)
        return self._symbols.register_nonlocal_term(NonlocalTerm(kind, integrand, details))

    def _remove_over_keyword(self, node: ast.expr) -> ast.expr | None:
        """Return what follows `over=` in `node`, or None. The parser reads that `=` as the first comparison."""
        match node:
            case ast.Compare(key, [ast.Eq(), *operators], [left, *others]) if self.tree.get_name(key) == "over":
                return ast.copy_location(ast.Compare(left, operators, others), left) if others else left
            case ast.BoolOp(operator, [first, *others]) if operand := self._remove_over_keyword(first):
                return ast.copy_location(ast.BoolOp(operator, [operand, *others]), operand)
        return None

    def _translate_location(self, node: ast.expr) -> Expr:
        location = self._translate_expanded(node)
        if self._depends_on_solution(location):
            raise InputError(
                f"the evaluation point or integration limit '{location}' cannot depend on a field; "
                "use only constants, coordinates and parameters"
            )
        return location


def require_scalar(value: FormulaValue) -> Expr:
    if isinstance(value, Predicate):
        raise InputError("a logical condition is used where a number is needed; use where(condition, a, b)")
    if isinstance(value, tuple):
        raise InputError("a vector is used where a number is needed; use dot() or div()")
    return value


def require_predicate(value: FormulaValue) -> Expr:
    """Return the indicator function of `value`, which must be a predicate."""
    if not isinstance(value, Predicate):
        raise InputError("a logical condition is needed here, such as x < 1")
    return value.indicator


def reject_delta(expression: Expr) -> None:
    if expression.has(Delta):
        raise InputError("delta() is allowed only in an equation")


def _require_vector(value: FormulaValue, length: int | None = None) -> Vector:
    if not isinstance(value, tuple):
        raise InputError("a vector is needed here, such as grad(u) or [a, b]")
    if length not in (None, len(value)):
        raise InputError(f"a vector of length {length} is needed here, not {len(value)}")
    return value


def _list_components(value: FormulaValue) -> Vector:
    if isinstance(value, Predicate):
        return (value.indicator,)
    return value if isinstance(value, tuple) else (value,)


def _build_product(left: FormulaValue, right: FormulaValue) -> FormulaValue:
    if isinstance(left, tuple):
        left, right = right, left
    if isinstance(right, tuple):
        return tuple(require_scalar(left) * component for component in right)
    return apply_function(sympy.Mul, require_scalar(left), require_scalar(right))


def _build_dot_product(left: FormulaValue, right: FormulaValue) -> Expr:
    left_vector = _require_vector(left)
    right_vector = _require_vector(right, len(left_vector))
    return sympy.Add(*(a * b for a, b in zip(left_vector, right_vector, strict=True)))


def _apply_power(base: Expr, exponent: Expr) -> Expr:
    return apply_function(sympy.Pow, base, exponent) if base.is_Number else build_power(base, exponent)


def _build_maximum(*operands: Expr) -> Expr:
    return operands[0] if len(operands) == 1 else Maximum(operands[0], _build_maximum(*operands[1:]))


def _build_minimum(*operands: Expr) -> Expr:
    return -_build_maximum(*(-operand for operand in operands))


_SCALAR_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply_function, function) for name, (function, _) in ELEMENTARY_FUNCTIONS.items()},
    "atan2": partial(apply_function, atan2),
    "sqrt": lambda argument: _apply_power(argument, sympy.S.Half),
    "abs": lambda argument: Maximum(argument, -argument),
    "max": _build_maximum,
    "min": _build_minimum,
    "step": Step,
    "delta": lambda *arguments: sympy.Mul(*map(Delta, arguments)),
}
_DIFFERENTIAL_OPERATORS = ("grad", "div", "laplace", "dn")
# The minimum and maximum for each function.
_ARGUMENT_COUNTS = {
    **dict.fromkeys([*_SCALAR_FUNCTIONS, *_DIFFERENTIAL_OPERATORS, "normal"], (1, 1)),
    **dict.fromkeys(["atan2", "dot"], (2, 2)),
    **dict.fromkeys(["min", "max"], (2, 50)),
    "delta": (1, 3),
    "where": (3, 3),
    "diff": (2, 1 + _MAX_DERIVATIVE_ORDER),
}
