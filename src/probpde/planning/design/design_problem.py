"""The inverse problem extended by all candidate sensors, and the quantities whose variances are minimised."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from probpde.errors import InputError, suggest_name
from probpde.inference.density.noise_covariance import get_block_slices
from probpde.inference.forward.parameter_space import compute_parameter_values
from probpde.model.observations.table_error import TableError
from probpde.model.priors.distributions import AbstractPrior, Uniform
from probpde.model.priors.hierarchy import add_ancestors
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices
from probpde.planning.design.candidates import CandidateSet, build_candidate_set, split_by_candidate_set
from probpde.planning.design.request import UNKNOWN_CORRELATION, DesignRequest, MeasurementPlan, parse_sensor_types


@dataclass(frozen=True)
class DesignProblem:
    problem: InverseProblem
    """Has the existing data blocks, and then one for each candidate set."""
    candidate_sets: Sequence[CandidateSet]
    per_sensor_names: frozenset[str]
    """The parameters of which each new sensor has its own value."""
    quantities_of_interest: Sequence[str]
    independent_error_fraction: float = 0.1
    """The fraction of the solver's variance that is treated as independent between sensors.

    The solver's nodes will adapt to the selected sensors, so a layout must not rely on its errors cancelling.
    """

    table_error: TableError | None = None
    """The effect of noisy tables on the outputs of `problem`, which is taken as the same in every scenario."""

    @property
    def existing_block_count(self) -> int:
        return len(self.problem.data_blocks) - len(self.candidate_sets)

    def select_layout(self, layout: Indices) -> DesignProblem:
        """Return the problem that `infer` will have with sensors at `layout`. They stay in candidate order."""
        candidate_count = sum(len(candidates.candidate_points) for candidates in self.candidate_sets)
        masks = split_by_candidate_set(np.isin(np.arange(candidate_count), layout), self.candidate_sets)
        candidate_sets = [
            replace(candidates, candidate_points=candidates.candidate_points.select_rows(is_selected))
            for candidates, is_selected in zip(self.candidate_sets, masks, strict=True)
            if is_selected.any()
        ]
        existing_blocks = self.problem.data_blocks[: self.existing_block_count]
        new_blocks = [candidates.data_block for candidates in candidate_sets]
        problem = replace(self.problem, data_blocks=(*existing_blocks, *new_blocks))
        table_error = self.table_error
        if table_error:
            is_kept = np.ones(len(table_error.remainder), dtype=bool)
            for rows, mask in zip(get_block_slices(self.problem)[self.existing_block_count :], masks, strict=True):
                is_kept[rows] = np.repeat(mask, (rows.stop - rows.start) // len(mask))
            table_error = table_error.select_outputs(np.flatnonzero(is_kept))
        return replace(
            self,
            problem=problem,
            candidate_sets=candidate_sets,
            independent_error_fraction=0.0,
            table_error=table_error,
        )


def build_design_problem(plan: MeasurementPlan, request: DesignRequest, reference_z: Floats) -> DesignProblem:
    """Locations that depend on parameters are evaluated at `reference_z`, of shape (parameters,)."""
    problem = replace(plan.problem, table_error=None)
    sensor_types = parse_sensor_types(plan, request)
    # A new sensor's value of a per-sensor parameter has the same prior as the existing sensors' values.
    added_priors: dict[str, AbstractPrior] = {}
    for block in problem.data_blocks:
        for name, sensor_names in block.observation.sensor_indicators.items():
            added_priors[name] = problem.priors[next(iter(sensor_names))]
    per_sensor_names = frozenset(added_priors) | plan.per_sensor_names
    if any(sensor_type.correlation_name == UNKNOWN_CORRELATION for sensor_type in sensor_types):
        added_priors[UNKNOWN_CORRELATION] = Uniform(0, 1)
    problem = replace(problem, priors={**problem.priors, **added_priors})

    reference_values = compute_parameter_values(problem, np.r_[reference_z, np.zeros(len(added_priors))])
    candidate_sets = [
        build_candidate_set(problem, sensor_type, request, reference_values, type_count=len(sensor_types))
        for sensor_type in sensor_types
    ]
    new_blocks = [candidates.data_block for candidates in candidate_sets]
    problem = replace(problem, data_blocks=(*problem.data_blocks, *new_blocks))
    quantities = _select_quantities_of_interest(problem, request, per_sensor_names)
    return DesignProblem(problem, candidate_sets, per_sensor_names, quantities)


def get_output_parameters(problem: InverseProblem) -> set[str]:
    """Return the names that the equations, the observed quantities and the predictions depend on."""
    observed_names = (observation.quantity.names for observation in problem.observations)
    return add_ancestors(problem.priors, set(problem.solution_parameters).union(*observed_names))


def _select_quantities_of_interest(
    problem: InverseProblem, request: DesignRequest, per_sensor_names: frozenset[str]
) -> list[str]:
    shared_names = get_output_parameters(problem) - per_sensor_names
    names = [name for name in problem.priors if name in shared_names]
    if not names:
        raise InputError("parameters: there is nothing for the sensors to estimate; give each unknown a prior")
    names += problem.predictions
    for name in request.goals:
        if name not in names:
            raise InputError(
                f"goal: '{name}' is not a parameter of the model or a prediction; {suggest_name(name, names)}"
            )
    return [name for name in names if name in request.goals or not request.goals]
