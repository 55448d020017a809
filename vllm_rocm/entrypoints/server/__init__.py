"""The HTTP server. `service` and `protocols` need no web package, so batches use them too."""
