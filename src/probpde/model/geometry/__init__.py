"""Domains, shapes and quadrature on them."""
