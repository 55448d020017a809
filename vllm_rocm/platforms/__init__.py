"""Detects and describes the device. The only package that knows vendors."""
