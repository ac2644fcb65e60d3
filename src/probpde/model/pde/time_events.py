"""The times at which the forcing has a jump, a kink or a pulse. An integrator could otherwise step over them."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr

from probpde.errors import SolveError
from probpde.model.formulas.arithmetic import list_summands
from probpde.model.formulas.elementary import exp
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME, Maximum, Step, Where, get_symbol_names
from probpde.model.formulas.interval_arithmetic import compute_bounds
from probpde.model.formulas.lookup_tables import Lookup
from probpde.numerics.arrays import Floats, Indices, Mask, Values
from probpde.numerics.caching import BoundedCache

# A search for breakpoints fails if one round of halving leaves more intervals than this.
_MAX_PENDING_INTERVALS = 200_000
# Breakpoints closer than this fraction of the time range are merged.
_MERGE_TOLERANCE = 1e-12
# Five equally spaced samples give a fourth difference. The outer two avoid a jump at the end of the interval.
_SAMPLE_FRACTIONS = np.array([1e-9, 0.25, 0.5, 0.75, 1 - 1e-9])
_MAX_HALVINGS = 36
# An interval is halved if the bounds of a function exceed its samples, or its fourth difference exceeds zero, by more
# than a fraction of the samples' range plus a fraction of the function's scale.
_MAX_OVERSHOOT_PER_RANGE = 0.3
_MAX_OVERSHOOT_PER_SCALE = 1e-3
_MAX_FOURTH_DIFFERENCE_PER_RANGE = 0.2
_MAX_FOURTH_DIFFERENCE_PER_SCALE = 1e-6
# The ratio between the distances of successive graded edges from a short interval.
_GRADING_RATIO = 4.0


@dataclass(frozen=True)
class TimeBreakpoints:
    edges: Floats
    """From the start time to the stop time. Between two of them, every function of time is smooth and nearly cubic."""
    jumps: Floats
    """The interior edges at which a function has a jump or a sharp kink.

    An integrator must restart there: its history predicts neither the solution that follows nor its own error.
    """
    impulses: Floats
    """The time of each impulse, which is one of the edges; infinity if it is outside the range."""

    def compute_delays(self, times: Floats) -> Floats:
        """Return how long after the last jump, or else the start, each of `times` is. They must follow the start."""
        origins = np.r_[self.edges[0], self.jumps]
        return times - origins[np.searchsorted(origins, times) - 1]


class BreakpointFinder:
    """Maps parameter values to the `TimeBreakpoints` of a set of expressions.

    Attributes:
        has_space_time_features: Whether a function in the expressions depends on both time and space.
    """

    def __init__(
        self,
        expressions: Sequence[Expr],
        impulse_times: Sequence[Expr],
        parameters: Collection[str],
        ranges: Mapping[str, tuple[float, float]],
    ) -> None:
        """`ranges` gives the limits of each coordinate, including time."""
        self._time_range = ranges[TIME]
        self._spatial_ranges = {name: limits for name, limits in ranges.items() if name != TIME}
        self._impulse_times = Formula(*impulse_times)
        calls = _find_time_dependent_calls(expressions, {TIME, *parameters, *self._spatial_ranges})
        self.has_space_time_features = False
        self._sign_changes: list[_SignChangeFinder] = []
        self._tables: list[tuple[Expr, Formula]] = []
        other_calls = []
        for call in calls:
            is_uniform = get_symbol_names(call).isdisjoint(self._spatial_ranges)
            self.has_space_time_features |= not is_uniform
            has_explicit_breakpoints = is_uniform and self._register_breakpoints(call)
            if not has_explicit_breakpoints and not isinstance(call, Where):
                other_calls.append(call)
        self._features = Formula(*other_calls)
        input_names = self._impulse_times.names.union(*map(get_symbol_names, calls))
        self._parameter_names = sorted(input_names.intersection(parameters))
        self._cache = BoundedCache[tuple[Hashable, ...], TimeBreakpoints](1)

    def _register_breakpoints(self, call: Expr) -> bool:
        """Store `call` if its breakpoints can be found without sampling it, and return whether they can."""
        if isinstance(call, Step):
            self._sign_changes.append(_SignChangeFinder(call.args[0]))
            return True
        if isinstance(call, Maximum):
            self._sign_changes.append(_SignChangeFinder(call.args[0] - call.args[1]))
            return True
        if isinstance(call, Lookup):
            table, argument = call.args
            if affine_coefficients := _compile_affine_coefficients(argument):
                self._tables.append((table, affine_coefficients))
                return True
        return False

    def __call__(self, values: Values) -> TimeBreakpoints:
        # A parameter with a value for each sensor arrives as an array, which is not hashable.
        inputs = [values[name] for name in self._parameter_names]
        key = tuple(value.tobytes() if isinstance(value, np.ndarray) else value for value in inputs)
        return self._cache.get_or_compute(key, lambda: self._compute_breakpoints(values))

    @np.errstate(all="ignore")
    def _compute_breakpoints(self, values: Values) -> TimeBreakpoints:
        start, stop = self._time_range
        impulse_times = self._impulse_times.evaluate_columns(values, ())
        jump_times = [impulse_times, *(finder.find_times(values, start, stop) for finder in self._sign_changes)]
        knot_times = []
        for table, affine_coefficients in self._tables:
            offset, rate = affine_coefficients.evaluate_columns(values, ())
            times = (table.knots - offset) / rate
            knot_times.append(times)
            jump_times.append(times[table.is_breakpoint])

        tolerance = _MERGE_TOLERANCE * (stop - start) + 4 * np.spacing(max(abs(start), abs(stop)))
        times = np.unique(np.concatenate([*jump_times, *knot_times]))
        times = times[(times > start + tolerance) & (times < stop - tolerance)]
        is_distinct = np.diff(times, prepend=-np.inf) > tolerance
        edges = np.r_[start, times[is_distinct], stop]

        jumps = np.setdiff1d(_snap_to_edges(np.concatenate(jump_times), edges), [start, stop])
        is_in_range = (impulse_times >= start - tolerance) & (impulse_times < stop - tolerance)
        impulses = np.where(is_in_range, _snap_to_edges(impulse_times, edges), np.inf)
        refined_edges = self._refine_edges(edges, jumps, values)
        return TimeBreakpoints(_grade_edges(refined_edges, jumps), jumps, impulses)

    def _refine_edges(self, edges: Floats, jumps: Floats, values: Values) -> Floats:
        """Halve each interval whose samples are not smooth, or miss a variation that interval arithmetic shows.

        A function that also depends on space is represented by its minimum and its maximum over the box.
        """
        if not self._features.names:
            return edges
        inputs = {**values, **self._spatial_ranges}
        sample_count = len(_SAMPLE_FRACTIONS)
        starts = edges[:-1]
        stops = edges[1:]
        all_edges = [edges]
        scales = None
        for _ in range(_MAX_HALVINGS):
            times = starts[:, None] + (stops - starts)[:, None] * _SAMPLE_FRACTIONS
            sample_bounds = compute_bounds(self._features, {**inputs, TIME: times.ravel()}, times.size)
            samples = np.reshape(sample_bounds, (2, len(starts), sample_count, -1))
            lower, upper = compute_bounds(self._features, {**inputs, TIME: (times[:, 0], times[:, -1])}, len(starts))
            segment_indices = np.searchsorted(jumps, starts, side="right")
            if scales is None:
                scales = _estimate_scales(samples, lower, upper, segment_indices, len(jumps) + 1)
            is_unresolved = _detect_unresolved_intervals(samples, lower, upper, scales[segment_indices])
            midpoints = (starts + stops)[is_unresolved] / 2
            all_edges.append(midpoints)
            starts = np.r_[starts[is_unresolved], midpoints]
            stops = np.r_[midpoints, stops[is_unresolved]]
            _validate_interval_count(len(starts))
            if not len(starts):
                break
        return np.unique(np.concatenate(all_edges))


def _find_time_dependent_calls(expressions: Sequence[Expr], input_names: set[str]) -> list[Expr]:
    """Return, sorted, the function calls and powers that depend on time and only on `input_names`."""
    calls = sympy.Tuple(*expressions).atoms(sympy.Function, sympy.Pow)
    # The exponential of a sum has a factor that is free of the fields.
    for exponential in [call for call in calls if isinstance(call, exp)]:
        addends = list_summands(exponential.args[0])
        calls.add(exp(sum(addend for addend in addends if get_symbol_names(addend) <= input_names)))
    time_dependent = [
        call for call in calls if TIME in get_symbol_names(call) and get_symbol_names(call) <= input_names
    ]
    return sorted(time_dependent, key=sympy.default_sort_key)


def _snap_to_edges(times: Floats, edges: Floats) -> Floats:
    midpoints = (edges[1:] + edges[:-1]) / 2
    return edges[np.searchsorted(midpoints, times)]


def _estimate_scales(
    samples: Floats, lower: Floats, upper: Floats, segment_indices: Indices, segment_count: int
) -> Floats:
    """Return the scale of each function's variation between successive jumps, with shape (segments, functions).

    Args:
        samples: The minimum and the maximum over space, of shape (2, intervals, samples, functions).
        lower: A lower bound over each interval, of shape (intervals, functions).
        upper: The corresponding upper bound.
        segment_indices: The number of jumps before each interval.
        segment_count: The number of jumps plus one.
    """
    ranges = np.nan_to_num(upper.max(axis=0) - lower.min(axis=0), nan=np.inf, posinf=np.inf)
    interior_magnitudes = np.nan_to_num(np.abs(samples[:, :, 1:-1]), posinf=0)
    scales = np.where(np.isfinite(ranges), ranges, interior_magnitudes.max(axis=(0, 1, 2)))
    # A function may be huge where a step turns it off, as the exponential in step(t - 1)*exp(1 - t) is.
    magnitudes = np.maximum(np.abs(lower), np.abs(upper))
    segment_scales = np.zeros((segment_count, len(scales)))
    np.maximum.at(segment_scales, segment_indices, 2 * magnitudes + 1e-200)
    return np.fmin(scales, segment_scales)


def _detect_unresolved_intervals(samples: Floats, lower: Floats, upper: Floats, scales: Floats) -> Mask:
    """Return which intervals to halve. `scales` has the shape of `lower`; see `_estimate_scales` for the others."""
    sample_ranges = np.ptp(samples, axis=2).max(axis=0)
    overshoots = np.fmax(upper - samples[1].max(axis=1), samples[0].min(axis=1) - lower)
    fourth_differences = np.abs(np.diff(samples, 4, axis=2))[:, :, 0].max(axis=0)
    max_overshoots = _MAX_OVERSHOOT_PER_RANGE * sample_ranges + _MAX_OVERSHOOT_PER_SCALE * scales
    max_differences = _MAX_FOURTH_DIFFERENCE_PER_RANGE * sample_ranges + _MAX_FOURTH_DIFFERENCE_PER_SCALE * scales
    return np.asarray(((overshoots > max_overshoots) | (fourth_differences > max_differences)).any(axis=1))


def _validate_interval_count(interval_count: int) -> None:
    if interval_count > _MAX_PENDING_INTERVALS:
        raise SolveError(f"the forcing changes too often: it needs over {_MAX_PENDING_INTERVALS:,} time intervals")


def _grade_edges(edges: Floats, jumps: Floats) -> Floats:
    """Add edges so that the intervals shrink geometrically before each one that is far shorter than its predecessor.

    A multistep method discounts the error of a time step by how much shorter it is than the last, so after a long
    step it would accept any error in a short one. After a jump it restarts, so no grading is needed there.
    """
    widths = np.diff(edges)
    is_smooth = ~np.isin(edges[1:-1], jumps)
    target_edges = edges[1:-1][is_smooth]
    preceding_widths = widths[:-1][is_smooth]
    distances = _GRADING_RATIO * widths[1:][is_smooth]
    all_edges = [edges]
    while True:
        is_inserted = (distances > 0) & (2 * distances < preceding_widths)
        if not is_inserted.any():
            return np.unique(np.concatenate(all_edges))
        target_edges = target_edges[is_inserted]
        preceding_widths = preceding_widths[is_inserted]
        all_edges.append(target_edges - distances[is_inserted])
        distances = _GRADING_RATIO * distances[is_inserted]


def _compile_affine_coefficients(expression: Expr) -> Formula | None:
    """Return a formula for the offset and the rate of `expression` if it is affine in time, else None."""
    if expression.has(Step, Lookup):
        return None
    time = sympy.Symbol(TIME)
    rate = expression.diff(time)
    if rate.has(time):
        return None
    return Formula(expression.xreplace({time: sympy.S.Zero}), rate)


class _SignChangeFinder:
    """Finds the times at which an expression changes sign."""

    def __init__(self, expression: Expr) -> None:
        self._affine_coefficients = _compile_affine_coefficients(expression)
        self._step = Formula(Step(expression))

    def find_times(self, values: Values, start: float, stop: float) -> Floats:
        """Return the sign changes between `start` and `stop`. The root of an affine expression may be outside them."""
        if self._affine_coefficients:
            offset, rate = self._affine_coefficients.evaluate_columns(values, ())
            return np.array([-offset / rate])
        # Halve every interval on which interval arithmetic cannot exclude a sign change, down to rounding.
        starts = np.array([start])
        width = stop - start
        min_width = 2 * np.spacing(max(abs(start), abs(stop)))
        while width > min_width and len(starts):
            width = width / 2
            starts = np.r_[starts, starts + width]
            lower, upper = compute_bounds(self._step, {**values, TIME: (starts, starts + width)}, len(starts))
            starts = starts[np.not_equal(lower, upper)[:, 0]]
            _validate_interval_count(len(starts))
        before = self._step.evaluate_columns({**values, TIME: starts}, starts.shape)[:, 0]
        after = self._step.evaluate_columns({**values, TIME: starts + width}, starts.shape)[:, 0]
        return starts[before != after] + width / 2
