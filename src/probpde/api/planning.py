"""`calibrate` (simulation-based calibration) and `design` (sensor placement), and their results."""

import math
import numbers
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probpde.api.execution import RunOptions, start_run, validate_count
from probpde.api.posterior import build_quantity_table
from probpde.api.problem import PathLike, Problem
from probpde.api.results import Result, finalise_result
from probpde.errors import InputError, prefix_errors, truncate_text
from probpde.inference.specimens.routing import choose_formulation
from probpde.io.inputs.problem_file import expand_for_design, load_plan, read_candidates
from probpde.io.outputs.csv_tables import build_sensor_columns, format_sensor_table
from probpde.io.outputs.manifest import REPORT, SENSOR_TABLE, Summary
from probpde.io.outputs.ownership import write_result
from probpde.io.outputs.planning import summarise_calibration, summarise_design
from probpde.io.outputs.provenance import Origin, ProblemSource
from probpde.io.outputs.summary import get_quantities
from probpde.model.building.regrouping import reject_groups
from probpde.numerics.arrays import Floats
from probpde.parallel.progress import ProgressCallback, ignore_progress
from probpde.planning.calibration import driver as calibration_driver
from probpde.planning.calibration.coverage import LIKELIHOODS, CalibrationResult
from probpde.planning.design import driver as design_driver
from probpde.planning.design.request import DesignRequest, MeasurementPlan
from probpde.planning.design.result import DesignResult
from probpde.solvers.selection import validate_solver_settings

if TYPE_CHECKING:
    import pandas as pd

_MAX_RUNS = 100_000
_MAX_SENSORS = 200
_MAX_CANDIDATE_POINTS = 20_000


class Calibration(Result):
    """The coverage of the credible intervals, over data sets that were simulated from the prior."""

    def __init__(self, origin: Origin, result: CalibrationResult) -> None:
        self._origin = origin
        self._calibration_result = result
        self._summary = summarise_calibration(result)
        self.warnings = result.warnings
        self.counts: dict[str, int] = dict(self._summary["runs"])
        """The number of runs that were requested (`asked`), scored (`judged`), `unresolved` or had `no_data`; and
        `draws_without_solution`."""

    def summary(self) -> pd.DataFrame:
        """Return a row for each quantity and likelihood, with the coverage of the 50, 80 and 95% credible intervals."""
        return build_coverage_table(self._summary)

    def ranks(self, likelihood: str = "marginal") -> pd.DataFrame:
        """Return a row for each run: the posterior probability below the true value, or NaN if it was not scored."""
        import pandas as pd

        if likelihood not in LIKELIHOODS:
            raise InputError(f'the likelihood is "marginal" or "plug-in", not {truncate_text(repr(likelihood))}')
        rows = [trial["ranks"].get(likelihood, {}) for trial in self._summary["trials"]]
        return pd.DataFrame(rows, index=pd.RangeIndex(1, len(rows) + 1, name="run"))

    def plot(self) -> Any:
        """Draw the ranks and the coverage in a new Matplotlib figure, and return its axes."""
        from probpde.report import calibration, figures

        return calibration.plot_calibration(figures.create_pyplot_figure, self._calibration_result)

    def save(self, output_directory: PathLike) -> None:
        """Write `summary.json` and `report.html`."""
        from probpde.report import calibration

        page = calibration.render_calibration_page(self._calibration_result, self._summary)
        write_result(Path(output_directory), self._origin, self._summary, {REPORT: page})

    def __repr__(self) -> str:
        from probpde.report import calibration

        return calibration.format_calibration(self._summary)


def build_coverage_table(summary: Summary) -> pd.DataFrame:
    import pandas as pd

    rows = []
    for name, scores_by_likelihood in get_quantities(summary).items():
        for likelihood, scores in scores_by_likelihood.items():
            statistics = {key: scores[key] for key in ("rms_error_over_sd", "median_sd", "runs", "verdict")}
            rows.append({"quantity": name, "likelihood": likelihood, **scores["coverage"], **statistics})
    return pd.DataFrame(rows).set_index(["quantity", "likelihood"]) if rows else pd.DataFrame()


class Design(Result):
    """The chosen sensors, and the posterior sds that are expected with them."""

    def __init__(self, origin: Origin, result: DesignResult) -> None:
        self._origin = origin
        self._design_result = result
        self._summary = summarise_design(result)
        self.warnings = result.warnings
        self.factor = result.expected_sds.factor_over_random
        """The ratio of the sds with the median random layout to those with this design."""

    @property
    def sensors(self) -> pd.DataFrame:
        """A row for each planned measurement: the coordinates, `sensor`, `observe`, and any `experiment`."""
        import pandas as pd

        return pd.DataFrame(build_sensor_columns(self._design_result))

    def summary(self) -> pd.DataFrame:
        """Return a row for each parameter and prediction: its sd before, after, and after a random layout."""
        return build_quantity_table(self._summary)

    def plot(self) -> Any:
        """Draw the sensors and the gain from one more in a new Matplotlib figure, and return its axes."""
        from probpde.report import design, figures

        return design.plot_gain_maps(figures.create_pyplot_figure, self._design_result)

    def save(self, output_directory: PathLike) -> None:
        """Write `sensors.csv`, `summary.json` and `report.html`."""
        from probpde.report import design

        contents = {
            SENSOR_TABLE: format_sensor_table(self._design_result),
            REPORT: design.render_design_page(self._design_result, self._summary),
        }
        write_result(Path(output_directory), self._origin, self._summary, contents)

    def __repr__(self) -> str:
        from probpde.report import design

        return design.format_design(self._summary)


