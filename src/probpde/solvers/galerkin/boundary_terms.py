"""Boundary conditions in the weak form, by Nitsche's method.

On the boundary, each diffusive field gets a *numerical trace* u* and a *numerical gradient* ∇u + δ·n that satisfy the
conditions. A condition with a derivative is *natural*, and sets δ directly. One without is *essential*: it sets u*, and
δ = penalty·(u* − u). The flux of the numerical gradient is the one that the discrete solution conserves exactly.

Every added term is a multiple of a condition's residual, so the weak form holds for the exact solution.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME, Step, Where, get_symbol_names
from probpde.model.pde.boundary_conditions import Condition
from probpde.solvers.galerkin.field_equations import FieldEquations, UnsupportedFormError, dot, find_constant
from probpde.solvers.galerkin.integrals import PENALTY, Slot

type _Matrix = list[list[Expr]]


class BoundaryTerms:
    """The terms of one boundary condition. Lists have an entry for each diffusive field."""

    def __init__(self, equations: FieldEquations, condition: Condition) -> None:
        self._equations = equations
        self._fields = equations.diffusive_fields
        self._residuals = [equations.prepare_expression(form.expression) for form in condition.forms]
        if len(self._residuals) != len(self._fields) or any(form.order > 1 for form in condition.forms):
            raise UnsupportedFormError(
                f'"{condition.selector}" does not have one condition, of at most first order, for each field'
            )
        self._residuals = [self._convert_pressure_condition(residual) for residual in self._residuals]
        self._rows: _Matrix = []
        self._is_essential = []
        for residual in self._residuals:
            row = [self._differentiate_along_normal(residual, field) for field in self._fields]
            self._is_essential.append(not any(row))
            self._rows.append(row if any(row) else [residual.diff(equations.get_symbol(Slot(i))) for i in self._fields])
        self._inverse = _invert_matrix(self._rows)
        if not self._inverse:
            raise UnsupportedFormError(
                f'the conditions on "{condition.selector}" do not give a value or a normal derivative of each field'
            )

    @cached_property
    def trace_changes(self) -> list[Expr]:
        """u* − u."""
        return self._solve_conditions(is_essential=True)

    @cached_property
    def gradient_changes(self) -> list[Expr]:
        """δ."""
        pairs = zip(self.trace_changes, self._solve_conditions(is_essential=False), strict=True)
        return [Symbol(PENALTY) * essential + natural for essential, natural in pairs]

    @cached_property
    def gradient_formula(self) -> Formula:
        return Formula(*self.gradient_changes)

    def use_numerical_gradient(self, expression: Expr) -> Expr:
        """Return `expression` with the numerical gradient in place of each diffusive field's."""
        substitutions = {}
        for field, change in zip(self._fields, self.gradient_changes, strict=True):
            for derivative, normal in zip(self._equations.get_gradient(field), self._equations.normal, strict=True):
                substitutions[derivative] = derivative + normal * change
        return expression.xreplace(substitutions)

    def build_integrands(self) -> dict[Slot, Expr]:
        """Return the factor of each test function, and of each of its derivatives."""
        equations = self._equations
        integrands = {}
        # A natural condition is written in the user's flux, which it must cancel.
        for equation, fluxes in enumerate(equations.stable_fluxes if all(self._is_essential) else equations.fluxes):
            normal_flux = dot(fluxes, equations.normal)
            conductances = [self._differentiate_along_normal(normal_flux, field) for field in self._fields]
            integrands[Slot(equation)] = normal_flux + self._build_natural_flux(conductances)
            if not any(self._is_essential):
                continue
            integrands[Slot(equation)] += self._build_penalty(conductances) + self._build_inflow(equation, conductances)
            # These terms make the matrix of a self-adjoint problem symmetric, which doubles the order of its outputs.
            for axis, flux in enumerate(fluxes):
                coefficients = [self._differentiate_along_normal(flux, field) for field in self._fields]
                integrands[Slot(equation, 1 + axis)] = -dot(coefficients, self.trace_changes)
        if equations.weight != 1:
            # On the axis, a term in 1/r would turn the zero weight into NaN.
            return {slot: Where(equations.weight, integrand, 0) for slot, integrand in integrands.items()}
        return integrands

    def _differentiate_along_normal(self, expression: Expr, field: int) -> Expr:
        """Return the derivative of `expression` with respect to the normal derivative of `field`."""
        coefficients = [expression.diff(derivative) for derivative in self._equations.get_gradient(field)]
        return dot(coefficients, self._equations.normal)

    def _convert_pressure_condition(self, residual: Expr) -> Expr:
        """Turn a condition on a pressure alone into one on the normal stress, by adding a multiple of div(u) = 0.

        It is the multiple with which the viscous flux cancels, so that the pressure's gradient is integrated by parts.
        """
        equations = self._equations
        variables = {
            equations.unknowns[name][0].variable for name in get_symbol_names(residual) & set(equations.unknowns)
        }
        pressures = variables.intersection(equations.constraint_fields)
        if len(pressures) != 1 or variables.intersection(self._fields):
            return residual
        (pressure,) = pressures
        divergence = equations.remainders[pressure]
        for axis, flux in enumerate(equations.fluxes[pressure]):
            values = [equations.get_symbol(Slot(field)) for field in self._fields]
            gradient = [equations.get_symbol(Slot(field, 1 + axis)) for field in self._fields]
            divergence += flux.diff(equations.coordinates[axis]) + dot([flux.diff(value) for value in values], gradient)
        # The component of the normal that belongs to each field.
        directions = [self._differentiate_along_normal(divergence, field) for field in self._fields]
        normal_flux = dot([dot(equations.fluxes[field], equations.normal) for field in self._fields], directions)
        viscosity = dot([self._differentiate_along_normal(normal_flux, field) for field in self._fields], directions)
        forces = [dot(equations.get_velocity(field, pressure), equations.normal) for field in self._fields]
        multiple = viscosity / (dot(forces, directions) * dot(directions, directions))
        return residual + residual.diff(equations.get_symbol(Slot(pressure))) * multiple * divergence

    def _solve_conditions(self, *, is_essential: bool) -> list[Expr]:
        pairs = zip(self._residuals, self._is_essential, strict=True)
        residuals = [residual if flag == is_essential else sympy.S.Zero for residual, flag in pairs]
        return [-dot(row, residuals) for row in self._inverse]

    def _build_natural_flux(self, conductances: Sequence[Expr]) -> Expr:
        """Return the change of an equation's normal flux that the natural conditions cause."""
        flux = sympy.S.Zero
        for index, residual in enumerate(self._residuals):
            if self._is_essential[index] or not any(conductances):
                continue
            factor = dot(conductances, [row[index] for row in self._inverse])
            # A condition on the flux itself gives ±1, which as a quotient would hide the affine structure.
            samples = self._equations.probe_expressions([factor / self._equations.weight, sympy.S.One])
            constant = find_constant(samples)
            if constant is not None and np.isclose(constant[0], round(constant[0]), rtol=0, atol=1e-9):
                is_tiny_coefficient = round(constant[0]) == 0 and len(self._residuals) == 1
                factor = factor if is_tiny_coefficient else round(constant[0]) * self._equations.weight
            flux -= factor * residual
        return flux

    def _build_penalty(self, conductances: Sequence[Expr]) -> Expr:
        """A conductance that depends on the field may vanish at u or at u*, so it is averaged over both."""
        values = [self._equations.get_symbol(Slot(field)) for field in self._fields]
        traces = {value: value + change for value, change in zip(values, self.trace_changes, strict=True)}
        means = [(entry + entry.xreplace(traces)) / 2 if entry.has(*values) else entry for entry in conductances]
        return Symbol(PENALTY) * dot(means, self.trace_changes)

    def _build_inflow(self, equation: int, conductances: Sequence[Expr]) -> Expr:
        """First derivatives see the jump from u to u*: where the flow enters, or everywhere without diffusion."""
        equations = self._equations
        if equation not in self._fields:
            speeds = [dot(equations.get_velocity(equation, field), equations.normal) for field in self._fields]
            return dot(speeds, self.trace_changes)
        index = self._fields.index(equation)
        speed = dot(equations.get_velocity(equation, equation), equations.normal)
        is_inflow = Step(speed * conductances[index])
        if not equations.contains_unknown(is_inflow) and TIME not in get_symbol_names(is_inflow):
            is_inflow = equations.freeze_parameters(is_inflow)
        return is_inflow * speed * self.trace_changes[index]


def _invert_matrix(matrix: _Matrix) -> _Matrix:
    """Return the inverse by Cramer's rule, since any pivot may vanish on some facet; empty if it is always singular."""
    entries = {Symbol(f"(entry {i}, {j})"): entry for i, row in enumerate(matrix) for j, entry in enumerate(row)}
    placeholders = sympy.Matrix(
        len(matrix), len(matrix), [symbol * int(entry != 0) for symbol, entry in entries.items()]
    )
    determinant = placeholders.det(method="laplace")
    if determinant.xreplace(entries) == 0:
        return []
    inverse = placeholders.adjugate(method="laplace") / determinant
    return [[entry.xreplace(entries) for entry in row] for row in inverse.tolist()]
