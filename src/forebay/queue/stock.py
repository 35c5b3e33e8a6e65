"""The scripts that probe a server and store its limits, and the one that reads the queue's levels for metrics."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from forebay.admission.search import seconds_to_next_probe
from forebay.admission.state import LimitState, ReplyTotals, ServerSample
from forebay.queue.consumer import bounds_of
from forebay.queue.records import decode_name, encode_name
from forebay.queue.scripts import ScriptCall
from forebay.settings import AdmissionSettings


class ProbeTurn(NamedTuple):
    seconds: float
    """The time until the next probe is due."""
    pressed_seconds: float
    """The same time, for when a job is waiting for the limit."""
    turn: tuple[LimitState, ServerSample] | None


class ServerLevels(NamedTuple):
    """One server's stock and limits. A limit is None where there is none."""

    stock: int
    size: int
    limit: int | None
    upper: int | None
    size_limit: int | None
    rate: float
    """Its replies a second while it has work."""


class LevelKey(NamedTuple):
    lane: str
    kind: str
    """A route's name, `permit` for a running job's request, or the kind of a need that has no server."""
    name: str


class LossEvent(NamedTuple):
    kind: str
    """This is `refused` or `evicted`."""
    reason: str
    victims_lane: str
    subject: LevelKey
    """The lane of the job that arrived, with the need of the job that was lost."""


class Levels(NamedTuple):
    depths: dict[LevelKey, int]
    stock: dict[LevelKey, int]
    events: dict[LossEvent, int]
    servers: dict[str, ServerLevels]
    requests_saved: int


def take_probe_turns(servers: Sequence[str]) -> ScriptCall[list[ProbeTurn]]:
    fields = {"servers": list(map(encode_name, servers))}
    return ScriptCall("take_probe_turns", fields, lambda turns: list(map(_parse_turn, turns)))


def store_limits(server: str, state: LimitState, sample: ServerSample, headroom: int | None) -> ScriptCall[None]:
    wait, pressed_wait = seconds_to_next_probe(state, headroom)
    fields = {
        "server": encode_name(server),
        "marks": state.marks(headroom)._asdict() | ({"size_limit": state.size_limit} if state.size_limit else {}),
        "belief": state.model_dump_json(exclude_defaults=True),
        "round": state.round,
        "rate": state.rate,
        "looked_at": round(sample.now * 1000),
        "wait_ms": round(wait * 1000),
        "pressed_wait_ms": round(pressed_wait * 1000),
    }
    return ScriptCall("store_limits", fields, lambda _: None)


def read_levels(servers: Sequence[str], admission: AdmissionSettings) -> ScriptCall[Levels]:
    def parse(reply: list[Any]) -> Levels:
        depths, stock, events = (
            [(field.decode().split(":"), int(count)) for field, count in zip(flat[::2], flat[1::2], strict=True)]
            for flat in reply[:3]
        )
        waiting: Counter[LevelKey] = Counter()
        for parts, count in depths:
            waiting[_subject(*parts)] += count
        return Levels(
            waiting,
            {_subject(*parts): count for parts, count in stock},
            {LossEvent(kind, why, victim, _subject(lane, *need)): n for (kind, why, lane, victim, *need), n in events},
            {url: ServerLevels._make([*each[:5], float(each[5])]) for url, each in zip(servers, reply[3], strict=True)},
            reply[4],
        )

    return ScriptCall("read_levels", {"servers": list(map(encode_name, servers))} | bounds_of(admission), parse)


def _subject(lane: str, kind: str, name: str) -> LevelKey:
    return LevelKey(lane, kind, decode_name(name))


def _parse_turn(reply: list[Any]) -> ProbeTurn:
    if len(reply) == 2:
        return ProbeTurn(reply[0] / 1000, reply[1] / 1000, None)
    seen = json.loads(reply[2])
    record = seen["record"] or {}
    sample = ServerSample(
        now=seen["now"] / 1000,
        stock=seen["stock"],
        size=seen["size"],
        workers=seen["workers"],
        spare_slots=record["pressed"] - 1 if "pressed" in record else None,
        is_short="is_short" in record,
        accepted=record.get("accepted"),
        urgent=record.get("urgent", 0),
        answered=record.get("answered", 0),
        answered_extra=record.get("answered_extra", 0),
        round=ReplyTotals(*record.get("in_round", ())),
        calm=ReplyTotals(*record.get("calm", ())),
    )
    try:
        state = LimitState.model_validate_json(record.get("belief", "{}"))
    except ValidationError:
        # Another release wrote it. The search starts again, which takes seconds.
        state = LimitState()
    return ProbeTurn(0, 0, (state, sample))
