"""A real Redis and a real worker for a program's own tasks, which is what the fixture `forebay_worker` gives a test."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from typing import Any, Self

from forebay.celery_app.app import App, create_app
from forebay.errors import ConfigurationError
from forebay.local.process import child
from forebay.local.redis import private_redis
from forebay.local.worker import COMMAND, READY_MARK
from forebay.queue.records import DEFAULT_QUEUE
from forebay.settings import load_settings
from forebay.system.aio import LoopThread

_LEASE_SECONDS = 5
"""A test that kills its worker waits this long for the jobs to return."""


class AppWorker:
    """While it runs, every app of this process sends its jobs to the private Redis, whatever its own settings say."""

    app: App
    redis_url: str

    def __init__(self, server_url: str) -> None:
        self._server_url = server_url
        self._lines: list[str] = []
        self._stack, self._process = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._thread = LoopThread("forebay-test-worker")
            stack.callback(self._thread.close)
            self.redis_url, _ = stack.enter_context(self._thread.entered(private_redis()))
            stack.callback(_reconnect_all, {app: app.settings for app in App.instances}, self.redis_url)
            stack.callback(self.kill)
            stack.callback(setattr, App, "stand_in", App.stand_in)
            self.restart()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()

    @property
    def output(self) -> str:
        """All that the worker has logged and its tasks have printed."""
        if self._thread.loop.is_running():
            self._thread.submit(_let_the_pipe_be_read()).result()
        return "\n".join(self._lines)

    def kill(self) -> None:
        """End the worker as a crash would. Its jobs stay in Redis."""
        self._process.close()

    def restart(self, app: App | None = None) -> None:
        """Start a new worker in place of the last, for this app or else for the one that has tasks of your own."""
        self.kill()
        self.app = app or _likeliest_app()
        flags = {"redis_url": self.redis_url, "servers": self._server_url, "lease_seconds": _LEASE_SECONDS}
        App.stand_in = flags
        for each in App.instances:
            if each.settings.redis_url != self.redis_url:
                each.reconnect(load_settings(**{**each.given_settings, **flags}))
        own = {"path": sys.path, "modules": _modules_of(self.app), "holder": _holder_of(self.app)}
        order = {"flags": flags, "queues": sorted(set(_queues_of(self.app))), **own}
        self._process.enter_context(self._thread.entered(self._running({"app": order})))

    @asynccontextmanager
    async def _running(self, order: Mapping[str, Any]) -> AsyncIterator[None]:
        terms: dict[str, Any] = {"ready_mark": READY_MARK, "secret_input": json.dumps(order, default=os.fspath)}
        async with child(COMMAND, cwd=None, on_line=self._lines.append, **terms) as worker:
            if not await worker.until_ready():
                raise ConfigurationError(f"The test's worker did not start:\n{worker.last_words}")
            yield


async def _let_the_pipe_be_read() -> None:
    """Give the loop a turn to read what is in the worker's pipe, and further turns to hand it on as lines."""
    for _ in range(4):
        await asyncio.sleep(0)


def _reconnect_all(earlier: Mapping[App, Any], redis_url: str) -> None:
    for app in App.instances:
        if app.settings.redis_url == redis_url:
            own = earlier.get(app) or load_settings(**app.given_settings)
            app.reconnect(own.model_copy(update={"redis_url": None}) if own.redis_url == redis_url else own)


def _likeliest_app() -> App:
    """Return the app that a module holds. The worker's process can import no other."""
    held = [app for app in App.instances if _holder_of(app)]
    if App.latest in held or not held:
        return App.latest or create_app()
    return max(held, key=lambda app: len(app.tasks))


def _holder_of(app: App) -> tuple[str, str] | None:
    """Return the first module that has the app as a variable, and that variable."""
    for name, module in list(sys.modules.items()):
        if name != "__main__" and not name.startswith(("celery", "forebay.")):
            for variable, value in list(getattr(module, "__dict__", {}).items()):
                if value is app:
                    return name, variable
    return None


def _modules_of(app: App) -> list[str]:
    names = {task.__module__ for task in app.tasks.values()} & sys.modules.keys() - {"__main__"}
    return sorted(name for name in names if not name.startswith(("celery.", "forebay.")))


def _queues_of(app: App) -> Iterator[str]:
    yield from (DEFAULT_QUEUE, *app.amqp.queues)
    for name, task in app.tasks.items():
        yield getattr(task, "queue", None) or app.amqp.router.route({}, name)["queue"].name
