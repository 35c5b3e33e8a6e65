"""Calls to inference servers: HTTP, discovery, retries, the canary and the breaker."""
