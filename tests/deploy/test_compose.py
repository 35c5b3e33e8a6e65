import json
import re
import subprocess

import pytest
import yaml

from forebay.settings import load_settings
from inference_server.command import MIDDLEWARE, plan
from tests.support.processes import ROOT, run
from tests.support.programs import program


def compose(*profiles, **variables):
    command = [program("docker-compose"), *(f"--profile={profile}" for profile in profiles), "config", "--format=json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=variables))["services"]


def test_the_default_stack():
    services = compose(MODEL="org/model", GPUS="4", VLLM_FLAGS="-tp 4")

    assert set(services) == {"redis", "vllm", "worker", "flower"}
    redis, vllm, worker = services["redis"], services["vllm"], services["worker"]
    assert "--appendonly yes --appendfsync always" in " ".join(redis["command"])
    assert [service["volumes"][0]["type"] for service in (redis, vllm)] == ["volume", "volume"]
    (gpus,) = vllm["deploy"]["resources"]["reservations"]["devices"]
    assert (gpus["capabilities"], gpus["count"], plan(vllm["command"], {}).gpus) == (["gpu"], 4, 4)
    assert worker["depends_on"]["vllm"]["condition"] == "service_healthy"
    # Either would stop `--scale`.
    assert not {"ports", "container_name"} & set(worker)


def test_the_cpu_server_has_the_launchers_defaults_and_no_cap_idles_a_second_engine():
    services = compose("cpu", VLLM_FLAGS="-dp 2")
    server = services["vllm-cpu"]

    launch = plan(server["command"], {})

    assert launch.arguments == [*server["command"], f"--middleware={MIDDLEWARE}"]
    assert launch.variables.items() <= server["environment"].items()
    assert "FOREBAY_ADMISSION__MAX_REQUESTS" not in services["worker"]["environment"]


def test_what_composes_own_check_misses(monkeypatch):
    services = compose("cpu", "monitoring", "gateway")

    assert {"vllm-cpu", "worker-cpu", "prometheus", "grafana", "jaeger", "collector"} < set(services)
    for name, service in services.items():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert name == "vllm" or "deploy" not in service
        assert (
            (ROOT / service["build"]["dockerfile"]).exists()
            if "build" in service
            else re.search(r":v?\d", service["image"])
        )
        assert all(
            (ROOT / volume["source"]).exists() for volume in service.get("volumes", ()) if volume["type"] == "bind"
        )
        for other, need in service.get("depends_on", {}).items():
            assert need["condition"] != "service_healthy" or "healthcheck" in services[other]
    for name, value in services["worker"]["environment"].items():
        monkeypatch.setenv(name, value)
    assert [server.url for server in load_settings().servers] == ["dns+http://vllm:8000"]


@pytest.mark.parametrize("endpoint", ["", "http://collector:4318"])
def test_one_variable_turns_tracing_on_everywhere(endpoint):
    services = compose("cpu", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)

    assert {services[name]["environment"]["OTEL_EXPORTER_OTLP_ENDPOINT"] for name in ("worker", "vllm")} == {endpoint}
    assert (f"--otlp-traces-endpoint={endpoint}/v1/traces" in services["vllm-cpu"]["command"]) == bool(endpoint)


def test_the_collectors_pipeline_names_only_parts_that_it_defines():
    config = yaml.safe_load((ROOT / "deploy/collector.yml").read_text())

    for kind, names in config["service"]["pipelines"]["traces"].items():
        assert set(names) == set(config[kind])


def test_prometheus_accepts_its_configuration_and_every_alert_has_a_passing_test():
    folder = ROOT / "deploy" / "prometheus"

    for check in ("check config prometheus.yml", "test rules alerts_test.yml fleet-alerts_test.yml"):
        status, output = run([program("promtool"), *check.split()], cwd=folder)
        assert status == 0, output
    for name in ("alerts", "fleet-alerts"):
        alerts = re.findall(r"alert: (\w+)", (folder / f"{name}.yml").read_text())
        assert set(alerts) == set(re.findall(r"- alertname: (\w+)", (folder / f"{name}_test.yml").read_text()))


def test_the_worker_image_pins_every_dependency_and_has_no_model_code():
    requirements = (ROOT / "requirements/worker.txt").read_text().replace("\\\n", "").splitlines()

    assert all(re.match(r"[\w.-]+==\S+ .*--hash=sha256:", line) for line in requirements)
    assert not [line for line in requirements if re.match("torch|nvidia|cuda|triton|transformers|vllm|numpy", line)]
