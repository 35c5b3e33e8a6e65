"""The calls that a client has, inside a task or alone."""

import copy
import inspect
import json
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, BinaryIO, Literal, TypeVar

from pydantic import BaseModel

from forebay.client.admin import list_models
from forebay.client.answers import checked_reply, typed_answer
from forebay.client.batching import Batcher, check_counts, map_concurrently
from forebay.client.embedding import EmbeddingReport, EmbeddingRun
from forebay.client.streams import AnswerPump, AwaitOnLoop, Stream, StreamBuffer
from forebay.errors import InferenceError, InvalidBatchConfig, InvalidOutput, InvalidParameters
from forebay.protocol import routes
from forebay.protocol.replies import ChatReply, CompletionReply, EmbeddingReply, ModelCard, Reply, Tokens
from forebay.protocol.requests import Body, ChatRequest, CompletionRequest, EmbeddingRequest, encode, table_advice
from forebay.protocol.routes import ROUTES, Route
from forebay.protocol.routes.messages import MessageReply
from forebay.protocol.routes.pooling import ClassifyReply, PoolingReply, RerankReply, ScoreReply
from forebay.protocol.routes.responses import ResponseReply
from forebay.protocol.routes.speech import Transcript
from forebay.protocol.structured import is_model
from forebay.servers.attempts import Retrier
from forebay.servers.call import InferenceCall
from forebay.sinks import Sink

M = TypeVar("M", bound=BaseModel)

Content = str | Sequence[Any] | Body
Audio = bytes | BinaryIO | os.PathLike[str] | str | Body
Streamed = Content | Audio | ChatRequest | CompletionRequest
Kind = Literal[
    "chat", "complete", "embed", "respond", "message", "rerank", "score", "classify", "pool", "transcribe", "translate"
]


