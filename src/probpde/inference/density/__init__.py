"""The likelihood, the posterior density and its Laplace approximation."""
