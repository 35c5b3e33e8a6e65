"""A backlog under faults, on Forebay and on hardened plain Celery, judged by what callers and the server saw."""
