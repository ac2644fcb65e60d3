"""The log likelihood of all the specimens as a function of the parameters' values, for another sampler."""

from dataclasses import dataclass

import numpy as np

from probpde.errors import SolveError
from probpde.inference.forward.forward_model import ForwardModel
from probpde.inference.specimens.model import SpecimenModel
from probpde.inference.specimens.solver_map import SolverMap
from probpde.numerics.arrays import Floats, Values

# In prior sds of the weights of the solver's error.
_DIFFERENCE_STEP = 1e-3


@dataclass(frozen=True)
class SpecimenLogLikelihood:
    """It solves each specimen, and integrates out the solver's error: exactly, if the noise is Gaussian."""

    model: SpecimenModel
    forward: ForwardModel

    @np.errstate(all="ignore")
    def __call__(self, values: Values) -> float:
        model = self.model
        specimens = model.specimens
        arrays: dict[str, Floats] = {name: column[None] for name, column in specimens.covariates.items()}
        for name in model.problem.priors.keys() - arrays.keys():
            arrays[name] = np.array([[values[key] for key in specimens.expand_name(name)]])
        outputs = SolverMap(model.layout, self.forward)(arrays)
        if np.isnan(outputs).any():
            raise SolveError(self.forward.statistics.last_failure or "the equations have no solution")
        error_names = model.likelihood.error_names
        weights = _DIFFERENCE_STEP * np.eye(len(error_names) + 1)[1:, :, None]
        deviances = model.likelihood.compute_deviances(arrays | dict(zip(error_names, weights, strict=True)), outputs)
        residuals = deviances.residuals.reshape(len(error_names) + 1, -1)
        slopes = (residuals[1:] - residuals[0]) / _DIFFERENCE_STEP
        precision = np.eye(len(slopes)) + slopes @ slopes.T
        gradient = slopes @ residuals[0]
        log_likelihood = model.likelihood.sum_deviances(deviances)[0].sum()
        if np.isnan(log_likelihood):
            raise SolveError("the noise is not positive")
        return float(
            log_likelihood + (gradient @ np.linalg.solve(precision, gradient) - np.linalg.slogdet(precision)[1]) / 2
        )
