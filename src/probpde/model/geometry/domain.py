"""The domain of the equations: a box, optionally restricted by an outline and holes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from probpde.errors import InputError, prefix_errors
from probpde.model.formulas.expressions import TIME
from probpde.model.formulas.namespace import Namespace
from probpde.model.geometry.cells import BOX_SURFACE, BoundarySamples, Cells, build_tensor_points
from probpde.model.geometry.meshed_shapes import MeshedShape
from probpde.model.geometry.shapes import AbstractShape, Ball, Prism, build_polygon
from probpde.model.schema import CoordinateSpec, ProblemSpec, ShapeSpec
from probpde.numerics.arrays import Floats, Indices, Mask

_MAX_DIMENSION = 6
# Areas and volumes must not overflow.
_MAX_COORDINATE = 1e50
# The minimum width of a range, relative to the magnitude of its endpoints.
_MIN_RELATIVE_WIDTH = 1e-9
# The fraction of a range within which a computed point counts as on a surface.
_RELATIVE_TOLERANCE = 1e-9
# The same for a point that the user gives: a sensor on a curved boundary has coordinates rounded to a few digits,
# which may put it just outside.
_RELATIVE_INPUT_TOLERANCE = 1e-4
_MAX_GRID_POINTS_PER_AXIS = 201
# The number of boundary samples with which each shape is checked to intersect the domain.
_VALIDATION_SAMPLE_COUNT = 2000
# The range of a CAD shape's longest side over the box's. The box may halve an outline at a plane of symmetry, and
# common units differ by a factor of 2.54, 10 or 1000.
_CAD_OUTLINE_SIZE_RATIOS = (1 / 8, 2.3)
_CAD_HOLE_SIZE_RATIOS = (1 / 900, 100)


@dataclass(frozen=True)
class BoundaryShape:
    """The outline or a hole."""

    name: str
    shape: AbstractShape
    is_hole: bool

    def is_on_domain_side(self, points: Floats) -> Mask:
        return self.shape.contains(points) != self.is_hole

    def find_nearest_surface(self, points: Floats) -> tuple[Floats, Floats]:
        """Return each point's distance to the surface, and the surface's normal that points out of the domain."""
        distances, normals = self.shape.find_nearest_surface(points)
        return distances, -normals if self.is_hole else normals


@dataclass(frozen=True)
class Domain:
    """A box, restricted by shapes. Every argument `points` has shape (points, dimension).

    Attributes:
        coordinates: The name of each axis.
        lower: The lower corner of the box, with shape (dimension,).
        upper: The upper corner of the box, with shape (dimension,).
        logarithmic: Whether each axis has a logarithmic scale.
        periodic: Whether each axis is periodic.
        shapes: The outline, if there is one, followed by the holes.
    """

    coordinates: tuple[str, ...]
    lower: Floats
    upper: Floats
    logarithmic: tuple[bool, ...]
    periodic: tuple[bool, ...]
    shapes: tuple[BoundaryShape, ...] = ()

    @property
    def dimension(self) -> int:
        return len(self.coordinates)

    @property
    def space(self) -> Domain:
        """The domain without its time axis."""
        return self

    @property
    def space_axes(self) -> list[int]:
        return [axis for axis, name in enumerate(self.coordinates) if name != TIME]

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        endpoints = zip(self.lower.tolist(), self.upper.tolist(), strict=True)
        return dict(zip(self.coordinates, endpoints, strict=True))

    @property
    def widths(self) -> Floats:
        return self.upper - self.lower

    @property
    def tolerance(self) -> Floats:
        """The rounding error allowed in each coordinate, with shape (dimension,)."""
        scales = np.where(self.logarithmic, np.minimum(self.lower, self.widths), self.widths)
        magnitudes = np.maximum(np.abs(self.lower), np.abs(self.upper))
        return _RELATIVE_TOLERANCE * scales + 8 * np.spacing(magnitudes)

    @property
    def _input_tolerance(self) -> float:
        geometry_error = max((shape.shape.geometry_error for shape in self.shapes), default=0.0)
        return _RELATIVE_INPUT_TOLERANCE * float(self.widths.min()) + 2 * geometry_error

    @property
    def meshed_shape(self) -> MeshedShape | None:
        """The outline, if it is a mesh that is the whole domain: neither the box nor a hole cuts it."""
        match self.shapes:
            case [BoundaryShape(shape=MeshedShape() as shape, is_hole=False)]:
                lower, upper = shape.bounds
                margins = self.tolerance + 2 * shape.geometry_error
                if _is_in_box(np.array([lower, upper]), self.lower - margins, self.upper + margins).all():
                    return shape
        return None

    def compute_normal_offsets(self, normals: Floats) -> Floats:
        """Return an offset along each normal that moves a point off a surface by more than the rounding error."""
        return normals * 10 * (np.abs(normals) @ self.tolerance)[:, None]

    def contains_exactly(self, points: Floats) -> Mask:
        """Return whether each point is in the domain, with no tolerance."""
        is_inside = _is_in_box(points, self.lower, self.upper)
        for shape in self.shapes:
            is_inside[is_inside] = shape.is_on_domain_side(points[is_inside])
        return is_inside

    def contains(self, points: Floats) -> Mask:
        """Return whether each point is in the domain, with a tolerance for user input on the boundary."""
        is_inside = _is_in_box(points, self.lower - self.tolerance, self.upper + self.tolerance)
        for shape in self.shapes:
            excluded_rows = np.flatnonzero(is_inside)[~shape.is_on_domain_side(points[is_inside])]
            if len(excluded_rows):
                distances, _ = shape.find_nearest_surface(points[excluded_rows])
                is_inside[excluded_rows] = distances <= self._input_tolerance
        return is_inside

    def wrap_points(self, points: Floats) -> Floats:
        """Return `points` with their periodic coordinates wrapped into range."""
        if not any(self.periodic):
            return points
        is_out_of_range = np.logical_and(self.periodic, (points < self.lower) | (points > self.upper))
        wrapped_points = self.lower + np.nan_to_num(points - self.lower) % self.widths
        return np.where(is_out_of_range, wrapped_points, points)

    def build_grid_coordinates(self, count: int) -> list[Floats]:
        """Return `count` values along each axis, including its endpoints, evenly spaced on its scale."""
        return [
            np.geomspace(start, stop, count) if is_logarithmic else np.linspace(start, stop, count)
            for start, stop, is_logarithmic in zip(self.lower, self.upper, self.logarithmic, strict=True)
        ]

    def build_grid(self, target_count: int) -> Floats:
        """Return those points of a tensor grid of about `target_count` points that are in the domain."""
        odd_count = 1 + 2 * round(target_count ** (1 / self.dimension) / 2)
        points = build_tensor_points(self.build_grid_coordinates(min(_MAX_GRID_POINTS_PER_AXIS, odd_count)))
        return points[self.contains(points)]

    def build_cells(self, target_count: int) -> Cells:
        """Return about `target_count` cells that tile the box."""
        count_per_axis = max(2, round(target_count ** (1 / self.dimension)))
        return Cells.from_grid(self.build_grid_coordinates(count_per_axis + 1))

    def sample_cells(self, cells: Cells, unit_coordinates: Floats) -> tuple[Floats, Floats]:
        """Return one point in each cell, except those outside the domain, and weights for averaging over them.

        Args:
            cells: The cells to sample.
            unit_coordinates: The position within each cell, broadcastable to (cells, dimension).

        Returns:
            The points, and weights that sum to 1 and account for logarithmic scales.
        """
        points = cells.lower + cells.widths * unit_coordinates
        weights = cells.volumes / np.where(self.logarithmic, cells.centres, 1).prod(axis=1)
        weights /= np.bincount(cells.root_indices)[cells.root_indices]
        is_inside = self.contains_exactly(points)
        return points[is_inside], weights[is_inside] / weights[is_inside].sum()

    def sample_box_faces(self, cells: Cells, *, periodic: bool = False) -> BoundarySamples:
        """Return the centres of the faces of `cells` that lie on the box and bound the domain.

        Args:
            cells: Cells that tile the box.
            periodic: If true, sample the upper face of each periodic axis; otherwise both faces of the other axes.
        """
        sides = [(1, cells.upper, self.upper)]
        if not periodic:
            sides.insert(0, (-1, cells.lower, self.lower))
        parts = []
        for axis in range(self.dimension):
            if self.periodic[axis] != periodic:
                continue
            for sign, cell_corners, box_corner in sides:
                rows = np.flatnonzero(cell_corners[:, axis] == box_corner[axis])
                points = cells[rows].centres
                points[:, axis] = box_corner[axis]
                normals = np.zeros((len(rows), self.dimension))
                normals[:, axis] = sign
                parts.append(
                    BoundarySamples.from_surface(
                        BOX_SURFACE, points, normals, cells[rows].compute_face_areas(axis), rows
                    )
                )
        return self.select_box_samples(BoundarySamples.concatenate(parts, self.dimension))

    def select_box_samples(self, samples: BoundarySamples) -> BoundarySamples:
        """Return those `samples` on the box that bound the domain. Any that also lie on the outline belong to it."""
        if not self.shapes:
            return samples
        samples = samples[self.contains_exactly(samples.points - self.compute_normal_offsets(samples.normals))]
        if self.shapes[0].is_hole:
            return samples
        is_on_outline = ~self.shapes[0].is_on_domain_side(samples.points + self.compute_normal_offsets(samples.normals))
        return replace(samples, surface_indices=np.where(is_on_outline, 0, BOX_SURFACE))

    def _select_shape_samples(
        self, shape_index: int, points: Floats, areas: Floats, cell_indices: Indices | None = None
    ) -> BoundarySamples:
        """Return those `points` on a shape's surface that bound the domain and do not also lie on the box."""
        _, normals = self.shapes[shape_index].find_nearest_surface(points)
        offsets = self.compute_normal_offsets(normals)
        is_within_box = np.all((points + offsets > self.lower) & (points + offsets < self.upper), axis=1)
        # Points move slightly inwards, so that a coefficient that jumps at this surface takes its interior value.
        samples = BoundarySamples.from_surface(shape_index, points - 1e-3 * offsets, normals, areas, cell_indices)
        return samples[is_within_box & self.contains_exactly(points - offsets)]

    def sample_boundary(self, cells: Cells) -> BoundarySamples:
        """Return the points at which the axis-parallel lines through the centre of each cell cross the boundary."""
        parts = [self.sample_box_faces(cells)]
        for shape_index, shape in enumerate(self.shapes):
            points, cell_indices, area_vectors = cells.find_crossings(
                shape.is_on_domain_side, self.lower + self.tolerance, self.upper - self.tolerance
            )
            # Passing row numbers as the cell indices identifies the crossings that are selected.
            samples = self._select_shape_samples(shape_index, points, np.zeros(len(points)), np.arange(len(points)))
            rows = samples.cell_indices
            areas = np.abs(samples.normals * area_vectors[rows]).sum(axis=1)
            parts.append(replace(samples, areas=areas, cell_indices=cell_indices[rows]))
        return BoundarySamples.concatenate(parts, self.dimension)

    def sample_shapes(self, target_count: int) -> BoundarySamples:
        """Return a quadrature rule with about `target_count` points on each shape, and one on every edge or face."""
        parts = []
        for shape_index, boundary_shape in enumerate(self.shapes):
            quadrature = boundary_shape.shape.sample_surface(target_count)
            parts.append(self._select_shape_samples(shape_index, quadrature.points, quadrature.areas))
        return BoundarySamples.concatenate(parts, self.dimension)

    def sample_outline_on_box(self) -> BoundarySamples:
        """Return a sample of zero area on each facet of the outline that lies in a face of the box."""
        if not self.shapes or self.shapes[0].is_hole:
            return BoundarySamples.concatenate([], self.dimension)
        quadrature = self.shapes[0].shape.sample_surface(1)
        points = quadrature.points
        offsets = self.compute_normal_offsets(quadrature.normals)
        is_on_box = (
            ((points + offsets < self.lower) | (points + offsets > self.upper)) & ~np.array(self.periodic)
        ).any(1)
        samples = BoundarySamples.from_surface(0, points, quadrature.normals, np.zeros(len(points)))
        return samples[is_on_box & self.contains_exactly(points - offsets)]

    def compute_normals(self, points: Floats) -> Floats:
        """Return the outward normal at each point. It is NaN off the boundary and on the edges of the box."""
        is_on_upper_face = np.abs(points - self.upper) <= self.tolerance
        is_on_lower_face = np.abs(points - self.lower) <= self.tolerance
        signs = is_on_upper_face * 1.0 - is_on_lower_face
        signs[:, list(self.periodic)] = 0
        is_on_one_face = np.abs(signs).sum(axis=1, keepdims=True) == 1
        result = np.where(is_on_one_face, signs, np.nan)
        for shape in self.shapes:
            distances, shape_normals = shape.find_nearest_surface(points)
            is_on_shape = np.isnan(result[:, 0]) & (distances <= self._input_tolerance)
            result[is_on_shape] = shape_normals[is_on_shape]
        return result

    def find_surface_indices(self, name: str) -> list[int] | None:
        """Return the surface indices for `name`, or None if it is unknown. Without an outline, the box has its name."""
        indices = [index for index, shape in enumerate(self.shapes) if shape.name == name]
        if indices:
            return indices
        return [BOX_SURFACE] if name == "outline" else None

    def format_point(self, point: Floats) -> str:
        return ", ".join(f"{name} = {value:.10g}" for name, value in zip(self.coordinates, point, strict=True))

    def describe_outside_point(self, point: Floats) -> str:
        """Return the error message for a `point`, of shape (dimension,), that is outside the domain."""
        location = f"outside the domain ({self})"
        if _is_in_box(point[None], self.lower, self.upper)[0]:
            shape = next((shape for shape in self.shapes if not shape.is_on_domain_side(point[None])[0]), None)
            if shape is not None:
                location = f"outside the domain, in the hole '{shape.name}'" if shape.is_hole else "outside the outline"
        return f"{self.format_point(point)} is {location}; check the value and its units"

    def __str__(self) -> str:
        parts = []
        for name, start, stop, is_periodic in zip(self.coordinates, self.lower, self.upper, self.periodic, strict=True):
            suffix = " (periodic)" if is_periodic else ""
            parts.append(f"{name} from {start:.10g} to {stop:.10g}{suffix}")
        for shape in self.space.shapes:
            parts.append(f"outside the hole '{shape.name}'" if shape.is_hole else "within the outline")
        return ", ".join(parts)


