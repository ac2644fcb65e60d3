"""The response of the outputs to given changes of the tables' rows, by finite differences."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from probpde.errors import SolveError
from probpde.inference.density.likelihood import MeasurementCovariance
from probpde.inference.forward.forward_model import ForwardModel
from probpde.inference.forward.parameter_space import transform_state
from probpde.inference.refinement.solver_hierarchy import select_level
from probpde.model.building.table_variants import TableOffsets, add_table_perturbations, get_amplitude_name
from probpde.numerics.arrays import Floats, Values
from probpde.parallel.progress import ignore_progress
from probpde.solvers.protocols import AbstractField
from probpde.solvers.selection import EngineSelector

# Of perturbations that are as large as the noise. A shorter step would be lost in the jitter of adaptive time steps.
_DIFFERENCE_STEP = 0.3
_INITIAL_TOLERANCE = 0.02
# The change of a response between two levels, relative to itself, below which the coarser level is used.
_MAX_RELATIVE_ERROR = 0.1
# As a chi-squared over all measurements: a change this small is negligible, whatever the response.
_NEGLIGIBLE_MISFIT = 0.01
_MAX_REFINEMENT_COUNT = 6


class TableResponses:
    """Solvers of the problem in which each of some perturbations of the tables has an amplitude."""

    def __init__(
        self, forward: ForwardModel, state: Floats, perturbations: Sequence[TableOffsets], noise: MeasurementCovariance
    ) -> None:
        """Select the solvers at `state`, and refine them until the responses converge when whitened by `noise`.

        Raises:
            SolveError: If a solve fails, or the responses do not converge.
        """
        self._problem = forward.problem
        self._names = [get_amplitude_name(index) for index in range(len(perturbations))]
        problem = add_table_perturbations(self._problem, perturbations)
        # Irregular weights keep the perturbations from cancelling, so the nodes suit all of them.
        mixture = np.random.default_rng(0).choice([-1.0, 1.0], len(self._names)) / np.sqrt(len(self._names))
        values = transform_state(self._problem, state)
        mixed_values = values | dict(zip(self._names, (_DIFFERENCE_STEP * mixture).tolist(), strict=True))
        solvers = []
        for system_index, system in enumerate(problem.systems):
            # Perturbing a table may split a group of experiments, but the experiments keep their order.
            index = next(index for index, item in enumerate(problem.experiments) if item.system_index == system_index)
            fit_solver = forward.solvers[self._problem.experiments[index].system_index]
            inputs = {**mixed_values, **system.mixed_indicators}
            if system.has_branches or system.has_fixed_points:
                start = fit_solver.solve(values).detached_mean if system.has_branches else None
                level = select_level(system, inputs, start, _INITIAL_TOLERANCE, _INITIAL_TOLERANCE, ignore_progress)
                solvers.append(level.solver)
            else:
                selector = EngineSelector(system, inputs, ignore_progress, for_inference=True)
                selector.exclude_rejected_engines(fit_solver)
                solvers.append(selector.create_coarse_solver())
        self._forward = ForwardModel(problem, solvers, forward.statistics, forward.quadrature_level)
        if problem.has_fixed_points:
            return
        count = noise.noise_whitening.sd.shape[1]
        fit_outputs = forward(state[None])[0, :count]
        outputs, response = self._differentiate(self._forward, state, mixture[None])
        for _ in range(_MAX_REFINEMENT_COUNT):
            finer_solvers = self._forward.create_finer_solvers(mixed_values)
            if finer_solvers is None and problem.solver_settings.max_points:
                return
            if finer_solvers is None:
                break
            finer = self._forward.with_solvers(finer_solvers)
            finer_outputs, finer_response = self._differentiate(finer, state, mixture[None])
            sizes = noise.compute_misfits(np.vstack([finer_response[:, :count], fit_outputs - fit_outputs.mean()]))
            # Two coarse levels may both miss the signal, so the outputs must also be near those of the fit.
            changes = np.vstack([(finer_response - response)[:, :count], outputs[:count] - fit_outputs])
            if np.all(noise.compute_misfits(changes) < _MAX_RELATIVE_ERROR**2 * sizes + [_NEGLIGIBLE_MISFIT, count]):
                return
            self._forward = finer
            outputs = finer_outputs
            response = finer_response
        raise SolveError(
            f"their effect on the measurements does not converge with {self._forward.point_count:,} points"
        )

    def compute_responses(self, state: Floats) -> Floats:
        """Return the change of the outputs for each perturbation, with shape (perturbations, outputs)."""
        return self._differentiate(self._forward, state, np.eye(len(self._names)))[1]

    def _differentiate(self, forward: ForwardModel, state: Floats, amplitudes: Floats) -> tuple[Floats, Floats]:
        """Return the unperturbed outputs, and the response to each row of `amplitudes`.

        Each batch includes the unperturbed tables, so that a difference is between solves with the same time steps.
        """
        values = transform_state(self._problem, state)

        def bind_amplitudes(row: Floats) -> Values:
            return values | dict(zip(self._names, (_DIFFERENCE_STEP * row).tolist(), strict=True))

        differences = []
        batch_count = 1 if forward.batch_size == 1 else math.ceil(len(amplitudes) / forward.batch_size)
        for rows in np.array_split(amplitudes, batch_count):
            results = _iterate_outputs(forward, [bind_amplitudes(row) for row in [0 * rows[0], *rows]])
            if isinstance(unperturbed := next(results), SolveError):
                raise unperturbed
            outputs = unperturbed
            for row, result in zip(rows, results, strict=True):
                if isinstance(result, SolveError):
                    differences.append(outputs - forward.evaluate_outputs(bind_amplitudes(-row)))
                else:
                    differences.append(result - outputs)
        return outputs, np.array(differences) / _DIFFERENCE_STEP


def _iterate_outputs(forward: ForwardModel, members: Sequence[Values]) -> Iterator[Floats | SolveError]:
    """Solve in this process. A `Job` would confuse the problems of different perturbations in its checkpoint."""
    batch_size = 1 if forward.batch_size == 1 else len(members)
    for batch in itertools.batched(members, batch_size, strict=False):
        forward.statistics.solve_count += len(batch)
        inputs = [forward.build_solver_inputs(values) for values in batch]
        with np.errstate(all="ignore"):
            results = {
                index: forward.solvers[system_index].solve_batch([item[index][1] for item in inputs])
                for index, (system_index, _) in inputs[0].items()
            }
        for member_index, values in enumerate(batch):
            yield _read_outputs(forward, {index: fields[member_index] for index, fields in results.items()}, values)


@np.errstate(all="ignore")
def _read_outputs(
    forward: ForwardModel, results: Mapping[int, AbstractField | SolveError], values: Values
) -> Floats | SolveError:
    fields = {}
    for index, result in results.items():
        if isinstance(result, SolveError):
            return result
        fields[index] = result
    try:
        return forward.evaluate_observations(fields, values)[0]
    except SolveError as error:
        return error
