import asyncio

from forebay.queue import producer
from forebay.queue.connection import connect_async
from forebay.queue.records import Retention
from forebay.session import session
from forebay.settings import Settings
from forebay.worker.dispatcher import Dispatcher
from tests.queue.support import TASK, job


def test_a_follow_up_is_claimed_at_once_though_its_sender_ended_during_another_finish(redis_server, monkeypatch):
    monkeypatch.setattr(session, "_BACKSTOP_SECONDS", 600)
    producer.enqueue([job("a", need=TASK), job("b", need=TASK)]).run(redis_server.client)

    async def main():
        delivered = asyncio.Queue()
        async with connect_async(redis_server.url) as client, asyncio.timeout(10):
            dispatcher = Dispatcher(Settings(), client, 8, Retention(60, 60, 10, 1000), delivered.put_nowait)
            dispatcher.queues = ["forebay"]
            running = asyncio.create_task(dispatcher.run())
            first, second = await delivered.get()
            dispatcher.end(first)
            # One turn of the loop, in which the dispatcher sends the first ending and starts to wait for Redis.
            await asyncio.sleep(0)
            second.commit.jobs.append(job("next", need=TASK))
            dispatcher.end(second)
            try:
                return await delivered.get()
            finally:
                running.cancel()
                await asyncio.wait([running])
                await dispatcher.servers.close()

    assert [held.lease.id for held in asyncio.run(main())] == ["next"]
