"""What the new sensors measure, and with what noise: from the request, the planned blocks or the existing blocks."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.errors import InputError, prefix_errors
from probpde.model.formulas.evaluation import Formula, to_sympy_number
from probpde.model.formulas.expressions import TIME, Equal, get_symbol_names
from probpde.model.formulas.namespace import Namespace
from probpde.model.formulas.translator import FormulaValue
from probpde.model.geometry.domain import Domain
from probpde.model.observations.data_blocks import PREDICTED, DataBlock
from probpde.model.observations.observations import validate_coordinates
from probpde.model.observations.quantities import Quantity
from probpde.model.observations.selected_errors import BlockErrors, ErrorModel
from probpde.model.problem import InverseProblem, find_experiment_index
from probpde.model.schema import AlongSpec, DataSpec
from probpde.numerics.arrays import Floats

UNKNOWN_CORRELATION = "(correlation)"
"""The name of the AR(1) coefficient of a planned block. It cannot clash with a user's names."""


@dataclass(frozen=True)
class MeasurementPlan:
    problem: InverseProblem
    planned_blocks: Mapping[int, DataSpec] = field(default_factory=dict)
    """The `[[data]]` blocks that have no measurements yet, by their number in the file."""
    per_sensor_names: frozenset[str] = frozenset()
    """The parameters that only those blocks use, with a value for each sensor."""
    error_model: ErrorModel | None = None
    """What the fit of the existing measurements selected. New sensors of the same quantity get the same errors."""


@dataclass(frozen=True)
class DesignRequest:
    """The arguments of `probpde.design`. `points` holds those of `at`."""

    sensor_count: int
    observe: str | None = None
    noise: str | float | None = None
    experiment: str | None = None
    where: str | None = None
    points: Floats | None = None
    every: float | None = None
    goals: tuple[str, ...] = ()


@dataclass(frozen=True)
class SensorType:
    experiment_index: int
    observe: str
    quantity: Quantity
    noise_text: str
    noise: Formula
    """The noise sd, in terms of the parameters, `PREDICTED` and the coordinates' column symbols."""
    correlation_name: str | None
    """The parameter that is the AR(1) coefficient in time, if there is one."""
    location_predicate: Expr
    degrees_of_freedom: float
    """Those of Student t noise, whose scale is `noise`; infinite for Gaussian noise."""
    censoring_limits: tuple[float, float]
    errors: BlockErrors = field(default_factory=BlockErrors)


class _Template(NamedTuple):
    """A data block on which the new sensors are modelled."""

    key_path: str
    spec: DataSpec
    block: DataBlock | None
    """Its existing measurements."""


def get_column_symbol(coordinate: str) -> Symbol:
    return Symbol(f"[{coordinate}]")


def parse_sensor_types(plan: MeasurementPlan, request: DesignRequest) -> list[SensorType]:
    """Return the distinct sensor types, from each template and each experiment that it applies to."""
    sensor_types: dict[object, SensorType] = {}
    for template in _select_templates(plan, request):
        for experiment_index in _select_experiments(plan.problem, request, template):
            with prefix_errors(template.key_path) if template.key_path else contextlib.nullcontext():
                sensor_type = _parse_sensor_type(plan.problem, experiment_index, template, request)
            sensor_type = replace(sensor_type, errors=_find_selected_errors(plan, template, sensor_type.observe))
            expression = sensor_type.quantity.form.expression
            key = (experiment_index, expression, sensor_type.noise_text, sensor_type.location_predicate)
            sensor_types.setdefault(key, sensor_type)
    return list(sensor_types.values())


def _find_selected_errors(plan: MeasurementPlan, template: _Template, observe: str) -> BlockErrors:
    block = template.block or _find_block_by_quantity(plan.problem, observe)
    if not (plan.error_model and block and template.spec.correlation == "auto"):
        return BlockErrors()
    pairs = zip(plan.problem.data_blocks, plan.error_model.blocks, strict=True)
    return next(errors for candidate, errors in pairs if candidate is block)


def _select_templates(plan: MeasurementPlan, request: DesignRequest) -> list[_Template]:
    """Prefer planned blocks to existing ones, and among those the requested experiment's."""
    problem = plan.problem
    planned = [_Template(f"data[{block_number}]", spec, None) for block_number, spec in plan.planned_blocks.items()]
    existing = [
        _Template(f"data[{block.index + 1}]", problem.spec.data[block.index], block) for block in problem.data_blocks
    ]
    for templates in (planned, existing):
        matches = [
            template
            for template in templates
            if request.observe is None or _is_same_quantity(problem, template.spec.observe, request.observe)
        ]
        if matches:
            in_experiment = [match for match in matches if request.experiment in (None, match.spec.experiment)]
            return in_experiment or matches
    return [_Template("", DataSpec(file=None, observe=request.observe), None)]


def _is_same_quantity(problem: InverseProblem, first: str | None, second: str | None) -> bool:
    """Compare two values of `observe`, ignoring white space. The default is the first field."""
    first = first or problem.fields[0]
    second = second or problem.fields[0]
    return "".join(first.split()) == "".join(second.split())


