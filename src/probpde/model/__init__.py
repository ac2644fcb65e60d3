"""What the user means: formulas, domains, priors and measurements. Nothing here opens a file."""
