"""Regions of integration in the scalars' equations, with quadrature rules that follow a solver's cells."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from sympy import Expr

from probpde.errors import InputError, UndefinedError, suggest_name
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.forms import bind_coordinates
from probpde.model.geometry.cells import BOX_SURFACE, BoundarySamples, Cells
from probpde.model.geometry.cut_cell_quadrature import build_gauss_quadrature, grade_chart
from probpde.model.geometry.domain import Domain
from probpde.model.geometry.surface_charts import Chart, build_surface_chart
from probpde.model.pde.boundary_conditions import Condition, Conditions, compile_boundary_predicate
from probpde.numerics.arrays import Floats, Indices, Mask, Values

type SmoothnessLabeller = Callable[[Floats, Floats], Indices]
"""Maps points and their normals to non-negative labels that change wherever the integrand is discontinuous."""

# Panels are graded towards a singularity down to this fraction of the local width.
_MIN_GRADED_WIDTH_FRACTION = 1 / 16


def label_as_smooth(points: Floats, normals: Floats) -> Indices:
    """The `SmoothnessLabeller` of an integrand without discontinuities."""
    return np.zeros(len(points), dtype=int)


class QuadratureRule(NamedTuple):
    points: Floats
    """Shape (points, dimension)."""
    weights: Floats
    """Shape (points,)."""
    normals: Floats
    """Shape (points, dimension). Zero in a rule over the whole domain."""


@dataclass(frozen=True)
class QuadratureMesh:
    """The cells that a quadrature rule follows."""

    domain: Domain
    cells: Cells
    """They fill the domain's box."""
    compute_max_widths: Callable[[Floats], Floats]
    """Maps points to the largest panel widths allowed there. Both have shape (points, dimension)."""
    singularities: Sequence[tuple[Floats, list[int]]] = ()
    """The location of each point or line source, and the axes along which it is localised."""

    @classmethod
    def create_uniform(cls, domain: Domain, target_cell_count: int) -> QuadratureMesh:
        cells_per_axis = max(2, round(target_cell_count ** (1 / domain.dimension)))
        edges = domain.build_grid_coordinates(cells_per_axis + 1)
        return cls(domain, Cells.from_grid(edges), partial(_get_grid_widths, edges))

    def refine_chart(self, chart: Chart) -> tuple[Chart, Mask]:
        """Subdivide the panels of `chart` to the allowed widths. Also return which are far smaller than that."""
        return grade_chart(chart, self._compute_graded_widths)

    def _compute_graded_widths(self, points: Floats) -> Floats:
        widths = self.compute_max_widths(np.clip(points, self.domain.lower, self.domain.upper))
        fractions = np.ones(widths.shape)
        for location, axes in self.singularities:
            distances = np.abs((points - location) / widths)[:, axes].max(axis=1, keepdims=True)
            graded_fractions = np.maximum(2 * distances, _MIN_GRADED_WIDTH_FRACTION)
            fractions[:, axes] = np.minimum(fractions[:, axes], graded_fractions)
        return widths * fractions

    @cached_property
    def surfaces(self) -> list[_BoundarySurface]:
        """The non-periodic faces of the box, then the outline and the holes."""
        surfaces = []
        for axis, is_periodic in enumerate(self.domain.periodic):
            if not is_periodic:
                surfaces.append(self._build_box_face(axis, -1, self.cells.lower, self.domain.lower[axis]))
                surfaces.append(self._build_box_face(axis, 1, self.cells.upper, self.domain.upper[axis]))
        for index, boundary_shape in enumerate(self.domain.shapes):
            chart, is_small = self.refine_chart(build_surface_chart(boundary_shape.shape))
            surfaces.append(_BoundarySurface(chart, is_small, index, None))
        return surfaces

    def _build_box_face(self, axis: int, sign: int, cell_corners: Floats, position: float) -> _BoundarySurface:
        face_cells = self.cells[cell_corners[:, axis] == position]
        lower = np.delete(face_cells.lower, axis, axis=1)
        upper = np.delete(face_cells.upper, axis, axis=1)

        def map_to_face(_: Indices, face_coordinates: Floats) -> tuple[Floats, Floats]:
            return np.insert(face_coordinates, axis, position, axis=1), np.ones(len(face_coordinates))

        chart = Chart(Cells(lower, upper, face_cells.root_indices), map_to_face)
        return _BoundarySurface(chart, None, BOX_SURFACE, sign * np.eye(self.domain.dimension)[axis])


