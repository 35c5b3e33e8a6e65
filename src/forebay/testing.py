"""The pytest plugin, which installing Forebay registers."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from forebay.local.app_worker import AppWorker
    from forebay.simulator.mock import Mock
    from forebay.simulator.threaded import Simulator


@pytest.fixture
def forebay_simulator() -> Iterator["Simulator"]:
    """A stand-in vLLM on a loopback port: `.url`, `.set(fault=...)`, `.requests` and `.wait_until(...)`."""
    # Every pytest run in the environment loads this file, and most do not need aiohttp.
    from forebay.simulator.threaded import Simulator

    with Simulator() as simulator:
        yield simulator


@pytest.fixture
def forebay_mock(monkeypatch: pytest.MonkeyPatch) -> Iterator["Mock"]:
    """Scripted answers for the test's clients and tasks: `.reply(...)`, `.fail(...)`, `.play(...)`, `.requests`."""
    from forebay.simulator.mock import Mock
    from forebay.task_context.direct import stand_in

    with Mock() as mock:
        monkeypatch.setenv("FOREBAY_SERVERS", mock.url)
        monkeypatch.setenv("FOREBAY_RETRY__WAITS", "0,0,0")
        if not os.environ.get("FOREBAY_MODEL"):
            monkeypatch.setenv("FOREBAY_MODEL", "mock")
        monkeypatch.setitem(stand_in, "servers", mock.url)
        yield mock


@pytest.fixture
def forebay_worker(forebay_mock: "Mock", monkeypatch: pytest.MonkeyPatch) -> Iterator["AppWorker"]:
    """A private Redis and a worker process for your tasks, which calls `forebay_mock`: `.kill()`, `.restart()`."""
    from forebay.local.app_worker import AppWorker

    with AppWorker(forebay_mock.url) as worker:
        monkeypatch.setenv("FOREBAY_REDIS_URL", worker.redis_url)
        yield worker
        # pytest shows this if the test has failed.
        print(worker.output)
