"""Bayesian inference of parameters and unknown functions, with the solver's error in the likelihood."""
