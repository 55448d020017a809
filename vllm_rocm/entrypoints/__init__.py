"""What users call: LLM, LLMEngine and the command line."""
