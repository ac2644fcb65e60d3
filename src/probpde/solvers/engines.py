"""The engines that can solve a PDE system, in order of preference.

To add an engine, write a class that satisfies `Engine` and list an instance in `ENGINES`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from probpde.errors import FailureCode, InputError
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Values
from probpde.solvers import engine_criteria as criteria
from probpde.solvers.discrete_equations import LinearisationPoint
from probpde.solvers.finite_volume.applicability import get_discrete_form
from probpde.solvers.finite_volume.solver import FiniteVolumeSolver
from probpde.solvers.galerkin.checks import NEGATIVE_DIFFUSIVITY
from probpde.solvers.galerkin.nonsmooth_equations import UNDERSHOOT
from probpde.solvers.galerkin.smoothing import has_dead_core_term
from probpde.solvers.galerkin.solver import GalerkinSolver
from probpde.solvers.galerkin.suitability import has_thin_features, has_varying_transport
from probpde.solvers.galerkin.weak_problem import get_unsupported_reason
from probpde.solvers.global_engine.natural_kernel import NaturalSolver, validate_natural_kernel
from probpde.solvers.global_engine.solver import MAX_ROWS, GlobalSolver
from probpde.solvers.local_engine.solver import LocalSolver
from probpde.solvers.protocols import AbstractSolver
from probpde.solvers.transient.solver import TransientSolver
from probpde.solvers.verification import CheckedField, VerifiedLevel

GLOBAL_UNKNOWN_BUDGET = {1: 70, 2: 750, 3: 3000}
"""By dimension: the unknowns above which the local engine is cheaper, unless the global one converges fast."""

# A dense solve costs the cube of the unknowns, so more `points` than this go to the local engine by default.
_MAX_DEFAULT_GLOBAL_UNKNOWNS = 2500
# Inference refines the selected solver further. A global solver whose relative sd is above this value is too close to
# its resolution limit for that.
_MAX_GLOBAL_SD_FOR_INFERENCE = 0.005
# The local engine needs tens of thousands of points to match a global solver that has reached this relative sd.
_MIN_AFFORDABLE_LOCAL_SD = 2e-5
# Newton's method fails to converge, and takes many seconds to do so, on a global solver with a larger relative sd.
_MAX_NEWTON_SD = 0.2
# The global engine's convergence accelerates, so its forecast raises the observed ratio of sds to this power for each
# remaining level, and assumes that the ratio is at most `_MAX_FORECAST_RATIO`.
_ACCELERATION_EXPONENT = 1.5
_MAX_FORECAST_RATIO = 0.5
# In doublings: a level that exceeds the budget by less than this still counts as within it.
_BUDGET_ALLOWANCE = 0.2
# A negative argument that persists on this many accurate levels is no undershoot of the elements.
_MAX_UNEXPLAINED_FAILURES = 3


@dataclass(frozen=True)
class SolverOptions:
    for_inference: bool = False
    """Whether the solver will evaluate the observations at many parameter values."""
    linearisation_point: LinearisationPoint | None = None
    """For a steady nonlinear system: an approximation of the required solution."""
    coarse_solver: AbstractSolver | None = None
    """The solver of the search for modes, from whose discretisation an engine may start."""


class Engine(Protocol):
    """A discretisation method. An engine that inherits from this class needs only `name` and the first three methods.

    The others matter only where several engines are applicable.
    """

    name: str
    has_adjoint: bool = False
    """Whether its steady fields satisfy `SupportsAdjoint`. If so, `name` must be a value of `solver.engine`."""
    is_goal_oriented: bool = False
    """Whether its observations are far more accurate than its fields, so that inference refines only for them."""
    is_conclusive: bool = False
    """Whether later engines would do no better, and need only be tried if it cannot discretise the system."""
    max_sd_for_inference: float = np.inf
    """The relative sd above which inference prefers a later engine."""

    def is_applicable(self, pde_system: PdeSystem) -> bool:
        """Whether the system and its solver settings select this engine, alone or among others."""
        ...

    def validate_settings(self, pde_system: PdeSystem) -> None:
        """Raise `InputError` if the engine is applicable but cannot honour the settings."""
        ...

    def create_solver(self, pde_system: PdeSystem, values: Values, options: SolverOptions) -> AbstractSolver:
        """Return the first refinement level, or the solver with the requested points."""
        ...

    def create_unfitted_solver(self, pde_system: PdeSystem, values: Values) -> AbstractSolver | None:
        """Return a cheap solver that is not tuned to `values`, for exploring other values, if the engine has one."""
        return None

    def create_cross_check_solver(
        self, pde_system: PdeSystem, values: Values, linearisation_point: LinearisationPoint | None
    ) -> AbstractSolver | None:
        """Return a cheap solver against which to compare an earlier engine's solution, if the engine has one."""
        return None

    def get_point_budget(self, pde_system: PdeSystem) -> float:
        """Return the point count at which verification of fixed points gives way to a later engine."""
        return np.inf

    def is_worth_refining(
        self, pde_system: PdeSystem, levels: Sequence[VerifiedLevel], tolerance: float, options: SolverOptions
    ) -> bool:
        """Whether to solve another level after `levels` before a later engine is tried."""
        return True


