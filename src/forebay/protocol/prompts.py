"""Taking a request's prompt apart, in order to measure it."""

import json
from collections.abc import Iterator
from typing import Any

from forebay.protocol.requests import Body

PromptPart = str | float | dict[str, Any]
"""A text, a token id, or the part of a message that is an image, a sound or a video."""

_FOR_THE_TEMPLATE = ("tools", "documents", "chat_template_kwargs", "suffix")
_TEXTS = ("text", "thinking", "refusal", "name")
_MEDIA = ("image_url", "audio_url", "video_url", "input_audio")


def template_parts(body: Body) -> Iterator[str]:
    """Yield the fields that a chat template writes into the prompt, such as the tools."""
    return (as_text(body[field]) for field in _FOR_THE_TEMPLATE if body.get(field))


def content_parts(body: Body, own_field: str) -> Iterator[PromptPart]:
    """Yield the parts of the request's messages, prompts or inputs. Its route has them in `own_field`."""
    for field in dict.fromkeys(("messages", "prompt", "input", own_field)):
        for each in as_list(body.get(field)):
            for part in as_list(each):
                if isinstance(part, dict):
                    yield from _message_parts(part)
                elif isinstance(part, str | int | float):
                    yield part
    if body.get("prompt_embeds"):
        yield {"data": body["prompt_embeds"]}


def _message_parts(message: dict[str, Any]) -> Iterator[str | dict[str, Any]]:
    for part in as_list(message.get("content")):
        if isinstance(part, dict):
            texts = [part[field] for field in _TEXTS if isinstance(part.get(field), str)]
            yield from texts
            if not texts or any(part.get(field) for field in _MEDIA):
                yield part
        elif isinstance(part, str):
            yield part
    # A chat template may print any of the rest, such as tool calls and reasoning.
    yield from (as_text(value) for field, value in message.items() if value and field not in ("role", "content"))


def as_list(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value)
    except (TypeError, ValueError, RecursionError):
        # The request is refused for this when it is encoded.
        return ""
