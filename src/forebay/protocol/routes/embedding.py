"""The route whose replies are vectors."""

import math
from typing import Any

from forebay import errors
from forebay.humanize import counted
from forebay.protocol.replies import unpack_vector
from forebay.protocol.requests import Body
from forebay.protocol.routes.base import Json, Route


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

    def is_final(self, reply: Json) -> bool:
        return all(isinstance(item, dict) and item.get("index") == number for number, item in enumerate(reply["data"]))

    def answers(self, reply: Json) -> list[Json]:
        return [{"content": item["embedding"]} for item in reply["data"]]

    def _parse_constant(self, constant: str) -> None:
        """Read NaN and the infinities as null, since no number may stand in for a part of a vector."""


def _is_finite(vector: Any, request: Body) -> bool:
    try:
        numbers = unpack_vector(vector, request.get("embed_dtype"), request.get("endianness"))
        return isinstance(numbers, list) and bool(numbers) and math.isfinite(sum(numbers))
    except errors.InvalidParameters:
        # Its type is one that only the caller can decode.
        return bool(vector)
    except (errors.UnexpectedFormat, TypeError, OverflowError):
        return False
