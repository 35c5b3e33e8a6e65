"""Tells which requests are meant to get the same answer, and so need to be sent only once."""

import hashlib
import json
from collections.abc import Container

from forebay.batch.items import Request


def is_repeatable(request: Request) -> bool:
    return request.route.is_repeatable(request.body)


def digest_of(request: Request, without: Container[str] = ()) -> bytes:
    """Return a digest of a request. The order of its fields does not count, but that inside a schema or a tool does."""
    fields = sorted((name, value) for name, value in request.body.items() if name not in without)
    return hashlib.blake2b(json.dumps([request.route.name, fields], default=repr).encode(), digest_size=12).digest()
