"""The search for posterior modes."""
