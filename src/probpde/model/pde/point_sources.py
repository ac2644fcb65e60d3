"""Point, line and surface sources.

A source on a surface (in 1-D, a point) is a jump in the flux. A point source in 2-D or 3-D makes the solution
singular in a way that is known in closed form. That part is subtracted, and the engines solve for the regular part.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.errors import InputError, UndefinedError, create_unsupported_error
from probpde.model.formulas.analytic_fields import AnalyticFields
from probpde.model.formulas.elementary import cos, sin
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import (
    TIME,
    Delta,
    DerivativeSymbols,
    Step,
    Where,
    get_normal_name,
    get_symbol_names,
)
from probpde.model.formulas.forms import Form, bind_coordinates
from probpde.model.geometry.domain import Domain
from probpde.model.pde.interfaces import SurfaceSource
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals, Term

# The medium around a source is sampled at this multiple of the domain's geometric tolerance.
_PROBE_RADIUS_FACTOR = 300
# A point is at an end of a periodic range within this multiple of that tolerance.
_PERIODIC_END_FACTOR = 10
# The medium is uniform around a source if the leading coefficient varies by less than this fraction.
_MAX_UNIFORM_DEVIATION = 1e-3
# Second derivatives within this fraction of the domain's width of a source are evaluated at the offset below.
_MIN_SOURCE_DISTANCE = 1e-5
_SOURCE_OFFSET = 3e-5


def extract_sources(
    equation_index: int, residual: Expr, form: Form, derivative_symbols: DerivativeSymbols
) -> tuple[list[SurfaceSource], list[PointSource]]:
    """Return the surface sources (one `delta()` factor) and the point sources (several) of an equation.

    Args:
        equation_index: The index of the equation.
        residual: Its unexpanded residual.
        form: Its expanded residual without sources.
        derivative_symbols: Those of the residual.
    """
    deltas = sorted(residual.atoms(Delta), key=sympy.default_sort_key)
    if not deltas:
        return [], []
    if len({term.field for term in form.terms if sum(term.orders) == form.order}) > 1:
        raise create_unsupported_error("delta() in an equation whose highest derivatives mix several fields")
    placeholders = {delta: sympy.Dummy() for delta in deltas}
    level_sets = {placeholders[delta]: derivative_symbols.expand_derivatives(delta.args[0]) for delta in deltas}
    for level_set in level_sets.values():
        if derivative_symbols.find_terms(level_set) or get_symbol_names(level_set).isdisjoint(
            derivative_symbols.coordinates
        ):
            raise InputError("the argument of delta() must depend on a coordinate and on no field, as in delta(x - a)")
    expanded = derivative_symbols.expand_derivatives(residual.xreplace(placeholders))
    surface_sources = []
    point_sources = []
    for factors, strength in _collect_monomials(expanded, list(level_sets)):
        if strength == 0:
            continue
        if len(factors) == 1:
            surface_sources.append(SurfaceSource(equation_index, strength, level_sets[factors[0]]))
        elif factors:
            source_level_sets = [level_sets[factor] for factor in factors]
            point_sources.append(PointSource(form, strength, source_level_sets, derivative_symbols))
    return surface_sources, point_sources


def adapt_to_periodic_axes(source: SurfaceSource, domain: Domain) -> SurfaceSource:
    """Return `source` in a form that is right where the ends of a periodic range are joined.

    The engines find a source where its level set changes sign. For δ(x − a) that also happens across the joined ends,
    unless the source is there.
    """
    _, strength, level_set = source
    for axis in np.flatnonzero(domain.periodic):
        coordinate = Symbol(domain.coordinates[axis])
        slope = level_set.diff(coordinate)
        if slope == 0:
            continue
        ends = float(domain.lower[axis]), float(domain.upper[axis])
        tolerance = _PERIODIC_END_FACTOR * float(domain.tolerance[axis])
        end_values = [level_set.xreplace({coordinate: end}) / slope for end in ends]
        if slope.is_Number and any(value.is_Number and abs(value) < tolerance for value in end_values):
            wavenumber = math.tau / (ends[1] - ends[0])
            phase = wavenumber * (coordinate - ends[0])
            level_set = slope * sin(phase) / wavenumber
            strength *= Step(cos(phase))
        else:
            is_at_end = Step(tolerance - coordinate + ends[0]) + Step(tolerance + coordinate - ends[1])
            strength *= 1 - is_at_end * Step(level_set**2 - (2 * tolerance * slope) ** 2)
    return source._replace(strength=strength, level_set=level_set)


def _collect_monomials(expression: Expr, symbols: list[Symbol]) -> list[tuple[list[Symbol], Expr]]:
    """Return each product of `symbols` in the multilinear `expression`, with its coefficient."""
    present_symbols = [symbol for symbol in symbols if expression.has(symbol)]
    if not present_symbols:
        return [([], expression)]
    first, *others = present_symbols
    derivative = expression.diff(first)
    if derivative.has(first):
        raise InputError(
            "delta() can only be multiplied by a strength and added; it cannot be squared or passed to a function"
        )
    with_first = [([first, *factors], coefficient) for factors, coefficient in _collect_monomials(derivative, others)]
    without_first = _collect_monomials(expression.xreplace({first: sympy.S.Zero}), others)
    return with_first + without_first


def add_flux_jump(
    condition: Expr, equation: Form, source: SurfaceSource, is_in_boundary: Expr, derivative_symbols: DerivativeSymbols
) -> Expr:
    """Return a boundary `condition` in terms of the interior solution, if `source` lies in the boundary.

    A boundary condition refers to the exterior side, so such a source lies between it and the solution.

    Args:
        condition: The expanded residual of the boundary condition.
        equation: The equation that contains the source.
        source: The surface source.
        is_in_boundary: An indicator of where the source lies in the boundary.
        derivative_symbols: Those of the condition and the equation.
    """
    coordinates = derivative_symbols.coordinates
    normal = [Symbol(get_normal_name(name)) for name in coordinates]

    def build_normal_monomial(term: Term) -> Expr:
        return sympy.Mul(*(component**order for component, order in zip(normal, term.orders, strict=True)))

    leading_terms = [term for term in equation.terms if sum(term.orders) == equation.order]
    principal_symbol = sum(
        equation.expression.diff(derivative_symbols.get_symbol(term)) * build_normal_monomial(term)
        for term in leading_terms
    )
    gradient_norm = sympy.sqrt(sum(source.level_set.diff(Symbol(name)) ** 2 for name in coordinates))
    jump = Where(is_in_boundary, -source.strength / (gradient_norm * principal_symbol), 0)
    substitutions = {}
    for term in derivative_symbols.find_terms(condition):
        if term.field == leading_terms[0].field and sum(term.orders) == equation.order - 1:
            symbol = derivative_symbols.get_symbol(term)
            substitutions[symbol] = symbol + build_normal_monomial(term) * jump
    return condition.xreplace(substitutions)


class PointSource:
    """The singular part of the solution near one point or line source, with the coefficients frozen there.

    Attributes:
        axes: The axes along which the source is localised. A line source extends along the others.
        field: The index of the singular field.
        location_names: The inputs on which the location depends.
        strength: The coefficient of the `delta()` product, at the source.
    """

    def __init__(
        self, equation: Form, strength: Expr, level_sets: Sequence[Expr], derivative_symbols: DerivativeSymbols
    ) -> None:
        coordinates = [Symbol(name) for name in derivative_symbols.coordinates]
        location, strength = _solve_for_location(level_sets, strength, coordinates)
        strength_terms = derivative_symbols.find_terms(strength)
        if any(map(derivative_symbols.is_scalar, strength_terms)):
            raise create_unsupported_error(
                "a point source whose strength contains a scalar; make the source a small hole with a flux"
            )
        if strength_terms:
            raise InputError("a point source's strength cannot depend on the field, which is infinite there")
        self.axes = [coordinates.index(coordinate) for coordinate in location]
        self.field = max(equation.terms, key=lambda term: sum(term.orders)).field
        self._location = Formula(*(location.get(coordinate, coordinate) for coordinate in coordinates))
        self.location_names = set(self._location.names)

        get_coefficient = partial(_get_coefficient, equation, self.field, derivative_symbols)
        leading_coefficient = get_coefficient(*[self.axes[0]] * equation.order)
        self._leading_coefficient = Formula(leading_coefficient)
        displacement = sympy.Matrix([coordinate - position for coordinate, position in location.items()])
        if equation.order == 2 and len(location) <= 3:
            frozen_coefficients = _freeze_coefficients(get_coefficient, leading_coefficient, self.axes, location)
            singularity = _build_second_order_singularity(displacement, *frozen_coefficients)
        elif equation.order == 4 and len(coordinates) == 2 and _is_biharmonic(get_coefficient):
            squared_distance = displacement.dot(displacement)
            singularity = -squared_distance * sympy.log(squared_distance) / (16 * math.pi)
        else:
            raise create_unsupported_error(
                "a point source in this equation; it must be of second order, or biharmonic in 2-D"
            )
        if TIME in get_symbol_names(leading_coefficient):
            raise create_unsupported_error(
                "a point source in an equation whose highest derivatives have a coefficient that varies in time"
            )

        self.strength = strength.xreplace(location)
        unit_singularity = singularity / leading_coefficient.xreplace(location)
        if sympy.Tuple(self.strength, unit_singularity).has(sympy.zoo, sympy.nan):
            raise InputError("the equation's coefficients or the source's strength are not finite at the point source")
        self._unit_singularity = AnalyticFields({self.field: unit_singularity}, derivative_symbols.coordinates)
        self.strength_formula = Formula(self.strength)

    def compute_location(self, domain: Domain, values: Values) -> Floats:
        """Return the location, of shape (dimension,). For a line source, it is the point in the middle of the box."""
        centre = (domain.lower + domain.upper) / 2
        return self._location.evaluate_columns({**values, **bind_coordinates(domain.coordinates, centre)}, ())

    def compute_coefficient_ratio(self, domain: Domain, values: Values) -> float:
        """Return the mean leading coefficient around the source, relative to that at it, and zero outside `domain`.

        It is 1 in a uniform medium, 0.5 on a smooth boundary, and the mean ratio on an interface.
        """
        location = self.compute_location(domain, values)
        # A few directions suffice to recognise a uniform medium.
        for resolution in (4, 600):
            unit_vectors = _build_unit_vectors(len(self.axes), resolution)
            directions = np.zeros((len(unit_vectors), domain.dimension))
            directions[:, self.axes] = unit_vectors
            probes = location + directions * _PROBE_RADIUS_FACTOR * domain.tolerance.max()
            points = np.vstack([probes, location])
            inputs = {**values, **bind_coordinates(domain.coordinates, points)}
            coefficients = self._leading_coefficient.evaluate_columns(inputs, (len(points),))[:, 0]
            with np.errstate(all="ignore"):
                ratios = domain.contains_exactly(probes) * coefficients[:-1] / coefficients[-1]
            if np.all(np.abs(ratios - 1) < _MAX_UNIFORM_DEVIATION):
                return 1.0
        if not ratios.mean() > 0:
            raise UndefinedError(f"the point source at {domain.describe_outside_point(location)}")
        return float(ratios.mean())

    def __call__(self, functionals: Functionals, domain: Domain, values: Values) -> Floats:
        """Apply the pointwise `functionals` to the singular part, for unit strength in a uniform medium."""
        distances = np.abs(functionals.points - self.compute_location(domain, values))
        is_near = (distances < _MIN_SOURCE_DISTANCE * domain.widths)[:, self.axes].all(axis=1)
        # The singular terms of an equation cancel, but not in floating point at the source itself.
        is_high_order = np.array([sum(term.orders) > 1 for term in functionals.terms], dtype=bool)
        needs_offset = is_near & functionals.weights[:, is_high_order].any(axis=1)
        points = functionals.points + needs_offset[:, None] * _SOURCE_OFFSET * domain.widths
        return self._unit_singularity.apply_functionals(replace(functionals, points=points), values)


def _solve_for_location(
    level_sets: Sequence[Expr], strength: Expr, coordinates: Sequence[Symbol]
) -> tuple[dict[Symbol, Expr], Expr]:
    """Return the coordinates at which `level_sets` vanish, and `strength` rescaled by δ(a·x) = δ(x)/|a|."""
    location: dict[Symbol, Expr] = {}
    for level_set in level_sets:
        coordinate, *others = (symbol for symbol in coordinates if level_set.has(symbol))
        derivative = level_set.diff(coordinate)
        if others or derivative.has(coordinate) or coordinate in location:
            raise InputError("write a point source with one coordinate in each argument, as in delta(x - a, y - b)")
        location[coordinate] = -level_set.xreplace({coordinate: 0}) / derivative
        strength = strength / sympy.sqrt(derivative**2)
    return location, strength


def _get_coefficient(equation: Form, field_index: int, derivative_symbols: DerivativeSymbols, *axes: int) -> Expr:
    """Return the coefficient of the field's derivative along `axes`, or zero if it depends on the solution."""
    orders = tuple(axes.count(axis) for axis in range(len(derivative_symbols.coordinates)))
    coefficient = equation.expression.diff(derivative_symbols.get_symbol(Term(field_index, orders)))
    if not derivative_symbols.find_terms(coefficient):
        return coefficient
    if len(axes) == equation.order:
        raise InputError(
            "the field is infinite at a point source, so the highest derivatives' coefficient cannot depend "
            "on it; make the source a small hole with a flux"
        )
    return sympy.S.Zero


