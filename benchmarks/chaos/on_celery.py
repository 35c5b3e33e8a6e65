"""The same work on plain Celery, hardened as far as its settings go. It imports no Forebay."""

import os
import random
from functools import cache
from typing import Any

import httpx
from celery import Celery

app = Celery("chaos", broker=os.environ["PEER_REDIS_URL"], backend=os.environ["PEER_REDIS_URL"])
app.conf.update(
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    worker_prefetch_multiplier=1,
    worker_cancel_long_running_tasks_on_connection_loss=True,
    broker_connection_max_retries=None,
    broker_connection_retry_on_startup=True,
    result_backend_always_retry=True,
    # By default a dead worker's jobs return after an hour, which would leave nothing to compare.
    broker_transport_options={"visibility_timeout": 10, "unacked_restore_interval": 1, "unacked_restore_throttle": 1},
)
CHAT = "own"


@cache
def _client() -> httpx.Client:
    return httpx.Client(timeout=30, trust_env=False)


def own(body: dict[str, Any]) -> Any:
    server = random.choice(os.environ["PEER_SERVER_URLS"].split(","))
    return _client().post(f"{server}/v1/chat/completions", json=body).raise_for_status().json()


def callback(self: Any, reply: dict[str, Any], prompt: str) -> None:
    own({"messages": [{"role": "user", "content": f"callback {prompt} {reply['id']} {self.request.id}"}]})


_RETRY_FOR_EVER = {"autoretry_for": (httpx.HTTPError,), "max_retries": None, "default_retry_delay": 1}
app.task(name="own", **_RETRY_FOR_EVER)(own)
app.task(name="callback", bind=True, **_RETRY_FOR_EVER)(callback)
