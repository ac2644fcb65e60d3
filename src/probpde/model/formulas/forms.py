"""Expressions in the fields, and their linearisation into the functionals that solvers use."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from probpde.errors import InputError
from probpde.model.formulas.arithmetic import OrderedSum
from probpde.model.formulas.elementary import cos, tan
from probpde.model.formulas.evaluation import Formula, Inputs
from probpde.model.formulas.expressions import (
    DeferredDerivative,
    Delta,
    DerivativeSymbols,
    Step,
    Where,
    get_normal_name,
    get_symbol_names,
)
from probpde.model.formulas.interval_arithmetic import compute_bounds
from probpde.model.formulas.regions import OnFace
from probpde.numerics.arrays import Floats, Mask
from probpde.numerics.functionals import Functionals, Mean, Term

# Powers with a positive integer exponent below this cannot form a spike or a front.
_MIN_FEATURE_DEGREE = 8
# The order of a field that an equation does not contain. No maximal assignment selects it if it can be avoided.
_ABSENT_ORDER = -1000
# A nonlinear feature lies between two states if its interval bounds are wider than the sum of these multiples of:
_ENDPOINT_CHANGE_FACTOR = 4  # its change between the two states,
_TOTAL_RANGE_FRACTION = 0.15  # its range over all pairs of states,
_ROUNDING_FRACTION = 1e-9  # and its magnitude.
# Two steps change at the same state if this many halvings of the change of state do not separate them.
_CROSSING_BISECTION_COUNT = 24


class Form:
    """An equation's residual or an observed quantity, with its derivative with respect to each term.

    Attributes:
        terms: The fields and derivatives in `expression`.
        term_names: The symbol name of each term.
        nonlinear_terms: The terms in which `expression` is not affine.
        jacobian_names: The names that the derivatives with respect to the terms depend on.
        formula: Evaluates `expression`, followed by its derivative with respect to each term.
    """

    def __init__(self, expression: Expr, derivative_symbols: DerivativeSymbols) -> None:
        self.expression = expression
        self.coordinates = derivative_symbols.coordinates
        self.terms = tuple(derivative_symbols.find_terms(expression))
        symbols = [derivative_symbols.get_symbol(term) for term in self.terms]
        self.term_names = [symbol.name for symbol in symbols]
        partials = [expression.diff(symbol) for symbol in symbols]
        coefficient_terms = set().union(*map(derivative_symbols.find_terms, [*partials, *expression.atoms(Step)]))
        self.nonlinear_terms = tuple(
            term
            for term, partial in zip(self.terms, partials, strict=True)
            if term in coefficient_terms or derivative_symbols.find_terms(partial)
        )
        self.is_linear = not self.nonlinear_terms
        self.jacobian_names = frozenset().union(*map(get_symbol_names, partials))
        self.formula = Formula(expression, *partials)

    @property
    def order(self) -> int:
        return max((sum(term.orders) for term in self.terms), default=0)

    @property
    def uses_normal(self) -> bool:
        return any(get_normal_name(name) in self.formula.names for name in self.coordinates)

    @cached_property
    def features(self) -> Formula:
        """The `feature_parts`, compiled."""
        return Formula(*_sort_expressions(self.feature_parts))

    @cached_property
    def feature_parts(self) -> set[Expr]:
        """The summands that could contain a spike or a front. They are separate so that no offset can mask one."""
        sums = self.expression.atoms(sympy.Add, OrderedSum)
        summands = {self.expression}
        for parent in sums | self.expression.atoms(Where):
            summands.update(parent.args)
        term_symbols = [symbol for symbol in self.expression.free_symbols if symbol.name in self.term_names]
        unit_terms = dict.fromkeys(term_symbols, sympy.S.One)
        factors = {
            self._extract_spatial_factor(summand, term_symbols).xreplace(unit_terms) for summand in summands - sums
        }
        return set(filter(self._can_have_feature, factors)) | self.resistance_parts

    @cached_property
    def resistance_parts(self) -> set[Expr]:
        """The reciprocals of the spatially varying factors in the coefficients of the highest derivatives.

        A thin layer acts through its integral of 1/k, which can be large where the integral of k is negligible.
        """
        term_symbols = [sympy.Symbol(name) for name in self.term_names]
        factors = set()
        for term, symbol in zip(self.terms, term_symbols, strict=True):
            if max(term.orders) == self.order > 0:
                factors.update(sympy.Mul.make_args(self.expression.diff(symbol)))
        return {1 / factor for factor in factors if not factor.has(*term_symbols) and self._can_have_feature(factor)}

    @cached_property
    def resistances(self) -> Formula:
        """The `resistance_parts`, compiled."""
        return Formula(*_sort_expressions(self.resistance_parts))

    @cached_property
    def resistance_features(self) -> Formula:
        """The `resistance_parts` and their summands, compiled."""
        resistances = self.resistance_parts
        summands = {part for part in self.feature_parts if any(resistance.has(part) for resistance in resistances)}
        return Formula(*_sort_expressions(resistances | summands))

    def _extract_spatial_factor(self, summand: Expr, term_symbols: Sequence[Expr]) -> Expr:
        """Return the factor of `summand` that depends on the coordinates.

        The other factors may be zero at the current parameter values, or depend on the unknown solution.
        """
        coefficient = summand if self.is_linear else summand.as_independent(*term_symbols, as_Add=False)[0]
        return coefficient.as_independent(*map(sympy.Symbol, self.coordinates), as_Add=False)[1]

    def _can_have_feature(self, expression: Expr) -> bool:
        """Return whether `expression` depends on the coordinates and is not a polynomial of low degree."""
        if get_symbol_names(expression).isdisjoint(self.coordinates):
            return False
        if expression.atoms(sympy.Function):
            return True
        exponents = [power.exp for power in expression.atoms(sympy.Pow)]
        return not all(exponent.is_Integer and 0 < exponent < _MIN_FEATURE_DEGREE for exponent in exponents)

    @cached_property
    def sign_definite_parts(self) -> list[Expr]:
        """The denominators and diffusion coefficients that depend on a field. None of them may change sign."""
        candidates = {power.base for power in self.expression.atoms(sympy.Pow) if power.exp.is_negative}
        candidates |= {cos(*call.args) for call in self.expression.atoms(tan)}
        derivative_names = {name for term, name in zip(self.terms, self.term_names, strict=True) if any(term.orders)}
        for term, name in zip(self.terms, self.term_names, strict=True):
            if max(term.orders) == self.order > 1:
                coefficient = self.expression.diff(sympy.Symbol(name))
                if get_symbol_names(coefficient).isdisjoint(derivative_names):
                    candidates.add(coefficient)
        return _sort_expressions(part for part in candidates if not get_symbol_names(part).isdisjoint(self.term_names))

    def evaluate_with_jacobian(
        self, points: Floats, inputs: Inputs, term_values: Sequence[Floats | float] | None = None
    ) -> tuple[Functionals, Floats]:
        """Evaluate the form and its derivative with respect to the fields.

        Args:
            points: Shape (points, dimension).
            inputs: The values of the names other than coordinates and terms.
            term_values: For each of `terms`, a number or an array of shape (points,). The default is zero.

        Returns:
            The derivative, as one functional per point, and the form's value, with shape (points,).
        """
        if term_values is None:
            term_values = [0.0] * len(self.terms)
        term_inputs = dict(zip(self.term_names, term_values, strict=True))
        all_inputs = {**inputs, **bind_coordinates(self.coordinates, points), **term_inputs}
        outputs = self.formula.evaluate_columns(all_inputs, (len(points),))
        return Functionals(points, self.terms, outputs[:, 1:]), outputs[:, 0]

    def linearise(self, points: Floats, inputs: Inputs, state: Mapping[Term, Floats]) -> tuple[Functionals, Floats]:
        """Return L and c such that L·u + c is the first-order Taylor expansion of the form about `state`.

        Args:
            points: Shape (points, dimension).
            inputs: The values of the names other than coordinates and terms.
            state: The values of each of the `nonlinear_terms`, with shape (points,).

        Returns:
            L, as one functional per point, and c, with shape (points,).
        """
        term_values = [state[term] if term in self.nonlinear_terms else 0.0 for term in self.terms]
        jacobian, value = self.evaluate_with_jacobian(points, inputs, term_values)
        with np.errstate(all="ignore"):
            offset = sum(jacobian.weights[:, self.terms.index(term)] * state[term] for term in self.nonlinear_terms)
            return jacobian, value - offset

    def linearise_about_function(
        self, function: Mean | None, points: Floats, inputs: Inputs
    ) -> tuple[Functionals, Floats]:
        """Like `linearise`, with the state evaluated from `function`, which may be None for a linear form."""
        state = (
            {term: function(Functionals.from_term(term, points)) for term in self.nonlinear_terms} if function else {}
        )
        return self.linearise(points, inputs, state)


def _sort_expressions(expressions: Iterable[Expr]) -> list[Expr]:
    return sorted(expressions, key=sympy.default_sort_key)


def build_equation_form(expression: Expr, derivative_symbols: DerivativeSymbols, *, on_boundary: bool) -> Form:
    """Validate the residual of a PDE or a boundary condition, and return its form without point sources."""
    if on_boundary and expression.has(Delta):
        raise InputError("delta() is allowed only in an equation, where it keeps its full mass even on the boundary")
    without_sources = derivative_symbols.expand_derivatives(expression).replace(Delta, lambda _: sympy.S.Zero)
    form = Form(without_sources, derivative_symbols)
    if all(map(derivative_symbols.is_scalar, form.terms)):
        message = f"the equation has no field; it must contain {' or '.join(derivative_symbols.fields)}"
        if form.terms:
            message += ". A scalar's equation goes in `equations`, after those of the fields"
        raise InputError(message)
    for deferred in expression.atoms(DeferredDerivative):
        flux = derivative_symbols.expand_derivatives(deferred.args[0])
        if any(map(derivative_symbols.find_terms, flux.atoms(Step))):
            raise InputError(
                "a derivative is taken of an expression that jumps where the field passes a value; "
                "write a kink with max() or min(), or smooth the jump with tanh()"
            )
    if form.uses_normal and not on_boundary:
        raise InputError("dn() and normal() are defined only on the boundary")
    if not on_boundary and (faces := form.expression.atoms(OnFace)):
        name = min(face.args[0].name for face in faces)
        raise InputError(f"the face '{name}' has no volume, so it has no effect here; use it in [conditions]")
    return form


def compute_axis_order(equations: Sequence[Form], axis: int) -> int:
    """Return the system's order along `axis`: the degree of its determinant, and its number of boundary conditions."""
    orders = np.full((len(equations), len(equations)), _ABSENT_ORDER)
    for row, equation in zip(orders, equations, strict=True):
        for term in equation.terms:
            if term.field < len(equations):
                row[term.field] = max(row[term.field], term.orders[axis])
    if len(equations) == 1:
        return int(orders[0, 0])
    from scipy.optimize import linear_sum_assignment

    return int(orders[linear_sum_assignment(orders, maximize=True)].sum())


