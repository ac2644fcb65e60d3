"""The draws of an unknown function, rebuilt from `posterior.nc` and `functions.csv`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from probpde.inference.function_draws import AbstractFunctionDraws
from probpde.io.outputs.csv_tables import get_table_axes
from probpde.io.outputs.netcdf import get_function_group_name, get_variable_names
from probpde.io.outputs.snapshot import Snapshot
from probpde.model.geometry.cells import build_tensor_points
from probpde.model.priors.gaussian_fields import SPLINE_DEGREE, GaussianField
from probpde.numerics.arrays import Floats

if TYPE_CHECKING:
    import pandas as pd

type Interpolant = Callable[[Floats], Floats]


@dataclass(frozen=True)
class _InterpolatedDraws(AbstractFunctionDraws):
    prior: GaussianField
    interpolant: Interpolant
    """From points to an array of shape (points, draws)."""

    def evaluate_draws(self, points: Floats) -> Floats:
        return self.interpolant(points).T


@dataclass(frozen=True)
class _RescaledDraws(AbstractFunctionDraws):
    """Draws from a coarse grid, shifted and scaled at each point to the mean and sd from a finer one."""

    prior: GaussianField
    coarse: AbstractFunctionDraws
    mean_and_sd: Interpolant

    def compute_moments(self, points: Floats) -> tuple[Floats, Floats]:
        mean, sd = self.mean_and_sd(points).T
        return mean, np.maximum(sd, 0)

    def evaluate_draws(self, points: Floats) -> Floats:
        draws = self.coarse.evaluate_draws(points)
        mean, sd = self.compute_moments(points)
        return mean + sd * (draws - draws.mean(axis=0)) / draws.std(axis=0, ddof=1)


def rebuild_function_draws(snapshot: Snapshot, name: str, prior: GaussianField) -> AbstractFunctionDraws:
    function_names = list(snapshot.summary["functions"])
    variable_name = get_variable_names(snapshot.draws, function_names)[name]
    # A function is the spline through its values on its own grid, so those values give it exactly.
    group = snapshot.groups.get(get_function_group_name(variable_name))
    if group is not None:
        dimensions, deviations = group.variables["deviation"]
        axes = [group.get_values(dimension) for dimension in dimensions[1:]]
        values = group.get_values("mean") + deviations
        return _InterpolatedDraws(prior, _build_spline(axes, np.moveaxis(values, 0, -1)))
    # The first release stored the draws only on a coarse grid.
    posterior = snapshot.groups["posterior"]
    dimensions, values = posterior.variables[variable_name]
    axes = [posterior.get_values(dimension) for dimension in dimensions[2:]]
    coarse = _InterpolatedDraws(prior, _build_spline(axes, np.moveaxis(values[0], 0, -1)))
    assert snapshot.table is not None
    rows = snapshot.table[snapshot.table.iloc[:, 0] == name]
    return _RescaledDraws(prior, coarse, _interpolate_table(rows, coarse))


def _interpolate_table(rows: pd.DataFrame, coarse: AbstractFunctionDraws) -> Interpolant:
    """Interpolate the mean and sd of `functions.csv`. It has no rows outside the domain, where `coarse` fills in."""
    axes = get_table_axes(coarse.prior)
    indices = []
    for coordinate, axis in zip(coarse.prior.coordinates, axes, strict=True):
        offsets = rows[coordinate].to_numpy() - axis[0]
        spacing = axis[1] - axis[0]
        indices.append(np.rint(offsets / spacing).astype(int))
    mean_and_sd = np.full((*map(len, axes), 2), np.nan)
    mean_and_sd[*indices] = rows.iloc[:, -2:].to_numpy()
    is_missing = np.isnan(mean_and_sd[..., 0])
    if is_missing.any():
        missing_points = build_tensor_points(axes)[is_missing.ravel()]
        mean_and_sd[is_missing] = np.transpose(coarse.compute_moments(missing_points))
    return _build_spline(axes, mean_and_sd)


def _build_spline(axes: Sequence[Floats], values: Floats) -> Interpolant:
    """Return the tensor-product spline through `values`, of shape (*grid, quantities)."""
    from scipy.interpolate import NdBSpline, make_interp_spline

    knots = []
    for index, axis in enumerate(axes):
        spline = make_interp_spline(axis, values, SPLINE_DEGREE, axis=index)
        values = np.moveaxis(spline.c, 0, index)
        knots.append(spline.t)
    return NdBSpline(tuple(knots), values, SPLINE_DEGREE)
