"""A prompt's opening, by which prefix affinity guesses at what the servers have cached."""

import json
from collections.abc import Iterator
from typing import Any

from forebay.protocol.requests import Body
from forebay.protocol.salts import SALT

BLOCK = 256
"""In characters: about 64 tokens."""
_LONGEST_PREFIX = 256 * BLOCK
MOST_BLOCKS = 32_768
"""For each server: 2 million tokens, which is more than most caches hold, in about 4 MB."""


def prefix_of(body: Body) -> str:
    """The start of the prompt, in about the order in which a chat template lays it out."""
    prefix = ""
    for text in _texts(body):
        prefix += text[: _LONGEST_PREFIX - len(prefix)]
        if len(prefix) >= _LONGEST_PREFIX:
            break
    return prefix


def _texts(body: Body) -> Iterator[str]:
    # Only requests with the same salt share a prefix.
    if body.get(SALT):
        yield _text(body[SALT])
    if body.get("tools"):
        yield _text(body["tools"])
    for message in body.get("messages") or ():
        content = message.get("content")
        for part in content if isinstance(content, list) else [content]:
            yield _text(part.get("text") or part if isinstance(part, dict) else part)
    if prompt := body.get("prompt"):
        yield _text(prompt)


def _text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value)
    except (TypeError, ValueError, RecursionError):
        # The request is refused for this when it is encoded.
        return ""
