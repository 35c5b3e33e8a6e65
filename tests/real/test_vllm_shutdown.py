"""These end the shared servers, so this file's name sorts last."""

from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.real.conftest import needs_vllm
from tests.real.test_vllm_container import client_of
from tests.support.processes import eventually
from tests.support.telemetry import Scrape, status_of

pytestmark = needs_vllm


def test_sigterm_lets_a_request_in_flight_finish(chat_vllm):
    body = {"prompt": "Once", "max_tokens": 80, "ignore_eos": True}
    with client_of(chat_vllm) as client, ThreadPoolExecutor() as threads:
        reply = threads.submit(client.post, "/v1/completions", json=body)
        eventually(lambda: Scrape(chat_vllm.url)("vllm:num_requests_running") == 1)

        chat_vllm.process.popen.terminate()

        assert not reply.done()
        assert reply.result().json()["usage"]["completion_tokens"] == 80
    assert chat_vllm.process.wait() == 0


def test_health_is_never_200_once_the_engine_is_dead(embedding_vllm):
    family = psutil.Process(embedding_vllm.process.pid).children(recursive=True)
    engines = [process for process in family if "VLLM::" in process.name() or "VLLM::" in " ".join(process.cmdline())]
    assert engines
    for engine in engines:
        engine.kill()
    embedding_vllm.process.wait_for("(?i)engine.*(died|dead|exited)")

    statuses = set()
    eventually(lambda: statuses.add(status_of(f"{embedding_vllm.url}/health")) or None in statuses)

    assert statuses <= {503, None}
