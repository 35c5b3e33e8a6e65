"""No caller can fill the gateway's memory or store, and no request ends without a word."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from tests.support.gateway import CHAT, ask, refusal
from tests.support.processes import eventually

MIB = 2**20
FORM = b'--b\r\ncontent-disposition: form-data; name="file"; filename="a"\r\n\r\n'


@pytest.fixture
def begin():
    """Sends a request's head and the start of its body, and returns the socket."""
    with ExitStack() as stack:

        def begin(caller, path, length, start=b"", kind="application/json"):
            address = urlsplit(str(caller.http.base_url))
            connection = stack.enter_context(socket.create_connection((address.hostname, address.port), timeout=20))
            size = "transfer-encoding: chunked" if length is None else f"content-length: {length}"
            head = f"POST {path} HTTP/1.1\r\nhost: {address.netloc}\r\nauthorization: Bearer {caller.key}\r\n"
            body = b"%x\r\n%b\r\n" % (len(start), start) if length is None else start
            connection.sendall(f"{head}content-type: {kind}\r\n{size}\r\n\r\n".encode() + body)
            return connection

        yield begin


def status_at_close(connection):
    with connection.makefile("rb") as reply:
        return int(reply.read().split()[1])


@pytest.mark.slow
def test_stalled_bodies_are_held_to_the_tenants_share_and_cut_off(gateways, begin):
    gateway = gateways(gateway__wait_seconds=1, gateway__stall_seconds=4)
    stalling, other = gateway.tenant(), gateway.tenant()

    connections = [begin(stalling, CHAT, 30 * MIB, b"{") for _ in range(40)]

    assert other.chat("a", user="x" * MIB).status_code == 200
    assert stalling.chat("small").status_code == 200
    assert sorted(map(status_at_close, connections)) == [408] * 4 + [429] * 36
    assert stalling.chat("a", user="x" * 20 * MIB).status_code == 200


def test_a_body_of_no_stated_length_holds_only_its_size_once_it_is_read(cell, gateways):
    cell.simulator.set(fault="hang")
    caller, body = gateways(gateway__wait_seconds=2).caller(), json.dumps(ask("a", user="x" * 100_000)).encode()

    with ThreadPoolExecutor(10) as pool:
        replies = [pool.submit(caller.http.post, CHAT, content=iter([body])) for _ in range(10)]
        cell.simulator.wait_until(lambda: cell.simulator.in_flight == 10, timeout=4)
        cell.simulator.set(fault="none")

    assert [reply.result().status_code for reply in replies] == [200] * 10


def test_a_body_that_only_trickles_is_cut_off(gateways, begin):
    connection = begin(gateways(gateway__stall_seconds=1).tenant(), CHAT, 60_000)
    connection.settimeout(0.1)

    def is_answered():
        try:
            return connection.recv(12, socket.MSG_PEEK)
        except TimeoutError:
            connection.sendall(b" ")

    assert eventually(is_answered, timeout=10) == b"HTTP/1.1 408"


@pytest.mark.slow
@pytest.mark.parametrize("declares", [True, False])
def test_uploads_under_way_count_against_the_quota_on_every_replica(gateways, begin, tmp_path, declares):
    first, second = gateways(gateway__stall_seconds=5), gateways()
    tenant = first.tenant(max_stored_bytes=3 * MIB)
    start = FORM + b"x" * (2 * MIB + 600_000)
    stalled = begin(tenant, "/v1/files", 3 * MIB if declares else None, start, "multipart/form-data; boundary=b")
    eventually(lambda: sum(path.stat().st_size for path in (tmp_path / "files").rglob("*") if path.is_file()) > 2 * MIB)

    def upload():
        return second.caller(tenant.key).http.post(
            "/v1/files", data={"purpose": "batch"}, files={"file": b"x" * 2 * MIB}
        )

    assert refusal(upload()) == (413, "storage_limit_exceeded")
    assert status_at_close(stalled) == 408
    assert upload().status_code == 200


def test_requests_that_outlast_the_drain_are_told_so(cell, gateways):
    cell.simulator.set(token_seconds=0.02, output_tokens=30_000)
    gateway = gateways(drain_seconds=1)
    caller = gateway.caller()

    with ThreadPoolExecutor() as pool, caller.http.stream("POST", CHAT, json=ask("a", stream=True)) as reply:
        whole = pool.submit(caller.chat, "b")
        job_id = caller.submit().json()["id"]
        poll = pool.submit(caller.http.get, f"/v1/jobs/{job_id}?wait=60")
        eventually(lambda: cell.redis.client.pubsub_channels(f"celery-task-meta-{job_id}"))
        cell.simulator.wait_until(lambda: cell.simulator.in_flight == 2)
        gateway.process.signal(signal.SIGTERM)
        *_, last = filter(None, reply.iter_lines())

    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "shutting_down"
    assert refusal(whole.result()) == refusal(poll.result()) == (503, "shutting_down")
    cell.app.control.purge()
    assert gateway.process.wait() == 0
    assert "Traceback" not in gateway.process.output


def test_the_first_request_for_a_model_that_its_server_has_dropped_is_told_to_come_back(cell, gateways):
    caller = gateways(models__old__target="simulator").caller()
    assert caller.chat(model="old").status_code == 200

    cell.simulator.set(model="new")

    assert refusal(caller.chat(model="old")) == (503, "no_server")
    assert refusal(caller.chat(model="never")) == (404, "model_not_found")


def test_a_live_request_has_a_lone_server_probed_early(cell, gateways):
    caller = gateways().caller()
    cell.simulator.set(fault="error")
    eventually(lambda: refusal(caller.chat()) == (503, "no_server"))

    cell.simulator.set(fault="none")

    eventually(lambda: caller.chat().status_code == 200, timeout=15, every=0.2)
