"""Material interfaces, and the conditions that hold across them.

An equation Σ c·∂_i F + (terms without derivatives) = 0 holds across a surface with normal n only if Σ c·n_i·F has
the same value on both sides. That flux is itself an expression with derivatives, so the rule applies again, down
to the field. For div(k grad u) it gives k·dn(u) and then u. Periodic boundaries get the same conditions.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.errors import SolveError, create_unsupported_error
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import (
    TIME,
    DeferredDerivative,
    DerivativeSymbols,
    Step,
    get_normal_name,
    get_symbol_names,
)
from probpde.model.formulas.forms import Form, bind_coordinates, compute_axis_order
from probpde.model.geometry.domain import Domain
from probpde.model.pde.outer_derivatives import OuterDerivatives, get_derivative_order
from probpde.model.pde.time_dependence import SHIFT
from probpde.numerics.arrays import Floats, Indices, Mask, Values
from probpde.numerics.functionals import Term

# Both are multiples of the domain's geometric tolerance. Points are labelled this far inside the box:
_BOX_MARGIN_FACTOR = 20
# A point with an unknown label is labelled again at these offsets:
_RELABEL_OFFSET_FACTORS = (30, -30)


class SurfaceSource(NamedTuple):
    """A term strength·δ(level_set) in the residual of an equation."""

    equation_index: int
    strength: Expr
    level_set: Expr


def get_far_side_name(coordinate: str) -> str:
    """Return the name of `coordinate` on the far side of an interface, where outer coefficients are evaluated."""
    return f"{coordinate} (beyond)"


class Materials:
    """The subdomains within which the equations are smooth, and the level sets between them.

    Attributes:
        level_sets: A formula for each interface, which is zero on it.
        parameters: The names of the parameters that move an interface.
    """

    def __init__(
        self,
        expressions: Sequence[Expr],
        sources: Sequence[SurfaceSource],
        derivative_symbols: DerivativeSymbols,
        domain: Domain,
    ) -> None:
        self.coordinates = derivative_symbols.coordinates
        self._domain = domain
        source_steps = [Step(source.level_set) for source in sources]
        self._expressions = sympy.Tuple(*map(derivative_symbols.expand_derivatives, expressions), *source_steps)
        self._steps: list[Step] = []
        for step in sorted(self._expressions.atoms(Step), key=sympy.default_sort_key):
            complement = Step(-step.args[0])
            if complement in self._steps:
                self._expressions = self._expressions.xreplace({step: 1 - complement})
            elif _is_stationary_interface(step, derivative_symbols):
                self._steps.append(step)
        level_sets = [step.args[0] for step in self._steps]
        self.level_sets = [Formula(level_set) for level_set in level_sets]
        self._gradients = [
            Formula(*(level_set.diff(Symbol(name)) for name in self.coordinates)) for level_set in level_sets
        ]
        level_set_names = frozenset().union(*map(get_symbol_names, level_sets))
        self.parameters = sorted(level_set_names - set(self.coordinates))
        self._labels_by_sides: dict[bytes, int] = {}

    def evaluate_level_set(self, index: int, points: Floats, values: Values) -> Floats:
        """Return level set `index` at `points`, with shape (points,)."""
        return self.level_sets[index].evaluate_columns(
            {**values, **bind_coordinates(self.coordinates, points)}, (len(points),)
        )[:, 0]

    def evaluate_level_set_gradient(self, index: int, points: Floats, values: Values) -> Floats:
        """Return the gradient of level set `index` at `points`, with shape (points, dimension)."""
        return self._gradients[index].evaluate_columns(
            {**values, **bind_coordinates(self.coordinates, points)}, (len(points),)
        )

    def label_points(self, points: Floats, values: Values) -> Indices:
        """Return an integer label of each point's material. Subdomains with identical equations share a label."""
        if not self.level_sets or not len(points):
            return np.zeros(len(points), dtype=int)
        # A level set that lies in a face of the box divides nothing, so the face belongs to the adjacent material.
        margin = _BOX_MARGIN_FACTOR * self._domain.tolerance
        points = np.clip(points, self._domain.lower + margin, self._domain.upper - margin)
        sides = np.column_stack(
            [self.evaluate_level_set(index, points, values) >= 0 for index in range(len(self.level_sets))]
        )
        packed_sides = np.ascontiguousarray(np.packbits(sides, axis=1))
        row_keys = packed_sides.view(f"V{packed_sides.shape[1]}")
        _, first_rows, inverse = np.unique(row_keys, return_index=True, return_inverse=True)
        distinct_labels = np.array([self._get_label(sides[row]) for row in first_rows])
        return distinct_labels[inverse.ravel()]

    def find_material_indices(self, points: Floats, values: Values, sorted_labels: Indices) -> Indices:
        """Return the index in `sorted_labels` of each point's material, or raise `SolveError` if one is absent."""
        labels = self.label_points(points, values)
        # Exactly where level sets meet, their signs can combine into a material that exists nowhere else.
        for offset_factor in _RELABEL_OFFSET_FACTORS:
            is_absent = ~np.isin(labels, sorted_labels)
            if is_absent.any():
                labels[is_absent] = self.label_points(
                    points[is_absent] + offset_factor * self._domain.tolerance, values
                )
        if not np.isin(labels, sorted_labels).all():
            raise SolveError("a layer or an inclusion is too thin for the node spacing")
        return np.searchsorted(sorted_labels, labels)

    def _get_label(self, sides: Mask) -> int:
        """Return a checksum of the equations where each level set is non-negative as in `sides`."""
        key = sides.tobytes()
        if key not in self._labels_by_sides:
            step_values = {step: sympy.Integer(int(side)) for step, side in zip(self._steps, sides, strict=True)}
            self._labels_by_sides[key] = zlib.crc32(str(self._expressions.xreplace(step_values)).encode())
        return self._labels_by_sides[key]


