"""A *site* is a quadratic approximation of one specimen's log likelihood, in the model's variables.

Each has its own expansion point and its own damping, so one hard specimen does not hold back the others.
"""

from dataclasses import dataclass, replace

import numpy as np

from probpde.inference.specimens.model import OutputMap, SpecimenModel
from probpde.inference.specimens.small_matrices import multiply_vectors
from probpde.inference.specimens.variables import ValueArrays
from probpde.numerics.arrays import Floats, Mask

# Finite-difference steps, in conditional posterior sds: for a smooth function, and for a solver, which may jitter.
SMOOTH_STEP = 1e-4
SOLVER_STEP = 0.3
# In prior sds: the largest step, and the conditional sd that is assumed until there is an estimate.
_MAX_STEP = 1e-2
_INITIAL_SD = 3e-3
_DEVIATE_FRACTION = 0.01


@dataclass(frozen=True)
class Sites:
    values: ValueArrays
    """The expansion points, each of shape (1, specimens)."""
    centres: Floats
    """The variables at `values`, with shape (variables, specimens)."""
    log_likelihoods: Floats
    """Shape (specimens,). It is −inf for a specimen without a valid expansion, whose other entries are zero."""
    gradients: Floats
    """Shape (variables, specimens)."""
    curvatures: Floats
    """The Gauss-Newton approximation of minus the Hessian, with shape (variables, variables, specimens)."""

    def compute_gradients(self, variables: Floats) -> Floats:
        """`variables` and the result have shape (variables, batch, specimens)."""
        offsets = variables - self.centres[:, None]
        return self.gradients[:, None] - multiply_vectors(self.curvatures[:, :, None], offsets)

    def predict_gains(self, variables: Floats) -> Floats:
        """Return the change of each log likelihood from its expansion point, with shape (batch, specimens)."""
        mean_gradients = (self.gradients[:, None] + self.compute_gradients(variables)) / 2
        return np.asarray((mean_gradients * (variables - self.centres[:, None])).sum(axis=0))

    def compute_squared_distances(self, variables: Floats) -> Floats:
        """`variables` has shape (variables, specimens), and the metric is the curvature."""
        offsets = variables - self.centres
        return np.asarray((offsets * multiply_vectors(self.curvatures, offsets)).sum(axis=0))

    def with_damping(self, model: SpecimenModel, damping: Floats) -> Sites:
        """Add Levenberg-Marquardt `damping`, of shape (specimens,)."""
        prior_precisions = np.array([variable.scale**-2 for variable in model.variables])
        diagonal = damping * (np.diagonal(self.curvatures) + prior_precisions).T
        return replace(self, curvatures=self.curvatures + np.eye(len(diagonal))[..., None] * diagonal)

    def replace_specimens(self, is_replaced: Mask, other: Sites) -> Sites:
        return Sites(
            {name: np.where(is_replaced, other.values[name], array) for name, array in self.values.items()},
            np.where(is_replaced, other.centres, self.centres),
            np.where(is_replaced, other.log_likelihoods, self.log_likelihoods),
            np.where(is_replaced, other.gradients, self.gradients),
            np.where(is_replaced, other.curvatures, self.curvatures),
        )


def expand_likelihoods(
    model: SpecimenModel,
    forward: OutputMap,
    values: ValueArrays,
    solver_step: float,
    previous: Sites | None = None,
    deviate_slopes: Floats | None = None,
) -> Sites:
    """Return the sites at `values`, a batch of one.

    Args:
        model: The model.
        forward: The solver or its surrogate.
        values: The expansion points.
        solver_step: The finite-difference step for the variables that need `forward`.
        previous: Earlier sites, which give the widths to which the steps are adapted.
        deviate_slopes: From `Approximation.compute_deviate_slopes`. With them, the gradients allow for a larger noise
            widening each specimen's posterior. Otherwise the noise is too small, by what its own parameters absorb.
    """
    likelihood = model.likelihood
    full_values = {name: np.broadcast_to(array, (1, model.specimen_count)) for name, array in values.items()}
    outputs = forward(full_values)
    deviances = likelihood.compute_deviances(full_values, outputs)
    centres = model.evaluate_variables(full_values, 1)[:, 0]
    residual_slopes = np.empty((len(centres), *likelihood.measurements.shape))
    scale_slopes = np.empty_like(residual_slopes)
    # The change of the outputs for a small fraction of each of the `deviate_slopes`.
    output_changes = np.zeros((0 if deviate_slopes is None else len(deviate_slopes), *outputs.shape[1:]))
    volume_gradients = np.zeros_like(centres)
    for index, variable in enumerate(model.variables):
        needs_solve = index < model.solver_variable_count
        sds = np.full(model.specimen_count, _INITIAL_SD * variable.scale)
        if previous:
            sds = (previous.curvatures[index, index] + variable.scale**-2) ** -0.5
        steps = np.minimum((solver_step if needs_solve else SMOOTH_STEP) * sds, _MAX_STEP * variable.scale)
        for _ in range(2):
            displaced = variable.displace(full_values, steps)
            displaced_outputs = forward(displaced) if needs_solve else outputs
            changed = likelihood.compute_deviances(displaced, displaced_outputs)
            has_failed = np.isnan(changed.residuals[0, :, 0]) & ~np.isnan(deviances.residuals[0, :, 0])
            if not has_failed.any():
                break
            steps = np.where(has_failed, -steps, steps)
        changes = (variable.evaluate(displaced) - centres[index]).reshape(-1, 1)
        residual_slopes[index] = (changed.residuals - deviances.residuals) / changes
        scale_slopes[index] = (changed.log_scales - deviances.log_scales) / changes
        if deviate_slopes is not None and needs_solve:
            output_changes += (
                _DEVIATE_FRACTION * deviate_slopes[:, index, :, None] * (displaced_outputs - outputs) / changes
            )
        elif deviate_slopes is not None and variable.formula.names <= set(model.noise_names):
            before, after = (
                ((likelihood.compute_deviances(point, outputs + output_changes).residuals - centre.residuals) ** 2).sum(
                    axis=(0, 2)
                )
                for point, centre in ((full_values, deviances), (displaced, changed))
            )
            volume_gradients[index] = np.nan_to_num((before - after) / (2 * _DEVIATE_FRACTION**2 * changes[:, 0]))
    gradients = (
        volume_gradients - np.einsum("vsw,sw->vs", residual_slopes, deviances.residuals[0]) - scale_slopes.sum(axis=-1)
    )
    slopes = np.concatenate([residual_slopes, scale_slopes], axis=-1)
    curvatures = np.einsum("usw,vsw->uvs", slopes, slopes)
    log_likelihoods = likelihood.sum_deviances(deviances)[0]
    is_valid = np.isfinite(log_likelihoods + curvatures.sum(axis=(0, 1)))
    return Sites(
        full_values,
        np.where(is_valid, centres, 0),
        np.where(is_valid, log_likelihoods, -np.inf),
        np.where(is_valid, gradients, 0),
        np.where(is_valid, curvatures, 0),
    )
