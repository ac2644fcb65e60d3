"""Refinement to a tolerance with the engine that reaches it most cheaply, cross-checked against the other engines."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from probpde.errors import CheckFailure, FailureCode, SolveError, SpuriousSolutionError, UndefinedError, has_code
from probpde.gp.devices import get_device
from probpde.model.schema import SolverSpec
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Values
from probpde.numerics.functionals import Functionals, Mean
from probpde.parallel.progress import ProgressCallback
from probpde.solvers.discrete_equations import AbstractLinearisableSolver, FixedLinearisationPoint
from probpde.solvers.engines import (
    GLOBAL_UNKNOWN_BUDGET,
    Engine,
    SolverOptions,
    list_reserve_engines,
    needs_adaptive_engine,
    select_engines,
    select_engines_at,
)
from probpde.solvers.global_engine.settings import validate_kernel
from probpde.solvers.nonlinear.branches import create_branch_solver
from probpde.solvers.protocols import AbstractField, AbstractSolver
from probpde.solvers.verification import (
    Level,
    VerifiedLevel,
    compute_output_sd,
    iterate_levels,
    verify_fixed_solver,
    verify_level,
)

ENGINE_MISMATCH = CheckFailure(FailureCode.ENGINE_MISMATCH, "two engines disagree by more than their error estimates")

# The relative sd that suffices for exploring the parameter space.
_MAX_COARSE_SD = 0.03
# The point budget of such a solver in dimensions that `GLOBAL_UNKNOWN_BUDGET` does not list.
_DEFAULT_COARSE_POINTS = 1000
# The same for an engine with reduced bases.
_MAX_COARSE_UNKNOWNS = 1600
# In combined sds: the RMS difference between two verified solutions above which neither can be trusted.
_MAX_ENGINE_DISCREPANCY = 4
# The same for one coarse solve, whose sd is unverified and so has a wider margin and a floor, which is a fraction of
# the field's sd. A larger discrepancy has the second engine refined to the tolerance.
_MAX_COARSE_DISCREPANCY = 10
_MIN_COARSE_SD = 0.005
# An engine that stopped within this factor of the tolerance may only have been slow, and resumes if the others fail.
_MAX_SD_RATIO_TO_RESUME = 100
# How many levels may be tried for one that has the required branch. The last engine has no fallback, so it gets more.
_BRANCH_LEVELS = 2
_BRANCH_LEVELS_OF_LAST_ENGINE = 5
# Comparisons between engines use every third probe point.
_PROBE_STEP = 3


def list_allowed_engines(pde_system: PdeSystem) -> list[str]:
    """Return the names of the engines that the settings allow, in the order in which they are tried."""
    return [engine.name for engine in select_engines(pde_system)]


def prefer_adjoint_engine(pde_system: PdeSystem) -> SolverSpec:
    """Return solver settings in which the first allowed engine has adjoints, if any has.

    Those engines also need no more smoothness than a Matérn function has.
    """
    engines = select_engines(pde_system)
    selected = next((engine for engine in engines if engine.has_adjoint), engines[0])
    if selected is engines[0]:
        return pde_system.solver_settings
    return pde_system.solver_settings.model_copy(update={"engine": selected.name})


def validate_solver_settings(pde_system: PdeSystem) -> None:
    """Raise `InputError` if the device, the kernel or the engine in [solver] cannot be used."""
    get_device(pde_system.solver_settings.device)
    validate_kernel(pde_system)
    select_engines(pde_system)


@dataclass
class _Refinement:
    """One engine's sequence of levels, which can be paused and resumed."""

    engine: Engine
    remaining_levels: Iterator[VerifiedLevel]
    levels: list[VerifiedLevel]

    def meets_tolerance(self, tolerance: float) -> bool:
        return bool(self.levels) and self.levels[-1].meets_tolerance(tolerance)


