"""`posterior.nc` and `estimates.csv` for a fit of specimens, and for the independent fits of groups."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from probpde.io.outputs.csv_tables import format_rows
from probpde.io.outputs.manifest import FORMAT, Summary
from probpde.io.outputs.netcdf import Group, Variables, get_variable_names
from probpde.io.outputs.specimen_summary import get_local_estimates, get_shared_estimates, split_local_draws
from probpde.io.outputs.variable_names import make_unique
from probpde.model.priors.hierarchy import transform_normals
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices

if TYPE_CHECKING:
    from probpde.inference.specimens.result import SpecimenResult

_DRAW_DIMENSIONS = ("chain", "draw")
_STATISTICS = ("mean", "sd", "q2.5", "q50", "q97.5", "ess", "solver_share")
# The prior's draws are as many as the posterior's, unless the specimens would then have more entries than this.
_MAX_PRIOR_ENTRIES = 1_000_000
_MIN_PRIOR_DRAW_COUNT = 100


def build_specimen_groups(
    problem: InverseProblem, summary: Summary, draws: Mapping[str, Floats], result: SpecimenResult | None
) -> dict[str, Group]:
    """Return the groups of `posterior.nc`.

    Args:
        problem: The problem with all the measurements.
        summary: The contents of `summary.json`.
        draws: Each has shape (draws,) or (draws, specimens).
        result: None for independent fits, which store only their posteriors and the measurements.
    """
    attributes = {
        "inference_library": "probpde",
        "inference_library_version": version("probpde"),
        "format": FORMAT,
        "verified": int(summary["verified"]),
        **{key: np.nan if summary[key] is None else summary[key] for key in ("log_evidence", "log_evidence_error")},
    }
    measurements = np.concatenate([block.values for block in problem.data_blocks])
    readings: Variables = {"reading": (("reading",), np.arange(len(measurements)))}
    # Experiments that the user declared keep a variable each, as in an ordinary fit.
    is_flat = bool(problem.specimens and problem.specimens.are_experiments)
    groups = {
        "posterior": Group(_index_by_draw(summary, draws, is_flat=is_flat), attributes),
        "observed_data": Group(readings | {"readings": (("reading",), measurements)}),
    }
    columns = _list_measurement_columns(problem, result)
    groups["constant_data"] = Group(readings | {name: (("reading",), column) for name, column in columns.items()})
    if result is None:
        return groups

    def index_by_both(values: Any) -> Group:
        coordinates = _label_draws(result.measurement_draws.draw_indices) | readings
        return Group(coordinates | {"readings": ((*_DRAW_DIMENSIONS, "reading"), values[None])})

    return groups | {
        "posterior_predictive": index_by_both(result.measurement_draws.simulated),
        "prior": Group(_index_by_draw(summary, _draw_prior(result), is_flat=is_flat)),
        "log_likelihood": index_by_both(result.measurement_draws.log_likelihoods.astype(np.float32)),
    }


def read_specimen_draws(summary: Summary, posterior: Group) -> dict[str, Floats] | None:
    """Return the draws of each entry of `summary`, or None if each has a variable of its own."""
    variable_names, dimension = _name_variables(summary)
    if dimension not in posterior.variables:
        return None
    return split_local_draws(summary, {name: posterior.get_values(key)[0] for name, key in variable_names.items()})


def build_estimate_columns(summary: Summary) -> dict[str, list[Any]]:
    """Return the columns of `estimates.csv`, which has a row for each specimen. None stands for a missing estimate."""
    specimens = summary["specimens"]
    columns: dict[str, list[Any]] = {}
    if fits := specimens.get("fits"):
        columns["status"] = [fit["status"] for fit in fits]
        columns["warnings"] = [" ".join(dict.fromkeys(item["code"] for item in fit["warnings"])) for fit in fits]
        components = [[name for block in fit["error_model"] or () for name in block["components"]] for fit in fits]
        columns["error_model"] = [" ".join(dict.fromkeys(names)) for names in components]
        columns["log_evidence"] = [fit["log_evidence"] for fit in fits]
    for name, estimates in get_local_estimates(summary).items():
        for statistic in _STATISTICS:
            columns[f"{name}_{statistic}"] = [estimate and estimate[statistic] for estimate in estimates]
    (label_header,) = make_unique([specimens["column"]], list(columns))
    return {label_header: list(specimens["labels"]), **columns}


def format_estimate_table(summary: Summary) -> str:
    columns = build_estimate_columns(summary)
    return format_rows([list(map(_escape_text, row)) for row in [columns, *zip(*columns.values(), strict=True)]])


def _escape_text(cell: object) -> object:
    """A spreadsheet would evaluate a label such as `=1+1`, but not after an apostrophe. A number such as -5 is safe."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell
    return cell if cell[1:].replace(".", "", 1).isdecimal() and cell[0] == "-" else f"'{cell}"


