"""Hierarchical priors, whose arguments are formulas of other parameters.

They are non-centred: a parameter is its family's quantile at Φ(z), given the values of its parents. So the prior of
the standard normal variables remains N(0, I).
"""

import graphlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
from scipy import special
from sympy import Expr, Symbol

from probpde.errors import InputError, format_names, prefix_errors
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import get_symbol_names
from probpde.model.formulas.namespace import Namespace, PriorCall
from probpde.model.priors.distributions import AbstractPrior, find_family
from probpde.numerics.arrays import Floats

_DRAW_COUNT = 4096
# The arguments are tested at draws with this multiple of the prior's sd, which reach about 7 sds.
_TAIL_FACTOR = 2.0
# The standard normal scores at which the marginal quantiles are tabulated. The draws resolve none farther out.
_QUANTILE_SCORES = np.linspace(-3.2, 3.2, 17)


@dataclass(frozen=True)
class ConditionalPrior(AbstractPrior):
    """The prior of a parameter given its parents. `link_priors` sets the fields that describe its marginal."""

    family: type[AbstractPrior]
    arguments: tuple[Expr, ...]
    depth: int = field(default=1, compare=False)
    """One more than the largest depth of a parent. A prior with constant arguments has depth 0."""
    marginal_quantiles: tuple[float, ...] = field(default=(), compare=False)
    marginal_support: tuple[float, float] = field(default=(-math.inf, math.inf), compare=False)

    def __str__(self) -> str:
        texts = [f"{float(argument):.6g}" if argument.is_number else str(argument) for argument in self.arguments]
        return f"{self.family.__name__}({', '.join(texts)})"

    def is_valid(self) -> bool:
        return True

    @cached_property
    def _formula(self) -> Formula:
        return Formula(*self.arguments)

    @property
    def parent_names(self) -> frozenset[str]:
        return self._formula.names

    @property
    def support(self) -> tuple[float, float]:
        return self.marginal_support

    def from_normal(self, z: Floats) -> Floats:
        """Return approximate quantiles of the marginal prior. They give a scale, and must not enter a density."""
        return np.asarray(np.interp(z, _QUANTILE_SCORES, self.marginal_quantiles))

    def bind_parents(self, values: Mapping[str, Floats]) -> AbstractPrior:
        """Return the family with arrays of at least one dimension as its arguments. It does not validate those."""
        return self.family(*map(np.atleast_1d, self._formula.evaluate_outputs(values)))

    def from_normal_given(self, z: Floats, values: Mapping[str, Floats]) -> Floats:
        """Return the quantile at Φ(`z`), given the parents' `values`, which broadcast to the shape of `z`."""
        with np.errstate(all="ignore"):
            quantiles = self.bind_parents(values).from_normal(z)
        return quantiles if np.ndim(z) else quantiles.reshape(())

    def rename_parents(self, new_names: Mapping[str, str]) -> ConditionalPrior:
        substitutions = {Symbol(name): Symbol(new_name) for name, new_name in new_names.items()}
        return replace(self, arguments=tuple(argument.xreplace(substitutions) for argument in self.arguments))


def parse_prior(formula: str, namespace: Namespace) -> AbstractPrior:
    call = PriorCall(namespace, formula)
    family = find_family(call.name)
    expected_names = [argument.name for argument in fields(family)]
    arguments = call.parse_arguments()
    if len(arguments) != len(expected_names):
        signature = f"{call.name}({', '.join(expected_names)})"
        raise InputError(f"write {signature}: {len(expected_names)} arguments, not {len(arguments)}")
    names = set[str]().union(*map(get_symbol_names, arguments))
    if other_names := names - set(namespace.parameters):
        raise InputError(f"a constant or a parameter is needed here, but this depends on '{min(other_names)}'")
    if names:
        return ConditionalPrior(family, tuple(arguments))
    return family(*(float(Formula(argument)({})) for argument in arguments))


def get_parent_names(prior: AbstractPrior) -> frozenset[str]:
    return prior.parent_names if isinstance(prior, ConditionalPrior) else frozenset()