class NaturalKernelEngine(Engine):
    name = "natural"

    def is_applicable(self, pde_system: PdeSystem) -> bool:
        return pde_system.solver_settings.kernel == "natural" and not criteria.needs_sparse_engine(pde_system)

    def validate_settings(self, pde_system: PdeSystem) -> None:
        validate_natural_kernel(pde_system)

    def create_solver(self, pde_system: PdeSystem, values: Values, options: SolverOptions) -> AbstractSolver:
        return NaturalSolver.create_initial_solver(pde_system)


class GlobalEngine(Engine):
    name = "global"
    max_sd_for_inference = _MAX_GLOBAL_SD_FOR_INFERENCE

    def is_applicable(self, pde_system: PdeSystem) -> bool:
        settings = pde_system.solver_settings
        if criteria.needs_sparse_engine(pde_system) or settings.kernel == "natural":
            return False
        if settings.engine not in ("auto", self.name):
            return False
        if criteria.needs_global_engine(pde_system):
            return True
        # Across an interface the global engine converges erratically, and its error estimate is then unreliable.
        if pde_system.materials.level_sets:
            return False
        return criteria.count_requested_points(pde_system) * len(pde_system.fields) <= _MAX_DEFAULT_GLOBAL_UNKNOWNS

    def validate_settings(self, pde_system: PdeSystem) -> None:
        if not criteria.needs_global_engine(pde_system):
            return
        requested_count = criteria.count_requested_points(pde_system)
        max_points = pde_system.solver_settings.max_points or 0
        max_rows = MAX_ROWS[pde_system.solver_settings.device]
        field_count = len(pde_system.fields)
        if max(requested_count, max_points) * field_count > max_rows:
            key = "points" if requested_count > max_points else "max_points"
            raise InputError(f"solver.{key}: the global engine's limit is {max_rows // field_count:,} points")

    def create_solver(self, pde_system: PdeSystem, values: Values, options: SolverOptions) -> AbstractSolver:
        solver = GlobalSolver.create_initial_solver(
            pde_system, values, options.linearisation_point, for_inference=options.for_inference
        )
        return solver.fit_settings(values)

    def create_unfitted_solver(self, pde_system: PdeSystem, values: Values) -> AbstractSolver:
        return GlobalSolver.create_initial_solver(pde_system, values)

    def get_point_budget(self, pde_system: PdeSystem) -> float:
        return GLOBAL_UNKNOWN_BUDGET[pde_system.domain.dimension]

    def is_worth_refining(
        self, pde_system: PdeSystem, levels: Sequence[VerifiedLevel], tolerance: float, options: SolverOptions
    ) -> bool:
        """Whether it may reach `tolerance` within its budget, if its convergence keeps accelerating."""
        dimension = pde_system.domain.dimension
        latest = levels[-1]
        relative_sd = latest.field.relative_sd
        if dimension > 1 and latest.meets_tolerance(_MIN_AFFORDABLE_LOCAL_SD):
            return True
        is_local_affordable = tolerance > 10 * _MIN_AFFORDABLE_LOCAL_SD
        if options.linearisation_point and relative_sd > _MAX_NEWTON_SD and is_local_affordable:
            return False
        unknown_count = len(latest.solver.points) * len(pde_system.fields)
        remaining_levels = np.floor(np.log2(GLOBAL_UNKNOWN_BUDGET[dimension] / unknown_count) + _BUDGET_ALLOWANCE)
        if remaining_levels < 1:
            return False
        if len(levels) < 2:
            return True
        if needs_adaptive_engine(latest.field):
            return False
        if dimension == 3 and latest.field.failure is None:
            return True  # The local engine is expensive in 3-D, so it takes over only after a failed check.
        ratio = min(relative_sd / levels[-2].field.relative_sd, _MAX_FORECAST_RATIO)
        return bool(relative_sd * ratio ** (_ACCELERATION_EXPONENT * remaining_levels) < tolerance)


