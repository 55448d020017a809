"""Which blocks of the KV cache each sequence holds."""
