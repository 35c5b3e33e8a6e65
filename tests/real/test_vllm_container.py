"""The middleware inside real vLLM. NVML is a stand-in."""

import json
import re
import sys

import httpx
import pytest
import yaml

from forebay.tasks import chat
from tests.real.conftest import CHAT_MODEL, KEY, LAUNCHER, needs_vllm
from tests.support.gateway import Gateway
from tests.support.ports import free_port
from tests.support.processes import ROOT, Process, eventually, run, variables
from tests.support.programs import program
from tests.support.telemetry import CALLER, Scrape, get, status_of

pytestmark = needs_vllm


def client_of(server):
    return httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False, timeout=60)


def test_with_real_torch_and_no_gpu_the_launcher_refuses():
    status, output = run(["bash", LAUNCHER, "python", "-m", "inference_server", CHAT_MODEL], timeout=800)

    assert status == 1
    assert "GPU not available, refusing to start" in output
    assert "is a build for the CPU alone" in output


def test_health_needs_no_key_and_follows_the_gpu(chat_vllm):
    def health(gpu_state):
        chat_vllm.gpu_state.write_text(gpu_state)
        reply = get(f"{chat_vllm.url}/health", timeout=5)
        return reply.status_code, reply.json()

    try:
        for state, reason in (("lost", "the GPU is lost"), ("wedged", "driver does not answer")):
            status, body = health(state)
            assert (status, body["status"]) == (503, "unhealthy")
            assert reason in body["reason"]
    finally:
        well = health("well")
    assert well == (
        200,
        {"status": "healthy", "model": CHAT_MODEL, "gpu_memory_used_gb": 18.5, "gpu_memory_total_gb": 32},
    )


def test_metrics_has_every_series_and_each_once(chat_vllm):
    before = Scrape(chat_vllm.url)("vllm:request_failure_total")
    with client_of(chat_vllm) as client:
        client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 3}).raise_for_status()
        assert client.post("/v1/completions", json={"prompt": "Hi", "temperature": -1}).status_code == 400

    scrape = Scrape(chat_vllm.url)

    assert scrape("vllm:request_failure_total") == before + 1
    assert scrape("vllm:gpu_memory_usage_bytes", model_name=CHAT_MODEL) == 18.5 * 2**30
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        assert scrape(f"vllm:{name}") is not None
    for name in ("request_success", "prompt_tokens", "generation_tokens"):
        assert scrape(f"vllm:{name}_total") > 0
    for name in ("time_to_first_token", "request_time_per_output_token", "inter_token_latency", "e2e_request_latency"):
        assert scrape(f"vllm:{name}_seconds_count") > 0
    families = re.findall(r"^# TYPE (\S+)", scrape.text, re.MULTILINE)
    assert len(families) == len(set(families))


def test_a_stream_arrives_while_it_is_still_being_made(chat_vllm):
    body = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with client_of(chat_vllm) as client, client.stream("POST", "/v1/completions", json=body) as reply:
        lines = reply.iter_lines()
        assert next(lines).startswith("data: {")
        eventually(lambda: Scrape(chat_vllm.url)("vllm:num_requests_running") == 1)
        lines.close()
    eventually(lambda: Scrape(chat_vllm.url)("vllm:num_requests_running") == 0)


def test_one_trace_holds_the_callers_the_workers_and_the_servers_spans(cell, chat_vllm):
    receiver = chat_vllm.receiver
    cell.start_worker(servers=chat_vllm.url, server_api_key=KEY, env=receiver.variables("worker"))
    script = 'with tracer.start_as_current_span("page"): chat.delay("s3cret", max_tokens=4).get(60)'

    assert (
        run(
            [sys.executable, "-c", CALLER + script], env=variables(redis_url=cell.redis.url) | receiver.variables("web")
        )[0]
        == 0
    )

    (page,) = receiver.wait_for("page")
    steps = receiver.ancestry(receiver.wait_for("llm_request", trace_id=page.trace_id)[0])
    print(page.trace_id, *((step.service, step.name) for step in steps), steps[3].attributes, sep="\n")
    assert [(step.service, step.name) for step in steps] == [
        ("web", "page"),
        ("web", "apply_async/forebay.chat"),
        ("worker", "run/forebay.chat"),
        ("worker", "worker.inference.chat_completion"),
        ("vllm", "POST /v1/chat/completions"),
        ("vllm", "llm_request"),
    ]
    times = steps[3].attributes
    assert times["forebay.times_are_estimated"] is False
    assert min(times[f"forebay.{part}_seconds"] for part in ("queue", "network", "server_queue", "inference")) > 0
    assert b"s3cret" not in receiver.raw
    assert "s3cret" not in chat_vllm.process.output


def test_every_series_that_the_dashboard_and_alerts_name_is_exported(cell, chat_vllm, tmp_path):
    worker_port, gateway_port, port = free_port(), free_port(), free_port()
    gateway = Gateway(cell, tmp_path / "files", gateway__metrics_port=gateway_port)
    cell.start_worker(servers=chat_vllm.url, server_api_key=KEY, metrics_port=worker_port)
    gateway.caller().sdk.files.list()
    targets = [f"127.0.0.1:{worker_port}", f"127.0.0.1:{gateway_port}", chat_vllm.url.removeprefix("http://")]
    config = {
        "scrape_configs": [{"job_name": "all", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}]
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    panels = json.loads((ROOT / "deploy/grafana/forebay.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for p in panels for target in p.get("targets", ())]
    (group,) = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
    scalers = (ROOT / "k8s/overlays/hpa/adapter-values.yaml").read_text()
    named = set(re.findall(r"\b(?:forebay_|vllm[_:]|circuit_|process_)\w+", str([queries, group["rules"], scalers])))
    flags = [f"--web.listen-address=127.0.0.1:{port}", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def has_answer(query):
        reply = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query}, trust_env=False)
        return any(series["value"][1] != "NaN" for series in reply.raise_for_status().json()["data"]["result"])

    def unanswered():
        chat.delay("Hi", max_tokens=3).get(timeout=60)
        return [query for query in (*named, *queries) if not has_answer(query)]

    with Process([program("prometheus"), *flags], cwd=tmp_path):
        eventually(lambda: status_of(f"http://127.0.0.1:{port}/-/ready") == 200)
        assert len(named) > 20
        try:
            eventually(lambda: not unanswered(), timeout=60)
        except AssertionError:
            pytest.fail(f"No data for {unanswered()}")
