"""Runs a calibration: one fit of the real measurements, then independent trials on synthetic ones."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from probpde.errors import InputError, SolveError, create_unsupported_error
from probpde.inference.result import InferenceResult
from probpde.inference.specimens.driver import infer_specimens
from probpde.model.observations.error_structure import ErrorStructure
from probpde.model.priors.distributions import LogUniform
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats
from probpde.parallel.jobs import Job
from probpde.parallel.progress import ProgressCallback, ignore_progress
from probpde.planning.calibration.coverage import CalibrationResult, RankStatistic, Trial
from probpde.planning.calibration.prior_scan import PriorScan
from probpde.planning.calibration.specimen_trials import run_specimen_trial
from probpde.planning.calibration.trials import run_inference, run_trial

# An unknown noise sd is drawn within this factor of its estimate from the real measurements.
_NOISE_RANGE_FACTOR = 3.0
# Relative to the sd of the measurements: the lower limit on that estimate, for noise-free data; and its default, if
# the real measurements cannot be fitted.
_MIN_RELATIVE_NOISE = 1e-3
_DEFAULT_RELATIVE_NOISE = 1e-2

type _Trials = tuple[InverseProblem, list[str], Callable[[int], Trial]]
"""The problem with the priors that are tested, notes on any changes to it, and the function that runs a trial."""


def calibrate(problem: InverseProblem, run_count: int, progress: ProgressCallback) -> CalibrationResult:
    _validate_problem(problem)
    progress("Fitting the real measurements, to estimate their noise")
    start_time = time.perf_counter()
    prepare_trials = _prepare_specimen_trials if problem.specimens else _prepare_trials
    problem, notes, run_one_trial = prepare_trials(problem)
    pilot_seconds = time.perf_counter() - start_time
    job = Job(run_one_trial, notes, (Trial, RankStatistic), expected_seconds=pilot_seconds)

    trials = []
    failure_count = 0
    progress(f"Run 1 of {run_count:,}")
    for trial in job.map(range(run_count)):
        trials.append(trial)
        if not trial.is_scored:
            failure_count += 1
        message = f"{len(trials):,} of {run_count:,} runs done"
        progress(f"{message}; {failure_count:,} could not be scored" if failure_count else message)
    return CalibrationResult(problem, trials, notes)


def _prepare_trials(problem: InverseProblem) -> _Trials:
    pilot_fit = None
    scan = None
    with contextlib.suppress(SolveError):
        scan = PriorScan.from_problem(problem)
        pilot_fit = run_inference(problem, scan, updates_cache=True)
    problem, notes = _match_noise_to_measurements(problem, pilot_fit)
    return problem, notes, partial(run_trial, problem, scan)


def _prepare_specimen_trials(template: InverseProblem) -> _Trials:
    specimens = template.specimens
    assert specimens is not None
    draws = None
    if _compute_measurement_sds(template):
        with contextlib.suppress(SolveError):
            draws = infer_specimens(template, ignore_progress).draws
    template, notes = _match_noise_priors(template, draws)
    if specimens.local_names:
        notes.append(f"Each run tests the own values of one {specimens.column}, and the next run those of the next.")
    priors = {name: prior for name, prior in template.priors.items() if name not in specimens.covariates}
    return replace(template, priors=priors), notes, partial(run_specimen_trial, template)


def _validate_problem(problem: InverseProblem) -> None:
    if problem.functions:
        raise create_unsupported_error("`calibrate` with unknown functions (GaussianField)")
    if not problem.priors:
        raise InputError(
            "parameters: there is nothing to estimate, and so no credible interval to test; give each unknown a prior"
        )
    if not problem.data_blocks:
        raise InputError("data: there are no measurements to simulate; add a [[data]] block with the sensor locations")


def _match_noise_to_measurements(
    problem: InverseProblem, pilot_fit: InferenceResult | None
) -> tuple[InverseProblem, list[str]]:
    """Return `problem` with the noise model of the real measurements, and notes that describe the changes.

    The default prior of the noise sd spans seven decades and depends on the measurements, so it cannot be drawn from.
    It is replaced by one near the real noise, for both drawing and fitting, so the ranks remain exactly uniform.
    """
    notes = []
    if pilot_fit and (structure := pilot_fit.problem.error_structure):
        # The ranks are exactly uniform only if the data are simulated and fitted with the same sizes.
        problem = replace(
            pilot_fit.problem, table_error=None, error_structure=ErrorStructure(structure.correlated_errors)
        )
        notes.append(
            "The real measurements need more than independent noise, so the synthetic ones are simulated and fitted "
            "with the error model of `infer`, at the sizes that it estimated."
        )
    problem, prior_notes = _match_noise_priors(problem, pilot_fit.parameters if pilot_fit else None)
    return problem, [*notes, *prior_notes]


def _match_noise_priors(
    problem: InverseProblem, pilot_draws: Mapping[str, Floats] | None
) -> tuple[InverseProblem, list[str]]:
    notes = []
    priors = dict(problem.priors)
    for name, measurement_sd in _compute_measurement_sds(problem).items():
        min_noise = _MIN_RELATIVE_NOISE * measurement_sd
        estimate = float(np.median(pilot_draws[name])) if pilot_draws else _DEFAULT_RELATIVE_NOISE * measurement_sd
        centre = max(estimate, min_noise)
        priors[name] = LogUniform(centre / _NOISE_RANGE_FACTOR, centre * _NOISE_RANGE_FACTOR)
        if pilot_draws and centre > min_noise:
            source = "its estimate from the real measurements"
        else:
            source = "a default fraction of the sd of the real measurements"
        notes.append(f"The unknown {name} is drawn from {priors[name]}, around {source}, and fitted with that prior.")
    return replace(problem, priors=priors), notes


def _compute_measurement_sds(problem: InverseProblem) -> dict[str, float]:
    """Return, for each noise parameter that has the default prior, the sd of the measurements that it applies to."""
    measurements_by_name: dict[str, list[float]] = {}
    for block in problem.data_blocks:
        if problem.spec.data[block.index].noise is None:
            for name in block.noise_names & problem.priors.keys():
                measurements_by_name.setdefault(name, []).extend(block.values.tolist())
    return {name: float(np.std(measurements)) for name, measurements in measurements_by_name.items()}
