"""From a row's outcome to its line of output, in the shape of OpenAI's batch results."""

import json
import re
from typing import Any

from pydantic import ValidationError

from forebay.batches.rows import BadRow, Row

Result = dict[str, Any]

_FINAL_STATES = ("SUCCESS", "FAILURE", "REVOKED")


def of_bad_row(row: BadRow) -> Result:
    return _result(row, error={"code": row.code, "message": row.message})


def of_job(row: Row, job_id: str, stored: bytes) -> Result | None:
    """None if what is stored is only a state on the way, such as RETRY."""
    meta = json.loads(stored)
    if meta["status"] not in _FINAL_STATES:
        return None
    if meta["status"] == "SUCCESS":
        response = {"status_code": 200, "request_id": job_id, "body": meta["result"]}
        try:
            return _result(row, answer=row.route.reply.model_validate(meta["result"]).answer, response=response)
        except ValidationError:
            reason = f"line {row.line}: the server's reply holds no answer"
            return _result(row, response=response, error={"code": "response_error", "message": reason})

    # Celery stores an exception as its class and `args`, which for an InferenceError are these three.
    kind, args = meta["result"]["exc_type"], meta["result"]["exc_message"]
    message, status, body = [*args, None, None, None][:3]
    error = {"code": re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower(), "message": str(message or kind)}
    refusal = {"status_code": status, "request_id": job_id, "body": body} if isinstance(status, int) else None
    return _result(row, response=refusal, error=error)


def tokens_of(result: Result) -> int:
    """The tokens that the server generated, or for an embedding those that it read."""
    try:
        usage = result["response"]["body"]["usage"]
        return int(usage.get("completion_tokens") or usage["prompt_tokens"])
    except (AttributeError, LookupError, TypeError, ValueError):
        return 0


def _result(row: Row | BadRow, answer: Any = None, response: Any = None, error: Any = None) -> Result:
    return {"custom_id": row.custom_id, "line": row.line, "answer": answer, "response": response, "error": error}
