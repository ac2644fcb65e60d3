"""Radial kernels of unit length scale and unit variance.

Every derivative of a radial kernel φ(r) is a sum of monomials times members of one family,

    F_n(r) = ((1/r) d/dr)ⁿ φ(r),

so that family is all a kernel has to supply.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from probpde.numerics.arrays import Floats

# For a kernel of finite smoothness, F_n of high order is infinite at r = 0, where its monomial vanishes faster.
# Clamping r to this value keeps the product at zero, and changes the finite F_n by less than the rounding error.
_MIN_DISTANCE = 1e-11
# Clamping the exponent keeps products of entries for distant points out of the subnormal range, which is slow.
_MAX_DECAY_EXPONENT = 150.0


class AbstractKernel(ABC):
    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def smoothness(self) -> float:
        """Sample paths have derivatives of every order below this value."""

    @abstractmethod
    def evaluate_family(self, squared_distance: Floats, max_order: int) -> list[Floats]:
        """Return F_0 to F_max_order, each with the shape of `squared_distance`."""


@dataclass(frozen=True)
class SquaredExponential(AbstractKernel):
    """φ(r) = exp(−r²/2). The most accurate kernel for analytic solutions, and overconfident for all others."""

    @property
    def name(self) -> str:
        return "squared-exponential"

    @property
    def smoothness(self) -> float:
        return math.inf

    def evaluate_family(self, squared_distance: Floats, max_order: int) -> list[Floats]:
        even = np.exp(np.maximum(-0.5 * squared_distance, -_MAX_DECAY_EXPONENT))
        odd = -even
        return [odd if n % 2 else even for n in range(max_order + 1)]


@dataclass(frozen=True)
class Matern(AbstractKernel):
    """φ(r) ∝ z^ν K_ν(z) with z = √(2ν) r and ν = degree + 1/2.

    With g_μ = z^μ K_μ(z), the family is F_n ∝ (−2ν)ⁿ g_(ν−n), and g_(μ+1) = 2μ g_μ + z² g_(μ−1).
    """

    degree: int

    @property
    def name(self) -> str:
        return f"matern{2 * self.degree + 1}2"

    @property
    def smoothness(self) -> float:
        return self.degree + 0.5

    def evaluate_family(self, squared_distance: Floats, max_order: int) -> list[Floats]:
        twice_nu = 2 * self.degree + 1
        z_squared = np.maximum(squared_distance, _MIN_DISTANCE**2) * twice_nu
        z = np.sqrt(z_squared)
        g = {0: np.exp(-np.minimum(z, _MAX_DECAY_EXPONENT))}  # g[k] is g_(k + 1/2)
        g[-1] = g[0] / z
        for k in range(self.degree):
            g[k + 1] = (2 * k + 1) * g[k] + z_squared * g[k - 1]
        for k in range(-1, self.degree - max_order, -1):
            g[k - 1] = (g[k + 1] - (2 * k + 1) * g[k]) / z_squared
        value_at_zero = math.prod(range(1, 2 * self.degree, 2))
        return [g[self.degree - n] * ((-twice_nu) ** n / value_at_zero) for n in range(max_order + 1)]


@dataclass(frozen=True)
class Polyharmonic(AbstractKernel):
    """φ(r) = ±r^power for an odd power: the limit of a Matérn kernel as its length scale grows, so it has none.

    It is conditionally positive definite: a covariance only for functionals that annihilate the polynomials up to
    degree (power − 1)/2.
    """

    power: int

    @property
    def name(self) -> str:
        return f"polyharmonic{self.power}"

    @property
    def smoothness(self) -> float:
        return self.power / 2

    def evaluate_family(self, squared_distance: Floats, max_order: int) -> list[Floats]:
        squared = np.maximum(squared_distance, _MIN_DISTANCE**2)
        half_power = self.power // 2
        signed_distance = np.sqrt(squared) * (-1) ** (half_power + 1)
        members = [math.prod([squared] * half_power, start=signed_distance)]
        for n in range(max_order):
            members.append(members[-1] / squared * (self.power - 2 * n))
        return members
