"""The sharded building blocks of every model."""
