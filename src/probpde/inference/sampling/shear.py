"""Nonlinear shears that straighten a curved ridge, such as that of two parameters whose product alone is measured."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from probpde.numerics.arrays import Floats

_MAX_INPUT_COUNT = 3
_MIN_ESS_PER_FEATURE = 5
# A shear is kept only if its residual sd is below this fraction of a linear regression's.
_MAX_RESIDUAL_RATIO = 0.7


@dataclass(frozen=True)
class _Shear:
    """The shift of one coordinate, as a smooth function of the straightened `input_columns`."""

    column: int
    input_columns: list[int]
    centre: Floats
    scale: Floats
    coefficients: Floats

    def compute_shift(self, straight_states: Floats) -> Floats:
        return _build_features(straight_states[:, self.input_columns], self.centre, self.scale) @ self.coefficients


@dataclass(frozen=True)
class ShearTransform:
    """A composition of shears. It preserves volume, so a density needs no Jacobian determinant."""

    shears: tuple[_Shear, ...] = ()

    def to_straight(self, states: Floats) -> Floats:
        straight_states = states.copy()
        for shear in self.shears:
            straight_states[:, shear.column] -= shear.compute_shift(straight_states)
        return straight_states

    def to_curved(self, straight_states: Floats) -> Floats:
        states = straight_states.copy()
        for shear in self.shears:
            states[:, shear.column] += shear.compute_shift(straight_states)
        return states


def fit_shear_transform(states: Floats, ess: float) -> ShearTransform:
    """Regress each coordinate on those with the largest sds, and keep the regressions that are clearly nonlinear.

    Args:
        states: Equally weighted draws, with shape (draws, dimension).
        ess: The number of independent draws that they are worth.
    """
    order = np.argsort(-states.std(axis=0)).tolist()
    straight_states = states.copy()
    shears = []
    for rank, column in enumerate(order):
        for input_count in range(min(rank, _MAX_INPUT_COUNT), 0, -1):
            input_columns = order[:input_count]
            inputs = straight_states[:, input_columns]
            variables = _append_prior_probabilities(inputs)
            centre = variables.mean(axis=0)
            scale = variables.std(axis=0) + 1e-300
            features = _build_features(inputs, centre, scale)
            if ess < _MIN_ESS_PER_FEATURE * features.shape[1]:
                continue
            coordinate = states[:, column]
            linear_features = np.column_stack([np.ones(len(states)), states[:, order[:rank]]])
            linear_residuals = coordinate - linear_features @ np.linalg.lstsq(linear_features, coordinate)[0]
            coefficients = np.linalg.lstsq(features, coordinate, rcond=1e-6)[0]
            residuals = coordinate - features @ coefficients
            if residuals.std() < _MAX_RESIDUAL_RATIO * linear_residuals.std():
                straight_states[:, column] = residuals
                shears.append(_Shear(column, input_columns, centre, scale, coefficients))
            break
    return ShearTransform(tuple(shears))


def _append_prior_probabilities(inputs: Floats) -> Floats:
    """In its cumulative prior probability, a bounded parameter is smooth right up to its bounds."""
    return np.hstack([inputs, special.ndtr(inputs)])


def _build_features(inputs: Floats, centre: Floats, scale: Floats) -> Floats:
    """Return polynomial features, with shape (draws, features), of `inputs` and their prior probabilities."""
    scaled = (_append_prior_probabilities(inputs) - centre) / scale
    clipped = np.clip(scaled, -4, 4)
    coordinates, probabilities = np.split(clipped, 2, axis=1)
    first, second = np.triu_indices(inputs.shape[1], 1)
    products = [variables[:, first] * variables[:, second] for variables in (coordinates, probabilities)]
    return np.column_stack([np.ones(len(inputs)), scaled, clipped**2, clipped**3, probabilities**4, *products])
