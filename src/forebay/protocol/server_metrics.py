"""What a server says of itself at /metrics."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

_SAMPLE = re.compile(r"^([\w:]+)(\{.*\})? +(\S+)(?: +\S+)?\r?$", re.MULTILINE)


@dataclass(frozen=True)
class ServerMetrics:
    """One reading of /metrics. Each figure is over all the server's engines, or None if the server does not give it."""

    running: float | None
    waiting: float | None
    kv_cache_use: float | None
    """The share of the KV cache that is in use, from 0 to 1, in the fullest engine."""
    prompt_tokens: float | None
    generated_tokens: float | None
    prefix_cache_queries: float | None
    prefix_cache_hits: float | None
    """Hits and queries are both counted in tokens."""
    text: str = field(repr=False)
    is_asleep: bool = False
    """Whether vLLM has been put to sleep, in which case it leaves requests waiting until it is woken."""
    started_at: float | None = None
    """When the server's process started, in seconds since 1970."""

    @cached_property
    def samples(self) -> list[Sample]:
        """Every sample of the page, each with `name`, `labels` and `value`."""
        return [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]


class MetricsPage:
    """Finds series on a page of metrics. Prometheus's own parser would hold a worker's loop for milliseconds."""

    def __init__(self, text: str) -> None:
        self._samples: dict[str, list[tuple[str, str]]] = {}
        for name, labels, value in _SAMPLE.findall(text):
            self._samples.setdefault(name, []).append((labels, value))

    def values(self, *names: str, label: str = "") -> list[float]:
        """Return the values of the first of these series that the page has, since older releases had other names."""
        for name in names:
            with suppress(ValueError):
                numbers = [float(value) for labels, value in self._samples.get(name, ()) if label in labels]
                if found := list(filter(math.isfinite, numbers)):
                    return found
        return []

    def total(self, *names: str, label: str = "") -> float | None:
        return sum(found) if (found := self.values(*names, label=label)) else None


def parse_metrics(content: bytes) -> ServerMetrics:
    page = MetricsPage(text := content.decode(errors="replace"))
    return ServerMetrics(
        running=page.total("vllm:num_requests_running"),
        waiting=page.total("vllm:num_requests_waiting"),
        kv_cache_use=max(page.values("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"), default=None),
        prompt_tokens=page.total("vllm:prompt_tokens_total"),
        generated_tokens=page.total("vllm:generation_tokens_total"),
        prefix_cache_queries=page.total("vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total"),
        prefix_cache_hits=page.total("vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total"),
        text=text,
        is_asleep=0 in page.values("vllm:engine_sleep_state", label='sleep_state="awake"'),
        started_at=min(page.values("process_start_time_seconds"), default=None),
    )
