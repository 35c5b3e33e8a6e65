"""Where responses are kept. A part goes to Redis first, which is quick, and from there to the gateway's store."""

import asyncio
import json
import re
import secrets
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from forebay import strict_json
from forebay.batch.remote_store import Range
from forebay.gateway.files.records import Item, scope_of
from forebay.gateway.files.store import Store, content_of
from forebay.queue.connection import AsyncRedis
from forebay.queue.records import encode_name
from forebay.queue.scripts import Blobs, ScriptCall
from forebay.settings.schema import GatewaySettings

Part = Literal["input", "response", "queued", "events"]
PARTS: tuple[Part, ...] = ("input", "response", "queued", "events")
RESPONSE_ID = re.compile(r"resp_[0-9a-f]{48}")
_LARGEST_HELD_BYTES = 2**18
_SETTLED_AT_ONCE = 4
_SMALL_BYTES = 2**16
"""A part of up to this size is read on the loop, in less time than a thread takes to start."""


def new_id() -> str:
    return f"resp_{secrets.token_hex(24)}"


@dataclass(frozen=True)
class KeptResponse:
    item: Item
    is_queued: bool
    """Whether its job has yet to end."""
    held: Mapping[Part, bytes]
    """Those of the parts that were asked for which Redis has."""

    def has(self, part: Part) -> bool:
        return f"part:{part}" in self.item.fields

    def size_of(self, part: Part) -> int:
        """Return the size of a part as JSON."""
        return int(self.item.fields[f"size:{part}"])

    @property
    def is_unsettled(self) -> bool:
        """Whether its job has ended, and the outcome is yet to be kept."""
        return not (self.is_queued or self.has("response"))


@dataclass(frozen=True)
class Responses:
    client: AsyncRedis
    store: Store
    settings: GatewaySettings
    settling: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_SETTLED_AT_ONCE))
    """Bounds how many whole streams are in memory to be kept."""

    async def find(self, tenant: str | None, response_id: str, parts: Sequence[Part]) -> KeptResponse | None:
        """Return a tenant's response, ready to give these parts. With no tenant, it is anyone's."""

        def parse(reply: list[Any] | None) -> KeptResponse | None:
            held = {part: blob for part, blob in zip(parts, reply[2], strict=True) if blob} if reply else {}
            return KeptResponse(Item.parse(reply[0]), bool(reply[1]), held) if reply else None

        fields = {"tenant": scope_of(tenant), "id": response_id, "parts": parts}
        is_an_id = RESPONSE_ID.fullmatch(response_id)
        return await ScriptCall("read_response", fields, parse).send(self.client) if is_an_id else None

    async def read(self, kept: KeptResponse, part: Part) -> Any:
        if (blob := kept.held.get(part)) is None:
            name, size = (kept.item.fields[f"{kind}:{part}"] for kind in ("object", "part"))
            whole = Range(f"{content_of(kept.item.id)}/{name}", 0, int(size))
            blob = await asyncio.to_thread(self.store.read_ranges, [whole])
        return _unpacked(blob) if kept.size_of(part) <= _SMALL_BYTES else await asyncio.to_thread(_unpacked, blob)

    async def keep(self, response_id: str, parts: Mapping[Part, Any], *, tenant: str | None, is_small: bool) -> None:
        """Add parts to a response. With a tenant, it is a new one."""
        packed, sizes = _packed(parts) if is_small else await asyncio.to_thread(_packed, parts)
        size, blobs = sum(map(len, packed.values())), Blobs()
        fields = {"id": response_id, "tenant": tenant is not None and encode_name(tenant), "bytes": size}
        fields |= {"keep_seconds": self.settings.keep_seconds, "most_items": self.settings.max_items}

        async def add(place: str, places: Mapping[Part, Any]) -> bytes:
            listed = [
                {"name": part, "bytes": len(packed[part]), "size": sizes[part], place: places.get(part, False)}
                for part in packed
            ]
            call = ScriptCall("keep_response", fields | {"parts": listed}, bytes, blobs, is_durable=True)
            return await call.send(self.client)

        if (
            await add("blob", {part: blobs.add(packed[part]) for part in packed if size <= _LARGEST_HELD_BYTES})
            == b"full"
        ):
            blobs.clear()
            if await add("object", await self._put(response_id, packed)) == b"gone":
                await asyncio.to_thread(self.store.remove, content_of(response_id))

    async def take_unsettled(self, most: int) -> list[str]:
        return [each.decode() for each in await ScriptCall("take_unsettled", {"most": most}, list).send(self.client)]

    async def move_to_store(self, response_id: str) -> None:
        """Move the parts that Redis has to the store, which leaves the response settled."""
        kept = await self.find(None, response_id, PARTS)
        objects = await self._put(response_id, kept.held if kept else {})
        call = ScriptCall("settle_response", {"id": response_id, "objects": objects}, bool)
        if not await call.send(self.client) and objects:
            await asyncio.to_thread(self.store.remove, content_of(response_id))

    async def _put(self, response_id: str, packed: Mapping[Part, bytes]) -> dict[Part, str]:
        # Each writer has names of its own, so a slow one cannot cut short an object that is being read.
        names = {part: f"{part}-{secrets.token_hex(6)}" for part in packed}
        folder = content_of(response_id)
        await asyncio.gather(
            *(asyncio.to_thread(self.store.put, f"{folder}/{names[part]}", packed[part]) for part in names)
        )
        return names


def _packed(parts: Mapping[Part, Any]) -> tuple[dict[Part, bytes], dict[Part, int]]:
    """Return each part compressed, and its size as JSON."""
    texts = {part: strict_json.dumps(value).encode() for part, value in parts.items()}
    return {part: zlib.compress(texts[part], 1) for part in texts}, {part: len(texts[part]) for part in texts}


def _unpacked(blob: bytes) -> Any:
    return json.loads(zlib.decompress(blob))
