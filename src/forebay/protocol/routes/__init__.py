"""The table of the routes that take a model. All that differs between them is in this folder.

To add a route, add an entry here. One whose replies have a new shape also needs a subclass of `Route`.
"""

from dataclasses import replace
from typing import Any

from forebay.protocol import replies, requests
from forebay.protocol.audio import silence
from forebay.protocol.chunks import StreamFormat
from forebay.protocol.routes import messages, pooling, responses, speech
from forebay.protocol.routes.base import Route
from forebay.protocol.routes.embedding import EmbeddingRoute
from forebay.protocol.routes.generation import GenerationRoute

__all__ = ["Route"]

CHAT = GenerationRoute(
    "chat",
    "/v1/chat/completions",
    requests.ChatRequest,
    replies.ChatReply,
    answer_field="choices",
    canary={"messages": [{"role": "user", "content": "ping"}], "max_tokens": 1},
    stream_format=StreamFormat(),
    summary="Answer a chat, whole or as a stream.",
    span_name="chat_completion",
    operation="chat",
)
COMPLETE = GenerationRoute(
    "complete",
    "/v1/completions",
    requests.CompletionRequest,
    replies.CompletionReply,
    answer_field="choices",
    canary={"prompt": "ping", "max_tokens": 1},
    stream_format=StreamFormat(),
    summary="Continue a text, whole or as a stream.",
    span_name="completion",
    operation="text_completion",
    default_max_tokens=16,
)
EMBED = EmbeddingRoute(
    "embed",
    "/v1/embeddings",
    requests.EmbeddingRequest,
    replies.EmbeddingReply,
    answer_field="data",
    canary={"input": "ping"},
    summary="Embed texts.",
    span_name="embedding",
    operation="embeddings",
)
RESPOND = responses.ResponseRoute(
    "respond",
    "/v1/responses",
    responses.ResponseRequest,
    responses.ResponseReply,
    answer_field="output",
    canary={"input": "ping", "max_output_tokens": 1, "store": False},
    stream_format=responses.ResponseStream(),
    summary="Make a response: whole, as a stream, or in the background.",
    span_name="response",
    operation="chat",
    chat=CHAT,
)
MESSAGE = messages.MessageRoute(
    "message",
    "/v1/messages",
    messages.MessageRequest,
    messages.MessageReply,
    answer_field="content",
    canary=CHAT.canary,
    stream_format=messages.MessageStream(),
    summary="Answer a chat in Anthropic's format, whole or as a stream.",
    operation="chat",
    chat=CHAT,
)
RERANK = pooling.RerankRoute(
    "rerank",
    "/v1/rerank",
    pooling.RerankRequest,
    pooling.RerankReply,
    answer_field="results",
    canary={"query": "ping", "documents": ["ping"]},
    summary="Order documents by how well they answer a query.",
    aliases=("/v2/rerank", "/rerank"),
    item_field="relevance_score",
)
SCORE = pooling.ScoreRoute(
    "score",
    "/score",
    pooling.ScoreRequest,
    pooling.ScoreReply,
    answer_field="data",
    canary={"queries": "ping", "documents": "ping"},
    summary="Score pairs of texts.",
    aliases=("/v1/score",),
    item_field="score",
)
CLASSIFY = pooling.PoolingRoute(
    "classify",
    "/classify",
    pooling.PoolingRequest,
    pooling.ClassifyReply,
    answer_field="data",
    canary=EMBED.canary,
    summary="Classify texts.",
    item_field="probs",
)
POOL = pooling.PoolingRoute(
    "pool",
    "/pooling",
    pooling.PoolingRequest,
    pooling.PoolingReply,
    answer_field="data",
    canary=EMBED.canary,
    summary="Get the output of a pooling model as it is.",
    item_field="data",
)
COHERE_EMBED = pooling.CohereEmbedRoute(
    "cohere_embed",
    "/v2/embed",
    pooling.CohereEmbedRequest,
    pooling.CohereEmbedReply,
    answer_field="embeddings",
    answer_type=dict,
    canary={"texts": ["ping"]},
    summary="Embed texts in Cohere's format.",
    operation="embeddings",
)
TRANSCRIBE = speech.SpeechRoute(
    "transcribe",
    "/v1/audio/transcriptions",
    speech.SpeechRequest,
    speech.Transcript,
    answer_field="text",
    answer_type=str,
    canary={"file": silence(0.1), "max_completion_tokens": 1},
    stream_format=speech.TranscriptStream(),
    summary="Write down what a recording says, whole or as a stream.",
)
TRANSLATE = replace(
    TRANSCRIBE, name="translate", path="/v1/audio/translations", summary="Write down in English what a recording says."
)
TOKENIZE = Route(
    "tokenize", "/tokenize", requests.TokenizeRequest, replies.Tokens, "tokens", summary="Turn a text into tokens."
)
DETOKENIZE = Route(
    "detokenize",
    "/detokenize",
    requests.DetokenizeRequest,
    replies.Detokenized,
    answer_field="prompt",
    answer_type=str,
    summary="Turn tokens into a text.",
)
COUNT_TOKENS = messages.AnthropicRoute(
    "count_tokens",
    "/v1/messages/count_tokens",
    messages.CountRequest,
    replies.Reply,
    answer_field="input_tokens",
    answer_type=int,
    summary="Count the tokens of a chat in Anthropic's format.",
)

ROUTES: dict[str, Route] = {
    route.name: route
    for route in (
        CHAT,
        COMPLETE,
        EMBED,
        RESPOND,
        MESSAGE,
        RERANK,
        SCORE,
        CLASSIFY,
        POOL,
        COHERE_EMBED,
        TRANSCRIBE,
        TRANSLATE,
    )
}
"""The routes that run the model. Each has a built-in task, and the gateway serves it live and in batches.

A line of a batch with no `url` goes to the first whose field it has.
"""
ROUTE_OF_TASK = {route.task_name: route for route in ROUTES.values()}
ROUTE_OF_PATH = {
    path: route
    for route in (*ROUTES.values(), TOKENIZE, DETOKENIZE, COUNT_TOKENS)
    for path in (route.path, *route.aliases)
}
"""Every path at which a route is served."""
ROUTE_OF_URL = {
    url: route
    for path, route in ROUTE_OF_PATH.items()
    if route.needs_engine
    for url in (path, path.removeprefix("/v1"))
}
"""How a batch or a job may name its route. Azure's batch files leave out `/v1`."""

_EMBEDDINGS_LAST = sorted(ROUTES.values(), key=lambda route: route.embeds)


def route_of_reply(reply: Any) -> Route | None:
    """Return the route whose replies have this shape. A journal's lines name no route, and keep no vectors there."""
    return next((route for route in _EMBEDDINGS_LAST if isinstance(reply, dict) and route.recognizes(reply)), None)
