"""The loads on which Forebay is compared with first in, first out."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.scheduling.player import Job
from forebay.workload.traces import read_workload

SECONDS = 20
SLOTS = 32
PREFILL_SHARE = 1 / 20
"""The time of a prompt's token, against that of an answer's."""
_TOKEN_SECONDS = 0.005
_PROMPT_TOKENS, _OUTPUT_TOKENS = 100, 100
_TRACE_SECONDS, _TRACE_LOAD = 40, 0.85

Mix = Mapping[tuple[str, str], float]
"""Each lane's and tenant's part of the jobs."""

_USUAL: Mix = {("critical", "web"): 0.05, ("default", "large"): 0.7, ("default", "middle"): 0.17}
_USUAL = {**_USUAL, ("default", "small"): 0.08}
_ALL_LANES: Mix = {("critical", "web"): 0.05, ("default", "large"): 0.25, ("default", "small"): 0.05}
_ALL_LANES = {**_ALL_LANES, ("batch", "bulk"): 0.3, ("sheddable", "spare"): 0.35}


@dataclass
class Scenario:
    name: str
    jobs: list[Job]
    slots: tuple[int, ...] = (SLOTS,)
    token_seconds: float = _TOKEN_SECONDS
    settings: dict[str, object] = field(default_factory=dict)
    outage: tuple[float, float] | None = None
    """When the first server's port closes, and for how long."""

    def service_seconds(self, job: Job) -> float:
        return _work(job) * self.token_seconds


def _work(job: Job) -> float:
    return job.prompt_tokens * PREFILL_SHARE + job.output_tokens


def _uniform(draw: random.Random) -> int:
    return draw.randint(20, 2 * _OUTPUT_TOKENS - 20)


def _pareto(draw: random.Random) -> int:
    """Of shape 1.5 and cut at 2,000, with the same mean."""
    return min(round(36.6 * draw.paretovariate(1.5)), 2000)


def _flow(mix: Mix, draw: random.Random) -> tuple[str, str]:
    return draw.choices(list(mix), list(mix.values()))[0]


def _poisson(
    load: float, mix: Mix = _USUAL, length: Callable[[random.Random], int] = _uniform, slots: int = SLOTS
) -> list[Job]:
    """At a load of 1 the work that arrives would keep every slot busy."""
    draw, at, jobs = random.Random(1), 0.0, []
    rate = load * slots / (_work(Job("", "", _PROMPT_TOKENS, _OUTPUT_TOKENS)) * _TOKEN_SECONDS)
    while (at := at + draw.expovariate(rate)) < SECONDS:
        jobs.append(Job(*_flow(mix, draw), _PROMPT_TOKENS, length(draw), at))
    return jobs


def _burst() -> list[Job]:
    draw = random.Random(2)
    flood = [Job("default", "large", _PROMPT_TOKENS, _uniform(draw), 3) for _ in range(500)]
    return sorted([*_poisson(0.4), *flood], key=lambda job: job.at)


def _trace(path: Path) -> Scenario:
    """The trace's own sizes and gaps, sped up. It names no callers, so lanes and tenants are drawn."""
    draw, arrivals = random.Random(3), read_workload(path)
    speed = arrivals[-1].at / _TRACE_SECONDS
    jobs = [
        Job(*_flow(_USUAL, draw), max(each.prompt_tokens, 1), max(each.output_tokens, 1), each.at / speed)
        for each in arrivals
    ]
    return Scenario(path.stem, jobs, token_seconds=_TRACE_LOAD * SLOTS * _TRACE_SECONDS / sum(map(_work, jobs)))


def scenarios(traces: list[Path]) -> Iterator[Scenario]:
    yield Scenario("low", _poisson(0.3))
    yield Scenario("moderate", _poisson(0.65))
    yield Scenario("high", _poisson(1.2))
    yield Scenario("high-pareto", _poisson(1.2, length=_pareto))
    yield Scenario("burst", _burst())
    yield Scenario("mixed-lanes", _poisson(1.3, _ALL_LANES))
    yield Scenario("eviction", _poisson(1.7, _ALL_LANES), settings={"capacity__jobs": 300})
    yield Scenario("unequal-servers", _poisson(1.2, slots=8 + SLOTS), slots=(8, SLOTS))
    yield Scenario("outage", _poisson(0.65), settings={"breaker__reset_seconds": 1}, outage=(5, 4))
    yield from map(_trace, traces)
