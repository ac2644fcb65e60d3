"""The field equations in divergence form, each paired with the field whose basis functions test it."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.errors import SolveError
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import TIME, Maximum, Step, get_normal_name, get_symbol_names
from probpde.model.formulas.forms import bind_coordinates, bind_normals
from probpde.model.formulas.structure import find_affine_coefficient, is_non_negative
from probpde.model.pde.time_dependence import SHIFT
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats
from probpde.solvers.galerkin.integrals import Slot, get_reference_name, get_side_name

_PROBE_COUNT = 24
# Ratios that vary by less than this between the probes are constant.
_MAX_RATIO_VARIATION = 1e-7
# As a fraction of the range: the radius at which a term in 1/r dominates the other first derivatives.
_SMALL_RADIUS = 1e-13


class UnsupportedFormError(SolveError):
    """The equations have no weak form in continuous elements. The message says why."""


class FieldEquations:
    """For each field i, the equation Σ_a ∂_a fluxes[i][a] + remainders[i] = 0, apart from its `delta()` terms.

    Attributes:
        equation_indices: The index in the system of each field's equation.
        multipliers: What each was multiplied by: the sign that makes diffusion positive, times `weight`.
        weight: r or r² for an equation in cylindrical or spherical coordinates, and otherwise 1. It makes the weak
            form symmetric and conservative, and finite on the axis.
        diffusive_fields: The fields whose equations have their second derivatives. Each takes a boundary condition.
        constraint_fields: The fields that their own equation does not contain, such as an incompressible pressure.
        unknowns: For the name of each value, first derivative and time derivative of these: its slot, and whether
            it is a time derivative.
    """

    def __init__(self, pde_system: PdeSystem) -> None:
        """Raise `UnsupportedFormError` if `pde_system`, which is steady or spatial, has no suitable form."""
        self.pde_system = pde_system
        self.coordinates = [Symbol(name) for name in pde_system.domain.coordinates]
        self.normal = [Symbol(get_normal_name(name)) for name in pde_system.domain.coordinates]
        self.unknowns = {
            self.get_symbol(Slot(variable, kind), is_rate=is_rate).name: (Slot(variable, kind), is_rate)
            for is_rate in ([False, True] if pde_system.time else [False])
            for variable in range(len(pde_system.variables))
            for kind in range(1 + len(self.coordinates) * (variable < len(pde_system.fields)))
        }
        forms = [form for form in pde_system.divergence_forms if form]
        if len(forms) < len(pde_system.equations):
            raise UnsupportedFormError("an equation is above second order, or has no divergence form")
        fluxes = [[self.prepare_expression(flux.expression) for flux in form.fluxes] for form in forms]
        remainders = [self.prepare_expression(form.remainder.expression) for form in forms]
        self.equation_indices = self._match_equations(fluxes, remainders)
        self.fluxes = [fluxes[index] for index in self.equation_indices]
        self.remainders = [remainders[index] for index in self.equation_indices]
        self.diffusive_fields = [field for field in range(len(fluxes)) if self._count_diffusive_axes(field)]
        self.constraint_fields = [field for field in range(len(fluxes)) if self._is_constraint(field)]
        self._validate_orders()
        self.weight = self._find_radial_weight()
        self.multipliers = [self._find_sign(field) * self.weight for field in range(len(fluxes))]
        for field, multiplier in enumerate(self.multipliers):
            gradient = [multiplier.diff(coordinate) for coordinate in self.coordinates]
            self.remainders[field] = multiplier * self.remainders[field] - dot(gradient, self.fluxes[field])
            self.fluxes[field] = [multiplier * flux for flux in self.fluxes[field]]

    def get_symbol(self, slot: Slot, *, is_rate: bool = False) -> Symbol:
        """Return the symbol that the system's forms use for `slot`, or for its time derivative."""
        name = self.pde_system.variables[slot.variable]
        if is_rate:
            name = f"(rate of {name})"
        return Symbol(f"{name}_{self.coordinates[slot.kind - 1]}" if slot.kind else name)

    def get_gradient(self, field: int) -> list[Symbol]:
        return [self.get_symbol(Slot(field, 1 + axis)) for axis in range(len(self.coordinates))]

    def prepare_expression(self, expression: Expr) -> Expr:
        """Return `expression` with each material's indicator as an input, which is exact in a conforming cell."""
        return expression.xreplace(self._substitutions)

    def contains_unknown(self, expression: Expr) -> bool:
        return not get_symbol_names(expression).isdisjoint(self.unknowns)

    def freeze_parameters(self, expression: Expr) -> Expr:
        """Return `expression` at the reference values, for a term that may be inexact but should not vary."""
        names = [*self.pde_system.priors, *self.pde_system.functions]
        return expression.xreplace({Symbol(name): Symbol(get_reference_name(name)) for name in names})

    def get_velocity(self, equation: int, field: int) -> list[Expr]:
        """Return the coefficient of each first derivative of `field` in the expanded `equation`."""
        value = self.get_symbol(Slot(field))
        pairs = zip(self.fluxes[equation], self.get_gradient(field), strict=True)
        return [flux.diff(value) + self.remainders[equation].diff(derivative) for flux, derivative in pairs]

    @cached_property
    def signed_diffusivities(self) -> dict[tuple[int, int], Expr]:
        """By field and axis, each diffusivity that an undershoot could make negative, and that would amplify it."""
        fields = range(len(self.fluxes))
        values = [self.get_symbol(Slot(field)) for field in fields]
        derivatives = {derivative for field in fields for derivative in self.get_gradient(field)}
        diffusivities = {}
        for field, axis in itertools.product(self.diffusive_fields, range(len(self.coordinates))):
            flux = self.fluxes[field][axis]
            derivative = self.get_gradient(field)[axis]
            conductance = find_affine_coefficient(flux, derivative)
            has_rate = self.remainders[field].has(self.get_symbol(Slot(field), is_rate=True))
            if conductance is None or flux.has(*derivatives - {derivative}) or not has_rate:
                continue
            if conductance.has(*values) and not is_non_negative(-conductance):
                diffusivities[field, axis] = -conductance
        return diffusivities

    @cached_property
    def reflected_diffusivities(self) -> dict[tuple[int, int], Expr]:
        """The `signed_diffusivities` whose capacity cannot turn negative with them, which would restore stability."""
        diffusivities = {}
        for (field, axis), diffusivity in self.signed_diffusivities.items():
            capacity = self.remainders[field].diff(self.get_symbol(Slot(field), is_rate=True))
            if not self.contains_unknown(capacity) or is_non_negative(capacity):
                diffusivities[field, axis] = diffusivity
        return diffusivities

    @cached_property
    def stable_fluxes(self) -> list[list[Expr]]:
        """`fluxes` with |D| for each of the `reflected_diffusivities`, so that an undershoot at a front decays."""
        fluxes = [list(field_fluxes) for field_fluxes in self.fluxes]
        for (field, axis), diffusivity in self.reflected_diffusivities.items():
            fluxes[field][axis] -= 2 * Maximum(-diffusivity, 0) * self.get_gradient(field)[axis]
        return fluxes

    def probe_expressions(self, expressions: Sequence[Expr], **fixed_inputs: float) -> Floats:
        """Evaluate at random inputs, to recognise structure that affects stability or speed, but never consistency.

        Returns:
            Shape (probes, expressions).
        """
        formula = Formula(*expressions)
        domain = self.pde_system.domain
        generator = np.random.default_rng(0)
        inputs = {name: generator.uniform(0.3, 1.7, _PROBE_COUNT) for name in sorted(formula.names)}
        for index in range(len(self.pde_system.materials.level_sets)):
            inputs[get_side_name(index)] = generator.integers(2, size=_PROBE_COUNT) * 1.0
        fractions, normals = generator.random((2, _PROBE_COUNT, domain.dimension))
        normals -= 0.5
        inputs |= bind_coordinates(domain.coordinates, domain.lower + fractions * domain.widths)
        inputs |= bind_normals(domain.coordinates, normals / np.linalg.norm(normals, axis=1, keepdims=True))
        if time := self.pde_system.time:
            inputs[TIME] = generator.uniform(time.start, time.stop, _PROBE_COUNT)
        return formula.evaluate_columns(inputs | fixed_inputs, (_PROBE_COUNT,))

    @cached_property
    def _substitutions(self) -> dict[Expr, Expr]:
        substitutions = {Symbol(SHIFT): sympy.S.Zero}
        for index, level_set in enumerate(self.pde_system.materials.level_sets):
            side = Symbol(get_side_name(index))
            substitutions[Step(level_set.expressions[0])] = side
            substitutions[Step(-level_set.expressions[0])] = 1 - side
        return substitutions

    def _match_equations(self, fluxes: Sequence[Sequence[Expr]], remainders: Sequence[Expr]) -> list[int]:
        """Prefer the equation with a field's second derivatives, then that with its time derivative or its value."""
        if len(fluxes) == 1:
            return [0]
        from scipy.optimize import linear_sum_assignment

        scores = 0.1 * np.eye(len(fluxes))
        for field, equation in np.ndindex(scores.shape):
            axis_count = sum(map(Expr.has, fluxes[equation], self.get_gradient(field), strict=True))
            has_rate = remainders[equation].has(self.get_symbol(Slot(field), is_rate=True))
            scores[field, equation] += (
                4 * axis_count + 2 * has_rate + remainders[equation].has(self.get_symbol(Slot(field)))
            )
        return linear_sum_assignment(scores, maximize=True)[1].tolist()

    def _count_diffusive_axes(self, field: int) -> int:
        return sum(map(Expr.has, self.fluxes[field], self.get_gradient(field), strict=True))

    def _is_constraint(self, field: int) -> bool:
        own_symbols = self.get_symbol(Slot(field)), self.get_symbol(Slot(field), is_rate=True)
        return field not in self.diffusive_fields and not self.remainders[field].has(*own_symbols)

    def _validate_orders(self) -> None:
        rate_names = {name for name, (_, is_rate) in self.unknowns.items() if is_rate}
        for field, name in enumerate(self.pde_system.fields):
            if not rate_names.isdisjoint(get_symbol_names(sympy.Tuple(*self.fluxes[field]))):
                raise UnsupportedFormError("a flux contains a time derivative")
            if field in self.diffusive_fields:
                is_first_order = self._count_diffusive_axes(field) < len(self.coordinates)
            else:
                is_first_order = not self.diffusive_fields or any(self.get_velocity(field, field))
            if is_first_order:
                raise UnsupportedFormError(f"{name} does not have a second derivative along every coordinate of space")

    def _find_radial_weight(self) -> Expr:
        """Recognise u_rr + m·u_r/r. Any positive weight leaves the solution unchanged."""
        domain = self.pde_system.domain
        field = self.diffusive_fields[0]
        weight = sympy.S.One
        for axis, (radius, derivative) in enumerate(zip(self.coordinates, self.get_gradient(field), strict=True)):
            drift = self.remainders[field].diff(derivative)
            if domain.lower[axis] < 0 or domain.periodic[axis] or not drift.has(radius):
                continue
            ratio = radius * drift / self.fluxes[field][axis].diff(derivative)
            exponent = find_constant(
                self.probe_expressions([ratio], **{radius.name: _SMALL_RADIUS * domain.upper[axis]})
            )
            if exponent is not None and round(exponent[0], 5) in (1, 2):
                weight *= radius ** round(exponent[0])
        return weight

    def _find_sign(self, field: int) -> int:
        """A coefficient such as u·(1 − u) may have either sign at the probes, so one without unknowns counts more."""
        remainder = self.remainders[field]
        coefficients = [remainder.diff(self.get_symbol(Slot(field), is_rate=True))]
        if field in self.diffusive_fields:
            coefficients.append(-self.fluxes[field][0].diff(self.get_gradient(field)[0]))
        elif coefficients[0] == 0:
            coefficients = [remainder.diff(self.get_symbol(Slot(field)))]
        weights = [
            (1 + index / 2) * (1 if self.contains_unknown(coefficient) else 2)
            for index, coefficient in enumerate(coefficients)
        ]
        return -1 if np.nansum(np.sign(self.probe_expressions(coefficients)) * weights) < 0 else 1


def dot(first: Sequence[Expr], second: Sequence[Expr]) -> Expr:
    return sympy.Add(*(left * right for left, right in zip(first, second, strict=True)))


def find_constant(samples: Floats) -> Floats | None:
    """Return the row that every finite row of `samples` equals, or None if they differ or few are finite."""
    samples = samples[np.isfinite(samples).all(axis=1)]
    if len(samples) < _PROBE_COUNT / 4 or np.ptp(samples, axis=0).max() > _MAX_RATIO_VARIATION * np.abs(samples).max():
        return None
    return np.median(samples, axis=0)
