"""The ways to divide measurements into sensors, each with its rows in the order along which it may drift."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from probpde.inference.diagnostics.grouping import compute_measurement_points
from probpde.model.observations.noise import compute_line_ids
from probpde.model.observations.row_ids import combine_ranks, compute_row_ids
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices

# At least half of the rows must be in series of this length for those to count as sensors.
_MIN_SERIES_LENGTH = 3
# In a shorter series, drift cannot be told from white noise or from a misfit of the parameters.
_MIN_DRIFT_LENGTH = 8
# If the spacing's upper quartile is this many times its lower quartile, drift by row is a second hypothesis.
_MAX_EVEN_SPACING_RATIO = 2.0


@dataclass(frozen=True)
class Layout:
    group_type: str
    """What one group is: "sensor", "profile" or "block"."""
    order: Indices
    """The permutation that sorts the rows by experiment, then by group, and then along each group."""
    starts: Indices
    """The first sorted row of each group."""
    experiment_starts: Indices
    """The first group of each experiment."""
    distances: Floats | None = None
    """Each sorted row's distance from its predecessor in units of `spacing`, and inf for the first of a group.

    None if the groups cannot drift.
    """
    axis: int | None = None
    """The coordinate that orders each group, or None for the order of the rows."""
    spacing: float | None = None
    """The median distance between successive rows along `axis`, or None if `distances` count rows."""

    @cached_property
    def row_counts(self) -> Indices:
        return np.diff(self.starts, append=len(self.order))

    @cached_property
    def group_indices(self) -> Indices:
        """The group of each sorted row."""
        return np.repeat(np.arange(len(self.starts)), self.row_counts)

    @property
    def has_nested_groups(self) -> bool:
        """Whether there are several experiments, of which some have several groups."""
        return 1 < len(self.experiment_starts) < len(self.starts)


def list_layouts(problem: InverseProblem, block_indices: Sequence[int]) -> list[Layout]:
    """Return the layouts of those data blocks' measurements. The first is the likeliest division into sensors."""
    blocks = [problem.data_blocks[index] for index in block_indices]
    row_counts = [len(block.values) for block in blocks]
    experiments = np.repeat([block.observation.experiment for block in blocks], row_counts)
    block_ids = combine_ranks(np.column_stack([experiments, np.repeat(np.arange(len(blocks)), row_counts)]))
    points = compute_measurement_points(problem, block_indices)
    row_numbers = np.arange(len(points), dtype=float)
    space_axes = problem.domain.space_axes

    layouts: list[Layout] = []
    for axis in sorted(range(points.shape[1]), key=lambda axis: axis in space_axes):
        if np.ptp(points[:, axis]):
            group_ids = combine_ranks(np.column_stack([block_ids, compute_line_ids(points, axis)]))
            group_type = "profile" if axis in space_axes else "sensor"
            layouts += _iterate_series_layouts(group_type, group_ids, experiments, points[:, axis], axis)
    if not problem.time:
        # Repeated measurements of a steady state.
        point_ids = compute_row_ids([block_ids, *points.T], len(points))
        if point_ids.max() >= len(blocks):
            layouts[:0] = _iterate_series_layouts("sensor", point_ids, experiments, row_numbers, None)
    return layouts or [_sort_rows("block", block_ids, experiments, row_numbers)]


def _sort_rows(group_type: str, group_ids: Indices, experiments: Indices, positions: Floats) -> Layout:
    order = np.lexsort((positions, group_ids))
    starts = np.flatnonzero(np.diff(group_ids[order], prepend=-1))
    experiment_starts = np.flatnonzero(np.diff(experiments[order[starts]], prepend=-1))
    return Layout(group_type, order, starts, experiment_starts)


def _iterate_series_layouts(
    group_type: str, group_ids: Indices, experiments: Indices, positions: Floats, axis: int | None
) -> Iterator[Layout]:
    """Yield the layouts of series along `positions`, or none if the groups are not series."""
    series_length = np.median(np.bincount(group_ids)[group_ids])
    if series_length < _MIN_SERIES_LENGTH:
        return
    layout = _sort_rows(group_type, group_ids, experiments, positions)
    distances = np.diff(positions[layout.order], prepend=0)
    distances[layout.starts] = np.inf
    steps = distances[(distances > 0) & np.isfinite(distances)]
    if not len(steps):
        return
    if series_length < _MIN_DRIFT_LENGTH:
        yield layout
        return
    lower_quartile, spacing, upper_quartile = np.quantile(steps, [0.25, 0.5, 0.75])
    if axis is not None:
        yield replace(layout, distances=distances / spacing, axis=axis, spacing=float(spacing))
    if axis is None or upper_quartile > _MAX_EVEN_SPACING_RATIO * lower_quartile:
        yield replace(layout, distances=np.where(np.isinf(distances), np.inf, 1.0), axis=axis)
