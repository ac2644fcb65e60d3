"""Runs a design: fits any existing measurements, selects sensors on some draws, and validates them on the others."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from probpde.errors import (
    BranchEndError,
    InputError,
    ResultWarning,
    SolveError,
    WarningCode,
    create_unsupported_error,
    format_names,
)
from probpde.inference import driver
from probpde.inference.random_streams import RandomStream, create_generator
from probpde.inference.result import InferenceResult
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices
from probpde.parallel.jobs import Job
from probpde.parallel.progress import ProgressCallback
from probpde.planning.design.alternative_modes import add_alternative_modes, label_modes
from probpde.planning.design.candidates import compute_scaled_positions, split_by_candidate_set
from probpde.planning.design.design_problem import DesignProblem, build_design_problem
from probpde.planning.design.linearisation import (
    MIN_SECONDS_PER_SCENARIO,
    RESULT_TYPES,
    FailedScenario,
    LinearisedScenario,
    Scenario,
    ScenarioResult,
    add_table_error,
    linearise_scenario,
)
from probpde.planning.design.request import DesignRequest, MeasurementPlan
from probpde.planning.design.result import DesignResult, ExpectedSds
from probpde.planning.design.scenarios import ScenarioSet, solve_scenarios
from probpde.planning.design.selection import (
    LinearModel,
    compute_gains,
    compute_log_variances,
    draw_random_layout,
    optimise_layout,
)

_RANDOM_LAYOUT_COUNT = 200
# The numbers of random layouts and of draws when each layout needs its own solves.
_SEPARATELY_SOLVED_LAYOUT_COUNT = 9
_SEPARATELY_SOLVED_DRAW_COUNT = 4
# Solver error is significant above this fraction of a variance.
_MAX_SOLVER_VARIANCE_FRACTION = 0.1
# The warning `little-gain` names the quantities whose sd falls by less than this fraction.
_MIN_SD_REDUCTION = 0.05
_FORWARDED_WARNING_CODES = (WarningCode.UNRESOLVED, WarningCode.POOR_FIT, WarningCode.PRIOR_EDGE)


def design(plan: MeasurementPlan, request: DesignRequest, progress: ProgressCallback) -> DesignResult:
    if plan.problem.functions:
        raise create_unsupported_error("`design` with unknown functions (GaussianField)")
    # Building this before the fit reports an invalid request without delay.
    design_problem = build_design_problem(plan, request, np.zeros(len(plan.problem.priors)))
    fit = None
    if plan.problem.data_blocks:
        fit = driver.infer(plan.problem, progress)
        plan = replace(plan, problem=fit.problem, error_model=fit.error_model)
        design_problem = build_design_problem(plan, request, np.median(fit.z, axis=0))
    candidate_sets = design_problem.candidate_sets

    generator = create_generator(plan.problem, RandomStream.DESIGN)
    if plan.problem.noisy_tables and (fit is None or fit.problem.table_error):
        progress("Propagating the noise of the tables")
        design_problem = add_table_error(design_problem, fit.best_fit[1].state if fit else np.zeros(0), generator)
    scenario_set = solve_scenarios(design_problem, fit, generator, progress)
    mode_labels = label_modes(fit, [scenario.draw_index for scenario in scenario_set.scenarios])
    models = add_alternative_modes(scenario_set.linearisations, mode_labels, candidate_sets)
    selection_count = scenario_set.selection_count

    progress("Selecting the sensors")
    positions = compute_scaled_positions(candidate_sets, request)
    layout, random_layouts = _select_layouts(models[:selection_count], positions, request.sensor_count, generator)
    validation_models = models[selection_count:]
    random_sds = _compute_sds(validation_models, random_layouts)
    expected = _validate_layout(validation_models, scenario_set.linearisations[selection_count:], layout, random_sds)
    is_solver_limited = _is_solver_limited(design_problem.problem, expected)
    if is_solver_limited:
        progress("Solving again for each of a few layouts")
        rows = slice(selection_count, selection_count + _SEPARATELY_SOLVED_DRAW_COUNT)
        expected = _validate_with_separate_solves(
            design_problem,
            scenario_set.scenarios[rows],
            mode_labels[rows],
            layout,
            random_layouts[:_SEPARATELY_SOLVED_LAYOUT_COUNT],
        )
    warnings = [
        *_iterate_fit_warnings(fit),
        *scenario_set.iterate_warnings(),
        *_iterate_gain_warnings(design_problem.quantities_of_interest, expected, is_solver_limited=is_solver_limited),
    ]
    return DesignResult(
        problem=plan.problem,
        basis="posterior" if fit else "prior",
        candidate_sets=candidate_sets,
        gains=split_by_candidate_set(compute_gains(models, layout), candidate_sets),
        layout=layout,
        quantities_of_interest=design_problem.quantities_of_interest,
        expected_sds=expected,
        draw_count=len(models),
        notes=list(_iterate_notes(plan, request, scenario_set)),
        warnings=warnings,
    )


def _select_layouts(
    models: Sequence[LinearModel], positions: Floats, sensor_count: int, generator: np.random.Generator
) -> tuple[Indices, Indices]:
    """Return the best layout, and random ones for comparison, with shape (layouts, sensors)."""
    best_layout = optimise_layout(models, positions, sensor_count, generator)
    if len(best_layout) < sensor_count:
        raise InputError(
            f"sensors: the candidate locations and times have room for only {len(best_layout)}, not {sensor_count}"
        )
    random_layouts = [draw_random_layout(positions, sensor_count, generator) for _ in range(_RANDOM_LAYOUT_COUNT)]
    complete_layouts = [layout for layout in random_layouts if len(layout) == sensor_count]
    return best_layout, np.array(complete_layouts or [best_layout])


def _compute_sds(models: Sequence[LinearModel], layouts: Indices) -> Floats:
    """Return shape (layouts, quantities): geometric means over `models`."""
    return np.exp(compute_log_variances(models, layouts) / 2)


def _validate_layout(
    models: Sequence[LinearModel], linearisations: Sequence[LinearisedScenario], layout: Indices, random_sds: Floats
) -> ExpectedSds:
    """`models` are those of `linearisations`, with the alternative modes added."""
    sds_by_count = np.vstack([_compute_sds(models, layout[None, :count]) for count in range(len(layout) + 1)])
    error_free_sds = _compute_sds([result.error_free_model for result in linearisations], layout[None])[0]
    within_mode_sds = _compute_sds([result.linear_model for result in linearisations], layout[None])[0]
    error_fractions = np.clip(1 - (error_free_sds / within_mode_sds) ** 2, 0, 1)
    return ExpectedSds(sds_by_count, random_sds, error_fractions)


def _is_solver_limited(problem: InverseProblem, expected: ExpectedSds) -> bool:
    has_point_limit = problem.has_fixed_points or problem.solver_settings.max_points is not None
    return has_point_limit and bool(expected.solver_error_fractions.max() > _MAX_SOLVER_VARIANCE_FRACTION)


def _validate_with_separate_solves(
    design_problem: DesignProblem,
    scenarios: Sequence[Scenario],
    mode_labels: Indices,
    layout: Indices,
    random_layouts: Indices,
) -> ExpectedSds:
    """Evaluate each layout with its own solves. Nodes adapt to the sensors, so solver error depends on the layout."""
    layout_problems = [design_problem.select_layout(indices) for indices in (layout, *random_layouts)]
    label = [layout, random_layouts, *(scenario.get_checkpoint_key() for scenario in scenarios)]
    expected_seconds = len(scenarios) * MIN_SECONDS_PER_SCENARIO
    job = Job(partial(_linearise_layout, layout_problems, scenarios), label, RESULT_TYPES, None, expected_seconds)
    results_by_layout = list(job.map(range(len(layout_problems))))
    solved_indices, linearisations_by_layout = _select_common_scenarios(results_by_layout)

    models, *random_models_by_layout = [
        add_alternative_modes(linearisations, mode_labels[solved_indices], layout_problem.candidate_sets)
        for linearisations, layout_problem in zip(linearisations_by_layout, layout_problems, strict=True)
    ]
    all_sensors = np.arange(len(layout))[None]
    random_sds = np.vstack([_compute_sds(random_models, all_sensors) for random_models in random_models_by_layout])
    # A layout's problem numbers its sensors in candidate order.
    sensor_ranks = layout.argsort().argsort()
    return _validate_layout(models, linearisations_by_layout[0], sensor_ranks, random_sds)


def _linearise_layout(
    layout_problems: Sequence[DesignProblem], scenarios: Sequence[Scenario], layout_index: int
) -> list[ScenarioResult]:
    return [linearise_scenario(layout_problems[layout_index], scenario) for scenario in scenarios]


def _select_common_scenarios(
    results_by_layout: Sequence[Sequence[ScenarioResult]],
) -> tuple[list[int], list[list[LinearisedScenario]]]:
    """Return the indices of the scenarios that were solved for every layout, and each layout's results for them."""
    solved_by_layout = [
        {index: result for index, result in enumerate(results) if isinstance(result, LinearisedScenario)}
        for results in results_by_layout
    ]
    indices = [index for index in solved_by_layout[0] if all(index in solved for solved in solved_by_layout)]
    if not indices:
        failures = [result for results in results_by_layout for result in results if isinstance(result, FailedScenario)]
        raise BranchEndError() if failures[0].has_no_solution else SolveError(failures[0].message)
    return indices, [[solved[index] for index in indices] for solved in solved_by_layout]


