"""Sparse direct and iterative linear solvers, independent of any PDE."""
