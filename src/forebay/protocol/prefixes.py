"""Prefix caches like that of vLLM: the start of a prompt, its blocks, and which blocks have been seen."""

import base64
import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from forebay.protocol.prompts import as_list, as_text
from forebay.protocol.requests import SALT, Body

BLOCK = 256
"""The length of a block in bytes, which is about 64 tokens. The Lua has that number too."""
BYTES_A_TOKEN = 4
_LONGEST_PREFIX = 4096 * BLOCK
_BEFORE_THE_MESSAGES = ("model", SALT, "chat_template", "chat_template_kwargs", "tools", "documents")
_SAMPLED_CHARACTERS = 4096
_AN_ANSWER = "\na"
"""A message starts with a line break and the first letter of its role."""


def prefix_of(body: Body, image_tokens: int = 1000, longest: int = _LONGEST_PREFIX) -> bytes:
    """Return the start of the prompt, in about the order in which a chat template lays it out. It need not be valid."""
    return _laid_out(body, image_tokens, longest)[0]


def _laid_out(body: Body, image_tokens: int, longest: int) -> tuple[bytes, int]:
    """Return the prefix, and the length that it had before the conversation's latest answer."""
    prefix, earlier = bytearray(), 0
    for piece in _pieces(body, min(image_tokens * BYTES_A_TOKEN, longest)):
        earlier = len(prefix) if piece == _AN_ANSWER else earlier
        prefix += piece[: longest - len(prefix)].encode(errors="replace")
        if len(prefix) >= longest:
            break
    return bytes(prefix[:longest]), earlier


def _pieces(body: Body, image_length: int) -> Iterator[str]:
    # An adapter has a cache of its own, and so has a salt.
    yield from (as_text(body[field]) for field in _BEFORE_THE_MESSAGES if body.get(field))
    for message in as_list(body.get("messages")):
        if isinstance(message, dict):
            yield f"\n{as_text(message.get('role'))[:1]}"
            for part in as_list(message.get("content")):
                text = part.get("text") if isinstance(part, dict) else part
                yield text if isinstance(text, str) else _stand_in(part, image_length)
            yield as_text(message.get("tool_calls") or "")
    if prompts := as_list(body.get("prompt")):
        yield as_text(prompts if isinstance(prompts[0], int) else prompts[0])


def _stand_in(part: Any, length: int) -> str:
    """Return a text that is as long as an image's tokens would be. A sample of its data is enough to tell it by."""
    values = part.values() if isinstance(part, dict) else ()
    texts = [as_text(inner) for value in values for inner in (value.values() if isinstance(value, dict) else [value])]
    sample = "".join(f"{len(text)}{text[:: len(text) // _SAMPLED_CHARACTERS + 1]}" for text in texts)
    digest = hashlib.blake2b(sample.encode(errors="replace"), digest_size=8).hexdigest()
    return (digest * (length // len(digest) + 1))[:length]


def prefix_hashes(body: Body, image_tokens: int) -> tuple[str, ...]:
    """Return hashes of some starts of a prompt, shortest first. Each has 8 characters, and then its count of blocks."""
    prefix, earlier = _laid_out(body, image_tokens, _LONGEST_PREFIX)
    hashes, digest, at = [], hashlib.blake2b(digest_size=6), 0
    for length in _hashed_lengths(len(prefix) // BLOCK, earlier // BLOCK):
        digest.update(prefix[at : (at := length * BLOCK)])
        hashes.append(f"{base64.urlsafe_b64encode(digest.digest()).decode()}{length}")
    return tuple(hashes)


@lru_cache(maxsize=1024)
def _hashed_lengths(blocks: int, earlier: int) -> list[int]:
    """Return the lengths at which a prompt of so many blocks is hashed. `earlier` is that of its last request.

    They lie closer together towards the end, where a block more or less is a large part of what is left to read. They
    are round in binary, so that two prompts of different lengths pick some of the same.
    """
    lengths = {earlier} | {4**power for power in range((blocks.bit_length() + 1) // 2)}
    for power in range(blocks.bit_length()):
        lengths |= {blocks >> power << power, (blocks >> power) - 1 << power}
    return sorted(lengths - {0})


def blocks_of(text: str | bytes, size: int, salt: str = "") -> list[int]:
    """Return a hash for each whole block of that size. Each hash also covers all the blocks before it."""
    chain = hash(salt)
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
