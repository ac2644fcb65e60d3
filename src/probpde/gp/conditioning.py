"""A Gaussian process conditioned on the values of linear functionals.

Each field has a radial kernel and a constant offset with a flat prior, so that adding a constant to a problem adds it
to the solution and changes nothing else. Let L be the observed functionals, f their values, and H the functionals
to evaluate. With K = L k L', P = L 1 and R = H 1 − H k L' K⁻¹ P,

    mean  H 1 c + H k L' K⁻¹ (f − P c),   c = (P' K⁻¹ P)⁻¹ P' K⁻¹ f
    cov   H k H' − H k L' K⁻¹ L k H' + R (P' K⁻¹ P)⁻¹ R'
"""

from dataclasses import dataclass, field

import numpy as np

from probpde.errors import SolveError
from probpde.gp.devices import CPU, Device
from probpde.gp.gram import build_gram_matrix, build_lower_gram_matrix, compute_gram_diagonal, evaluate_derivatives
from probpde.gp.kernels import AbstractKernel
from probpde.numerics.arrays import Floats, split_into_slices
from probpde.numerics.caching import BoundedCache
from probpde.numerics.functionals import Functionals, Term

# Tried in order, relative to a unit diagonal. The first is about the rounding error of the factorisation itself.
_NUGGETS = (2e-14, 1e-12, 1e-10, 1e-8)
# About twice the machine epsilon.
_RELATIVE_ROUNDING_ERROR = 4e-16
_ROWS_PER_CHUNK = 2048
_CACHED_POINT_SET_COUNT = 3


@dataclass(frozen=True)
class PosteriorMean:
    """A weighted sum of kernel functions, plus a constant for each field. It holds no reference to the Gram matrix.

    Attributes:
        weights: The coefficient of each observed functional's kernel function, with shape (observed,).
        constants: Shape (fields,).
        amplitude: The maximum-likelihood estimate of the kernel variance.
    """

    kernel: AbstractKernel
    observed: Functionals
    weights: Floats
    constants: Floats
    amplitude: float
    device: Device
    _derivative_cache: BoundedCache[bytes, dict[Term, Floats]] = field(
        default_factory=lambda: BoundedCache(_CACHED_POINT_SET_COUNT), init=False, repr=False
    )
    """Derivatives by point set. Verification and Newton's method evaluate the same points repeatedly."""

    def __call__(self, functionals: Functionals) -> Floats:
        """Return the mean of `functionals`, with shape (rows,)."""
        functionals = functionals.drop_unused_terms()
        points = functionals.points
        derivatives = self._derivative_cache.get_or_compute(points.tobytes(), dict)
        missing_terms = tuple(term for term in functionals.terms if term not in derivatives)
        if missing_terms:
            device = self.device.select_for_size(len(points) * len(self.observed.points))
            computed = evaluate_derivatives(self.kernel, points, missing_terms, self.observed, self.weights, device)
            derivatives.update(zip(missing_terms, computed, strict=True))
        kernel_part = np.zeros(len(points))
        for term, weights in zip(functionals.terms, functionals.weights.T, strict=True):
            kernel_part += weights * derivatives[term]
        constant_part = functionals.apply_to_constants(len(self.constants)) @ self.constants
        return functionals.apply_sums(kernel_part) + constant_part

    def estimate_rounding_error(self, functionals: Functionals) -> Floats:
        """Estimate the rounding error in the mean of `functionals`, with shape (rows,).

        With a smooth kernel, the mean is a sum of large terms that nearly cancel.
        """
        squared_weight_norm = compute_gram_diagonal(self.kernel, self.observed) @ self.weights**2
        kernel_magnitudes = np.sqrt(compute_gram_diagonal(self.kernel, functionals) * squared_weight_norm)
        constant_magnitudes = np.abs(functionals.apply_to_constants(len(self.constants))) @ np.abs(self.constants)
        return _RELATIVE_ROUNDING_ERROR * (kernel_magnitudes + constant_magnitudes)


