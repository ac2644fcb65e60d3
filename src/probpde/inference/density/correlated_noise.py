"""Square whitening maps for white noise plus drift plus group effects, in time linear in the number of rows.

Each map acts on the last axis of an array. The white noise has unit variance.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import lapack

from probpde.model.observations.error_structure import Drift, GroupEffect
from probpde.numerics.arrays import Floats, Indices


class DriftWhitening:
    """Whitens white noise plus `drift`.

    Differencing by the drift's coefficients leaves a tridiagonal covariance, which is factorised as L·diag(pivots)·Lᵀ.
    """

    def __init__(self, drift: Drift) -> None:
        self._scales = drift.scales
        self._coefficients = drift.coefficients[1:]
        white_variances = drift.scales**-2.0
        off_diagonal = -self._coefficients * white_variances[:-1]
        diagonal = white_variances + drift.innovation_variances
        diagonal[1:] -= self._coefficients * off_diagonal
        pivots, self._multipliers, _ = lapack.dpttrf(diagonal, off_diagonal)
        self._pivot_roots: Floats = np.sqrt(pivots)
        self.log_determinant = 2 * float(np.log(self._pivot_roots * drift.scales).sum())

    def whiten(self, noise: Floats) -> Floats:
        differences = _multiply_bidiagonal(-self._coefficients, noise / self._scales)
        return _solve_bidiagonal(self._multipliers, differences) / self._pivot_roots

    def apply_transpose(self, whitened: Floats) -> Floats:
        solution = _solve_bidiagonal(self._multipliers, whitened / self._pivot_roots, is_transposed=True)
        solution[..., :-1] -= self._coefficients * solution[..., 1:]
        return solution / self._scales

    def apply_inverse(self, whitened: Floats) -> Floats:
        differences = _multiply_bidiagonal(self._multipliers, whitened * self._pivot_roots)
        return _solve_bidiagonal(-self._coefficients, differences) * self._scales

    def compute_precision_diagonal(self) -> Floats:
        precisions: Floats = self._pivot_roots**-2.0
        # Takahashi's recursion gives the diagonal of the tridiagonal matrix's inverse.
        inverse_diagonal = _solve_bidiagonal(-(self._multipliers**2), precisions.copy(), is_transposed=True)
        precisions[:-1] += (self._multipliers + self._coefficients) ** 2 * inverse_diagonal[1:]
        return precisions / self._scales**2


def _multiply_bidiagonal(subdiagonal: Floats, vectors: Floats) -> Floats:
    """Apply the unit lower bidiagonal matrix, in place."""
    vectors[..., 1:] += subdiagonal * vectors[..., :-1]
    return vectors


def _solve_bidiagonal(subdiagonal: Floats, vectors: Floats, *, is_transposed: bool = False) -> Floats:
    """Solve with the unit lower bidiagonal matrix, or its transpose. `vectors` may be overwritten."""
    if not vectors.size:
        return vectors
    band = np.zeros((2, vectors.shape[-1]), order="F")
    band[1, :-1] = subdiagonal
    columns = vectors.reshape(-1, vectors.shape[-1]).T
    solution, _ = lapack.dtbtrs(band, columns, uplo="L", trans="T" if is_transposed else "N", diag="U", overwrite_b=1)
    return np.asarray(solution).T.reshape(vectors.shape)


class _EffectWhitening:
    """The symmetric map that whitens white noise plus one `GroupEffect`."""

    def __init__(self, starts: Indices, pattern: Floats) -> None:
        self._starts = starts
        self._pattern = pattern
        self._row_counts = np.diff(starts, append=len(pattern))
        self._sds: Floats = np.sqrt(1 + np.add.reduceat(pattern**2, starts))
        self.log_determinant = 2 * float(np.log(self._sds).sum())

    @property
    def precision_factor(self) -> Floats:
        """Within each group, the precision is the identity minus the outer product of this vector."""
        return self._pattern / np.repeat(self._sds, self._row_counts)

    def whiten(self, noise: Floats) -> Floats:
        return self._add_projection(noise, -1 / (self._sds * (1 + self._sds)))

    def apply_inverse(self, whitened: Floats) -> Floats:
        return self._add_projection(whitened, 1 / (1 + self._sds))

    def _add_projection(self, vectors: Floats, factors: Floats) -> Floats:
        weights = factors * np.add.reduceat(vectors * self._pattern, self._starts, axis=-1)
        return vectors + np.repeat(weights, self._row_counts, axis=-1) * self._pattern


class CorrelatedWhitening:
    """Whitens white noise plus `drift` plus `effects`. The groups of each effect are unions of all earlier ones."""

    def __init__(self, drift: Drift | None, effects: Sequence[GroupEffect]) -> None:
        self._drift = DriftWhitening(drift) if drift else None
        self._effects: list[_EffectWhitening] = []
        for effect in effects:
            self._effects.append(_EffectWhitening(effect.starts, self.whiten(effect.pattern)))
        self.log_determinant = sum(effect.log_determinant for effect in self._effects)
        if self._drift:
            self.log_determinant += self._drift.log_determinant

    def whiten(self, noise: Floats) -> Floats:
        whitened = self._drift.whiten(noise) if self._drift else noise
        for effect in self._effects:
            whitened = effect.whiten(whitened)
        return whitened

    def apply_transpose(self, whitened: Floats) -> Floats:
        return self._apply_partial_transpose(whitened, len(self._effects))

    def apply_inverse(self, whitened: Floats) -> Floats:
        for effect in reversed(self._effects):
            whitened = effect.apply_inverse(whitened)
        return self._drift.apply_inverse(whitened) if self._drift else whitened

    def compute_precision_diagonal(self) -> Floats | float:
        """Return the diagonal of the inverse covariance."""
        precisions: Floats | float = self._drift.compute_precision_diagonal() if self._drift else 1.0
        for index, effect in enumerate(self._effects):
            precisions = precisions - self._apply_partial_transpose(effect.precision_factor, index) ** 2
        return precisions

    def _apply_partial_transpose(self, whitened: Floats, effect_count: int) -> Floats:
        for effect in reversed(self._effects[:effect_count]):
            whitened = effect.whiten(whitened)
        return self._drift.apply_transpose(whitened) if self._drift else whitened
