"""Parameters of the measurement noise: unknown standard deviations and AR(1) autocorrelation."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import sympy

from probpde.errors import InputError, prefix_errors, suggest_name
from probpde.model.formulas.evaluation import Formula
from probpde.model.observations.data_blocks import Correlation, DataBlock
from probpde.model.observations.row_ids import combine_ranks
from probpde.model.priors.distributions import AbstractPrior, LogUniform, Uniform
from probpde.model.schema import AlongSpec, ProblemSpec
from probpde.numerics.arrays import Floats, Indices

type Priors = dict[str, AbstractPrior]
type CorrelatedGroup = tuple[tuple[int, ...], int]
"""The indices of some data blocks, and the axis along which their noise is autocorrelated."""

# Coordinates that differ by less than this fraction of their range differ only by rounding.
_COORDINATE_TOLERANCE = 1e-9
# The bounds of the log-uniform prior of an unknown noise sd, relative to the sd of the measurements.
_MIN_RELATIVE_NOISE = 1e-6
_MAX_RELATIVE_NOISE = 10


def compute_line_ids(points: Floats, axis: int) -> Indices:
    """Return an identifier for each of `points`, equal for points that differ only along `axis`."""
    ranks = _rank_coordinates(points)
    return combine_ranks(np.delete(ranks, axis, axis=1))


def find_predecessors(points: Floats, axis: int) -> Indices:
    """Return the index of each measurement's predecessor along `axis`, or its own index at the start of a series.

    Measurements at one point in adjacent rows are successive. If later rows return to a point, they belong to
    another run, and so to another series.

    >>> find_predecessors(np.array([[2.0], [1.0], [3.0], [3.0], [1.0], [2.0]]), 0)
    array([1, 1, 0, 2, 4, 4])

    Args:
        points: The measurement points in file order, of shape (measurements, dimension).
        axis: The coordinate that orders each series.
    """
    ranks = _rank_coordinates(points)
    run_ids = _count_earlier_visits(combine_ranks(ranks))
    other_ranks = np.delete(ranks, axis, axis=1)
    series_ids = combine_ranks(np.column_stack([other_ranks, run_ids]))
    indices = np.arange(len(points))
    order = np.lexsort((indices, ranks[:, axis], series_ids))
    has_predecessor = np.diff(series_ids[order]) == 0
    indices[order[1:][has_predecessor]] = order[:-1][has_predecessor]
    return indices


def has_series(points: Floats, axis: int) -> bool:
    """Return whether any two successive measurements differ along `axis`."""
    previous_points = points[find_predecessors(points, axis)]
    return bool(np.any(previous_points[:, axis] != points[:, axis]))


def _count_earlier_visits(point_ids: Indices) -> Indices:
    """Return, for each row, the number of earlier runs of adjacent rows at the same point."""
    order = np.argsort(point_ids, kind="stable")
    is_new_point = np.diff(point_ids[order], prepend=-1) > 0
    is_revisit = ~is_new_point & (np.diff(order, prepend=0) > 1)
    revisit_counts = np.cumsum(is_revisit)
    counts_at_first_visit = np.maximum.accumulate(np.where(is_new_point, revisit_counts, 0))
    visit_counts = np.empty(len(point_ids), dtype=int)
    visit_counts[order] = revisit_counts - counts_at_first_visit
    return visit_counts


def _rank_coordinates(points: Floats) -> Indices:
    """Return the rank of each coordinate among the distinct values of its axis, in the shape of `points`."""
    ranks = np.empty(points.shape, dtype=int)
    for axis, coordinates in enumerate(points.T):
        order = np.argsort(coordinates)
        is_distinct = np.diff(coordinates[order]) > _COORDINATE_TOLERANCE * np.ptp(coordinates)
        ranks[order, axis] = np.r_[0, np.cumsum(is_distinct)]
    return ranks


def group_by_quantity(
    data_blocks: Sequence[DataBlock], is_selected: Callable[[DataBlock], bool] = lambda _: True
) -> list[tuple[int, ...]]:
    """Return the indices of the selected blocks, grouped by the quantity that they observe."""
    groups: dict[sympy.Expr, list[int]] = {}
    # Experiments' definitions may give one text several expressions. The first one represents them all.
    expressions: dict[str, sympy.Expr] = {}
    for index, block in enumerate(data_blocks):
        if is_selected(block):
            expression = expressions.setdefault(block.observation.text, block.observation.quantity.form.expression)
            groups.setdefault(expression, []).append(index)
    return list(map(tuple, groups.values()))


def add_noise_parameters(data_blocks: Sequence[DataBlock], declared_priors: Priors) -> tuple[list[DataBlock], Priors]:
    """Give the blocks without a `noise` an unknown standard deviation, one for each observed quantity.

    Returns:
        The updated blocks, and the priors of only the new parameters.
    """
    groups = group_by_quantity(data_blocks, lambda block: block.noise is None)
    updated_blocks = list(data_blocks)
    priors: Priors = {}
    measurement_count = sum(len(block.values) for block in data_blocks)
    for indices in groups:
        with prefix_errors(f"data[{indices[0] + 1}].noise"):
            if measurement_count <= len(declared_priors):
                raise InputError(
                    f"the noise can be estimated only if the measurements ({measurement_count}) outnumber the "
                    f"parameters ({len(declared_priors)}); give its standard deviation, as in noise = 0.1"
                )
            measurements = np.concatenate([data_blocks[index].values for index in indices])
            if np.ptp(measurements) == 0:
                raise InputError(
                    "the measurements do not vary, so their noise cannot be estimated; give it, as in noise = 0.1"
                )
        name = "noise"
        if len(groups) > 1 or name in declared_priors:
            name = f"noise[{data_blocks[indices[0]].observation.text}]"
        sd = float(measurements.std())
        priors[name] = LogUniform(_MIN_RELATIVE_NOISE * sd, _MAX_RELATIVE_NOISE * sd)
        for index in indices:
            updated_blocks[index] = replace(data_blocks[index], noise=Formula(sympy.Symbol(name)))
    return updated_blocks, priors


def add_specified_correlations(
    data_blocks: Sequence[DataBlock], spec: ProblemSpec, priors: Priors
) -> tuple[list[DataBlock], Priors]:
    """Apply `add_correlation_parameters` to the blocks that specify `correlation = { along = ... }`."""
    coordinates = list(spec.domain)
    axes: dict[int, int] = {}
    for block in data_blocks:
        correlation = spec.data[block.index].correlation
        if not isinstance(correlation, AlongSpec):
            continue
        with prefix_errors(f"data[{block.index + 1}].correlation"):
            name = correlation.along
            if name not in coordinates:
                raise InputError(f"'{name}' is not a coordinate; {suggest_name(name, coordinates)}")
            axes[block.index] = coordinates.index(name)
            if not has_series(block.compute_reference_points(priors), axes[block.index]):
                raise InputError(
                    f"no two measurements differ in {name} alone, so there is no series along it; "
                    'name another coordinate, or set correlation = "none"'
                )

    def group_blocks_along(axis: int) -> list[tuple[int, ...]]:
        return group_by_quantity(data_blocks, lambda block: axes.get(block.index) == axis)

    groups = [(indices, axis) for axis in sorted(set(axes.values())) for indices in group_blocks_along(axis)]
    return add_correlation_parameters(data_blocks, groups, priors, spec.predict)


def add_correlation_parameters(
    data_blocks: Sequence[DataBlock],
    groups: Sequence[CorrelatedGroup],
    priors: Mapping[str, AbstractPrior],
    reserved_names: Collection[str],
) -> tuple[list[DataBlock], Priors]:
    """Give each of `groups` an unknown AR(1) coefficient, whose name is not among `reserved_names`.

    Returns:
        The updated blocks, and `priors` followed by those of the new parameters.
    """
    updated_blocks = list(data_blocks)
    updated_priors = dict(priors)
    for indices, axis in groups:
        first_block = data_blocks[indices[0]]
        names = [f"correlation[{first_block.observation.text}]", f"correlation[data {first_block.index + 1}]"]
        if len(groups) == 1:
            names.insert(0, "correlation")
        name = next(name for name in names if name not in updated_priors and name not in reserved_names)
        updated_priors[name] = Uniform(0, 1)
        correlation = Correlation(axis, name)
        for index in indices:
            updated_blocks[index] = replace(data_blocks[index], correlation=correlation, may_be_correlated=False)
    return updated_blocks, updated_priors
