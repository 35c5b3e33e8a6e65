"""One producer, and two cells that each have their own Redis, worker and server."""

import asyncio

import pytest

from forebay.errors import RedisUnreachable
from tests.support.cell import Cell, text_of
from tests.support.processes import RedisServer


def test_one_producer_addresses_two_cells_and_one_goes_on_without_the_other(cell, simulators, tmp_path):
    (tmp_path / "west").mkdir()
    with RedisServer(tmp_path / "west") as redis, Cell(redis, *simulators(1)) as west:
        cells = {"east": cell, "west": west}
        chats = {name: each.app.tasks["forebay.chat"] for name, each in cells.items()}
        for each in cells.values():
            each.start_worker()

        jobs = {name: [chat.delay(name, key="same"), *chat.delay_many([name] * 3)] for name, chat in chats.items()}

        for name, each in cells.items():
            assert [text_of(job.get(timeout=30)) for job in jobs[name]] == [name] * 4
            assert text_of(asyncio.run(each.app.AsyncResult(jobs[name][0].id).wait(30))) == name
            assert [request.prompt for request in each.simulator.requests] == [name] * 4
        assert cell.app.AsyncResult(jobs["west"][1].id).locate() == "unknown"
        redis.kill()
        with pytest.raises(RedisUnreachable):
            chats["west"].delay("lost")
        assert text_of(chats["east"].delay("still").get(timeout=30)) == "still"
