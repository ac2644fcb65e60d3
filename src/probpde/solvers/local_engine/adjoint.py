"""Adjoint derivatives of a steady local-engine solution with respect to the unknown functions.

With the rows' residual r, an output H·u changes by −(D⁻ᵀHᵀ)·δr.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import TYPE_CHECKING

from probpde.model.formulas.evaluation import Inputs
from probpde.model.pde.point_sources import PointSource, SingularPart
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.functionals import Functionals, Term
from probpde.solvers.collocation.rows import FormEvaluation
from probpde.solvers.function_gradients import Contribution, sum_gradients

if TYPE_CHECKING:
    from probpde.solvers.local_engine.posterior import LocalField


def compute_vjp(field: LocalField, values: Values, functionals: Functionals, cotangents: Floats) -> dict[str, Floats]:
    """Return the gradient of cotangentsᵀ·functionals(u) in each unknown function's spline coefficients.

    See `SupportsAdjoint.compute_vjp` for the arguments and shapes.
    """
    system = field.system
    adjoints = field.factorisation.solve_adjoint(system.operator.build_matrix(functionals).T @ cotangents)
    contributions = [
        *_iterate_row_contributions(field, adjoints),
        *_iterate_source_contributions(field, values, functionals, cotangents, adjoints),
    ]
    return sum_gradients(system.pde_system, values, contributions, system.spline_matrices)


def _iterate_row_contributions(field: LocalField, adjoints: Floats) -> Iterator[Contribution]:
    collocation = field.system.collocation

    @cache
    def evaluate_term(term: Term) -> Floats:
        return field.evaluate_mean(collocation.build_term_functionals(term))

    start = 0
    for evaluation in collocation.evaluations:
        indices = slice(start, start + len(evaluation.points))
        start = indices.stop
        names = evaluation.form.formula.names
        if names.isdisjoint(field.system.pde_system.functions):
            continue
        term_values = [evaluate_term(term)[indices] for term in evaluation.form.terms]
        influence = evaluation.weights[:, None] * adjoints[evaluation.rows]
        yield Contribution(evaluation.points, names, partial(_weigh_residuals, evaluation, term_values, influence))


def _weigh_residuals(
    evaluation: FormEvaluation, term_values: list[Floats], influence: Floats, values: Inputs
) -> Floats:
    residuals = evaluation.form.evaluate_with_jacobian(evaluation.points, {**values, **evaluation.inputs}, term_values)[
        1
    ]
    return -residuals[:, None] * influence


def _iterate_source_contributions(
    field: LocalField, values: Values, functionals: Functionals, cotangents: Floats, adjoints: Floats
) -> Iterator[Contribution]:
    """A point source's singular part depends on the coefficients there, and the regular part compensates for it."""
    pde_system = field.system.pde_system
    sources = [source for source in pde_system.point_sources if source.strength_formula(values)]
    if not sources:
        return
    rows, _ = field.system.collocation.assemble_rows(values, None if pde_system.is_linear else field.detached_mean)

    def evaluate_source(source: PointSource, inputs: Inputs) -> Floats:
        singular_part = SingularPart([source], pde_system.domain, inputs)
        return (singular_part(functionals) @ cotangents - singular_part(rows) @ adjoints)[None]

    for source in sources:
        location = source.compute_location(pde_system.domain, values)
        yield Contribution(location[None], pde_system.functions, partial(evaluate_source, source))
