"""Prior distributions of parameters and of unknown functions."""
