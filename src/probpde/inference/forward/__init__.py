"""The map from parameters to predicted measurements, and its derivatives."""
