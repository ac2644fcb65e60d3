"""The result of a fit of specimens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from probpde.errors import ResultWarning
from probpde.inference.sampling.result import SamplerDescription
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.solvers.protocols import AbstractSolver
from probpde.solvers.verification import CheckedField


@dataclass(frozen=True)
class Estimate:
    """A parameter or a prediction. Each array has a last axis of specimens if each has its own value."""

    draws: Floats
    effective_counts: Floats
    solver_fractions: Floats


@dataclass(frozen=True)
class MeasurementDraws:
    """For some evenly spaced posterior draws. Each array has shape (those draws, measurements)."""

    draw_indices: Indices
    fitted: Floats
    simulated: Floats
    log_likelihoods: Floats


@dataclass(frozen=True)
class SpecimenResult:
    problem: InverseProblem
    """The template, with any noise correlation that was detected."""
    parameters: Mapping[str, Estimate]
    predictions: Mapping[str, Estimate]
    measurement_draws: MeasurementDraws
    noise: Floats
    """Each measurement's noise sd at the mode."""
    outlier_scores: Mapping[int, float]
    """By the index of each measurement that is more likely an outlier than not, its residual over the noise sd."""
    log_evidence: float
    log_evidence_error: float
    field: CheckedField
    """The solution of a typical specimen."""
    field_values: Values
    experiment_index: int
    solver: AbstractSolver
    solve_count: int
    sampler: SamplerDescription
    warnings: Sequence[ResultWarning]
    likelihood: Callable[[Values], float]
    """The log likelihood as a picklable function of the parameters' values, by the names that are reported."""
    independent_noise_result: SpecimenResult | None = None
    """If outliers or autocorrelation were found, the fit that assumes neither."""

    @property
    def draws(self) -> dict[str, Floats]:
        return {name: estimate.draws for name, estimate in {**self.parameters, **self.predictions}.items()}

    def compute_points(self) -> Floats:
        """Return the measurement points at the posterior medians, with shape (measurements, dimension)."""
        specimens = self.problem.specimens
        assert specimens is not None
        medians = {name: np.median(estimate.draws, axis=0) for name, estimate in self.parameters.items()}
        points = []
        for block, indices in zip(self.problem.data_blocks, specimens.row_specimens, strict=True):
            values = {
                name: value[indices] if value.ndim else value
                for name, value in {**medians, **specimens.covariates}.items()
            }
            observation = block.observation
            points.append(observation.point_formula.evaluate_columns(observation.bind_inputs(values), (len(indices),)))
        return np.vstack(points)
