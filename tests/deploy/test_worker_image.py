"""The worker image, built and run by buildah, which needs no Docker engine.

WORKER_BASE_IMAGE names a base in buildah's store. Where no registry can be reached, a Debian from mmdebstrap with
python3-venv stands in.
"""

import json
import os
import subprocess

import psutil
import pytest

from tests.support.ports import free_port
from tests.support.processes import ROOT, Process, eventually, run, variables
from tests.support.programs import program
from tests.support.telemetry import status_of

BASE = os.environ.get("WORKER_BASE_IMAGE")
TAG = "forebay-worker-test"

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900), pytest.mark.skipif(not BASE, reason="set WORKER_BASE_IMAGE")]


def buildah(*arguments):
    return subprocess.check_output([program("buildah"), *arguments], cwd=ROOT, text=True).strip()


@pytest.fixture
def container():
    buildah("build", "--format=docker", f"--build-arg=BASE_IMAGE={BASE}", "-f", "Dockerfile.worker", "-t", TAG, ".")
    name = buildah("from", TAG)
    yield name
    buildah("rm", name)
    buildah("rmi", TAG)


def test_the_image_runs_a_job_without_root_or_torch_and_its_health_check_can_fail(container, cell):
    config = json.loads(buildah("inspect", "--type=image", TAG))["Docker"]["config"]
    port, flower_port = free_port(), free_port()
    settings = variables(
        redis_url=cell.redis.url, servers=cell.simulator.url, metrics_host="127.0.0.1", metrics_port=port
    )
    inside = [
        "buildah",
        "run",
        "--network=host",
        *(f"--env={name}={value}" for name, value in settings.items()),
        container,
        "--",
    ]

    def is_healthy():
        return (
            subprocess.run([*inside, *config["Healthcheck"]["Test"][1:]], capture_output=True, check=False).returncode
            == 0
        )

    assert run([*inside, "id", "-u"]) == (0, "10001\n")
    assert "torch" not in run([*inside, "pip", "list"])[1]
    assert not is_healthy()
    flower = ["celery", "-A", "workers.flower", "flower", "--address=127.0.0.1", f"--port={flower_port}"]
    with Process([*inside, *config["Cmd"]]) as worker, Process([*inside, *flower]) as viewer:
        try:
            assert "Summarize" in cell.task("tasks.reviews.summarize", "x").delay().get(timeout=60)
            assert is_healthy()
            eventually(lambda: status_of(f"http://127.0.0.1:{flower_port}/healthcheck") == 200)
        finally:
            started = [psutil.Process(process.pid).children(recursive=True)[-1] for process in (worker, viewer)]
            mib = started[0].memory_info().rss / 2**20
            for process in started:
                process.terminate()
        print(f"The worker in the image: {mib:.0f} MiB resident")
        assert (worker.wait(), mib < 250) == (0, True)