def _get_grid_widths(edges: Sequence[Floats], points: Floats) -> Floats:
    """Return the widths of the cell that contains each point, in the tensor grid with the given `edges`."""
    columns = []
    for axis_edges, coordinates in zip(edges, points.T, strict=True):
        cell_indices = np.searchsorted(axis_edges[1:-1], coordinates)
        columns.append(np.diff(axis_edges)[cell_indices])
    return np.column_stack(columns)


class _BoundarySurface(NamedTuple):
    chart: Chart
    is_small: Mask | None
    shape_index: int
    """The index of the outline or hole, or `BOX_SURFACE`."""
    normal: Floats | None
    """Set for a face of the box."""

    def select_boundary_samples(self, domain: Domain, points: Floats, areas: Floats) -> BoundarySamples:
        """Return those of its `points` that bound the domain, each with its index in `points` as its `cell`."""
        indices = np.arange(len(points))
        if self.normal is not None:
            normals = np.tile(self.normal, (len(points), 1))
            samples = domain.select_box_samples(
                BoundarySamples.from_surface(BOX_SURFACE, points, normals, areas, indices)
            )
            # Where the outline runs along the box or touches it, the outline's chart covers that part.
            return samples[samples.surface_indices == BOX_SURFACE]
        normals = domain.shapes[self.shape_index].find_nearest_surface(points)[1]
        offsets = domain.compute_normal_offsets(normals)
        samples = BoundarySamples.from_surface(self.shape_index, points - 1e-3 * offsets, normals, areas, indices)
        return samples[domain.contains_exactly(points - offsets)]


class AbstractIntegrationRegion(ABC):
    names: frozenset[str] = frozenset()
    """The parameters on which its position depends."""

    @abstractmethod
    def build_quadrature_rule(
        self, mesh: QuadratureMesh, label_points: SmoothnessLabeller, values: Values, *, may_be_nonsmooth: bool = False
    ) -> QuadratureRule:
        """Return a quadrature rule over the region.

        Args:
            mesh: Sets the panel widths.
            label_points: Panels are split where its labels change.
            values: The parameter values.
            may_be_nonsmooth: Whether the integrand may be unresolved on cells that resolve the fields.
        """


class InteriorRegion(AbstractIntegrationRegion):
    """The whole domain."""

    def build_quadrature_rule(
        self, mesh: QuadratureMesh, label_points: SmoothnessLabeller, values: Values, *, may_be_nonsmooth: bool = False
    ) -> QuadratureRule:
        def label_interior_points(points: Floats) -> Indices:
            return np.where(mesh.domain.contains_exactly(points), label_points(points, 0 * points), -1)

        cells = mesh.cells
        for location, axes in mesh.singularities:
            cells = cells.subdivide_adaptively(partial(_mark_cells_near_singularity, mesh, location, axes), 2000)
        chart = Chart(cells, lambda _, points: (points, np.ones(len(points))))
        points, weights = build_gauss_quadrature(
            chart, label_interior_points, len(mesh.cells), randomise=may_be_nonsmooth
        )
        return QuadratureRule(points, weights, 0 * points)


def _mark_cells_near_singularity(mesh: QuadratureMesh, location: Floats, axes: list[int], cells: Cells) -> Floats:
    """Return the refinement priority 1 for each cell next to `location` that can still be halved, else 0."""
    width_fractions = (cells.widths / mesh.compute_max_widths(cells.centres)).max(axis=1)
    distances = np.abs((cells.centres - location) / cells.widths)[:, axes].max(axis=1)
    needs_refinement = (width_fractions > 1.5 * _MIN_GRADED_WIDTH_FRACTION) & (distances < 1.1)
    return needs_refinement.astype(float)


class BoundaryRegion(AbstractIntegrationRegion):
    """The part of the boundary on which the only condition of `selector` holds."""

    def __init__(self, selector: Conditions) -> None:
        self.selector = selector

    def build_quadrature_rule(
        self, mesh: QuadratureMesh, label_points: SmoothnessLabeller, values: Values, *, may_be_nonsmooth: bool = False
    ) -> QuadratureRule:
        domain = mesh.domain
        surface_samples = []
        for surface in mesh.surfaces:
            label_surface = partial(self._label_surface_points, surface, domain, label_points)
            points, weights = build_gauss_quadrature(
                surface.chart, label_surface, len(mesh.cells), surface.is_small, randomise=may_be_nonsmooth
            )
            if len(points):
                surface_samples.append(surface.select_boundary_samples(domain, points, weights))
        samples = BoundarySamples.concatenate(surface_samples, domain.dimension)
        return QuadratureRule(samples.points, samples.areas, samples.normals)

    def _label_surface_points(
        self, surface: _BoundarySurface, domain: Domain, label_points: SmoothnessLabeller, points: Floats
    ) -> Indices:
        """Return the smoothness labels of `points`, with -1 for those outside this region."""
        samples = surface.select_boundary_samples(domain, points, np.zeros(len(points)))
        selected = samples[self.selector.find_condition_indices(samples) == 0]
        labels = np.full(len(points), -1)
        labels[selected.cell_indices] = label_points(selected.points, selected.normals)
        return labels


