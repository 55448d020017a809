"""OpenAI's API, over HTTP and from batch files. Only `app` and `serving` need the web packages."""
