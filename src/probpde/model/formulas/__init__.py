"""Parsing, symbolic differentiation and evaluation of formulas."""
