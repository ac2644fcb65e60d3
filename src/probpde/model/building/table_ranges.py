"""Checks that lookup tables have rows wherever the formulas call them."""

from collections.abc import Mapping, Sequence

import numpy as np
from sympy import Expr

from probpde.errors import InputError, prefix_errors
from probpde.model.building.experiments import ParsedExperiment
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME, Where, get_symbol_names
from probpde.model.formulas.forms import bind_coordinates
from probpde.model.formulas.lookup_tables import Lookup
from probpde.model.geometry.domain import Domain
from probpde.model.observations.gaps import TableRows, validate_gaps
from probpde.model.observations.observations import Observation
from probpde.model.pde.initial_conditions import STEADY

# Enough to find the range of a smooth argument of a lookup table.
_RANGE_POINT_COUNT = 1000


def validate_table_gaps(
    experiment: ParsedExperiment, table_rows: Mapping[str, TableRows], observations: Sequence[Observation]
) -> None:
    """Check each table for missing rows, over the range of arguments at which the experiment calls it."""
    if not table_rows:
        return
    expressions = [*experiment.expressions, *(observation.quantity.form.expression for observation in observations)]
    derivative_symbols = experiment.namespace.derivative_symbols
    integrands = [
        inner for expression in expressions for inner in derivative_symbols.list_nonlocal_operands(expression)
    ]
    calls = {call for expression in (*expressions, *integrands) for call in expression.atoms(Lookup)}
    for call in sorted(calls, key=str):
        table, argument = call.args
        # The derivative of a table is named with a prime.
        name = table.name.rstrip("'")
        if name in table_rows:
            with prefix_errors(f"tables.{name}"):
                validate_gaps(table_rows[name], _compute_range(argument, experiment.domain))


def _compute_range(argument: Expr, domain: Domain) -> tuple[float, float] | None:
    """Return the bounds of `argument` over the domain, or None if it is not a function of the coordinates."""
    names = get_symbol_names(argument)
    if not names.issubset(domain.coordinates):
        return (-np.inf, np.inf) if TIME in names else None
    values = Formula(argument)(bind_coordinates(domain.coordinates, domain.build_grid(_RANGE_POINT_COUNT)))
    return float(np.nanmin(values, initial=np.inf)), float(np.nanmax(values, initial=-np.inf))


def validate_table_ranges(expressions: Sequence[Expr], domain: Domain, *, is_interior: bool) -> None:
    """Check the table calls that are certain to be made. Any other call out of range is found during a solve.

    Args:
        expressions: The expressions that call the tables.
        domain: The domain, including any time range.
        is_interior: Whether `expressions` are evaluated throughout the domain. If not, only the calls whose argument
            does not depend on space are checked.
    """
    sampled_names = set(domain.coordinates) if is_interior else {TIME}
    for table, argument in _list_unconditional_calls(expressions):
        if get_symbol_names(argument) <= sampled_names:
            points = domain.build_grid(3**domain.dimension * 30)
            arguments = Formula(argument)(bind_coordinates(domain.coordinates, points))
            uncovered = arguments[~table.is_in_range(arguments)]
            if len(uncovered):
                raise InputError(f"tables.{table.name}: {table.describe_out_of_range(uncovered[-1])}")


def validate_tables_before_start(expressions: Sequence[Expr], steady_time: float) -> None:
    """Check that each table in time covers `steady_time`, at which the state of a steady start is computed."""
    for table, argument in _list_unconditional_calls(expressions):
        if get_symbol_names(argument) == {TIME} and not table.is_in_range(
            float(Formula(argument)({TIME: steady_time}))
        ):
            raise InputError(
                f'tables.{table.name}: a "{STEADY}" start needs its value just before the start time; '
                "add an earlier row"
            )


def _list_unconditional_calls(expressions: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
    """Return the table and the argument of each call that is not inside a `where()` of its expression."""
    calls = []
    for expression in expressions:
        conditional_calls = {call for branch in expression.atoms(Where) for call in branch.atoms(Lookup)}
        calls += [call.args for call in expression.atoms(Lookup) - conditional_calls]
    return calls
