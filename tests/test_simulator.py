import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from forebay.simulator.threaded import Simulator
from tests.support.processes import FOREBAY, Process, eventually, run
from tests.support.recorded import recorded, recorded_text

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture
def http(forebay_simulator):
    with httpx.Client(base_url=forebay_simulator.url, trust_env=False, timeout=20) as client:
        yield client


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items() if key != "permission"}
    return [shape(value[0])] if isinstance(value, list) else type(value)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("chat_ok", {}),
        ("completion_ok", {}),
        ("embeddings_ok", {"model": "sentence-transformers/all-MiniLM-L6-v2"}),
        ("get_v1_models", {}),
        ("get_version", {}),
        ("get_load", {}),
        ("get_health_live", {}),
        ("err_unknown_model", {}),
        ("err_bad_temperature", {}),
        ("err_bad_type", {}),
        ("err_missing_messages", {}),
        ("err_empty_messages", {}),
        ("err_max_tokens_too_big", {"max_model_len": 2048}),
        ("err_embeddings_on_chat_model", {"kind": "generate"}),
        ("err_chat_on_embedding_model", {"kind": "embed"}),
        ("err_wrong_key", {"api_key": "k"}),
        ("err_overloaded_503", {"model": "HuggingFaceTB/SmolLM2-360M-Instruct", "fault": "overloaded"}),
        ("err_engine_dead", {"model": "HuggingFaceTB/SmolLM2-360M-Instruct", "fault": "dead"}),
    ],
)
def test_it_answers_in_the_shapes_that_vllm_does(forebay_simulator, http, name, options):
    real = recorded(name)
    forebay_simulator.set(**{"model": "HuggingFaceTB/SmolLM2-135M-Instruct"} | options)
    path, body = real["request"]["path"], real["request"]["body"]

    reply = http.get(path) if body is None else http.post(path, json=body)

    expected = json.loads(real["body"])
    assert (reply.status_code, shape(reply.json())) == (real["status"], shape(expected))
    if isinstance(expected.get("error"), dict):
        assert reply.json()["error"] | {"message": ""} == expected["error"] | {"message": ""}


def test_every_series_that_it_exports_is_one_of_vllms(http):
    def names(text):
        return set(re.findall(r"^vllm:\w+", text, re.MULTILINE))

    exported = names(http.get("/metrics").text)

    assert "vllm:num_requests_waiting" in exported
    assert exported <= names(recorded_text("metrics_stock.txt"))


def test_requests_past_its_slots_queue(forebay_simulator, http):
    forebay_simulator.set(slots=2, token_seconds=0.1, output_tokens=10)

    def metric(name):
        return float(re.search(rf"^vllm:{name}{{.*}} (.*)$", http.get("/metrics").text, re.MULTILINE)[1])

    with ThreadPoolExecutor() as threads:
        replies = [threads.submit(http.post, CHAT, json=HELLO) for _ in range(3)]
        forebay_simulator.wait_until(lambda: len(forebay_simulator.requests) == 3)
        assert (metric("num_requests_running"), metric("num_requests_waiting")) == (2, 1)

    assert max(reply.result().elapsed.total_seconds() for reply in replies) > 1.5
    assert metric("generation_tokens_total") == 30


def test_it_streams(http):
    body = HELLO | {"stream": True, "max_tokens": 2, "stream_options": {"include_usage": True}}

    *events, done = [line.removeprefix("data: ") for line in http.post(CHAT, json=body).text.split("\n\n") if line]

    *chunks, usage = map(json.loads, events)
    assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == ["", "[simulated]", " hello"]
    assert (chunks[-1]["choices"][0]["finish_reason"], usage["choices"], done) == ("length", [], "[DONE]")


def test_the_command_serves_on_loopback_and_its_faults_switch_while_it_runs():
    with Process([*FOREBAY, "simulate", "--port", 0]) as process:
        url = process.wait_for(r"no real model, at (http://127\.0\.0\.1:(\d+))")
        with httpx.Client(base_url=url[1], trust_env=False) as http:

            def status():
                try:
                    return http.post(CHAT, json=HELLO).status_code
                except httpx.TransportError:
                    return "closed"

            http.post("/simulator", json={"fault": "error"})
            assert (status(), http.get("/health").status_code) == (500, 200)
            assert http.post("/simulator", json={"fault": "melted"}).status_code == 400
            http.post("/simulator", json={"fault": "none"})
            http.post("/simulator", json={"fault": "closed", "seconds": 1})
            eventually(lambda: status() == "closed")
            eventually(lambda: status() == 200)

        assert run([*FOREBAY, "simulate", "--port", url[2]])[0] == 2
        process.popen.terminate()
        assert process.wait() == 0


def test_the_command_starts_from_a_profile_and_a_flag_wins_over_it():
    with Process([*FOREBAY, "simulate", "--port", 0, "--profile", "cpu", "--slots", 3]) as process:
        url = process.wait_for(r"no real model, at (\S+:\d+)")[1]
        options = httpx.get(f"{url}/simulator", trust_env=False).json()

    assert (options["slots"], options["memory_tokens"], options["step_seconds"]) == (3, 4480, 0.0652)
    assert run([*FOREBAY, "simulate", "--profile", "gpu"]) == (
        2,
        "Bad flag --profile: it is one of quick, cpu, gpu-like\n",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a port that is kept does not refuse connections")
def test_a_closed_port_refuses_connections_and_is_kept_until_the_simulator_stops():
    with Simulator(fault="closed") as simulator:
        address = ("127.0.0.1", httpx.URL(simulator.url).port)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(address)
    with socket.socket() as other:
        other.bind(address)
