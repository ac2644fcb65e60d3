"""Linearises the model at one draw, into the plain arrays from which sensors are selected."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from probpde.errors import BranchEndError, SolveError
from probpde.inference.density.correlated_noise import DriftWhitening
from probpde.inference.density.likelihood import create_likelihood
from probpde.inference.density.noise_covariance import NoiseWhitening, get_block_slices
from probpde.inference.density.row_densities import compute_relative_information
from probpde.inference.error_model.displacements import compute_location_gradients
from probpde.inference.forward.differences import choose_difference_step, compute_directional_derivatives
from probpde.inference.forward.parameter_space import transform_to_parameters
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.random_streams import RandomStream, create_generator
from probpde.inference.refinement.error_budget import evaluate_direct_prediction
from probpde.inference.tables.expansion import TableExpansion
from probpde.model.observations.error_structure import Drift
from probpde.model.observations.selected_errors import BlockErrors, DriftSize
from probpde.model.observations.table_error import TableError
from probpde.numerics.arrays import Floats, Indices
from probpde.planning.design.candidates import CandidateSet
from probpde.planning.design.design_problem import DesignProblem
from probpde.planning.design.selection import LinearModel, compute_information_factors
from probpde.planning.simulation import BranchGuess, Simulation, extract_predictions

# Jacobians with this relative error select the same sensors as exact ones.
_SOLVER_TOLERANCE = 5e-3
# Central differences allow a longer step than forward ones, which keeps rounding out of the rank of the Jacobian.
_MIN_DIFFERENCE_STEP = 1e-3
_QUANTITY_DIFFERENCE_STEP = 1e-5
# By spatial dimension: the fraction of the error at `_SOLVER_TOLERANCE` that remains where `infer` stops refining.
_REMAINING_ERROR_FRACTIONS = {1: 0.01, 2: 0.03}
_DEFAULT_REMAINING_ERROR_FRACTION = 0.3
# Solver error is insignificant if its variance is below this fraction of the noise's at 90% of the measurements.
_MAX_INSIGNIFICANT_VARIANCE_RATIO = 1e-4
_MAX_ERROR_RANK = 16
_MAX_TABLE_RANK = 32
_MIN_ERROR_EIGENVALUE = 1e-6

MIN_SECONDS_PER_SCENARIO = 0.1
"""A low estimate, for one verified solve and two more solves for each parameter."""


@dataclass(frozen=True)
class Scenario:
    """One draw from the prior or the posterior."""

    draw_index: int
    z: Floats
    branch_guesses: Sequence[BranchGuess] | None = None

    def get_checkpoint_key(self) -> object:
        return self.draw_index, self.z


class PredictiveMoments(NamedTuple):
    """Of one candidate set's measurements. Each has shape (candidates, evaluation times)."""

    mean: Floats
    variance: Floats
    """Given the existing measurements, and without the noise."""
    noise_variance: Floats


@dataclass(frozen=True)
class LinearisedScenario:
    linear_model: LinearModel
    error_free_model: LinearModel
    """The same without solver error."""
    quantity_values: Floats
    predictive_moments: Sequence[PredictiveMoments]
    """For each candidate set."""
    verification_failure: str | None


@dataclass(frozen=True)
class FailedScenario:
    """A failed solve. It is a result and not an exception, since a checkpoint stores it."""

    message: str
    has_no_solution: bool


type ScenarioResult = LinearisedScenario | FailedScenario

RESULT_TYPES = (LinearisedScenario, FailedScenario, LinearModel, PredictiveMoments)


def linearise_scenario(design_problem: DesignProblem, scenario: Scenario) -> ScenarioResult:
    problem = design_problem.problem
    generator = create_generator(problem, RandomStream.DESIGN_SCENARIO, scenario.draw_index)
    try:
        simulation = Simulation(problem, scenario.z, _SOLVER_TOLERANCE, generator, scenario.branch_guesses)
        return _Lineariser(design_problem, simulation).build_result()
    except (ArithmeticError, np.linalg.LinAlgError) as error:
        return FailedScenario(str(error), has_no_solution=isinstance(error, BranchEndError))


