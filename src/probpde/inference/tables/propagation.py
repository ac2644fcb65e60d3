"""The covariance that noise in the tables gives the outputs, linearised at a mode."""

import contextlib
from dataclasses import dataclass, replace

import numpy as np

from probpde.errors import SolveError
from probpde.inference.density.likelihood import MeasurementCovariance
from probpde.inference.density.posterior_density import PosteriorDensity, invert_precision
from probpde.inference.forward.parameter_space import transform_to_parameters
from probpde.inference.optimisation.batch_optimisation import optimise_noise_parameters
from probpde.inference.optimisation.modes import AbstractMode
from probpde.inference.refinement.error_budget import create_plug_in_target
from probpde.inference.tables.expansion import TableExpansion
from probpde.inference.tables.responses import TableResponses
from probpde.model.observations.table_error import TableError
from probpde.numerics.arrays import Floats

_PROBE_COUNT = 4
# Estimated noise is ignored if it adds less than this fraction to the variance of the residuals and of each quantity.
_MIN_VARIANCE_FRACTION = 0.05
# In multiplications for each evaluation of a likelihood whose covariance changes with the parameters.
_MAX_FACTORISATION_COST = 1.5e6
_MIN_RANK = 16
# In prior sds, and in posterior sds: the step of the responses' derivatives in the parameters.
_STEP_RANGE = (1e-3, 0.02)
_STEP_SD_COUNT = 5
# The relative change of the responses beyond which they are computed again at a new mode.
_MAX_RESPONSE_CHANGE = 0.15


@dataclass(frozen=True)
class TablePropagation:
    error: TableError
    state: Floats
    """The mode at which `error` was computed."""
    change_metric: Floats
    """Shape (parameters, parameters): gives the squared relative change of the responses for a step of the state."""

    def is_outdated(self, state: Floats) -> bool:
        step = (state - self.state)[: len(self.change_metric)]
        return bool(step @ self.change_metric @ step > _MAX_RESPONSE_CHANGE**2)


def propagate_table_noise(target: PosteriorDensity, mode: AbstractMode) -> TablePropagation | None:
    """Return the error that the noisy tables cause at `mode`, or None if it is estimated and negligible.

    Raises:
        SolveError: If the effect of the noise cannot be computed.
    """
    return _Propagator(target, mode).propagate_noise()


