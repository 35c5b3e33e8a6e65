"""Answering one request that has a slot, whole or as a stream."""

import asyncio
import json
from dataclasses import dataclass

from aiohttp import web

from forebay.protocol.answers import own_limit
from forebay.protocol.routes import CHAT, EMBED, Route
from forebay.simulator import refusals, replies
from forebay.simulator.engine import Engine, Generation
from forebay.simulator.instances import constrained_answer
from forebay.simulator.script import Scene


@dataclass
class Answer:
    engine: Engine
    route: Route
    request: web.BaseRequest
    reading: refusals.Reading
    generation: Generation
    scene: Scene | None

    def __post_init__(self) -> None:
        self._model = self.reading.body.get("model") or self.engine.options.model
        self._deltas: list[replies.Json] = []
        if self.scene:
            self.generation.extra_seconds += self.scene.seconds
        if self.scene and self.scene.message:
            self._deltas = list(self.scene.deltas()) or [{"content": ""}]
            self.generation.output_tokens = len(self._deltas)
            usual = "tool_calls" if self.scene.message.get("tool_calls") else "stop"
            self.generation.finish_reason = self.scene.finish_reason or usual

    @property
    def _usage(self) -> replies.Json:
        """A scripted answer that was cut off has used up its limit, however few its words."""
        tokens = self.generation.output_tokens
        if self.scene and self.scene.finish_reason == "length":
            tokens = own_limit(self.route, self.reading.body) or tokens
        return replies.usage(self.generation.prompt_tokens, tokens * len(self._prompts))

    @property
    def _prompts(self) -> list[str]:
        """One for each choice of the reply."""
        asked = self.reading.body.get("n")
        count = max(asked, 1) if isinstance(asked, int) else 1
        prompts = [self.reading.prompt] if self.route is CHAT else self.reading.texts
        return [prompt for prompt in prompts for _ in range(count)]

    async def send(self) -> web.StreamResponse:
        is_stream = self.route is not EMBED and self.reading.body.get("stream")
        if self.scene and self.scene.fails and not (is_stream and self.scene.after_chunks):
            await self.engine.until_token(self.generation, 0)
            self._fail()
        return await self._stream() if is_stream else web.json_response(await self._whole())

    async def _whole(self) -> replies.Json:
        reading, generation, scene = self.reading, self.generation, self.scene
        await self._until_token(generation.output_tokens)
        if self.route is EMBED:
            as_base64 = reading.body.get("encoding_format") == "base64"
            dimensions = self.engine.options.dimensions
            vectors = [(scene and scene.vector) or replies.vector_of(text, dimensions) for text in reading.texts]
            return replies.embeddings(self._model, vectors, generation, as_base64=as_base64)
        texts = [
            (scene.message.get("content") or "") if scene else "".join(self._tokens_for(each)) for each in self._prompts
        ]
        answer = replies.answer(self.route, self._model, texts, generation.finish_reason, self._usage)
        for choice in answer["choices"] if scene and self.route is CHAT else ():
            choice["message"] |= scene.message  # type: ignore[union-attr]
        return answer

    async def _stream(self) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(self.request)
        head = replies.head(self.route, self._model, streamed=True)
        generation, choices = self.generation, len(self._prompts)
        words = () if self._deltas else self._tokens_for(self.reading.prompt)

        async def send(event: replies.Json) -> None:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        async def send_delta(delta: replies.Json, finish_reason: str | None = None) -> None:
            for index in range(choices):
                await send(head | {"choices": [replies.chunk_choice(self.route, index, delta, finish_reason)]})

        try:
            for count, delta in enumerate(self._deltas or ({"content": word} for word in words), 1):
                await self._until_token(count)
                if count == 1 and self.route is CHAT:
                    # As in vLLM, it comes with the first token and no sooner.
                    await send_delta({"role": "assistant", "content": ""})
                is_last = count == generation.output_tokens
                fails_now = self.scene and self.scene.fails and (is_last or count == self.scene.after_chunks)
                await send_delta(delta, generation.finish_reason if is_last and not fails_now else None)
                if fails_now:
                    self._fail()
            stream_options = self.reading.body.get("stream_options")
            if isinstance(stream_options, dict) and stream_options.get("include_usage"):
                await send(head | {"choices": [], "usage": self._usage})
        except refusals.Refusal as refusal:
            await send(refusal.body)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    def _tokens_for(self, prompt: str) -> list[str]:
        count = self.generation.output_tokens
        if (text := constrained_answer(self.reading.body)) is None:
            return replies.tokens_of(prompt, count)
        size = len(text) // 2 if self.generation.finish_reason == "length" else len(text)
        return [text[size * index // count : size * (index + 1) // count] for index in range(count)]

    async def _until_token(self, count: int) -> None:
        await self.engine.until_token(self.generation, count)
        if self.engine.options.fault == "dead":
            refusals.check_faults(self.reading, self.engine.options)

    def _fail(self) -> None:
        if self.scene and self.scene.refusal:
            raise self.scene.refusal()
        if self.request.transport:
            self.request.transport.close()
        # Which is what aiohttp does to a handler whose connection has gone.
        raise asyncio.CancelledError
