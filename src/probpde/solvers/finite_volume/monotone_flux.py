"""The flux through a cell: central, plus the least artificial diffusion that keeps the scheme monotone.

That is none where the cell's Péclet number is below 2, so the scheme has order 2 on a mesh that resolves the solution.
On a coarser one it is the upwind scheme, which smears a front but never undershoots.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.arithmetic import OrderedSum
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import Apply, Maximum, Step
from probpde.model.formulas.structure import find_affine_coefficient
from probpde.solvers.finite_volume.stencil_algebra import LEFT, RIGHT, StencilAlgebra, multiply

MIDPOINT = "(midpoint)"
"""The name of the input that is the coordinate of each cell."""
WIDTH = "(width)"
IS_REGULAR = "(is regular)"
"""The name of the input that is 0 in the cells that stand for interfaces, and 1 in the others."""
VELOCITY = "(velocity)"
"""The symbol for the velocity of a moving mesh."""

# An upwind flux replaces this fraction of the diffusion. The rest determines a field whose storage and convective flux
# have stopped changing, as in saturated soil.
_REPLACED_FRACTION = 0.99
# A conductance that rises and falls by this factor between these values of its field is averaged by Simpson's rule.
_MIN_PEAK_RATIO = 3.0
_PROBE_VALUES = np.sort(np.r_[np.outer([-1, 1], np.geomspace(1e-8, 1e8, 3000)).ravel(), 0])
_PROBE_INPUT = 1.3


def get_velocity_name(side: str) -> str:
    """Return the name of the input that is the velocity in the `LEFT` or the `RIGHT` half of each cell."""
    return f"(velocity at {side})"


class CellFlux(NamedTuple):
    """The flux is central + factor·max(excess, 0)."""

    central: Expr
    excess: Expr = sympy.S.Zero
    factor: Expr = sympy.S.Zero


class CellOperators:
    """Turns expressions in the fields and their derivatives into expressions over the cells."""

    def __init__(self, algebra: StencilAlgebra, coordinate: Symbol, quantities: Mapping[Symbol, Expr]) -> None:
        """`quantities` has each field and each storage, by the symbol of its derivative in space."""
        self._algebra = algebra
        self._coordinate = coordinate
        self._quantities = quantities
        self._gradients = self.build_gradients(LEFT, RIGHT, Symbol(WIDTH))

    def build_gradients(self, left: str, right: str, width: Expr) -> dict[str, Expr]:
        """Return the difference quotient of each quantity between two locations, by the name of its derivative."""
        return {
            gradient.name: OrderedSum(build_difference(quantity, left, right) / width)
            for gradient, quantity in self._quantities.items()
        }

    def locate_at_node(self, expression: Expr, side: str) -> Expr:
        """Return `expression` at the node on one `side` of each cell, with the derivatives of that cell."""
        replacements = {**self._gradients, VELOCITY: Symbol(get_velocity_name(side))}
        return self._algebra.locate_expression(expression, side, replacements)

    def locate_at_midpoint(self, expression: Expr, side: str, **replacements: Expr) -> Expr:
        """Return `expression` at the midpoint of each cell, with the fields' values from the node on one `side`."""
        replacements |= {**self._gradients, self._coordinate.name: Symbol(MIDPOINT)}
        return self._algebra.locate_expression(expression, side, replacements)

    def average_over_cell(self, expression: Expr) -> Expr:
        left, right = (self.locate_at_midpoint(expression, side) for side in (LEFT, RIGHT))
        return left if left == right else OrderedSum(left, right) / 2

    def _average_conductance(self, conductance: Expr, value: Symbol) -> Expr:
        """One such as u·(1 − u) vanishes at both nodes of a jump, which would then never spread."""
        mean = self.average_over_cell(conductance)
        if not _has_interior_peak(conductance, value):
            return mean
        middle = OrderedSum(Apply(Symbol(LEFT), value), Apply(Symbol(RIGHT), value)) / 2
        return OrderedSum(mean, 2 * self.locate_at_midpoint(conductance, LEFT, **{value.name: middle})) / 3

    def build_monotone_flux(
        self, gradient: Symbol, flux: Expr, remainder: Expr, fields: Sequence[Symbol], *, is_clipped: bool
    ) -> CellFlux:
        """Return the flux of the equation ∂flux/∂x + remainder = 0, which diffuses the field with this `gradient`.

        If `is_clipped`, a negative diffusivity counts as zero.
        """
        value = self._quantities[gradient]
        cell_gradient = self._gradients[gradient.name]
        convective = get_convective_flux(flux, gradient)
        convective_flux = self.average_over_cell(convective)
        conductance = find_affine_coefficient(flux, gradient)
        if conductance is None:
            diffusive_flux = OrderedSum(self.average_over_cell(flux), -convective_flux)
        else:
            conductance = self._average_conductance(conductance, value)
            if is_clipped:
                conductance = -Maximum(-conductance, 0)
            diffusive_flux = multiply(conductance, cell_gradient)
        central_flux = OrderedSum(convective_flux, diffusive_flux)

        # The coefficient of each node in its neighbour's balance, apart from the diffusion and a factor ±1/2.
        drift = remainder.diff(gradient)
        right, left = (self.locate_at_node(drift, side) for side in (LEFT, RIGHT))
        speed = find_affine_coefficient(convective, value)
        if speed is not None:
            right = OrderedSum(right, self.locate_at_midpoint(speed, RIGHT))
            left = OrderedSum(left, self.locate_at_midpoint(speed, LEFT))
        storages = {
            symbol: quantity
            for symbol, quantity in self._quantities.items()
            if quantity not in fields and quantity.has(value) and remainder.has(symbol)
        }
        if speed is not None and not storages:
            if left == right == 0:
                return CellFlux(central_flux)
            if conductance is not None:
                convection = multiply(Maximum(right, -left), Symbol(WIDTH))
                return CellFlux(central_flux, _build_excess(convection, conductance), -cell_gradient)

        # Secants are bounded where derivatives are not, as that of a soil's conductivity at saturation.
        change = build_difference(value, LEFT, RIGHT)
        right, left = multiply(right, change), multiply(left, change)
        for symbol, storage in storages.items():
            storage_change = build_difference(storage, LEFT, RIGHT)
            right = OrderedSum(right, multiply(self.locate_at_node(remainder.diff(symbol), LEFT), storage_change))
            left = OrderedSum(left, multiply(self.locate_at_node(remainder.diff(symbol), RIGHT), storage_change))
        if speed is None:
            if convective.has(*(field for field in fields if field != value)):
                start = self.locate_at_midpoint(convective, RIGHT, **{value.name: Apply(Symbol(LEFT), value)})
            else:
                start = self.locate_at_midpoint(convective, LEFT)
            secant = OrderedSum(self.locate_at_midpoint(convective, RIGHT), -start)
            right, left = OrderedSum(right, secant), OrderedSum(left, secant)
        sign = 2 * Step(change) - 1
        convection = build_abs(left) if left == right else Maximum(multiply(sign, right), -multiply(sign, left))
        return CellFlux(central_flux, _build_excess(multiply(Symbol(IS_REGULAR), convection), diffusive_flux), -sign)


