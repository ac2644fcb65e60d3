"""Adjoint derivatives of a steady Galerkin solution with respect to the unknown functions.

With the residual r and its Jacobian J, an output H·u changes by −(J⁻ᵀHᵀ)·δr. That product is the integral of the
change of each coefficient of the weak form, with the adjoint solution as the test function.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np
from sympy import Symbol

from probpde.model.formulas.evaluation import Formula, Inputs
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals
from probpde.solvers.function_gradients import Contribution, sum_gradients
from probpde.solvers.galerkin.evaluation import build_evaluation_matrix, build_slot_functionals
from probpde.solvers.galerkin.integrals import Integral, Slot
from probpde.solvers.galerkin.posterior import FluxCorrection, GalerkinField, GalerkinMean
from probpde.solvers.galerkin.quadrature import Quadrature
from probpde.solvers.galerkin.reduced_basis import Resolvent

# The relative residual of an adjoint solve. Gradients only steer the optimiser and the proposals.
_ADJOINT_RESIDUAL = 1e-7


class AdjointField(GalerkinField):
    """A steady solution that satisfies `SupportsAdjoint`."""

    def __init__(
        self,
        mean: GalerkinMean,
        compute_finer_mean: Callable[[], GalerkinMean],
        get_resolvents: Callable[[Values], Sequence[Resolvent]],
    ) -> None:
        """`get_resolvents` maps the values of `mean` to the factorised Jacobian there."""
        super().__init__(mean, compute_finer_mean)
        self._get_resolvents = get_resolvents

    def compute_vjp(self, values: Values, functionals: Functionals, cotangents: Floats) -> dict[str, Floats]:
        mean = self.mean
        discretisation = mean.discretisation
        point_cotangents = cotangents if functionals.sums is None else functionals.sums.T @ cotangents
        rhs = build_evaluation_matrix(discretisation, functionals.pointwise, values).T @ point_cotangents
        contributions = []
        for correction in mean.iterate_flux_corrections(functionals.pointwise, np.zeros(len(functionals.points))):
            weights = point_cotangents[correction.rows]
            rhs += _differentiate_in_state(mean, correction, weights)
            weigh_correction = partial(_weigh_correction, correction, weights)
            contributions.append(Contribution(correction.points, correction.formula.names, weigh_correction))
        (jacobian,) = self._get_resolvents(values)
        adjoints = jacobian.solver.solve_transposed(rhs, _ADJOINT_RESIDUAL)
        contributions += _iterate_integral_contributions(mean, adjoints)
        return sum_gradients(discretisation.pde_system, values, contributions, discretisation.spline_matrices)


def _iterate_integral_contributions(mean: GalerkinMean, adjoints: Floats) -> Iterator[Contribution]:
    discretisation = mean.discretisation
    for integral in discretisation.weak_form.residual:
        names = integral.formula.names
        if names.isdisjoint(discretisation.pde_system.functions):
            continue
        for quadrature in discretisation.get_quadratures(integral.region, mean.values):
            points = quadrature.points.reshape(-1, discretisation.mesh.dimension)
            yield Contribution(points, names, partial(_weigh_integrand, mean, integral, quadrature, adjoints))


def _weigh_integrand(
    mean: GalerkinMean, integral: Integral, quadrature: Quadrature, adjoints: Floats, inputs: Inputs
) -> Floats:
    """Return what each point of `quadrature` adds to −adjointsᵀ·residual, with shape (points, columns)."""
    discretisation = mean.discretisation
    outputs = discretisation.evaluate_formula(integral.formula, quadrature, inputs, mean.state, None)
    weights = -quadrature.measures * quadrature.rule_weights
    total = np.zeros((*weights.shape, adjoints.shape[1]))
    for variable in sorted({test.variable for test, _ in integral.coefficients}):
        unknowns, table = discretisation.get_basis(variable, quadrature)
        coefficients = np.zeros((*weights.shape, table.shape[2]))
        for (test, _), output in zip(integral.coefficients, outputs, strict=True):
            if test.variable == variable:
                coefficients[..., test.kind] = output * weights
        function_weights = np.vecmat(np.vecmat(coefficients, quadrature.transforms), table)
        total += function_weights @ adjoints[unknowns]
    return total.reshape(-1, adjoints.shape[1])


def _weigh_correction(correction: FluxCorrection, weights: Floats, inputs: Inputs) -> Floats:
    """The numerical gradient satisfies the boundary conditions, so it depends on any function in them."""
    return correction.evaluate(correction.formula, inputs)[:, None] * weights


def _differentiate_in_state(mean: GalerkinMean, correction: FluxCorrection, weights: Floats) -> Floats:
    """Return the gradient of weightsᵀ·correction in the state, with shape (unknowns, columns)."""
    discretisation = mean.discretisation
    unknowns = discretisation.weak_form.unknowns
    gradient = np.zeros((discretisation.size, weights.shape[1]))
    for name in sorted(correction.formula.names & unknowns.keys()):
        slot: Slot = unknowns[name][0]
        matrix = build_evaluation_matrix(discretisation, build_slot_functionals(slot, correction.points), mean.values)
        derivatives = correction.evaluate(_differentiate_formula(correction.formula, name), {})
        gradient += matrix.T @ (derivatives[:, None] * weights)
    return gradient


@lru_cache(64)
def _differentiate_formula(formula: Formula, name: str) -> Formula:
    return Formula(*(expression.diff(Symbol(name)) for expression in formula.expressions))
