"""The pytest plugin, which installing Forebay registers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from forebay.simulator.threaded import Simulator


@pytest.fixture
def forebay_simulator() -> Iterator["Simulator"]:
    """A stand-in vLLM on a loopback port: `.url`, `.set(fault=...)`, `.requests` and `.wait_until(...)`."""
    # Every pytest run in the environment loads this file, and most do not need aiohttp.
    from forebay.simulator.threaded import Simulator

    with Simulator() as simulator:
        yield simulator