def _is_stationary_interface(step: Step, derivative_symbols: DerivativeSymbols) -> bool:
    """Whether `step` depends on a spatial coordinate, and neither on time nor on the solution."""
    names = get_symbol_names(step)
    varies_in_space = not names.isdisjoint(derivative_symbols.coordinates)
    return varies_in_space and TIME not in names and not derivative_symbols.find_terms(step)


def build_interface_forms(
    equations: Sequence[Expr],
    forms: Sequence[Form],
    sources: Sequence[SurfaceSource],
    derivative_symbols: DerivativeSymbols,
) -> tuple[Form, ...]:
    """Return the expressions that are equal on the two sides of an interface, in order of priority.

    Args:
        equations: The unexpanded residuals, without their `delta()` terms.
        forms: The same equations, expanded.
        sources: Their surface sources, each of which makes the highest-order flux of its equation jump.
        derivative_symbols: Those of the equations.
    """
    coordinates = derivative_symbols.coordinates
    far_side = {Symbol(name): Symbol(get_far_side_name(name)) for name in coordinates}
    normal = [Symbol(get_normal_name(name)) for name in coordinates]
    interface_forms = []
    # Highest order first: a first-order equation among second-order ones, such as div u = 0 in Stokes flow, adds
    # no independent condition.
    for index in sorted(range(len(forms)), key=lambda index: -forms[index].order):
        has_jump = any(derivative.has(Step) for derivative in equations[index].atoms(DeferredDerivative))
        if has_jump and forms[index].order > 2 and len(coordinates) > 1:
            raise create_unsupported_error(
                "a discontinuous coefficient in an equation above second order, except in 1-D"
            )
        flux = equations[index]
        flux_sources = [source for source in sources if source.equation_index == index]
        for _ in range(forms[index].order):
            flux = _derive_normal_flux(flux, derivative_symbols, far_side, normal, index, has_source=bool(flux_sources))
            continuous_quantity = derivative_symbols.expand_derivatives(flux)
            for source in flux_sources:
                gradient = sympy.Matrix([source.level_set.diff(coordinate) for coordinate in far_side])
                flux_jump = source.strength * gradient.dot(normal) / gradient.dot(gradient)
                continuous_quantity += flux_jump.xreplace(far_side) * Step(source.level_set)
            if continuous_quantity.xreplace({Symbol(SHIFT): sympy.S.Zero}).is_zero:
                # As for u_xxt. This is a time derivative, and the quantity whose rate it is must be continuous too.
                continuous_quantity = continuous_quantity.xreplace({Symbol(SHIFT): sympy.S.One})
            interface_forms.append(Form(continuous_quantity, derivative_symbols))
            # The fluxes of lower order do not jump.
            flux_sources = []
    condition_count = max(compute_axis_order(forms, axis) for axis in range(len(coordinates)))
    return tuple(interface_forms[:condition_count])


