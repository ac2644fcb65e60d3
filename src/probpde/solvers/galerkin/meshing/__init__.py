"""Meshes that conform to the boundary, the interfaces and the boundary conditions of a PDE system."""
