"""Selects sensors among candidates, by linear Gaussian updates on plain arrays.

The model is linearised at each of several draws, so the posterior variances of a layout do not depend on the measured
values. The best layout minimises the mean log variance over the draws and the quantities of interest. That criterion
is independent of units, and under a wide prior no draw dominates it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from probpde.numerics.arrays import Floats, Indices, Mask

# The factor by which one sensor may reduce an sd is capped, since rounding error would decide larger ones.
_MAX_SD_REDUCTION = 1e6
_MAX_EXCHANGE_SWEEPS = 6
# In mean log variance.
_MIN_EXCHANGE_GAIN = 1e-4
# The exchange algorithm ends in local optima mostly with few sensors, for which random restarts are cheap.
_MAX_RESTART_COUNT = 3
_MAX_RESTART_SENSOR_TOTAL = 12


@dataclass(frozen=True)
class LinearModel:
    """The model linearised at one draw. The unknowns include the solver errors that sensors have in common."""

    precision_factor: Floats
    """Shape (any, unknowns): R, such that RᵀR is the precision before the new measurements."""
    information_factors: Floats
    """Shape (candidates, any, unknowns): for each candidate the F such that it adds FᵀF to the precision."""
    quantity_gradients: Floats
    """Shape (quantities, unknowns)."""
    variance_floor: Floats
    """Shape (quantities,): the variance that no measurement can remove."""
    mode_separations: Floats | None = None
    """Shape (candidates, alternatives): the χ² by which a candidate distinguishes this draw from each alternative."""
    between_mode_variances: Floats | None = None
    """Shape (alternatives, quantities): the variance that each alternative adds while it is not distinguished."""

    def with_alternative_modes(self, separations: Floats, variances: Floats) -> LinearModel:
        return replace(self, mode_separations=separations, between_mode_variances=variances)

    def compute_variances(self, layouts: Indices) -> Floats:
        """Return shape (layouts, quantities), for `layouts` of shape (layouts, sensors)."""
        gradients = self.quantity_gradients @ self._compute_covariance_factors(layouts)
        separations = None if self.mode_separations is None else self.mode_separations[layouts].sum(axis=1)
        return (gradients**2).sum(axis=-1) + self._compute_extra_variances(separations)

    def compute_candidate_variances(self, layout: Indices) -> Floats:
        """Return shape (candidates, quantities): the variances with the sensors `layout` and each candidate in turn."""
        # In these coordinates the covariance given `layout` is the identity.
        covariance_factor = self._compute_covariance_factors(layout[None])[0]
        gradients = self.quantity_gradients @ covariance_factor
        stacked_factors = self.information_factors.reshape(-1, len(covariance_factor))
        factors = (stacked_factors @ covariance_factor).reshape(self.information_factors.shape)
        squared_norms = np.einsum("cru,cru->c", factors, factors)
        excess_ratios = np.maximum(squared_norms / _MAX_SD_REDUCTION**2, 1)
        factors = factors / np.sqrt(excess_ratios)[:, None, None]

        row_count = factors.shape[1]
        cross_covariances = factors @ gradients.T
        innovation_covariances = factors @ factors.mT + np.eye(row_count)
        if row_count == 1:
            weights = cross_covariances / innovation_covariances
        else:
            weights = np.linalg.solve(innovation_covariances, cross_covariances)
        current_variances = (gradients**2).sum(axis=1)
        variances = current_variances - (cross_covariances * weights).sum(axis=1)
        variances = np.maximum(variances, current_variances / (1 + squared_norms[:, None]))

        separations = self.mode_separations
        if separations is not None:
            separations = separations[layout].sum(axis=0) + separations
        return variances + self._compute_extra_variances(separations)

    def _compute_covariance_factors(self, layouts: Indices) -> Floats:
        """Return a square root of each layout's covariance, by QR: forming precisions squares the condition number."""
        layout_count, sensor_count = layouts.shape
        _, row_count, unknown_count = self.information_factors.shape
        added_rows = self.information_factors[layouts].reshape(layout_count, sensor_count * row_count, unknown_count)
        prior_rows = np.broadcast_to(self.precision_factor, (layout_count, *self.precision_factor.shape))
        triangles = np.linalg.qr(np.concatenate([added_rows, prior_rows], axis=1), mode="r")
        return np.linalg.inv(triangles)

    def _compute_extra_variances(self, separations: Floats | None) -> Floats:
        """Return the floor plus the variance between the modes that remain undistinguished."""
        floor = self.variance_floor + 1e-300
        if separations is None or self.between_mode_variances is None:
            return floor
        # exp(−χ²/8) is the overlap of two Gaussians whose means are √χ² sds apart.
        return floor + np.exp(-separations / 8) @ self.between_mode_variances


