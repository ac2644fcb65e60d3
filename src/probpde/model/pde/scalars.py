"""Scalars, which are unknowns that do not vary in space, and their equations.

Each such equation becomes a sum of integral terms: a pointwise form that is integrated over a region or evaluated at
a point. Any other nonlocal term, such as the square of an integral or an integral in a field equation, is replaced
by a hidden scalar with an equation of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.errors import InputError, UndefinedError, create_unsupported_error, format_names, prefix_errors
from probpde.model.formulas.evaluation import Formula, Inputs
from probpde.model.formulas.expressions import (
    TIME,
    DerivativeSymbols,
    NonlocalTerm,
    Step,
    Where,
    get_normal_name,
    get_symbol_names,
)
from probpde.model.formulas.forms import Form, bind_coordinates, bind_normals
from probpde.model.geometry.cells import BOX_SURFACE, BoundarySamples
from probpde.model.geometry.domain import Domain
from probpde.model.pde.boundary_conditions import Conditions
from probpde.model.pde.integration_regions import (
    AbstractIntegrationRegion,
    BoundaryRegion,
    InteriorRegion,
    QuadratureMesh,
    QuadratureRule,
    SliceRegion,
    build_boundary_selector,
    label_as_smooth,
)
from probpde.model.pde.interfaces import Materials
from probpde.numerics.arrays import Floats, Indices, Values

_MAX_SCALARS = 200
# Two expressions are proportional if their ratio varies by less than this, which allows only for rounding.
_MAX_RATIO_VARIATION = 1e-9


class IntegralExpression(NamedTuple):
    """An `IntegralTerm` whose integrand has not been compiled yet."""

    row: int
    expression: Expr
    region: AbstractIntegrationRegion


@dataclass(frozen=True, eq=False)
class IntegralTerm:
    """One term of a scalar's equation: `form`, integrated over `region` or evaluated at a point."""

    row: int
    """The index of the scalar whose equation it is in."""
    form: Form
    region: AbstractIntegrationRegion

    @property
    def is_interior(self) -> bool:
        """Whether it is an integral through the domain, and not on the boundary or at a point."""
        return isinstance(self.region, InteriorRegion) or (
            isinstance(self.region, SliceRegion) and self.region.dimension > 0
        )

    @property
    def quadrature_names(self) -> frozenset[str]:
        """The inputs on which the points of its quadrature rule depend."""
        return self.region.names | self._stationary_steps.names

    def build_quadrature_rule(self, mesh: QuadratureMesh, materials: Materials, values: Values) -> QuadratureRule:
        """Return a quadrature rule that resolves the interfaces of `materials` and the jumps of the integrand."""
        coordinates = self.form.coordinates

        def label_points(points: Floats, normals: Floats) -> Indices:
            inputs = {**values, **bind_coordinates(coordinates, points), **bind_normals(coordinates, normals)}
            steps = self._stationary_steps.evaluate_columns(inputs, (len(points),))
            # A material label is a 32-bit checksum, so each step adds a number above that range.
            step_offsets = 2**32 + 3 ** (np.arange(steps.shape[1]) % 20)
            return materials.label_points(points, values) + (steps > 0) @ step_offsets

        return self.region.build_quadrature_rule(mesh, label_points, values, may_be_nonsmooth=self._may_be_nonsmooth)

    def identify_boundary_flux(
        self, conditions: Conditions, equations: Sequence[Form]
    ) -> tuple[int, Conditions] | None:
        """Return the field index and the boundary selector if this term is a total flux, else None.

        The field must be of second order, and the region must consist of whole boundary segments. A segment is the
        part of one face or shape on which one of `conditions` holds.
        """
        domain = conditions.domain
        if not isinstance(self.region, BoundaryRegion) or domain.dimension == 1 or any(domain.logarithmic):
            return None
        selector = self.region.selector
        samples = BoundarySamples.concatenate(
            [conditions.boundary_samples, selector.boundary_samples], domain.dimension
        )
        condition_indices = conditions.find_condition_indices(samples)
        is_selected = selector.find_condition_indices(samples) == 0
        segments = _label_boundary_segments(samples, condition_indices)
        if self._stationary_steps.names or np.isin(segments[~is_selected], segments[is_selected]).any():
            return None
        flux = self.form
        if not flux.order:
            # Under a Robin condition such as z·dn(u) = V − u, an integral of V − u is an integral of the flux.
            selected_conditions = [conditions.on_boundary[index] for index in np.unique(condition_indices[is_selected])]
            candidates = [form for condition in selected_conditions for form in condition.forms if form.order]
            flux = next((form for form in candidates if _is_proportional_to_flux(self.form, form)), self.form)
        field_indices = {term.field for term in flux.terms if any(term.orders)}
        if flux.order != 1 or len(field_indices) != 1:
            return None
        (field_index,) = field_indices
        orders = [sum(term.orders) for equation in equations for term in equation.terms if term.field == field_index]
        return (field_index, selector) if max(orders, default=0) == 2 else None

    @cached_property
    def _may_be_nonsmooth(self) -> bool:
        """Whether the integrand is more than a polynomial in the fields and coordinates.

        It can then be unresolved where the fields are smooth, and where successive levels have the same cells.
        """
        if any(not part.has(Step) for part in self.form.feature_parts):
            return True
        for call in self.form.expression.atoms(sympy.Function, sympy.Pow):
            is_polynomial = isinstance(call, Where) or (call.is_Pow and call.exp in (2, 3))
            if not is_polynomial and not get_symbol_names(call).isdisjoint(self.form.term_names):
                return True
        return False

    @cached_property
    def _stationary_steps(self) -> Formula:
        """The steps in the integrand that depend on a spatial coordinate, and neither on time nor on the solution."""
        excluded_names = {TIME, *self.form.term_names}
        steps = sorted(self.form.expression.atoms(Step), key=sympy.default_sort_key)
        spatial_steps = [step for step in steps if not get_symbol_names(step).isdisjoint(self.form.coordinates)]
        return Formula(*(step for step in spatial_steps if get_symbol_names(step).isdisjoint(excluded_names)))


