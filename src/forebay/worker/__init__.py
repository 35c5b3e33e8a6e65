"""The engine of a worker, which claims jobs and runs their requests. It does not import Celery."""
