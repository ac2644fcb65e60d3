"""`posterior.nc`: the posterior as groups of named arrays in ArviZ's layout, as a netCDF file or an xarray tree.

The file is written without xarray, whose import takes as long as a small fit.
"""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from probpde.errors import is_verified
from probpde.io.outputs.manifest import FORMAT
from probpde.io.outputs.variable_names import make_unique
from probpde.model.geometry.cells import build_tensor_points
from probpde.model.priors.gaussian_fields import GaussianField
from probpde.numerics.arrays import Floats, Indices

if TYPE_CHECKING:
    import xarray as xr

    from probpde.inference.result import InferenceResult

_DRAW_DIMENSIONS = ("chain", "draw")
# The nodes along each coordinate of a function in the group `posterior`, by the number of coordinates.
_COARSE_NODES_BY_DIMENSION = {1: 101, 2: 21, 3: 8}

type Variables = dict[str, tuple[tuple[str, ...], NDArray[Any]]]
"""The dimensions and the values of each variable. A coordinate variable has the name of its only dimension."""


@dataclass(frozen=True)
class Group:
    variables: Variables
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def get_values(self, name: str) -> NDArray[Any]:
        _, values = self.variables[name]
        return values


def to_data_tree(groups: Mapping[str, Group]) -> xr.DataTree:
    import xarray as xr

    datasets = {name: xr.Dataset(group.variables, attrs=group.attributes) for name, group in groups.items()}
    return xr.DataTree.from_dict(datasets)


def encode_netcdf(groups: Mapping[str, Group]) -> bytes:
    import h5netcdf
    import h5py  # type: ignore[import-untyped]

    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        for group_name, group in groups.items():
            file_group = file.create_group(group_name)
            file_group.attrs.update(group.attributes)
            file_group.dimensions = {
                name: len(values) for name, (dimensions, values) in group.variables.items() if dimensions == (name,)
            }
            for name, (dimensions, values) in group.variables.items():
                dtype = h5py.string_dtype() if values.dtype == object else None
                file_group.create_variable(name, dimensions, dtype, data=values)
    return buffer.getvalue()


def parse_netcdf(content: bytes, group_names: Iterable[str] | None = None) -> dict[str, Group]:
    """The inverse of `encode_netcdf`, for the named groups or for all."""
    import h5netcdf

    groups = {}
    with h5netcdf.File(io.BytesIO(content), "r") as file:
        for name in group_names or file.groups:
            group = file.groups[name]
            variables = {
                key: (variable.dimensions, _decode_labels(variable[...])) for key, variable in group.variables.items()
            }
            groups[name] = Group(variables, dict(group.attrs))
    return groups


def _decode_labels(values: NDArray[Any]) -> NDArray[Any]:
    return np.array([label.decode() for label in values], dtype=object) if values.dtype == object else values


def get_variable_names(quantities: Iterable[str], functions: Iterable[str]) -> dict[str, str]:
    """Return the variable in the group `posterior` of each parameter, prediction and function.

    netCDF takes a slash for a group separator, and a name such as noise[q/k] contains one.
    """
    names = [*quantities, *functions]
    escaped_names = [name.replace("/", " over ") for name in names]
    return dict(zip(names, make_unique(escaped_names, _DRAW_DIMENSIONS), strict=True))


def get_function_group_name(variable_name: str) -> str:
    return f"function_{variable_name}"


def get_coarse_axes(prior: GaussianField) -> list[Floats]:
    """Return the grid on which the group `posterior` holds the draws of a function."""
    return prior.box.build_grid_coordinates(_COARSE_NODES_BY_DIMENSION[len(prior.coordinates)])


