"""What operations are built from."""
