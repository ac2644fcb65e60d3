"""Plots, terminal tables and the HTML page."""
