"""Time integration by the method of lines."""
