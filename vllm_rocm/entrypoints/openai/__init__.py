"""vLLM's module for starting the server."""
