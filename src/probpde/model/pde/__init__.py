"""Equations, boundary and initial conditions, interfaces and sources."""
