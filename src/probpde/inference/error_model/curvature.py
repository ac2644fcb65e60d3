"""Keeps the curvature of the model from informing parameters that differ between sensors.

A sensor's deviation or displacement is linearised, so it cancels only the linear part of a change of the parameters.
Where the noise is far smaller than they are, the remainder would pin the parameters wherever it happens to match the
residuals. It is therefore damped by the factor by which they have widened the linear part, and its
component along the residuals is removed.
"""

import numpy as np

from probpde.inference.error_model.family import FamilyErrors
from probpde.inference.error_model.regression import DISPLACEMENT
from probpde.model.observations.error_structure import CurvatureDamping
from probpde.numerics.arrays import Indices

# Relative to the largest singular value of the normalised Jacobian. Smaller ones are errors of its differences.
_MIN_RELATIVE_SINGULAR_VALUE = 1e-4


def build_curvature_damping(errors: FamilyErrors, rows: Indices) -> CurvatureDamping | None:
    """Return the damping for a family with the measurements `rows`, or None if it needs none."""
    regression = errors.regression
    sizes = errors.sizes
    if not sizes[DISPLACEMENT:].any():
        return None
    other_sizes = np.where(np.arange(len(sizes)) < DISPLACEMENT, sizes, 0)
    other_whitening = regression.build_whitening(other_sizes)
    signal_to_noise = sum(
        np.sum(other_whitening.whiten(effect.pattern) ** 2) / len(effect.starts)
        for effect in regression.build_effects(sizes - other_sizes)
    )
    factor = float(1 / np.sqrt(1 + signal_to_noise))

    whitening = regression.build_whitening(sizes)
    whitened = whitening.whiten(regression.system[np.r_[: errors.family.parameter_count, -1]])
    whitened /= np.linalg.norm(whitened, axis=1, keepdims=True) + 1e-300
    _, singular_values, directions = np.linalg.svd(whitened[:-1], full_matrices=False)
    directions = directions[singular_values > _MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]]
    residuals = whitened[-1] - directions @ whitened[-1] @ directions
    basis = np.vstack([directions, residuals / (np.linalg.norm(residuals) + 1e-300)])
    weights = np.r_[np.full(len(directions), 1 - factor), -factor]
    order = errors.layout.order
    sds = (errors.unit * errors.variances.factors * errors.family.noise_sds)[order]
    return CurvatureDamping(
        rows=rows[order],
        outputs=errors.family.outputs[order],
        patterns=weights[:, None] * whitening.apply_inverse(basis) * sds,
        functionals=whitening.apply_transpose(basis) / sds,
        factor=factor,
    )
