"""Coordinates graded towards the boundary, in which the nodes are uniform and the kernel is stationary."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from probpde.model.geometry.domain import Domain
from probpde.numerics.arrays import Floats
from probpde.numerics.functionals import Functionals, Term

# The mapped length, as a fraction of the range, that each factor e in a boundary layer's depth receives.
_GRADING = 0.2


@dataclass(frozen=True)
class CoordinateMap:
    """A map s(x) from a range onto [0, 1]. With t = (x − lower)/(upper − lower),

        ds/dt ∝ base(t) + _GRADING/(t + layers[0]) + _GRADING/(1 − t + layers[1]),

    where base is 1, or 1/x on a logarithmic scale.
    """

    lower: float
    upper: float
    logarithmic: bool = False
    layers: tuple[float, float] = (math.inf, math.inf)
    """The depth of the boundary layer at each end, as a fraction of the range. It is infinite where there is none."""

    def __call__(self, x: Floats) -> Floats:
        offset, length = self._normalisation
        t = (x - self.lower) / (self.upper - self.lower)
        return (self._integrate_density(t) - offset) / length

    def apply_inverse(self, s: Floats) -> Floats:
        """Return x(s). It is exact at the ends and approximate elsewhere, which suffices for placing nodes."""
        lower_half = np.concatenate([[0], np.geomspace(1e-12, 0.5, 1000)])
        knots = np.concatenate([lower_half, 1 - lower_half[-2::-1]])
        offset, length = self._normalisation
        t = np.interp(s, (self._integrate_density(knots) - offset) / length, knots)
        x = self.lower + (self.upper - self.lower) * np.where(s <= 0, 0, t)
        return np.where(s >= 1, self.upper, x)

    def expand_chain_rule(self, x: Floats, order: int) -> list[dict[int, Floats | float]]:
        """Return, at [n][k], the coefficient of (d/ds)^k in (d/dx)^n: a Bell polynomial of the derivatives of s."""
        width = self.upper - self.lower
        if not self._poles:
            return [{n: width**-n} for n in range(order + 1)]
        t = (x - self.lower) / width
        length = self._normalisation[1]
        derivatives = {}
        for n in range(1, order + 1):
            linear_part = float(n == 1 and not self.logarithmic)
            pole_sum = sum(weight * (-1 / (t - pole)) ** n for pole, weight in self._poles)
            derivatives[n] = (linear_part - math.factorial(n - 1) * pole_sum) / (length * width**n)
        bell: list[dict[int, Floats | float]] = [{0: 1.0}]
        for n in range(1, order + 1):
            bell.append({})
            for k in range(1, n + 1):
                bell[n][k] = sum(
                    math.comb(n - 1, i - 1) * derivatives[i] * bell[n - i].get(k - 1, 0.0) for i in range(1, n - k + 2)
                )
        return bell

    @cached_property
    def _poles(self) -> list[tuple[float, float]]:
        """Each pair (p, w) adds w·log|t − p| to the map."""
        poles = [(-self.layers[0], _GRADING), (1 + self.layers[1], -_GRADING)]
        if self.logarithmic:
            poles.append((-self.lower / (self.upper - self.lower), 1 / math.log(self.upper / self.lower)))
        return [(pole, weight) for pole, weight in poles if math.isfinite(pole)]

    @cached_property
    def _normalisation(self) -> tuple[float, float]:
        """The unnormalised map's value at t = 0, and its increase up to t = 1."""
        start, end = self._integrate_density(np.array([0.0, 1.0]))
        return float(start), float(end - start)

    def _integrate_density(self, t: Floats) -> Floats:
        linear_part = t * (not self.logarithmic)
        return sum((weight * np.log(np.abs(t - pole)) for pole, weight in self._poles), linear_part)


def create_ungraded_maps(domain: Domain) -> tuple[CoordinateMap, ...]:
    """Return the domain's linear or logarithmic map for each axis, without boundary layers."""
    return tuple(map(CoordinateMap, domain.lower.tolist(), domain.upper.tolist(), domain.logarithmic, strict=True))


def map_functionals(
    functionals: Functionals, coordinate_maps: Sequence[CoordinateMap], lengths: Sequence[float]
) -> Functionals:
    """Return the same functionals in the coordinates s(x)/length. There is one map and one length for each axis."""
    points = functionals.points
    chain_rules = []
    for axis, coordinate_map in enumerate(coordinate_maps):
        max_order = max((term.orders[axis] for term in functionals.terms), default=0)
        chain_rules.append(coordinate_map.expand_chain_rule(points[:, axis], max_order))
    columns: dict[Term, Floats | float] = {}
    for term, weights in zip(functionals.terms, functionals.weights.T, strict=True):
        expansions = [rule[order].items() for rule, order in zip(chain_rules, term.orders, strict=True)]
        for product in itertools.product(*expansions):
            factors = [factor / length**k for (k, factor), length in zip(product, lengths, strict=True) if k]
            mapped_term = Term(term.field, tuple(k for k, _ in product))
            columns[mapped_term] = columns.get(mapped_term, 0) + math.prod(factors, start=weights)
    terms = tuple(sorted(columns))
    mapped_points = np.empty(points.shape)
    for axis, (coordinate_map, length) in enumerate(zip(coordinate_maps, lengths, strict=True)):
        mapped_points[:, axis] = coordinate_map(points[:, axis]) / length
    mapped_weights = np.empty((len(points), len(terms)))
    for column, term in enumerate(terms):
        mapped_weights[:, column] = columns[term]
    return Functionals(mapped_points, terms, mapped_weights, functionals.sums)