def _label_boundary_segments(samples: BoundarySamples, condition_indices: Indices) -> Indices:
    """Return one label for each combination of boundary condition, surface and face of the box."""
    dimension = samples.normals.shape[1]
    face_labels = (samples.surface_indices == BOX_SURFACE) * (samples.normals @ 3 ** np.arange(dimension))
    keys = np.column_stack([condition_indices, samples.surface_indices, face_labels])
    _, labels = np.unique(keys, axis=0, return_inverse=True)
    return labels.ravel()


def _is_proportional_to_flux(integrand: Form, condition: Form) -> bool:
    """Whether `integrand` is proportional to the derivative-free part of `condition`.

    The test is numerical, at three random states, since SymPy's floats would not cancel exactly.
    """
    sample_count = 3
    generator = np.random.default_rng(0)
    term_names = {*integrand.term_names, *condition.term_names}
    names = sorted(integrand.formula.names | condition.formula.names)
    inputs: Inputs = {name: generator.uniform(0.5, 1.5, sample_count if name in term_names else None) for name in names}
    derivatives = [name for name, term in zip(condition.term_names, condition.terms, strict=True) if any(term.orders)]
    inputs = {**inputs, **dict.fromkeys(derivatives, 0.0)}
    with np.errstate(all="ignore"):
        integrand_values = integrand.formula.evaluate_columns(inputs, (sample_count,))[:, 0]
        condition_values = condition.formula.evaluate_columns(inputs, (sample_count,))[:, 0]
        ratios = integrand_values / condition_values
        return bool(np.ptp(ratios) < _MAX_RATIO_VARIATION * np.abs(ratios).max())


