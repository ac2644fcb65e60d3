"""The initial conditions of a time-dependent problem, which share `[conditions]` with the boundary conditions."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import sympy
from sympy import Expr, Symbol

from probpde.errors import InputError, format_names, prefix_errors
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME, Delta, DerivativeSymbols, Equal, get_symbol_names
from probpde.model.formulas.namespace import Namespace
from probpde.model.geometry.domain import SpaceTimeDomain

STEADY = "steady"


class InitialConditions(NamedTuple):
    selector: str
    """Their key in `[conditions]`, such as "t = 0"."""
    residuals: list[Expr | None]
    """None stands for "steady"."""


def split_initial_conditions(
    conditions: Mapping[str, Sequence[Expr | None]], namespace: Namespace, domain: SpaceTimeDomain
) -> tuple[InitialConditions, dict[str, Sequence[Expr]]]:
    """Return the initial conditions among `conditions`, and the boundary conditions by selector."""
    initial_selectors = [selector for selector in conditions if _is_initial_selector(selector, namespace, domain)]
    if not initial_selectors:
        start_time = domain.lower[domain.time_axis]
        field_name = namespace.derivative_symbols.fields[0]
        raise InputError(
            "conditions: the initial condition at the start is missing; "
            f'add "{TIME} = {start_time:g}" = "{field_name} = ...", or = "{STEADY}"'
        )
    initial_residuals: list[Expr | None] = []
    boundary_conditions = {}
    for selector, residuals in conditions.items():
        if selector in initial_selectors:
            initial_residuals.extend(residuals)
        elif any(residual is None for residual in residuals):
            raise InputError(f'conditions."{selector}": only the start of time can be "{STEADY}"')
        else:
            boundary_conditions[selector] = residuals
    return InitialConditions(initial_selectors[0], initial_residuals), boundary_conditions


def _is_initial_selector(selector: str, namespace: Namespace, domain: SpaceTimeDomain) -> bool:
    """Whether `selector` names the start time. Any other use of time in it raises `InputError`."""
    if selector == "boundary" or domain.space.find_surface_indices(selector):
        return False
    with prefix_errors(f'conditions."{selector}"'):
        predicate = namespace.parse_predicate(selector)
        if TIME not in get_symbol_names(predicate):
            return False
        start_time = domain.lower[domain.time_axis]
        if not isinstance(predicate, Equal) or get_symbol_names(predicate) != {TIME}:
            raise InputError(
                f'the key must select a part of the boundary, or be "{TIME} = {start_time:g}"; '
                "to switch a boundary condition in time or to vary the initial condition, use where() in it"
            )
        difference = Formula(predicate.args[0] - predicate.args[1])({TIME: start_time})
        if abs(float(difference)) > domain.tolerance[domain.time_axis]:
            raise InputError(f"time can be fixed only at its start, {TIME} = {start_time:g}")
    return True


def solve_initial_conditions(
    residuals: Sequence[Expr | None],
    state_indices: Mapping[Symbol, int],
    derivative_symbols: DerivativeSymbols,
    hidden_scalars: Collection[str],
    domain: SpaceTimeDomain,
) -> dict[int, Expr] | None:
    """Solve each initial condition for the one unknown that it contains.

    Args:
        residuals: The initial conditions, with None for "steady".
        state_indices: For each symbol that needs an initial value, such as `u` or `u_t`, the index of its variable
            in the spatial system.
        derivative_symbols: Those of the space-time problem.
        hidden_scalars: The names of the scalars that stand for nonlocal terms.
        domain: The space-time domain.

    Returns:
        The initial values by variable index, as expressions in the spatial coordinates; None for a steady start.
    """
    if any(residual is None for residual in residuals):
        if len(residuals) > 1:
            raise InputError(f'"{STEADY}" sets every field, so it must stand alone')
        return None
    start_time = sympy.Float(domain.lower[domain.time_axis])
    initial_values: dict[int, Expr] = {}
    scalar_values: dict[Symbol, Expr] = {}
    pending = [derivative_symbols.expand_derivatives(residual) for residual in residuals]
    while pending:
        # Other conditions may use a scalar's initial value, so the one with the fewest unknowns is solved first.
        pending = [residual.xreplace(scalar_values) for residual in pending]
        pending.sort(key=lambda residual: len(derivative_symbols.find_terms(residual)))
        residual = pending.pop(0)
        _reject_unsupported_terms(residual, hidden_scalars, domain)
        terms = derivative_symbols.find_terms(residual)
        unknown = derivative_symbols.get_symbol(terms[0]) if len(terms) == 1 else None
        needs_value = unknown in state_indices and state_indices[unknown] not in initial_values
        if not needs_value or residual.diff(unknown).has(unknown):
            names = format_names(symbol.name for symbol in state_indices)
            raise InputError(f"each initial condition must give one of {names}, once, as a formula of the coordinates")
        value = -residual.xreplace({unknown: sympy.S.Zero}) / residual.diff(unknown)
        initial_values[state_indices[unknown]] = value.xreplace({Symbol(TIME): start_time})
        if derivative_symbols.is_scalar(terms[0]):
            if derivative_symbols.find_spatial_dependencies(value):
                raise InputError(f"{unknown} is a scalar, so its initial value cannot vary in space")
            scalar_values[unknown] = value
    missing_names = [symbol.name for symbol, index in state_indices.items() if index not in initial_values]
    if missing_names:
        raise InputError(f"an initial condition is needed for {format_names(missing_names)} too; add one")
    return initial_values


def _reject_unsupported_terms(residual: Expr, hidden_scalars: Collection[str], domain: SpaceTimeDomain) -> None:
    if residual.has(Delta):
        raise InputError(
            "an instantaneous point source goes in the equation, "
            f"as in mass*delta({domain.space.coordinates[0]} - a)*delta({TIME})"
        )
    if not get_symbol_names(residual).isdisjoint(hidden_scalars):
        raise InputError(
            "an initial condition cannot contain integral() or a field at another point; write out its formula"
        )
