"""Field equations in divergence form, div(flux) + remainder = 0, from which a weak form can be assembled.

A term c·∂_i F contributes c·F to the flux along axis i and, by the product rule, −F·∂_i c to the remainder.
Where c is discontinuous along that axis, the two differ by a source on the interface, so there is no divergence form.
"""

from collections.abc import Collection
from dataclasses import dataclass

import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.elementary import atan2
from probpde.model.formulas.expressions import DeferredDerivative, DerivativeSymbols, Equal, Step, get_symbol_names
from probpde.model.formulas.forms import Form
from probpde.model.formulas.lookup_tables import Lookup
from probpde.model.geometry.domain import Domain
from probpde.model.pde.interfaces import SurfaceSource
from probpde.model.pde.outer_derivatives import OuterDerivative, OuterDerivatives, get_derivative_order
from probpde.model.pde.time_dependence import SpatialDerivativeSymbols


@dataclass(frozen=True)
class UnexpandedEquation:
    """The residual of a field equation with its derivatives still deferred, and its `delta()` terms taken out."""

    expression: Expr
    derivative_symbols: DerivativeSymbols
    surface_sources: tuple[SurfaceSource, ...]


@dataclass(frozen=True)
class DivergenceForm:
    """A field equation whose residual is Σ_i ∂_i fluxes[i] + remainder, apart from its `delta()` terms.

    Neither the fluxes nor the remainder contain derivatives above first order. The identity holds in the sense of
    distributions: the normal flux is continuous across interfaces and periodic boundaries, except at sources.

    Attributes:
        fluxes: One for each spatial axis. For `-div(k*grad(u)) = f` they are −k·∂_i u.
        remainder: For that equation, −f.
        surface_sources: The terms strength·δ(level_set) of the residual. Point sources are in
            `PdeSystem.point_sources`.
    """

    fluxes: tuple[Form, ...]
    remainder: Form
    surface_sources: tuple[SurfaceSource, ...]


def derive_divergence_form(equation: UnexpandedEquation, domain: Domain) -> DivergenceForm | None:
    """Return the divergence form of `equation` on the spatial `domain`, or None if it has no first-order one.

    First derivatives of a field itself, as in `b*u_x` or `dot(b, grad(u))`, stay in the remainder. A derivative of
    a compound expression, as in `div(b*u)`, is a conservative term and goes into the flux where it can.
    """
    derivative_symbols = equation.derivative_symbols
    rate_symbols = [derivative_symbols.rates] if isinstance(derivative_symbols, SpatialDerivativeSymbols) else []
    symbol_tables = [derivative_symbols, *rate_symbols]
    outer = OuterDerivatives(equation.expression, derivative_symbols, rate_symbols)
    fluxes = [sympy.S.Zero] * domain.dimension
    product_rule_terms = []
    flux_symbols = []
    # Sorted, so that the rounding of summed coefficients does not depend on the iteration order of a set.
    for symbol, derivative in sorted(outer.derivatives.items(), key=lambda item: sympy.default_sort_key(item[1])):
        operand = derivative_symbols.expand_derivatives(derivative.operand)
        if operand.is_Symbol and _get_order(operand, symbol_tables) == 0:
            continue
        if _has_nested_jump(derivative, derivative_symbols):
            return None
        coefficient = outer.expression.diff(symbol)
        is_coefficient_derivative = derivative_symbols.find_terms(coefficient) and not _get_order(
            operand, symbol_tables
        )
        if is_coefficient_derivative and _has_jump(operand, derivative.axis, derivative_symbols):
            # As in diff(k, x)*u. The interface conditions give it no flux, whereas a weak form would.
            return None
        is_quasilinear = _is_quasilinear_in(symbol, coefficient, outer)
        if is_quasilinear and _is_continuous(coefficient, derivative.axis, derivative_symbols, domain):
            fluxes[derivative.axis] += coefficient * operand
            product_rule_terms.append(
                -derivative_symbols.compute_total_derivative(coefficient, derivative.axis) * operand
            )
            flux_symbols.append(symbol)
        elif not _is_continuous(operand, derivative.axis, derivative_symbols, domain):
            # Expanding this derivative into the remainder would drop its source on the interface.
            return None
    other_terms = outer.expression.xreplace(dict.fromkeys(flux_symbols, sympy.S.Zero))
    remainder = sympy.Add(outer.restore_derivatives(other_terms), *product_rule_terms)
    if _get_order(sympy.Tuple(*fluxes, remainder), symbol_tables) > 1:
        return None
    return DivergenceForm(
        fluxes=tuple(Form(flux, derivative_symbols) for flux in fluxes),
        remainder=Form(remainder, derivative_symbols),
        surface_sources=equation.surface_sources,
    )


def _get_order(expression: Expr, symbol_tables: Collection[DerivativeSymbols]) -> int:
    return max(get_derivative_order(expression, symbol_table) for symbol_table in symbol_tables)


def _is_quasilinear_in(symbol: Symbol, coefficient: Expr, outer: OuterDerivatives) -> bool:
    """Whether the equation is linear in the derivative `symbol`, with a `coefficient` that contains no derivative."""
    # Indicator functions differentiate to zero, so the coefficient does not show a dependence through them.
    indicators = sympy.Tuple(*outer.expression.atoms(Step, Equal))
    return not indicators.has(symbol) and coefficient.free_symbols.isdisjoint(outer.derivatives)


def _is_continuous(expression: Expr, axis: int, derivative_symbols: DerivativeSymbols, domain: Domain) -> bool:
    """Whether `expression` is known to be continuous along `axis`, across a periodic boundary too."""
    if domain.periodic[axis] and domain.coordinates[axis] in get_symbol_names(expression):
        return False
    return not _has_jump(expression, axis, derivative_symbols)


def _has_jump(expression: Expr, axis: int, derivative_symbols: DerivativeSymbols) -> bool:
    """Whether `expression` contains a discontinuous function of the coordinate `axis` or of a field."""
    discontinuous_calls = expression.atoms(Step, Equal, atan2)
    discontinuous_calls |= {call for call in expression.atoms(Lookup) if call.args[0].jumps.any()}
    coordinate = derivative_symbols.coordinates[axis]
    return any(coordinate in derivative_symbols.find_spatial_dependencies(call) for call in discontinuous_calls)


def _has_nested_jump(derivative: OuterDerivative, derivative_symbols: DerivativeSymbols) -> bool:
    """Whether the operand differentiates a jump, as in `diff(k*u, x, x)`, where k·u is continuous and u is not."""
    for deferred in derivative.operand.atoms(DeferredDerivative):
        operand, axis = deferred.args
        if _has_jump(derivative_symbols.expand_derivatives(operand), int(axis), derivative_symbols):
            return True
    return False
