"""Consistency between sensors: a test in the linearised model and, only if it rejects, a separate fit of each."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from probpde.errors import format_names
from probpde.inference.density.likelihood import create_likelihood
from probpde.inference.density.noise_covariance import get_block_slices
from probpde.inference.density.posterior_density import PosteriorDensity, invert_precision
from probpde.inference.diagnostics.grouping import Grouping, list_groupings
from probpde.inference.diagnostics.linearised_fit import LinearisedFit
from probpde.inference.diagnostics.residuals import SIGNIFICANCE_LEVEL, Residuals
from probpde.inference.forward.parameter_space import transform_to_parameters
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.optimisation.modes import AbstractMode
from probpde.numerics.arrays import Indices

# Relative to the prior sd. A group that leaves a larger posterior sd has no separate estimate of that parameter.
_MAX_RELATIVE_SD = 0.3
# A whitened sensitivity of 1 is as informative as the prior. Smaller ones are not tested.
_MIN_SENSITIVITY = 1.0
_MAX_GAUSS_NEWTON_STEPS = 12
_MAX_REGRESSOR_COUNT = 240

type _Estimates = dict[str, tuple[float, float]]
"""The value and the sd of each parameter."""


@dataclass(frozen=True)
class Disagreement:
    group_type: str
    """What is inconsistent: "sensor", "profile", "block" or "experiment"."""
    estimates: dict[str, _Estimates]
    """For each group, the parameters that it identifies by itself."""

    @property
    def between_group_sds(self) -> dict[str, float]:
        """The sd between the groups' estimates, for each parameter that has several."""
        values_by_name: dict[str, list[float]] = {}
        for group_estimates in self.estimates.values():
            for name, (value, _) in group_estimates.items():
                values_by_name.setdefault(name, []).append(value)
        return {name: float(np.std(values, ddof=1)) for name, values in values_by_name.items() if len(values) > 1}

    def __str__(self) -> str:
        if self.between_group_sds:
            return (
                f"The {self.group_type}s disagree: the sd between their separate estimates is the more conservative "
                "measure of uncertainty."
            )
        names = format_names(self.estimates, 6)
        return f"The {self.group_type}s disagree ({names}): no set of parameter values fits them all."


def compare_sensor_fits(
    fit: LinearisedFit, target: PosteriorDensity, mode: AbstractMode, deviating_types: Collection[str] = ()
) -> Disagreement | None:
    """Return separate estimates for the most significantly inconsistent grouping, or None if all are consistent.

    If the error model has parameters that differ between groups of `deviating_types`, no test is needed.
    """
    groupings = list_groupings(target.forward.problem)
    grouping = next((grouping for grouping in groupings if grouping.group_type in deviating_types), None)
    grouping = grouping or _find_inconsistent_grouping(fit, groupings)
    if grouping is None:
        return None
    estimates = {name: _fit_group(fit, target, mode, rows) for name, rows in grouping.rows_by_group.items()}
    return Disagreement(grouping.group_type, estimates)


def _find_inconsistent_grouping(fit: LinearisedFit, groupings: Sequence[Grouping]) -> Grouping | None:
    if not groupings:
        return None
    residuals = Residuals(fit)
    residuals.remove_outliers()
    p_values = [_compute_consistency_p_value(residuals, grouping) for grouping in groupings]
    p_value = min(p_values)
    return groupings[p_values.index(p_value)] if p_value * len(groupings) < SIGNIFICANCE_LEVEL else None


def _compute_consistency_p_value(residuals: Residuals, grouping: Grouping) -> float:
    """Test the reduction in misfit when each group has its own value of each unknown that several groups constrain."""
    group_rows = list(grouping.rows_by_group.values())
    jacobian = residuals.fit.whitened_system[:, : len(residuals.fit.jacobian)]
    sensitivities = np.array([np.linalg.norm(jacobian[rows], axis=0) for rows in group_rows])
    second_largest = np.sort(sensitivities, axis=0)[-2]
    shared_columns = [column for column in np.argsort(-second_largest) if second_largest[column] > _MIN_SENSITIVITY]
    shared_columns = shared_columns[: _MAX_REGRESSOR_COUNT // len(group_rows)]
    if not shared_columns:
        return 1.0
    patterns = np.zeros((len(jacobian), len(group_rows), len(shared_columns)))
    for index, rows in enumerate(group_rows):
        patterns[rows, index] = jacobian[np.ix_(rows, shared_columns)]
    explained = residuals.regress_on_whitened(patterns.reshape(len(jacobian), -1), _MIN_SENSITIVITY)
    return residuals.compute_p_value(explained)


def _fit_group(fit: LinearisedFit, target: PosteriorDensity, mode: AbstractMode, rows: Indices) -> _Estimates:
    """Fit the measurements `rows` alone, by Gauss-Newton from the joint `mode`."""
    jacobian = (fit.jacobian[:, rows] / fit.covariance.noise_whitening.sd[0, rows]).T
    precision = jacobian.T @ jacobian + np.eye(jacobian.shape[1])
    variances = np.diagonal(invert_precision(precision))[: target.dimension]
    if variances.min(initial=1) > _MAX_RELATIVE_SD**2:
        return {}
    group_target = _restrict_target(target, mode, rows)
    group_mode = mode.reoptimise(group_target, _MAX_GAUSS_NEWTON_STEPS)
    if group_mode is None:
        return {}
    problem = group_target.forward.problem
    covariance = invert_precision(group_mode.parameter_precision)
    z_sds = np.sqrt(np.diagonal(covariance))
    values = transform_to_parameters(problem, group_mode.state[: len(z_sds)] + np.outer([-1, 0, 1], z_sds))
    estimates = {}
    for index, name in enumerate(problem.priors):
        if index in group_target.forward.output_parameter_indices and z_sds[index] < _MAX_RELATIVE_SD:
            lower, centre, upper = values[name]
            estimates[name] = (float(centre), float(upper - lower) / 2)
    return estimates


def _restrict_target(target: PosteriorDensity, mode: AbstractMode, rows: Indices) -> PosteriorDensity:
    """Return the posterior given only the measurements `rows`, with the same solvers, white noise and drift."""
    problem = target.forward.problem
    data_blocks = []
    for block, row_slice in zip(problem.data_blocks, get_block_slices(problem), strict=True):
        is_in_block = (row_slice.start <= rows) & (rows < row_slice.stop)
        if is_in_block.any():
            data_blocks.append(block.select_rows(rows[is_in_block] - row_slice.start))
    table_error = problem.table_error and problem.table_error.select_outputs(rows)
    structure = problem.error_structure and problem.error_structure.select_drift(np.sort(rows))
    problem = replace(
        problem, data_blocks=tuple(data_blocks), predictions={}, table_error=table_error, error_structure=structure
    )
    forward = target.forward.with_problem(problem)
    noise = target.compute_noise_sd(mode.state, mode.linearisation.outputs)[rows]
    error = target.likelihood.error
    group_error = ErrorCovariance(error.factor[rows], error.remainder[rows])
    return PosteriorDensity(forward, create_likelihood(problem, group_error, noise))
