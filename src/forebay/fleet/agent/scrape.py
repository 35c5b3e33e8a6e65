"""What DCGM's exporters and the servers say at /metrics."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from forebay.fleet.resources.cluster import Traffic
from forebay.protocol.chunks import CUT_SHORT
from forebay.protocol.server_metrics import MetricsPage

# Those after which a GPU needs a reset or a repair. Most others are a program's own faults.
_FATAL_XIDS = {48, 62, 64, 74, 79, 95, 119, 120, 140}
_VLLM_SERIES = (
    "num_requests_running",
    "num_requests_waiting",
    "request_success_total",
    "generation_tokens_total",
    "time_to_first_token_seconds_sum",
    "time_to_first_token_seconds_count",
)


@dataclass
class Gpu:
    """One GPU or one MIG instance."""

    index: str
    pod: str | None = None
    """The pod that uses it, as NAMESPACE/NAME."""
    values: dict[str, float] = field(default_factory=dict)

    @property
    def fault(self) -> str | None:
        if (xid := self.values.get("DEV_XID_ERRORS")) in _FATAL_XIDS:
            return f"has XID {xid:.0f} on GPU {self.index}"
        if self.values.get("DEV_ECC_DBE_VOL_TOTAL") or self.values.get("DEV_ROW_REMAP_FAILURE"):
            return f"has uncorrectable memory errors on GPU {self.index}"
        return None

    @property
    def utilization(self) -> float | None:
        # A MIG instance has only the second.
        percent = self.values.get("DEV_GPU_UTIL")
        return self.values.get("PROF_GR_ENGINE_ACTIVE") if percent is None else percent / 100

    @property
    def memory_used(self) -> float | None:
        used, free = self.values.get("DEV_FB_USED", 0), self.values.get("DEV_FB_FREE", 0)
        return used / (used + free) if used + free >= 1 else None


def read_gpus(page: str) -> list[Gpu]:
    gpus: dict[tuple[str, str], Gpu] = {}
    for name, labels, value, *_ in _samples(page):
        if name.startswith("DCGM_FI_") and "gpu" in labels:
            gpu = gpus.setdefault((labels["gpu"], labels.get("GPU_I_ID", "")), Gpu(labels["gpu"]))
            # The parser adds _total to the name of a counter.
            gpu.values[name.removeprefix("DCGM_FI_").removesuffix("_total")] = value
            if labels.get("pod"):
                gpu.pod = f"{labels.get('namespace')}/{labels['pod']}"
    return list(gpus.values())


def read_server(text: str) -> dict[str, float]:
    """Return the totals of the series that a heartbeat reports, leaving out those that the page lacks."""
    page = MetricsPage(text)
    counts = {name: page.total(f"vllm:{name}") for name in _VLLM_SERIES}
    failed = (page.values("vllm:request_success_total", label=f'finished_reason="{why}"') for why in CUT_SHORT)
    counts["errors"] = sum(map(sum, failed)) or None
    return {name: count for name, count in counts.items() if count is not None and 0 <= count < 2**53}


def traffic(pages: list[tuple[dict[str, float] | None, dict[str, float]]], seconds: float, gpus: list[Gpu]) -> Traffic:
    """Return an endpoint's traffic. `pages` has the last two readings of each of its servers."""

    def level(name: str) -> float:
        return sum(now.get(name, 0) for _, now in pages)

    def growth(name: str) -> float:
        # A counter that has fallen belongs to a server that has restarted.
        return sum(max(now.get(name, 0) - then.get(name, 0), 0) for then, now in pages if then)

    firsts = growth("time_to_first_token_seconds_count")
    return Traffic(
        running=level("num_requests_running"),
        waiting=level("num_requests_waiting"),
        requests_per_second=round(growth("request_success_total") / seconds, 3),
        errors_per_second=round(growth("errors") / seconds, 3),
        tokens_per_second=round(growth("generation_tokens_total") / seconds, 1),
        first_token_seconds=round(growth("time_to_first_token_seconds_sum") / firsts, 3) if firsts >= 1 else None,
        gpu_utilization=mean([gpu.utilization for gpu in gpus]),
    )


def mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(fmean(known), 3) if known else None


def _samples(page: str) -> Iterator[Sample]:
    """Return a page's samples, or none if it cannot be parsed."""
    try:
        samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    except (ValueError, IndexError, OverflowError):
        samples = []
    return (sample for sample in samples if 0 <= sample.value < 2**53)