def _has_interior_peak(expression: Expr, value: Symbol) -> bool:
    """Whether the magnitude of `expression` rises and falls again with `value`, at arbitrary other inputs."""
    if not expression.has(value):
        return False
    formula = Formula(expression)
    inputs = {**dict.fromkeys(formula.names, _PROBE_INPUT), value.name: _PROBE_VALUES}
    magnitudes = np.nan_to_num(np.abs(formula.evaluate_columns(inputs, _PROBE_VALUES.shape)[:, 0]))
    lows = np.maximum(np.minimum.accumulate(magnitudes), np.minimum.accumulate(magnitudes[::-1])[::-1])
    return bool((magnitudes / _MIN_PEAK_RATIO > lows).any())


def get_convective_flux(flux: Expr, gradient: Symbol) -> Expr:
    """Return the part of `flux` that remains without `gradient`."""
    convective = flux.xreplace({gradient: sympy.S.Zero})
    return sympy.S.Zero if convective.has(sympy.nan, sympy.zoo) else convective


def build_difference(expression: Expr, left: str, right: str) -> Expr:
    return OrderedSum(Apply(Symbol(right), expression), -Apply(Symbol(left), expression))


def build_abs(expression: Expr) -> Expr:
    return Maximum(expression, -expression)


def _build_excess(convection: Expr, diffusion: Expr) -> Expr:
    """Return by how much half of `convection` exceeds the magnitude of `diffusion`."""
    return OrderedSum(convection / 2, -_REPLACED_FRACTION * build_abs(diffusion))
