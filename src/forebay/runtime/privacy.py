"""Keeping prompts out of what Celery logs, sends as events and gives to spans."""

from typing import Any

from celery.exceptions import MaxRetriesExceededError
from celery.worker import request

from forebay.errors import InferenceError


class Request(request.Request):
    def info(self, safe: bool = False) -> Any:
        """Flower asks for reserved and scheduled jobs without `safe`, which would spell out their arguments."""
        return super().info(safe=True)


def withhold_prompts(error: BaseException | None, seen: set[int] | None = None) -> None:
    """Called on an exception as it leaves a task. The caller still gets the server's message, through `args`."""
    seen = set() if seen is None else seen
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    if isinstance(error, InferenceError):
        error.is_withheld = error.status is not None
    elif isinstance(error, MaxRetriesExceededError) and error.args:
        error.args = (str(error.args[0]).partition(" args:")[0],)
    grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    # Retry and Reject keep their cause in attributes of their own.
    for inner in (
        error.__cause__,
        error.__context__,
        getattr(error, "exc", None),
        getattr(error, "reason", None),
        *grouped,
    ):
        withhold_prompts(inner if isinstance(inner, BaseException) else None, seen)
