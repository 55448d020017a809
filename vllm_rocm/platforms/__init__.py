"""Detects the device and chooses each kernel. The only package that knows vendors."""
