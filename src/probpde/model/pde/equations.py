"""The field equations, decomposed into interior residuals, interface conditions and sources."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import sympy
from sympy import Expr

from probpde.errors import InputError, prefix_errors
from probpde.model.formulas.expressions import Delta, DerivativeSymbols, get_symbol_names
from probpde.model.formulas.forms import Form, build_equation_form, compute_axis_order
from probpde.model.geometry.domain import Domain
from probpde.model.pde.boundary_conditions import build_coincidence_predicate
from probpde.model.pde.divergence import UnexpandedEquation
from probpde.model.pde.interfaces import Materials, SurfaceSource, build_interface_forms
from probpde.model.pde.point_sources import PointSource, adapt_to_periodic_axes, add_flux_jump, extract_sources

MONOTONE_SPLIT_REQUIREMENT = (
    'sampler.method: "pseudo-marginal" needs one equation that is a linear part plus a monotone function of the field'
)
# The number of terms in an expanded product is exponential in the number of sums.
_MAX_EXPANDED_SUMS = 3


class Equations:
    """The field equations of a spatial problem.

    Attributes:
        forms: The expanded residuals, without their `delta()` terms.
        unexpanded: For each of `forms`, what its divergence form is derived from.
        materials: The subdomains within which the equations are smooth.
        interface_forms: The expressions that are continuous across interfaces and periodic boundaries.
        point_sources: The point and line sources.
        names: All the symbol names in the equations.
    """

    def __init__(
        self,
        residuals: Sequence[Expr],
        domain: Domain,
        derivative_symbols: DerivativeSymbols,
        other_expressions: Sequence[Expr],
    ) -> None:
        """`other_expressions` are initial values and integrands.

        A jump in one of them gets an interface too, which keeps its position and its integral exact.
        """
        self._domain = domain
        self._derivative_symbols = derivative_symbols
        self._surface_sources: list[SurfaceSource] = []
        self.point_sources: list[PointSource] = []
        self.names: set[str] = set()
        self.unexpanded: dict[Form, UnexpandedEquation] = {}
        for index, residual in enumerate(residuals):
            with prefix_errors(f"equations[{index + 1}]"):
                self._add_equation(index, residual)
        self.forms = tuple(self.unexpanded)
        expressions = [equation.expression for equation in self.unexpanded.values()]
        with prefix_errors("equations"):
            if compute_axis_order(self.forms, 0) < 0:
                raise InputError("they do not determine every field; each field needs an equation that contains it")
            self.materials = Materials(
                [*expressions, *other_expressions], self._surface_sources, derivative_symbols, domain
            )
            self.interface_forms: tuple[Form, ...] = ()
            if self.materials.level_sets or any(domain.periodic):
                self.interface_forms = build_interface_forms(
                    expressions, self.forms, self._surface_sources, derivative_symbols
                )

    def _add_equation(self, index: int, residual: Expr) -> None:
        form = build_equation_form(residual, self._derivative_symbols, on_boundary=False)
        surface_sources, point_sources = extract_sources(index, residual, form, self._derivative_symbols)
        surface_sources = [adapt_to_periodic_axes(source, self._domain) for source in surface_sources]
        self._surface_sources += surface_sources
        self.point_sources += point_sources
        self.names |= get_symbol_names(residual)
        without_sources = residual.replace(Delta, lambda _: sympy.S.Zero)
        self.unexpanded[form] = UnexpandedEquation(without_sources, self._derivative_symbols, tuple(surface_sources))

    @property
    def source_variables(self) -> set[int]:
        """The indices of the variables on which a surface source's strength depends, as at a leak."""
        strengths = [source.strength for source in self._surface_sources]
        return {term.field for strength in strengths for term in self._derivative_symbols.find_terms(strength)}

    def add_boundary_sources(self, condition: Expr) -> Expr:
        """Return the boundary `condition` with the flux jump of each surface source that lies in the boundary."""
        for source in self._surface_sources:
            is_in_boundary = build_coincidence_predicate(source.level_set, self._domain)
            equation = self.forms[source.equation_index]
            condition = add_flux_jump(condition, equation, source, is_in_boundary, self._derivative_symbols)
        return condition


class MonotoneSplit(NamedTuple):
    """An equation as a linear part plus a pointwise function of the field."""

    linear: Form
    monotone: Form
    """Monotonicity depends on the values that the solution takes, so it is checked after solving."""


def split_monotone_part(
    equations: Equations, condition_forms: Sequence[Form], derivative_symbols: DerivativeSymbols
) -> MonotoneSplit:
    """Split the equation for the pseudo-marginal sampler, or raise `InputError` with the reason why it cannot be."""
    form = equations.forms[0]
    addends = sympy.Add.make_args(_expand_products(form.expression, derivative_symbols))
    nonlinear_addends = [addend for addend in addends if not Form(addend, derivative_symbols).is_linear]
    monotone = Form(sympy.Add(*nonlinear_addends), derivative_symbols)
    unsupported_cases = {
        "there are several equations": len(equations.forms) > 1,
        "there is a scalar or a nonlocal term": bool(derivative_symbols.scalars),
        "this one is linear": form.is_linear,
        "a derivative enters nonlinearly": any(any(term.orders) for term in form.nonlinear_terms),
        "a derivative is inside the same function as the nonlinear part": monotone.order > 0,
        "a condition is nonlinear": not all(condition.is_linear for condition in condition_forms),
        "there is a point source or a jump": bool(equations.point_sources or equations.materials.level_sets),
    }
    for reason, applies in unsupported_cases.items():
        if applies:
            raise InputError(f"{MONOTONE_SPLIT_REQUIREMENT}, but {reason}; leave `method` out")
    linear_addends = [addend for addend in addends if addend not in nonlinear_addends]
    return MonotoneSplit(Form(sympy.Add(*linear_addends), derivative_symbols), monotone)


def _expand_products(expression: Expr, derivative_symbols: DerivativeSymbols) -> Expr:
    """Distribute products over sums that contain a field.

    The arguments of functions and powers are left as they are, since their expansion can grow without bound.
    """
    if expression.is_Add:
        return sympy.Add(*(_expand_products(addend, derivative_symbols) for addend in expression.args))
    sums = [factor for factor in expression.args if factor.is_Add and derivative_symbols.find_terms(factor)]
    if not (expression.is_Mul and 0 < len(sums) <= _MAX_EXPANDED_SUMS):
        return expression
    coefficient = sympy.Mul(*(factor for factor in expression.args if factor not in sums))
    addend_lists = [sympy.Add.make_args(_expand_products(factor, derivative_symbols)) for factor in sums]
    return sympy.Add(*(sympy.Mul(coefficient, *factors) for factors in itertools.product(*addend_lists)))
