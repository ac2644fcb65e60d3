"""The few formulas of parameters that a solution depends on.

If `mu`, `tau` and `z` occur only in `exp(mu + tau*z)`, a surrogate needs one variable and not three.
"""

from collections.abc import Collection, Iterator

import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.expressions import get_symbol_names
from probpde.model.pde.initial_conditions import STEADY
from probpde.model.problem import InverseProblem


def find_solver_inputs(problem: InverseProblem, covariate_names: Collection[str]) -> tuple[Expr, ...]:
    """Return formulas that determine the outputs, with no parameter in more than one of them."""
    observations = [observation for observation in problem.observations if observation.quantity.needs_solver]
    observations += [block.observation for block in problem.data_blocks]
    names = set(problem.solution_parameters).union(*(observation.names for observation in observations))
    names &= problem.priors.keys()
    formulas = {
        formula for expression in _list_expressions(problem) for formula in _iterate_formulas(expression, names)
    }
    # A parameter that locates a boundary or a nonlocal term is not in the expressions that were searched.
    hidden_names = set[str]().union(*(observation.quantity.location_names for observation in observations))
    for experiment in problem.experiments:
        text = " ".join(map(str, [*experiment.spec.conditions, *experiment.spec.guess.values()]))
        for name in filter(str.isidentifier, text.translate(str.maketrans("+-*/^()<>=,", " " * 11)).split()):
            if isinstance(value := experiment.namespace.resolve_name(name), Expr):
                hidden_names |= get_symbol_names(value)
    hidden_names.update(*(system.quadrature_parameters for system in problem.equation_systems))
    hidden_names.update(*(block.noise_names for block in problem.data_blocks))
    merged = []
    for formula in sorted(formulas, key=str):
        own_names = get_symbol_names(formula)
        other_names = hidden_names.union(*(get_symbol_names(other) for other in formulas - {formula}))
        if len(own_names) > 1 and own_names.isdisjoint(other_names) and not own_names <= set(covariate_names):
            merged.append(formula)
            names -= own_names
    return *merged, *(Symbol(name) for name in problem.priors if name in names)


def _list_expressions(problem: InverseProblem) -> list[Expr]:
    expressions: list[Expr] = []
    for experiment in problem.experiments:
        conditions = [formula for formulas in experiment.spec.conditions.values() for formula in formulas]
        texts = [text for text in [*experiment.spec.equations, *conditions] if text.strip() != STEADY]
        expressions += map(experiment.namespace.parse_equation, texts)
    for observation in problem.observations:
        if observation.columns or observation.quantity.needs_solver:
            expressions += [observation.quantity.form.expression, *observation.point_formula.expressions]
    symbols = problem.experiments[0].namespace.derivative_symbols
    return expressions + [operand for item in expressions for operand in symbols.list_nonlocal_operands(item)]


def _iterate_formulas(expression: Expr, names: set[str]) -> Iterator[Expr]:
    """Yield the largest subexpressions of only the parameters `names`, without any constant factor or term."""
    own_names = get_symbol_names(expression)
    if own_names.isdisjoint(names):
        return
    if isinstance(expression, sympy.Add | sympy.Mul):
        variable_arguments = [argument for argument in expression.args if argument.free_symbols]
        pure_arguments = [argument for argument in variable_arguments if get_symbol_names(argument) <= names]
        if len(pure_arguments) > 1:
            yield expression.func(*pure_arguments)
            variable_arguments = [argument for argument in variable_arguments if argument not in pure_arguments]
        for argument in variable_arguments:
            yield from _iterate_formulas(argument, names)
    elif own_names <= names:
        yield expression
    else:
        for argument in expression.args:
            yield from _iterate_formulas(argument, names)
