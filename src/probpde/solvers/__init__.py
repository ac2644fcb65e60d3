"""For given parameter values, a Gaussian distribution over the solution, and its verification."""
