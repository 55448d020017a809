"""Plain torch: the oracle of every other kernel, and the CPU path."""
