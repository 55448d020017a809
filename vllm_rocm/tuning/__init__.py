"""Checks and times the kernels on the user's own card, and remembers the verdicts."""