def add_table_error(design_problem: DesignProblem, z: Floats, generator: np.random.Generator) -> DesignProblem:
    """Return `design_problem` with the effect of its noisy tables at `z`. Further parameters are near their medians."""
    problem = design_problem.problem
    # The median itself is often degenerate, as with a scale factor of zero.
    z = np.pad(z, (0, len(problem.priors) - len(z)), constant_values=0.1)
    simulation = Simulation(problem, z, _SOLVER_TOLERANCE, generator)
    whitening = NoiseWhitening(np.nan_to_num(simulation.noise, nan=np.inf)[None])
    factor, rest = TableExpansion(simulation.forward, z, whitening).compute_factor(_MAX_TABLE_RANK)
    return replace(design_problem, table_error=TableError(factor.T, (rest**2).sum(axis=0), np.zeros(factor.shape[1])))


class _Lineariser:
    """The unknowns are the shared parameters, in standard normal coordinates, then the weights of the errors."""

    def __init__(self, design_problem: DesignProblem, simulation: Simulation) -> None:
        self._design_problem = design_problem
        self._problem = design_problem.problem
        self._simulation = simulation
        self._candidate_slices = get_block_slices(self._problem)[design_problem.existing_block_count :]
        self._existing_row_count = self._candidate_slices[0].start
        # This may refine the simulation, so it precedes every use of the outputs.
        error = _forecast_solver_error(simulation)
        self._noise = np.nan_to_num(simulation.noise, nan=np.inf)
        if np.isinf(self._noise[self._existing_row_count :]).all():
            raise SolveError("the noise is not positive at any of the candidates")
        for candidates, rows in zip(design_problem.candidate_sets, self._candidate_slices, strict=True):
            self._noise[rows] = _compute_equivalent_noise(candidates, simulation.outputs[rows], self._noise[rows])
        table_error = design_problem.table_error
        self._table_factor = table_error.factor if table_error else error.factor[:, :0]
        self._table_variances = table_error.remainder if table_error else np.zeros(len(error.remainder))
        self._noise = np.sqrt(self._noise**2 + self._table_variances[: len(self._noise)])
        self._parameter_jacobian = _compute_jacobian(simulation, self._noise)
        self._error = _truncate_solver_error(error, self._noise, design_problem.independent_error_fraction)
        is_per_sensor = np.array([name in design_problem.per_sensor_names for name in self._problem.priors])
        self._per_sensor_indices = np.flatnonzero(is_per_sensor)
        self._shared_indices = np.flatnonzero(~is_per_sensor)

    def build_result(self) -> LinearisedScenario:
        simulation = self._simulation
        linear_model = self._build_linear_model(self._error)
        error_free_model = self._build_linear_model(ErrorCovariance.create_zero(simulation.forward.output_count))
        predictive_moments = self._compute_predictive_moments(linear_model)
        quantity_values = self._evaluate_quantities(simulation.z[None], simulation.outputs[None])[0]
        failure = simulation.failure.message if simulation.failure else None
        return LinearisedScenario(linear_model, error_free_model, quantity_values, predictive_moments, failure)

    def _compute_predictive_moments(self, linear_model: LinearModel) -> list[PredictiveMoments]:
        covariance_factor = self._build_jacobian(self._error) @ np.linalg.inv(linear_model.precision_factor)
        shared_variances = (covariance_factor**2).sum(axis=1)
        per_sensor_variances = (self._parameter_jacobian[:, self._per_sensor_indices] ** 2).sum(axis=1)
        variances = shared_variances + per_sensor_variances + self._error.remainder
        all_moments = []
        for candidates, rows in zip(self._design_problem.candidate_sets, self._candidate_slices, strict=True):
            arrays = (self._simulation.outputs[rows], variances[rows], self._noise[rows] ** 2)
            all_moments.append(
                PredictiveMoments(*(array.reshape(len(candidates.candidate_points), -1) for array in arrays))
            )
        return all_moments

    def _build_jacobian(self, error: ErrorCovariance) -> Floats:
        """Return shape (outputs, unknowns)."""
        return np.hstack([self._parameter_jacobian[:, self._shared_indices], error.factor, self._table_factor])

    def _build_linear_model(self, error: ErrorCovariance) -> LinearModel:
        jacobian = self._build_jacobian(error)
        factors = [
            self._compute_candidate_information(candidates, rows, jacobian[rows], error.remainder[rows])
            for candidates, rows in zip(self._design_problem.candidate_sets, self._candidate_slices, strict=True)
        ]
        row_count = max(factor.shape[1] for factor in factors)
        padded_factors = [np.pad(factor, ((0, 0), (0, row_count - factor.shape[1]), (0, 0))) for factor in factors]
        independent_variances = extract_predictions(self._problem, error.remainder + self._table_variances)
        variance_floor = [independent_variances.get(name, 0.0) for name in self._design_problem.quantities_of_interest]
        return LinearModel(
            precision_factor=self._compute_precision_factor(jacobian, error.remainder + self._table_variances),
            information_factors=np.concatenate(padded_factors),
            quantity_gradients=self._compute_quantity_gradients(jacobian),
            variance_floor=np.array(variance_floor),
        )

    def _compute_quantity_gradients(self, jacobian: Floats) -> Floats:
        """Return shape (quantities, unknowns).

        The quantities are linear in the outputs, so one central difference covers the parameters and the errors.
        """
        z = self._simulation.z
        unknown_count = jacobian.shape[1]
        steps = np.eye(unknown_count) * _QUANTITY_DIFFERENCE_STEP
        z_steps = np.zeros((unknown_count, len(z)))
        z_steps[:, self._shared_indices] = steps[:, : len(self._shared_indices)]
        output_steps = steps @ jacobian.T
        forward_values = self._evaluate_quantities(z + z_steps, output_steps)
        backward_values = self._evaluate_quantities(z - z_steps, -output_steps)
        return np.nan_to_num(forward_values - backward_values).T / (2 * _QUANTITY_DIFFERENCE_STEP)

    def _evaluate_quantities(self, z: Floats, outputs: Floats) -> Floats:
        """Return shape (batch, quantities), from shapes (batch, parameters) and (batch, outputs)."""
        values = transform_to_parameters(self._problem, z) | extract_predictions(self._problem, outputs)
        columns = [
            values[name] if name in values else evaluate_direct_prediction(self._problem.predictions[name], values)
            for name in self._design_problem.quantities_of_interest
        ]
        return np.column_stack(columns)

    def _compute_precision_factor(self, jacobian: Floats, independent_variances: Floats) -> Floats:
        """Return the triangular factor of the precision from the prior and the existing measurements."""
        prior_factor = np.eye(jacobian.shape[1])
        block_count = self._design_problem.existing_block_count
        if not block_count:
            return prior_factor
        existing_problem = replace(self._problem, data_blocks=self._problem.data_blocks[:block_count])
        error = ErrorCovariance(jacobian[:, :0], independent_variances)
        whitening = create_likelihood(existing_problem, error).build_noise_whitening(
            transform_to_parameters(self._problem, self._simulation.z[None]), self._simulation.outputs[None]
        )
        whitened_jacobian = np.nan_to_num(whitening.whiten(jacobian[: self._existing_row_count].T).T)
        return np.asarray(np.linalg.qr(np.vstack([whitened_jacobian, prior_factor]), mode="r"))

    def _compute_candidate_information(
        self, candidates: CandidateSet, rows: slice, jacobian: Floats, independent_variances: Floats
    ) -> Floats:
        """Return the information factors of `candidates`, whose outputs `rows` the other arguments are restricted to.

        The independent part of the solver's error is taken as constant over a logger's times, which is the worst case.
        """
        values = self._simulation.values
        per_sensor_jacobian = self._parameter_jacobian[rows][:, self._per_sensor_indices]
        logger_times = candidates.candidate_points.logger_times
        drift = candidates.sensor_type.errors.drift
        is_drift_resolved = logger_times is not None and drift and drift.axis not in self._problem.domain.space_axes
        effects = self._list_sensor_effects(
            candidates.sensor_type.errors, rows, has_constant_drift=not is_drift_resolved
        )
        columns = np.column_stack([jacobian, np.sqrt(independent_variances), per_sensor_jacobian, *effects])
        whitened = (columns / self._noise[rows, None]).reshape(len(candidates.candidate_points), -1, columns.shape[1])
        if candidates.evaluation_times is not None and logger_times is not None:
            correlation_name = candidates.sensor_type.correlation_name
            correlation = values[correlation_name] if correlation_name else 0.0
            logger_drift = None
            if drift and is_drift_resolved:
                logger_drift = _build_logger_drift(drift, logger_times, float(np.median(self._noise[rows])))
            whitened = (
                build_logger_factor(candidates.evaluation_times, logger_times, correlation, logger_drift) @ whitened
            )
        experiment = self._problem.experiments[candidates.sensor_type.experiment_index]
        sources = self._problem.systems[experiment.system_index].point_sources
        whitened[candidates.candidate_points.is_near_source(sources, values, candidates.clearance)] = 0
        unknown_count = jacobian.shape[1]
        return compute_information_factors(whitened[..., :unknown_count], whitened[..., unknown_count:])

    def _list_sensor_effects(self, errors: BlockErrors, rows: slice, *, has_constant_drift: bool) -> list[Floats]:
        """Return the change of the outputs `rows` for one sd of each error that a new sensor has of its own."""
        names = list(self._problem.priors)
        effects = [
            z_sd * self._parameter_jacobian[rows, names.index(name)]
            for deviations in errors.deviations
            for name, z_sd in deviations.z_sds.items()
        ]
        if errors.displacements:
            effects += list(errors.displacements.sd * self._location_gradients[:, rows])
        constant_sizes = (errors.offsets, errors.drift if has_constant_drift else None)
        return effects + [np.full(len(self._noise[rows]), size.sd) for size in constant_sizes if size]

    @cached_property
    def _location_gradients(self) -> Floats:
        blocks = tuple(replace(block, may_be_correlated=True) for block in self._problem.data_blocks)
        problem = replace(self._problem, data_blocks=blocks)
        return compute_location_gradients(problem, self._simulation.check.fields, self._simulation.values)


