"""Forebay as a newcomer gets it: from a fresh clone, a wheel or git, and with no Redis on the machine."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import FOREBAY, ROOT, run

pytestmark = [pytest.mark.heavy, pytest.mark.xdist_group("installs"), pytest.mark.timeout(900)]


@pytest.fixture(autouse=True)
def compile_only_what_is_imported(monkeypatch):
    """pip would spend minutes on all the modules of PyTorch."""
    monkeypatch.setenv("PIP_COMPILE", "false")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture
def clone(tmp_path):
    """The working tree as a repository of its own, so that changes not yet committed are tested too."""
    folder = tmp_path / "clone"
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
        subprocess.run(["git", *step], cwd=folder, check=True, capture_output=True)
    yield folder
    shutil.rmtree(tmp_path)


def succeed(command, **options):
    status, output = run(command, timeout=800, **options)
    assert status == 0, output
    return output


def answer_one_prompt(forebay, folder, simulator, **options):
    (folder / "in.jsonl").write_text('{"id": "a", "prompt": "hello"}\n')
    said = succeed([*forebay, "run", "in.jsonl", "-o", "out.jsonl", "--server", simulator.url], cwd=folder, **options)
    assert json.loads((folder / "out.jsonl").read_text())["answer"].startswith("[simulated] hello")
    return said


def test_forebay_installed_from_git_or_a_wheel_runs_outside_the_checkout(clone, tmp_path, forebay_simulator):
    succeed([sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", tmp_path / "dist"], cwd=clone)
    succeed([sys.executable, "-m", "venv", tmp_path / "venv"])
    programs = tmp_path / "venv" / "bin"
    succeed([programs / "pip", "install", "--quiet", f"git+{clone.as_uri()}"])
    shutil.rmtree(clone)
    answer_one_prompt([programs / "forebay"], tmp_path, forebay_simulator)

    (tmp_path / "out.jsonl").unlink()
    succeed([programs / "pip", "uninstall", "--yes", "forebay"])
    succeed([programs / "pip", "install", "--quiet", *(tmp_path / "dist").iterdir()])
    answer_one_prompt([programs / "forebay"], tmp_path, forebay_simulator)

    for package in ("tasks", "workers"):
        probe = subprocess.run([programs / "python", "-c", f"import {package}"], cwd=tmp_path, capture_output=True)
        assert b"No module named" in probe.stderr
    without_redis = {"PATH": str(programs), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [programs / "forebay", "run", "in.jsonl", "-o", "other.jsonl", "--local-model"]
    for environment, extra in ((without_redis, "embedded"), ({}, "local-model")):
        status, output = run(command, cwd=tmp_path, env=environment)
        assert (status, output.count("\n")) == (2, 1)
        assert f"pip install '.[{extra}]'" in output


def test_with_no_redis_on_the_path_valkey_is_fetched(tmp_path, forebay_simulator):
    environment = {"PATH": os.devnull, "XDG_CACHE_HOME": str(tmp_path / "cache")}

    assert "Valkey is being installed" in answer_one_prompt(FOREBAY, tmp_path, forebay_simulator, env=environment)

    (tmp_path / "out.jsonl").unlink()
    assert "Valkey" not in answer_one_prompt(FOREBAY, tmp_path, forebay_simulator, env=environment)


def test_make_demo_prints_a_real_models_answers(clone, forebay_simulator):
    output = succeed(["make", "demo"], cwd=clone)

    assert "capital: The capital of France is Paris" in output
    assert "4 answered, 0 failed" in output
    assert "capital: [simulated]" in succeed(["make", "demo", f"SERVER={forebay_simulator.url}"], cwd=clone)
