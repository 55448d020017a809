"""The engines that take prompts and return text, under vLLM's import paths."""