def compute_information_factors(jacobian: Floats, nuisance_jacobian: Floats) -> Floats:
    """Return `LinearModel.information_factors`, with each candidate's own errors marginalised.

    Args:
        jacobian: Shape (candidates, measurements, unknowns), whitened by the noise.
        nuisance_jacobian: Shape (candidates, measurements, errors), for errors of unit variance that affect only one
            candidate, such as an offset or the solver's interpolation error.
    """
    candidate_count, _, error_count = nuisance_jacobian.shape
    column_count = error_count + jacobian.shape[2]
    prior_rows = np.broadcast_to(np.eye(error_count, column_count), (candidate_count, error_count, column_count))
    measurement_rows = np.concatenate([nuisance_jacobian, jacobian], axis=2)
    triangles = np.linalg.qr(np.concatenate([prior_rows, measurement_rows], axis=1), mode="r")
    return np.asarray(triangles)[:, error_count:, error_count:]


def compute_log_variances(models: Sequence[LinearModel], layouts: Indices) -> Floats:
    """Return shape (layouts, quantities), averaged over `models`."""
    return np.mean([np.log(model.compute_variances(layouts)) for model in models], axis=0)


def compute_gains(models: Sequence[LinearModel], layout: Indices) -> Floats:
    """Return the factor by which each candidate would further reduce the sds. Good sensors are near its maxima."""
    current_score = compute_log_variances(models, layout[None]).mean()
    return np.exp((current_score - _score_candidates(models, layout)) / 2)


def optimise_layout(
    models: Sequence[LinearModel], positions: Floats, sensor_count: int, generator: np.random.Generator
) -> Indices:
    """Select sensors greedily, and improve them by exchanges.

    Args:
        models: One for each draw.
        positions: Shape (candidates, any). Sensors stay at least 1 apart, and candidates at NaN are excluded.
        sensor_count: The number of sensors to select.
        generator: For random restarts.

    Returns:
        The candidates' indices, the most informative first. They are fewer than `sensor_count` if no more fit.
    """
    initial_layouts = [_select_greedily(models, positions, sensor_count)]
    if len(initial_layouts[0]) == sensor_count:
        for _ in range(min(_MAX_RESTART_COUNT, _MAX_RESTART_SENSOR_TOTAL // sensor_count)):
            layout = draw_random_layout(positions, sensor_count, generator)
            if len(layout) == sensor_count and sensor_count > 1:
                initial_layouts.append(layout)
    layouts = np.array([_exchange_sensors(models, positions, layout) for layout in initial_layouts])
    return _sort_by_information(models, layouts[_find_best_layout(models, layouts)])


def draw_random_layout(positions: Floats, sensor_count: int, generator: np.random.Generator) -> Indices:
    """Return up to `sensor_count` random candidates, under the constraints of `optimise_layout`."""
    layout: list[int] = []
    is_available = _is_available(positions, positions[:0])
    while len(layout) < sensor_count and is_available.any():
        index = int(generator.choice(np.flatnonzero(is_available)))
        layout.append(index)
        is_available &= _is_available(positions, positions[[index]])
    return np.array(layout, dtype=int)


def _score_candidates(models: Sequence[LinearModel], layout: Indices) -> Floats:
    """Return the mean log variance with the sensors `layout` and each candidate in turn."""
    scores = [np.log(model.compute_candidate_variances(layout)).mean(axis=1) for model in models]
    return np.mean(scores, axis=0)


def _find_best_layout(models: Sequence[LinearModel], layouts: Indices) -> int:
    return int(compute_log_variances(models, layouts).mean(axis=1).argmin())


def _is_available(positions: Floats, occupied_positions: Floats) -> Mask:
    is_available = ~np.isnan(positions[:, 0])
    for occupied_position in occupied_positions:
        is_available &= ((positions - occupied_position) ** 2).sum(axis=1) > 1 - 1e-9
    return is_available


def _select_greedily(models: Sequence[LinearModel], positions: Floats, sensor_count: int) -> Indices:
    layout: Indices = np.zeros(0, dtype=int)
    for _ in range(sensor_count):
        is_available = _is_available(positions, positions[layout])
        if not is_available.any():
            break
        scores = np.where(is_available, _score_candidates(models, layout), np.inf)
        layout = np.append(layout, scores.argmin())
    return layout


def _exchange_sensors(models: Sequence[LinearModel], positions: Floats, initial_layout: Indices) -> Indices:
    """Move each sensor in turn to its best candidate, until none moves."""
    layout = initial_layout.copy()
    optimal_sensor_count = 0
    for iteration in range(_MAX_EXCHANGE_SWEEPS * len(layout)):
        index = iteration % len(layout)
        other_sensors = np.delete(layout, index)
        is_available = _is_available(positions, positions[other_sensors])
        scores = np.where(is_available, _score_candidates(models, other_sensors), np.inf)
        if scores.min() < scores[layout[index]] - _MIN_EXCHANGE_GAIN:
            layout[index] = scores.argmin()
            optimal_sensor_count = 0
        optimal_sensor_count += 1
        if optimal_sensor_count == len(layout):
            break
    return layout


def _sort_by_information(models: Sequence[LinearModel], layout: Indices) -> Indices:
    """Order the sensors greedily, so that a user who can install only some of them takes the first."""
    ordered: Indices = layout[:0]
    remaining = layout
    while len(remaining):
        extended_layouts = np.column_stack([np.tile(ordered, (len(remaining), 1)), remaining])
        best_index = _find_best_layout(models, extended_layouts)
        ordered = extended_layouts[best_index]
        remaining = np.delete(remaining, best_index)
    return ordered
