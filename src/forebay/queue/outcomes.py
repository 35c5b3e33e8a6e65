"""The outcomes that the scripts store by themselves, in Celery's format."""

import json
from datetime import UTC, datetime
from typing import Any

from forebay.errors import InvalidJob, KilledWorker

KILLED_WORKER = "Workers kept dying while they ran this job, also when it was the only suspect"


def revoked_head(reason: str) -> bytes:
    return _head("REVOKED", "celery.exceptions", "TaskRevokedError", reason)


def killed_worker_head() -> bytes:
    return _head("FAILURE", KilledWorker.__module__, KilledWorker.__name__, KILLED_WORKER)


def invalid_job(job_id: str, reason: str) -> bytes:
    return _head("FAILURE", InvalidJob.__module__, InvalidJob.__name__, reason) + json.dumps(job_id).encode() + b"}"


def _head(status: str, exception_module: str, exception_type: str, reason: str) -> bytes:
    """An outcome up to the value of its last field, which is the job's id."""
    result = {"exc_type": exception_type, "exc_message": [reason], "exc_module": exception_module}
    meta: dict[str, Any] = {"status": status, "result": result, "traceback": None, "children": []}
    return json.dumps(meta | {"date_done": datetime.now(UTC).isoformat(), "task_id": 0}).removesuffix("0}").encode()
