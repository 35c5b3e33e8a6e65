"""Connecting to Redis, and saying plainly when that fails."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
import redis.asyncio

from forebay.errors import ConfigurationError, QueueError, RedisUnreachable

logger = logging.getLogger(__name__)

OLDEST_REDIS = (6, 2)
RECONNECT_SECONDS = 0.5
SOCKET_TIMEOUT_SECONDS = 10

TROUBLE = (redis.RedisError, OSError)
"""All that a call to Redis can raise."""

# A client made from a URL repeats no command by itself, and the callers rely on that: they have to see each
# lost reply.
_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "socket_connect_timeout": 3,
    "socket_keepalive": True,
    "max_connections": 2**16,
}


def connect(url: str) -> redis.Redis:
    return redis.Redis.from_url(url, socket_timeout=SOCKET_TIMEOUT_SECONDS, **_OPTIONS)


class _AsyncRedis(redis.asyncio.Redis):
    """Times its commands itself. redis-py would use `asyncio.wait_for`, which in Python 3.11 can swallow a
    cancellation, and a task that is never cancelled keeps a worker or a run from stopping."""

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            async with asyncio.timeout(SOCKET_TIMEOUT_SECONDS):
                return await super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        except TimeoutError:
            raise redis.TimeoutError(f"No answer within {SOCKET_TIMEOUT_SECONDS} s.") from None


def connect_async(url: str) -> redis.asyncio.Redis:
    return _AsyncRedis.from_url(url, socket_timeout=None, **_OPTIONS)


def public_url(url: str) -> str:
    """The URL without its user, password and options."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def verifying_tls(url: str) -> str:
    """kombu alone among the clients skips the check of the certificate unless the URL asks for it."""
    parts = urlsplit(url)
    if parts.scheme != "rediss" or "ssl_cert_reqs" in parts.query:
        return url
    return f"{url}{'&' if parts.query else '?'}ssl_cert_reqs=required"


def unreachable(url: str, cause: BaseException) -> RedisUnreachable:
    return RedisUnreachable(f"Redis unreachable at {public_url(url)}: {cause}")


@contextmanager
def translated_errors(url: str) -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise _translate(url, error) from None


def _translate(url: str, error: BaseException) -> QueueError:
    if isinstance(error, redis.ResponseError):
        return QueueError(f"Redis at {public_url(url)} refused a command: {error}")
    return unreachable(url, error)


def check_redis(url: str) -> None:
    """Raise unless a Redis that is new enough answers."""
    try:
        with connect(url) as client:
            version = str(client.info("server")["redis_version"])
    except TROUBLE as error:
        raise unreachable(url, error) from None
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"Bad setting redis_url: {error}") from None
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_REDIS:
        raise ConfigurationError(f"Redis at {public_url(url)} is version {version}; Forebay needs 6.2 or later")


class OutageLog:
    """Logs the start and the end of an outage, and not each failed call in between."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._is_down = False

    def failed(self, error: BaseException) -> None:
        if not self._is_down:
            logger.warning("%s Trying again until it answers.", _translate(self._url, error))
        self._is_down = True

    def succeeded(self) -> None:
        if self._is_down:
            logger.warning("Redis at %s answers again", public_url(self._url))
        self._is_down = False
