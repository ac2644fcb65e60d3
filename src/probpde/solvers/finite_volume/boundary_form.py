"""The conditions at one end of the interval.

Each diffusive field has one more unknown there, which the conditions determine together with the end node's balance.
It is the flux where the conditions can be written in that, since a flux stays regular where its coefficient vanishes,
as in dry soil. Otherwise it is the derivative. Any condition is then an algebraic equation, and may be nonlinear or
switch between a flux and a value.
"""

from collections.abc import Sequence

import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.arithmetic import OrderedSum, Quotient
from probpde.model.formulas.structure import find_affine_coefficient
from probpde.solvers.galerkin.field_equations import FieldEquations, UnsupportedFormError
from probpde.solvers.galerkin.integrals import Slot


class BoundaryForm:
    """Expressions here contain the fields at the end node, the `unknowns`, and derivatives of the other fields.

    Attributes:
        normal: −1 at the lower end, and 1 at the upper.
        location: That of the end node.
        neighbour_location: That of the next node.
        position_name: The name of the input that is the coordinate of the end.
        unknowns: The additional unknown of each field. It is zero for a field that does not diffuse.
        flux_fields: The fields whose unknown is the flux, without the radial weight.
        fluxes: The flux of each equation.
        conditions: One residual for each field.
        scalar_terms: The given ones, rewritten.
    """

    def __init__(self, equations: FieldEquations, normal: int, scalar_terms: Sequence[Expr]) -> None:
        """`scalar_terms` are the terms of the scalars' equations that are evaluated at this end."""
        self._equations = equations
        self.normal = normal
        side = "lower" if normal < 0 else "upper"
        self.location = f"({side} end)"
        self.neighbour_location = f"({side} neighbour)"
        self.position_name = f"({side} position)"
        self.unknowns = [Symbol(f"({side} unknown {name})") for name in equations.pde_system.fields]
        self._gradients = [equations.get_gradient(field)[0] for field in range(len(self.unknowns))]
        self._values = [equations.get_symbol(Slot(field)) for field in range(len(self.unknowns))]
        self.flux_fields: list[int] = []
        self.fluxes = [flux for (flux,) in equations.fluxes]

        conditions = self._find_conditions()
        expressions = [item.xreplace({equations.normal[0]: normal}) for item in (*conditions, *scalar_terms)]
        for field in equations.diffusive_fields:
            rewritten = self._rewrite_in_flux(field, expressions)
            if rewritten is not None:
                expressions = rewritten
                self.flux_fields.append(field)
                self.fluxes[field] = equations.weight * self.unknowns[field]
        derivatives = {self._gradients[field]: self.unknowns[field] for field in equations.diffusive_fields}
        self.fluxes = [flux.xreplace(derivatives) for flux in self.fluxes]
        expressions = [expression.xreplace(derivatives) for expression in expressions]
        self.conditions: list[Expr] = list(self.unknowns)
        for field, condition in zip(equations.diffusive_fields, expressions, strict=False):
            self.conditions[field] = condition
        self.scalar_terms = expressions[len(conditions) :]

    def _find_conditions(self) -> list[Expr]:
        conditions = self._equations.pde_system.conditions
        samples = conditions.boundary_samples
        index = conditions.find_condition_indices(samples[samples.normals[:, 0] == self.normal])[0]
        forms = conditions.on_boundary[index].forms if index >= 0 else ()
        if len(forms) != len(self._equations.diffusive_fields) or any(form.order > 1 for form in forms):
            raise UnsupportedFormError("an end does not have one condition, of at most first order, for each field")
        return [self._equations.prepare_expression(form.expression) for form in forms]

    def _rewrite_in_flux(self, field: int, expressions: Sequence[Expr]) -> list[Expr] | None:
        """Return `expressions` with the flux of `field` in place of its derivative, or None if that is no better."""
        gradient = self._gradients[field]
        if any(flux.has(gradient) for index, flux in enumerate(self.fluxes) if index != field):
            return None
        if not any(expression.has(gradient) for expression in expressions):
            return list(expressions)
        flux = self.fluxes[field] / self._equations.weight
        conductance = find_affine_coefficient(flux, gradient)
        if conductance is None or not conductance.has(*self._values):
            return None
        convective_flux = flux.xreplace({gradient: sympy.S.Zero})
        if sympy.Tuple(conductance, convective_flux).has(*self._gradients):
            return None

        def rewrite_part(part: Expr) -> Expr:
            if not part.has(gradient):
                return part
            coefficient = find_affine_coefficient(part, gradient)
            if coefficient is not None:
                ratio = _flatten_product(coefficient) / _flatten_product(conductance)
                if not ratio.has(*self._values):
                    diffusive_flux = OrderedSum(self.unknowns[field], -convective_flux)
                    return OrderedSum(part.xreplace({gradient: sympy.S.Zero}), ratio * diffusive_flux)
            return part.func(*map(rewrite_part, part.args)) if part.args else part

        rewritten = [rewrite_part(expression) for expression in expressions]
        return None if any(expression.has(gradient) for expression in rewritten) else rewritten


def _flatten_product(expression: Expr) -> Expr:
    """Return `expression` as one product, so that equal factors cancel in a quotient."""
    if isinstance(expression, Quotient):
        return _flatten_product(expression.args[0]) / _flatten_product(expression.args[1])
    if expression.is_Mul or (isinstance(expression, OrderedSum) and len(expression.args) == 1):
        return sympy.Mul(*map(_flatten_product, expression.args))
    return expression