def _build_logger_drift(size: DriftSize, logger_times: Floats, noise_sd: float) -> Drift:
    distances = np.diff(np.arange(len(logger_times)) if size.is_length_in_rows else logger_times)
    coefficients = np.r_[0, np.exp(-distances / size.length)]
    return Drift(np.ones(len(logger_times)), coefficients, (size.sd / noise_sd) ** 2 * (1 - coefficients**2))


def build_logger_factor(
    evaluation_times: Floats, logger_times: Floats, correlation: float, drift: Drift | None = None
) -> Floats:
    """Return the square matrix that gives a response at `evaluation_times` the information of all `logger_times`.

    It is the triangular factor of linear interpolation followed by whitening of AR(1) noise, or of white noise
    plus `drift`.
    """
    unit_responses = np.eye(len(evaluation_times))
    matrix = np.column_stack([np.interp(logger_times, evaluation_times, response) for response in unit_responses])
    innovation_sd = np.sqrt(max(1 - correlation**2, 1e-12))
    matrix[1:] = (matrix[1:] - correlation * matrix[:-1]) / innovation_sd
    if drift and len(matrix) > 1:
        matrix = DriftWhitening(drift).whiten(matrix.T).T
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def _compute_equivalent_noise(candidates: CandidateSet, outputs: Floats, noise: Floats) -> Floats:
    """Return the sd of Gaussian noise that leaves as much information as the sensors' own noise and censoring."""
    sensor_type = candidates.sensor_type
    if np.isinf([*sensor_type.censoring_limits, sensor_type.degrees_of_freedom]).all():
        return noise
    scales = np.where(np.isinf(noise), 1, noise)
    lower, upper = ((limit - outputs) / scales for limit in sensor_type.censoring_limits)
    return noise / np.sqrt(compute_relative_information(lower, upper, sensor_type.degrees_of_freedom))


