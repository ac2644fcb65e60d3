"""The CSV files of results: `solution.csv`, `functions.csv` and `sensors.csv`."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from probpde.io.outputs.variable_names import make_unique
from probpde.model.geometry.cells import build_tensor_points
from probpde.model.geometry.domain import Domain
from probpde.model.priors.gaussian_fields import GaussianField
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats
from probpde.numerics.functionals import Functionals
from probpde.solvers.protocols import AbstractField

if TYPE_CHECKING:
    from probpde.inference.function_draws import AbstractFunctionDraws
    from probpde.planning.design.result import DesignResult

# The nodes along each coordinate of a function in `functions.csv`, by the number of coordinates.
_TABLE_NODES_BY_DIMENSION = {1: 401, 2: 61, 3: 21}


def format_solution_table(problem: InverseProblem, branch_fields: Sequence[AbstractField], points: Floats) -> str:
    """Return `solution.csv`: a row for each branch and point, with the mean and sd of each field and scalar.

    Headers are validated names and cells are numbers, so a spreadsheet takes nothing for a formula.
    """
    coordinates = problem.domain.coordinates
    has_branch_column = len(branch_fields) > 1
    headers = [f"{name}_{statistic}" for name in problem.declared_variables for statistic in ("mean", "sd")]
    if has_branch_column:
        headers.append("branch")
    lines = [",".join([*coordinates, *make_unique(headers, coordinates)])]
    for branch_index, field in enumerate(branch_fields):
        columns = list(points.T)
        for field_index in range(len(problem.declared_variables)):
            functionals = Functionals.from_points(problem.domain.wrap_points(points), field_index)
            columns += [field.evaluate_mean(functionals), np.sqrt(field.evaluate_variance(functionals))]
        branch_cell = f",{branch_index}" if has_branch_column else ""
        lines += [",".join(map(repr, row)) + branch_cell for row in np.column_stack(columns).tolist()]
    return "\n".join([*lines, ""])


def format_function_table(functions: Mapping[str, AbstractFunctionDraws], domain: Domain) -> str:
    """Return `functions.csv`: a row for each function and grid point in the domain, with the posterior mean and sd.

    The cell is empty for a coordinate that the function does not depend on.
    """
    used_coordinates = {coordinate for draws in functions.values() for coordinate in draws.prior.coordinates}
    coordinates = [coordinate for coordinate in domain.coordinates if coordinate in used_coordinates]
    function_header, mean_header, sd_header = make_unique(["function", "mean", "sd"], coordinates)
    rows: list[Sequence[object]] = [[function_header, *coordinates, mean_header, sd_header]]
    for name, draws in functions.items():
        points = build_tensor_points(get_table_axes(draws.prior))
        points = points[draws.prior.is_within(points, domain)]
        means, sds = draws.compute_moments(points)
        for point, mean, sd in zip(points.tolist(), means.tolist(), sds.tolist(), strict=True):
            value_by_coordinate = dict(zip(draws.prior.coordinates, point, strict=True))
            rows.append([name, *map(value_by_coordinate.get, coordinates), mean, sd])
    return format_rows(rows)


def get_table_axes(prior: GaussianField) -> list[Floats]:
    """Return the grid of a function in `functions.csv`."""
    return prior.box.build_grid_coordinates(_TABLE_NODES_BY_DIMENSION[len(prior.coordinates)])


def build_sensor_columns(design: DesignResult) -> dict[str, list[float | str]]:
    """Return the columns of `sensors.csv`, which has a row for each planned measurement."""
    coordinates = design.problem.domain.coordinates
    sensors = design.sensors
    points: list[list[float]] = []
    labels: dict[str, list[float | str]] = {"sensor": [], "observe": [], "experiment": []}
    for number, sensor in enumerate(sensors, start=1):
        for point in sensor.measurement_points.tolist():
            points.append(point)
            labels["sensor"].append(number)
            labels["observe"].append(sensor.candidate_set.observe)
            labels["experiment"].append(sensor.candidate_set.experiment or "")
    if not any(labels["experiment"]):
        del labels["experiment"]
    columns: dict[str, list[float | str]] = {
        name: [point[axis] for point in points] for axis, name in enumerate(coordinates)
    }
    return columns | dict(zip(make_unique(list(labels), coordinates), labels.values(), strict=True))


def format_sensor_table(design: DesignResult) -> str:
    columns = build_sensor_columns(design)
    escaped_columns = [map(_escape_formula, column) for column in columns.values()]
    return format_rows([list(columns), *zip(*escaped_columns, strict=True)])


def _escape_formula(cell: float | str) -> float | str:
    """A spreadsheet would evaluate `-k*u_x`. In parentheses it is text there, and still the same formula here."""
    if not isinstance(cell, str):
        return cell
    line = " ".join(cell.split())
    return f"({line})" if line.startswith(("=", "+", "-", "@")) else line


def format_rows(rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()
