"""The loop that refines the solvers, samples, and checks the solvers again where the draws fell."""
