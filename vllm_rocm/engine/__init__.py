"""The engines with text on both sides, under vLLM's import paths, and what they are made of."""