class LocalEngine(Engine):
    """RBF-FD on adaptive nodes, for steady systems."""

    name = "local"
    has_adjoint = True

    def is_applicable(self, pde_system: PdeSystem) -> bool:
        settings = pde_system.solver_settings
        if pde_system.time:
            return False
        if pde_system.scalars:
            return True
        if settings.engine == self.name:
            return settings.kernel != "natural"
        return settings.engine == "auto" and not criteria.needs_global_engine(pde_system)

    def validate_settings(self, pde_system: PdeSystem) -> None:
        if pde_system.scalars:
            criteria.validate_sparse_settings(pde_system, "a problem with a scalar or a nonlocal term")
        elif keys := criteria.list_global_only_keys(pde_system.solver_settings):
            raise InputError(
                f'solver.{keys[0]}: this is a setting of the global engine; remove it, or engine = "local"'
            )
        elif pde_system.domain.dimension > criteria.MAX_LOCAL_DIMENSION:
            raise InputError('solver.engine: the local engine supports up to three dimensions; use "global"')

    def create_solver(self, pde_system: PdeSystem, values: Values, options: SolverOptions) -> AbstractSolver:
        return LocalSolver.create_initial_solver(
            pde_system, values, for_inference=options.for_inference, linearisation_point=options.linearisation_point
        )

    def create_cross_check_solver(
        self, pde_system: PdeSystem, values: Values, linearisation_point: LinearisationPoint | None
    ) -> AbstractSolver:
        return LocalSolver.create_coarsest_solver(
            pde_system, values, for_inference=False, linearisation_point=linearisation_point
        )


class TransientEngine(Engine):
    """The method of lines on the local engine's nodes."""

    name = "transient"

    def is_applicable(self, pde_system: PdeSystem) -> bool:
        is_left_to_galerkin = pde_system.solver_settings.engine == "auto" and criteria.describe_galerkin_only(
            pde_system
        )
        return pde_system.time is not None and not is_left_to_galerkin

    def validate_settings(self, pde_system: PdeSystem) -> None:
        if problem_type := criteria.describe_galerkin_only(pde_system):
            raise InputError(f"solver.engine: {problem_type} needs the Galerkin engine; remove `engine`")
        criteria.validate_sparse_settings(pde_system, "a time-dependent problem")

    def create_solver(self, pde_system: PdeSystem, values: Values, options: SolverOptions) -> AbstractSolver:
        assert pde_system.spatial_system is not None
        return TransientSolver.create_initial_solver(
            pde_system.spatial_system, values, for_inference=options.for_inference
        )


class GalerkinEngine(Engine):
    """High-order finite elements, for steady and time-dependent systems."""

    name = "galerkin"
    has_adjoint = True
    is_goal_oriented = True
    is_conclusive = True

    def is_applicable(self, pde_system: PdeSystem) -> bool:
        engine = pde_system.solver_settings.engine
        if engine != "auto":
            return engine == self.name
        return bool(criteria.describe_galerkin_only(pde_system)) or criteria.prefers_galerkin_engine(pde_system)

    def validate_settings(self, pde_system: PdeSystem) -> None:
        if keys := criteria.list_global_only_keys(pde_system.solver_settings):
            raise InputError(
                f'solver.{keys[0]}: this is a setting of the global engine; remove it, or engine = "galerkin"'
            )
        if reason := get_unsupported_reason(pde_system.spatial_system or pde_system):
            if problem_type := criteria.describe_galerkin_only(pde_system):
                raise InputError(f"{problem_type} needs the Galerkin engine, which cannot solve this, since {reason}")
            raise InputError(f"solver.engine: the Galerkin engine cannot solve this, since {reason}; remove `engine`")

    def create_solver(self, pde_system: PdeSystem, values: Values, options: SolverOptions) -> AbstractSolver:
        return GalerkinSolver.create_initial_solver(
            pde_system.spatial_system or pde_system,
            values,
            for_inference=options.for_inference,
            linearisation_point=options.linearisation_point,
            coarse_solver=options.coarse_solver,
        )

    def is_worth_refining(
        self, pde_system: PdeSystem, levels: Sequence[VerifiedLevel], tolerance: float, options: SolverOptions
    ) -> bool:
        failure = levels[-1].field.failure
        latest_fields = [level.field for level in levels[-_MAX_UNEXPLAINED_FAILURES:]]
        is_converged = len(levels) >= _MAX_UNEXPLAINED_FAILURES and all(
            field.failure in (UNDERSHOOT, NEGATIVE_DIFFUSIVITY) and field.relative_sd < tolerance
            for field in latest_fields
        )
        if is_converged:
            return False
        return failure is None or failure.code not in (
            FailureCode.SINGULAR_BOUNDARY,
            FailureCode.INCOMPATIBLE_CONDITIONS,
            FailureCode.DIVERGING_OUTPUT,
        )


