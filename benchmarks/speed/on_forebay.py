"""Forebay's producer. With the argument `bulk` it submits through `delay_many`."""

import sys

from benchmarks.peers import work
from forebay import create_app
from forebay.tasks import chat


def _submit(bodies: list[work.Body]) -> list[str]:
    return [job.id for job in (chat.delay_many(bodies) if "bulk" in sys.argv else map(chat.delay, bodies))]


if __name__ == "__main__":
    app = create_app(redis_url=work.redis_url())
    work.answer_command(
        _submit,
        lambda ids: app.ResultSet(list(map(app.AsyncResult, ids))).get(timeout=60),
        lambda body: chat.delay(body).get(timeout=60),
    )
