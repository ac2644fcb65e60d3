"""Sources that jump where a field passes a value, as in ignition or in uptake of order zero.

Sampled at the nodes, such a source is only first-order accurate, and an implicit step may have no solution. So each
step function becomes the fraction of the node's volume in which it is on.
"""

from collections.abc import Collection, Sequence

import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.arithmetic import OrderedSum, Quotient
from probpde.model.formulas.expressions import Maximum, Step, Where, get_symbol_names


def get_spread_name(field: str) -> str:
    """Return the name of the input that is the change of a field across the volume of each node."""
    return f"(spread of {field})"


def get_resolution_name(field: str) -> str:
    """Return the name of the input that is a positive but negligible change of a field."""
    return f"(resolution of {field})"


def smooth_jumps(expression: Expr, fields: Sequence[Symbol], derivative_names: Collection[str]) -> Expr:
    """Return `expression` with a ramp for each step in `fields`. Steps in `derivative_names` are kept."""

    def smooth_part(part: Expr) -> Expr:
        if not any(step.has(*fields) for step in part.atoms(Step)):
            return part
        if isinstance(part, Step):
            return _build_ramp(part, fields) if get_symbol_names(part).isdisjoint(derivative_names) else part
        arguments = [smooth_part(argument) for argument in part.args]
        if not isinstance(part, Where) or arguments[0] == part.args[0]:
            return part.func(*arguments)
        # A branch may be undefined where it has no weight.
        fraction, if_true, if_false = arguments
        return OrderedSum(Where(fraction, fraction * if_true, 0), Where(1 - fraction, (1 - fraction) * if_false, 0))

    return smooth_part(expression)


def _build_ramp(step: Step, fields: Sequence[Symbol]) -> Expr:
    """In a uniform state the ramp is 1 at zero, like the step, so a field may rest exactly at a threshold."""
    (argument,) = step.args
    slopes = {field.name: Maximum(argument.diff(field), -argument.diff(field)) for field in fields}
    spread, resolution = (
        sympy.Add(*(slope * Symbol(get_name(name)) for name, slope in slopes.items()))
        for get_name in (get_spread_name, get_resolution_name)
    )
    fraction = Quotient(OrderedSum(argument, spread / 2, resolution, 1e-300), OrderedSum(spread, resolution, 1e-300))
    return -Maximum(-Maximum(fraction, 0), -1)