class EngineSelector:
    """Selects an engine for one PDE system at one set of parameter values, and refines it."""

    def __init__(
        self,
        pde_system: PdeSystem,
        values: Values,
        progress: ProgressCallback,
        *,
        for_inference: bool = False,
        start: Mean | None = None,
    ) -> None:
        """For a steady nonlinear system, `start` approximates the required solution."""
        self.pde_system = pde_system
        self.values = values
        self.progress = progress
        self._options = SolverOptions(for_inference, FixedLinearisationPoint(start) if start else None)
        self.engines = select_engines_at(pde_system, values, for_inference=for_inference)
        self.convergence_floor = 0.0
        """Levels that differ by less than this fraction of the field's sd need not converge monotonically."""
        self.solve_error: SolveError | None = None
        """The last error that ended an engine's refinement."""

    def exclude_rejected_engines(self, coarse_solver: AbstractSolver) -> None:
        """Skip the engines that were already passed over for `coarse_solver`, at a looser tolerance."""
        self._options = replace(self._options, coarse_solver=coarse_solver)
        # In one dimension the first engine depends on the values, so it may not have been offered the coarse solve.
        offered = select_engines(self.pde_system)
        names = [engine.name for engine in offered]
        selected_name = coarse_solver.description["engine"]
        if self.pde_system.is_linear and selected_name in names:
            rejected = offered[: names.index(selected_name)]
            self.engines = [engine for engine in self.engines if engine not in rejected]

    def create_coarse_solver(self) -> AbstractSolver:
        """Return a cheap solver for exploring other parameter values, which is therefore not fitted to these."""
        if self.engines[0].is_conclusive and not self.pde_system.has_fixed_points:
            with self._record_solve_error(self.engines[0]):
                return self._refine_for_exploring(self.engines[0])
            if len(self.engines) == 1 and self.solve_error:
                raise self.solve_error
            self.engines = self.engines[1:]
        for engine in self.engines:
            solver = engine.create_unfitted_solver(self.pde_system, self.values)
            if solver is not None and (len(self.engines) == 1 or self._is_adequate_for_exploring(solver)):
                return solver
        if self.pde_system.has_fixed_points or len(self.engines) == 1:
            return self._create_solver(self.engines[-1])
        max_points = GLOBAL_UNKNOWN_BUDGET.get(self.pde_system.domain.dimension, _DEFAULT_COARSE_POINTS)
        return self.refine_to_tolerance(_MAX_COARSE_SD, cross_check=False, max_points=max_points).solver

    def create_initial_solver(self) -> AbstractSolver:
        """Return the first engine's first level, unverified."""
        return self._create_solver(self.engines[0])

    def solve_with_fixed_points(self) -> VerifiedLevel:
        """Solve with the requested points, on the first engine whose solution is verified."""
        follows_branch = self._options.for_inference and self._options.linearisation_point is not None
        levels = []
        for engine in self.engines:
            is_last = engine is self.engines[-1]
            with self._record_solve_error():
                solver = self._create_solver(engine)
                self.progress(f"Solving with {solver.resolution}, and checking")
                max_points = np.inf if is_last else engine.get_point_budget(self.pde_system)
                field = verify_fixed_solver(self.pde_system, solver, self.values, max_points)
                level = VerifiedLevel(solver, solver, field, 1)
                # Near an engine's resolution limit Newton's method barely converges, and could not follow a branch.
                if follows_branch and not is_last and not level.meets_tolerance(engine.max_sd_for_inference):
                    continue
                levels.append(level)
                if field.failure is None:
                    break
        return self._select_best(levels)

    def refine_to_tolerance(
        self, tolerance: float, *, cross_check: bool = True, max_points: float = np.inf
    ) -> VerifiedLevel:
        """Refine each engine in turn until one meets `tolerance`.

        Args:
            tolerance: The required relative sd.
            cross_check: Whether to compare the solution with those of the later engines.
            max_points: Refinement stops before a level would have more points.

        Returns:
            The level that meets `tolerance`, or else the best one.
        """
        refinements = [_Refinement(engine, self._iterate_levels(engine, max_points), []) for engine in self.engines]
        *preferred, fallback = refinements
        for index, refinement in enumerate(preferred):
            engine_tolerance = tolerance
            if self._options.for_inference and cross_check:
                engine_tolerance = min(tolerance, refinement.engine.max_sd_for_inference)
            self._add_levels(refinement, engine_tolerance, may_stop_early=True)
            if self._is_conclusive(refinement):
                return (
                    refinement.levels[-1]
                    if refinement.meets_tolerance(tolerance)
                    else self._select_best(refinement.levels)
                )
            if refinement.meets_tolerance(engine_tolerance):
                level = refinement.levels[-1]
                return self._cross_check(level, refinements[index + 1 :], tolerance) if cross_check else level
        self._add_levels(fallback, tolerance, may_stop_early=fallback.engine.is_conclusive)
        if fallback.meets_tolerance(tolerance):
            return fallback.levels[-1]
        for refinement in preferred:
            if self._is_worth_resuming(refinement, tolerance):
                self._add_levels(refinement, tolerance)
                if refinement.meets_tolerance(tolerance):
                    break
        if not any(refinement.meets_tolerance(tolerance) for refinement in refinements):
            # Without a verified level the last is reported, and the reserve's diagnosis is no better.
            refinements = [*self._refine_reserve_engines(tolerance, max_points), *refinements]
        return self._select_best([level for refinement in refinements for level in refinement.levels])

    def _refine_reserve_engines(self, tolerance: float, max_points: float) -> list[_Refinement]:
        solve_error = self.solve_error
        refinements = []
        for engine in list_reserve_engines(self.pde_system):
            if engine not in self.engines:
                refinements.append(_Refinement(engine, self._iterate_levels(engine, max_points), []))
                with suppress(UndefinedError):
                    self._add_levels(refinements[-1], tolerance, may_stop_early=True)
        is_verified = any(refinement.meets_tolerance(tolerance) for refinement in refinements)
        self.solve_error = None if is_verified else solve_error
        return refinements

    def _create_solver(self, engine: Engine) -> AbstractSolver:
        """Return the engine's first level. For a steady nonlinear system it follows the required branch."""
        solver = engine.create_solver(self.pde_system, self.values, self._options)
        if self._options.linearisation_point is None or not self.pde_system.has_branches:
            return solver
        assert isinstance(solver, AbstractLinearisableSolver)
        if self.pde_system.has_fixed_points:
            max_levels = 1
        elif engine is self.engines[-1]:
            max_levels = _BRANCH_LEVELS_OF_LAST_ENGINE
        else:
            max_levels = _BRANCH_LEVELS
        return create_branch_solver(solver, self.values, max_levels=max_levels)

    def _iterate_levels(self, engine: Engine, max_points: float) -> Iterator[VerifiedLevel]:
        if isinstance(self.solve_error, SpuriousSolutionError):
            self.solve_error = None
        with self._record_solve_error(engine):
            pairs = iterate_levels(self._create_solver(engine), self.values)
            for level_count, (level, coarser_level) in enumerate(pairs, start=1):
                field = verify_level(self.pde_system, level, coarser_level, convergence_floor=self.convergence_floor)
                point_count = len(level.solver.points)
                name = level.solver.description["engine"]
                resolution = level.solver.resolution
                self.progress(f"Refining: {name} engine, {resolution}, relative sd {field.relative_sd:.1e}")
                is_goal_oriented = engine.is_goal_oriented and self._options.for_inference
                output_sd = compute_output_sd(self.pde_system, field, self.values) if is_goal_oriented else np.inf
                yield VerifiedLevel(level.solver, coarser_level.solver, field, level_count, output_sd)
                if 2 * point_count > max_points:
                    return

    def _add_levels(self, refinement: _Refinement, tolerance: float, *, may_stop_early: bool = False) -> None:
        """Add levels until one meets `tolerance` or, with `may_stop_early`, a later engine looks cheaper."""
        for level in refinement.remaining_levels:
            refinement.levels.append(level)
            if level.meets_tolerance(tolerance):
                return
            if may_stop_early and not refinement.engine.is_worth_refining(
                self.pde_system, refinement.levels, tolerance, self._options
            ):
                return

    def _is_worth_resuming(self, refinement: _Refinement, tolerance: float) -> bool:
        if not refinement.levels:
            return False
        if self._options.linearisation_point and len(refinement.levels) == 1:
            return True
        return refinement.levels[-1].field.relative_sd < _MAX_SD_RATIO_TO_RESUME * tolerance

    def _refine_for_exploring(self, engine: Engine) -> AbstractSolver:
        refinement = _Refinement(engine, self._iterate_levels(engine, _MAX_COARSE_UNKNOWNS), [])
        self._add_levels(refinement, _MAX_COARSE_SD, may_stop_early=True)
        if not self._is_conclusive(refinement) and (len(self.engines) > 1 or not refinement.levels):
            raise self.solve_error or SolveError(str(refinement.levels[-1].field.failure))
        return refinement.levels[-1].solver

    def _is_conclusive(self, refinement: _Refinement) -> bool:
        if not (refinement.engine.is_conclusive and refinement.levels) or self.solve_error:
            return False
        return not has_code(refinement.levels[-1].field.failure, FailureCode.SINGULAR_BOUNDARY)

    def _is_adequate_for_exploring(self, solver: AbstractSolver) -> bool:
        with self._record_solve_error():
            field = verify_level(
                self.pde_system, Level(solver, self.values), Level(solver.create_coarser_solver(), self.values)
            )
            return field.relative_sd < _MAX_COARSE_SD and not needs_adaptive_engine(field)
        return False

    def _cross_check(self, level: VerifiedLevel, others: Sequence[_Refinement], tolerance: float) -> VerifiedLevel:
        """Return `level`, with a failure if another engine verifies a different solution."""
        for other in others:
            if not self._differs_from_coarse_solve(level, other.engine):
                continue
            self._add_levels(other, tolerance)
            if not other.levels or other.levels[-1].field.failure:
                continue
            if _compute_discrepancy(level, other.levels[-1].field) > _MAX_ENGINE_DISCREPANCY:
                return replace(level, field=replace(level.field, failure=ENGINE_MISMATCH))
        return level

    def _differs_from_coarse_solve(self, level: VerifiedLevel, engine: Engine) -> bool:
        """One coarse solve by `engine` is enough to show that `level` has converged to a different function."""
        linearisation_point = (
            FixedLinearisationPoint(level.field.evaluate_mean) if self._options.linearisation_point else None
        )
        try:
            solver = engine.create_cross_check_solver(self.pde_system, self.values, linearisation_point)
            if solver is None:
                return False
            coarse_field = solver.solve(self.values)
        except SolveError:
            return False
        return _compute_discrepancy(level, coarse_field, _MIN_COARSE_SD) > _MAX_COARSE_DISCREPANCY

    @contextmanager
    def _record_solve_error(self, engine: Engine | None = None) -> Iterator[None]:
        """Store a `SolveError`, so that the next engine is tried.

        An undefined formula would fail on all of them. After another engine's failure on a nonlinear problem it comes
        from an undershoot, and that failure is the better diagnosis.
        """
        try:
            yield
        except SolveError as error:
            # The weak form divides by coefficients of the conditions, which the strong form does not.
            has_fallback = engine is not None and engine.is_conclusive and len(self.engines) > 1
            if not isinstance(error, UndefinedError) or has_fallback:
                self.solve_error = error
            elif isinstance(self.solve_error, UndefinedError | None) or self.pde_system.is_linear:
                raise

    def _select_best(self, levels: list[VerifiedLevel]) -> VerifiedLevel:
        """Return the verified level with the smallest sd, or else the last level."""
        verified = [level for level in levels if level.field.failure is None]
        if verified:
            return min(verified, key=lambda level: level.field.relative_sd)
        if not levels or isinstance(self.solve_error, SpuriousSolutionError):
            raise self.solve_error or SolveError("no engine applies")
        return levels[-1]


def _compute_discrepancy(level: VerifiedLevel, other: AbstractField, min_relative_sd: float = 0.0) -> float:
    """Return the RMS difference between two solutions over their combined sd, for the worst field."""
    points, weights = level.solver.sample_probe_points()
    points = points[::_PROBE_STEP]
    weights = weights[::_PROBE_STEP]
    squared_discrepancies = []
    for field_index, field_sd in enumerate(level.field.field_sds):
        functionals = Functionals.from_points(points, field_index)
        variance = (
            level.field.evaluate_variance(functionals)
            + other.evaluate_variance(functionals)
            + (min_relative_sd * field_sd) ** 2
        )
        difference = level.field.evaluate_mean(functionals) - other.evaluate_mean(functionals)
        squared_discrepancies.append(weights @ difference**2 / (weights @ variance + 1e-300))
    return float(np.sqrt(max(squared_discrepancies)))
