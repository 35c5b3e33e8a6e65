import asyncio
import socket
import ssl
import subprocess
import time

import psutil
import pytest

from forebay import Client, errors
from tests.support.programs import program
from tests.support.raw_server import FINE, raw_server, until

ONCE = {"retry": {"waits": []}}


async def test_the_rate_limit_lets_a_burst_through_and_spaces_the_rest(forebay_simulator):
    async with Client(forebay_simulator.url, limits={"requests_per_second": 50, "burst": 5}) as client:
        await client.models()
        started = time.monotonic()
        await client.many(["x"] * 25)
    assert all(request.at - started >= (n - 4) / 50 for n, request in enumerate(forebay_simulator.requests))

    async with Client(
        forebay_simulator.url, limits={"requests_per_second": 0.001, "burst": 3, "wait_seconds": 0.1}
    ) as client:
        results = await client.many(["x"] * 4)
    assert [type(result) is errors.RateLimitError for result in results] == [False, False, False, True]


async def test_the_line_is_bounded_keeps_its_order_and_lets_urgent_requests_by(forebay_simulator):
    forebay_simulator.set(fault="hang")
    async with Client(forebay_simulator.url, limits={"max_connections": 1, "max_waiting": 3}) as client:
        await client.models()
        calls = [asyncio.create_task(client.chat(prompt)) for prompt in "abcd"]
        await until(forebay_simulator, lambda: forebay_simulator.in_flight)
        with pytest.raises(errors.WaitQueueFull) as raised:
            await client.chat("refused")
        calls.pop(2).cancel()
        async with client.batcher() as batcher:
            batcher.submit("urgent", urgent=True)
            await asyncio.sleep(0)
            forebay_simulator.set(fault="none")
        await asyncio.gather(*calls)

    assert raised.value.retryable
    assert [request.prompt for request in forebay_simulator.requests] == ["a", "urgent", "b", "d"]
    assert forebay_simulator.peak_in_flight == 1


@pytest.mark.parametrize(
    ("limits", "kind"),
    [({"max_waiting": 0}, errors.ConcurrencyExceeded), ({"wait_seconds": 0.3}, errors.ConnectionPoolExhausted)],
)
async def test_a_full_server_turns_its_own_requests_away_and_no_others(simulators, limits, kind):
    (full,), (free,) = simulators(1, fault="hang"), simulators(1, model="other")
    async with Client([full.url, free.url], model="simulator", limits={"max_connections": 1} | limits) as client:
        first = asyncio.create_task(client.chat("x"))
        await until(full, lambda: full.in_flight)
        refused, answered = await client.many(["x", {"model": "other", "messages": [{}]}])
        first.cancel()
        full.set(fault="none")
        await asyncio.wait([first])

        assert (type(refused), answered.model, (await client.chat("x")).model) == (kind, "other", "simulator")


@pytest.mark.parametrize(("seconds", "is_reused"), [(2, True), (0, False)])
async def test_connections_are_kept_alive_as_set(forebay_simulator, seconds, is_reused):
    def ports():
        port = int(forebay_simulator.url.rpartition(":")[2])
        return {one.laddr.port for one in psutil.Process().net_connections() if one.raddr and one.raddr.port == port}

    async with Client(forebay_simulator.url, http={"keepalive_seconds": seconds}) as client:
        await client.chat("x")
        before = ports()
        for _ in range(6):
            await client.stream("x").reply()
        assert bool(ports() and ports() <= before) == is_reused


@pytest.fixture
def certificate(tmp_path):
    program("openssl")
    path = tmp_path / "own.pem"
    making = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *making.split(), "-keyout", path, "-out", path], check=True, capture_output=True)
    return path


async def test_tls_is_checked_against_a_private_authority_and_can_show_a_certificate(certificate):
    async def ask(**http):
        async with Client(server.url, http=http, **ONCE) as client:
            return (await client.chat("x")).text

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(certificate)
    async with raw_server(FINE, tls=tls) as server:
        with pytest.raises(errors.TlsError, match=r"self.signed"):
            await ask()
        assert await ask(ca_file=certificate) == await ask(verify=False) == "fine"

        tls.verify_mode = ssl.CERT_REQUIRED
        with pytest.raises(errors.ServerUnreachable):
            await ask(ca_file=certificate)
        assert await ask(ca_file=certificate, cert_file=certificate) == "fine"


async def test_https_to_a_plain_server_is_a_tls_error(forebay_simulator):
    async with Client(forebay_simulator.url.replace("http", "https")) as client:
        with pytest.raises(errors.TlsError):
            await client.chat("x")


async def test_a_name_with_no_address_is_told_apart(monkeypatch):
    def no_such_name(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    async with Client("http://gpu.invalid:8000", **ONCE) as client:
        with pytest.raises(errors.DnsResolutionFailed):
            await client.chat("x")


async def test_a_handshake_that_never_ends_is_a_connection_timeout():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"https://127.0.0.1:{deaf.getsockname()[1]}"
        async with Client(url, http={"connect_seconds": 0.2}, **ONCE) as client:
            with pytest.raises(errors.ConnectionTimeout, match=r"http\.connect_seconds, 0\.2 s"):
                await client.chat("x")


async def test_those_in_line_go_to_a_server_that_is_added(simulators):
    (stuck,), (added,) = simulators(1, fault="hang"), simulators(1)
    async with Client(stuck.url, limits={"max_connections": 1}) as client:
        await client.models()
        first, *waiting = (asyncio.create_task(client.chat("x")) for _ in range(4))
        await until(stuck, lambda: stuck.in_flight)
        await client.add_server(added.url)
        await asyncio.gather(*waiting)
        assert (first.done(), len(added.requests)) == (False, 3)
        stuck.set(fault="none")
        await first


async def test_a_request_that_moves_on_from_a_failure_is_not_refused_by_a_full_line(simulators):
    dies, lives = simulators(2, fault="hang")
    async with Client([dies.url, lives.url], limits={"max_connections": 1, "max_waiting": 0}, **ONCE) as client:
        calls = asyncio.create_task(client.many(["a", "b"]))
        for server in (dies, lives):
            await until(server, lambda server=server: server.in_flight)
        dies.set(fault="closed")
        while not (client._servers.gate.is_contended or calls.done()):
            await client.health(lives.url)
        lives.set(fault="none")
        assert [result.text.split()[1] for result in await calls] == ["a", "b"]


async def test_a_call_inside_a_streams_loop_gets_the_only_connection(forebay_simulator):
    forebay_simulator.set(output_tokens=3000)
    async with Client(forebay_simulator.url, limits={"max_connections": 1}) as client:
        stream = client.stream("x")
        await anext(stream)
        assert (await client.chat("inside")).text
        assert len([chunk async for chunk in stream]) == 3000


async def test_closing_the_client_ends_every_call_with_an_error_of_its_own(forebay_simulator):
    forebay_simulator.set(fault="hang")
    async with Client(forebay_simulator.url, limits={"max_connections": 2}) as client:
        calls = [client.chat("x"), client.stream("x").reply(), client.chat("x"), client.batcher().submit("x")]
        ended = asyncio.gather(*calls, return_exceptions=True)
        await until(forebay_simulator, lambda: forebay_simulator.in_flight == 2)
    assert {type(error) for error in await ended} == {errors.ConfigurationError}
