"""The measurements of a `[[data]]` block, and their construction from the rows of a table."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from sympy import Expr, Symbol

from probpde.errors import InputError, prefix_errors
from probpde.model.formulas import parser
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME, get_normal_name, get_symbol_names
from probpde.model.formulas.namespace import Namespace
from probpde.model.formulas.translator import FormulaValue, NameResolver
from probpde.model.geometry.domain import Domain
from probpde.model.observations.censoring import compute_censoring
from probpde.model.observations.column_names import ColumnResolver
from probpde.model.observations.covariance import select_covariance
from probpde.model.observations.observations import Observation, get_default_coordinates, validate_coordinates
from probpde.model.observations.quantities import Quantity
from probpde.model.observations.row_selection import RowRequest, SelectRows
from probpde.model.priors.distributions import AbstractPrior
from probpde.model.schema import MAX_PARAMETER_COUNT, AlongSpec, DataSpec
from probpde.numerics.arrays import Floats, Indices

PREDICTED = "(predicted)"
"""The symbol for the model's output in a `noise` formula."""
# The symbol for the square root of the diagonal of a full covariance matrix.
_MARGINAL_SD = "(sd)"


@dataclass(frozen=True)
class Correlation:
    """AR(1) autocorrelation of successive measurements along `axis`, with the coefficient named `parameter`."""

    axis: int
    parameter: str


@dataclass(frozen=True)
class DataBlock:
    """The measurements of one `[[data]]` block, with their noise model."""

    source: str
    """The name of the file."""
    observation: Observation
    values: Floats
    """The measured values, of shape (measurements,)."""
    noise: Formula | None
    """The standard deviation, in terms of columns, parameters and `PREDICTED`; None if it is to be estimated."""
    left_out_count: int
    """The number of rows that pass `where`, but have no value or are duplicates."""
    index: int = 0
    """The position among the problem's `[[data]]` blocks, from 0."""
    row_locations: Sequence[str] = ()
    """The file and the row number of each measurement."""
    covariance: Floats | None = None
    """The noise covariance, if it was given in full. `noise` is then the square root of its diagonal."""
    correlation: Correlation | None = None
    may_be_correlated: bool = False
    """Whether the data decide on drift, offsets and parameters that differ between sensors."""
    noise_scales: Floats | None = None
    """Of shape (measurements,): factors on `noise` that were selected from the residuals, as for outliers."""
    may_have_outliers: bool = False
    """Whether the data decide if some rows are outliers, as with `distribution = "auto"`."""
    degrees_of_freedom: float | None = None
    """Those of Student t noise, whose scale is `noise`; None for Gaussian noise."""
    censoring: Indices | None = None
    """Of shape (measurements,): -1 where the measurement is below its entry of `values`, 1 where above, and else 0.

    None if no measurement is censored.
    """

    @property
    def is_gaussian(self) -> bool:
        """Whether the likelihood is Gaussian. Otherwise the rows' noise is independent, apart from low-rank terms."""
        return self.degrees_of_freedom is None and self.censoring is None

    @property
    def censoring_limits(self) -> tuple[float, float]:
        """The limits below and above which a further measurement would be censored. The widest, if they vary."""
        if self.censoring is None:
            return -np.inf, np.inf
        lower_limits = self.values[self.censoring < 0].tolist()
        upper_limits = self.values[self.censoring > 0].tolist()
        return min(lower_limits, default=-np.inf), max(upper_limits, default=np.inf)

    def with_measurements(self, measurements: Floats) -> DataBlock:
        """Return the block with other `measurements`, censored at each row's own limit or at `censoring_limits`."""
        if self.censoring is None:
            return replace(self, values=measurements)
        lower, upper = self.censoring_limits
        lower_limits = np.where(self.censoring < 0, self.values, lower)
        upper_limits = np.where(self.censoring > 0, self.values, upper)
        censoring = np.select([measurements < lower_limits, measurements > upper_limits], [-1, 1])
        values = np.select([censoring < 0, censoring > 0], [lower_limits, upper_limits], measurements)
        return replace(self, values=values, censoring=censoring)

    @property
    def noise_names(self) -> frozenset[str]:
        return self.observation.expand_sensor_names(self.noise.names if self.noise else ())

    def compute_reference_points(self, priors: Mapping[str, AbstractPrior]) -> Floats:
        """Return the measurement points, of shape (measurements, dimension), near the medians of `priors`."""
        # The median itself is often degenerate, as with a scale factor of zero.
        values = {name: float(prior.from_normal(np.array(0.1))) for name, prior in priors.items()}
        return self.observation.compute_points(values)

    def select_rows(self, indices: Indices) -> DataBlock:
        """Return a block with only the measurements at `indices`."""
        sensor_indicators = {
            name: {sensor: indicator[indices] for sensor, indicator in indicators.items()}
            for name, indicators in self.observation.sensor_indicators.items()
        }
        observation = replace(
            self.observation,
            columns={name: column[indices] for name, column in self.observation.columns.items()},
            row_count=len(indices),
            sensor_indicators=sensor_indicators,
        )
        return replace(
            self,
            observation=observation,
            values=self.values[indices],
            row_locations=[self.row_locations[index] for index in indices] if self.row_locations else (),
            covariance=None if self.covariance is None else self.covariance[np.ix_(indices, indices)],
            noise_scales=None if self.noise_scales is None else self.noise_scales[indices],
            censoring=None if self.censoring is None else self.censoring[indices],
        )


