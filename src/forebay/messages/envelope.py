"""Puts a message's body into kombu's envelope, in the form that takes the least of Redis's memory, and takes it out."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from kombu.utils import json as celery_json

_LONGEST_TEXT = 2**20
"""A longer body is in base64, so that whether it fits in a job does not depend on how many quotes it has."""


def encode_body(args: Sequence[Any], kwargs: Mapping[str, Any], canvas: Mapping[str, Any]) -> bytes:
    text: str = celery_json.dumps([args, kwargs, canvas])
    return text.encode()


def open_end(message: Mapping[str, Any]) -> bytes:
    """Return all of a message's JSON that does not depend on its body, for `sealed` to end."""
    properties = {name: value for name, value in message["properties"].items() if name != "body_encoding"}
    fields = {name: part for name, part in message.items() if name not in ("body", "properties")}
    text: str = celery_json.dumps(fields | {"properties": properties | {"body_encoding": 0}}, separators=(",", ":"))
    return text.removesuffix("0}}").encode()


def sealed(start: bytes, body: bytes) -> bytes:
    """Return a whole message, from what `open_end` has made of it and its body."""
    # A compressed body is no text, and never starts as a list does.
    if len(body) <= _LONGEST_TEXT and body.startswith(b"[") and body.isascii():
        return b'%b"utf-8"},"body":%b}' % (start, msgspec.json.encode(body.decode()))
    return b'%b"base64"},"body":"%b"}' % (start, base64.b64encode(body))


def decoded_body(body: str, encoding: str | None) -> bytes:
    return base64.b64decode(body) if encoding == "base64" else body.encode()


def body_in(message: Mapping[str, Any]) -> bytes:
    return decoded_body(message["body"], message["properties"].get("body_encoding"))


def has_type_mark(content: bytes) -> bool:
    """Return whether JSON may hold an object that Celery takes for a value of another type, such as a date."""
    return b"__type__" in content
