"""Recognition of surfaces as planes, ellipsoids and elliptic cylinders.

A surface is recognised if its expression is f(q), where q is a polynomial of degree 2 or less in the coordinates and
f is any function. Each zero of f then gives one level set of q. A function of the polar angle gives planes.
"""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.arithmetic import OrderedSum, Quotient
from probpde.model.formulas.elementary import atan2
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import get_symbol_names
from probpde.model.formulas.forms import bind_coordinates
from probpde.model.formulas.interval_arithmetic import compute_bounds
from probpde.model.geometry.domain import Domain
from probpde.numerics.arrays import Floats, Mask, Values
from probpde.numerics.bisection import bisect_segments
from probpde.solvers.galerkin.meshing.surfaces import Surface

# A coefficient below this fraction of the largest is rounding error.
_RELATIVE_TOLERANCE = 1e-11
# The intervals that may contain a zero are divided into this many parts, this many times, which isolates zeros that
# are 1e-9 of the range apart. Interval bounds are pessimistic, so their number is limited too.
_SUBDIVISION_FACTOR = 32
_SUBDIVISION_DEPTH = 6
_MAX_INTERVAL_COUNT = 4096
_BISECTION_COUNT = 50
_LEVEL_NAME = "(level)"


@dataclass(frozen=True, eq=False)
class Plane:
    """The points x with (x − point)·normal = 0. `normal` has unit length."""

    point: Floats
    normal: Floats

    @property
    def axis(self) -> int | None:
        """The axis to which the plane is perpendicular, if any."""
        axes = np.flatnonzero(self.normal)
        return int(axes[0]) if len(axes) == 1 else None

    def project_points(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the nearest point of the plane to each of `points`, of shape (points, d), and the normal there."""
        normals = np.tile(self.normal, (len(points), 1))
        return points - ((points - self.point) @ self.normal)[:, None] * normals, normals


@dataclass(frozen=True, eq=False)
class Ellipsoid:
    """An ellipse, an ellipsoid, or an elliptic cylinder, which has two `semi_axes` in three dimensions.

    Attributes:
        centre: Shape (d,).
        semi_axes: Orthogonal vectors from the centre to the surface, with shape (2 or 3, d).
    """

    centre: Floats
    semi_axes: Floats

    @property
    def radii(self) -> Floats:
        return np.linalg.norm(self.semi_axes, axis=1)

    def project_points(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the point of the surface on the ray from the centre through each of `points`, and the normal there."""
        dual_axes = self.semi_axes / self.radii[:, None] ** 2
        coordinates = (points - self.centre) @ dual_axes.T
        directions = coordinates / np.linalg.norm(coordinates, axis=1, keepdims=True)
        normals = directions @ dual_axes
        surface_points = points + (directions - coordinates) @ self.semi_axes
        return surface_points, normals / np.linalg.norm(normals, axis=1, keepdims=True)


type Primitive = Plane | Ellipsoid


def recognise_primitives(surface: Surface, domain: Domain, values: Values) -> list[Primitive] | None:
    """Return the components of `surface`, or None if it has another shape. Some may lie outside the box."""
    variables = sorted(surface.formula.names.intersection(domain.coordinates))
    if len(angles := surface.expression.atoms(atan2)) == 1 and len(variables) > 1:
        return _recognise_sectors(surface, angles.pop(), domain, values)
    polynomials = _find_polynomials(surface.expression, variables)
    if len(variables) == 1 and _compute_degree(surface.expression, variables) != 1:
        polynomials = {Symbol(variables[0])}
    if len(polynomials) != 1:
        return None
    inner = Surface(polynomials.pop(), domain.coordinates)
    levels = [0.0] if inner.expression == surface.expression else _find_levels(surface, inner, domain, values)
    components = [_classify_quadric(inner, level, domain, values) for level in levels]
    if any(component is None for component in components):
        return None
    return [primitive for component in components for primitive in component or ()]


def _recognise_sectors(surface: Surface, angle: Expr, domain: Domain, values: Values) -> list[Primitive] | None:
    """Return the planes that contain the rays at which a function of `angle` changes sign, and its branch cut."""
    other_names = get_symbol_names(surface.expression.xreplace({angle: Symbol(_LEVEL_NAME)}))
    is_linear = all(_compute_degree(argument, domain.coordinates) <= 1 for argument in angle.args)
    if not is_linear or not other_names.isdisjoint(domain.coordinates):
        return None
    ordinate, abscissa = angle.args
    levels = _find_levels(surface, Surface(angle, domain.coordinates), domain, values)
    lines = [ordinate * math.cos(level) - abscissa * math.sin(level) for level in [0.0, *levels]]
    components = [_classify_quadric(Surface(line, domain.coordinates), 0.0, domain, values) for line in lines]
    return [primitive for component in components for primitive in component or ()]


def _compute_degree(expression: Expr, variables: Collection[str]) -> float:
    """Return the degree of `expression` as a polynomial in `variables`, or infinity if it is not one."""
    if get_symbol_names(expression).isdisjoint(variables):
        return 0
    if expression.is_Symbol:
        return 1
    degrees = [_compute_degree(argument, variables) for argument in expression.args]
    if isinstance(expression, sympy.Add | OrderedSum):
        return max(degrees)
    if expression.is_Mul:
        return sum(degrees)
    if isinstance(expression, Quotient) and degrees[1] == 0:
        return degrees[0]
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        return degrees[0] * int(expression.exp)
    return np.inf


def _find_polynomials(expression: Expr, variables: Collection[str]) -> set[Expr]:
    """Return the largest subexpressions of degree 1 or 2."""
    degree = _compute_degree(expression, variables)
    if degree <= 2:
        return {expression} if degree else set()
    return set().union(*(_find_polynomials(argument, variables) for argument in expression.args))


def _find_levels(surface: Surface, inner: Surface, domain: Domain, values: Values) -> list[float]:
    """Return the values that `inner` takes in the box and at which `surface`, a function of it, changes sign."""
    outer = Formula(surface.expression.xreplace({inner.expression: Symbol(_LEVEL_NAME)}))

    def is_non_negative(levels: Floats) -> Mask:
        return outer({**values, _LEVEL_NAME: levels}) >= 0

    box = dict(zip(domain.coordinates, zip(domain.lower, domain.upper, strict=True), strict=True))
    lower, upper = (bound[0] for bound in compute_bounds(inner.formula, {**values, **box}, 1))
    for _ in range(_SUBDIVISION_DEPTH):
        edges = np.linspace(lower, upper, _SUBDIVISION_FACTOR + 1, axis=1)
        lower, upper = edges[:, :-1].ravel(), edges[:, 1:].ravel()
        minima, maxima = compute_bounds(outer, {**values, _LEVEL_NAME: (lower, upper)}, len(lower))
        # The bounds are not rounded outwards, so they can miss a zero at an end.
        has_zero = ((minima[:, 0] < 0) & (maxima[:, 0] >= 0)) | np.diff(is_non_negative(edges), axis=1).ravel()
        lower, upper = lower[has_zero], upper[has_zero]
        if not 0 < len(lower) <= _MAX_INTERVAL_COUNT:
            break
    start_sides = is_non_negative(lower)
    has_zero = start_sides != is_non_negative(upper)
    _, zeros = bisect_segments(
        lambda levels: is_non_negative(levels) == start_sides[has_zero],
        lower[has_zero],
        upper[has_zero],
        _BISECTION_COUNT,
    )
    return zeros.tolist()


def _classify_quadric(polynomial: Surface, level: float, domain: Domain, values: Values) -> list[Primitive] | None:
    """Return the components of the set on which `polynomial` equals `level`, or None if they are not primitives."""
    symbols = [Symbol(name) for name in domain.coordinates]
    first_derivatives = [polynomial.expression.diff(symbol) for symbol in symbols]
    second_derivatives = itertools.starmap(sympy.diff, itertools.product(first_derivatives, symbols))
    formula = Formula(polynomial.expression, *first_derivatives, *second_derivatives)
    dimension = domain.dimension

    def expand_about(point: Floats) -> tuple[float, Floats, Floats]:
        outputs = formula.evaluate_columns({**values, **bind_coordinates(domain.coordinates, point)}, ())
        return outputs[0] - level, outputs[1 : dimension + 1], outputs[dimension + 1 :].reshape(dimension, dimension)

    value, gradient, hessian = expand_about(domain.lower)
    if not np.isfinite([value, *gradient, *hessian.flat]).all():
        return None
    if not hessian.any():
        if not gradient.any():
            return []
        normal = gradient / np.linalg.norm(gradient)
        normal[np.abs(normal) * domain.widths < _RELATIVE_TOLERANCE * np.abs(normal) @ domain.widths] = 0
        return [Plane(domain.lower - value * gradient / (gradient @ gradient), normal)]
    curvatures, directions = np.linalg.eigh(hessian)
    is_curved = np.abs(curvatures) > _RELATIVE_TOLERANCE * np.abs(curvatures).max()
    derivatives = gradient @ directions
    is_paraboloid = np.abs(derivatives[~is_curved]).sum() > _RELATIVE_TOLERANCE * np.abs(hessian @ domain.widths).max()
    curvatures, directions = curvatures[is_curved], directions.T[is_curved]
    if is_paraboloid or curvatures[0] * curvatures[-1] < 0:
        return None
    centre = domain.lower - (derivatives[is_curved] / curvatures) @ directions
    squared_radii = -2 * expand_about(centre)[0] / curvatures
    if squared_radii[0] <= 0:
        return []
    semi_axes = np.sqrt(squared_radii)[:, None] * directions
    if len(semi_axes) == 1:
        return [Plane(centre + sign * semi_axes[0], directions[0]) for sign in (-1, 1)]
    return [Ellipsoid(centre, semi_axes)]