class LocalisedEquations:
    """A problem's equations, rewritten so that only the scalars' equations have nonlocal terms.

    Attributes:
        derivative_symbols: A copy of the given ones, with the hidden scalars added.
        equations: The residuals of the field equations.
        conditions: The residuals of the conditions by selector, with None for "steady".
        integrals: The terms of the scalars' equations.
    """

    def __init__(
        self,
        derivative_symbols: DerivativeSymbols,
        domain: Domain,
        equations: Sequence[Expr],
        conditions: Mapping[str, Sequence[Expr | None]],
    ) -> None:
        """`equations` are those of the fields, then those of the declared scalars."""
        self.derivative_symbols = derivative_symbols.copy()
        self.equations: list[Expr] = []
        self.conditions: dict[str, list[Expr | None]] = {}
        self.integrals: list[IntegralExpression] = []
        self._domain = domain.space
        self._hidden_scalars: dict[Symbol, Symbol] = {}
        field_count = len(derivative_symbols.fields)
        for index, equation in enumerate(equations):
            with prefix_errors(f"equations[{index + 1}]"):
                if index < field_count:
                    self.equations.append(self._localise_expression(equation))
                else:
                    self._add_scalar_equation(index - field_count, equation)
        for selector, residuals in conditions.items():
            with prefix_errors(f'conditions."{selector}"'):
                self.conditions[selector] = [
                    None if residual is None else self._localise_expression(residual) for residual in residuals
                ]
        scalar_count = len(self.derivative_symbols.scalars)
        if scalar_count > _MAX_SCALARS:
            raise InputError(f"scalars: there are {scalar_count} and the limit is {_MAX_SCALARS}")

    def _localise_expression(self, expression: Expr) -> Expr:
        """Replace each nonlocal term of `expression` by a hidden scalar."""
        symbols = self.derivative_symbols
        substitutions = {symbol: self._get_hidden_scalar(symbol) for symbol in symbols.find_nonlocal_terms(expression)}
        expression = expression.xreplace(substitutions)
        for step in map(symbols.expand_derivatives, expression.atoms(Step)):
            terms = symbols.find_terms(step)
            if terms and all(map(symbols.is_scalar, terms)) and symbols.find_spatial_dependencies(step):
                raise create_unsupported_error(
                    "an interface that a scalar moves; change coordinates so that it is stationary"
                )
        return expression

    def _get_hidden_scalar(self, nonlocal_symbol: Symbol) -> Symbol:
        """Return the scalar that equals a nonlocal term. The first call adds it and its equation."""
        if nonlocal_symbol not in self._hidden_scalars:
            if coordinates := self.derivative_symbols.find_spatial_dependencies(nonlocal_symbol):
                raise create_unsupported_error(
                    f"an integral() or a field at another point that varies with {format_names(sorted(coordinates))} "
                    "here; give it every spatial coordinate, or make it a field with an equation of its own"
                )
            row = len(self.derivative_symbols.scalars)
            # SymPy identifies symbols by name, so this must differ from the placeholders of nonlocal terms.
            scalar = self.derivative_symbols.add_scalar(f"(nonlocal scalar {len(self._hidden_scalars) + 1})")
            self._hidden_scalars[nonlocal_symbol] = scalar
            self._add_scalar_equation(row, scalar - nonlocal_symbol)
        return self._hidden_scalars[nonlocal_symbol]

    def _add_scalar_equation(self, row: int, equation: Expr) -> None:
        symbols = self.derivative_symbols
        if coordinates := symbols.find_spatial_dependencies(symbols.expand_derivatives(equation)):
            example = f"{symbols.fields[0]}({min(coordinates)}=1)"
            raise InputError(
                "a scalar's equation has no spatial coordinates, but this varies with "
                f"{format_names(sorted(coordinates))}; "
                f"evaluate each field at a point, as in {example}, or integrate it. "
                "The field equations come first in the list"
            )
        self._add_integrals(row, equation, ())
        integrands = (integral.expression for integral in self.integrals if integral.row == row)
        if not any(symbols.find_terms(symbols.expand_derivatives(integrand)) for integrand in integrands):
            raise InputError("the equation contains no field and no scalar")

    def _add_integrals(self, row: int, expression: Expr, enclosing_terms: tuple[NonlocalTerm, ...]) -> None:
        """Add `expression`, which is inside `enclosing_terms` (outermost first), to the equation of scalar `row`.

        The coefficient of a nonlocal term is moved inside that term where possible.
        """
        symbols = self.derivative_symbols
        for symbol, nonlocal_term in symbols.find_nonlocal_terms(expression).items():
            coefficient = expression.diff(symbol)
            is_in_step = sympy.Tuple(*expression.atoms(Step)).has(symbol)
            is_linear = not (symbols.find_nonlocal_terms(coefficient) or is_in_step)
            outer_coordinates = symbols.find_spatial_dependencies(coefficient).union(
                *map(symbols.get_bound_coordinates, enclosing_terms)
            )
            if is_linear and symbols.get_bound_coordinates(nonlocal_term).isdisjoint(outer_coordinates):
                self._add_integrals(row, coefficient * nonlocal_term.operand, (*enclosing_terms, nonlocal_term))
                expression = expression.xreplace({symbol: sympy.S.Zero})
            else:
                expression = expression.xreplace({symbol: self._get_hidden_scalar(symbol)})
        is_integrand = any(term.kind != "at" for term in enclosing_terms)
        if is_integrand and self._has_field_dependent_jump(expression):
            raise InputError(
                "an integral is taken of an expression that jumps where the field passes a value; "
                "write a kink with max() or min(), or smooth the jump with tanh()"
            )
        if expression != 0:
            integrand = self._localise_expression(expression)
            self.integrals.append(IntegralExpression(row, integrand, self._build_region(enclosing_terms, expression)))

    def _has_field_dependent_jump(self, expression: Expr) -> bool:
        symbols = self.derivative_symbols
        steps = map(symbols.expand_derivatives, expression.atoms(Step))
        return any(not symbols.is_scalar(term) for step in steps for term in symbols.find_terms(step))

    def _build_region(self, enclosing_terms: Sequence[NonlocalTerm], integrand: Expr) -> AbstractIntegrationRegion:
        domain = self._domain
        uses_normal = not get_symbol_names(integrand).isdisjoint(map(get_normal_name, domain.coordinates))
        if not enclosing_terms or enclosing_terms[0].kind not in ("over", "where"):
            return self._build_slice_region(enclosing_terms, uses_normal=uses_normal)
        selector = build_boundary_selector(enclosing_terms[0].kind, enclosing_terms[0].details[0], domain)
        if selector is None:
            if uses_normal:
                raise InputError("dn() and normal() are defined only on the boundary")
            return InteriorRegion()
        if not (selector.find_condition_indices(selector.boundary_samples) == 0).any():
            raise InputError(f"integral(): there is no boundary in the part that `over` selects ({domain})")
        return BoundaryRegion(selector)

    def _build_slice_region(self, enclosing_terms: Sequence[NonlocalTerm], *, uses_normal: bool) -> SliceRegion:
        coordinates = self.derivative_symbols.coordinates
        coordinate_limits = [
            (coordinates[axis], limits) for term in enclosing_terms for axis, limits in term.axis_locations
        ]
        if any(name == TIME for name, _ in coordinate_limits):
            raise create_unsupported_error(
                "an equation that uses the solution at another time; "
                f"for an integral in time, add a scalar M with M_{TIME} = ..."
            )
        if any(TIME in get_symbol_names(limit) for _, limits in coordinate_limits for limit in limits):
            raise create_unsupported_error("an equation that evaluates a field at a point that moves in time")
        region = SliceRegion(coordinate_limits, self._domain)
        if not region.names:
            _validate_fixed_region(region, self._domain, uses_normal=uses_normal)
        return region


def _validate_fixed_region(region: SliceRegion, domain: Domain, *, uses_normal: bool) -> None:
    """A region that depends on no parameter can be checked before any solve."""
    try:
        rule = region.build_quadrature_rule(QuadratureMesh.create_uniform(domain, 200), label_as_smooth, {})
    except UndefinedError as error:
        raise InputError(str(error)) from None
    has_no_normal = np.isnan(rule.normals[:, 0])
    if uses_normal and has_no_normal.any():
        location = domain.format_point(rule.points[has_no_normal.argmax()])
        raise InputError(f"there is no normal at {location}, which is off the boundary or on an edge")
