"""The time-dependent part of a system: its DAE forms, initial conditions and breakpoints.

`spatial_rewriting.py` replaces each time derivative u_t by s·u + r, where the shift s and the rate r are inputs.
Time integration sets s to zero and r to the time derivative itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.errors import InputError
from probpde.model.formulas.analytic_fields import AnalyticFields
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME, DerivativeSymbols, Step, get_symbol_names
from probpde.model.formulas.forms import Form
from probpde.model.geometry.domain import SpaceTimeDomain
from probpde.model.pde.time_events import BreakpointFinder
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals, Mean, Term

SHIFT = "(shift)"
"""The name of the input s in u_t = s·u + r."""
STEADY_STATE_INDICATOR = "(at rest)"
"""The name of an input that is 1 in the equations of the steady state, and 0 otherwise."""

_SNAPSHOT_COUNT = 16
# A function of time jumps at the start if it changes by more than this fraction across it.
_MIN_RELATIVE_JUMP = 1e-6


class SpatialDerivativeSymbols(DerivativeSymbols):
    """The symbols of spatial derivatives, and in `rates` those of their time derivatives."""

    def __init__(self, fields: Sequence[str], coordinates: Sequence[str], scalars: Sequence[str]) -> None:
        super().__init__(fields, coordinates, scalars)
        field_rates = [f"(rate of {name})" for name in fields]
        scalar_rates = [f"(rate of {name})" for name in scalars]
        self.rates = DerivativeSymbols(field_rates, coordinates, scalar_rates)

    def compute_total_derivative(self, expression: Expr, axis: int) -> Expr:
        return super().compute_total_derivative(expression, axis) + self.rates.apply_chain_rule(expression, axis)


class DaeForm:
    """A form as the residual of a DAE: a function of its terms, their time derivatives and the impulses.

    Attributes:
        terms: The spatial derivatives that the form contains.
        rates: Those whose time derivative it contains.
        names: The input names of `terms`, then those of `rates`.
        residual: The residual between impulses.
        partial_derivatives: Its derivative with respect to each of `names`.
        impulse_strengths: The coefficient of each impulse.
        is_linear_in_rates: Whether it is affine in the time derivatives.
        is_linear_time_invariant: Whether it is linear, with coefficients that are constant in time.
    """

    def __init__(self, form: Form, derivative_symbols: SpatialDerivativeSymbols, impulse_names: Sequence[str]) -> None:
        rate_symbols = derivative_symbols.rates
        unused_inputs = [Symbol(SHIFT), Symbol(STEADY_STATE_INDICATOR)]
        expression = form.expression.xreplace(dict.fromkeys(unused_inputs, sympy.S.Zero))
        self.terms = derivative_symbols.find_terms(expression)
        self.rates = rate_symbols.find_terms(expression)
        symbols = [*map(derivative_symbols.get_symbol, self.terms), *map(rate_symbols.get_symbol, self.rates)]
        self.names = [symbol.name for symbol in symbols]
        partial_derivatives = [expression.diff(symbol) for symbol in symbols]
        mass_coefficients = sympy.Tuple(*partial_derivatives[len(self.terms) :])
        self.is_linear_in_rates = not rate_symbols.find_terms(sympy.Tuple(mass_coefficients, *expression.atoms(Step)))

        impulses = [Symbol(name) for name in impulse_names]
        strengths = sympy.Tuple(*(expression.diff(impulse) for impulse in impulses))
        has_nonlinear_strength = not get_symbol_names(strengths).isdisjoint([*impulse_names, *self.names])
        if has_nonlinear_strength or (any(strengths) and derivative_symbols.find_terms(mass_coefficients)):
            raise InputError(
                "the effect of an impulse cannot depend on a field, since the field jumps with it; use a short pulse"
            )

        no_impulses = dict.fromkeys(impulses, sympy.S.Zero)
        self.residual = Formula(expression.xreplace(no_impulses))
        self.partial_derivatives = Formula(*(derivative.xreplace(no_impulses) for derivative in partial_derivatives))
        self.impulse_strengths = Formula(*strengths)
        self.is_linear_time_invariant = form.is_linear and self.partial_derivatives.names.isdisjoint(
            [TIME, *self.names]
        )


@dataclass(frozen=True)
class TimeDependence:
    """What time integration needs in addition to the spatial system."""

    domain: SpaceTimeDomain
    derivative_symbols: SpatialDerivativeSymbols
    initial_values: AnalyticFields | None
    """The initial values, or None for a start from the steady state."""
    initial_forms: tuple[Form, ...]
    """The residuals of the initial conditions."""
    impulse_names: tuple[str, ...]
    """The input name of each impulse."""
    breakpoint_finder: BreakpointFinder
    source_forms: tuple[Form, ...]
    """For each point source, the first field minus its strength."""
    dae_forms: Mapping[Form, DaeForm]
    variable_indices: tuple[int, ...]
    """For each field and scalar of the space-time problem, its index in the spatial system."""
    integrated_scalars: frozenset[int]
    """The indices, in the spatial system, of the index-2 scalars, whose state variable is their time integral."""
    storage_terms: Mapping[Expr, Expr]
    """For each `diff(S, t)` of a nonlinear function S of the fields: the subexpression that it expands to, and S."""

    @property
    def is_linear_in_rates(self) -> bool:
        return all(form.is_linear_in_rates for form in self.dae_forms.values())

    def to_spatial_term(self, term: Term) -> tuple[Term, int]:
        """Return the spatial term of the state for a space-time `term`, and how often to differentiate it in time."""
        time_axis = self.domain.time_axis
        variable_index = self.variable_indices[term.field]
        spatial_orders = term.orders[:time_axis] + term.orders[time_axis + 1 :]
        time_order = term.orders[time_axis] + (variable_index in self.integrated_scalars)
        return Term(variable_index, spatial_orders), time_order

    def split_by_time_derivative(self, functionals: Functionals) -> tuple[Floats, dict[int, Functionals]]:
        """Return each point's time, and for each order of time derivative the pointwise functionals in space."""
        points = functionals.points[:, self.domain.space_axes]
        converted = [self.to_spatial_term(term) for term in functionals.terms]
        parts = {}
        for order in {order for _, order in converted}:
            columns = [column for column, (_, term_order) in enumerate(converted) if term_order == order]
            terms = tuple(converted[column][0] for column in columns)
            parts[order] = Functionals(points, terms, functionals.weights[:, columns])
        return functionals.points[:, self.domain.time_axis], parts

    @property
    def start(self) -> float:
        return float(self.domain.lower[self.domain.time_axis])

    @property
    def stop(self) -> float:
        return float(self.domain.upper[self.domain.time_axis])

    @property
    def steady_state_time(self) -> float:
        """The time, just before the start, at which the steady state of a steady start is computed."""
        return self.start - self.resolution

    @property
    def resolution(self) -> float:
        """Times that differ by less than this are equal up to rounding."""
        return 2e-12 * (self.stop - self.start) + 16 * float(np.spacing(max(abs(self.start), abs(self.stop))))

    def shrink_segment(self, start: float, stop: float) -> tuple[float, float]:
        """Return the times between which the forcing has its values for this segment, and never a neighbour's."""
        margin = min(self.resolution, (stop - start) / 2)
        return start + margin, stop - margin

    def move_before_jumps(self, points: Floats, values: Values, offset: float, *, include_start: bool) -> Floats:
        """Return `points`, of shape (n, dimension), with each time at a jump of the forcing set to `offset` before it.

        The solution at a jump is its left limit, so a rate or a step in the same formula must be too.
        """
        start_times = [self.start] if include_start else []
        jumps = np.r_[start_times, self.breakpoint_finder(values).jumps, self.stop]
        times = points[:, self.domain.time_axis]
        next_index = np.minimum(np.searchsorted(jumps, times - self.resolution), len(jumps) - 1)
        is_at_jump = np.abs(times - jumps[next_index]) <= self.resolution
        moved = points.copy()
        moved[is_at_jump, self.domain.time_axis] = jumps[next_index[is_at_jump]] - offset
        return moved

    def has_jump_at_start(self, expression: Expr) -> bool:
        """Whether a function of time in `expression` jumps at the start, and all are defined before it."""
        calls = [call for call in expression.atoms(sympy.Function, sympy.Pow) if get_symbol_names(call) == {TIME}]
        times = np.array([self.steady_state_time, self.start])
        before, after = Formula(*calls).evaluate_columns({TIME: times}, times.shape)
        return bool(np.isfinite(before).all()) and not np.allclose(before, after, rtol=_MIN_RELATIVE_JUMP, atol=0)

    @cached_property
    def _rate_names(self) -> list[str]:
        return [name for form in self.dae_forms.values() for name in form.names[len(form.terms) :]]

    def build_initial_function(self, values: Values) -> Mean:
        """Return the initial state as a function. It is zero for a steady start, whose state is not yet known."""
        return (self.initial_values or AnalyticFields({}, self.derivative_symbols.coordinates)).bind_values(values)

    def build_steady_inputs(self, values: Values, time: float) -> Values:
        """Return the inputs for which the spatial system is the steady problem at `time`."""
        zero_inputs = dict.fromkeys([*self._rate_names, *self.impulse_names, SHIFT], 0.0)
        return {**values, **zero_inputs, STEADY_STATE_INDICATOR: 1.0, TIME: time}

    def iterate_snapshots(self, values: Values) -> Iterator[Values]:
        """Yield the inputs of the spatial system at enough times to show every spatial feature."""
        times = [(self.start + self.stop) / 2]
        if self.breakpoint_finder.has_space_time_features:
            # Half of the times are uniform, and half follow the density of the breakpoints.
            count = _SNAPSHOT_COUNT // 2
            edges = self.breakpoint_finder(values).edges
            fractional_indices = np.linspace(0.5, len(edges) - 1.5, count)
            times.extend(np.linspace(self.start, self.stop, count + 1)[1:])
            times.extend(np.interp(fractional_indices, np.arange(len(edges)), edges))
        for time in dict.fromkeys(times):
            yield {
                **self.build_steady_inputs(values, time),
                **dict.fromkeys(self.impulse_names, 1.0),
                SHIFT: 1 / (self.stop - self.start),
                STEADY_STATE_INDICATOR: 0.0,
            }
