"""The clients for code that cannot await. They run a loop in another thread, so they work in a notebook too."""

import asyncio
import concurrent.futures
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from prometheus_client import CollectorRegistry
from pydantic import BaseModel

from forebay.client.calls import Calls, Content, Kind, Streamed, as_request_list
from forebay.client.client import Client, ServerList
from forebay.client.embedding import EmbeddingReport
from forebay.client.streams import BlockingStream, BlockOnLoop
from forebay.errors import ConfigurationError, InferenceError
from forebay.protocol.requests import ChatRequest
from forebay.sinks import Sink
from forebay.system.aio import LoopThread

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)


def _blocking(call: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    def method(self: "BlockingCalls", /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._run(call(self._calls, *args, **kwargs))
        return result

    functools.update_wrapper(method, call)
    return method


class BlockingCalls:
    def __init__(self, calls: Calls, run: BlockOnLoop) -> None:
        self._calls = calls
        self._run = run

    chat = _blocking(Calls.chat)
    complete = _blocking(Calls.complete)
    embed = _blocking(Calls.embed)
    respond = _blocking(Calls.respond)
    message = _blocking(Calls.message)
    rerank = _blocking(Calls.rerank)
    score = _blocking(Calls.score)
    classify = _blocking(Calls.classify)
    pool = _blocking(Calls.pool)
    transcribe = _blocking(Calls.transcribe)
    translate = _blocking(Calls.translate)
    tokenize = _blocking(Calls.tokenize)
    detokenize = _blocking(Calls.detokenize)
    models = _blocking(Calls.models)

    def parse(self, schema: type[M], request: Content | ChatRequest | None = None, /, **fields: Any) -> M:
        parsed: M = self._run(self._calls.parse(schema, request, **fields))
        return parsed

    def stream(self, request: Streamed | None = None, /, *, kind: Kind | None = None, **fields: Any) -> BlockingStream:
        return BlockingStream(self._calls._buffer(request, kind, fields), self._run)

    # These two read what they are given on the caller's thread, since a database's cursor may work on no other.

    def many(
        self, requests: Iterable[Any], /, *, kind: Kind = "chat", concurrency: int = 64, **fields: Any
    ) -> list[Any | InferenceError]:
        results: list[Any] = self._run(
            self._calls.many(as_request_list(requests), kind=kind, concurrency=concurrency, **fields)
        )
        return results

    def embed_into(
        self, sink: Sink, documents: Iterable[Any], /, *, batch_size: int = 32, concurrency: int = 8, **fields: Any
    ) -> EmbeddingReport:
        run = self._calls._embedding_run(sink, batch_size, concurrency, fields)
        if inspect.iscoroutinefunction(sink.write):
            raise ConfigurationError("A sink whose write is `async def` needs a Client, not a blocking one")
        for window in run.windows(documents):
            if records := self._run(run.embed(window)):
                sink.write(records)
        return run.report


class BlockingClient(BlockingCalls):
    """Has the calls of `Client`, which block instead of being awaited. Any number of threads can share one."""

    def __init__(
        self, servers: ServerList = None, *, registry: CollectorRegistry | None = None, **settings: Any
    ) -> None:
        self._client = Client(servers, registry=registry, **settings)
        self._runner = runner = _Runner(self._client)
        super().__init__(self._client, runner)
        # A stream holds the runner too, and so outlives a client that nothing else refers to.
        self._close = runner.close

    health = _blocking(Client.health)
    metrics = _blocking(Client.metrics)
    version = _blocking(Client.version)
    adapters = _blocking(Client.adapters)
    load_adapter = _blocking(Client.load_adapter)
    unload_adapter = _blocking(Client.unload_adapter)
    add_server = _blocking(Client.add_server)
    drain_server = _blocking(Client.drain_server)
    remove_server = _blocking(Client.remove_server)

    def __repr__(self) -> str:
        return f"BlockingClient({self.servers})"

    @property
    def servers(self) -> list[str]:
        return self._client.servers

    def close(self) -> None:
        """Close the connections. That also happens when the client is dropped or the program ends."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def awaited_calls(client: BlockingClient) -> Calls:
    """Return calls that use this client's connections, and can be awaited on any event loop."""

    async def on_its_loop(work: Coroutine[Any, Any, T]) -> T:
        return await client._client._here(work)

    return Calls(client._client._retrier, lambda work: asyncio.wrap_future(client._runner.start(on_its_loop(work))))


class _Runner:
    def __init__(self, client: Client) -> None:
        self._thread = LoopThread("forebay-client")
        self._process = os.getpid()
        self._lock = threading.Lock()
        self.close = weakref.finalize(self, _shut_down, client, self._thread, self._process, self._lock)

    def __call__(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.start(work)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise ConfigurationError("The client was closed during the call") from None
        finally:
            # After Ctrl-C this closes the request.
            future.cancel()

    def start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if os.getpid() != self._process:
            work.close()
            raise ConfigurationError("A BlockingClient does not survive a fork. Make it in the process that uses it.")
        # No call may reach the loop after the one that ends them all.
        with self._lock:
            if not self.close.alive:
                work.close()
                raise ConfigurationError("The client is closed")
            return self._thread.submit(work)


def _shut_down(client: Client, thread: LoopThread, process: int, lock: threading.Lock) -> None:
    async def end_all() -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await client.aclose()

    def shut_down() -> None:
        with lock:
            ending = thread.submit(end_all())
        ending.result()
        thread.close()

    if os.getpid() != process:
        return
    if threading.get_ident() == thread.thread_id:
        # The collector can run on any thread, and this one cannot wait for itself.
        threading.Thread(target=shut_down).start()
    else:
        shut_down()
