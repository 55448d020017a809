"""The kernels of csrc: their builder, their loader, and a wrapper for each."""