class _BlockFormulas:
    """The parsed formulas of a `[[data]]` block."""

    def __init__(self, spec: DataSpec, domain: Domain, namespace: Namespace) -> None:
        self._spec = spec
        self._domain = domain
        self._namespace = namespace
        self._resolver = ColumnResolver(namespace)

        self.observe_text = (spec.observe or namespace.derivative_symbols.fields[0]).strip()
        with prefix_errors("observe"):
            expression = namespace.parse_observed(self.observe_text, self._resolver.resolve_observed_name)
            self.quantity = Quantity(expression, namespace.derivative_symbols, domain)
        self._value = self._parse_value()
        self._coordinates = self._parse_coordinates()
        self.noise: Formula | None = None
        if spec.noise is not None:
            self.noise = Formula(self._parse_row_formula("noise", spec.noise, self._resolve_noise_name))
        self._where: Formula | None = None
        if spec.where is not None:
            self._where = Formula(self._parse_column_formula("where", spec.where))
        self.point_formula = Formula(*self._coordinates)
        self.used_symbols = self.quantity.names | self.point_formula.names | get_symbol_names(self._value)
        if self.noise:
            self.used_symbols |= self.noise.names

    def build_request(self, key_path: str, label_columns: Collection[str]) -> RowRequest:
        columns = self._resolver.columns
        time = None
        if TIME in self._domain.coordinates:
            time = Formula(self._coordinates[self._domain.coordinates.index(TIME)])
        comparisons = {symbol for symbol, (_, label) in columns.items() if label is not None}
        point_symbols = self.point_formula.names | self.quantity.location_names
        return RowRequest(
            key_path=key_path,
            spec=self._spec,
            columns=columns,
            declared_names=self._namespace.declared_names,
            model_names=self._resolver.model_names,
            value=Formula(self._value),
            where=self._where,
            time=time,
            used_symbols=self.used_symbols,
            sensor_symbols=(point_symbols | comparisons) & columns.keys(),
            covariate_symbols=self.quantity.names - point_symbols,
            label_columns=label_columns,
            censorable_symbols=get_symbol_names(self._value) - self.quantity.names - point_symbols,
        )

    def _parse_value(self) -> Expr:
        if self._spec.value is not None:
            value = self._parse_column_formula("value", self._spec.value)
        elif parser.is_name(self.observe_text):
            value = self._resolver.add_column(self.observe_text)
        else:
            raise InputError(
                f'value: say which column holds the measurements of {self.observe_text}, as in value = "measured"'
            )
        if not get_symbol_names(value):
            raise InputError("value: this must use a column of the file")
        return value

    def _parse_coordinates(self) -> list[Expr]:
        """Return an expression for each coordinate: from `at`, or else the column of the same name."""
        validate_coordinates(self._spec.at, self._domain)
        at = {**get_default_coordinates(self.quantity, self._domain), **self._spec.at}
        coordinates = []
        for name in self._domain.coordinates:
            if name in at:
                coordinates.append(self._parse_row_formula(f"at.{name}", at[name], self._resolver.resolve_row_name))
            else:
                coordinates.append(self._resolver.add_column(name))
        return coordinates

    def _resolve_noise_name(self, name: str) -> FormulaValue:
        return Symbol(PREDICTED) if name == "predicted" else self._resolver.resolve_row_name(name)

    def _parse_row_formula(self, key: str, text: str | float, resolve_name: NameResolver) -> Expr:
        """Parse a formula of columns, constants and parameters."""
        with prefix_errors(key):
            expression = self._namespace.parse_scalar(text, resolve_name)
            self._reject_solution_terms(expression)
        return expression

    def _parse_column_formula(self, key: str, text: str) -> Expr:
        """Parse a formula of only columns and constants."""
        parse = self._namespace.parse_predicate if key == "where" else self._namespace.parse_scalar
        with prefix_errors(key):
            expression = parse(text, self._resolver.resolve_row_name)
            if parameters := get_symbol_names(expression) & set(self._namespace.parameters):
                raise InputError(f"this may use only columns and constants; move '{min(parameters)}' into `observe`")
            self._reject_solution_terms(expression)
        return expression

    def _reject_solution_terms(self, expression: Expr) -> None:
        if self._namespace.derivative_symbols.find_nonlocal_terms(expression):
            raise InputError("the solution can be evaluated only in `observe`")
        if get_symbol_names(expression) & set(map(get_normal_name, self._domain.coordinates)):
            raise InputError("normal() and dn() are allowed only in `observe`")