class FiniteVolumeEngine(Engine):
    """A conservative, monotone scheme for nonlinear systems in time and one coordinate of space."""

    name = "finite-volume"
    is_goal_oriented = True
    is_conclusive = True

    def is_applicable(self, pde_system: PdeSystem) -> bool:
        engine = pde_system.solver_settings.engine
        if engine != "auto":
            return engine == self.name
        return criteria.is_nonlinear_in_rates(pde_system) or criteria.prefers_finite_volumes(pde_system)

    def validate_settings(self, pde_system: PdeSystem) -> None:
        form = get_discrete_form(pde_system)
        if isinstance(form, str) and criteria.is_nonlinear_in_rates(pde_system):
            raise InputError(
                "equations: an equation that is nonlinear in a time derivative needs the finite-volume engine, "
                f"which cannot solve this, since {form}"
            )
        if isinstance(form, str):
            raise InputError(
                f"solver.engine: the finite-volume engine cannot solve this, since {form}; remove `engine`"
            )
        criteria.validate_sparse_settings(pde_system, "a time-dependent problem")

    def create_solver(self, pde_system: PdeSystem, values: Values, options: SolverOptions) -> AbstractSolver:
        form = get_discrete_form(pde_system)
        assert not isinstance(form, str)
        return FiniteVolumeSolver.create_initial_solver(
            form, values, for_inference=options.for_inference, is_near_mode=options.coarse_solver is not None
        )


ENGINES: list[Engine] = [
    FiniteVolumeEngine(),
    GalerkinEngine(),
    NaturalKernelEngine(),
    GlobalEngine(),
    LocalEngine(),
    TransientEngine(),
]


def select_engines(pde_system: PdeSystem, *, needs_whole_field: bool = False) -> list[Engine]:
    """Return the applicable engines, in the order in which to try them.

    Args:
        pde_system: Its solver settings may restrict the engines.
        needs_whole_field: Whether the solution may be evaluated anywhere, and not only at known sensors.

    Raises:
        InputError: If one of them cannot honour the solver settings.
    """
    applicable = [engine for engine in ENGINES if engine.is_applicable(pde_system)]
    engine_name = pde_system.solver_settings.engine
    if criteria.is_nonlinear_in_rates(pde_system) and engine_name not in ("auto", FiniteVolumeEngine.name):
        raise InputError(
            "solver.engine: an equation that is nonlinear in a time derivative needs the finite-volume engine; "
            "remove `engine`"
        )
    if engine_name in (GalerkinEngine.name, FiniteVolumeEngine.name) or criteria.is_nonlinear_in_rates(pde_system):
        applicable = applicable[:1]
    elif needs_whole_field and criteria.prefers_subtraction(pde_system.spatial_system or pde_system):
        applicable = [engine for engine in applicable if engine.name != GalerkinEngine.name] or applicable
    for engine in applicable:
        engine.validate_settings(pde_system)
    return applicable


def select_engines_at(pde_system: PdeSystem, values: Values, *, for_inference: bool) -> list[Engine]:
    """Like `select_engines`, but in one dimension the Galerkin engine comes first where `values` call for it."""
    engines = select_engines(pde_system, needs_whole_field=not for_inference)
    space = pde_system.spatial_system or pde_system
    if not criteria.has_galerkin_reserve(pde_system) or any(isinstance(engine, GalerkinEngine) for engine in engines):
        return engines
    if space.has_branches and has_dead_core_term(space):
        return [*list_reserve_engines(pde_system), *engines]
    if space.domain.dimension > 1:
        return engines
    if has_varying_transport(space) or has_thin_features(space, values, for_inference=for_inference):
        return [*list_reserve_engines(pde_system), *engines]
    return engines


def list_reserve_engines(pde_system: PdeSystem) -> list[Engine]:
    """Return the engines that `select_engines` omits, but that may succeed where its engines fail."""
    is_usable = criteria.has_galerkin_reserve(pde_system) and not get_unsupported_reason(
        pde_system.spatial_system or pde_system
    )
    return [engine for engine in ENGINES if is_usable and isinstance(engine, GalerkinEngine)]


def needs_adaptive_engine(field: CheckedField) -> bool:
    """Whether the check of `field` failed for a reason that only local refinement removes."""
    codes = FailureCode.UNRESOLVED_FEATURE, FailureCode.SINGULAR_BOUNDARY
    return field.failure is not None and field.failure.code in codes
