"""Mixtures of Student t distributions, as proposals for the samplers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from probpde.inference.sampling.log_density import LOG_ZERO
from probpde.inference.sampling.shear import ShearTransform, fit_shear_transform
from probpde.numerics.arrays import Floats

_MAX_FITTED_STATE_COUNT = 4000
_MAX_COMPONENT_COUNT = 32
_EM_ITERATION_COUNT = 10
_IDENTITY_TRANSFORM = ShearTransform()


@dataclass(frozen=True)
class Mixture:
    weights: Floats
    """Shape (components,), with a sum of 1."""
    centres: Floats
    """Shape (components, dimension)."""
    cholesky_factors: Floats
    """The lower factors of the scale matrices, with shape (components, dimension, dimension)."""
    transforms: tuple[ShearTransform, ...]
    """Each component is a Student t distribution in the coordinates that its transform straightens."""

    @classmethod
    def from_covariances(cls, weights: Sequence[float] | Floats, centres: Floats, covariances: Floats) -> Mixture:
        """The `weights` need not be normalised, and the `covariances` become the scale matrices."""
        jitter = 1 + 1e-12 * np.eye(centres.shape[1])
        return cls(
            np.divide(weights, np.sum(weights)),
            centres,
            np.linalg.cholesky(covariances * jitter),
            (_IDENTITY_TRANSFORM,) * len(centres),
        )

    @property
    def dimension(self) -> int:
        return int(self.centres.shape[1])

    @property
    def degrees_of_freedom(self) -> float:
        """The tails are heavy enough to be safe, but not so heavy that in many dimensions most draws are wasted."""
        return 4.0 + self.dimension

    def with_scale_factor(self, factor: float) -> Mixture:
        return replace(self, cholesky_factors=self.cholesky_factors * factor)

    def mix_with(self, other: Mixture, other_weight: float) -> Mixture:
        return Mixture(
            np.r_[(1 - other_weight) * self.weights, other_weight * other.weights],
            np.vstack([self.centres, other.centres]),
            np.vstack([self.cholesky_factors, other.cholesky_factors]),
            self.transforms + other.transforms,
        )

    def mix_with_prior(self, prior_weight: float) -> Mixture:
        prior = Mixture.from_covariances([1.0], np.zeros((1, self.dimension)), np.eye(self.dimension)[None])
        return self.mix_with(prior, prior_weight)

    def draw_states(self, count: int, generator: np.random.Generator) -> Floats:
        """Return independent draws, with shape (count, dimension)."""
        components = generator.choice(len(self.weights), count, p=self.weights)
        states = generator.standard_normal((count, self.dimension))
        states /= np.sqrt(generator.chisquare(self.degrees_of_freedom, (count, 1)) / self.degrees_of_freedom)
        for index, transform in enumerate(self.transforms):
            rows = components == index
            states[rows] = transform.to_curved(self.centres[index] + states[rows] @ self.cholesky_factors[index].T)
        return states

    def perturb_states(self, states: Floats, generator: np.random.Generator) -> Floats:
        """Return `states` after a symmetric random-walk step of random size.

        Each step has the shape of a component that is chosen independently of the state.
        """
        components = generator.choice(len(self.weights), len(states), p=self.weights)
        step_sizes = 2.4 / np.sqrt(self.dimension) * np.exp(generator.uniform(-2, 0.3, (len(states), 1)))
        steps = step_sizes * generator.standard_normal(states.shape)
        perturbed = np.empty_like(steps)
        for index in np.unique(components):
            rows = components == index
            transform = self.transforms[index]
            straight_states = transform.to_straight(states[rows]) + steps[rows] @ self.cholesky_factors[index].T
            perturbed[rows] = transform.to_curved(straight_states)
        return perturbed

    def compute_log_density(self, states: Floats) -> Floats:
        """Return the normalised log density at each row of `states`."""
        log_densities = self._compute_component_log_densities(states)
        largest = np.maximum(log_densities.max(axis=0), LOG_ZERO)
        with np.errstate(divide="ignore"):
            return largest + np.log(np.exp(log_densities - largest).sum(axis=0))

    def compute_responsibilities(self, states: Floats) -> Floats:
        """Return the probability of each component given each state, with shape (components, states)."""
        return special.softmax(self._compute_component_log_densities(states), axis=0)

    def _compute_component_log_densities(self, states: Floats) -> Floats:
        """Return the log of each component's weight times its density, with shape (components, states)."""
        dimension = self.dimension
        degrees = self.degrees_of_freedom
        # NumPy is several times faster along the draws than across a few coordinates, so the states are transposed.
        distinct_transforms = {id(transform): transform for transform in self.transforms}
        straight_states = {
            key: np.ascontiguousarray(transform.to_straight(states).T) for key, transform in distinct_transforms.items()
        }
        squared_distances = np.empty((len(self.weights), len(states)))
        for index, whitening in enumerate(np.linalg.inv(self.cholesky_factors)):
            whitened = whitening @ (straight_states[id(self.transforms[index])] - self.centres[index][:, None])
            squared_distances[index] = np.einsum("ij,ij->j", whitened, whitened)
        log_constant = math.lgamma((degrees + dimension) / 2) - math.lgamma(degrees / 2)
        log_constant -= dimension / 2 * math.log(degrees * math.pi)
        log_determinants = np.log(np.diagonal(self.cholesky_factors, axis1=1, axis2=2)).sum(axis=1)
        log_scales = np.log(self.weights) - log_determinants + log_constant
        return log_scales[:, None] - (degrees + dimension) / 2 * np.log1p(squared_distances / degrees)


