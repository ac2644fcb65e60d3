"""Nodes and collocation rows, shared by all engines."""
