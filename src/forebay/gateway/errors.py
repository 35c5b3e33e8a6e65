"""The gateway's errors, and which status each of Forebay's errors gets."""

import math
import re
from typing import Any

from forebay import errors
from forebay.protocol.routes import Route

RETRY_SECONDS = 5

_ADDRESS = re.compile(r"(dns\+)?https?://[^\s,)]+")


class ApiError(Exception):
    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.headers: dict[str, str] = {}
        if retry_after is not None:
            self.headers["retry-after"] = str(max(math.ceil(retry_after), 1))
        elif status in (409, 429, 503):
            # OpenAI's SDK would send it again at once, and it would fail again.
            self.headers["x-should-retry"] = "false"
        if status == 401:
            self.headers["www-authenticate"] = "Bearer"

    def body_for(self, route: Route) -> dict[str, Any]:
        """Return the body in the shape of that route's API."""
        error = {"message": self.message, "type": self._type, "param": self.param, "code": self.code}
        return route.error_body(self.status, error)

    @property
    def _type(self) -> str:
        if self.status == 429:
            return self.code if self.code == "insufficient_quota" else "rate_limit_error"
        return "server_error" if self.status >= 500 else "invalid_request_error"


def invalid_value(param: str | None, message: str) -> ApiError:
    return ApiError(400, "invalid_value", message, param=param)


def not_found(noun: str, name: str, param: str | None = None) -> ApiError:
    """Return a 404. It is also for what belongs to another tenant, so that its existence is not given away."""
    return ApiError(404, f"{noun}_not_found", f"No such {noun}: {name[:100]!r}", param=param)


def over_quota(quota: int, advice: str, param: str | None = None) -> ApiError:
    return ApiError(
        413, "storage_limit_exceeded", f"The tenant would store over {quota:,} bytes. {advice}", param=param
    )


def unavailable(code: str, message: str) -> ApiError:
    return ApiError(503, code, message, retry_after=RETRY_SECONDS)


def without_addresses(message: str) -> str:
    """Return the message without the servers' addresses, which only the operator may know."""
    return _ADDRESS.sub("a server", message)


def api_error_of(error: errors.ForebayError) -> ApiError:
    if isinstance(error, errors.InferenceError):
        return _of_inference(error)
    if isinstance(error, errors.QueueFull):
        return ApiError(429, "queue_full", str(error), retry_after=RETRY_SECONDS)
    if isinstance(error, errors.InvalidJob):
        return invalid_value(None, str(error))
    return unavailable("unavailable", "The gateway cannot answer at the moment")


def _of_inference(error: errors.InferenceError) -> ApiError:
    if isinstance(error, errors.Unauthorized):
        # A 401 would tell the caller that its own key is wrong.
        return ApiError(502, "bad_gateway", "The inference server refused the gateway's key")
    if isinstance(error, errors.AmbiguousModel):
        return invalid_value("model", error.message)
    if isinstance(error, errors.InvalidModel):
        return ApiError(404, "model_not_found", error.message, param="model")
    if isinstance(error, errors.RequestError):
        code = "context_length_exceeded" if isinstance(error, errors.PromptTooLong) else "invalid_value"
        return ApiError(413 if error.status == 413 else 400, code, error.message, param=_param_in(error.body))
    if isinstance(error, errors.ServerOverloaded):
        return ApiError(429, "server_overloaded", "The servers have no room at the moment", retry_after=1)
    if isinstance(error, errors.ServerUnreachable | errors.CircuitOpen | errors.ModelNotLoaded):
        return no_server()
    if isinstance(error, errors.RequestTimeout):
        return ApiError(504, "timeout", without_addresses(error.message))
    is_unread = isinstance(error, errors.UnexpectedFormat | errors.DeserializationFailed)
    said = without_addresses(error.message)
    return ApiError(
        502, "bad_gateway", f"The server's reply is no answer of this route: {said[:500]}" if is_unread else said
    )


def store_unavailable() -> ApiError:
    return unavailable("store_unavailable", "The gateway cannot use its file store at the moment")


def no_server() -> ApiError:
    return unavailable("no_server", "No server is ready for this model. One may be starting.")


def shutting_down() -> ApiError:
    return unavailable("shutting_down", "The gateway is shutting down, and the answer outlasted its drain_seconds")


def _param_in(body: Any) -> str | None:
    detail = body.get("error", body) if isinstance(body, dict) else None
    param = detail.get("param") if isinstance(detail, dict) else None
    return param if isinstance(param, str) else None


def results_gone() -> ApiError:
    return ApiError(404, "file_not_found", "The batch's results have been deleted, or have lapsed")
