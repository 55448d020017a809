"""Model families, their configs and their checkpoints."""
