"""The simulator with a script, for users' tests. Their code runs the real client, with its retries and its errors."""

import json
import os
import re
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from forebay import errors
from forebay.protocol.recording import read_recording
from forebay.protocol.redaction import redact_text
from forebay.protocol.routes import ROUTE_OF_PATH, ROUTES, Route
from forebay.simulator import requests
from forebay.simulator.requests import ErrorReply, ParsedRequest
from forebay.simulator.script import Script, ScriptedReply, is_canary
from forebay.simulator.server import Received, SimulatorServer
from forebay.simulator.threaded import Simulator

When = str | re.Pattern[str] | Callable[[dict[str, Any]], object] | None
"""Text or a pattern that the request has to hold, or a test of its body."""

_REFUSALS: dict[type[errors.InferenceError], tuple[int, str, str | None]] = {
    errors.InvalidParameters: (400, "A field is not valid.", None),
    errors.PromptTooLong: (400, "The prompt does not fit the context.", "input_tokens"),
    errors.Unauthorized: (401, "Unauthorized", None),
    errors.InvalidModel: (404, "The model does not exist.", "model"),
    errors.RequestTimeout: (408, "The request timed out.", None),
    errors.GenerationTimeout: (408, "The request timed out.", None),
    errors.InternalError: (500, "The engine has failed.", None),
    errors.ServerOverloaded: (503, "The engine is busy.", None),
    errors.KvCacheExhausted: (503, "The KV cache is full.", None),
    errors.ModelNotLoaded: (503, "The model is loading.", None),
    errors.OutOfMemory: (507, "Out of memory.", None),
}
_HANG_UPS = (errors.ConnectionLost, errors.StreamInterrupted)


class Mock(Simulator):
    """A server that answers for any model by a script. A request that fits nothing gets the simulator's answer."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"any_model": True} | options)
        self._script = Script()
        self._mistakes: list[Exception] = []

    def __exit__(self, *exc_info: object) -> None:
        super().__exit__(*exc_info)
        if self._mistakes:
            raise errors.ConfigurationError(
                "A `when` of the mock raised. It takes a body, as a dict."
            ) from self._mistakes[0]

    @property
    def requests(self) -> list[Received]:
        """The requests that it has had, without the client's canaries."""
        return [seen for seen in super().requests if not is_canary(ROUTE_OF_PATH[seen.path], seen.body)]

    def reply(
        self,
        text: str | BaseModel | Mapping[str, Any] | None = None,
        *,
        tool_calls: Mapping[str, Any] | Sequence[tuple[str, Any]] = (),
        reasoning: str | None = None,
        vector: Sequence[float] | None = None,
        finish_reason: str | None = None,
        when: When = None,
        times: int | None = None,
        seconds: float = 0,
    ) -> None:
        """Script an answer. A model or a dict is sent as JSON, `tool_calls` are names and arguments, `vector` is for
        `embed`."""
        scripted = ScriptedReply(self._fits(when), times, seconds, finish_reason=finish_reason)
        if vector is not None:
            scripted.vector = list(vector)
        else:
            pairs = tool_calls.items() if isinstance(tool_calls, Mapping) else tool_calls
            calls = [_tool_call(name, arguments) for name, arguments in pairs]
            scripted.message = {"content": _as_text(text), "reasoning": reasoning} | (
                {"tool_calls": calls} if calls else {}
            )
        self._script.scripted_replies.append(scripted)

    def fail(
        self,
        error: type[errors.InferenceError] | int = errors.InternalError,
        *,
        after_chunks: int = 0,
        when: When = None,
        times: int | None = None,
        seconds: float = 0,
    ) -> None:
        """Answer so that the client raises `error`, or with that HTTP status. Each attempt counts in `times`."""
        scripted = ScriptedReply(
            self._fits(when), times, seconds, hangs_up=error in _HANG_UPS, after_chunks=after_chunks
        )
        if not scripted.hangs_up:
            answer = (error, "The mock refuses.", None) if isinstance(error, int) else _REFUSALS.get(error)
            if answer is None or not 400 <= answer[0] < 600:
                names = ", ".join(kind.__name__ for kind in (*_REFUSALS, *_HANG_UPS))
                raise errors.ConfigurationError(
                    f"The mock fails with a status from 400 to 599, or one of {names}. "
                    "For a server that is down, use set(fault='closed')."
                )
            scripted.refusal = lambda: ErrorReply(answer[0], answer[1], "MockError", answer[2], waits=False)
        self._script.scripted_replies.append(scripted)

    def play(self, recording: str | os.PathLike[str], *, speed: float | None = None) -> None:
        """Answer each prompt as it was answered then, and refuse any other. `speed` 1 takes as long as it did then."""
        scripted_replies: defaultdict[tuple[Any, ...], deque[ScriptedReply]] = defaultdict(deque)
        for call in read_recording(Path(recording)):
            route = ROUTES[call.kind]
            if call.request and call.reply and route.generates and (reasons := route.finish_reasons(call.reply)):
                answer = route.answers(call.reply)[0]
                message = answer if route.takes_messages else {"content": answer["content"]}
                seconds = (call.seconds or 0) / speed if speed else 0
                scripted = ScriptedReply(self._fits(None), None, seconds, message, finish_reason=reasons[0])
                scripted_replies[_key(route, requests.read(route, json.dumps(call.request).encode()))].append(scripted)
        if not scripted_replies:
            raise errors.InputError(f"{recording} has no replies. Record with record.bodies set.")
        earlier = self._script.recorded

        def find(route: Route, parsed: ParsedRequest) -> ScriptedReply | None:
            if not route.generates:
                return None
            if found := scripted_replies.get(_key(route, parsed)):
                return found.popleft() if len(found) > 1 else found[0]
            missing = f"{recording} has no reply to {parsed.prompt[:100]!r}"
            return earlier(route, parsed) or ScriptedReply(
                self._fits(None), refusal=lambda: ErrorReply(400, missing, "MockError")
            )

        self._script.recorded = find

    def _fits(self, when: When) -> Callable[[Route, ParsedRequest], bool]:
        def fits(_: Route, parsed: ParsedRequest) -> bool:
            if isinstance(when, str | re.Pattern):
                return any(when in text if isinstance(when, str) else when.search(text) for text in parsed.texts)
            try:
                return when is None or bool(when(parsed.body))
            except Exception as mistake:
                # As a 500 it could pass for a failure that the test expects.
                self._mistakes.append(mistake)
                return False

        return fits

    async def _start(self) -> SimulatorServer:
        server = await super()._start()
        server.script = self._script
        return server


def _key(route: Route, parsed: ParsedRequest) -> tuple[Any, ...]:
    """Return the key under which a prompt's answer is found. It is redacted, as the recording's prompts are."""
    return (route, *map(redact_text, parsed.texts))


def _as_text(value: Any) -> str | None:
    if isinstance(value, BaseModel):
        return value.model_dump_json(by_alias=True)
    return value if value is None or isinstance(value, str) else json.dumps(value)


def _tool_call(name: str, arguments: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": _as_text(arguments) or "{}"}
    return {"id": f"call-{uuid.uuid4().hex[:16]}", "type": "function", "function": function}
