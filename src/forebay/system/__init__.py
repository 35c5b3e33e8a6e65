"""Helpers for the operating system: resource limits, child processes, event loops and optional packages."""
