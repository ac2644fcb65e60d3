"""Bayesian experimental design: selection of sensor locations."""
