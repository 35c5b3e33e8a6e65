"""Outcomes that no run has made, in Celery's format. The scripts write those of jobs that they end."""

import json
from datetime import UTC, datetime

from forebay.errors import InvalidJob, ResultExpired

KILLED_WORKER = "Workers kept dying while they ran this job, also when it was the only suspect"


def invalid_job_outcome(job_id: str, reason: str) -> bytes:
    return _failure(job_id, InvalidJob, reason)


def expired_outcome(job_id: str) -> bytes:
    reason = f"Job {job_id} has ended, and its outcome has expired. Celery's result_expires says how long one is kept."
    return _failure(job_id, ResultExpired, reason)


def _failure(job_id: str, kind: type[Exception], reason: str) -> bytes:
    result = {"exc_type": kind.__name__, "exc_message": [reason], "exc_module": kind.__module__}
    meta: dict[str, object] = {"status": "FAILURE", "result": result, "traceback": None, "children": []}
    return json.dumps(meta | {"date_done": datetime.now(UTC).isoformat(), "task_id": job_id}).encode()
