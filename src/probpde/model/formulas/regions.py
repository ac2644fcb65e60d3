"""The named solids and faces of a shape, as predicates in formulas.

A solid is `Step` of a level set, so it is a material interface like any other discontinuity. A face is true only on
the boundary.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import numpy as np
import sympy
from sympy import Expr, Symbol
from sympy.core.expr import AtomicExpr

from probpde.errors import InputError
from probpde.model.formulas.expressions import TIME, Equal, Step, get_normal_name, get_symbol_names
from probpde.numerics.arrays import Floats


class RegionGeometry(Protocol):
    """What solids and faces have in common. They are defined in `probpde.model.geometry.meshed_shapes`."""

    @property
    def kind(self) -> Literal["solid", "face"]: ...

    @property
    def dimension(self) -> int:
        """The number of leading spatial coordinates that it depends on."""

    @property
    def digest(self) -> str:
        """Identifies its content, since SymPy caches expressions by equality."""

    @property
    def defect(self) -> str | None:
        """Why formulas cannot use it, if they cannot."""


class NamedRegion(AtomicExpr):  # type: ignore[misc]
    """A solid or a face, as the first argument of the functions below."""

    is_commutative = True
    __slots__ = ("__dict__",)

    name: str
    geometry: Any

    def __new__(cls, name: str, geometry: RegionGeometry) -> NamedRegion:
        region: NamedRegion = super().__new__(cls)
        region.name = name
        region.geometry = geometry
        return region

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.name, self.geometry

    def _hashable_content(self) -> tuple[str, str]:
        return self.name, self.geometry.digest

    def _sympystr(self, printer: object) -> str:
        return self.name

    def build_indicator(self, coordinates: Sequence[str]) -> Expr:
        """Return the expression that is 1 in the region and 0 elsewhere."""
        if defect := self.geometry.defect:
            raise InputError(f"the {self.geometry.kind} '{self.name}' cannot be used, since {defect}")
        point = [Symbol(name) for name in coordinates if name != TIME][: self.geometry.dimension]
        return Step(SolidLevelSet(self, *point)) if self.geometry.kind == "solid" else OnFace(self, *point)


class SolidLevelSet(sympy.Function):  # type: ignore[misc]
    """The signed distance to a solid's interface, positive inside it, with the arguments (region, *point)."""

    def _eval_derivative(self, symbol: Symbol) -> Expr:
        region, *point = self.args
        terms = (SolidNormal(region, axis, *point) * coordinate.diff(symbol) for axis, coordinate in enumerate(point))
        return sympy.Add(*terms)


class SolidNormal(sympy.Function):  # type: ignore[misc]
    """A component of the gradient of `SolidLevelSet`, with the arguments (region, axis, *point)."""


class OnFace(sympy.Function):  # type: ignore[misc]
    """1 on a face and 0 elsewhere, with the arguments (region, *point), or (region, *point, *normal).

    With the boundary's normal, it is also 0 where the boundary only meets the face.
    """

    def add_normal(self) -> Expr:
        return OnFace(*self.args, *(Symbol(get_normal_name(coordinate.name)) for coordinate in self.args[1:]))

    def _eval_derivative(self, symbol: Symbol) -> Expr:
        return sympy.S.Zero


def selects_volume(indicator: Expr, coordinates: Sequence[str]) -> bool:
    """Return whether a predicate names a solid, and nothing that holds only on a surface."""
    uses_normal = not get_symbol_names(indicator).isdisjoint(map(get_normal_name, coordinates))
    return indicator.has(SolidLevelSet) and not (uses_normal or indicator.has(OnFace, Equal))


def _evaluate_at_points(function: Callable[[Floats], Any], components: Sequence[Any]) -> Floats:
    """Apply `function` to rows of the broadcast `components`. A row that is not finite gives NaN."""
    arrays = np.broadcast_arrays(*components)
    rows = np.stack(arrays, axis=-1, dtype=float).reshape(-1, len(arrays))
    is_finite = np.isfinite(rows).all(axis=1)
    values = np.full(len(rows), np.nan)
    values[is_finite] = function(rows[is_finite])
    return values.reshape(arrays[0].shape)


def evaluate_level_set(region: NamedRegion, *point: Any) -> Floats:
    return _evaluate_at_points(region.geometry.evaluate_level_set, point)


def evaluate_solid_normal(region: NamedRegion, axis: float, *point: Any) -> Floats:
    return _evaluate_at_points(lambda points: region.geometry.evaluate_level_set_gradient(points)[:, int(axis)], point)


def evaluate_face(region: NamedRegion, *arguments: Any) -> Floats:
    vector_count = len(arguments) // region.geometry.dimension
    return _evaluate_at_points(lambda rows: region.geometry.contains(*np.hsplit(rows, vector_count)), arguments)


def bound_level_set(region: tuple[NamedRegion, ...], *box: tuple[Any, Any]) -> tuple[Floats, Floats]:
    """The interval extension of `SolidLevelSet`. A distance changes by no more than the point moves."""
    centre, radius = _enclose_box(box)
    values = evaluate_level_set(region[0], *centre)
    return values - radius, values + radius


def bound_face(region: tuple[NamedRegion, ...], *arguments: tuple[Any, Any]) -> tuple[Floats, Floats]:
    """The interval extension of `OnFace`, over the part of the boundary within a box."""
    face = region[0].geometry
    if len(arguments) > face.dimension:
        # A selector needs no search for the edges of a face, since each of its facets is sampled.
        values = evaluate_face(region[0], *_enclose_box(arguments)[0])
        return values, values
    centre, radius = _enclose_box(arguments)
    lower = _evaluate_at_points(lambda rows: face.compute_bounds(rows[:, :-1], rows[:, -1])[0], [*centre, radius])
    upper = _evaluate_at_points(lambda rows: face.compute_bounds(rows[:, :-1], rows[:, -1])[1], [*centre, radius])
    return lower, upper


def _enclose_box(box: Sequence[tuple[Any, Any]]) -> tuple[list[Any], Any]:
    """Return the centre and the radius of the ball around a box, which has an interval for each coordinate."""
    centre = [(lower + upper) / 2 for lower, upper in box]
    return centre, np.sqrt(sum((upper - lower) ** 2 for lower, upper in box)) / 2