def read_data_block(
    key_path: str,
    spec: DataSpec,
    domain: Domain,
    namespace: Namespace,
    select_rows: SelectRows,
    sensor_columns: Mapping[str, str],
    read_matrix: Callable[[DataSpec], Floats],
) -> DataBlock:
    """Parse the formulas of a `[[data]]` block, and read and validate its measurements.

    Args:
        key_path: The block's path in the problem, such as `data[1]`.
        spec: The block's keys.
        domain: The domain that must contain the measurement points.
        namespace: The declared names.
        select_rows: Reads the block's file.
        sensor_columns: For each per-sensor parameter, the column of sensor labels.
        read_matrix: Reads the block's `covariance`.
    """
    formulas = _BlockFormulas(spec, domain, namespace)
    sensor_columns = {name: column for name, column in sensor_columns.items() if name in formulas.used_symbols}
    request = formulas.build_request(key_path, list(sensor_columns.values()))
    selection = select_rows(request)

    censoring = compute_censoring(request, selection)
    if censoring is not None and (spec.covariance is not None or isinstance(spec.correlation, AlongSpec)):
        raise InputError(
            f"{selection.locate_row(int(np.flatnonzero(censoring)[0]))}: a censored measurement needs noise that is "
            f"independent between rows; leave out `{'correlation' if spec.covariance is None else 'covariance'}`, "
            "or exclude the row with `where`"
        )
    columns = dict(selection.numbers)
    noise = formulas.noise
    covariance = None
    if spec.covariance is not None:
        with prefix_errors("covariance"):
            covariance = select_covariance(read_matrix(spec), selection)
        columns[_MARGINAL_SD] = np.sqrt(np.diagonal(covariance))
        noise = Formula(Symbol(_MARGINAL_SD))
    sensor_indicators = {
        name: _build_sensor_indicators(name, column, selection.labels[column])
        for name, column in sensor_columns.items()
    }
    observation = Observation(
        text=formulas.observe_text,
        quantity=formulas.quantity,
        point_formula=formulas.point_formula,
        columns=columns,
        row_count=len(selection.rows),
        sensor_indicators=sensor_indicators,
    )
    block = DataBlock(
        source=selection.report.source,
        observation=observation,
        values=request.value(columns),
        noise=noise,
        left_out_count=selection.report.left_out_count,
        row_locations=[f"{selection.report.location}, row {number}" for number in selection.row_numbers.tolist()],
        covariance=covariance,
        may_be_correlated=spec.correlation == "auto" and covariance is None,
        may_have_outliers=spec.distribution == "auto",
        degrees_of_freedom=spec.degrees_of_freedom,
        censoring=censoring,
    )
    _validate_rows(block, namespace.parameters, selection.locate_row)
    return block


def _build_sensor_indicators(parameter: str, column: str, labels: Sequence[str]) -> dict[str, Floats]:
    """Return, by the name of each sensor's value of `parameter`, 1 in that sensor's rows and 0 in the others."""
    distinct_labels = dict.fromkeys(labels)
    if len(distinct_labels) > MAX_PARAMETER_COUNT:
        raise InputError(
            f"{column} has {len(distinct_labels):,} different values, each with its own {parameter}, "
            f"and the limit is {MAX_PARAMETER_COUNT} parameters"
        )
    label_array = np.array(labels)
    return {f"{parameter}[{label}]": (label_array == label).astype(float) for label in distinct_labels}


def _validate_rows(block: DataBlock, parameters: Collection[str], locate: Callable[[int], str]) -> None:
    """Raise for an invalid value, and for an invalid point or noise sd that does not depend on `parameters`."""
    observation = block.observation
    is_invalid = ~np.isfinite(block.values)
    if is_invalid.any():
        location = locate(int(is_invalid.argmax()))
        raise InputError(f"{location}: `value` is not a finite number for this row; correct it or use `where`")
    observation.validate_points(parameters, locate)
    if not block.noise or not block.noise.names <= set(observation.columns):
        return
    noise_sd = block.noise.evaluate_columns(observation.columns, (observation.row_count,))[:, 0]
    is_valid = (noise_sd > 0) & np.isfinite(noise_sd)
    if not is_valid.all():
        row = int(is_valid.argmin())
        prefix = f"{locate(row)}: " if block.noise.names else ""
        raise InputError(f"noise: {prefix}a standard deviation above zero is needed, not {noise_sd[row]:g}")
