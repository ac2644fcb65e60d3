"""Measurements, predictions and their noise models."""
