"""What a server says of itself at /metrics."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

_SAMPLE = re.compile(r"^([\w:]+)(?:\{.*\})? +(\S+)(?: +\S+)?\r?$", re.MULTILINE)
_ASLEEP = re.compile(r'^vllm:engine_sleep_state\{.*\bsleep_state="awake".*\} +0(?:\.0+)?\b', re.MULTILINE)


@dataclass(frozen=True)
class ServerMetrics:
    """Each figure is over all the server's engines, and None if the server does not give it."""

    running: float | None
    waiting: float | None
    kv_cache_use: float | None
    """From 0 to 1, in the fullest engine."""
    prompt_tokens: float | None
    generated_tokens: float | None
    prefix_cache_queries: float | None
    prefix_cache_hits: float | None
    """In tokens, as the queries are."""
    text: str = field(repr=False)
    is_asleep: bool = False
    """vLLM has been put to sleep, and leaves requests waiting until it is woken."""
    started_at: float | None = None
    """When the server's process started, in seconds since 1970."""

    @cached_property
    def samples(self) -> list[Sample]:
        """Every sample of the page, each with `name`, `labels` and `value`."""
        return [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]


def parse_metrics(page: bytes) -> ServerMetrics:
    """Workers do this every few seconds, and the full parser would hold their loop for milliseconds."""
    text = page.decode(errors="replace")
    values: dict[str, list[str]] = {}
    for name, value in _SAMPLE.findall(text):
        values.setdefault(name, []).append(value)

    def read(*names: str) -> list[float]:
        """Older releases had other names."""
        return next((found for name in names if (found := _numbers(values.get(f"vllm:{name}", ())))), [])

    def total(*names: str) -> float | None:
        return sum(found) if (found := read(*names)) else None

    return ServerMetrics(
        running=total("num_requests_running"),
        waiting=total("num_requests_waiting"),
        kv_cache_use=max(read("kv_cache_usage_perc", "gpu_cache_usage_perc"), default=None),
        prompt_tokens=total("prompt_tokens_total"),
        generated_tokens=total("generation_tokens_total"),
        prefix_cache_queries=total("prefix_cache_queries_total", "gpu_prefix_cache_queries_total"),
        prefix_cache_hits=total("prefix_cache_hits_total", "gpu_prefix_cache_hits_total"),
        text=text,
        is_asleep="vllm:engine_sleep_state" in values and _ASLEEP.search(text) is not None,
        started_at=min(_numbers(values.get("process_start_time_seconds", ())), default=None),
    )


def _numbers(texts: Iterable[str]) -> list[float]:
    try:
        return [number for number in map(float, texts) if math.isfinite(number)]
    except ValueError:
        return []
