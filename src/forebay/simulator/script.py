"""Answers and failures that a test has set up, in place of the simulator's own."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from forebay.protocol.routes import EMBED, Route
from forebay.simulator.refusals import Reading, Refusal

_WORD = re.compile(r"\s*\S+|\s+")


@dataclass(eq=False)
class Scene:
    fits: Callable[[Route, Reading], bool]
    times: int | None = None
    seconds: float = 0
    message: dict[str, Any] = field(default_factory=dict)
    """`content`, `reasoning` and `tool_calls`."""
    vector: list[float] | None = None
    finish_reason: str | None = None
    refusal: Callable[[], Refusal] | None = None
    hangs_up: bool = False
    after_chunks: int = 0
    """How far a stream gets before the refusal or the hang-up."""

    @property
    def fails(self) -> bool:
        return self.hangs_up or self.refusal is not None

    def deltas(self) -> Iterator[dict[str, Any]]:
        for name in ("reasoning", "content"):
            yield from ({name: word} for word in _WORD.findall(self.message.get(name) or ""))
        for index, call in enumerate(self.message.get("tool_calls") or ()):
            function = call["function"]
            yield {"tool_calls": [call | {"index": index, "function": {"name": function["name"]}}]}
            for word in _WORD.findall(function["arguments"]):
                yield {"tool_calls": [{"index": index, "function": {"arguments": word}}]}


class Script:
    """Scenes with a count are played first, in the order given. Of the others, the last given that fits is."""

    def __init__(self) -> None:
        self.scenes: list[Scene] = []
        self.recorded: Callable[[Route, Reading], Scene | None] = lambda route, reading: None

    def take(self, route: Route, reading: Reading) -> Scene | None:
        if is_canary(route, reading.body):
            return None
        fitting = [
            scene for scene in self.scenes if scene.times != 0 and _suits(scene, route) and scene.fits(route, reading)
        ]
        for scene in fitting:
            if scene.times:
                scene.times -= 1
                return scene
        return fitting[-1] if fitting else self.recorded(route, reading)


def is_canary(route: Route, body: dict[str, Any]) -> bool:
    return {name: value for name, value in body.items() if name != "model"} == route.canary


def _suits(scene: Scene, route: Route) -> bool:
    return scene.fails or (scene.vector is not None) == (route is EMBED)
