"""The public objects. `probpde/__init__.py` lists them."""
