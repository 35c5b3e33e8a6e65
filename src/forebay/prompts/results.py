"""A row's line of output, in the shape of OpenAI's batch results, and the journal of those lines."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from forebay.admission.sizes import Sizer
from forebay.batches.errands import Outcome, batch_job, failure
from forebay.batches.journal import Journal, Result
from forebay.prompts.rows import Row
from forebay.protocol.replies import ChatReply, CompletionReply
from forebay.queue.records import NewJob
from forebay.schemas.checking import Misfit, Schema


class RowJournal(Journal):
    command = "forebay run"
    noun = "row"
    mark = "fb"
    key_pattern = r"\d{1,10}"
    other_digest = (
        "holds the results of a different input or model, or of other flags. Choose another output, or delete it. "
        "If you have only mended rows that failed, pass --retry-failed."
    )

    def __contains__(self, line: object) -> bool:
        return (
            isinstance(line, int)
            and line >> 3 < len(self._recorded)
            and bool(self._recorded[line >> 3] & 1 << (line & 7))
        )

    def count_up_to(self, line: int) -> int:
        bits = int.from_bytes(self._recorded, "little")
        return bits.bit_count() - (bits >> line + 1).bit_count()

    def job_id(self, line: int) -> str:
        return f"row-{self.run_id}-{line}"

    def name_of(self, result: Result) -> str:
        name: str = result["custom_id"]
        return name

    def tokens_of(self, result: Result) -> int:
        """The tokens that the server generated, or for an embedding those that it read."""
        tokens = in_reply(result, "usage", "completion_tokens") or in_reply(result, "usage", "prompt_tokens")
        return tokens if isinstance(tokens, int) else 0

    def _key_of(self, result: Result) -> str:
        return str(result["line"])

    def _rank_of(self, key: str, result: Result) -> int:
        return int(key)

    def _note(self, key: str, result: Result) -> bool:
        if (line := int(key)) in self:
            return False
        self._recorded.extend(bytes(max((line >> 3) + 1 - len(self._recorded), 0)))
        self._recorded[line >> 3] |= 1 << (line & 7)
        return True

    def _clear(self) -> None:
        super()._clear()
        self._recorded = bytearray()
        """One bit for each line of the input."""


@dataclass(slots=True)
class RowErrand:
    row: Row
    job_id: str
    sizer: Sizer
    schema: Schema | None

    def job(self) -> NewJob:
        row = self.row
        # The message has it from here on.
        body, row.body = row.body or {}, None
        job = batch_job(row.route.task_name, body, self.job_id)
        job.size = self.sizer.measure(row.route, body)
        return job

    def end(self, outcome: Outcome) -> Result:
        row, error = self.row, outcome.error
        response = {"status_code": outcome.status or 200, "request_id": outcome.job_id, "body": outcome.value}
        if error and error["code"] == "invalid_job":
            error = failure(error["code"], f"{row.place}: {error['message']}")
        if error:
            return result_of(row, response=response if outcome.status else None, error=error)
        try:
            return result_of(row, answer=self._answer(outcome.value), response=response)
        except ValidationError:
            error = failure("response_error", f"{row.place}: the server's reply holds no answer")
        except Misfit as misfit:
            error = failure(misfit.code, f"{row.place}: the answer does not fit the schema: {misfit}")
        return result_of(row, response=response, error=error)

    def _answer(self, body: Any) -> Any:
        reply = self.row.route.reply.model_validate(body)
        if not (self.schema and isinstance(reply, ChatReply | CompletionReply)):
            return reply.answer
        choices: list[Any] = reply.choices
        texts = reply.answer if len(choices) > 1 else [reply.text]
        answers = [self.schema.read(text, choice.finish_reason) for text, choice in zip(texts, choices, strict=True)]
        return answers if len(answers) > 1 else answers[0]


def result_of(row: Row, answer: Any = None, response: Any = None, error: Any = None) -> Result:
    named = {"custom_id": row.custom_id, "line": row.line}
    return named | {"answer": answer, "response": response, "error": error, "row_digest": row.digest}


def in_reply(result: Result, *path: str | int) -> Any:
    """None where the server's reply has no such thing."""
    value: Any = result
    try:
        for step in ("response", "body", *path):
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value
