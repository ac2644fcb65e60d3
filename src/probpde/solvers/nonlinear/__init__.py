"""Steady nonlinear problems: the search for their solutions, and continuation of each on a solver's nodes."""
