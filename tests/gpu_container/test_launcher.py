import json
import os
import sys

import pytest

from inference_server.command import MIDDLEWARE, UsageError, plan
from tests.support.processes import run
from tests.support.stand_ins import TORCH

VLLM = f"""#!{sys.executable}
import json, os, sys
print(json.dumps([sys.argv[1:], os.environ["INFERENCE_SERVER_GPUS"], os.getppid()]))
"""


@pytest.fixture
def launch(tmp_path):
    """With stand-ins for torch and for the vllm program, which prints how it was started."""
    (tmp_path / "torch.py").write_text(TORCH)
    (tmp_path / "vllm").write_text(VLLM)
    (tmp_path / "vllm").chmod(0o755)

    def launch(gpus, *arguments, **variables):
        variables |= {"PYTHONPATH": str(tmp_path), "PATH": str(tmp_path), "STAND_IN_GPUS": str(gpus)}
        return run([sys.executable, "-m", "inference_server", *arguments], env=variables)

    return launch


def test_without_a_gpu_it_refuses_and_says_why(launch):
    status, output = launch(0, "model", CUDA_VISIBLE_DEVICES="")

    assert status == 1
    assert "GPU not available, refusing to start" in output
    assert "CUDA_VISIBLE_DEVICES is ''" in output
    assert "--gpus all" in output
    assert "serve" not in output


def test_with_nothing_installed_it_still_refuses_plainly():
    status, output = run([sys.executable, "-S", "-m", "inference_server", "model"])

    assert status == 1
    assert "GPU not available, refusing to start: PyTorch cannot be imported" in output


def test_with_too_few_gpus_it_refuses(launch):
    status, output = launch(2, "model", "--tensor-parallel-size", "4")

    assert status == 1
    assert "need 4 GPUs here, and this container sees 2" in output


def test_with_gpus_it_logs_them_and_becomes_vllm(launch):
    status, output = launch(4, "qwen", "-tp", "2")

    *log, started = output.splitlines()
    arguments, watched, parent = json.loads(started)
    assert (status, watched, parent) == (0, "id0,id1", os.getpid())
    assert [line.partition("INFO ")[2] for line in log] == [f"GPU {n}: Stand-in, 24.0 GiB" for n in range(2)]
    assert arguments[:4] == ["serve", "qwen", "-tp", "2"]
    assert {"--host=127.0.0.1", "--shutdown-timeout=60", f"--middleware={MIDDLEWARE}"} <= set(arguments)


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [
        ("", 1),
        ("--tensor_parallel_size=4", 4),
        ("--tensor-parallel 4 --data-parallel-size 2", 8),
        ("-tp 2 -pp 2 -dp 2", 8),
        ("-tp 2 -dp 8 --data-parallel-size-local 2", 4),
        ("-tp 8 -pp 2 --nnodes 2", 8),
        ("-tp 16 --distributed-executor-backend ray", 1),
    ],
)
def test_the_gpus_that_one_machine_needs(flags, gpus):
    assert plan(["model", *flags.split()], {}).gpus == gpus


def test_the_users_flags_and_config_file_win_over_its_defaults(tmp_path):
    (tmp_path / "vllm.yaml").write_text(
        "tensor-parallel-size: 4\nshutdown_timeout: 5\nenable-auto-tool-choice: false\n"
    )
    given = ["model", "--config", str(tmp_path / "vllm.yaml"), "--host", "::1", "--disable-log-stats"]
    given.append("--no-enable-prompt-tokens-details")

    launch = plan(given, {"INFERENCE_SERVER_HOST": "0.0.0.0"})

    assert (launch.arguments, launch.gpus) == ([*given, f"--middleware={MIDDLEWARE}"], 4)


@pytest.mark.parametrize(
    ("variables", "endpoint"),
    [
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://c:4318/"}, "http://c:4318/v1/traces"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://c:4317", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http://c:4317"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://c:4318", "OTEL_SDK_DISABLED": "true"}, None),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, None),
    ],
)
def test_the_standard_variables_turn_vllms_tracing_on(variables, endpoint):
    flags = dict(argument.split("=") for argument in plan(["model"], variables).arguments if "=" in argument)

    assert flags.get("--otlp-traces-endpoint") == endpoint


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name the model"),
        ("m -tp four", "whole number"),
        ("m --device cpu", "never"),
        ("m --config no", "Cannot read"),
    ],
)
def test_bad_usage_is_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        plan(arguments.split(), {})


@pytest.mark.parametrize(
    ("arguments", "parser"),
    [
        ("Qwen/Qwen2.5-1.5B-Instruct", "hermes"),
        ("Qwen/Qwen3-Coder-30B-A3B-Instruct", "qwen3_coder"),
        ("NousResearch/Hermes-3-Llama-3.1-8B", "hermes"),
        ("/mnt/models --served-model-name=meta-llama/Llama-3.3-70B-Instruct", "llama3_json"),
        ("org/unknown", "hermes"),
        ("org/unknown --tool-call-parser=xlam", "xlam"),
        ("mistralai/Mixtral-8x7B-v0.1", None),
        ("org/unknown --no-enable-auto-tool-choice", None),
    ],
)
def test_tool_calls_are_read_in_the_models_format(arguments, parser):
    flags = plan(arguments.split(), {}).arguments

    assert [flag for flag in flags if flag.startswith("--tool-call")] == [f"--tool-call-parser={parser}"] * bool(parser)
    assert ("--enable-auto-tool-choice" in flags) == bool(parser)


def test_the_check_runs_with_the_libraries_that_vllm_picks_for_an_older_driver(launch, tmp_path):
    (tmp_path / "vllm.py").write_text("import os; os.environ['LD_LIBRARY_PATH'] = '/compat'")
    # As the linker does, it goes by the environment with which the process was started.
    gpus = "int(b'LD_LIBRARY_PATH=/compat' in open('/proc/self/environ', 'rb').read())"
    (tmp_path / "torch.py").write_text(TORCH.replace('int(os.environ["STAND_IN_GPUS"])', gpus))

    assert "580 or later" in launch(0, "model")[1]
    assert launch(0, "model", VLLM_ENABLE_CUDA_COMPATIBILITY="1")[0] == 0


def test_an_idle_connection_outlasts_envoys_hour_unless_the_user_says_otherwise():
    name = "VLLM_HTTP_TIMEOUT_KEEP_ALIVE"

    assert int(plan(["qwen"], {}).variables[name]) > 3600
    assert plan(["qwen"], {name: "30"}).variables[name] == "30"
