"""Diagnostics of a fit: residual tests, identifiability and prior conflicts. They produce warnings."""
