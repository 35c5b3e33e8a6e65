"""Recording calls. A thread redacts and writes, and no trouble with the file ever reaches a call."""

import atexit
import json
import os
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from forebay import strict_json
from forebay.errors import ConfigurationError
from forebay.protocol.chunks import Event
from forebay.protocol.recording import FORMAT_FIELD, VERSION
from forebay.protocol.redaction import redact
from forebay.protocol.routes import Route
from forebay.servers.call import ChunkSink, InferenceCall, Postponed
from forebay.settings import RecordSettings
from forebay.telemetry.logs import ThrottledLog

_MOST_UNWRITTEN_BYTES = 64 * 2**20
_LINE_BYTES = 1024
_LARGEST_BODIES = 8 * 2**20
"""The limit on a line's bodies, in characters. A line with more keeps only its sizes, so it can be read back."""
_CHARACTERS_A_TOKEN = 4
_CLOSE_SECONDS = 10


class Recorder:
    def __init__(self, settings: RecordSettings) -> None:
        assert settings.path
        self._path = settings.path
        self._has_bodies = settings.bodies
        self._file = open_recording(settings)
        self._lines: queue.SimpleQueue[tuple[dict[str, Any], str] | None] = queue.SimpleQueue()
        # Two counts, so that each has one thread that changes it.
        self._given_bytes = self._written_bytes = 0
        self._throttled_log = ThrottledLog()
        self._thread = threading.Thread(target=self._write_all, name="forebay-recorder", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    async def record(self, call: InferenceCall, send: Callable[[], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        """Run a call and record it. One that is postponed has not ended, and leaves no line."""
        tap = call.reader = _Tap(call.reader, call.route, gathers=self._has_bodies) if call.reader else None
        try:
            answer = await send()
        except Postponed:
            raise
        except BaseException as error:
            self._add(call, {}, tap, type(error).__name__ if isinstance(error, Exception) else "Cancelled")
            raise
        self._add(call, answer, tap, None)
        return answer

    def close(self) -> None:
        atexit.unregister(self.close)
        self._lines.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _add(self, call: InferenceCall, answer: dict[str, Any], tap: "_Tap | None", error: str | None) -> None:
        if not call.route.needs_engine:
            return
        if self._given_bytes - self._written_bytes > _MOST_UNWRITTEN_BYTES:
            self._throttled_log.warn(
                f"Calls come faster than they can be written to {self._path}, so some are left out"
            )
            return
        seconds = time.monotonic() - call.made_at
        prompt_tokens, output_tokens, *_ = call.route.usage(answer)
        line = {
            FORMAT_FIELD: VERSION,
            "at": round(time.time() - seconds, 4),
            "kind": call.route.name,
            "model": call.model,
            "stream": tap is not None,
            "inputs": call.route.count_inputs(call.body),
            "prompt_tokens": prompt_tokens or _estimated_tokens(call),
            "output_tokens": output_tokens or (tap and tap.count) or None,
            "seconds": round(seconds, 4),
            "first_token_seconds": call.first_chunk_at and round(call.first_chunk_at - call.made_at, 4),
            "error": error,
        }
        bodies = ""
        if self._has_bodies:
            # Copied now, since the caller is about to add the reply to its list of messages.
            with suppress(TypeError, ValueError, RecursionError):
                bodies = strict_json.dumps(
                    {"request": call.body, "reply": tap.gatherer.reply() if tap and answer else answer}
                )
        self._given_bytes += _LINE_BYTES + len(bodies)
        self._lines.put((line, bodies))

    def _write_all(self) -> None:
        while item := self._lines.get():
            line, bodies = item
            text = strict_json.dumps(
                {name: value for name, value in (line | _redacted(bodies)).items() if value is not None}
            )
            try:
                # One write, which no other process can get inside.
                os.write(self._file, f"{text}\n".encode())
            except OSError as error:
                self._throttled_log.warn(f"Calls are not being recorded. Cannot write {self._path}: {error.strerror}")
            self._written_bytes += _LINE_BYTES + len(bodies)
        os.close(self._file)


def open_recording(settings: RecordSettings) -> int:
    assert settings.path
    try:
        file = os.open(settings.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        raise ConfigurationError(f"Bad setting record.path: cannot write {settings.path}: {error.strerror}") from None
    with suppress(OSError):
        if size := os.fstat(file).st_size:
            if FORMAT_FIELD.encode()[:8] not in os.pread(file, 64, 0):
                os.close(file)
                raise ConfigurationError(f"Bad setting record.path: {settings.path} exists, and is no recording")
            # A process that was killed may have left half a line.
            if os.pread(file, 1, size - 1) != b"\n":
                os.write(file, b"\n")
    return file


class _Tap:
    def __init__(self, reader: ChunkSink, route: Route, *, gathers: bool) -> None:
        self.gatherer = route.stream.gatherer(splits_reasoning=False)
        self.count = 0
        self._reader = reader
        self._gathers = gathers

    def put(self, events: list[Event]) -> bool:
        self.count += len(events)
        for event in events if self._gathers else ():
            self.gatherer.add(event)
        return self._reader.put(events)

    async def until_room(self) -> None:
        await self._reader.until_room()


def _redacted(bodies: str) -> dict[str, Any]:
    with suppress(RecursionError):
        redacted = {name: redact(body) for name, body in json.loads(bodies or "{}").items() if body}
        if len(bodies) < _LARGEST_BODIES // 2 or len(strict_json.dumps(redacted)) < _LARGEST_BODIES:
            return redacted
    return {}


def _estimated_tokens(call: InferenceCall) -> int:
    characters = 0
    for part in call.route.prompt_parts(call.body):
        tokens = call.route.media_tokens(part) or 0 if isinstance(part, dict) else 1
        characters += len(part) if isinstance(part, str) else _CHARACTERS_A_TOKEN * tokens
    return characters // _CHARACTERS_A_TOKEN + 1