def _iterate_fit_warnings(fit: InferenceResult | None) -> Iterator[ResultWarning]:
    if fit is None:
        return
    for warning in fit.warnings:
        if warning.code in _FORWARDED_WARNING_CODES:
            yield ResultWarning(warning.code, f"In the fit of the existing measurements: {warning.message}")


def _iterate_gain_warnings(
    quantity_names: Sequence[str], expected: ExpectedSds, *, is_solver_limited: bool
) -> Iterator[ResultWarning]:
    names = np.array(quantity_names)
    has_little_gain = expected.by_sensor_count[-1] > (1 - _MIN_SD_REDUCTION) * expected.by_sensor_count[0]
    if has_little_gain.any():
        yield ResultWarning(
            WarningCode.LITTLE_GAIN,
            f"These sensors would reduce the sd of {format_names(names[has_little_gain])} by under "
            f"{_MIN_SD_REDUCTION:.0%}. "
            "A larger reduction needs more or better sensors, another measured quantity, or another experiment.",
        )
    has_solver_error = expected.solver_error_fractions > _MAX_SOLVER_VARIANCE_FRACTION
    if is_solver_limited and has_solver_error.any():
        yield ResultWarning(
            WarningCode.COARSE_SOLVER,
            "With the points that [solver] allows, solver error would widen the credible intervals for "
            f"{format_names(names[has_solver_error])}, and the design accounts for that. More points would narrow "
            "them.",
        )


def _iterate_notes(plan: MeasurementPlan, request: DesignRequest, scenario_set: ScenarioSet) -> Iterator[str]:
    if plan.planned_blocks:
        file_names = format_names(dict.fromkeys(str(block.file) for block in plan.planned_blocks.values()))
        yield f"There is no file {file_names}, so those measurements are treated as planned."
    if plan.problem.time and request.every is None:
        yield "Each sensor is one measurement, at one location and time. For loggers, give --every."
    if scenario_set.unsolvable_count:
        yield f"The equations have no solution at {scenario_set.unsolvable_count} draws, which were replaced."
