"""`infer` and `likelihood`, and the objects that they return."""

import importlib.metadata
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from probpde.api.execution import RunOptions, start_run
from probpde.api.functions import UnknownFunction
from probpde.api.problem import PathLike, Problem
from probpde.api.results import Result, finalise_result
from probpde.errors import InputError
from probpde.inference import driver
from probpde.inference.result import InferenceResult
from probpde.inference.specimens.routing import choose_formulation
from probpde.io.inputs.archive import ARCHIVE, Inputs
from probpde.io.outputs import netcdf
from probpde.io.outputs.csv_tables import format_function_table
from probpde.io.outputs.manifest import FUNCTION_TABLE, POSTERIOR, REPORT, Summary
from probpde.io.outputs.ownership import write_result
from probpde.io.outputs.provenance import Origin
from probpde.io.outputs.summary import get_quantities, summarise_posterior
from probpde.model.building.regrouping import reject_groups
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Values
from probpde.parallel.progress import ProgressCallback, ignore_progress
from probpde.report import notebook, text

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from probpde.inference.specimens.result import SpecimenResult


class Posterior(Result):
    """Posterior draws of the parameters and the predictions."""

    def __init__(self, origin: Origin, inputs: Inputs, inference: InferenceResult) -> None:
        self._origin = origin
        self._inputs = inputs
        self._inverse_problem = inference.problem
        self._inference = inference
        self.warnings = inference.warnings
        self.draws: Mapping[str, Floats] = inference.parameters | inference.predictions
        self.functions = {name: UnknownFunction(draws, origin) for name, draws in inference.functions.items()}
        """The posterior of each unknown function."""
        self.branch_probabilities = list(inference.branch_probabilities)
        """For each solution of the equations, the posterior probability that it is the one measured."""
        self.branch = inference.branch_indices
        """For each draw, the index of its solution."""
        self.log_evidence = inference.log_evidence
        """log p(measurements), for comparing models of the same measurements."""
        self.log_evidence_error = inference.log_evidence_error

    @property
    def error_model(self) -> list[dict[str, Any]]:
        """For each data block, the `components` of its errors and the `down_weighted` rows, as in `summary.json`."""
        return list(self._summary.get("error_model", []))

    @property
    def independent_fit(self) -> pd.DataFrame | None:
        """`summary()` of the fit that assumes independent Gaussian noise and exact tables, or None if this one does."""
        return build_independent_table(self._summary)

    def summary(self) -> pd.DataFrame:
        """Return a row for each parameter and prediction: mean, sd, quantiles, effective draws and solver share."""
        return build_quantity_table(self._summary)

    def to_arviz(self) -> Any:
        """Return the contents of `posterior.nc`: a DataTree, or InferenceData if an ArviZ before 1.0 is installed."""
        return convert_for_arviz(netcdf.to_data_tree(self._groups))

    def plot(self) -> Any:
        """Draw the posterior, or any unknown functions, in a new Matplotlib figure, and return its axes."""
        return plot_draws(self._inverse_problem, self.draws, self.functions)

    def save(self, output_directory: PathLike) -> None:
        """Write the files of `probpde infer`."""
        from probpde.report import page

        contents: dict[str, str | bytes] = {
            POSTERIOR: netcdf.encode_netcdf(self._groups),
            REPORT: page.render_posterior_page(self._inference, self._summary),
            ARCHIVE: self._inputs.encode_archive(),
        }
        if self._inference.functions:
            contents[FUNCTION_TABLE] = format_function_table(self._inference.functions, self._inverse_problem.domain)
        write_result(Path(output_directory), self._origin, self._summary, contents)

    def __repr__(self) -> str:
        return text.format_posterior(self._summary)

    def _repr_html_(self) -> str:
        return notebook.render_result(self._summary)

    def _create_likelihood(self) -> LogLikelihood:
        return LogLikelihood(self._inference)

    @property
    def _groups(self) -> Mapping[str, netcdf.Group]:
        return netcdf.build_posterior_groups(self._inference)

    @cached_property
    def _summary(self) -> Summary:
        return summarise_posterior(self._inference)


def plot_draws(problem: InverseProblem, draws: Mapping[str, Floats], functions: Mapping[str, UnknownFunction]) -> Any:
    """Draw the unknown functions if there are any, or else the marginal posteriors, and return the axes."""
    from probpde.report import figures, maps, plots

    if not functions:
        # A template's local parameters and covariates have no draws under their own names.
        priors = {name: prior for name, prior in problem.priors.items() if name in draws}
        return plots.plot_posterior(figures.create_pyplot_figure, replace(problem, priors=priors), draws)
    medians = {name: float(np.median(draws[name])) for name in problem.priors}
    function_draws = {name: function._draws for name, function in functions.items()}
    return maps.plot_functions(figures.create_pyplot_figure, problem, function_draws, medians)


