"""Taskiq on Redis streams, which is its broker that acknowledges, with its Redis result backend."""

import asyncio
import sys

from taskiq import AsyncTaskiqTask
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from benchmarks.peers import async_http, work

results = RedisAsyncResultBackend(work.redis_url(), result_ex_time=86400)
broker = RedisStreamBroker(work.redis_url()).with_result_backend(results)
chat = broker.task(task_name="chat")(async_http.chat)
bare_chat = broker.task(task_name="bare_chat")(async_http.bare_chat)


async def _submit(bodies: list[work.Body]) -> list[str]:
    task = bare_chat if "bare" in sys.argv else chat
    return [(await task.kiq(body)).task_id for body in bodies]


async def _collect(ids: list[str]) -> list[work.Body]:
    return [(await AsyncTaskiqTask(job_id, results).wait_result(timeout=60)).return_value for job_id in ids]


if __name__ == "__main__":
    with asyncio.Runner() as runner:
        runner.run(broker.startup())
        work.answer_command(lambda bodies: runner.run(_submit(bodies)), lambda ids: runner.run(_collect(ids)))
