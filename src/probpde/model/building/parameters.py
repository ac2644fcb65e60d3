"""The unknowns that a problem declares: parameters, per-sensor parameters and unknown functions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sympy import Expr, Tuple

from probpde.errors import InputError, create_unsupported_error, prefix_errors
from probpde.model.building.experiments import ParsedExperiment
from probpde.model.formulas.expressions import DeferredDerivative, Delta, RandomFieldValue, Step, get_symbol_names
from probpde.model.formulas.namespace import Namespace, PriorCall
from probpde.model.observations.data_blocks import DataBlock
from probpde.model.priors.distributions import AbstractPrior
from probpde.model.priors.gaussian_fields import GaussianField, parse_gaussian_field
from probpde.model.priors.hierarchy import ConditionalPrior, add_ancestors, get_parent_names, link_priors, parse_prior
from probpde.model.schema import MAX_PARAMETER_COUNT, ParameterSpec

_FUNCTION_PRIOR_NAME = GaussianField.__name__


def find_function_coordinates(
    specs: Mapping[str, ParameterSpec], coordinates: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    """Return the coordinates of each unknown function, which are needed before any formula can be parsed."""
    coordinate_namespace = Namespace([], coordinates, [], {})
    function_coordinates = {}
    for name, spec in specs.items():
        with prefix_errors(f"parameters.{name}"):
            call = PriorCall(coordinate_namespace, spec.prior)
            if call.name == _FUNCTION_PRIOR_NAME:
                function_coordinates[name] = call.parse_coordinates()
    return function_coordinates


@dataclass
class DeclaredParameters:
    """The parameters of all experiments, by the names under which they are reported."""

    priors: dict[str, AbstractPrior] = field(default_factory=dict)
    functions: dict[str, GaussianField] = field(default_factory=dict)
    sensor_columns: dict[str, str] = field(default_factory=dict)
    """For a parameter with a value for each sensor, the column that names the sensors."""

    def add_experiment(self, experiment: ParsedExperiment) -> None:
        """Add the parameters of `experiment`, and check how its equations and conditions use them."""
        for declared_name, spec in experiment.spec.parameters.items():
            with prefix_errors(f"parameters.{declared_name}"):
                self._add_parameter(experiment.namespace.result_names[declared_name], spec, experiment)
        expressions = Tuple(*experiment.expressions)
        self.reject_per_sensor_parameters(get_symbol_names(expressions))
        if any(get_symbol_names(jump) & self.functions.keys() for jump in expressions.atoms(Step, Delta)):
            raise create_unsupported_error(
                "a jump or a source located by an unknown function; smooth the jump with tanh()"
            )
        # The outer derivative of div(k*grad(u)) does not count as a derivative of k.
        self.validate_derivative_orders(expressions.replace(DeferredDerivative, lambda operand, _: operand))

    def _add_parameter(self, name: str, spec: ParameterSpec, experiment: ParsedExperiment) -> None:
        call = PriorCall(experiment.namespace, spec.prior)
        if call.name == _FUNCTION_PRIOR_NAME:
            if spec.per:
                raise InputError("an unknown function cannot be `per` a column; give each experiment its own")
            function = parse_gaussian_field(call, experiment.domain)
            is_consistent = self.functions.setdefault(name, function) == function
        else:
            prior = parse_prior(spec.prior, experiment.namespace)
            is_consistent = self.priors.setdefault(name, prior) == prior
        if not is_consistent:
            raise InputError("its prior differs between the experiments; give each its own, or make them agree")
        if spec.per:
            self.sensor_columns[name] = spec.per

    def reject_per_sensor_parameters(self, names: Iterable[str]) -> None:
        """Raise `InputError` if one of `names`, which are used outside a data block, has a value for each sensor."""
        per_sensor_names = self.sensor_columns.keys() & names
        if per_sensor_names:
            name = min(per_sensor_names)
            raise InputError(
                f"parameters.{name}: it has a value for each {self.sensor_columns[name]}, so here it can appear only "
                "in a [[data]] block; to use it elsewhere, declare it in the top-level [parameters] and use it in an "
                "equation or a condition"
            )

    def validate_derivative_orders(self, expression: Expr) -> None:
        """Raise `InputError` if `expression` differentiates an unknown function more often than its prior allows.

        The spline of a realisation has that derivative, but its value would depend on the spline's grid.
        """
        for call in expression.atoms(RandomFieldValue):
            function, *arguments = call.args
            order = sum(arguments[len(arguments) // 2 :])
            if order >= self.functions[function.name].smoothness:
                raise InputError(
                    f"parameters.{function.name}: it is too rough to have a derivative of order {order}; raise its "
                    "smoothness above that, or write the equation in the form div(k*grad(u))"
                )

    def expand_priors(self, data_blocks: Sequence[DataBlock]) -> dict[str, AbstractPrior]:
        """Return the priors, with a per-sensor parameter replaced by one for each sensor in `data_blocks`."""
        # The suffix of a sensor's parameter is its label in brackets.
        suffixes: dict[str, dict[str, None]] = {name: {} for name in self.sensor_columns}
        for block in data_blocks:
            for name, sensor_names in block.observation.sensor_indicators.items():
                for ancestor in add_ancestors(self.priors, [name]) & suffixes.keys():
                    suffixes[ancestor] |= dict.fromkeys(sensor.removeprefix(name) for sensor in sensor_names)
        priors: dict[str, AbstractPrior] = {}
        for name, prior in self.priors.items():
            self._validate_parent_columns(name)
            if name in suffixes and not suffixes[name]:
                raise InputError(f"parameters.{name}: no [[data]] block uses it; add it to `observe`, or remove it")
            for suffix in suffixes.get(name, [""]):
                new_names = {parent: parent + suffix for parent in get_parent_names(prior) & suffixes.keys()}
                priors[name + suffix] = (
                    prior.rename_parents(new_names) if isinstance(prior, ConditionalPrior) else prior
                )
        validate_parameter_count(len(priors))
        return link_priors(priors)

    def _validate_parent_columns(self, name: str) -> None:
        for parent in sorted(get_parent_names(self.priors[name]) & self.sensor_columns.keys()):
            column = self.sensor_columns[parent]
            if self.sensor_columns.get(name) != column:
                raise InputError(
                    f"parameters.{name}: its prior uses {parent}, which has a value for each {column}, so it needs "
                    f'per = "{column}" too'
                )


def validate_parameter_count(parameter_count: int) -> None:
    if parameter_count > MAX_PARAMETER_COUNT:
        raise InputError(f"parameters: there are {parameter_count:,} and the limit is {MAX_PARAMETER_COUNT}")
