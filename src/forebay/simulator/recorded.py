"""The replies of the routes beyond chat, completions and embeddings, made by filling in ones recorded from vLLM."""

import json
import math
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from forebay.simulator.replies import vector_of
from forebay.simulator.requests import ParsedRequest

Json = dict[str, Any]

RECORDING = Path(__file__).with_name("recorded.json")
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_ECHOED = (
    "instructions",
    "metadata",
    "temperature",
    "tools",
    "tool_choice",
    "service_tier",
    "max_output_tokens",
    "text",
)


@dataclass
class Answer:
    """What the simulator has to say to a request, in the words of a chat."""

    model: str
    request: ParsedRequest
    message: Json
    finish_reason: str
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int
    dimensions: int


@cache
def _recording() -> Json:
    recording: Json = json.loads(RECORDING.read_bytes())
    return recording


def recorded(name: str, /, *path: str | int, **values: Any) -> Json:
    """Return a part of the recording, with these values in those of the fields that it has."""
    part = _recording()[name]
    for step in path:
        part = part[step]
    if isinstance(part.get("id"), str):
        values = {"id": part["id"].rstrip("0123456789abcdef") + uuid.uuid4().hex[:16]} | values
    values = dict.fromkeys(("created", "created_at"), int(time.time())) | values
    return {field: values.get(field, value) for field, value in part.items()}


def _response(answer: Answer) -> Json:
    message, is_cut = answer.message, answer.finish_reason in ("length", "content_filter")
    output: list[Json] = []
    if thoughts := message.get("reasoning"):
        content = [{"type": "reasoning_text", "text": thoughts}]
        output.append({"type": "reasoning", "id": f"rs_{uuid.uuid4().hex[:16]}", "summary": [], "content": content})
    if text := message.get("content"):
        part = recorded("response", "output", 0, "content", 0, text=text)
        output.append(recorded("response", "output", 0, content=[part]))
    for call in message.get("tool_calls") or ():
        output.append(
            recorded("call_events", "response.output_item.done", "item", call_id=call["id"], **call["function"])
        )
    details = recorded("response", "usage", "input_tokens_details", cached_tokens=answer.cached_tokens)
    usage = recorded("response", "usage", input_tokens_details=details, **counts_of(answer))
    reason = "max_output_tokens" if answer.finish_reason == "length" else answer.finish_reason
    status = "incomplete" if is_cut else "cancelled" if answer.finish_reason == "abort" else "completed"
    asked = {name: value for name, value in answer.request.body.items() if name in _ECHOED and value is not None}
    ending = {"status": status, "incomplete_details": {"reason": reason} if is_cut else None}
    return recorded("response", model=answer.model, output=output, usage=usage, **ending, **asked)


def _message(answer: Answer) -> Json:
    message, content = answer.message, list[Json]()
    if thoughts := message.get("reasoning"):
        content.append({"type": "thinking", "thinking": thoughts, "signature": uuid.uuid4().hex})
    if message.get("content") or not (content or message.get("tool_calls")):
        content.append(recorded("message", "content", 0, text=message.get("content") or ""))
    for call in message.get("tool_calls") or ():
        use = {"id": call["id"], "name": call["function"]["name"], "input": json.loads(call["function"]["arguments"])}
        content.append({"type": "tool_use"} | use)
    cached, reason = answer.cached_tokens, _STOP_REASONS.get(answer.finish_reason)
    counts = counts_of(answer) | {"input_tokens": answer.prompt_tokens - cached, "cache_read_input_tokens": cached}
    usage = recorded("message", "usage", **counts)
    return recorded("message", model=answer.model, content=content, stop_reason=reason, usage=usage)


def _rerank(answer: Answer) -> Json:
    results: list[Json] = [
        recorded("rerank", "results", 0, index=index, relevance_score=_likeness(query, text))
        | {"document": recorded("rerank", "results", 0, "document", text=text)}
        for index, (query, text) in enumerate(answer.request.pairs)
    ]
    results.sort(key=lambda result: -result["relevance_score"])
    most = top_n if isinstance(top_n := answer.request.body.get("top_n"), int) and top_n > 0 else None
    usage = recorded("rerank", "usage", **counts_of(answer))
    return recorded("rerank", model=answer.model, results=results[:most], usage=usage)


def _listing(name: str, answer: Answer, items: list[Json]) -> Json:
    data = [recorded(name, "data", 0, index=index, **item) for index, item in enumerate(items)]
    return recorded(name, model=answer.model, data=data, usage=recorded(name, "usage", **counts_of(answer)))


def _score(answer: Answer) -> Json:
    return _listing("score", answer, [{"score": _likeness(*pair)} for pair in answer.request.pairs])


def _classify(answer: Answer) -> Json:
    shares = [(vector_of(text, 1)[0] + 1) / 2 for text in answer.request.texts]
    items = [{"label": f"LABEL_{int(share > 0.5)}", "probs": [1 - share, share], "num_classes": 2} for share in shares]
    return _listing("classify", answer, items)


def _pool(answer: Answer) -> Json:
    return _listing("pool", answer, [{"data": vector_of(text, answer.dimensions)} for text in answer.request.texts])


def _cohere_embed(answer: Answer) -> Json:
    texts = answer.request.texts
    billed = recorded("cohere_embed", "meta", "billed_units", input_tokens=answer.prompt_tokens)
    vectors = {"float": [vector_of(text, answer.dimensions) for text in texts]}
    return recorded(
        "cohere_embed", embeddings=vectors, texts=texts, meta=recorded("cohere_embed", "meta", billed_units=billed)
    )


def _transcript(name: str, answer: Answer) -> Json:
    usage = recorded("transcribe", "usage", seconds=math.ceil(answer.request.seconds))
    return recorded(name, text=answer.message.get("content") or "", usage=usage)


def _likeness(first: str, second: str) -> float:
    """Return the share of their words that two texts have in common, so that a test can foresee an order."""
    words = set(first.lower().split()), set(second.lower().split())
    return len(words[0] & words[1]) / max(len(words[0] | words[1]), 1)


def counts_of(answer: Answer) -> dict[str, int]:
    read, written = answer.prompt_tokens, answer.output_tokens
    names = {"input_tokens": read, "prompt_tokens": read, "output_tokens": written, "completion_tokens": written}
    return names | {"total_tokens": read + written}


WHOLE: dict[str, Callable[[Answer], Json]] = {
    "respond": _response,
    "message": _message,
    "rerank": _rerank,
    "score": _score,
    "classify": _classify,
    "pool": _pool,
    "cohere_embed": _cohere_embed,
    "transcribe": lambda answer: _transcript("transcribe", answer),
    "translate": lambda answer: _transcript("translate", answer),
}
"""What makes the whole reply of each route."""