@dataclass(frozen=True)
class SpaceTimeDomain(Domain):
    """The product of a spatial `region` and a time interval. Its `shapes` are empty, since they belong to `region`."""

    region: Domain = field(kw_only=True)

    @property
    def space(self) -> Domain:
        return self.region

    @property
    def time_axis(self) -> int:
        return self.coordinates.index(TIME)

    def contains_exactly(self, points: Floats) -> Mask:
        return super().contains_exactly(points) & self.space.contains_exactly(points[:, self.space_axes])

    def contains(self, points: Floats) -> Mask:
        return super().contains(points) & self.space.contains(points[:, self.space_axes])

    def compute_normals(self, points: Floats) -> Floats:
        spatial_normals = self.space.compute_normals(points[:, self.space_axes])
        time_components = 0 * spatial_normals[:, 0]  # NaN where the spatial normal is NaN.
        return np.insert(spatial_normals, self.time_axis, time_components, axis=1)

    def describe_outside_point(self, point: Floats) -> str:
        if super().contains(point[None])[0]:
            return self.space.describe_outside_point(point[self.space_axes])
        return super().describe_outside_point(point)


def _is_in_box(points: Floats, lower: Floats, upper: Floats) -> Mask:
    return np.asarray(np.all((points >= lower) & (points <= upper), axis=1))


