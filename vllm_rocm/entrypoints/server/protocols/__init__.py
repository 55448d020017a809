"""From the body of each route to requests, and from outputs to its reply."""
