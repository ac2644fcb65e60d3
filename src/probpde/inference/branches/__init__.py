"""Inference where the equations have several solutions."""
