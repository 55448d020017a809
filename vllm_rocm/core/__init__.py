"""The host's half of a step: scheduler, sequences and KV blocks. Integers only."""
