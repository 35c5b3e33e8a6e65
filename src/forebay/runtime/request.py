"""Celery's record of a job in a worker."""

from typing import Any

from celery.worker import request


class Request(request.Request):
    def __init__(self, message: Any, **options: Any) -> None:
        """The parent decodes the body, and then has the pool decode it again, in case that is another process."""
        if not options.get("decoded"):
            options |= {"body": message.payload, "decoded": True}
        super().__init__(message, **options)

    def info(self, safe: bool = False) -> Any:
        """Flower asks for reserved and scheduled jobs without `safe`, which would spell out their arguments."""
        return super().info(safe=True)
