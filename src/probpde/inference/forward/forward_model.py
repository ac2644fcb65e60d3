"""The forward model: from states to noise-free measurements, through a solver for each PDE system.

The *outputs* are all the measurements, followed by each prediction that needs the solution.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from probpde.errors import BranchEndError, SolveError, format_names
from probpde.inference.forward.parameter_space import (
    compute_parameter_values,
    realise_functions,
    transform_state,
    transform_to_parameters,
)
from probpde.inference.forward.readout import Readout
from probpde.inference.forward.solver_error import ErrorCovariance, factorise_field_covariance
from probpde.model.observations.observations import Observation
from probpde.model.priors.hierarchy import add_ancestors
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Mask, Values
from probpde.numerics.caching import BoundedCache
from probpde.numerics.functionals import Functionals
from probpde.numerics.step_budget import StepLimitError, count_steps
from probpde.parallel.jobs import Job
from probpde.solvers.protocols import AbstractField, AbstractSolver

# These limits are counts and not times, since they change the last digits. Each amounts to a few seconds of solves.
_MAX_WARM_UP_SOLVES = 500
_MAX_WARM_UP_POINTS = 150_000
# Smaller batches are steps along a path, where each solution is the best initial guess for the next.
_MIN_PARALLEL_BATCH = 8
# A scanned point becomes a start, and each mode is evaluated again under each new Σ, so recent results are kept.
_MAX_CACHED_SOLVES = 256
_MAX_CACHED_ENTRIES = 2_000_000

type ForwardMap = Callable[[Floats], Floats]
"""The solver or a surrogate: from states, with shape (batch, state size), to outputs, with shape (batch, outputs).

The status of a row is carried in the row, so that it survives stacking, indexing and interpolation. It is NaN if the
solve failed, and +inf if the equations have no solution; see `is_solved`, `has_failed` and `has_no_solution`.
"""
type Fields = Mapping[int, AbstractField]
"""The solution of each observed experiment, by the experiment's index."""


def is_solved(outputs: Floats) -> Mask:
    return np.isfinite(outputs[:, 0])


def has_failed(outputs: Floats) -> Mask:
    return np.isnan(outputs[:, 0])


def has_no_solution(outputs: Floats) -> Mask:
    return np.isposinf(outputs[:, 0])


def get_solved_predictions(problem: InverseProblem) -> dict[str, Observation]:
    """Return the predictions that need the solution, in their order among the outputs."""
    return {name: prediction for name, prediction in problem.predictions.items() if prediction.quantity.needs_solver}


def uses_adaptive_integrator(problem: InverseProblem) -> bool:
    """Such solves take about a hundred times as long as others, and the choice of steps makes their outputs jitter."""
    forms = (form for system in problem.systems if system.time for form in system.time.dae_forms.values())
    return not all(form.is_linear_time_invariant for form in forms)


class _SolveStatus(StrEnum):
    """A checkpoint restores a status as a plain string, so compare it by equality."""

    SOLVED = auto()
    FAILED = auto()
    NO_SOLUTION = auto()


class _SolveResult(NamedTuple):
    status: _SolveStatus
    solver_outputs: Floats | None = None
    error_message: str = ""


@dataclass
class SolveStatistics:
    """The count of solves and the last error, shared by the forward models of one run."""

    solve_count: int = 0
    last_failure: str = ""

    def add(self, other: SolveStatistics) -> None:
        self.solve_count += other.solve_count
        self.last_failure = other.last_failure or self.last_failure


@dataclass(frozen=True)
class ForwardEvaluation:
    """One solve, with what its adjoints need."""

    state: Floats
    values: dict[str, Any]
    fields: Fields
    outputs: Floats
    functionals: list[Functionals]
    """For each observation, the derivative of its outputs with respect to the solution."""


