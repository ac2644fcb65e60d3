"""The error that noisy lookup tables cause in the outputs, as plain arrays that inference computes at a mode."""

from dataclasses import dataclass, replace

from probpde.numerics.arrays import Floats, Indices


@dataclass(frozen=True)
class TableError:
    """Gaussian, with the covariance factor·factorᵀ + diag(remainder) over the measurements and solved predictions."""

    factor: Floats
    """Shape (outputs, rank)."""
    remainder: Floats
    """Shape (outputs,)."""
    mean: Floats
    """Shape (outputs,). It removes the bias that noise in the tables gives a regression on them."""

    def select_outputs(self, indices: Indices) -> TableError:
        return replace(self, factor=self.factor[indices], remainder=self.remainder[indices], mean=self.mean[indices])
