"""Smooth approximations of the terms on which Newton's method fails: roots, jumps and poles next to zero.

A reaction of fractional order has an infinite slope where its reactant runs out, and the elements undershoot there.
Each such term gets a *width*, an input within which it is rounded off. A width of zero leaves the term unchanged.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.arithmetic import Quotient
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import Maximum, Step, Where, get_symbol_names
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Mask, Values
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.integrals import CellRegion, Operator, map_coefficients
from probpde.solvers.galerkin.weak_form import WeakForm

# As a fraction of the largest magnitude of a term's argument. An argument that stays above it needs no smoothing.
_NEAR_ZERO_FRACTION = 0.02
# The input that is 1 if a reaction continues linearly below zero, and 0 if it stops there.
_RESTORING = "(restoring)"


class _Kind(Enum):
    ROOT = auto()
    JUMP = auto()
    POLE = auto()


@dataclass(frozen=True)
class _NonsmoothTerm:
    """A root or a jump of `argument` at zero, or a division by it."""

    kind: _Kind
    argument: Expr


def has_dead_core_term(pde_system: PdeSystem) -> bool:
    """Whether an equation has a root or a jump of the fields' values at which they are zero."""
    for form in pde_system.equations:
        zeros = {
            Symbol(name): sympy.S.Zero
            for term, name in zip(form.terms, form.term_names, strict=True)
            if not any(term.orders)
        }
        for term in _iterate_nonsmooth_terms(form.expression, form.term_names):
            if term.kind != _Kind.POLE and term.argument.xreplace(zeros).is_zero:
                return True
    return False


def has_near_pole(pde_system: PdeSystem, values: Values, field: int, size: float) -> bool:
    """Whether a divisor vanishes just below zero, beside a `field` of this `size`."""
    name = pde_system.variables[field]
    for form in pde_system.equations:
        for term in _iterate_nonsmooth_terms(form.expression, [name]):
            if term.kind == _Kind.POLE and get_symbol_names(term.argument) <= {name, *values}:
                origin, magnitude = Formula(term.argument).evaluate_columns({**values, name: np.array([0, size])}, (2,))
                if 0 < origin[0] < _NEAR_ZERO_FRACTION * magnitude[0]:
                    return True
    return False


def _iterate_nonsmooth_terms(expression: Expr, unknown_names: Collection[str]) -> Iterator[_NonsmoothTerm]:
    for part in sympy.preorder_traversal(expression):
        term = _classify_expression(part)
        if term and not get_symbol_names(term.argument).isdisjoint(unknown_names):
            yield term


def _classify_expression(expression: Expr) -> _NonsmoothTerm | None:
    if isinstance(expression, Step):
        return _NonsmoothTerm(_Kind.JUMP, expression.args[0])
    if isinstance(expression, Quotient):
        return _NonsmoothTerm(_Kind.POLE, expression.args[1])
    if not expression.is_Pow:
        return None
    exponent = expression.exp
    if not (exponent.is_Number and float(exponent).is_integer()):
        return _NonsmoothTerm(_Kind.ROOT, expression.base)
    return _NonsmoothTerm(_Kind.POLE, expression.base) if exponent.is_negative else None


@dataclass(frozen=True)
class ArgumentRanges:
    """For each term's argument: its least value, its largest magnitude, and its value at zero fields."""

    minima: Floats
    magnitudes: Floats
    origins: Floats


