"""Loading the Lua scripts and sending one call of a script."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any, Generic, TypeVar

import redis
import redis.asyncio
from redis.exceptions import NoScriptError

T = TypeVar("T")


@cache
def _load(name: str) -> tuple[str, str]:
    folder = files(__package__) / "lua"
    keys, shared, script, closing = (
        (folder / f"{part}.lua").read_text(encoding="utf-8") for part in ("keys", "shared", name, "closing")
    )
    source = f"{keys}\n{shared}\nlocal function script()\n{script}\nend\n{closing}"
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


class Blobs(list[bytes]):
    """Messages and results, which travel beside a call's JSON."""

    def add(self, blob: bytes) -> int:
        """Returns the blob's index in ARGV."""
        self.append(blob)
        return len(self) + 1


@dataclass(slots=True)
class Call(Generic[T]):
    """One call of a script, which can be sent over a blocking or an asyncio connection."""

    script: str
    fields: dict[str, Any]
    parse: Callable[[Any], T]
    blobs: Blobs = field(default_factory=Blobs)

    def run(self, client: redis.Redis) -> T:
        source, sha = _load(self.script)
        arguments = self._arguments()
        try:
            return self.parse(client.evalsha(sha, 0, *arguments))
        except NoScriptError:
            return self.parse(client.eval(source, 0, *arguments))

    async def send(self, client: redis.asyncio.Redis) -> T:
        source, sha = _load(self.script)
        arguments = self._arguments()
        try:
            return self.parse(await client.evalsha(sha, 0, *arguments))
        except NoScriptError:
            return self.parse(await client.eval(source, 0, *arguments))

    def _arguments(self) -> list[bytes]:
        return [json.dumps(self.fields).encode(), *self.blobs]
