"""The scripts by which workers look at a server and set its marks, and by which the levels are read."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from forebay.admission.belief import Belief, Replies, Sight
from forebay.admission.finder import seconds_to_next_look
from forebay.queue.policy import bounds_of
from forebay.queue.records import decode_name, encode_name
from forebay.queue.scripts import Call
from forebay.settings import AdmissionSettings


class Look(NamedTuple):
    seconds: float
    """Until the next look is due."""
    pressed_seconds: float
    """The same, if something waits for the marks."""
    turn: tuple[Belief, Sight] | None


class ServerLevels(NamedTuple):
    """A mark is None where nothing limits it."""

    stock: int
    size: int
    limit: int | None
    upper: int | None
    size_limit: int | None
    rate: float
    """Replies a second, while it has work."""


class Subject(NamedTuple):
    lane: str
    kind: str
    """A route, `permit` for a running job's request, or what a need without a server has."""
    name: str


class Event(NamedTuple):
    kind: str
    """`refused` or `evicted`."""
    reason: str
    victims_lane: str
    subject: Subject
    """The arrival's lane, with the need of the job that was lost."""


class Levels(NamedTuple):
    depths: dict[Subject, int]
    stock: dict[Subject, int]
    events: dict[Event, int]
    servers: dict[str, ServerLevels]


def look(server: str) -> Call[Look]:
    return Call("look", {"server": encode_name(server)}, _parse_look)


def mark(server: str, belief: Belief, sight: Sight, headroom: int | None) -> Call[None]:
    wait, pressed_wait = seconds_to_next_look(belief)
    fields = {
        "server": encode_name(server),
        "marks": belief.marks(headroom)._asdict() | ({"size_limit": belief.size_limit} if belief.size_limit else {}),
        "belief": belief.model_dump_json(exclude_defaults=True),
        "round": belief.round,
        "rate": belief.rate,
        "looked_at": round(sight.now * 1000),
        "wait_ms": round(wait * 1000),
        "pressed_wait_ms": round(pressed_wait * 1000),
    }
    return Call("mark", fields, lambda _: None)


def levels(servers: Sequence[str], admission: AdmissionSettings) -> Call[Levels]:
    def parse(reply: list[Any]) -> Levels:
        depths, stock, events = (
            [(field.decode().split(":"), int(count)) for field, count in zip(flat[::2], flat[1::2], strict=True)]
            for flat in reply[:3]
        )
        return Levels(
            {_subject(*parts): count for parts, count in depths},
            {_subject(*parts): count for parts, count in stock},
            {Event(kind, why, victim, _subject(lane, *need)): n for (kind, why, lane, victim, *need), n in events},
            {url: ServerLevels._make([*each[:5], float(each[5])]) for url, each in zip(servers, reply[3], strict=True)},
        )

    return Call("levels", {"servers": list(map(encode_name, servers))} | bounds_of(admission), parse)


def _subject(lane: str, kind: str, name: str) -> Subject:
    return Subject(lane, kind, decode_name(name))


def _parse_look(reply: list[Any]) -> Look:
    if len(reply) == 2:
        return Look(reply[0] / 1000, reply[1] / 1000, None)
    seen = json.loads(reply[2])
    record = seen["record"] or {}

    def replies(kind: str) -> Replies:
        return Replies._make(record.get(f"{kind}:{field}", 0) for field in ("count", "ms", "work", "stock"))

    sight = Sight(
        now=seen["now"] / 1000,
        stock=seen["stock"],
        size=seen["size"],
        workers=seen["workers"],
        spare_slots=record["pressed"] - 1 if "pressed" in record else None,
        is_short="is_short" in record,
        accepted=record.get("accepted"),
        answered=record.get("answered", 0),
        answered_extra=record.get("answered_extra", 0),
        round=replies("round"),
        calm=replies("calm"),
    )
    try:
        belief = Belief.model_validate_json(record.get("belief", "{}"))
    except ValidationError:
        # Another release wrote it. The search starts again, which takes seconds.
        belief = Belief()
    return Look(0, 0, (belief, sight))
