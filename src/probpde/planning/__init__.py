"""Simulation-based calibration and experimental design."""