def _select_experiments(problem: InverseProblem, request: DesignRequest, template: _Template) -> Sequence[int]:
    names = [experiment.name for experiment in problem.experiments]
    if request.experiment is not None:
        with prefix_errors("experiment"):
            return [find_experiment_index(request.experiment, names)]
    if template.spec.experiment is not None:
        with prefix_errors(f"{template.key_path}.experiment"):
            return [find_experiment_index(template.spec.experiment, names)]
    return range(len(names))


def _parse_sensor_type(
    problem: InverseProblem, experiment_index: int, template: _Template, request: DesignRequest
) -> SensorType:
    _, spec, block = template
    experiment = problem.experiments[experiment_index]
    namespace = experiment.namespace
    system = problem.systems[experiment.system_index]
    with prefix_errors("observe"):
        if spec.observe is None and block is None and len(problem.fields) > 1:
            raise InputError(f"specify the quantity that the sensors measure, as in --observe {problem.fields[0]}")
        observe = (spec.observe or problem.fields[0]).strip()
        expression = namespace.parse_observed(
            observe, lambda name: _resolve_observed_name(name, namespace, template.block)
        )
        quantity = Quantity(expression, namespace.derivative_symbols, system.domain)
        quantity.register_breakpoints(list(namespace.parameters), system.time)
    with prefix_errors("where"):
        predicate = sympy.S.One if request.where is None else namespace.parse_predicate(request.where)
    if block is None:
        predicate = _fix_constant_coordinates(predicate, spec, namespace, system.domain)

    noise_spec = spec.noise if request.noise is None else request.noise
    if noise_spec is None and block is None:
        block = _find_block_by_quantity(problem, observe)
        noise_spec = problem.spec.data[block.index].noise if block else None
    with prefix_errors("noise"):
        noise_text, noise = _parse_noise(noise_spec, namespace, block)
    correlation_name = _get_correlation_name(problem, spec, block)
    degrees_of_freedom = spec.degrees_of_freedom or (block and block.degrees_of_freedom) or np.inf
    limits = block.censoring_limits if block else (-np.inf, np.inf)
    return SensorType(
        experiment_index, observe, quantity, noise_text, noise, correlation_name, predicate, degrees_of_freedom, limits
    )


def _fix_constant_coordinates(predicate: Expr, spec: DataSpec, namespace: Namespace, domain: Domain) -> Expr:
    """Restrict `predicate` to the constant coordinates in `spec.at`."""
    validate_coordinates(spec.at, domain)
    for coordinate, location in spec.at.items():
        # A coordinate that is a formula of columns is not constant, and the design selects it.
        with contextlib.suppress(InputError):
            predicate *= Equal(Symbol(coordinate), to_sympy_number(namespace.parse_constant(location)))
    return predicate


def _find_block_by_quantity(problem: InverseProblem, observe: str) -> DataBlock | None:
    matches = (block for block in problem.data_blocks if _is_same_quantity(problem, block.observation.text, observe))
    return next(matches, None)


def _get_correlation_name(problem: InverseProblem, spec: DataSpec, block: DataBlock | None) -> str | None:
    if block and block.correlation and problem.domain.coordinates[block.correlation.axis] == TIME:
        return block.correlation.parameter
    return UNKNOWN_CORRELATION if spec.correlation == AlongSpec(along=TIME) else None


def _get_column_values(name: str, block: DataBlock | None) -> Floats | None:
    return block.observation.columns.get(f"[{name}]") if block else None


def _resolve_observed_name(name: str, namespace: Namespace, block: DataBlock | None) -> FormulaValue | None:
    """Resolve a declared name, or else a constant column of `block`."""
    value = namespace.resolve_name(name)
    column_values = _get_column_values(name, block)
    if value is not None or column_values is None:
        return value
    if np.ptp(column_values):
        raise InputError(f"it uses the column {name}, which varies; specify the new sensors' quantity with --observe")
    return to_sympy_number(float(column_values[0]))


def _parse_noise(noise_spec: str | float | None, namespace: Namespace, block: DataBlock | None) -> tuple[str, Formula]:
    """Return the text and the formula of the noise sd. A column of `block` is replaced by its median."""
    if noise_spec is None:
        if block and block.covariance is not None:
            median_variance = np.median(np.diagonal(block.covariance))
            noise_spec = float(np.sqrt(median_variance))
        elif block and block.noise:
            return "as estimated", block.noise
        else:
            raise InputError(
                "there are no measurements to estimate it from; give its standard deviation, as in --noise 0.1"
            )

    def resolve_noise_name(name: str) -> FormulaValue | None:
        if name == "predicted":
            return Symbol(PREDICTED)
        column_values = None if name in namespace.coordinates else _get_column_values(name, block)
        if column_values is None:
            return namespace.resolve_name(name)
        return to_sympy_number(float(np.median(column_values)))

    expression = namespace.parse_scalar(noise_spec, resolve_noise_name)
    invalid_names = get_symbol_names(expression) - {PREDICTED, *namespace.parameters, *namespace.coordinates}
    if invalid_names:
        raise InputError(f"this may use coordinates, parameters and `predicted`, but not '{min(invalid_names)}'")
    if expression.is_Number and not expression > 0:
        raise InputError(f"a standard deviation above zero is needed, not {float(expression):g}")
    column_symbols = {Symbol(name): get_column_symbol(name) for name in namespace.coordinates}
    text = f"{noise_spec:g}" if isinstance(noise_spec, float) else str(noise_spec)
    return text, Formula(expression.xreplace(column_symbols))
