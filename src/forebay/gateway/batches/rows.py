"""From a line of a batch's file to a job, and from its outcome to a line of the results."""

import logging
from dataclasses import dataclass
from typing import Any

from forebay.admission.sizes import Sizer
from forebay.batch.items import Outcome, batch_job
from forebay.batch.journal import Result
from forebay.errors import InvalidJob
from forebay.gateway.batches.lease import EXPIRED, STOPS, BatchLease
from forebay.gateway.errors import ApiError
from forebay.gateway.outcomes import replied, response_or_error, revoke_reason, unanswered
from forebay.gateway.validation import checked_body
from forebay.messages.parse import EnqueueSettings
from forebay.protocol.requests import Body
from forebay.protocol.routes import ROUTE_OF_PATH
from forebay.queue.records import NewJob
from forebay.tables.records import Record

logger = logging.getLogger(__name__)


class RowJobs:
    """Makes the jobs and results of one batch. A row is known by its number among the file's rows, from 0."""

    def __init__(self, lease: BatchLease) -> None:
        self._lease = lease
        self._route = ROUTE_OF_PATH[lease.batch.request.endpoint]
        self._sizer: Sizer = EnqueueSettings.of(lease.settings).sizer

    def job_id(self, row: int) -> str:
        """Return a row's job id. It is the same for every owner, so that a new one finds the jobs of the last."""
        return f"{self._lease.batch.id}-{row}"

    def item(self, row: int, record: Record) -> "_RowItem | Result":
        custom_id = str(record.fields["custom_id"])
        try:
            checked = checked_body(self._route, record.fields["body"])
            body = self._lease.principal.allowed_body(checked, self._lease.settings)
        except ApiError as api_error:
            return self.result(row, custom_id, replied(self.job_id(row), api_error.status, api_error.body))
        except Exception as error:
            return self.result(row, custom_id, unanswered("invalid_job", str(self.unfit(row, error))))
        return _RowItem(self, row, custom_id, body)

    def unfit(self, row: int, error: Exception) -> InvalidJob:
        """Return the failure of a row that met an unforeseen error. Raised, it would stop the batch at every try."""
        logger.error("Row %s fails for %s", self.job_id(row), type(error).__name__)
        return InvalidJob(f"The gateway cannot make a job of this request: {type(error).__name__}")

    def job(self, row: int, body: Body) -> NewJob:
        principal = self._lease.principal
        lane = principal.lane(None, "batch", "batch")
        job = batch_job(self._route.task_name, body, self.job_id(row), lane, principal.tenant)
        job.size = self._sizer.measure(self._route, body)
        # Or with every gateway down, the rows in Redis would run past the window.
        job.expires_in_seconds = max(self._lease.seconds_left, 0)
        return job

    def unrun(self, row: int, custom_id: str, stop: str) -> Result:
        return self.result(row, custom_id, unanswered(stop, STOPS[stop]))

    def result(self, row: int, custom_id: str, outcome: dict[str, Any]) -> Result:
        line_id = self.job_id(row).replace("batch_", "batch_req_")
        return {"row": row, "id": line_id, "custom_id": custom_id} | outcome


@dataclass(slots=True)
class _RowItem:
    rows: RowJobs
    row: int
    custom_id: str
    body: Body

    def job(self) -> NewJob:
        # The message has it from here on.
        body, self.body = self.body, {}
        try:
            return self.rows.job(self.row, body)
        except InvalidJob:
            raise
        except Exception as error:
            raise self.rows.unfit(self.row, error) from None

    def end(self, outcome: Outcome) -> Result:
        reason = revoke_reason(outcome)
        stop = EXPIRED if reason == "expired" else reason
        if stop in STOPS:
            return self.rows.unrun(self.row, self.custom_id, stop)
        return self.rows.result(self.row, self.custom_id, response_or_error(outcome))
