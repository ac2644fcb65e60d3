"""The variables in which each specimen's likelihood is expanded, and in which the surrogate is a polynomial.

An array of values has shape (batch, specimens), or 1 along an axis on which it does not vary.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.evaluation import Formula
from probpde.model.priors.distributions import AbstractPrior, Gamma, HalfCauchy, LogNormal, LogUniform
from probpde.model.priors.hierarchy import ConditionalPrior, transform_normals
from probpde.numerics.arrays import Floats

type ValueArrays = Mapping[str, Floats]

_PRIOR_DRAW_COUNT = 200
# In prior sds of a parameter: the step that gives the slope of a formula.
_SLOPE_STEP = 1e-6
_LOG_SCALE_FAMILIES = (LogNormal, LogUniform, Gamma, HalfCauchy)


@dataclass(frozen=True)
class Variable:
    formula: Formula
    is_logarithmic: bool
    centre: float
    scale: float
    """About its mean and its sd under the prior."""
    pivot: Variable | None = None
    """For a formula of several parameters: the one that is changed to displace it."""

    def evaluate(self, values: ValueArrays) -> Floats:
        value = self.formula(values)
        return np.log(value) if self.is_logarithmic else value

    def displace(self, values: ValueArrays, steps: Floats | float) -> dict[str, Floats]:
        """Return `values` such that this variable changes by about `steps`, and no other one changes."""
        if self.pivot is None:
            (name,) = self.formula.names
            return {**values, name: values[name] * np.exp(steps) if self.is_logarithmic else values[name] + steps}
        return self.pivot.displace(values, steps / self.compute_slope(values, self.pivot))

    def compute_slope(self, values: ValueArrays, other: Variable) -> Floats:
        step = _SLOPE_STEP * other.scale
        return (self.evaluate(other.displace(values, step)) - self.evaluate(values)) / step


@np.errstate(all="ignore")
def create_variables(
    expressions: Sequence[Expr], priors: Mapping[str, AbstractPrior], noise_names: frozenset[str]
) -> list[Variable]:
    """Return a variable for each of `expressions`. Those that vary by factors, as a noise sd does, are logarithms."""
    z = np.random.default_rng(0).standard_normal((len(priors), _PRIOR_DRAW_COUNT))
    draws = transform_normals(priors, dict(zip(priors, z, strict=True)))
    is_positive = {name: prior.support[0] >= 0 for name, prior in priors.items()}

    def create_variable(expression: Expr, *, is_logarithmic: bool) -> Variable:
        formula = Formula(expression)
        lower, upper = np.nanquantile(Variable(formula, is_logarithmic, 0.0, 1.0).evaluate(draws), [0.16, 0.84])
        return Variable(formula, is_logarithmic, float(upper + lower) / 2, float(upper - lower) / 2 or 1.0)

    def create_parameter_variable(name: str) -> Variable:
        prior = priors[name]
        family = prior.family if isinstance(prior, ConditionalPrior) else type(prior)
        is_logarithmic = family in _LOG_SCALE_FAMILIES or prior.support[0] > 0
        is_noise_scale = name in noise_names and is_positive[name]
        return create_variable(Symbol(name), is_logarithmic=is_logarithmic or is_noise_scale)

    variables = []
    for expression in expressions:
        if isinstance(expression, Symbol):
            variables.append(create_parameter_variable(expression.name))
            continue
        assumptions = {
            symbol: sympy.Dummy(positive=True) if is_positive[symbol.name] else sympy.Dummy(real=True)
            for symbol in expression.free_symbols
        }
        variable = create_variable(expression, is_logarithmic=bool(expression.xreplace(assumptions).is_positive))
        # The slope in the most nearly linear parameter is the least likely to vanish.
        candidates = {name: create_parameter_variable(name) for name in sorted(variable.formula.names)}
        slopes = {name: variable.compute_slope(draws, candidate) for name, candidate in candidates.items()}
        variations = {name: np.std(slope) / np.abs(np.mean(slope)) for name, slope in slopes.items()}
        name = min(variations, key=lambda name: np.nan_to_num(variations[name], nan=np.inf))
        variables.append(replace(variable, pivot=candidates[name]))
    return variables


def evaluate_variables(variables: Sequence[Variable], values: ValueArrays, shape: tuple[int, ...]) -> Floats:
    """Return an array of shape (variables, *shape)."""
    result = np.empty((len(variables), *shape))
    for row, variable in zip(result, variables, strict=True):
        row[...] = variable.evaluate(values)
    return result


def get_batch_size(values: ValueArrays) -> int:
    return max(len(array) for array in values.values())


def take_values(values: ValueArrays, batch_indices: object, specimen_indices: object) -> dict[str, Floats]:
    """Index both axes of each array, as if all had the full shape."""
    shape = np.broadcast_shapes(*(array.shape for array in values.values()))
    index = (batch_indices, specimen_indices)
    return {name: np.broadcast_to(array, shape)[index] for name, array in values.items()}  # type: ignore[index]