def _forecast_solver_error(simulation: Simulation) -> ErrorCovariance:
    """Return the solver error that `infer` would be left with. With `max_points`, this refines `simulation`."""
    problem = simulation.problem
    if problem.has_fixed_points:
        fraction = 1.0
    elif problem.solver_settings.max_points:
        while _is_solver_error_significant(simulation) and simulation.refine_once():
            pass
        fraction = 1.0
    else:
        fraction = _REMAINING_ERROR_FRACTIONS.get(problem.domain.space.dimension, _DEFAULT_REMAINING_ERROR_FRACTION)
    error = simulation.check.error
    return ErrorCovariance(fraction * error.factor, fraction**2 * error.remainder)


def _is_solver_error_significant(simulation: Simulation) -> bool:
    noise = np.nan_to_num(simulation.noise, nan=np.inf)
    variance_ratios = simulation.check.error.variance[: len(noise)] / noise**2
    return bool(np.quantile(variance_ratios, 0.9) > _MAX_INSIGNIFICANT_VARIANCE_RATIO)


def _truncate_solver_error(error: ErrorCovariance, noise: Floats, independent_fraction: float) -> ErrorCovariance:
    """Keep the leading principal directions of the whitened error, and treat the rest as independent."""
    whitened_factor = error.factor[: len(noise)] / noise[:, None]
    eigenvalues, directions = np.linalg.eigh(whitened_factor.T @ whitened_factor)
    leading_directions = directions[:, eigenvalues > _MIN_ERROR_EIGENVALUE][:, -_MAX_ERROR_RANK:]
    factor = np.sqrt(1 - independent_fraction) * error.factor @ leading_directions
    independent_variances = np.maximum(error.variance - (factor**2).sum(axis=1), 0)
    return ErrorCovariance(factor, independent_variances)


