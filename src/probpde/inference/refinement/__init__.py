"""Refinement of the solvers until their error is small compared with the noise."""