class Calls:
    """Each call takes a string, a list, an OpenAI body or a request model, and body fields as keywords."""

    def __init__(self, retrier: Retrier, hop: AwaitOnLoop) -> None:
        self._retrier = retrier
        self._hop = hop

    async def chat(self, request: Content | ChatRequest | None = None, /, **fields: Any) -> ChatReply:
        reply: ChatReply = await self._prepare(routes.CHAT, request, fields)()
        return reply

    async def complete(self, request: Content | CompletionRequest | None = None, /, **fields: Any) -> CompletionReply:
        reply: CompletionReply = await self._prepare(routes.COMPLETE, request, fields)()
        return reply

    async def embed(self, request: Content | EmbeddingRequest | None = None, /, **fields: Any) -> EmbeddingReply:
        reply: EmbeddingReply = await self._prepare(routes.EMBED, request, fields)()
        return reply

    async def respond(self, request: Content | None = None, /, **fields: Any) -> ResponseReply:
        """Call the Responses API. A string or a list is the `input`."""
        reply: ResponseReply = await self._prepare(routes.RESPOND, request, fields)()
        return reply

    async def message(self, request: Content | None = None, /, **fields: Any) -> MessageReply:
        """Call Anthropic's Messages API, which needs `max_tokens`."""
        reply: MessageReply = await self._prepare(routes.MESSAGE, request, fields)()
        return reply

    async def rerank(self, request: Content | None = None, /, **fields: Any) -> RerankReply:
        """Order `documents` by how well they answer the query."""
        reply: RerankReply = await self._prepare(routes.RERANK, request, fields)()
        return reply

    async def score(self, request: Content | None = None, /, **fields: Any) -> ScoreReply:
        """Score `documents` against one query, or against one query each."""
        reply: ScoreReply = await self._prepare(routes.SCORE, request, fields)()
        return reply

    async def classify(self, request: Content | None = None, /, **fields: Any) -> ClassifyReply:
        reply: ClassifyReply = await self._prepare(routes.CLASSIFY, request, fields)()
        return reply

    async def pool(self, request: Content | None = None, /, **fields: Any) -> PoolingReply:
        """Return the output of a pooling model as it is."""
        reply: PoolingReply = await self._prepare(routes.POOL, request, fields)()
        return reply

    async def transcribe(self, request: Audio | None = None, /, **fields: Any) -> Transcript:
        """Write down what a recording says. A string is a data URL, and never a path."""
        reply: Transcript = await self._prepare(routes.TRANSCRIBE, request, fields)()
        return reply

    async def translate(self, request: Audio | None = None, /, **fields: Any) -> Transcript:
        """Write down in English what a recording says."""
        reply: Transcript = await self._prepare(routes.TRANSLATE, request, fields)()
        return reply

    async def parse(self, schema: type[M], request: Content | ChatRequest | None = None, /, **fields: Any) -> M:
        """Send a chat whose answer has to fit a Pydantic model, and return the answer as an instance of it."""
        if not is_model(schema):
            raise InvalidParameters("parse takes a Pydantic model's class first, and then the request")
        reply = await self.chat(request, response_format=schema, **fields)
        if reply.tool_calls:
            raise InvalidOutput(
                "The model called a tool, and gave no answer", 200, reply.model_dump(exclude_unset=True)
            )
        parsed: M = reply.parsed
        return parsed

    def stream(self, request: Streamed | None = None, /, *, kind: Kind | None = None, **fields: Any) -> Stream:
        """Stream a call of that kind. With none it is a chat, or a completion if the request has a `prompt`."""
        return Stream(self._buffer(request, kind, fields), self._hop)

    async def tokenize(self, request: Content | None = None, /, **fields: Any) -> Tokens:
        """Return the tokens of a string, or of messages with the chat template around them."""
        request = {"messages": request} if isinstance(request, list | tuple) else request
        reply: Tokens = await self._prepare(routes.TOKENIZE, request, fields)()
        return reply

    async def detokenize(self, tokens: Sequence[int], /, **fields: Any) -> str:
        text: str = (await self._prepare(routes.DETOKENIZE, tokens, fields)()).prompt
        return text

    async def models(self) -> list[ModelCard]:
        """Return the models and adapters that the servers offer at this moment."""
        cards: list[ModelCard] = await self._hop(list_models(self._retrier.servers))
        return cards

    async def many(
        self, requests: Iterable[Any], /, *, kind: Kind = "chat", concurrency: int = 64, **fields: Any
    ) -> list[Any | InferenceError]:
        """Send the requests, and return a reply or an error for each, in order. `fields` go into them all."""
        route = _route(kind)
        check_counts(concurrency=concurrency)
        return await map_concurrently(
            lambda request: self._prepare(route, request, fields)(), as_request_list(requests), concurrency
        )

    def batcher(
        self,
        *,
        kind: Kind = "chat",
        max_batch_size: int = 32,
        batch_timeout_seconds: float = 0.05,
        max_queue_depth: int = 1000,
        max_concurrent_batches: int = 8,
    ) -> Batcher:
        prepare = partial(self._prepare, _route(kind), is_for_later=True)
        return Batcher(prepare, max_batch_size, batch_timeout_seconds, max_queue_depth, max_concurrent_batches)

    async def embed_into(
        self, sink: Sink, documents: Iterable[Any], /, *, batch_size: int = 32, concurrency: int = 8, **fields: Any
    ) -> EmbeddingReport:
        """Embed `(id, text, metadata)` and write each vector to the sink, in order and in bounded memory."""
        run = self._embedding_run(sink, batch_size, concurrency, fields)
        for window in run.windows(documents):
            if (records := await run.embed(window)) and inspect.isawaitable(writing := sink.write(records)):
                await writing
        return run.report

    def _embedding_run(self, sink: Sink, batch_size: int, concurrency: int, fields: Body) -> EmbeddingRun:
        if not callable(getattr(sink, "write", None)):
            raise InvalidBatchConfig("embed_into takes a sink first, such as forebay.sinks.ParquetSink(path)")
        return EmbeddingRun(partial(self.embed, **fields), batch_size, concurrency)

    def _buffer(self, request: Any, kind: Kind | None, fields: Body) -> StreamBuffer:
        has_prompt = "prompt" in fields or (isinstance(request, dict) and "prompt" in request)
        route = _route(kind or ("complete" if has_prompt or isinstance(request, CompletionRequest) else "chat"))
        if not route.can_stream:
            raise InvalidParameters(f"{route.name} gives one whole reply, so it cannot be streamed")
        body, schema = route.request.read(request, fields, may_stream=True)
        return StreamBuffer(
            AnswerPump(self._retrier, InferenceCall(route, _snapshot(route.stream.request(body))), schema),
            shows_usage=route.stream.shows_usage(body),
        )

    def _prepare(
        self, route: Route, request: Any, fields: Body, is_urgent: bool = False, *, is_for_later: bool = False
    ) -> Callable[[], Awaitable[Any]]:
        body, schema = route.request.read(request, fields)
        return partial(
            self._send, InferenceCall(route, _snapshot(body) if is_for_later else body, is_urgent=is_urgent), schema
        )

    async def _as_a_job_would(self, route: Route, body: Body) -> dict[str, Any]:
        """Return the checked reply as a dict, which is what a built-in task gives."""
        call = InferenceCall(route, body)
        return await checked_reply(call, await self._hop(self._retrier.call(call)))

    async def _send(self, call: InferenceCall, schema: type[BaseModel] | None) -> Any:
        return await typed_answer(call, await self._hop(self._retrier.call(call)), schema)


async def raw_reply(calls: Calls, route: Route, body: Body) -> dict[str, Any]:
    """Return the reply unchecked, for a caller that checks it itself."""
    reply: dict[str, Any] = await calls._hop(calls._retrier.call(InferenceCall(route, route.request.body_from(body))))
    return reply


async def typed_call(calls: Calls, route: Route, body: Body) -> Reply:
    """Call any route, as the method of its name does."""
    reply: Reply = await calls._prepare(route, body, {})()
    return reply


def as_request_list(requests: Iterable[Any]) -> list[Any]:
    """Return the requests as a list. A string, a dict or a table is refused, as it would iterate wrongly."""
    if advice := table_advice(requests):
        raise InvalidParameters(f"many takes a list of requests, {advice}")
    if isinstance(requests, str | bytes | dict | BaseModel) or not isinstance(requests, Iterable):
        raise InvalidParameters(f"many takes a list of requests, not one {type(requests).__name__}")
    if isinstance(requests, Sequence):
        return list(requests)
    # A generator may yield one list again and again, changed each time.
    return [copy.deepcopy(request) if isinstance(request, list | dict) else request for request in requests]


def _snapshot(body: Body) -> Body:
    """Copy a request that will be sent later, by when the caller may have changed its messages."""
    copy: Body = json.loads(encode(body))
    return copy


def _route(kind: str) -> Route:
    if kind not in ROUTES:
        raise InvalidBatchConfig(f"kind is one of {', '.join(ROUTES)}, and not {kind!r}")
    return ROUTES[kind]
