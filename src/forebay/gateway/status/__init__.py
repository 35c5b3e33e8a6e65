"""The gateway's status page, API page, probes and metrics."""
