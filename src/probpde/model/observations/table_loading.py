"""Construction of a lookup table from the rows that an entry of `[tables]` selects."""

import numpy as np

from probpde.errors import InputError, prefix_errors
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.lookup_tables import LookupTable
from probpde.model.formulas.namespace import Namespace
from probpde.model.formulas.table_noise import TableNoise, estimate_noise_sd
from probpde.model.observations.column_names import ColumnResolver
from probpde.model.observations.gaps import TableRows
from probpde.model.observations.row_selection import RowRequest, Selection, SelectRows
from probpde.model.schema import TableSpec
from probpde.numerics.arrays import Floats, Indices


def read_lookup_table(
    key_path: str, name: str, spec: TableSpec, namespace: Namespace, select_rows: SelectRows
) -> tuple[LookupTable, TableNoise | None, TableRows | None]:
    """Read the lookup table `name`.

    Args:
        key_path: The entry's path in the problem, such as `tables.f`.
        name: The function name by which formulas call the table.
        spec: The entry's keys.
        namespace: The declared names.
        select_rows: Reads the table's file.

    Returns:
        The lookup table, any noise in it, and its rows for `validate_gaps`. Rows from an archive are not validated
        again, and are None.
    """
    request, noise_formula = _build_request(key_path, spec, namespace)
    assert request.time is not None
    selection = select_rows(request)
    arguments = request.time(selection.numbers)
    values = request.value(selection.numbers)
    is_invalid = ~np.isfinite(arguments + values)
    if is_invalid.any():
        location = selection.locate_row(int(is_invalid.argmax()))
        raise InputError(f"{location}: `argument` or `value` is not a finite number; correct it or use `where`")

    order = _sort_by_argument(arguments, selection)
    arguments = arguments[order]
    values = values[order]
    if arguments[0] == arguments[-1] and spec.between == "linear":
        raise InputError(f'{selection.report.source} gives only one argument; add rows, or set between = "hold"')
    lookup_table = LookupTable.from_rows(name, arguments, values, zero_order_hold=spec.between == "hold")
    if noise_formula is not None:
        sd = _evaluate_noise(noise_formula, selection)[order]
    else:
        sd = np.full(len(values), 0 if spec.between == "hold" else estimate_noise_sd(arguments, values))
    noise = TableNoise(name, arguments, values, sd, spec.between == "hold", spec.noise is None) if sd.any() else None
    if selection.is_archived:
        return lookup_table, noise, None
    where_indices = np.searchsorted(selection.where_rows, selection.rows[order])
    has_missing_rows = np.abs(np.diff(where_indices)) > 1
    rows = TableRows(spec, arguments, values, has_missing_rows, lambda index: selection.locate_row(order[index]))
    return lookup_table, noise, rows


def _evaluate_noise(formula: Formula, selection: Selection) -> Floats:
    sd = formula.evaluate_columns(selection.numbers, (len(selection.rows),))[:, 0]
    is_valid = (sd >= 0) & np.isfinite(sd)
    if not is_valid.all():
        row = int(is_valid.argmin())
        prefix = f"{selection.locate_row(row)}: " if formula.names else ""
        raise InputError(f"noise: {prefix}a standard deviation of zero or more is needed, not {sd[row]:g}")
    return sd


def _build_request(key_path: str, spec: TableSpec, namespace: Namespace) -> tuple[RowRequest, Formula | None]:
    """Return the request, and the formula of any `noise`."""
    resolver = ColumnResolver(namespace)

    def parse_formula(key: str, text: str) -> Formula:
        parse = namespace.parse_predicate if key == "where" else namespace.parse_scalar
        with prefix_errors(key):
            formula = Formula(parse(text, resolver.resolve_row_name))
            if not formula.names or not formula.names <= set(resolver.columns):
                raise InputError("this must be a formula of the file's columns and of constants")
        return formula

    argument = parse_formula("argument", spec.argument)
    value = parse_formula("value", spec.value)
    where = None if spec.where is None else parse_formula("where", spec.where)
    noise = None
    if spec.noise is not None:
        with prefix_errors("noise"):
            noise = Formula(namespace.parse_scalar(spec.noise, resolver.resolve_row_name))
            if not noise.names <= set(resolver.columns):
                raise InputError("this must be a number, or a formula of the file's columns and of constants")
    request = RowRequest(
        key_path=key_path,
        spec=spec,
        columns=resolver.columns,
        declared_names=namespace.declared_names,
        model_names=resolver.model_names,
        value=value,
        where=where,
        time=argument,
        used_symbols=argument.names | value.names | (noise.names if noise else set()),
    )
    return request, noise


def _sort_by_argument(arguments: Floats, selection: Selection) -> Indices:
    """Return the permutation that sorts `arguments`. With a repeated argument, the rows must already be monotonic."""
    if len(np.unique(arguments)) == len(arguments):
        return np.argsort(arguments)
    # Only the order of the rows determines which side of a jump a row is on.
    order = np.arange(len(arguments))
    if arguments[0] > arguments[-1]:
        order = order[::-1]
    ordered = arguments[order]
    is_third_repeat = np.r_[False, False, ordered[2:] == ordered[:-2]]
    is_decreasing = np.diff(ordered, prepend=-np.inf) < 0
    is_invalid = is_third_repeat | is_decreasing
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise InputError(
            f"{selection.locate_row(int(order[index]))}: the argument {ordered[index]:g} is out of order or occurs a "
            "third time; a table has one value for each argument, or two in a row for a jump. "
            "Use `where` to keep one series"
        )
    return order