def bind_coordinates(coordinates: Sequence[str], points: Floats) -> dict[str, Floats]:
    """Return `points`, of shape (points, dimension), as the inputs of a formula."""
    return dict(zip(coordinates, np.transpose(points), strict=True))


def bind_normals(coordinates: Sequence[str], normals: Floats) -> dict[str, Floats]:
    """Return outward `normals`, of shape (points, dimension), as the inputs of a formula."""
    return bind_coordinates([get_normal_name(name) for name in coordinates], normals)


class NonlinearFeatures:
    """The nonlinear functions of the fields in a form, which may have a narrow peak between two values of a field.

    Attributes:
        field_indices: The index of each field that occurs undifferentiated in the form, by name.
        names: The names that the functions depend on.
    """

    def __init__(self, form: Form) -> None:
        self.field_indices = {
            name: term.field for term, name in zip(form.terms, form.term_names, strict=True) if not any(term.orders)
        }
        derivative_names = set(form.term_names) - set(self.field_indices)
        parts = []
        for part in _sort_expressions(form.expression.atoms(sympy.Function, sympy.Pow)):
            if isinstance(part, Where) or (part.is_Pow and part.exp.is_positive):
                continue
            part_names = get_symbol_names(part)
            if not part_names.isdisjoint(self.field_indices) and part_names.isdisjoint(derivative_names):
                parts.append(part)
        self._formula = Formula(*parts)
        self._is_step = np.array([isinstance(part, Step) for part in parts], dtype=bool)
        self.names = self._formula.names

    @property
    def has_jumps(self) -> bool:
        return bool(self._is_step.any())

    def detect_skipped_features(
        self, inputs: Mapping[str, Any], pairs: Mapping[str, tuple[Floats, Floats]], count: int
    ) -> Mask:
        """Return whether a function rises and falls again between the two states of each pair.

        Args:
            inputs: The values of the names that are the same in both states.
            pairs: For each other name, its values in the first and the second state, each of shape (count,).
            count: The number of pairs.

        Returns:
            A mask of shape (count,).
        """
        first_state = {name: pair[0] for name, pair in pairs.items()}
        second_state = {name: pair[1] for name, pair in pairs.items()}
        first_values = self._formula.evaluate_columns({**inputs, **first_state}, (count,))
        second_values = self._formula.evaluate_columns({**inputs, **second_state}, (count,))
        intervals = {name: (np.minimum(*pair), np.maximum(*pair)) for name, pair in pairs.items()}
        with np.errstate(all="ignore"):
            lower, upper = compute_bounds(self._formula, {**inputs, **intervals}, count)
            lower = np.where(np.isfinite(lower), lower, first_values)
            upper = np.where(np.isfinite(upper), upper, first_values)
            changes = np.abs(second_values - first_values)
            total_ranges = upper.max(axis=0) - lower.min(axis=0)
            max_widths = (
                _ENDPOINT_CHANGE_FACTOR * changes
                + _TOTAL_RANGE_FRACTION * total_ranges
                + _ROUNDING_FRACTION * np.abs(upper)
            )
            has_peak = upper - lower > max_widths
        # If two steps change at different states, an interval was skipped, as in where(u > a and u < b, ...).
        is_skipped = np.asarray(has_peak.any(axis=1))
        rows = np.flatnonzero(((changes[:, self._is_step] > 0).sum(axis=1) > 1) & ~is_skipped)
        if len(rows):
            row_inputs = {name: value[rows] if np.ndim(value) else value for name, value in inputs.items()}
            row_pairs = {name: (first[rows], second[rows]) for name, (first, second) in pairs.items()}
            is_skipped[rows] = self._has_second_crossing(row_inputs, row_pairs, len(rows))
        return is_skipped

    def _has_second_crossing(
        self, inputs: Mapping[str, Any], pairs: Mapping[str, tuple[Floats, Floats]], count: int
    ) -> Mask:
        """Whether a step changes after the first one does. Those of adjacent pieces of a function change together."""

        def evaluate_steps(fractions: Floats) -> Floats:
            state = {name: (1 - fractions) * first + fractions * second for name, (first, second) in pairs.items()}
            return self._formula.evaluate_columns({**inputs, **state}, (count,))[:, self._is_step]

        initial_steps = evaluate_steps(np.zeros(count))
        fractions = np.ones(count)
        for depth in range(1, _CROSSING_BISECTION_COUNT + 1):
            midpoints = fractions - 0.5**depth
            fractions = np.where((evaluate_steps(midpoints) != initial_steps).any(axis=1), midpoints, fractions)
        # At the threshold itself, step(a) has switched and step(-a) has not.
        fractions = np.minimum(fractions + 0.5**_CROSSING_BISECTION_COUNT, 1)
        return np.asarray((evaluate_steps(fractions) != evaluate_steps(np.ones(count))).any(axis=1))
