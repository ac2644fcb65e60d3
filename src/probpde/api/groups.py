"""Independent fits of the groups of rows that the key `by` defines."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from probpde.errors import InputError, SolveError, create_unsupported_error, truncate_text
from probpde.inference import driver
from probpde.inference.specimens.driver import infer_specimens
from probpde.inference.specimens.routing import choose_formulation
from probpde.io.outputs.specimen_summary import GroupFit, split_local_draws, summarise_specimens
from probpde.io.outputs.summary import summarise_posterior
from probpde.model.building.input_readers import Recording
from probpde.model.building.regrouping import build_group_problem, list_group_rows
from probpde.model.problem import InverseProblem
from probpde.model.schema import ProblemSpec
from probpde.numerics.arrays import Indices
from probpde.parallel.jobs import Job, use_runner
from probpde.parallel.progress import ProgressCallback, ignore_progress
from probpde.planning.calibration.prior_scan import PriorScan

# Too few or extreme measurements may cause any of these. That fails one group, and not the others.
_GROUP_ERRORS = (ArithmeticError, InputError, np.linalg.LinAlgError)


@dataclass(frozen=True)
class _GroupFitter:
    """Fits one group, with the equations, coarse solver and prior scan of the `first` where those apply."""

    spec: ProblemSpec
    recording: Recording
    first: InverseProblem | None = None
    scan: PriorScan | None = None

    def __call__(self, block_rows: Sequence[Indices], *, updates_cache: bool = False) -> GroupFit:
        try:
            problem = choose_formulation(*build_group_problem(self.spec, self.recording, block_rows))
            if problem.specimens:
                result = infer_specimens(problem, ignore_progress)
                summary = summarise_specimens(result)
                return GroupFit(summary, split_local_draws(summary, result.draws))
            coarse_forward = None
            if self.first and self.scan and _list_observed(problem) == _list_observed(self.first):
                scan = self.scan if _has_same_points(problem, self.first) else PriorScan(self.scan.solvers)
                problem = replace(problem, equation_systems=self.first.equation_systems)
                coarse_forward = scan.create_forward_model(problem, updates_cache=updates_cache)
            inference = driver.infer(problem, ignore_progress, coarse_forward=coarse_forward)
            return GroupFit(summarise_posterior(inference), inference.parameters | inference.predictions)
        except _GROUP_ERRORS as error:
            return GroupFit({}, {}, str(error) or type(error).__name__)


def fit_groups(problem: InverseProblem, recording: Recording, progress: ProgressCallback) -> dict[str, GroupFit]:
    """Return the fit of each group, by its label. If every one fails, this raises the error of the first."""
    spec = problem.spec
    if problem.functions:
        raise create_unsupported_error("`by` with unknown functions; select each group with `where`")
    if not (problem.data_blocks and problem.priors):
        raise InputError("by: there is nothing to fit; give each unknown a prior, and add a [[data]] block")
    group_rows = list_group_rows(spec, recording)
    first_rows, *other_rows = group_rows.values()
    progress(f"Fitting {spec.by} 1 of {len(group_rows):,}")
    start_time = time.perf_counter()
    fitter = _share_setup(_GroupFitter(spec, recording), first_rows)
    # As on a worker, so that every group is fitted in the same way.
    with use_runner(None):
        fits = [fitter(first_rows, updates_cache=True)]
    job = Job(fitter, "groups", [GroupFit], expected_seconds=(time.perf_counter() - start_time) / 2)
    for fit in job.map(other_rows):
        fits.append(fit)
        progress(f"{len(fits):,} of {len(group_rows):,} groups fitted")
    if all(fit.error for fit in fits):
        label = truncate_text(next(iter(group_rows)))
        message = f"every group failed; for {spec.by} {label}: {fits[0].error}"
        raise SolveError(message) if fitter.first else InputError(message)
    return dict(zip(group_rows, fits, strict=True))


def _share_setup(fitter: _GroupFitter, block_rows: Sequence[Indices]) -> _GroupFitter:
    """Groups have the same equations, unless those contain a data column or a parameter for each specimen."""
    try:
        first, _ = build_group_problem(fitter.spec, fitter.recording, block_rows)
        fitter = replace(fitter, first=first)
        return fitter if first.specimens else replace(fitter, scan=PriorScan.from_problem(first))
    except _GROUP_ERRORS:
        return fitter


def _list_observed(problem: InverseProblem) -> list[tuple[int, str]]:
    return [(observation.experiment, observation.text) for observation in problem.observations]


def _has_same_points(problem: InverseProblem, other: InverseProblem) -> bool:
    """Return whether a solve gives both problems the same outputs."""
    return list(problem.priors) == list(other.priors) and all(
        not first.sensor_indicators
        and first.point_formula.expressions == second.point_formula.expressions
        and first.row_count == second.row_count
        and all(
            np.array_equal(first.columns[name], second.columns[name]) for name in first.names & first.columns.keys()
        )
        for first, second in zip(problem.observations, other.observations, strict=True)
    )
