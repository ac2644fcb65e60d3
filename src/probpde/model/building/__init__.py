"""Construction and validation of a problem from its specification."""
