"""From a row to its job, and from the job's outcome to a result or to another attempt."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from forebay import errors
from forebay.admission.sizes import Sizer
from forebay.batch.items import Ended, Outcome, Request, failure, request_job
from forebay.batch.journal import Result
from forebay.batch.rows.options import RowOptions
from forebay.batch.rows.requests import Row
from forebay.batch.rows.results import moved_to, result_of
from forebay.humanize import counted, snake_case
from forebay.protocol.reasoning import reasoning_of
from forebay.protocol.replies import one_or_all
from forebay.protocol.requests import Body
from forebay.protocol.structured import asked_again, asks_for_json, json_schema_of
from forebay.queue.records import NewJob
from forebay.schemas.checking import TOO_SLOW, SchemaMismatch, mismatch_of
from forebay.tables.cells import Vector

_JUDGED_BY_A_WORKER = ("invalid_output", "empty_output", "refused_output", "truncated_output", "invalid_vector")
TOO_LONG = "prompt_too_long"
_NOT_ASKED_AGAIN = (TOO_SLOW, "refused_output", "unexpected_format")


@dataclass(slots=True)
class RowItem:
    row: Row
    first_job_id: str
    sizer: Sizer
    options: RowOptions
    on_answer: Callable[[Request, Any], None]
    """Is told of each reply that held an answer."""
    attempt: int = 0
    complaint: str | None = None
    """Why the last answer could not be used."""
    rows = 1

    @property
    def name(self) -> str:
        return self.row.custom_id

    @property
    def job_id(self) -> str:
        return id_of_attempt(self.first_job_id, self.attempt)

    @property
    def request(self) -> Request | None:
        return None if self.attempt else Request(self.row.route, self._body)

    @property
    def position(self) -> int:
        return self.row.position

    @property
    def label(self) -> list[Any]:
        return self.row.label

    def with_result_of(self, twin: Result) -> Result:
        return moved_to(self.row, twin)

    def job(self) -> NewJob:
        sent = asked_again(self._body, self.complaint) if self.complaint else self._body
        return request_job(Request(self.row.route, sent), self.job_id, self.sizer)

    def end(self, outcome: Outcome) -> Ended:
        row, error = self.row, outcome.error
        response = {"status_code": outcome.status or 200, "request_id": outcome.job_id, "body": outcome.value}
        if error and error["code"] == "invalid_job":
            return result_of(row, error=failure(error["code"], f"{row.place}: {error['message']}"))
        if error and error["code"] == TOO_LONG and self.options.embeds and not self.options.truncates:
            error = error | {
                "message": f"{row.place}: it is too long, and --truncate embeds its start: {error['message']}"
            }
        if error and not (error["code"] in _JUDGED_BY_A_WORKER and isinstance(outcome.value, dict)):
            return result_of(row, response=response if outcome.status else None, error=error)
        try:
            found = self._found_in(outcome.value)
        except errors.ResponseError as unusable:
            code, reason = snake_case(type(unusable).__name__), unusable.message
        except SchemaMismatch as mismatch:
            code, reason = mismatch.code, f"The answer does not fit the schema: {mismatch}"
        else:
            self.on_answer(Request(row.route, self._body), outcome.value)
            kept = response | {"body": _without_vectors(outcome.value)} if row.route.embeds else response
            return result_of(row, response=kept) | found
        attempts = self.attempt + 1
        if code == "truncated_output" and outcome.is_inherited:
            # That job may have had a lower max_tokens than this start has.
            return replace(self, attempt=attempts)
        is_json = asks_for_json(row.route.as_chat(self._body))
        if is_json and attempts < self.options.attempts and code not in _NOT_ASKED_AGAIN:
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
        if route.embeds:
            vectors = (message["content"] for message in messages)
            return {"answer": one_or_all([Vector(each) if isinstance(each, list) else each for each in vectors])}
        if not route.generates:
            return {"answer": one_or_all([message["content"] for message in messages])}
        own_schema = None if self.options.schema else json_schema_of(route.as_chat(body))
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


def _without_vectors(reply: dict[str, Any]) -> dict[str, Any]:
    """Return a reply less its vectors, which are stored once, as the answer."""
    items = [{name: value for name, value in item.items() if name != "embedding"} for item in reply["data"]]
    return reply | {"data": items}


def id_of_attempt(job_id: str, attempt: int) -> str:
    return f"{job_id}-{attempt}" if attempt else job_id
