"""Connecting to Redis, and saying plainly when that fails."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import hiredis
import redis
import redis.asyncio
from redis.asyncio.connection import AbstractConnection
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import AskError, ClusterDownError, NoPermissionError, ReadOnlyError
from redis.retry import Retry

from forebay.errors import ConfigurationError, ForebayError, QueueError, QueueFull, RedisUnreachable
from forebay.settings.redis_url import RedisUrl, parse_redis_url, public_url

OLDEST_REDIS = (6, 2)
RECONNECT_SECONDS = 0.5
SOCKET_TIMEOUT_SECONDS = 10

REDIS_ERRORS = (redis.RedisError, OSError)
"""What a call raises while Redis is away or refuses writes. A fault inside a script is a ScriptFailed instead."""

_SENTINEL_SECONDS = 1
_REPLICA_WAIT_MS = 2000

# A client made from a URL or a pool repeats no command by itself, and the callers rely on that: they have to see each
# lost reply.
_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "socket_connect_timeout": 3,
    "socket_keepalive": True,
    "max_connections": 2**16,
}


class Redis(redis.Redis):
    wait_replicas = 0

    def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        except redis.ResponseError as error:
            if _is_from_a_replica(error):
                self.connection_pool.disconnect(inuse_connections=False)
            raise

    def durably(self, *command: Any) -> Any:
        """Return the reply only once `wait_replicas` replicas have all that the master had when it gave it."""
        if not self.wait_replicas:
            return self.execute_command(*command)
        replies = _with_wait(self.pipeline(transaction=False), command, self.wait_replicas).execute(False)
        if not _is_confirmed(replies, self.wait_replicas):
            self.connection_pool.disconnect(inuse_connections=False)
        return _confirmed_reply(replies, self.wait_replicas)


class AsyncRedis(redis.asyncio.Redis):
    """An asyncio client that times its own commands. redis-py would use `asyncio.wait_for`, which in Python 3.11 can
    swallow a cancellation and so keep a worker or a run from stopping."""

    wait_replicas = 0
    sentinels: redis.asyncio.Sentinel | None = None
    _kept: AbstractConnection | None = None
    """A connection that is kept out of the pool between scripts, since the pool costs more than a short script does."""

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            async with asyncio.timeout(SOCKET_TIMEOUT_SECONDS):
                # A Sentinel's pool has to have all its connections, to drop them when the master changes.
                if args[0] == "EVALSHA" and not self.sentinels:
                    return await self._evaluate(args)
                return await super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        except TimeoutError:
            raise _no_answer() from None
        except redis.ResponseError as error:
            if _is_from_a_replica(error):
                await self._give_back()
                await self.connection_pool.disconnect(inuse_connections=False)
            raise

    async def durably(self, *command: Any) -> Any:
        if not self.wait_replicas:
            return await self.execute_command(*command)
        try:
            async with asyncio.timeout(SOCKET_TIMEOUT_SECONDS):
                replies = await _with_wait(self.pipeline(transaction=False), command, self.wait_replicas).execute(False)
        except TimeoutError:
            raise _no_answer() from None
        if not _is_confirmed(replies, self.wait_replicas):
            await self.connection_pool.disconnect(inuse_connections=False)
        return _confirmed_reply(replies, self.wait_replicas)

    async def aclose(self, close_connection_pool: bool | None = None) -> None:
        await super().aclose(close_connection_pool)
        if self.sentinels:
            await self.sentinels.aclose()

    async def _evaluate(self, command: tuple[Any, ...]) -> Any:
        if self._kept and not await _is_quiet(self._kept):
            await self._give_back()
        connection, self._kept = self._kept, None
        connection = connection or await self.connection_pool.get_connection()
        try:
            await connection.send_packed_command(hiredis.pack_command(command), check_health=False)
            return await connection.read_response()
        finally:
            if self._kept:
                await self.connection_pool.release(connection)
            else:
                self._kept = connection

    async def _give_back(self) -> None:
        connection, self._kept = self._kept, None
        if connection:
            await self.connection_pool.release(connection)


async def _is_quiet(connection: AbstractConnection) -> bool:
    """Return whether the connection is open and has nothing to read. It does not wait, so no other task runs."""
    try:
        return connection.is_connected and not await connection.can_read()
    except REDIS_ERRORS:
        return False


def connect(url: str) -> Redis:
    parts = parse_redis_url(url)
    options: dict[str, Any] = _OPTIONS | {"socket_timeout": SOCKET_TIMEOUT_SECONDS}
    if parts.master_name:
        sentinel = redis.Sentinel(parts.hosts, sentinel_kwargs=sentinel_options(parts))
        client = cast(Redis, sentinel.master_for(parts.master_name, Redis, **options | master_options(parts)))
    else:
        client = cast(Redis, Redis.from_url(parts.for_redis_py, **options))
    client.wait_replicas = parts.wait_replicas
    return client


def connect_async(url: str) -> AsyncRedis:
    parts = parse_redis_url(url)
    options: dict[str, Any] = _OPTIONS | {"socket_timeout": None}
    if parts.master_name:
        # The asyncio Sentinel repeats nothing by itself.
        sentinel = redis.asyncio.Sentinel(parts.hosts, sentinel_kwargs=_without(sentinel_options(parts), "retry"))
        client = cast(AsyncRedis, sentinel.master_for(parts.master_name, AsyncRedis, **options | master_options(parts)))
        client.sentinels = sentinel
    else:
        client = cast(AsyncRedis, AsyncRedis.from_url(parts.for_redis_py, **options))
    client.wait_replicas = parts.wait_replicas
    return client


def tls_options(parts: RedisUrl) -> dict[str, Any]:
    return {name: value for name, value in master_options(parts).items() if name.startswith("ssl_")}


def master_options(parts: RedisUrl) -> dict[str, Any]:
    return _without(dict(parse_url(parts.for_redis_py)), "host", "port", "connection_class") | {"ssl": parts.is_tls}


def sentinel_options(parts: RedisUrl) -> dict[str, Any]:
    """Return the options for reaching a Sentinel. The timeouts are short, as a silent one only delays the next."""
    return {
        "protocol": 2,
        "socket_timeout": _SENTINEL_SECONDS,
        "socket_connect_timeout": _SENTINEL_SECONDS,
        "retry": Retry(NoBackoff(), 0),
        "ssl": parts.is_tls,
        **tls_options(parts),
        **parts.sentinel_login,
    }


def _without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _with_wait(pipeline: Any, command: Sequence[Any], replicas: int) -> Any:
    # WAIT covers only what this connection has sent to the replicas, so it is given something to send.
    pipeline.execute_command(*command).execute_command("PUBLISH", "forebay:v1:nothing", "")
    return pipeline.execute_command("WAIT", replicas, _REPLICA_WAIT_MS)


def _is_confirmed(replies: list[Any], replicas: int) -> bool:
    """Return whether enough replicas have the write. If not, the master may have changed, so reconnect."""
    return isinstance(replies[-1], int) and replies[-1] >= replicas


def _confirmed_reply(replies: list[Any], replicas: int) -> Any:
    if isinstance(replies[0], Exception):
        raise replies[0]
    if not _is_confirmed(replies, replicas):
        raise redis.ConnectionError(f"wait_replicas is {replicas}, and WAIT answered {replies[-1]}.")
    return replies[0]


def _no_answer() -> redis.TimeoutError:
    return redis.TimeoutError(f"No answer within {SOCKET_TIMEOUT_SECONDS} s.")


# Redis 6.2 wraps a script's errors in one of its own, so these two go by the words.
def _is_from_a_replica(error: BaseException) -> bool:
    return isinstance(error, ReadOnlyError) or "against a read only replica" in str(error)


def _is_from_a_cluster(error: BaseException) -> bool:
    signs = ("in cluster mode", "in a cluster node", "the cluster is down", "hash to the same slot")
    return isinstance(error, AskError | ClusterDownError) or any(sign in str(error) for sign in signs)


def _cluster(url: str) -> ConfigurationError:
    return ConfigurationError(
        f"{public_url(url)} is a Redis Cluster, which Forebay cannot use. Name one Redis, or its Sentinels. "
        "At a managed service, turn cluster mode off."
    )


def is_full(error: BaseException) -> bool:
    return isinstance(error, redis.ResponseError) and "used memory > 'maxmemory'" in str(error)


def is_transient(error: BaseException) -> bool:
    """Return whether a script was stopped by a state of Redis that refuses all writes for a while."""
    return is_full(error) or _is_from_a_replica(error) or any(word in str(error) for word in ("MISCONF", "NOREPLICAS"))


def unreachable(url: str, cause: BaseException) -> RedisUnreachable:
    return RedisUnreachable(f"Redis unreachable at {public_url(url)}: {cause}")


@contextmanager
def translated_errors(url: str) -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise translate(url, error) from None


def translate(url: str, error: BaseException) -> ForebayError:
    if _is_from_a_cluster(error):
        return _cluster(url)
    if is_full(error):
        return QueueFull(
            f"Redis at {public_url(url)} is at its maxmemory, and takes no new job. Accepted jobs still run. "
            "Room comes back as results are forgotten or expire, or when maxmemory is raised."
        )
    if _is_from_a_replica(error):
        return RedisUnreachable(f"Redis at {public_url(url)} is a read-only replica, and Forebay needs the master.")
    if isinstance(error, redis.ResponseError):
        return QueueError(f"Redis at {public_url(url)} refused a command: {error}")
    return unreachable(url, error)


def server_info(client: Redis, section: str) -> dict[str, Any]:
    """Return a section of INFO, which is empty for an ACL user who may not run that command."""
    try:
        return dict(client.info(section))
    except NoPermissionError:
        return {}


def check_redis(url: str) -> None:
    """Raise unless a Redis that is new enough answers."""
    try:
        with connect(url) as client:
            client.ping()
            info = server_info(client, "server") or _greeting(client)
    except REDIS_ERRORS as error:
        raise (_cluster(url) if _is_from_a_cluster(error) else unreachable(url, error)) from None
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"Bad setting redis_url: {str(error).partition('() got ')[2] or error}") from None
    mode = info.get("redis_mode") or info.get("server_mode")
    if mode == "cluster":
        raise _cluster(url)
    if mode == "sentinel":
        raise ConfigurationError(f"{public_url(url)} is a Sentinel. Name it as redis+sentinel://HOST:PORT/MASTER/0")
    version = str(info.get("redis_version", ""))
    if version and tuple(int(part) for part in version.split(".")[:2]) < OLDEST_REDIS:
        raise ConfigurationError(f"Redis at {public_url(url)} is version {version}; Forebay needs 6.2 or later")


def _greeting(client: Redis) -> dict[str, Any]:
    """Return the mode and the version as INFO names them, from HELLO, which every user may run."""
    try:
        reply = [each.decode() if isinstance(each, bytes) else each for each in client.execute_command("HELLO", 2)]
    except redis.ResponseError:
        return {}
    return {f"redis_{name}": value for name, value in zip(reply[::2], reply[1::2], strict=True)}
