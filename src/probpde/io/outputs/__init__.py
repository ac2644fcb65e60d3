"""Output directories and the files in them."""
