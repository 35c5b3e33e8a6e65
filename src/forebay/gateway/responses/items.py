"""The items of a conversation: as the next request has them, and as the API lists them."""

import hashlib

from forebay.protocol.routes.base import Json


def as_items(given: str | list[Json]) -> list[Json]:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def history_after(earlier_input: list[Json], response: Json) -> list[Json]:
    """Return what a request that goes on from this response starts with. Its instructions are not carried over."""
    output = ({name: value for name, value in item.items() if value is not None} for item in response["output"])
    # A server takes a last item that is incomplete for one to continue, and fails on a message with no content.
    whole = (item | {"status": "completed"} if "status" in item else item for item in output)
    return [*earlier_input, *(item for item in whole if item.get("type") != "message" or item.get("content"))]


def as_listed(response_id: str, items: list[Json]) -> list[Json]:
    """Return the items, each with its type, and with an id that no other has and that is the same at every call."""
    listed: dict[str, Json] = {}
    for number, item in enumerate(items):
        item_id = item.get("id")
        if not isinstance(item_id, str) or not item_id or item_id in listed:
            digest = hashlib.sha256(f"{response_id} {number}".encode()).hexdigest()[:32]
            item_id = f"msg_{digest}" if "role" in item else f"item_{digest}"
        listed[item_id] = _in_full(item) | {"id": item_id}
    return list(listed.values())


def _in_full(item: Json) -> Json:
    full = {"type": "message", "status": "completed"} | {
        name: value for name, value in item.items() if value is not None
    }
    if "role" not in item:
        return full
    is_answer, content = item["role"] == "assistant", item.get("content")
    if isinstance(content, str):
        content = [{"type": "output_text" if is_answer else "input_text", "text": content}]
    defaults: dict[str, Json] = {"output_text": {"annotations": []}, "input_image": {"detail": "auto"}}
    if isinstance(content, list):
        content = [
            defaults.get(str(part.get("type")), {}) | part if isinstance(part, dict) else part for part in content
        ]
    return full | {"content": content}
