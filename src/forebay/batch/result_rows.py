"""One row of a batch's results in the same few words, whichever kind of batch and of route it is from."""

from typing import Any

from pydantic import BaseModel

from forebay.protocol.replies import one_or_all
from forebay.protocol.routes import route_of_reply


class ResultRow(BaseModel):
    id: str
    row: int | None
    """Its number among the input's rows, from 0."""
    answer: Any
    cause: str | None
    message: str | None
    """This and `cause` are None unless it has failed."""
    finish_reason: str | None
    input_tokens: int | None
    output_tokens: int | None


def result_row(line: dict[str, Any]) -> ResultRow:
    """Read a line of the gateway's results, of a `delay_many`'s or of a command's journal."""
    response = line.get("response") or {}
    reply: Any = line["result"] if "result" in line else response.get("body")
    error = line.get("error") or (
        response.get("status_code", 200) != 200 and isinstance(reply, dict) and reply.get("error")
    )
    route = None if error else route_of_reply(reply)
    answer, used, reasons = line.get("answer", line.get("data", None if error else reply)), None, []
    if route:
        try:
            used, reasons = route.usage(reply), route.finish_reasons(reply)
            if "answer" not in line:
                answer = one_or_all(
                    [each.get("content") or each.get("tool_calls") or "" for each in route.answers(reply)]
                )
        except (LookupError, TypeError, AttributeError):
            """A task's own result may only look like a reply, and stays as it is."""
    number = str(line.get("id", "")).rpartition("-")[2] if "row" not in line else line["row"]
    return ResultRow.model_construct(
        id=str(line.get("custom_id") or line.get("file") or line["id"]),
        row=int(number) if str(number).isdecimal() else None,
        answer=answer,
        cause=str(error.get("code") or error.get("type")) if error else None,
        message=str(error.get("message")) if error else None,
        finish_reason="length" if "length" in reasons else next(iter(reasons), None),
        input_tokens=used and used.input_tokens,
        output_tokens=used and used.output_tokens,
    )
