"""From a line of a batch's input to a job, and from its outcome to a line of the results."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from forebay.batch import handover
from forebay.batch.downloads import lines_in
from forebay.batch.items import Outcome, Request, request_job
from forebay.batch.journal import Result
from forebay.batch.remote_store import PART_BYTES, Range
from forebay.errors import InvalidJob
from forebay.files.text import TextFile
from forebay.gateway.batches import format_1
from forebay.gateway.batches.lease import BatchLease
from forebay.gateway.batches.validation import records_of, text_of
from forebay.gateway.errors import ApiError
from forebay.gateway.files.store import Store, StoredFile
from forebay.gateway.outcomes import replied, response_or_error, revoke_reason, unanswered
from forebay.gateway.tables.orders import PROBLEM
from forebay.gateway.validation import checked_body
from forebay.messages.parse import EnqueueSettings, read_body
from forebay.protocol.routes import ROUTE_OF_TASK, ROUTE_OF_URL
from forebay.queue.records import NewJob

logger = logging.getLogger(__name__)

CANCELLED, EXPIRED = "batch_cancelled", "batch_expired"
_STOPS = {
    "cancelled": (CANCELLED, "The batch was cancelled before this request had an answer"),
    "expired": (EXPIRED, "The completion window ended before this request had an answer"),
}
"""The code and the message of the rows that are left when a batch ends early."""

Fields = dict[str, Any]


class Rows(ABC):
    """Makes the jobs and results of one batch. A row is known by its number among the input's rows, from 0."""

    def __init__(self, lease: BatchLease, store: Store, read_bytes: Callable[[], int]) -> None:
        self._lease = lease
        self._store = store
        self._read_bytes = read_bytes
        self.sizer = EnqueueSettings.of(lease.settings).sizer
        self._size = int(lease.batch.fields["input_bytes"])

    @abstractmethod
    def lines(self) -> Iterator[Fields]:
        """Yield the fields of each row, which include its `custom_id`."""

    @abstractmethod
    def job_id(self, row: int, fields: Fields) -> str:
        """Return a row's job id. It is the same for every owner, so that a new one finds the jobs of the last."""

    @abstractmethod
    def item(self, row: int, fields: Fields) -> "RowItem | Result": ...

    @abstractmethod
    def response_of(self, outcome: Outcome) -> Fields: ...

    def restore(self, label: list[Any], request: Request | None) -> "RowItem":
        row, name, job_id = label
        return RowItem(self, row, name, job_id, request)

    def unrun(self, row: int, name: str, stop: str) -> Result:
        return self.result(row, name, unanswered(*_STOPS[stop]))

    def result(self, row: int, name: str, outcome: Fields) -> Result:
        line_id = f"{self._lease.batch.id}-{row}".replace("batch_", "batch_req_")
        return {"row": row, "id": line_id, "custom_id": name} | outcome


@dataclass(slots=True)
class RowItem:
    source: Rows
    row: int
    name: str
    job_id: str
    request: Request | None
    ready_job: NewJob | None = None
    """The job of a document, which has no one request."""
    rows = 1

    @property
    def position(self) -> int:
        return self.row

    @property
    def label(self) -> list[Any]:
        return [self.row, self.name, self.job_id]

    def with_result_of(self, twin: Result) -> Result:
        outcome = {name: value for name, value in twin.items() if name not in ("row", "id", "custom_id")}
        response = twin["response"] and twin["response"] | {"request_id": self.job_id}
        return self.source.result(self.row, self.name, outcome | {"response": response})

    def job(self) -> NewJob:
        if self.ready_job:
            return self.ready_job
        # The message has the row from here on.
        request, self.request = self.request, None
        assert request is not None
        try:
            return request_job(request, self.job_id, self.source.sizer)
        except InvalidJob:
            raise
        except Exception as error:
            raise _unfit(self.job_id, error) from None

    def end(self, outcome: Outcome) -> Result:
        return self.source.result(self.row, self.name, self.source.response_of(outcome))


class UploadedRows(Rows):
    """The rows of a file of the Batch API."""

    def __init__(self, lease: BatchLease, store: Store, read_bytes: Callable[[], int]) -> None:
        super().__init__(lease, store, read_bytes)
        self.file = StoredFile(store, lease.batch.request.input_file_id, self._size, read_bytes)
        facts = json.loads(lease.batch.fields.get("input_facts", "{}"))
        self.charset: str | None = facts.get("charset")
        self._is_from_a_table = "recipe" in facts
        self._route = ROUTE_OF_URL[lease.batch.request.endpoint]

    def lines(self) -> Iterator[Fields]:
        return (record.fields for record in records_of(self._text()))

    def job_id(self, row: int, fields: Fields) -> str:
        return f"{self._lease.batch.id}-{row}"

    def item(self, row: int, fields: Fields) -> RowItem | Result:
        name, job_id = str(fields["custom_id"]), self.job_id(row, fields)
        if self._is_from_a_table and (problem := fields.get(PROBLEM)):
            return self.result(row, name, unanswered(*problem))
        try:
            body = self._lease.principal.allowed_body(
                self._route, checked_body(self._route, fields["body"]), self._lease.settings
            )
        except ApiError as api_error:
            return self.result(row, name, replied(job_id, api_error.status, api_error.body_for(self._route)))
        except Exception as error:
            return self.result(row, name, unanswered("invalid_job", str(_unfit(job_id, error))))
        return RowItem(self, row, name, job_id, Request(self._route, body))

    def response_of(self, outcome: Outcome) -> Fields:
        # A job of format 1 has an expiry of its own, and was revoked with its batch's code.
        reason = revoke_reason(outcome) or ""
        stop = reason.removeprefix("batch_") if reason != "cancelled" else None
        return unanswered(*_STOPS[stop]) if stop and stop in _STOPS else response_or_error(outcome, self._route)

    def _text(self) -> TextFile:
        if guess := self._lease.batch.fields.get("is_windows_1252"):
            return format_1.text_of(self.file, is_windows_1252=guess == "1")
        return text_of(self.file, self.charset)


class HandedRows(Rows):
    """The jobs that a command has handed over."""

    def lines(self) -> Iterator[Fields]:
        return map(json.loads, lines_in(self._pieces()))

    def job_id(self, row: int, fields: Fields) -> str:
        return str(fields["job_id"])

    def item(self, row: int, fields: Fields) -> RowItem:
        message, label = json.loads(fields["message"]), [row, fields["custom_id"], fields["job_id"]]
        if route := ROUTE_OF_TASK.get(message["headers"]["task"]):
            return self.restore(label, Request(route, read_body(message)[0][0]))
        return RowItem(self, row, fields["custom_id"], fields["job_id"], None, handover.job_in(fields))

    def response_of(self, outcome: Outcome) -> Fields:
        return handover.response_of(outcome)

    def _pieces(self) -> Iterator[bytes]:
        batch, at = self._lease.batch, 0
        while at < self._size:
            number, start = divmod(at, PART_BYTES)
            size = min(self._read_bytes(), PART_BYTES - start, self._size - at)
            name = handover.part_name(batch.id, batch.fields["upload"], number)
            yield self._store.read_ranges([Range(name, start, start + size)])
            at += size


def _unfit(job_id: str, error: Exception) -> InvalidJob:
    """Return the failure of a row that met an unforeseen error. Raised, it would stop the batch at every try."""
    logger.error("Row %s fails for %s", job_id, type(error).__name__)
    return InvalidJob(f"The gateway cannot make a job of this request: {type(error).__name__}")
