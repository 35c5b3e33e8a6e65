"""Starting a gateway, and stopping it."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

import uvicorn
import uvloop
from prometheus_client import start_http_server

from forebay.errors import ConfigurationError
from forebay.gateway.app import make_app
from forebay.gateway.auth import configured_keys
from forebay.gateway.batches.owner import start_feeding
from forebay.gateway.files.store import Store
from forebay.gateway.state import GatewayState
from forebay.messages.parse import EnqueueSettings
from forebay.queue.admin import demand
from forebay.queue.admin.tenants import list_keys
from forebay.queue.connection import check_redis, connect, translated_errors
from forebay.queue.records import DEFAULT_QUEUE
from forebay.settings import Settings
from forebay.system.limits import raise_open_file_limit
from forebay.telemetry import tracing
from forebay.telemetry.logs import set_up_logs

logger = logging.getLogger(__name__)

_KEEPALIVE_SECONDS = 75
"""This is longer than clients and load balancers keep an idle connection, so that it is they who close it."""
_FEEDING_STOP_SECONDS = 3
_LAST_WORDS_SECONDS = 1


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Handle the stop signals. Uvicorn's own raises them again at its end, which would skip releasing the
        permits."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self.handle_exit, number, None)
        yield


def serve(
    settings: Settings, host: str, port: int, log_level: str, on_ready: Callable[[str], None] | None = None
) -> int:
    """Serve until a signal, and return the exit status.

    A caller that starts a worker too passes `on_ready`, which then gets the gateway's URL in place of the user.
    """
    _set_up_logs(settings, log_level)
    family, address = _address_of(host, port)
    is_on_loopback = ipaddress.ip_address(address[0].partition("%")[0]).is_loopback
    _check(settings, host, is_on_loopback, expects_worker=on_ready is None)
    raise_open_file_limit()
    # Or each full collection would walk all that has been imported, while requests wait.
    gc.freeze()
    feeding = start_feeding(settings)
    try:
        store = Store(settings.gateway.files_url)
        store.check()
        tracing.set_up_from_environment()
        with _listening(f"{host}:{port}", advice=". --port takes another"):
            listener = socket.create_server(address, family=family, backlog=2048)
        return uvloop.run(_serve(settings, store, listener, feeding, is_on_loopback, on_ready or _announce))
    finally:
        feeding.terminate()
        feeding.join(_FEEDING_STOP_SECONDS)
        feeding.kill()


async def _serve(
    settings: Settings,
    store: Store,
    listener: socket.socket,
    feeding: BaseProcess,
    is_on_loopback: bool,
    on_ready: Callable[[str], None],
) -> int:
    state = GatewayState(settings, store, is_on_loopback=is_on_loopback)
    if metrics_port := settings.gateway.metrics_port:
        with _listening(f"{settings.metrics_host}:{metrics_port} for gateway.metrics_port"):
            start_http_server(metrics_port, settings.metrics_host, state.metrics.registry)
    config = uvicorn.Config(
        make_app(state),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEPALIVE_SECONDS,
        timeout_graceful_shutdown=round(settings.drain_seconds),
    )
    server, loop = _Server(config), asyncio.get_running_loop()
    has_crashed = False

    def stop_for_a_crash(*_: object) -> None:
        nonlocal has_crashed
        loop.remove_reader(feeding.sentinel)
        has_crashed |= not server.should_exit
        server.should_exit = True

    # A gateway that went on without one of its parts would take work and never do it.
    loop.add_reader(feeding.sentinel, stop_for_a_crash)
    async with state.running() as services:
        for service in services:
            service.add_done_callback(stop_for_a_crash)
        host, port = listener.getsockname()[:2]
        on_ready(f"http://{f'[{host}]' if ':' in host else host}:{port}")
        await server.serve([listener])
        # Uvicorn cancels the requests that outlast the drain, and does not wait for their last words.
        if unfinished := list(server.server_state.tasks):
            for request in unfinished:
                if not request.cancelling():
                    request.cancel()
            await asyncio.wait(unfinished, timeout=_LAST_WORDS_SECONDS)
    if has_crashed and feeding.exitcode is not None:
        logger.error("The process that feeds batches ended with status %d, so the gateway exits", feeding.exitcode)
    return int(has_crashed)


def _announce(url: str) -> None:
    print(f"The gateway is ready. Point OpenAI's SDK at {url}/v1, and a browser at {url}/", flush=True)


def _check(settings: Settings, host: str, is_on_loopback: bool, *, expects_worker: bool) -> None:
    has_keys = bool(configured_keys(settings))
    EnqueueSettings.of(settings).sizer.check()
    url = settings.shared_redis_url
    check_redis(url)
    with translated_errors(url), connect(url) as client:
        has_keys = has_keys or bool(list_keys(client))
        workers = demand.count_jobs(DEFAULT_QUEUE).run(client).workers
    if not (has_keys or is_on_loopback):
        raise ConfigurationError(
            f"No API key is configured, so anyone who can reach {host} could use the GPUs and read every file. "
            "Without a key the gateway serves loopback only. Make one with `forebay tenant key NAME`, "
            "or set tenants.NAME.api_key."
        )
    if not has_keys:
        logger.warning("No API key is configured, so every caller on this machine is the operator.")
    if expects_worker and not workers:
        logger.warning("No worker is running. Batches and jobs wait until `forebay worker` starts.")
    if not settings.servers:
        logger.warning("No --server is set, so live requests are refused unless `forebay server add` gives one.")


def _address_of(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    with _listening(f"{host}:{port}"):
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
    return family, (str(address[0]), port)


@contextmanager
def _listening(where: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ConfigurationError(f"Cannot listen on {where}: {reason}{advice}") from None


def _set_up_logs(settings: Settings, level: str) -> None:
    set_up_logs(settings.log_format, level)
    # It warns of each bad form, which is the caller's to hear of.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
