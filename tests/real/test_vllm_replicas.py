"""Two real servers, of which one hangs or sleeps, and answers that outlast the timeout."""

import json
import signal

import httpx
import psutil
import pytest

from forebay import BlockingClient
from forebay.protocol.server_metrics import parse_metrics
from forebay.tasks import chat
from tests.real.conftest import KEY, needs_vllm, vllm
from tests.support.processes import FOREBAY, Process, eventually, variables

pytestmark = needs_vllm


@pytest.fixture(scope="module")
def replicas(chat_vllm, tmp_path_factory):
    """The first can be put to sleep."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        with vllm("chat", tmp_path_factory.mktemp("replica")) as server:
            yield [server, chat_vllm]


def metrics_of(server):
    return parse_metrics(httpx.get(f"{server.url}/metrics", trust_env=False).content)


def engine_of(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return next(child for child in children if "EngineCore" in " ".join(child.cmdline()))


def test_a_run_ends_with_no_failed_row_while_one_engine_is_stopped(replicas, tmp_path):
    stopped = replicas[0]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": f"Count to {n}."}) + "\n" for n in range(40)))
    servers = [flag for server in replicas for flag in ("--server", server.url)]
    command = [*FOREBAY, "run", "in.jsonl", "-o", "out.jsonl", "--max-tokens", 8, *servers]
    with Process(command, cwd=tmp_path, env=variables(server_api_key=KEY)) as run:
        eventually(lambda: metrics_of(stopped).running, 120, every=0.1)
        engine_of(stopped).send_signal(signal.SIGSTOP)
        try:
            assert run.wait(240) == 0, run.output
            assert httpx.get(f"{stopped.url}/health", trust_env=False).status_code == 200
        finally:
            engine_of(stopped).send_signal(signal.SIGCONT)
        print(run.output)

    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["error"] for row in rows] == [None] * 40
    assert f"{stopped.url} shows no progress" in run.output


def test_an_answer_that_takes_three_timeouts_is_generated_once(replicas, cell):
    eventually(lambda: not any(metrics_of(server).running for server in replicas), 120, every=0.5)
    cell.start_worker(
        servers=",".join(server.url for server in replicas), server_api_key=KEY, request_timeout_seconds=3
    )
    before = sum(metrics_of(server).generated_tokens for server in replicas)
    job = chat.delay("Tell a long story.", max_tokens=300, ignore_eos=True)
    with pytest.raises(TimeoutError):
        job.get(timeout=9)

    assert job.get(timeout=200)["usage"]["completion_tokens"] == 300
    # A canary adds one.
    assert 300 <= sum(metrics_of(server).generated_tokens for server in replicas) - before < 305


def test_a_sleeping_server_is_not_ready(replicas):
    sleeper = replicas[0]
    httpx.post(f"{sleeper.url}/sleep?level=0", trust_env=False, timeout=60).raise_for_status()
    try:
        with BlockingClient([server.url for server in replicas], server_api_key=KEY) as client:
            health = client.health().servers
            assert [each.ready for each in health.values()] == [False, True]
            assert all(client.chat("Hi", max_tokens=1).choices for _ in range(4))
    finally:
        httpx.post(f"{sleeper.url}/wake_up", trust_env=False, timeout=60).raise_for_status()
