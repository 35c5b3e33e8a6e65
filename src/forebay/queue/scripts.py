"""Loading the Lua scripts and sending one call of a script."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from math import inf
from pathlib import Path
from typing import Any, Generic, TypeVar

from redis.exceptions import NoScriptError, ResponseError

from forebay.errors import ScriptFailed
from forebay.queue.assembly import assemble
from forebay.queue.connection import AsyncRedis, Redis, is_transient

logger = logging.getLogger(__name__)

T = TypeVar("T")

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@cache
def _load(name: str) -> tuple[str, str]:
    """Return a script's source and its SHA-1."""
    source = assemble(name, _read)
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


def _read(name: str) -> str:
    return _lua_files()[name]


@cache
def _lua_files() -> dict[str, str]:
    """Return each Lua file's text by its name. All are read at once, or an upgrade could mix old and new ones."""
    return {path.stem: path.read_text(encoding="utf-8") for path in Path(__file__).parents[1].glob("*/lua/**/*.lua")}


def in_batches(
    items: Iterable[T], size_of: Callable[[T], int], most_bytes: int, most: float = inf
) -> Iterator[list[T]]:
    """Split items into lists, each of which ends when it has `most` items or has reached `most_bytes`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= most_bytes or len(batch) >= most:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Blobs(list[bytes]):
    """Messages and results, which travel beside a call's JSON."""

    def add(self, blob: bytes) -> int:
        """Add a blob, and return its index in ARGV."""
        self.append(blob)
        return len(self) + 1


@dataclass(slots=True)
class ScriptCall(Generic[T]):
    """One call of a script, which can be sent over a blocking or an asyncio connection."""

    script: str
    fields: dict[str, Any]
    parse: Callable[[Any], T]
    blobs: Blobs = field(default_factory=Blobs)
    is_durable: bool = False
    """Whether someone acts on the reply, so that with `wait_replicas` the call has to outlive a failover."""

    def run(self, client: Redis) -> T:
        source, sha = _load(self.script)
        execute = client.durably if self.is_durable else client.execute_command
        arguments = self._arguments()
        try:
            try:
                return self.parse(execute("EVALSHA", sha, 0, *arguments))
            except NoScriptError:
                return self.parse(execute("EVAL", source, 0, *arguments))
        except ResponseError as error:
            raise self._explained(error) from None

    async def send(self, client: AsyncRedis) -> T:
        source, sha = _load(self.script)
        execute = client.durably if self.is_durable else client.execute_command
        arguments = self._arguments()
        try:
            try:
                return self.parse(await execute("EVALSHA", sha, 0, *arguments))
            except NoScriptError:
                return self.parse(await execute("EVAL", source, 0, *arguments))
        except ResponseError as error:
            raise self._explained(error) from None

    def _explained(self, error: ResponseError) -> Exception:
        """Return ScriptFailed for a fault that a retry cannot mend, or the error itself for a state that will pass."""
        _, is_marked, cause = str(error).partition("SCRIPTFAILED ")
        if not is_marked or is_transient(error):
            return error
        failure = ScriptFailed(f"The queue's script {self.script!r} failed in Redis: {cause}")
        logger.error("%s", failure)
        return failure

    def _arguments(self) -> list[bytes]:
        return [_encode(self.fields).encode(), *self.blobs]
