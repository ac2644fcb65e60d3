"""Boundary conditions: the part of the boundary on which each holds, and checks of their coverage and count."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.errors import InputError, prefix_errors
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import (
    DerivativeSymbols,
    Equal,
    Maximum,
    Step,
    get_normal_name,
    get_symbol_names,
)
from probpde.model.formulas.forms import Form, bind_coordinates, bind_normals, build_equation_form, compute_axis_order
from probpde.model.formulas.interval_arithmetic import compute_bounds
from probpde.model.formulas.namespace import Namespace
from probpde.model.formulas.regions import OnFace
from probpde.model.geometry.cells import BoundarySamples, Cells
from probpde.model.geometry.domain import Domain
from probpde.model.pde.outflow import find_incompressible_flow
from probpde.numerics.arrays import Floats, Indices, Mask

# Below this fraction of the domain's width, a strip between two conditions is a rounding error.
_MIN_STRIP_WIDTH = 1e-6
# A boundary point lies on a level set within this multiple of the domain's geometric tolerance.
_LEVEL_SET_TOLERANCE_FACTOR = 20
# The squared cosine between the normals of the boundary and a level set. Below it, the level set only crosses.
_MIN_SQUARED_COSINE = 0.9
# A sample faces along each axis whose component of the normal is at least this fraction of the largest.
_MIN_DOMINANT_NORMAL_FRACTION = 0.99


@dataclass(frozen=True)
class Condition:
    """The equations under one key of `[conditions]`, and where they hold."""

    selector: str
    """The key, as written."""
    forms: tuple[Form, ...]
    predicate: Formula | None = None
    surfaces: Sequence[int] = ()
    point: Floats = field(default_factory=lambda: np.empty(0))
    """Set for a constraint at a single point, which is imposed in addition to the other equations there."""

    @property
    def is_default(self) -> bool:
        """Whether this boundary condition is the one under `boundary`, which holds wherever no other does."""
        return not (self.predicate or self.surfaces)

    def match_samples(self, samples: BoundarySamples, domain: Domain) -> Mask:
        """Return whether each of `samples` is selected by the predicate or lies on one of the surfaces."""
        if self.predicate is None:
            return np.isin(samples.surface_indices, self.surfaces)
        inputs = {
            **bind_coordinates(domain.coordinates, samples.points),
            **bind_normals(domain.coordinates, samples.normals),
        }
        return self.predicate.evaluate_columns(inputs, (len(samples),))[:, 0] > 0


@dataclass(frozen=True, eq=False)
class Conditions:
    """The boundary conditions and the point constraints of a system."""

    domain: Domain
    on_boundary: tuple[Condition, ...]
    at_points: tuple[Condition, ...]

    @property
    def forms(self) -> list[Form]:
        return [form for condition in (*self.on_boundary, *self.at_points) for form in condition.forms]

    @property
    def point_constrained_fields(self) -> list[int]:
        """For each equation at a single point, the index of the field whose additive constant it fixes."""
        return [form.terms[0].field for condition in self.at_points for form in condition.forms]

    def match_samples(self, samples: BoundarySamples) -> Mask:
        """Return whether each boundary condition holds at each sample, with shape (conditions, samples)."""
        matches = np.zeros((len(self.on_boundary), len(samples)), dtype=bool)
        for index, condition in enumerate(self.on_boundary):
            matches[index] = condition.match_samples(samples, self.domain)
        is_default = np.array([condition.is_default for condition in self.on_boundary], dtype=bool)
        matches[is_default] = ~matches.any(axis=0)
        return matches

    def find_condition_indices(self, samples: BoundarySamples) -> Indices:
        """Return the index of the first boundary condition that holds at each sample, or -1 if none does."""
        if not self.on_boundary:
            return np.full(len(samples), -1)
        matches = self.match_samples(samples)
        return np.where(matches.any(axis=0), matches.argmax(axis=0), -1)

    def count_equations(self, samples: BoundarySamples) -> Indices:
        """Return how many equations hold at each sample."""
        # The last entry is for the index -1.
        equation_counts = np.array([len(condition.forms) for condition in self.on_boundary] + [0])
        return equation_counts[self.find_condition_indices(samples)]

    def detect_transitions(self, samples: BoundarySamples, cells: Cells) -> Mask:
        """Return whether the boundary condition may change within the face of `cells` that each sample is on."""
        coordinates = self.domain.coordinates
        faces = cells[samples.cell_indices].project_onto_faces(samples.points, samples.normals)
        inputs = {**faces.to_intervals(coordinates), **bind_normals(coordinates, samples.normals)}
        may_change = np.zeros(len(samples), dtype=bool)
        for condition in self.on_boundary:
            if condition.predicate:
                lower, upper = compute_bounds(condition.predicate, inputs, len(samples))
                may_change |= np.not_equal(lower, upper)[:, 0]
        return may_change

    def compute_refinement_priorities(self, cells: Cells) -> Floats:
        """Return the relative size of each cell in which the condition on the box may change, and 0 for the others."""
        samples = self.domain.sample_box_faces(cells)
        has_transition = np.bincount(samples.cell_indices, self.detect_transitions(samples, cells), len(cells)) > 0
        relative_sizes = (cells.widths / self.domain.widths).min(axis=1)
        return has_transition * np.maximum(relative_sizes - _MIN_STRIP_WIDTH, 0)

    @cached_property
    def boundary_samples(self) -> BoundarySamples:
        """Samples of the whole boundary, refined where conditions meet on the box so the narrowest strip has some."""
        cells = self.domain.build_cells(200).subdivide_adaptively(self.compute_refinement_priorities, 20_000)
        box_samples = self.domain.sample_box_faces(cells)
        # A face that contains a transition is not representative of either side.
        box_samples = box_samples[~self.detect_transitions(box_samples, cells)]
        parts = [box_samples, self.domain.sample_shapes(1000)]
        if any(
            condition.predicate and condition.predicate.expressions[0].has(OnFace) for condition in self.on_boundary
        ):
            parts.append(self.domain.sample_outline_on_box())
        return BoundarySamples.concatenate(parts, self.domain.dimension)


def build_conditions(
    residuals_by_selector: Mapping[str, Sequence[Expr]],
    equations: Sequence[Form],
    domain: Domain,
    namespace: Namespace,
    derivative_symbols: DerivativeSymbols,
    add_boundary_sources: Callable[[Expr], Expr],
) -> Conditions:
    """Build and validate the boundary conditions and point constraints.

    Args:
        residuals_by_selector: The residuals under each key of `[conditions]`, without the initial conditions.
        equations: The field equations, whose order sets the required number of conditions.
        domain: The spatial domain.
        namespace: Parses the keys.
        derivative_symbols: Those of the residuals.
        add_boundary_sources: Corrects a residual for surface sources that lie in the boundary.
    """
    flow = find_incompressible_flow(equations, derivative_symbols)
    all_conditions = []
    for selector, residuals in residuals_by_selector.items():
        with prefix_errors(f'conditions."{selector}"'):
            raw_forms = [build_equation_form(residual, derivative_symbols, on_boundary=True) for residual in residuals]
            forms = tuple(Form(add_boundary_sources(form.expression), derivative_symbols) for form in raw_forms)
            forms = tuple(flow.merge_pressure_condition(forms)) if flow else forms
            all_conditions.append(_build_condition(selector, forms, domain, namespace))
    conditions = Conditions(
        domain,
        tuple(condition for condition in all_conditions if not len(condition.point)),
        tuple(condition for condition in all_conditions if len(condition.point)),
    )
    _validate_selectors(conditions, conditions.boundary_samples)
    _validate_condition_counts(conditions, conditions.boundary_samples, equations)
    return conditions


def _build_condition(selector: str, forms: tuple[Form, ...], domain: Domain, namespace: Namespace) -> Condition:
    if selector == "boundary":
        return Condition(selector, forms)
    if surfaces := domain.find_surface_indices(selector):
        return Condition(selector, forms, surfaces=surfaces)
    predicate = namespace.parse_predicate(selector)
    point = _find_single_point(predicate, domain)
    if point is None:
        return Condition(selector, forms, predicate=compile_boundary_predicate(predicate, domain))
    if not domain.contains(point[None])[0]:
        raise InputError(domain.describe_outside_point(point))
    if any(form.order for form in forms):
        raise InputError("a condition at a single point only fixes a free constant, so it cannot contain a derivative")
    return Condition(selector, forms, point=point)


def compile_boundary_predicate(predicate: Expr, domain: Domain) -> Formula:
    """Compile `predicate`, with each equality true only where the boundary lies in that surface."""
    allowed_names = {*domain.coordinates, *map(get_normal_name, domain.coordinates)}
    if other_names := get_symbol_names(predicate) - allowed_names:
        raise InputError(f"a boundary selector may use only coordinates and constants, not '{min(other_names)}'")
    predicate = predicate.xreplace({face: face.add_normal() for face in predicate.atoms(OnFace)})
    return Formula(predicate.replace(Equal, lambda left, right: build_coincidence_predicate(left - right, domain)))


def build_coincidence_predicate(level_set: Expr, domain: Domain) -> Expr:
    """Return an indicator of where the boundary lies in `level_set` = 0.

    It is zero where the boundary only crosses that surface, as `y = 0` crosses `x = 0`.
    """
    gradient = [level_set.diff(Symbol(name)) for name in domain.coordinates]
    normal = [Symbol(get_normal_name(name)) for name in domain.coordinates]
    tolerance = sum(
        _LEVEL_SET_TOLERANCE_FACTOR * float(axis_tolerance) * Maximum(component, -component)
        for axis_tolerance, component in zip(domain.tolerance, gradient, strict=True)
    )
    normal_derivative = sum(component * direction for component, direction in zip(gradient, normal, strict=True))
    squared_norm = sum(component**2 for component in gradient)
    is_on_surface = Step((tolerance or 1e-9) - Maximum(level_set, -level_set))
    is_tangent = Step(normal_derivative**2 - _MIN_SQUARED_COSINE * squared_norm)
    return is_on_surface * is_tangent


def _find_single_point(predicate: Expr, domain: Domain) -> Floats | None:
    """Return the point that a predicate such as `x = 0 and y = 0` selects, or None if it selects no single point."""
    fixed_coordinates = {}
    for factor in sympy.Mul.make_args(predicate):
        if isinstance(factor, Equal):
            symbol, value = sorted(factor.args, key=lambda side: bool(side.is_Number))
            if symbol.is_Symbol and value.is_Number:
                fixed_coordinates[symbol.name] = float(value)
    # On an interval, single points are the boundary itself.
    is_interval = domain.periodic == (False,)
    if is_interval or set(fixed_coordinates) != set(domain.coordinates):
        return None
    return np.array([fixed_coordinates[name] for name in domain.coordinates])


def _validate_selectors(conditions: Conditions, samples: BoundarySamples) -> None:
    """Raise `InputError` if a selector matches no part of the boundary, or two overlap."""
    matches = conditions.match_samples(samples)
    for condition, is_matched in zip(conditions.on_boundary, matches, strict=True):
        if not condition.is_default and not is_matched.any():
            raise InputError(
                f'conditions."{condition.selector}": this selects no part of the boundary ({conditions.domain}); '
                "correct the key or the range"
            )
    overlap_indices = np.flatnonzero(matches.sum(axis=0) > 1)
    if len(overlap_indices):
        sample_index = overlap_indices[0]
        first, second, *_ = (
            conditions.on_boundary[index].selector for index in np.flatnonzero(matches[:, sample_index])
        )
        location = conditions.domain.format_point(samples.points[sample_index])
        raise InputError(
            f'conditions: "{first}" and "{second}" overlap at {location}; '
            "narrow one, or list both equations under one key"
        )


def _validate_condition_counts(conditions: Conditions, samples: BoundarySamples, equations: Sequence[Form]) -> None:
    """Check that opposite sides together have as many conditions as the order of `equations` along that axis."""
    domain = conditions.domain
    equation_counts = conditions.count_equations(samples)
    for axis, name in enumerate(domain.coordinates):
        order = compute_axis_order(equations, axis)
        sides = _find_opposite_sides(samples, axis)
        if not len(sides[0]):
            continue
        min_count = sum(equation_counts[side].min() for side in sides)
        max_count = sum(equation_counts[side].max() for side in sides)
        uncovered_indices = np.concatenate([side[equation_counts[side] == 0] for side in sides])
        if len(uncovered_indices) and (order > 1 or max_count < order):
            location = domain.format_point(samples.points[uncovered_indices[0]])
            raise InputError(
                f"conditions: the boundary at {location} has no condition; "
                'add a boundary condition for that part, or for "boundary"'
            )
        # Along a coordinate of first order, the inflow may be through either side, so every count is valid.
        is_count_fixed = order != 1 or domain.dimension == 1
        if is_count_fixed and not min_count == max_count == order:
            actual_count = max_count if max_count != order else min_count
            raise InputError(
                f"conditions: the problem is of order {order} in {name}, so opposite sides in {name} need {order} "
                f"conditions between them, but they have {actual_count}"
            )


def _find_opposite_sides(samples: BoundarySamples, axis: int) -> list[Indices]:
    """Return the indices of the samples that face down and up along `axis`. If only one side exists, it is both."""
    threshold = _MIN_DOMINANT_NORMAL_FRACTION * np.abs(samples.normals).max(axis=1)
    sides: list[Indices] = [np.flatnonzero(sign * samples.normals[:, axis] >= threshold) for sign in (-1, 1)]
    if all(map(len, sides)):
        return sides
    return [np.concatenate(sides)] * 2
