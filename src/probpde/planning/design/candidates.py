"""One sensor type at all its candidate points, as a data block that the forward model can evaluate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from probpde.errors import InputError
from probpde.model.formulas.evaluation import Formula
from probpde.model.observations.data_blocks import DataBlock
from probpde.model.observations.observations import Observation
from probpde.model.observations.quantities import InvalidPointError
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Mask, Values
from probpde.planning.design.candidate_points import CandidatePoints, build_candidate_points, compute_min_separation
from probpde.planning.design.request import DesignRequest, SensorType, get_column_symbol

# The target numbers of candidates, over all sensor types.
_POINT_CANDIDATE_COUNT = 2000
_LOGGER_CANDIDATE_COUNT = 300
# For each sensor type.
_MIN_CANDIDATE_COUNT = 150
_MIN_CANDIDATES_PER_SENSOR = 8
# A logger's response is evaluated at a subset of its times, and interpolated between them.
_MIN_EVALUATION_TIME_COUNT = 40
_MAX_EVALUATION_TIME_COUNT = 200
_TARGET_ROW_COUNT = 20_000
_MAX_CLEARANCE = 0.02


@dataclass(frozen=True)
class CandidateSet:
    sensor_type: SensorType
    experiment: str | None
    candidate_points: CandidatePoints
    min_separation: float
    """Between sensors, in unit coordinates."""
    existing_points: Floats
    """Where the same quantity has been measured already."""

    @property
    def observe(self) -> str:
        return self.sensor_type.observe

    @property
    def clearance(self) -> float:
        """The minimum distance from a point source and from an existing measurement, in unit coordinates."""
        return min(_MAX_CLEARANCE, self.min_separation / 2)

    @cached_property
    def evaluation_times(self) -> Floats | None:
        """The logger times at which the solution is evaluated. They are denser at the start."""
        times = self.candidate_points.logger_times
        if times is None:
            return None
        max_count = np.clip(
            _TARGET_ROW_COUNT // len(self.candidate_points), _MIN_EVALUATION_TIME_COUNT, _MAX_EVALUATION_TIME_COUNT
        )
        count = min(int(max_count), len(times))
        steps = np.arange(count)
        skipped_counts = (len(times) - count) * (steps / max(count - 1, 1)) ** 2
        return times[steps + skipped_counts.round().astype(int)]

    @cached_property
    def data_block(self) -> DataBlock:
        """All candidates' measurements, with zeros as their values."""
        points = self.candidate_points.expand_in_time(self.candidate_points.points, self.evaluation_times)
        observation = _build_observation(self.sensor_type, self.candidate_points, points)
        return DataBlock("new sensors", observation, np.zeros(observation.row_count), self.sensor_type.noise, 0)


