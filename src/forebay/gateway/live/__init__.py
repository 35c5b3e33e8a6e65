"""Live requests, which the gateway sends straight to a server under a permit from the queue."""
