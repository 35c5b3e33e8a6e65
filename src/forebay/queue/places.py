"""Where a job stands in the queue, and what would go before it if nothing else arrived."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import BaseModel, field_validator

from forebay.queue.controls import Stage
from forebay.queue.records import Rule, ServerSet, decode_name, encode_name
from forebay.queue.scripts import ScriptCall
from forebay.settings import LANES


class Subqueue(BaseModel):
    """One tenant's jobs of one need, which compete with the job."""

    lane: str
    tenant: str
    length: int
    cost: float
    """The estimate for its first job, which stands for the rest."""
    weight: float
    is_own: bool


class Ahead(NamedTuple):
    higher_lanes: int
    own_tenant: int
    other_tenants: int


class Position(BaseModel):
    stage: Stage
    queue: str
    lane: str
    need: str
    tenant: str
    waited_ms: int
    attempts: int
    due_ms: int | None = None
    rank: int
    asks: int
    """The requests of its tenant's running tasks that wait in its lane."""
    lines: list[Subqueue]
    shares: dict[str, float]
    cap_reached: int | None = None

    @field_validator("queue", "tenant")
    @classmethod
    def _decoded(cls, name: str) -> str:
        return decode_name(name)

    @field_validator("lines", mode="before")
    @classmethod
    def _listed(cls, lines: object) -> object:
        # Lua writes an empty list as an object.
        return lines or []

    @property
    def weights(self) -> dict[str, float]:
        """Of the tenants that wait in the job's lane, by their encoded names."""
        return {line.tenant: line.weight for line in self.lines if line.lane == self.lane}

    @property
    def share(self) -> float:
        return self.weights[encode_name(self.tenant)] / sum(self.weights.values())

    def ahead(self) -> Ahead:
        """Each rival gets its weight's worth of the work that the job's tenant has to be given first."""
        own = next(line for line in self.lines if line.is_own)
        by_tenant: defaultdict[str, list[Subqueue]] = defaultdict(list)
        for line in self.lines:
            if line.lane == self.lane and not line.is_own:
                by_tenant[line.tenant].append(line)
        in_line = self.rank * own.cost
        siblings = [_served([line], in_line) for line in by_tenant.pop(own.tenant, [])]
        of_own = in_line + own.cost + sum(work for _, work in siblings)
        rivals = [_served(lines, of_own * lines[0].weight / own.weight) for lines in by_tenant.values()]

        of_lane = of_own + sum(work for _, work in rivals)
        share = self.shares.get(self.lane)
        higher = [line for line in self.lines if LANES.index(line.lane) < LANES.index(self.lane)]
        overtaking, _ = _served(higher, of_lane * (1 - share) / share if share else float("inf"))
        return Ahead(
            round(overtaking),
            self.rank + round(sum(jobs for jobs, _ in siblings)),
            round(sum(jobs for jobs, _ in rivals)),
        )


def _served(lines: list[Subqueue], most_work: float) -> tuple[float, float]:
    """The jobs and the work that go out of these lines, if they are given up to `most_work`."""
    jobs, work = sum(line.length for line in lines), sum(line.length * line.cost for line in lines)
    return (jobs * most_work / work, most_work) if work > most_work else (jobs, work)


def read_position(job_id: str, rules: Mapping[str, Rule]) -> ScriptCall[Position | None]:
    """`rules` are the workers', by encoded need."""
    pools = {need: encode_name(rule.pool) for need, rule in rules.items() if isinstance(rule, ServerSet)}
    return ScriptCall(
        "place", {"id": job_id, "pools": pools}, lambda reply: reply and Position.model_validate_json(reply)
    )
