"""What one run of a scenario comes to."""

import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from benchmarks.scheduling.player import Job, Level
from benchmarks.scheduling.scenarios import Scenario
from forebay.settings import LANES
from forebay.workload.runs import percentiles

_WINDOW_SECONDS = 4


@dataclass
class Run:
    contender: str
    scenario: Scenario
    jobs: list[Job]
    levels: list[Level]

    def waits(self, lane: str) -> list[float]:
        """All that a job took beyond its own work, so the wait inside the server too."""
        answered = (job for job in self.jobs if job.lane == lane and job.end_reason == "answered")
        return sorted(max(job.ended - job.at - self.scenario.service_seconds(job), 0) for job in answered)

    def summary(self) -> dict[str, Any]:
        """Rates and means are over the time in which jobs arrived."""
        seconds = self.jobs[-1].at
        levels = [level for level in self.levels if level.at <= seconds]
        answered = [job for job in self.jobs if job.end_reason == "answered" and job.ended <= seconds]
        fates = Counter((job.lane, job.end_reason) for job in self.jobs)
        return {
            "scenario": self.scenario.name,
            "contender": self.contender,
            "tokens_per_second": sum(job.tokens for job in answered) / seconds,
            "queued": statistics.mean(level.queued for level in levels),
            "stock": statistics.mean(level.stock for level in levels),
            "jain": self.fairness(),
            "failed": sum(job.end_reason not in ("answered", "refused", "Evicted") for job in self.jobs),
            "lanes": {
                lane: percentiles(self.waits(lane))
                | {"refused": fates[lane, "refused"], "evicted": fates[lane, "Evicted"]}
                for lane in LANES
                if any(job.lane == lane for job in self.jobs)
            },
        }

    def fairness(self) -> float:
        """Jain's index of the default lane's tenants, as a mean over windows of time."""
        jobs = [job for job in self.jobs if job.lane == "default" and job.end_reason == "answered"]
        indexes = []
        for start in range(0, round(self.jobs[-1].at), _WINDOW_SECONDS):
            end = start + _WINDOW_SECONDS
            asked: Counter[str] = Counter()
            got: Counter[str] = Counter()
            for job in jobs:
                if job.at + self.scenario.service_seconds(job) < end and job.ended >= start:
                    asked[job.tenant] += job.tokens
                    got[job.tenant] += job.tokens * (job.ended < end)
            if got.total():
                indexes.append(jain([got[tenant] / due for tenant, due in fair_shares(asked, got.total()).items()]))
        return statistics.mean(indexes)


def fair_shares(asked: Counter[str], total: float) -> dict[str, float]:
    """Equal parts of `total`, but none gets more than it asked for."""
    shares = {}
    for served, (tenant, amount) in enumerate(reversed(asked.most_common())):
        shares[tenant] = min(amount, total / (len(asked) - served))
        total -= shares[tenant]
    return shares


def jain(values: list[float]) -> float:
    return sum(values) ** 2 / (len(values) * sum(value**2 for value in values))
