"""The residual of one implicit time step and its Jacobian, as one formula.

The scheme is the weak form in linear elements with nodal quadrature. Each node then balances the fluxes at the
midpoints of its two cells, so mass is conserved, and a field obeys the maximum principle of its equation.
The time derivative of each variable or storage y is shift·(y − history), minus the
velocity of a moving mesh times the derivative in space.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.arithmetic import OrderedSum, Quotient
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import Apply, Maximum
from probpde.model.pde.scalars import IntegralTerm
from probpde.model.pde.time_dependence import SHIFT
from probpde.model.system import PdeSystem
from probpde.solvers.finite_volume.balance_laws import BalanceLaws, list_limits
from probpde.solvers.finite_volume.boundary_form import BoundaryForm
from probpde.solvers.finite_volume.jumps import get_spread_name, smooth_jumps
from probpde.solvers.finite_volume.monotone_flux import (
    VELOCITY,
    WIDTH,
    CellOperators,
    build_abs,
    build_difference,
    get_convective_flux,
)
from probpde.solvers.finite_volume.stencil_algebra import LEFT, RIGHT, StencilAlgebra, Unknown, multiply
from probpde.solvers.galerkin.integrals import get_side_name

NODES = "(nodes)"
"""The support of an expression with a value at each node."""
CELLS = "(cells)"
POINT = "(point)"

HISTORY_FACTOR = "(history factor)"
"""The name of the input that multiplies the shift at each node of a moving mesh."""


class Contribution(NamedTuple):
    """An expression that is added to the equations of some unknowns, each with a sign."""

    expression: Expr
    support: str
    rows: Sequence[tuple[Unknown, float]]


class Output(NamedTuple):
    """One output of the formula: a contribution to the residual, or its derivative with respect to `column`."""

    contribution: Contribution
    column: Unknown | None


def get_history_name(name: str) -> str:
    return f"(history of {name})"


def get_weight_name(integral_index: int | None, location: str) -> str:
    """Return the name of the quadrature weights at `NODES`, `LEFT` or `RIGHT`: of an integral, or of the balances."""
    return f"(weight {integral_index} at {location})"


def get_point_location(index: int, side: str) -> str:
    """Return the location of the `LEFT` or the `RIGHT` node of the interface cell at one of `points`."""
    return f"(point {index} {side})"


class DiscreteForm(BalanceLaws):
    """The symbolic discretisation, which all stationary or all moving meshes share.

    Attributes:
        storage_names: The name of each storage.
        outputs: The meaning of the first outputs of `formula`.
        storage_columns: Then follows each storage, and its derivative with respect to each of these variables.
        local_formulas: By the name of each field in which they are nonlinear: the terms of its balance at the node
            itself, and its convective flux.
        local_start: From this output on, `formula` has these two and their derivatives, for each such field.
        excess_start: From this output on, it has each field's excess of convection over diffusion.
        artificial_outputs: The meaning of the last outputs. They vanish unless an excess is positive.
    """

    def __init__(self, pde_system: PdeSystem, stationary_form: DiscreteForm | None = None) -> None:
        """With the `stationary_form` of the same system, this is the form for moving meshes."""
        super().__init__(pde_system)
        self.is_moving = stationary_form is not None
        self.stationary_form = stationary_form or self
        fields = pde_system.fields
        storages = {rate.name: self._guards.clip_arguments(item) for rate, item in self.storage_terms.storages.items()}
        self.storage_names = list(storages)
        self._quantities = dict(zip(fields, self._values, strict=True)) | storages
        self._quantity_gradients = dict(zip(fields, self._gradients, strict=True))
        self._quantity_gradients |= {name: Symbol(f"(gradient of {name})") for name in storages}
        nodal_names = [*fields, *map(get_history_name, self._quantities), *map(get_spread_name, fields)]
        nodal_names += [*self.side_names, self._coordinate.name, HISTORY_FACTOR]
        self._algebra = StencilAlgebra([*pde_system.variables, *self._boundary_names], nodal_names)
        quantities = {self._quantity_gradients[name]: quantity for name, quantity in self._quantities.items()}
        self._cells = CellOperators(self._algebra, self._coordinate, quantities)
        self._contributions: list[Contribution] = []
        self._excesses: list[Expr] = []
        self._artificial_fluxes: list[Contribution] = []
        self._local_expressions: list[Expr] = []
        self.local_formulas: dict[str, Formula] = {}

        for field in range(len(fields)):
            self._add_field_equation(field)
        for boundary, terms in zip(self.boundaries, self._end_terms, strict=True):
            self._add_boundary(boundary, terms)
        for index, term in enumerate(self.integrals):
            row = Unknown(pde_system.scalars[term.row])
            integrand = self.equations.prepare_expression(term.form.expression)
            self._add_integral(self._discretise_rates(integrand, may_move=True), index, row, [row, row])
        for term in self._point_terms:
            self._add_point_term(term)
        self._add_sources()
        self._compile_formula()

    @cached_property
    def moving_form(self) -> DiscreteForm:
        return self if self.is_moving else DiscreteForm(self.pde_system, self)

    @cached_property
    def differential_variables(self) -> list[int]:
        """The variables, followed by the storages, that cannot jump since their own rate is in an equation."""
        names = [*self.pde_system.variables, *self.storage_names]
        return [index for index, name in enumerate(names) if get_history_name(name) in self.formula.names]

    @cached_property
    def has_jumps(self) -> bool:
        """Whether a term or its derivative may jump as a field changes, so that Newton's steps always need limits."""
        names = map(get_spread_name, self.pde_system.fields)
        return bool(self.storage_terms.integrands) or not self.formula.names.isdisjoint(names)

    def _discretise_rates(self, expression: Expr, *, may_move: bool = False) -> Expr:
        """Return `expression` with guarded arguments, and with differences in place of the time derivatives."""
        scalars = {name: Symbol(name) for name in self.pde_system.scalars}
        rate_symbols = dict(zip(self.pde_system.variables, self._rates, strict=True))
        rates = {}
        for name, quantity in (self._quantities | scalars).items():
            rate = Symbol(SHIFT) * OrderedSum(quantity, -Symbol(get_history_name(name)))
            if self.is_moving and name not in scalars:
                rate *= Symbol(HISTORY_FACTOR)
                rate = OrderedSum(rate, -int(may_move) * Symbol(VELOCITY) * self._quantity_gradients[name])
            rates[rate_symbols.get(name, Symbol(name))] = rate
        return self._guards.clip_arguments(expression).xreplace(rates)

    def _add_field_equation(self, field: int) -> None:
        value, gradient = self._values[field], self._gradients[field]
        remainder = smooth_jumps(self.remainders[field], self._values, self._derivative_names)
        remainder = self._discretise_rates(remainder, may_move=True)
        rows = (Unknown(value.name, LEFT), 1), (Unknown(value.name, RIGHT), -1)
        nodal_term = self._add_integral(remainder, None, Unknown(value.name), [row for row, _ in rows])
        flux = self._discretise_rates(self.equations.fluxes[field][0])
        convective = get_convective_flux(flux, gradient)
        local_terms = [nodal_term, sympy.S.Zero if convective.has(*self._gradients) else convective]
        derivatives = [self._algebra.compute_differential(term).get(Unknown(value.name), 0) for term in local_terms]
        if sympy.Tuple(*derivatives).has(value):
            self.local_formulas[value.name] = Formula(*local_terms)
            self._local_expressions += [*local_terms, *derivatives]
        if field not in self.equations.diffusive_fields:
            self._add_contribution(self._cells.average_over_cell(flux), CELLS, *rows)
            return
        central_flux, excess, factor = self._cells.build_monotone_flux(
            gradient, flux, remainder, self._values, is_clipped=(field, 0) in self.equations.signed_diffusivities
        )
        self._add_contribution(central_flux, CELLS, *rows)
        if excess != 0:
            self._excesses.append(excess)
            self._artificial_fluxes.append(Contribution(multiply(factor, Maximum(excess, 0)), CELLS, rows))

    def _add_integral(self, integrand: Expr, index: int | None, row: Unknown, cell_rows: Sequence[Unknown]) -> Expr:
        """Add `integrand` by nodal quadrature, and return the part that is the same for both cells of a node."""
        nodal_part, gradient_part = _split_summands(integrand, list(self._quantity_gradients.values()))
        weight_name = get_weight_name(index, NODES)
        self._algebra.nodal_names.add(weight_name)
        nodal_term = multiply(Symbol(weight_name), nodal_part)
        self._add_contribution(nodal_term, NODES, (row, 1))
        for side, cell_row in zip((LEFT, RIGHT), cell_rows, strict=True):
            located = self._cells.locate_at_node(gradient_part, side)
            self._add_contribution(multiply(Symbol(get_weight_name(index, side)), located), CELLS, (cell_row, 1))
        return nodal_term

    def _add_boundary(self, boundary: BoundaryForm, scalar_terms: Sequence[IntegralTerm]) -> None:
        width = boundary.normal * Apply(Symbol(boundary.location), Symbol(WIDTH))
        replacements = self._cells.build_gradients(boundary.neighbour_location, boundary.location, width)
        replacements[self._coordinate.name] = Symbol(boundary.position_name)
        # Operations on these then apply to the end node alone.
        replacements |= {symbol.name: symbol for symbol in boundary.unknowns}

        def add_at_end(expression: Expr, row: Unknown, sign: float = 1) -> None:
            located = self._algebra.locate_expression(
                self._discretise_rates(expression), boundary.location, replacements
            )
            self._add_contribution(located, POINT, (row, sign))

        for value, flux in zip(self._values, boundary.fluxes, strict=True):
            add_at_end(flux, Unknown(value.name, boundary.location), boundary.normal)
        for unknown, condition in zip(boundary.unknowns, boundary.conditions, strict=True):
            add_at_end(condition, Unknown(unknown.name))
        for term, expression in zip(scalar_terms, boundary.scalar_terms, strict=True):
            add_at_end(expression, Unknown(self.pde_system.scalars[term.row]))

    def _add_point_term(self, term: IntegralTerm) -> None:
        """A term without a position contains no field."""
        expression = self._discretise_rates(self.equations.prepare_expression(term.form.expression))
        for position in list_limits(term):
            left, right = (get_point_location(self.points.index(position), side) for side in (LEFT, RIGHT))
            gradients = self._cells.build_gradients(left, right, Apply(Symbol(left), Symbol(WIDTH)))
            expression = self._algebra.locate_expression(expression, right, gradients)
        self._add_contribution(expression, POINT, (Unknown(self.pde_system.scalars[term.row]), 1))

    def _add_sources(self) -> None:
        """A source acts in the interface cell across which the side of its level set changes."""
        equations = self.equations
        level_sets = [level_set.expressions[0] for level_set in self.pde_system.materials.level_sets]
        for field, equation_index in enumerate(equations.equation_indices):
            form = self.pde_system.divergence_forms[equation_index]
            for _, strength, level_set in form.surface_sources if form else ():
                side = Symbol(get_side_name(level_sets.index(level_set if level_set in level_sets else -level_set)))
                slope = level_set.diff(self._coordinate)
                density = equations.multipliers[field] * equations.prepare_expression(strength) / build_abs(slope)
                indicator = build_abs(build_difference(side, LEFT, RIGHT))
                source = multiply(indicator, self._cells.average_over_cell(self._discretise_rates(density)))
                name = self._values[field].name
                self._add_contribution(source, CELLS, (Unknown(name, LEFT), 0.5), (Unknown(name, RIGHT), 0.5))

    def _add_contribution(self, expression: Expr, support: str, *rows: tuple[Unknown, float]) -> None:
        if expression != 0:
            self._contributions.append(Contribution(expression, support, rows))

    def _compile_formula(self) -> None:
        self.outputs, expressions = self._differentiate_contributions(self._contributions)
        self.storage_columns: list[list[str]] = []
        storages = [self._quantities[name] for name in self.storage_names]
        for storage in storages:
            differential = self._algebra.compute_differential(storage)
            self.storage_columns.append([unknown.name for unknown in differential])
            expressions += [storage, *differential.values()]
        self.artificial_outputs, artificial_expressions = self._differentiate_contributions(self._artificial_fluxes)
        self.local_start = len(expressions)
        expressions += self._local_expressions
        self.excess_start = len(expressions)
        self.formula = Formula(*expressions, *self._excesses, *artificial_expressions)
        self.storage_formula = Formula(*storages)

    def _differentiate_contributions(self, contributions: Sequence[Contribution]) -> tuple[list[Output], list[Expr]]:
        outputs = []
        expressions = []
        for contribution in contributions:
            differential = self._algebra.compute_differential(contribution.expression)
            outputs += [Output(contribution, column) for column in (None, *differential)]
            expressions += [contribution.expression, *differential.values()]
        return outputs, expressions


def _split_summands(expression: Expr, symbols: Sequence[Symbol]) -> tuple[Expr, Expr]:
    """Return `expression` as a part without `symbols` plus a part with them. Factors are distributed over sums."""
    if not expression.has(*symbols):
        return expression, sympy.S.Zero
    if isinstance(expression, sympy.Add | OrderedSum):
        free_parts, dependent_parts = zip(*(_split_summands(part, symbols) for part in expression.args), strict=True)
        return OrderedSum(*free_parts), OrderedSum(*dependent_parts)
    dependent = [argument for argument in expression.args if argument.has(*symbols)]
    if len(dependent) == 1 and (
        expression.is_Mul or (isinstance(expression, Quotient) and dependent[0] is expression.args[0])
    ):
        free_part, dependent_part = (
            expression.func(*(part if argument is dependent[0] else argument for argument in expression.args))
            for part in _split_summands(dependent[0], symbols)
        )
        return free_part, dependent_part
    return sympy.S.Zero, expression
