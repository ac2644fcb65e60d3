"""The error model that is selected from the residuals of the linearised model, with no solve."""