def _compute_jacobian(simulation: Simulation, noise: Floats) -> Floats:
    """Return shape (outputs, parameters), by central differences, or one-sided ones next to a fold."""
    forward = simulation.forward
    z = simulation.z
    step = choose_difference_step(forward, _MIN_DIFFERENCE_STEP)
    offsets = step * np.eye(len(z))[forward.output_parameter_indices]
    derivatives = compute_directional_derivatives(forward, z, simulation.outputs, offsets, is_central=True)
    jacobian = np.zeros((forward.output_count, len(z)))
    jacobian[:, forward.output_parameter_indices] = derivatives.T
    _remove_spurious_rank(jacobian, forward.output_parameter_indices, noise, relative_error=30 * step**2)
    return jacobian


def _remove_spurious_rank(jacobian: Floats, columns: Indices, noise: Floats, *, relative_error: float) -> None:
    """Project out of `jacobian`, in place, the directions in which it is smaller than its `relative_error`.

    Where only a product of parameters is identifiable, the truncation error of the differences would otherwise seem to
    identify each of them.
    """
    measurement_jacobian = jacobian[: len(noise), columns]
    whitened = measurement_jacobian / noise[:, None]
    column_norms = np.linalg.norm(whitened, axis=0) + 1e-150
    normalised = whitened / column_norms
    row_norms = np.linalg.norm(normalised, axis=1)
    row_scales = np.maximum(row_norms, np.quantile(row_norms, 0.75) + 1e-150)
    equilibrated = normalised / row_scales[:, None]
    eigenvalues, directions = np.linalg.eigh(equilibrated.T @ equilibrated)
    null_space = directions[:, eigenvalues < relative_error**2 * eigenvalues.max(initial=0)]
    jacobian[: len(noise), columns] -= (measurement_jacobian / column_norms @ null_space) @ null_space.T * column_norms
