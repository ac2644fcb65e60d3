"""The current and the previous refinement level of each system, and the step to the next one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from probpde.errors import CheckFailure, FailureCode, SolveError, has_code
from probpde.inference.forward.forward_model import ForwardModel, SolveStatistics
from probpde.inference.forward.parameter_space import transform_state
from probpde.inference.refinement.error_budget import (
    MAX_QUADRATURE_LEVEL,
    SolverCheck,
    check_solvers,
    select_systems_to_refine,
)
from probpde.model.problem import InverseProblem
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Mean
from probpde.parallel.progress import ProgressCallback
from probpde.solvers.protocols import AbstractSolver, SupportsContinuation
from probpde.solvers.selection import ENGINE_MISMATCH, EngineSelector
from probpde.solvers.verification import VerifiedLevel

# The following are multiples of the noise sd over the measurements' sd, and limits on the product.
# The first level's tolerance is about what the noise will demand: enough to choose an engine and skip early levels.
_INITIAL_TOLERANCE_FACTOR = 0.3
_INITIAL_TOLERANCE_RANGE = (1e-4, 3e-2)
# Levels that differ by less than this need not converge steadily, since the noise hides the difference.
_CONVERGENCE_FLOOR_FACTOR = 0.1
_MAX_CONVERGENCE_FLOOR = 0.03


@dataclass(frozen=True)
class SolverHierarchy:
    forward: ForwardModel
    previous_solvers: Sequence[AbstractSolver]
    """For each system, the level against which its solver is checked."""
    convergence_floor: float
    failure: CheckFailure | None = None
    """A failure that no check of these levels would show again."""

    @classmethod
    def from_levels(
        cls,
        problem: InverseProblem,
        levels: Sequence[VerifiedLevel],
        statistics: SolveStatistics,
        convergence_floor: float,
        quadrature_level: int = 0,
    ) -> SolverHierarchy:
        """`levels` has one for each system."""
        solvers = [level.solver for level in levels]
        previous_solvers = [level.coarser_solver for level in levels]
        if problem.functions:
            solvers = [solver.without_continuation() for solver in solvers]
            previous_solvers = [solver.without_continuation() for solver in previous_solvers]
        has_mismatch = any(has_code(level.field.failure, FailureCode.ENGINE_MISMATCH) for level in levels)
        forward = ForwardModel(problem, solvers, statistics, quadrature_level)
        return cls(forward, previous_solvers, convergence_floor, ENGINE_MISMATCH if has_mismatch else None)

    @classmethod
    def from_coarse_forward(
        cls,
        coarse: ForwardModel,
        values: Values,
        relative_noise: float,
        progress: ProgressCallback,
        tolerance_factor: float = 1.0,
    ) -> SolverHierarchy:
        """Select each system's engine and first level at `values`.

        Args:
            coarse: The forward model of the mode search, whose solvers identify the branch.
            values: Near the main mode.
            relative_noise: The smallest noise sd over the measurements' sd.
            progress: Receives a message for each level.
            tolerance_factor: Loosens the tolerance of the first level.
        """
        scaled_noise = tolerance_factor * relative_noise
        tolerance = float(np.clip(_INITIAL_TOLERANCE_FACTOR * scaled_noise, *_INITIAL_TOLERANCE_RANGE))
        levels = []
        for system, solver in zip(coarse.problem.systems, coarse.solvers, strict=True):
            inputs: Values = {**values, **system.mixed_indicators}
            if isinstance(solver, SupportsContinuation):
                inputs = solver.find_regular_values(inputs)
            start = solver.solve(inputs).detached_mean if system.has_branches else None
            floor = _compute_convergence_floor(scaled_noise)
            levels.append(select_level(system, inputs, start, tolerance, floor, progress, solver))
        return cls.from_levels(coarse.problem, levels, coarse.statistics, _compute_convergence_floor(relative_noise))

    def check_state(self, state: Floats) -> SolverCheck:
        return check_solvers(self.forward, state, self._comparison_solvers, self.convergence_floor)

    def refine_worst_error(
        self, check: SolverCheck, noise: Floats | None = None, max_quadrature_level: int = MAX_QUADRATURE_LEVEL
    ) -> SolverHierarchy | None:
        """Return the hierarchy with a finer quadrature or finer solvers, or None at the limit.

        Args:
            check: It says which of the two errors is larger, and where the finer nodes are placed.
            noise: Each measurement's sd. If given, only the systems whose error matters beside it are refined.
            max_quadrature_level: The limit for observed integrals.
        """
        forward = self.forward
        if check.needs_finer_quadrature and forward.quadrature_level < max_quadrature_level:
            finer_forward = ForwardModel(
                forward.problem, forward.solvers, forward.statistics, forward.quadrature_level + 1
            )
            return replace(self, forward=finer_forward)
        if forward.problem.has_fixed_points:
            return None
        system_indices = None if noise is None else select_systems_to_refine(forward, check, noise)
        solvers = forward.create_finer_solvers(transform_state(forward.problem, check.state), system_indices)
        return None if solvers is None else self.with_finer_solvers(solvers)

    def with_next_engine(self, values: Values, progress: ProgressCallback) -> SolverHierarchy | None:
        """Return the first level of a later engine at `values`, or None if there is none or it would not pay.

        The global engine's rounding error is relative to the largest values of a field, whereas local stencils keep
        the digits of the smallest. In more than one dimension they need too many points for that.
        """
        problem = self.forward.problem
        system, *other_systems = problem.systems
        if other_systems or system.has_branches or system.domain.dimension > 1:
            return None
        selector = EngineSelector(system, {**values, **system.mixed_indicators}, progress, for_inference=True)
        if len(selector.engines) == 1 or selector.engines[0].name != self.forward.solvers[0].description["engine"]:
            return None
        selector.engines = selector.engines[1:]
        try:
            level = selector.refine_to_tolerance(_INITIAL_TOLERANCE_RANGE[0])
        except SolveError:
            return None
        if level.field.failure:
            return None
        forward = self.forward.with_solvers([level.solver])
        return replace(self, forward=forward, previous_solvers=[level.coarser_solver])

    def with_finer_solvers(self, solvers: Sequence[AbstractSolver]) -> SolverHierarchy:
        """Each of `solvers` is either the current one of its system or the next level."""
        forward = self.forward
        previous_solvers = [
            previous if solver is current else current
            for solver, current, previous in zip(solvers, forward.solvers, self.previous_solvers, strict=True)
        ]
        return replace(self, forward=forward.with_solvers(solvers), previous_solvers=previous_solvers)

    def with_reduced_solvers(self, states: Floats) -> SolverHierarchy:
        """Return the same levels with any reduced bases trained on `states`, of shape (n, state size)."""
        problem = self.forward.problem
        training_values = [transform_state(problem, state) for state in states]
        solvers = [solver.create_reduced_solver(training_values) for solver in self.forward.solvers]
        if solvers == list(self.forward.solvers):
            return self
        return replace(self, forward=self.forward.with_solvers(solvers))

    def with_problem(self, problem: InverseProblem) -> SolverHierarchy:
        """The same solvers, for a `problem` with the same equations."""
        return replace(self, forward=self.forward.with_problem(problem))

    @cached_property
    def _comparison_solvers(self) -> list[AbstractSolver]:
        """The previous level of a branch may have its folds elsewhere, so it solves only the linearisation."""
        return [
            solver.create_coarser_solver() if isinstance(solver, SupportsContinuation) else previous
            for solver, previous in zip(self.forward.solvers, self.previous_solvers, strict=True)
        ]


def select_level(
    system: PdeSystem,
    values: Values,
    start: Mean | None,
    tolerance: float,
    convergence_floor: float,
    progress: ProgressCallback,
    coarse_solver: AbstractSolver | None = None,
) -> VerifiedLevel:
    """Return a solver of `system` with the user's point count, or else one that meets `tolerance` at `values`.

    For nonlinear equations, `start` approximates the solution that is meant. A `coarse_solver` is given by a fit, which
    goes on to refine for its outputs, so `tolerance` then serves only to choose between engines.
    """
    selector = EngineSelector(system, values, progress, for_inference=True, start=start)
    if coarse_solver:
        selector.exclude_rejected_engines(coarse_solver)
    selector.convergence_floor = convergence_floor
    if system.has_fixed_points:
        return selector.solve_with_fixed_points()
    is_engine_decided = len(selector.engines) == 1 or selector.engines[0].is_conclusive
    # With branches or unknown functions each level costs new Jacobians, so it pays to skip the first ones.
    if coarse_solver and is_engine_decided and not (system.has_branches or system.functions):
        tolerance = max(tolerance, _INITIAL_TOLERANCE_RANGE[1])
    return selector.refine_to_tolerance(tolerance)


def _compute_convergence_floor(relative_noise: float) -> float:
    return min(_CONVERGENCE_FLOOR_FACTOR * relative_noise, _MAX_CONVERGENCE_FLOOR)
