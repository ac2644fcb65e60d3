"""A time-dependent problem, rewritten as the spatial problem that one implicit time step would solve.

A time derivative u_t becomes s·u + r, where s and r are inputs. The analysis of steady problems then applies: the
count of boundary conditions, interfaces, sources and narrow features. A variable with a second time derivative gets
a hidden companion variable for its first.
"""

from collections.abc import Collection, Sequence

import sympy
from sympy import Expr, Symbol

from probpde.errors import InputError, create_unsupported_error, prefix_errors
from probpde.model.formulas.analytic_fields import AnalyticFields
from probpde.model.formulas.arithmetic import OrderedSum
from probpde.model.formulas.expressions import TIME, DeferredDerivative, Delta, Step, get_symbol_names
from probpde.model.formulas.forms import Form
from probpde.model.formulas.lookup_tables import Lookup
from probpde.model.formulas.namespace import Namespace
from probpde.model.geometry.domain import SpaceTimeDomain
from probpde.model.pde.dae_index import find_index_two_scalars
from probpde.model.pde.initial_conditions import solve_initial_conditions, split_initial_conditions
from probpde.model.pde.integration_regions import SliceRegion
from probpde.model.pde.scalars import IntegralExpression, LocalisedEquations
from probpde.model.pde.time_dependence import (
    SHIFT,
    STEADY_STATE_INDICATOR,
    DaeForm,
    SpatialDerivativeSymbols,
    TimeDependence,
)
from probpde.model.pde.time_events import BreakpointFinder
from probpde.numerics.functionals import Term


