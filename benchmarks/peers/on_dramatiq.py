"""Dramatiq on Redis with an async actor and stored results. Each job in flight has a thread that waits for it."""

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import AsyncIO
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

from benchmarks.peers import async_http, work

results = RedisBackend(url=f"{work.redis_url()}?max_connections={4 * work.IN_FLIGHT}")
broker = RedisBroker(url=f"{work.redis_url()}?max_connections={4 * work.IN_FLIGHT}")
broker.add_middleware(AsyncIO())
broker.add_middleware(Results(backend=results))
dramatiq.set_broker(broker)
chat = dramatiq.actor(async_http.chat, store_results=True)

if __name__ == "__main__":
    work.answer_command(
        lambda bodies: [chat.send(body).message_id for body in bodies],
        lambda ids: (chat.message().copy(message_id=job_id).get_result(block=True, timeout=60_000) for job_id in ids),
    )
