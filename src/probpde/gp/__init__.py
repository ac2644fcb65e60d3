"""Gaussian processes: kernels, Gram matrices and conditioning, independent of any PDE."""
