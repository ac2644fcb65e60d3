"""Selecting and validating the rows of a table: by `where`, missing values, duplicates and the order of times."""

from collections.abc import Collection, Mapping

import numpy as np

from probpde.errors import InputError
from probpde.model.observations.duplicates import find_duplicate_rows
from probpde.model.observations.row_ids import compute_row_ids
from probpde.model.observations.row_selection import EXCLUDED_BY_WHERE, RowRequest, Selection, Table, TableReport
from probpde.model.observations.time_order import SensorTimes, validate_times
from probpde.model.observations.validation import (
    find_outliers,
    match_codes,
    reject_missing_codes,
    reject_similar_labels,
)
from probpde.model.schema import DataSpec
from probpde.numerics.arrays import Floats, Indices, Mask


def select_rows(table: Table, request: RowRequest, *, is_archived: bool = False) -> Selection:
    """Return the rows of `table` that `request` selects.

    Args:
        table: The opened table.
        request: The formulas and keys of the block that reads it.
        is_archived: Whether the table is from an earlier result, in which case the plausibility checks are skipped.
    """
    for name in sorted(request.model_names):
        if table.has_column(name):
            raise InputError(f"'{name}' is both a column of {table.name} and a constant or parameter; rename one")
    selector = _RowSelector(table, request)
    selector.apply_where()
    where_rows = selector.rows
    selector.remove_missing_values(is_archived=is_archived)
    selector.read_other_columns(is_archived=is_archived)
    if not isinstance(request.spec, DataSpec):
        selector.remove_repeated_knots()
    elif request.spec.duplicates != "keep" and not is_archived:
        selector.remove_duplicates(drop=request.spec.duplicates == "drop")
    sensor_ids = selector.compute_sensor_ids()
    if not is_archived:
        selector.validate_times(sensor_ids)
    report = TableReport(
        source=table.name,
        location=table.location,
        row_count=len(table) + sum(table.skipped_counts.values()),
        skipped_counts=dict(table.skipped_counts),
        left_out_counts=selector.left_out_counts,
        times=selector.summarise_times(sensor_ids),
    )
    return Selection(
        report=report,
        row_numbers=table.row_numbers[selector.rows],
        numbers=selector.get_used_numbers(),
        labels=selector.labels,
        rows=selector.rows,
        where_rows=where_rows,
        table_length=len(table),
        is_archived=is_archived,
        censoring={symbol: sides for symbol, sides in selector.censoring.items() if sides.any()},
    )


