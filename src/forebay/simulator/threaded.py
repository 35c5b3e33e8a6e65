"""The simulator on a thread of its own, for tests."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar

from forebay.simulator.options import Options
from forebay.simulator.server import Received, SimulatorServer

T = TypeVar("T")


class Simulator:
    """Listens on a free loopback port from entering the `with` block to leaving it. Keywords are its options."""

    def __init__(self, **options: Any) -> None:
        self._options = Options(**options)
        self._activity = threading.Event()

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="forebay-simulator", daemon=True)
        self._thread.start()
        self._server = self._run(self._start())
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._run(self._server.stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._server.port}"

    @property
    def requests(self) -> list[Received]:
        """The latest 10,000 inference requests, oldest first."""
        return list(self._server.requests)

    @property
    def hits(self) -> int:
        """The number of all HTTP requests, including those for models, health and metrics."""
        return self._server.hits

    @property
    def in_flight(self) -> int:
        return self._server.in_flight

    @property
    def peak_in_flight(self) -> int:
        return self._server.peak_in_flight

    def set(self, **changes: Any) -> None:
        """Change options, such as `fault="hang"`. They hold by the time this returns."""
        self._run(self._server.configure(**changes))

    def wait_until(self, condition: Callable[[], object], timeout: float = 30) -> None:
        """Block until `condition` holds. It is looked at whenever a request arrives or ends."""
        deadline = self._loop.time() + timeout
        while True:
            self._activity.clear()
            if condition():
                return
            if not self._activity.wait(deadline - self._loop.time()):
                raise TimeoutError(f"The simulator did not see that within {timeout:g} s")

    async def _start(self) -> SimulatorServer:
        server = SimulatorServer(self._options, "127.0.0.1", 0, keeps_requests=True)
        server.on_activity = self._activity.set
        # Opened once even if it is to start closed, so that it has a port.
        await server.configure(fault="none")
        await server.configure(fault=self._options.fault)
        return server

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