def build_candidate_set(
    problem: InverseProblem,
    sensor_type: SensorType,
    request: DesignRequest,
    reference_values: Values,
    *,
    type_count: int,
) -> CandidateSet:
    """Return the candidates for `sensor_type`.

    Args:
        problem: Has the existing measurements.
        sensor_type: What is measured.
        request: Gives the number of sensors, any candidate points and any logger interval.
        reference_values: The parameter values for locations that depend on parameters.
        type_count: The number of sensor types, among which the candidates are divided.
    """
    experiment = problem.experiments[sensor_type.experiment_index]
    system = problem.systems[experiment.system_index]
    target_count = max(_MIN_CANDIDATE_COUNT, _MIN_CANDIDATES_PER_SENSOR * request.sensor_count)
    if not sensor_type.quantity.has_integrals:
        total_count = _LOGGER_CANDIDATE_COUNT if request.every else _POINT_CANDIDATE_COUNT
        target_count = max(target_count, total_count // type_count)
    candidate_points = build_candidate_points(
        system.domain,
        sensor_type.quantity,
        target_count,
        predicate=sensor_type.location_predicate,
        user_points=request.points,
        logger_interval=request.every,
    )
    is_valid = _is_measurable(sensor_type, candidate_points, candidate_points.points, reference_values)
    candidate_points = candidate_points.select_rows(is_valid)
    if not len(candidate_points):
        raise InputError(f"observe: {sensor_type.observe} needs values outside the domain at every candidate point")

    existing_blocks = [
        block.observation.compute_points(reference_values)
        for block in problem.data_blocks
        if block.observation.experiment == sensor_type.experiment_index
        and block.observation.text == sensor_type.observe
    ]
    existing_points = np.vstack([np.empty((0, system.domain.dimension)), *existing_blocks])
    min_separation = compute_min_separation(
        candidate_points.to_unit_coordinates(candidate_points.points), request.sensor_count
    )
    candidates = CandidateSet(sensor_type, experiment.name or None, candidate_points, min_separation, existing_points)

    fixed_sources = [source for source in system.point_sources if source.location_names.isdisjoint(problem.priors)]
    is_singular = candidate_points.is_near_source(fixed_sources, reference_values, candidates.clearance)
    if is_singular.all():
        raise InputError("every candidate point is on a point source, where the solution is infinite")
    return replace(candidates, candidate_points=candidate_points.select_rows(~is_singular))


def compute_scaled_positions(candidate_sets: Sequence[CandidateSet], request: DesignRequest) -> Floats:
    """Return all candidates' positions for `optimise_layout`, with shape (candidates, dimension + 1).

    They are in units of the minimum separation, and NaN for excluded candidates. The last column separates the sensor
    types, so sensors of different types may have the same location.
    """
    parts = []
    for index, candidates in enumerate(candidate_sets):
        unit_points = candidates.candidate_points.to_unit_coordinates(candidates.candidate_points.points)
        if len(candidates.existing_points) and request.points is None:
            distances, _ = cKDTree(candidates.candidate_points.to_unit_coordinates(candidates.existing_points)).query(
                unit_points
            )
            is_occupied = distances < candidates.clearance
            # Where the existing measurements are dense, new sensors must be allowed among them.
            if np.sum(~is_occupied) >= max(len(unit_points) / 2, 3 * request.sensor_count):
                unit_points[is_occupied] = np.nan
        type_column = np.full(len(unit_points), 2 * index)
        parts.append(np.column_stack([unit_points / candidates.min_separation, type_column]))
    return np.vstack(parts)


def split_by_candidate_set[Scalar: np.generic](
    array: NDArray[Scalar], candidate_sets: Sequence[CandidateSet]
) -> list[NDArray[Scalar]]:
    """Split an array over all candidates into one for each set."""
    ends = np.cumsum([len(candidates.candidate_points) for candidates in candidate_sets])
    return np.split(array, ends[:-1])


def _build_observation(sensor_type: SensorType, candidate_points: CandidatePoints, points: Floats) -> Observation:
    symbols = [get_column_symbol(name) for name in candidate_points.domain.coordinates]
    columns = {symbol.name: column for symbol, column in zip(symbols, points.T, strict=True)}
    return Observation(
        sensor_type.observe, sensor_type.quantity, Formula(*symbols), columns, len(points), sensor_type.experiment_index
    )


def _is_measurable(sensor_type: SensorType, candidate_points: CandidatePoints, points: Floats, values: Values) -> Mask:
    """Return at which `points` the quantity stays in the domain, which u(x=x + 0.1) − u, for example, may not."""
    times = candidate_points.logger_times
    end_times = None if times is None else times[[0, -1]]
    measurement_points = candidate_points.expand_in_time(points, end_times)
    try:
        observation = _build_observation(sensor_type, candidate_points, measurement_points)
        observation.evaluate(values, lambda functionals: np.ones(len(functionals)))
    except InvalidPointError:
        if len(points) == 1:
            return np.zeros(1, dtype=bool)
        halves = np.array_split(points, 2)
        return np.concatenate([_is_measurable(sensor_type, candidate_points, half, values) for half in halves])
    return np.ones(len(points), dtype=bool)
