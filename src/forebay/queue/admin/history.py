"""The servers' load, speed and health over time, and when each present problem began."""

import json
from itertools import zip_longest
from typing import Any, Literal, get_args

from pydantic import BaseModel

from forebay.queue.admin.health import problems_of
from forebay.queue.admin.status_models import ServerHealth, Status
from forebay.queue.connection import Redis
from forebay.queue.records import decode_name, encode_name
from forebay.queue.scripts import ScriptCall

Span = Literal["30m", "24h"]

_STEPS: dict[Span, tuple[int, int]] = {"30m": (10, 180), "24h": (600, 144)}
"""For each span, the seconds of a step and the number of steps."""
_HEALTHS: tuple[ServerHealth, ...] = get_args(ServerHealth)


class ServerHistory(BaseModel):
    """Each list has a value for each step, oldest first. It is None where no gateway was watching."""

    requests: list[int | None]
    limit: list[int | None]
    health: list[ServerHealth | None]
    tokens_a_second: list[float | None]
    """The prompts' and the answers' tokens, counted as each reply ends."""
    cached_share: list[float | None]
    """The share of the prompts' tokens that the server says came from its cache."""


class History(BaseModel):
    step_seconds: int
    starts_at: float
    servers: dict[str, ServerHistory]


def note_history(client: Redis, status: Status) -> dict[str, float]:
    """Note the present state, and return when each problem began, by its key."""
    servers = {
        encode_name(each.url): [each.in_flight, each.limit or 0, _HEALTHS.index(each.health)] for each in status.servers
    }
    problems = [encode_name(problem.key) for problem in problems_of(status)]
    flat = ScriptCall(
        "note_history", {"problems": problems, "servers": servers, "steps": dict(_STEPS.values())}, list
    ).run(client)
    return {decode_name(key): int(at) / 1000 for key, at in zip(flat[::2], flat[1::2], strict=True)}


def read_history(client: Redis, span: Span) -> History:
    seconds, length = _STEPS[span]
    first = client.time()[0] // seconds - length + 1
    stored: Any = client.lrange(f"forebay:v2:history:{seconds}", 0, -1)
    samples = [sample for sample in map(json.loads, reversed(stored)) if first <= sample["step"] < first + length]
    servers: dict[str, ServerHistory] = {}
    for sample, following in zip_longest(samples, samples[1:]):
        at = sample["step"] - first
        for name, (requests, limit, health, *tokens) in sample["servers"].items():
            if (own := servers.get(url := decode_name(name))) is None:
                gaps = {each: [None] * length for each in ServerHistory.model_fields}
                own = servers[url] = ServerHistory.model_validate(gaps)
            own.requests[at], own.limit[at], own.health[at] = requests, limit or None, _HEALTHS[health]
            if following and following["step"] == sample["step"] + 1 and name in following["servers"]:
                later, milliseconds = following["servers"][name][3:], max(following["at"] - sample["at"], 1000)
                prompts, cached, answers = (new - old for old, new in zip(tokens, later, strict=True))
                # The counts start again when the server's record has lapsed.
                if min(prompts, cached, answers) >= 0:
                    own.tokens_a_second[at] = round((prompts + answers) * 1000 / milliseconds, 1)
                    own.cached_share[at] = round(cached / prompts, 3) if prompts else None
    return History(step_seconds=seconds, starts_at=first * seconds, servers=servers)
