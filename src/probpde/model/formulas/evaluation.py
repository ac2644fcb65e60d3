"""Compilation of SymPy expressions to sequences of NumPy calls.

SymPy's `lambdify` executes generated Python source, and its result cannot be pickled. `Formula` avoids both.
"""

import bisect
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from probpde.errors import InputError
from probpde.model.formulas import regions
from probpde.model.formulas.arithmetic import OrderedSum, Quotient
from probpde.model.formulas.bound_formula import BoundFormula
from probpde.model.formulas.elementary import (
    acos,
    asin,
    atan,
    atan2,
    cos,
    cosh,
    erf,
    erfc,
    exp,
    sech,
    sin,
    sinh,
    tan,
    tanh,
)
from probpde.model.formulas.expressions import (
    Apply,
    Equal,
    Maximum,
    RandomFieldValue,
    Step,
    Where,
    evaluate_random_field,
)
from probpde.model.formulas.lookup_tables import Lookup, LookupTable
from probpde.numerics.arrays import Floats

Inputs = Mapping[str, Any]
"""A number or an array for each name, or a callable for an unknown function."""
Operations = Mapping[Any, Callable[..., Any]]
"""The implementation of each SymPy class in one arithmetic."""

ELEMENTARY_FUNCTIONS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "log": (sympy.log, np.log),
    **{
        function.__name__: (function, function.numeric)
        for function in (exp, sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, erf, erfc)
    },
}
"""The SymPy class and the NumPy implementation of each function of one argument, by its name in formulas."""

_EQUALITY_TOLERANCE = 1e-12
# Integers up to this magnitude stay exact, so that u^2 is a polynomial and x - x vanishes.
_MAX_EXACT_INTEGER = 1000
_NOT_FINITE_MESSAGE = "the formula does not give a finite real number; look for a division by zero or a huge power"


def _evaluate_where(condition: Any, if_true: Any, if_false: Any) -> Any:
    selected = np.where(condition, if_true, if_false)
    return np.where(np.isnan(condition), condition, selected)


_FLOAT_OPERATIONS: Operations = {
    **dict(ELEMENTARY_FUNCTIONS.values()),
    sech: sech.numeric,
    **dict.fromkeys([sympy.Add, OrderedSum], lambda *terms: functools.reduce(operator.add, terms)),
    Quotient: np.divide,
    sympy.Mul: lambda *factors: functools.reduce(operator.mul, factors),
    sympy.Pow: np.power,
    atan2: atan2.numeric,
    Maximum: np.maximum,
    Apply: operator.call,
    Lookup: LookupTable.evaluate,
    RandomFieldValue: evaluate_random_field,
    regions.SolidLevelSet: regions.evaluate_level_set,
    regions.SolidNormal: regions.evaluate_solid_normal,
    regions.OnFace: regions.evaluate_face,
    Step: lambda argument: np.heaviside(argument, 1.0),
    Equal: lambda first, second: np.isclose(first, second, rtol=_EQUALITY_TOLERANCE, atol=0) * 1.0,
    Where: _evaluate_where,
}

_BINARY_OPERATORS = {sympy.Add: operator.add, OrderedSum: operator.add, sympy.Mul: operator.mul}


