"""The outcome of a message that is no job, in Celery's format. The scripts write those of jobs that they end."""

import json
from datetime import UTC, datetime

from forebay.errors import InvalidJob

KILLED_WORKER = "Workers kept dying while they ran this job, also when it was the only suspect"


def invalid_job(job_id: str, reason: str) -> bytes:
    result = {"exc_type": InvalidJob.__name__, "exc_message": [reason], "exc_module": InvalidJob.__module__}
    meta: dict[str, object] = {"status": "FAILURE", "result": result, "traceback": None, "children": []}
    return json.dumps(meta | {"date_done": datetime.now(UTC).isoformat(), "task_id": job_id}).encode()
