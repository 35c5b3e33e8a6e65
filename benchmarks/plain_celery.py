"""The peer: plain Celery on its own Redis transport, calling the server with httpx. It imports no Forebay."""

import os
from functools import cache
from typing import Any

import httpx
from celery import Celery

app = Celery("plain", broker=os.environ["PEER_REDIS_URL"], backend=os.environ["PEER_REDIS_URL"])


@cache
def _client() -> httpx.Client:
    """One for each pool process, made after the fork, so that its connection is kept."""
    return httpx.Client(base_url=os.environ["PEER_SERVER_URL"], timeout=300)


def chat(body: dict[str, Any]) -> Any:
    return _client().post("/v1/chat/completions", json=body).raise_for_status().json()


app.task(name="plain.chat")(chat)
