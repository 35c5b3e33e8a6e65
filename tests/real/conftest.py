"""Real vLLM on the CPU, started with the flags that the GPU container's launcher would add."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from inference_server.command import plan
from tests.support.ports import free_port
from tests.support.processes import ROOT, SHARED, Process, eventually, run
from tests.support.programs import skip_without
from tests.support.stand_ins import stand_in_gpus
from tests.support.telemetry import OtlpReceiver, status_of

LAUNCHER = SHARED / "bin" / "vllm-cpu"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
_MODELS = {"chat": CHAT_MODEL, "embed": EMBEDDING_MODEL, "vision": "HuggingFaceTB/SmolVLM-256M-Instruct"}
_MODELS |= {"rerank": RERANKER, "whisper": WHISPER}
_UNKNOWN_TO_THE_LAUNCHER = {
    "rerank": ("--gpu-memory-utilization", "0.1"),
    "whisper": ("--kv-cache-memory-bytes", "500M"),
}
_FOR_AUDIO = ("soundfile==0.14.0", "soxr==1.2.0", "av==18.1.1")
KEY = "test-key"
_FOR_THE_CLIENT = ("--enable-lora", "--middleware", "tests.support.out_of_memory.Starve")

needs_vllm = [
    pytest.mark.heavy,
    pytest.mark.xdist_group("vllm"),
    pytest.mark.timeout(900),
    skip_without(LAUNCHER, "the launcher of vLLM's CPU build in ../shared"),
]


@contextmanager
def vllm(kind, folder, *flags, port=None):
    with Process(["bash", LAUNCHER, "python", "-m", "tests.real.fetch_model", _MODELS[kind]]) as fetch:
        fetch.wait(800)
    # With the hub away, vLLM can still start from a full cache.
    print(fetch.output)
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    gpu_state, variables = stand_in_gpus(folder)
    with OtlpReceiver() as receiver:
        launch = plan([_MODELS[kind], *flags], receiver.variables())
        variables |= receiver.variables() | launch.variables | {"PYTHONPATH": f"{ROOT}:{folder}", "VLLM_API_KEY": KEY}
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        command = [kind, port]
        if kind in _UNKNOWN_TO_THE_LAUNCHER:
            command = ["python", "-m", "vllm.entrypoints.cli.main", "serve", _MODELS[kind], "--port", port]
            command += ["--dtype", "float32", "--enforce-eager", *_UNKNOWN_TO_THE_LAUNCHER[kind]]
        if kind == "whisper":
            # vLLM's extra for audio, which the launcher leaves out.
            install = ["-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, *_FOR_AUDIO]
            assert run([sys.executable, *install], timeout=300)[0] == 0
        with Process(["bash", LAUNCHER, *command, *launch.arguments[1:]], env=variables) as process:
            # /health is asked all through the start, and it is the first 200 that lets the tests begin.
            eventually(lambda: status_of(f"{url}/health") == 200 or process.popen.poll() is not None, 800, every=0.2)
            process.wait_for("Application startup complete", timeout=2)
            yield SimpleNamespace(url=url, process=process, receiver=receiver, gpu_state=gpu_state)


@pytest.fixture(scope="session")
def chat_vllm(tmp_path_factory):
    # One request at a time, so that a canary can be made to queue.
    with vllm("chat", tmp_path_factory.mktemp("chat"), "--max-num-seqs", "1", *_FOR_THE_CLIENT) as server:
        yield server


@pytest.fixture(scope="session")
def embedding_vllm(tmp_path_factory):
    # On the CPU this flag is the share of all memory that it reserves.
    with vllm("embed", tmp_path_factory.mktemp("embed"), "--gpu-memory-utilization", "0.2") as server:
        yield server


@pytest.fixture(scope="session")
def reranker_server(tmp_path_factory):
    with vllm("rerank", tmp_path_factory.mktemp("rerank")) as server:
        yield server.url


@pytest.fixture(scope="session")
def whisper_server(tmp_path_factory):
    with vllm("whisper", tmp_path_factory.mktemp("whisper")) as server:
        yield server.url


@pytest.fixture
def chat_server(chat_vllm):
    return chat_vllm.url


@pytest.fixture
def embedding_server(embedding_vllm):
    return embedding_vllm.url
