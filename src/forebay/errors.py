"""Every exception that Forebay raises.

ForebayError
├── ConfigurationError        a setting, a flag or the installation is wrong
├── InputError                a batch's files cannot be used
├── QueueError
│   ├── RedisUnreachable
│   ├── QueueFull
│   ├── InvalidJob
│   ├── KeyConflict
│   └── KilledWorker
└── InferenceError            has `message`, `status`, `body` and `retryable`
    ├── RequestError          the request is at fault, and is sent at most once
    │   ├── InvalidParameters
    │   │   └── PromptTooLong
    │   ├── InvalidModel
    │   │   └── AmbiguousModel
    │   └── Unauthorized
    ├── ServerError
    │   ├── InternalError
    │   ├── OutOfMemory
    │   ├── KilledServer
    │   └── ServerOverloaded
    ├── ResponseError
    ├── RequestTimeout
    ├── ConnectionLost
    ├── ServerUnreachable
    └── CircuitOpen
"""

from typing import Any, ClassVar


class ForebayError(Exception):
    """The base of all Forebay's errors."""

    exit_code: ClassVar[int] = 1
    """What a command exits with when this error stops it."""


class ConfigurationError(ForebayError):
    """A setting or flag is unknown or impossible, or something that it needs is not installed."""

    exit_code = 2


class InputError(ForebayError):
    """A batch's input cannot be read or its output cannot be written. Recorded rows are untouched."""

    exit_code = 2


class QueueError(ForebayError):
    """The queue did not take or could not run a job."""


class RedisUnreachable(QueueError):
    """Redis did not answer, or refused us. Submitting again under the same `key` or `task_id` is safe."""

    exit_code = 3


class QueueFull(QueueError):
    """Redis is at its `maxmemory`. The job was not stored, so submitting it again later is safe."""


class InvalidJob(QueueError):
    """The message is not one that a worker can run: a bad lane, tenant or id, or a body too large or not JSON."""


class KeyConflict(QueueError):
    """The tenant has already used this key for a job with other arguments."""


class KilledWorker(QueueError):
    """Workers kept dying while they ran this job, twice with no other suspect at work."""


class InferenceError(ForebayError):
    """A call to a model failed."""

    retryable: ClassVar[bool] = False
    """Whether the same request may succeed later."""

    is_withheld = False
    """A worker sets this on an error that Celery is about to log, so that `str` leaves the server's words out."""

    def __init__(self, message: str, status: int | None = None, body: Any = None) -> None:
        # Celery rebuilds an exception as `cls(*args)`, so every field has to be in `args`.
        super().__init__(message, status, body)
        self.message = message
        """The server's own words, where it gave any."""
        self.status = status
        """The HTTP status, or None when there was no reply."""
        self.body = body
        """The server's reply, decoded if it was JSON."""

    def __str__(self) -> str:
        return f"HTTP {self.status}; the job's result has the server's message" if self.is_withheld else self.message

    def __repr__(self) -> str:
        # Celery logs the repr, and a server's message can quote the prompt.
        return f"{type(self).__name__}(status={self.status})"


class RequestError(InferenceError):
    """The request cannot succeed as it stands."""


class InvalidParameters(RequestError):
    """A field is missing or has a bad value."""


class PromptTooLong(InvalidParameters):
    """The prompt does not fit the model's context."""


class InvalidModel(RequestError):
    """No server offers the model for this kind of request."""


class AmbiguousModel(InvalidModel):
    """The request names no model, and the servers offer more than one."""


class Unauthorized(RequestError):
    """The server refused the API key."""

    exit_code = 2


class ServerError(InferenceError):
    """The server took the request and could not answer it."""

    retryable = True


class InternalError(ServerError):
    """The server answered with a 5xx status."""


class OutOfMemory(ServerError):
    """The server answered 507: the request does not fit in its memory."""

    retryable = False


class KilledServer(ServerError):
    """Servers kept dying while they had this request, twice with no other suspect's."""

    retryable = False


class ServerOverloaded(ServerError):
    """The server has no room for now."""


class ResponseError(InferenceError):
    """The reply is not what an OpenAI-compatible server sends."""

    retryable = True


class RequestTimeout(InferenceError):
    """No whole reply came within `request_timeout_seconds`, or the server answered 408."""

    retryable = True


class ConnectionLost(InferenceError):
    """The connection broke after the request was sent."""

    retryable = True


class ServerUnreachable(InferenceError):
    """The request never reached the server."""

    retryable = True
    exit_code = 3


class CircuitOpen(InferenceError):
    """Nothing was sent, because every server that offers the model is unhealthy."""

    exit_code = 3