class Formula:
    """One or more expressions, compiled together so that common subexpressions are evaluated once.

    Each distinct subexpression has a slot, which is an index into the list of values of an evaluation.

    >>> x = sympy.Symbol("x")
    >>> Formula(x**2, x + 1).evaluate_columns({"x": [1.0, 2.0]}, (2,))
    array([[1., 2.],
           [4., 3.]])
    """

    def __init__(self, *expressions: Expr) -> None:
        self.expressions = tuple(map(sympy.S, expressions))
        self._initial_values: list[Any] = []
        """By slot: the value of a constant, and otherwise None."""
        self._input_slots: dict[str, int] = {}
        self._instructions: list[tuple[int, Any, tuple[int, ...]]] = []
        """In evaluation order: the result slot, the SymPy class and the argument slots."""
        slots: dict[Expr, int] = {}
        self._output_slots = [self._compile_expression(expression, slots) for expression in self.expressions]

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._input_slots)

    def __call__(self, inputs: Inputs) -> Floats:
        """Return the value of the first expression."""
        return np.asarray(self.evaluate_outputs(inputs)[0])

    def evaluate_columns(self, inputs: Inputs, shape: tuple[int, ...]) -> Floats:
        """Return the values of all expressions, broadcast to an array of shape (*shape, expressions)."""
        result = np.empty((*shape, len(self._output_slots)))
        for index, output in enumerate(self.evaluate_outputs(inputs)):
            result[..., index] = output
        return result

    def evaluate_with(self, inputs: Inputs, operations: Operations) -> list[Any]:
        """Return the value of each expression in the arithmetic that `operations` implements.

        An argument outside a function's domain gives NaN without a warning, so the caller must check the results.
        """
        slot_values = self._initial_values.copy()
        for name, slot in self._input_slots.items():
            slot_values[slot] = inputs[name]
        with np.errstate(all="ignore"):
            for slot, function, arguments in self._instructions:
                slot_values[slot] = operations[function](*[slot_values[argument] for argument in arguments])
        return [slot_values[slot] for slot in self._output_slots]

    @np.errstate(all="ignore")
    def bind_inputs(self, fixed_inputs: Inputs, names: Sequence[str], deferred_count: int = 0) -> BoundFormula:
        """Precompute every subexpression that depends only on `fixed_inputs`, for a time integrator's inner loop.

        Args:
            fixed_inputs: The value of every input that is not in `names`.
            names: The inputs that vary between calls.
            deferred_count: This many of the last expressions form a second stage, which runs only on request.

        Returns:
            A function that takes the inputs `names` by position and returns the value of each other expression.
        """
        bound = BoundFormula()
        varying_inputs = {name: bound.add_input() for name in names}
        operands = {
            slot: bound.add_constant(value) for slot, value in enumerate(self._initial_values) if value is not None
        }
        for name, slot in self._input_slots.items():
            operands[slot] = varying_inputs.get(name) or bound.add_constant(_convert_input(fixed_inputs[name]))
        first_count = len(self._output_slots) - deferred_count
        instructions = self._instructions
        for output_slots in (self._output_slots[:first_count], self._output_slots[first_count:]):
            count = bisect.bisect_right(instructions, max(output_slots, default=-1), key=operator.itemgetter(0))
            for slot, function, argument_slots in instructions[:count]:
                arguments = [operands[argument] for argument in argument_slots]
                if function in (sympy.Add, sympy.Mul):
                    arguments.sort(key=lambda argument: not bound.is_fixed(argument))
                operation = _BINARY_OPERATORS.get(function) or _FLOAT_OPERATIONS[function]
                operands[slot] = bound.add_call(operation, arguments)
            instructions = instructions[count:]
            bound.end_stage([operands[slot] for slot in output_slots])
        return bound

    def evaluate_outputs(self, inputs: Inputs) -> list[Any]:
        """Return the value of each expression, with only the axes along which its own inputs vary."""
        converted = {name: _convert_input(inputs[name]) for name in self._input_slots}
        return self.evaluate_with(converted, _FLOAT_OPERATIONS)

    def _compile_expression(self, expression: Expr, slots: dict[Expr, int]) -> int:
        """Return the slot of `expression`, after compiling it if it is not yet in `slots`."""
        if isinstance(expression, OrderedSum) and len(expression.args) == 1:
            return self._compile_expression(expression.args[0], slots)
        if expression in slots:
            return slots[expression]
        arguments = tuple(self._compile_expression(argument, slots) for argument in expression.args)
        slot = len(self._initial_values)
        slots[expression] = slot
        self._initial_values.append(None)
        if expression.is_Symbol:
            self._input_slots[expression.name] = slot
        elif not arguments:
            is_object = isinstance(expression, LookupTable | regions.NamedRegion)
            self._initial_values[slot] = expression if is_object else _to_finite_float(expression)
        elif expression.func in _FLOAT_OPERATIONS:
            self._instructions.append((slot, expression.func, arguments))
        else:
            raise InputError(f"the formula leads to {expression.func.__name__}(), which cannot be evaluated")
        return slot


def _convert_input(value: Any) -> Any:
    return value if callable(value) else np.asarray(value, dtype=float)


def apply_function(function: Any, *arguments: Expr) -> Expr:
    """Return `function(*arguments)`, in floating point if all are numbers: SymPy would compute 9**9**9 exactly."""
    if not all(argument.is_Number for argument in arguments):
        return function(*arguments)
    with np.errstate(all="ignore"):
        value = _FLOAT_OPERATIONS[function](*map(_to_finite_float, arguments))
    return to_sympy_number(float(value))


def to_sympy_number(value: float) -> Expr:
    """Return `value` as a SymPy number, which is exact for a small integer."""
    if not math.isfinite(value):
        raise InputError(_NOT_FINITE_MESSAGE)
    if value == int(value) and abs(value) <= _MAX_EXACT_INTEGER:
        return sympy.Integer(int(value))
    return sympy.Float(value)


def _to_finite_float(atom: Expr) -> np.float64:
    value = float(atom) if atom.is_extended_real else math.nan
    if not math.isfinite(value):
        raise InputError(_NOT_FINITE_MESSAGE)
    return np.float64(value)
