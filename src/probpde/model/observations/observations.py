"""A measured or predicted quantity, evaluated at points that may depend on the parameters."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import sympy

from probpde.errors import InputError, prefix_errors, suggest_name
from probpde.model.formulas.evaluation import Formula, Inputs
from probpde.model.formulas.expressions import get_symbol_names
from probpde.model.formulas.namespace import Namespace
from probpde.model.geometry.domain import Domain
from probpde.model.observations.quantities import ApplyFunctionals, InvalidPointError, Quantity
from probpde.model.pde.integration_regions import get_reference_point
from probpde.model.schema import PredictionSpec
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals


@dataclass(frozen=True)
class Observation:
    """A quantity with one evaluation point for each row of a data block. A prediction has one row."""

    text: str
    """The formula `observe`, as the user wrote it."""
    quantity: Quantity
    point_formula: Formula
    """The coordinates of each row's point, in terms of columns and parameters."""
    columns: Mapping[str, Floats]
    """By symbol, each of shape (rows,)."""
    row_count: int
    experiment: int = 0
    sensor_indicators: Mapping[str, Mapping[str, Floats]] = field(default_factory=dict)
    """For each per-sensor parameter, by the name of its value at each sensor: 1 in that sensor's rows, else 0."""

    @property
    def names(self) -> frozenset[str]:
        return self.expand_sensor_names(self.quantity.names | self.point_formula.names)

    @property
    def order(self) -> int:
        """The highest order of a derivative of the solution."""
        return self.quantity.order

    def expand_sensor_names(self, names: Collection[str]) -> frozenset[str]:
        """Return `names`, with each per-sensor parameter replaced by the names of its values."""
        return frozenset(expanded for name in names for expanded in self.sensor_indicators.get(name, [name]))

    def bind_inputs(self, values: Inputs) -> Inputs:
        """Return `values` with an array of shape (rows,) added for each column and each per-sensor parameter."""
        sensor_values = {
            name: sum(values[sensor] * indicator for sensor, indicator in indicators.items())
            for name, indicators in self.sensor_indicators.items()
        }
        return {**values, **self.columns, **sensor_values}

    def compute_points(self, values: Values) -> Floats:
        """Return the evaluation points, of shape (rows, dimension)."""
        return self.point_formula.evaluate_columns(self.bind_inputs(values), (self.row_count,))

    def evaluate(
        self, values: Values, apply_functionals: ApplyFunctionals, quadrature_level: int = 0
    ) -> tuple[Floats, Functionals]:
        """Return the quantity in each row, and its derivative with respect to the solution. See `Quantity.evaluate`."""
        return self.quantity.evaluate(
            self.compute_points(values), self.bind_inputs(values), apply_functionals, quadrature_level
        )

    def validate_points(self, parameters: Collection[str], locate: Callable[[int], str]) -> None:
        """Raise `InputError` for an invalid point. Points that depend on `parameters` are checked in each solve."""
        if not (self.point_formula.names | self.quantity.location_names).isdisjoint(parameters):
            return
        placeholder_values = dict.fromkeys(self.expand_sensor_names(parameters), 1.0)
        try:
            self.evaluate(placeholder_values, lambda functionals: np.ones(len(functionals)))
        except InvalidPointError as error:
            raise InputError(f"{locate(error.row)}: {error}") from None


def validate_coordinates(at: Mapping[str, object], domain: Domain) -> None:
    for name in at:
        if name not in domain.coordinates:
            raise InputError(f"at: '{name}' is not a coordinate; {suggest_name(name, domain.coordinates)}")


def get_default_coordinates(quantity: Quantity, domain: Domain) -> dict[str, float]:
    """Return an arbitrary valid value for each coordinate that `quantity` does not depend on."""
    return {
        name: float(coordinate)
        for name, coordinate in zip(domain.coordinates, get_reference_point(domain), strict=True)
        if name not in quantity.names
    }


def read_prediction(spec: PredictionSpec, domain: Domain, namespace: Namespace) -> Observation:
    """Return the observation for one entry of `[predict]`."""
    with prefix_errors("observe"):
        quantity = Quantity(namespace.parse_scalar(spec.observe), namespace.derivative_symbols, domain)
    validate_coordinates(spec.at, domain)
    at = {**get_default_coordinates(quantity, domain), **spec.at}
    coordinates: list[sympy.Expr] = []
    for name in domain.coordinates:
        with prefix_errors(f"at.{name}"):
            if name not in at:
                raise InputError(f"the quantity depends on {name}, so say where: at = {{ {name} = ... }}")
            coordinate = namespace.parse_scalar(at[name])
            if other_names := get_symbol_names(coordinate) - set(namespace.parameters):
                raise InputError(f"a coordinate may use only constants and parameters, not '{min(other_names)}'")
            coordinates.append(coordinate)
    observation = Observation(spec.observe, quantity, Formula(*coordinates), {}, 1)
    observation.validate_points(namespace.parameters, lambda _: "at")
    return observation