def calibrate(
    problem: Problem,
    runs: int = 100,
    *,
    workers: int | None = None,
    client: Any = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    strict: bool = True,
    progress: ProgressCallback | None = None,
) -> Calibration:
    """Measure the coverage of the credible intervals by simulation-based calibration.

    Each of the `runs` draws parameters from the prior, simulates measurements with a finer solve, and fits them.
    A resumed calibration may have more `runs`. The result is not verified if the intervals are too narrow, or if most
    runs fail. The keyword arguments are as for `infer`.
    """
    run_count = validate_count("runs", runs, _MAX_RUNS)
    progress = progress or ignore_progress
    origin = Origin("calibrate", problem._source)
    with start_run(origin, problem._inputs, RunOptions(workers, client, checkpoint, resume), progress):
        reject_groups(problem._inverse_problem, "`calibrate`")
        inverse_problem = choose_formulation(problem._inverse_problem, problem._inputs.recording)
        result = calibration_driver.calibrate(inverse_problem, run_count, progress)
        return finalise_result(Calibration(origin, result), strict=strict)


def design(
    problem: Problem | PathLike,
    sensors: int,
    *,
    observe: str | None = None,
    noise: float | str | None = None,
    experiment: str | None = None,
    where: str | None = None,
    at: Any = None,
    every: float | None = None,
    goals: str | Sequence[str] = (),
    workers: int | None = None,
    client: Any = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    strict: bool = True,
    progress: ProgressCallback | None = None,
) -> Design:
    """Choose the sensors that minimise the posterior sds of the parameters and predictions.

    If the problem has measurements, these are the next sensors given the posterior; otherwise they suit the whole
    prior. `workers`, `client`, `checkpoint`, `resume`, `strict` and `progress` are as for `infer`.

    Args:
        problem: A problem, or the path of a problem file, whose `[[data]]` files need not exist yet.
        sensors: The number of sensors to choose.
        observe: The measured quantity, as in a `[[data]]` block. By default it is taken from the blocks.
        noise: The sd of a measurement, likewise.
        experiment: The only experiment in which to place sensors.
        where: A condition on the coordinates that the sensors must satisfy.
        at: A table or array of candidate points.
        every: The sampling interval of a logger. Without it, a sensor in a transient problem is one measurement.
        goals: The names of the parameters and predictions to consider. By default, all.
    """
    sensor_count = validate_count("sensors", sensors, _MAX_SENSORS)
    progress = progress or ignore_progress
    error_context: AbstractContextManager[None]
    if isinstance(problem, Problem):
        plan = MeasurementPlan(expand_for_design(problem._inverse_problem, problem._inputs))
        inputs = problem._inputs
        source = problem._source
        error_context = nullcontext()
    else:
        plan, inputs = load_plan(Path(problem))
        source = ProblemSource.from_problem(plan.problem, Path(problem))
        error_context = prefix_errors(str(problem))
    origin = Origin("design", source.with_input(at))
    with error_context:
        validate_solver_settings(plan.problem.systems[0])
        request = DesignRequest(
            sensor_count,
            observe=observe,
            noise=noise if noise is None or isinstance(noise, str) else _validate_number("noise", noise),
            experiment=experiment,
            where=where,
            points=None if at is None else _read_candidate_points(plan, at, experiment),
            every=None if every is None else _validate_number("every", every),
            goals=(goals,) if isinstance(goals, str) else tuple(goals),
        )
        options = RunOptions(workers, client, checkpoint, resume)
        with start_run(origin, inputs, options, progress, arguments=[request, repr(plan.planned_blocks)]):
            result = design_driver.design(plan, request, progress)
            return finalise_result(Design(origin, result), strict=strict)


def _read_candidate_points(plan: MeasurementPlan, source: Any, experiment: str | None) -> Floats:
    problem = plan.problem if experiment is None else plan.problem.select_experiment(experiment)
    with prefix_errors("at"):
        points = read_candidates(source, problem.domain)
        if len(points) > _MAX_CANDIDATE_POINTS:
            raise InputError(f"there are {len(points):,} points and the limit is {_MAX_CANDIDATE_POINTS:,}")
    return points


def _validate_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name}: a finite number is needed, not {truncate_text(repr(value))}")
    return float(value)
