"""From a row to its job, and from the job's outcome to a result or to another attempt."""

from dataclasses import dataclass, replace
from typing import Any

from forebay import errors
from forebay.admission.sizes import Sizer
from forebay.batch.items import Outcome, WorkItem, batch_job, failure
from forebay.batch.journal import Result
from forebay.batch.rows.options import RowOptions
from forebay.batch.rows.requests import Row
from forebay.batch.rows.results import result_of
from forebay.humanize import counted, snake_case
from forebay.protocol.reasoning import reasoning_of
from forebay.protocol.replies import one_or_all
from forebay.protocol.requests import Body
from forebay.protocol.structured import asked_again, asks_for_json, json_schema_of
from forebay.queue.records import NewJob
from forebay.schemas.checking import TOO_SLOW, SchemaMismatch, mismatch_of

_JUDGED_BY_A_WORKER = ("invalid_output", "empty_output", "refused_output", "truncated_output", "invalid_vector")
_NOT_ASKED_AGAIN = (TOO_SLOW, "refused_output", "unexpected_format")


@dataclass(slots=True)
class RowItem:
    row: Row
    first_job_id: str
    sizer: Sizer
    options: RowOptions
    attempt: int = 0
    complaint: str | None = None
    """Why the last answer could not be used."""

    @property
    def name(self) -> str:
        return self.row.custom_id

    @property
    def job_id(self) -> str:
        return id_of_attempt(self.first_job_id, self.attempt)

    def job(self) -> NewJob:
        route, body = self.row.route, self._body
        sent = asked_again(body, self.complaint) if self.complaint else body
        job = batch_job(route.task_name, sent, self.job_id)
        job.size = self.sizer.measure(route, sent)
        return job

    def end(self, outcome: Outcome) -> Result | WorkItem:
        row, error = self.row, outcome.error
        response = {"status_code": outcome.status or 200, "request_id": outcome.job_id, "body": outcome.value}
        if error and error["code"] == "invalid_job":
            return result_of(row, error=failure(error["code"], f"{row.place}: {error['message']}"))
        if error and not (error["code"] in _JUDGED_BY_A_WORKER and isinstance(outcome.value, dict)):
            return result_of(row, response=response if outcome.status else None, error=error)
        try:
            return result_of(row, response=response) | self._found_in(outcome.value)
        except errors.ResponseError as unusable:
            code, reason = snake_case(type(unusable).__name__), unusable.message
        except SchemaMismatch as mismatch:
            code, reason = mismatch.code, f"The answer does not fit the schema: {mismatch}"
        attempts = self.attempt + 1
        if code == "truncated_output" and outcome.is_inherited:
            # That job may have had a lower max_tokens than this start has.
            return replace(self, attempt=attempts)
        if asks_for_json(self._body) and attempts < self.options.attempts and code not in _NOT_ASKED_AGAIN:
            return replace(self, attempt=attempts, complaint=reason)
        tries = f" ({counted(attempts, 'attempt')})" if attempts > 1 else ""
        return result_of(row, response=response, error=failure(code, f"{row.place}: {reason}{tries}"))

    @property
    def _body(self) -> Body:
        return self.row.body or {}

    def _found_in(self, reply: dict[str, Any]) -> Result:
        """Return the fields of the result that come from the reply. Raises ResponseError or SchemaMismatch."""
        route, body = self.row.route, self._body
        reply = route.usable(body, reply)
        messages = route.answers(reply)
        if not route.generates:
            return {"answer": one_or_all([message["content"] for message in messages])}
        own_schema = None if self.options.schema else json_schema_of(body)
        if own_schema and (mismatch := mismatch_of(own_schema, route.texts(reply))):
            raise mismatch
        found = {"answer": one_or_all(list(map(self._answer_in, messages)))}
        if any(thoughts := [reasoning_of(message) for message in messages]):
            found["reasoning"] = one_or_all(thoughts)
        if any(calls := [message.get("tool_calls") or [] for message in messages]):
            found["tool_calls"] = one_or_all(calls)
        return found | ({"cut_off_at": route.max_tokens(body)} if "length" in route.finish_reasons(reply) else {})

    def _answer_in(self, message: dict[str, Any]) -> Any:
        text = message.get("content") or message.get("text") or ""
        if not self.options.schema:
            return text
        return None if message.get("tool_calls") else self.options.schema.read(text)


def id_of_attempt(job_id: str, attempt: int) -> str:
    return f"{job_id}-{attempt}" if attempt else job_id
