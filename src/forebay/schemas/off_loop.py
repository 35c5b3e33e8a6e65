"""Holding answers to a schema for code on an event loop, where no timer can stop a pattern that runs away."""

import asyncio
import atexit
import json
import os
from functools import cache
from typing import Any

from forebay.schemas.checking import CHECK_SECONDS, Json, SchemaMismatch, mismatch_of
from forebay.system.process_pool import ChildDied, Message, ProcessPool, serve

_PROCESSES = 2
_MEMORY_BYTES = 2**30
_SECONDS = 60 * CHECK_SECONDS


async def reason_against(schema: Json, texts: list[str]) -> str | None:
    """Return why one of the answers does not fit. A schema with a pattern is applied in a child process."""
    if '"pattern' not in json.dumps(schema):
        return _reason(mismatch_of(schema, texts))
    pool, request = _pool(), {"schema": schema, "texts": texts}
    try:
        reply, _ = await asyncio.wrap_future(pool.submit(pool.ask, request, b"", _SECONDS))
    except ChildDied:
        return "it takes too much time or memory to check"
    reason: str | None = reply["reason"]
    return reason


@cache
def _pool() -> ProcessPool:
    pool = ProcessPool(__name__, _PROCESSES, _MEMORY_BYTES)
    atexit.register(pool.close)
    os.register_at_fork(after_in_child=_pool.cache_clear)
    return pool


def _reason(mismatch: SchemaMismatch | None) -> str | None:
    return None if mismatch is None else str(mismatch)


def _answer(request: dict[str, Any], _: bytes) -> Message:
    return {"reason": _reason(mismatch_of(request["schema"], request["texts"]))}, b""


if __name__ == "__main__":
    serve(_answer)
