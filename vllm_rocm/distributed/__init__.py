"""The ranks that share one model."""
