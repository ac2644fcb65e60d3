"""The sparse engine: RBF-FD stencils on an adaptive cell tree."""
