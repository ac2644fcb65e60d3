"""Simulation-based calibration of credible intervals."""