def build_domain(spec: ProblemSpec, namespace: Namespace, read_shape: Callable[[str], AbstractShape]) -> Domain:
    """Build the domain from the keys `domain`, `outline` and `holes`. `read_shape` loads a shape from its path."""
    if len(spec.domain) > _MAX_DIMENSION:
        raise InputError(f"domain: there are {len(spec.domain)} coordinates and the limit is {_MAX_DIMENSION}")
    ranges = {}
    for name, coordinate in spec.domain.items():
        with prefix_errors(f"domain.{name}"):
            if name == TIME and (coordinate.periodic or len(spec.domain) == 1):
                raise InputError(
                    "time needs a start and at least one spatial coordinate; it cannot be periodic or stand alone"
                )
            ranges[name] = _parse_range(name, coordinate, namespace)
    spatial_ranges = {name: endpoints for name, endpoints in ranges.items() if name != TIME}
    space = _add_shapes(_build_box(spatial_ranges, spec), spec, namespace, read_shape)
    if TIME not in ranges:
        return space
    box = _build_box(ranges, spec)
    return SpaceTimeDomain(box.coordinates, box.lower, box.upper, box.logarithmic, box.periodic, region=space)


def _parse_range(name: str, spec: CoordinateSpec, namespace: Namespace) -> tuple[float, float]:
    start, stop = map(namespace.parse_constant, spec.range)
    if not stop - start > _MIN_RELATIVE_WIDTH * max(abs(start), abs(stop)):
        raise InputError(f"the range must run from a smaller number to a clearly larger, not {start:g} to {stop:g}")
    if max(-start, stop) > _MAX_COORDINATE:
        raise InputError(f"a range is limited to ±{_MAX_COORDINATE:g}; truncate it where the solution stops changing")
    if spec.scale == "log" and start <= 0 and name != TIME:
        raise InputError(f'scale = "log" needs a range above zero, but this starts at {start:g}')
    return start, stop


