"""Prior distributions, each defined by a transform from a standard normal variable to the parameter.

Inference then works in an unbounded space in which every prior is N(0, 1). The arguments are numbers, except
that `ConditionalPrior` passes arrays, so every method works elementwise.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass
from typing import ClassVar

import numpy as np
from scipy import special

from probpde.errors import InputError, suggest_name
from probpde.numerics.arrays import Floats

# These limits keep exponentials and normal tail probabilities within the range of a double.
_MAX_LOG_ARGUMENT = 300
_MAX_EXPONENT = 700
_MAX_Z = 37.0


@dataclass(frozen=True)
class AbstractPrior(ABC):
    requirement: ClassVar[str]
    """The condition that `is_valid` tests, for the error message."""

    def __post_init__(self) -> None:
        is_valid = self.is_valid()
        if not (np.ndim(is_valid) or is_valid):
            raise InputError(f"{self} is not a distribution: it needs {self.requirement}")

    def __str__(self) -> str:
        arguments = ", ".join(f"{argument:.6g}" for argument in astuple(self))
        return f"{type(self).__name__}({arguments})"

    @abstractmethod
    def is_valid(self) -> bool: ...

    @abstractmethod
    def from_normal(self, z: Floats) -> Floats:
        """Return the quantile of this prior at the probability Φ(`z`), elementwise."""

    @property
    def support(self) -> tuple[float, float]:
        return 0.0, math.inf


@dataclass(frozen=True)
class Normal(AbstractPrior):
    mean: float
    sd: float
    requirement = "sd > 0"

    def is_valid(self) -> bool:
        return self.sd > 0

    def from_normal(self, z: Floats) -> Floats:
        return self.mean + self.sd * z

    @property
    def support(self) -> tuple[float, float]:
        return -math.inf, math.inf


@dataclass(frozen=True)
class LogNormal(AbstractPrior):
    mean_of_log: float
    sd_of_log: float
    requirement = f"sd_of_log > 0, and both arguments on the log scale (below {_MAX_LOG_ARGUMENT} in size)"

    def is_valid(self) -> bool:
        if np.ndim(self.sd_of_log):
            # The limits catch a number that is not on the log scale. The tail of a parent's prior may exceed them.
            return self.sd_of_log > 0
        return 0 < self.sd_of_log < _MAX_LOG_ARGUMENT and abs(self.mean_of_log) < _MAX_LOG_ARGUMENT

    def from_normal(self, z: Floats) -> Floats:
        return np.exp(np.clip(self.mean_of_log + self.sd_of_log * z, -_MAX_EXPONENT, _MAX_EXPONENT))


@dataclass(frozen=True)
class Uniform(AbstractPrior):
    a: float
    b: float
    requirement = "a < b"

    def is_valid(self) -> bool:
        return self.a < self.b

    def from_normal(self, z: Floats) -> Floats:
        return _transform_to_uniform(self.a, self.b, z)

    @property
    def support(self) -> tuple[float, float]:
        return self.a, self.b


@dataclass(frozen=True)
class LogUniform(Uniform):
    requirement = "0 < a < b"

    def is_valid(self) -> bool:
        return (self.a > 0) & (self.a < self.b)

    def from_normal(self, z: Floats) -> Floats:
        log_values = _transform_to_uniform(np.log(self.a), np.log(self.b), z)
        return np.clip(np.exp(log_values), self.a, self.b)


@dataclass(frozen=True)
class TruncatedNormal(AbstractPrior):
    mean: float
    sd: float
    a: float
    b: float
    requirement = "sd > 0 and a < b"

    def is_valid(self) -> bool:
        return (self.sd > 0) & (self.a < self.b)

    def from_normal(self, z: Floats) -> Floats:
        # Log probabilities are precise only in the lower tail, so a range above the mean is mirrored.
        sign = np.where(self.a + self.b > 2 * self.mean, -1.0, 1.0)
        standard_limits = [sign * (limit - self.mean) / self.sd for limit in (self.a, self.b)]
        log_cdf_lower = special.log_ndtr(np.minimum(*standard_limits))
        log_cdf_upper = special.log_ndtr(np.maximum(*standard_limits))
        log_probability = np.logaddexp(
            log_cdf_lower + special.log_ndtr(-sign * z), log_cdf_upper + special.log_ndtr(sign * z)
        )
        standard = special.ndtri_exp(np.minimum(log_probability, -1e-300))
        return np.asarray(np.clip(self.mean + sign * self.sd * standard, self.a, self.b))

    @property
    def support(self) -> tuple[float, float]:
        return self.a, self.b


@dataclass(frozen=True)
class HalfNormal(AbstractPrior):
    scale: float
    requirement = "scale > 0"

    def is_valid(self) -> bool:
        return self.scale > 0

    def from_normal(self, z: Floats) -> Floats:
        lower_quantiles = math.sqrt(2) * special.erfinv(special.ndtr(z))
        upper_quantiles = -special.ndtri_exp(special.log_ndtr(-z) - math.log(2))
        return self.scale * np.where(z < 0, lower_quantiles, upper_quantiles)


@dataclass(frozen=True)
class HalfCauchy(HalfNormal):
    def from_normal(self, z: Floats) -> Floats:
        lower_quantiles = np.tan(math.pi / 2 * _compute_tail_probability(z))
        return self.scale * np.where(z < 0, lower_quantiles, 1 / lower_quantiles)


@dataclass(frozen=True)
class Gamma(AbstractPrior):
    shape: float
    rate: float
    requirement = "shape > 0 and rate > 0"

    def is_valid(self) -> bool:
        return (self.shape > 0) & (self.rate > 0)

    def from_normal(self, z: Floats) -> Floats:
        tail_probability = _compute_tail_probability(z)
        lower_quantiles = special.gammaincinv(self.shape, tail_probability)
        upper_quantiles = special.gammainccinv(self.shape, tail_probability)
        return np.where(z < 0, lower_quantiles, upper_quantiles) / self.rate


@dataclass(frozen=True)
class Beta(AbstractPrior):
    a: float
    b: float
    requirement = "a > 0 and b > 0"

    def is_valid(self) -> bool:
        return (self.a > 0) & (self.b > 0)

    def from_normal(self, z: Floats) -> Floats:
        tail_probability = _compute_tail_probability(z)
        lower_quantiles = special.betaincinv(self.a, self.b, tail_probability)
        upper_quantiles = special.betainccinv(self.a, self.b, tail_probability)
        return np.where(z < 0, lower_quantiles, upper_quantiles)

    @property
    def support(self) -> tuple[float, float]:
        return 0.0, 1.0


_FAMILIES: dict[str, type[AbstractPrior]] = {
    family.__name__: family
    for family in (Normal, LogNormal, Uniform, LogUniform, TruncatedNormal, HalfNormal, HalfCauchy, Gamma, Beta)
}


def find_family(name: str) -> type[AbstractPrior]:
    if name not in _FAMILIES:
        raise InputError(f"unknown prior '{name}'; {suggest_name(name, [*_FAMILIES, 'GaussianField'])}")
    return _FAMILIES[name]


def _compute_tail_probability(z: Floats) -> Floats:
    """Return Φ(−|z|), which keeps its relative precision where 1 − Φ(z) would not."""
    return np.asarray(special.ndtr(-np.minimum(np.abs(z), _MAX_Z)))


def _transform_to_uniform(lower: float, upper: float, z: Floats) -> Floats:
    distances_from_limit = (upper - lower) * _compute_tail_probability(z)
    return np.where(z < 0, lower + distances_from_limit, upper - distances_from_limit)
