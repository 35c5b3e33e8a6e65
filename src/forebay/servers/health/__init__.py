"""Decides whether a server is healthy, and whether a failure was the fault of the server or of the request."""