class SpatialEquations:
    """The equations and boundary conditions of a time-dependent problem, in the spatial coordinates only.

    Attributes:
        derivative_symbols: Those of the spatial system, which includes the companion variables.
        equations: The residuals of the field equations, then those that define the companion fields.
        conditions: The residuals of the boundary conditions, by selector.
        integrals: The terms of the scalars' equations.
        initial_values: By variable index, or None for a steady start.
    """

    def __init__(self, namespace: Namespace, domain: SpaceTimeDomain, space_time: LocalisedEquations) -> None:
        self._namespace = namespace
        self._domain = domain
        self._space_time_symbols = space_time.derivative_symbols
        initial_conditions, boundary_conditions = split_initial_conditions(space_time.conditions, namespace, domain)
        boundary_residuals = [residual for residuals in boundary_conditions.values() for residual in residuals]
        field_residuals = [*space_time.equations, *boundary_residuals]
        integrands = [integral.expression for integral in space_time.integrals]
        self._time_orders = self._find_time_orders([*field_residuals, *integrands])
        self._define_variables()
        index_two_scalars = find_index_two_scalars(self._space_time_symbols, field_residuals, space_time.integrals)
        self._integrated_scalars = frozenset(self._variable_indices[index] for index in index_two_scalars)
        self._impulses_by_time: dict[Expr, Symbol] = {}
        self._storage_terms: dict[Expr, Expr] = {}

        self.equations: list[Expr] = []
        for index, equation in enumerate(space_time.equations):
            with prefix_errors(f"equations[{index + 1}]"):
                self.equations.append(self._rewrite_expression(equation, is_equation=True))
        self.integrals: list[IntegralExpression] = []
        with prefix_errors("equations"):
            for row, integrand, region in space_time.integrals:
                rewritten = self._rewrite_expression(integrand, is_equation=True)
                self.integrals.append(IntegralExpression(row, rewritten, region))
        self._add_companion_equations()
        self.conditions: dict[str, list[Expr]] = {}
        for selector, residuals in boundary_conditions.items():
            with prefix_errors(f'conditions."{selector}"'):
                self.conditions[selector] = [
                    self._rewrite_expression(residual, is_equation=False) for residual in residuals
                ]
        with prefix_errors(f'conditions."{initial_conditions.selector}"'):
            self.initial_values = self._solve_initial_values(initial_conditions.residuals)

    @property
    def initial_expressions(self) -> list[Expr]:
        return list((self.initial_values or {}).values())

    @property
    def names(self) -> set[str]:
        """The symbol names in the initial values and in the times of impulses."""
        return set[str]().union(*map(get_symbol_names, [*self._impulses_by_time, *self.initial_expressions]))

    def build_time_dependence(
        self, forms: Sequence[Form], source_strengths: Sequence[Expr], parameters: Collection[str]
    ) -> TimeDependence:
        """Build what time integration needs.

        Args:
            forms: All the forms of the spatial system, including the interface conditions.
            source_strengths: The strength of each point source.
            parameters: The names of all parameters and unknown functions.
        """
        symbols = self.derivative_symbols
        impulse_names = tuple(symbol.name for symbol in self._impulses_by_time.values())
        source_forms = tuple(self._build_difference_form(0, strength) for strength in source_strengths)
        forms = [*forms, *source_forms]
        with prefix_errors("equations"):
            dae_forms = {form: DaeForm(form, symbols, impulse_names) for form in forms}
        initial_values = self.initial_values
        initial_forms = [self._build_difference_form(index, value) for index, value in (initial_values or {}).items()]
        expressions = [form.expression for form in forms]
        return TimeDependence(
            domain=self._domain,
            derivative_symbols=symbols,
            initial_values=None if initial_values is None else AnalyticFields(initial_values, symbols.coordinates),
            initial_forms=tuple(initial_forms),
            impulse_names=impulse_names,
            breakpoint_finder=BreakpointFinder(
                expressions, list(self._impulses_by_time), parameters, self._domain.ranges
            ),
            source_forms=source_forms,
            dae_forms=dae_forms,
            variable_indices=self._variable_indices,
            integrated_scalars=self._integrated_scalars,
            storage_terms={
                self._rewrite_terms(rate, is_equation=True): self._rewrite_terms(storage, is_equation=True)
                for rate, storage in self._storage_terms.items()
            },
        )

    def rewrite_guess(self, guess: AnalyticFields) -> AnalyticFields:
        """Return `guess` for the spatial system, in which time is an input and not a coordinate."""
        expressions = {self._variable_indices[index]: expression for index, expression in guess.expressions.items()}
        return AnalyticFields(expressions, self.derivative_symbols.coordinates)

    def _find_time_orders(self, expressions: Sequence[Expr]) -> list[int]:
        """Return the highest order of each variable's time derivative in `expressions`."""
        symbols = self._space_time_symbols
        orders = [0] * len(symbols.variables)
        for term in symbols.find_terms(symbols.expand_derivatives(sympy.Tuple(*expressions))):
            orders[term.field] = max(orders[term.field], term.orders[self._domain.time_axis])
        if not 0 < max(orders) <= 2:
            raise InputError(
                f"equations: with a coordinate {TIME}, they need a time derivative, of first or second order, "
                f"such as {symbols.fields[0]}_{TIME}"
            )
        return orders

    def _define_variables(self) -> None:
        """Number the variables of the spatial system: fields, their companions, scalars and their companions."""
        symbols = self._space_time_symbols
        companion_names = {
            name: f"({name}_{TIME})"
            for name, order in zip(symbols.variables, self._time_orders, strict=True)
            if order == 2
        }
        field_companions = [companion_names[name] for name in symbols.fields if name in companion_names]
        scalar_companions = [companion_names[name] for name in symbols.scalars if name in companion_names]
        self.derivative_symbols = SpatialDerivativeSymbols(
            [*symbols.fields, *field_companions], self._domain.space.coordinates, [*symbols.scalars, *scalar_companions]
        )
        get_index = self.derivative_symbols.variables.index
        self._variable_indices = tuple(map(get_index, symbols.variables))
        self._companion_indices = {get_index(name): get_index(companion) for name, companion in companion_names.items()}

    def _add_companion_equations(self) -> None:
        """Add u_t − v = 0 for each variable u with a companion v."""
        field_count = len(self.derivative_symbols.fields)
        for index, companion_index in self._companion_indices.items():
            companion = self.derivative_symbols.get_symbol(self._get_value_term(companion_index))
            residual = self._build_time_derivative(self._get_value_term(index)) - companion
            if companion_index < field_count:
                self.equations.append(residual)
            else:
                region = SliceRegion([], self._domain.space)
                self.integrals.append(IntegralExpression(companion_index - field_count, residual, region))

    def _get_value_term(self, variable_index: int) -> Term:
        return Term(variable_index, (0,) * self._domain.space.dimension)

    def _build_difference_form(self, variable_index: int, expression: Expr) -> Form:
        variable = self.derivative_symbols.get_symbol(self._get_value_term(variable_index))
        return Form(variable - expression, self.derivative_symbols)

    def _build_time_derivative(self, term: Term) -> Expr:
        return Symbol(SHIFT) * self.derivative_symbols.get_symbol(term) + self.derivative_symbols.rates.get_symbol(term)

    def _rewrite_expression(self, expression: Expr, *, is_equation: bool) -> Expr:
        """Return `expression` in the symbols of the spatial system. `is_equation` is false for a boundary condition."""
        expression = expression.replace(DeferredDerivative, self._expand_time_derivative)
        expression = _remove_axis(expression, self._domain.time_axis)
        deltas = [delta for delta in expression.atoms(Delta) if TIME in get_symbol_names(delta)]
        expression = expression.xreplace({delta: self._register_impulse(delta.args[0]) for delta in deltas})
        return self._rewrite_terms(expression, is_equation=is_equation)

    def _rewrite_terms(self, expression: Expr, *, is_equation: bool) -> Expr:
        symbols = self._space_time_symbols
        substitutions = {
            symbols.get_symbol(term): self._rewrite_term(term, is_equation=is_equation)
            for term in symbols.find_terms(expression)
        }
        return expression.xreplace(substitutions)

    def _expand_time_derivative(self, operand: Expr, axis: Expr) -> Expr:
        """Return the derivative of `operand` along `axis`: expanded if that is time, and otherwise still deferred."""
        time_axis = self._domain.time_axis
        expanded = self._space_time_symbols.expand_derivatives(operand)
        discontinuous_lookups = [call for call in expanded.atoms(Lookup) if call.args[0].jumps.any()]
        jumps_in_time = [
            call for call in (*expanded.atoms(Step), *discontinuous_lookups) if TIME in get_symbol_names(call)
        ]
        if axis == time_axis and jumps_in_time:
            raise InputError(
                "a time derivative is taken of an expression that jumps; write the jump as an impulse, with delta()"
            )
        if any(not get_symbol_names(call).isdisjoint(self.derivative_symbols.coordinates) for call in jumps_in_time):
            raise create_unsupported_error("an interface that moves in time; smooth the jump with tanh()")
        if axis != time_axis:
            return DeferredDerivative(operand, axis)
        rate = self._space_time_symbols.compute_total_derivative(expanded, time_axis)
        if self._is_storage(expanded):
            # The parentheses keep the derivative in one subexpression, which a conservative scheme can replace.
            rate = OrderedSum(rate)
            self._storage_terms[rate] = expanded
        return rate

    def _is_storage(self, expression: Expr) -> bool:
        """Whether `expression` contains a field and no derivative, and is nonlinear."""
        symbols = self._space_time_symbols
        terms = symbols.find_terms(expression)
        if all(map(symbols.is_scalar, terms)) or any(any(term.orders) for term in terms):
            return False
        return any(symbols.find_terms(expression.diff(symbols.get_symbol(term))) for term in terms)

    def _rewrite_term(self, term: Term, *, is_equation: bool) -> Expr:
        symbols = self.derivative_symbols
        time_axis = self._domain.time_axis
        time_order = term.orders[time_axis]
        spatial_orders = term.orders[:time_axis] + term.orders[time_axis + 1 :]
        spatial_term = Term(self._variable_indices[term.field], spatial_orders)
        if spatial_term.field in self._integrated_scalars:
            # The state variable is the scalar's time integral, except in a steady state, where it is the scalar.
            steady_value = Symbol(STEADY_STATE_INDICATOR) * symbols.get_symbol(spatial_term)
            return self._build_time_derivative(spatial_term) + steady_value
        can_use_companion = (is_equation and not any(spatial_orders)) or self._space_time_symbols.is_scalar(term)
        if time_order == 2 and not can_use_companion:
            raise create_unsupported_error(
                "a second time derivative in a boundary condition, or of a derivative in space"
            )
        if time_order and can_use_companion and spatial_term.field in self._companion_indices:
            time_order -= 1
            spatial_term = self._get_value_term(self._companion_indices[spatial_term.field])
        return self._build_time_derivative(spatial_term) if time_order else symbols.get_symbol(spatial_term)

    def _register_impulse(self, argument: Expr) -> Expr:
        """Return δ(`argument`) as a multiple of the input that stands for a unit impulse at its root."""
        time = Symbol(TIME)
        rate = argument.diff(time)
        if not get_symbol_names(argument) <= {TIME, *self._namespace.parameters} or rate.has(time):
            raise create_unsupported_error("delta() of a moving point; use a narrow Gaussian")
        impulse_time = -argument.xreplace({time: sympy.S.Zero}) / rate
        impulse = self._impulses_by_time.setdefault(impulse_time, Symbol(f"(impulse {len(self._impulses_by_time)})"))
        return impulse / sympy.sqrt(rate**2)

    def _solve_initial_values(self, residuals: Sequence[Expr | None]) -> dict[int, Expr] | None:
        symbols = self._space_time_symbols
        value_orders = (0,) * self._domain.dimension
        rate_orders = tuple(int(axis == self._domain.time_axis) for axis in range(self._domain.dimension))
        state_indices = {}
        for index, time_order in enumerate(self._time_orders):
            if time_order:
                state_indices[symbols.get_symbol(Term(index, value_orders))] = self._variable_indices[index]
        for spatial_index, companion_index in self._companion_indices.items():
            index = self._variable_indices.index(spatial_index)
            state_indices[symbols.get_symbol(Term(index, rate_orders))] = companion_index
        hidden_scalars = set(symbols.scalars) - set(self._namespace.derivative_symbols.scalars)
        initial_values = solve_initial_conditions(residuals, state_indices, symbols, hidden_scalars, self._domain)
        if initial_values is None:
            return None
        return initial_values | dict.fromkeys(self._integrated_scalars, sympy.S.Zero)


def _remove_axis(expression: Expr, removed_axis: int) -> Expr:
    """Renumber the axes of the deferred derivatives in `expression` for coordinates without `removed_axis`."""
    if not expression.has(DeferredDerivative):
        return expression
    arguments = [_remove_axis(argument, removed_axis) for argument in expression.args]
    if not isinstance(expression, DeferredDerivative):
        return expression.func(*arguments)
    operand, axis = arguments
    return DeferredDerivative(operand, axis - 1 if int(axis) > removed_axis else axis)
