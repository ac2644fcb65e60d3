"""The conditions on an open boundary of an incompressible flow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import DerivativeSymbols, get_normal_name
from probpde.model.formulas.forms import Form, bind_coordinates, bind_normals
from probpde.model.geometry.cells import BoundarySamples
from probpde.numerics.functionals import Term

# A condition is free of the normal velocity if its coefficient is below this fraction of that of the whole velocity.
_MIN_NORMAL_COEFFICIENT = 1e-6


@dataclass(frozen=True)
class IncompressibleFlow:
    """A field without second derivatives, whose gradient drives one viscous field along each axis.

    Attributes:
        pressure: The index of that field.
        velocities: The index of the viscous field along each axis.
        pressure_ratios: For each, the coefficient of the pressure's derivative over that of its own second derivative.
        condition_count: The number of fields with second derivatives, each of which takes one boundary condition.
    """

    derivative_symbols: DerivativeSymbols
    pressure: int
    velocities: tuple[int, ...]
    pressure_ratios: tuple[Expr, ...]
    condition_count: int

    def merge_pressure_condition(self, forms: Sequence[Form]) -> Sequence[Form]:
        """Return the "do-nothing" condition μ·dn(u) = (p − p₀)·n for dn(u) = 0 together with p = p₀.

        Those are one condition too many. The result holds wherever all of them do, as in a developed flow. Any other
        `forms` are returned unchanged.
        """
        symbols = self.derivative_symbols
        value = self._get_term(self.pressure)
        on_pressure = [
            form for form in forms if [term for term in form.terms if not symbols.is_scalar(term)] == [value]
        ]
        if len(forms) != self.condition_count + 1 or len(on_pressure) != 1:
            return forms
        excess = on_pressure[0].expression / on_pressure[0].expression.diff(symbols.get_symbol(value))
        others = [form for form in forms if form is not on_pressure[0]]
        factors = [self._compute_stress_factor(form.expression) for form in others]
        if not any(factors):
            return forms
        return [Form(form.expression + factor * excess, symbols) for form, factor in zip(others, factors, strict=True)]

    def is_flow_rate_free(self, forms: Sequence[Form], samples: BoundarySamples) -> bool:
        """Whether `forms` involve neither the pressure nor the value of the normal velocity at one of `samples`."""
        symbols = self.derivative_symbols
        if any(term.field == self.pressure for form in forms for term in form.terms):
            return False
        values = [symbols.get_symbol(self._get_term(field)) for field in self.velocities]
        formula = Formula(*(form.expression.diff(value) for form in forms for value in values))
        inputs = {
            **bind_coordinates(symbols.coordinates, samples.points),
            **bind_normals(symbols.coordinates, samples.normals),
        }
        if not formula.names <= inputs.keys():
            return False
        coefficients = formula.evaluate_columns(inputs, (len(samples),)).reshape(len(samples), len(forms), len(values))
        normal_coefficients = np.abs(np.matvec(coefficients, samples.normals))
        is_free = normal_coefficients <= _MIN_NORMAL_COEFFICIENT * np.linalg.norm(coefficients, axis=2)
        return bool(is_free.all(axis=1).any())

    def _compute_stress_factor(self, residual: Expr) -> Expr:
        """Return the multiple of the pressure that turns the normal derivatives in `residual` into a stress."""
        symbols = self.derivative_symbols
        normal = [Symbol(get_normal_name(name)) for name in symbols.coordinates]
        return sympy.Add(
            *(
                residual.diff(symbols.get_symbol(self._get_term(field, axis))) * normal[axis] * ratio * component
                for field, ratio, component in zip(self.velocities, self.pressure_ratios, normal, strict=True)
                for axis in range(len(normal))
            )
        )

    def _get_term(self, field: int, *axes: int) -> Term:
        return _build_term(self.derivative_symbols, field, *axes)


def find_incompressible_flow(equations: Sequence[Form], symbols: DerivativeSymbols) -> IncompressibleFlow | None:
    """Recognise the momentum equations of a flow in 2-D or 3-D, and a constraint that is free of its pressure."""
    dimension = len(symbols.coordinates)
    viscous_fields = {term.field for form in equations for term in form.terms if sum(term.orders) == 2}
    for pressure in sorted(set(range(len(symbols.fields))) - viscous_fields):
        driven = [form for form in equations if any(term.field == pressure for term in form.terms)]
        velocities = {}
        for form in driven:
            for axis in range(dimension):
                gradient = _build_term(symbols, pressure, axis)
                # In a stress, the other components occur in mixed derivatives only.
                own_terms = [term for term in form.terms if term.orders[axis] == 2]
                if gradient in form.terms and len(own_terms) == 1:
                    force, viscosity = (
                        form.expression.diff(symbols.get_symbol(term)) for term in (gradient, *own_terms)
                    )
                    velocities[axis] = own_terms[0].field, force / viscosity
        if dimension > 1 and len(velocities) == dimension and all(form.order == 2 for form in driven):
            fields, ratios = zip(*(velocities[axis] for axis in range(dimension)), strict=True)
            return IncompressibleFlow(symbols, pressure, fields, ratios, len(viscous_fields))
    return None


def _build_term(symbols: DerivativeSymbols, field: int, *axes: int) -> Term:
    return Term(field, tuple(axes.count(axis) for axis in range(len(symbols.coordinates))))
