"""Conservative finite volumes for nonlinear problems in time and one coordinate of space."""