def add_ancestors(priors: Mapping[str, AbstractPrior], names: Iterable[str]) -> set[str]:
    """Return `names`, and every parameter that the prior of one of them depends on, directly or indirectly."""
    closure = set(names)
    pending = list(closure & priors.keys())
    while pending:
        parent_names = get_parent_names(priors[pending.pop()]) - closure
        closure |= parent_names
        pending += parent_names & priors.keys()
    return closure


def sort_parents_first(priors: Mapping[str, AbstractPrior]) -> list[str]:
    depths = {name: prior.depth if isinstance(prior, ConditionalPrior) else 0 for name, prior in priors.items()}
    return sorted(priors, key=depths.__getitem__)


def transform_normals(
    priors: Mapping[str, AbstractPrior], z: Mapping[str, Floats], known_values: Mapping[str, Floats] | None = None
) -> dict[str, Floats]:
    """Return the value of each of `priors` from its standard normal variable. `known_values` has any other parents."""
    values = dict(known_values or {})
    for name in sort_parents_first(priors):
        prior = priors[name]
        if isinstance(prior, ConditionalPrior):
            values[name] = prior.from_normal_given(z[name], values)
        else:
            values[name] = prior.from_normal(z[name])
    return {name: values[name] for name in priors}


def link_priors(priors: Mapping[str, AbstractPrior]) -> dict[str, AbstractPrior]:
    """Return `priors` with the depth and the marginal of each conditional one.

    Raises:
        InputError: If the priors are circular, or if the parents can make the arguments of one invalid.
    """
    linked = dict(priors)
    if not any(map(get_parent_names, priors.values())):
        return linked
    generator = np.random.default_rng(0)
    draws: dict[str, Floats] = {}
    depths: dict[str, int] = {}
    for name in _sort_topologically(priors):
        prior = priors[name]
        # The first row follows the prior, and the second its tails.
        z = generator.standard_normal(_DRAW_COUNT) * np.array([[1.0], [_TAIL_FACTOR]])
        depths[name] = max((depths[parent] + 1 for parent in get_parent_names(prior)), default=0)
        if not isinstance(prior, ConditionalPrior):
            draws[name] = prior.from_normal(z)
            continue
        with prefix_errors(f"parameters.{name}"), np.errstate(all="ignore"):
            bound_prior = prior.bind_parents(draws)
            _validate_arguments(prior, bound_prior)
        draws[name] = prior.from_normal_given(z, draws)
        linked[name] = replace(
            prior,
            depth=depths[name],
            marginal_quantiles=tuple(np.quantile(draws[name][0], special.ndtr(_QUANTILE_SCORES)).tolist()),
            marginal_support=_find_marginal_support(bound_prior),
        )
    return linked


def _sort_topologically(priors: Mapping[str, AbstractPrior]) -> list[str]:
    parents = {name: sorted(get_parent_names(prior)) for name, prior in priors.items()}
    for name, parent_names in parents.items():
        if unknown_names := set(parent_names) - priors.keys():
            raise InputError(f"parameters.{name}: a prior cannot depend on the unknown function {min(unknown_names)}")
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise InputError(f"parameters: the priors are circular: {cycle}; give one of them constant arguments") from None


def _validate_arguments(prior: ConditionalPrior, bound_prior: AbstractPrior) -> None:
    has_nan = any(np.isnan(getattr(bound_prior, argument.name)).any() for argument in fields(bound_prior))
    if has_nan or not np.all(bound_prior.is_valid()):
        raise InputError(
            f"{prior} needs {prior.family.requirement}, which fails for part of the prior of "
            f"{format_names(sorted(prior.parent_names))}; restrict that prior, as HalfNormal does for an sd"
        )


def _find_marginal_support(bound_prior: AbstractPrior) -> tuple[float, float]:
    """A limit that depends on a parent counts as infinite, or as zero if it is a lower one that stays positive."""
    lower, upper = map(np.asarray, bound_prior.support)
    lower_limit = float(lower.min())
    if lower_limit != lower.max():
        lower_limit = 0.0 if lower_limit >= 0 else -math.inf
    return lower_limit, float(upper.max()) if upper.min() == upper.max() else math.inf