def build_quantity_table(summary: Summary) -> pd.DataFrame:
    """Return a row for each parameter and prediction of `summary`."""
    import pandas as pd

    return pd.DataFrame(get_quantities(summary)).T


def build_independent_table(summary: Summary) -> pd.DataFrame | None:
    return build_quantity_table(summary["independent_fit"]) if "independent_fit" in summary else None


def convert_for_arviz(tree: xr.DataTree) -> Any:
    if importlib.util.find_spec("arviz") and importlib.metadata.version("arviz").startswith("0."):
        return importlib.import_module("arviz").from_datatree(tree)
    return tree


class LogLikelihood:
    """log p(measurements | parameters), as a picklable function of a mapping or of a vector in the order of `names`.

    It is −inf outside the support of the priors, and where the equations have no solution. Where they have several,
    the likelihood is averaged over them. A solve that fails raises `SolveError`.
    """

    def __init__(self, inference: InferenceResult | SpecimenResult) -> None:
        self._function = inference.likelihood
        self._inverse_problem = inference.problem
        self.names = tuple(inference.problem.reported_priors)

    def __call__(self, parameters: Values | Sequence[float] | Floats) -> float:
        if not isinstance(parameters, Mapping):
            if np.size(parameters) != len(self.names):
                raise InputError(
                    f"a value is needed for each of {', '.join(self.names)}, but the vector has size "
                    f"{np.size(parameters)}"
                )
            parameters = dict(zip(self.names, np.ravel(parameters).tolist(), strict=True))
        values = self._inverse_problem.validate_values(parameters, required_names=self.names)
        for name, prior in self._inverse_problem.reported_priors.items():
            if not prior.support[0] <= values[name] <= prior.support[1]:
                return -np.inf
        return self._function(values)


def infer(
    problem: Problem,
    *,
    by: str | None = None,
    workers: int | None = None,
    client: Any = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    strict: bool = True,
    progress: ProgressCallback | None = None,
) -> Posterior:
    """Sample the posterior of the parameters, with the solver's error in the likelihood.

    `workers`, `client`, `checkpoint` and `resume` do not change the result.

    Args:
        problem: A problem with measurements.
        by: A data column whose groups are fitted independently. It replaces the problem's key of that name.
        workers: The maximum number of local cores, by default all. They are used only where that is faster.
        client: A `dask.distributed.Client`, or the address of its scheduler, to use instead of local cores.
        checkpoint: The directory in which a long run records its solves.
        resume: Whether to reuse the solves that are recorded in `checkpoint`.
        strict: Whether a result that fails its checks raises `UnresolvedError`. Otherwise its `verified` is false.
        progress: Called with a line of text at each stage.
    """
    progress = progress or ignore_progress
    if by is not None:
        problem = problem._with_groups(by)
    origin = Origin("infer", problem._source)
    with start_run(origin, problem._inputs, RunOptions(workers, client, checkpoint, resume), progress):
        return finalise_result(_fit_problem(origin, problem, progress), strict=strict)


def likelihood(problem: Problem, *, workers: int | None = None, strict: bool = True) -> LogLikelihood:
    """Return the log likelihood, for another sampler. Its solver is refined and verified where the posterior lies."""
    origin = Origin("infer", problem._source)
    with start_run(origin, problem._inputs, RunOptions(workers), ignore_progress):
        reject_groups(problem._inverse_problem, "`likelihood`")
        posterior = _fit_problem(origin, problem, ignore_progress, with_residual_tests=False)
        return finalise_result(posterior, strict=strict)._create_likelihood()


def _fit_problem(
    origin: Origin, problem: Problem, progress: ProgressCallback, *, with_residual_tests: bool = True
) -> Posterior:
    inputs = problem._inputs
    inverse_problem = problem._inverse_problem
    if not inverse_problem.spec.by:
        inverse_problem = choose_formulation(inverse_problem, inputs.recording)
    if not (inverse_problem.spec.by or inverse_problem.specimens):
        return Posterior(
            origin, inputs, driver.infer(inverse_problem, progress, with_residual_tests=with_residual_tests)
        )
    # It subclasses `Posterior`, and an ordinary fit need not wait for its imports.
    from probpde.api.specimens import SpecimenPosterior

    if inverse_problem.spec.by:
        return SpecimenPosterior.from_independent_fits(origin, inputs, inverse_problem, progress)
    return SpecimenPosterior.from_joint_fit(origin, inputs, inverse_problem, progress)
