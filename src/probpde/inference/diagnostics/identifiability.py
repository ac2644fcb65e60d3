"""The identifiable combinations of parameters that are not identifiable separately.

Along a ridge of the posterior, some parameters are independent and the others depend on them. Each dependent parameter
is regressed on the independent ones over the draws, as a product of powers, a sum, or a sum of reciprocals. The
combination is reported if the regression leaves a small residual.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from probpde.inference.forward.parameter_space import transform_to_parameters
from probpde.inference.optimisation.modes import AbstractMode
from probpde.model.priors.hierarchy import add_ancestors, get_parent_names
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats

# A direction is unidentifiable if both its precision at the mode and the variance of the draws are near the prior's 1.
_MAX_UNIDENTIFIABLE_PRECISION = 1.05
_MIN_UNIDENTIFIABLE_VARIANCE = 0.6
# A parameter is included if its squared projection on the unidentifiable directions exceeds this.
_MIN_SQUARED_PROJECTION = 1e-6
# A parameter with a smaller component, absolutely or relative to the largest, cannot parametrise a direction.
_MIN_PIVOT = 1e-3
_MIN_RELATIVE_PIVOT = 0.05
# The residual sd of an identifiable combination, relative to the sd of its dependent parameter.
_MAX_RELATIVE_RESIDUAL = 0.3
# The factors by which a more common form, and a rounded coefficient, may increase the residual sd.
_MAX_FORM_RESIDUAL_RATIO = 1.1
_MAX_ROUNDING_RESIDUAL_RATIO = 1.02


class _Regression(NamedTuple):
    residual_sd: float
    """In the units of the dependent parameter."""
    coefficients: dict[str, float]
    """The nonzero coefficients of the independent parameters. The dependent one has the coefficient 1."""


class _Combination(NamedTuple):
    residual_sd: float
    formula: str
    draws: Floats


def find_unidentifiable_directions(problem: InverseProblem, mode: AbstractMode, z: Floats) -> Floats:
    """Return, as columns, the directions in which the measurements add no curvature and do not narrow the draws `z`.

    Hierarchies are held fixed. It is their purpose that a population determines what the measurements alone do not.
    """
    held_names = add_ancestors(
        problem.priors, (name for name, prior in problem.priors.items() if get_parent_names(prior))
    )
    basis = np.eye(len(problem.priors))[:, [name not in held_names for name in problem.priors]]
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ mode.parameter_precision @ basis)
    directions = basis @ eigenvectors
    variances = (z @ directions).var(axis=0)
    return directions[:, (eigenvalues < _MAX_UNIDENTIFIABLE_PRECISION) & (variances > _MIN_UNIDENTIFIABLE_VARIANCE)]


def find_identifiable_combinations(problem: InverseProblem, z: Floats, directions: Floats) -> dict[str, Floats]:
    """Return the draws of each identifiable combination, by its formula.

    Args:
        problem: The problem that was fitted.
        z: Shape (draws, parameters), in standard normal coordinates.
        directions: Shape (parameters, directions): the unidentifiable directions.
    """
    is_involved = (directions**2).sum(axis=1) > _MIN_SQUARED_PROJECTION
    all_draws = transform_to_parameters(problem, z)
    names = [name for name, is_selected in zip(all_draws, is_involved, strict=True) if is_selected]
    if not names:
        return {}
    independent_names = [names[index] for index in _select_independent_indices(directions[is_involved])]
    independent_draws = {name: all_draws[name] for name in independent_names}
    draws_by_formula = {}
    for name in names:
        if name in independent_draws:
            continue
        # Over a short ridge all forms fit, so they are in order of how common they are.
        fits = [fit(name, all_draws[name], independent_draws) for fit in (_fit_product, _fit_sum, _fit_reciprocal_sum)]
        candidates = [candidate for candidate in fits if candidate is not None]
        if candidates:
            max_residual_sd = _MAX_FORM_RESIDUAL_RATIO * min(candidate.residual_sd for candidate in candidates)
            selected = next(candidate for candidate in candidates if candidate.residual_sd <= max_residual_sd)
            draws_by_formula[selected.formula] = selected.draws
    return draws_by_formula


def _select_independent_indices(directions: Floats) -> list[int]:
    """Return the first rows of `directions` that span its row space, by pivoted Gram-Schmidt."""
    remainder = directions.copy()
    indices = []
    for _ in range(directions.shape[1]):
        norms = np.linalg.norm(remainder, axis=1)
        min_norm = max(_MIN_PIVOT, _MIN_RELATIVE_PIVOT * norms.max())
        pivot = int(np.argmax(norms >= min_norm))
        indices.append(pivot)
        remainder -= np.outer(remainder @ remainder[pivot], remainder[pivot]) / norms[pivot] ** 2
    return indices


def _fit_product(name: str, draws: Floats, independent_draws: Mapping[str, Floats]) -> _Combination | None:
    regression = _regress_transformed(lambda values: np.log(np.abs(values)), draws, independent_draws)
    if regression is None:
        return None
    powers = {name: 1.0} | regression.coefficients
    all_draws = {name: draws, **independent_draws}
    if not all(power == round(power) or np.all(all_draws[factor] > 0) for factor, power in powers.items()):
        return None
    factor_draws = [all_draws[factor] ** power for factor, power in powers.items()]
    return _Combination(regression.residual_sd, _format_product(powers), np.prod(factor_draws, axis=0))


def _fit_sum(name: str, draws: Floats, independent_draws: Mapping[str, Floats]) -> _Combination | None:
    regression = _regress_transformed(lambda values: values, draws, independent_draws)
    if regression is None:
        return None
    weights = regression.coefficients.items()
    terms = [(weight, other if abs(weight) == 1 else f"{abs(weight):g}*{other}") for other, weight in weights]
    sum_draws = draws + sum(weight * independent_draws[other] for other, weight in weights)
    return _Combination(regression.residual_sd, _format_sum(name, terms), sum_draws)


def _fit_reciprocal_sum(name: str, draws: Floats, independent_draws: Mapping[str, Floats]) -> _Combination | None:
    regression = _regress_transformed(lambda values: 1 / values, draws, independent_draws)
    if regression is None:
        return None
    weights = regression.coefficients.items()
    terms = [(weight, f"{abs(weight):g}/{other}") for other, weight in weights]
    sum_draws = 1 / draws + sum(weight / independent_draws[other] for other, weight in weights)
    return _Combination(regression.residual_sd, _format_sum(f"1/{name}", terms), sum_draws)


def _format_product(powers: Mapping[str, float]) -> str:
    factors = {name: name if abs(power) == 1 else f"{name}^{abs(power):g}" for name, power in powers.items()}
    numerator = "*".join(factors[name] for name, power in powers.items() if power > 0)
    divisors = [factors[name] for name, power in powers.items() if power < 0]
    if not divisors:
        return numerator
    if len(divisors) == 1:
        return f"{numerator}/{divisors[0]}"
    return f"{numerator}/({'*'.join(divisors)})"


def _format_sum(first_term: str, terms: Sequence[tuple[float, str]]) -> str:
    """Each of `terms` is a weight, which gives the sign, and the text without its sign."""
    return first_term + "".join(f" {'+' if weight > 0 else '-'} {text}" for weight, text in terms)


def _regress_transformed(
    transform: Callable[[Floats], Floats], draws: Floats, independent_draws: Mapping[str, Floats]
) -> _Regression | None:
    """Find the linear combination of the transformed parameters that varies least, or None if it is not narrow.

    Args:
        transform: An elementwise function, applied to every parameter.
        draws: Shape (draws,): the dependent parameter.
        independent_draws: The same for each independent parameter.
    """
    with np.errstate(all="ignore"):
        response = transform(draws)
        regressors = np.column_stack([transform(values) for values in independent_draws.values()])
        derivative = np.abs(transform(draws * (1 + 1e-6)) - response) / np.abs(1e-6 * draws)
    if not all(np.isfinite(array).all() for array in (response, regressors, derivative)):
        return None
    response = response - response.mean()
    regressors = regressors - regressors.mean(axis=0)
    scales = regressors.std(axis=0) + 1e-300
    weights = -np.linalg.lstsq(regressors / scales, response)[0] / scales
    residual_sd = float(np.std(response + regressors @ weights))
    max_rounded_sd = _MAX_ROUNDING_RESIDUAL_RATIO * residual_sd + 1e-12 * response.std()
    weights = _round_weights(weights, response, regressors, max_rounded_sd)
    if not (residual_sd < _MAX_RELATIVE_RESIDUAL * response.std() and weights.any()):
        return None
    # Dividing by the geometric mean of the derivative makes the residuals of different transforms comparable.
    inverse_derivative = float(np.exp(-np.log(derivative).mean()))
    coefficients = {name: float(weight) for name, weight in zip(independent_draws, weights, strict=True) if weight}
    return _Regression(residual_sd * inverse_derivative, coefficients)


def _round_weights(weights: Floats, response: Floats, regressors: Floats, max_residual_sd: float) -> Floats:
    """Round each weight in turn to the simplest number that keeps the residual sd within `max_residual_sd`."""
    rounded_weights = weights.copy()
    for index, weight in enumerate(weights):
        decimal_roundings = [float(f"{weight:.{digits}g}") for digits in range(2, 7)]
        for rounded in (0.0, round(weight), round(2 * weight) / 2, *decimal_roundings):
            rounded_weights[index] = rounded
            if np.std(response + regressors @ rounded_weights) <= max_residual_sd:
                break
    return rounded_weights
