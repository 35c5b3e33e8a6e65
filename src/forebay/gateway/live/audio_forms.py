"""The form in which a recording comes to a live route, and the body that it stands for."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from forebay.gateway.bodies import as_model
from forebay.gateway.files.uploads import FORM_BYTES, FormReader
from forebay.protocol.audio import audio_url

SCHEMA = {
    "type": "object",
    "required": ["file"],
    "properties": {
        "file": {"type": "string", "format": "binary", "description": "The recording."},
        **{name: {"type": "string"} for name in ("model", "language", "prompt", "response_format")},
        "temperature": {"type": "number"},
        "stream": {"type": "boolean"},
    },
}


class _Typed(BaseModel):
    """The fields whose values the gateway reads. The others go on as the text that they are."""

    model_config = ConfigDict(extra="allow")

    stream: bool | None = None
    stream_include_usage: bool | None = None


def body_in(content_type: str, content: bytearray) -> dict[str, Any]:
    reader = FormReader(content_type)
    # In pieces, so that a form of many small fields is refused early.
    for start in range(0, len(content), FORM_BYTES):
        reader.feed(bytes(content[start : start + FORM_BYTES]))
    form = reader.end()
    # An empty field of a form is one that is not given.
    fields = as_model(_Typed, {name: value for name, value in form.fields.items() if value})
    return fields.model_dump(exclude_unset=True) | form.lists | {"file": audio_url(reader.content, form.filename or "")}