def _build_box(ranges: dict[str, tuple[float, float]], spec: ProblemSpec) -> Domain:
    lower, upper = np.transpose(list(ranges.values()))
    logarithmic = tuple(spec.domain[name].scale == "log" and name != TIME for name in ranges)
    periodic = tuple(spec.domain[name].periodic for name in ranges)
    return Domain(tuple(ranges), lower, upper, logarithmic, periodic)


def get_shape_specs(spec: ProblemSpec) -> dict[str, ShapeSpec]:
    """Return the outline, if there is one, and then the holes, by name."""
    if reserved_names := set(spec.holes) & {"outline", "boundary", "domain"}:
        raise InputError(f"holes.{min(reserved_names)}: that name is reserved; choose another")
    return {"outline": spec.outline, **spec.holes} if spec.outline else spec.holes


def _add_shapes(
    box: Domain, spec: ProblemSpec, namespace: Namespace, read_shape: Callable[[str], AbstractShape]
) -> Domain:
    shape_specs = get_shape_specs(spec)
    if not shape_specs:
        return box
    boundary_shapes = []
    for name, shape_spec in shape_specs.items():
        with prefix_errors(get_shape_key_path(name)):
            shape = _build_shape(shape_spec, box, namespace, read_shape)
        boundary_shapes.append(BoundaryShape(name, shape, is_hole=name != "outline"))
    domain = replace(box, shapes=tuple(boundary_shapes))
    _validate_cad_units(domain, box)
    _validate_shapes_intersect(domain, box)
    return domain


