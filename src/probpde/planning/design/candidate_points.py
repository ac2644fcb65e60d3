"""The candidate locations and times of a sensor. A logger is a sensor that measures at regular times."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import sympy
from sympy import Expr

from probpde.errors import InputError
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME, Equal, get_symbol_names
from probpde.model.formulas.forms import bind_coordinates
from probpde.model.geometry.cells import build_tensor_points
from probpde.model.geometry.domain import Domain
from probpde.model.observations.quantities import Quantity
from probpde.model.pde.point_sources import PointSource
from probpde.numerics.arrays import Floats, Mask, Values, split_into_slices
from probpde.numerics.farthest_points import iterate_farthest_points

_MAX_LOGGER_TIME_COUNT = 10_000
_MAX_AXIS_POINT_COUNT = 201
# An axis that the quantity does not depend on still needs points, since it may decide what lies in the domain.
_IGNORED_AXIS_POINT_COUNT = 5
# The first spacing in time, relative to a uniform grid's. Transients change fastest at the start.
_INITIAL_TIME_SPACING = 0.3
_MAX_CHUNK_ROWS = 1_000_000


@dataclass(frozen=True)
class CandidatePoints:
    domain: Domain
    points: Floats
    """Shape (candidates, dimension). A logger's row has its first time."""
    ignored_coordinates: list[str]
    """The coordinates that do not distinguish candidates: time for a logger, or those that an integral removes."""
    logger_times: Floats | None = None
    """The same for all loggers. None if a sensor makes one measurement."""

    def __len__(self) -> int:
        return len(self.points)

    @property
    def varying_axes(self) -> list[int]:
        """The axes along which the candidates differ."""
        coordinates = enumerate(self.domain.coordinates)
        return [
            axis for axis, name in coordinates if name not in self.ignored_coordinates and np.ptp(self.points[:, axis])
        ]

    def expand_in_time(self, points: Floats, times: Floats | None) -> Floats:
        """Return the measurement points of sensors at `points` that measure at `times`, sensor by sensor."""
        if times is None:
            return points
        return _build_space_time_points(self.domain, points[:, self.domain.space_axes], times)

    def to_unit_coordinates(self, points: Floats) -> Floats:
        """Map `points` to the unit cube in which the candidate grid is uniform. Ignored coordinates become zero."""
        unit_grid = np.linspace(0, 1, 2001)
        columns = [
            np.interp(column, map_unit_coordinates(self.domain, axis, unit_grid), unit_grid)
            for axis, column in enumerate(points.T)
        ]
        is_relevant = [name not in self.ignored_coordinates for name in self.domain.coordinates]
        return np.column_stack(columns) * is_relevant

    def select_rows(self, is_selected: Mask) -> CandidatePoints:
        return replace(self, points=self.points[is_selected])

    def is_near_source(self, sources: Iterable[PointSource], values: Values, radius: float) -> Mask:
        """Return which candidates are within `radius` of a point source, in unit coordinates.

        The solution is singular there, which is an artefact of idealising the source and the sensor as points.
        """
        is_near = np.zeros(len(self), dtype=bool)
        unit_points = self.to_unit_coordinates(self.points)
        for source in sources:
            axes = np.take(self.domain.space_axes, source.axes)
            projected_points = self.points.copy()
            projected_points[:, axes] = source.compute_location(self.domain.space, values)[source.axes]
            if not any(self.domain.coordinates[axis] in self.ignored_coordinates for axis in axes):
                distances = np.linalg.norm(unit_points - self.to_unit_coordinates(projected_points), axis=1)
                is_near |= distances < radius
        return is_near


def map_unit_coordinates(domain: Domain, axis: int, unit_coordinates: Floats) -> Floats:
    """Map [0, 1] to the range of `axis`: graded towards the start in time, and geometrically on a logarithmic axis."""
    lower = domain.lower[axis]
    upper = domain.upper[axis]
    graded = unit_coordinates
    if domain.coordinates[axis] == TIME:
        graded = unit_coordinates * (_INITIAL_TIME_SPACING + (1 - _INITIAL_TIME_SPACING) * unit_coordinates)
    coordinates = lower * (upper / lower) ** graded if domain.logarithmic[axis] else lower + (upper - lower) * graded
    return np.where(unit_coordinates == 1, upper, coordinates)


