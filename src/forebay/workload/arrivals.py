"""The requests of a workload, their bodies, and load that is made up from distributions."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from forebay.errors import ConfigurationError
from forebay.protocol.audio import silence
from forebay.protocol.requests import Body
from forebay.protocol.routes import ROUTES
from forebay.protocol.routes.speech import TOKENS_A_SECOND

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


_SPACED = [f" {_WORDS[byte % len(_WORDS)]}" for byte in range(256)]
_LONGEST_SILENCE_SECONDS = 600

Draw = Callable[[random.Random], float]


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
    if (route := ROUTES[arrival.kind]).takes_audio:
        return body | {"file": silence(min(size / TOKENS_A_SECOND, _LONGEST_SILENCE_SECONDS))}
    if not route.generates:
        return body | route.canary | {route.inputs_field: content if route.embeds else texts}
    body |= {"max_tokens": _scaled(arrival.output_tokens / arrival.inputs, scale), "ignore_eos": True}
    return body | {route.inputs_field: [{"role": "user", "content": texts[0]}] if route.takes_messages else content}


def _text(arrival: Arrival, own_seed: str, salt: str, size: int, scale: float) -> str:
    block_size = _scaled(BLOCK_TOKENS, scale)
    blocks = arrival.blocks[: -(-size // block_size)]
    shared = "".join(_shared_words(f"{salt} block {block}", block_size) for block in blocks)
    return shared[: 4 * size] + _words(own_seed, size - len(shared) // 4)


def _words(seed: str, count: int) -> str:
    return "".join(map(_SPACED.__getitem__, random.Random(seed).randbytes(max(count, 0))))


_shared_words = lru_cache(maxsize=1024)(_words)


def _scaled(tokens: float, scale: float) -> int:
    return min(max(round(tokens * scale), 1), MOST_TOKENS)


def synthesize(
    count: int, rate: float, arrivals: str, prompt_tokens: str, output_tokens: str, seed: int
) -> list[Arrival]:
    """Make a workload. Times, prompts and answers each have their own generator, so changing one leaves the rest."""
    gap = _gaps(arrivals, rate)
    prompt, output = _sizes(prompt_tokens, "--prompt-tokens"), _sizes(output_tokens, "--output-tokens")
    for_gaps, for_prompts, for_outputs = (random.Random(f"{seed} {part}") for part in range(3))
    made, at = [], 0.0
    for _ in range(count):
        made.append(Arrival(at, _whole(prompt(for_prompts)), _whole(output(for_outputs))))
        at += gap(for_gaps)
    return made


def _gaps(text: str, rate: float) -> Draw:
    match _parts(text):
        case "constant", []:
            return lambda _: 1 / rate
        case "poisson", []:
            return lambda generator: generator.expovariate(rate)
        case "gamma", [spread] if 0.01 <= spread <= 100:
            return lambda generator: generator.gammavariate(spread**-2, spread**2 / rate)
    raise ConfigurationError("Bad flag --arrivals: expected constant, poisson or gamma:CV, with CV from 0.01 to 100")


def _sizes(text: str, flag: str) -> Draw:
    match _parts(f"fixed:{text}" if text[:1].isdigit() else text):
        case "fixed", [size] if size >= 1:
            return lambda _: size
        case "uniform", [low, high] if low <= high:
            return lambda generator: generator.randint(int(low), int(high))
        case "normal", [mean, deviation]:
            return lambda generator: generator.gauss(mean, deviation)
        case "lognormal", [median, sigma] if median > 0 and sigma <= 10:
            return lambda generator: generator.lognormvariate(math.log(median), sigma)
        case "exponential", [mean] if mean > 0:
            return lambda generator: generator.expovariate(1 / mean)
    raise ConfigurationError(
        f"Bad flag {flag}: expected a number, uniform:LOW,HIGH, normal:MEAN,SD, lognormal:MEDIAN,SIGMA or "
        f"exponential:MEAN. LOW is at most HIGH, SIGMA at most 10, and any number at most {MOST_TOKENS:,}."
    )


def _parts(text: str) -> tuple[str, list[float]] | None:
    name, _, rest = text.partition(":")
    try:
        numbers = [float(part) for part in rest.split(",")] if rest else []
    except ValueError:
        return None
    return (name, numbers) if all(0 <= number <= MOST_TOKENS for number in numbers) else None


def _whole(size: float) -> int:
    return min(max(round(size), 1), MOST_TOKENS)
