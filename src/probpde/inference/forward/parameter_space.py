"""The state vector, whose prior is N(0, I).

It holds the standard normal variable `z` of each parameter, and then the Karhunen-Loève coefficients of each unknown
function. A problem without unknown functions has no coefficients.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from probpde.model.priors.hierarchy import ConditionalPrior, sort_parents_first, transform_normals
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices, Values

# The initial truncation keeps this fraction of each function's prior variance, within these counts of terms.
_INITIAL_VARIANCE_FRACTION = 0.99
_INITIAL_TERM_COUNT_RANGE = (8, 100)


def transform_to_parameters(problem: InverseProblem, states: Floats) -> dict[str, Floats]:
    """Return each parameter in its own units, for `states` of shape (..., state size)."""
    return transform_normals(problem.priors, {name: states[..., index] for index, name in enumerate(problem.priors)})


def compute_parameter_values(problem: InverseProblem, state: Floats) -> dict[str, float]:
    """Return each parameter in its own units, for one state."""
    return {name: float(value) for name, value in transform_to_parameters(problem, state).items()}


def transform_to_normal(problem: InverseProblem, values: Values) -> Floats:
    """Invert `compute_parameter_values`, to a few digits. Parameters that are not in `values` get their medians."""
    grid = np.linspace(-8, 8, 8001)
    z = dict.fromkeys(problem.priors, 0.0)
    parent_values: dict[str, Floats] = {}
    for name in sort_parents_first(problem.priors):
        prior = problem.priors[name]
        if isinstance(prior, ConditionalPrior):
            prior = prior.bind_parents(parent_values)
        if name in values:
            z[name] = np.interp(values[name], prior.from_normal(grid), grid)
        parent_values[name] = prior.from_normal(np.array([z[name]]))
    return np.array(list(z.values()))


def realise_functions(problem: InverseProblem, state: Floats) -> dict[str, Any]:
    """Return each unknown function for the coefficients in `state`."""
    return {
        name: prior.build_realisation(np.trim_zeros(state[get_coefficient_indices(problem, name)], "b"))
        for name, prior in problem.functions.items()
    }


def transform_state(problem: InverseProblem, state: Floats) -> dict[str, Any]:
    """Return the value of each parameter and unknown function."""
    return compute_parameter_values(problem, state) | realise_functions(problem, state)


def get_state_size(problem: InverseProblem) -> int:
    return len(problem.priors) + sum(prior.mode_count for prior in problem.functions.values())


def get_coefficient_indices(problem: InverseProblem, function_name: str) -> Indices:
    """Return the positions in the state of all the coefficients of one function."""
    start = len(problem.priors)
    for name, prior in problem.functions.items():
        if name == function_name:
            break
        start += prior.mode_count
    return start + np.arange(problem.functions[function_name].mode_count)


@dataclass(frozen=True)
class Truncation:
    """How many terms of each function's expansion go through the solver. The other coefficients are zero."""

    problem: InverseProblem
    term_counts: Mapping[str, int]

    @classmethod
    def create_initial(cls, problem: InverseProblem) -> Truncation:
        term_counts = {}
        for name, prior in problem.functions.items():
            target_variance = _INITIAL_VARIANCE_FRACTION * prior.variances.sum()
            term_count = np.searchsorted(np.cumsum(prior.variances), target_variance) + 1
            term_counts[name] = min(int(np.clip(term_count, *_INITIAL_TERM_COUNT_RANGE)), prior.mode_count)
        return cls(problem, term_counts)

    def get_indices(self, name: str) -> Indices:
        """Return the state indices of all the coefficients of function `name`, truncated or not."""
        return get_coefficient_indices(self.problem, name)

    @property
    def retained_indices(self) -> Indices:
        """The state indices of the coefficients that are not truncated."""
        return np.concatenate([self.get_indices(name)[:term_count] for name, term_count in self.term_counts.items()])

    def scale_term_counts(self, factor: float) -> Truncation:
        """Return a truncation with `factor` times as many terms, up to the size of each expansion."""
        functions = self.problem.functions
        term_counts = {
            name: int(min(factor * count, functions[name].mode_count)) for name, count in self.term_counts.items()
        }
        return Truncation(self.problem, term_counts)
