"""Problem files, and the tables that they name."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from probpde.errors import InputError, prefix_errors, truncate_text
from probpde.io.inputs.archive import Archive, Inputs, open_archive
from probpde.io.inputs.shapes import read_shape
from probpde.io.inputs.toml import read_toml
from probpde.io.tables.matrices import read_matrix
from probpde.io.tables.reader import ColumnRequest, Table, open_table
from probpde.model.building.input_readers import InputReader, get_data_key
from probpde.model.building.regrouping import expand_specimens, reject_groups
from probpde.model.building.templates import build_grouped_problem, list_equation_variables
from probpde.model.geometry.domain import Domain
from probpde.model.geometry.shapes import AbstractShape
from probpde.model.observations.row_selection import RowRequest, Selection
from probpde.model.observations.row_selector import select_rows
from probpde.model.problem import InverseProblem
from probpde.model.schema import DataSpec, parse_spec
from probpde.numerics.arrays import Floats
from probpde.planning.design.request import MeasurementPlan


def load_problem(path: Path, by: str | None = None) -> tuple[InverseProblem, Inputs]:
    """Read a problem file, or the `inputs.zip` of a result. `by` replaces the key of that name."""
    overrides = {} if by is None else {"by": by}
    if path.suffix != ".zip":
        content = read_toml(path)
        with prefix_errors(str(path)):
            return parse_problem(content | overrides, path.parent)
    with open_archive(path) as archive, prefix_errors(str(path)):
        return parse_problem(archive.content | overrides, archive.directory, archive)


def parse_problem(
    content: Mapping[str, Any], base_directory: Path, archive: Archive | None = None
) -> tuple[InverseProblem, Inputs]:
    """Validate the keys of a problem, and read the files that they name.

    Args:
        content: The keys, as in a problem file.
        base_directory: The directory to which the paths in `content` are relative.
        archive: The archive that holds the tables, if the problem comes from one.

    Returns:
        The problem, and the inputs that it used.
    """
    problem, recording = build_grouped_problem(parse_spec(content), _InputReader(base_directory, archive))
    return problem, Inputs(problem, recording, base_directory)


def regroup_problem(inputs: Inputs, by: str) -> tuple[InverseProblem, Inputs]:
    """Return the problem of `inputs` with the key `by`, which needs a further column of its tables."""
    if not isinstance(by, str):
        raise InputError(f"by: the name of a data column is needed, not {truncate_text(repr(by))}")
    spec = inputs.spec.model_copy(update={"by": by})
    selections = [inputs.recording.selections[get_data_key(index)] for index in range(len(spec.data))]
    reader: InputReader = inputs.recording
    if not all(by in selection.labels for selection in selections):
        if any(selection.is_archived for selection in selections):
            raise InputError(f"by: a stored result has only the columns that it used, and not {by}; load the TOML file")
        reader = _InputReader(inputs.directory, None)
    problem, recording = build_grouped_problem(spec, reader)
    return problem, Inputs(problem, recording, inputs.directory)


def expand_for_design(problem: InverseProblem, inputs: Inputs) -> InverseProblem:
    """Return `problem` with an experiment for each specimen, since a design needs an ordinary problem."""
    reject_groups(problem, "`design`")
    return expand_specimens(problem, inputs.recording, "`design`")


@dataclass(frozen=True)
class _InputReader(InputReader):
    """Reads files for the package `model`, which opens none itself."""

    base_directory: Path
    archive: Archive | None

    def select_rows(self, request: RowRequest) -> Selection:
        if self.archive and not self.archive.is_legacy:
            return self.archive.read_selection(request)
        return self._read_selection(request)

    def has_column(self, key_path: str, spec: DataSpec, name: str) -> bool:
        if self.archive:
            return self.archive.has_column(key_path, name)
        request = ColumnRequest([name], {key: item.column for key, item in spec.columns.items() if key == name}, ())
        try:
            open_table(spec.file, request, base_directory=self.base_directory, sheet=spec.sheet, decimal=spec.decimal)
        except InputError:
            return False
        return True

    def _read_selection(self, request: RowRequest) -> Selection:
        spec = request.spec
        is_archived = self.archive is not None
        column_request = ColumnRequest(
            request.column_names,
            {name: column.column for name, column in spec.columns.items()},
            request.declared_names,
            dates={name: column for name, column in spec.columns.items() if column.since},
            missing_texts=[code for code in spec.missing or () if isinstance(code, str)],
            legacy=is_archived,
        )
        source = self.archive.get_legacy_source(spec) if self.archive else spec.file
        table = open_table(
            source, column_request, base_directory=self.base_directory, sheet=spec.sheet, decimal=spec.decimal
        )
        return select_rows(table, request, is_archived=is_archived)

    def read_points(self, source: object, domain: Domain) -> Floats:
        return read_points(source, domain, self.base_directory)

    def read_matrix(self, spec: DataSpec) -> Floats:
        return read_matrix(spec.covariance, self.base_directory, spec.decimal)

    def read_shape(self, source: str) -> AbstractShape:
        return read_shape(self.base_directory / source)


def read_points(source: Any, domain: Domain, base_directory: Path = Path()) -> Floats:
    """Return points of shape (n, domain.dimension), or raise `InputError` unless all lie in the domain.

    Args:
        source: An array, or a file, mapping or DataFrame with the coordinates as columns.
        domain: The domain, which gives the order of the coordinates.
        base_directory: The directory to which a path is relative.
    """
    table = None
    if _is_table(source):
        table = _open_point_table(source, domain, base_directory, has_keys=False)
        points = np.column_stack([table.read_numbers(name, np.arange(len(table))) for name in domain.coordinates])
    else:
        points = _to_point_array(source, domain)
    if not len(points):
        raise InputError("there are no points; give at least one")
    is_incomplete = np.isnan(points).any(axis=1)
    is_invalid = ~domain.contains(domain.wrap_points(points)) | is_incomplete
    if is_invalid.any():
        row = int(np.argmax(is_invalid))
        location = f"point {row + 1}" if table is None else table.locate_row(row)
        cause = "a coordinate is missing" if is_incomplete[row] else domain.describe_outside_point(points[row])
        raise InputError(f"{location}: {cause}")
    return points


def read_candidates(source: Any, domain: Domain) -> Floats:
    """Return the candidate points of a design. If `source` has no times, they have only the spatial coordinates."""
    return read_points(source, domain if _has_all_coordinates(source, domain) else domain.space)


def _is_table(source: Any) -> bool:
    return isinstance(source, str | Path | Mapping) or hasattr(source, "columns")


def _open_point_table(source: Any, domain: Domain, base_directory: Path, *, has_keys: bool) -> Table:
    column_request = ColumnRequest(domain.coordinates, {}, domain.coordinates, has_keys=has_keys)
    return open_table(
        str(source) if isinstance(source, Path) else source, column_request, base_directory=base_directory
    )


def _to_point_array(source: Any, domain: Domain) -> Floats:
    message = f"points are needed as an array of shape (n, {domain.dimension}), in the order of [domain]"
    try:
        points = np.array(source, dtype=float)
    except TypeError, ValueError:
        raise InputError(message) from None
    if points.ndim < 2 and (domain.dimension == 1 or points.size == domain.dimension):
        points = points.reshape(-1, domain.dimension)
    if points.ndim != 2 or points.shape[1] != domain.dimension:
        raise InputError(f"{message}, not {points.shape}")
    return points


def _has_all_coordinates(source: Any, domain: Domain) -> bool:
    if _is_table(source):
        try:
            _open_point_table(source, domain, Path(), has_keys=True)
        except InputError:
            return False
        return True
    try:
        return np.shape(source)[1:] == (domain.dimension,)
    except ValueError:
        return False


def load_plan(path: Path) -> tuple[MeasurementPlan, Inputs]:
    """Read the problem file of a design.

    A `[[data]]` block whose file does not exist describes planned measurements, and is not among the inputs.
    """
    content = read_toml(path)
    with prefix_errors(str(path)):
        spec = parse_spec(content)
        planned_blocks = {}
        used_names = list_equation_variables(spec)
        for number, block in enumerate(spec.data, start=1):
            if isinstance(block.file, str) and not os.path.lexists(path.parent / block.file):
                # The report names these files, and must not disclose the user's directories.
                planned_blocks[number] = block.model_copy(update={"file": Path(block.file).name})
            else:
                used_names.update(re.findall(r"\w+", f"{block.observe} {block.noise} {[*block.at.values()]}"))
        # A per-sensor parameter that no existing block uses has no sensor labels yet, so it is read as one parameter.
        per_sensor_priors = {
            name: parameter.prior
            for name, parameter in spec.parameters.items()
            if parameter.per and name not in used_names
        }
        raw_blocks = content.get("data", [])
        if not isinstance(raw_blocks, list):
            raw_blocks = [raw_blocks]
        content["data"] = [block for number, block in enumerate(raw_blocks, start=1) if number not in planned_blocks]
        content["parameters"] = content.get("parameters", {}) | per_sensor_priors
        problem, inputs = parse_problem(content, path.parent)
        problem = expand_for_design(problem, inputs)
        return MeasurementPlan(problem, planned_blocks, frozenset(per_sensor_priors)), inputs
