"""The regions of the domain and of its boundary within which a system's data are smooth."""

import copy
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.evaluation import Formula, Inputs
from probpde.model.formulas.expressions import Maximum, Step, get_normal_name, get_symbol_names
from probpde.model.formulas.forms import Form, bind_coordinates, bind_normals
from probpde.model.formulas.regions import OnFace, SolidLevelSet
from probpde.model.geometry.cells import BoundarySamples
from probpde.model.geometry.domain import Domain
from probpde.model.geometry.shapes import Ball, Prism
from probpde.model.pde.boundary_conditions import Conditions, build_coincidence_predicate
from probpde.model.pde.integration_regions import BoundaryRegion, SliceRegion
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.solvers.galerkin.meshing.primitives import Plane, Primitive, recognise_primitives
from probpde.solvers.galerkin.meshing.surfaces import Surface, split_level_set

OUTSIDE = -1
"""The label of a point that is not in the domain."""


class Feature(NamedTuple):
    """A surface across which a label may change."""

    surface: Surface
    primitives: list[Primitive] | None
    """Its components at the parameter values of the mesh, or None if they were not recognised."""
    is_interior: bool
    """False if it matters only where it crosses the boundary."""

    @property
    def is_axis_aligned(self) -> bool:
        return self.is_planar and all(
            isinstance(primitive, Plane) and primitive.axis is not None for primitive in self.primitives or ()
        )

    @property
    def is_planar(self) -> bool:
        return self.primitives is not None and all(isinstance(primitive, Plane) for primitive in self.primitives)


class _PiecewiseExpression:
    """Labels points by the expression that remains when its spatial steps are replaced by their values."""

    def __init__(self, expressions: Sequence[Expr], domain: Domain, parameters: Collection[str]) -> None:
        self._expression = sympy.Tuple(*expressions)
        variables = {*domain.coordinates, *map(get_normal_name, domain.coordinates)}
        self.steps = [
            step
            for step in sorted(self._expression.atoms(Step), key=sympy.default_sort_key)
            if get_symbol_names(step) & variables and get_symbol_names(step) <= variables.union(parameters)
        ]
        self._indicators = self.steps + sorted(self._expression.atoms(OnFace), key=sympy.default_sort_key)
        self._formula = Formula(*self._indicators)
        self._labels_by_expression: dict[Expr, int] = {}
        self._labels_by_sides: dict[bytes, int] = {}

    @property
    def is_uniform(self) -> bool:
        return not self._indicators

    def label_points(self, inputs: Inputs, point_count: int) -> Indices:
        if self.is_uniform or not point_count:
            return np.zeros(point_count, dtype=int)
        sides = self._formula.evaluate_columns(inputs, (point_count,)) > 0
        _, first_rows, inverse = np.unique(combine_labels(list(sides.T)), return_index=True, return_inverse=True)
        for row in sides[first_rows]:
            if row.tobytes() not in self._labels_by_sides:
                replacements = dict(zip(self._indicators, map(sympy.Integer, row.astype(int).tolist()), strict=True))
                labels = self._labels_by_expression
                label = labels.setdefault(self._expression.xreplace(replacements), len(labels))
                self._labels_by_sides[row.tobytes()] = label
        return np.array([self._labels_by_sides[row.tobytes()] for row in sides[first_rows]])[inverse]


