"""The keys of a problem file and their types. Formulas are validated later, when the declared names are known."""

import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime, tzinfo
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    ValidationError,
    model_validator,
)

from probpde.errors import InputError, suggest_name, truncate_text

_MAX_POINT_COUNT = 10_000_000
MAX_PARAMETER_COUNT = 100
LAYOUTS = ("auto", "grid", "halton", "optimal")
_MAX_DRAW_COUNT = 1_000_000
HOUR = 3600
DAY = 86400
YEAR_DIRECTIVE = re.compile("%[YyGcx]")
"""Matches the `strptime` directives that include a year."""
# The year that `strptime` assigns to a timestamp without one.
_DEFAULT_YEAR = 1900
_STUDENT_T = re.compile(r"StudentT\(\s*(-?\d+\.?\d*)\s*\)")
# From the Cauchy distribution to one that no data could tell from the normal.
_MIN_DEGREES_OF_FREEDOM = 1
_MAX_DEGREES_OF_FREEDOM = 1000


def _parse_number_or_formula(value: object) -> float | str:
    if isinstance(value, str):
        return value
    if (
        isinstance(value, int | float | np.integer | np.floating)
        and not isinstance(value, bool)
        and -1e308 < value < 1e308
    ):
        return float(value)
    raise ValueError(f"a finite number or a formula in quotes is needed, not {truncate_text(repr(value))}")


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool | np.bool_):
        raise ValueError("a number is needed, not true or false")
    return value


def _wrap_in_list(value: object) -> object:
    return [value] if isinstance(value, str | Mapping) else value


