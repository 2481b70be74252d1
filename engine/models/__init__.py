"""What answers a request: a function, a server or a local embedder."""
