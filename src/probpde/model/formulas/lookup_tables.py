"""Piecewise linear lookup tables that formulas can call, such as a measured time series or a schedule."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import sympy
from sympy import Expr
from sympy.core.expr import AtomicExpr

from probpde.errors import InputError
from probpde.model.formulas.expressions import TIME, Step, get_symbol_names
from probpde.numerics.arrays import Floats, Mask

# Each jump that is not in time becomes a `Step` term, and so an interface.
_MAX_SPATIAL_JUMPS = 50
# A kink is a breakpoint if it changes the value by this fraction of the table's range within the shorter adjacent
# interval. The slight kinks of a finely sampled record are not.
_MIN_RELATIVE_KINK = 0.2
# Jumps below this fraction of the largest value are rounding error.
_MIN_RELATIVE_JUMP = 1e-12


class LookupTable(AtomicExpr):  # type: ignore[misc]
    """A piecewise linear function that may jump at its knots. It is NaN outside its range of arguments.

    Attributes:
        name: The name by which formulas call it.
        knots: The start of each interval, in increasing order, with shape (knots,).
        start_values: The value at the start of each interval, with shape (knots,).
        slopes: The slope in each interval, with shape (knots,).
        max_argument: The end of the last interval, which is the last knot or infinity.
    """

    is_commutative = True
    __slots__ = ("__dict__",)

    name: str
    knots: Floats
    start_values: Floats
    slopes: Floats
    max_argument: float
    _tolerance: float

    def __new__(
        cls, name: str, knots: Floats, start_values: Floats, slopes: Floats, max_argument: float
    ) -> LookupTable:
        table: LookupTable = super().__new__(cls)
        table.name = name
        table.knots = knots
        table.start_values = start_values
        table.slopes = slopes
        table.max_argument = max_argument
        table._tolerance = 1e-9 * np.ptp(knots) + 8 * np.spacing(np.abs(knots).max())
        return table

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.name, self.knots, self.start_values, self.slopes, self.max_argument

    def _hashable_content(self) -> tuple[str]:
        return (self._key,)

    @cached_property
    def _key(self) -> str:
        content = np.r_[self.knots, self.start_values, self.slopes].tobytes()
        return f"{self.name} {self.max_argument} {hash(content)}"

    def _sympystr(self, printer: object) -> str:
        return self.name

    @classmethod
    def from_rows(cls, name: str, arguments: Floats, values: Floats, *, zero_order_hold: bool) -> LookupTable:
        """Return the interpolant of a table's rows.

        Args:
            name: The name by which formulas call it.
            arguments: Non-decreasing, with shape (rows,). A repeated argument is a jump.
            values: Shape (rows,).
            zero_order_hold: Whether each value applies until the next row, and the last one indefinitely.
                Otherwise the interpolation is linear.
        """
        knots, first_rows = np.unique(arguments, return_index=True)
        last_rows = np.r_[first_rows[1:], len(values)] - 1
        start_values = values[last_rows]
        slopes = np.zeros(len(knots))
        if not zero_order_hold:
            slopes[:-1] = (values[first_rows[1:]] - start_values[:-1]) / np.diff(knots)
        if values[0] != start_values[0]:
            # A steady initial condition needs the value just before a jump at the first knot.
            extra_knot = knots[0] - 1e-10 * (np.ptp(knots) or 1) - 4 * np.spacing(abs(knots[0]))
            knots = np.r_[extra_knot, knots]
            start_values = np.r_[values[0], start_values]
            slopes = np.r_[0, slopes]
        return cls(name, knots, start_values, slopes, np.inf if zero_order_hold else float(knots[-1]))

    def evaluate(self, arguments: Any) -> Any:
        interval_index = np.maximum(np.searchsorted(self.knots, arguments, side="right") - 1, 0)
        values = self.start_values[interval_index] + self.slopes[interval_index] * (
            arguments - self.knots[interval_index]
        )
        return np.where(self.is_in_range(arguments), values, np.nan)

    def is_in_range(self, arguments: Any) -> Any:
        return (arguments >= self.knots[0] - self._tolerance) & (arguments <= self.max_argument + self._tolerance)

    def compute_bounds(self, lower: Any, upper: Any) -> tuple[Any, Any]:
        """Return the minimum and the maximum value for arguments from `lower` to `upper`, in their broadcast shape."""
        lower = np.clip(lower, self.knots[0], self.max_argument)
        upper = np.clip(upper, self.knots[0], self.max_argument)
        lower, upper = np.broadcast_arrays(lower, upper)
        interleaved_ends = np.stack([lower, upper], axis=-1).ravel()
        knot_indices = np.searchsorted(self.knots, interleaved_ends, side="right")
        has_knots = (knot_indices[::2] < knot_indices[1::2]).reshape(lower.shape)
        extrema = []
        for extremum in (np.minimum, np.maximum):
            # Both one-sided limits count. The padding keeps the index after the last knot valid for `reduceat`.
            knot_values = np.r_[extremum(self.start_values, self.start_values - self.jumps), 0]
            at_knots = extremum.reduceat(knot_values, knot_indices)[::2].reshape(lower.shape)
            at_ends = extremum(self.evaluate(lower), self.evaluate(upper))
            at_ends_or_knots = extremum(at_ends, at_knots)
            extrema.append(np.where(has_knots, at_ends_or_knots, at_ends))
        return extrema[0], extrema[1]

    @cached_property
    def jumps(self) -> Floats:
        """The jump at each knot, with shape (knots,)."""
        jumps = np.r_[0, np.diff(self.start_values) - self.slopes[:-1] * np.diff(self.knots)]
        min_jump = _MIN_RELATIVE_JUMP * np.abs(self.start_values).max()
        return np.where(np.abs(jumps) > min_jump, jumps, 0)

    @cached_property
    def is_breakpoint(self) -> Mask:
        """Whether each knot is a jump or a significant kink, with shape (knots,)."""
        widths: Floats = np.r_[0, np.diff(self.knots), 0]
        slope_changes: Floats = np.abs(np.diff(self.slopes, prepend=0))
        left_widths = widths[:-1]
        right_widths = widths[1:]
        shorter_widths = np.minimum(left_widths, right_widths)
        kink_sizes = slope_changes * shorter_widths
        return (self.jumps != 0) | (kink_sizes > _MIN_RELATIVE_KINK * np.ptp(self.start_values))

    def build_call(self, argument: Expr, parameters: Collection[str]) -> Expr:
        """Return the expression for this table at `argument`.

        Jumps in time are later found from the knots. Other jumps become `Step` terms, so that they are detected as
        interfaces.
        """
        if argument.is_Number:
            value = float(argument)
            if not self.is_in_range(value):
                raise InputError(self.describe_out_of_range(value))
            return sympy.Float(float(self.evaluate(value)))
        jump_indices = np.flatnonzero(self.jumps)
        if not len(jump_indices) or _is_affine_in_time(argument, parameters):
            return Lookup(self, argument)
        if len(jump_indices) > _MAX_SPATIAL_JUMPS:
            raise InputError(
                f"the table {self.name} has {len(jump_indices)} jumps, and unless it is a function of time "
                f'the limit is {_MAX_SPATIAL_JUMPS}; use between = "linear"'
            )
        continuous = LookupTable(
            self.name, self.knots, self.start_values - np.cumsum(self.jumps), self.slopes, self.max_argument
        )
        steps = [float(self.jumps[index]) * Step(argument - float(self.knots[index])) for index in jump_indices]
        return Lookup(continuous, argument) + sum(steps)

    def describe_out_of_range(self, argument: float) -> str:
        """Return the error message for an `argument` that is out of range."""
        row_range = f"{self.knots[0]:.10g} to {self.knots[-1]:.10g}"
        return f"the table {self.name} is called at {argument:.10g}, outside its rows ({row_range}); check the units"


def _is_affine_in_time(expression: Expr, parameters: Collection[str]) -> bool:
    """Return whether `expression` is a·t + b, where a and b depend only on `parameters`."""
    names = get_symbol_names(expression)
    if TIME not in names or not names <= {TIME, *parameters}:
        return False
    time = sympy.Symbol(TIME)
    return not expression.diff(time).has(time)


class Lookup(sympy.Function):  # type: ignore[misc]
    """The value of a lookup table, with the arguments (table, argument)."""

    def _eval_derivative(self, symbol: sympy.Symbol) -> Expr:
        table: LookupTable = self.args[0]
        argument = self.args[1]
        if not table.slopes.any():
            return sympy.S.Zero
        # At the last knot, the slope is that of the interval that ends there.
        slopes = np.r_[table.slopes[:-1], table.slopes[-2]]
        derivative = LookupTable(f"{table.name}'", table.knots, slopes, 0 * slopes, table.max_argument)
        return Lookup(derivative, argument) * argument.diff(symbol)
