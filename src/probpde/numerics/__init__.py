"""Array utilities, linear functionals and memory estimates."""