class Partition:
    """What a mesh must conform to. Labels can be compared only with others from the same call.

    Attributes:
        values: The geometric parameters' values, at which the mesh is generated.
        features: The surfaces between labels, without the outline and the holes.
        layer_widths: The thickness of the cells on the lower and the upper face of each axis, with shape (d, 2).
        source_points: The fixed point sources of a three-dimensional system, with shape (sources, d).
        moving_parameters: The names of the parameters that move a feature.
        has_observed_features: Whether some of them matter only to the observations.
    """

    def __init__(
        self,
        pde_system: PdeSystem,
        values: Values,
        layer_widths: Floats | None = None,
        *,
        include_observations: bool = True,
    ) -> None:
        self.domain = domain = pde_system.domain
        self.layer_widths = np.full((domain.dimension, 2), np.inf) if layer_widths is None else layer_widths
        source_points = [
            source.compute_location(domain, {})
            for source in pde_system.point_sources
            if len(source.axes) == 3 and not source.location_names
        ]
        self.source_points = np.reshape(source_points, (-1, domain.dimension))
        self.materials = pde_system.materials
        parameters = pde_system.geometry_parameters
        self.values: Values = {name: values[name] for name in parameters}
        self.conditions = pde_system.conditions
        self._boundary_parts = [
            (selector, [_PiecewiseExpression(part, domain, parameters) for part in parts])
            for selector, parts in _list_boundary_parts(pde_system)
        ]
        self._slices = _PiecewiseExpression(_list_slice_indicators(pde_system), domain, parameters)
        required_count = len(self._list_boundary_level_sets())

        observed = list(_iterate_observed_integrals(pde_system)) if include_observations else []
        for selector, form in observed:
            if selector:
                self._boundary_parts.append((selector, [_PiecewiseExpression([form.expression], domain, ())]))
        self._integrands = _PiecewiseExpression([form.expression for part, form in observed if not part], domain, ())

        interior = [formula.expressions[0] for formula in self.materials.level_sets]
        interior += [step.args[0] for step in self._integrands.steps]
        boundary = self._list_boundary_level_sets()
        self.has_observed_features = bool(self._integrands.steps) or len(boundary) > required_count
        features: dict[Expr, Feature] = {}
        for level_sets, is_interior in ((interior, True), (boundary, False)):
            for level_set in level_sets:
                for branch in split_level_set(level_set, domain.coordinates):
                    # The meshers take the interfaces of named solids from their shape.
                    if branch not in features and -branch not in features and not branch.has(SolidLevelSet):
                        surface = Surface(branch, domain.coordinates)
                        features[branch] = Feature(surface, recognise_primitives(surface, domain, values), is_interior)
        self.features = [feature for feature in features.values() if feature.primitives != []]
        self.moving_parameters = sorted({name for feature in features.values() for name in feature.surface.parameters})

    @property
    def is_recognised(self) -> bool:
        """Whether every feature consists of primitives."""
        return all(feature.primitives is not None for feature in self.features)

    def without_primitives(self, features: Collection[Feature]) -> Partition:
        """Return a copy in which `features` count as unrecognised, so that the mesh is cut along them."""
        surfaces = [feature.surface for feature in features]
        result = copy.copy(self)
        result.features = [
            feature._replace(primitives=None) if feature.surface in surfaces else feature for feature in self.features
        ]
        return result

    def list_primitives(self) -> list[tuple[Primitive, bool]]:
        """Return each recognised component of a feature, and whether it matters in the interior."""
        return [(primitive, feature.is_interior) for feature in self.features for primitive in feature.primitives or ()]

    def label_materials(self, points: Floats, values: Values | None = None) -> Indices:
        """Return a non-negative label for each of `points`, of shape (..., d), whether or not it is in the domain."""
        rows = points.reshape(-1, self.domain.dimension)
        labels = [
            self.materials.label_points(rows, self.values if values is None else values),
            self._integrands.label_points(bind_coordinates(self.domain.coordinates, rows), len(rows)),
        ]
        return combine_labels(labels).reshape(points.shape[:-1])

    def label_interior(self, points: Floats) -> Indices:
        """Return `label_materials`, with `OUTSIDE` for the points that are not in the domain."""
        is_inside = self.domain.contains_exactly(points.reshape(-1, self.domain.dimension)).reshape(points.shape[:-1])
        labels = np.full(points.shape[:-1], OUTSIDE)
        labels[is_inside] = self.label_materials(points[is_inside])
        return labels

    def label_boundary(self, samples: BoundarySamples, values: Values | None = None) -> Indices:
        """Return a non-negative label for each sample, which changes with the condition and at jumps in its data."""
        inputs = {
            **(self.values if values is None else values),
            **bind_coordinates(self.domain.coordinates, samples.points),
            **bind_normals(self.domain.coordinates, samples.normals),
        }
        labels = [self._slices.label_points(inputs, len(samples))]
        for selector, parts in self._boundary_parts:
            indices = selector.find_condition_indices(samples)
            labels.append(indices + 1)
            labels += [
                part.label_points(inputs, len(samples)) * (indices == index)
                for index, part in enumerate(parts)
                if not part.is_uniform
            ]
        return combine_labels(labels)

    def _list_boundary_level_sets(self) -> list[Expr]:
        steps = _exclude_coincidence_steps(self._slices.steps, self.domain)
        for selector, parts in self._boundary_parts:
            for condition, part in zip(selector.on_boundary, parts, strict=True):
                predicate = condition.predicate.expressions[0] if condition.predicate else sympy.S.One
                predicate_steps = sorted(predicate.atoms(Step), key=sympy.default_sort_key)
                steps += _exclude_coincidence_steps([*predicate_steps, *part.steps], self.domain)
        level_sets = [level_set for step in steps for level_set in _eliminate_normals(step.args[0], self.domain)]
        return list(dict.fromkeys(level_sets))


