"""One request of a workload, and the body that stands for it."""

import random
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from forebay.protocol.requests import Body

MOST_ARRIVALS = 2_000_000
MOST_TOKENS = 10**7
BLOCK_TOKENS = 512

# With its space, each is one token in common tokenizers, and four characters.
_WORDS = (
    "the", "and", "for", "you", "not", "are", "can", "all", "but", "one", "out", "new", "has", "was", "our", "use",
    "may", "any", "its", "see", "way", "who", "how", "now", "get", "day", "two", "man", "old", "end", "set", "own",
    "few", "big", "put", "run", "top", "car", "age", "law", "art", "act", "job", "key", "low", "map", "sea", "war",
    "air", "red", "box", "son", "eye", "far",
)  # fmt: skip


@dataclass(slots=True)
class Arrival:
    at: float
    """The seconds after the first request."""
    prompt_tokens: int
    output_tokens: int
    kind: str = "chat"
    model: str | None = None
    inputs: int = 1
    blocks: tuple[int, ...] = ()
    """Ids of the prompt's leading blocks. Equal ids get equal text, so that a prefix cache sees what it saw then."""
    request: Body | None = None
    """The recorded body, which is sent in place of one that is made up."""


def body_of(arrival: Arrival, salt: str, number: int, scale: float) -> Body:
    """Return the body to send. `salt` keeps one run from meeting the cache that another has warmed."""
    if arrival.request:
        return {name: value for name, value in arrival.request.items() if name not in ("stream", "stream_options")}
    size = _scaled(arrival.prompt_tokens / arrival.inputs, scale)
    texts = [_text(arrival, f"{salt} {number} {index}", salt, size, scale) for index in range(arrival.inputs)]
    body: dict[str, Any] = {"model": arrival.model} if arrival.model else {}
    content = texts if len(texts) > 1 else texts[0]
    if arrival.kind == "embed":
        return body | {"input": content}
    body |= {"max_tokens": _scaled(arrival.output_tokens / arrival.inputs, scale), "ignore_eos": True}
    return body | (
        {"messages": [{"role": "user", "content": texts[0]}]} if arrival.kind == "chat" else {"prompt": content}
    )


def _text(arrival: Arrival, own_seed: str, salt: str, size: int, scale: float) -> str:
    block_size = _scaled(BLOCK_TOKENS, scale)
    blocks = arrival.blocks[: -(-size // block_size)]
    shared = "".join(_shared_words(f"{salt} block {block}", block_size) for block in blocks)
    return shared[: 4 * size] + _words(own_seed, size - len(shared) // 4)


def _words(seed: str, count: int) -> str:
    return "".join(map(_SPACED.__getitem__, random.Random(seed).randbytes(max(count, 0))))


_SPACED = [f" {_WORDS[byte % len(_WORDS)]}" for byte in range(256)]
_shared_words = lru_cache(maxsize=1024)(_words)


def _scaled(tokens: float, scale: float) -> int:
    return min(max(round(tokens * scale), 1), MOST_TOKENS)