class SliceRegion(AbstractIntegrationRegion):
    """A point, a line or a box."""

    def __init__(self, coordinate_limits: Sequence[tuple[str, Sequence[Expr]]], domain: Domain) -> None:
        """`coordinate_limits` gives, outermost first, a coordinate with its fixed value or its two limits."""
        self.coordinate_limits = coordinate_limits
        self.limits = [(domain.coordinates.index(name), Formula(*limits)) for name, limits in coordinate_limits]
        limit_names = frozenset[str]().union(*(formula.names for _, formula in self.limits))
        self.names = limit_names - set(domain.coordinates)
        self.dimension = sum(len(limits) == 2 for _, limits in coordinate_limits)
        self._reference_point = get_reference_point(domain)

    def build_quadrature_rule(
        self, mesh: QuadratureMesh, label_points: SmoothnessLabeller, values: Values, *, may_be_nonsmooth: bool = False
    ) -> QuadratureRule:
        chart = Chart.from_unit_boxes(1, self.dimension, partial(self._map_unit_coordinates, mesh.domain, values))
        if self.dimension:
            chart, _ = mesh.refine_chart(chart)
        points, weights = build_gauss_quadrature(
            chart, lambda points: label_points(points, 0 * points), len(mesh.cells), randomise=may_be_nonsmooth
        )
        return QuadratureRule(points, weights, mesh.domain.compute_normals(points))

    def _map_unit_coordinates(
        self, domain: Domain, values: Values, _: Indices, unit_coordinates: Floats
    ) -> tuple[Floats, Floats]:
        """Return the points, and the Jacobian determinants, for `unit_coordinates` of shape (n, self.dimension)."""
        point_count = len(unit_coordinates)
        points = np.tile(self._reference_point, (point_count, 1))
        determinants = np.ones(point_count)
        unit_columns = iter(unit_coordinates.T)
        for axis, formula in self.limits:
            limits = formula.evaluate_columns(
                {**values, **bind_coordinates(domain.coordinates, points)}, (point_count,)
            ).T
            if len(limits) == 1:
                points[:, axis] = limits[0]
            else:
                lengths = limits[1] - limits[0]
                points[:, axis] = limits[0] + lengths * next(unit_columns)
                determinants *= lengths
        points = domain.wrap_points(points)
        is_outside = ~domain.contains(points)
        if is_outside.any():
            raise UndefinedError(domain.describe_outside_point(points[is_outside.argmax()]))
        return points, determinants


def get_reference_point(domain: Domain) -> Floats:
    """Return an arbitrary point of `domain`, at which to evaluate quantities that do not vary in space."""
    space = domain.space
    point = domain.lower.copy()
    if not space.contains_exactly(space.lower[None])[0]:
        boundary_points = np.vstack(
            [space.sample_shapes(50).points, space.sample_box_faces(space.build_cells(2000)).points]
        )
        point[domain.space_axes] = boundary_points[0]
    return point


def build_boundary_selector(kind: str, region: str | Expr, domain: Domain) -> Conditions | None:
    """Return the part of the boundary in `integral(..., over=region)`, or None if `region` is the whole domain.

    Args:
        kind: "over" if `region` is a name, and "where" if it is a predicate.
        region: The value of `over`.
        domain: The spatial domain.

    Returns:
        A set with one condition, which has no equations and holds on that part.
    """
    if kind == "where":
        condition = Condition("", (), predicate=compile_boundary_predicate(region, domain))
        return Conditions(domain, (condition,), ())
    if region == "domain":
        return None
    surfaces = domain.find_surface_indices(region)
    if surfaces is None and region != "boundary":
        region_names = ["domain", "boundary", "outline", *(shape.name for shape in domain.shapes)]
        raise InputError(
            f"integral(): '{region}' is neither a region nor a defined predicate; {suggest_name(region, region_names)}"
        )
    return Conditions(domain, (Condition("", (), surfaces=surfaces or ()),), ())
