"""The contents of `summary.json` for a solution and for a posterior. The keys are public and never change."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np

from probpde.errors import ResultWarning, is_verified
from probpde.io.outputs.error_summary import summarise_error_model
from probpde.io.outputs.manifest import FORMAT, Summary
from probpde.io.outputs.netcdf import get_coarse_axes
from probpde.model.formulas.expressions import TIME
from probpde.model.geometry.cells import build_tensor_points
from probpde.model.observations.data_blocks import DataBlock
from probpde.model.pde.integration_regions import get_reference_point
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals, Mean
from probpde.solvers.driver import BranchSolution
from probpde.solvers.protocols import AbstractField, AbstractSolver
from probpde.solvers.verification import CheckedField

if TYPE_CHECKING:
    from probpde.inference.diagnostics.sensor_consistency import Disagreement
    from probpde.inference.result import InferenceResult

_RANGE_POINT_COUNT = 200


def get_quantities(summary: Summary) -> Summary:
    """Return the entry of each parameter and prediction, by name."""
    return summary["parameters"] | summary["predictions"]


def build_header(problem: InverseProblem, warnings: Sequence[ResultWarning]) -> Summary:
    """Return the keys that every summary starts with."""
    return {
        "format": FORMAT,
        "probpde": version("probpde"),
        "title": problem.title,
        "verified": is_verified(warnings),
        "warnings": [asdict(warning) for warning in warnings],
    }


def summarise_solution(
    problem: InverseProblem,
    values: Values,
    branch_solutions: Sequence[BranchSolution],
    warnings: Sequence[ResultWarning],
) -> Summary:
    """Return the summary of `solve`. Its key `solver` describes the branch with the largest relative sd."""
    least_accurate = max(branch_solutions, key=lambda solution: solution.field.relative_sd)
    solve_count = sum(solution.level_count for solution in branch_solutions)
    has_several_branches = len(branch_solutions) > 1
    branches = [
        {
            "probability": 1 / len(branch_solutions),
            **summarise_solver(solution.solver, solution.field),
            **_summarise_ranges(problem, solution.field.evaluate_mean if has_several_branches else None),
            **_summarise_scalars(problem, solution.field),
        }
        for solution in branch_solutions
    ]
    return {
        **build_header(problem, warnings),
        "parameters": {},
        "predictions": {},
        "solver": summarise_solver(least_accurate.solver, least_accurate.field) | {"solves": solve_count},
        **_summarise_scalars(problem, branch_solutions[0].field),
        "branches": branches,
        "values": dict(values),
    }


def summarise_posterior(inference: InferenceResult) -> Summary:
    """Return the summary of `infer`."""
    problem = inference.problem
    summary = build_header(problem, inference.warnings) | {
        **_summarise_estimates(inference),
        "solver": summarise_solver(inference.solver, inference.field) | {"solves": inference.solve_count},
        **_summarise_evidence(inference),
        "branches": [
            {"probability": probability, **_summarise_ranges(problem, branch_mean)}
            for probability, branch_mean in zip(inference.branch_probabilities, inference.branch_means, strict=True)
        ],
        "sampler": problem.sampler_settings.model_dump() | inference.sampler,
        "data": [summarise_data_block(problem, block) for block in problem.data_blocks],
        "error_model": summarise_error_model(problem, inference.error_model),
        "variance_budget": inference.variance_budget,
    }
    if inference.functions:
        summary["functions"] = {name: _summarise_function(inference, name) for name in inference.functions}
    if inference.combinations:
        summary["combinations"] = {formula: summarise_draws(draws) for formula, draws in inference.combinations.items()}
    if inference.independent_noise_result:
        independent_fit = inference.independent_noise_result
        estimates = _summarise_estimates(independent_fit)
        for name in {block.correlation.parameter for block in problem.data_blocks if block.correlation}:
            del estimates["parameters"][name]
        summary["independent_fit"] = estimates | _summarise_evidence(independent_fit)
    if inference.disagreement:
        summary["disagreement"] = _summarise_disagreement(inference.disagreement)
    return summary


def summarise_solver(solver: AbstractSolver, field: CheckedField) -> Summary:
    description = {key: int(value) if value.isdecimal() else value for key, value in solver.description.items()}
    return {**description, "points": len(solver.points), "relative_sd": field.relative_sd}


def _summarise_scalars(problem: InverseProblem, field: AbstractField) -> Summary:
    """Return the mean and sd of each scalar, at the final time if the problem is transient."""
    point = get_reference_point(problem.domain)[None]
    if problem.time:
        point[:, problem.time.domain.time_axis] = problem.time.stop
    scalars = {}
    for index, name in enumerate(problem.spec.scalars, start=len(problem.fields)):
        functionals = Functionals.from_points(point, index)
        mean = field.evaluate_mean(functionals)[0]
        sd = np.sqrt(field.evaluate_variance(functionals)[0])
        scalars[name] = {"mean": float(mean), "sd": float(sd)}
        if problem.time:
            scalars[name][TIME] = problem.time.stop
    return {"scalars": scalars} if scalars else {}


def _summarise_ranges(problem: InverseProblem, branch_mean: Mean | None) -> Summary:
    """Return the minimum, mean and maximum of each field and scalar, which identify one of several branches."""
    if branch_mean is None:
        return {}
    ranges = {}
    for index, name in enumerate(problem.declared_variables):
        values = branch_mean(Functionals.from_points(problem.domain.build_grid(_RANGE_POINT_COUNT), index))
        values = values[np.isfinite(values)]
        ranges[name] = [float(values.min()), float(values.mean()), float(values.max())]
    return {"ranges": ranges}


def _summarise_estimates(inference: InferenceResult) -> Summary:
    def summarise_quantities(draws_by_name: Mapping[str, Floats]) -> Summary:
        return {
            name: summarise_draws(draws) | _summarise_accuracy(inference, name) for name, draws in draws_by_name.items()
        }

    return {
        "parameters": summarise_quantities(inference.parameters),
        "predictions": summarise_quantities(inference.predictions),
    }


def _summarise_accuracy(inference: InferenceResult, name: str) -> Summary:
    return {"ess": round(inference.effective_sample_sizes[name]), "solver_share": inference.error_fractions[name]}


def _summarise_evidence(inference: InferenceResult) -> Summary:
    evidence = {"log_evidence": inference.log_evidence, "log_evidence_error": inference.log_evidence_error}
    return {key: float(value) if np.isfinite(value) else None for key, value in evidence.items()}


def summarise_draws(draws: Floats) -> Summary:
    lower, median, upper = np.quantile(draws, [0.025, 0.5, 0.975]).tolist()
    # The squares of draws beyond 1e±154 overflow or underflow. Scaling by a power of two is exact.
    _, exponent = np.frexp(np.abs(draws).max())
    scale = 2.0 ** (exponent - 1)
    scaled_draws = draws / scale
    return {
        "mean": float(scale * scaled_draws.mean()),
        "sd": float(scale * scaled_draws.std(ddof=1)),
        "q2.5": lower,
        "q50": median,
        "q97.5": upper,
    }


def _summarise_function(inference: InferenceResult, name: str) -> Summary:
    """`mean` and `sd` are ranges over the domain."""
    draws = inference.functions[name]
    points = build_tensor_points(get_coarse_axes(draws.prior))
    mean, sd = draws.compute_moments(points[draws.prior.is_within(points, inference.problem.domain)])
    return {
        "mean": [float(mean.min()), float(mean.max())],
        "sd": [float(sd.min()), float(sd.max())],
        "prior_sd": draws.prior.sd,
        "directions": draws.informed_direction_count,
        "modes": draws.term_count,
        **_summarise_accuracy(inference, name),
    }


def summarise_data_block(problem: InverseProblem, block: DataBlock) -> Summary:
    correlation = None
    if block.correlation:
        coordinate = problem.domain.coordinates[block.correlation.axis]
        correlation = {"along": coordinate, "parameter": block.correlation.parameter}
    return {
        "source": block.source,
        "experiment": problem.experiments[block.observation.experiment].name or None,
        "observe": block.observation.text,
        "readings": len(block.values),
        "left_out": block.left_out_count,
        "correlation": correlation,
        "censored": 0 if block.censoring is None else int(np.count_nonzero(block.censoring)),
        "distribution": problem.spec.data[block.index].distribution,
    }


def _summarise_disagreement(disagreement: Disagreement) -> Summary:
    estimates = {
        group: {name: {"value": value, "sd": sd} for name, (value, sd) in group_estimates.items()}
        for group, group_estimates in disagreement.estimates.items()
    }
    return {"between": f"{disagreement.group_type}s", "estimates": estimates, "spread": disagreement.between_group_sds}
