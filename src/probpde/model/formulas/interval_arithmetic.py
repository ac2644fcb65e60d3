"""Interval arithmetic: bounds on a formula over whole cells, which detect spikes that lie between sample points."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy

from probpde.model.formulas import regions
from probpde.model.formulas.arithmetic import OrderedSum, Quotient
from probpde.model.formulas.elementary import acos, asin, atan2, cos, cosh, sech, sin, tan
from probpde.model.formulas.evaluation import ELEMENTARY_FUNCTIONS, Formula
from probpde.model.formulas.expressions import Equal, Maximum, RandomFieldValue, Step, Where, evaluate_random_field
from probpde.model.formulas.lookup_tables import Lookup, LookupTable
from probpde.numerics.arrays import Floats

type Interval = tuple[Any, Any]
"""Lower and upper bounds, each a number or an array."""

_NEAR_ZERO = (-1e-300, 1e-300)


def compute_bounds(
    formula: Formula, inputs: Mapping[str, Any], count: int, *, ignore_jumps: bool = False
) -> tuple[Floats, Floats]:
    """Bound each expression of `formula` over `count` boxes of its inputs.

    Args:
        formula: The expressions to bound.
        inputs: For each name, a value or a tuple (lower, upper) of values that broadcast to shape (count,).
        count: The number of boxes.
        ignore_jumps: Whether to evaluate each `Step` at the midpoint of its argument's interval.

    Returns:
        The lower and the upper bounds, each of shape (count, expressions).
    """
    operations = _OPERATIONS_IGNORING_JUMPS if ignore_jumps else _INTERVAL_OPERATIONS
    outputs = [_to_interval(output) for output in formula.evaluate_with(inputs, operations)]
    lower = np.stack([np.broadcast_to(output[0], count) for output in outputs], axis=-1)
    upper = np.stack([np.broadcast_to(output[1], count) for output in outputs], axis=-1)
    return lower, upper


def _to_interval(value: Any) -> Interval:
    return value if isinstance(value, tuple) else (value, value)


def _compute_hull(*candidates: Any) -> Interval:
    return functools.reduce(np.fmin, candidates), functools.reduce(np.fmax, candidates)


def _extend_monotone(
    function: Callable[..., Any], min_argument: float = -math.inf, max_argument: float = math.inf
) -> Callable[..., Any]:
    """Return the interval extension of a function that is monotone from `min_argument` to `max_argument`."""
    return lambda x: _compute_hull(*(function(np.clip(end, min_argument, max_argument)) for end in x))


def _extend_even(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the interval extension of an even function that is monotone on each side of zero."""
    return lambda x: _compute_hull(function(x[0]), function(x[1]), function(np.clip(0, *x)))


def _bound_sum(*terms: Interval) -> Interval:
    return sum(term[0] for term in terms), sum(term[1] for term in terms)


def _bound_product(x: Interval, y: Interval) -> Interval:
    return _compute_hull(x[0] * y[0], x[0] * y[1], x[1] * y[0], x[1] * y[1])


def _list_extremum_candidates(x: Interval) -> list[Any]:
    """Return the endpoints of `x`, and its points nearest to zero on either side."""
    return [*x, *(np.clip(value, *x) for value in _NEAR_ZERO)]


def _bound_quotient(x: Interval, y: Interval) -> Interval:
    divisors = _list_extremum_candidates(y)
    return _compute_hull(*(np.divide(numerator, divisor) for numerator in x for divisor in divisors))


def _bound_power(base: Interval, exponent: Interval) -> Interval:
    # A power is monotone for each sign of the base, so its extrema are at the endpoints or on either side of zero.
    bases = [np.asarray(value, dtype=float) for value in _list_extremum_candidates(base)]
    return _compute_hull(*(np.power(value, power) for value in bases for power in exponent))


def _contains_phase(x: Interval, phase: float, period: float) -> Any:
    """Return whether `x` contains `phase` plus some integer multiple of `period`."""
    return np.floor((x[1] - phase) / period) >= np.ceil((x[0] - phase) / period)