class _Propagator:
    def __init__(self, target: PosteriorDensity, mode: AbstractMode) -> None:
        self._forward = target.forward
        self._problem = target.forward.problem
        self._state = mode.state
        self._outputs = mode.linearisation.outputs
        self._count = target.likelihood.measurement_count
        self._jacobian = mode.linearisation.jacobian[mode.varying_indices]
        values = transform_to_parameters(self._problem, mode.state[None])
        whitening = target.likelihood.build_noise_whitening(values, self._outputs[None])
        self._expansion = TableExpansion(target.forward, mode.state, whitening)
        self._noise = self._expansion.noise

    def propagate_noise(self) -> TablePropagation | None:
        tables = self._problem.noisy_tables
        probe_solver = self._expansion.create_probe_solver(_PROBE_COUNT)
        probes = probe_solver.compute_responses(self._state)
        if all(table.is_estimated for table in tables) and self._is_negligible(probes):
            return None
        factor, rest = self._expansion.compute_factor(self._choose_max_rank())
        remainder = (rest**2).sum(axis=0)
        covariance = self._build_covariance(factor, remainder)
        factor = np.vstack([factor, self._match_estimates(rest, covariance)])
        mean, change_metric = self._estimate_attenuation(probe_solver, probes, covariance)
        return TablePropagation(TableError(factor.T, remainder, mean), self._state, change_metric)

    def _is_negligible(self, probes: Floats) -> bool:
        measured = probes[:, : self._count]
        gain, covariance = self._compute_gain(self._noise)
        shifts = measured @ gain.T
        gradients = np.hstack([np.eye(len(covariance)), self._jacobian[:, self._count :]])
        changes = shifts @ gradients
        changes[:, len(covariance) :] -= probes[:, self._count :]
        variances = np.sum(gradients * (covariance @ gradients), axis=0)
        is_significant = np.mean(changes**2, axis=0) > _MIN_VARIANCE_FRACTION * variances
        misfit = self._noise.compute_misfits(measured).mean()
        return bool(misfit < _MIN_VARIANCE_FRACTION * self._count and not is_significant.any())

    def _choose_max_rank(self) -> int | None:
        blocks = self._problem.data_blocks
        if all(block.is_gaussian and block.noise_names <= block.observation.columns.keys() for block in blocks):
            return None
        ranks = np.arange(np.cbrt(_MAX_FACTORISATION_COST))
        return max(_MIN_RANK, int(np.sum(ranks**2 * (self._count + ranks) < _MAX_FACTORISATION_COST)))

    def _build_covariance(self, factor_rows: Floats, remainder: Floats) -> MeasurementCovariance:
        """Any noise parameters are estimated again, since with exact tables they absorbed the tables' noise."""
        table_error = TableError(factor_rows.T, remainder, np.zeros(len(remainder)))
        target = create_plug_in_target(self._forward.with_problem(replace(self._problem, table_error=table_error)))
        state = self._state
        # An unknown function fits part of the noise at the mode, which would make this estimate too small.
        if not self._problem.functions:
            state = optimise_noise_parameters(target, state[None], self._outputs[None])[0][0]
        return target.likelihood.build_covariance_at(state, self._outputs)

    def _compute_gain(self, covariance: MeasurementCovariance) -> tuple[Floats, Floats]:
        """Return the derivative of the estimates in the measurements, and the covariance of the estimates."""
        jacobian = self._jacobian[:, : self._count]
        weighted = covariance.solve(jacobian)
        posterior_covariance = invert_precision(weighted @ jacobian.T + np.eye(len(jacobian)))
        return posterior_covariance @ weighted, posterior_covariance

    def _match_estimates(self, rest: Floats, covariance: MeasurementCovariance) -> Floats:
        """Return further rows of the factor, for what the rows `rest` add to the estimates beyond independent noise.

        They lie along the Jacobian, so no weighting of the measurements can remove them.
        """
        gain, posterior_covariance = self._compute_gain(covariance)
        root = np.linalg.cholesky(posterior_covariance)
        whitened_gain = np.linalg.solve(root, gain)
        measured = rest[:, : self._count]
        shifts = measured @ whitened_gain.T
        independent_part = whitened_gain * (measured**2).sum(axis=0) @ whitened_gain.T
        eigenvalues, eigenvectors = np.linalg.eigh(shifts.T @ shifts - independent_part)
        is_significant = eigenvalues > _MIN_VARIANCE_FRACTION**2
        rows = (root @ eigenvectors[:, is_significant] * np.sqrt(eigenvalues[is_significant])).T @ self._jacobian
        rows[:, self._count :] = 0
        return rows

    def _estimate_attenuation(
        self, solver: TableResponses, probes: Floats, covariance: MeasurementCovariance
    ) -> tuple[Floats, Floats]:
        """Return `TableError.mean` and `TablePropagation.change_metric`.

        The Jacobian contains the tables' noise, as the residuals do, so the score has the mean −tr(∂Sᵀ C⁻¹ S) for the
        responses S. This biases the estimates towards values that damp the noise. `probes` estimate the trace.
        """
        _, posterior_covariance = self._compute_gain(covariance)
        whitened = covariance.whiten(probes[:, : self._count])
        derivatives = np.zeros((len(self._problem.priors), whitened.size))
        for index in self._forward.output_parameter_indices:
            step = np.clip(_STEP_SD_COUNT * np.sqrt(posterior_covariance[index, index]), *_STEP_RANGE)
            state = self._state.copy()
            state[index] += step
            # Beyond a fold or the edge of the solvable values, this parameter goes without the correction.
            with contextlib.suppress(SolveError):
                changes = solver.compute_responses(state) - probes
                derivatives[index] = covariance.whiten(changes[:, : self._count]).ravel() / step
        traces = derivatives @ whitened.ravel() / len(probes)
        mean = -(posterior_covariance[:, : len(traces)] @ traces) @ self._jacobian
        mean[self._count :] = 0
        return mean, derivatives @ derivatives.T / (np.sum(whitened**2) + len(probes))
