"""Jobs, worker pools and their scheduler, independent of inference."""
