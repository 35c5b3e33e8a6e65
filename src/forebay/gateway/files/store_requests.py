"""Answers the commands that reach the gateway's store through Redis, to hand a batch over or to download results."""

import asyncio
import json
import re
from collections.abc import Sequence

from forebay.batch.remote_store import DONE, FAILED, GONE, REQUESTS, ContentGone, Range, push, reply_key
from forebay.gateway.files.store import Gone, Store, StoreFailed
from forebay.queue.connection import AsyncRedis
from forebay.queue.outages import wait_for_redis
from forebay.session.session import BLOCK_SECONDS

_WRITABLE = re.compile(r"journals/batch_[0-9a-f]+/input-[0-9a-f]+-[0-9]+")
_READABLE = re.compile(r"files/file-[0-9a-f]+|journals/batch_[0-9a-f]+/[0-9a-f-]+\.[a-z]+")


def read_for_download(store: Store, ranges: Sequence[Range]) -> bytes:
    try:
        return store.read_ranges(ranges)
    except Gone as error:
        raise ContentGone(str(error)) from None


async def serve_store_requests(client: AsyncRedis, store: Store) -> None:
    async def serve_one() -> None:
        if popped := await client.execute_command("BLPOP", REQUESTS, BLOCK_SECONDS):
            line, _, content = popped[1].partition(b"\n")
            request = json.loads(line)
            key, reply = reply_key(request["id"]), await asyncio.to_thread(_answer, store, request, content)
            await push(key, reply).send(client)

    while True:
        await wait_for_redis(serve_one)


def _answer(store: Store, request: dict[str, str], content: bytes) -> bytes:
    ranges = [Range._make(part) for part in request.get("read", ())]
    try:
        if _WRITABLE.fullmatch(request.get("put", "")):
            store.put(request["put"], content)
            return DONE
        if ranges and all(_READABLE.fullmatch(part.name) for part in ranges):
            return DONE + store.read_ranges(ranges)
    except StoreFailed as error:
        return (GONE if isinstance(error, Gone) else FAILED) + str(error).encode(errors="replace")
    return FAILED + b"it has no such request"
