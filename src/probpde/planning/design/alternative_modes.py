"""The variance between the modes and branches of a posterior. A linearisation misses it, but sensors can remove it."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csgraph, csr_array
from scipy.spatial import cKDTree

from probpde.errors import WarningCode
from probpde.inference.result import InferenceResult
from probpde.numerics.arrays import Floats, Indices
from probpde.planning.design.candidates import CandidateSet
from probpde.planning.design.linearisation import LinearisedScenario
from probpde.planning.design.selection import LinearModel

# With this many neighbours a thin ridge stays connected, and a mode with over 1% of the draws stays separate.
_MAX_NEIGHBOUR_COUNT = 30
_MAX_ALTERNATIVE_COUNT = 3


def is_multimodal(fit: InferenceResult) -> bool:
    return any(warning.code == WarningCode.MULTIMODAL for warning in fit.warnings)


def label_modes(fit: InferenceResult | None, draw_indices: Sequence[int]) -> Indices:
    """Return a label for each of those draws, which is the same within one mode of one branch."""
    if fit is None:
        return np.zeros(len(draw_indices), dtype=int)
    cluster_labels: Indices = np.zeros(len(fit.z), dtype=int)
    if is_multimodal(fit):
        cluster_labels = _cluster_draws(fit.z[:, fit.targets[0].forward.output_parameter_indices])
    labels = cluster_labels * len(fit.targets) + fit.branch_indices
    return labels[list(draw_indices)]


def add_alternative_modes(
    scenarios: Sequence[LinearisedScenario], mode_labels: Indices, candidate_sets: Sequence[CandidateSet]
) -> list[LinearModel]:
    """Return each scenario's linear model, with a few scenarios of other modes to represent all of those."""
    models = []
    for index, scenario in enumerate(scenarios):
        other_indices = np.flatnonzero(mode_labels != mode_labels[index])
        if not len(other_indices):
            models.append(scenario.linear_model)
            continue
        selected_indices = np.roll(other_indices, -index)[:_MAX_ALTERNATIVE_COUNT]
        alternatives = [scenarios[int(other_index)] for other_index in selected_indices]
        differences = np.array([other.quantity_values - scenario.quantity_values for other in alternatives])
        # A variance is half the mean squared difference between two draws.
        variances = differences**2 * len(other_indices) / len(alternatives) / len(scenarios) / 2
        separations = [_compute_separations(scenario, other, candidate_sets) for other in alternatives]
        models.append(scenario.linear_model.with_alternative_modes(np.column_stack(separations), variances))
    return models


def _cluster_draws(z: Floats) -> Indices:
    """Label the draws `z` by the connected components of their nearest-neighbour graph."""
    points, inverse_indices = np.unique(z / (z.std(axis=0) + 1e-300), axis=0, return_inverse=True)
    point_count = len(points)
    neighbour_count = min(_MAX_NEIGHBOUR_COUNT, point_count // 10 + 2)
    _, neighbours = cKDTree(points).query(points, neighbour_count)
    row_starts = neighbour_count * np.arange(point_count + 1)
    graph = csr_array((np.ones(neighbours.size), neighbours.ravel(), row_starts), (point_count, point_count))
    _, labels = csgraph.connected_components(graph, directed=False)
    return np.asarray(labels[inverse_indices.ravel()])


def _compute_separations(
    first: LinearisedScenario, second: LinearisedScenario, candidate_sets: Sequence[CandidateSet]
) -> Floats:
    """Return each candidate's χ² between two scenarios. A difference counts only beyond 2 sds within the modes."""
    parts = []
    for candidates, first_moments, second_moments in zip(
        candidate_sets, first.predictive_moments, second.predictive_moments, strict=True
    ):
        within_mode_sds = np.sqrt(first_moments.variance + second_moments.variance)
        excess = np.maximum(np.abs(first_moments.mean - second_moments.mean) - 2 * within_mode_sds, 0)
        chi_squared = 2 * excess**2 / (first_moments.noise_variance + second_moments.noise_variance)
        logger_times = candidates.candidate_points.logger_times
        measurement_count = 1 if logger_times is None else len(logger_times)
        parts.append(measurement_count * np.mean(chi_squared, axis=1))
    return np.concatenate(parts)
