"""Speculation on the device: proposers, and the one verifier."""
