"""Partitions of the measurements: into series along a coordinate, and by experiment, data block or sensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probpde.inference.density.noise_covariance import get_block_slices
from probpde.model.observations.data_blocks import DataBlock
from probpde.model.observations.noise import compute_line_ids, find_predecessors, has_series
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices

_MIN_SERIES_LENGTH = 5
_MAX_GROUP_COUNT = 40


@dataclass(frozen=True)
class Grouping:
    group_type: str
    """One of "experiment", "block", "sensor" and "profile"."""
    rows_by_group: Mapping[str, Indices]


class _Series(NamedTuple):
    block: DataBlock
    location: str
    """The coordinates that are constant along the series, such as "x = 0.2". It may be empty."""
    rows: Indices


def get_measurement_rows(problem: InverseProblem, block_indices: Sequence[int]) -> Indices:
    """Return the indices of those data blocks' measurements among all measurements."""
    row_slices = get_block_slices(problem)
    return np.concatenate([np.arange(row_slices[index].start, row_slices[index].stop) for index in block_indices])


def compute_measurement_points(problem: InverseProblem, block_indices: Sequence[int]) -> Floats:
    """Return the locations of those data blocks' measurements, with shape (measurements, dimension)."""
    return np.vstack([problem.data_blocks[index].compute_reference_points(problem.priors) for index in block_indices])


def find_predecessors_by_axis(problem: InverseProblem, block_indices: Sequence[int]) -> dict[int, Indices]:
    """Return each measurement's predecessor, for each axis along which those data blocks contain a series.

    The indices count the measurements of those blocks only. The first of a series is its own predecessor.
    """
    block_points = [compute_measurement_points(problem, [index]) for index in block_indices]
    offsets = np.cumsum([0, *map(len, block_points)])[:-1]
    predecessors_by_axis = {}
    for axis in range(problem.domain.dimension):
        if any(has_series(points, axis) for points in block_points):
            parts = [
                offset + find_predecessors(points, axis) for offset, points in zip(offsets, block_points, strict=True)
            ]
            predecessors_by_axis[axis] = np.concatenate(parts)
    return predecessors_by_axis


def list_groupings(problem: InverseProblem) -> list[Grouping]:
    """Return the distinct groupings that have at least two groups, from the coarsest to the finest."""
    rows_by_block = [get_measurement_rows(problem, [index]) for index in range(len(problem.data_blocks))]
    candidates = [_group_by_experiment(problem, rows_by_block)]
    if series_grouping := _group_by_series(problem, rows_by_block):
        candidates.append(series_grouping)
    block_names = map(_format_block_name, problem.data_blocks)
    candidates.append(Grouping("block", dict(zip(block_names, rows_by_block, strict=True))))

    distinct_groupings: dict[tuple[bytes, ...], Grouping] = {}
    for grouping in candidates:
        if 1 < len(grouping.rows_by_group) <= _MAX_GROUP_COUNT:
            partition = sorted(rows.tobytes() for rows in grouping.rows_by_group.values())
            distinct_groupings.setdefault(tuple(partition), grouping)
    return sorted(distinct_groupings.values(), key=lambda grouping: len(grouping.rows_by_group))


def _format_block_name(block: DataBlock) -> str:
    return f"data[{block.index + 1}]"


def _group_by_experiment(problem: InverseProblem, rows_by_block: Sequence[Indices]) -> Grouping:
    block_experiments = [block.observation.experiment for block in problem.data_blocks]
    row_experiments = np.repeat(block_experiments, [len(rows) for rows in rows_by_block])
    rows_by_experiment = {
        problem.experiments[index].name: np.flatnonzero(row_experiments == index)
        for index in np.unique(row_experiments).tolist()
    }
    return Grouping("experiment", rows_by_experiment)


def _group_by_series(problem: InverseProblem, rows_by_block: Sequence[Indices]) -> Grouping | None:
    """Group by time series, or else by profile along the first spatial axis that has long enough series."""
    space_axes = problem.domain.space_axes
    for axis in sorted(range(len(problem.domain.coordinates)), key=lambda axis: axis in space_axes):
        all_series: list[_Series] = []
        for block, rows in zip(problem.data_blocks, rows_by_block, strict=True):
            all_series += _find_series(problem, block, rows, axis)
        locations = [series.location for series in all_series]
        if len(all_series) < 2 or not any(locations):
            continue
        are_locations_unique = all(locations) and len(set(locations)) == len(locations)
        rows_by_group = {}
        for block, location, rows in all_series:
            name = location if are_locations_unique else f"{_format_block_name(block)} {location}".strip()
            rows_by_group[name] = rows
        return Grouping("profile" if axis in space_axes else "sensor", rows_by_group)
    return None


def _find_series(problem: InverseProblem, block: DataBlock, rows: Indices, axis: int) -> list[_Series]:
    """Return the series along `axis` in `block`, whose measurements have the indices `rows`."""
    coordinates = problem.domain.coordinates
    points = block.compute_reference_points(problem.priors)
    line_ids = compute_line_ids(points, axis)
    long_line_ids = np.flatnonzero(np.bincount(line_ids) >= _MIN_SERIES_LENGTH)
    all_series = []
    # One series more than the limit is enough for the grouping to be rejected.
    for line_id in long_line_ids[: _MAX_GROUP_COUNT + 1]:
        is_on_line = line_ids == line_id
        if not np.ptp(points[is_on_line, axis]):
            continue
        location = ", ".join(
            f"{name} = {value:.6g}"
            for name, value in zip(coordinates, points[is_on_line][0], strict=True)
            if name != coordinates[axis] and name in block.observation.quantity.names
        )
        all_series.append(_Series(block, location, rows[is_on_line]))
    return all_series
