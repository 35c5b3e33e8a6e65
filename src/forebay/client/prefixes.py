"""Which server has seen how much of a prompt's opening. It is a guess at the servers' caches, from what was sent."""

import json
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from forebay.protocol.requests import Body

BLOCK = 256
"""In characters: about 64 tokens."""
_LONGEST_OPENING = 256 * BLOCK
_MOST_BLOCKS = 32_768
"""For each server: 2 million tokens, which is more than most caches hold, in about 4 MB."""


def opening_of(body: Body) -> str:
    """The start of the prompt, in about the order in which a chat template lays it out."""
    opening = ""
    for text in _texts(body):
        opening += text[: _LONGEST_OPENING - len(opening)]
        if len(opening) >= _LONGEST_OPENING:
            break
    return opening


def blocks_of(opening: str, model: str) -> list[int]:
    """Each hash covers all that comes before its block too, as the cache's own do."""
    chain = hash(model)
    return [chain := hash((chain, opening[at : at + BLOCK])) for at in range(0, len(opening) - BLOCK + 1, BLOCK)]


class SeenBlocks:
    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def match(self, blocks: list[int]) -> int:
        return next((count for count, block in enumerate(blocks) if block not in self._blocks), len(blocks))

    def add(self, blocks: list[int]) -> None:
        # Backwards, so that the end of a prompt is forgotten before its start.
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > _MOST_BLOCKS:
            self._blocks.popitem(last=False)


def _texts(body: Body) -> Iterator[str]:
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
