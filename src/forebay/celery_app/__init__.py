"""The Celery app that producers and workers share: tasks, results, the result backend and the transport."""
