"""The properties of a system and of its solver settings by which engines are selected or rejected."""

from probpde.errors import InputError
from probpde.model.schema import SolverSpec
from probpde.model.system import PdeSystem
from probpde.solvers.finite_volume.applicability import get_discrete_form, has_nonsmooth_terms
from probpde.solvers.galerkin.smoothing import has_dead_core_term
from probpde.solvers.galerkin.weak_problem import get_unsupported_reason

MAX_LOCAL_DIMENSION = 3
# For a smaller tolerance, a smooth solution is cheaper at a high order than by finite volumes.
_MIN_FINITE_VOLUME_TOLERANCE = 2e-5


def prefers_subtraction(pde_system: PdeSystem) -> bool:
    """Collocation subtracts a source's singularity. In time it is slow, and cells that shrink to a point are faster."""
    if _has_periodic_source(pde_system):
        return False
    sources = pde_system.point_sources
    has_line_source = any(len(source.axes) < pde_system.domain.dimension for source in sources)
    return has_line_source if pde_system.time else bool(sources)


def _has_periodic_source(pde_system: PdeSystem) -> bool:
    """Collocation subtracts no periodic image of a singularity, so it must resolve any that is near the domain."""
    return any(pde_system.domain.periodic[axis] for source in pde_system.point_sources for axis in source.axes)


def describe_galerkin_only(pde_system: PdeSystem) -> str | None:
    """Name the kind of a time-dependent problem that the local engine's nodes do not support, if it is one."""
    if pde_system.has_index_two_field:
        return "a time-dependent incompressible flow"
    if pde_system.time and pde_system.conditions.at_points:
        return "a condition at a single point in a time-dependent problem"
    return None


def is_nonlinear_in_rates(pde_system: PdeSystem) -> bool:
    return pde_system.time is not None and not pde_system.time.is_linear_in_rates


def prefers_finite_volumes(pde_system: PdeSystem) -> bool:
    """Whether it is faster or safer than a high order. For smooth terms, `points` selects the local engine's nodes."""
    space = pde_system.spatial_system
    if space is None or space.is_linear or space.domain.dimension > 1:
        return False
    is_accuracy_moderate = pde_system.solver_settings.tolerance >= _MIN_FINITE_VOLUME_TOLERANCE
    if not (has_nonsmooth_terms(space) or (is_accuracy_moderate and not pde_system.has_fixed_points)):
        return False
    form = get_discrete_form(pde_system)
    return not isinstance(form, str) and form.is_parabolic


def _allows_galerkin_engine(pde_system: PdeSystem) -> bool:
    """`points` and the settings of the other engines select those."""
    if needs_global_engine(pde_system.spatial_system or pde_system) or pde_system.has_fixed_points:
        return False
    return pde_system.solver_settings.device == "cpu" and not pde_system.monotone_split


def prefers_galerkin_engine(pde_system: PdeSystem) -> bool:
    """Whether it is faster than collocation."""
    if not _allows_galerkin_engine(pde_system):
        return False
    space = pde_system.spatial_system or pde_system
    is_hard = bool(pde_system.time or pde_system.scalars or space.materials.level_sets) and not space.has_waves
    is_hard |= _has_periodic_source(space)
    is_faster = space.domain.dimension == 3 or (space.domain.dimension == 2 and is_hard)
    return is_faster and get_unsupported_reason(space) is None


def has_galerkin_reserve(pde_system: PdeSystem) -> bool:
    """Whether "auto" starts on collocation a problem that the Galerkin engine might solve where that fails."""
    space = pde_system.spatial_system or pde_system
    if pde_system.solver_settings.engine != "auto" or pde_system.functions:
        return False
    if space.domain.dimension > 1 and not (space.has_branches and has_dead_core_term(space)):
        return False
    is_steady_or_linear = pde_system.time is None or space.is_linear
    return is_steady_or_linear and _allows_galerkin_engine(pde_system) and not describe_galerkin_only(pde_system)


def needs_sparse_engine(pde_system: PdeSystem) -> bool:
    return bool(pde_system.time or pde_system.scalars)


def needs_global_engine(pde_system: PdeSystem) -> bool:
    return (
        pde_system.solver_settings.engine == "global"
        or bool(list_global_only_keys(pde_system.solver_settings))
        or pde_system.domain.dimension > MAX_LOCAL_DIMENSION
    )


def list_global_only_keys(settings: SolverSpec) -> list[str]:
    """Return the keys of [solver] that are set and that only the global engine supports."""
    is_set = {
        "kernel": settings.kernel is not None,
        "length": settings.length is not None,
        "layout": not isinstance(settings.layout, str) or settings.layout != "auto",
        "functionals": settings.functionals == "weak",
    }
    return [key for key in is_set if is_set[key]]


def count_requested_points(pde_system: PdeSystem) -> int:
    if pde_system.layout_points is not None:
        return len(pde_system.layout_points)
    return pde_system.solver_settings.points or 0


def validate_sparse_settings(pde_system: PdeSystem, problem_type: str) -> None:
    """Raise `InputError` if a problem that only the local engine's nodes support asks for more than they offer."""
    keys = list_global_only_keys(pde_system.solver_settings)
    if pde_system.solver_settings.engine == "global":
        keys.append("engine")
    if keys:
        raise InputError(
            f"solver.{keys[0]}: this asks for the global engine, and {problem_type} needs the local one; remove it"
        )
    if pde_system.domain.space.dimension > MAX_LOCAL_DIMENSION:
        raise InputError(f"domain: {problem_type} can have up to three coordinates of space")
