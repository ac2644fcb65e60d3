"""Gradients in the spline coefficients of the unknown functions, from the parts of a problem that evaluate them.

Each part evaluates a function only at its own points, so perturbing one derivative of the function everywhere at once
gives every point's sensitivity to that derivative.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import scipy.sparse

from probpde.model.formulas.evaluation import Inputs
from probpde.model.priors.gaussian_fields import Orders, Realisation
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.caching import BoundedCache

type SplineMatrices = BoundedCache[object, scipy.sparse.csr_array]
"""The matrices that evaluate the unknown functions at one discretisation's points."""

_MAX_SPLINE_MATRICES = 100


class Contribution(NamedTuple):
    """A part of the problem that evaluates the functions `names` at `points`."""

    points: Floats
    names: Collection[str]
    evaluate: Callable[[Inputs], Floats]
    """Gives what each point adds to the weighted outputs with the unknowns held fixed; shape (points, columns)."""


def create_spline_cache() -> SplineMatrices:
    return BoundedCache(_MAX_SPLINE_MATRICES)


def sum_gradients(
    pde_system: PdeSystem, values: Values, contributions: Iterable[Contribution], spline_matrices: SplineMatrices
) -> dict[str, Floats]:
    """Return the gradient of the sum of `contributions` in each function, with shape (coefficients, columns)."""
    gradients: dict[str, Floats] = {}
    for contribution in contributions:
        unperturbed = contribution.evaluate(values)
        for name, orders, step, perturbed_function in _iterate_perturbations(values, pde_system.solution_functions):
            if name not in contribution.names:
                continue
            change = contribution.evaluate({**values, name: perturbed_function}) - unperturbed
            if not change.any():
                continue
            prior = perturbed_function.prior
            points = prior.select_coordinates(contribution.points, pde_system.domain)
            key = name, orders, points.tobytes()
            spline_matrix = spline_matrices.get_or_compute(key, partial(prior.build_evaluation_matrix, points, orders))
            gradients[name] = gradients.get(name, 0) + spline_matrix.T @ change / step
    return gradients


def _iterate_perturbations(values: Values, names: tuple[str, ...]) -> Iterator[tuple[str, Orders, float, Realisation]]:
    """Yield a function's name, the derivative that is perturbed, the step, and the perturbed function."""
    for name in names:
        function = values[name]
        assert isinstance(function, Realisation)
        for orders, step, perturbed_function in function.iterate_perturbations():
            yield name, orders, step, perturbed_function
