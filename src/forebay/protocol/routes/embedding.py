"""The route whose replies are vectors."""

import math
from typing import Any

import msgspec

from forebay import errors
from forebay.humanize import counted
from forebay.protocol.replies import unpack_vector
from forebay.protocol.requests import Body
from forebay.protocol.routes.base import Json, Route


class _UnreadItem(msgspec.Struct):
    index: int
    embedding: msgspec.Raw


class _UnreadReply(msgspec.Struct):
    """A reply whose vectors are only checked to be JSON. Making their numbers would take most of a job's time."""

    data: list[_UnreadItem]
    id: Any = None
    model: Any = None
    usage: Any = None
    metrics: Any = None


_decode_unread = msgspec.json.Decoder(_UnreadReply).decode
# A text, an object, null, true and false each have one of these. The last is an exponent that no server writes.
_NOT_IN_NUMBERS = b'"{luE'


class EmbeddingRoute(Route):
    embeds = True

    def check_shape(self, request: Body, reply: Json) -> None:
        """Raise unless there is one finite vector for each input. It also puts the reply's vectors in order."""
        items = reply["data"] = self._items(reply, "vectors")
        if len(items) != (asked := self.count_inputs(request)):
            message = f"The reply has {counted(len(items), 'vector')} for {counted(asked, 'input')}"
            raise errors.InvalidVector(message, 200, reply)
        for number, item in enumerate(items, 1):
            if not _is_finite(item.get("embedding"), request):
                which = f"Vector {number}" if len(items) > 1 else "The vector"
                raise errors.InvalidVector(f"{which} is empty, or holds NaN, null or an infinite number", 200, reply)

    def skim(self, request: Body, content: bytes) -> Json | None:
        try:
            reply = _decode_unread(content)
        except (ValueError, RecursionError):
            return None
        is_in_order = [item.index for item in reply.data] == list(range(self.count_inputs(request)))
        if not (is_in_order and content.isascii() and all(_is_plain(bytes(item.embedding)) for item in reply.data)):
            return None
        return msgspec.structs.asdict(reply) | {"data": [{"embedding": [0]} for _ in reply.data]}

    def answers(self, reply: Json) -> list[Json]:
        return [{"content": item["embedding"]} for item in reply["data"]]

    def _parse_constant(self, constant: str) -> None:
        """Read NaN and the infinities as null, since no number may stand in for a part of a vector."""


def _is_plain(vector: bytes) -> bool:
    """Return whether valid JSON is a list of one or more numbers, none with an exponent that could make it infinite."""
    is_flat = vector.rfind(b"[") == 0 and bool(vector[1:64].strip(b"] \t\r\n"))
    # `find` passes over the digits ten times as fast as `split` or a pattern does.
    exponent = vector.find(b"e")
    while exponent >= 0 and vector.startswith(b"e-", exponent):
        exponent = vector.find(b"e", exponent + 1)
    return is_flat and exponent < 0 and not any(byte in vector for byte in _NOT_IN_NUMBERS)


def _is_finite(vector: Any, request: Body) -> bool:
    try:
        numbers = unpack_vector(vector, request.get("embed_dtype"), request.get("endianness"))
        return isinstance(numbers, list) and bool(numbers) and math.isfinite(sum(numbers))
    except errors.InvalidParameters:
        # Its type is one that only the caller can decode.
        return bool(vector)
    except (errors.UnexpectedFormat, TypeError, OverflowError):
        return False
