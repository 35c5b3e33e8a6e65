"""The pipeline compiles with the real SDK, and the commands of its steps run."""

import re

import pytest
import yaml

from examples.make_documents import make
from tests.support.processes import WITH_PROGRAMS, Process, run

pytestmark = [pytest.mark.heavy, pytest.mark.xdist_group("installs"), pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("kubeflow") / "pipeline.yaml"
    status, said = run(["make", "pipeline", f"ARGS=--image mine:1 -o {path}"], timeout=300)
    assert status == 0, said
    return list(yaml.safe_load_all(path.read_text()))


def test_no_step_asks_for_a_gpu_and_the_commands_run(compiled, forebay_simulator, tmp_path):
    pipeline, platform = compiled
    steps = {name: each["container"] for name, each in pipeline["deploymentSpec"]["executors"].items()}
    truth = make(folder := tmp_path / "my $(scans)", 2)
    (folder / "broken.pdf").touch()
    values = {"folder": folder, "output": "out put.jsonl", "server": forebay_simulator.url, "model": "", "truth": truth}
    values |= {"schemas": "invoice receipt", "report": "artifacts/report"}

    def status_of(step, env=(), **changes):
        arguments = [(values | changes)[re.search(r"\['(\w+)'\]", each)[1]] for each in steps[step]["args"]]
        with Process([*steps[step]["command"], *arguments], cwd=tmp_path, env=WITH_PROGRAMS | dict(env)) as process:
            return process.wait()

    assert [status_of("exec-extract"), status_of("exec-evaluate"), status_of("exec-extract", folder="gone")] == [
        0,
        0,
        1,
    ]
    assert "<img" in (tmp_path / "artifacts/report").read_text()
    assert status_of("exec-extract", folder=folder / "broken.pdf", output="none.jsonl") != 0
    # The records of the first run are still there.
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['typer'] = None")
    assert status_of("exec-extract", {"PYTHONPATH": str(tmp_path)}) != 0
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['forebay.runs.runner'] = None")
    assert status_of("exec-extract", {"PYTHONPATH": str(tmp_path)}) != 0
    mounts = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    for name, step in steps.items():
        assert (step["image"], mounts[name]["pvcMount"][0]["mountPath"]) == ("mine:1", "/data")
        assert not re.search("accelerator|gpu", str(step.get("resources")), re.IGNORECASE)
