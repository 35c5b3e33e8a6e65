"""Answering one request that has a slot, whole or as a stream."""

import asyncio
import json
from dataclasses import dataclass

from aiohttp import web

from forebay.protocol.routes import Route
from forebay.simulator import replies, requests
from forebay.simulator.engine import SimulatedEngine
from forebay.simulator.json_answers import constrained_answer
from forebay.simulator.recorded import WHOLE, Answer
from forebay.simulator.recorded_streams import STREAMS
from forebay.simulator.script import ScriptedReply
from forebay.simulator.steps import Generation

_BEFORE_ANY_TOKEN = ("response.created", "response.in_progress")


@dataclass
class Responder:
    engine: SimulatedEngine
    route: Route
    request: web.BaseRequest
    parsed: requests.ParsedRequest
    generation: Generation
    scripted: ScriptedReply | None

    def __post_init__(self) -> None:
        self._model = self.parsed.body.get("model") or self.engine.options.model
        self._deltas: list[replies.Json] = []
        if self.scripted:
            self.generation.extra_seconds += self.scripted.seconds
        if self.scripted and self.scripted.message:
            self._deltas = list(self.scripted.deltas()) or [{"content": ""}]
            self.generation.output_tokens = len(self._deltas)
            usual = "tool_calls" if self.scripted.message.get("tool_calls") else "stop"
            self.generation.finish_reason = self.scripted.finish_reason or usual

    @property
    def _output_tokens(self) -> int:
        """The length of an answer. A scripted one that was cut off has used up its limit, however few its words."""
        is_cut = self.scripted and self.scripted.finish_reason == "length"
        return (is_cut and self.route.max_tokens(self.parsed.body)) or self.generation.output_tokens

    @property
    def _usage(self) -> replies.Json:
        generation = self.generation
        return replies.usage(
            generation.prompt_tokens, self._output_tokens * len(self._prompts), generation.cached_tokens
        )

    @property
    def _prompts(self) -> list[str]:
        """The prompt for each choice of the reply."""
        asked = self.parsed.body.get("n")
        count = max(asked, 1) if isinstance(asked, int) else 1
        prompts = [self.parsed.prompt] if self.route.takes_messages else self.parsed.texts
        return [prompt for prompt in prompts for _ in range(count)]

    async def send(self) -> web.StreamResponse:
        is_stream = self.route.can_stream and self.parsed.body.get("stream")
        if self.scripted and self.scripted.fails and not (is_stream and self.scripted.after_chunks):
            await self.engine.until_token(self.generation, 0)
            self._fail()
        if not is_stream:
            return web.json_response(await self._whole())
        return await (self._stream_recorded() if self.route.name in STREAMS else self._stream())

    @property
    def _answer(self) -> Answer:
        generation, scripted = self.generation, self.scripted
        message = (scripted and scripted.message) or {"content": "".join(self._tokens_for(self.parsed.prompt))}
        counts = generation.prompt_tokens, self._output_tokens, generation.cached_tokens or 0
        return Answer(
            self._model, self.parsed, message, generation.finish_reason, *counts, self.engine.options.dimensions
        )

    async def _stream_recorded(self) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(self.request)
        count, total, scripted = 0, self.generation.output_tokens, self.scripted

        async def send(event: replies.Json) -> None:
            name = f"event: {event['type']}\n" if "type" in event else ""
            await response.write(f"{name}data: {json.dumps(event)}\n\n".encode())

        try:
            timed = list(STREAMS[self.route.name](self._answer))
            tokens = sum(is_token for _, is_token in timed)
            for event, is_token in timed:
                count += is_token
                if not str(event.get("type")).endswith(_BEFORE_ANY_TOKEN):
                    await self._until_token(max(total * count // tokens if tokens else total, 1))
                if scripted and scripted.fails and is_token and count > min(scripted.after_chunks, tokens - 1):
                    self._fail()
                await send(event)
        except requests.ErrorReply as refusal:
            await send(refusal.body_on(self.route))
        await response.write_eof(b"data: [DONE]\n\n" if self.route.takes_audio else b"")
        return response

    async def _whole(self) -> replies.Json:
        parsed, generation, scripted = self.parsed, self.generation, self.scripted
        await self._until_token(generation.output_tokens)
        if self.route.name in WHOLE:
            return WHOLE[self.route.name](self._answer)
        if self.route.embeds:
            as_base64 = parsed.body.get("encoding_format") == "base64"
            dimensions = self.engine.options.dimensions
            vectors = [(scripted and scripted.vector) or replies.vector_of(text, dimensions) for text in parsed.texts]
            return replies.embeddings(self._model, vectors, generation, as_base64=as_base64)
        texts = [
            (scripted.message.get("content") or "") if scripted else "".join(self._tokens_for(each))
            for each in self._prompts
        ]
        message = scripted.message if scripted else {}
        return replies.answer(self.route, self._model, texts, generation.finish_reason, self._usage, message)

    async def _stream(self) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(self.request)
        head = replies.head(self.route, self._model, streamed=True)
        generation, choices = self.generation, len(self._prompts)
        words = () if self._deltas else self._tokens_for(self.parsed.prompt)

        async def send(event: replies.Json) -> None:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        async def send_delta(delta: replies.Json, finish_reason: str | None = None) -> None:
            for index in range(choices):
                await send(head | replies.chunk(self.route, index, delta, finish_reason))

        try:
            for count, delta in enumerate(self._deltas or ({"content": word} for word in words), 1):
                await self._until_token(count)
                if count == 1 and self.route.takes_messages:
                    # As in vLLM, it comes with the first token and no sooner.
                    await send_delta({"role": "assistant", "content": ""})
                is_last = count == generation.output_tokens
                fails_now = self.scripted and self.scripted.fails and (is_last or count == self.scripted.after_chunks)
                await send_delta(delta, generation.finish_reason if is_last and not fails_now else None)
                if fails_now:
                    self._fail()
            stream_options = self.parsed.body.get("stream_options")
            if isinstance(stream_options, dict) and stream_options.get("include_usage"):
                await send(head | replies.last_chunk(self._usage))
        except requests.ErrorReply as refusal:
            await send(refusal.body)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    def _tokens_for(self, prompt: str) -> list[str]:
        count = self.generation.output_tokens
        if (text := constrained_answer(self.parsed.chat)) is None:
            return replies.tokens_of(prompt, count)
        size = len(text) // 2 if self.generation.finish_reason == "length" else len(text)
        return [text[size * index // count : size * (index + 1) // count] for index in range(count)]

    async def _until_token(self, count: int) -> None:
        await self.engine.until_token(self.generation, count)
        if self.engine.options.fault == "dead":
            requests.check_faults(self.parsed, self.engine.options)

    def _fail(self) -> None:
        if self.scripted and self.scripted.refusal:
            raise self.scripted.refusal()
        if self.request.transport:
            self.request.transport.close()
        # Which is what aiohttp does to a handler whose connection has gone.
        raise asyncio.CancelledError