def _bound_cos(x: Interval) -> Interval:
    lower, upper = _compute_hull(np.cos(x[0]), np.cos(x[1]))
    has_minimum = _contains_phase(x, math.pi, math.tau)
    has_maximum = _contains_phase(x, 0, math.tau)
    return np.where(has_minimum, -1.0, lower), np.where(has_maximum, 1.0, upper)


def _bound_tan(x: Interval) -> Interval:
    has_pole = _contains_phase(x, math.pi / 2, math.pi)
    return np.where(has_pole, -np.inf, np.tan(x[0])), np.where(has_pole, np.inf, np.tan(x[1]))


def _bound_atan2(y: Interval, x: Interval) -> Interval:
    lower, upper = _compute_hull(*(np.arctan2(y_end, x_end) for y_end in y for x_end in x))
    has_branch_cut = (x[0] <= 0) & (y[0] <= 0) & (y[1] >= 0)
    return np.where(has_branch_cut, -math.pi, lower), np.where(has_branch_cut, math.pi, upper)


def _bound_equal(x: Interval, y: Interval) -> Interval:
    is_equal = (x[0] == y[1]) & (x[1] == y[0])
    return _to_interval(is_equal * 1.0)


def _bound_where(condition: Interval, if_true: Interval, if_false: Interval) -> Interval:
    hull = _compute_hull(*if_true, *if_false)
    cases = [condition[0] > 0, condition[1] > 0]  # True everywhere, and true somewhere.
    lower = np.select(cases, [if_true[0], hull[0]], if_false[0])
    upper = np.select(cases, [if_true[1], hull[1]], if_false[1])
    return lower, upper


def _bound_random_field(function: Interval, *arguments: Interval) -> Interval:
    # The midpoint value suffices: an unknown function has no narrow spike, and refinement detects what is unresolved.
    midpoints = [(lower + upper) / 2 for lower, upper in arguments]
    return _to_interval(evaluate_random_field(function[0], *midpoints))


def _evaluate_step_at_midpoint(x: Interval) -> Interval:
    return _to_interval(np.heaviside(x[0] + x[1], 1.0))


_INTERVAL_EXTENSIONS: dict[Any, Callable[..., Interval]] = {
    # Later entries override these for the functions that are not monotone everywhere.
    **{function: _extend_monotone(implementation) for function, implementation in ELEMENTARY_FUNCTIONS.values()},
    sympy.log: _extend_monotone(np.log, 0),
    asin: _extend_monotone(np.arcsin, -1, 1),
    acos: _extend_monotone(np.arccos, -1, 1),
    cos: _bound_cos,
    sin: lambda x: _bound_cos((x[0] - math.pi / 2, x[1] - math.pi / 2)),
    tan: _bound_tan,
    cosh: _extend_even(cosh.numeric),
    sech: _extend_even(sech.numeric),
    atan2: _bound_atan2,
    sympy.Add: _bound_sum,
    OrderedSum: _bound_sum,
    Quotient: _bound_quotient,
    sympy.Mul: lambda *factors: functools.reduce(_bound_product, factors),
    sympy.Pow: _bound_power,
    Maximum: lambda x, y: (np.maximum(x[0], y[0]), np.maximum(x[1], y[1])),
    Step: _extend_monotone(lambda argument: np.heaviside(argument, 1.0)),
    Equal: _bound_equal,
    Where: _bound_where,
    Lookup: lambda table, x: LookupTable.compute_bounds(table[0], *x),
    RandomFieldValue: _bound_random_field,
    regions.SolidLevelSet: regions.bound_level_set,
    regions.SolidNormal: lambda *_: (-1.0, 1.0),
    regions.OnFace: regions.bound_face,
}


def _promote_arguments(extension: Callable[..., Interval]) -> Callable[..., Interval]:
    """Return `extension` with each number among its arguments converted to an interval of zero width."""
    return lambda *arguments: extension(*map(_to_interval, arguments))


_INTERVAL_OPERATIONS = {function: _promote_arguments(extension) for function, extension in _INTERVAL_EXTENSIONS.items()}
_OPERATIONS_IGNORING_JUMPS = _INTERVAL_OPERATIONS | {Step: _promote_arguments(_evaluate_step_at_midpoint)}
