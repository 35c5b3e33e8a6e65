"""How loaded a server says that it is."""

import re
from typing import NamedTuple

_SAMPLE = re.compile(rb"^vllm:(num_requests_waiting|(?:kv|gpu)_cache_usage_perc)(?:\{.*\})? ([\d.e+-]+)$", re.MULTILINE)


class Load(NamedTuple):
    waiting: float
    kv_cache_use: float


def parse_load(page: bytes) -> Load | None:
    """From vLLM's metrics, over all its engines. The cache's series had another name in older releases."""
    waiting: list[float] = []
    cache: list[float] = []
    try:
        for name, value in _SAMPLE.findall(page):
            (waiting if name == b"num_requests_waiting" else cache).append(float(value))
    except ValueError:
        return None
    return Load(sum(waiting), max(cache)) if waiting and cache else None
