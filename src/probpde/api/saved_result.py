"""A result, read back from its directory."""

import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from probpde.api.functions import UnknownFunction
from probpde.api.planning import build_coverage_table
from probpde.api.posterior import build_independent_table, build_quantity_table, convert_for_arviz, plot_draws
from probpde.api.problem import PathLike, Problem, load
from probpde.api.results import Result, emit_warnings
from probpde.errors import InputError, ResultWarning, WarningCode
from probpde.io.inputs.archive import ARCHIVE
from probpde.io.outputs import netcdf
from probpde.io.outputs.directory import SUMMARY
from probpde.io.outputs.manifest import FUNCTION_TABLE, POSTERIOR, REPORT
from probpde.io.outputs.ownership import write_result
from probpde.io.outputs.provenance import Origin, ProblemSource
from probpde.io.outputs.snapshot import read_snapshot, reject_corruption
from probpde.io.outputs.stored_functions import rebuild_function_draws
from probpde.numerics.arrays import Floats, Indices
from probpde.report import notebook, text

if TYPE_CHECKING:
    import pandas as pd


class SavedResult(Result):
    """A stored result. All its files are read at once, so later changes to the directory have no effect.

    Nothing is recomputed, and nothing in the directory is executed.
    """

    def __init__(self, output_directory: PathLike) -> None:
        self.output_directory = Path(output_directory)
        self._snapshot = read_snapshot(self.output_directory)
        self.contents: dict[str, Any] = self._snapshot.summary
        """The contents of `summary.json`."""
        self.command: str = self.contents["command"]
        """The command that wrote the result: "infer", "solve", "calibrate" or "design"."""
        directory = self.output_directory.resolve()
        observed = self._snapshot.groups.get("observed_data")
        paths = tuple(directory / name for name in self._snapshot.files)
        self._source = ProblemSource(
            path=directory / ARCHIVE,
            title=self.contents["title"],
            input_paths=paths,
            has_functions="functions" in self.contents,
            measurements=[observed.get_values("readings")] if observed else [],
        )
        with reject_corruption(self.output_directory / SUMMARY):
            self.warnings = [
                ResultWarning(WarningCode(item["code"]), item["message"]) for item in self.contents["warnings"]
            ]
            if self.verified != self.contents["verified"]:
                raise ValueError("`verified` contradicts the warnings")
            # The text uses every part of the summary, so a missing key raises here.
            self._text = self._format_text()

    @cached_property
    def problem(self) -> Problem:
        """The problem of the result, with the measurements that it had at the time."""
        self._require_file(ARCHIVE)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, ARCHIVE)
            path.write_bytes(self._snapshot.files[ARCHIVE])
            try:
                problem = load(path)
            except InputError as error:
                raise InputError(str(error).replace(str(path), str(self.output_directory / ARCHIVE))) from None
        problem._source = self._source
        return problem

    @property
    def draws(self) -> dict[str, Floats]:
        self._require_file(POSTERIOR)
        return self._snapshot.draws

    @cached_property
    def functions(self) -> dict[str, UnknownFunction]:
        """The posterior of each unknown function."""
        self._require_file(POSTERIOR)
        functions = {}
        for name in self.contents.get("functions", {}):
            problem = self.problem._inverse_problem
            with reject_corruption(self.output_directory / POSTERIOR, self.output_directory / FUNCTION_TABLE):
                draws = rebuild_function_draws(self._snapshot, name, problem.functions[name])
            functions[name] = UnknownFunction(draws, Origin(self.command, self._source))
        return functions

    @property
    def log_evidence(self) -> float:
        return float(self._get_posterior_group().attributes["log_evidence"])

    @property
    def log_evidence_error(self) -> float:
        return float(self._get_posterior_group().attributes["log_evidence_error"])

    @property
    def branch_probabilities(self) -> list[float]:
        """For each solution of the equations, the probability that it is the one measured."""
        self._require_file(POSTERIOR)
        return [branch["probability"] for branch in self.contents["branches"]]

    @property
    def branch(self) -> Indices:
        """For each draw, the index of its solution."""
        if len(self.branch_probabilities) > 1:
            return self._snapshot.groups["sample_stats"].get_values("branch")[0]
        return np.zeros(self.contents["sampler"]["draws"], dtype=int)

    @property
    def error_model(self) -> list[dict[str, Any]]:
        """As for `Posterior`. It is empty for a result that was stored without one."""
        return list(self.contents.get("error_model", []))

    @property
    def independent_fit(self) -> pd.DataFrame | None:
        return build_independent_table(self.contents)

    def summary(self) -> pd.DataFrame:
        """Return the same table as `summary()` of the original result."""
        if self.command == "calibrate":
            return build_coverage_table(self.contents)
        return build_quantity_table(self.contents)

    def to_arviz(self) -> Any:
        self._require_file(POSTERIOR)
        return convert_for_arviz(netcdf.to_data_tree(self._snapshot.groups).copy(deep=True))

    def table(self) -> pd.DataFrame:
        """Return `solution.csv`, `functions.csv`, `estimates.csv` or `sensors.csv`."""
        if self._snapshot.table is None:
            raise self._build_missing_file_error("CSV file")
        return self._snapshot.table.copy()

    def plot(self) -> Any:
        """Draw the posterior, or any unknown functions, in a new Matplotlib figure, and return its axes."""
        if self.command != "infer":
            raise InputError(
                f"only a posterior can be plotted again; open {self.output_directory / REPORT} for this result"
            )
        if "specimens" in self.contents:
            from probpde.api.specimens import plot_specimens

            return plot_specimens(self.problem._inverse_problem, self.contents, self.draws)
        return plot_draws(self.problem._inverse_problem, self.draws, self.functions)

    def save(self, output_directory: PathLike) -> None:
        """Write a copy of the result."""
        origin = Origin(self.command, self._source)
        write_result(Path(output_directory), origin, self.contents, self._snapshot.files)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str | None:
        """Return None where a notebook should show the plain text."""
        return notebook.render_result(self.contents) if self.command in ("infer", "solve") else None

    @property
    def _groups(self) -> Mapping[str, netcdf.Group]:
        return self._snapshot.groups

    def _format_text(self) -> str:
        if self.command == "infer":
            return text.format_posterior(self.contents)
        if self.command == "solve":
            return text.format_solution(self.contents)
        from probpde.report import calibration, design

        if self.command == "calibrate":
            return calibration.format_calibration(self.contents)
        return design.format_design(self.contents)

    def _get_posterior_group(self) -> netcdf.Group:
        self._require_file(POSTERIOR)
        return self._snapshot.groups["posterior"]

    def _require_file(self, name: str) -> None:
        if name not in self._snapshot.files:
            raise self._build_missing_file_error(name)

    def _build_missing_file_error(self, name: str) -> InputError:
        return InputError(
            f"the result in {self.output_directory} has no {name}; it has {', '.join(self.contents['files'])}"
        )


def load_result(output_directory: PathLike) -> SavedResult:
    """Read the result that a command or `save` wrote. A missing or damaged file raises `InputError`."""
    result = SavedResult(output_directory)
    emit_warnings(result)
    return result
