"""Reaches a gateway's store through Redis, so that a command needs neither the store's address nor a key.

A request is a line of JSON and then its content, on one list that every gateway reads.
"""

import json
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

from forebay.errors import QueueError
from forebay.queue.admin.status import read_brief_status
from forebay.queue.connection import Redis
from forebay.queue.scripts import Blobs, ScriptCall

REQUESTS = "forebay:v2:store:requests"
PART_BYTES = 2 * 2**20
"""About the most that one request or reply carries."""
DONE, GONE, FAILED = b"+", b"?", b"-"
"""A reply starts with one of these."""
_WAIT_SECONDS, _TRIES = 8, 4
_KEPT_SECONDS = 10
_JOIN_SECONDS = 3


class NoGateway(QueueError):
    """No gateway answered, or its store failed."""

    exit_code = 3


class ContentGone(QueueError):
    """The gateway's store answers, and has no such object."""


class Range(NamedTuple):
    name: str
    start: int
    end: int


def reply_key(request_id: str) -> str:
    return f"forebay:v2:store:reply:{request_id}"


def push(key: str, message: bytes) -> ScriptCall[bool]:
    blobs = Blobs()
    return ScriptCall(
        "push_message", {"key": key, "message": blobs.add(message), "seconds": _KEPT_SECONDS}, bool, blobs
    )


def require_gateway(client: Redis, purpose: str) -> None:
    """Raise unless a gateway is alive. One that has only just started gets a moment for its first heartbeat."""
    give_up_at = time.monotonic() + _JOIN_SECONDS
    while not any(gateway.is_alive for gateway in read_brief_status(client).gateways):
        if time.monotonic() > give_up_at:
            raise NoGateway(
                f"{purpose}, and no gateway is running on this Redis. Start `forebay gateway` or `forebay serve`."
            )
        time.sleep(_JOIN_SECONDS / 30)


class RemoteStore:
    def __init__(self, client: Redis) -> None:
        self._client = client

    def put(self, name: str, content: bytes) -> None:
        self._ask({"put": name}, content)

    def read(self, ranges: Sequence[Range]) -> bytes:
        return self._ask({"read": ranges})

    def _ask(self, request: dict[str, object], content: bytes = b"") -> bytes:
        """Send a request, and again if the gateway that took it may have died. Each is safe to repeat."""
        for _ in range(_TRIES):
            request_id = secrets.token_hex(8)
            message = json.dumps(request | {"id": request_id}).encode() + b"\n" + content
            push(REQUESTS, message).run(self._client)
            if popped := self._client.execute_command("BLPOP", reply_key(request_id), _WAIT_SECONDS):
                mark, reply = popped[1][:1], bytes(popped[1][1:])
                if mark == DONE:
                    return reply
                raise (ContentGone if mark == GONE else NoGateway)(f"The gateway's store failed: {reply.decode()}")
        raise NoGateway(f"No gateway has answered for {_TRIES * _WAIT_SECONDS} s. `forebay status` lists them.")
