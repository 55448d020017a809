"""What users call: the offline API, the server, batches, diagnostics and the command line."""
