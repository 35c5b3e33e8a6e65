"""The routes that turn speech into text, and what a recording counts as in tokens."""

import io
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from forebay import errors
from forebay.protocol.audio import audio_url, seconds_of
from forebay.protocol.chunks import ChunkReader, Event, StreamFormat, stopped_early
from forebay.protocol.gathering import Gatherer
from forebay.protocol.prefixes import BYTES_A_TOKEN
from forebay.protocol.prompts import PromptPart, as_dict, as_text
from forebay.protocol.replies import Reply
from forebay.protocol.requests import Body, Request, renamed
from forebay.protocol.routes.base import LARGEST_SIZE, Json, Route, TokenCounts, count_at

TOKENS_A_SECOND = 100
"""What a second of audio counts as, which is what vLLM reports for Whisper in a stream."""
_FIELD_NAME = re.compile(r"\w{1,100}(\[\])?", re.ASCII)


class SpeechRequest(Request):
    """The fields of `/v1/audio/transcriptions` and `/v1/audio/translations`."""

    content_field = "file"
    _bare_types = (str, bytes, bytearray, os.PathLike, io.IOBase)

    file: str
    """The recording: bytes, a `pathlib.Path` or a data URL."""
    language: str | None = None
    prompt: str | None = None
    response_format: str | None = None
    temperature: float | None = None
    n: int | None = None

    @classmethod
    def _in_own_terms(cls, body: Body) -> Body:
        # A name goes into a header of the form, which servers parse in different ways.
        if odd := [name for name in body if not _FIELD_NAME.fullmatch(str(name))]:
            raise errors.InvalidParameters(f"A field of a form has a name of letters and digits, not {odd[0]!r:.80}")
        # vLLM's own batch files have `file_url`.
        body = renamed(body, {"file_url": "file", "max_tokens": "max_completion_tokens"})
        return body | {"file": audio_url(body["file"])} if "file" in body else body


class Transcript(Reply):
    text: str

    @property
    def answer(self) -> Any:
        return self.text.strip()


class SpeechRoute(Route):
    takes_audio = True
    is_aborted_by_id = True

    def prompt_parts(self, body: Body) -> Iterator[PromptPart]:
        yield {"url": as_text(body.get("file"))}
        yield as_text(body.get("prompt") or "")

    def media_tokens(self, part: Json) -> int:
        return math.ceil(seconds_of(part["url"]) * TOKENS_A_SECOND)

    def has_prompt(self, body: Body) -> bool:
        return bool(body.get("file"))

    def count_answers(self, body: Body) -> int:
        return 1

    def max_output(self, body: Body) -> int:
        # `max_completion_tokens` holds for each part into which the server cuts a recording.
        return LARGEST_SIZE

    def usage(self, reply: Any) -> TokenCounts:
        """Return the tokens that a stream reports, or else those that the reply's seconds and text come to."""
        if (counted := super().usage(reply)).input_tokens or not (seconds := count_at(reply, "usage", "seconds")):
            return counted
        written = len(as_text(reply.get("text") or "").encode(errors="replace"))
        return TokenCounts(seconds * TOKENS_A_SECOND, math.ceil(written / BYTES_A_TOKEN), 0, 0)

    def with_usage(self, request: Body, reply: Json) -> Json:
        if self.usage(reply).input_tokens:
            return reply
        told = reply.get("duration")
        seconds = told if isinstance(told, int | float) and 0 < told < LARGEST_SIZE else None
        usage = {"type": "duration", "seconds": math.ceil(seconds or seconds_of(request["file"])) or 1}
        return reply | {"usage": usage if seconds else usage | {"estimated": True}}

    def usable(self, request: Body, reply: Json) -> Json:
        if not reply["text"].strip():
            raise errors.EmptyOutput("The transcript is empty. The recording may hold no speech", 200, reply)
        return reply

    def answers(self, reply: Json) -> list[Json]:
        return [{"content": reply["text"].strip()}]


class _TranscriptReader(ChunkReader):
    def end(self) -> None:
        """Raise unless it has had [DONE]. Each part of a long recording ends with a finish reason of its own."""
        if not self.is_done:
            raise stopped_early(self.count)
        super().end()


class _TranscriptGatherer(Gatherer):
    def reply(self) -> Json:
        whole = super().reply()
        message = as_dict(as_dict(next(iter(whole["choices"]), None)).get("message"))
        return {"text": as_text(message.get("content") or ""), "model": whole.get("model"), "usage": whole.get("usage")}


class TranscriptStream(StreamFormat):
    def request(self, body: Body) -> Body:
        return body | {"stream": True, "stream_include_usage": True}

    def shows_usage(self, body: Body) -> bool:
        return bool(body.get("stream_include_usage"))

    def reader(self, answers: int) -> ChunkReader:
        return _TranscriptReader()

    def gatherer(self, *, splits_reasoning: bool = True) -> Gatherer:
        return _TranscriptGatherer()

    def as_events(self, reply: Json) -> list[Event]:
        choice = {"delta": {"content": reply["text"]}, "finish_reason": "stop"}
        return [{"object": "transcription.chunk", "choices": [choice], "usage": reply.get("usage")}]
