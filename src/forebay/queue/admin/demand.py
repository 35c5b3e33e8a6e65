"""The scripts that count the work in the queue, for scalers, probes and Celery."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from forebay.queue.records import encode_name
from forebay.queue.scripts import ScriptCall


class QueueCounts(NamedTuple):
    backlog: int
    workers: int


class QueueState(NamedTuple):
    depth: int
    oldest_seconds: float


class Demand(NamedTuple):
    total: int
    queues: dict[str, QueueState]


def count_jobs(queue: str) -> ScriptCall[QueueCounts]:
    return ScriptCall("count_jobs", {"queue": encode_name(queue)}, QueueCounts._make)


def read_demand(queues: Sequence[str]) -> ScriptCall[Demand]:
    def parse(reply: list[Any]) -> Demand:
        states = (QueueState(depth, oldest_ms / 1000) for depth, oldest_ms in reply[1])
        return Demand(reply[0], dict(zip(queues, states, strict=True)))

    return ScriptCall("read_demand", {"queues": [encode_name(queue) for queue in queues]}, parse)
