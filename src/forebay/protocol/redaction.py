"""Removes what looks like personal data from a body. Its patterns find forms such as emails, but not names."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

BLANK_IMAGE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQAAAABbAUdZAAAADElEQVR4nGNgGNwAAACgAAGwBmIYAAAAAElFTkSuQmCC"
)

# Every repeat is bounded or follows a boundary, so that the time is linear in any text.
_PATTERNS = {
    "LOGIN": r"(?<=://)[^\s/@:]{0,128}:[^\s/@]{1,256}(?=@)",
    "EMAIL": r"(?<![\w.+%'-])[\w.+%'-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}",
    "KEY": r"\b(?:(?:sk|pk|rk|hf|gh[pousr]|xox[abprs])[-_][\w-]{16,512}|AKIA[A-Z0-9]{16}|eyJ[\w.-]{20,4096})"
    r"|(?<=[Bb]earer )[\w.~+/=-]{16,4096}",
    "IBAN": r"\b[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?\b",
    "IP": r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\.?\w)"
    r"|(?<![\w:])(?:(?:[\da-fA-F]{1,4}:){7}|(?:[\da-fA-F]{1,4}:){1,6}:(?:[\da-fA-F]{1,4}:){0,5})[\da-fA-F]{1,4}\b",
    "DATE": r"\b\d{4}-\d\d-\d\d\b(?!-)",
    # Phones, cards and national ids: nine digits or more, however they are grouped.
    "NUMBER": r"(?<!\d)[+(]{0,2}\d(?:[ .()/\xa0-]{0,2}\d){8,30}",
}
_PERSONAL = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _PATTERNS.items()))
_PART = 4096
_GAP = re.compile(r"\n|[^\W\dA-Zr] |\u3002")
"""No pattern matches across one of these, so a text can be cut here."""

# They spell the text out again, name a person, or are not text at all.
_DROPPED = frozenset(
    ("user", "metadata", "safety_identifier", "session_id", "cache_salt", "prompt_cache_key", "audio", "prompt_embeds")
) | frozenset(("token_ids", "prompt_token_ids", "tokens", "embedding", "embeddings", "file", "images", "multi_modal"))
_WITH_SCHEMAS = ("tools", "response_format", "structured_outputs", "format")
_KEPT = frozenset(("model", "tool_call_id", "system_fingerprint"))


def redact_text(text: str) -> str:
    if "\\" in text and text.lstrip().startswith(("{", "[")):
        # In JSON, as a tool call's arguments are, an escape can hide a pattern.
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            if (redacted := _value(value, is_schema=True)) != value:
                text = json.dumps(redacted, ensure_ascii=False)
    return "".join(_PERSONAL.sub(_mark, part) for part in _parts(text))


def _mark(found: re.Match[str]) -> str:
    # A date is matched only so that it and the time after it are not taken for a number.
    return found[0] if found.lastgroup == "DATE" else f"[{found.lastgroup}]"


def _parts(text: str) -> Iterator[str]:
    """Cut a text into parts, since a regular expression over a whole prompt would hold the GIL for too long."""
    start = 0
    while gap := _GAP.search(text, start + _PART):
        yield text[start : gap.end()]
        start = gap.end()
    yield text[start:]


def redact(body: dict[str, Any]) -> dict[str, Any] | None:
    """Return a redacted request or reply. It returns None if the prompt is a list of token ids or of items."""
    content = body.get("prompt", body.get("input"))
    if isinstance(content, list) and not all(isinstance(item, str) for item in content):
        return None
    return _table(body)


def _table(table: dict[str, Any], *, is_schema: bool = False) -> dict[str, Any]:
    kept = {}
    for name, value in table.items():
        if is_schema:
            # Its keys are the user's own, and may well be `user` or `metadata`.
            kept[name] = _value(value, is_schema=True)
        elif name in _KEPT:
            kept[name] = value
        elif name == "content" and isinstance(value, list):
            kept[name] = [_part(part) for part in value]
        elif not _is_dropped(name, value, table):
            kept[name] = _value(value, is_schema=name in _WITH_SCHEMAS)
    return kept


def _is_dropped(name: str, value: Any, table: dict[str, Any]) -> bool:
    is_logprobs = name.endswith("logprobs") and isinstance(value, dict | list)
    is_vector = name == "data" and "index" in table
    return name in _DROPPED or is_logprobs or is_vector or (name == "name" and "role" in table)


def _value(value: Any, *, is_schema: bool) -> Any:
    if isinstance(value, str):
        return redact_text(value)
    if isinstance(value, list):
        return [_value(item, is_schema=is_schema) for item in value]
    return _table(value, is_schema=is_schema) if isinstance(value, dict) else value


def _part(part: Any) -> Any:
    if not isinstance(part, dict) or isinstance(part.get("text"), str):
        return _value(part, is_schema=False)
    if "image_url" in part:
        return {"type": "image_url", "image_url": {"url": BLANK_IMAGE}}
    return {"type": "text", "text": "[MEDIA]"}