def build_posterior_groups(inference: InferenceResult) -> dict[str, Group]:
    """Return the groups of `posterior.nc`, by name."""
    problem = inference.problem
    draws = inference.parameters | inference.predictions
    measurements = inference.targets[0].likelihood.measurements
    draw_labels = _label_dimensions(
        _DRAW_DIMENSIONS, [np.zeros(1, dtype=int), np.arange(problem.sampler_settings.draws)]
    )
    measurement_labels = _label_dimensions(["reading"], [np.arange(len(measurements))])

    def index_by_draw(columns: Mapping[str, Any]) -> Variables:
        return draw_labels | {name: (_DRAW_DIMENSIONS, column[None]) for name, column in columns.items()}

    def index_by_measurement(columns: Mapping[str, Any]) -> Variables:
        return measurement_labels | {name: (("reading",), column) for name, column in columns.items()}

    def index_by_both(draw_indices: Indices, values: NDArray[Any]) -> Variables:
        readings = ((*_DRAW_DIMENSIONS, "reading"), values[None])
        return draw_labels | measurement_labels | {"draw": (("draw",), draw_indices), "readings": readings}

    variable_names = get_variable_names(draws, problem.functions)
    posterior = index_by_draw({variable_names[name]: column for name, column in draws.items()})
    posterior |= _build_function_variables(inference, variable_names)
    attributes = {
        "inference_library": "probpde",
        "inference_library_version": version("probpde"),
        "format": FORMAT,
        "verified": int(is_verified(inference.warnings)),
        "log_evidence": inference.log_evidence,
        "log_evidence_error": inference.log_evidence_error,
    }
    prior_draws = inference.draw_prior()
    groups = {
        "posterior": Group(posterior, attributes),
        "posterior_predictive": Group(index_by_both(*inference.draw_predictive())),
        "observed_data": Group(index_by_measurement({"readings": measurements})),
        "constant_data": Group(index_by_measurement(_list_measurement_points(inference))),
    }
    if prior_draws:
        groups["prior"] = Group(index_by_draw({variable_names[name]: column for name, column in prior_draws.items()}))
    if pointwise := inference.compute_pointwise_log_likelihood():
        draw_indices, log_densities = pointwise
        groups["log_likelihood"] = Group(index_by_both(draw_indices, log_densities.astype(np.float32)))
    sample_statistics: dict[str, Any] = (
        {"branch": inference.branch_indices} if len(inference.branch_probabilities) > 1 else {}
    )
    sample_statistics |= inference.solver_setting_draws
    if sample_statistics:
        groups["sample_stats"] = Group(index_by_draw(sample_statistics))
    return groups | _build_function_groups(inference, variable_names)


def _list_measurement_points(inference: InferenceResult) -> dict[str, NDArray[Any]]:
    """Return columns with the number of each measurement's data block, from 1, any censoring, and its coordinates."""
    data_blocks = inference.problem.data_blocks
    medians = inference.medians
    points = np.vstack([block.observation.compute_points(medians) for block in data_blocks])
    block_sizes = [len(block.values) for block in data_blocks]
    block_numbers = np.repeat([block.index + 1 for block in data_blocks], block_sizes)
    censoring = inference.problem.censoring
    censoring_column = {"censored": censoring.astype(np.int8)} if censoring.any() else {}
    names = make_unique(
        inference.problem.domain.coordinates, ["reading", "block", *censoring_column, *_DRAW_DIMENSIONS]
    )
    return {"block": block_numbers, **censoring_column, **dict(zip(names, points.T, strict=True))}


def _build_function_variables(inference: InferenceResult, variable_names: Mapping[str, str]) -> Variables:
    """Return each function's draws on a coarse grid, in single precision because there are millions of values."""
    variables: Variables = {}
    for name, draws in inference.functions.items():
        axes = get_coarse_axes(draws.prior)
        variable_name = variable_names[name]
        dimensions = make_unique(
            [f"{variable_name}_{coordinate}" for coordinate in draws.prior.coordinates],
            [*variable_names.values(), *variables],
        )
        values = draws.evaluate_draws(build_tensor_points(axes)).astype(np.float32)
        variables |= _label_dimensions(dimensions, axes)
        variables[variable_name] = ((*_DRAW_DIMENSIONS, *dimensions), values.reshape(1, -1, *map(len, axes)))
    return variables


def _build_function_groups(inference: InferenceResult, variable_names: Mapping[str, str]) -> dict[str, Group]:
    """Return each function's draws on the grid of its prior, which determine them everywhere.

    They are stored as deviations from their mean, so that single precision is enough whatever the offset.
    """
    groups = {}
    for name, draws in inference.functions.items():
        axes = draws.prior.grid_coordinates
        dimensions = make_unique(draws.prior.coordinates, [*_DRAW_DIMENSIONS, "mean", "deviation"])
        values = draws.evaluate_draws(build_tensor_points(axes)).reshape(-1, *map(len, axes))
        mean = values.mean(axis=0)
        values -= mean
        variables = _label_dimensions(["draw", *dimensions], [np.arange(len(values)), *axes])
        variables["mean"] = (tuple(dimensions), mean)
        variables["deviation"] = (("draw", *dimensions), values.astype(np.float32))
        groups[get_function_group_name(variable_names[name])] = Group(variables)
    return groups


def _label_dimensions(dimensions: Sequence[str], axes: Sequence[Any]) -> Variables:
    """Return a coordinate variable for each dimension."""
    return {dimension: ((dimension,), axis) for dimension, axis in zip(dimensions, axes, strict=True)}
