"""Every exception that Forebay raises. Each has `retryable`.

ForebayError
├── ConfigurationError        a setting, a flag or the installation is wrong
│   └── InvalidServerUrl, InvalidTimeout, InvalidBatchConfig
├── InputError                a file cannot be used
├── QueueError
│   └── RedisUnreachable, QueueFull, Evicted, InvalidJob, KeyConflict, KilledWorker, ResultExpired, ScriptFailed
└── InferenceError            has `message`, `status` and `body`
    ├── RequestError          the request is at fault, and is sent at most once
    │   ├── InvalidParameters
    │   │   └── PromptTooLong, SerializationFailed
    │   ├── InvalidModel
    │   │   └── AmbiguousModel
    │   └── Unauthorized
    ├── ServerError
    │   ├── InternalError
    │   │   └── ModelNotLoaded
    │   ├── ServerOverloaded
    │   │   └── KvCacheExhausted
    │   └── OutOfMemory, KilledServer
    ├── ResponseError
    │   ├── DeserializationFailed, UnexpectedFormat, StreamInterrupted, MalformedSse
    │   └── InvalidOutput     the reply holds no answer that can be used
    │       └── EmptyOutput, RefusedOutput, TruncatedOutput, InvalidVector
    ├── RequestTimeout
    │   └── GenerationTimeout, ReadTimeout, ConnectionTimeout
    ├── ConnectionFailed
    │   ├── ServerUnreachable
    │   │   └── DnsResolutionFailed, TlsError, ConnectionTimeout
    │   └── ConnectionLost, ConnectionPoolExhausted
    ├── RateLimitError        the client's own limits turned the request away
    │   └── WaitQueueFull, ConcurrencyExceeded
    └── CircuitOpen
"""

from typing import Any, ClassVar


class ForebayError(Exception):
    """The base of all Forebay's errors."""

    exit_code: ClassVar[int] = 1
    """What a command exits with when this error stops it."""

    retryable: ClassVar[bool] = False
    """Whether the same call may succeed later."""


class ConfigurationError(ForebayError):
    """A setting or flag is unknown or impossible, or something that it needs is not installed."""

    exit_code = 2


class InvalidServerUrl(ConfigurationError):
    """A server's URL is malformed, or names none of the client's servers."""


class InvalidTimeout(ConfigurationError):
    """A time is negative, or is no number."""


class InvalidBatchConfig(ConfigurationError):
    """A size, limit or time for many requests at once is impossible."""


class InputError(ForebayError):
    """An input cannot be read or an output cannot be written. A batch's recorded rows are untouched."""

    exit_code = 2


class QueueError(ForebayError):
    """The queue did not take or could not run a job."""


class RedisUnreachable(QueueError):
    """Redis did not answer, or refused us. Submitting again under the same `key` or `task_id` is safe."""

    retryable = True
    exit_code = 3


class QueueFull(QueueError):
    """The queue, the job's flow or Redis is full. The job was not stored, so submitting it again later is safe."""

    retryable = True


class Evicted(QueueError):
    """The job was sheddable, and was dropped from a full queue to make room for one of a higher lane."""

    retryable = True


class InvalidJob(QueueError):
    """The message is not one that a worker can run: a bad lane, tenant or id, or a body too large or not JSON."""


class KeyConflict(QueueError):
    """The tenant has already used this key for a job with other arguments."""


class KilledWorker(QueueError):
    """Workers kept dying while they ran this job, twice with no other suspect at work."""


class ResultExpired(QueueError):
    """The job has ended, and its outcome was kept for as long as `result_expires` says."""


class ScriptFailed(QueueError):
    """One of the queue's scripts met an error in Redis, as it does if another program has changed the queue's keys."""


class InferenceError(ForebayError):
    """A call to a model failed."""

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


class SerializationFailed(InvalidParameters):
    """The request holds a value that JSON cannot."""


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


class ModelNotLoaded(InternalError):
    """The server is still loading its model."""


class OutOfMemory(ServerError):
    """The request does not fit in the server's memory."""

    retryable = False


class KilledServer(ServerError):
    """Servers kept dying while they had this request, twice with no other suspect's."""

    retryable = False


class ServerOverloaded(ServerError):
    """The server has no room for now."""


class KvCacheExhausted(ServerOverloaded):
    """The server turned the request away because its KV cache is full."""


class ResponseError(InferenceError):
    """The reply is not what an OpenAI-compatible server sends."""

    retryable = True


class DeserializationFailed(ResponseError):
    """The reply is not JSON."""


class UnexpectedFormat(ResponseError):
    """The reply is JSON of another shape."""


class StreamInterrupted(ResponseError):
    """The stream stopped before the answer was whole."""


class MalformedSse(ResponseError):
    """The stream is not server-sent events that hold chunks."""


class InvalidOutput(ResponseError):
    """The reply holds no usable answer, as when that does not fit its schema. `body` is the whole reply."""


class EmptyOutput(InvalidOutput):
    """The reply has no text, no choices or no vectors."""


class RefusedOutput(InvalidOutput):
    """The model refused to answer, or the server's content filter held the answer back."""


class TruncatedOutput(InvalidOutput):
    """The context cut the answer off, or `max_tokens` did before there was any of it that could be used."""


class InvalidVector(InvalidOutput):
    """An embedding holds something other than finite numbers."""


class RequestTimeout(InferenceError):
    """One of the time limits was passed."""

    retryable = True


class GenerationTimeout(RequestTimeout):
    """The request showed no progress for `request_timeout_seconds`, or the server answered 408."""


class ReadTimeout(RequestTimeout):
    """The server was silent for `http.read_seconds`."""


class ConnectionFailed(InferenceError):
    """There was no connection, or it broke."""

    retryable = True


class ConnectionLost(ConnectionFailed):
    """The connection broke after the request was sent."""


class ConnectionPoolExhausted(ConnectionFailed):
    """Nothing was sent, because no connection came free within `limits.wait_seconds`."""


class ServerUnreachable(ConnectionFailed):
    """The request never reached the server."""

    exit_code = 3


class DnsResolutionFailed(ServerUnreachable):
    """The server's name has no address."""


class TlsError(ServerUnreachable):
    """The server's certificate is not trusted, or the two sides share no protocol."""

    retryable = False


class ConnectionTimeout(ServerUnreachable, RequestTimeout):
    """No connection was made within `http.connect_seconds`."""


class RateLimitError(InferenceError):
    """Nothing was sent, because of the client's own limits."""

    retryable = True


class WaitQueueFull(RateLimitError, QueueFull):
    """As many requests wait in the client as may."""


class ConcurrencyExceeded(RateLimitError):
    """Every connection is in use, and `limits.max_waiting` is 0."""


class CircuitOpen(InferenceError):
    """Nothing was sent, because every server that offers the model is unhealthy."""

    exit_code = 3
