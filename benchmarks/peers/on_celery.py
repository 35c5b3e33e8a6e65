"""Plain Celery on its own Redis transport and its prefork pool, calling the server with httpx."""

from functools import cache

import httpx
from celery import Celery

from benchmarks.peers import work

app = Celery("plain", broker=work.redis_url(), backend=work.redis_url())


@cache
def _client() -> httpx.Client:
    """One for each pool process, made after the fork, so that its connection is kept."""
    return httpx.Client(base_url=work.server_url(), timeout=300, trust_env=False)


def _chat(body: work.Body) -> work.Body:
    return dict(_client().post(work.PATH, json=body).raise_for_status().json())


chat = app.task(name="chat")(_chat)

if __name__ == "__main__":
    work.answer_command(
        lambda bodies: [chat.delay(body).id for body in bodies],
        lambda ids: (app.AsyncResult(job_id).get(timeout=60) for job_id in ids),
        lambda body: chat.delay(body).get(timeout=60),
    )
