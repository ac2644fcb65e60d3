"""The effect of noise in `[tables]` on the outputs."""