def fit_defensive_mixture(states: Floats, ess: float, fallback: Mixture, fallback_weight: float) -> Mixture:
    """Return `fit_mixture(states, ess)`, mixed with a wider copy of itself and with `fallback` to cover the tails."""
    fitted = fit_mixture(states, ess)
    return fitted.mix_with(fitted.with_scale_factor(2.5), 0.1).mix_with(fallback, fallback_weight)


def fit_mixture(states: Floats, ess: float) -> Mixture:
    """Fit a mixture, and split its components for as long as Akaike's criterion improves.

    Args:
        states: Equally weighted draws, with shape (draws, dimension).
        ess: The number of independent draws that they are worth.
    """
    dimension = states.shape[1]
    states = states[:: 1 + len(states) // max(_MAX_FITTED_STATE_COUNT, 10 * dimension**2)]
    ess = min(ess, len(states))
    transform = fit_shear_transform(states, ess)
    states = transform.to_straight(states)
    parameters_per_component = (dimension + 1) * (dimension + 2) / 2

    def compute_score(mixture: Mixture) -> float:
        log_likelihood = ess * mixture.compute_log_density(states).mean()
        return float(log_likelihood - parameters_per_component * len(mixture.weights))

    best = _run_expectation_maximisation(states, np.ones((1, len(states))), ess)
    best_score = compute_score(best)
    while len(best.weights) < min(_MAX_COMPONENT_COUNT, ess / (4 * parameters_per_component)):
        candidate = _run_expectation_maximisation(states, _split_responsibilities(best, states), ess)
        score = compute_score(candidate)
        if score <= best_score or len(candidate.weights) <= len(best.weights):
            break
        best = candidate
        best_score = score
    return replace(best, transforms=(transform,) * len(best.weights))


def _split_responsibilities(mixture: Mixture, states: Floats) -> Floats:
    """Halve each component across its principal axis. The result has shape (2 * components, states)."""
    responsibilities = mixture.compute_responsibilities(states)
    axes = [np.linalg.svd(factor)[0][:, 0] for factor in mixture.cholesky_factors]
    is_positive = np.array([(states - centre) @ axis > 0 for centre, axis in zip(mixture.centres, axes, strict=True)])
    return np.vstack([responsibilities * is_positive, responsibilities * ~is_positive])


def _run_expectation_maximisation(states: Floats, responsibilities: Floats, ess: float) -> Mixture:
    """Start from `responsibilities`, of shape (components, states). Components with too few draws are dropped."""
    count, dimension = states.shape
    states = np.asfortranarray(states)
    identity = np.eye(dimension)
    for _ in range(1 if len(responsibilities) == 1 else _EM_ITERATION_COUNT):
        totals = responsibilities.sum(axis=1)
        determines_covariance = totals * ess / count > 2 * dimension + 2
        is_retained = determines_covariance | (totals == totals.max())
        responsibilities = responsibilities[is_retained]
        totals = totals[is_retained]
        centres = responsibilities @ states / totals[:, None]
        pairs = zip(responsibilities, centres, strict=True)
        scatters = np.array([(states - centre).T * weights @ (states - centre) for weights, centre in pairs])
        # A little of the pooled covariance keeps a component from collapsing onto repeated draws.
        pooled = scatters.sum(axis=0) / count * (1 + 1e-9 * identity) + 1e-28 * identity
        mixture = Mixture.from_covariances(totals, centres, (scatters + 0.1 * pooled) / totals[:, None, None])
        responsibilities = mixture.compute_responsibilities(states)
    return mixture
