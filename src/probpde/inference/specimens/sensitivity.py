"""The linearised posterior: how each quantity changes for one sd of each of its independent directions."""

import numpy as np

from probpde.inference.forward.forward_model import get_solved_predictions
from probpde.inference.specimens.approximation import Approximation
from probpde.inference.specimens.model import OutputMap, SpecimenModel
from probpde.inference.specimens.variables import ValueArrays
from probpde.numerics.arrays import Floats

# In posterior sds.
_STEP = 0.01


def compute_predictions(model: SpecimenModel, values: ValueArrays, outputs: Floats) -> dict[str, Floats]:
    """Return each prediction with shape (batch, specimens), or (batch, 1) if it is the same for all specimens."""
    solved = np.moveaxis(outputs[..., model.layout.width :], -1, 0)
    solved_by_name = dict(zip(get_solved_predictions(model.problem), solved, strict=True))
    predictions = {}
    for name, prediction in model.problem.predictions.items():
        shape = (len(outputs), model.specimen_count if name in model.specimens.local_predictions else 1)
        if name in solved_by_name:
            predictions[name] = solved_by_name[name][:, : shape[1]]
            continue
        names = prediction.names & values.keys()
        flat_values = {key: np.broadcast_to(values[key][:, : shape[1]], shape).ravel() for key in names}
        points = prediction.point_formula.evaluate_columns(flat_values, (shape[0] * shape[1],))
        predictions[name] = prediction.quantity.form.evaluate_with_jacobian(points, flat_values)[1].reshape(shape)
    return predictions


class Sensitivities:
    """Derivatives along the columns of the shared covariance's factor, and then along each specimen's deviates.

    The first columns are those of the solver's error, so the others describe the posterior under an exact solver.

    Attributes:
        noise_sd: At the mode, with shape (specimens, width).
        residual_changes: Those of the deviance residuals, with shape (shared unknowns, specimens, width).
        changes: For each parameter and prediction, an array of shape (directions, specimens or 1).
    """

    def __init__(self, approximation: Approximation, forward: OutputMap) -> None:
        self._model = model = approximation.model
        shared_count = len(model.shared_priors)
        directions = _STEP * np.eye(1 + shared_count + len(model.local_priors))[:, 1:]
        shared_z = approximation.shared_mode + directions[:, :shared_count] @ approximation.shared_factor.T
        conditional = approximation.find_conditional(shared_z)
        deviates = np.broadcast_to(directions[:, shared_count:].T[..., None], conditional.means.shape)
        values = model.compute_values(shared_z, conditional.to_local_z(deviates))
        outputs = forward(values)
        residuals = model.likelihood.compute_deviances(values, outputs).residuals
        self.noise_sd: Floats = np.broadcast_to(model.likelihood.compute_noise_sd(values, outputs), residuals.shape)[0]
        self.residual_changes = np.nan_to_num(residuals[1 : 1 + shared_count] - residuals[0]) / _STEP
        self._information_fractions = np.minimum((self.residual_changes**2).sum(axis=(1, 2)), 1)
        quantities = {name: values[name] for name in model.problem.priors if name not in model.specimens.covariates}
        quantities |= compute_predictions(model, values, outputs)
        self.changes = {name: np.nan_to_num(array[1:] - array[0]) / _STEP for name, array in quantities.items()}
        self._solved_predictions: Floats = outputs[0, :, model.layout.width :]

    @property
    def output_sds(self) -> Floats:
        """The scale of each output, with shape (specimens, outputs): the noise sd, or a prediction's posterior sd."""
        model = self._model
        columns = [np.where(model.layout.is_measured & np.isfinite(self.noise_sd), self.noise_sd, np.inf)]
        errors = self._get_prediction_errors()
        for (name, error), value in zip(errors.items(), self._solved_predictions.T, strict=True):
            # A prediction that depends on no unknown has no sd.
            variances = (self.changes[name] ** 2).sum(axis=0) + error + (1e-7 * np.nan_to_num(value)) ** 2
            columns.append(np.where(variances > 0, np.sqrt(variances), np.inf)[:, None])
        return np.hstack(columns)

    @property
    def max_information_fraction(self) -> float:
        """Of the information on any shared unknown: the fraction that an error of the outputs could bias."""
        return float(self._information_fractions.max())

    def compute_noise_ratios(self, variances: Floats) -> Floats:
        """Return the `variances` of the distinct outputs over the noise variance of each measurement, flattened."""
        layout = self._model.layout
        ratios = variances[layout.output_indices[:, : layout.width]] / self.noise_sd**2
        return np.nan_to_num(ratios[layout.is_measured])

    def compute_solver_fractions(self) -> dict[str, Floats]:
        """Return the fraction of each variance that an exact solver would remove, with shape (specimens or 1,)."""
        likelihood = self._model.likelihood
        remainder_ratio = float(self.compute_noise_ratios(likelihood.error.remainder).mean())
        # The part of each direction's variance that an exact solver would leave. A deviate's is all from the outputs.
        information_fractions = np.r_[self._information_fractions, np.ones(len(self._model.local_priors))]
        exact_parts = 1 - information_fractions * remainder_ratio / (1 + remainder_ratio)
        exact_parts[: len(likelihood.error_names)] = 0
        prediction_errors = self._get_prediction_errors()
        fractions = {}
        for name, changes in self.changes.items():
            exact_variances = exact_parts @ changes**2
            variances = (changes**2).sum(axis=0) + prediction_errors.get(name, 0)
            fractions[name] = np.where(variances > 0, 1 - exact_variances / variances, 0)
        return fractions

    def _get_prediction_errors(self) -> dict[str, float]:
        variances = self._model.likelihood.error.variance[len(self._model.layout.representatives) :]
        return dict(zip(get_solved_predictions(self._model.problem), variances.tolist(), strict=True))
