"""The dense engine: one Gaussian process conditioned on all collocation rows."""