def build_candidate_points(
    domain: Domain,
    quantity: Quantity,
    target_count: int,
    *,
    predicate: Expr,
    user_points: Floats | None,
    logger_interval: float | None,
) -> CandidatePoints:
    """Return the distinct points at which `quantity` could be measured.

    Args:
        domain: Includes time, if the problem has it.
        quantity: Restricts the candidates to the boundary if it uses the normal.
        target_count: The approximate size of the grid.
        predicate: The value of `where`, or 1.
        user_points: Replace the grid. They may lack the time coordinate.
        logger_interval: The time between measurements, if the sensors are loggers.
    """
    invalid_names = get_symbol_names(predicate) - set(domain.coordinates)
    if invalid_names:
        raise InputError(f"where: this may use only coordinates and constants, not '{min(invalid_names)}'")
    all_times = None if logger_interval is None else _build_logger_times(domain, logger_interval)
    axes = [axis for axis, name in enumerate(domain.coordinates) if name in quantity.names]
    if all_times is not None:
        axes = [axis for axis in axes if axis in domain.space_axes]
    predicate_formula = Formula(predicate)
    fixed_values = _find_fixed_values(predicate)
    is_whole_line = len(axes) < 2 and predicate == 1

    # The grid is refined until a small region has enough points.
    for count_factor in (1, 4, 16, 64):
        points = _generate_points(domain, axes, target_count * count_factor, fixed_values, user_points, all_times)
        if quantity.form.uses_normal:
            is_on_boundary = ~np.isnan(domain.compute_normals(points)[:, 0])
            points = points[is_on_boundary]
        logger_times = all_times
        if all_times is None:
            points = points[_evaluate_predicate(predicate_formula, domain, points)]
        elif len(points):
            points, logger_times = _filter_loggers(domain, points, all_times, predicate_formula)
        points = _drop_duplicates(points, axes)
        if user_points is not None or len(points) > target_count / 4 or (len(points) and is_whole_line):
            break
    if not len(points):
        subject = "no candidate point" if user_points is None else "none of the points given"
        region = "on the boundary" if quantity.form.uses_normal else "in the domain"
        condition = "" if predicate == 1 else " and satisfies the predicate `where`"
        raise InputError(f"{subject} is {region} ({domain}){condition}")
    ignored_coordinates = [name for axis, name in enumerate(domain.coordinates) if axis not in axes]
    return CandidatePoints(domain, points, ignored_coordinates, logger_times)


def compute_min_separation(unit_points: Floats, sensor_count: int) -> float:
    """Return the minimum distance between sensors: a third of the spacing of twice as many, spread uniformly.

    Minimising the variances alone would cluster the sensors at a few points, where they could not reveal model error.
    """
    farthest_points = iterate_farthest_points(unit_points, np.full(len(unit_points), np.inf))
    distances = [distance for _, distance in itertools.islice(farthest_points, max(2 * sensor_count, 10))]
    uniform_spacing = min(distance for distance in distances if distance > 0)
    return min(uniform_spacing, 1.0) / 3


def _evaluate_predicate(predicate: Formula, domain: Domain, points: Floats) -> Mask:
    return predicate.evaluate_columns(bind_coordinates(domain.coordinates, points), (len(points),))[:, 0] > 0


def _drop_duplicates(points: Floats, axes: list[int]) -> Floats:
    """Keep, in order, the first of the points that agree along `axes`."""
    if not axes:
        return points[:1]
    _, first_indices = np.unique(points[:, axes], axis=0, return_index=True)
    return points[np.sort(first_indices)]


def _generate_points(
    domain: Domain,
    axes: list[int],
    target_count: int,
    fixed_values: Mapping[str, list[float]],
    user_points: Floats | None,
    logger_times: Floats | None,
) -> Floats:
    """Return the candidates before filtering, with shape (points, dimension)."""
    if user_points is not None and user_points.shape[1] == domain.dimension and logger_times is None:
        return user_points
    grid_axes = _build_grid_axes(domain, axes, target_count, fixed_values)
    if user_points is None:
        locations = _build_spatial_points(domain.space, [grid_axes[axis] for axis in domain.space_axes])
    else:
        locations = user_points
    if TIME not in domain.coordinates:
        return locations
    if locations.shape[1] == domain.dimension:
        locations = locations[:, domain.space_axes]
    if logger_times is not None:
        return _build_space_time_points(domain, locations, logger_times[:1])
    time_axis = domain.coordinates.index(TIME)
    times = grid_axes[time_axis]
    is_in_range = (times > domain.lower[time_axis]) & (times <= domain.upper[time_axis])
    return _build_space_time_points(domain, locations, times[is_in_range])


