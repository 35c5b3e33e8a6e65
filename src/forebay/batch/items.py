"""The interface between the feeder and its work items, which are rows or documents, and their jobs' outcomes."""

import json
from typing import Any, NamedTuple, Protocol

from forebay.batch.journal import Result
from forebay.humanize import snake_case
from forebay.messages.build import make_job
from forebay.messages.parse import VERBATIM_HEADER, check_size
from forebay.queue.records import DEFAULT_QUEUE, DEFAULT_TENANT, NewJob

_FINAL_STATES = ("SUCCESS", "FAILURE", "REVOKED")


class Outcome(NamedTuple):
    job_id: str
    value: Any = None
    """What the task returned, or what the server sent with its refusal."""
    error: dict[str, str] | None = None
    status: int | None = None
    """The HTTP status of the refusal."""
    is_inherited: bool = False
    """Whether an earlier start of the batch had sent the job, perhaps with other limits."""

    @classmethod
    def of_stored(cls, job_id: str, stored: bytes) -> "Outcome | None":
        """Return the outcome in a stored result, or None if that is only a state on the way, such as RETRY."""
        meta = json.loads(stored)
        if meta["status"] not in _FINAL_STATES:
            return None
        if meta["status"] == "SUCCESS":
            return cls(job_id, meta["result"])
        return cls._of_exception(job_id, meta["result"])

    @classmethod
    def of_retry(cls, job_id: str, stored: bytes) -> "Outcome | None":
        """Return the failure of an attempt after which the job is tried again, if that is what is stored."""
        meta = json.loads(stored)
        return cls._of_exception(job_id, meta["result"]) if meta["status"] == "RETRY" else None

    @classmethod
    def _of_exception(cls, job_id: str, exception: dict[str, Any]) -> "Outcome":
        # Celery stores an exception as its class and `args`, which for an InferenceError are these three.
        kind, args = exception["exc_type"], exception["exc_message"]
        message, status, body = [*args, None, None, None][:3]
        error = failure(snake_case(kind), str(message or kind))
        return cls(job_id, body, error, status if isinstance(status, int) else None)


class WorkItem(Protocol):
    @property
    def name(self) -> str:
        """What a person knows the item by."""

    @property
    def job_id(self) -> str: ...

    def job(self) -> NewJob:
        """Build the item's job. It is called once, and may raise InvalidJob."""

    def end(self, outcome: Outcome) -> "Result | WorkItem":
        """Return the result to record, or another item to try next."""


def batch_job(task: str, argument: Any, job_id: str) -> NewJob:
    """Return a job whose result is the server's reply as it came. It gets its lane and tenant from its batch."""
    headers = {VERBATIM_HEADER: True}
    job = make_job(task, [argument], job_id=job_id, queue=DEFAULT_QUEUE, lane="batch", tenant=DEFAULT_TENANT, **headers)
    check_size(len(job.message))
    return job


def failure(code: str, message: str) -> dict[str, str]:
    return {"code": code, "message": message}