def combine_labels(columns: Sequence[Indices]) -> Indices:
    """Return non-negative labels that are equal where all of `columns`, which are non-negative, are equal."""
    labels = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns:
        base = int(column.max(initial=0)) + 1
        if (int(labels.max(initial=0)) + 1) * base > np.iinfo(np.int64).max:
            labels = np.unique(labels, return_inverse=True)[1]
        labels = labels * base + column
    return labels


def _list_boundary_parts(pde_system: PdeSystem) -> list[tuple[Conditions, list[list[Expr]]]]:
    """Return each set of conditions, with the expressions that are evaluated on each of its parts."""
    conditions = pde_system.conditions
    parts = [(conditions, [[form.expression for form in condition.forms] for condition in conditions.on_boundary])]
    for integral in pde_system.integral_terms:
        if isinstance(integral.region, BoundaryRegion):
            parts.append((integral.region.selector, [[integral.form.expression]]))
    return parts


def _list_slice_indicators(pde_system: PdeSystem) -> list[Expr]:
    """Return an indicator of the boundary within each slice that has one fixed coordinate."""
    indicators = []
    for integral in pde_system.integral_terms:
        region = integral.region
        if not isinstance(region, SliceRegion) or not 0 < region.dimension == pde_system.domain.dimension - 1:
            continue
        indicator = sympy.S.One
        for name, limits in region.coordinate_limits:
            offsets = [Symbol(name) - limit for limit in limits]
            if len(offsets) == 1:
                indicator *= build_coincidence_predicate(offsets[0], pde_system.domain)
            else:
                indicator *= Step(offsets[0]) - Step(offsets[1])
        indicators.append(indicator)
    return indicators


def _iterate_observed_integrals(pde_system: PdeSystem) -> Iterator[tuple[Conditions | None, Form]]:
    for observation in pde_system.observations:
        yield from observation.quantity.list_region_integrals()


def _exclude_coincidence_steps(steps: Sequence[Expr], domain: Domain) -> list[Expr]:
    """Return `steps` without those of equalities such as x = 0, which select whole faces and so cut none."""
    excluded = set()
    for step in steps:
        for call in step.atoms(Maximum):
            if call.args[0] == -call.args[1]:
                excluded |= build_coincidence_predicate(call.args[0], domain).atoms(Step)
    return [step for step in steps if step not in excluded]


def _eliminate_normals(level_set: Expr, domain: Domain) -> list[Expr]:
    """Return `level_set` on each round surface, where the normal varies, if it depends on the normal."""
    normal = [Symbol(get_normal_name(name)) for name in domain.coordinates]
    if not level_set.has(*normal):
        return [level_set]
    level_sets = []
    for boundary_shape in domain.shapes:
        shape = boundary_shape.shape
        ball = shape.base if isinstance(shape, Prism) else shape
        if isinstance(ball, Ball):
            scale = (-1 if boundary_shape.is_hole else 1) / ball.radius
            replacements = dict.fromkeys(normal, sympy.S.Zero)
            for symbol, name, centre in zip(normal, domain.coordinates, ball.centre, strict=False):
                replacements[symbol] = scale * (Symbol(name) - float(centre))
            level_sets.append(level_set.xreplace(replacements))
    return level_sets
