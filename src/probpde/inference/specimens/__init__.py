"""Fits of many specimens, at a cost that is linear in their number."""
