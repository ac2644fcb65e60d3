"""The contents of `summary.json` for a calibration and for a design. The keys are public and never change."""

from collections import Counter

import numpy as np

from probpde.io.outputs.csv_tables import build_sensor_columns
from probpde.io.outputs.manifest import Summary
from probpde.io.outputs.summary import build_header
from probpde.numerics.arrays import compute_rms
from probpde.planning.calibration.coverage import CREDIBLE_LEVELS, LIKELIHOODS, CalibrationResult, Trial
from probpde.planning.design.result import DesignResult, Sensor, compute_geometric_mean

# The square of a z-score must be finite, since JSON has no infinity.
_MAX_Z_SCORE = 1e100


def summarise_calibration(calibration: CalibrationResult) -> Summary:
    problem = calibration.problem
    status_counts = Counter(trial.status for trial in calibration.trials)
    quantities = {
        name: {
            likelihood: _summarise_coverage(calibration, likelihood, name)
            for likelihood in LIKELIHOODS
            if calibration.get_rank_statistics(likelihood, name)
        }
        for name in calibration.quantity_names
    }
    return build_header(problem, calibration.warnings) | {
        "runs": {
            "asked": len(calibration.trials),
            "judged": status_counts["judged"],
            "unresolved": status_counts["unresolved"],
            "no_data": status_counts["no-data"],
            "draws_without_solution": sum(trial.unsolvable_draw_count for trial in calibration.trials),
        },
        "parameters": {name: scores for name, scores in quantities.items() if name in problem.priors},
        "predictions": {name: scores for name, scores in quantities.items() if name not in problem.priors},
        "remarks": list(calibration.notes),
        "trials": [_summarise_trial(trial) for trial in calibration.trials],
    }


def _summarise_trial(trial: Trial) -> Summary:
    return {
        "status": trial.status,
        "reason": trial.failure_reason,
        "truth": dict(trial.true_values),
        "solvers": dict(trial.solvers),
        "ranks": {
            likelihood: {name: statistic.rank for name, statistic in statistics.items()}
            for likelihood, statistics in trial.rank_statistics.items()
        },
    }


def _summarise_coverage(calibration: CalibrationResult, likelihood: str, name: str) -> Summary:
    statistics = calibration.get_rank_statistics(likelihood, name)
    coverages = {f"{100 * level:g}": calibration.compute_coverage(likelihood, name, level) for level in CREDIBLE_LEVELS}
    z_scores = np.clip([statistic.z_score for statistic in statistics], -_MAX_Z_SCORE, _MAX_Z_SCORE)
    return {
        "runs": len(statistics),
        "coverage": {level: coverage.fraction for level, coverage in coverages.items()},
        "coverage_interval": {level: list(coverage.confidence_interval) for level, coverage in coverages.items()},
        "rms_error_over_sd": compute_rms(z_scores),
        "median_sd": float(np.median([statistic.sd for statistic in statistics])),
        "verdict": calibration.classify_coverage(likelihood, name),
    }


def summarise_design(design: DesignResult) -> Summary:
    problem = design.problem
    expected = design.expected_sds
    columns = {
        "sd_before": expected.by_sensor_count[0],
        "sd_after": expected.by_sensor_count[-1],
        "sd_random": np.median(expected.random_layout_sds, axis=0),
        "solver_share": expected.solver_error_fractions,
    }
    quantities = {
        name: {key: float(column[index]) for key, column in columns.items()}
        for index, name in enumerate(design.quantities_of_interest)
    }
    sd_reductions = compute_geometric_mean(expected.by_sensor_count[0]) / compute_geometric_mean(
        expected.by_sensor_count[1:]
    )
    return build_header(problem, design.warnings) | {
        "basis": design.basis,
        "parameters": {name: sds for name, sds in quantities.items() if name not in problem.predictions},
        "predictions": {name: sds for name, sds in quantities.items() if name in problem.predictions},
        "sensors": [
            _summarise_sensor(sensor, problem.domain.coordinates, sd_reduction)
            for sensor, sd_reduction in zip(design.sensors, sd_reductions, strict=True)
        ],
        "columns": list(build_sensor_columns(design)),
        "factor_over_random": expected.factor_over_random,
        "random_layouts": len(expected.random_layout_sds),
        "candidates": sum(len(candidates.candidate_points) for candidates in design.candidate_sets),
        "draws": design.draw_count,
        "remarks": list(design.notes),
    }


def _summarise_sensor(sensor: Sensor, coordinates: tuple[str, ...], sd_reduction: float) -> Summary:
    """`sd_reduction` is the factor by which this sensor and those before it reduce the sds."""
    candidates = sensor.candidate_set
    location = {
        name: float(value)
        for name, value in zip(coordinates, sensor.point, strict=True)
        if name not in candidates.candidate_points.ignored_coordinates
    }
    return {
        "at": location,
        "readings": len(sensor.measurement_points),
        "observe": candidates.observe,
        "noise": candidates.sensor_type.noise_text,
        "experiment": candidates.experiment,
        "narrowed_so_far": float(sd_reduction),
    }
