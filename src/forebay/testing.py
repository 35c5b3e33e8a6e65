"""The pytest plugin, which installing Forebay registers."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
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
    """Scripted answers for each `Client()` of the test: `.reply(...)`, `.fail(...)`, `.play(...)`, `.requests`."""
    from forebay.simulator.mock import Mock

    with Mock() as mock:
        monkeypatch.setenv("FOREBAY_SERVERS", mock.url)
        monkeypatch.setenv("FOREBAY_RETRY__WAITS", "0,0,0")
        if not os.environ.get("FOREBAY_MODEL"):
            monkeypatch.setenv("FOREBAY_MODEL", "mock")
        yield mock