class _RowSelector:
    """Narrows the rows step by step. A cell is read only if its row is still selected, and only once."""

    def __init__(self, table: Table, request: RowRequest) -> None:
        self._table = table
        self._request = request
        self._numbers: dict[str, Floats] = {}
        self.rows: Indices = np.arange(len(table))
        self.labels: dict[str, list[str]] = {}
        self.censoring: dict[str, Floats] = {}
        self.left_out_counts: dict[str, int] = {}

    def apply_where(self) -> None:
        if where := self._request.where:
            numbers = self._read_symbols(where.names)
            # A censored cell is tested as a number just beyond its limit.
            for symbol, sides in self.censoring.items():
                numbers[symbol] = numbers[symbol] + sides * np.spacing(np.abs(numbers[symbol]))
            # A row that cannot be tested stays for now: it is an error only if it has a value.
            is_included = (where(numbers) > 0) | self._find_missing_rows(numbers)
            self._remove_rows(~is_included, EXCLUDED_BY_WHERE)

    def remove_missing_values(self, *, is_archived: bool) -> None:
        symbols = self._request.value.names
        self._remove_rows(self._find_missing_rows(self._read_symbols(symbols)), "without a value")
        is_code = np.zeros(len(self.rows), dtype=bool)
        for symbol in self._filter_numeric_symbols(symbols):
            is_code |= match_codes(self._get_uncensored_numbers(symbol), self._request.spec.missing or ())
        self._remove_rows(is_code, "with a missing-value code")
        if not len(self.rows):
            suffix = " in the rows that `where` keeps" if self._request.where else ""
            raise InputError(f"{self._table.name} has no measurements{suffix}")
        if not is_archived:
            self._reject_unlisted_codes(symbols)

    def read_other_columns(self, *, is_archived: bool) -> None:
        request = self._request
        self._read_symbols(request.used_symbols)
        for symbol, numbers in self._numbers.items():
            is_missing = np.isnan(numbers)
            if self._filter_numeric_symbols([symbol]):
                # A time or a coordinate may equal a code by coincidence, and is often 0.
                is_code = match_codes(numbers, request.spec.missing or ()) & (numbers != 0)
                is_code &= self.censoring.get(symbol, 0) == 0
                is_missing |= find_outliers(numbers, is_code)
            self._reject_missing(is_missing, request.columns[symbol][0])
        for column in request.label_columns:
            self.labels[column] = self._table.read_labels(column, self.rows)
            self._reject_missing(np.array(self.labels[column]) == "", column)
        if not is_archived:
            self._reject_unlisted_codes(request.covariate_symbols)

    def remove_duplicates(self, *, drop: bool) -> None:
        numbers = self.get_used_numbers()
        value_symbols = self._request.value.names
        points = [column for symbol, column in numbers.items() if symbol not in value_symbols]
        is_duplicate = find_duplicate_rows(
            [*points, *map(np.array, self.labels.values())],
            [*(numbers[symbol] for symbol in sorted(value_symbols)), *self.censoring.values()],
            lambda indices: self._table.get_whole_rows(self.rows[indices]),
            self._locate_row,
            drop=drop,
        )
        self._remove_rows(is_duplicate, "duplicates")

    def remove_repeated_knots(self) -> None:
        """In a lookup table, an argument that always has the same value adds nothing by being repeated."""
        numbers = self.get_used_numbers()
        row_count = len(self.rows)
        argument_ids = compute_row_ids([numbers[symbol] for symbol in self._time_symbols], row_count)
        if argument_ids.max() == row_count - 1:
            return
        row_ids = compute_row_ids(list(numbers.values()), row_count)
        _, first_rows = np.unique(row_ids, return_index=True)
        has_one_value = np.bincount(argument_ids[first_rows]) == 1
        is_repeat = has_one_value[argument_ids]
        is_repeat[first_rows] = False
        self._remove_rows(is_repeat, "duplicates")

    def compute_sensor_ids(self) -> Indices:
        symbols = sorted(set(self._request.sensor_symbols) - set(self._time_symbols))
        columns = [*(self._numbers[symbol] for symbol in symbols), *map(np.array, self.labels.values())]
        return compute_row_ids(columns, len(self.rows))

    def validate_times(self, sensor_ids: Indices) -> None:
        spec = self._request.spec
        time = self._request.time
        symbols = self._time_symbols
        if not time or not symbols:
            return
        specs = {symbol: spec.columns.get(self._request.columns[symbol][0]) for symbol in symbols}
        dates = {symbol: column for symbol, column in specs.items() if column and column.since}
        main_symbol = max(dates, key=lambda symbol: dates[symbol].has_day, default=symbols[0])
        if len(symbols) == 1:
            times = self._numbers[main_symbol]
        elif time.names == set(symbols):
            # Several columns make up the time, in any unit. This converts it to the unit of the main column.
            times = time(self._numbers)
            shifted_times = time(self._numbers | {main_symbol: self._numbers[main_symbol] + 1})
            derivative = np.median(shifted_times - times)
            times = times / (derivative or 1)
        else:
            return
        is_data = isinstance(spec, DataSpec)
        if (is_data or dates) and np.isfinite(times).all():
            measurements = self._request.value(self._numbers)
            validate_times(
                SensorTimes(times, measurements, sensor_ids, dates.get(main_symbol), self._locate_row),
                is_lookup_table=not is_data,
                allows_repeats=isinstance(spec, DataSpec) and spec.duplicates == "keep",
            )

    def summarise_times(self, sensor_ids: Indices) -> list[float]:
        """Return the first time, the last time and any median spacing, as in `TableReport.times`."""
        time = self._request.time
        symbols = self._time_symbols
        if not time or not symbols:
            return []
        # A time that depends on a parameter is represented by its column.
        times = time(self._numbers) if time.names == set(symbols) else self._numbers[symbols[0]]
        if not np.isfinite(times).all():
            return []
        order = np.lexsort((times, sensor_ids))
        steps = np.diff(times[order])
        is_spacing = (steps > 0) & (np.diff(sensor_ids[order]) == 0)
        spacing = [float(np.median(steps[is_spacing]))] if is_spacing.any() else []
        return [float(times.min()), float(times.max()), *spacing]

    def get_used_numbers(self) -> dict[str, Floats]:
        used_symbols = self._request.used_symbols
        return {symbol: self._numbers[symbol] for symbol in self._request.columns if symbol in used_symbols}

    @property
    def _time_symbols(self) -> list[str]:
        time = self._request.time
        return [symbol for symbol in self._request.columns if time and symbol in time.names]

    def _locate_row(self, index: int) -> str:
        return self._table.locate_row(self.rows[index])

    def _read_symbols(self, symbols: Collection[str]) -> dict[str, Floats]:
        """Return the selected rows of each of `symbols`. A comparison with a label gives 0 or 1."""
        columns = self._request.columns
        for symbol, (column, label) in columns.items():
            if symbol not in symbols or symbol in self._numbers:
                continue
            if symbol in self._filter_numeric_symbols(self._request.censorable_symbols):
                self._numbers[symbol], sides = self._table.read_censored_numbers(column, self.rows)
                if sides.any():
                    self.censoring[symbol] = sides
                continue
            if label is None:
                self._numbers[symbol] = self._table.read_numbers(column, self.rows)
                continue
            texts = self._table.read_labels(column, self.rows)
            labels = [other for name, other in columns.values() if name == column and other is not None]
            reject_similar_labels(column, texts, labels, self._locate_row)
            self._numbers[symbol] = np.array([text == label for text in texts], dtype=float)
        return {symbol: numbers for symbol, numbers in self._numbers.items() if symbol in symbols}

    def _get_uncensored_numbers(self, symbol: str) -> Floats:
        """Return NaN for a censored cell, since a limit such as >9999 is no missing-value code."""
        return np.where(self.censoring.get(symbol, 0) == 0, self._numbers[symbol], np.nan)

    def _filter_numeric_symbols(self, symbols: Collection[str]) -> list[str]:
        """Return those of `symbols` that are columns of numbers, and not of dates or labels."""
        dates = {name for name, column in self._request.spec.columns.items() if column.since}
        columns = self._request.columns.items()
        return [
            symbol for symbol, (name, label) in columns if symbol in symbols and label is None and name not in dates
        ]

    def _find_missing_rows(self, numbers: Mapping[str, Floats]) -> Mask:
        is_missing = np.zeros(len(self.rows), dtype=bool)
        for column in numbers.values():
            is_missing |= np.isnan(column)
        return is_missing

    def _remove_rows(self, is_removed: Mask, reason: str) -> None:
        if not is_removed.any():
            return
        remaining = np.flatnonzero(~is_removed)
        self.left_out_counts[reason] = len(self.rows) - len(remaining)
        self.rows = self.rows[remaining]
        self._numbers = {symbol: numbers[remaining] for symbol, numbers in self._numbers.items()}
        self.censoring = {symbol: sides[remaining] for symbol, sides in self.censoring.items()}
        self.labels = {column: [labels[index] for index in remaining] for column, labels in self.labels.items()}

    def _reject_missing(self, is_missing: Mask, column: str) -> None:
        if is_missing.any():
            location = self._locate_row(int(is_missing.argmax()))
            raise InputError(f"{location}: there is a measurement but no {column}; fill it in or remove the row")

    def _reject_unlisted_codes(self, symbols: Collection[str]) -> None:
        # An empty list states that the table has no missing-value codes.
        if self._request.spec.missing != []:
            for symbol in self._filter_numeric_symbols(symbols):
                reject_missing_codes(
                    self._request.columns[symbol][0], self._get_uncensored_numbers(symbol), self._locate_row
                )