class ForwardModel:
    """A `ForwardMap` that solves the equations.

    Attributes:
        observations: Those of the data blocks, followed by the predictions that need the solution.
        output_count: The total size of `observations`.
        experiment_indices: The experiment of each output.
        output_parameter_indices: The parameters that the outputs depend on.
        noise_parameter_indices: The other parameters, which change at most the noise.
        readout_parameter_indices: The output parameters that need no solve, such as gains and offsets.
        solver_parameter_indices: The output parameters that need a solve.
        warm_up_solve_count: How many solves a stateful solver makes sequentially before any run on copies.
        max_step_count: A solve that needs more time steps counts as failed.
        cached_jacobian: For `PosteriorDensity.linearise`: the key of its last state, the Jacobian and the steps.
    """

    def __init__(
        self,
        problem: InverseProblem,
        solvers: Sequence[AbstractSolver],
        statistics: SolveStatistics,
        quadrature_level: int = 0,
        max_step_count: float = math.inf,
    ) -> None:
        """There is one solver for each system. `quadrature_level` applies to the integrals in the observations."""
        self.problem = problem
        self.solvers = solvers
        self.statistics = statistics
        self.quadrature_level = quadrature_level
        self.max_step_count = max_step_count
        self.observations = [block.observation for block in problem.data_blocks]
        self.observations += get_solved_predictions(problem).values()
        self.output_count = sum(observation.row_count for observation in self.observations)
        self.experiment_indices = np.concatenate(
            [np.full(observation.row_count, observation.experiment) for observation in self.observations]
        )
        self._observed_experiments = sorted({observation.experiment for observation in self.observations})

        self.readout = Readout(problem, self.observations)
        used_names = set(problem.solution_parameters).union(*(observation.names for observation in self.observations))
        used_names = add_ancestors(problem.priors, used_names)
        self.output_parameter_indices = np.flatnonzero([name in used_names for name in problem.priors])
        self.noise_parameter_indices = np.setdiff1d(np.arange(len(problem.priors)), self.output_parameter_indices)
        self.readout_parameter_indices = np.flatnonzero(
            [name in self.readout.parameter_names for name in problem.priors]
        )
        self.solver_parameter_indices = np.setdiff1d(self.output_parameter_indices, self.readout_parameter_indices)

        self.cached_jacobian: tuple[bytes, Floats, Floats] | None = None
        self._has_stateful_solver = any(solver.clone_for_worker() is not solver for solver in solvers)
        self._requested_solve_count = 0
        self.warm_up_solve_count: float = 0
        if self._has_stateful_solver:
            self.warm_up_solve_count = min(_MAX_WARM_UP_SOLVES, _MAX_WARM_UP_POINTS // self.point_count)
        self._job: Job[Floats, _SolveResult] | None = None
        self._batch_job: Job[Floats, list[_SolveResult]] | None = None
        cache_size = int(np.clip(_MAX_CACHED_ENTRIES // self.readout.size, 1, _MAX_CACHED_SOLVES))
        self._recent_solves = BoundedCache[bytes, Floats](cache_size)

    @property
    def point_count(self) -> int:
        return max(len(solver.points) for solver in self.solvers)

    @cached_property
    def batch_size(self) -> int:
        """How many states are solved together."""
        return min(solver.batch_size for solver in self.solvers)

    @property
    def label(self) -> object:
        """Identifies the discretisation in the label of a `Job`."""
        return [
            self.quadrature_level,
            str(self.max_step_count),
            *([solver.description, solver.points] for solver in self.solvers),
        ]

    def with_problem(self, problem: InverseProblem) -> ForwardModel:
        """Return the model of another `problem` with the same equations."""
        return ForwardModel(problem, self.solvers, self.statistics, self.quadrature_level)

    def with_solvers(self, solvers: Sequence[AbstractSolver]) -> ForwardModel:
        return ForwardModel(self.problem, solvers, self.statistics, self.quadrature_level)

    def with_step_limit(self, max_step_count: float) -> ForwardModel:
        """Return a model with this limit, which shares the recent solves of this one."""
        limited = ForwardModel(self.problem, self.solvers, self.statistics, self.quadrature_level, max_step_count)
        limited._recent_solves = self._recent_solves
        return limited

    def clone_for_worker(self) -> ForwardModel:
        """Return a copy whose solves leave this model's solvers and statistics unchanged."""
        return ForwardModel(
            self.problem,
            [solver.clone_for_worker() for solver in self.solvers],
            SolveStatistics(),
            self.quadrature_level,
            self.max_step_count,
        )

    def create_finer_solvers(
        self, values: Values, system_indices: Collection[int] | None = None
    ) -> list[AbstractSolver] | None:
        """Return `solvers` with those at `system_indices`, by default all, refined; None if none can be refined."""
        solvers = list(self.solvers)
        for index, system in enumerate(self.problem.systems):
            if system_indices is None or index in system_indices:
                solvers[index] = (
                    solvers[index].create_finer_solver({**values, **system.mixed_indicators}) or solvers[index]
                )
        return None if solvers == list(self.solvers) else solvers

    def build_solver_inputs(self, values: Values) -> dict[int, tuple[int, Values]]:
        """Return for each observed experiment its system's index, and `values` with the experiment's indicators."""
        inputs: dict[int, tuple[int, Values]] = {}
        for index in self._observed_experiments:
            experiment = self.problem.experiments[index]
            inputs[index] = (experiment.system_index, {**values, **experiment.indicators})
        return inputs

    def solve_experiments(self, values: Values, solvers: Sequence[AbstractSolver] = ()) -> dict[int, AbstractField]:
        """Solve each observed experiment, with `solvers` instead of this model's if they are given."""
        solvers = solvers or self.solvers
        return {
            index: solvers[system].solve(inputs) for index, (system, inputs) in self.build_solver_inputs(values).items()
        }

    def __call__(self, states: Floats) -> Floats:
        return self.apply_readout(states, self.compute_solver_outputs(states))

    def compute_solver_outputs(self, states: Floats) -> Floats:
        """Return the solver outputs, of shape (batch, readout.size), with each row's status as in `ForwardMap`.

        Rows of `states` that differ only in parameters that need no solve share one solve.
        """
        return self._compute_solver_outputs(states, may_use_cache=True)

    def evaluate_together(self, states: Floats) -> Floats:
        """Return the outputs of up to `batch_size` states, all from one batch and none from an earlier solve."""
        return self.apply_readout(states, self._compute_solver_outputs(states, may_use_cache=False))

    def _compute_solver_outputs(self, states: Floats, *, may_use_cache: bool) -> Floats:
        parameter_count = len(self.problem.priors)
        rows = np.column_stack([*transform_to_parameters(self.problem, states).values(), states[:, parameter_count:]])
        keys = rows[:, np.r_[self.solver_parameter_indices, parameter_count : rows.shape[1]]]
        indices_by_key: dict[bytes, list[int]] = {}
        for index, key in enumerate(keys):
            indices_by_key.setdefault(key.tobytes(), []).append(index)
        solver_outputs = np.full((len(states), self.readout.size), np.nan)
        pending_keys = []
        for key, indices in indices_by_key.items():
            if not may_use_cache or (cached := self._recent_solves.get(key)) is None:
                pending_keys.append(key)
            else:
                solver_outputs[indices] = cached
        results = self._solve_rows([rows[indices_by_key[key][0]] for key in pending_keys])
        for key, result in zip(pending_keys, results, strict=True):
            indices = indices_by_key[key]
            self.statistics.solve_count += 1
            match result.status:
                case _SolveStatus.SOLVED:
                    solver_outputs[indices] = result.solver_outputs
                    if may_use_cache and not self._has_stateful_solver:
                        self._recent_solves.put(key, solver_outputs[indices[0]].copy())
                case _SolveStatus.NO_SOLUTION:
                    solver_outputs[indices] = np.inf
                case _SolveStatus.FAILED:
                    self._record_failure(result.error_message, self._name_parameters(rows[indices[0]]))
        return solver_outputs

    def apply_readout(self, states: Floats, solver_outputs: Floats) -> Floats:
        """Return the outputs, given the `solver_outputs` of each row of `states`."""
        if not len(self.readout_parameter_indices):
            return self._damp_curvature(solver_outputs)
        outputs = self.readout.compute_outputs(transform_to_parameters(self.problem, states), solver_outputs)
        failed_states = states[has_failed(outputs) & is_solved(solver_outputs)]
        if len(failed_states):
            self._record_failure(
                "an observed quantity has no finite value", compute_parameter_values(self.problem, failed_states[0])
            )
        return self._damp_curvature(outputs)

    def _damp_curvature(self, outputs: Floats) -> Floats:
        structure = self.problem.error_structure
        return structure.damp_curvature(outputs) if structure else outputs

    def _solve_rows(self, rows: Sequence[Floats]) -> Iterator[_SolveResult]:
        """Each row holds the parameters in their own units, followed by the functions' coefficients."""
        if self.batch_size > 1 and rows:
            # The batches depend only on the rows, so the results do not depend on the number of workers.
            batches = np.array_split(np.array(rows), math.ceil(len(rows) / self.batch_size))
            self._batch_job = self._batch_job or Job(self.clone_for_worker()._solve_batch, self.label, [_SolveResult])
            yield from itertools.chain.from_iterable(self._batch_job.map(batches))
            return
        sequential_count = self._count_sequential_solves(len(rows))
        if sequential_count:
            self._job = None
            yield from (self._solve_row(self.solvers, row) for row in rows[:sequential_count])
        if parallel_rows := rows[sequential_count:]:
            self._job = self._job or Job(self.clone_for_worker()._solve_row_on_copies, self.label, [_SolveResult])
            yield from self._job.map(parallel_rows)

    def _count_sequential_solves(self, batch_size: int) -> int:
        """Return how many of the next `batch_size` solves must run sequentially in this process.

        Sequential solves add continuation points and folds to a `BranchSolver`'s cache; the others run on copies.
        Batches smaller than `_MIN_PARALLEL_BATCH` and the first `warm_up_solve_count` solves are sequential. The cache
        gains little after those, so only about √n of n solves are. Returns 0 for stateless solvers.
        """
        if not self._has_stateful_solver:
            return 0
        previous_count = self._requested_solve_count
        self._requested_solve_count += batch_size
        if batch_size < _MIN_PARALLEL_BATCH:
            return batch_size
        warm_up_count = self.warm_up_solve_count - previous_count
        square_root_count = math.isqrt(self._requested_solve_count) - math.isqrt(previous_count)
        return int(min(max(warm_up_count, square_root_count), batch_size))

    def _solve_row_on_copies(self, row: Floats) -> _SolveResult:
        return self._solve_row([solver.clone_for_worker() for solver in self.solvers], row)

    def _solve_row(self, solvers: Sequence[AbstractSolver], row: Floats) -> _SolveResult:
        values = self._realise_row(row)
        return self._read_outputs(values, lambda: self.solve_experiments(values, solvers))

    def _solve_batch(self, rows: Floats) -> list[_SolveResult]:
        all_values = [self._realise_row(row) for row in rows]
        all_inputs = [self.build_solver_inputs(values) for values in all_values]
        try:
            # Not all the members can share their steps.
            with count_steps(self.max_step_count * math.sqrt(len(rows))):
                results = {
                    index: self.solvers[system].solve_batch([inputs[index][1] for inputs in all_inputs])
                    for index, (system, _) in all_inputs[0].items()
                }
        except StepLimitError as error:
            if len(rows) == 1:
                return [_SolveResult(_SolveStatus.FAILED, error_message=str(error))]
            return [self._solve_row(self.solvers, row) for row in rows]

        def get_fields(row_index: int) -> Fields:
            fields = {}
            for index, batch in results.items():
                if isinstance(field := batch[row_index], SolveError):
                    raise field
                fields[index] = field
            return fields

        return [self._read_outputs(values, partial(get_fields, index)) for index, values in enumerate(all_values)]

    def _realise_row(self, row: Floats) -> Values:
        return self._name_parameters(row) | realise_functions(self.problem, row)

    def _read_outputs(self, values: Values, get_fields: Callable[[], Fields]) -> _SolveResult:
        try:
            with np.errstate(all="ignore"), count_steps(self.max_step_count):
                solver_outputs = self.readout.compute_solver_outputs(get_fields(), values, self.quadrature_level)
        except BranchEndError:
            return _SolveResult(_SolveStatus.NO_SOLUTION)
        except (SolveError, StepLimitError) as error:
            return _SolveResult(_SolveStatus.FAILED, error_message=str(error))
        return _SolveResult(_SolveStatus.SOLVED, solver_outputs)

    def _name_parameters(self, row: Floats) -> dict[str, float]:
        return dict(zip(self.problem.priors, row[: len(self.problem.priors)].tolist(), strict=True))

    def _record_failure(self, message: str, values: Values) -> None:
        assignments = format_names((f"{name} = {value:.4g}" for name, value in values.items()), 8)
        self.statistics.last_failure = f"{message}, for {assignments}" if values else message

    def evaluate_outputs(self, values: Values) -> Floats:
        """Return the outputs for `values`, solved in this process. A failure raises `SolveError`."""
        self.statistics.solve_count += 1
        with np.errstate(all="ignore"):
            outputs = self.evaluate_observations(self.solve_experiments(values), values)[0]
        return self._damp_curvature(outputs[None])[0]

    def evaluate_state(self, state: Floats) -> ForwardEvaluation:
        """Solve in this process, and keep the fields. A failure raises `SolveError`."""
        values = transform_state(self.problem, state)
        self.statistics.solve_count += 1
        with np.errstate(all="ignore"):
            fields = self.solve_experiments(values)
            return ForwardEvaluation(state, values, fields, *self.evaluate_observations(fields, values))

    def try_evaluate_state(self, state: Floats) -> ForwardEvaluation | None:
        try:
            return self.evaluate_state(state)
        except SolveError as error:
            self._record_failure(str(error), compute_parameter_values(self.problem, state))
            return None

    def evaluate_observations(
        self, fields: Fields, values: Values, extra_levels: int = 0
    ) -> tuple[Floats, list[Functionals]]:
        """Return the outputs, and each observation's derivative with respect to the solution.

        `extra_levels` is added to the quadrature level.
        """
        evaluations = [
            observation.evaluate(
                values, fields[observation.experiment].evaluate_mean, self.quadrature_level + extra_levels
            )
            for observation in self.observations
        ]
        for observation, (quantity, _) in zip(self.observations, evaluations, strict=True):
            if not np.isfinite(quantity).all():
                raise SolveError(f"{observation.text} has no finite value")
        outputs = np.concatenate([quantity for quantity, _ in evaluations])
        return outputs, [functionals for _, functionals in evaluations]

    def evaluate_quadratures(self, fields: Fields, values: Values) -> list[Floats]:
        """Return the outputs under the current rule and two finer ones, or an empty list if there is no integral."""
        if not any(observation.quantity.has_integrals for observation in self.observations):
            return []
        return [self.evaluate_observations(fields, values, extra_levels)[0] for extra_levels in range(3)]

    def stack_functionals(self, functionals: Sequence[Functionals], experiment_index: int) -> Functionals:
        """Stack those of `functionals`, which has an item for each observation, that belong to one experiment."""
        pairs = zip(self.observations, functionals, strict=True)
        return Functionals.from_blocks(
            [item for observation, item in pairs if observation.experiment == experiment_index]
        )

    def compute_error_covariance(self, fields: Fields, values: Values) -> ErrorCovariance:
        """Return the covariance of the outputs' discretisation error, with the experiments independent."""
        measurement_count = sum(len(block.values) for block in self.problem.data_blocks)
        observation_functionals = self.evaluate_observations(fields, values)[1]
        factors = []
        remainder = np.zeros(self.output_count)
        for index, field in fields.items():
            functionals = self.stack_functionals(observation_functionals, index)
            rows = np.flatnonzero(self.experiment_indices == index)
            prediction_count = int(np.sum(rows >= measurement_count))
            error = factorise_field_covariance(field, functionals, prediction_count=prediction_count)
            if len(fields) == 1:
                return error
            factor = np.zeros((self.output_count, error.factor.shape[1]))
            factor[rows] = error.factor
            factors.append(factor)
            remainder[rows] = error.remainder
        return ErrorCovariance(np.hstack(factors), remainder)
