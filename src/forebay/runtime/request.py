"""Celery's record of a job in a worker."""

from typing import Any

from celery.worker import request

from forebay.runtime.privacy import frames_of, without_text


class WorkerRequest(request.Request):
    _error: BaseException | None = None
    """The exception that `on_failure` is telling of."""

    def __init__(self, message: Any, **options: Any) -> None:
        """The parent decodes the body, and then has the pool decode it again, in case that is another process."""
        if not options.get("decoded"):
            options |= {"body": message.payload, "decoded": True}
        super().__init__(message, **options)

    def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> None:
        self._error = exc_info.exception
        try:
            super().on_failure(exc_info, *args, **options)
        finally:
            del self._error

    def send_event(self, type: str, **fields: Any) -> None:  # noqa: A002 (Celery's name)
        """Flower shows the exception and the traceback of an event to all who can open it."""
        if "exception" in fields and self._error is not None and not self.app.settings.show_exception_text:
            fields |= {"exception": repr(without_text(self._error)), "traceback": frames_of(self._error)}
        super().send_event(type, **fields)

    def info(self, safe: bool = False) -> Any:
        """Flower asks for reserved and scheduled jobs without `safe`, which would spell out their arguments."""
        return super().info(safe=True)
