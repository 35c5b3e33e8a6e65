"""A job's outcome as a caller sees it, in a batch's files and at the job route."""

from typing import Any

from forebay import errors
from forebay.batch.items import Outcome, failure
from forebay.gateway.errors import api_error_of, without_addresses
from forebay.gateway.models import JobStatus
from forebay.humanize import snake_case
from forebay.protocol.routes import CHAT, Route

_REVOKED = "task_revoked_error"
_REQUEST_ERRORS = {
    snake_case(name): kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, errors.RequestError)
}


def revoke_reason(outcome: Outcome) -> str | None:
    return outcome.error["message"] if outcome.error and outcome.error["code"] == _REVOKED else None


def status_of(outcome: Outcome) -> JobStatus:
    if reason := revoke_reason(outcome):
        return "expired" if reason == "expired" else "cancelled"
    return "failed" if outcome.error else "completed"


def response_or_error(outcome: Outcome, route: Route = CHAT) -> dict[str, Any]:
    """Return an outcome as `response` or `error`. A request that is at fault gets the reply that a live one would."""
    error = outcome.error
    if error is None:
        return replied(outcome.job_id, 200, outcome.value)
    if kind := _REQUEST_ERRORS.get(error["code"]):
        api_error = api_error_of(kind(error["message"], outcome.status, outcome.value))
        return replied(outcome.job_id, api_error.status, api_error.body_for(route))
    if revoke_reason(outcome):
        return unanswered(f"job_{status_of(outcome)}", f"The job was {status_of(outcome)} before it had an answer")
    return unanswered(error["code"], without_addresses(error["message"]))


def replied(job_id: str, status: int, body: Any) -> dict[str, Any]:
    return {"response": {"status_code": status, "request_id": job_id, "body": body}, "error": None}


def unanswered(code: str, message: str) -> dict[str, Any]:
    return {"response": None, "error": failure(code, message)}
