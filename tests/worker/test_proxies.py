"""Outages as a router or proxy in front of the server shows them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from forebay.tasks import chat
from tests.support.processes import eventually
from tests.worker.test_outages import OPENED

MODELS = (200, {"data": [{"id": "m"}]})
ANSWER = (200, {"choices": [{"message": {"content": "fine"}}]})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(*self.server.replies.get(self.path, (405, {})))

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._send(*self.server.replies["POST"])

    def log_message(self, *args):
        pass

    def _send(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def recover(self):
        self.replies = {"/v1/models": MODELS, "POST": ANSWER}


@pytest.fixture
def proxy():
    with Proxy(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.recover()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    "outage",
    [
        {"/v1/models": (200, {"data": []}), "POST": (503, {"error": "no replicas"})},
        {"/v1/models": (200, {"data": []}), "POST": (404, {"error": "no such model"})},
        {"/v1/models": (401, {}), "POST": (401, {})},
        {"/v1/models": MODELS, "POST": (200, {"error": {"message": "upstream is down"}})},
    ],
    ids=["empty-503", "empty-404", "key", "200"],
)
def test_no_job_fails(cell, proxy, outage):
    worker = cell.start_worker(servers=proxy.url, retry__waits=",", breaker__reset_seconds=0.1)
    chat.delay("before").get(timeout=10)

    proxy.replies = outage
    jobs = [chat.delay("during") for _ in range(20)]
    worker.wait_for(OPENED)
    eventually(lambda: not any(key.endswith(":leases") for key in cell.leftovers()))
    proxy.recover()

    assert all(job.get(timeout=20) for job in jobs)


def test_a_rate_limited_look_at_a_route_does_not_hide_it(cell, proxy):
    proxy.replies["/v1/chat/completions"] = (429, {})
    cell.start_worker(servers=proxy.url)

    assert chat.delay("x").get(timeout=10)