class SmoothedForm:
    """A steady weak form whose nonsmooth terms depend on their widths."""

    def __init__(self, weak_form: WeakForm) -> None:
        self._weak_form = weak_form
        equations = weak_form.equations
        fluxes = sympy.Tuple(*(flux for field_fluxes in equations.fluxes for flux in field_fluxes))
        self._flux_terms = set(_iterate_nonsmooth_terms(fluxes, weak_form.unknowns))
        all_terms = self._flux_terms.union(
            _iterate_nonsmooth_terms(sympy.Tuple(*equations.remainders), weak_form.unknowns)
        )
        # A jump at any other value has the solution on both of its sides, where it is best left sharp.
        zeros = dict.fromkeys(map(Symbol, weak_form.unknowns), sympy.S.Zero)
        all_terms = {term for term in all_terms if term.kind != _Kind.JUMP or term.argument.xreplace(zeros).is_zero}
        self.terms = sorted(all_terms, key=lambda term: (term.kind.value, sympy.default_sort_key(term.argument)))
        self._arguments = Formula(*(term.argument for term in self.terms))
        self._kinds = np.array([term.kind for term in self.terms])

    @cached_property
    def residual(self) -> Operator:
        return map_coefficients(self._weak_form.residual, self._smooth_expression)

    @cached_property
    def stiffness(self) -> Operator:
        return self._weak_form.linearise_operator(self.residual, is_rate=False)

    def measure_arguments(
        self, discretisation: Discretisation, values: Values, states: Sequence[Floats]
    ) -> ArgumentRanges:
        """Return the ranges over all of `states`."""

        def sample_arguments(state: Floats | None) -> Floats:
            blocks = []
            for quadrature in discretisation.get_quadratures(CellRegion(), values):
                outputs = discretisation.evaluate_formula(self._arguments, quadrature, values, state, None)
                blocks.append([np.broadcast_to(output, quadrature.points.shape[:2]).ravel() for output in outputs])
            return np.nan_to_num(np.hstack(blocks), posinf=0, neginf=0)

        samples = np.hstack([sample_arguments(state) for state in states])
        return ArgumentRanges(samples.min(axis=1), np.abs(samples).max(axis=1), sample_arguments(None).min(axis=1))

    def is_active(self, ranges: ArgumentRanges) -> bool:
        """Whether any argument comes near zero."""
        return bool((self._find_candidates(ranges) & (ranges.minima <= _NEAR_ZERO_FRACTION * ranges.magnitudes)).any())

    def compute_undershoot(self, ranges: ArgumentRanges) -> float:
        """Return how far the argument of a root or a pole passes zero, as a fraction of its largest magnitude."""
        is_bounded = self._find_candidates(ranges) & (self._kinds != _Kind.JUMP)
        return float(np.max(-ranges.minima / (ranges.magnitudes + 1e-300), initial=0, where=is_bounded))

    def build_inputs(self, ranges: ArgumentRanges, relative_width: float, *, is_restoring: bool) -> Values:
        """Return each term's width, and for a pole the floor on the divisor: halfway from the pole to zero fields."""
        is_candidate = self._find_candidates(ranges)
        widths = relative_width * np.where(ranges.magnitudes > 0, ranges.magnitudes, 1) * is_candidate
        floors = np.where(is_candidate, ranges.origins / 2, -np.inf)
        inputs = {_get_width_name(index): width for index, width in enumerate(widths.tolist())}
        inputs[_RESTORING] = float(is_restoring)
        return inputs | {_get_floor_name(index): floor for index, floor in enumerate(floors.tolist())}

    def _find_candidates(self, ranges: ArgumentRanges) -> Mask:
        """A pole counts only if it lies just below zero fields, as that of u/(K + u) does for a small K."""
        is_near_pole = (ranges.origins > 0) & (ranges.origins < _NEAR_ZERO_FRACTION * ranges.magnitudes)
        return (self._kinds != _Kind.POLE) | is_near_pole

    def _smooth_expression(self, expression: Expr) -> Expr:
        if not self._weak_form.equations.contains_unknown(expression) or not expression.args:
            return expression
        arguments = [self._smooth_expression(argument) for argument in expression.args]
        if isinstance(expression, Where) and arguments[0] != expression.args[0]:
            weight, if_true, if_false = arguments
            return Where(weight, weight * if_true, 0) + Where(1 - weight, (1 - weight) * if_false, 0)
        term = _classify_expression(expression)
        if term not in self.terms:
            return expression.func(*arguments)
        index = self.terms.index(term)
        width = Symbol(_get_width_name(index))
        if term.kind == _Kind.JUMP:
            # The step is spread over positive fields, where it is concave like a root.
            is_falling = term.argument.could_extract_minus_sign()
            argument = -arguments[0] if is_falling else arguments[0]
            remainder = (width / (Maximum(argument, 0) + width)) ** 2 - 2 * _build_restoring_part(argument) / width
            return remainder if is_falling else 1 - remainder
        if term.kind == _Kind.POLE:
            position = int(isinstance(expression, Quotient))
            arguments[position] = Maximum(arguments[position], Symbol(_get_floor_name(index))) + width
            return expression.func(*arguments)
        base, exponent = Maximum(arguments[0], 0), arguments[1]
        # A diffusion coefficient must stay positive, whereas a reaction must stop.
        if term in self._flux_terms or exponent.is_negative:
            return (base + width) ** exponent
        return base * (base + width) ** (exponent - 1) + _build_restoring_part(arguments[0]) * width ** (exponent - 1)


def _build_restoring_part(argument: Expr) -> Expr:
    """Return the negative part that `argument` would have without any max(..., 0), or zero if it is switched off."""
    unclipped = argument.replace(
        lambda part: isinstance(part, Maximum) and any(operand.is_zero for operand in part.args),
        lambda part: sympy.Add(*part.args),
    )
    return -Symbol(_RESTORING) * Maximum(-unclipped, 0)


@lru_cache(4)
def get_smoothed_form(weak_form: WeakForm) -> SmoothedForm:
    return SmoothedForm(weak_form)


def _get_width_name(index: int) -> str:
    return f"(width {index})"


def _get_floor_name(index: int) -> str:
    return f"(floor {index})"
