import asyncio
import gc
import inspect
import os
import signal
from contextlib import ExitStack

import pytest
from hypothesis import settings

from forebay.simulator.threaded import Simulator
from tests.support.browser import open_browser
from tests.support.cell import Cell
from tests.support.processes import Process, RedisServer, eventually

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / "data"))
    for name in os.environ:
        if name.startswith(("FOREBAY_", "CELERY_", "OTEL_")):
            monkeypatch.delenv(name)


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def cell(redis_server, forebay_simulator):
    """Every test that uses it must leave the queue empty, the stock at zero, and its workers in one piece."""
    with Cell(redis_server, forebay_simulator) as cell:
        try:
            yield cell
            eventually(lambda: not cell.leftovers(), timeout=5)
        finally:
            print("Left in Redis:", cell.leftovers())
            for worker in cell.workers:
                print(worker.output[-6000:])
        for worker in cell.workers:
            assert "CRITICAL" not in worker.output
            assert "A callback of Celery's failed" not in worker.output


@pytest.fixture
def browser(tmp_path):
    with open_browser(tmp_path) as driver:
        yield driver


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True


@pytest.fixture
def simulators():
    """Starts as many as it is asked for."""
    with ExitStack() as stack:
        yield lambda count, **options: [stack.enter_context(Simulator(**options)) for _ in range(count)]


def pytest_addoption(parser):
    parser.addoption("--no-fork", action="store_true", help="start every command afresh, which is slower")


def pytest_configure(config):
    Process.may_fork &= not config.getoption("--no-fork")
    # A child inherits an ignored signal, as under nohup, but not a handler that does nothing.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(config, items):
    """Leave out the slow and heavy tests, unless `-m` chooses or the command names single tests."""
    if not (config.option.markexpr or any("::" in argument for argument in config.args)):
        items[:] = [item for item in items if not (item.get_closest_marker("slow") or item.get_closest_marker("heavy"))]


def pytest_collection_finish():
    # A full collection of all that has been imported would stop the servers that run in this process for seconds.
    gc.freeze()
