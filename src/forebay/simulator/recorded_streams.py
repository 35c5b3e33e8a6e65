"""The streams of the routes beyond chat and completions, made by filling in events recorded from vLLM."""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from forebay.simulator.recorded import WHOLE, Answer, Json, counts_of, recorded
from forebay.simulator.script import words_of


class Timed(NamedTuple):
    event: Json
    is_token: bool = False
    """Whether it comes with a token, and so has to wait for the engine."""


def _response(answer: Answer) -> Iterator[Timed]:
    response = WHOLE["respond"](answer)
    begun: Json = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    # As in vLLM, these two come while the request is still in its queue.
    timed = [Timed({"type": f"response.{kind}", "response": begun}) for kind in ("created", "in_progress")]
    for index, item in enumerate(response["output"]):
        timed += _item_events(item, index)
    timed.append(Timed({"type": "response.completed", "response": response}))
    return (Timed(event | {"sequence_number": number}, waits) for number, (event, waits) in enumerate(timed))


def _item_events(item: Json, index: int) -> Iterator[Timed]:
    is_call = item["type"] == "function_call"
    text = item["arguments"] if is_call else item["content"][0]["text"]
    empty: Json = {"arguments": ""} if is_call else {"content": []}

    def event(kind: str, **values: object) -> Json:
        name = "call_events" if is_call else "response_events"
        made = recorded(name, f"response.{kind}", item_id=item["id"], output_index=index, **values)
        return (
            made | {"type": made["type"].replace("output_text", "reasoning_text")}
            if item["type"] == "reasoning"
            else made
        )

    yield Timed(event("output_item.added", item=item | empty | {"status": "in_progress"}))
    if is_call:
        yield from (Timed(event("function_call_arguments.delta", delta=word), True) for word in words_of(text))
        yield Timed(event("function_call_arguments.done", arguments=text, name=item["name"]))
    else:
        yield Timed(event("content_part.added", part=item["content"][0] | {"text": ""}))
        yield from (Timed(event("output_text.delta", delta=word), True) for word in words_of(text))
        yield Timed(event("output_text.done", text=text))
        yield Timed(event("content_part.done", part=item["content"][0]))
    yield Timed(event("output_item.done", item=item))


def _message(answer: Answer) -> Iterator[Timed]:
    message = WHOLE["message"](answer)

    def event(kind: str, **values: object) -> Json:
        return recorded("message_events", kind, **values)

    usage = recorded("message_events", "message_start", "message", "usage", input_tokens=answer.prompt_tokens)
    begun = recorded("message_events", "message_start", "message", id=message["id"], model=answer.model, usage=usage)
    yield Timed(event("message_start", message=begun))
    for index, block in enumerate(message["content"]):
        name = block["type"]
        kind, field, text = (f"{name}_delta", name, block.get(name))
        if name == "tool_use":
            name, kind, field, text = "input", "input_json_delta", "partial_json", json.dumps(block["input"])
        start = block | {name: {} if name == "input" else ""}
        yield Timed(event("content_block_start", index=index, content_block=start))
        for word in words_of(text):
            yield Timed(event("content_block_delta", index=index, delta={"type": kind, field: word}), True)
        yield Timed(event("content_block_stop", index=index))
    ending = recorded("message_events", "message_delta", "delta", stop_reason=message["stop_reason"])
    yield Timed(event("message_delta", delta=ending, usage=message["usage"]))
    yield Timed(event("message_stop"))


def _transcript(answer: Answer) -> Iterator[Timed]:
    head = {"id": recorded("speech_chunks", "text")["id"], "model": answer.model}
    for word in words_of(answer.message.get("content") or ""):
        yield Timed(recorded("speech_chunks", "text", **head, choices=[{"delta": {"content": word}}]), True)
    yield Timed(recorded("speech_chunks", "last", **head))
    if answer.request.body.get("stream_include_usage"):
        usage = recorded("speech_chunks", "usage", "usage", **counts_of(answer))
        yield Timed(recorded("speech_chunks", "usage", **head, usage=usage))


STREAMS: dict[str, Callable[[Answer], Iterator[Timed]]] = {
    "respond": _response,
    "message": _message,
    "transcribe": _transcript,
    "translate": _transcript,
}
"""What makes the events of each route."""
