"""Inference when some of the unknowns are functions."""