def _validate_cad_units(domain: Domain, box: Domain) -> None:
    """Raise `InputError` if a STEP file seems to have another unit of length than the box or another such file."""
    unit_lengths = []
    for boundary_shape in domain.shapes:
        shape = boundary_shape.shape
        if not isinstance(shape, MeshedShape) or shape.cad_model is None:
            continue
        lower, upper = shape.bounds
        min_ratio, max_ratio = _CAD_HOLE_SIZE_RATIOS if boundary_shape.is_hole else _CAD_OUTLINE_SIZE_RATIOS
        ranges = replace(box, lower=np.round(lower, 9) + 0.0, upper=np.round(upper, 9) + 0.0)
        prefix = f"{get_shape_key_path(boundary_shape.name)}: lengths in this file are in {shape.cad_model.unit}"
        if not min_ratio < (upper - lower).max() / box.widths.max() < max_ratio:
            raise InputError(
                f"{prefix}, and its size ({ranges}) does not match [domain] ({box}); "
                f"give [domain] and all other lengths in {shape.cad_model.unit}, or export the part in their unit"
            )
        unit_lengths.append(shape.cad_model.unit_length)
        if not np.isclose(unit_lengths[0], unit_lengths[-1], atol=0):
            raise InputError(f"{prefix}, unlike those of another STEP file; export them all in one unit")


def _validate_shapes_intersect(domain: Domain, box: Domain) -> None:
    """Raise `InputError` if a hole is not part of the boundary, or if the outline leaves the domain empty."""
    shape_samples = domain.sample_shapes(_VALIDATION_SAMPLE_COUNT)
    box_samples = domain.sample_box_faces(box.build_cells(_VALIDATION_SAMPLE_COUNT))
    sampled_surfaces = {*shape_samples.surface_indices, *box_samples.surface_indices}
    for index, shape in enumerate(domain.shapes):
        if index not in sampled_surfaces and (shape.is_hole or not sampled_surfaces):
            raise InputError(
                f"{get_shape_key_path(shape.name)}: this shape does not meet the domain ({box}); "
                "check its coordinates and units"
            )


def get_shape_key_path(shape_name: str) -> str:
    return shape_name if shape_name == "outline" else f"holes.{shape_name}"


def _build_shape(
    spec: ShapeSpec, box: Domain, namespace: Namespace, read_shape: Callable[[str], AbstractShape]
) -> AbstractShape:
    """Return the shape, extruded through `box` if it has fewer dimensions."""
    shape: AbstractShape
    if spec.ball:
        radius = namespace.parse_constant(spec.ball.radius)
        if not 0 < radius <= _MAX_COORDINATE or len(spec.ball.centre) not in (2, 3):
            raise InputError("a ball needs a radius above zero and a centre of two or three coordinates")
        centre = [namespace.parse_constant(coordinate) for coordinate in spec.ball.centre]
        shape = Ball(np.array(centre), radius)
    elif spec.polygon is not None:
        vertices = [[namespace.parse_constant(coordinate) for coordinate in vertex] for vertex in spec.polygon]
        shape = build_polygon(np.array(vertices))
    else:
        shape = read_shape(spec.file or "")
    if not shape.dimension <= box.dimension <= 3:
        raise InputError(f"a {shape.dimension}-D shape cannot be cut from a {box.dimension}-D domain")
    if shape.dimension < box.dimension:
        return Prism(shape, box.lower[shape.dimension :], box.upper[shape.dimension :])
    return shape
