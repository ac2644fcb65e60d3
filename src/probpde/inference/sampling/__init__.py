"""Samplers of a log density, and their convergence diagnostics."""
