import pytest

from tests.support.cell import Cell
from tests.support.processes import RedisServer
from tests.support.relay import Relay


@pytest.fixture
def relay(redis_server):
    with Relay(redis_server) as relay:
        yield relay


@pytest.fixture
def durable_cell(tmp_path, forebay_simulator):
    with (
        RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always") as server,
        Cell(server, forebay_simulator) as cell,
    ):
        try:
            yield cell
            cell.until_idle()
        finally:
            print(*(worker.output[-6000:] for worker in cell.workers))
