"""The posterior of many specimens, from one joint fit or from an independent fit of each."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from probpde.api.groups import fit_groups
from probpde.api.posterior import LogLikelihood, Posterior, plot_draws
from probpde.api.problem import PathLike
from probpde.errors import ResultWarning, WarningCode
from probpde.inference.specimens.driver import infer_specimens
from probpde.inference.specimens.result import SpecimenResult
from probpde.io.inputs.archive import ARCHIVE, Inputs
from probpde.io.outputs import netcdf
from probpde.io.outputs.manifest import ESTIMATE_TABLE, POSTERIOR, REPORT, Summary
from probpde.io.outputs.ownership import write_result
from probpde.io.outputs.provenance import Origin
from probpde.io.outputs.specimen_files import build_estimate_columns, build_specimen_groups, format_estimate_table
from probpde.io.outputs.specimen_summary import (
    collect_group_warnings,
    split_local_draws,
    summarise_groups,
    summarise_specimens,
)
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats
from probpde.parallel.progress import ProgressCallback

if TYPE_CHECKING:
    import pandas as pd


class SpecimenPosterior(Posterior):
    """A `Posterior` in which a specimen's own value of `h` is called `h[label]`."""

    def __init__(
        self,
        origin: Origin,
        inputs: Inputs,
        problem: InverseProblem,
        summary: Summary,
        draws: Mapping[str, Floats],
        result: SpecimenResult | None,
    ) -> None:
        """Each of `draws` has shape (draws,) or (draws, specimens). `result` is None for independent fits."""
        self._origin = origin
        self._inputs = inputs
        self._inverse_problem = problem
        self._summary = summary
        self._stacked_draws = draws
        self._result = result
        self.warnings = [ResultWarning(WarningCode(item["code"]), item["message"]) for item in summary["warnings"]]
        self.draws = split_local_draws(summary, draws)
        self.functions = {}
        self.branch_probabilities = [1.0]
        self.branch = np.zeros(problem.sampler_settings.draws, dtype=int)
        self.log_evidence, self.log_evidence_error = (
            np.nan if summary[key] is None else summary[key] for key in ("log_evidence", "log_evidence_error")
        )

    @classmethod
    def from_joint_fit(
        cls, origin: Origin, inputs: Inputs, template: InverseProblem, progress: ProgressCallback
    ) -> SpecimenPosterior:
        result = infer_specimens(template, progress)
        return cls(origin, inputs, result.problem, summarise_specimens(result), result.draws, result)

    @classmethod
    def from_independent_fits(
        cls, origin: Origin, inputs: Inputs, problem: InverseProblem, progress: ProgressCallback
    ) -> SpecimenPosterior:
        fits = fit_groups(problem, inputs.recording, progress)
        summary = summarise_groups(problem, fits, collect_group_warnings(str(problem.spec.by), fits))
        missing = np.full(problem.sampler_settings.draws, np.nan)
        names = summary["specimens"]["names"]
        draws = {name: np.column_stack([fit.draws.get(name, missing) for fit in fits.values()]) for name in names}
        for label, fit in fits.items():
            draws |= {f"{name}[{label}]": column for name, column in fit.draws.items() if name not in names}
        return cls(origin, inputs, problem, summary, draws, None)

    def table(self) -> pd.DataFrame:
        """Return the contents of `estimates.csv`: a row for each specimen."""
        import pandas as pd

        return pd.DataFrame(build_estimate_columns(self._summary))

    def plot(self) -> Any:
        """Draw each specimen's estimates in a new Matplotlib figure, and return its axes."""
        return plot_specimens(self._inverse_problem, self._summary, self.draws)

    def save(self, output_directory: PathLike) -> None:
        """Write the files of `probpde infer`."""
        from probpde.report.specimen_page import render_specimen_page

        contents: dict[str, str | bytes] = {
            POSTERIOR: netcdf.encode_netcdf(self._groups),
            REPORT: render_specimen_page(self._inverse_problem, self._summary, self._result),
            ARCHIVE: self._inputs.encode_archive(),
            ESTIMATE_TABLE: format_estimate_table(self._summary),
        }
        write_result(Path(output_directory), self._origin, self._summary, contents)

    def _create_likelihood(self) -> LogLikelihood:
        assert self._result is not None
        return LogLikelihood(self._result)

    @property
    def _groups(self) -> Mapping[str, netcdf.Group]:
        return build_specimen_groups(self._inverse_problem, self._summary, self._stacked_draws, self._result)


def plot_specimens(problem: InverseProblem, summary: Summary, draws: Mapping[str, Floats]) -> Any:
    """Draw each specimen's estimates, or the shared ones if the specimens differ only in their covariates."""
    from probpde.report import figures, specimen_page

    if summary["specimens"]["names"]:
        return specimen_page.plot_specimen_estimates(figures.create_pyplot_figure, summary)
    return plot_draws(problem, draws, {})
