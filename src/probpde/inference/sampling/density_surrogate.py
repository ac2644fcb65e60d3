"""A polynomial surrogate of the log density, for when so many measurements make each evaluation expensive.

With that many the posterior is close to Gaussian, so a few hundred evaluations can replace tens of thousands.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from probpde.inference.density.posterior_density import invert_precision
from probpde.inference.optimisation.parameter_modes import ParameterMode
from probpde.inference.sampling.log_density import LogDensity
from probpde.inference.sampling.polynomials import count_monomials, evaluate_monomials
from probpde.numerics.arrays import Floats, Indices

_DEGREES = (2, 4, 6)
_MAX_MONOMIAL_COUNT = 350
# The polynomial is used within the ball that leaves a Gaussian this fraction of its mass outside.
_EXTERIOR_MASS = 1e-5
# Errors of uncertain size put far more mass outside that ball.
_HEAVY_TAIL_RADIUS_FACTOR = 3.0
# In log density, at the worst point, weighted by the square root of the density over its maximum. It moves an estimate
# by less than this fraction of its sd.
_MAX_WEIGHTED_ERROR = 0.02
_MAX_UNWEIGHTED_ERROR = 25 * _MAX_WEIGHTED_ERROR


class SmoothTerms(NamedTuple):
    """A log density with heavy tails, as a cheap function of a few terms that polynomials can approximate."""

    evaluate: Callable[[Floats], Floats]
    """From states to terms, of shape (batch, terms)."""
    combine: Callable[[Floats], Floats]
    heavy_tailed_indices: Indices


def fit_density_surrogate(log_density: LogDensity, mode: ParameterMode, parts: SmoothTerms | None = None) -> LogDensity:
    """Return a polynomial surrogate near `mode`, or `log_density` itself if held-out points confirm none."""
    dimension = len(mode.state)
    generator = np.random.default_rng(0)
    covariance_factor = np.linalg.cholesky(invert_precision(mode.precision))
    radius = np.sqrt(special.chdtri(dimension, _EXTERIOR_MASS))
    if parts:
        covariance_factor[parts.heavy_tailed_indices] *= _HEAVY_TAIL_RADIUS_FACTOR
    evaluate_terms, combine_terms = (parts.evaluate, parts.combine) if parts else (log_density, np.asarray)
    ball_points = np.empty((0, dimension))
    term_batches = []
    for degree in _DEGREES:
        monomial_count = count_monomials(dimension, degree)
        if monomial_count > _MAX_MONOMIAL_COUNT:
            break
        training_count = 2 * monomial_count + 10
        validation_count = 40 + monomial_count // 2
        new_points = generator.standard_normal((training_count + validation_count - len(ball_points), dimension))
        radii = generator.random((len(new_points), 1)) ** 0.4
        new_points *= radii / np.linalg.norm(new_points, axis=1, keepdims=True)
        ball_points = np.vstack([ball_points, new_points])
        term_batches.append(evaluate_terms(mode.state + radius * new_points @ covariance_factor.T))
        terms = np.concatenate(term_batches)
        if not np.isfinite(terms).all():
            break
        design_matrix = evaluate_monomials(ball_points.T, degree)
        coefficients = np.linalg.lstsq(design_matrix[:training_count], terms[:training_count])[0]
        log_densities = combine_terms(terms)
        errors = np.abs(combine_terms(design_matrix @ coefficients) - log_densities)
        weights = np.exp((log_densities - log_densities.max()) / 2)
        if np.max(errors * weights) <= _MAX_WEIGHTED_ERROR and errors.max() <= _MAX_UNWEIGHTED_ERROR:
            whitening = np.linalg.inv(covariance_factor).T / radius
            return _build_surrogate(log_density, combine_terms, mode.state, whitening, degree, coefficients)
    return log_density


def _build_surrogate(
    log_density: LogDensity,
    combine_terms: Callable[[Floats], Floats],
    centre: Floats,
    whitening: Floats,
    degree: int,
    coefficients: Floats,
) -> LogDensity:
    """Use the polynomials where `(z - centre) @ whitening` is in the unit ball, and `log_density` elsewhere."""

    def evaluate_surrogate(z: Floats) -> Floats:
        points = (z - centre) @ whitening
        log_densities = combine_terms(evaluate_monomials(points.T, degree) @ coefficients)
        is_outside = ~((points**2).sum(axis=1) <= 1)
        if is_outside.any():
            log_densities[is_outside] = log_density(z[is_outside])
        return log_densities

    return evaluate_surrogate