def _derive_normal_flux(
    expression: Expr,
    derivative_symbols: DerivativeSymbols,
    far_side: Mapping[Symbol, Symbol],
    normal: Sequence[Symbol],
    equation_index: int,
    *,
    has_source: bool,
) -> Expr:
    """Return Σ c·n_i·F for `expression` = Σ c·∂_i F + ..., with each c evaluated at the `far_side` coordinates."""
    outer = OuterDerivatives(expression, derivative_symbols)
    derivatives = outer.derivatives
    coefficients = {symbol: outer.restore_derivatives(outer.expression.diff(symbol)) for symbol in derivatives}
    # A derivative that multiplies a field, as in diff(k, x)*u_x, is a coefficient and contributes no flux.
    linear_symbols = [symbol for symbol in derivatives if not derivative_symbols.find_terms(coefficients[symbol])]
    orders = {
        symbol: get_derivative_order(outer.restore_derivatives(symbol), derivative_symbols) for symbol in derivatives
    }
    max_order = max(orders.values(), default=0)
    leading_symbols = [symbol for symbol in derivatives if orders[symbol] == max_order]
    if not leading_symbols or set(leading_symbols) & set(linear_symbols):
        addends = []
        for symbol in linear_symbols:
            operand, axis = derivatives[symbol]
            addends.append(coefficients[symbol].xreplace(far_side) * normal[axis] * operand)
        return sympy.Add(*addends)
    # The highest derivatives have a coefficient that depends on the solution. It is outside them, so it scales the
    # flux on both sides alike.
    deferred_symbols = [symbol for symbol in leading_symbols if symbol in outer.expansions]
    factors = {symbol: _split_coefficient(coefficients[symbol], derivative_symbols) for symbol in deferred_symbols}
    if has_source or len({dependent for _, dependent in factors.values()}) > 1:
        raise create_unsupported_error(
            "a jump or a delta() beside a factor that depends on a field; move the factor inside div()"
        )
    if deferred_symbols:
        addends = []
        for symbol, (independent, _) in factors.items():
            operand, axis = derivatives[symbol]
            addends.append(independent.xreplace(far_side) * normal[axis] * operand)
        return sympy.Add(*addends)
    leading_fields = {term.field for symbol in leading_symbols for term in derivative_symbols.find_terms(symbol)}
    return _build_normal_derivative(leading_fields, equation_index, max_order - 1, normal, derivative_symbols)


def _split_coefficient(coefficient: Expr, derivative_symbols: DerivativeSymbols) -> tuple[Expr, Expr]:
    """Return the factor of `coefficient` that is independent of the fields, such as a normal, and the other factor."""
    field_symbols = [derivative_symbols.get_symbol(term) for term in derivative_symbols.find_terms(coefficient)]
    return coefficient.as_independent(*field_symbols, as_Add=False)


def _build_normal_derivative(
    field_indices: Collection[int],
    preferred_index: int,
    order: int,
    normal: Sequence[Symbol],
    derivative_symbols: DerivativeSymbols,
) -> Expr:
    """Return ∂ⁿu/∂nⁿ of `order`, for the field `preferred_index` if it is among `field_indices`, else the first."""
    field_index = preferred_index if preferred_index in field_indices else min(field_indices)
    derivative = derivative_symbols.get_symbol(Term(field_index, (0,) * len(normal)))
    for _ in range(order):
        addends = [
            component * derivative_symbols.compute_total_derivative(derivative, axis)
            for axis, component in enumerate(normal)
        ]
        derivative = sympy.Add(*addends)
    return derivative