def _convert_array_to_list(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _convert_path_to_string(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _validate_column_selector(value: object) -> int | str:
    if isinstance(value, str) or (type(value) is int and value >= 1):
        return value
    raise ValueError("a column is named by its position from 1, or by its header in quotes")


def _parse_timestamp(value: object) -> datetime:
    try:
        time = datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f'a date such as "2016-06-28 06:45" is needed, not {truncate_text(repr(value))}') from None
    if nanosecond_match := re.search(r"[.,]\d{6}(\d{1,3})", str(value)):
        import pandas as pd

        nanoseconds = int(nanosecond_match[1].ljust(3, "0"))
        return pd.Timestamp(time).as_unit("ns").replace(nanosecond=nanoseconds)
    return time


def _parse_time_zone(name: str) -> tzinfo:
    try:
        if offset := re.fullmatch(r"(?:UTC|GMT)? ?([-+])(\d\d?):?(\d\d)?", name):
            sign, hours, minutes = offset.groups(default="00")
            return datetime.strptime(f"{sign}{hours:0>2}{minutes}", "%z").tzinfo or UTC
        return ZoneInfo(name)
    except ValueError, KeyError, OSError:
        raise ValueError(
            f'time_zone \'{truncate_text(name)}\' is unknown; write a name such as "Europe/Paris" or "UTC", '
            'or an offset such as "+01:00"'
        ) from None


def _parse_missing_codes(value: object) -> list[float | str]:
    codes = value if isinstance(value, list | tuple) else [value]
    try:
        return [code.strip() if isinstance(code, str) else _parse_number_or_formula(code) for code in codes]
    except ValueError:
        raise ValueError('a list of finite numbers and texts is needed, such as [-999, "ERR"]') from None


def _expand_prior_shorthand(value: object) -> object:
    if not isinstance(value, str | Mapping):
        raise ValueError('a prior in quotes is needed, such as "Normal(0, 1)"; known values go in [define]')
    return {"prior": value} if isinstance(value, str) else value


Expression = Annotated[float | str, PlainValidator(_parse_number_or_formula)]
Count = Annotated[int, BeforeValidator(_reject_boolean)]
PositiveFloat = Annotated[float, BeforeValidator(_reject_boolean), Field(gt=0, allow_inf_nan=False)]
StringList = Annotated[list[str], BeforeValidator(_wrap_in_list), Field(min_length=1)]
PathString = Annotated[str, BeforeValidator(_convert_path_to_string)]


class _BaseSpec(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, content: Any) -> Any:
        if not isinstance(content, Mapping):
            return content
        for key in content:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'; {suggest_name(str(key), cls.model_fields)}")
        return content


class CoordinateSpec(_BaseSpec):
    range: tuple[Expression, Expression]
    scale: Literal["linear", "log"] = "linear"
    periodic: StrictBool = False


class BallSpec(_BaseSpec):
    centre: list[Expression]
    radius: Expression


class ShapeSpec(_BaseSpec):
    polygon: Annotated[list[tuple[Expression, Expression]], BeforeValidator(_convert_array_to_list)] | None = None
    ball: BallSpec | None = None
    file: PathString | None = None

    @model_validator(mode="after")
    def _require_single_shape(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of polygon, ball and file")
        return self


def _expand_range_shorthand(value: object) -> object:
    if isinstance(value, Mapping):
        return value
    if not isinstance(value, list | tuple | np.ndarray) or len(value) != 2:
        raise ValueError("a range is needed, such as [0, 1]")
    return {"range": tuple(value)}


class ColumnSpec(_BaseSpec):
    column: Annotated[int | str, PlainValidator(_validate_column_selector)]
    format: str | None = None
    since: Annotated[datetime, PlainValidator(_parse_timestamp)] | None = None
    """The origin for a column of dates, which are converted to seconds since this time."""
    time_zone: str | None = None
    """The zone of the timestamps that have no UTC offset, and of `since` if it has none."""

    @model_validator(mode="after")
    def _validate_date_origin(self) -> Self:
        if self.since is None:
            if self.format is not None or self.time_zone is not None:
                raise ValueError('dates become seconds, so say from when, as in since = "2016-06-28 06:45"')
        elif self.zone and not self.has_offset:
            since = datetime.combine(self.since.date(), self.since.time())
            if self.zone.utcoffset(since) != self.zone.utcoffset(since.replace(fold=1)):
                raise ValueError(f"daylight saving skips or repeats `since` in {self.time_zone}; add its UTC offset")
        return self

    @property
    def zone(self) -> tzinfo | None:
        return None if self.time_zone is None else _parse_time_zone(self.time_zone)

    @property
    def has_offset(self) -> bool:
        """Whether `since` has a UTC offset."""
        return self.since is not None and self.since.tzinfo is not None

    @property
    def origin(self) -> datetime:
        """`since`, to the microsecond and without an offset: in UTC if its zone is known. Times of day have no zone."""
        assert self.since is not None
        since = datetime.combine(self.since.date(), self.since.time())
        zone = self.since.tzinfo or self.zone
        if zone is None or since.year == _DEFAULT_YEAR:
            return since
        return since.replace(tzinfo=zone).astimezone(UTC).replace(tzinfo=None)

    @property
    def has_day(self) -> bool:
        if self.format:
            return bool(re.search("%[djcx]", self.format))
        return self.origin.year != _DEFAULT_YEAR

    @property
    def clock_period(self) -> float | None:
        """The period in seconds after which the timestamps repeat, or None if they are complete dates."""
        date_format = self.format or ""
        if "%I" in date_format and "%p" not in date_format:
            return DAY / 2
        if self.origin.year != _DEFAULT_YEAR or YEAR_DIRECTIVE.search(date_format):
            return None
        if self.has_day:
            return 365 * DAY if re.search("%[mbBj]", date_format) else 31 * DAY
        return HOUR if date_format.startswith("%M") else DAY


def _expand_column_shorthand(value: object) -> object:
    return value if isinstance(value, Mapping) else {"column": _validate_column_selector(value)}


class SourceSpec(_BaseSpec):
    file: Annotated[Any, BeforeValidator(_convert_path_to_string)]
    """A path; from Python also a DataFrame, or a mapping from headers to arrays."""
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    columns: dict[str, Annotated[ColumnSpec, BeforeValidator(_expand_column_shorthand)]] = {}
    where: str | None = None
    missing: Annotated[list[float | str], PlainValidator(_parse_missing_codes)] | None = None
    """An empty list states that the table has no missing-value codes."""


class TableSpec(SourceSpec):
    argument: str
    value: str
    between: Literal["linear", "hold"] = "linear"
    max_gap: Annotated[float, BeforeValidator(_reject_boolean), Field(gt=0)] | None = None
    noise: Expression | None = None


class AlongSpec(_BaseSpec):
    along: str


def _parse_correlation(value: object) -> str | AlongSpec:
    if isinstance(value, Mapping) and list(value) == ["along"] and isinstance(value["along"], str):
        return AlongSpec(along=value["along"])
    if not isinstance(value, str) or value not in ("auto", "none"):
        raise ValueError(
            f'write "auto", "none" or a coordinate as in {{ along = "t" }}, not {truncate_text(repr(value))}'
        )
    return value


def _parse_distribution(value: object) -> str:
    if not isinstance(value, str) or not (value in ("auto", "normal") or _STUDENT_T.fullmatch(value)):
        raise ValueError(f'write "auto", "normal" or "StudentT(4)", not {truncate_text(repr(value))}')
    match = _STUDENT_T.fullmatch(value)
    if match and not _MIN_DEGREES_OF_FREEDOM <= float(match[1]) <= _MAX_DEGREES_OF_FREEDOM:
        raise ValueError(
            f"the degrees of freedom must be between {_MIN_DEGREES_OF_FREEDOM} and {_MAX_DEGREES_OF_FREEDOM:,}, "
            f"not {truncate_text(match[1])}"
        )
    return value


class DataSpec(SourceSpec):
    experiment: str | None = None
    observe: str | None = None
    value: str | None = None
    at: dict[str, Expression] = {}
    noise: Expression | None = None
    covariance: Annotated[Any, BeforeValidator(_convert_path_to_string)] = None
    """A path; from Python also an array or a DataFrame."""
    correlation: Annotated[str | AlongSpec, PlainValidator(_parse_correlation)] = "auto"
    distribution: Annotated[str, PlainValidator(_parse_distribution)] = "auto"
    duplicates: Literal["keep", "drop"] | None = None

    @property
    def degrees_of_freedom(self) -> float | None:
        """Those of Student t noise, or None for another `distribution`."""
        match = _STUDENT_T.fullmatch(self.distribution)
        return float(match[1]) if match else None

    @model_validator(mode="after")
    def _reject_conflicting_noise_keys(self) -> Self:
        if self.covariance is not None and (self.noise is not None or isinstance(self.correlation, AlongSpec)):
            conflicting_key = "correlation" if self.noise is None else "noise"
            raise ValueError(f"`covariance` fully specifies the noise, so leave out either it or `{conflicting_key}`")
        if self.degrees_of_freedom and (self.covariance is not None or isinstance(self.correlation, AlongSpec)):
            conflicting_key = "correlation" if self.covariance is None else "covariance"
            raise ValueError(
                f"Student t noise is independent between rows; leave out `distribution` or `{conflicting_key}`"
            )
        return self


class PredictionSpec(_BaseSpec):
    observe: str
    at: dict[str, Expression] = {}
    experiment: str | None = None


def _expand_prediction_shorthand(value: object) -> object:
    return {"observe": value} if isinstance(value, str) else value


class SolverSpec(_BaseSpec):
    engine: Literal["auto", "global", "local", "galerkin", "finite-volume"] = "auto"
    tolerance: Annotated[PositiveFloat, Field(lt=1)] = 1e-3
    points: Annotated[Count, Field(ge=1, le=_MAX_POINT_COUNT)] | None = None
    max_points: Annotated[Count, Field(ge=1, le=_MAX_POINT_COUNT)] | None = None
    kernel: Literal["matern52", "matern72", "matern92", "squared-exponential", "natural"] | None = None
    length: PositiveFloat | None = None
    functionals: Literal["auto", "points", "weak"] = "auto"
    layout: Annotated[Any, BeforeValidator(_convert_path_to_string)] = "auto"
    """A layout's name or a file of points; from Python also a DataFrame or an array."""
    branches: Literal["all", "first"] = "all"
    device: Literal["cpu", "gpu"] = "cpu"


class SamplerSpec(_BaseSpec):
    method: Literal["auto", "importance", "smc", "mcmc", "laplace", "pseudo-marginal"] = "auto"
    likelihood: Literal["marginal", "plug-in"] = "marginal"
    draws: Annotated[Count, Field(ge=100, le=_MAX_DRAW_COUNT)] = 4000
    seed: Annotated[Count, Field(ge=0, lt=2**63)] = 0


def _expand_data_shorthand(value: object) -> object:
    """Return a list of blocks. From Python, a table or a path is shorthand for a block with only `file`."""
    blocks = value if isinstance(value, list | tuple) else [value]
    return [block if isinstance(block, Mapping) else {"file": block} for block in blocks]


class ParameterSpec(_BaseSpec):
    prior: str
    per: str | None = None


class CovariateSpec(ParameterSpec):
    """A data column that the equations take as an input. No key of a problem file creates one."""


class ExperimentSpec(_BaseSpec):
    define: dict[str, Expression] = {}
    parameters: dict[str, Annotated[ParameterSpec, BeforeValidator(_expand_prior_shorthand)]] = {}
    conditions: dict[str, StringList] = {}
    tables: dict[str, TableSpec] = {}


class ProblemSpec(ExperimentSpec):
    format: Literal[1] = 1
    title: str = ""
    fields: StringList
    scalars: Annotated[list[str], BeforeValidator(_wrap_in_list)] = []
    equations: StringList
    domain: Annotated[
        dict[str, Annotated[CoordinateSpec, BeforeValidator(_expand_range_shorthand)]], Field(min_length=1)
    ]
    outline: ShapeSpec | None = None
    holes: dict[str, ShapeSpec] = {}
    experiments: dict[str, ExperimentSpec] = {}
    data: Annotated[list[DataSpec], BeforeValidator(_expand_data_shorthand)] = []
    predict: dict[str, Annotated[PredictionSpec, BeforeValidator(_expand_prediction_shorthand)]] = {}
    by: str | None = None
    """The data column whose groups `infer` fits independently."""
    guess: dict[str, Expression] = {}
    solver: SolverSpec = Field(default_factory=SolverSpec)
    sampler: SamplerSpec = Field(default_factory=SamplerSpec)


def parse_spec(content: Mapping[str, Any]) -> ProblemSpec:
    """Validate the keys of a problem. The first error is raised as an `InputError` that starts with its key path."""
    try:
        return ProblemSpec.model_validate(content)
    except ValidationError as errors:
        error = errors.errors()[0]
    segments = [f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in error["loc"]]
    key_path = "".join(segments).lstrip(".")
    cause = _describe_validation_error(error)
    raise InputError(f"{key_path}: {cause}" if key_path else cause)


def _describe_validation_error(error: Mapping[str, Any]) -> str:
    match error["type"]:
        case "value_error":
            return str(error["ctx"]["error"])
        case "missing":
            return "this key is required"
        case "less_than_equal":
            return f"the limit is {error['ctx']['le']:,}, not {truncate_text(str(error['input']))}; ask for fewer"
        case "model_type" | "dict_type":
            return f"a table of keys is needed, not {truncate_text(repr(error['input']))}"
    requirement = error["msg"].replace("Input should", "this should")
    return f"{requirement}; it is {truncate_text(repr(error['input']))}"