def _build_grid_axes(
    domain: Domain, axes: list[int], target_count: int, fixed_values: Mapping[str, list[float]]
) -> list[Floats]:
    """Return the grid coordinates along every axis, for about `target_count` points over `axes`."""
    odd_count = 1 + 2 * round(target_count ** (1 / max(len(axes), 1)) / 2)
    point_count = min(odd_count, _MAX_AXIS_POINT_COUNT * max(1, target_count // 4000))
    grid_axes = []
    for axis, name in enumerate(domain.coordinates):
        unit_coordinates = np.linspace(0, 1, point_count if axis in axes else _IGNORED_AXIS_POINT_COUNT)
        coordinates = _round_grid_axis(map_unit_coordinates(domain, axis, unit_coordinates))
        grid_axes.append(np.union1d(coordinates, fixed_values.get(name, [])))
    return grid_axes


def _build_spatial_points(space: Domain, grid_axes: Sequence[Floats]) -> Floats:
    """Return the grid points in `space`, and points on its outline and holes, which the grid does not sample."""
    grid = build_tensor_points(grid_axes)
    # The upper end of a periodic range duplicates its lower end.
    is_periodic_copy = np.logical_and(space.periodic, grid == space.upper).any(axis=1)
    grid = grid[space.contains(grid) & ~is_periodic_copy]
    if not space.shapes:
        return grid
    cell_count = math.prod(len(coordinates) - 1 for coordinates in grid_axes)
    samples = space.sample_boundary(space.build_cells(cell_count)).points
    samples = np.column_stack([_round_on_boundary(column, space, axis) for axis, column in enumerate(samples.T)])
    return np.vstack([grid, samples[space.contains(samples)]])


def _round_grid_axis(coordinates: Floats) -> Floats:
    """Round the interior coordinates to the decimals that their spacing needs, so that sensors are easy to position."""
    log_resolutions = np.log10(np.gradient(coordinates) / 3)
    decimal_counts = -np.floor(log_resolutions).astype(int)
    # Adding 0.0 removes negative zeros.
    interior = [
        round(value, decimal_count) + 0.0
        for value, decimal_count in zip(coordinates[1:-1].tolist(), decimal_counts[1:-1].tolist(), strict=True)
    ]
    return np.r_[coordinates[0], interior, coordinates[-1]]


def _round_on_boundary(coordinates: Floats, domain: Domain, axis: int) -> Floats:
    """Round `coordinates` along `axis` to enough decimals that the points remain on the boundary."""
    lower = domain.lower[axis]
    upper = domain.upper[axis]
    scale = min(lower, upper - lower) if domain.logarithmic[axis] else upper - lower
    decimal_count = 6 - math.floor(math.log10(scale))
    rounded = np.clip(coordinates.round(decimal_count), lower, upper)
    is_at_ends = [np.abs(coordinates - end) <= domain.tolerance[axis] for end in (lower, upper)]
    return np.select(is_at_ends, [lower, upper], rounded) + 0.0


def _find_fixed_values(predicate: Expr) -> dict[str, list[float]]:
    """Return, by coordinate, the constants in equalities such as `x = 0.37`, which must be added to the grid."""
    fixed_values: dict[str, list[float]] = {}
    for equality in predicate.atoms(Equal):
        symbol, value = sorted(equality.args, key=lambda side: bool(side.is_Number))
        if not (isinstance(symbol, sympy.Symbol) and value.is_Number):
            raise InputError("where: `=` must compare a coordinate with a constant; for a curve, give its points")
        fixed_values.setdefault(symbol.name, []).append(float(value))
    return fixed_values


def _build_space_time_points(domain: Domain, locations: Floats, times: Floats) -> Floats:
    """Return every location at every time, with time varying fastest."""
    rows = np.repeat(locations, len(times), axis=0)
    return np.insert(rows, domain.coordinates.index(TIME), np.tile(times, len(locations)), axis=1)


def _build_logger_times(domain: Domain, interval: float) -> Floats:
    if TIME not in domain.coordinates:
        raise InputError("every: this is the sampling interval of a logger, and the problem has no time; remove it")
    start, stop = domain.ranges[TIME]
    duration = stop - start
    interval_count = duration / interval * (1 + 1e-9) if interval > 0 else 0
    if not 1 <= interval_count < _MAX_LOGGER_TIME_COUNT + 1:
        raise InputError(
            f"every: time runs from {start:g} to {stop:g}, and a logger makes 1 to {_MAX_LOGGER_TIME_COUNT:,} "
            f"measurements, so this must lie between {duration / _MAX_LOGGER_TIME_COUNT:g} and {duration:g}, "
            f"not {interval:g}"
        )
    times = [float(f"{start + interval * step:.14g}") for step in range(1, int(interval_count) + 1)]
    return np.minimum(times, stop)


def _filter_loggers(domain: Domain, points: Floats, times: Floats, predicate: Formula) -> tuple[Floats, Floats]:
    """Return the loggers and the times that satisfy `predicate`. All loggers must have the same times."""
    locations = points[:, domain.space_axes]
    selected_chunks = []
    time_masks: set[bytes] = set()
    for rows in split_into_slices(len(locations), _MAX_CHUNK_ROWS // len(times)):
        chunk = locations[rows]
        is_allowed = _evaluate_predicate(predicate, domain, _build_space_time_points(domain, chunk, times))
        is_allowed = is_allowed.reshape(len(chunk), len(times))
        selected_chunks.append(chunk[is_allowed.any(axis=1)])
        time_masks |= {mask.tobytes() for mask in is_allowed if mask.any()}
    if len(time_masks) > 1:
        raise InputError(
            "where: all loggers measure at the same times, so write separate conditions on location and on time, "
            "joined by `and`"
        )
    if time_masks:
        times = times[np.frombuffer(time_masks.pop(), dtype=bool)]
    return _build_space_time_points(domain, np.vstack(selected_chunks), times[:1]), times