def _freeze_coefficients(
    get_coefficient: Callable[..., Expr], leading_coefficient: Expr, axes: list[int], location: Mapping[Symbol, Expr]
) -> tuple[sympy.Matrix, sympy.Matrix, Expr]:
    """Return the diffusion tensor, drift and reaction coefficient at `location`, over `leading_coefficient`."""
    # The coefficient of a mixed derivative is the sum of two entries of the symmetric tensor.
    entries = [[get_coefficient(row, column) / (1 if row == column else 2) for column in axes] for row in axes]
    diffusion = sympy.Matrix(entries) / leading_coefficient
    drift = sympy.Matrix([get_coefficient(axis) / leading_coefficient for axis in axes])
    reaction = get_coefficient() / leading_coefficient
    return diffusion.xreplace(location), drift.xreplace(location), reaction.xreplace(location)


def _build_second_order_singularity(
    displacement: sympy.Matrix, diffusion: sympy.Matrix, drift: sympy.Matrix, reaction: Expr
) -> Expr:
    """Return the singular part of the solution of ∇·(diffusion ∇u) + drift·∇u + reaction·u + δ = 0.

    The next two terms of the series are included, since the regular part would have a cusp without them. They are
    damped so that they stay small far from the source.
    """
    inverse = diffusion.adjugate() / diffusion.det()
    squared_distance = displacement.dot(inverse * displacement)
    is_planar = len(displacement) == 2
    if is_planar:
        fundamental_solution = -sympy.log(squared_distance) / (4 * math.pi)
    else:
        fundamental_solution = 1 / (4 * math.pi * sympy.sqrt(squared_distance))
    drift_exponent = -drift.dot(inverse * displacement) / 2
    drift_decay = drift.dot(inverse * drift) / 4
    radial_term = (drift_decay - reaction) * squared_distance / (4 if is_planar else 2)
    correction = drift_exponent + drift_exponent**2 / 2 + radial_term
    damping = 1 + (drift_decay**2 + reaction**2) * squared_distance**2
    return fundamental_solution / sympy.sqrt(diffusion.det()) * (1 + correction / damping)


