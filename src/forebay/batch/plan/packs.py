"""Puts small embedding rows into one request, and takes its reply apart again."""

import json
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from forebay.batch.items import Request
from forebay.errors import ResponseError
from forebay.protocol.replies import unpack_vector

PACK_ROWS = 64
PACK_CHARACTERS = 32_768
"""A pack is closed at this length, which a server reads in about one step."""
_LONGEST_TEXT = 4096
_OF_THE_ENCODING = ("embed_dtype", "endianness")


def pack_kind(request: Request) -> str | None:
    """Return what rows need to have in common to share this one's request, or None if it goes alone."""
    text = request.body.get("input")
    if not request.route.embeds or not (isinstance(text, str) and 0 < len(text) <= _LONGEST_TEXT):
        return None
    return None if "messages" in request.body else json.dumps(request.body | {"input": None})


def packed(requests: Sequence[Request], *, is_plain: bool) -> Request:
    body = requests[0].body | {"input": [request.body["input"] for request in requests]}
    is_encoded = _wants_floats(requests[0]) and not is_plain
    # It is a quarter of the bytes, and far less work for the server, the worker and Redis.
    return Request(requests[0].route, body | {"encoding_format": "base64"} if is_encoded else body)


def unpacked(requests: Sequence[Request], reply: Any) -> list[dict[str, Any]] | None:
    """Return the reply that each row would have had alone, or None if the vectors cannot be told apart for certain."""
    items = reply.get("data") if isinstance(reply, dict) else None
    if not isinstance(items, list) or not all(isinstance(item, dict) and "embedding" in item for item in items):
        return None
    by_index = {item["index"]: item for item in items if isinstance(item.get("index"), int)}
    if not any("index" in item for item in items):
        by_index = dict(enumerate(items))
    if len(items) != len(requests) or by_index.keys() != set(range(len(requests))):
        return None
    replies, is_decoded = [], _wants_floats(requests[0])
    for index, tokens in enumerate(_shares(requests[0].route.usage(reply).input_tokens, requests)):
        try:
            vector = by_index[index]["embedding"]
            item = by_index[index] | {
                "index": 0,
                "embedding": unpack_vector(vector, None, None) if is_decoded else vector,
            }
        except ResponseError:
            return None
        usage = (
            {"usage": reply["usage"] | {"prompt_tokens": tokens, "total_tokens": tokens}} if tokens is not None else {}
        )
        replies.append(reply | {"data": [item]} | usage)
    return replies


def _wants_floats(request: Request) -> bool:
    return request.body.get("encoding_format") in (None, "float") and not any(map(request.body.get, _OF_THE_ENCODING))


def _shares(tokens: int, requests: Sequence[Request]) -> list[int | None]:
    """Divide the tokens by the lengths of the texts, so that the shares add up. A reply gives only their sum."""
    ends = [0, *accumulate(len(request.body["input"]) for request in requests)]
    return [tokens * end // ends[-1] - tokens * start // ends[-1] if tokens else None for start, end in pairwise(ends)]
