"""Prefix caches like that of vLLM: the start of a prompt, its blocks, and which blocks have been seen."""

from collections import OrderedDict
from collections.abc import Iterator

from forebay.protocol.prompts import as_text
from forebay.protocol.requests import SALT, Body

BLOCK = 256
"""The length of a block in characters, which is about 64 tokens."""
_LONGEST_PREFIX = 256 * BLOCK
MOST_BLOCKS = 32_768
"""The blocks remembered for each server: 2 million tokens, more than most caches hold, in about 4 MB."""


def prefix_of(body: Body) -> str:
    """Return the start of the prompt, in about the order in which a chat template lays it out."""
    prefix = ""
    for text in _texts(body):
        prefix += text[: _LONGEST_PREFIX - len(prefix)]
        if len(prefix) >= _LONGEST_PREFIX:
            break
    return prefix


def _texts(body: Body) -> Iterator[str]:
    # Only requests with the same salt share a prefix.
    if body.get(SALT):
        yield as_text(body[SALT])
    if body.get("tools"):
        yield as_text(body["tools"])
    for message in body.get("messages") or ():
        content = message.get("content")
        for part in content if isinstance(content, list) else [content]:
            yield as_text(part.get("text") or part if isinstance(part, dict) else part)
    if prompt := body.get("prompt"):
        yield as_text(prompt)


def blocks_of(text: str, size: int, model: str = "") -> list[int]:
    """Return a hash for each whole block of `size` characters. Each hash also covers all the blocks before it."""
    chain = hash(model)
    return [chain := hash((chain, text[at : at + size])) for at in range(0, len(text) - size + 1, size)]


class SeenBlocks:
    """A bounded set of blocks, which forgets the least recently used first."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def match(self, blocks: list[int]) -> int:
        return next((count for count, block in enumerate(blocks) if block not in self._blocks), len(blocks))

    def add(self, blocks: list[int], most: int) -> None:
        # Backwards, so that the end of a prompt is forgotten before its start.
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > most:
            self._blocks.popitem(last=False)