def _is_biharmonic(get_coefficient: Callable[..., Expr]) -> bool:
    leading_coefficient = get_coefficient(0, 0, 0, 0)
    differences = (
        leading_coefficient - get_coefficient(1, 1, 1, 1),
        2 * leading_coefficient - get_coefficient(0, 0, 1, 1),
        get_coefficient(0, 0, 0, 1),
        get_coefficient(0, 1, 1, 1),
    )
    return all(difference.is_zero for difference in differences)


def _build_unit_vectors(dimension: int, resolution: int) -> Floats:
    """Return equally weighted directions, of shape (n, dimension), where n is about proportional to `resolution`.

    The set is mirror symmetric, so the solid angles of faces and corners are exact.
    """
    angle_count = 12 * resolution if dimension == 2 else 8 * math.isqrt(resolution)
    angles = (np.arange(angle_count) + 0.5) * math.tau / angle_count
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    if dimension == 2:
        return circle
    z_values = (np.arange(angle_count // 2) + 0.5) * 4 / angle_count - 1
    latitudes = [np.column_stack([circle * math.sqrt(1 - z * z), np.full(angle_count, z)]) for z in z_values]
    return np.vstack(latitudes)


class SingularPart:
    """The sum of the point sources' singular parts at given parameter values."""

    def __init__(self, sources: Sequence[PointSource], domain: Domain, values: Values) -> None:
        self._domain = domain
        self._values = values
        self._sources = list(sources)
        self._coefficient_ratios = [source.compute_coefficient_ratio(domain, values) for source in sources]

    def __call__(self, functionals: Functionals) -> Floats:
        if not self._sources:
            return np.zeros(len(functionals))
        strengths = [float(source.strength_formula(self._values)) for source in self._sources]
        return functionals.apply_sums(self.evaluate_unit_sources(functionals.pointwise) @ strengths)

    def evaluate_unit_sources(self, functionals: Functionals) -> Floats:
        """Apply the pointwise `functionals` to each source at unit strength. The shape is (points, sources)."""
        columns = [
            source(functionals, self._domain, self._values) / ratio
            for source, ratio in zip(self._sources, self._coefficient_ratios, strict=True)
        ]
        return np.reshape(columns, (len(columns), len(functionals.points))).T