def _name_variables(summary: Summary) -> tuple[dict[str, str], str]:
    """Return the variable of each quantity, and the name of the dimension of specimens."""
    specimens = summary["specimens"]
    variable_names = get_variable_names([*get_shared_estimates(summary), *specimens["names"]], ())
    column = specimens["column"] if specimens["column"].isidentifier() else "specimen"
    return variable_names, make_unique([column], [*variable_names.values(), *_DRAW_DIMENSIONS])[0]


def _label_draws(indices: Indices) -> Variables:
    return {"chain": (("chain",), np.zeros(1, dtype=int)), "draw": (("draw",), indices)}


def _index_by_draw(summary: Summary, draws: Mapping[str, Floats], *, is_flat: bool) -> Variables:
    variables = _label_draws(np.arange(len(next(iter(draws.values())))))
    labels = summary["specimens"]["labels"]
    variable_names, dimension = _name_variables(summary)
    if is_flat:
        draws = {
            name if array.ndim == 1 else f"{name}[{label}]": column
            for name, array in draws.items()
            for label, column in zip(labels, np.atleast_2d(array.T), strict=False)
        }
        variable_names = get_variable_names(draws, ())
    else:
        variables[dimension] = ((dimension,), np.array(labels, dtype=object))
    for name, array in draws.items():
        variables[variable_names[name]] = ((*_DRAW_DIMENSIONS, dimension)[: array.ndim + 1], array[None])
    return variables


def _draw_prior(result: SpecimenResult) -> dict[str, Floats]:
    problem = result.problem
    specimens = problem.specimens
    assert specimens is not None
    settings = problem.sampler_settings
    count = min(settings.draws, max(_MAX_PRIOR_ENTRIES // len(specimens), _MIN_PRIOR_DRAW_COUNT))
    generator = np.random.default_rng(settings.seed)
    priors = {name: problem.priors[name] for name in result.parameters}
    z = {name: generator.standard_normal((count, len(specimens) if specimens.is_local(name) else 1)) for name in priors}
    values = transform_normals(priors, z, specimens.covariates)
    return {name: array if specimens.is_local(name) else array[:, 0] for name, array in values.items()}


def _list_measurement_columns(problem: InverseProblem, result: SpecimenResult | None) -> dict[str, Any]:
    """Return each measurement's data block from 1, any censoring, and for a joint fit its specimen and point."""
    blocks = problem.data_blocks
    columns: dict[str, Any] = {
        "block": np.repeat([block.index + 1 for block in blocks], [len(block.values) for block in blocks]),
    }
    if problem.censoring.any():
        columns["censored"] = problem.censoring.astype(np.int8)
    if result is None or problem.specimens is None:
        return columns
    columns["specimen"] = np.concatenate(problem.specimens.row_specimens)
    names = make_unique(problem.domain.coordinates, ["reading", *columns, *_DRAW_DIMENSIONS])
    return columns | dict(zip(names, result.compute_points().T, strict=True))
