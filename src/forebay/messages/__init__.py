"""Reads and writes Celery's task messages, with no need for an app or a worker."""
