"""Checks that a reply holds a usable answer which fits the request's schema, before a caller or a job gets it."""

from typing import Any

from pydantic import BaseModel

from forebay.errors import InvalidOutput
from forebay.protocol.replies import EmbeddingReply, Generated, typed
from forebay.protocol.structured import json_schema_of
from forebay.servers.call import InferenceCall


async def checked_reply(call: InferenceCall, reply: dict[str, Any]) -> dict[str, Any]:
    """Return the usable reply, whose answers fit the request's JSON Schema. Raises InvalidOutput."""
    answered = call.route.usable(call.body, reply)
    if call.route.generates and (schema := json_schema_of(call.as_chat)):
        # Imported here, since jsonschema would add a tenth of a second to every start.
        from forebay.schemas.off_loop import reason_against

        if reason := await reason_against(schema, call.route.texts(answered)):
            raise InvalidOutput(f"The answer does not fit the schema: {reason}", 200, reply)
    return answered


async def typed_answer(call: InferenceCall, reply: dict[str, Any], model: type[BaseModel] | None) -> Any:
    """Return the usable reply as a model. If a Pydantic model was the schema, that checks the answer."""
    answered = call.route.usable(call.body, reply) if model else await checked_reply(call, reply)
    made = typed(call.route.reply, answered)
    if isinstance(made, EmbeddingReply):
        made.packed_as(call.body)
    elif model and isinstance(made, Generated):
        made.parse_as(model, call.route.texts(answered))
    return made
