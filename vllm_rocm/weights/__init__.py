"""A model's files, and how their tensors reach the layers."""
