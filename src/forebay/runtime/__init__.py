"""All that extends Celery. docs/architecture.md shows the threads and which of them owns what."""
