"""The Galerkin engine: a Gaussian process conditioned on weak functionals, with high-order simplicial elements."""
