"""Answers and failures that a test has set up, in place of the simulator's own."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from forebay.protocol.audio import as_file
from forebay.protocol.routes import Route
from forebay.simulator.requests import ErrorReply, ParsedRequest

_WORD = re.compile(r"\s*\S+|\s+")


def words_of(text: str) -> list[str]:
    return _WORD.findall(text)


@dataclass(eq=False)
class ScriptedReply:
    fits: Callable[[Route, ParsedRequest], bool]
    times: int | None = None
    seconds: float = 0
    message: dict[str, Any] = field(default_factory=dict)
    """The answer's `content`, `reasoning` and `tool_calls`."""
    vector: list[float] | None = None
    finish_reason: str | None = None
    refusal: Callable[[], ErrorReply] | None = None
    hangs_up: bool = False
    after_chunks: int = 0
    """How far a stream gets before the refusal or the hang-up."""

    @property
    def fails(self) -> bool:
        return self.hangs_up or self.refusal is not None

    def deltas(self) -> Iterator[dict[str, Any]]:
        for name in ("reasoning", "content"):
            yield from ({name: word} for word in words_of(self.message.get(name) or ""))
        for index, call in enumerate(self.message.get("tool_calls") or ()):
            function = call["function"]
            yield {"tool_calls": [call | {"index": index, "function": {"name": function["name"]}}]}
            for word in words_of(function["arguments"]):
                yield {"tool_calls": [{"index": index, "function": {"arguments": word}}]}


class Script:
    """Chooses a scripted reply. Those with a count go first, in order. Of the others, the last one that fits wins."""

    def __init__(self) -> None:
        self.scripted_replies: list[ScriptedReply] = []
        self.recorded: Callable[[Route, ParsedRequest], ScriptedReply | None] = lambda route, parsed: None

    def take(self, route: Route, parsed: ParsedRequest) -> ScriptedReply | None:
        if is_canary(route, parsed.body):
            return None
        fitting = [
            scripted
            for scripted in self.scripted_replies
            if scripted.times != 0 and _suits(scripted, route) and scripted.fits(route, parsed)
        ]
        for scripted in fitting:
            if scripted.times:
                scripted.times -= 1
                return scripted
        return fitting[-1] if fitting else self.recorded(route, parsed)


def is_canary(route: Route, body: dict[str, Any]) -> bool:
    asked = {name: value for name, value in body.items() if name != "model"}
    if route.takes_audio and asked.keys() == route.canary.keys():
        return as_file(asked["file"])[1] == as_file(route.canary["file"])[1]
    return asked == route.canary


def _suits(scripted: ScriptedReply, route: Route) -> bool:
    return scripted.fails or (route.generates or route.takes_audio if scripted.vector is None else route.embeds)