class Conditioner:
    """The part of conditioning that depends on the observed functionals, but not on their values."""

    def __init__(self, kernel: AbstractKernel, observed: Functionals, field_count: int, device: Device = CPU) -> None:
        self.kernel = kernel
        self.observed = observed
        self._field_count = field_count
        self._device = device.select_for_size(len(observed) ** 2)
        self._cholesky_factor, self._row_scales = _factorise_gram_matrix(kernel, observed, self._device)
        self._constant_basis = observed.apply_to_constants(field_count)
        """P in the module's notation, with shape (observed, fields)."""
        self._whitened_basis = self._whiten_host_array(self._constant_basis)
        self._basis_pseudo_inverse = _compute_pseudo_inverse(self._whitened_basis)

    def compute_mean(self, observed_values: Floats) -> PosteriorMean:
        """Condition on `observed_values`, of shape (observed,)."""
        # Whitening amplifies rounding error, so a large offset (millikelvins on 300 K) is subtracted before it.
        offsets = self._basis_pseudo_inverse @ self._whiten_host_array(observed_values)
        whitened = self._whiten_host_array(observed_values - self._constant_basis @ offsets)
        correction = self._basis_pseudo_inverse @ whitened
        whitened -= self._whitened_basis @ correction
        amplitude = float(np.mean(whitened**2))
        weights = self._convert_to_weights(self._device.to_device(whitened))
        return PosteriorMean(self.kernel, self.observed, weights, offsets + correction, amplitude, self._device)

    def compute_weights(self, functionals: Functionals) -> Floats:
        """Return the matrix, of shape (rows, observed), that maps the observed values to the mean of `functionals`."""
        cross_covariance, basis_residual = self._whiten_cross_covariance(functionals)
        constant_part = self._device.to_device(self._basis_pseudo_inverse.T @ basis_residual)
        return self._convert_to_weights(cross_covariance + constant_part)

    def compute_variance(self, functionals: Functionals) -> Floats:
        """Return the posterior variance for a kernel of unit amplitude, with shape (rows,)."""
        variances = np.empty(len(functionals))
        for rows in split_into_slices(len(functionals), _ROWS_PER_CHUNK):
            chunk = functionals[rows]
            explained_factor, constant_factor = self._compute_covariance_factors(chunk)
            explained_variances = self._device.to_host(np.einsum("ij,ij->j", explained_factor, explained_factor))
            kernel_variances = compute_gram_diagonal(self.kernel, chunk) - explained_variances
            variances[rows] = np.maximum(kernel_variances, 0) + (constant_factor**2).sum(axis=0)
        return variances

    def compute_covariance(self, left: Functionals, right: Functionals) -> Floats:
        """Return the posterior covariance for a kernel of unit amplitude, with shape (left rows, right rows)."""
        right_factors = self._compute_covariance_factors(right)
        right_explained, right_constant = right_factors
        covariance = build_gram_matrix(self.kernel, left, right)
        has_same_factors = left is right and len(left) <= _ROWS_PER_CHUNK
        for rows in split_into_slices(len(left), _ROWS_PER_CHUNK):
            left_factors = right_factors if has_same_factors else self._compute_covariance_factors(left[rows])
            left_explained, left_constant = left_factors
            covariance[rows] += left_constant.T @ right_constant - self._device.to_host(
                left_explained.T @ right_explained
            )
        return covariance

    def _whiten_device_array(self, columns: Floats) -> Floats:
        """Multiply by W, where W'W = K⁻¹."""
        scaled = (columns.T * self._row_scales).T
        return self._device.solve_triangular(self._cholesky_factor, scaled, transposed=True)

    def _whiten_host_array(self, columns: Floats) -> Floats:
        return self._device.to_host(self._whiten_device_array(self._device.to_device(columns)))

    def _convert_to_weights(self, whitened: Floats) -> Floats:
        """Return (W' whitened)' on the host, for `whitened` on the device."""
        solved = self._device.solve_triangular(self._cholesky_factor, whitened)
        return self._device.to_host(solved.T * self._row_scales)

    def _whiten_cross_covariance(self, functionals: Functionals) -> tuple[Floats, Floats]:
        """Return W L k H' on the device, with shape (observed, rows), and R' on the host, with shape (fields, rows)."""
        device = self._device
        whitened = self._whiten_device_array(build_gram_matrix(self.kernel, functionals, self.observed, device).T)
        predicted_basis = device.to_host(device.to_device(self._whitened_basis.T) @ whitened)
        return whitened, functionals.apply_to_constants(self._field_count).T - predicted_basis

    def _compute_covariance_factors(self, functionals: Functionals) -> tuple[Floats, Floats]:
        """Return E on the device and C on the host, such that the posterior covariance is H k H' − E'E + C'C."""
        explained_factor, basis_residual = self._whiten_cross_covariance(functionals)
        return explained_factor, np.linalg.qr(self._basis_pseudo_inverse.T, mode="r") @ basis_residual


def _factorise_gram_matrix(kernel: AbstractKernel, observed: Functionals, device: Device) -> tuple[Floats, Floats]:
    """Scale the Gram matrix to a unit diagonal, and factorise it with the smallest nugget that succeeds.

    Returns:
        The upper Cholesky factor, of shape (observed, observed), and the row scales. Both are on the device.
    """
    for nugget in _NUGGETS:
        # The factorisation overwrites the matrix, so the rare retry has to assemble it again.
        matrix = build_lower_gram_matrix(kernel, observed, device)
        variances = np.diagonal(matrix)
        if not np.all(np.isfinite(variances) & (variances > 0)):
            raise SolveError("an equation or condition has only zero coefficients at some point")
        row_scales = 1 / np.sqrt(variances)
        matrix *= row_scales
        matrix *= row_scales[:, None]
        np.fill_diagonal(matrix, 1 + nugget)
        cholesky_factor = device.try_cholesky(matrix)
        if cholesky_factor is not None:
            return cholesky_factor, row_scales
        del matrix, variances
    raise SolveError("the kernel matrix is not positive definite")


def _compute_pseudo_inverse(matrix: Floats) -> Floats:
    """Normalise the columns first, so that a column in small units is not treated as a rank deficiency."""
    norms = np.linalg.norm(matrix, axis=0)
    norms[norms == 0] = 1
    normalised_inverse = np.linalg.pinv(matrix / norms) if len(norms) > 1 else matrix.T / norms
    return normalised_inverse / norms[:, None]
