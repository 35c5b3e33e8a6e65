"""The classes that plug the engine of `forebay.worker` into Celery's worker."""
