"""Low-rank approximation of a linear problem's forcing: a few spatial modes, each times a piecewise polynomial."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from probpde.numerics.arrays import Floats
from probpde.solvers.transient.dae import Dae

_SAMPLES_PER_INTERVAL = 7
_GAUSS_NODES = (1 + np.polynomial.legendre.leggauss(_SAMPLES_PER_INTERVAL)[0]) / 2
_SAMPLES_TO_LEGENDRE = np.linalg.inv(np.polynomial.legendre.legvander(2 * _GAUSS_NODES - 1, _SAMPLES_PER_INTERVAL - 1))
# Row j, column k: the j-th derivative at 0 of the k-th Legendre polynomial on [0, 1].
_LEGENDRE_TO_DERIVATIVES = np.array(
    [
        [(-1) ** (j + k) * math.comb(k + j, j) * math.perm(k, j) for k in range(_SAMPLES_PER_INTERVAL)]
        for j in range(_SAMPLES_PER_INTERVAL)
    ]
)
# Beyond either limit the fit is abandoned, and the problem is integrated by time steps.
_MAX_MODE_COUNT = 24
_MAX_SAMPLE_ENTRIES = 20_000_000
_MAX_SUBDIVISION_DEPTH = 40


@dataclass(frozen=True)
class Forcing:
    modes: Floats
    """Shape (rows, modes). The first is the constant part."""
    edges: Floats
    """Shape (intervals + 1,)."""
    derivatives: Floats
    """Shape (intervals, orders × modes): the modes' amplitudes at the start of each interval, then their derivatives,
    with the whole span as the unit of time."""


def fit_forcing(dae: Dae, edges: Floats, tolerance: float) -> Forcing | None:
    """Return the fit on a subdivision of `edges`, or None if it needs too many modes, as a moving source does."""
    discretisation = dae.discretisation
    key = [dae.forcing_inputs, edges.tobytes(), tolerance]
    constant_part = dae.compute_forcing(_get_reference_time(edges))
    # Tabulated boundary values are the same for all parameter values, so the last fit usually applies.
    if discretisation.last_forcing is None or discretisation.last_forcing[0] != key:
        discretisation.last_forcing = key, fit_amplitudes(dae.sample_forcing, edges, tolerance)
    forcing: Forcing | None = discretisation.last_forcing[1]
    if forcing is None:
        return None
    modes = np.zeros((discretisation.size, forcing.modes.shape[1]))
    modes[dae.forced_rows] = forcing.modes
    modes[:, 0] = constant_part
    return replace(forcing, modes=modes)


def _get_reference_time(edges: Floats) -> float:
    """Return the time whose forcing is taken as the constant part."""
    return float(edges[0] + (edges[1] - edges[0]) * _GAUSS_NODES[0])


def fit_amplitudes(sample: Callable[[Floats], Floats], edges: Floats, tolerance: float) -> Forcing | None:
    """Fit piecewise Legendre series, and compress them by a truncated SVD. `sample` returns shape (times, rows)."""
    reference = sample(np.array([_get_reference_time(edges)]))[0]
    fit = _fit_legendre_coefficients(sample, reference, edges, tolerance)
    if fit is None:
        return None
    fitted_edges, coefficients, row_scales = fit
    fractions = np.diff(fitted_edges) / (edges[-1] - edges[0])
    interval_count = len(fractions)
    weighted = coefficients * np.sqrt(fractions)[:, None, None]
    is_significant = np.abs(weighted).max(axis=(0, 2), initial=0) > 0.01 * tolerance
    order_count = 1 + int(np.flatnonzero(is_significant).max(initial=0))
    triangle = np.linalg.qr(weighted[:, :order_count].reshape(interval_count * order_count, -1), mode="r")
    _, singular_values, directions = np.linalg.svd(triangle, full_matrices=False)
    directions = directions[singular_values > 0.1 * tolerance]
    if len(directions) > _MAX_MODE_COUNT:
        return None

    modes = np.column_stack([reference, (directions * row_scales).T])
    amplitudes = coefficients[:, :order_count] @ directions.T
    time_scales = fractions[:, None, None] ** np.arange(order_count)[:, None]
    derivatives = np.zeros((interval_count, order_count, modes.shape[1]))
    derivatives[:, 0, 0] = 1
    derivatives[..., 1:] = _LEGENDRE_TO_DERIVATIVES[:order_count, :order_count] @ amplitudes / time_scales
    return Forcing(modes, fitted_edges, derivatives.reshape(interval_count, -1))


def _fit_legendre_coefficients(
    sample: Callable[[Floats], Floats], reference: Floats, edges: Floats, tolerance: float
) -> tuple[Floats, Floats, Floats] | None:
    """Halve the intervals between `edges` until a polynomial fits the samples minus `reference` on each.

    Returns:
        The new edges; the coefficients, of shape (intervals, degrees, forced rows); and the scale of each forced row,
        by which they are divided. None if there would be too many samples.
    """
    span = edges[-1] - edges[0]
    starts = edges[:-1]
    widths = np.diff(edges)
    accepted_starts: list[Floats] = []
    accepted_coefficients: list[Floats] = []
    row_scales = None
    for depth in range(1, _MAX_SUBDIVISION_DEPTH + 1):
        interval_count = len(starts) + sum(map(len, accepted_starts))
        if interval_count * _SAMPLES_PER_INTERVAL * len(reference) > _MAX_SAMPLE_ENTRIES:
            return None
        times = starts[:, None] + widths[:, None] * _GAUSS_NODES
        samples = (sample(times.ravel()) - reference).reshape(len(starts), _SAMPLES_PER_INTERVAL, -1)
        coefficients = _SAMPLES_TO_LEGENDRE @ samples
        if row_scales is None:
            mean_magnitudes = np.tensordot(widths / span, np.abs(samples).mean(axis=1), axes=1)
            row_scales = mean_magnitudes + 1e-13 / tolerance * np.abs(reference) + 1e-300
        weights = np.sqrt(widths / span)
        errors = (np.abs(coefficients[:, -2:]) / row_scales).max(axis=(1, 2), initial=0) * weights
        # In a very short interval, the rounding of the time itself looks like a lack of smoothness.
        linear_parts = np.abs(coefficients[:, 1] / row_scales).max(axis=1, initial=0)
        rounding_errors = linear_parts * np.spacing(np.abs(starts) + widths) / widths
        is_split = (errors > 10 * tolerance + 30 * rounding_errors * weights) & (depth < _MAX_SUBDIVISION_DEPTH)
        accepted_starts.append(starts[~is_split])
        accepted_coefficients.append(coefficients[~is_split] / row_scales)
        if not is_split.any():
            break
        starts = np.r_[starts[is_split], (starts + widths / 2)[is_split]]
        widths = np.tile(widths[is_split] / 2, 2)
    assert row_scales is not None
    starts = np.concatenate(accepted_starts)
    order = np.argsort(starts)
    return np.r_[starts[order], edges[-1]], np.concatenate(accepted_coefficients)[order], row_scales
